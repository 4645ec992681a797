import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from prostate_mil.cohort.arrays import save_arrays
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import read_mask, read_volume, write_image
from prostate_mil.image.itk import convert_to_itk

GRID = Grid.from_steps((8, 20, 24), (1, 2, 3), [(0, 0, 3), (0, 0.5, 0), (0.6, 0, 0)])
VOLUME = Volume(np.random.default_rng(0).integers(0, 999, GRID.shape), GRID)
SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".mha"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


def write_patched_nifti(path, *fields):
    write_image(VOLUME, path)
    content = bytearray(path.read_bytes())
    for offset, struct_format, *values in fields:
        struct.pack_into(struct_format, content, offset, *values)
    path.write_bytes(content)
    return path


@given(st.sampled_from(SUFFIXES), st.tuples(*[st.floats(-2, 2)] * 3), st.booleans())
def test_write_image_round_trips_any_orientation(directory, suffix, rotation, is_mirrored):
    steps = Rotation.from_rotvec(rotation).apply(np.diag([-3 if is_mirrored else 3, 0.5, 0.6]))
    grid = Grid.from_steps(GRID.shape, (-90, 40, 7), steps)
    write_image(Volume(VOLUME.array, grid), directory / f"rotated{suffix}")
    volume = read_volume(directory / f"rotated{suffix}")
    assert volume.grid.matches(grid)
    assert np.array_equal(volume.array, VOLUME.array)


def test_read_mask_preserves_position_of_reoriented_file(tmp_path):
    mask = Mask(VOLUME.array % 3, GRID)
    sitk.WriteImage(sitk.DICOMOrient(convert_to_itk(mask), "ASR"), tmp_path / "mask.nii.gz")
    stored = read_mask(tmp_path / "mask.nii.gz")
    assert stored.grid.shape != GRID.shape
    assert stored.reorient_to_lps().grid.matches(GRID)
    assert np.array_equal(stored.reorient_to_lps().array, mask.array)


def test_read_volume_accepts_rounding_skew(tmp_path):
    no_qform, skew = (252, "<h", 0), (284, "<f", 0.001)
    grid = read_volume(write_patched_nifti(tmp_path / "a.nii", no_qform, skew)).grid
    np.testing.assert_allclose(grid.corners_lps_mm, GRID.corners_lps_mm, atol=0.05)


def test_read_volume_rejects_sheared_axes(tmp_path):
    with pytest.raises(StudyError, match="sheared"):
        read_volume(write_patched_nifti(tmp_path / "a.nii", (252, "<h", 0), (284, "<f", 0.2)))


def test_read_volume_rejects_nifti_without_qform_or_sform(tmp_path):
    with pytest.raises(StudyError, match="neither a qform nor an sform"):
        read_volume(write_patched_nifti(tmp_path / "a.nii", (252, "<2h", 0, 0)))


def test_read_volume_rejects_excessive_size_before_allocating(tmp_path):
    with pytest.raises(StudyError, match="27,000,000,000,000 voxels"):
        read_volume(write_patched_nifti(tmp_path / "a.nii", (42, "<3h", 30_000, 30_000, 30_000)))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("is_compressed", [True, False])
@settings(max_examples=10)
@given(retained_fraction=st.floats(0, 0.99))
def test_read_volume_reports_truncated_file_in_one_line(
    directory, suffix, is_compressed, retained_fraction
):
    path = directory / f"truncated{suffix}"
    sitk.WriteImage(convert_to_itk(VOLUME), path, useCompression=is_compressed)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(StudyError, match=rf"^truncated{suffix} cannot be read[^\n]*$"):
        read_volume(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@given(relative_offset=st.floats(0.1, 0.98))
def test_read_volume_never_returns_corrupt_voxels(directory, suffix, relative_offset):
    path = directory / f"corrupt{suffix}"
    write_image(VOLUME, path)
    content = bytearray(path.read_bytes())
    content[int(relative_offset * len(content))] ^= 0x10
    path.write_bytes(content)
    try:
        assert np.array_equal(read_volume(path).array, VOLUME.array)
    except StudyError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_volume_accepts_4d_only_with_one_volume(tmp_path, suffix):
    sitk.WriteImage(sitk.JoinSeries([convert_to_itk(VOLUME)] * 3), tmp_path / f"three{suffix}")
    with pytest.raises(StudyError, match="4-D, with 3 volumes"):
        read_volume(tmp_path / f"three{suffix}")
    sitk.WriteImage(sitk.JoinSeries([convert_to_itk(VOLUME)]), tmp_path / f"one{suffix}")
    assert read_volume(tmp_path / f"one{suffix}").grid.matches(GRID)


@pytest.mark.parametrize("value", [0.5, -1, 256, np.nan])
def test_read_mask_rejects_non_label_values(tmp_path, value):
    write_image(Volume(np.full(GRID.shape, value), GRID), tmp_path / "a.mha")
    with pytest.raises(StudyError, match="not a mask"):
        read_mask(tmp_path / "a.mha")


def test_read_mask_rounds_float_labels(tmp_path):
    write_image(Volume(np.full(GRID.shape, 1.9999), GRID), tmp_path / "a.nii")
    assert (read_mask(tmp_path / "a.nii").array == 2).all()


def test_read_mask_reports_missing_file(tmp_path):
    with pytest.raises(StudyError, match="No such file"):
        read_mask(tmp_path / "missing.nii.gz")


NON_ASCII_PATH_SCRIPT = """
import sys
from pathlib import Path

from prostate_mil.cohort.arrays import PatchSource, read_verified_arrays
from prostate_mil.image.io import is_phantom, read_volume, write_image

directory, suffixes = Path(sys.argv[1]), sys.argv[2:]
assert sys.getfilesystemencoding() == "ascii"
for suffix in suffixes:
    write_image(read_volume(directory / f"input{suffix}"), directory / f"output{suffix}")
assert is_phantom(directory / "input.nii.gz")
path = directory / "arrays.safetensors"
assert PatchSource.from_file(path).voxels.shape == read_verified_arrays(path)["voxels"].shape
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an ASCII file system encoding")
def test_file_io_supports_non_ascii_paths_under_c_locale(tmp_path, prepared):
    directory = tmp_path / os.fsdecode("Zürich 前立腺".encode())
    directory.mkdir()
    for suffix in SUFFIXES:
        write_image(VOLUME, directory / f"input{suffix}", phantom=True)
    save_arrays(prepared, directory / "arrays.safetensors")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", NON_ASCII_PATH_SCRIPT, directory, *SUFFIXES]
    subprocess.run(command, env=environment, check=True, timeout=120)
    for suffix in SUFFIXES:
        assert np.array_equal(read_volume(directory / f"output{suffix}").array, VOLUME.array)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a file name")
def test_read_volume_reports_non_utf8_path(tmp_path):
    write_image(VOLUME, tmp_path / "a.nii")
    path = (tmp_path / "a.nii").rename(tmp_path / os.fsdecode(b"Z\xfcrich.nii"))
    with pytest.raises(StudyError, match="the path is not valid UTF-8"):
        read_volume(path)
