"""Random patch sampling for training, with the same distributions as MONAI's crop transforms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prostate_mil.cohort.arrays import PatchSource
from prostate_mil.data.quantization import Values
from prostate_mil.image.geometry import Shape, get_box_start
from prostate_mil.patches.bag import BagSettings, Indices, cut, get_patch_corners


@dataclass(frozen=True, eq=False)
class Bag:
    """The patches sampled from one study."""

    patches: Values
    """[N, channel, slice, row, column]."""
    corners: Indices
    """[N, 3]: the lowest index of each patch on the study's grid."""
    heatmap_sums: Values
    """[N]: the heatmap summed over each patch."""


def sample_bag(source: PatchSource, settings: BagSettings, rng: np.random.Generator) -> Bag:
    """Return `settings.tile_count` random patches of `source`.

    Patch centers are sampled in proportion to the heatmap, as in `RandWeightedCropd`. If the
    heatmap is disabled or all zero, they are uniform over the analyzed region, as in
    `RandCropByPosNegLabeld` with `neg=0`.
    """
    shape, volume_shape = settings.patch_shape, source.voxels.shape[:3]
    start, weights, row_sums = _crop_heatmap_to_valid_centers(source, shape)
    if not (settings.use_heatmap and row_sums.any()):
        start, weights = source.box_corner, np.sign(source.decompress_labels())
        row_sums = weights.sum(axis=2)
    centers = start + _sample_indices(weights, row_sums, settings.tile_count, rng)
    corners = get_patch_corners(centers, shape, volume_shape)
    patches = cut(source.voxels, corners, shape)
    return Bag(patches, corners, _compute_heatmap_sums(source, corners, shape))


def _crop_heatmap_to_valid_centers(
    source: PatchSource, shape: Shape
) -> tuple[Indices, NDArray[Any], NDArray[Any]]:
    """Return the start index, heatmap and row sums of the box where a centered patch fits."""
    starts = (np.array(shape) // 2 - source.box_corner).tolist()
    box = tuple(
        slice(max(start, 0), max(start + max(volume_size - patch_size, 1), 0))
        for start, patch_size, volume_size in zip(starts, shape, source.voxels.shape, strict=False)
    )
    heatmap = source.heatmap[box]
    is_cropped = heatmap.size < source.heatmap.size
    row_sums = heatmap.sum(axis=2) if is_cropped else source.heatmap_row_sums
    return source.box_corner + get_box_start(box), heatmap, row_sums


def _sample_indices(
    weights: NDArray[Any], row_sums: NDArray[Any], count: int, rng: np.random.Generator
) -> Indices:
    """Return indices [count, 3] in proportion to `weights`, sampling a row and then a column."""
    row_quantiles, column_quantiles = rng.random((2, count))
    cumulative = row_sums.cumsum()
    flat_rows = cumulative.searchsorted(row_quantiles * cumulative[-1], side="right")
    slices, rows = np.divmod(flat_rows, row_sums.shape[1])
    cumulative = weights[slices, rows].cumsum(axis=1)
    columns = (cumulative <= column_quantiles[:, None] * cumulative[:, -1:]).sum(axis=1)
    return np.array([slices, rows, columns]).T


def _compute_heatmap_sums(source: PatchSource, corners: Indices, shape: Shape) -> Values:
    starts = corners - source.box_corner
    bounds = np.maximum(np.hstack([starts, starts + shape]), 0).tolist()
    sums = [
        source.heatmap[z0:z1, y0:y1, x0:x1].sum(dtype=np.uint32)
        for z0, y0, x0, z1, y1, x1 in bounds
    ]
    return np.array(sums, np.float32) * source.heatmap_step
