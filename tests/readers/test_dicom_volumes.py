import copy
import random

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.uid import DeflatedExplicitVRLittleEndian, generate_uid

from prostate_mil.errors import StudyError
from prostate_mil.readers.diffusion import get_adc_unit_factor
from prostate_mil.readers.discovery import find_studies
from tests.readers import dicom_editing
from tests.readers.synthetic_dicom import (
    compute_adc,
    compute_dwi_signal,
    compute_t2_signal,
    create_adc,
    create_calculated_dwi,
    create_dwi,
    create_study,
    create_t2,
    evaluate_on_grid,
)


def assert_matches_analytic_values(loaded, adc_factor=1):
    assert loaded.t2.grid.shape == loaded.dwi.grid.shape == (6, 12, 10)
    np.testing.assert_allclose(
        loaded.t2.array, evaluate_on_grid(compute_t2_signal, loaded.t2.grid), atol=0.51
    )
    expected_adc = evaluate_on_grid(compute_adc, loaded.adc.grid)
    np.testing.assert_allclose(loaded.adc.array * adc_factor, expected_adc, atol=0.6)
    expected_dwi = evaluate_on_grid(compute_dwi_signal, loaded.dwi.grid, loaded.info.b_value)
    np.testing.assert_allclose(loaded.dwi.array, expected_dwi, rtol=1e-3)


def list_files_by_slice(directory, series_number):
    headers = {path: pydicom.dcmread(path) for path in directory.iterdir()}
    paths = [path for path, header in headers.items() if header.SeriesNumber == series_number]
    return sorted(paths, key=lambda path: headers[path].InstanceNumber)


@pytest.mark.parametrize("form", dicom_editing.FORMS)
def test_load_preserves_values_and_positions_in_every_encoding(find_single_study, form):
    source = find_single_study(dicom_editing.FORMS[form](create_study()))
    assert (source.info.b_value, source.info.derived) == (1400, ())
    assert_matches_analytic_values(source.load(), 1000 if form == "philips" else 1)


@pytest.mark.parametrize("form", ["ge", "philips", "canon", "enhanced"])
def test_load_derives_and_records_missing_adc_and_high_b(find_single_study, form):
    source = find_single_study(dicom_editing.FORMS[form](create_t2() + create_dwi(5, (0, 800))))
    assert source.info.derived == ("b=1400 calculated from b=800", "ADC fitted to b=0/800")
    assert_matches_analytic_values(source.load())


@pytest.mark.parametrize("slope", ["1", "1e-3", "1e-6"])
def test_calculate_high_b_accepts_any_adc_unit(find_single_study, slope):
    source = find_single_study(
        create_t2() + create_dwi() + create_adc(RescaleSlope=slope, RescaleIntercept=0)
    )
    assert_matches_analytic_values(source.load(), 1 / float(slope))


def test_calculate_high_b_accepts_adc_on_other_grid(find_single_study):
    images = create_t2() + create_dwi(5, [800]) + create_adc(pixel_mm=3.0, slices=8)
    assert_matches_analytic_values(find_single_study(images).load())


@given(st.floats(500, 3000), st.integers(-9, 2))
def test_get_adc_unit_factor_recovers_unit_for_any_tissue(median, power):
    assert median * 10.0**power * get_adc_unit_factor(median * 10.0**power) == pytest.approx(median)


@pytest.mark.parametrize("median", [0, -1, float("nan")])
def test_get_adc_unit_factor_rejects_blank_map(median):
    with pytest.raises(StudyError, match="not an ADC map"):
        get_adc_unit_factor(median)


def create_directional_dwi():
    """Create three directions at b = 1000, of which only the geometric mean equals the trace."""
    images = create_dwi(5, (0, 1000, 1000, 1000))
    for index, image in enumerate(images[6:]):
        image.RescaleSlope = (8, 0.5, 0.25)[index // 6]
    return images


def test_load_combines_directions_by_geometric_mean(find_single_study):
    assert_matches_analytic_values(
        find_single_study(create_t2() + create_directional_dwi() + create_adc()).load()
    )


def test_from_stack_rejects_slice_with_missing_direction(find_single_study):
    source = find_single_study(create_t2() + create_directional_dwi()[:-1] + create_adc())
    assert "slice 6, with 2 of its 3 images at b=1000" in source.failure


@pytest.mark.parametrize("new_uid", [False, True])
def test_load_ignores_duplicate_slice(find_single_study, new_uid):
    images = create_t2() + create_directional_dwi() + create_adc()
    copies = copy.deepcopy([images[2], images[13], images[-1]])
    for image in copies:
        image.SOPInstanceUID = generate_uid() if new_uid else image.SOPInstanceUID
    assert_matches_analytic_values(find_single_study(images + copies).load())


def test_load_rejects_different_images_at_one_position(find_single_study):
    images = create_t2(SeriesInstanceUID="2.25.3") + create_t2(
        SeriesInstanceUID="2.25.3", RescaleSlope=2
    )
    with pytest.raises(StudyError, match="2 different images at slice 1"):
        find_single_study(images + create_dwi()).load()


def test_from_stack_reports_gap_of_missing_slice(find_single_study):
    adc_images = create_adc()
    del adc_images[2]
    source = find_single_study(create_t2() + adc_images + create_calculated_dwi())
    assert source.failure.startswith(
        "the ADC series (number 6) has a 6.0 mm gap after slice 2; its other slices are 3.0 mm"
    )
    with pytest.raises(StudyError, match="gap after slice 2"):
        source.load()


def test_select_t2_does_not_fall_back_from_incomplete_repeat(find_single_study):
    repeat = create_t2(9, slices=7)
    del repeat[3]
    assert "(number 9) has a 6.0 mm gap" in find_single_study(create_study() + repeat).failure


def test_from_stack_rejects_alternate_missing_slices(find_single_study):
    images = create_t2(slices=12, SpacingBetweenSlices=3)[::2]
    assert "gaps of 6.0 mm" in find_single_study(images + create_dwi()).failure


def test_from_stack_rejects_displaced_slice(find_single_study):
    images = create_study()
    images[3].ImagePositionPatient[0] = round(images[3].ImagePositionPatient[0] + 2, 3)
    assert "slice 4 is 2.0 mm from its expected position" in find_single_study(images).failure


def test_load_ignores_gap_in_unselected_series(find_single_study):
    sagittal = create_t2(9, view="sagittal")
    del sagittal[2]
    assert_matches_analytic_values(find_single_study(create_study() + sagittal).load())


@pytest.mark.parametrize("kept_fraction", [0.6, 0.72, 0.95])
def test_load_rejects_truncated_last_slice(tmp_path, kept_fraction):
    path = list_files_by_slice(dicom_editing.save_datasets(create_t2(), tmp_path / "t2"), 3)[-1]
    dicom_editing.save_datasets(create_dwi(), tmp_path / "dwi")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(StudyError, match=r"T2 series \(number 3\).*truncated"):
        find_studies(tmp_path)[0].load()


def test_from_stack_rejects_enhanced_file_with_missing_frames(find_single_study):
    images = dicom_editing.convert_to_enhanced(create_t2(slices=8))
    del images[0].PerFrameFunctionalGroupsSequence[-2:]
    assert (
        "(number 3) has a file that is corrupt" in find_single_study(images + create_dwi()).failure
    )


def test_find_studies_skips_file_with_too_many_frames(find_single_study):
    images = dicom_editing.convert_to_enhanced(create_t2())
    images[0].NumberOfFrames = 20_001
    assert "no axial T2" in find_single_study(images + create_dwi()).failure


def test_load_ignores_truncated_copy_of_intact_file(tmp_path):
    path = list_files_by_slice(
        dicom_editing.save_datasets(create_t2() + create_dwi(), tmp_path), 3
    )[0]
    (tmp_path / "0").write_bytes(path.read_bytes()[:-20])
    (tmp_path / "1").write_bytes(path.read_bytes()[:-400])
    assert_matches_analytic_values(find_studies(tmp_path)[0].load())


@pytest.fixture(scope="module", params=["implicit-vr", "jpeg-ls"])
def export(request, tmp_path_factory):
    images = dicom_editing.FORMS[request.param](
        create_t2() + create_adc() + create_calculated_dwi()
    )
    directory = dicom_editing.save_datasets(images, tmp_path_factory.mktemp("export"))
    return directory, list_files_by_slice(directory, 3)[2]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.booleans())
def test_load_gives_one_line_error_or_complete_volume_for_corrupt_file(export, seed, is_truncated):
    directory, path = export
    original, rng = path.read_bytes(), random.Random(seed)
    offset = rng.randrange(len(original) - 16)
    path.write_bytes(
        original[:offset] + (b"" if is_truncated else rng.randbytes(8) + original[offset + 8 :])
    )
    try:
        source = next(s for s in find_studies(directory) if s.info.dwi_series)
        assert source.load().t2.grid.shape == (6, 12, 10)
        assert not is_truncated
    except StudyError as error:
        assert "\n" not in str(error)
    finally:
        path.write_bytes(original)


def test_from_stack_rejects_excessive_voxel_count(find_single_study):
    images = create_t2()
    for image in images:
        image.Rows = image.Columns = 60_000
    assert "the limit of 250,000,000" in find_single_study(images + create_dwi()).failure


def test_load_reads_files_without_preamble(tmp_path):
    for index, image in enumerate(create_t2() + create_dwi()):
        del image.file_meta
        image.save_as(tmp_path / str(index), implicit_vr=True, little_endian=True)
    assert_matches_analytic_values(find_studies(tmp_path)[0].load())


def test_load_reads_deflated_files(find_single_study):
    images = create_t2() + create_dwi()
    for image in images:
        image.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    assert_matches_analytic_values(find_single_study(images).load())


def test_load_reads_header_longer_than_prefix(find_single_study):
    images = create_t2() + create_dwi()
    for image in images[:3]:
        image.private_block(0x0009, "PADDING", create=True).add_new(0x01, "OB", bytes(100_000))
    assert_matches_analytic_values(find_single_study(images).load())


def test_read_t2_headers_returns_slice_order_without_pixels(find_single_study):
    source = find_single_study(dicom_editing.convert_to_philips(create_study()))
    headers, grid = source.read_t2_headers(), source.load().t2.grid
    np.testing.assert_allclose(
        [header.ImagePositionPatient for header in headers],
        grid.to_lps([(index, 0, 0) for index in range(6)]),
        atol=1e-6,
    )
    assert not any("PixelData" in header for header in headers)
