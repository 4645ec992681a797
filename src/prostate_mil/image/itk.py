"""Conversions to and from SimpleITK images, whose axis order is reversed."""

import numpy as np
import SimpleITK as sitk

from prostate_mil.image.geometry import Grid, Mask, Volume


def get_itk_grid(image: sitk.Image) -> Grid:
    """Return the grid of a 3-D SimpleITK image."""
    steps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid.from_steps(image.GetSize()[::-1], image.GetOrigin(), steps.T[::-1])


def get_itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    """Return the origin, spacing and direction of `grid` in SimpleITK's convention."""
    direction = grid.directions[::-1].T.ravel()
    return grid.origin_lps_mm.tolist(), grid.spacing_mm[::-1].tolist(), direction.tolist()


def convert_to_itk(source: Volume | Mask) -> sitk.Image:
    """Return a SimpleITK copy of `source` with the same geometry."""
    image = sitk.GetImageFromArray(source.array)
    origin, spacing, direction = get_itk_geometry(source.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image
