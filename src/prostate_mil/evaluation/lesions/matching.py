"""Matching of lesion candidates to reference lesions, by the rules of picai_eval."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from prostate_mil.errors import StudyError
from prostate_mil.evaluation.lesions.outcome import MIN_IOU, LesionMatches
from prostate_mil.evaluation.lesions.sparse_image import SparseImage
from prostate_mil.image.geometry import Grid, Mask
from prostate_mil.image.limits import check_voxel_count
from prostate_mil.image.resampling import get_overlap_box, resample_mask

Ints = NDArray[np.intp]

_CONNECTIVITY_26 = np.ones((3, 3, 3), dtype=bool)
# picai_eval's smoothing term. It decides between assignments whose IoUs are otherwise equal.
_IOU_EPSILON = 1e-8


def match_lesions(detection_map: SparseImage, lesion_mask: SparseImage) -> LesionMatches:
    """Assign candidates to lesions one to one, maximizing the hits and then their total IoU.

    Candidates and lesions are 26-connected components. An unassigned candidate that overlaps a
    lesion by `MIN_IOU` is neither a true nor a false positive. Overlaps are measured on the voxel
    lattice of `detection_map`.

    Raises:
        StudyError: `detection_map` is a probability map, or the two images do not overlap in
            patient space.
    """
    candidate_indices, candidate_count = _label_components(detection_map)
    if (value_count := len(np.unique(detection_map.values))) > candidate_count:
        raise StudyError(
            f"the detection map has {value_count:,} distinct values in {candidate_count:,} "
            "connected components, so it is a probability map. Extract lesion candidates first, "
            "each with a single confidence."
        )
    confidences = np.zeros(candidate_count, dtype=np.float32)
    np.maximum.at(confidences, candidate_indices, detection_map.values)
    candidate_sizes = np.bincount(candidate_indices)

    lesions = list(_iter_lesions(lesion_mask, detection_map.grid))
    ious = np.zeros((len(lesions), candidate_count))
    for row, (lesion_size, flat_indices) in zip(ious, lesions, strict=True):
        is_inside = np.isin(detection_map.flat_indices, flat_indices, assume_unique=True)
        intersections = np.bincount(candidate_indices[is_inside], minlength=candidate_count)
        unions = candidate_sizes + lesion_size - intersections
        row[:] = (intersections + _IOU_EPSILON) / (unions + _IOU_EPSILON)

    is_hit = ious >= MIN_IOU
    rows, columns = linear_sum_assignment(np.where(is_hit, 1 + ious, 0), maximize=True)
    return LesionMatches(
        lesion_count=len(lesions),
        true_positives=tuple(confidences[columns[is_hit[rows, columns]]].tolist()),
        false_positives=tuple(confidences[~is_hit.any(axis=0)].tolist()),
        max_confidence=float(confidences.max(initial=0)),
        is_resampled=bool(lesions) and not lesion_mask.grid.matches(detection_map.grid),
    )


def _label_components(image: SparseImage) -> tuple[Ints, int]:
    """Return each voxel's component index, in raster order, and the number of components."""
    if not len(image.flat_indices):
        return np.empty(0, dtype=np.intp), 0
    # Shrinking each run of empty planes to one plane preserves connectivity and raster order.
    compact = []
    for coordinates in image.coordinates:
        is_occupied = np.bincount(coordinates) > 0
        is_kept = is_occupied | np.r_[False, is_occupied[:-1]]
        compact.append((np.cumsum(is_kept) - 1)[coordinates])
    foreground = np.zeros([coordinates.max() + 1 for coordinates in compact], dtype=bool)
    foreground[tuple(compact)] = True
    labels, count = ndimage.label(foreground, _CONNECTIVITY_26)
    return labels[tuple(compact)].astype(np.intp) - 1, int(count)


def _iter_lesions(mask: SparseImage, grid: Grid) -> Iterator[tuple[int, Ints]]:
    """Yield each lesion's voxel count on the lattice of `grid`, and its flat indices in `grid`.

    Lesions are separated on the mask's own grid, so resampling cannot merge, split or remove one.
    """
    lesion_indices, lesion_count = _label_components(mask)
    if not lesion_count:
        return
    if mask.grid.matches(grid):
        for index in range(lesion_count):
            flat_indices = mask.flat_indices[lesion_indices == index]
            yield len(flat_indices), flat_indices
        return
    if any(side.start >= side.stop for side in get_overlap_box(grid, mask.grid)):
        raise StudyError(
            "the lesion mask and the detection map do not overlap in patient space. Check that "
            "both belong to this study and have the origin and orientation of its scans."
        )
    mask_coordinates = mask.coordinates
    for index in range(lesion_count):
        coordinates = _resample_lesion(
            mask_coordinates[:, lesion_indices == index], mask.grid, grid
        )
        is_inside = ((coordinates >= 0) & (coordinates < np.array(grid.shape)[:, None])).all(axis=0)
        flat_indices = np.ravel_multi_index(tuple(coordinates[:, is_inside]), grid.shape)
        yield coordinates.shape[1], np.asarray(flat_indices)


def _resample_lesion(coordinates: Ints, source: Grid, target: Grid) -> Ints:
    """Map voxel indices [3, voxels] to the lattice of `target`, extended beyond its bounds."""
    # The margin keeps the lesion's boundary away from the edge of the cropped image.
    start = coordinates.min(axis=1) - 1
    array = np.zeros(coordinates.max(axis=1) - start + 2, dtype=np.uint8)
    array[tuple(coordinates - start[:, None])] = 1
    lesion = Mask(array, source.crop_to_shape(start, array.shape))

    corners = target.to_index(lesion.grid.corners_lps_mm)
    target_start = np.floor(corners.min(axis=0)).astype(np.intp)
    shape = np.ceil(corners.max(axis=0)).astype(np.intp) - target_start + 1
    check_voxel_count(math.prod(shape.tolist()), "A lesion on the grid of the detection map")
    resampled = resample_mask(lesion, target.crop_to_shape(target_start, shape))
    return np.asarray(np.array(np.nonzero(resampled.array)) + target_start[:, None])
