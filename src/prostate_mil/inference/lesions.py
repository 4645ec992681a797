"""The measurements and the PI-RADS v2.1 sector of each detected lesion."""

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import pdist

from prostate_mil.data.prepared import PERIPHERAL_ZONE, PreparedStudy
from prostate_mil.image.geometry import Floats, Mask, Volume
from prostate_mil.inference.findings import describe_location, measure_mean_adc
from prostate_mil.inference.result import Lesion

_ANTERIOR_STROMA_DEPTH, _ANTERIOR_STROMA_WIDTH = 0.2, 0.25
_MEDIAL_WIDTH = 0.45


def rank_lesions(detection: Volume) -> Mask:
    """Return the components of `detection`, labeled from 1 by falling confidence."""
    labels, count = ndimage.label(detection.array, np.ones((3, 3, 3)))
    confidences = [detection.array[labels == label].max() for label in range(1, count + 1)]
    ranks = np.argsort(np.argsort(np.negative(confidences), stable=True)) + 1
    return Mask(np.array([0, *ranks], np.uint8)[labels], detection.grid)


def describe_lesions(study: PreparedStudy, detection: Volume) -> tuple[Lesion, ...]:
    """Return the components of `detection`, which is on `study.grid`, by falling confidence."""
    ranks, lesions = rank_lesions(detection).array, []
    for rank in range(1, int(ranks.max()) + 1):
        component = ranks == rank
        indices = np.argwhere(component)
        # The centroid of a curved lesion can lie outside it, so its nearest voxel is used.
        offsets_mm = (indices - indices.mean(axis=0)) * study.grid.spacing_mm
        center = indices[np.square(offsets_mm).sum(axis=1).argmin()]
        is_peripheral = bool(np.mean(study.region.array[component] == PERIPHERAL_ZONE) > 0.5)
        location = describe_location(study, center, is_peripheral)
        mask = Mask(component.view(np.uint8), study.grid)
        region = _get_sector_region(study, center, location["zone"])
        lesions.append(
            Lesion(
                rank=rank,
                confidence=round(float(detection.array[component].max()), 4),
                max_diameter_mm=round(_measure_axial_diameter(component, study.grid.spacing_mm), 1),
                volume_ml=round(mask.get_volume_ml(), 2),
                mean_adc=measure_mean_adc(study, mask),
                sector=" ".join(filter(None, (location["side"], location["level"], region))),
                **location,
            )
        )
    return tuple(lesions)


def _measure_axial_diameter(component: np.ndarray, spacing_mm: Floats) -> float:
    """Return the longest diameter within any slice, as PI-RADS measures it."""
    borders = (plane & ~ndimage.binary_erosion(plane) for plane in component if plane.any())
    distances = (pdist(np.argwhere(border) * spacing_mm[1:]).max(initial=0) for border in borders)
    return float(max(distances) + spacing_mm[1:].mean())


def _get_sector_region(study: PreparedStudy, center: np.ndarray, zone: str | None) -> str:
    """Return the sector within a level, such as `PZpl`, from the position in the gland's slice."""
    if zone is None:
        return ""
    rows, columns = np.nonzero(study.region.array[center[0]])
    depth = (center[1] - rows.min()) / max(np.ptp(rows), 1)
    width = abs(2 * (center[2] - columns.min()) / max(np.ptp(columns), 1) - 1)
    if zone == "peripheral":
        return "PZa" if depth < 0.5 else "PZpm" if width < _MEDIAL_WIDTH else "PZpl"
    if depth < _ANTERIOR_STROMA_DEPTH and width < _ANTERIOR_STROMA_WIDTH:
        return "AS"
    return "TZa" if depth < 0.5 else "TZp"
