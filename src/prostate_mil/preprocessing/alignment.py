"""Registration of the diffusion images to the T2 around the gland, and its quality control."""

from dataclasses import dataclass

import numpy as np

from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Floats, Grid, Mask, Volume
from prostate_mil.image.registration import (
    Distortion,
    Peak,
    Template,
    TranslationSearch,
    Values,
    extract_features,
    refine_registration,
    resample_antialiased,
    smooth_array,
)

SEARCH_RADIUS_MM = 27.0
WORKING_SPACING_MM = np.array([3.0, 2.0, 2.0])
MAX_FULL_RESOLUTION_ML = 60
"""Larger glands get larger working pixels, which bounds the run time."""
TEMPLATE_MARGIN_MM = 5.0
EDGE_SIGMA_MM = 2.5

MIN_COVERAGE = 0.5
MIN_CORRELATION = 0.32
MIN_LARGE_SHIFT_CORRELATION = 0.45
LARGE_SHIFT_MM = 10.0
"""Real shifts are rarely larger and chance matches often are, so these need more evidence."""
MIN_ALTERNATIVE_GAIN = 0.15
"""A mirrored or displaced match counts only if it is this much better than the one as stored."""
MIN_CHANCE_CORRELATION = 0.4
CHANCE_CORRELATION_AT_1_ML = 2.2
"""It must also exceed chance, which falls with the square root of the gland's volume."""
MAX_DWI_OFFSET_MM = 5.0
T2_SHINE_THROUGH = 0.5
"""The weight of the T2 in the expected DWI, in which that of the ADC is -1."""

UNREGISTERED_WARNING_MM = 4.0
MAX_UNREGISTERED_SHIFT_MM = 7.0

MIRROR_DIRECTIONS = {2: "left to right", 1: "front to back", 0: "head to foot"}


@dataclass(frozen=True, eq=False)
class Alignment:
    """The correction that takes the ADC and the DWI of a study onto its T2."""

    shift_lps_mm: Floats
    """The translation to add to their origins. It is the mean correction over the gland."""
    correlation: float
    """Between the band-passed T2 and ADC in the gland, after the correction."""
    distortion: Distortion | None = None
    """What remains after the translation, in the T2's frame."""

    @property
    def shift_mm(self) -> float:
        """The length of the translation."""
        return float(np.linalg.norm(self.shift_lps_mm))

    def apply(self, volume: Volume) -> Volume:
        """Return the ADC or DWI `volume` registered to the T2, with its shape and steps."""
        shifted = Volume(volume.array, _translate_grid(volume.grid, self.shift_lps_mm))
        return shifted if self.distortion is None else self.distortion.correct_volume(shifted)


def align_diffusion(t2: Volume, adc: Volume, dwi: Volume | None, gland: Mask) -> Alignment:
    """Register `adc` to `t2` in the gland, and check that `dwi` lies where `adc` does.

    Args:
        t2: Finite values, with any axis order.
        adc: Finite values in any unit, on any grid. Zero means "not measured".
        dwi: Likewise, or None. It serves quality control only.
        gland: On the T2's lattice, in LPS order and cropped to the gland.

    Raises:
        StudyError: If no shift aligns the ADC with the T2, or if it is mirrored against the T2,
            or mirrored or displaced against the DWI.
    """
    grid = _create_template_grid(gland)
    t2_features = extract_features(resample_antialiased(t2, grid))
    template = Template(t2_features, _compute_gland_weights(gland, grid))
    adc_features = _extract_search_features(adc, grid)
    search = TranslationSearch(adc_features)
    (peak,) = search.find_peaks(template, SEARCH_RADIUS_MM)
    registration = refine_registration(template, adc_features, peak.offset_lps_mm)
    alignment = Alignment(
        -registration.offset_lps_mm, registration.correlation, registration.distortion
    )
    if registration.coverage < MIN_COVERAGE:
        raise StudyError(
            f"the ADC misses {1 - registration.coverage:.0%} of the gland, and registration "
            f"allows at most {1 - MIN_COVERAGE:.0%}. Its slices cover another region, or its "
            "position in the patient was lost in a conversion. Export the series again."
        )
    chance = max(CHANCE_CORRELATION_AT_1_ML / gland.get_volume_ml() ** 0.5, MIN_CHANCE_CORRELATION)
    _check_mirroring(search, template, peak, chance, "T2")
    _check_correlation(alignment)
    if dwi is not None:
        _check_dwi_position(_predict_dwi(template, adc, registration.offset_lps_mm), dwi, chance)
    return alignment


def check_unregistered(alignment: Alignment) -> list[str]:
    """Return the warnings for a study that is scored without `alignment` being applied.

    Raises:
        StudyError: If the shift is over `MAX_UNREGISTERED_SHIFT_MM`.
    """
    finding = f"the diffusion is misaligned with the T2 by {alignment.shift_mm:.1f} mm"
    if alignment.shift_mm > MAX_UNREGISTERED_SHIFT_MM:
        raise StudyError(
            f"{finding}, over the limit of {MAX_UNREGISTERED_SHIFT_MM:g} mm for a recipe without "
            "registration. Use a model that was trained with registration, or register the ADC "
            "and DWI to the T2 first."
        )
    if alignment.shift_mm > UNREGISTERED_WARNING_MM:
        return [f"{finding}, and this recipe has no registration"]
    return []


def _translate_grid(grid: Grid, offset_lps_mm: Floats) -> Grid:
    return Grid.from_steps(grid.shape, grid.origin_lps_mm + offset_lps_mm, grid.steps_mm)


def _create_template_grid(gland: Mask) -> Grid:
    """Return a coarse grid around `gland`, with its axes and a multiple of its slice spacing."""
    source = gland.grid
    zoom = max(gland.get_volume_ml() / MAX_FULL_RESOLUTION_ML, 1) ** (1 / 3)
    factors = WORKING_SPACING_MM * zoom / source.spacing_mm
    factors[0] = max(round(WORKING_SPACING_MM[0] / source.spacing_mm[0]), 1)
    margins = np.rint(TEMPLATE_MARGIN_MM / (source.spacing_mm * factors))
    shape = np.ceil(source.shape / factors) + 2 * margins
    origin = source.to_lps((np.subtract(source.shape, 1) - (shape - 1) * factors) / 2)
    return Grid.from_steps(shape, origin, source.steps_mm * factors[:, None])


def _compute_gland_weights(gland: Mask, grid: Grid) -> Values:
    """Return weights on `grid` that rise from 0 at the gland's outline to 1 inside it.

    The fat around the gland is bright in T2 and dark in ADC, so the outline itself misleads.
    """
    binary = Volume((gland.array > 0).astype(np.float32), gland.grid)
    inside = resample_antialiased(binary, grid).array
    depth = smooth_array(inside, EDGE_SIGMA_MM / grid.spacing_mm)
    return np.asarray(np.maximum(2 * depth / max(float(depth.max()), 1e-6) - 1, 0))


def _extract_search_features(volume: Volume, template_grid: Grid) -> Volume:
    """Return the features of `volume` within the search radius of `template_grid`."""
    margins = np.ceil(SEARCH_RADIUS_MM / template_grid.spacing_mm)
    grid = template_grid.crop_to_shape(-margins, template_grid.shape + 2 * margins)
    # With its center on a voxel of `volume`, the grid does not blend neighboring slices.
    center = grid.to_lps(np.array(grid.shape) // 2)
    snap = volume.grid.to_lps(np.rint(volume.grid.to_index(center))) - center
    return extract_features(resample_antialiased(volume, _translate_grid(grid, snap)))


def _check_correlation(alignment: Alignment) -> None:
    is_large_shift = alignment.shift_mm > LARGE_SHIFT_MM
    limit = MIN_LARGE_SHIFT_CORRELATION if is_large_shift else MIN_CORRELATION
    if alignment.correlation < limit:
        raise StudyError(
            f"the diffusion stays misaligned with the T2: within {SEARCH_RADIUS_MM:g} mm, the best "
            f"correlation of ADC and T2 in the gland is {alignment.correlation:.2f}, at a shift of "
            f"{alignment.shift_mm:.0f} mm, under the limit of {limit:g}. Check that the ADC map is "
            "not another patient's or another visit's, and that artifacts do not hide the gland."
        )


def _is_better_match(alternative: Peak, stored: Peak, chance: float) -> bool:
    return alternative.correlation > max(chance, stored.correlation + MIN_ALTERNATIVE_GAIN)


def _check_mirroring(
    search: TranslationSearch, template: Template, stored: Peak, chance: float, reference_name: str
) -> None:
    for axis, direction in MIRROR_DIRECTIONS.items():
        # The gland is symmetric from left to right only, so other mirror images match by chance.
        if axis != 2 and stored.correlation > chance:
            continue
        (mirrored,) = search.find_peaks(template.flip_axis(axis), SEARCH_RADIUS_MM)
        if _is_better_match(mirrored, stored, chance):
            raise StudyError(
                f"the ADC is mirrored {direction} against the {reference_name}: their correlation "
                f"in the gland is {stored.correlation:.2f} as stored and "
                f"{mirrored.correlation:.2f} when mirrored, and a gain of at most "
                f"{MIN_ALTERNATIVE_GAIN:g} is accepted. Convert both series again with one tool."
            )


def _predict_dwi(t2_template: Template, adc: Volume, offset_lps_mm: Floats) -> Template:
    """Return the features that the DWI should have in the gland, at its position in the ADC."""
    t2 = t2_template.features
    grid = _translate_grid(t2.grid, offset_lps_mm)
    features = T2_SHINE_THROUGH * t2.array - extract_features(resample_antialiased(adc, grid)).array
    return Template(Volume(features, grid), t2_template.weights)


def _check_dwi_position(template: Template, dwi: Volume, chance: float) -> None:
    """Reject a `dwi` that matches `template` better when it is mirrored or displaced.

    A weak match alone is accepted, since the gland can be mere noise in a valid high-b image.
    """
    search = TranslationSearch(_extract_search_features(dwi, template.features.grid))
    stored, best = search.find_peaks(template, MAX_DWI_OFFSET_MM, SEARCH_RADIUS_MM)
    _check_mirroring(search, template, best, chance, "DWI")
    if _is_better_match(best, stored, chance):
        raise StudyError(
            f"the ADC is displaced by {np.linalg.norm(best.offset_lps_mm):.0f} mm against the DWI, "
            f"over the limit of {MAX_DWI_OFFSET_MM:g} mm. Check that both come from one "
            "acquisition, or convert both series again with one tool."
        )
