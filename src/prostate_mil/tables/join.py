"""Joining label and clinical tables to studies."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.tables.labels import LABEL_COLUMNS, VALUE_COLUMNS, read_records
from prostate_mil.tables.matching import StudyMatcher, normalize_id
from prostate_mil.tables.table import Table, read_tables

logger = logging.getLogger(__name__)

_MAX_LISTED_ITEMS = 5


@dataclass(frozen=True)
class TableMatch:
    """The match statistics of one table."""

    path: Path
    columns: tuple[str, ...]
    """Canonical names of the label and clinical columns that were read."""
    row_counts_by_method: dict[str, int]
    """The number of matched rows for each `RowMatch.method`."""
    unmatched_rows: tuple[str, ...]

    def format_summary(self) -> str:
        """Return one line with the row counts, the columns read and the first unmatched rows."""
        matched_count = sum(self.row_counts_by_method.values())
        row_count = matched_count + len(self.unmatched_rows)
        summary = f"{self.path.name}: {matched_count:,} of {row_count:,} rows matched"
        if matched_count:
            summary += f" by {', or '.join(self.row_counts_by_method)}"
        summary += f"; read {', '.join(self.columns) or 'only IDs'}."
        if self.unmatched_rows:
            summary += f" No study for {_format_truncated_list(self.unmatched_rows)}."
        return summary


@dataclass(frozen=True)
class JoinResult:
    """The records that a join produced, and its match statistics."""

    records: dict[str, ClinicalRecord]
    """Keyed by `study_id`. Contains only the studies that a row matched."""
    tables: tuple[TableMatch, ...]
    unmatched_studies: tuple[str, ...]
    source_rows: dict[str, tuple[tuple[int, int], ...]]
    """For each key of `records`, the table index and row number of each row that matched."""

    def format_summary(self) -> str:
        """Return the numbers of matched rows and studies, and the first unmatched ones."""
        study_count = len(self.records) + len(self.unmatched_studies)
        study_summary = f"{len(self.records):,} of {study_count:,} studies have a row."
        if self.unmatched_studies:
            study_summary += f" None for {_format_truncated_list(self.unmatched_studies)}."
        return "\n".join([*(table.format_summary() for table in self.tables), study_summary])


def join_tables(
    paths: Sequence[Path], studies: Sequence[StudyInfo], columns: Mapping[str, str] | None = None
) -> JoinResult:
    """Read CSV, xlsx or decathlon JSON tables, and merge their rows into one record per study.

    Args:
        paths: The table files.
        studies: The studies to match rows to.
        columns: Maps canonical column names to the names in the files. A column mapped to '' is
            not read.

    Raises:
        InputError: A value is invalid, a match is ambiguous, or two rows conflict. The message
            names the rows.
    """
    tables = read_tables(paths, VALUE_COLUMNS, columns or {})
    _check_label_column_mapped(tables)
    matcher = StudyMatcher(studies)
    records_by_study: dict[str, list[tuple[str, ClinicalRecord]]] = defaultdict(list)
    source_rows: dict[str, list[tuple[int, int]]] = defaultdict(list)
    table_matches = []
    for table_index, table in enumerate(tables):
        records, matches = read_records(table), matcher.match_rows(table)
        unmatched_rows = []
        for row_number, match in matches.items():
            for study in match.studies:
                location = table.format_location(row_number)
                records_by_study[study.study_id].append((location, records[row_number]))
                source_rows[study.study_id].append((table_index, row_number))
            if not match.studies:
                details = ": ".join(filter(None, [str(match.key), match.mismatch_reason]))
                unmatched_rows.append(f"row {row_number} ({details})")
        value_columns = tuple(column for column in table.titles if column in VALUE_COLUMNS)
        row_counts = Counter(match.method for match in matches.values() if match.studies)
        table_matches.append(
            TableMatch(table.path, value_columns, dict(row_counts), tuple(unmatched_rows))
        )
    study_ids = [study.study_id for study in studies]
    return JoinResult(
        records={
            study_id: _merge_records(study_id, records_by_study[study_id])
            for study_id in study_ids
            if study_id in records_by_study
        },
        tables=tuple(table_matches),
        unmatched_studies=tuple(
            study_id for study_id in study_ids if study_id not in records_by_study
        ),
        source_rows={study_id: tuple(rows) for study_id, rows in source_rows.items()},
    )


def _check_label_column_mapped(tables: Sequence[Table]) -> None:
    """Report an unmapped `label` column: raise if no table has labels, and warn otherwise.

    Its meaning cannot be inferred, since values from 0 to 3 fit more than one scale.
    """
    has_labels = any(table.titles.keys() & LABEL_COLUMNS for table in tables)
    for table in tables:
        if "label" in table.all_titles and "label" not in table.titles.values():
            message = (
                f"{table.path}: the column 'label' is not read until it is mapped. Use --column "
                "pirads=label for PI-RADS 1 to 5, pirads_class=label for classes 0 to 3 (PI-RADS "
                "2 to 5), or cspca=label for 0 and 1."
            )
            if not has_labels:
                raise InputError(message)
            logger.warning(message)


def _merge_records(
    study_id: str, located_records: Sequence[tuple[str, ClinicalRecord]]
) -> ClinicalRecord:
    """Merge the (row location, record) pairs of one study, rejecting conflicting values."""
    values: dict[str, Any] = {}
    locations: dict[str, str] = {}
    for location, record in located_records:
        for field, value in record.model_dump(exclude_none=True).items():
            first_value = values.setdefault(field, value)
            first_location = locations.setdefault(field, location)
            if normalize_id(str(first_value)) != normalize_id(str(value)):
                raise InputError(
                    f"Study {study_id} has {field} {first_value} in {first_location}, but {value} "
                    f"in {location}. Correct one of the rows. List several lesions in one cell, "
                    "as in 4,3."
                )
    return ClinicalRecord(**values)


def _format_truncated_list(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix
