import csv

import pytest

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.errors import InputError
from prostate_mil.readers.discovery import find_studies
from prostate_mil.workflows.inspect import inspect
from tests.readers.dicom_editing import save_datasets
from tests.readers.synthetic_dicom import (
    BIRTH_DATE,
    create_adc,
    create_dwi,
    create_study,
    create_t2,
)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Patient P007 has several candidates, P008 needs both derivations, and P009 lacks DWI."""
    images = create_study() + create_t2(4) + create_dwi(8, (0, 1000, 1200)) + create_adc(9)
    images += (
        create_t2(PatientID="P008") + create_dwi(PatientID="P008") + create_t2(PatientID="P009")
    )
    return save_datasets(images, tmp_path_factory.mktemp("export"))


@pytest.fixture
def table(export, tmp_path):
    inspect(str(export), str(tmp_path / "series.csv"))
    return tmp_path / "series.csv"


def read_rows(table):
    with table.open(newline="") as file:
        return list(csv.DictReader(file))


def find_with_first_row_edited(export, table, **cells):
    rows = read_rows(table)
    rows[0].update(cells)
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return find_studies(export, table)[0]


def test_inspect_writes_selection_and_reasons(table):
    columns = ("patient_id", "status", "t2_series", "dwi_series", "adc_series", "b_value")
    rows = read_rows(table)
    assert [[row[column] for column in columns] for row in rows] == [
        ["P007", "ok", "4", "7", "6", "1400"],
        ["P008", "ok", "3", "5", "", "1400"],
        ["P009", "failed", "3", "", "", ""],
    ]
    assert "not 3 (earlier)" in rows[0]["why"]
    assert "ADC fitted" in rows[1]["derived"]
    assert "no diffusion-weighted series" in rows[2]["reason"]
    assert "Quixote" not in table.read_text()
    assert BIRTH_DATE not in table.read_text()


def test_find_studies_ignores_unedited_table(export, table):
    assert find_studies(export, table) == inspect(export)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"t2_series": "3.0"}, ("3", "7", "6", 1400)),
        ({"dwi_series": "8"}, ("4", "8", "6", 1200)),
        ({"dwi_series": "8", "adc_series": "", "b_value": "1000"}, ("4", "8", "9", 1000)),
        ({"dwi_series": "5"}, ("4", "5", "6", 1400)),
    ],
)
def test_find_studies_applies_edited_cell(export, table, cells, expected):
    source = find_with_first_row_edited(export, table, **cells)
    info = source.load().info
    assert (info.t2_series, info.dwi_series, info.adc_series, info.b_value) == expected
    assert source.fingerprint != inspect(export)[0].fingerprint


@pytest.mark.parametrize(
    ("cells", "reason"),
    [({"adc_series": "60"}, "has only 3, 4, 5, 6, 7, 8, 9"), ({"b_value": "900"}, "b=900")],
)
def test_find_studies_fails_study_that_lacks_requested_series_or_b_value(
    export, table, cells, reason
):
    assert reason in find_with_first_row_edited(export, table, **cells).failure


def test_find_studies_matches_row_by_patient_id(export, tmp_path):
    (tmp_path / "edited.csv").write_text("patient_id,t2_series\nP007,3\n")
    assert find_studies(export, tmp_path / "edited.csv")[0].info.t2_series == "3"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("patient_id,psa\nP007,3", "needs a study_id column and one of"),
        ("patient_id,b_value\nP007,high", "row 2: b_value is 'high'"),
        ("patient_id,t2_series\nP007,3\nP007,4", "row 3: an earlier row"),
        ("study_id,t2_series\nsomeone,3", "No row of"),
    ],
)
def test_find_studies_rejects_invalid_series_table(export, tmp_path, content, message):
    (tmp_path / "edited.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        find_studies(export, tmp_path / "edited.csv")


def test_inspect_overwrites_only_series_table(export, table):
    inspect(export, table)
    table.write_text("study_id,pirads\n1,4\n")
    with pytest.raises(InputError, match="did not write it"):
        inspect(export, table)
    assert table.read_text() == "study_id,pirads\n1,4\n"


def test_inspect_preserves_edited_table(tmp_path):
    scans, table = (
        save_datasets(create_study() + create_t2(9), tmp_path / "scans"),
        tmp_path / "series.csv",
    )
    inspect(scans, table)
    inspect(scans, table)
    edited = table.read_text().replace(",9,7,6,", ",3,7,6,")
    table.write_text(edited)
    with pytest.raises(InputError, match="may contain manual edits"):
        inspect(scans, table)
    assert table.read_text() == edited


def test_find_studies_records_only_override_that_changes_selection(export, table):
    assert [source.override for source in find_studies(export, table)] == [None] * 3
    assert find_with_first_row_edited(export, table, t2_series="3").override == SeriesOverride(
        t2_series="3", dwi_series="7", adc_series="6", b_value=1400
    )


def test_find_studies_applies_stored_override_like_table_row(export, table):
    expected = find_with_first_row_edited(export, table, t2_series="3")
    stored = {expected.info.study_id: expected.override}
    assert find_studies(export, get_stored_override=stored.get) == find_studies(export, table)


def test_find_studies_prefers_empty_table_row_to_stored_override(export, tmp_path):
    requested_ids = []

    def get_stored_override(study_id):
        requested_ids.append(study_id)
        return SeriesOverride(t2_series="3")

    (tmp_path / "edited.csv").write_text("patient_id,t2_series\nP007,\n")
    studies = find_studies(export, tmp_path / "edited.csv", get_stored_override=get_stored_override)
    assert studies == inspect(export)
    assert sorted(requested_ids) == [source.info.study_id for source in studies[1:]]
