"""Cubic B-spline resampling that matches ITK, with a separable fast path for parallel axes."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from prostate_mil.image.geometry import Grid, Volume

_MAX_DRIFT_VOXELS = 0.01


def resample_cubic(volume: Volume, grid: Grid) -> Volume:
    """Resample `volume` to `grid` with a cubic B-spline, using zero outside its field of view."""
    to_source = np.linalg.inv(volume.grid.affine) @ grid.affine
    matrix, starts = to_source[:3, :3], to_source[:3, 3]
    drift = abs(matrix - np.diag(matrix.diagonal())) @ grid.shape
    if drift.max() > _MAX_DRIFT_VOXELS:
        values = ndimage.affine_transform(volume.array, to_source, 0, grid.shape, mode="mirror")
        indices = np.moveaxis(np.indices(grid.shape), 0, -1)
        return Volume(values * volume.grid.contains(grid.to_lps(indices)), grid)
    slices, rows, columns = map(
        _compute_axis_weights, volume.grid.shape, grid.shape, starts, matrix.diagonal()
    )
    separable = rows @ np.tensordot(slices, volume.array, 1) @ columns.T
    return Volume(separable.astype(np.float32), grid)


def _compute_axis_weights(
    source_size: int, target_size: int, start: float, step: float
) -> NDArray[np.float64]:
    """Return the spline interpolation matrix [target_size, source_size] of one axis."""
    shape = (target_size, source_size)
    weights = ndimage.affine_transform(
        np.eye(source_size), (step, 1), (start, 0), shape, mode="mirror"
    )
    indices = start + step * np.arange(target_size)
    weights[(indices < -0.5) | (indices >= source_size - 0.5)] = 0
    return np.asarray(weights)
