import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from prostate_mil import MILModel_3D
from prostate_mil.errors import InputError
from prostate_mil.networks.backbones import create_backbone
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.folding import freeze_network
from tests.monai_reference import nets


def randomize_batch_norm_statistics(net):
    for layer in net.modules():
        if hasattr(layer, "running_var"):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
    return net


def create_matching_resnets(name):
    torch.manual_seed(0)
    reference = randomize_batch_norm_statistics(
        getattr(nets, name)(n_input_channels=3, feed_forward=False)
    )
    backbone, feature_count = create_backbone(name, pretrained=False)
    backbone.load_state_dict(reference.state_dict())
    reference.load_state_dict(backbone.state_dict())
    return backbone, reference, feature_count


@pytest.mark.parametrize(
    ("name", "depths"),
    [("resnet18", (1, 2, 3, 4, 5, 12)), ("resnet10", (3,)), ("resnet34", (3,)), ("resnet50", (3,))],
)
@torch.no_grad()
def test_resnet_features_match_monai(name, depths):
    backbone, reference, feature_count = create_matching_resnets(name)
    for depth in depths:
        x = torch.randn(2, 3, depth, 18, 23)
        expected = reference.eval()(x)
        assert expected.shape == (2, feature_count)
        torch.testing.assert_close(
            backbone.eval()(x), expected, atol=1e-5 * expected.abs().max(), rtol=1e-4
        )


@torch.no_grad()
def test_freeze_network_preserves_features():
    backbone, reference, _ = create_matching_resnets("resnet18")
    freeze_network(backbone.eval())
    for depth in (3, 2, 3):
        x = torch.randn(2, 3, depth, 18, 23)
        torch.testing.assert_close(backbone(x), reference.eval()(x), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(DeviceConfig.select("cpu").precision != "bfloat16", reason="no native bfloat16")
@torch.no_grad()
def test_freeze_network_reduces_bfloat16_error():
    backbone, reference, _ = create_matching_resnets("resnet18")
    freeze_network(backbone.eval())
    x = torch.nn.functional.interpolate(torch.randn(16, 3, 3, 4, 4), (3, 32, 32), mode="trilinear")
    expected = reference.eval()(x)
    with torch.autocast("cpu", torch.bfloat16):
        frozen_error, plain_error = (
            (net(x) - expected).mean(dim=0).norm() for net in (backbone, reference)
        )
    assert frozen_error < 0.8 * plain_error


def test_resnet_gradients_and_batch_statistics_match_monai():
    backbone, reference, _ = create_matching_resnets("resnet10")
    x = torch.randn(3, 3, 3, 24, 20, dtype=torch.float64)
    for net in (backbone, reference):
        net.double().train()(x).square().mean().backward()
    torch.testing.assert_close(backbone.state_dict(), reference.state_dict(), check_stride=False)
    for parameter, reference_parameter in zip(
        backbone.parameters(), reference.parameters(), strict=True
    ):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad)


@pytest.mark.parametrize(("name", "stride"), [("resnet18", 1), ("resnet18_2d", 2)])
@torch.no_grad()
def test_pretrained_backbone_matches_2d_network(name, stride, tmp_path, monkeypatch):
    reference_2d = nets.resnet18(
        spatial_dims=2, conv1_t_stride=stride, bias_downsample=False, feed_forward=False
    )
    save_file(randomize_batch_norm_statistics(reference_2d).state_dict(), tmp_path / "weights")
    requests = []
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda *names: requests.append(names) or tmp_path / "weights",
    )
    net, _ = create_backbone(name, pretrained=True)
    image = torch.randn(2, 3, 32, 32)
    slices = image[:, :, None].expand(-1, -1, 3, -1, -1)
    torch.testing.assert_close(net.eval()(slices), reference_2d.eval()(image), atol=1e-4, rtol=1e-4)
    assert requests == [("timm/resnet18.a1_in1k", "model.safetensors")]


@pytest.mark.parametrize("name", ["resnet10", "resnet18_2d"])
def test_pretrained_backbone_error_suggests_random_weights(name, monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match="pretrained=False"):
        MILModel_3D(4, backbone=name)
