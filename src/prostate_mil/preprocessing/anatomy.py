"""Checks that a T2 and its gland mask show the anatomy of a pelvis in the stated orientation.

The evidence is the mean brightness of a few fixed regions around the gland, so it needs no
zones and holds for any segmenter. The segmenter is consulted only where that evidence is weak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Floats, Grid, Mask, Volume
from prostate_mil.image.registration import extract_features, resample_antialiased
from prostate_mil.image.resampling import resample_mask

type Segment = Callable[[Volume], Mask]
"""Returns the zones of a T2, or raises StudyError where it finds no gland."""

WORKING_SPACING_MM = np.array([3.0, 2.0, 2.0])
OUTER_UNIT_MM = 20.0
MIDLINE_SEARCH_EXTENT_MM = np.array([18.0, 50.0, 100.0])
RIM_WIDTH_VOXELS = 3

MIN_ORIENTATION_SCORE = -0.3
MIN_FLIPPED_SCORE_GAIN = 0.4

# A supplied mask beyond one of these limits is compared with the segmenter's.
MIN_TYPICAL_ORIENTATION_SCORE = 0.45
MAX_TYPICAL_MIDLINE_OFFSET_MM = 10.0
MIN_TYPICAL_VOLUME_ML = 15.0
MIN_TYPICAL_SOLIDITY = 0.75
MIN_TYPICAL_ASPECT_RATIO = 0.65
MAX_TYPICAL_RIM_CONTRAST = 0.03

# Limits of that comparison.
MIN_OVERLAP_FRACTION = 0.55
MIN_ZONE_FRACTION = 0.25
MIN_ORIENTATION_SCORE_GAIN = 0.2

# No gland is beyond one of these limits, so they apply where the segmenter fails.
MAX_MIDLINE_OFFSET_MM = 18.0
MIN_SOLIDITY = 0.5
MIN_ASPECT_RATIO = 0.4

_FLIPPED_MESSAGE = (
    "the scan seems flipped front to back: its orientation score, from the bladder, rectum and "
    "peripheral zone, {}. Convert it again from DICOM, with a tool that keeps the orientation."
)
_MISPLACED_MESSAGE = (
    "its gland mask is not on the gland: {}. Check that the mask belongs to this T2 and kept its "
    "position when it was saved, or omit it."
)
_PARTIAL_MESSAGE = (
    "its gland mask is only a part of the gland: {}. Supply a mask of the whole gland, not of one "
    "zone, a lesion or a few slices, or omit it."
)


class Region(NamedTuple):
    """Coordinate ranges in which the gland spans -1 to 1, and each further unit is 20 mm.

    The region includes its left-right mirror image.
    """

    superior: tuple[float, float]
    posterior: tuple[float, float]
    lateral: tuple[float, float]


BRIGHT_REGIONS = (
    # The ischioanal fat, against the pubic bones and the obturator muscles.
    Region(superior=(-1.4, -0.3), posterior=(1.4, 2.2), lateral=(0.8, 1.6)),
    # The bladder and the retropubic fat, against the rectum.
    Region(superior=(0.3, 1.2), posterior=(-1.9, -1.1), lateral=(0.0, 0.4)),
    # The peripheral zone, against the anterior stroma and the transition zone.
    Region(superior=(-0.6, 0.3), posterior=(0.4, 0.85), lateral=(0.0, 0.7)),
)
"""Each is brighter in T2 than its front-back mirror image."""
POSTERIOR_REGION = Region(superior=(-0.6, 0.6), posterior=(0.4, 2.2), lateral=(0.0, 1.0))


def compute_orientation_score(t2: Volume, gland: Mask) -> float:
    """Return about 1 for a pelvis that lies as its header says, and -1 for one flipped in y.

    The score is the sum, over `BRIGHT_REGIONS`, of the mean intensity rank minus that of the mirror
    image. `t2` is finite, and `gland` is in LPS order.
    """
    return _Neighborhood.from_gland(t2, gland).compute_orientation_score()


def check_orientation(t2: Volume, gland: Mask | None, segment: Segment | None = None) -> None:
    """Raise StudyError if the voxels of `t2` are flipped front to back against its header.

    Args:
        t2: Finite values, with any axis order.
        gland: In LPS order, or None if the segmenter found no gland. Check a supplied mask first,
            since a misplaced one can fail here too.
        segment: The source of `gland`, unless that was supplied. A segmenter can outline the wrong
            organ in a flipped scan, so a low score is compared with that of a flipped copy.
    """
    score = 0.0 if gland is None else compute_orientation_score(t2, gland)
    if score < MIN_ORIENTATION_SCORE:
        finding = f"is {score:.2f}, under the limit of {MIN_ORIENTATION_SCORE:g}"
        raise StudyError(_FLIPPED_MESSAGE.format(finding))
    if segment is None or score >= MIN_TYPICAL_ORIENTATION_SCORE:
        return
    t2 = t2.reorient_to_lps()
    flipped = Volume(t2.array[:, ::-1].copy(), t2.grid)
    if (flipped_gland := _find_gland(flipped, segment)) is None:
        return
    flipped_score = compute_orientation_score(flipped, flipped_gland)
    limit = max(score, 0) + MIN_FLIPPED_SCORE_GAIN
    if flipped_score > limit:
        finding = f"is {flipped_score:.2f} for a flipped copy, over the limit of {limit:.2f}"
        raise StudyError(_FLIPPED_MESSAGE.format(finding))


def _find_gland(t2: Volume, segment: Segment) -> Mask | None:
    """Return the segmenter's mask, cropped and in LPS order, or None if it finds no gland."""
    try:
        gland = segment(t2)
    except StudyError:
        return None
    return gland.crop_to_labels().reorient_to_lps() if gland.array.any() else None


def check_supplied_mask(t2: Volume, gland: Mask, segment: Segment) -> list[str]:
    """Check that the supplied mask `gland` outlines the whole gland, and return the warnings.

    Args:
        t2: Finite values, with any axis order.
        gland: On the T2's lattice, in LPS order and cropped to its labels.
        segment: It is called only if the position or shape of `gland` is atypical, and overrules
            `gland` only with a more typical mask.

    Raises:
        StudyError: If `gland` lies elsewhere, or is a small part of the gland.
    """
    supplied = _MaskEvidence.from_mask(t2, gland)
    if not supplied.anomalies:
        return []
    segmented = _find_gland(t2, segment)
    if segmented is not None and _compare_masks(t2, gland, supplied, segmented):
        return []
    _check_evidence(supplied)
    return [f"the gland mask is atypical ({', '.join(supplied.anomalies)}), so review its outline"]


@dataclass(frozen=True)
class _MaskEvidence:
    """Measurements that tell a whole gland from a misplaced or partial mask."""

    orientation_score: float
    midline_offset_mm: float
    volume_ml: float
    solidity: float
    """The volume, relative to that of the ellipsoid with the same variance along each axis."""
    aspect_ratio: float
    """The height, relative to the mean of width and depth."""
    rim_contrast: float
    """Positive where a bright peripheral zone lies just outside the mask."""

    @classmethod
    def from_mask(cls, t2: Volume, gland: Mask) -> Self:
        neighborhood = _Neighborhood.from_gland(t2, gland)
        _, radii_mm = _fit_ellipsoid(gland)
        return cls(
            orientation_score=neighborhood.compute_orientation_score(),
            midline_offset_mm=_measure_midline_offset(t2, gland),
            volume_ml=gland.get_volume_ml(),
            solidity=1000 * gland.get_volume_ml() / float(4 / 3 * np.pi * radii_mm.prod()),
            aspect_ratio=float(radii_mm[0] / radii_mm[1:].mean()),
            rim_contrast=neighborhood.compute_rim_contrast(gland),
        )

    @property
    def anomalies(self) -> list[str]:
        findings = {
            "unusual surroundings": self.orientation_score < MIN_TYPICAL_ORIENTATION_SCORE,
            "off the midline": self.midline_offset_mm > MAX_TYPICAL_MIDLINE_OFFSET_MM,
            "small": self.volume_ml < MIN_TYPICAL_VOLUME_ML,
            "concave": self.solidity < MIN_TYPICAL_SOLIDITY,
            "flat": self.aspect_ratio < MIN_TYPICAL_ASPECT_RATIO,
            "bright tissue behind it": self.rim_contrast > MAX_TYPICAL_RIM_CONTRAST,
        }
        return [name for name, is_present in findings.items() if is_present]


def _compare_masks(t2: Volume, gland: Mask, supplied: _MaskEvidence, segmented: Mask) -> bool:
    """Return whether `segmented` agrees with `gland`. Raise StudyError if it refutes `gland`."""
    is_covered = resample_mask(gland, segmented.grid).array > 0
    parts = (
        ("gland", segmented.array > 0, MIN_OVERLAP_FRACTION),
        ("peripheral zone", segmented.array == PERIPHERAL_ZONE, MIN_ZONE_FRACTION),
        ("transition zone", segmented.array == TRANSITION_ZONE, MIN_ZONE_FRACTION),
    )
    omissions = [
        f"it covers {fraction:.0%} of the {name} that the segmenter finds, under the limit of "
        f"{limit:.0%}"
        for name, is_part, limit in parts
        if is_part.any() and (fraction := is_covered[is_part].mean()) < limit
    ]
    if not omissions:
        return True
    shared_ml = int(is_covered[segmented.array > 0].sum()) * segmented.grid.voxel_ml
    inside_fraction = shared_ml / supplied.volume_ml
    # The segmenter can be the one that is wrong, so the image has to side with it.
    reference = _MaskEvidence.from_mask(t2, segmented)
    if inside_fraction < MIN_OVERLAP_FRACTION:
        score_limit = supplied.orientation_score + MIN_ORIENTATION_SCORE_GAIN
        if reference.orientation_score > max(score_limit, MIN_TYPICAL_ORIENTATION_SCORE):
            finding = (
                f"{inside_fraction:.0%} of it lies in the gland that the segmenter finds, under "
                f"the limit of {MIN_OVERLAP_FRACTION:.0%}"
            )
            raise StudyError(_MISPLACED_MESSAGE.format(finding))
    elif len(reference.anomalies) < len(supplied.anomalies):
        raise StudyError(_PARTIAL_MESSAGE.format(omissions[0]))
    return False


def _check_evidence(evidence: _MaskEvidence) -> None:
    """Raise StudyError if `evidence` rules out a whole gland, whatever the segmenter finds."""
    if (
        evidence.midline_offset_mm > MAX_MIDLINE_OFFSET_MM
        and evidence.orientation_score < MIN_TYPICAL_ORIENTATION_SCORE
    ):
        finding = (
            f"its center is {evidence.midline_offset_mm:.0f} mm from the midline of the pelvis, "
            f"over the limit of {MAX_MIDLINE_OFFSET_MM:g} mm"
        )
        raise StudyError(_MISPLACED_MESSAGE.format(finding))
    for name, value, limit in (
        ("height is {:.0%} of its width", evidence.aspect_ratio, MIN_ASPECT_RATIO),
        ("volume is {:.0%} of a solid ellipsoid's", evidence.solidity, MIN_SOLIDITY),
    ):
        if value < limit:
            finding = f"its {name.format(value)}, under the limit of {limit:.0%}"
            raise StudyError(_PARTIAL_MESSAGE.format(finding))


@dataclass(frozen=True, eq=False)
class _Neighborhood:
    """The T2 on a coarse grid that is centered on the gland and has the axes of its mask."""

    ranks: Floats
    """Intensity ranks from 0 to 1, which are comparable between scanners. NaN outside the scan."""
    grid: Grid
    coordinates: tuple[Floats, ...]
    """One array for each axis, in the units of `Region`. They broadcast to the grid's shape."""

    @classmethod
    def from_gland(cls, t2: Volume, gland: Mask) -> Self:
        center_lps_mm, radii_mm = _fit_ellipsoid(gland)
        grid = _create_centered_grid(gland, center_lps_mm, radii_mm + 1.2 * OUTER_UNIT_MM)
        values = resample_antialiased(t2, grid).array
        is_scanned = values != 0
        ranks = np.full(grid.shape, np.nan)
        _, inverse, counts = np.unique(values[is_scanned], return_inverse=True, return_counts=True)
        ranks[is_scanned] = (counts.cumsum() - counts / 2)[inverse] / max(len(inverse), 1)
        coordinates = []
        for size, spacing, radius in zip(grid.shape, grid.spacing_mm, radii_mm, strict=True):
            offsets = (np.arange(size) - size // 2) * spacing
            inner = offsets.clip(-radius, radius)
            coordinates.append(inner / radius + (offsets - inner) / OUTER_UNIT_MM)
        return cls(ranks, grid, np.ix_(*coordinates))

    def select_region(self, region: Region) -> NDArray[np.bool_]:
        superior, posterior, left = self.coordinates
        selected = np.ones(self.grid.shape, bool)
        for values, (low, high) in zip((superior, posterior, abs(left)), region, strict=True):
            selected &= (low <= values) & (values <= high)
        return selected

    def compute_orientation_score(self) -> float:
        contrast = self.ranks - self.ranks[:, ::-1]
        return sum(_compute_mean(contrast[self.select_region(region)]) for region in BRIGHT_REGIONS)

    def compute_rim_contrast(self, gland: Mask) -> float:
        """Return the mean rank just outside the posterior outline, minus that just inside it."""
        inside = resample_mask(gland, self.grid).array > 0
        in_plane = ndimage.generate_binary_structure(2, 1)[None]
        outer = ndimage.binary_dilation(inside, in_plane, RIM_WIDTH_VOXELS) & ~inside
        inner = ~ndimage.binary_erosion(inside, in_plane, RIM_WIDTH_VOXELS) & inside
        region = self.select_region(POSTERIOR_REGION)
        return _compute_mean(self.ranks[region & outer]) - _compute_mean(self.ranks[region & inner])


def _compute_mean(values: Floats) -> float:
    """Return the mean of the finite `values`, or 0, which is no evidence, if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else 0.0


def _fit_ellipsoid(gland: Mask) -> tuple[Floats, Floats]:
    """Return the LPS centroid, and the radii of the ellipsoid with the same variance per axis."""
    inside = gland.array > 0
    plane = inside.sum(axis=0)
    means, variances = [], []
    for counts in (inside.sum(axis=(1, 2)), plane.sum(axis=1), plane.sum(axis=0)):
        indices = np.arange(len(counts))
        means.append(np.average(indices, weights=counts))
        # A voxel is a box, not a point, which adds 1/12.
        variances.append(np.average((indices - means[-1]) ** 2, weights=counts) + 1 / 12)
    return gland.grid.to_lps(means), np.sqrt(5 * np.array(variances)) * gland.grid.spacing_mm


def _create_centered_grid(gland: Mask, center_lps_mm: Floats, half_extent_mm: Floats) -> Grid:
    half_shape = np.ceil(half_extent_mm / WORKING_SPACING_MM)
    steps = gland.grid.directions * WORKING_SPACING_MM[:, None]
    return Grid.from_steps(2 * half_shape + 1, center_lps_mm - half_shape @ steps, steps)


def _measure_midline_offset(t2: Volume, gland: Mask) -> float:
    """Return the distance in mm from the gland's centroid to the T2's plane of symmetry."""
    center_lps_mm, _ = _fit_ellipsoid(gland)
    grid = _create_centered_grid(gland, center_lps_mm, MIDLINE_SEARCH_EXTENT_MM)
    rows = extract_features(resample_antialiased(t2, grid)).array.reshape(-1, grid.shape[2])
    # Columns i and j are mirror images about the plane (i + j) / 2.
    columns = np.arange(grid.shape[2])
    symmetry = np.bincount(np.add.outer(columns, columns).ravel(), (rows.T @ rows).ravel())
    return float(abs(symmetry.argmax() - columns[-1]) / 2 * grid.spacing_mm[2])
