from contextlib import suppress
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_mil.tables import parsers
from prostate_mil.tables.dates import create_date_parser


def parse_psa(text, *other_cells):
    return parsers.create_number_parser([text, *other_cells], 0, 50_000, "ng/ml")(text)


VALID_CELLS = {
    parsers.parse_pirads: {
        "4,N/A": 4,
        "PI-RADS 4": 4,
        "pirads v2.1: 3": 3,
        "3, 5;2": 5,
        "4.0": 4,
        "4,0": 4,
        "1": 2,
        "IV": 4,
        "3+1": 4,
        "N/A,N/A": None,
    },
    parsers.parse_isup: {"0": 0, "benign": 0, "GG2": 2, "ISUP grade group 3": 3, "0,4,1": 4},
    parsers.parse_gleason: {
        "0+0": (0, 0),
        "2+3": (1, 1),
        "3 + 4": (2, 2),
        "Gleason 4+3=7": (3, 3),
        "7 (3+4)": (2, 2),
        "7b": (3, 3),
        "7": (2, 3),
        "3+5": (4, 4),
        "N/A,3+3,5+4": (5, 5),
    },
    parsers.parse_boolean: {"YES": True, "1.0": True, "No.": False, "FALSE": False},
    parsers.parse_split: {"Training": "train", "val": "validation"},
    parsers.parse_fold: {"0": 0, "Fold 3": 3, "2.0": 2},
    parse_psa: {"7,7": 7.7, "7.7 ng/mL": 7.7, "<0.1": 0.1, "1 250,5": 1250.5, "1,250.5": 1250.5},
}
INVALID_CELLS = {
    parsers.parse_pirads: ["0", "6", "3.5", "3-4", "4/5", "45", "4 3"],
    parsers.parse_isup: ["6", "3+4"],
    parsers.parse_gleason: ["3+6", "3+4=8", "3,4", "0+3", "4"],
    parsers.parse_boolean: ["2", "maybe", "0.5"],
    parsers.parse_identifier: ["1.23457E+11"],
    parse_psa: ["-1", "inf", "1e999", "7 8", "7.7.7", "15%", "about 7"],
}


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [(parser, *case) for parser, cases in VALID_CELLS.items() for case in cases.items()],
)
def test_parsers_accept_clinical_notation(parser, text, expected):
    assert parser(text) == expected


@pytest.mark.parametrize(
    ("parser", "text"),
    [(parser, text) for parser, texts in INVALID_CELLS.items() for text in texts],
)
def test_parsers_reject_invalid_cell(parser, text):
    with pytest.raises(ValueError, match=r"^(is|has) "):
        parser(text)


def test_number_parser_infers_decimal_mark_or_rejects_ambiguous_cell():
    assert parse_psa("1,234", "7,7") == parse_psa("1.234", "7.7") == 1.234
    for text, other_cell in [("1,234", "7.7"), ("1,234", "7"), ("1.234", "7,7")]:
        with pytest.raises(ValueError, match=r"may mean 1234 or 1\.234"):
            parse_psa(text, other_cell)


@given(
    st.lists(st.sampled_from([1, 2, 3, 4, 5, "N/A"]), min_size=1, max_size=5),
    st.sampled_from([",", ", ", ";"]),
)
def test_parse_pirads_returns_highest_known_lesion(lesions, separator):
    categories = [max(lesion, 2) for lesion in lesions if lesion != "N/A"]
    assert parsers.parse_pirads(separator.join(map(str, lesions))) == max(categories, default=None)


@given(st.text("0123456789+-=(),./ abe%", max_size=8))
def test_parsers_return_valid_value_or_raise_value_error(text):
    for parser, valid_values in [
        (parsers.parse_pirads, range(2, 6)),
        (parsers.parse_isup, range(6)),
    ]:
        with suppress(ValueError):
            assert parser(text) in (None, *valid_values)
    for parser in (
        parsers.parse_gleason,
        parsers.parse_fold,
        parse_psa,
        create_date_parser([text]),
    ):
        with suppress(ValueError):
            parser(text)


@given(
    st.dates(date(1995, 1, 1), date(2050, 1, 1)),
    st.sampled_from(
        ["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT09:30Z"]
    ),
)
def test_date_parser_accepts_unambiguous_formats(expected_date, date_format):
    assert create_date_parser([])(expected_date.strftime(date_format)) == {expected_date}


def test_date_parser_infers_day_order_or_returns_both_dates():
    february, january = date(2024, 2, 1), date(2024, 1, 2)
    assert create_date_parser(["01/02/2024", "25/02/2024"])("01/02/2024") == {february}
    assert create_date_parser(["01/02/2024", "2/25/24"])("01/02/2024") == {january}
    assert create_date_parser(["01/02/2024"])("01/02/2024") == {january, february}
    assert create_date_parser([])("45323") == {february}
