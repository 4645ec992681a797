"""Tables whose rows identify studies, with columns mapped to canonical names."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.tables import parsers
from prostate_mil.tables.dates import create_date_parser
from prostate_mil.tables.decathlon import read_decathlon
from prostate_mil.tables.reader import normalize_column_name
from prostate_mil.tables.sheets import read_sheet

ID_COLUMNS = ("study_id", "accession", "patient_id")
KEY_COLUMNS = (*ID_COLUMNS, "study_date")
_SUMMARY_ROW_NAMES = {"total", "totals", "grandtotal", "sum", "mean", "average", "median"}
_COLUMN_ALIASES = {
    "accession": ("accession_number",),
    "study_date": ("mri_date",),
    "cspca": ("case_cspca",),
    "isup": ("case_isup", "isup_grade"),
    "gleason": ("gleason_score",),
    "pirads": ("pirads_score",),
    "psa_density": ("psad",),
    "age": ("patient_age",),
    "site": ("center", "centre"),
}


@dataclass(frozen=True)
class RowKey:
    """The values with which a row identifies its study. A missing ID is ''."""

    study_id: str
    accession: str
    patient_id: str
    dates: frozenset[date]
    """Empty without a date, and two dates if the order of day and month is ambiguous."""

    def __str__(self) -> str:
        return self.study_id or self.patient_id or self.accession


@dataclass(frozen=True)
class Table:
    """The recognized columns of one file, as unparsed text."""

    path: Path
    rows: dict[int, dict[str, str]]
    """Keyed by the displayed row number, then by canonical column name. Omits unknown values."""
    titles: dict[str, str]
    """Maps each canonical column that is present to its name in the file."""
    all_titles: tuple[str, ...]
    """The names of all columns in the file."""

    def format_location(self, row_number: int) -> str:
        """Return the path and row number, for use in messages."""
        return f"{self.path}, {'entry' if _is_json(self.path) else 'row'} {row_number}"

    def get_texts(self, column: str) -> list[str]:
        """Return the cells of `column` that have a value."""
        return [row[column] for row in self.rows.values() if column in row]

    def read[T](self, column: str, parser: Callable[[str], T | None]) -> dict[int, T]:
        """Return the parsed values of `column` by row number, omitting unknown values.

        Raises:
            InputError: `parser` raised `ValueError` for a cell.
        """
        values = {}
        for row_number, row in self.rows.items():
            try:
                value = parser(row[column]) if column in row else None
            except ValueError as error:
                cell = f"{self.titles[column]} {row[column][:60]!r}"
                raise InputError(f"{self.format_location(row_number)}: {cell} {error}.") from error
            if value is not None:
                values[row_number] = value
        return values

    def keys(self) -> dict[int, RowKey]:
        """Return the key of each row by row number.

        Raises:
            InputError: A row has no ID, or has an invalid ID or date.
        """
        id_columns = [self.read(column, parsers.parse_identifier) for column in ID_COLUMNS]
        dates_by_row = self.read("study_date", create_date_parser(self.get_texts("study_date")))
        keys = {}
        for row_number in self.rows:
            study_id, accession, patient_id = (ids.get(row_number, "") for ids in id_columns)
            if not (study_id or accession or patient_id):
                raise InputError(
                    f"{self.format_location(row_number)} has values but no study_id, accession or "
                    "patient_id. Add an ID (merged cells count as blank), or remove the row."
                )
            dates = dates_by_row.get(row_number, frozenset())
            keys[row_number] = RowKey(study_id, accession, patient_id, dates)
        return keys


def read_tables(
    paths: Iterable[Path], value_columns: Collection[str], columns: Mapping[str, str]
) -> list[Table]:
    """Read the key columns and `value_columns` of each file.

    Args:
        paths: CSV, xlsx or decathlon JSON files.
        value_columns: Canonical names of the columns to read in addition to `KEY_COLUMNS`.
        columns: Maps canonical names to source names. An entry applies to the files that have
            the source column. A column mapped to '' is not read.

    Raises:
        InputError: A file cannot be read or has no ID column, or `columns` has an unknown name.
    """
    canonical_names = {normalize_column_name(name): name for name in (*KEY_COLUMNS, *value_columns)}
    column_mapping = {}
    for name, source_name in columns.items():
        canonical_name = canonical_names.get(normalize_column_name(name))
        if canonical_name is None:
            raise InputError(
                f"{name!r} is not a supported column. Use one of: "
                f"{', '.join(canonical_names.values())}."
            )
        column_mapping[canonical_name] = source_name.strip()
    tables = [_read_table(Path(path), value_columns, column_mapping) for path in paths]

    present = {normalize_column_name(name): name for table in tables for name in table.all_titles}
    for canonical_name, source_name in column_mapping.items():
        if tables and source_name and normalize_column_name(source_name) not in present:
            raise InputError(
                f"The column {source_name!r}, given for {canonical_name}, is not in "
                f"{' or '.join(str(table.path) for table in tables)}. "
                f"Found: {', '.join([*present.values()][:20])}."
            )
    return tables


def _read_table(
    path: Path, value_columns: Collection[str], column_mapping: Mapping[str, str]
) -> Table:
    candidates = _list_candidate_names((*KEY_COLUMNS, *value_columns), column_mapping)
    known_columns = [name for names in candidates.values() for name in names]
    sheet = read_decathlon(path) if _is_json(path) else read_sheet(path, known_columns)
    present = {normalize_column_name(name): name for name in sheet.columns}
    source_names = {}
    for column, names in candidates.items():
        if matches := [name for name in map(normalize_column_name, names) if name in present]:
            source_names[column] = present[matches[0]]
    if not source_names.keys() & ID_COLUMNS:
        raise InputError(
            f"{path} has no study_id, accession or patient_id column; it has "
            f"{', '.join(sheet.columns[:20])}. Rename one, or map it, as in "
            "--column patient_id=MRN."
        )

    rows: dict[int, dict[str, str]] = {row_number: {} for row_number in sheet.rows}
    for column, source_name in source_names.items():
        for row, text in zip(rows.values(), sheet.get_column(source_name), strict=True):
            if not parsers.is_unknown(text):
                row[column] = text if column in ID_COLUMNS else unicodedata.normalize("NFKC", text)
    first_row_number = next(iter(rows), None)
    data_rows = {
        row_number: row
        for row_number, row in rows.items()
        if row and not _is_summary_row(row, sheet.rows[row_number].get(sheet.columns[0], ""))
        if not (row_number == first_row_number and _is_units_row(row))
    }
    return Table(path, data_rows, source_names, sheet.columns)


def _list_candidate_names(
    columns: Iterable[str], column_mapping: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return the source names to try for each canonical column, in order of precedence."""
    mapped_names = set(map(normalize_column_name, column_mapping.values()))
    candidates = {}
    for column in columns:
        default_names = [
            name
            for name in (column, *_COLUMN_ALIASES.get(column, ()))
            if normalize_column_name(name) not in mapped_names
        ]
        if column not in column_mapping:
            candidates[column] = default_names
        elif column_mapping[column]:
            candidates[column] = [column_mapping[column], *default_names]
    return candidates


def _is_units_row(row: Mapping[str, str]) -> bool:
    """Return whether `row` has no ID and no number, like a row of `ng/mL` and `years`."""
    return not (row.keys() & ID_COLUMNS or any(text[0].isdigit() for text in row.values()))


def _is_summary_row(row: Mapping[str, str], first_cell: str) -> bool:
    """Return whether the IDs of `row`, or `first_cell` if it has none, are words like `Total`."""
    ids = {row[column] for column in ID_COLUMNS if column in row}
    return all(normalize_column_name(text) in _SUMMARY_ROW_NAMES for text in ids or {first_cell})


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"
