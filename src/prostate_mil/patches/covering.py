"""Deterministic patch placement for prediction, covering the gland and its margin."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.image.geometry import Shape, Volume
from prostate_mil.patches.bag import BagSettings, Indices, get_patch_corners

_HEATMAP_SIGMA_MM = 2.0
_MIN_PEAK_DISTANCE_MM = 6.0
_MIN_PEAK_PATCH_FRACTION = 1 / 3
_SUPPRESSION_PENALTY = 1000


@dataclass(frozen=True, eq=False)
class Covering:
    """The patch positions of one study, and their assignment to bags."""

    corners: Indices
    """[P, 3]: the unique patch corners, so that a patch in several bags is encoded once."""
    bags: Indices
    """[bags, N]: the indices into `corners` of each bag's patches."""


def cover(study: PreparedStudy, settings: BagSettings, heat: Volume | None = None) -> Covering:
    """Return bags of `settings.tile_count` patches that together cover `study.region`.

    Every bag includes the highest heatmap peaks. Scores are averaged over bags, so a lesion that
    appeared in only one bag would be diluted.

    Args:
        study: The study to place patches on.
        settings: The patch shape and bag size that the model was trained with.
        heat: The result of `smooth_heatmap(study)`, if the caller has already computed it.
    """
    shape, bag_size = settings.patch_shape, settings.tile_count
    tiles = np.array(list(_iter_tile_centers(study.region.array > 0, shape, np.zeros(3, np.intp))))
    bag_count = math.ceil(len(tiles) / (bag_size - math.ceil(bag_size * _MIN_PEAK_PATCH_FRACTION)))
    tiles_per_bag = math.ceil(len(tiles) / bag_count)
    peaks = _find_heatmap_peaks(study, heat or smooth_heatmap(study), bag_size - tiles_per_bag)
    # Round-robin assignment makes each bag span apex to base, as a random training bag does.
    tile_indices = np.resize(np.arange(len(tiles)), (tiles_per_bag, bag_count)).T
    bags = np.hstack([np.tile(np.arange(len(peaks)), (bag_count, 1)), len(peaks) + tile_indices])
    corners = get_patch_corners(np.vstack([peaks, tiles]), shape, study.grid.shape)
    unique_corners, inverse_indices = np.unique(corners, axis=0, return_inverse=True)
    return Covering(unique_corners, inverse_indices.ravel()[bags])


def smooth_heatmap(study: PreparedStudy) -> Volume:
    """Return the heatmap blurred to the scale of a small lesion, to suppress single-voxel peaks."""
    box = study.region.get_bounding_box()
    sigma = _HEATMAP_SIGMA_MM / study.grid.spacing_mm
    blurred = ndimage.gaussian_filter(
        study.heatmap.array[box], sigma, mode="constant", truncate=2.5
    )
    heatmap = np.zeros(study.grid.shape, np.float32)
    heatmap[box] = blurred * (study.region.array[box] > 0)
    return Volume(heatmap, study.grid)


def _iter_tile_centers(
    in_region: NDArray[np.bool_], shape: Shape, parent_center: Indices, axis: int = 0
) -> Iterator[Indices]:
    """Split `in_region` evenly along each axis in turn into tiles of at most `shape`."""
    occupied = np.flatnonzero(in_region.any(axis=tuple({0, 1, 2} - {axis})))
    if not len(occupied):
        return
    span = np.arange(occupied[0], occupied[-1] + 1)
    for indices in np.array_split(span, math.ceil(len(span) / shape[axis])):
        center = parent_center.copy()
        center[axis] = indices[len(indices) // 2]
        section = in_region.take(indices, axis)
        if axis < 2:
            yield from _iter_tile_centers(section, shape, center, axis + 1)
        elif section.any():
            yield center


def _find_heatmap_peaks(study: PreparedStudy, heatmap: Volume, count: int) -> Indices:
    """Return the indices [count, 3] of the highest peaks, by non-maximum suppression."""
    subsampling = (slice(None), slice(None, None, 2), slice(None, None, 2))
    in_region = study.region.array[subsampling] > 0
    indices, values = np.argwhere(in_region) * (1, 2, 2), heatmap.array[subsampling][in_region]
    positions_mm = (indices * study.grid.spacing_mm).T.astype(np.float32)
    selected = []
    for _ in range(count):
        selected.append(peak := values.argmax())
        squared_distances = np.square(positions_mm - positions_mm[:, peak, None]).sum(axis=0)
        # Neighbors are penalized instead of removed, so a small gland still yields `count` peaks.
        values[squared_distances < _MIN_PEAK_DISTANCE_MM**2] -= _SUPPRESSION_PENALTY
    return np.asarray(indices[selected])
