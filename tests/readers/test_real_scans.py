import csv

import numpy as np
import pytest
import SimpleITK as sitk

from prostate_mil.image.io import read_mask, write_image
from prostate_mil.image.itk import convert_to_itk, get_itk_grid
from prostate_mil.readers.diffusion import get_adc_unit_factor
from prostate_mil.readers.discovery import find_studies
from tests.readers import dicom_editing

SEQUENCES = ("t2", "dwi", "adc")


@pytest.fixture(scope="module")
def study_directory(real_data):
    return real_data / "prostatex" / "dicom" / "ProstateX-0005"


@pytest.fixture(scope="module")
def reference(study_directory):
    return find_studies(study_directory)[0].load()


def get_series_directory(study_directory, series_number):
    return next(study_directory.glob(f"*/{series_number}.0*"))


def assert_expected_series(real_data, studies):
    with (real_data / "prostatex" / "expected_series.csv").open() as table:
        expected = {row["patient_id"]: row for row in csv.DictReader(table)}
    for study in studies:
        row = expected[study.info.patient_id]
        assert study.failure is None
        assert {column: getattr(study.info, column) for column in row} == row


def assert_same_in_patient_space(study, reference):
    for name in SEQUENCES:
        actual, expected = (
            getattr(loaded, name).reorient_to_lps() for loaded in (study, reference)
        )
        factor = get_adc_unit_factor(actual.array.mean()) if name == "adc" else 1
        assert actual.grid.matches(expected.grid)
        assert np.allclose(actual.array * factor, expected.array, atol=0.01)


def test_find_studies_selects_expected_series(real_data):
    studies = find_studies(real_data / "prostatex" / "dicom")
    assert len(studies) == 11
    assert_expected_series(real_data, studies)


def test_selection_ignores_file_order_and_descriptions(real_data, tmp_path):
    """Use the three studies that have extra or repeated series."""
    for patient in ("0000", "0001", "0010"):
        images = dicom_editing.read_datasets(
            real_data / "prostatex" / "dicom" / f"ProstateX-{patient}"
        )
        for image in images:
            del image.SeriesDescription, image.ProtocolName, image.PixelData
        dicom_editing.save_datasets(images, tmp_path)
    studies = find_studies(tmp_path)
    assert len(studies) == 3
    assert_expected_series(real_data, studies)


@pytest.mark.parametrize("name", SEQUENCES)
def test_load_matches_itk_series_reader(study_directory, reference, name):
    series = get_series_directory(study_directory, getattr(reference.info, f"{name}_series"))
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
    volume = getattr(reference, name)
    assert volume.grid.matches(get_itk_grid(image))
    assert np.array_equal(volume.array, sitk.GetArrayFromImage(image))


@pytest.mark.parametrize(
    ("vendor", "expected_summary"),
    [
        ("ge-prostate-adc", "ADC b=1400, 20 slices"),
        ("ge-prostate-adc-vr-un", "ADC b=500, 3 slices"),
        ("ge-dwi", "DWI b=0/1000, 2 slices"),
        ("philips-dwi", "DWI b=0/1000, 3 slices"),
        ("siemens-xa-enhanced-dwi", "DWI b=0/1000, 10 slices"),
    ],
)
def test_read_b_value_supports_each_vendor(real_data, vendor, expected_summary):
    (study,) = find_studies(real_data / "vendors" / vendor)
    assert study.all_series.endswith(expected_summary)


@pytest.mark.parametrize("form", dicom_editing.FORMS)
def test_load_is_independent_of_dicom_encoding(study_directory, reference, find_single_study, form):
    images = [
        image
        for n in (4, 7, 8)
        for image in dicom_editing.read_datasets(get_series_directory(study_directory, n))
    ]
    study = find_single_study(dicom_editing.FORMS[form](images)).load()
    assert (study.info.b_value, study.info.derived) == (1400, ())
    assert_same_in_patient_space(study, reference)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_load_from_image_files_matches_dicom(reference, tmp_path, suffix):
    for name in SEQUENCES:
        write_image(getattr(reference, name), tmp_path / f"case_{name}{suffix}")
    assert_same_in_patient_space(find_studies(tmp_path)[0].load(), reference)


def test_derived_adc_and_high_b_match_scanner(
    real_data, study_directory, reference, find_single_study
):
    study = find_single_study(
        [
            image
            for n in (4, 6)
            for image in dicom_editing.read_datasets(get_series_directory(study_directory, n))
        ]
    ).load()
    mask = convert_to_itk(
        read_mask(real_data / "prostatex" / "gland" / f"{study_directory.name}.nii.gz")
    )
    resampled_mask = sitk.Resample(
        mask, convert_to_itk(reference.adc), interpolator=sitk.sitkNearestNeighbor
    )
    gland = sitk.GetArrayFromImage(resampled_mask) > 0
    assert len(study.info.derived) == 2
    for name in ("adc", "dwi"):
        actual, expected = (
            np.median(getattr(loaded, name).array[gland]) for loaded in (study, reference)
        )
        assert actual == pytest.approx(expected, rel=0.07 if name == "adc" else 0.15)
