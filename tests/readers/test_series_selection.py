import pytest

from tests.readers import dicom_editing
from tests.readers.synthetic_dicom import (
    CENTER_LPS_MM,
    create_adc,
    create_calculated_dwi,
    create_contrast,
    create_dwi,
    create_study,
    create_t2,
)


def get_selection(source):
    assert source.failure is None
    return (
        source.info.t2_series,
        source.info.dwi_series,
        source.info.adc_series,
        source.info.b_value,
    )


def create_localizer(series_number):
    views = ("axial", "sagittal", "coronal")
    return [
        image
        for view in views
        for image in create_t2(series_number, view=view, SeriesInstanceUID="2.25.9")
    ]


def test_select_series_needs_no_descriptions(find_single_study):
    images = (
        create_study()
        + create_localizer(8)
        + create_t2(9, view="sagittal")
        + create_t2(10, view="coronal")
    )
    images += create_adc(11, "EADC") + create_adc(12, "FA")
    images += [image for series_number in range(13, 55) for image in create_contrast(series_number)]
    source = find_single_study(images)
    assert get_selection(source) == ("3", "7", "6", 1400)
    assert "11 to 54: other" in source.all_series


def test_classify_stack_prefers_tags_to_descriptions(find_single_study):
    images = create_t2(SeriesDescription="ADC") + create_t2(
        4, view="coronal", SeriesDescription="t2_tse_tra"
    )
    images += create_adc(SeriesDescription="t2") + create_calculated_dwi(SeriesDescription="ADC")
    assert get_selection(find_single_study(images)) == ("3", "7", "6", 1400)


def test_select_t2_prefers_later_series_across_midnight(find_single_study):
    later = create_t2(2, AcquisitionDate="20240401", AcquisitionTime="000200")
    source = find_single_study(later + create_study(AcquisitionTime="235500"))
    assert source.info.t2_series == "2"
    assert "not 3 (earlier)" in source.selection_reason


def test_select_t2_prefers_higher_series_number_without_times(find_single_study):
    assert (
        find_single_study(
            create_study(AcquisitionTime=None) + create_t2(9, AcquisitionTime=None)
        ).info.t2_series
        == "9"
    )


@pytest.mark.parametrize(
    "variant",
    [
        {"ScanOptions": "FS"},
        {"ScanningSequence": ["SE", "IR"]},
        {"EchoTrainLength": 120},
        {"MRAcquisitionType": "3D"},
        {"ImageType": ["DERIVED", "PRIMARY", "MPR"]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "P"]},
        {"EchoTime": 12, "RepetitionTime": 600},
        {"EchoTime": 12},
        {"step_mm": 6.0},
        {"Rows": 30},
        {"slices": 3},
    ],
    ids=str,
)
def test_select_t2_skips_later_non_diagnostic_variant(find_single_study, variant):
    assert find_single_study(create_study() + create_t2(9, **variant)).info.t2_series == "3"


def test_select_t2_falls_back_to_3d_series(find_single_study):
    volume = create_t2(
        MRAcquisitionType="3D", EchoTrainLength=120, RepetitionTime=1500, step_mm=1.0
    )
    assert find_single_study(volume + create_dwi()).failure is None


def test_select_t2_rejects_localizer(find_single_study):
    source = find_single_study(
        create_localizer(1) + create_t2(2, view="sagittal") + create_adc() + create_calculated_dwi()
    )
    assert "no axial T2" in source.failure
    assert (source.info.dwi_series, source.info.adc_series) == ("7", "6")


def test_select_t2_rejects_thick_slices(find_single_study):
    assert (
        "too thick slices: 6 of 8 mm"
        in find_single_study(create_t2(step_mm=8.0) + create_dwi()).failure
    )


def test_group_into_stacks_separates_reference_image_from_t2(find_single_study):
    reference_image = create_t2(view="sagittal", slices=1, SeriesInstanceUID="2.25.8")
    source = find_single_study(
        create_t2(SeriesInstanceUID="2.25.8") + reference_image + create_dwi()
    )
    assert source.load().t2.grid.shape == (6, 12, 10)


def test_classify_stack_falls_back_to_description_without_timing(find_single_study):
    untimed = {"EchoTime": None, "RepetitionTime": None}
    images = create_t2(SeriesDescription="T2 ax", **untimed) + create_t2(
        4, SeriesDescription="T1", **untimed
    )
    assert find_single_study(images + create_dwi()).info.t2_series == "3"


@pytest.mark.parametrize("time_tags", [{}, {"AcquisitionTime": None}], ids=["timed", "untimed"])
@pytest.mark.parametrize(("first_b", "expected"), [(2000, ("7", "6")), (1400, ("10", "9"))])
def test_select_adc_matches_acquisition_of_highest_b(
    find_single_study, time_tags, first_b, expected
):
    first = (
        create_dwi(5, **time_tags)
        + create_adc(6, **time_tags)
        + create_calculated_dwi(7, first_b, **time_tags)
    )
    second = (
        create_dwi(8, **time_tags)
        + create_adc(9, **time_tags)
        + create_calculated_dwi(10, 1400, **time_tags)
    )
    assert get_selection(find_single_study(create_t2() + first + second))[1:3] == expected


def test_select_adc_follows_ge_series_numbering(find_single_study):
    untimed = {"AcquisitionTime": None}
    images = create_dwi(5, (0, 1500), **untimed) + create_dwi(6, (0, 800), **untimed)
    images += create_adc(550, **untimed) + create_adc(650, **untimed)
    assert get_selection(find_single_study(create_t2() + images)) == ("3", "5", "550", 1500)


def test_select_adc_prefers_fit_to_map_of_other_acquisition(find_single_study):
    source = find_single_study(
        create_t2() + create_dwi() + create_adc() + create_dwi(8, (0, 900, 2000), pixel_mm=1.5)
    )
    assert get_selection(source) == ("3", "8", "", 2000)
    assert source.info.derived == ("ADC fitted to b=0/900",)


def test_select_adc_falls_back_to_other_acquisition(find_single_study):
    source = find_single_study(
        create_t2() + create_dwi() + create_adc() + create_dwi(8, (0, 2000), pixel_mm=1.5)
    )
    assert get_selection(source) == ("3", "8", "6", 2000)


def test_select_adc_fits_across_separate_series(find_single_study):
    source = find_single_study(
        create_t2() + create_dwi(5, [50]) + create_dwi(6, [800]) + create_dwi(7, [1500])
    )
    assert get_selection(source) == ("3", "7", "", 1500)
    assert source.info.derived == ("ADC fitted to b=50/800",)


def test_select_high_b_skips_other_body_part(find_single_study):
    abdomen = create_dwi(9, (0, 2000), center_lps_mm=CENTER_LPS_MM + 200)
    assert get_selection(find_single_study(create_study() + abdomen)) == ("3", "7", "6", 1400)


def test_select_adc_finds_map_inside_dwi_series(find_single_study):
    images = create_dwi(5, (0, 1000)) + create_adc(5) + create_adc(5, "EADC")
    for image in images:
        image.SeriesInstanceUID = "2.25.5"
    source = find_single_study(create_t2() + images)
    assert get_selection(source) == ("3", "5", "5", 1000)
    assert source.load().adc.array.mean() == pytest.approx(1200, abs=30)


@pytest.mark.parametrize("description", ["Exponential Apparent Diffusion Coefficient", "eADC", ""])
def test_classify_stack_never_guesses_type_of_ge_map(find_single_study, description):
    images = dicom_editing.convert_to_ge(create_t2() + create_dwi(5, (0, 1000)) + create_adc(500))
    for image in images[-6:]:
        image.SeriesDescription = description
        image[0x00431039].value = [1000, 8, 0, 0]
    assert get_selection(find_single_study(images)) == ("3", "5", "", 1000)


def test_read_b_value_parses_sequence_name_but_not_range(find_single_study):
    images = create_dwi(5, [50], SequenceName="*ep_b50t") + create_dwi(
        5, [800], SequenceName="*ep_b800t"
    )
    for image in images:
        image.SeriesInstanceUID = "2.25.5"
    images += create_t2() + create_adc() + create_calculated_dwi()
    for image in images:
        image.remove_private_tags()
    source = find_single_study(images)
    assert "5: axial DWI b=50/800," in source.all_series
    assert "7: axial calculated DWI, " in source.all_series
    assert source.info.derived == ("b=1400 calculated from b=800",)


@pytest.mark.parametrize(
    ("form", "expected_summary"), [(dicom_editing.convert_to_canon, "b=0/1000"), (list, "b=1000")]
)
def test_group_into_stacks_fills_zero_b_only_for_vendors_that_omit_it(
    find_single_study, form, expected_summary
):
    images = create_dwi(5, (0, 1000))
    for image in images[:6]:
        dicom_editing.pop_b_value(image)
    assert f"DWI {expected_summary}," in find_single_study(form(create_t2() + images)).all_series


def test_select_high_b_reports_missing_b_values(find_single_study):
    images = create_t2() + create_dwi() + create_adc()
    for image in images:
        dicom_editing.pop_b_value(image)
    assert "(number 5) states no b-values" in find_single_study(images).failure


def test_select_adc_fails_with_only_high_b_image(find_single_study):
    assert "no ADC map" in find_single_study(create_t2() + create_calculated_dwi()).failure


def test_group_into_stacks_labels_series_with_equal_numbers_distinctly(find_single_study):
    source = find_single_study(create_study(SeriesNumber=1))
    assert len({source.info.t2_series, source.info.dwi_series, source.info.adc_series} - {""}) == 3


def test_select_series_records_different_frames_of_reference(find_single_study):
    assert not find_single_study(
        create_t2(FrameOfReferenceUID="2.25.7") + create_dwi()
    ).info.same_frame_of_reference
