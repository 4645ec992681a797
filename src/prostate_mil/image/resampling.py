"""Resampling between grids, through patient space."""

import numpy as np
import SimpleITK as sitk

from prostate_mil.image.geometry import Box, Grid, Mask, Volume, get_box_start
from prostate_mil.image.itk import convert_to_itk, get_itk_geometry


def resample_volume(volume: Volume, grid: Grid, nearest: bool = False) -> Volume:
    """Resample `volume` to `grid`, linearly unless `nearest`. Outside its extent, use zero."""
    interpolator = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    return Volume(_resample_array(volume, grid, interpolator), grid)


def resample_mask(mask: Mask, grid: Grid) -> Mask:
    """Resample `mask` to `grid` by nearest neighbor."""
    return Mask(_resample_array(mask, grid, sitk.sitkNearestNeighbor), grid)


def get_overlap_box(grid: Grid, other: Grid) -> Box:
    """Return the box of `grid` that contains the field of view of `other`. It may be empty."""
    indices = grid.to_index(other.corners_lps_mm)
    bounds = np.floor(indices.min(axis=0)), np.ceil(indices.max(axis=0)) + 1
    return tuple(slice(*pair) for pair in np.clip(bounds, 0, grid.shape).astype(int).T)


def _resample_array(image: Volume | Mask, grid: Grid, interpolator: int) -> np.ndarray:
    if image.grid.matches(grid):
        return image.array
    # One grid is usually much smaller than the other, so only the overlap is resampled.
    result = np.zeros(grid.shape, image.array.dtype)
    target_box, source_box = get_overlap_box(grid, image.grid), get_overlap_box(image.grid, grid)
    if result[target_box].size and image.array[source_box].size:
        target_grid = grid.crop_to_shape(get_box_start(target_box), result[target_box].shape)
        source = convert_to_itk(image.crop_to_box(source_box))
        size = target_grid.shape[::-1]
        resampled = sitk.Resample(
            source, size, sitk.Transform(), interpolator, *get_itk_geometry(target_grid)
        )
        result[target_box] = sitk.GetArrayViewFromImage(resampled)
    return result
