"""Simulated acquisition: one oblique grid per sequence, a coil bias field and noise."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.image.resampling import resample_volume
from prostate_mil.simulation.canvas import Canvas, ScalarField

B_VALUE = 1400.0


def sample_t2_grid(rng: Generator) -> Grid:
    """Return an oblique axial grid with random spacing, rotation and origin."""
    spacing_mm = np.array([rng.choice([3.0, 3.3, 3.6]), *[rng.choice([0.7, 0.75, 0.8])] * 2])
    rotation = Rotation.from_euler("xyz", rng.normal(0, [9, 2, 2]), degrees=True)
    steps_mm = rotation.apply(np.eye(3)[::-1] * spacing_mm[:, None])
    shape = np.array([20, 176, 176])
    return Grid.from_steps(shape, rng.normal(0, 25, 3) - shape / 2 @ steps_mm, steps_mm)


def simulate_scan(
    canvas: Canvas, noise_scale: float, rng: Generator
) -> tuple[Volume, Volume, Volume]:
    """Return T2 and high-b DWI in arbitrary units, and ADC in 1e-6 mm2/s.

    `noise_scale` multiplies the standard deviation of the noise, and is typically about 1.
    """
    t2, b0, adc = canvas.tissue_maps
    bias_field = _sample_bias_field(canvas.grid, rng)
    dwi_signal = b0 * bias_field * np.exp(-B_VALUE * 1e-6 * adc)
    coarse_dwi = _resample_to_diffusion_grid(dwi_signal, canvas.grid, 1.75, rng)
    coarse_adc = _resample_to_diffusion_grid(adc, canvas.grid, 2.0, rng)
    adc_noise = 55 * noise_scale * rng.standard_normal(coarse_adc.grid.shape, dtype=np.float32)
    return (
        _simulate_magnitude_image(Volume(t2 * bias_field, canvas.grid), 20 * noise_scale, rng),
        _simulate_magnitude_image(coarse_dwi, 6 * noise_scale, rng),
        Volume(np.rint(np.maximum(coarse_adc.array + adc_noise, 0)), coarse_adc.grid),
    )


def _sample_bias_field(grid: Grid, rng: Generator) -> ScalarField:
    rows, columns = (np.linspace(-1, 1, size, dtype=np.float32) for size in grid.shape[1:])
    row_slope, column_slope = rng.normal(0, 0.2), rng.normal(0, 0.08)
    curvature = rng.uniform(0, 0.3)
    log_field = (row_slope * rows + curvature * rows**2)[:, None] + column_slope * columns
    return np.asarray(np.exp(log_field))


def _resample_to_diffusion_grid(
    values: ScalarField, grid: Grid, pixel_size_mm: float, rng: Generator
) -> Volume:
    """Resample `values` to a randomly shifted grid with larger pixels and a smaller extent."""
    scale = np.array([1, *pixel_size_mm / grid.spacing_mm[1:]])
    shape = np.array([grid.shape[0], 112 // pixel_size_mm, 96 // pixel_size_mm], dtype=int)
    start_index = (grid.shape - shape * scale) / 2 + rng.uniform(-1, 1, 3) * (0.2, 3, 3)
    coarse_grid = Grid.from_steps(shape, grid.to_lps(start_index), grid.steps_mm * scale[:, None])
    return resample_volume(Volume(ndimage.uniform_filter(values, (1, 3, 3)), grid), coarse_grid)


def _simulate_magnitude_image(signal: Volume, sigma: float, rng: Generator) -> Volume:
    """Return `signal` with Rician noise of scale `sigma` and a random gain, rounded to integers."""
    real, imaginary = sigma * rng.standard_normal((2, *signal.grid.shape), dtype=np.float32)
    gain = rng.uniform(0.6, 1.8)
    return Volume(np.rint(gain * np.hypot(signal.array + real, imaginary)), signal.grid)
