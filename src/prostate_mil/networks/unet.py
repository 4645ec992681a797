"""The U-Net of the gland segmenter and of the lesion detector.

It is designed for CPU inference: it runs at half the in-plane resolution of its input, its
highest-resolution level uses 2-D kernels, and skip connections are added, not concatenated.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Triple = tuple[int, int, int]

STRIDES: tuple[Triple, ...] = ((1, 2, 2), (2, 2, 2), (2, 2, 2))
SIZE_MULTIPLE: Triple = (4, 16, 16)


def _create_conv_block(
    in_channels: int, out_channels: int, kernel_size: Triple, stride: Triple = (1, 1, 1)
) -> nn.Sequential:
    depth, height, width = ((size - 1) // 2 for size in kernel_size)
    convolution = nn.Conv3d(
        in_channels, out_channels, kernel_size, stride, (depth, height, width), bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


class UNet(nn.Module):
    """Maps images to logits per voxel. By default: a T2 to the gland and its peripheral zone."""

    def __init__(self, widths: Sequence[int], in_channels: int = 1, out_channels: int = 2) -> None:
        super().__init__()
        levels = list(zip(pairwise(widths), STRIDES, strict=False))
        # The attribute names are state-dict keys of stored weights, and must not be renamed.
        self.stem = nn.Sequential(
            _create_conv_block(in_channels, widths[0], (1, 4, 4), (1, 2, 2)),
            _create_conv_block(widths[0], widths[0], (1, 3, 3)),
        )
        self.down = nn.ModuleList(
            _create_conv_block(fine, coarse, (3, 3, 3), stride) for (fine, coarse), stride in levels
        )
        self.encode = nn.ModuleList(
            _create_conv_block(coarse, coarse, (3, 3, 3)) for coarse in widths[1:]
        )
        self.up = nn.ModuleList(
            nn.ConvTranspose3d(coarse, fine, stride, stride) for (fine, coarse), stride in levels
        )
        self.decode = nn.ModuleList(
            _create_conv_block(fine, fine, (stride[0] * 2 - 1, 3, 3))
            for (fine, _), stride in levels
        )
        self.head = nn.Conv3d(widths[0], out_channels, 1)
        # Most voxels are background, so the gland logit starts with a negative bias.
        nn.init.constant_(self.head.bias[:1], -2)  # type: ignore[index]
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, image: Tensor) -> Tensor:
        """Return logits [B, C, D, H, W]. The size of `image` is a multiple of `SIZE_MULTIPLE`."""
        features = self.stem(image)
        skips = []
        for down, encode in zip(self.down, self.encode, strict=True):
            skips.append(features)
            features = down(features)
            features = features + encode(features)
        for up, decode in zip(self.up[::-1], self.decode[::-1], strict=True):
            features = decode(up(features) + skips.pop())
        logits = self.head(features).float().contiguous()
        upsampled = functional.interpolate(logits.flatten(1, 2), scale_factor=2, mode="bilinear")
        return upsampled.unflatten(1, logits.shape[1:3])  # type: ignore[no-any-return]


class GlandNetworks(nn.Module):
    """A coarse network that locates the gland, and two fine networks that segment it."""

    def __init__(self) -> None:
        super().__init__()
        # `locator` (coarse) and `outliners` (fine) are state-dict keys of stored weights, and must
        # not be renamed.
        self.locator = UNet((16, 32, 48, 64))
        self.outliners = nn.ModuleList(UNet((32, 64, 96, 96)) for _ in range(2))
