import csv
import json
from collections import Counter
from datetime import date

import pytest

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.tables.join import join_tables

STUDIES = [
    StudyInfo(study_id="007-aa", patient_id="007", accession="A1", study_date=date(2021, 3, 14)),
    StudyInfo(study_id="P2-bb", patient_id="P2", accession="A2", study_date=date(2020, 2, 1)),
    StudyInfo(study_id="P2-cc", patient_id="P2", accession="A3", study_date=date(2022, 6, 30)),
    StudyInfo(study_id="1000000", patient_id="10000", aliases=("10000_1000000",)),
    StudyInfo(study_id="case7", patient_id="case7"),
]


@pytest.fixture
def join_texts(tmp_path):
    """Return a function that writes each text to a file and joins the files to `STUDIES`."""

    def write_and_join(*tables, suffix="csv", **columns):
        paths = [tmp_path / f"table{index}.{suffix}" for index in range(len(tables))]
        for path, text in zip(paths, tables, strict=True):
            path.write_text(text + "\n", encoding="utf-8")
        return join_tables(paths, STUDIES, columns)

    return write_and_join


def get_pirads_by_study(result):
    return {study_id: record.pirads for study_id, record in result.records.items()}


def test_join_tables_reproduces_picai_marksheet_counts(real_data):
    paths = [real_data / "picai/marksheet.csv", real_data / "picai/folds.csv"]
    rows = list(csv.DictReader(paths[0].read_text().splitlines()))
    studies = [StudyInfo(study_id=row["study_id"], patient_id=row["patient_id"]) for row in rows]
    records = list(join_tables(paths, studies).records.values())
    assert len(records) == 1500
    assert len({record.patient_id for record in records}) == 1476
    assert sum(record.cspca for record in records) == 425
    assert Counter(record.pirads for record in records) == {2: 616, 3: 151, 4: 352, 5: 381}
    assert [record.isup for record in records] == [int(row["case_ISUP"]) for row in rows]
    assert {record.fold for record in records} == set(range(5))
    assert {record.site for record in records} == {"PCNN", "RUMC", "ZGT"}

    ignored_columns = {"cspca": "", "isup": "", "lesion_isup": ""}
    from_gleason = join_tables(paths, studies, ignored_columns).records.values()
    assert sum(record.cspca is True for record in from_gleason) == 425
    assert sum(record.cspca is None for record in from_gleason) > 400


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("study_id,pirads\nP2-cc,4\n10000_1000000,3", {"P2-cc": 4, "1000000": 3}),
        ("Accession Number,PI-RADS\na2,5", {"P2-bb": 5}),
        ("patient_id,study_date,pirads\nP2,1/2/2020,3\nP2,30/6/2022,5", {"P2-bb": 3, "P2-cc": 5}),
        ("patient_id,pirads\n007,4\n10000.0,1\nTotal,55", {"007-aa": 4, "1000000": 2}),
        ("patient_id,psa,pirads\n,ng/mL,\n007,5,4", {"007-aa": 4}),
        ("study_id,patient_id,pirads\n17,007,4", {"007-aa": 4}),
        ("accession,study_date,pirads\nA2,01/02/2020,4", {"P2-bb": 4}),
        ("patient_id,pirads\n007,4\n007,4", {"007-aa": 4}),
    ],
)
def test_join_tables_matches_by_each_key_type(join_texts, table, expected):
    assert get_pirads_by_study(join_texts(table)) == expected


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("patient_id,study_date,pirads\n007,2019-01-01,4", "the date 2021-03-14"),
        ("patient_id,accession,pirads\n007,A0,4", "the accession A1"),
        ("patient_id,study_id,pirads\n10000,1000999,4", "the study_id 1000000"),
        ("patient_id,pirads\n7,4", "differs from 007 by leading zeros"),
    ],
)
def test_join_tables_skips_other_visit_or_similar_id(join_texts, table, reason):
    result = join_texts(table)
    assert result.records == {}
    assert reason in result.format_summary()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("patient_id,pirads\n007,2\nP2,4", r"row 3: .*2 studies \(P2-bb, P2-cc\)"),
        ("patient_id,study_date,pirads\nP2,01/02/2020,4", "row 2: .*2020-01-02 or 2020-02-01"),
        ("patient_id,study_date,psa\n10000,20200101,4\n10000,20210101,", "row 2 and .*row 3"),
        ("patient_id,accession,pirads\n007,A2,4", "row 2: .*of patient P2"),
        ("patient_id,pirads\n007,3\n,5", "row 3 has values but no"),
        ("Title\npatient_id,PI-RADS\n007,6", "row 3: pirads '6' is not"),
        ("patient_id,age\n007,1955", "row 2: age '1955' is outside"),
        ("patient_id,cspca,gleason\n007,no,3+4", r"row 2: cspca 'no' and gleason '3\+4' disagree"),
        ("mrn,pirads\n007,4", "no study_id, accession or patient_id column; it has mrn"),
    ],
)
def test_join_tables_reports_ambiguous_or_invalid_row(join_texts, table, message):
    with pytest.raises(InputError, match=message):
        join_texts(table)


@pytest.mark.parametrize(
    ("header", "row", "cspca", "isup"),
    [
        ("cspca,isup,gleason", ",,N/A", None, None),
        ("gleason", "0+0", False, 0),
        ("gleason", "3+3", False, 1),
        ("gleason", "7", True, None),
        ("isup,gleason", "3,7", True, 3),
        ("isup", "\uff12", True, 2),
        ("lesion_GS,case_ISUP", ",0", False, 0),
        ("lesion_ISUP,case_csPCa", "1,YES", True, None),
        ("lesion_ISUP,case_csPCa", '"1,4",', True, 4),
    ],
)
def test_join_tables_derives_cspca_from_pathology_columns(join_texts, header, row, cspca, isup):
    record = join_texts(f"patient_id,{header}\n007,{row}").records["007-aa"]
    assert (record.cspca, record.isup) == (cspca, isup)


def test_join_tables_applies_patient_split_to_all_studies(join_texts):
    records = join_texts("patient_id,split\nP2,Test").records
    assert [record.split for record in records.values()] == ["test", "test"]


def test_join_tables_merges_tables_and_keeps_table_patient_id(join_texts):
    result = join_texts("study_id,patient_id,pirads\ncase7,Q,4", "study_id;PSA;pirads\ncase7;7,7;")
    assert result.records == {"case7": ClinicalRecord(patient_id="Q", pirads=4, psa=7.7)}


def test_join_tables_reports_both_conflicting_rows(join_texts):
    with pytest.raises(InputError, match=r"table0.csv, row 2, but True in .*table1.csv, row 3"):
        join_texts("patient_id,cspca\n007,0", "accession,isup\nA2,0\nA1,3")


def test_join_tables_prefers_mapped_column_to_canonical_name(join_texts):
    table = "MRN,pirads,Reader 2\n007,3,5"
    assert get_pirads_by_study(join_texts(table, patient_id="mrn", PIRADS="Reader 2")) == {
        "007-aa": 5
    }
    with pytest.raises(InputError, match="'Reader 3', given for pirads, is not in"):
        join_texts(table, patient_id="mrn", pirads="Reader 3")
    with pytest.raises(InputError, match="'grade' is not a supported column"):
        join_texts(table, grade="Reader 2")


def test_format_summary_lists_counts_and_unmatched_items(join_texts):
    assert join_texts("accession,pirads\nA1,4\nA2,3\nA9,2").format_summary().splitlines() == [
        "table0.csv: 2 of 3 rows matched by accession; read pirads. No study for row 4 (A9).",
        "2 of 5 studies have a row. None for P2-cc, 1000000, case7.",
    ]


def create_decathlon_json(train_label, test_label, image="case7.nii.gz"):
    train = [{"image": "t2/10000_1000000_t2w.mha", "label": train_label}]
    return json.dumps({"train": train, "test": [{"image": image, "label": test_label}]})


@pytest.mark.parametrize("image", ["a/case7.nii.gz", "case7/T2.nrrd", "a\\case7_t2.nii"])
def test_join_tables_reads_decathlon_splits_and_mapped_label(join_texts, image):
    assert join_texts(
        create_decathlon_json(0, 3, image), suffix="json", pirads_class="label"
    ).records == {
        "1000000": ClinicalRecord(pirads=2, split="train"),
        "case7": ClinicalRecord(pirads=5, split="test"),
    }


def test_join_tables_requires_unambiguous_label_mapping(join_texts):
    assert get_pirads_by_study(
        join_texts(create_decathlon_json(2, 5), suffix="json", pirads="label")
    ) == {
        "1000000": 2,
        "case7": 5,
    }
    with pytest.raises(InputError, match="'label' is not read until it is mapped"):
        join_texts(create_decathlon_json(2, 5), suffix="json")
    with pytest.raises(InputError, match="may be classes"):
        join_texts(create_decathlon_json(2, 3), suffix="json", pirads="label")
    with pytest.raises(InputError, match="not valid JSON"):
        join_texts(create_decathlon_json(2, 3)[:-5], suffix="json")
