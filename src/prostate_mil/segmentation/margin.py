"""The margin around the gland, which is analyzed because cancers bulge through the capsule."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from prostate_mil.image.geometry import Mask

_DISTANCE_PIXEL_MM = 0.8


def add_gland_margin(gland: Mask, margin_mm: float) -> tuple[Mask, NDArray[np.float32]]:
    """Return `gland` dilated by `margin_mm`, and each voxel's distance from `gland` in mm.

    An added voxel takes the label of the nearest zone. Distances are computed at a coarser
    in-plane resolution, which is several times faster.
    """
    if not margin_mm:
        return gland, np.zeros(gland.grid.shape, np.float32)
    spacing_mm, (_, height, width) = gland.grid.spacing_mm, gland.grid.shape
    step = max(round(_DISTANCE_PIXEL_MM / spacing_mm[1:].max()), 1)
    coarse = gland.array[:, ::step, ::step]
    distance_mm, nearest = ndimage.distance_transform_edt(
        coarse == 0, spacing_mm * (1, step, step), return_indices=True
    )
    labels, distance_mm = (
        array.repeat(step, axis=1).repeat(step, axis=2)[:, :height, :width]
        for array in (coarse[tuple(nearest)] * (distance_mm <= margin_mm), distance_mm)
    )
    in_gland = gland.array > 0
    region = Mask(np.where(in_gland, gland.array, labels), gland.grid)
    return region, np.where(in_gland, 0, distance_mm).astype(np.float32)
