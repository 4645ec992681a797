from copy import deepcopy

import pytest
import torch
from torch import nn

from prostate_mil import MILModel_3D, SimpleNN, csPCa_Model

MODES = ["mean", "max", "att", "att_trans", "att_trans_pyramid"]


def create_small_model(mode, **options):
    torch.manual_seed(0)
    return MILModel_3D(4, mode, pretrained=False, backbone="resnet18_2d", trans_blocks=1, **options)


def create_random_bags():
    return torch.randn(2, 5, 3, 3, 32, 32)


@torch.no_grad()
def test_full_size_models_output_documented_shapes():
    backbone = MILModel_3D(num_classes=4, mil_mode="att_trans", pretrained=False)
    x = torch.randn(2, 24, 3, 3, 64, 64)
    assert backbone(x).shape == (2, 4)
    model = csPCa_Model(backbone=backbone)
    risk = model(x[:, :3])
    assert (risk.shape, model.fc_dim) == ((2, 1), 512)
    assert ((risk > 0) & (risk < 1)).all()
    assert len(backbone.state_dict()) == 177
    assert [tuple(parameter.shape) for parameter in SimpleNN(512).parameters()][::2] == [
        (256, 512),
        (128, 256),
        (1, 128),
    ]


@pytest.mark.parametrize("mode", MODES)
@torch.no_grad()
def test_mil_model_is_invariant_to_patch_order_and_batch(mode):
    model, x, order = (
        create_small_model(mode).eval(),
        create_random_bags(),
        torch.tensor([3, 0, 4, 2, 1]),
    )
    output, permuted = model.explain(x), model.explain(x[:, order])
    torch.testing.assert_close(permuted.logits, output.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(permuted.attention, output.attention[:, order], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x[1:]), output.logits[1:], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.attention.sum(dim=1), torch.ones(2))
    features = model(x, no_head=True)
    assert features.shape == (2, 5, 512)
    torch.testing.assert_close(model.calc_head(features), output.logits)


@pytest.mark.parametrize(("mode", "logits"), [("mean", [2.0, 1.0]), ("max", [3.0, 2.0])])
def test_mean_and_max_pooling_give_expected_logits(mode, logits):
    model = MILModel_3D(2, mode, backbone=nn.Flatten(), backbone_num_features=2)
    model.myfc.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    output = model.explain(torch.tensor([[1.0, 2.0], [3.0, 0.0]]).reshape(1, 2, 2, 1, 1, 1))
    assert output.logits.tolist() == [logits]
    torch.testing.assert_close(output.attention[0], torch.tensor([1.0, 3.0]).softmax(0))


@torch.no_grad()
def test_pyramid_appends_each_stage_to_previous_tokens():
    model, x = create_small_model("att_trans_pyramid").eval(), create_random_bags()[:1]
    net = model.net
    feature_maps = net.maxpool(net.act(net.bn1(net.conv1(x[0].flatten(1, 2)))))
    tokens, widths = torch.empty(1, 5, 0), []
    for layer, level in zip(
        (net.layer1, net.layer2, net.layer3, net.layer4), model.transformer, strict=True
    ):
        feature_maps = layer(feature_maps)
        concatenated = torch.cat([tokens, feature_maps.mean((2, 3))[None]], dim=2)
        tokens = level(concatenated)
        widths.append((concatenated.shape[2], tokens.shape[2]))
    assert widths == [(64, 64), (192, 64), (320, 64), (576, 576)]
    torch.testing.assert_close(model.explain(x).tokens, tokens, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES[2:])
def test_cspca_training_preserves_pirads_outputs_and_batch_norm_statistics(mode):
    backbone, x = create_small_model(mode, trans_dropout=0.5).eval(), create_random_bags()
    with torch.no_grad():
        state, logits = deepcopy(backbone.state_dict()), backbone(x)
    model = csPCa_Model(backbone).train()
    head = deepcopy(model.get_head().state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model(x).sum().backward()
    optimizer.step()
    with torch.no_grad():
        assert torch.equal(backbone(x), logits)
    torch.testing.assert_close(backbone.state_dict(), state, atol=0, rtol=0)
    for key in ("attention.0.weight", "fc_cspca.net.0.weight"):
        assert not torch.equal(model.get_head().state_dict()[key], head[key])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mil_mode": "median"}, "mil_mode must be one of"),
        ({"backbone": "vgg"}, "resnet18_2d"),
        ({"backbone": nn.Flatten()}, "needs backbone_num_features"),
        (
            {"backbone": nn.Flatten(), "backbone_num_features": 8, "mil_mode": "att_trans_pyramid"},
            "layer1",
        ),
    ],
)
def test_mil_model_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        MILModel_3D(4, **arguments)


@pytest.mark.parametrize("mode", MODES[:2])
def test_cspca_model_rejects_backbone_without_attention(mode):
    with pytest.raises(ValueError, match=f"'{mode}' has none"):
        csPCa_Model(MILModel_3D(4, mode, backbone=nn.Flatten(), backbone_num_features=8))
