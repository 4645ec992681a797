"""Registration of two volumes by the correlation of their band-passed intensities.

An exhaustive search finds the translation to the nearest voxel. Gauss-Newton steps then refine it,
together with a smooth in-plane distortion. A value of zero means "not measured" throughout.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from prostate_mil.image.geometry import Floats, Grid, Volume
from prostate_mil.image.resampling import get_overlap_box, resample_volume

Values = NDArray[np.float32]

BAND_SIGMAS_MM = (1.0, 3.0)
CONTRAST_SIGMA_MM = 5.0
CONTRAST_FLOOR = 0.3
"""Fraction of the mean energy that is added to the local one, so that noise is not amplified."""
DISTORTION_PENALTY = 0.001
"""Ridge penalty on the distortion's coefficients, per square millimeter."""
FADE_RADIUS = 1.6
"""Where the distortion reaches zero, in radii of the region that it was fitted to."""
MAX_ITERATIONS = 10
CONVERGENCE_MM = 0.05
EPSILON = 1e-6


def resample_antialiased(volume: Volume, grid: Grid) -> Volume:
    """Resample `volume` to a coarser `grid`, after averaging blocks of voxels that fit in one."""
    box = get_overlap_box(volume.grid, grid.crop_to_shape((-1, -1, -1), np.add(grid.shape, 2)))
    if not volume.array[box].size:
        return Volume(np.zeros(grid.shape, np.float32), grid)
    part = volume.crop_to_box(box)
    matching_axes = abs(part.grid.directions @ grid.directions.T).argmax(axis=1)
    ratios = grid.spacing_mm[matching_axes] / part.grid.spacing_mm
    factors = np.clip(ratios + 0.01, 1, part.grid.shape).astype(int)
    array = part.array
    for axis in np.flatnonzero(factors > 1):
        factor, rows = factors[axis], np.moveaxis(array, axis, 0)
        end = len(rows) // factor * factor
        total = sum(rows[start:end:factor] for start in range(factor))
        array = np.moveaxis(total / np.float32(factor), 0, axis)
    origin = part.grid.to_lps((factors - 1) / 2)
    coarse_grid = Grid.from_steps(array.shape, origin, part.grid.steps_mm * factors[:, None])
    return resample_volume(Volume(array, coarse_grid), grid)


def smooth_array(array: Values, sigmas: ArrayLike) -> Values:
    """Apply a Gaussian filter with `sigmas` in voxels, taking zero outside `array`."""
    # On arrays this small, three matrix products are several times faster than ndimage.
    kernels = []
    for size, sigma in zip(array.shape, np.asarray(sigmas), strict=True):
        distances = np.arange(1 - size, size) / sigma
        profile = np.exp(-0.5 * distances**2) * (abs(distances) < 4)
        offsets = np.subtract.outer(np.arange(size), np.arange(size)) + size - 1
        kernels.append((profile / profile.sum()).astype(np.float32)[offsets])
    in_plane = kernels[1] @ array @ kernels[2]
    return np.asarray(kernels[0] @ in_plane.reshape(len(array), -1)).reshape(array.shape)


def extract_features(volume: Volume) -> Volume:
    """Return the band-passed intensities, divided by their local contrast.

    The result is independent of the unit of `volume`, and zero wherever `volume` is zero. The
    filters average measured voxels only, so the border of the field of view makes no edge.
    """
    is_measured = volume.array != 0
    if not is_measured.any():
        return volume
    measured = is_measured.astype(np.float32)

    def compute_local_mean(values: Values, sigma_mm: float) -> Values:
        sigmas = sigma_mm / volume.grid.spacing_mm
        return smooth_array(values, sigmas) / np.maximum(smooth_array(measured, sigmas), EPSILON)

    scaled = volume.array / abs(volume.array).max()
    fine, coarse = (compute_local_mean(scaled, sigma_mm) for sigma_mm in BAND_SIGMAS_MM)
    band = (fine - coarse) * measured
    energy = band**2
    floor = CONTRAST_FLOOR * float(energy[is_measured].mean()) + EPSILON**2
    features = band / np.sqrt(compute_local_mean(energy, CONTRAST_SIGMA_MM) + floor)
    return Volume(features, volume.grid)


@dataclass(frozen=True, eq=False)
class Template:
    """The features of the fixed image, with a non-negative weight for each voxel."""

    features: Volume
    weights: Values

    def flip_axis(self, axis: int) -> Self:
        """Return the mirror image along the array axis `axis`, on the same grid."""
        features = Volume(np.flip(self.features.array, axis), self.features.grid)
        return type(self)(features, np.flip(self.weights, axis))


@dataclass(frozen=True, eq=False)
class Peak:
    """The best translation of a search."""

    offset_lps_mm: Floats
    """From a point of the template to the matching point of the moving image."""
    correlation: float


class TranslationSearch:
    """Correlates templates with the features of one moving image, at every whole-voxel offset.

    The grid of `moving` must have the templates' steps, and be at least as large on every axis.
    """

    def __init__(self, moving: Volume) -> None:
        self._grid = moving.grid
        self._fft_shape = [fft.next_fast_len(size, real=True) for size in moving.grid.shape]
        self._spectra = self._transform(moving.array), self._transform(moving.array**2)

    def find_peaks(self, template: Template, *radii_mm: float) -> list[Peak]:
        """Return the best offset within each of `radii_mm`.

        Unmeasured voxels of the moving image count as uncorrelated, so that an offset cannot win
        by a small overlap.
        """
        grid, weights = template.features.grid, template.weights / template.weights.sum()
        fixed = template.features.array - (weights * template.features.array).sum()
        shape = np.subtract(self._grid.shape, grid.shape) + 1
        covariance = self._correlate(weights * fixed, self._spectra[0], shape)
        energy = np.maximum(self._correlate(weights, self._spectra[1], shape), 1e-3)
        correlations = (covariance / np.sqrt(energy * (weights * fixed**2).sum() + EPSILON)).ravel()
        first_offset = self._grid.origin_lps_mm - grid.origin_lps_mm
        offsets = grid.steps_mm.T @ np.indices(shape, float).reshape(3, -1) + first_offset[:, None]
        distances = np.linalg.norm(offsets, axis=0)
        best = [np.where(distances <= radius, correlations, -1).argmax() for radius in radii_mm]
        return [Peak(offsets[:, index], float(correlations[index])) for index in best]

    def _transform(self, array: Values) -> NDArray[np.complex64]:
        # Axis by axis, so that the zero padding of the later axes is not transformed.
        spectrum = fft.rfft(array, self._fft_shape[2], axis=2)
        for axis in (1, 0):
            spectrum = fft.fft(spectrum, self._fft_shape[axis], axis=axis)
        return np.asarray(spectrum)

    def _correlate(
        self, array: Values, spectrum: NDArray[np.complex64], shape: NDArray[np.int64]
    ) -> Values:
        product = fft.ifft(self._transform(array).conj() * spectrum, axis=0)[: shape[0]]
        product = fft.ifft(product, axis=1)[:, : shape[1]]
        return np.asarray(fft.irfft(product, self._fft_shape[2], axis=2)[..., : shape[2]])


@dataclass(frozen=True, eq=False)
class Distortion:
    """An in-plane displacement field that is quadratic in position around a region.

    It is quadratic inside the ellipsoid inscribed in `grid`, and falls linearly to zero at
    `FADE_RADIUS`, since a polynomial diverges outside the region that it was fitted to.
    """

    grid: Grid
    coefficients_mm: Floats
    """[2, 10]: for the row and column directions of `grid`, one value for each monomial."""

    def get_displacements(self, positions_lps_mm: ArrayLike) -> Floats:
        """Return the LPS vectors [N, 3] from `positions_lps_mm` [N, 3] to their distorted ones."""
        basis = _compute_basis(_normalize_positions(self.grid, positions_lps_mm))
        return np.asarray((self.coefficients_mm @ basis).T @ self.grid.directions[1:])

    def correct_volume(self, volume: Volume) -> Volume:
        """Return `volume` without the distortion, on its own grid.

        Voxels move within their slices only. Cubic interpolation keeps the contrast of small
        structures, and unmeasured voxels stay zero.
        """
        margins = np.ceil((FADE_RADIUS - 1) / 2 * np.array(self.grid.shape))
        support = self.grid.crop_to_shape(-margins, self.grid.shape + 2 * margins)
        box = get_overlap_box(volume.grid, support)
        if not volume.array[box].size or not self.coefficients_mm.any():
            return volume
        part = volume.crop_to_box(box)
        slice_axis = int(abs(part.grid.directions @ self.grid.directions[0]).argmax())
        order = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]
        source = part.array.transpose(order)
        grid = Grid.from_steps(source.shape, part.grid.origin_lps_mm, part.grid.steps_mm[order])
        to_pixels = (self.grid.directions[1:] @ np.linalg.inv(grid.steps_mm))[:, 1:]
        coefficients = (to_pixels.T @ self.coefficients_mm).astype(np.float32)
        pixels = np.indices(source.shape[1:], dtype=np.float32).reshape(2, -1)
        first = _normalize_positions(self.grid, grid.to_lps(np.insert(pixels, 0, 0, axis=0).T))
        slice_step = _normalize_positions(self.grid, grid.to_lps([[1, 0, 0]])) - first[:, :1]
        result = volume.array.copy()
        for index, plane in enumerate(result[box].transpose(order)):
            coordinates = first + index * slice_step
            selected = np.flatnonzero((coordinates**2).sum(axis=0) < FADE_RADIUS**2)
            if selected.size:
                displacements = coefficients @ _compute_basis(coordinates.take(selected, axis=1))
                targets = pixels.take(selected, axis=1) + displacements
                plane.flat[selected] = _interpolate_cubic(source[index], targets)
        return Volume(result, volume.grid)


def _normalize_positions(grid: Grid, positions_lps_mm: ArrayLike) -> Values:
    """Return coordinates [3, N] that run from -1 to 1 across `grid`."""
    coordinates = (2 * grid.to_index(positions_lps_mm) + 1) / grid.shape - 1
    return np.ascontiguousarray(coordinates.T, dtype=np.float32)


def _compute_basis(coordinates: Values) -> Values:
    """Return the monomials [10, N] up to degree 2, the constant first, faded outside radius 1."""
    radius = np.maximum(np.sqrt((coordinates**2).sum(axis=0)), 1)
    factors = [np.ones_like(radius), *(coordinates / radius)]
    monomials = np.array([a * b for a, b in combinations_with_replacement(factors, 2)])
    return np.asarray(monomials * np.maximum((FADE_RADIUS - radius) / (FADE_RADIUS - 1), 0))


def _interpolate_cubic(plane: Values, pixels: Values) -> Values:
    """Sample `plane` at `pixels` [2, N] with the Catmull-Rom kernel, within its range of values."""
    pixels = np.clip(pixels, 0, np.array(plane.shape, np.float32)[:, None] - 1)
    floors = np.floor(pixels)
    t = pixels - floors
    kernel = (
        t * (t * (1 - 0.5 * t) - 0.5),
        t * t * (1.5 * t - 2.5) + 1,
        t * (t * (2 - 1.5 * t) + 0.5),
        t * t * (0.5 * t - 0.5),
    )
    padded, width = np.pad(plane, (1, 2), mode="edge").ravel(), plane.shape[1] + 3
    corners = floors[0].astype(np.intp) * width + floors[1].astype(np.intp)
    values = sum(
        kernel[row][0]
        * sum(
            kernel[column][1] * padded[row * width + column :].take(corners) for column in range(4)
        )
        for row in range(4)
    )
    nearest = padded[corners + (1 + (t[0] > 0.5)) * width + 1 + (t[1] > 0.5)]
    return np.asarray(np.clip(values, plane.min(), plane.max()) * (nearest != 0))


@dataclass(frozen=True, eq=False)
class Registration:
    """The point p of the template matches p + `offset_lps_mm` + the distortion at p."""

    offset_lps_mm: Floats
    distortion: Distortion
    """Its weighted mean over the template is zero."""
    correlation: float
    """Over the measured voxels of the moving image."""
    coverage: float
    """The fraction of the template's weight at which the moving image was measured."""


def refine_registration(template: Template, moving: Volume, offset_lps_mm: Floats) -> Registration:
    """Maximize the correlation with the features `moving`, starting from `offset_lps_mm`.

    The grid of `moving` must have the steps of the template's grid.
    """
    grid, is_used = template.features.grid, template.weights > 0
    positions = grid.to_lps(np.argwhere(is_used))
    weights = template.weights[is_used] / template.weights.sum()
    fixed = template.features.array[is_used]
    basis = _compute_basis(_normalize_positions(grid, positions))
    basis_means = basis[1:] @ weights
    basis = basis[1:] - basis_means[:, None] * basis[0]
    start = moving.grid.to_index(positions + offset_lps_mm).T
    # A difference across the border of the field of view would pull the estimate towards it.
    is_measured = moving.array != 0
    differences = np.gradient(np.where(is_measured, moving.array, np.nan))
    gradients = [
        np.where(np.isnan(difference), 0, difference) / float(spacing_mm)
        for difference, spacing_mm in zip(differences, grid.spacing_mm, strict=True)
    ]
    channels = np.stack([moving.array, is_measured, *gradients], axis=-1)

    # The translation along the three axes, then the distortion along rows and columns, in mm.
    parameters = np.zeros(3 + 2 * len(basis))
    penalties = np.r_[np.full(3, EPSILON), np.full(2 * len(basis), DISTORTION_PENALTY)]
    for _ in range(MAX_ITERATIONS):
        displacements = np.repeat(parameters[:3, None], len(fixed), axis=1)
        displacements[1:] += parameters[3:].reshape(2, -1) @ basis
        indices = start + displacements / grid.spacing_mm[:, None]
        values, measured, *slopes = _interpolate_linear(channels, indices).T
        coverage = float(weights @ measured)
        active = weights * measured / max(coverage, EPSILON)
        target, _ = _standardize_values(fixed, active)
        values, deviation = _standardize_values(values, active)
        correlation = float(active @ (target * values))
        jacobian = np.vstack([*slopes, slopes[1] * basis, slopes[2] * basis]) / deviation
        weighted = jacobian * active
        # The curvature of a correlation peak is proportional to its height.
        hessian = max(correlation, 0.3) * weighted @ jacobian.T + np.diag(penalties)
        gradient = weighted @ (target - correlation * values) - penalties * parameters
        step = np.linalg.solve(hessian, gradient)
        parameters += step
        if abs(step).max() < CONVERGENCE_MM:
            break
    coefficients = parameters[3:].reshape(2, -1)
    distortion = Distortion(grid, np.column_stack([-coefficients @ basis_means, coefficients]))
    offset = offset_lps_mm + parameters[:3] @ grid.directions
    return Registration(offset, distortion, correlation, coverage)


def _standardize_values(values: Values, weights: Values) -> tuple[Values, float]:
    """Return `values` with a weighted mean of 0 and a deviation of 1, and their deviation."""
    centered = values - weights @ values
    deviation = float(np.sqrt(weights @ centered**2)) + EPSILON
    return centered / deviation, deviation


def _interpolate_linear(channels: Values, indices: Floats) -> Values:
    """Sample `channels` [slices, rows, columns, C] at `indices` [3, N], clamped to the array."""
    shape = channels.shape[:3]
    indices = np.clip(indices, 0, np.array(shape)[:, None] - 1.001)
    floors = indices.astype(np.intp)
    upper = (indices - floors).astype(np.float32)
    kernel, corners = (1 - upper, upper), np.ravel_multi_index(tuple(floors), shape)
    rows = channels.reshape(-1, channels.shape[3])
    result = np.zeros((len(corners), rows.shape[1]), np.float32)
    for i, j, k in np.ndindex(2, 2, 2):
        neighbors = rows.take(corners + (i * shape[1] + j) * shape[2] + k, axis=0)
        result += neighbors * (kernel[i][0] * kernel[j][1] * kernel[k][2])[:, None]
    return result
