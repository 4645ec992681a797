"""Lesion candidates: the connected components of a lesion map."""

import numpy as np
from scipy import ndimage

from prostate_mil.image.geometry import Volume

MAX_LESIONS = 5
MIN_CONFIDENCE = 0.5

_OUTLINE_PEAK_FRACTION = 0.4
_MIN_LESION_ML = 0.03
_NEIGHBORHOOD = np.ones((3, 3, 3), bool)


def extract_candidates(lesion_map: Volume) -> Volume:
    """Return a detection map: separate components that each hold their peak, and zero elsewhere.

    A lesion is grown from the highest remaining peak down to a fraction of that peak, so that
    its outline does not depend on its confidence. A component that touches a stronger one is its
    shoulder, and is dropped.
    """
    remaining, detections = lesion_map.array.copy(), np.zeros(lesion_map.grid.shape, np.float32)
    is_near_used = np.zeros(remaining.shape, bool)
    lesion_count = 0
    while lesion_count < MAX_LESIONS and (confidence := remaining.max()) >= MIN_CONFIDENCE:
        labels, _ = ndimage.label(remaining >= _OUTLINE_PEAK_FRACTION * confidence, _NEIGHBORHOOD)
        component = labels == labels.flat[remaining.argmax()]
        is_large = component.sum() * lesion_map.grid.voxel_ml >= _MIN_LESION_ML
        if is_large and not is_near_used[component].any():
            detections[component] = round(float(confidence), 4)
            lesion_count += 1
        remaining[component] = 0
        is_near_used |= ndimage.maximum_filter(component, 3)
    return Volume(detections, lesion_map.grid)
