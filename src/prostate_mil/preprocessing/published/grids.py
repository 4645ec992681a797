"""The published recipe's grids. Only the region around the gland is resampled."""

from collections.abc import Callable

import numpy as np

from prostate_mil.data.recipe import Recipe
from prostate_mil.image.geometry import Box, Grid, Mask, Volume, get_box_start
from prostate_mil.image.resampling import get_overlap_box, resample_mask
from prostate_mil.preprocessing.published.spline import resample_cubic

_TRIM_FRACTION = np.array([0, 0.2, 0.2])
_MAX_GLAND_SLICES = 10
_SPLINE_RADIUS = 4
"""In voxels. Beyond it, a voxel's weight is about a thousandth."""
_TRUNCATION_TOLERANCE = 1e-3


def respace_grid(grid: Grid, recipe: Recipe) -> Grid:
    """Return a grid at the recipe's spacing with the origin and axes of `grid`."""
    zoom = recipe.spacing_mm / grid.spacing_mm
    shape = np.rint(grid.shape / zoom).clip(1)
    return Grid.from_steps(shape, grid.origin_lps_mm, grid.steps_mm * zoom[:, None])


def trim_grid(grid: Grid) -> Grid:
    """Return the in-plane center crop of `grid` that the authors' code processes."""
    return grid.add_margin(-np.floor(grid.shape * _TRIM_FRACTION))


def select_largest_slices(gland: Mask, scan_grid: Grid, recipe: Recipe) -> Mask:
    """Return the ten largest slices of `gland` on `scan_grid`, with a margin for patches."""
    gland = resample_mask(
        gland, _crop_with_margin(scan_grid, get_overlap_box(scan_grid, gland.grid), 0)
    )
    areas = np.count_nonzero(gland.array, axis=(1, 2))
    largest = np.argsort(areas, kind="stable")[-_MAX_GLAND_SLICES:]
    is_selected = np.isin(np.arange(gland.grid.shape[0]), largest)
    gland = Mask(gland.array * is_selected[:, None, None], gland.grid)
    gland = gland.crop_to_labels()
    start = np.rint(scan_grid.to_index(gland.grid.origin_lps_mm)).astype(int)
    box = tuple(map(slice, start, start + gland.grid.shape))
    grid = _crop_with_margin(scan_grid, box, np.array(recipe.largest_patch) // 2)
    return resample_mask(
        gland, grid.crop_to_shape((0, 0, 0), np.maximum(grid.shape, recipe.largest_patch))
    )


def resample_to_grid(grid: Grid, volume: Volume, recipe: Recipe) -> Volume:
    """Resample `volume` to the recipe's spacing, then to `grid`, casting after each step."""
    cast, respaced_grid = _create_cast_function(volume), respace_grid(volume.grid, recipe)
    intermediate_grid = _crop_with_margin(
        respaced_grid, get_overlap_box(respaced_grid, grid), _SPLINE_RADIUS
    )
    return cast(resample_cubic(cast(resample_cubic(volume, intermediate_grid)), grid))


def _crop_with_margin(grid: Grid, box: Box, margin: int | np.ndarray) -> Grid:
    start = np.subtract(get_box_start(box), margin).clip(0)
    stop = np.add([axis_slice.stop for axis_slice in box], margin).clip(0, grid.shape)
    return grid.crop_to_shape(start, stop - start)


def _create_cast_function(source: Volume) -> Callable[[Volume], Volume]:
    """Return a function that emulates a cast to the pixel type of the file of `source`.

    Integer truncation visibly changes the histogram of a DWI with 40 gray levels. The pixel type
    is not available here, so it is inferred from the values.
    """
    if (source.array != np.rint(source.array)).any():
        return lambda volume: volume
    min_value = 0 if source.array.min() >= 0 else -np.inf
    # The tolerance keeps floating-point error from truncating an integer to the one below.
    return lambda volume: Volume(
        np.trunc(volume.array + _TRUNCATION_TOLERANCE).clip(min_value), volume.grid
    )
