"""Supplied csPCa masks, which supervise the lesion detector."""

from dataclasses import replace

import numpy as np

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.image.geometry import Mask
from prostate_mil.image.resampling import resample_mask

_MIN_INSIDE_FRACTION = 0.2


def add_lesion_mask(study: PreparedStudy, mask: Mask) -> PreparedStudy:
    """Return `study` with the nonzero voxels of `mask`, which may be on any grid, as its lesions.

    A mask that lies mostly outside the analyzed region is ignored, with a warning. The study's
    scan-level label still applies.
    """
    labels = np.minimum(resample_mask(mask, study.grid).array, 1) * (study.region.array > 0)
    lesions, total_ml = Mask(labels, study.grid), mask.get_volume_ml()
    inside_ml, metadata = lesions.get_volume_ml(), study.metadata
    if inside_ml < _MIN_INSIDE_FRACTION * total_ml or (total_ml and mask.array.all()):
        warning = (
            f"its lesion mask is ignored: {inside_ml / total_ml:.0%} of its {total_ml:.1f} mL lie "
            "in the gland or its margin"
        )
        update = {"warnings": (*metadata.warnings, warning)}
        return replace(study, metadata=metadata.model_copy(update=update))
    metadata = metadata.model_copy(update={"lesion_ml": round(inside_ml, 3)})
    return replace(study, metadata=metadata, lesions=lesions)
