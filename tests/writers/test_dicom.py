import json
import logging
import subprocess
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from prostate_mil.readers.discovery import find_studies
from prostate_mil.workflows.predict import predict
from prostate_mil.writers.dicom.export import write_dicom
from prostate_mil.writers.study_outputs import select_outputs
from tests.readers.dicom_editing import convert_to_enhanced, read_datasets, save_datasets
from tests.reports import marked_study
from tests.support import read_csv_rows

VARIANTS = ["tilted", "flipped", "enhanced"]
OBJECT_NAMES = ["attention", "report", "segmentation", "summary"]


def pair_frames_with_nifti(dataset, nifti_path):
    """Yield each frame, its functional group and the NIfTI values at the same positions."""
    image = sitk.ReadImage(nifti_path)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    row_direction, column_direction = np.reshape(
        shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3)
    )
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    rows, columns = np.indices((dataset.Rows, dataset.Columns))[..., None]
    offsets = (
        rows * row_mm * column_direction + columns * column_mm * row_direction - image.GetOrigin()
    )
    offsets = offsets @ np.linalg.inv(axes).T
    values = sitk.GetArrayFromImage(image)
    groups = dataset.PerFrameFunctionalGroupsSequence
    for pixels, group in zip(dataset.pixel_array, groups, strict=True):
        corner = np.linalg.solve(axes, group.PlanePositionSequence[0].ImagePositionPatient)
        x, y, z = np.rint(corner + offsets).astype(int).transpose(2, 0, 1)
        yield pixels, group, values[z, y, x]


def get_segment_number(group):
    return group.SegmentIdentificationSequence[0].ReferencedSegmentNumber


def assert_zones_equal_nifti(directory, slice_count, zones=(1, 2)):
    segmentation = pydicom.dcmread(directory / "dicom/segmentation.dcm")
    frame_count = 0
    for pixels, group, labels in pair_frames_with_nifti(segmentation, directory / "gland.nii.gz"):
        if get_segment_number(group) in zones:
            np.testing.assert_array_equal(pixels, labels == get_segment_number(group))
            frame_count += 1
    assert frame_count == len(zones) * slice_count


def assert_valid_dicom(dciodvfy, directory):
    for name in OBJECT_NAMES:
        process = subprocess.run([dciodvfy, directory / f"dicom/{name}.dcm"], capture_output=True)
        assert b"Error" not in process.stderr, process.stderr.decode(errors="replace")
        assert process.returncode == 0


def iter_content_items(dataset):
    for item in dataset.get("ContentSequence", ()):
        yield item
        yield from iter_content_items(item)


def find_content_items(dataset, meaning):
    named_items = (
        item for item in iter_content_items(dataset) if "ConceptNameCodeSequence" in item
    )
    return [item for item in named_items if item.ConceptNameCodeSequence[0].CodeMeaning == meaning]


@pytest.fixture
def export_marked_study(prediction, tmp_path):
    """A function that writes the marked study's outputs with the given source images."""

    def export_outputs(images):
        (study_source,) = find_studies(save_datasets(images, tmp_path / "scans"))
        directory = tmp_path / "out"
        outputs = select_outputs(report=True, dicom=True)
        return directory, replace(prediction, source=study_source).write_outputs(directory, outputs)

    return export_outputs


@pytest.mark.parametrize("variant", VARIANTS)
def test_write_dicom_passes_validation(scored, dciodvfy, variant):
    assert_valid_dicom(dciodvfy, scored(variant))


@pytest.mark.parametrize("variant", VARIANTS)
def test_write_dicom_zones_and_attention_equal_nifti(scored, variant):
    directory = scored(variant)
    assert_zones_equal_nifti(directory, marked_study.SLICE_COUNT)
    attention = pydicom.dcmread(directory / "dicom/attention.dcm")
    mapping = attention.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence[0]
    assert attention.pixel_array.max() * mapping.RealWorldValueSlope > 0.9
    for pixels, _, values in pair_frames_with_nifti(attention, directory / "attention.nii.gz"):
        np.testing.assert_allclose(pixels * mapping.RealWorldValueSlope, values, atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_write_dicom_locates_first_finding_at_marker(scored, variant):
    directory = scored(variant) / "dicom"
    report = pydicom.dcmread(directory / "report.dcm")
    assert find_content_items(report, "Position")[0].GraphicData == pytest.approx(
        marked_study.MARKER_LPS_MM, abs=1.5
    )
    assert find_content_items(report, "Laterality")[0].ConceptCodeSequence[0].CodeMeaning == "Left"

    segment_number = (
        find_content_items(report, "Referenced Segment")[0]
        .ReferencedSOPSequence[0]
        .ReferencedSegmentNumber
    )
    region = hd.seg.segread(directory / "segmentation.dcm").get_volume(
        segment_numbers=[segment_number]
    )
    center = region.map_indices_to_reference(np.argwhere(region.array[..., 0])).mean(axis=0)
    assert center == pytest.approx(marked_study.MARKER_LPS_MM, abs=1.5)

    summary = pydicom.dcmread(directory / "summary.dcm").pixel_array
    # Locate the panels: rows of text contain black pixels, and rows of the T2 do not.
    rows = np.flatnonzero(summary[:, 60:160].max(axis=2).min(axis=1) > 10)
    dwi = summary[rows[0] : rows[0] + 320, 344:664]
    grayscale = np.where(np.ptp(dwi, axis=-1) == 0, dwi[..., 0], 0)
    assert marked_study.measure_marker_offset_mm(grayscale) == pytest.approx((10, 7), abs=1.5)


@pytest.mark.parametrize("variant", [*VARIANTS, "nifti"])
def test_write_maps_heatmap_peaks_at_marker(scored, variant):
    image = sitk.ReadImage(scored(variant) / "heatmap.nii.gz")
    heatmap = sitk.GetArrayFromImage(image)
    peak = np.argwhere(heatmap > 0.9 * heatmap.max()).mean(axis=0)[::-1]
    position = image.TransformContinuousIndexToPhysicalPoint(peak.tolist())
    assert position == pytest.approx(marked_study.MARKER_LPS_MM, abs=1.5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_segmentation_references_source_frame_at_same_position(scored, variant):
    sources = {
        image.SOPInstanceUID: image for image in read_datasets(scored(variant).parents[1] / "scans")
    }
    segmentation = pydicom.dcmread(scored(variant) / "dicom/segmentation.dcm")
    assert segmentation.FrameOfReferenceUID == "2.25.2"
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        (reference,) = group.DerivationImageSequence[0].SourceImageSequence
        plane = sources[reference.ReferencedSOPInstanceUID]
        assert plane.SeriesNumber == 3
        if variant == "enhanced":
            frame = plane.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
            plane = frame.PlanePositionSequence[0]
        position = group.PlanePositionSequence[0].ImagePositionPatient
        assert list(position) == pytest.approx(list(plane.ImagePositionPatient), abs=1e-3)


def test_write_dicom_includes_study_identifiers_and_caveat(scored):
    directory = scored("tilted")
    result = json.loads((directory / "result.json").read_text())
    objects = {name: pydicom.dcmread(directory / f"dicom/{name}.dcm") for name in OBJECT_NAMES}
    assert len({dataset.SeriesInstanceUID for dataset in objects.values()}) == 4
    for dataset in objects.values():
        assert (dataset.StudyInstanceUID, dataset.AccessionNumber) == ("2.25.1", "000123")
        assert dataset.SeriesDescription.startswith("RESEARCH ONLY, PHANTOM MODEL")
        comment = (
            dataset.get("ImageComments") or find_content_items(dataset, "Comment")[0].TextValue
        )
        assert comment == result["model_caveat"]
    report = objects["report"]
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    (risk,) = find_content_items(report, "Risk of clinically significant prostate cancer")
    assert risk.MeasuredValueSequence[0].NumericValue == pytest.approx(result["cspca_risk"])
    grade = find_content_items(report, "Predicted PI-RADS")[0].ConceptCodeSequence[0].CodeMeaning
    assert grade.startswith(f"PI-RADS {result['pirads']}")


def test_write_dicom_labels_unvalidated_model_and_binary_mask(loaded_model, dciodvfy, tmp_path):
    study, zones = marked_study.create_study()
    prediction = loaded_model(study, mask=type(zones)(zones.array > 0, zones.grid))
    trained_on = loaded_model.manifest.trained_on.model_copy(update={"simulated": False})
    manifest = loaded_model.manifest.model_copy(update={"trained_on": trained_on, "validation": {}})
    headers = marked_study.convert_to_dicom(study)[: marked_study.SLICE_COUNT]
    write_dicom(prediction, manifest, headers, tmp_path / "dicom")
    assert_valid_dicom(dciodvfy, tmp_path)
    segmentation = pydicom.dcmread(tmp_path / "dicom/segmentation.dcm")
    assert "NOT VALIDATED" in segmentation.SeriesDescription
    labels = [segment.SegmentLabel for segment in segmentation.SegmentSequence]
    assert labels[:2] == ["Prostate", "Region of attention 1"]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_write_dicom_empties_missing_and_malformed_tags(export_marked_study, dciodvfy, caplog):
    tags = {"PatientBirthDate": "00000000", "PatientSex": "male", "AccessionNumber": None}
    tags |= {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller"}
    images = marked_study.convert_to_dicom(marked_study.create_study()[0], **tags)
    with caplog.at_level(logging.DEBUG, "highdicom"):
        directory, result = export_marked_study(images)
    assert not result.warnings
    assert "ller" not in caplog.text
    assert_valid_dicom(dciodvfy, directory)
    for name in OBJECT_NAMES:
        dataset = pydicom.dcmread(directory / f"dicom/{name}.dcm")
        assert dataset.PatientName == "Müller"
        assert dataset.PatientBirthDate == dataset.PatientSex == dataset.AccessionNumber == ""


def test_write_dicom_accepts_t2_split_across_enhanced_files(export_marked_study, dciodvfy):
    images = marked_study.convert_to_dicom(marked_study.create_study()[0])
    directory, result = export_marked_study(
        convert_to_enhanced(images[:8]) + convert_to_enhanced(images[8:])
    )
    assert not result.warnings
    assert_valid_dicom(dciodvfy, directory)
    assert_zones_equal_nifti(directory, marked_study.SLICE_COUNT)


def test_predict_warns_and_keeps_score_for_non_dicom_source(scored):
    directory = scored("nifti")
    (row,) = read_csv_rows(directory.parent / "results.csv")
    assert row["pirads"]
    assert "no DICOM was written: the source is not DICOM" in row["warnings"]
    assert "the source is not DICOM" in (directory / "report.html").read_text(encoding="utf-8")
    assert not (directory / "dicom").exists()


def test_export_failure_keeps_score_and_omits_exception_message(
    export_marked_study, prediction, monkeypatch
):
    def raise_error(*_, **__):
        raise ValueError("Quixote")

    monkeypatch.setattr(hd.sr.Comprehensive3DSR, "save_as", raise_error)
    directory, result = export_marked_study(
        marked_study.convert_to_dicom(marked_study.create_study()[0])
    )
    assert result.cspca_risk == prediction.result.cspca_risk
    assert result.warnings == ("no DICOM was written: the export failed with ValueError",)
    assert not list(directory.rglob("*.dcm"))


def test_export_warns_about_missing_frame_of_reference(export_marked_study):
    _, result = export_marked_study(
        marked_study.convert_to_dicom(marked_study.create_study()[0], FrameOfReferenceUID=None)
    )
    assert "FrameOfReferenceUID" in result.warnings[-1]


def test_predict_exports_real_study(real_data, model, dciodvfy, tmp_path):
    data = real_data / "prostatex"
    scans = data / "dicom/ProstateX-0005"
    (result,) = predict(scans, model, tmp_path, masks=data / "zones", dicom=True)
    assert_valid_dicom(dciodvfy, tmp_path / result.study_id)
    assert_zones_equal_nifti(tmp_path / result.study_id, slice_count=19)
    assert (tmp_path / result.study_id / "report.html").stat().st_size < 2_000_000
