from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from prostate_mil.data.recipe import Recipe
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.image.io import read_mask, write_image
from prostate_mil.image.resampling import resample_mask
from prostate_mil.preprocessing.heatmap import compute_heatmap
from prostate_mil.preprocessing.study import prepare_study
from prostate_mil.readers.discovery import find_studies
from tests.readers import dicom_editing
from tests.support import load_real_study, permute_axes


def assert_same_arrays(actual, expected, tolerance=0.01):
    assert actual.grid.matches(expected.grid)
    assert np.mean(actual.gland.array != expected.gland.array) < 0.002
    assert np.abs(actual.image.astype(float) - expected.image).mean() < tolerance
    assert np.abs(actual.heatmap.array - expected.heatmap.array).mean() < tolerance


def test_compute_heatmap_multiplies_bright_dwi_by_dark_adc():
    dwi, adc = np.float32([10, 20, 30, 30, 999]), np.float32([1000, 1500, 2000, 1500, 0])
    inside = np.array([True] * 4 + [False])
    assert compute_heatmap({"dwi": dwi, "adc": adc}, inside).tolist() == [0, 0.5, 0, 1, 0]


def test_create_input_grid_keeps_direction_and_fits_patches(phantom, prepared):
    assert prepared.grid.spacing_mm == pytest.approx([3, 0.4, 0.4])
    assert prepared.grid.directions == pytest.approx(phantom.study.t2.grid.directions)
    for axis_slice, size, patch in zip(
        prepared.gland.get_bounding_box(), prepared.grid.shape, (3, 64, 64), strict=True
    ):
        assert axis_slice.start >= patch // 2
        assert axis_slice.stop <= size - patch + patch // 2
    assert prepared.gland.get_volume_ml() == pytest.approx(phantom.zones.get_volume_ml(), rel=0.03)


def test_preprocess_standard_standardizes_t2_and_dwi_in_gland(prepared):
    low, median, high = np.percentile(
        prepared.image[prepared.gland.array > 0].astype(float), (25, 50, 75), axis=0
    )
    assert median[:2] == pytest.approx([0, 0], abs=0.02)
    assert (high - low)[:2] == pytest.approx([1.349, 1.349], abs=1 / 16)


def test_preprocess_standard_preserves_adc_scale(phantom, prepared):
    adc = phantom.study.adc
    offset_study = replace(phantom.study, adc=Volume(adc.array + 175, adc.grid))
    difference = prepare_study(offset_study, Recipe(), phantom.zones).image - prepared.image
    assert difference[prepared.gland.array > 0].astype(float).mean(axis=0) == pytest.approx(
        [0, 0, 0.5], abs=0.01
    )


def test_prepare_study_is_invariant_to_axis_order_gain_and_adc_unit(phantom, prepared):
    study = phantom.study
    other = replace(
        study,
        t2=permute_axes(Volume(study.t2.array * 7, study.t2.grid), (2, 0, 1), (0, 2)),
        dwi=permute_axes(Volume(study.dwi.array / 50, study.dwi.grid), (0, 2, 1), (1,)),
        adc=permute_axes(Volume(study.adc.array * 1e-6, study.adc.grid), (1, 0, 2)),
    )
    result = prepare_study(other, Recipe(), permute_axes(phantom.zones, (1, 2, 0), (2,)))
    assert_same_arrays(result, prepared, 0.001)


def test_normalize_mask_converts_to_canonical_labels(phantom, prepared):
    labels, grid = phantom.zones.array, phantom.zones.grid
    binary = prepare_study(phantom.study, Recipe(), Mask(255 * (labels > 0), grid))
    assert np.array_equal(binary.gland.array, prepared.gland.array > 0)
    assert binary.metadata.volumes.peripheral_zone_ml is None
    swapped = prepare_study(phantom.study, Recipe(), Mask(np.array([0, 2, 1])[labels], grid))
    assert swapped.metadata.volumes == prepared.metadata.volumes
    assert "label 2 lies behind" in swapped.metadata.warnings[0]


def test_normalize_mask_removes_outlier_voxels(phantom, prepared):
    labels = phantom.zones.array.copy()
    labels[10, 88, 170] = 1
    result = prepare_study(phantom.study, Recipe(), Mask(labels, phantom.zones.grid))
    assert_same_arrays(result, prepared, 1e-6)
    assert "lie apart from the gland" in result.metadata.warnings[0]


def test_compute_heatmap_ranks_real_lesions_highly(real_data):
    aurocs = []
    for patient_index in (0, 5, 14):
        study, zones = load_real_study(real_data, patient_index)
        prepared = prepare_study(study, Recipe(), zones)
        lesion_mask = read_mask(
            real_data / "prostatex" / "lesions" / f"{study.info.patient_id}.nii.gz"
        )
        inside = prepared.gland.array > 0
        lesion = resample_mask(lesion_mask, prepared.grid).array[inside] > 0
        aurocs.append(roc_auc_score(lesion, prepared.heatmap.array[inside]))
    assert np.mean(aurocs) >= 0.9


@pytest.mark.parametrize("form", [*dicom_editing.FORMS, ".nii.gz", ".nrrd", ".mha"])
def test_prepare_study_is_invariant_to_file_format(real_data, form, tmp_path):
    study, zones = load_real_study(real_data, 5)
    if form.startswith("."):
        for name in ("t2", "dwi", "adc"):
            write_image(getattr(study, name), tmp_path / f"case_{name}{form}")
    else:
        images = dicom_editing.read_datasets(real_data / "prostatex" / "dicom" / "ProstateX-0005")
        dicom_editing.save_datasets(dicom_editing.FORMS[form](images), tmp_path)
    (source,) = find_studies(tmp_path)
    assert_same_arrays(
        *(prepare_study(variant, Recipe(), zones) for variant in (source.load(), study))
    )
