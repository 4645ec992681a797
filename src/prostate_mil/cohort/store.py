"""A cohort on disk: its recipe, and a directory for each study."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from unicodedata import normalize

from prostate_mil.cohort.arrays import PatchSource, load_arrays, read_verified_arrays, save_arrays
from prostate_mil.data.prepared import PreparedStudy, PreparedStudyMetadata
from prostate_mil.data.recipe import Recipe, StoredRecipe
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError, StudyError
from prostate_mil.utils.files import decode_file_name
from prostate_mil.utils.serialization import FrozenModel, read_record, write_record

log = logging.getLogger(__name__)

METADATA_FILE = "cohort.json"
ENTRY_FILE = "study.json"
ARRAYS_FILE = "arrays.safetensors"


class CohortMetadata(FrozenModel):
    format_version: Literal[1, 2] = 2
    recipe: StoredRecipe


class StudyFailure(FrozenModel):
    info: StudyInfo
    reason: str


class CohortEntry(FrozenModel):
    """study.json: the outcome of preparing one study."""

    fingerprint: str
    """A hash of the study's inputs."""
    origin: str = ""
    """A hash of the path of the INPUT in which the study was found."""
    outcome: PreparedStudyMetadata | StudyFailure


@dataclass(frozen=True)
class StoredStudy:
    """One study of a cohort, whose arrays stay on disk until `load` is called."""

    directory: Path
    entry: CohortEntry

    @property
    def info(self) -> StudyInfo:
        return self.entry.outcome.info

    @property
    def fingerprint(self) -> str:
        return self.entry.fingerprint

    @property
    def origin(self) -> str:
        return self.entry.origin

    @property
    def metadata(self) -> PreparedStudyMetadata:
        """The metadata. Raises `StudyError` with the stored reason if the study failed."""
        if isinstance(self.entry.outcome, StudyFailure):
            raise StudyError(self.entry.outcome.reason)
        return self.entry.outcome

    def load(self) -> PreparedStudy:
        """Read and verify all arrays."""
        return load_arrays(self.metadata, self.directory / ARRAYS_FILE)

    def verify(self) -> None:
        """Raise `StudyError` if the arrays are missing or corrupt."""
        read_verified_arrays(self.directory / ARRAYS_FILE)

    def load_patch_source(self) -> PatchSource:
        """Open the arrays for patch sampling, without a checksum. Call `verify` once first."""
        return PatchSource.from_file(self.directory / ARRAYS_FILE)


@dataclass(frozen=True)
class Cohort:
    directory: Path
    recipe: Recipe

    @staticmethod
    def exists(directory: Path) -> bool:
        """Return whether `directory` is a cohort."""
        return (directory / METADATA_FILE).is_file()

    @classmethod
    def open(cls, directory: Path | str) -> Self:
        """Open an existing cohort, or raise `InputError`."""
        directory = Path(directory)
        if not cls.exists(directory):
            raise InputError(
                f"{directory} is not a cohort: it has no {METADATA_FILE}. Make one with `prepare`."
            )
        return cls(directory, read_record(CohortMetadata, directory / METADATA_FILE).recipe)

    @classmethod
    def create(cls, directory: Path, recipe: Recipe) -> Self:
        """Write the cohort's metadata. Any studies in `directory` stay."""
        write_record(CohortMetadata(recipe=recipe), directory / METADATA_FILE)
        return cls(directory, recipe)

    def list_studies(self) -> list[StoredStudy]:
        """Return every study, failed ones included, in order of study ID."""
        files = sorted(self.directory.glob(f"[!.]*/{ENTRY_FILE}"))
        studies = (StoredStudy(file.parent, _read_entry(file)) for file in files)
        return [
            study for study in studies if is_study_directory(study.directory, study.info.study_id)
        ]

    def usable_studies(self) -> list[StoredStudy]:
        """Return the prepared studies. Raises `InputError` if one has another recipe."""
        studies = [
            s for s in self.list_studies() if isinstance(s.entry.outcome, PreparedStudyMetadata)
        ]
        for study in studies:
            if differences := study.metadata.recipe.describe_differences(self.recipe):
                raise InputError(
                    f"{study.directory} was prepared by another recipe than its cohort "
                    f"({differences}). Prepare it again, or delete its directory."
                )
        return studies


def _read_entry(path: Path) -> CohortEntry:
    try:
        return read_record(CohortEntry, path)
    except InputError:
        reason, name = f"{path} is corrupt. Run `prepare` again.", path.parent.name
        log.warning("%s", reason)
        failure = StudyFailure(info=StudyInfo(study_id=name, patient_id=name), reason=reason)
        return CohortEntry(fingerprint="", outcome=failure)


def is_study_directory(directory: Path, study_id: str) -> bool:
    """Return whether `directory` is named `study_id`, so that a renamed copy is not counted."""
    # Some file systems and archivers store accents in another form.
    is_match = normalize("NFC", decode_file_name(directory.name)) == normalize("NFC", study_id)
    if not is_match:
        log.warning("%s is ignored, as it holds study %s.", directory, study_id)
    return is_match


def save_study(study: PreparedStudy, fingerprint: str, directory: Path, origin: str = "") -> None:
    """Write the arrays and the entry of `study` into the existing `directory`."""
    save_arrays(study, directory / ARRAYS_FILE)
    entry = CohortEntry(fingerprint=fingerprint, origin=origin, outcome=study.metadata)
    write_record(entry, directory / ENTRY_FILE)
