"""T2 transforms shared by the segmenter's training and inference."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from prostate_mil.image.geometry import Floats, Grid, Mask, Volume

WORKING_PIXEL_MM = 0.8
COARSE_PIXEL_MM = 2.0
ROI_PIXELS = 96

_DEFAULT_SLICE_MM = 3.0
_MIN_NATIVE_SLICE_MM, _MAX_NATIVE_SLICE_MM = 2.4, 5.5
_SHADING_SIGMA_MM = 20.0
_ROI_TO_GLAND_WIDTH_RATIO = 1.6


def preprocess_t2(t2: Volume) -> Volume:
    """Return `t2` in LPS order at the training resolution, with coil shading divided out.

    Tissue is about 1 and background 0 for any scanner, coil or field of view. Slices of typical
    thickness are not resampled, since interpolating between them blurs the base and apex.
    """
    t2 = t2.reorient_to_lps()
    slice_mm = t2.grid.spacing_mm[0]
    if not _MIN_NATIVE_SLICE_MM <= slice_mm <= _MAX_NATIVE_SLICE_MM:
        slice_mm = _DEFAULT_SLICE_MM
    image = resize_to_spacing(t2, (slice_mm, WORKING_PIXEL_MM, WORKING_PIXEL_MM))
    signal = np.maximum(image.array - t2.array.min(), 0)
    return Volume(signal / _estimate_shading(Volume(signal, image.grid)), image.grid)


def resize_to_spacing(image: Volume, spacing_mm: tuple[float, float, float]) -> Volume:
    """Resize `image` to `spacing_mm` over the same field of view, with antialiasing."""
    shape = np.rint(image.grid.shape * image.grid.spacing_mm / spacing_mm).clip(min=1)
    grid = image.grid.resize_to_shape(shape)
    return Volume(_resize_array(image.array, grid), grid)


def _resize_array(array: np.ndarray, grid: Grid) -> np.ndarray:
    depth, height, width = grid.shape
    values = torch.from_numpy(np.ascontiguousarray(array))[None]
    values = functional.interpolate(values, (height, width), mode="bilinear", antialias=True)
    if depth != len(array):
        stack = values.flatten(2)[None]
        values = functional.interpolate(
            stack, (depth, height * width), mode="bilinear", antialias=True
        )
    return values.reshape(grid.shape).numpy()


def _estimate_shading(image: Volume) -> np.ndarray:
    """Return the local mean of the non-zero voxels, so that zero padding does not bias it."""
    coarse_mm = (_SHADING_SIGMA_MM / 3,) * 3
    signal = resize_to_spacing(image, coarse_mm)
    coverage = resize_to_spacing(
        Volume((image.array > 0).astype(np.float32), image.grid), coarse_mm
    )
    signal_sum, coverage_sum = (
        ndimage.gaussian_filter(volume.array, 3, mode="constant") for volume in (signal, coverage)
    )
    tiny = np.finfo(np.float32).tiny
    # Without a floor, the air around the body would be raised to the brightness of tissue.
    floor = 0.1 * np.square(signal.array, dtype=float).sum() / (signal.array.sum() + tiny) + tiny
    return _resize_array(
        np.maximum(signal_sum / (coverage_sum + 1e-6), floor, dtype=np.float32), image.grid
    )


def get_gland_roi(gland: Mask) -> tuple[Floats, float]:
    """Return the center index and the side length in mm of a square ROI around `gland`.

    The side is proportional to the gland's width, which normalizes scale for the fine networks.
    """
    indices = np.argwhere(gland.array)
    std_mm = (indices.std(axis=0) * gland.grid.spacing_mm)[1:].max()
    width_mm = 2 * np.sqrt(5) * std_mm  # A solid ellipsoid with this standard deviation.
    return indices.mean(axis=0), float(np.clip(_ROI_TO_GLAND_WIDTH_RATIO * width_mm, 45, 190))


def create_index_grid(shape: tuple[int, ...]) -> Tensor:
    """Return the index of every voxel, as [D, H, W, 3]."""
    axes = [torch.arange(size, dtype=torch.float32) for size in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)


def sample_volume(channels: Tensor, indices: Tensor) -> Tensor:
    """Interpolate `channels` [C, D, H, W] at fractional `indices` [..., 3], with zero outside."""
    normalized = (2 * indices + 1) / torch.tensor(channels.shape[1:]) - 1
    return functional.grid_sample(channels[None], normalized.flip(-1)[None], align_corners=False)[0]


def normalize_intensity(image: Tensor) -> Tensor:
    """Log-compress and center `image`, so that bright fat near a coil does not dominate."""
    return torch.log1p(2 * image.clamp(0, 8)) * 2 - 2
