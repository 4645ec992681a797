import csv
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_mil.errors import InputError
from prostate_mil.tables import reader
from prostate_mil.tables.sheets import read_sheet, write_csv

KNOWN_COLUMNS = ["patient_id", "psa"]
EXPECTED_ROWS = [{"patient_id": "007", "psa": "7.7"}, {"patient_id": "NA"}]


def write_and_read(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sheet(path, KNOWN_COLUMNS)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize(
    "content",
    [
        "patient_id,psa\n007,7.7\nNA,\n",
        "\ufeffpatient_id;psa\r\n007;7.7\r\nNA;",
        "patient_id\tpsa\r007\t7.7\rNA\t\r",
        "sep=|\nPatient ID|PSA (ng/mL)\n007|7.7\nNA|\n",
        'Biopsies, 2024, by site, final\n\n"PatientID"; "PSA"\n 007 ; "7.7"\n;\n\nNA\n',
        'patient_id,psa,\n="007",7.7,\npatient_id,psa,\nNA,,\n',
    ],
)
def test_read_sheet_accepts_csv_dialects(tmp_path, content):
    assert list(write_and_read(tmp_path, content).rows.values()) == EXPECTED_ROWS


def test_read_sheet_uses_spreadsheet_row_numbers(tmp_path):
    sheet = write_and_read(tmp_path, 'Title\n\npatient_id,Note\n1,"two\nlines"\n\n2,x\n')
    notes = {row_number: row["note"] for row_number, row in sheet.rows.items()}
    assert notes == {4: "two\nlines", 6: "x"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("patient_id,psa\n1,7,7\n", "row 2: 3 cells"),
        ("patient_id,psa,age\n1,5,60\n2,7,7,\n", "row 3: 4 cells"),
        ('patient_id,psa\n1,"7\n2,8\n', "unclosed quote"),
        ("patient_id,psa,age\n1,7.7,60\n2,1", "row 3.*truncated"),
        ("patient_id,PSA,psa\n1,2,3\n", "two columns are named 'psa'"),
        ("patient_id,site\n1,Zürich\n".encode("cp1252"), "line 2.*not UTF-8"),
    ],
)
def test_read_sheet_rejects_malformed_csv(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, content)


def test_read_sheet_rejects_missing_or_unsupported_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv cannot be read"):
        read_sheet(tmp_path / "absent.csv", KNOWN_COLUMNS)
    with pytest.raises(InputError, match="Save it as xlsx"):
        write_and_read(tmp_path, "", "old.xls")


def test_read_sheet_returns_formatted_workbook_cells(tmp_path):
    path = tmp_path / "labels.xlsx"
    table = [
        ["Title"],
        [],
        [None, "Patient ID", "PSA", "Seen"],
        [None, 7, 7.7, datetime(2024, 2, 1)],
    ]
    workbook = write_workbook(path, Notes=[["Read me"]], Data=table)
    workbook["Data"]["B4"].number_format = "000"
    workbook.save(path)
    assert read_sheet(path, KNOWN_COLUMNS).rows == {
        4: {"patient_id": "007", "psa": "7.7", "seen": "2024-02-01"}
    }


def test_read_sheet_rejects_ambiguous_worksheets(tmp_path):
    write_workbook(
        tmp_path / "two.xlsx", First=[KNOWN_COLUMNS, [1, 2]], Second=[KNOWN_COLUMNS, [3, 4]]
    )
    with pytest.raises(InputError, match="'First' and 'Second'"):
        read_sheet(tmp_path / "two.xlsx", KNOWN_COLUMNS)


def test_read_sheet_rejects_truncated_workbook_with_one_line_message(tmp_path):
    write_workbook(tmp_path / "complete.xlsx", Data=[KNOWN_COLUMNS, [1, 2]])
    content = (tmp_path / "complete.xlsx").read_bytes()
    for length in range(0, len(content), 500):
        with pytest.raises(InputError, match=r"^[^\n]*xlsx workbook[^\n]*$"):
            write_and_read(tmp_path, content[:length], "truncated.xlsx")


def test_read_sheet_enforces_size_limits(tmp_path):
    with pytest.raises(InputError, match="100,000 rows"):
        write_and_read(tmp_path, "patient_id\n" + "1\n" * reader.MAX_ROWS)
    with pytest.raises(InputError, match="16,384 columns"):
        write_and_read(tmp_path, "patient_id" + "," * reader.MAX_COLUMNS)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(reader.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit for a table is 100 MB"):
        read_sheet(tmp_path / "huge.csv", KNOWN_COLUMNS)


def test_write_csv_escapes_formulas_but_not_numbers(tmp_path):
    row = {"a": "=1+1", "b": "@x", "c": -1.5, "d": None, "e": False, "f": float("nan"), "z": 1}
    write_csv([row], list("abcdefg"), tmp_path / "out.csv")
    written_rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert written_rows[1] == ["'=1+1", "'@x", "-1.5", "", "false", "", ""]


@given(st.lists(st.text("=+-@'\",; \n07aé", min_size=1).map(str.strip).filter(bool), max_size=8))
def test_write_csv_round_trips_any_id(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    write_csv([{"patient_id": patient_id, "psa": 1} for patient_id in ids], KNOWN_COLUMNS, path)
    assert read_sheet(path, KNOWN_COLUMNS).get_column("patient_id") == ids


def test_write_csv_keeps_previous_file_on_failure(tmp_path):
    def iter_failing_rows():
        yield {"psa": 2}
        raise OSError("disk full")

    write_csv([{"psa": 1}], ["psa"], tmp_path / "out.csv")
    with pytest.raises(OSError, match="disk full"):
        write_csv(iter_failing_rows(), ["psa"], tmp_path / "out.csv")
    assert [path.read_text().split() for path in tmp_path.iterdir()] == [["psa", "1"]]
