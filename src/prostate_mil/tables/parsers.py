"""Parsers for single cells in clinical notation.

A parser raises `ValueError` with a predicate, such as "is not a number", which `Table.read`
prefixes with the location and text of the cell.
"""

import re
from collections.abc import Callable, Iterable

from prostate_mil.data.clinical import Split

_UNKNOWN_VALUES = {
    *("", "-", "--", "\u2013", "\u2014", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan"),
    *("nat", "null", "unknown", "missing", "pending", "nd", "not done", "no biopsy"),
}
_BENIGN_VALUES = {"0", "0+0", "benign", "negative", "neg", "no cancer"}
_TRUE_VALUES = {"1", "yes", "y", "true", "t", "positive", "pos"}
_FALSE_VALUES = {"0", "no", "n", "false", "f", "negative", "neg", "benign"}
_ROMAN_NUMERALS = {"i": "1", "ii": "2", "iii": "3", "iv": "4", "v": "5"}
# A peripheral-zone PI-RADS 3 lesion with contrast enhancement is reported as 3+1.
_PIRADS_ALIASES = {"3+1": "4", "1-2": "2", "<=2": "2", "\u22642": "2", "<3": "2"}
_SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ISUP_RANGE_BY_GLEASON_SUM = {
    "6": (1, 1),
    "7": (2, 3),
    "7a": (2, 2),
    "7b": (3, 3),
    "8": (4, 4),
    "9": (5, 5),
    "10": (5, 5),
}
_GLEASON_SCORE = re.compile(
    r"(?:(?P<leading_sum>\d+)[ab]?[=(])?"
    r"(?P<primary>[1-5])\+(?P<secondary>[1-5])\)?"
    r"(?:[=(](?P<trailing_sum>\d+)[ab]?\)?)?"
)
# In `1,234` or `1.234` the mark can be a thousands separator or a decimal mark.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
_NUMBER = re.compile(r"(?P<value>[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,3})?)(?P<percent> ?%)?")


def is_unknown(text: str) -> bool:
    """Return whether `text` is blank or a marker for a missing value, such as `N/A`."""
    return text.lower() in _UNKNOWN_VALUES


def parse_identifier(text: str) -> str:
    """Return `text`, rejecting an ID that a spreadsheet converted to scientific notation."""
    if re.fullmatch(r"\d([.,]\d+)?E\+\d\d", text):
        raise ValueError("has been rounded by a spreadsheet. Export the column again, as text")
    return text


def parse_boolean(text: str) -> bool:
    """Parse `1`/`0`, `yes`/`no`, `true`/`false`, `positive`/`negative` and abbreviations."""
    word = _normalize_text(text)
    if word not in _TRUE_VALUES | _FALSE_VALUES:
        raise ValueError("is not yes or no (1 or 0, true or false)")
    return word in _TRUE_VALUES


def parse_pirads(text: str) -> int | None:
    """Return the highest PI-RADS category in a list of lesions, with 1 mapped to 2."""
    lesions = _split_lesion_list(text, r"pi[- ]?rads( ?v2(\.[01])?)?")
    return max(map(_parse_lesion_pirads, lesions), default=None)


def _parse_lesion_pirads(text: str) -> int:
    return max(2, _parse_grade(_PIRADS_ALIASES.get(text, text), 1, 5, "a PI-RADS category"))


def parse_pirads_class(text: str) -> int:
    """Return the PI-RADS category, 2 to 5, for a class index from 0 to 3."""
    return 2 + _parse_grade(_normalize_text(text), 0, 3, "a class")


def parse_isup(text: str) -> int | None:
    """Return the highest ISUP grade group in a list of lesions. 0 is benign."""
    grades = (
        0 if lesion in _BENIGN_VALUES else _parse_grade(lesion, 0, 5, "an ISUP grade")
        for lesion in _split_lesion_list(text, r"isup|grade|group|ggg?")
    )
    return max(grades, default=None)


def parse_gleason(text: str) -> tuple[int, int] | None:
    """Return the minimum and maximum ISUP grade of the highest-grade lesion in a list.

    The two differ only for a Gleason sum of 7 without its patterns.
    """
    lesions = _split_lesion_list(text, r"gleason|score|gs")
    return max(map(_parse_lesion_gleason, lesions), default=None)


def _parse_lesion_gleason(text: str) -> tuple[int, int]:
    if text in _BENIGN_VALUES:
        return 0, 0
    if text in _ISUP_RANGE_BY_GLEASON_SUM:
        return _ISUP_RANGE_BY_GLEASON_SUM[text]
    if match := _GLEASON_SCORE.fullmatch(text):
        primary = int(match["primary"])
        total = primary + int(match["secondary"])
        if int(match["leading_sum"] or match["trailing_sum"] or total) == total:
            low, high = _ISUP_RANGE_BY_GLEASON_SUM[str(max(total, 6))]
            return (high, high) if primary > 3 else (low, low)
    raise ValueError("is not a Gleason score such as 3+4, or 0+0 for benign")


def parse_split(text: str) -> Split:
    """Return `train`, `validation` or `test` for that name or an alias of it."""
    split = _SPLIT_ALIASES.get(_normalize_text(text))
    if split is None:
        raise ValueError("is not train, validation or test")
    return split


def parse_fold(text: str) -> int:
    """Parse a fold index, such as `3` or `Fold 3`."""
    match = re.fullmatch(r"(?:fold[ _-]?)?(\d{1,4})", _normalize_text(text))
    if not match:
        raise ValueError("is not a fold index, which is an integer from 0 to 9999")
    return int(match[1])


def create_number_parser(
    column: Iterable[str], low: float = -1e100, high: float = 1e100, unit: str = ""
) -> Callable[[str], float]:
    """Return a parser for the numbers in `column`. It reads a bound such as `<0.1` as 0.1.

    Args:
        column: All cells of the column. Their decimal marks determine how `1,234` is parsed.
        low: The minimum valid value.
        high: The maximum valid value.
        unit: A regular expression for a unit that may follow the number.
    """

    def extract_number_text(text: str) -> str:
        comparison, digit_group_space = r"^[<>\u2264\u2265]=?", r"(?<=\d)[ '\u2019](?=\d{3}\b)"
        number_text = re.sub(rf"{comparison}|{digit_group_space}|({unit})$", "", text.lower())
        return number_text.strip().replace("\u2212", "-")

    decimal_marks = {
        mark
        for number_text in map(extract_number_text, column)
        if not _AMBIGUOUS_NUMBER.fullmatch(number_text)
        for mark in re.findall(r"\d([.,])\d+$", number_text)
    } or {"."}

    def parse_number(text: str) -> float:
        number_text = extract_number_text(text)
        ambiguous = _AMBIGUOUS_NUMBER.fullmatch(number_text)
        if ambiguous and ambiguous["mark"] not in decimal_marks and high >= 1000:
            integer = number_text.replace(ambiguous["mark"], "")
            decimal = number_text.replace(",", ".")
            raise ValueError(f"may mean {integer} or {decimal}. Write {integer} or {number_text}0")
        # With two different marks, as in `1,250.5`, the first is the thousands separator.
        if re.fullmatch(r"\d{1,3}([.,])\d{3}(?!\1)[.,]\d+", number_text):
            number_text = re.sub("[.,]", "", number_text, count=1)
        match = _NUMBER.fullmatch(number_text)
        if not match or (match["percent"] and unit):
            raise ValueError("is not a number")
        value = float(match["value"].replace(",", ".")) / (100 if match["percent"] else 1)
        if not low <= value <= high:
            raise ValueError(f"is outside {low:g} to {high:g}")
        return value

    return parse_number


def _split_lesion_list(text: str, scale_name_pattern: str) -> list[str]:
    """Return the known entries of a list such as `PI-RADS 4, N/A`, without the scale name."""
    text = _normalize_text(re.sub(rf"({scale_name_pattern})[\s:=_]*", "", text.lower()))
    entries = re.split(r"[,;|&\n]| and ", text)
    return ["".join(entry.split()) for entry in entries if not is_unknown(entry.strip())]


def _parse_grade(text: str, low: int, high: int, description: str) -> int:
    digit = _ROMAN_NUMERALS.get(text, text)
    if digit not in map(str, range(low, high + 1)):
        raise ValueError(f"is not {description} from {low} to {high}")
    return int(digit)


def normalize_integer(text: str) -> str:
    """Return `text` without the `.0` that an integer gets in a floating-point column."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _normalize_text(text: str) -> str:
    return normalize_integer(text.lower().strip().removesuffix("."))
