import math

import pytest
import torch
from torch import nn

from prostate_mil import MILModel_3D
from prostate_mil.networks import losses


def test_attention_target_is_squared_or_uniform_for_pirads_2_and_zero_sums():
    heatmap_sums = torch.tensor([[1.0, 2.0, 0.0], [1.0, 2.0, 0.0], [0.0, 0.0, 0.0]])
    target = losses.compute_attention_target(heatmap_sums, torch.tensor([2, 0, 3]))
    torch.testing.assert_close(target, torch.tensor([[0.2, 0.8, 0], [1 / 3] * 3, [1 / 3] * 3]))


def test_attention_loss_is_one_minus_cosine_similarity():
    loss = losses.compute_attention_loss(
        nn.Identity(), torch.zeros(1, 4, 1), torch.tensor([[1.0, 0, 0, 0]])
    )
    assert loss.item() == pytest.approx(0.5)


def test_attention_loss_backpropagates_only_to_attention():
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(12, 16))
    model = MILModel_3D(4, "att_trans", backbone=backbone, backbone_num_features=16)
    output = model.explain(torch.randn(2, 5, 3, 1, 2, 2))
    target = losses.compute_attention_target(torch.rand(2, 5), torch.tensor([1, 3]))
    losses.compute_attention_loss(model.attention, output.tokens, target).backward()
    modules_with_gradients = {
        name.split(".")[0]
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    assert modules_with_gradients == {"attention"}
    assert model.attention[0].weight.grad.abs().sum() > 0


def test_attention_loss_weight_rises_to_two_over_25_epochs():
    assert [losses.get_attention_loss_weight(epoch) for epoch in (0, 5, 25, 80)] == [0, 0.4, 2, 2]
    assert losses.get_attention_loss_weight(0, warmup_epochs=0) == 2


def test_ordinal_loss_sums_thresholds_and_penalizes_large_errors():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    expected = -math.log(0.9) - math.log(0.3) - math.log(0.6)
    assert losses.compute_ordinal_loss(logits, torch.tensor([1])).item() == pytest.approx(expected)
    near_loss, far_loss = (
        losses.compute_ordinal_loss(5 * torch.eye(4)[[class_index]], torch.tensor([0]))
        for class_index in (1, 3)
    )
    assert far_loss > 2 * near_loss
