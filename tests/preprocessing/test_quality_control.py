from dataclasses import replace

import numpy as np
import pytest

from prostate_mil.data.recipe import Recipe
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.resampling import resample_volume
from prostate_mil.preprocessing.study import prepare_study
from tests.support import load_real_study, translate_image


def transform_sequence(study, name, transform):
    volume = getattr(study, name)
    return replace(study, **{name: Volume(transform(volume.array.copy()), volume.grid)})


def create_center_setter(value):
    def set_center(array):
        array[tuple(size // 2 for size in array.shape)] = value
        return array

    return set_center


def get_warnings(study, mask):
    return "; ".join(prepare_study(study, Recipe(), mask).metadata.warnings)


def test_validate_study_accepts_valid_study_without_warnings(prepared):
    assert prepared.metadata.warnings == ()


@pytest.mark.parametrize("name", ["t2", "dwi", "adc"])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda array: 0 * array + 7, "is blank"),
        (lambda array: array * np.nan, "is not finite"),
        (create_center_setter(np.nan), "is not finite"),
        (create_center_setter(np.inf), "is not finite"),
        (lambda array: np.pad(np.ones_like(array)[1:], ((1, 0), (0, 0), (0, 0))), "is constant"),
    ],
)
def test_prepare_study_rejects_constant_or_non_finite_sequence(phantom, name, transform, message):
    with pytest.raises(StudyError, match=f"the {name.upper()} {message}"):
        prepare_study(transform_sequence(phantom.study, name, transform), Recipe(), phantom.zones)


def test_validate_study_ignores_nan_outside_gland(phantom, prepared):
    def set_edge_to_nan(array):
        array[:, :, :2] = np.nan
        return array

    result = prepare_study(
        transform_sequence(phantom.study, "adc", set_edge_to_nan), Recipe(), phantom.zones
    )
    assert np.array_equal(result.heatmap.array, prepared.heatmap.array)


@pytest.mark.parametrize("name", ["dwi", "adc"])
def test_validate_study_rejects_or_warns_on_incomplete_coverage(phantom, name):
    volume = getattr(phantom.study, name)
    for offset_mm in (30, 500):
        translated = replace(phantom.study, **{name: translate_image(volume, (0, 0, offset_mm))})
        with pytest.raises(StudyError, match=r"misses \d+%|misaligned|displaced"):
            prepare_study(translated, Recipe(), phantom.zones)
    start = phantom.zones.get_bounding_box()[0].start + 2
    cropped = volume.crop_to_box((slice(start, None), slice(0, None), slice(0, None)))
    assert f"{name.upper()} misses" in get_warnings(
        replace(phantom.study, **{name: cropped}), phantom.zones
    )


def iter_invalid_adc_studies(study):
    exponential = np.exp(-study.adc.array / 1000) * (study.adc.array > 0)
    yield replace(study, dwi=study.adc, adc=study.dwi)
    yield replace(study, adc=study.dwi)
    yield replace(study, adc=study.t2)
    yield replace(study, adc=Volume(exponential, study.adc.grid))


def test_validate_study_rejects_non_adc_image(phantom):
    for study in iter_invalid_adc_studies(phantom.study):
        with pytest.raises(StudyError, match="not an ADC map"):
            prepare_study(study, Recipe(), phantom.zones)


@pytest.mark.parametrize("patient_index", [0, 1, 3, 4, 5, 7, 8, 10, 14])
def test_validate_study_rejects_non_adc_image_in_real_scans(real_data, patient_index):
    real_study, zones = load_real_study(real_data, patient_index)
    for study in iter_invalid_adc_studies(real_study):
        with pytest.raises(StudyError, match="not an ADC map"):
            prepare_study(study, Recipe(), zones)


def test_prepare_study_rejects_implausible_mask(phantom):
    zones = phantom.zones
    for mask, message in [
        (Mask(0 * zones.array, zones.grid), "mask is empty"),
        (translate_image(zones, (0, 0, 200)), "only 0% of its gland mask"),
        (phantom.lesion, r"measures [0-4]\.\d mL"),
    ]:
        with pytest.raises(StudyError, match=message):
            prepare_study(phantom.study, Recipe(), mask)


def test_validate_images_rejects_excessive_extent(phantom):
    t2 = phantom.study.t2
    micron_grid = Grid.from_steps(t2.grid.shape, (0, 0, 0), t2.grid.steps_mm * 1000)
    with pytest.raises(StudyError, match="over the limit of 700"):
        prepare_study(replace(phantom.study, t2=Volume(t2.array, micron_grid)), Recipe())


def test_validate_study_warns_on_gland_at_scan_edge(phantom):
    box = (slice(0, phantom.zones.get_bounding_box()[0].stop - 1), slice(0, None), slice(0, None))
    study = replace(phantom.study, t2=phantom.study.t2.crop_to_box(box))
    assert "touches the edge" in get_warnings(study, phantom.zones)


def test_validate_study_warns_on_thick_slices(phantom):
    grid = phantom.study.dwi.grid
    thick_dwi = resample_volume(phantom.study.dwi, grid.resize_to_shape((12, *grid.shape[1:])))
    assert "slices are 5.0 mm apart" in get_warnings(
        replace(phantom.study, dwi=thick_dwi), phantom.zones
    )


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"b_value": 1000}, "b = 1000 is under"),
        ({"same_frame_of_reference": False}, "frames of reference"),
    ],
)
def test_validate_study_warns_on_low_b_value_or_frame_mismatch(phantom, header, message):
    study = replace(phantom.study, info=phantom.study.info.model_copy(update=header))
    assert message in get_warnings(study, phantom.zones)
