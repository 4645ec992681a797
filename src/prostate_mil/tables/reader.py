"""Reading the rows of a CSV file or workbook, with detection of delimiter, sheet and header."""

import csv
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from prostate_mil.errors import InputError

MAX_BYTES = 100_000_000
MAX_ROWS = 100_000
MAX_COLUMNS = 16_384
MAX_CELLS = 20_000_000
_MAX_HEADER_SEARCH_ROWS = 50
_MAX_EXCEL_ROWS = 1_048_576
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    """A non-empty row of a file."""

    number: int
    """Counted from 1, as a spreadsheet displays it."""
    cells: list[str]
    """Stripped of surrounding whitespace."""


class _HeaderScore(NamedTuple):
    """The rank of a row as a header candidate. Fields are compared in order."""

    known_name_count: int = 0
    nonempty_cell_count: int = 0


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without punctuation or unit: `PSA (ng/mL)` becomes `psa`."""
    return re.sub(r"[(\[](ng|µg|ug|ml|cc|y)[^()\[\]]{0,12}[)\]]$|[\W_]", "", name.lower())


def read_rows(path: Path, known_names: Collection[str]) -> list[Row]:
    """Return the header of a CSV or xlsx file, followed by the non-empty rows below it.

    Args:
        path: The file.
        known_names: Normalized names of the expected columns, used to detect the header.

    Raises:
        InputError: The file is unreadable, empty, malformed or too large.
    """
    suffix = path.suffix.lower()
    if suffix in {".xls", ".xlsb", ".ods", ".numbers"}:
        raise InputError(f"{path}: {suffix} files are not supported. Save it as xlsx or CSV UTF-8.")
    read_file = _read_workbook if suffix in {".xlsx", ".xlsm"} else _read_csv
    rows = read_file(path, known_names)
    if not rows:
        raise InputError(f"{path} is empty.")
    return rows


def read_text(path: Path) -> str:
    """Return the text of `path`, raising `InputError` unless it is UTF-8 and within `MAX_BYTES`."""
    try:
        _check_size(path, path.stat().st_size)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: the text is not UTF-8. Save it as CSV UTF-8, or as xlsx."
        ) from error


def _read_csv(path: Path, known_names: Collection[str]) -> list[Row]:
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is corrupt, or is not UTF-8 text. Save it again as CSV UTF-8.")

    def parse_rows(delimiter: str, strict: bool = False) -> Iterator[Row]:
        lines = (match[0] for match in re.finditer(r".*\n|.+", text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        return _iter_nonempty_rows(path, reader)

    def score_delimiter(delimiter: str) -> _HeaderScore:
        with suppress(csv.Error):
            return _find_header(parse_rows(delimiter), known_names)[0]
        return _HeaderScore()

    try:
        delimiter = max(_DELIMITERS, key=score_delimiter)
        # Without strict mode, an unclosed quote would merge all following rows into one cell.
        rows = _collect_rows_from_header(path, parse_rows(delimiter, strict=True), known_names)
    except csv.Error as error:
        raise InputError(
            f"{path} has a misplaced or unclosed quote, or is truncated ({error})."
        ) from error
    _check_row_widths(path, rows, ends_in_newline=text.endswith("\n"))
    return rows


def _check_row_widths(path: Path, rows: Sequence[Row], ends_in_newline: bool) -> None:
    """Reject rows whose cells would be assigned to the wrong columns."""
    if not rows:
        return
    header, *body = rows
    header_width = len(header.cells)
    # Some writers end every row but the header with a delimiter.
    expected_width = min(
        (len(row.cells) for row in body if len(row.cells) >= header_width), default=header_width
    )
    for row in body:
        if any(row.cells[header_width:]) or len(row.cells) > expected_width:
            raise InputError(
                f"{path}, row {row.number}: {len(row.cells)} cells, but the header has "
                f'{header_width}. Put quotes around a cell that contains the delimiter: "7,7".'
            )
    *previous_rows, last_row = rows
    is_only_short_row = 1 < len(last_row.cells) < header_width and all(
        len(row.cells) >= header_width for row in previous_rows
    )
    if is_only_short_row and not ends_in_newline:
        raise InputError(
            f"{path}, row {last_row.number}: the file ends after {len(last_row.cells)} of "
            f"{header_width} cells, so it appears truncated. Copy it again, or complete the row."
        )


def _read_workbook(path: Path, known_names: Collection[str]) -> list[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            # openpyxl warns about unsupported styles and data validation, which are not read.
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
        ):
            sheet = _select_sheet(path, workbook.worksheets, known_names)
            return _collect_rows_from_header(path, _iter_sheet_rows(path, sheet), known_names)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl raise many error types.
        raise InputError(f"{path} cannot be read as an xlsx workbook: {error}") from error


def _select_sheet(path: Path, sheets: Sequence[Any], known_names: Collection[str]) -> Any:
    """Return the visible sheet whose header has the most of `known_names`."""
    visible_sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    name_counts = [
        _find_header(_iter_sheet_rows(path, sheet), known_names)[0].known_name_count
        for sheet in visible_sheets
    ]
    best_sheets = [
        sheet
        for sheet, name_count in zip(visible_sheets, name_counts, strict=True)
        if name_count == max(name_counts)
    ]
    if len(best_sheets) > 1 and max(name_counts) > 0:
        raise InputError(
            f"{path}: sheets {best_sheets[0].title!r} and {best_sheets[1].title!r} have equally "
            "many known columns. Hide one, or save each as a separate file."
        )
    return best_sheets[0]


def _iter_sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    # The declared dimensions allow an early rejection, but are unreliable: formatting an entire
    # column extends them to Excel's last row, and some writers declare too few rows.
    if MAX_ROWS < (sheet.max_row or 0) < _MAX_EXCEL_ROWS:
        raise _create_row_limit_error(path)
    sheet.reset_dimensions()
    rows = islice(sheet.iter_rows(), _MAX_EXCEL_ROWS)
    return _iter_nonempty_rows(path, ([_format_cell(cell) for cell in row] for row in rows))


def _format_cell(cell: Any) -> str:
    """Return a workbook cell as text, with the leading zeros of its number format."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.date().isoformat()
    if type(value) in (int, float) and value == int(value):
        zero_padding = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(zero_padding[0]) if zero_padding else 0)
    return str(value)


def _iter_nonempty_rows(path: Path, raw_rows: Iterable[list[str]]) -> Iterator[Row]:
    for row_number, raw_cells in enumerate(raw_rows, start=1):
        if len(raw_cells) > MAX_COLUMNS:
            raise InputError(f"{path}, row {row_number}: more than {MAX_COLUMNS:,} columns.")
        if any(raw_cells) and any(cells := [cell.strip() for cell in raw_cells]):
            yield Row(row_number, cells)


def _find_header(rows: Iterable[Row], known_names: Collection[str]) -> tuple[_HeaderScore, int]:
    """Return the score of the best header candidate, and its index in `rows`."""
    scores = [
        _HeaderScore(
            known_name_count=len({*map(normalize_column_name, row.cells)} & {*known_names}),
            nonempty_cell_count=sum(map(bool, row.cells)),
        )
        for row in islice(rows, _MAX_HEADER_SEARCH_ROWS)
    ]
    best_score = max(scores, default=_HeaderScore())
    return best_score, scores.index(best_score) if scores else 0


def _collect_rows_from_header(
    path: Path, rows: Iterable[Row], known_names: Collection[str]
) -> list[Row]:
    all_rows = list(islice(rows, MAX_ROWS + 1))
    if len(all_rows) > MAX_ROWS:
        raise _create_row_limit_error(path)
    _, header_index = _find_header(all_rows, known_names)
    return all_rows[header_index:]


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{path} contains {size_bytes / 1e6:,.0f} MB; the limit for a table is "
            f"{MAX_BYTES / 1e6:.0f} MB. Remove unused columns and sheets."
        )


def _create_row_limit_error(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_ROWS:,} rows, the limit for a table.")
