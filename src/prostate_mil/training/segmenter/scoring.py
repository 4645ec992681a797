"""Dice scores, volume error and lesion coverage of a segmenter against reference masks."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from prostate_mil.data.prepared import PERIPHERAL_ZONE, GlandVolumes
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.segmentation.segmenter import Segmenter


class Overlap(NamedTuple):
    """The agreement of a predicted mask with a reference mask."""

    dice: float
    volume_error: float
    """As a fraction of the reference volume. It is positive if the prediction is larger."""
    peripheral_dice: float | None
    """None if the reference has no zones."""

    @classmethod
    def from_masks(cls, predicted: Mask, reference: Mask) -> Self:
        """Compare `predicted` with `reference`, which must be on the same grid."""
        peripheral_dice = None
        if GlandVolumes.from_mask(reference).peripheral_zone_ml is not None:
            peripheral_dice = _compute_dice(
                predicted.array == PERIPHERAL_ZONE, reference.array == PERIPHERAL_ZONE
            )
        dice = _compute_dice(predicted.array > 0, reference.array > 0)
        return cls(dice, predicted.get_volume_ml() / reference.get_volume_ml() - 1, peripheral_dice)


def score_segmenter(segmenter: Segmenter, t2: Volume, reference: Mask) -> Overlap:
    """Segment `t2` and compare the mask with `reference`. A rejected scan has a Dice of 0."""
    return Overlap.from_masks(predict_mask_or_empty(segmenter, t2), reference)


def predict_mask_or_empty(segmenter: Segmenter, t2: Volume) -> Mask:
    """Return the zone labels of `t2`, or an empty mask if `segmenter` rejects it."""
    try:
        return segmenter(t2)
    except StudyError:
        return Mask(np.zeros(t2.grid.shape, np.uint8), t2.grid)


def compute_lesion_coverage(gland: Mask, lesions: Mask, margins_mm: Sequence[float]) -> list[float]:
    """Return the fraction of `lesions` within each Euclidean distance in `margins_mm` of `gland`.

    Both masks must be on the same grid, and `lesions` must not be empty.
    """
    if not gland.array.any():
        return [0.0] * len(margins_mm)
    distances_mm = ndimage.distance_transform_edt(gland.array == 0, gland.grid.spacing_mm)
    lesion_distances_mm = distances_mm[lesions.array > 0]
    # The tolerance includes the adjacent slice if a margin equals the slice spacing.
    return [float(np.mean(lesion_distances_mm <= margin + 1e-3)) for margin in margins_mm]


def _compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))
