"""Discovery of the studies under an input path, in any supported format and layout."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.readers.dicom.study import find_dicom_studies
from prostate_mil.readers.ids import compute_short_hash
from prostate_mil.readers.layouts.directories import find_studies_in_directories
from prostate_mil.readers.layouts.lists import (
    build_study_from_paths,
    find_studies_in_json,
    find_studies_in_table,
)
from prostate_mil.readers.layouts.names import is_image
from prostate_mil.readers.series_table import SeriesTable
from prostate_mil.readers.source_files import SourceFile, list_files
from prostate_mil.readers.study_source import StudySource


class _Candidate(Protocol):
    """A study before series selection."""

    @property
    def identity(self) -> str:
        """A key that distinguishes the study from another with the same ID."""

    def select_series(self, override: SeriesOverride) -> StudySource: ...


def find_studies(
    source: Path,
    series_table: Path | None = None,
    *,
    get_stored_override: Callable[[str], SeriesOverride | None] | None = None,
) -> list[StudySource]:
    """Return the studies in `source`, sorted by ID, without reading any pixels.

    An unusable study is returned too, with its `failure` set.

    Args:
        source: A directory, a zip, a table of paths or a decathlon list.
        series_table: An edited series.csv, whose rows override automatic series selection.
        get_stored_override: Called with the ID of each study that has no row in `series_table`.
            The override that it returns is applied as a row would be.

    Raises:
        InputError: `source` contains no study, or `series_table` is invalid.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    table = SeriesTable(series_table) if series_table else None
    candidates, rejected_archives = _find_candidates(source.absolute())
    if not candidates:
        raise InputError(_format_no_studies_message(source, rejected_archives))

    automatic = _select_with_unique_ids(candidates)
    overrides = table.match_overrides([study.info for study in automatic]) if table else {}
    studies = [_create_archive_failure(*item) for item in rejected_archives.items()]
    for study, candidate in zip(automatic, candidates, strict=True):
        override = overrides.get(study.info.study_id)
        if override is None and get_stored_override:
            override = get_stored_override(study.info.study_id)
        studies.append(_apply_override(study, candidate, override))
    return sorted(studies, key=lambda study: study.info.study_id)


def create_study_source(t2: Path, dwi: Path | None, adc: Path) -> StudySource:
    """Return the study that consists of these NIfTI, NRRD or MHA files.

    Its IDs and b-value are parsed from the file names, as for a row of a table of paths. If a file
    is missing or has another format, the study's `failure` is set.
    """
    return build_study_from_paths(t2, dwi, adc).select_series(SeriesOverride())


def _find_candidates(source: Path) -> tuple[list[_Candidate], dict[SourceFile, str]]:
    """Return the studies in `source`, and the reason for each zip that was rejected."""
    suffix = source.suffix.lower() if source.is_file() else ""
    if suffix in (".csv", ".tsv", ".xlsx", ".json"):
        return [*(find_studies_in_json if suffix == ".json" else find_studies_in_table)(source)], {}
    listing = list_files(source)
    other_files = [file for file in listing.files if not is_image(file.member or file.path)]
    return [
        *find_studies_in_directories(listing.files),
        *find_dicom_studies(other_files),
    ], listing.rejected_archives


def _select_with_unique_ids(candidates: list[_Candidate]) -> list[StudySource]:
    """Select each candidate's series automatically, and append a hash to IDs that collide."""
    studies = [candidate.select_series(SeriesOverride()) for candidate in candidates]
    # IDs become directory names, which are case-insensitive on Windows and macOS.
    id_counts = Counter(study.info.study_id.casefold() for study in studies)
    return [
        _rename_study(study, f"{study.info.study_id}_{compute_short_hash(candidate.identity)}")
        if id_counts[study.info.study_id.casefold()] > 1
        else study
        for study, candidate in zip(studies, candidates, strict=True)
    ]


def _apply_override(
    automatic: StudySource, candidate: _Candidate, override: SeriesOverride | None
) -> StudySource:
    """Return the study as `override` selects it, or `automatic` if that changes nothing."""
    if override is None or not override.differs_from(automatic.info):
        return automatic
    study = _rename_study(candidate.select_series(override), automatic.info.study_id)
    if study.fingerprint == automatic.fingerprint:
        return automatic
    return replace(study, override=override)


def _rename_study(study: StudySource, study_id: str) -> StudySource:
    if study_id == study.info.study_id:
        return study
    names = {"study_id": study_id, "aliases": (*study.info.aliases, study.info.study_id)}
    return replace(study, info=study.info.model_copy(update=names))


def _create_archive_failure(archive: SourceFile, reason: str) -> StudySource:
    """Return a failed study for a rejected zip. The zip's name may be a patient's, so omit it."""
    study_id = f"zip_{compute_short_hash(archive.path)}"
    info = StudyInfo(study_id=study_id, patient_id=study_id)
    return StudySource(info, failure=f"the zip of {archive.size_bytes} bytes {reason}")


def _format_no_studies_message(source: Path, rejected_archives: dict[SourceFile, str]) -> str:
    if rejected_archives:
        subject = f"A zip in {source}" if source.is_dir() else source
        return f"{subject} {next(iter(rejected_archives.values()))}"
    return (
        f"No study was found in {source}. Pass a directory or zip of MR DICOM files, a directory "
        "of NIfTI, NRRD or MHA files named like case1_t2, case1_dwi and case1_adc, or a table of "
        "paths."
    )
