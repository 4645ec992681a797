"""Conversion of a table's label and clinical columns to one `ClinicalRecord` per row."""

from collections.abc import Callable, Iterable
from typing import Any

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.errors import InputError
from prostate_mil.tables import parsers
from prostate_mil.tables.table import Table

PIRADS_COLUMNS = ("pirads", "pirads_class", "lesion_pirads")
LABEL_COLUMNS = (*PIRADS_COLUMNS, "cspca", "isup", "gleason", "lesion_isup", "lesion_gs")
VALUE_COLUMNS = (*LABEL_COLUMNS, "psa", "psa_density", "age", "site", "split", "fold")

type GradeSet = frozenset[int]
"""The ISUP grades that are consistent with a cell. Two cells agree if their sets intersect."""

_SIGNIFICANT_GRADES: GradeSet = frozenset({2, 3, 4, 5})
_INSIGNIFICANT_GRADES: GradeSet = frozenset({0, 1})
_ALL_GRADES = _SIGNIFICANT_GRADES | _INSIGNIFICANT_GRADES


def read_records(table: Table) -> dict[int, ClinicalRecord]:
    """Return the record of each row of `table`, keyed by row number.

    Raises:
        InputError: A cell is invalid, or the pathology columns of a row disagree.
    """

    def read_measurements(column: str, maximum: float, unit_pattern: str) -> dict[int, float]:
        parser = parsers.create_number_parser(table.get_texts(column), 0, maximum, unit_pattern)
        return table.read(column, parser)

    grade_sets = _read_grade_sets(table).items()
    fields: dict[str, dict[int, Any]] = {
        "patient_id": table.read("patient_id", parsers.parse_identifier),
        "pirads": read_pirads(table),
        "cspca": {row_number: grades <= _SIGNIFICANT_GRADES for row_number, grades in grade_sets},
        "isup": {row_number: min(grades) for row_number, grades in grade_sets if len(grades) == 1},
        "psa": read_measurements("psa", 50_000, r"ng/ml|[uμ]g/l"),
        "psa_density": read_measurements("psa_density", 999, r"ng/ml(\^?2|/ml|/cc)"),
        "age": read_measurements("age", 120, r"y|yrs?|years?"),
        "site": _read_sites(table),
        "split": table.read("split", parsers.parse_split),
        "fold": table.read("fold", parsers.parse_fold),
    }
    return {
        row_number: ClinicalRecord(
            **{field: values.get(row_number) for field, values in fields.items()}
        )
        for row_number in table.rows
    }


def read_pirads(table: Table) -> dict[int, int]:
    """Return the PI-RADS category of each row that has one, keyed by row number."""
    if table.titles.get("pirads") == "label" and not _has_value_above_3(table.get_texts("pirads")):
        raise InputError(
            f"{table.path}: no value of 'label' is above 3, so the values may be classes (0 to 3) "
            "or PI-RADS categories. For classes use --column pirads_class=label; for categories, "
            "rename the column to pirads."
        )
    # Later operands take precedence: a study-level value overrides the lesion-level values.
    return (
        table.read("lesion_pirads", parsers.parse_pirads)
        | table.read("pirads_class", parsers.parse_pirads_class)
        | table.read("pirads", parsers.parse_pirads)
    )


def _has_value_above_3(texts: Iterable[str]) -> bool:
    return any("4" in text or "5" in text for text in texts)


def _read_grade_sets(table: Table) -> dict[int, GradeSet]:
    study_grades = _intersect_grade_columns(
        table,
        {
            "cspca": _parse_cspca_grades,
            "isup": _parse_isup_grades,
            "gleason": _parse_gleason_grades,
        },
    )
    lesion_grades = _intersect_grade_columns(
        table, {"lesion_isup": _parse_isup_grades, "lesion_gs": _parse_gleason_grades}
    )
    # On a conflict the study-level grades are used: systematic cores or a prostatectomy can
    # differ from the targeted biopsy.
    return lesion_grades | {
        row_number: grades & lesion_grades.get(row_number, _ALL_GRADES) or grades
        for row_number, grades in study_grades.items()
    }


def _intersect_grade_columns(
    table: Table, column_parsers: dict[str, Callable[[str], GradeSet | None]]
) -> dict[int, GradeSet]:
    """Return, per row, the grades that are consistent with every column in `column_parsers`."""
    intersections: dict[int, GradeSet] = {}
    for column, parser in column_parsers.items():
        for row_number, grades in table.read(column, parser).items():
            intersections[row_number] = intersections.get(row_number, _ALL_GRADES) & grades
            if not intersections[row_number]:
                row = table.rows[row_number]
                cells = " and ".join(
                    f"{table.titles[name]} {row[name]!r}" for name in column_parsers if name in row
                )
                raise InputError(
                    f"{table.format_location(row_number)}: {cells} disagree (csPCa is ISUP 2 or "
                    f"more). Correct the row, or ignore a column, as in --column {column}="
                )
    return intersections


def _parse_cspca_grades(text: str) -> GradeSet:
    return _SIGNIFICANT_GRADES if parsers.parse_boolean(text) else _INSIGNIFICANT_GRADES


def _parse_isup_grades(text: str) -> GradeSet | None:
    grade = parsers.parse_isup(text)
    return None if grade is None else frozenset({grade})


def _parse_gleason_grades(text: str) -> GradeSet | None:
    bounds = parsers.parse_gleason(text)
    return None if bounds is None else frozenset(bounds)


def _read_sites(table: Table) -> dict[int, str]:
    """Return each row's site in its first spelling, so that `north.` and `North` are equal."""
    spellings: dict[str, str] = {}
    return table.read("site", lambda text: spellings.setdefault(text.casefold().rstrip("."), text))
