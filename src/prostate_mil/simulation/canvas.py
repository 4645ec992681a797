"""Rasterization of soft-edged ellipsoids of tissue into a volume."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from prostate_mil.image.geometry import Grid

type ScalarField = NDArray[np.float32]


class Tissue(NamedTuple):
    """The noise-free MR properties of a tissue."""

    t2: float
    """Signal in the T2-weighted image."""
    b0: float
    """Signal in the diffusion sequence at b = 0, where fat is suppressed."""
    adc: float
    """In 1e-6 mm2/s."""


@dataclass(frozen=True)
class Region:
    """The volume fraction, from 0 to 1, that a structure occupies in each voxel of `box`."""

    box: tuple[slice, ...]
    fractions: ScalarField

    def apply_mask(self, mask: ScalarField) -> Self:
        """Return the region multiplied by `mask`, which covers the full grid."""
        return replace(self, fractions=self.fractions * mask[self.box])

    def to_field(self, grid: Grid) -> ScalarField:
        """Return the fractions on the full `grid`, with 0 outside `box`."""
        field = np.zeros(grid.shape, np.float32)
        field[self.box] = self.fractions
        return field


class Canvas:
    """One map per `Tissue` property, on a grid.

    Positions are (superior, posterior, left) offsets in mm from the voxel index `center_index`.
    """

    def __init__(
        self, grid: Grid, center_index: ArrayLike, background: Tissue, rng: np.random.Generator
    ) -> None:
        self.grid, self.center_index, self._rng = grid, np.asarray(center_index), rng
        self.tissue_maps = np.empty((3, *grid.shape), np.float32)
        self.tissue_maps[:] = np.reshape(background, (3, 1, 1, 1))
        self._surface_noise = self.sample_texture(5.0)

    def sample_texture(self, scale_mm: float) -> ScalarField:
        """Return smooth noise of unit variance, with a correlation length of about `scale_mm`."""
        step = np.maximum(scale_mm // self.grid.spacing_mm, 1).astype(int)
        field = self._rng.standard_normal(self.grid.shape // step + 2, dtype=np.float32)
        for axis, size in enumerate(self.grid.shape):
            field = field.repeat(step[axis], axis).take(range(size), axis)
            field = ndimage.uniform_filter1d(field, step[axis], axis)
        return np.asarray(field / field.std())

    def to_position_mm(self, index: ArrayLike) -> NDArray[np.float64]:
        """Return the position of the voxel at `index`."""
        return np.asarray((index - self.center_index) * self.grid.spacing_mm)

    def create_ellipsoid(
        self,
        position_mm: ArrayLike,
        radii_mm: ArrayLike,
        roughness_mm: float = 0.5,
        edge_width_mm: float = 1.2,
    ) -> Region:
        """Return an ellipsoid with a perturbed, soft surface.

        Args:
            position_mm: The center.
            radii_mm: One radius per axis, or one for all.
            roughness_mm: The standard deviation of the surface perturbation.
            edge_width_mm: The distance over which the fraction falls from 1 to 0.
        """
        spacing, radii = self.grid.spacing_mm, np.broadcast_to(radii_mm, 3)
        center = self.center_index + np.asarray(position_mm) / spacing
        extent = (radii + 3 * roughness_mm + edge_width_mm) / spacing
        bounds = np.clip([center - extent, center + extent + 1], 0, self.grid.shape).astype(int)
        box = tuple(slice(start, stop) for start, stop in bounds.T)
        superior, posterior, left = (
            np.square((indices - center[axis]) * spacing[axis] / radii[axis], dtype=np.float32)
            for axis, indices in enumerate(np.ogrid[box])
        )
        depth_mm = (1 - np.sqrt(superior + posterior + left)) * float(radii.min())
        perturbed_depth_mm = depth_mm + roughness_mm * self._surface_noise[box]
        return Region(box, np.clip(perturbed_depth_mm / edge_width_mm + 0.5, 0, 1))

    def paint_region(self, region: Region, tissue: Tissue) -> None:
        """Blend `tissue` into the maps, weighted by the fractions of `region`."""
        for tissue_map, value in zip(self.tissue_maps, tissue, strict=True):
            tissue_map[region.box] += region.fractions * (float(value) - tissue_map[region.box])

    def paint_ellipsoid(
        self, tissue: Tissue, position_mm: ArrayLike, radii_mm: ArrayLike, roughness_mm: float = 0.5
    ) -> None:
        """Blend `tissue` into the region that `create_ellipsoid` returns for these arguments."""
        self.paint_region(self.create_ellipsoid(position_mm, radii_mm, roughness_mm), tissue)
