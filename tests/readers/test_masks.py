import pytest

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError
from prostate_mil.readers.masks import match_masks

STUDIES = [
    StudyInfo(study_id="1000000", patient_id="10000", aliases=("10000_1000000",)),
    StudyInfo(study_id="1000001", patient_id="10000", aliases=("10000_1000001",)),
    StudyInfo(study_id="P.1_abc", patient_id="P.1"),
]


def create_and_match_masks(root, *names, directories=(".",)):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    masks = match_masks([root / directory for directory in directories], STUDIES)
    return {study_id: str(path.relative_to(root)) for study_id, path in masks.items()}


def test_match_masks_accepts_study_id_alias_or_patient_id(tmp_path):
    names = ("1000000.nii.gz", "10000_1000001.mha", "P.1.nrrd")
    expected = {study.study_id: name for study, name in zip(STUDIES, names, strict=True)}
    assert create_and_match_masks(tmp_path, *names, "P.11.nrrd", "1000000.txt") == expected


def test_match_masks_accepts_mask_suffix_or_study_directory(tmp_path):
    names = ("p.1_gland_mask.nii", "1000000/gland.nii", "1000000/heatmap.nii")
    masks = create_and_match_masks(tmp_path, *names)
    assert masks == {"P.1_abc": "p.1_gland_mask.nii", "1000000": "1000000/gland.nii"}


def test_match_masks_rejects_patient_id_with_two_studies(tmp_path):
    with pytest.raises(InputError, match="could belong to 1000000 or 1000001"):
        create_and_match_masks(tmp_path, "10000.nii.gz")


def test_match_masks_rejects_two_masks_for_one_study(tmp_path):
    with pytest.raises(InputError, match="are masks of 1000000"):
        create_and_match_masks(tmp_path, "1000000.nii.gz", "10000_1000000.nii.gz")


def test_match_masks_searches_every_directory(tmp_path, caplog):
    masks = create_and_match_masks(tmp_path, "a/1000000.nii", "b/P.1.nii", directories="ab")
    assert masks == {"1000000": "a/1000000.nii", "P.1_abc": "b/P.1.nii"}
    assert caplog.messages == [f"{tmp_path}/a and {tmp_path}/b have masks for 2 of the 3 studies."]


def test_match_masks_rejects_masks_for_one_study_in_two_directories(tmp_path):
    with pytest.raises(InputError, match="are masks of 1000000"):
        create_and_match_masks(tmp_path, "a/1000000.nii", "b/1000000.nii", directories="ab")


def test_match_masks_accepts_one_file_listed_by_several_directories(tmp_path):
    (tmp_path / "link").symlink_to("a")
    masks = create_and_match_masks(tmp_path, "a/1000000.nii", directories=("a", "link", "."))
    assert masks == {"1000000": "a/1000000.nii"}


def test_match_masks_rejects_missing_directory(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        match_masks([tmp_path, tmp_path / "missing"], STUDIES)
