import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_mil.errors import InputError
from prostate_mil.readers.discovery import find_studies
from prostate_mil.readers.ids import sanitize_id
from tests.readers.dicom_editing import save_datasets
from tests.readers.synthetic_dicom import create_dwi, create_t2


def create_minimal_study(**tags):
    return create_t2(**tags) + create_dwi(5, (0, 1000), **tags)


def write_zip(directory, path, prefix=""):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in directory.iterdir():
            archive.writestr(prefix + file.name, file.read_bytes())
    return path


def test_find_studies_groups_files_by_patient_and_study_uid(tmp_path):
    save_datasets(
        create_minimal_study()
        + create_minimal_study(StudyInstanceUID="2.25.3")
        + create_minimal_study(PatientID="P008"),
        tmp_path,
    )
    (tmp_path / "README.txt").write_text("not DICOM")
    (tmp_path / "empty").touch()
    (tmp_path / "noise").write_bytes(b"\x08\0" + bytes(range(256)))
    studies = find_studies(tmp_path)
    assert [study.info.patient_id for study in studies] == ["P007", "P007", "P008"]
    assert all(study.failure is None for study in studies)


def test_study_id_is_patient_id_and_uid_hash(find_single_study):
    info = find_single_study(create_minimal_study()).info
    assert info.study_id == "P007_49b1b035"  # printf 2.25.1 | sha256sum
    assert (info.accession, info.study_date) == ("000123", date(2024, 3, 31))


def test_study_ids_are_safe_and_unique_ignoring_case(tmp_path):
    patients = ["ab", "AB", "../x", "", "a/b", "a:b"]
    save_datasets(
        [image for name in patients for image in create_t2(PatientID=name, slices=1)], tmp_path
    )
    ids = [study.info.study_id for study in find_studies(tmp_path)]
    assert len({study_id.lower() for study_id in ids}) == len(patients)
    assert all(re.fullmatch(r"\w+", study_id) for study_id in ids)


@given(st.text(max_size=300) | st.just("\u8178" * 99), st.text(max_size=3))
def test_sanitize_id_returns_distinct_valid_file_name(name, suffix):
    study_id = sanitize_id(name)
    assert not re.search(r'[/\\:*?"<>|\x00-\x1f]|^[. ]|[. ]$|^$', study_id)
    assert len(study_id.encode()) < 200
    assert (sanitize_id(name + suffix) == study_id) == (not suffix)


def test_find_studies_reads_zip_without_extracting_it(tmp_path):
    directory = save_datasets(create_minimal_study(), tmp_path / "export")
    (tmp_path / "in").mkdir()
    archive = write_zip(directory, tmp_path / "in" / "export.ZIP", prefix="../../escaped/")
    paths_before = set(tmp_path.parent.glob("*")) | set(tmp_path.rglob("*"))
    expected = find_studies(directory)[0].load()
    for source in (archive, archive.parent):
        study = find_studies(source)[0].load()
        assert study.info == expected.info
        assert np.array_equal(study.t2.array, expected.t2.array)
    assert set(tmp_path.parent.glob("*")) | set(tmp_path.rglob("*")) == paths_before


def test_find_studies_reports_truncated_zip_as_failed_study(tmp_path):
    archive = write_zip(
        save_datasets(create_minimal_study(), tmp_path / "export"), tmp_path / "Quixote.zip"
    )
    archive.write_bytes(archive.read_bytes()[:999])
    usable, failed = find_studies(tmp_path)
    assert usable.failure is None
    assert failed.failure.startswith("the zip of 999 bytes is corrupt")
    assert "Quixote" not in repr(failed)
    with pytest.raises(InputError, match="corrupt or truncated"):
        find_studies(archive)


def test_find_studies_rejects_zip_with_excessive_compression_ratio(tmp_path):
    with zipfile.ZipFile(tmp_path / "zeros.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(40 * 2**20))
    with pytest.raises(InputError, match="would extract to 41,943,040 bytes"):
        find_studies(tmp_path / "zeros.zip")


def test_find_studies_follows_symlinks_and_stops_at_loops(tmp_path):
    save_datasets(create_minimal_study(), tmp_path / "linked")
    save_datasets(create_minimal_study(PatientID="sibling"), tmp_path / "other")
    source = tmp_path / "input"
    source.mkdir()
    for name, target in {"a": "../linked", "self": ".", "up": "..", "gone": "gone"}.items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    assert [study.info.patient_id for study in find_studies(source)] == ["P007"]


def test_find_studies_rejects_missing_or_empty_input(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_studies(tmp_path / "missing")
    with pytest.raises(InputError, match="No study was found"):
        find_studies(
            save_datasets(
                create_t2(Modality="CT", SOPClassUID="1.2.840.10008.5.1.4.1.1.2"), tmp_path
            )
        )


def test_fingerprint_depends_on_selected_files_only(tmp_path):
    selected = save_datasets(create_minimal_study(), tmp_path / "selected")
    original = find_studies(tmp_path)[0].fingerprint
    save_datasets(create_t2(9, view="sagittal"), tmp_path / "unused")
    assert find_studies(tmp_path)[0].fingerprint == original
    for path in selected.iterdir():
        os.utime(path, ns=(0, 0))
    assert find_studies(tmp_path)[0].fingerprint != original


def test_study_source_is_small_and_independent_of_working_directory(tmp_path, monkeypatch):
    save_datasets(create_minimal_study(), tmp_path / "export")
    monkeypatch.chdir(tmp_path)
    (study,) = find_studies(Path("export"))
    pickled = pickle.dumps(study)
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickled) < 6000
    assert pickle.loads(pickled).fingerprint == study.fingerprint
    assert pickle.loads(pickled).load().t2.grid.shape == (6, 12, 10)


def test_load_reports_files_deleted_after_discovery(find_single_study, tmp_path):
    study = find_single_study(create_minimal_study())
    shutil.rmtree(tmp_path / "export")
    with pytest.raises(ValueError, match="slice 1: No such file"):
        study.load()


def test_find_studies_omits_name_and_birth_date_from_result_and_log(tmp_path, caplog):
    directory = save_datasets(create_minimal_study(), tmp_path / "Quixote_Alonso_19470929")
    for path in sorted(directory.iterdir())[:4]:
        path.with_name(f"Quixote{path.name}").write_bytes(path.read_bytes()[:700])
        path.unlink()
    with caplog.at_level(logging.INFO):
        (study,) = find_studies(tmp_path)
    assert study.failure
    assert "4 DICOM files are corrupt" in caplog.text
    assert not re.search("Quixote|1947", repr(study) + caplog.text)


def test_index_files_runs_workers_from_script_without_main_guard(tmp_path):
    (expected,) = find_studies(save_datasets(create_minimal_study(), tmp_path / "export"))
    (tmp_path / "script.py").write_text(
        "import pathlib\n"
        "from prostate_mil.readers.dicom import indexing\n"
        "from prostate_mil.readers.discovery import find_studies\n"
        "indexing._MIN_FILES_PER_WORKER = indexing._FILES_PER_BATCH = 9\n"
        "print(find_studies(pathlib.Path('export'))[0].fingerprint)\n"
    )
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert process.stdout.decode().split() == [expected.fingerprint]
