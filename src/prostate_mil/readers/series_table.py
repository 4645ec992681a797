"""series.csv: the series selection, written for review and read back with the user's edits."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.readers.study_source import StudySource
from prostate_mil.tables.parsers import normalize_integer
from prostate_mil.tables.sheets import read_sheet, write_csv

log = logging.getLogger(__name__)

_SERIES_COLUMNS = ("t2_series", "dwi_series", "adc_series")
_INPUT_COLUMNS = ("study_id", "patient_id", *_SERIES_COLUMNS, "b_value")
COLUMNS = (
    *("study_id", "patient_id", "status", "reason", *_SERIES_COLUMNS, "b_value"),
    *("derived", "accession", "study_date", "why", "all_series"),
)


def write_series_table(studies: Iterable[StudySource], path: Path) -> None:
    """Write one row for each of `studies` to the CSV file `path`."""
    write_csv(map(_build_row, studies), COLUMNS, path)


def _build_row(study: StudySource) -> dict[str, object]:
    info = study.info
    return {
        **{name: getattr(info, name) for name in ("study_id", "patient_id", *_SERIES_COLUMNS)},
        "status": "failed" if study.failure else "ok",
        "reason": study.failure or "",
        "b_value": "" if info.b_value is None else f"{info.b_value:g}",
        "derived": "; ".join(info.derived),
        "accession": info.accession or "",
        "study_date": info.study_date or "",
        "why": study.selection_reason,
        "all_series": study.all_series,
    }


def has_series_overrides(path: Path, studies: Iterable[StudySource]) -> bool:
    """Return whether the table at `path` overrides the selection for any of `studies`."""
    infos = {study.info.study_id: study.info for study in studies}
    rows = SeriesTable(path).rows
    return any(
        study_id in infos and override.differs_from(infos[study_id])
        for _, study_id, _, override in rows
    )


class SeriesTable:
    """An edited series.csv. Construction validates it, so errors precede the slow discovery."""

    def __init__(self, path: Path) -> None:
        self._path = path
        sheet = read_sheet(path, _INPUT_COLUMNS)
        columns = set(sheet.columns)
        if not columns & {"study_id", "patient_id"} or not columns & {*_SERIES_COLUMNS, "b_value"}:
            raise InputError(
                f"{path} needs a study_id column and one of {', '.join(_SERIES_COLUMNS)}. "
                "Start from the table that `inspect` writes."
            )
        rows = {
            row_number: dict.fromkeys(_INPUT_COLUMNS, "") | row
            for row_number, row in sheet.rows.items()
        }
        self.rows = [
            (row_number, row["study_id"], row["patient_id"], self._parse_override(row_number, row))
            for row_number, row in rows.items()
        ]

    def match_overrides(self, studies: Sequence[StudyInfo]) -> dict[str, SeriesOverride]:
        """Return the overrides for `studies`, by study ID.

        A row without a study ID may name a patient who has exactly one study.

        Raises:
            InputError: A row is ambiguous, two rows conflict, or no row matches a study.
        """
        study_ids = {study.study_id for study in studies}
        study_counts = Counter(study.patient_id for study in studies)
        by_patient = {study.patient_id: study.study_id for study in studies}
        matched: dict[str, SeriesOverride] = {}
        unmatched = []
        for row_number, row_study_id, patient_id, override in self.rows:
            if not row_study_id and study_counts[patient_id] > 1:
                raise InputError(
                    f"{self._path}, row {row_number}: patient {patient_id} has "
                    f"{study_counts[patient_id]} studies. Specify one in the study_id column."
                )
            study_id = row_study_id or by_patient.get(patient_id, "")
            if study_id not in study_ids:
                unmatched.append(f"row {row_number} ({row_study_id or patient_id})")
            elif matched.setdefault(study_id, override) != override:
                raise InputError(
                    f"{self._path}, row {row_number}: an earlier row selects different series for "
                    f"{study_id}. Keep one of them."
                )
        if unmatched and not matched:
            raise InputError(
                f"No row of {self._path} names a study in the input, whose IDs look like "
                f"{studies[0].study_id}. Start from the table that `inspect` writes for this input."
            )
        if unmatched:
            log.warning(
                "%d rows of %s name no study in the input, such as %s.",
                len(unmatched),
                self._path,
                unmatched[0],
            )
        return matched

    def _parse_override(self, row_number: int, row: dict[str, str]) -> SeriesOverride:
        try:
            b_value = float(row["b_value"]) if row["b_value"] else None
        except ValueError:
            b_value = math.nan
        if b_value is not None and not 0 < b_value < math.inf:
            raise InputError(
                f"{self._path}, row {row_number}: b_value is {row['b_value']!r}. "
                "Expected a positive number such as 1400, or an empty cell."
            )
        t2, dwi, adc = (normalize_integer(row[name]) for name in _SERIES_COLUMNS)
        return SeriesOverride(t2_series=t2, dwi_series=dwi, adc_series=adc, b_value=b_value)
