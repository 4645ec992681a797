import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.errors import InputError
from prostate_mil.image.geometry import Grid, Volume
from prostate_mil.image.io import write_image
from prostate_mil.readers.discovery import create_study_source, find_studies

GRID = Grid.from_steps((2, 3, 4), (0, 0, 0), [(0, 0, 3), (0, 1, 0), (1, 0, 0)])
T2, DWI, ADC, OTHER = 1, 2, 1000, 9


def write_images(directory, files):
    """Write constant images, whose values show which file was loaded for each sequence."""
    for name, value in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(Volume(np.full(GRID.shape, value), GRID), directory / name)
    return directory


def name_sequence_files(pattern, words=("t2", "dwi", "adc")):
    return dict(zip(map(pattern.format, words), (T2, DWI, ADC), strict=True))


def load_and_check_study_ids(source):
    studies = [study_source.load() for study_source in find_studies(source)]
    for study in studies:
        assert [v.array.mean() for v in (study.t2, study.dwi, study.adc)] == [T2, DWI, ADC]
    return [study.info.study_id for study in studies]


def test_find_studies_parses_picai_ids_and_alias(tmp_path):
    files = name_sequence_files("images/10000/10000_1000000_{}.mha", ("t2w", "hbv", "adc"))
    files |= {f"images/10000/10000_1000000_{view}.mha": OTHER for view in ("sag", "cor")}
    write_images(
        tmp_path, files | {"masks/10000_1000000.nii.gz": 1, "lesions/10000_1000000.nii.gz": 1}
    )
    for source in (tmp_path, tmp_path / "images"):
        assert load_and_check_study_ids(source) == ["1000000"]
    (study,) = find_studies(tmp_path)
    assert (study.info.patient_id, study.info.aliases) == ("10000", ("10000_1000000",))
    assert study.read_t2_headers() == []


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("CASE/{}.nii.gz", ("t2", "dwi", "adc")),
        ("CASE/{}.nrrd", ("T2W_axial", "DWI_b1500", "ADC_map")),
        ("CASE/{}.nii", ("t2_tse_tra", "ep2d_diff_tra_CALC_BVAL", "ep2d_diff_tra_ADC")),
        ("CASE/{}/image.nii", ("t2", "dwi", "adc")),
        ("CASE/CASE_{}.mha", ("t2", "b1400", "adc")),
        ("{}/CASE.nrrd", ("t2", "dwi", "adc")),
        ("{}/CASE.nrrd", ("T2_images", "highb", "ADC")),
        ("{0}/CASE_{0}.nii", ("t2", "dwi", "adc")),
        ("CASE-{}.mha", ("T2", "DWI", "ADC")),
        ("{}_CASE.nii", ("t2", "dwi", "adc")),
    ],
)
def test_find_studies_recognizes_common_layouts(tmp_path, pattern, words):
    for case in ("007", "case_0001"):
        write_images(tmp_path, name_sequence_files(pattern.replace("CASE", case), words))
    assert load_and_check_study_ids(tmp_path) == ["007", "case_0001"]


def test_find_studies_skips_other_planes_maps_and_masks(tmp_path):
    excluded_stems = (
        "t2_sag",
        "cor_t2",
        "t2_old",
        "t2_anatomy_reader1",
        "adc_tumor",
        "eadc",
        "dwi_b50",
    )
    files = name_sequence_files("a/{}.nii", ("t2", "dwi_b1400", "adc")) | {
        f"a/{n}.nii": OTHER for n in excluded_stems
    }
    write_images(tmp_path, files | {"masks/a_t2.nii": OTHER})
    assert load_and_check_study_ids(tmp_path) == ["a"]


def test_load_extrapolates_from_low_b_in_file_name(tmp_path):
    (study_source,) = find_studies(
        write_images(tmp_path, name_sequence_files("a_{}.nii", ("t2", "dwi_b800", "adc")))
    )
    assert study_source.info.derived == ("b=1400 calculated from b=800",)
    assert study_source.load().dwi.array.mean() == pytest.approx(DWI * np.exp(-600 * 1e-3))


def test_find_studies_qualifies_equal_names_with_directory(tmp_path):
    write_images(
        tmp_path,
        name_sequence_files("ann/visit1/{}.nii") | name_sequence_files("bob/visit1/{}.nii"),
    )
    assert load_and_check_study_ids(tmp_path) == ["ann_visit1", "bob_visit1"]


def test_find_studies_reports_non_utf8_name_as_serializable_failure(tmp_path):
    for name in name_sequence_files("M\udcfcller_{}.nii"):
        (tmp_path / name).touch()
    (study_source,) = find_studies(tmp_path)
    assert "not valid UTF-8" in study_source.failure
    assert "M?ller" in study_source.info.model_dump_json()


def test_find_studies_fails_only_study_with_missing_or_ambiguous_sequence(tmp_path):
    write_images(
        tmp_path,
        name_sequence_files("a_{}.nii")
        | name_sequence_files("b_{}.nii")
        | name_sequence_files("c_{}.nii")
        | {"c_t2.mha": T2},
    )
    (tmp_path / "b_adc.nii").unlink()
    a, b, c = find_studies(tmp_path)
    assert a.failure is None
    assert "no ADC file" in b.failure
    assert "could be c_t2.mha or c_t2.nii" in c.failure

    (tmp_path / "series.csv").write_text("study_id,t2_series\nc,c_t2.mha\n")
    assert find_studies(tmp_path, tmp_path / "series.csv")[2].load().info.t2_series == "c_t2.mha"


@pytest.mark.parametrize("key", ["channel_names", "modality"])
def test_find_studies_reads_nnunet_channels_from_dataset_json(tmp_path, key):
    files = name_sequence_files("imagesTr/p_001_{}.nii.gz", ("0001", "0002", "0000"))
    write_images(tmp_path / "set", files | {"labelsTr/p_001.nii.gz": 1})
    assert "no dataset.json" in find_studies(tmp_path)[0].failure

    channels = {"0": "ADC", "1": "T2W", "2": "HBV"}
    (tmp_path / "set" / "dataset.json").write_text(json.dumps({key: channels}))
    assert load_and_check_study_ids(tmp_path / "set" / "imagesTr") == ["p_001"]
    shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "set")
    assert load_and_check_study_ids(tmp_path / "archive.zip") == ["p_001"]


def test_find_studies_reads_ids_masks_and_failures_from_path_table(tmp_path):
    write_images(tmp_path, name_sequence_files("scans/{}.nii", "xyz"))
    (tmp_path / "paths.csv").write_text(
        "Study_ID;patient_id;T2;DWI;ADC;mask;study_date\n"
        f"01;007;scans/x.nii;scans\\y.nii;{tmp_path}/scans/z.nii;m.nii;31.03.2024\n"
        "02;007;scans/x.nii;gone.nii;;;\n"
    )
    usable, failed = find_studies(tmp_path / "paths.csv")
    assert (usable.info.study_id, usable.info.patient_id) == ("01", "007")
    assert (usable.mask, usable.info.study_date) == (tmp_path / "m.nii", date(2024, 3, 31))
    assert usable.load().dwi.array.mean() == DWI
    assert "gone.nii does not exist" in failed.failure
    assert "row 3 names no NIfTI, NRRD or MHA file for the ADC" in failed.failure


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("study_id,t2,dwi\na,1.nii,2.nii", "no `adc` paths"),
        ("study_id,t2,dwi,adc\na,1.nii,2.nii,3.nii\na,4.nii,5.nii,6.nii", "row 3: row 2 gives"),
        ("study_date,t2,dwi,adc\n01/02/2024,1.nii,2.nii,3.nii", "row 2: study_date"),
    ],
)
def test_find_studies_rejects_invalid_path_table(tmp_path, content, message):
    (tmp_path / "paths.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        find_studies(tmp_path / "paths.csv")


def test_find_studies_deduplicates_decathlon_list(tmp_path):
    def create_entry(case):
        files = name_sequence_files("{}/" + case + ".nrrd")
        write_images(tmp_path, files)
        paths = dict(zip(("image", "dwi", "adc"), files, strict=True))
        return paths | {"mask": f"masks/{case}.nrrd", "label": 1}

    lists = {
        "train": [create_entry("10000_1000000"), create_entry("b")],
        "test": [create_entry("b")],
    }
    (tmp_path / "list.json").write_text(json.dumps(lists))
    assert load_and_check_study_ids(tmp_path / "list.json") == ["1000000", "b"]
    assert find_studies(tmp_path / "list.json")[1].mask == tmp_path / "masks" / "b.nrrd"


def test_find_studies_records_no_override_when_file_name_states_b_value(tmp_path):
    write_images(tmp_path, name_sequence_files("a_{}.nii", ("t2", "dwi_b1500", "adc")))
    (study,) = find_studies(tmp_path, get_stored_override=lambda _: SeriesOverride(b_value=2000))
    assert (study.info.b_value, study.override) == (1500, None)


def test_create_study_source_equals_row_of_path_table(tmp_path, monkeypatch):
    files = name_sequence_files("10000_1000000_{}.mha", ("t2w", "dwi_b800", "adc"))
    monkeypatch.chdir(write_images(tmp_path, files))
    (tmp_path / "paths.csv").write_text("t2,dwi,adc\n" + ",".join(files))
    study = create_study_source(*map(Path, files))
    assert [study] == find_studies(tmp_path / "paths.csv")
    assert (study.info.study_id, study.info.b_value) == ("1000000", 1400)


def test_create_study_source_reports_missing_and_unsupported_files(tmp_path):
    write_images(tmp_path, {"a.nii": T2})
    study = create_study_source(tmp_path / "a.nii", tmp_path / "b.nii", tmp_path / "c.dcm")
    assert "b.nii does not exist" in study.failure
    assert "no NIfTI, NRRD or MHA file for the ADC" in study.failure


@pytest.mark.parametrize("directory_name", ["diffusion_shifted", "t2_and_adc", "b800"])
def test_find_studies_ignores_modality_in_name_of_complete_directory(tmp_path, directory_name):
    (tmp_path / directory_name).mkdir()
    for modality in ("t2", "dwi", "adc"):
        (tmp_path / directory_name / f"case_{modality}.nii").touch()
    (study,) = find_studies(tmp_path)
    assert (study.info.study_id, study.failure, study.has_dwi) == ("case", None, True)
