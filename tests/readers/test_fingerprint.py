"""Stored cohorts contain fingerprints, so these values from the first release must never change."""

from dataclasses import dataclass
from datetime import date

import pytest

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import StudyInfo
from prostate_mil.readers.dicom.volumes import DicomVolume
from prostate_mil.readers.layouts.image_file import ImageFile
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.readers.study_source import SequenceSources, StudySource
from tests.readers.synthetic_dicom import create_dwi, create_t2

AFFINE = (0.0, 0.0, 0.5, -1e-07, 0.0, 0.5, 0.0, 2.25, 3.0, 0.0, 0.0, -0.0, 0.0, 0.0, 0.0, 1.0)


def build_dicom_volume(role, label, images_per_slice=1):
    file = SourceFile("/scans/export.zip", 4096, 305419896, f"DICOM\\{label}")
    slices = tuple(
        tuple((file, 2 * image_index + slice_index) for image_index in range(images_per_slice))
        for slice_index in range(2)
    )
    subject = f"the {role} series (number {label})"
    return DicomVolume(subject, (2, 3, 4), AFFINE, slices, role == "DWI")


def build_studies():
    info = StudyInfo(
        study_id="P007_49b1b035",
        patient_id="P007",
        accession="000123",
        study_date=date(2024, 3, 31),
        t2_series="3",
        dwi_series="5",
        adc_series="6",
        b_value=1400.0,
    )
    derived = {"adc_series": "", "derived": ("b=1400 calculated", "ADC fitted to b=0/800")}
    t2_volume, dwi_volume = build_dicom_volume("T2", 3), build_dicom_volume("DWI", 5, 3)
    fit = {0.0: build_dicom_volume("DWI", 4), 800.0: dwi_volume}
    name = "M\u00fcller's \u8178"
    files = [
        ImageFile(SourceFile(f"/scans/{name}_{role}.nii", 352, 1711879200000000000))
        for role in ("t2", "dwi", "adc")
    ]
    return {
        "dicom": StudySource(
            info, SequenceSources(t2_volume, dwi_volume, build_dicom_volume("ADC", 6))
        ),
        "derived": StudySource(
            info.model_copy(update=derived | {"same_frame_of_reference": False}),
            SequenceSources(t2_volume, dwi_volume, fit, 800.0),
        ),
        "non-ascii": StudySource(
            StudyInfo(study_id="M\u00fcller", patient_id=name, aliases=(name,), simulated=True),
            SequenceSources(*files),
        ),
        "failed": StudySource(info, failure="no ADC map was found."),
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dicom", "47546491fbb89bbeb5eb01fe13a583a2"),
        ("derived", "4a47a66eaf3ade88804050b167bd3012"),
        ("non-ascii", "98a675b411ffe1264d0502c104e1829d"),
        ("failed", "44b13323b905c76dc9922af26b12a5a9"),
    ],
)
def test_fingerprint_matches_first_release(name, expected):
    assert build_studies()[name].fingerprint == expected


def test_fingerprint_ignores_class_names_and_added_fields():
    class ExtendedInfo(StudyInfo):
        site: str = "a"

    @dataclass(frozen=True)
    class ExtendedSources(SequenceSources):
        contrast: str = "b"

    study = build_studies()["derived"]
    extended = StudySource(
        ExtendedInfo(**dict(study.info)),
        ExtendedSources(**vars(study.sequences)),
        override=SeriesOverride(t2_series="3"),
    )
    assert extended.fingerprint == study.fingerprint


def test_select_series_preserves_text_that_fingerprint_includes(find_single_study):
    study = find_single_study(create_t2() + create_dwi(5, (0, 800)))
    assert study.sequences.t2.subject == "the T2 series (number 3)"
    assert study.sequences.dwi.subject == "the DWI series (number 5)"
    assert study.info.derived == ("b=1400 calculated from b=800", "ADC fitted to b=0/800")
