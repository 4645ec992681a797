"""The output of `prepare`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from prostate_mil.cohort import store
from prostate_mil.cohort.store import Cohort, CohortEntry, StoredStudy, StudyFailure
from prostate_mil.data.prepared import PreparedStudy, PreparedStudyMetadata
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.errors import InputError, StudyError
from prostate_mil.image.io import read_mask, write_image
from prostate_mil.pipeline import format_1
from prostate_mil.pipeline.jobs import StudyJob
from prostate_mil.pipeline.output_format import OutputFormat, StudyIdentity
from prostate_mil.pipeline.study_inputs import StudyInputs, read_inputs
from prostate_mil.preprocessing.lesion_masks import add_lesion_mask
from prostate_mil.reports import cohort_review
from prostate_mil.utils.serialization import read_record, write_record
from prostate_mil.writers.nifti import GLAND_FILE, LESIONS_FILE, write_gland

_REQUIRED_FILES = (store.ENTRY_FILE, store.ARRAYS_FILE, GLAND_FILE, cohort_review.THUMBNAIL_FILE)

type CohortOutcome = PreparedStudyMetadata | StudyFailure


class CohortFormat(OutputFormat[CohortOutcome]):
    past_participle = "prepared"
    header_file = store.METADATA_FILE
    table_files = (cohort_review.TABLE_FILE, cohort_review.INDEX_FILE)
    study_files = _REQUIRED_FILES

    def get_recorded_files(self, study_directory: Path) -> Collection[str]:
        inputs = read_inputs(study_directory)
        return [LESIONS_FILE] if inputs and inputs.lesion_digest else []

    def check_header(self, directory: Path, jobs: Sequence[StudyJob]) -> None:
        cohort = Cohort.open(directory)
        if not (differences := self.pipeline.recipe.describe_differences(cohort.recipe)):
            return
        study_ids = {job.info.study_id for job in jobs}
        others = (study for study in cohort.list_studies() if study.info.study_id not in study_ids)
        if any(isinstance(study.entry.outcome, PreparedStudyMetadata) for study in others):
            raise InputError(
                f"{directory} holds other studies, prepared by another recipe: in this run "
                f"{differences}. Omit the recipe options, or choose another output directory."
            )

    def write_header(self, directory: Path) -> None:
        Cohort.create(directory, self.pipeline.recipe)

    @staticmethod
    def read_finished(study_directory: Path) -> CohortOutcome | None:
        try:
            outcome = _open_study(study_directory).entry.outcome
        except InputError:
            return None
        return outcome if isinstance(outcome, PreparedStudyMetadata) else None

    def infer_inputs(self, study_directory: Path, job: StudyJob) -> StudyInputs:
        return format_1.infer_cohort_inputs(_open_study(study_directory), job, self.pipeline)

    def is_complete(
        self, study_directory: Path, outcome: CohortOutcome, outputs: Collection[str]
    ) -> bool:
        try:
            _open_study(study_directory).verify()
        except StudyError:
            return False
        return all((study_directory / name).exists() for name in _REQUIRED_FILES)

    @staticmethod
    def get_identity(outcome: CohortOutcome) -> StudyIdentity:
        t2_digest = outcome.t2_digest if isinstance(outcome, PreparedStudyMetadata) else None
        series = SeriesOverride(**outcome.info.model_dump(include={*SeriesOverride.model_fields}))
        return StudyIdentity(outcome.info.study_id, t2_digest, series)

    def write_study(
        self, job: StudyJob, study: PreparedStudy, study_directory: Path
    ) -> CohortOutcome:
        study_directory.mkdir()
        if job.lesion_mask:
            lesions = read_mask(job.lesion_mask)
            study = add_lesion_mask(study, lesions)
            write_image(lesions, study_directory / LESIONS_FILE)
        write_gland(study.display_images, study_directory)
        cohort_review.write_thumbnail(study, study_directory)
        store.save_study(study, job.inputs.fingerprint, study_directory, job.origin)
        return study.metadata

    def create_failure(self, info: StudyInfo, reason: str) -> StudyFailure:
        return StudyFailure(info=info, reason=reason)

    def write_failure(
        self, job: StudyJob, reason: str, study: Study | None, study_directory: Path
    ) -> None:
        failure = self.create_failure(job.info, reason)
        entry = CohortEntry(fingerprint=job.inputs.fingerprint, origin=job.origin, outcome=failure)
        write_record(entry, study_directory / store.ENTRY_FILE)
        if study:
            cohort_review.write_failure_thumbnail(study, study_directory)

    def list_outcomes(self, directory: Path) -> list[CohortOutcome]:
        return [study.entry.outcome for study in Cohort.open(directory).list_studies()]

    def write_tables(self, directory: Path, outcomes: Sequence[CohortOutcome]) -> None:
        cohort_review.write_review(outcomes, directory)


def _open_study(study_directory: Path) -> StoredStudy:
    return StoredStudy(
        study_directory, read_record(CohortEntry, study_directory / store.ENTRY_FILE)
    )
