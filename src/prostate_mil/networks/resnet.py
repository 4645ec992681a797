"""A ResNet with the layers and state-dict keys of MONAI's ResNet.

MONAI's class is not used because `folding` applies each layer here, and because importing MONAI
takes longer than scoring three studies.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from prostate_mil.networks.folding import MaxPool, apply_conv_norm

Dimensions = Literal[2, 3]

_STAGE_WIDTHS = (64, 128, 256, 512)


def _create_conv_norm(
    dimensions: Dimensions,
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int,
    bias: bool = False,
) -> tuple[nn.Module, nn.Module]:
    """Return a convolution and its BatchNorm."""
    conv_class, norm_class = (
        (nn.Conv3d, nn.BatchNorm3d) if dimensions == 3 else (nn.Conv2d, nn.BatchNorm2d)
    )
    layer = conv_class(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
    # On the meta device, initialization has no effect except a slow import of the compiler.
    if not layer.weight.is_meta:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer, norm_class(out_channels)


class _ResidualBlock(nn.Module):
    def __init__(
        self, dimensions: Dimensions, in_channels: int, width: int, stride: int, bottleneck: bool
    ) -> None:
        super().__init__()
        shapes = [(in_channels, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [
                (in_channels, width, 1, 1),
                (width, width, 3, stride),
                (width, 4 * width, 1, 1),
            ]
        self._conv_count, self.out_channels = len(shapes), shapes[-1][1]
        for conv_number, shape in enumerate(shapes, start=1):
            conv, norm = _create_conv_norm(dimensions, *shape)
            self.add_module(f"conv{conv_number}", conv)
            self.add_module(f"bn{conv_number}", norm)
        self.downsample = None
        if stride > 1 or in_channels != self.out_channels:
            shortcut = _create_conv_norm(
                dimensions, in_channels, self.out_channels, 1, stride, bias=True
            )
            self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = (
            x if self.downsample is None else apply_conv_norm(x, *self.downsample, relu=False)
        )
        for conv_number in range(1, self._conv_count + 1):
            conv, norm = getattr(self, f"conv{conv_number}"), getattr(self, f"bn{conv_number}")
            x = apply_conv_norm(
                x, conv, norm, residual=shortcut if conv_number == self._conv_count else None
            )
        return x


class ResNet(nn.Module):
    """Encodes images [N, C, (D,) H, W] as features [N, `feature_count`].

    `block_counts` is the number of residual blocks in each of the four stages.
    """

    def __init__(
        self,
        block_counts: tuple[int, int, int, int],
        in_channels: int,
        *,
        bottleneck: bool = False,
        dimensions: Dimensions = 3,
        stem_stride: int = 1,
    ) -> None:
        super().__init__()
        self.feature_count = _STAGE_WIDTHS[0]
        self.conv1, self.bn1 = _create_conv_norm(
            dimensions, in_channels, self.feature_count, 7, stem_stride
        )
        self.maxpool, self.act = MaxPool(), nn.ReLU()
        for stage_number, (block_count, width) in enumerate(
            zip(block_counts, _STAGE_WIDTHS, strict=True), start=1
        ):
            stage = nn.Sequential()
            for block_index in range(block_count):
                stride = 2 if stage_number > 1 and block_index == 0 else 1
                stage.append(
                    block := _ResidualBlock(
                        dimensions, self.feature_count, width, stride, bottleneck
                    )
                )
                self.feature_count = block.out_channels
            self.add_module(f"layer{stage_number}", stage)
        memory_format = torch.channels_last_3d if dimensions == 3 else torch.channels_last
        self.to(memory_format=memory_format)

    def forward(self, x: Tensor) -> Tensor:
        """Return the globally average-pooled features of the images `x`."""
        # ReLU commutes with max pooling, which leaves it a sixth as many values to process.
        x = self.act(self.maxpool(apply_conv_norm(x, self.conv1, self.bn1, relu=False)))
        for stage_number in range(1, len(_STAGE_WIDTHS) + 1):
            x = getattr(self, f"layer{stage_number}")(x)
        return torch.mean(x, tuple(range(2, x.ndim)), dtype=next(self.parameters()).dtype)
