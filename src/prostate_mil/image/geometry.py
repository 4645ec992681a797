"""Voxel grids, and arrays with a position in patient space.

Arrays are indexed (slice, row, column), and so are shapes, spacings and indices. Patient space is
LPS in millimeters: x increases to the patient's left, y to posterior, and z to superior.
"""

from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, int, int]
Box = tuple[slice, ...]
Floats = NDArray[np.float64]


def get_box_start(box: Box) -> NDArray[np.int64]:
    """Return the lowest index of `box` along each axis."""
    return np.array([axis_slice.start for axis_slice in box], np.int64)


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxel centers in patient space: `affine` maps (slice, row, column, 1) to (x, y, z, 1)."""

    shape: Shape
    affine: Floats

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=np.float64)
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise ValueError(f"shape must be three positive sizes, got {self.shape}")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise ValueError("affine must be a finite, invertible 4 x 4 matrix")
        affine.flags.writeable = False
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    @classmethod
    def from_steps(cls, shape: ArrayLike, origin_lps_mm: ArrayLike, steps_mm: ArrayLike) -> Self:
        """Build a grid from the first voxel's center and one LPS step vector per axis."""
        affine = np.eye(4)
        affine[:3, :3] = np.transpose(steps_mm)
        affine[:3, 3] = origin_lps_mm
        return cls(tuple(np.asarray(shape)), affine)

    @property
    def origin_lps_mm(self) -> Floats:
        return self.affine[:3, 3]

    @property
    def steps_mm(self) -> Floats:
        """The LPS vector from one voxel to the next, with one row per axis."""
        return self.affine[:3, :3].T

    @property
    def spacing_mm(self) -> Floats:
        return np.asarray(np.linalg.norm(self.steps_mm, axis=1))

    @property
    def directions(self) -> Floats:
        """The LPS unit vector of each axis, with one row per axis."""
        return self.steps_mm / self.spacing_mm[:, None]

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.steps_mm))) / 1000

    @property
    def corners_lps_mm(self) -> Floats:
        """The eight outer corners of the field of view."""
        return self.to_lps(list(product(*((-0.5, size - 0.5) for size in self.shape))))

    def to_lps(self, index: ArrayLike) -> Floats:
        """Convert integer or fractional indices [..., 3] to patient positions."""
        return np.asarray(np.asarray(index, np.float64) @ self.steps_mm + self.origin_lps_mm)

    def to_index(self, position_lps_mm: ArrayLike) -> Floats:
        """Convert patient positions [..., 3] to fractional indices."""
        offset = np.asarray(position_lps_mm, dtype=np.float64) - self.origin_lps_mm
        return np.asarray(offset @ np.linalg.inv(self.steps_mm))

    def contains(self, position_lps_mm: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each patient position [..., 3] lies inside the field of view."""
        index = self.to_index(position_lps_mm)
        return np.asarray(((index >= -0.5) & (index < np.array(self.shape) - 0.5)).all(axis=-1))

    def crop_to_shape(self, start: ArrayLike, shape: ArrayLike) -> "Grid":
        """Return `shape` voxels of this lattice from index `start`. They may exceed this grid."""
        return Grid.from_steps(shape, self.to_lps(start), self.steps_mm)

    def add_margin(self, margin: Floats) -> "Grid":
        """Return this grid with `margin` more voxels at both ends of each axis."""
        return self.crop_to_shape(-margin, self.shape + 2 * margin)

    def resize_to_shape(self, shape: ArrayLike) -> "Grid":
        """Return a grid of `shape` voxels with the same field of view."""
        zoom = np.divide(self.shape, np.asarray(shape))
        return Grid.from_steps(shape, self.to_lps((zoom - 1) / 2), self.steps_mm * zoom[:, None])

    def matches(self, other: "Grid") -> bool:
        """Return whether `other` has the same voxels, within the precision of a file header."""
        return self.shape == other.shape and np.allclose(
            self.corners_lps_mm, other.corners_lps_mm, atol=0.01, rtol=0
        )


@dataclass(frozen=True, eq=False)
class _Image:
    array: NDArray[Any]
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise ValueError(
                f"array has shape {self.array.shape}, but its grid has shape {self.grid.shape}"
            )

    def reorient_to_lps(self) -> Self:
        """Return the image with slices toward superior, rows posterior and columns left.

        Axes are only permuted and flipped, so oblique slices stay oblique.
        """
        directions_zyx = self.grid.directions[:, ::-1]
        order = list(
            max(permutations(range(3)), key=lambda axes: abs(directions_zyx[axes, (0, 1, 2)]).sum())
        )
        is_flipped = directions_zyx[order, (0, 1, 2)] < 0
        array = np.flip(self.array.transpose(order), tuple(np.flatnonzero(is_flipped)))
        steps = self.grid.steps_mm[order]
        origin = self.grid.origin_lps_mm + (is_flipped * (np.array(array.shape) - 1)) @ steps
        steps = np.where(is_flipped[:, None], -steps, steps)
        return type(self)(array, Grid.from_steps(array.shape, origin, steps))

    def crop_to_box(self, box: Box) -> Self:
        """Return the voxels inside `box`, keeping their patient positions."""
        array = self.array[box]
        return type(self)(array, self.grid.crop_to_shape(get_box_start(box), array.shape))


@dataclass(frozen=True, eq=False)
class Volume(_Image):
    """An intensity image, which may be interpolated."""

    array: NDArray[np.float32]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "array", np.asarray(self.array, dtype=np.float32))


@dataclass(frozen=True, eq=False)
class Mask(_Image):
    """A label image with 0 for the background, which is never interpolated."""

    array: NDArray[np.uint8]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "array", np.asarray(self.array, dtype=np.uint8))

    def get_volume_ml(self, label: int | None = None) -> float:
        """Return the volume of `label`, or of all labels if it is None."""
        selected = self.array if label is None else self.array == label
        return int(np.count_nonzero(selected)) * self.grid.voxel_ml

    def get_bounding_box(self) -> Box:
        """Return the smallest box that contains all labels. The mask must not be empty."""
        projection = self.array.max(axis=0)
        profiles = self.array.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0)
        occupied = map(np.flatnonzero, profiles)
        return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in occupied)

    def crop_to_labels(self) -> Self:
        """Return the mask cropped to its bounding box. The mask must not be empty."""
        return self.crop_to_box(self.get_bounding_box())
