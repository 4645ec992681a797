import pytest
import torch
from torch import nn

from prostate_mil.training.optimizers import create_muon_optimizers


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_muon_optimizers_match_muon_on_flattened_kernel(memory_format):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 4, 3), nn.Conv3d(4, 6, 3), nn.Conv3d(6, 2, 1))
    network.to(memory_format=memory_format)
    muon, adamw = create_muon_optimizers(network, 0.1, adamw_layers=[network[0], network[2]])
    assert [len(each.param_groups[0]["params"]) for each in (muon, adamw)] == [1, 5]

    kernel = network[1].weight
    # Full rank, since orthogonalization amplifies rounding errors in a gradient's null space.
    kernel.grad = torch.randn_like(kernel)
    initial = kernel.detach().flatten(1).clone()
    expected = initial.clone()
    expected.grad = kernel.grad.flatten(1).clone()
    torch.optim.Muon([expected], 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
    muon.step()
    # The tolerance covers the bfloat16 rounding of PyTorch's Muon.
    assert (kernel.flatten(1) - expected).norm() < 0.05 * (expected - initial).norm()
