"""Quality control. A failed check raises `StudyError`; minor problems are returned as warnings."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prostate_mil.data.modality import Modality
from prostate_mil.data.quantization import Values
from prostate_mil.data.recipe import Recipe
from prostate_mil.data.study import Study
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.resampling import get_overlap_box, resample_mask, resample_volume
from prostate_mil.preprocessing.adc_validation import (
    check_adc_not_copy,
    measure_adc,
    validate_adc_contrast,
)
from prostate_mil.preprocessing.alignment import (
    MAX_DWI_OFFSET_MM,
    align_diffusion,
    check_unregistered,
)
from prostate_mil.readers.diffusion import CALCULATED_B_VALUE

_MAX_T2_EXTENT_MM, _MAX_GLAND_EXTENT_MM = 700, 200
_MIN_GLAND_ML, _MAX_GLAND_ML = 5, 600
_MISSING_FRACTION_ERROR, _MISSING_FRACTION_WARNING = 0.10, 0.02
_MAX_SLICE_SPACING_MM = 4.0
_MIN_TYPICAL_MEDIAN_ADC, _MAX_TYPICAL_MEDIAN_ADC = 900, 2100
_COARSE_PIXEL_MM = 1.5
_GLAND_MARGIN_MM = np.array([10.0, 20.0, 20.0])


class ValidatedStudy(NamedTuple):
    study: Study
    """With finite values, the ADC in 1e-6 mm2/s, and the registration that the recipe has."""
    diffusion_shift_mm: float
    median_adc: float
    warnings: list[str]


def validate_images(study: Study, recipe: Recipe) -> Study:
    """Run the checks that need no gland mask, and return `study` without an unusable extra DWI.

    Raises:
        StudyError: If the T2 is implausibly large, or a modality of `recipe` is absent, constant
            or not finite.
    """
    if "dwi" in recipe.modalities and study.dwi is None:
        raise StudyError("it has no DWI, which the recipe requires. Add its high-b image.")
    if (extent_mm := _get_max_extent_mm(study.t2.grid)) > _MAX_T2_EXTENT_MM:
        raise StudyError(
            f"the T2 spans {extent_mm:.0f} mm, over the limit of {_MAX_T2_EXTENT_MM} mm. "
            "Check its spacing, or crop it to the pelvis."
        )
    return _check_volumes(study, recipe, _check_not_blank)


def replace_non_finite(volume: Volume) -> Volume:
    """Return `volume` with NaN and infinite values replaced by zero."""
    if np.isfinite(volume.array).all():
        return volume
    return Volume(np.nan_to_num(volume.array, nan=0, posinf=0, neginf=0), volume.grid)


def validate_gland(gland: Mask, t2: Volume) -> None:
    """Raise `StudyError` if the cropped `gland` has an implausible size, or `t2` is flat in it."""
    if not _MIN_GLAND_ML <= gland.get_volume_ml() <= _MAX_GLAND_ML:
        raise StudyError(
            f"the gland measures {gland.get_volume_ml():.1f} mL, and a plausible prostate "
            f"{_MIN_GLAND_ML} to {_MAX_GLAND_ML} mL. Check the T2's spacing, and any supplied mask."
        )
    if (extent_mm := _get_max_extent_mm(gland.grid)) > _MAX_GLAND_EXTENT_MM:
        raise StudyError(
            f"the gland spans {extent_mm:.0f} mm, over the limit of {_MAX_GLAND_EXTENT_MM} mm. "
            "Check its mask for outlier voxels."
        )
    _check_not_constant("t2", resample_volume(t2, gland.grid).array[gland.array > 0][::7])


def validate_study(study: Study, gland: Mask, recipe: Recipe) -> ValidatedStudy:
    """Register the diffusion if `recipe` does, and run the checks that need the gland mask.

    Args:
        study: A study that has passed `validate_images`.
        gland: The mask on the T2's voxel lattice, in LPS order and cropped to its labels.
        recipe: Misalignment is measured and checked even if it has no registration.

    Raises:
        StudyError: If a volume is misaligned or does not cover the gland, or the ADC is invalid.
    """

    def check_finite(name: Modality, volume: Volume) -> None:
        # An ADC fit leaves NaN in the air around the body, so only the gland's box is checked.
        if not np.isfinite(volume.array[get_overlap_box(volume.grid, gland.grid)]).all():
            raise StudyError(
                f"the {name.upper()} is not finite: it has NaN or infinity at the gland."
            )

    study = _check_volumes(study, recipe, check_finite)
    study = study.replace_volumes({n: replace_non_finite(v) for n, v in study.volumes.items()})
    coarse_gland = _pad_and_downsample(gland)
    in_gland = coarse_gland.array > 0
    try:
        alignment = align_diffusion(study.t2, study.adc, study.dwi, gland)
        warnings = check_unregistered(alignment) if recipe.registration == "none" else []
    except StudyError:
        _check_misalignment_causes(study, gland, coarse_gland)
        raise
    shift_mm = 0.0
    if recipe.registration != "none":
        shift_mm = alignment.shift_mm
        study = study.replace_volumes(
            {name: alignment.apply(v) for name, v in study.volumes.items() if name != "t2"}
        )

    images = _resample_study(study, coarse_gland.grid)

    def check_coverage(name: Modality, _: Volume) -> None:
        warnings.extend(_check_gland_coverage(name, images[name][in_gland]))

    study = _check_volumes(study, recipe, check_coverage)
    images = {name: images[name] for name in study.volumes}
    check_adc_not_copy(images, in_gland)
    validate_adc_contrast(images, in_gland)
    unit_factor, median_adc = measure_adc(images["adc"], in_gland)
    is_typical = _MIN_TYPICAL_MEDIAN_ADC <= median_adc <= _MAX_TYPICAL_MEDIAN_ADC
    if not is_typical and (recipe.name, recipe.adc_normalization) == ("standard", "fixed"):
        warnings.append(
            f"the gland's median ADC of {median_adc:.0f} is unusual, and this recipe does not "
            "normalize it"
        )
    study = replace(study, adc=Volume(study.adc.array * unit_factor, study.adc.grid))
    warnings += _get_acquisition_warnings(study, gland, recipe)
    return ValidatedStudy(study, shift_mm, median_adc, [*study.warnings, *warnings])


def _check_volumes(
    study: Study, recipe: Recipe, check_volume: Callable[[Modality, Volume], None]
) -> Study:
    """Check each volume. A DWI that fails is dropped instead, if `recipe` does not take it."""
    for name, volume in study.volumes.items():
        try:
            check_volume(name, volume)
        except StudyError as error:
            if name in recipe.modalities:
                raise
            study = study.drop_dwi(str(error))
    return study


def _check_not_blank(name: Modality, volume: Volume) -> None:
    values = volume.array
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if not values.size:
        raise StudyError(f"the {name.upper()} is not finite: every value is NaN or infinite.")
    if values.min() == values.max():
        raise StudyError(f"the {name.upper()} is blank: every value is {values.min():g}.")


def _check_misalignment_causes(study: Study, gland: Mask, coarse_gland: Mask) -> None:
    """Raise a more specific error if the ADC cannot be aligned because it is no ADC map."""
    images, in_gland = _resample_study(study, coarse_gland.grid), coarse_gland.array > 0
    _check_not_constant("adc", images["adc"][in_gland & (images["adc"] != 0)])
    check_adc_not_copy(images, in_gland)
    # The contrast of misaligned images is unreliable, unless another reading of them does align.
    adc = study.adc.array
    inverted = Volume(np.where(adc != 0, np.percentile(adc, 99) - adc, 0).clip(0), study.adc.grid)
    for candidate in filter(None, (inverted, study.dwi)):
        try:
            check_unregistered(align_diffusion(study.t2, candidate, None, gland))
        except StudyError:
            continue
        validate_adc_contrast(images, in_gland)


def _resample_study(study: Study, grid: Grid) -> dict[Modality, Values]:
    return {name: resample_volume(volume, grid).array for name, volume in study.volumes.items()}


def _get_max_extent_mm(grid: Grid) -> float:
    return float(max(grid.shape * grid.spacing_mm))


def _pad_and_downsample(gland: Mask) -> Mask:
    grid = gland.grid.add_margin(np.rint(_GLAND_MARGIN_MM / gland.grid.spacing_mm))
    shape = np.ceil(grid.shape * np.minimum(grid.spacing_mm / _COARSE_PIXEL_MM, 1))
    return resample_mask(gland, grid.resize_to_shape(shape))


def _check_gland_coverage(name: Modality, gland_values: Values) -> list[str]:
    missing_fraction = float(np.mean(gland_values == 0))
    message = f"the {name.upper()} misses {missing_fraction:.0%} of the gland"
    if missing_fraction > _MISSING_FRACTION_ERROR:
        raise StudyError(
            f"{message}, over the limit of {_MISSING_FRACTION_ERROR:.0%}. Check that its slices "
            "cover the prostate, and that any conversion kept its origin and direction."
        )
    _check_not_constant(name, gland_values)
    return [message] if missing_fraction > _MISSING_FRACTION_WARNING else []


def _check_not_constant(name: Modality, gland_values: Values) -> None:
    if gland_values.size:
        lower_quartile, upper_quartile = np.percentile(gland_values, (25, 75))
        if upper_quartile - lower_quartile <= 1e-5 * abs(upper_quartile):
            raise StudyError(f"the {name.upper()} is constant over the gland.")


def _get_acquisition_warnings(study: Study, gland: Mask, recipe: Recipe) -> list[str]:
    warnings = []
    corners_lps_mm = gland.grid.to_lps(np.outer([0, 1], np.subtract(gland.grid.shape, 1)))
    t2_indices = np.rint(study.t2.grid.to_index(corners_lps_mm))
    if (t2_indices == 0).any() or (t2_indices == np.subtract(study.t2.grid.shape, 1)).any():
        warnings.append("the gland touches the edge of the scan, so its volume may be too small")
    spacing_mm = max(study.volumes[name].grid.spacing_mm.max() for name in recipe.modalities)
    if spacing_mm > _MAX_SLICE_SPACING_MM + 0.01:
        warnings.append(f"slices are {spacing_mm:.1f} mm apart, over {_MAX_SLICE_SPACING_MM:g} mm")
    b_value = study.info.b_value
    if "dwi" in recipe.modalities and b_value is not None and b_value < CALCULATED_B_VALUE:
        warnings.append(f"b = {b_value:g} is under the PI-RADS minimum of {CALCULATED_B_VALUE:g}")
    dwi_grid, adc_grid = (study.dwi or study.adc).grid, study.adc.grid
    offset_mm = np.linalg.norm(dwi_grid.origin_lps_mm - adc_grid.origin_lps_mm)
    is_same_lattice = dwi_grid.shape == adc_grid.shape and np.allclose(
        dwi_grid.steps_mm, adc_grid.steps_mm, atol=0.01
    )
    if is_same_lattice and offset_mm > MAX_DWI_OFFSET_MM:
        warnings.append(f"DWI and ADC have the same geometry, but origins {offset_mm:.0f} mm apart")
    if not study.info.same_frame_of_reference:
        warnings.append("T2 and DWI have different frames of reference, so they may be misaligned")
    return warnings
