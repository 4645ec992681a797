"""Normalization of user-supplied gland masks, on any grid and with any label convention."""

import numpy as np
from scipy import ndimage

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask
from prostate_mil.image.resampling import resample_mask

_MIN_FRACTION_INSIDE_T2 = 0.6
_MIN_COMPONENT_FRACTION = 0.05
"""The size of a connected component, relative to the largest, below which it is an outlier."""


def normalize_mask(mask: Mask, t2_grid: Grid) -> tuple[Mask, list[str]]:
    """Return `mask` on `t2_grid` with canonical labels, and a warning for each correction.

    Raises:
        StudyError: If `mask` is empty, or too much of it lies outside `t2_grid`.
    """
    if not mask.array.any():
        raise StudyError("its gland mask is empty.")
    mask, warnings = _remove_outlier_components(mask.crop_to_labels())
    resampled = resample_mask(mask, t2_grid)
    fraction_inside = resampled.get_volume_ml() / mask.get_volume_ml()
    if fraction_inside < _MIN_FRACTION_INSIDE_T2:
        raise StudyError(
            f"only {fraction_inside:.0%} of its gland mask lies inside the T2; expected at least "
            f"{_MIN_FRACTION_INSIDE_T2:.0%}. Check that the mask belongs to this study and was "
            "saved with its origin and direction."
        )
    indices = np.argwhere(resampled.array)
    labels = resampled.array[tuple(indices.T)]
    unique_labels = set(np.unique(labels).tolist())
    if unique_labels != {PERIPHERAL_ZONE, TRANSITION_ZONE}:
        if len(unique_labels) > 1:
            warnings.append(
                f"the mask's {len(unique_labels)} labels were merged, as they are not zones 1 and 2"
            )
        return Mask(np.minimum(resampled.array, 1), t2_grid), warnings
    # Both label orders are in common use. The peripheral zone is the more posterior one.
    posterior_mm = t2_grid.to_lps(indices)[:, 1]
    peripheral_mm = posterior_mm[labels == PERIPHERAL_ZONE].mean()
    if peripheral_mm >= posterior_mm[labels == TRANSITION_ZONE].mean() - 1:
        return resampled, warnings
    swapped = np.array([0, TRANSITION_ZONE, PERIPHERAL_ZONE], np.uint8)[resampled.array]
    warnings.append("the mask's label 2 lies behind label 1, so it is read as the peripheral zone")
    return Mask(swapped, t2_grid), warnings


def _remove_outlier_components(mask: Mask) -> tuple[Mask, list[str]]:
    """Drop small components, which would be scored and would shift the midline and levels."""
    components, _ = ndimage.label(mask.array, np.ones((3, 3, 3)))
    sizes = np.bincount(components[mask.array > 0])
    is_outlier = (sizes > 0) & (sizes < _MIN_COMPONENT_FRACTION * sizes.max())
    if not is_outlier.any():
        return mask, []
    voxel_count = sizes[is_outlier].sum()
    warning = f"{voxel_count} voxels of the mask lie apart from the gland, and are ignored"
    return Mask(mask.array * ~is_outlier[components], mask.grid), [warning]
