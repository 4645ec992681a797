"""Parsing of the date formats that spreadsheets and scanners write."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta

_TIME_SUFFIX = re.compile(r"[T ,]+\d{1,2}:\d\d.*")
_UNAMBIGUOUS_FORMATS = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d%b%Y")
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d/%m/%y")
_MONTH_FIRST_FORMATS = ("%m/%d/%Y", "%m/%d/%y")
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def create_date_parser(column: Iterable[str]) -> Callable[[str], frozenset[date]]:
    """Return a parser that maps a cell of `column` to the set of dates that it can denote.

    The set has two dates for a cell such as 01/02/2024 if no other cell of `column` determines
    the order of day and month, and one date otherwise. The parser raises `ValueError` for a cell
    that is not a date.
    """
    order_dependent_texts = [
        _normalize_date_text(text) for text in set(column) if re.match(r"\d\d?[/-]\d\d?[/-]", text)
    ]
    all_orders = [_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS]
    possible_orders = [
        formats
        for formats in all_orders
        if all(_parse_with_formats(text, formats) for text in order_dependent_texts)
    ] or all_orders

    def parse_date(text: str) -> frozenset[date]:
        if unambiguous_date := _parse_unambiguous_date(_TIME_SUFFIX.sub("", text)):
            return frozenset([unambiguous_date])
        normalized_text = _normalize_date_text(text)
        candidates = (_parse_with_formats(normalized_text, formats) for formats in possible_orders)
        if dates := frozenset(filter(None, candidates)):
            return dates
        raise ValueError("is not a date. Write it as YYYY-MM-DD")

    return parse_date


def _parse_unambiguous_date(text: str) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(text.removesuffix(".0"))
    # A date cell without a date format is exported as its serial day number.
    if re.fullmatch(r"[345]\d{4}([.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(days=int(text[:5]))
    if re.search("[a-z]", text.lower()):
        space_separated = re.sub(r"(?<=\d)(st|nd|rd|th)|[-/.,]", " ", text)
        return _parse_with_formats(space_separated, _MONTH_NAME_FORMATS)
    return _parse_with_formats(text, _UNAMBIGUOUS_FORMATS)


def _normalize_date_text(text: str) -> str:
    """Return `text` without its time of day, and with slashes as separators."""
    return _TIME_SUFFIX.sub("", text).replace("-", "/")


def _parse_with_formats(text: str, formats: Iterable[str]) -> date | None:
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date()
    return None
