"""Bag settings and patch extraction."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from prostate_mil.cohort.arrays import LazyVoxels
from prostate_mil.data.quantization import Values, Voxels, dequantize_image
from prostate_mil.image.geometry import Box, Shape
from prostate_mil.utils.serialization import FrozenModel

Indices = NDArray[np.intp]


class BagSettings(FrozenModel):
    """The number, shape and sampling distribution of the patches in a bag."""

    tile_count: int = Field(default=24, ge=2, le=1024)
    tile_size: int = Field(default=64, ge=8)
    depth: int = Field(default=3, ge=1)
    use_heatmap: bool = True
    """Whether the heatmap weights sampling and supervises attention. If not, sample uniformly."""

    @property
    def patch_shape(self) -> Shape:
        return (self.depth, self.tile_size, self.tile_size)


def get_patch_box(corner: Indices, shape: Shape) -> Box:
    """Return the box of `shape` voxels that starts at `corner`."""
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def get_patch_corners(centers: Indices, shape: Shape, volume_shape: tuple[int, ...]) -> Indices:
    """Return the corners of patches centered on `centers`, clamped to fit in `volume_shape`."""
    corners = centers - np.array(shape) // 2
    return np.asarray(np.minimum(np.maximum(corners, 0), np.subtract(volume_shape, shape)))


def cut(voxels: Voxels | LazyVoxels, corners: Indices, shape: Shape) -> Values:
    """Return the patches at `corners` as [N, channel, slice, row, column], reading only those."""
    depth, height, width = shape
    patches = [voxels[z : z + depth, y : y + height, x : x + width] for z, y, x in corners.tolist()]
    return dequantize_image(np.array(patches)).transpose(0, 4, 1, 2, 3)
