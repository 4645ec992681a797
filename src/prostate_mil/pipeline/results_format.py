"""The output of `predict`."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from prostate_mil.cohort.store import is_study_directory
from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.errors import InputError, StudyError
from prostate_mil.inference.result import COLUMNS, Result
from prostate_mil.pipeline import format_1
from prostate_mil.pipeline.jobs import StudyJob
from prostate_mil.pipeline.output_format import OutputFormat, StudyIdentity
from prostate_mil.pipeline.study_inputs import StudyInputs
from prostate_mil.pipeline.study_pipeline import ModelConfig
from prostate_mil.readers.study_source import StudySource
from prostate_mil.reports.results_index import write_index
from prostate_mil.tables.sheets import write_csv
from prostate_mil.utils.serialization import FrozenModel, read_record, write_record
from prostate_mil.version import __version__
from prostate_mil.writers.nifti import DETECTION_FILE
from prostate_mil.writers.study_outputs import (
    OPTIONAL_OUTPUTS,
    RESULT_FILE,
    STUDY_FILES,
    has_outputs,
)

log = logging.getLogger(__name__)

TABLE_FILE = "results.csv"
INDEX_FILE = "index.html"


class ResultsMetadata(FrozenModel):
    format_version: Literal[1, 2] = 2


class ResultsFormat(OutputFormat[Result]):
    past_participle = "scored"
    header_file = "results.json"
    table_files = (TABLE_FILE, INDEX_FILE)
    study_files = STUDY_FILES
    optional_outputs = OPTIONAL_OUTPUTS

    @property
    def model(self) -> ModelConfig:
        assert self.pipeline.model
        return self.pipeline.model

    def get_recorded_files(self, study_directory: Path) -> Collection[str]:
        result = self.read_finished(study_directory)
        return [DETECTION_FILE] if result is None or result.lesions is not None else []

    def has_results_of_other_model(self, directory: Path) -> bool:
        """Return whether `directory` holds a score that another model gave."""
        return any(
            result.status == "ok" and result.provenance.model_id != self.model.manifest.model_id
            for result in _iter_results(directory)
        )

    def check_header(self, directory: Path, jobs: Sequence[StudyJob]) -> None:
        read_record(ResultsMetadata, directory / self.header_file)

    def write_header(self, directory: Path) -> None:
        write_record(ResultsMetadata(), directory / self.header_file)

    @staticmethod
    def read_finished(study_directory: Path) -> Result | None:
        try:
            result = read_record(Result, study_directory / RESULT_FILE)
        except InputError:
            return None
        return result if result.status == "ok" else None

    def infer_inputs(self, study_directory: Path, job: StudyJob) -> StudyInputs:
        result = read_record(Result, study_directory / RESULT_FILE)
        return format_1.infer_result_inputs(result, job, self.model)

    def is_complete(self, study_directory: Path, outcome: Result, outputs: Collection[str]) -> bool:
        return has_outputs(study_directory, outcome, outputs)

    @staticmethod
    def get_identity(outcome: Result) -> StudyIdentity:
        provenance = outcome.provenance
        t2_digest = provenance.t2_digest if outcome.status == "ok" else None
        series = SeriesOverride(**provenance.model_dump(include={*SeriesOverride.model_fields}))
        return StudyIdentity(outcome.study_id, t2_digest, series)

    def check_replacement(self, previous: Result, job: StudyJob) -> None:
        if previous.cspca_risk_clinical is not None and job.inputs.age is None:
            raise StudyError("its stored clinical risk needs the age. Repeat --clinical.")

    def write_study(self, job: StudyJob, study: PreparedStudy, study_directory: Path) -> Result:
        source = job.source if isinstance(job.source, StudySource) else None
        prediction = self.pipeline.predict(study, job.clinical, source)
        provenance = prediction.result.provenance.model_copy(
            update={"fingerprint": job.inputs.fingerprint, "origin": job.origin}
        )
        result = prediction.result.model_copy(update={"provenance": provenance})
        return replace(prediction, result=result).write_outputs(study_directory, job.outputs)

    def create_failure(self, info: StudyInfo, reason: str) -> Result:
        manifest = self.model.manifest
        return Result.from_info(
            info,
            status="failed",
            reason=reason,
            model_caveat=manifest.caveat,
            provenance={"software_version": __version__, "model_id": manifest.model_id},
        )

    def write_failure(
        self, job: StudyJob, reason: str, study: Study | None, study_directory: Path
    ) -> None:
        write_record(self.create_failure(job.info, reason), study_directory / RESULT_FILE)

    def list_outcomes(self, directory: Path) -> list[Result]:
        all_results = list(_iter_results(directory))
        model_id = self.model.manifest.model_id
        results = [result for result in all_results if result.provenance.model_id == model_id]
        if other_count := len(all_results) - len(results):
            log.warning("%d results of another model are omitted from %s.", other_count, TABLE_FILE)
        return results

    def write_tables(self, directory: Path, outcomes: Sequence[Result]) -> None:
        write_csv((result.to_csv_row() for result in outcomes), COLUMNS, directory / TABLE_FILE)
        write_index(outcomes, self.model.manifest.caveat, directory / INDEX_FILE)


def _iter_results(directory: Path) -> Iterator[Result]:
    for path in sorted(directory.glob(f"[!.]*/{RESULT_FILE}")):
        try:
            result = read_record(Result, path)
        except InputError:
            log.warning("%s is corrupt and is omitted. Score that study again.", path)
            continue
        if is_study_directory(path.parent, result.study_id):
            yield result
