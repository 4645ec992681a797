from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.tables.join import join_tables
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import make_splits, select_labeled_studies
from tests.support import read_csv_rows


def create_stored_study(info, t2_digest=""):
    return SimpleNamespace(info=info, metadata=SimpleNamespace(t2_digest=t2_digest))


def split_rows(rows, **settings):
    """Return the splits of `rows`, each a pair of image patient ID and table values."""
    infos = [
        StudyInfo(study_id=f"s{index}", patient_id=str(row[0])) for index, row in enumerate(rows)
    ]
    records = {
        f"s{index}": ClinicalRecord(**({"pirads": 2} | row[1])) for index, row in enumerate(rows)
    }
    studies = select_labeled_studies(list(map(create_stored_study, infos)), records)
    return make_splits(studies, TrainSettings(**settings))


def get_patient_ids(studies):
    return {labeled.study.info.patient_id for labeled in studies}


@given(st.integers(0, 10**6), st.sampled_from([None, 2, 5]))
def test_make_splits_partitions_studies_by_patient(seed, folds):
    rng = np.random.default_rng(seed)
    ids = [*range(8), *rng.integers(0, 40, rng.integers(0, 60))]
    splits = split_rows(
        [(patient, {"cspca": bool(rng.random() < 0.3)}) for patient in ids], folds=folds, seed=seed
    )
    for member in splits.members:
        subsets = [member.train, member.validation, member.held_out, splits.test]
        assert sum(map(len, subsets)) == len(ids)
        assert sum(len(get_patient_ids(subset)) for subset in subsets) == len(set(ids))
        assert member.train
    assert sum(len(member.held_out) for member in splits.members) == (len(ids) if folds else 0)


@pytest.mark.parametrize("seed", range(3))
def test_make_splits_stratifies_rare_class(seed):
    rows = [(index, {"cspca": index < 20, "pirads": 2 + index % 4}) for index in range(200)]
    splits = split_rows(rows, seed=seed)
    assert sum(study.record.cspca for study in splits.test) == 3
    assert sum(study.record.cspca for study in splits.members[0].validation) in (2, 3)
    for member in split_rows(rows, folds=5, seed=seed).members:
        assert sum(study.record.cspca for study in member.held_out) == 4


def test_make_splits_groups_by_table_patient_id():
    splits = split_rows([(index, {"patient_id": f"p{index // 4}"}) for index in range(80)], folds=4)
    for member in splits.members:
        assert len({study.record.patient_id for study in member.held_out}) == 5


def test_select_labeled_studies_merges_case_variants_and_duplicate_scans():
    rows = [
        ("a", "P01", "1"),
        ("b", "p01", "2"),
        ("P01", None, "3"),
        ("d", None, "3"),
        ("e", None, "5"),
        ("f", "b", "6"),
    ]
    studies = [
        create_stored_study(StudyInfo(study_id=name, patient_id=name), t2) for name, _, t2 in rows
    ]
    records = {name: ClinicalRecord(pirads=2, patient_id=patient) for name, patient, _ in rows}
    assert [study.patient for study in select_labeled_studies(studies, records)] == [
        *["P01"] * 4,
        "e",
        "b",
    ]


def test_make_splits_follows_split_column_and_samples_validation_from_train():
    splits = split_rows(
        [(index, {"split": "test" if index < 5 else "train"}) for index in range(25)]
    )
    assert get_patient_ids(splits.test) == set("01234")
    assert (len(splits.members[0].train), len(splits.members[0].validation)) == (17, 3)


def test_make_splits_holds_out_each_site_once():
    splits = split_rows(
        [(index, {"site": "ABC"[index % 3]}) for index in range(30)], leave_one_site_out=True
    )
    for member, site in zip(splits.members, "ABC", strict=True):
        assert {study.record.site for study in member.held_out} == {site}
        assert site not in {study.record.site for study in member.train + member.validation}


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([(7, {"split": "train"}), (7, {"split": "test"})], {}, "Patient 7 is on both sides"),
        ([(7, {"fold": 0}), (7, {"fold": 1})], {}, "fold is 0 for study s0, but 1 for s1"),
        ([(1, {"fold": 0}), (2, {"fold": 1})], {"folds": 5}, "in 2 folds, but 5"),
        ([(1, {"site": "A"}), (2, {})], {"leave_one_site_out": True}, "a site for every patient"),
        ([(1, {}), (2, {})], {"folds": 3}, "2 patients cannot fill 3 folds"),
    ],
)
def test_make_splits_rejects_leaking_or_impossible_split(rows, settings, message):
    with pytest.raises(InputError, match=message):
        split_rows(rows, **settings)


def test_make_splits_preserves_official_picai_folds(real_data):
    tables = [real_data / "picai" / name for name in ("marksheet.csv", "folds.csv")]
    rows = read_csv_rows(tables[1])
    infos = [StudyInfo(study_id=row["study_id"], patient_id=row["patient_id"]) for row in rows]
    studies = select_labeled_studies(
        list(map(create_stored_study, infos)), join_tables(tables, infos).records
    )
    members = make_splits(studies, TrainSettings()).members
    actual_folds = {
        s.study.info.study_id: str(member.fold) for member in members for s in member.held_out
    }
    assert actual_folds == {row["study_id"]: row["fold"] for row in rows}
