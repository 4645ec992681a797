"""Backbones, which encode one patch as one feature vector."""

from typing import get_args

import torch
from torch import Tensor, nn

from prostate_mil.model_store.architecture import BackboneName
from prostate_mil.networks.imagenet import load_imagenet
from prostate_mil.networks.resnet import ResNet

STEM_KEY = "net.conv1.weight"
"""The first kernel of any backbone, in the state dict of a `MILModel_3D`."""

_STACKED_DEPTH = 3
_BLOCK_COUNTS = {
    "resnet10": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
}


class StackedResNet18(ResNet):
    """A lightweight 2-D ResNet-18 with a stride-2 stem, which takes slices as channels."""

    def __init__(self, channel_count: int = 3) -> None:
        super().__init__(
            _BLOCK_COUNTS["resnet18"], channel_count * _STACKED_DEPTH, dimensions=2, stem_stride=2
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return features [N, F] for the patches `x` [N, C, 3, H, W]."""
        if x.shape[2] != _STACKED_DEPTH:
            raise ValueError(
                f"resnet18_2d requires a patch depth of {_STACKED_DEPTH} slices, got {x.shape[2]}."
            )
        return super().forward(x.flatten(1, 2).contiguous(memory_format=torch.channels_last))


class CompactBackbone(nn.Module):
    """Three 2-D convolutions over stacked slices, few enough to train on a hundred patients."""

    def __init__(self, channel_count: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channel_count * _STACKED_DEPTH, 16, 4, 2, 1, bias=False)
        self.layers = nn.Sequential(
            *(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1, bias=False)),
            *(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1, bias=False)),
            *(nn.BatchNorm2d(32), nn.ReLU()),
        )
        self.feature_count = 32

    def forward(self, x: Tensor) -> Tensor:
        """Return features [N, F] for the patches `x` [N, C, 3, H, W]."""
        features: Tensor = self.layers(self.conv1(x.flatten(1, 2)))
        return features.float().mean(dim=(2, 3))


def create_backbone(name: str, pretrained: bool, channel_count: int = 3) -> tuple[nn.Module, int]:
    """Return the backbone `name` and its feature count, with ImageNet weights if `pretrained`."""
    if name not in get_args(BackboneName):
        choices = ", ".join(get_args(BackboneName))
        raise ValueError(f"backbone must be None, a module or one of {choices}, got {name!r}.")
    net: ResNet | CompactBackbone
    if name == "compact":
        net = CompactBackbone(channel_count)
    elif name in _BLOCK_COUNTS:
        net = ResNet(_BLOCK_COUNTS[name], channel_count, bottleneck=name == "resnet50")
    else:
        net = StackedResNet18(channel_count)
    if pretrained:
        load_imagenet(net, name, channel_count)
    return net, net.feature_count


def count_input_channels(name: str, stem_kernel: Tensor) -> int:
    """Return the number of modalities that the backbone `name` takes, from its first kernel."""
    return stem_kernel.shape[1] // (1 if name in _BLOCK_COUNTS else _STACKED_DEPTH)
