"""Reading spreadsheets as text, and writing CSV files with formulas escaped."""

import csv
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from prostate_mil.errors import InputError
from prostate_mil.tables.reader import MAX_CELLS, normalize_column_name, read_rows
from prostate_mil.utils.files import write_atomically

# Also matches text that looks escaped already, so that escaping is reversible.
_FORMULA_PREFIX = re.compile(r"'*\s*[=+\-@]")
_STRING_FORMULA = re.compile(r'="(.*)"')


class Sheet(NamedTuple):
    """A table of unparsed text, in which `007` keeps its zeros and `NA` is not a missing value."""

    columns: tuple[str, ...]
    rows: dict[int, dict[str, str]]
    """Keyed by the displayed row number. Cells are stripped, and blank cells are omitted."""

    def get_column(self, name: str) -> list[str]:
        """Return the cell of column `name` in each row, with '' for a blank cell."""
        return [row.get(name, "") for row in self.rows.values()]


def read_sheet(path: Path, known_columns: Collection[str]) -> Sheet:
    """Read a CSV or xlsx table.

    The header is the row that contains the most of `known_columns`. Column names are converted to
    lower case. A name that differs from a known one only in spaces and punctuation, such as
    `Patient ID`, is replaced by the known name.

    Raises:
        InputError: The file cannot be read, is too large, or has a known column twice.
    """
    known_by_normalized = {normalize_column_name(name): name.lower() for name in known_columns}
    (_, header), *body = read_rows(path, known_by_normalized)
    if len(header) * len(body) > MAX_CELLS:
        raise InputError(f"{path}: more than {MAX_CELLS:,} cells. Remove unused columns.")

    column_indices: dict[str, int] = {}
    for column_index, header_cell in enumerate(header):
        name = known_by_normalized.get(normalize_column_name(header_cell), header_cell.lower())
        if name in column_indices and name in known_by_normalized.values():
            raise InputError(f"{path}: two columns are named {name!r}. Rename or remove one.")
        if name:
            column_indices.setdefault(name, column_index)

    rows = {
        row_number: {
            name: text
            for name, column_index in column_indices.items()
            if column_index < len(cells) and (text := _unescape_formula(cells[column_index]))
        }
        for row_number, cells in body
        if cells != header  # Concatenated files repeat the header.
    }
    return Sheet(tuple(column_indices), rows)


def write_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str], path: Path) -> None:
    """Write `columns` of `rows` to `path` atomically. None, NaN and missing keys become blanks."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_format_csv_value(row.get(column)) for column in columns] for row in rows)


def _format_csv_value(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and _FORMULA_PREFIX.match(value):
        return f"'{value}"
    return str(value)


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_csv` adds, or the `="007"` wrapper that other tools add."""
    if text.startswith("'") and _FORMULA_PREFIX.match(text):
        return text[1:].strip()
    match = _STRING_FORMULA.fullmatch(text)
    return match[1] if match else text
