"""Benchmark inputs, derived from the PROSTATEx studies and cached for one run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pydicom
import SimpleITK as sitk
from pydicom.uid import generate_uid

from prostate_mil.readers.discovery import find_studies
from prostate_mil.readers.study_source import StudySource
from prostate_mil.workflows.prepare import prepare
from prostate_mil.workflows.train import train


@dataclass
class Inputs:
    """The PROSTATEx data directory, and a temporary directory for derived files."""

    prostatex: Path
    work_directory: Path

    @cached_property
    def studies(self) -> list[StudySource]:
        """The studies that have a gland mask, which the stock pipeline requires."""
        studies = find_studies(self.prostatex / "dicom")
        return [study for study in studies if self.get_mask_path(study).exists()]

    def get_mask_path(self, study: StudySource) -> Path:
        """Return the path of the zone mask of `study`."""
        return self.prostatex / "zones" / f"{study.info.patient_id}.nii.gz"

    def get_dicom_directory(self, study: StudySource) -> Path:
        """Return the directory with the DICOM files of `study`."""
        return self.prostatex / "dicom" / study.info.patient_id

    def list_series_files(self, study: StudySource) -> list[tuple[str, ...]]:
        """Return the sorted T2, DWI and ADC files, so that the stock pipeline need not search."""
        series_numbers = study.info.t2_series, study.info.dwi_series, study.info.adc_series
        directories = (
            next(self.get_dicom_directory(study).glob(f"*/{series_number}.0*"))
            for series_number in series_numbers
        )
        return [sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) for path in directories]

    def write_copies(self, copy_count: int) -> Path:
        """Write `copy_count` copies of each study with new UIDs, and return their directory."""
        output_directory = self.work_directory / f"copies-{copy_count}"
        output_directory.mkdir()
        for study in self.studies:
            study_uids = [generate_uid() for _ in range(copy_count)]
            for file_index, path in enumerate(self.get_dicom_directory(study).glob("*/*/*")):
                dataset = pydicom.dcmread(path)
                series_uid = dataset.SeriesInstanceUID
                for study_uid in study_uids:
                    dataset.StudyInstanceUID, dataset.SOPInstanceUID = study_uid, generate_uid()
                    dataset.SeriesInstanceUID = generate_uid(entropy_srcs=[study_uid, series_uid])
                    dataset.save_as(output_directory / f"{study_uid}-{file_index}.dcm")
        return output_directory

    @cached_property
    def cohort(self) -> Path:
        """The directory of the prepared studies."""
        cohort_directory = self.work_directory / "cohort"
        prepare(self.prostatex / "dicom", cohort_directory, masks=self.prostatex / "zones")
        return cohort_directory

    @cached_property
    def model(self) -> Path:
        """The directory of a full-size model, trained for one epoch since only speed matters."""
        labels_path, model_directory = self.prostatex / "labels.csv", self.work_directory / "model"
        train(
            self.cohort,
            labels_path,
            model_directory,
            method="two_stage",
            epochs=1,
            pretrained=False,
        )
        return model_directory
