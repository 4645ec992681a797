"""Assignment of studies to subgroups by a column of the label tables."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from prostate_mil.errors import InputError
from prostate_mil.evaluation.samples import EvaluationSample, LabeledTable
from prostate_mil.tables import parsers
from prostate_mil.tables.dates import create_date_parser
from prostate_mil.tables.labels import VALUE_COLUMNS
from prostate_mil.tables.reader import normalize_column_name
from prostate_mil.tables.table import ID_COLUMNS, Table, read_tables

MISSING_GROUP = "(not given)"
MAX_CATEGORY_COUNT = 30

_MAX_DISCRETE_VALUE_COUNT = 10
_MAX_BIN_COUNT = 4
_STUDIES_PER_BIN = 40
_GROUP_COLUMN = "group_by"
_RECORD_FIELDS = {
    **{name: name for name in ("pirads", "cspca", "isup", "psa", "psa_density", "age")},
    **{name: name for name in ("site", "split", "fold")},
    "pirads_class": "pirads",
    "lesion_pirads": "pirads",
}
"""The `ClinicalRecord` field that holds the parsed value of each canonical column."""

Value = str | float


def assign_groups(
    table: LabeledTable, label_paths: Sequence[Path], columns: Mapping[str, str], column: str
) -> tuple[LabeledTable, list[str]]:
    """Return `table` with each scored sample's group for `column`, and the groups in order.

    Text, and numbers with few distinct values, give one group per value. Other numbers are binned
    at rounded quantiles, and dates are treated as their year.

    Args:
        table: The predictions, joined to the tables at `label_paths`.
        label_paths: The label tables.
        columns: Canonical column names mapped to those of the label tables.
        column: A column title of a label table, or a canonical column name.

    Raises:
        InputError: `column` is absent, empty or an identifier, or has conflicting values.
    """
    samples = table.scored_samples
    values = _read_values(samples, label_paths, columns, column)
    if not values:
        raise InputError(
            f"group_by column {column!r} has no value for any scored study. Choose another column."
        )
    patients = {sample.patient for sample in samples if sample.study_id in values}
    distinct_values = set(values.values())
    numbers = [value for value in values.values() if not isinstance(value, str)]
    # A column with a different value for each patient would put an ID in each group name.
    is_unique = len(distinct_values) >= len(patients) > 2
    if numbers and (is_unique or len(distinct_values) > _MAX_DISCRETE_VALUE_COUNT):
        names = _bin_numbers(numbers)
    elif is_unique or len(distinct_values) > MAX_CATEGORY_COUNT:
        raise InputError(
            f"group_by column {column!r} has {len(distinct_values):,} distinct values for "
            f"{len(patients):,} patients. A text column must have at most {MAX_CATEGORY_COUNT} "
            "values and must not identify patients. Merge its values, or choose another column."
        )
    else:
        names = {value: _format_value(value) for value in sorted(distinct_values)}

    def add_group(sample: EvaluationSample) -> EvaluationSample:
        if sample.exclusion:
            return sample
        name = names[values[sample.study_id]] if sample.study_id in values else MISSING_GROUP
        return replace(sample, groups={**sample.groups, column: name})

    grouped = replace(table, samples=tuple(map(add_group, table.samples)))
    return grouped, list(dict.fromkeys([*names.values(), MISSING_GROUP]))


def _read_values(
    samples: Sequence[EvaluationSample],
    label_paths: Sequence[Path],
    columns: Mapping[str, str],
    column: str,
) -> dict[str, Value]:
    """Return the known values of `column` by study ID: either all numbers or all text."""
    tables = read_tables(label_paths, VALUE_COLUMNS, columns)
    title, canonical_name = _resolve_column(tables, column)
    if canonical_name in ID_COLUMNS:
        raise InputError(
            f"group_by column {column!r} is an identifier, and the report must not contain IDs. "
            "Choose a column such as site or age."
        )
    if field := _RECORD_FIELDS.get(canonical_name):
        values = {sample.study_id: getattr(sample.record, field) for sample in samples}
        return {
            study_id: ("yes" if value else "no") if isinstance(value, bool) else value
            for study_id, value in values.items()
            if value is not None
        }

    tables = read_tables(
        label_paths, (*VALUE_COLUMNS, _GROUP_COLUMN), {**columns, _GROUP_COLUMN: title}
    )
    cells = {
        (sample.study_id, location): text
        for sample in samples
        for location in sample.label_rows
        if (text := tables[location[0]].rows.get(location[1], {}).get(_GROUP_COLUMN))
    }
    parse = _select_parser(list(cells.values()), canonical_name)
    parsed: dict[str, Value] = {}
    for (study_id, (table_index, row_number)), text in cells.items():
        if (value := parse(text)) is not None and parsed.setdefault(study_id, value) != value:
            raise InputError(
                f"{tables[table_index].format_location(row_number)}: {title} is {text!r}, but "
                f"another row of study {study_id} has {_format_value(parsed[study_id])!r}. A "
                "group_by column must have one value per study."
            )
    return parsed


def _resolve_column(tables: Sequence[Table], column: str) -> tuple[str, str]:
    """Return the title that `column` refers to, and its canonical name, or '' if it has none."""
    normalized = normalize_column_name(column)
    for table in tables:
        for name, title in table.titles.items():
            if normalized in (normalize_column_name(name), normalize_column_name(title)):
                return title, name
    titles = list(dict.fromkeys(title for table in tables for title in table.all_titles))
    for title in titles:
        if normalize_column_name(title) == normalized:
            return title, ""
    if normalized in ("pirads", "cspca", "isup"):
        # These can be derived from other columns, such as `lesion_pirads` and `gleason`.
        return column, normalized
    raise InputError(
        f"group_by column {column!r} is not in "
        f"{' or '.join(str(table.path) for table in tables)}. Found: {', '.join(titles[:40])}."
    )


def _select_parser(texts: Sequence[str], canonical_name: str) -> Callable[[str], Value | None]:
    """Return the first of the number, date and text parsers that accepts all `texts`."""
    if canonical_name == "lesion_isup":
        # The number parser would read the lesion list `2,1` as 2.1.
        return parsers.parse_isup
    parse_date = create_date_parser(texts)
    candidates: list[Callable[[str], Value]] = [lambda text: min(parse_date(text)).year]
    if canonical_name != "study_date":
        candidates.insert(0, parsers.create_number_parser(texts))
    for parse in candidates:
        with suppress(ValueError):
            for text in set(texts):
                parse(text)
            return parse
    spellings: dict[str, str] = {}
    return lambda text: spellings.setdefault(text.casefold(), text)


def _bin_numbers(numbers: Sequence[float]) -> dict[Value, str]:
    """Return the name of the bin of each distinct number, in ascending order."""
    edges = _select_bin_edges(numbers)
    labels = list(map(_format_value, edges))
    names = ["all"]
    if labels:
        inner_names = [f"{low} to < {high}" for low, high in pairwise(labels)]
        names = [f"< {labels[0]}", *inner_names, f">= {labels[-1]}"]
    return {number: names[bisect_right(edges, number)] for number in sorted(set(numbers))}


def _select_bin_edges(numbers: Sequence[float]) -> list[float]:
    """Return quantiles of `numbers`, rounded as far as possible without unbalancing the bins."""
    values = np.sort(numbers)
    bin_count = min(max(len(values) // _STUDIES_PER_BIN, 2), _MAX_BIN_COUNT)
    max_moved_count = 0.15 * len(values) / bin_count
    above_minimum = values[values > values[0]]
    if not len(above_minimum):
        return []
    edges = set()
    # If the minimum is very frequent, a quantile that equals it would leave the first bin empty.
    for quantile in np.quantile(values, np.arange(1, bin_count) / bin_count).clip(above_minimum[0]):
        for digits in range(1, 18):
            edge = float(f"{quantile:.{digits}g}")
            moved_count = abs(np.searchsorted(values, edge) - np.searchsorted(values, quantile))
            if moved_count <= max_moved_count and values[0] < edge <= values[-1]:
                edges.add(edge)
                break
    return sorted(edges)


def _format_value(value: Value) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"
