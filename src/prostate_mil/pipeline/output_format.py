"""The interface between `OutputStore` and the two kinds of output: cohorts and results."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.pipeline.jobs import StudyJob
from prostate_mil.pipeline.study_inputs import StudyInputs
from prostate_mil.pipeline.study_pipeline import StudyPipeline
from prostate_mil.utils.serialization import FrozenModel


class StudyIdentity(NamedTuple):
    study_id: str
    t2_digest: str | None
    """None for a failed study."""
    series: SeriesOverride
    """The series that were used, however they were selected."""


@dataclass(frozen=True)
class OutputFormat[R: FrozenModel](ABC):
    """Reads and writes the files of one command. `R` is the outcome of a study."""

    pipeline: StudyPipeline

    past_participle: ClassVar[str]
    """What a finished study is called in messages, such as `scored`."""
    header_file: ClassVar[str]
    """Written first, so that it marks the directory as this command's."""
    table_files: ClassVar[Collection[str]]
    study_files: ClassVar[Collection[str]]
    optional_outputs: ClassVar[Collection[str]] = ()

    @abstractmethod
    def get_recorded_files(self, study_directory: Path) -> Collection[str]:
        """Return the files beyond `study_files` that the stored study records as written."""

    @abstractmethod
    def check_header(self, directory: Path, jobs: Sequence[StudyJob]) -> None:
        """Raise `InputError` if `jobs` cannot be added to the existing output in `directory`."""

    @abstractmethod
    def write_header(self, directory: Path) -> None:
        """Write `header_file`."""

    @staticmethod
    @abstractmethod
    def read_finished(study_directory: Path) -> R | None:
        """Return the stored outcome, or None if it is absent, unreadable or a failure."""

    @abstractmethod
    def infer_inputs(self, study_directory: Path, job: StudyJob) -> StudyInputs:
        """Return the inputs of a finished study of format 1, which has no inputs.json."""

    @abstractmethod
    def is_complete(self, study_directory: Path, outcome: R, outputs: Collection[str]) -> bool:
        """Return whether the required files and the optional `outputs` are intact."""

    @staticmethod
    @abstractmethod
    def get_identity(outcome: R) -> StudyIdentity:
        """Return which scan `outcome` is about."""

    def check_replacement(self, previous: R, job: StudyJob) -> None:  # noqa: B027
        """Raise `StudyError` if `job` lacks an input of `previous` that it could not inherit."""

    @abstractmethod
    def write_study(self, job: StudyJob, study: PreparedStudy, study_directory: Path) -> R:
        """Create `study_directory` with the outputs of `study`, and return its outcome."""

    @abstractmethod
    def create_failure(self, info: StudyInfo, reason: str) -> R:
        """Return the outcome of a study that failed for `reason`."""

    @abstractmethod
    def write_failure(
        self, job: StudyJob, reason: str, study: Study | None, study_directory: Path
    ) -> None:
        """Create `study_directory` with a failure record. `study` is None if it was unreadable."""

    @abstractmethod
    def list_outcomes(self, directory: Path) -> list[R]:
        """Return the stored outcomes that belong in the tables, from every run."""

    @abstractmethod
    def write_tables(self, directory: Path, outcomes: Sequence[R]) -> None:
        """Write `table_files`."""
