import copy
import os
import shutil
from collections import Counter
from dataclasses import replace
from datetime import date

import pytest

from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.errors import StudyError
from prostate_mil.readers.discovery import find_studies
from prostate_mil.readers.source_files import SourceFile
from tests.readers.dicom_editing import convert_to_enhanced, save_datasets
from tests.readers.synthetic_dicom import create_adc, create_dwi, create_t2


def compute_digest(source, **override):
    (study,) = find_studies(source, get_stored_override=lambda _: SeriesOverride(**override))
    return study.compute_content_digest()


def write_image_files(directory, dwi_name="dwi"):
    """Write files that are not valid images, since the digest decodes nothing."""
    directory.mkdir()
    for name in ("t2", dwi_name, "adc"):
        (directory / f"case_{name}.nii").write_text(name[:3])
    return directory


def test_content_digest_ignores_paths_names_mtimes_and_zip(tmp_path):
    images = create_t2() + create_dwi(5, (0, 800, 800))
    for image in images[6:]:
        image.InstanceNumber, image.SOPInstanceUID = None, "2.25.4"
    original = save_datasets(images, tmp_path / "original")
    moved = tmp_path / "moved"
    moved.mkdir()
    for index, path in enumerate(sorted(original.iterdir(), reverse=True)):
        os.utime(shutil.copy(path, moved / f"{index:02}.dcm"), (10**9, 10**9))
    shutil.make_archive(tmp_path / "archive", "zip", moved)
    assert compute_digest(original) == compute_digest(moved)
    assert compute_digest(original) == compute_digest(tmp_path / "archive.zip")


def test_content_digest_of_image_files_depends_on_bytes_and_b_value(tmp_path):
    expected = compute_digest(write_image_files(tmp_path / "a"))
    shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "a")
    assert compute_digest(tmp_path / "archive.zip") == expected
    assert compute_digest(write_image_files(tmp_path / "b", "dwi_trace")) == expected
    b_value_digests = {
        compute_digest(write_image_files(tmp_path / f"c{b}", f"dwi_b{b}")) for b in (600, 800, 1400)
    }
    assert len(b_value_digests - {expected}) == 3
    (tmp_path / "a" / "case_adc.nii").write_text("ADC")
    assert compute_digest(tmp_path / "a") != expected


def test_content_digest_depends_on_selected_files_only(tmp_path):
    images = create_t2() + create_dwi() + create_adc()
    expected = compute_digest(save_datasets(images, tmp_path / "a"))
    assert compute_digest(save_datasets(create_t2(9, view="sagittal"), tmp_path / "a")) == expected
    edited = copy.deepcopy(images)
    edited[-1].PixelData = edited[-1].PixelData[::-1]
    assert compute_digest(save_datasets(edited, tmp_path / "b")) != expected


def test_content_digest_depends_on_frame_indices(find_single_study):
    study = find_single_study(convert_to_enhanced(create_t2() + create_dwi()))
    reversed_t2 = replace(study.sequences.t2, slices=study.sequences.t2.slices[::-1])
    edited = replace(study, sequences=replace(study.sequences, t2=reversed_t2))
    assert edited.compute_content_digest() != study.compute_content_digest()


@pytest.mark.parametrize(
    "update",
    [{"patient_id": "b"}, {"accession": "1"}, {"study_date": date(2024, 1, 1)}, {"b_value": 2e3}],
    ids=str,
)
def test_content_digest_depends_on_study_metadata(tmp_path, update):
    (study,) = find_studies(write_image_files(tmp_path / "a"))
    edited = replace(study, info=study.info.model_copy(update=update))
    assert edited.compute_content_digest() != study.compute_content_digest()


def test_content_digest_opens_each_file_once(find_single_study, monkeypatch):
    study = find_single_study(convert_to_enhanced(create_t2() + create_dwi()))
    open_counts, open_file = Counter(), SourceFile.open

    def count_and_open(file):
        open_counts[file] += 1
        return open_file(file)

    monkeypatch.setattr(SourceFile, "open", count_and_open)
    study.compute_content_digest()
    assert list(open_counts.values()) == [1, 1]


def test_content_digest_raises_reason_for_failed_study_or_missing_dicom_file(
    find_single_study, tmp_path
):
    with pytest.raises(StudyError, match="no diffusion-weighted series"):
        find_single_study(create_t2()).compute_content_digest()
    study = find_single_study(create_dwi())
    shutil.rmtree(tmp_path / "export")
    with pytest.raises(StudyError, match=r"T2 series \(number 3\).*slice 1: No such file"):
        study.compute_content_digest()


def test_content_digest_raises_reason_for_missing_zip_member(tmp_path):
    shutil.make_archive(tmp_path / "archive", "zip", write_image_files(tmp_path / "a"))
    (study,) = find_studies(tmp_path / "archive.zip")
    (tmp_path / "a" / "case_adc.nii").unlink()
    shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "a")
    with pytest.raises(StudyError, match=r"case_adc\.nii.*No such file"):
        study.compute_content_digest()
