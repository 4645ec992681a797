"""Matching of table rows to studies."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.tables.table import KEY_COLUMNS, RowKey, Table

_PATIENT_ONLY_METHOD = "patient_id"
_PATIENT_LEVEL_COLUMNS = {*KEY_COLUMNS, "split", "fold", "site"}
"""A row that has only these columns may match all the studies of a patient."""


@dataclass(frozen=True)
class RowMatch:
    """The studies that one row matches."""

    key: RowKey
    studies: Sequence[StudyInfo] = ()
    method: str = ""
    """The columns that produced the match, as the join summary prints them."""
    mismatch_reason: str = ""
    """For an unmatched row, how it differs from the most similar study."""


def normalize_id(name: str) -> str:
    """Return the ID `name` case-folded, and without the `.0` that a spreadsheet may append."""
    return re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", name).casefold())


def get_patient_ids(study_id: str, patient_id: str, table_patient_id: str | None) -> set[str]:
    """Return the normalized IDs of a study's patient.

    Images without a patient identity have `study_id` as a placeholder for `patient_id`. The
    placeholder is dropped if `table_patient_id` is given, since study 17 need not belong to
    patient 17.
    """
    is_placeholder = table_patient_id and patient_id == study_id
    patient_ids = (table_patient_id, None if is_placeholder else patient_id)
    return set(map(normalize_id, filter(None, patient_ids)))


class _StudyIndex:
    """Lookup of studies by one type of ID."""

    def __init__(
        self, studies: Iterable[StudyInfo], get_ids: Callable[[StudyInfo], Iterable[str | None]]
    ) -> None:
        self._by_exact_id: dict[str, list[StudyInfo]] = defaultdict(list)
        self._by_normalized_id: dict[str, list[StudyInfo]] = defaultdict(list)
        for study in studies:
            exact_ids = set(filter(None, get_ids(study)))
            for exact_id in exact_ids:
                self._by_exact_id[exact_id].append(study)
            for normalized_id in set(map(normalize_id, exact_ids)):
                self._by_normalized_id[normalized_id].append(study)
        self._ids_by_unpadded = {exact_id.lstrip("0"): exact_id for exact_id in self._by_exact_id}

    def find_studies(self, identifier: str) -> list[StudyInfo]:
        """Return the exact matches of `identifier`, or else its matches after normalization."""
        exact_matches = self._by_exact_id.get(identifier)
        return exact_matches or self._by_normalized_id.get(normalize_id(identifier), [])

    def find_id_ignoring_padding(self, identifier: str) -> str | None:
        """Return an indexed ID that equals `identifier` apart from leading zeros."""
        return self._ids_by_unpadded.get(identifier.lstrip("0")) if identifier else None


class StudyMatcher:
    """Matches rows by `study_id`, `accession`, `patient_id` with date, then `patient_id` alone."""

    def __init__(self, studies: Sequence[StudyInfo]) -> None:
        self._study_id_index = _StudyIndex(studies, lambda study: (study.study_id, *study.aliases))
        self._accession_index = _StudyIndex(studies, lambda study: [study.accession])
        self._patient_index = _StudyIndex(studies, lambda study: [study.patient_id])

    def match_rows(self, table: Table) -> dict[int, RowMatch]:
        """Return the match of each row of `table`, keyed by row number.

        Raises:
            InputError: A match is ambiguous, or the IDs in a row contradict each other.
        """
        keys = table.keys()
        # A hospital's study_id column often holds an unrelated numbering, which must be ignored.
        has_known_study_ids = any(
            self._study_id_index.find_studies(key.study_id) for key in keys.values()
        )
        matches = {}
        for row_number, key in keys.items():
            try:
                match = matches[row_number] = self._match_key(key, has_known_study_ids)
                has_study_level_values = table.rows[row_number].keys() - _PATIENT_LEVEL_COLUMNS
                if match.method != _PATIENT_ONLY_METHOD or has_study_level_values:
                    _check_match_unique(match)
            except ValueError as error:
                raise InputError(f"{table.format_location(row_number)}: {error}") from error
        _check_one_visit_per_study(table, matches)
        return matches

    def _match_key(self, key: RowKey, has_known_study_ids: bool) -> RowMatch:
        patient_studies = self._patient_index.find_studies(key.patient_id)
        if candidates := self._study_id_index.find_studies(key.study_id):
            return RowMatch(key, _filter_by_patient(key, candidates, patient_studies), "study_id")
        if not (key.study_id and has_known_study_ids):
            candidates = self._accession_index.find_studies(key.accession)
            # An anonymizer may give many studies one accession number. The patient ID is then
            # more specific.
            if len(candidates) == 1 or (candidates and not key.patient_id):
                studies = _filter_by_patient(key, candidates, patient_studies)
                return RowMatch(key, studies, "accession")
            if patient_studies:
                return _match_patient_studies(key, patient_studies)
            if candidates := self._study_id_index.find_studies(key.patient_id):
                return RowMatch(key, candidates, "patient_id as study_id")
        return RowMatch(key, mismatch_reason=self._describe_padding_mismatch(key))

    def _describe_padding_mismatch(self, key: RowKey) -> str:
        for index, identifier in (
            (self._study_id_index, key.study_id),
            (self._accession_index, key.accession),
            (self._patient_index, key.patient_id),
        ):
            similar_id = index.find_id_ignoring_padding(identifier)
            if similar_id and similar_id != identifier:
                return f"differs from {similar_id} by leading zeros; save IDs as text"
        return ""


def _filter_by_patient(
    key: RowKey, candidates: list[StudyInfo], patient_studies: list[StudyInfo]
) -> list[StudyInfo]:
    """Return the `candidates` in `patient_studies`, or all of them if the patient is unknown.

    Raises:
        ValueError: The row's patient is known, and none of `candidates` belongs to that patient.
    """
    if common_studies := [study for study in patient_studies if study in candidates]:
        return common_studies
    if any(study.patient_id != study.study_id for study in patient_studies):
        raise ValueError(
            f"the row names study {candidates[0].study_id}, of patient {candidates[0].patient_id}, "
            f"but its patient_id is {key.patient_id}, who has other studies. Correct the IDs."
        )
    return candidates


def _match_patient_studies(key: RowKey, patient_studies: list[StudyInfo]) -> RowMatch:
    if same_date := [study for study in patient_studies if study.study_date in key.dates]:
        if len(key.dates) > 1:
            first, second = sorted(key.dates)
            raise ValueError(f"the date may mean {first} or {second}. Write dates as YYYY-MM-DD.")
        same_accession = [study for study in same_date if study.accession == key.accession]
        return RowMatch(key, same_accession or same_date, "patient_id and study_date")
    if compatible := [study for study in patient_studies if not _describe_conflict(key, study)]:
        return RowMatch(key, compatible, _PATIENT_ONLY_METHOD)
    conflict = _describe_conflict(key, patient_studies[0])
    return RowMatch(key, mismatch_reason=f"the patient's study has {conflict}")


def _describe_conflict(key: RowKey, study: StudyInfo) -> str:
    """Return the field of `study` that shows `key` to be another visit of the patient, or ''."""
    if key.dates and study.study_date:
        return f"the date {study.study_date}"
    if (
        key.accession
        and study.accession
        and normalize_id(key.accession) != normalize_id(study.accession)
    ):
        return f"the accession {study.accession}"
    if _has_same_id_format(key.study_id, study):
        return f"the study_id {study.study_id}"
    return ""


def _has_same_id_format(study_id: str, study: StudyInfo) -> bool:
    """Return whether `study_id` follows the same numbering scheme as the ID of `study`."""
    if len(study_id) != len(study.study_id) or study.study_id == study.patient_id:
        return False
    return (study_id + study.study_id).isdigit() or study_id.startswith(study.patient_id)


def _check_match_unique(match: RowMatch) -> None:
    if len(match.studies) > 1:
        study_ids = ", ".join(study.study_id for study in match.studies[:5])
        raise ValueError(
            f"by {match.method}, {match.key} matches {len(match.studies)} studies ({study_ids}). "
            "Distinguish them with a study_id, accession or study_date column."
        )


def _check_one_visit_per_study(table: Table, matches: dict[int, RowMatch]) -> None:
    """Reject rows of two different visits that match one study, at least one by patient alone."""
    first_row_numbers: dict[str, int] = {}
    for row_number, match in matches.items():
        for study in match.studies:
            first_row_number = first_row_numbers.setdefault(study.study_id, row_number)
            first_match = matches[first_row_number]
            methods = (first_match.method, match.method)
            if first_match.key != match.key and _PATIENT_ONLY_METHOD in methods:
                raise InputError(
                    f"{table.format_location(first_row_number)} and "
                    f"{table.format_location(row_number)} are different visits, and either may be "
                    f"study {study.study_id}. Add that study_id to the correct row."
                )
