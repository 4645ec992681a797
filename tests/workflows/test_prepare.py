import os
import shutil
import signal

import numpy as np
import pytest

from prostate_mil.cohort.store import Cohort
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_volume
from prostate_mil.workflows.prepare import prepare
from tests.readers import dicom_editing
from tests.support import invoke_cli, load_real_study, read_csv_rows, start_cli_process, wait_until

QUANTIZATION_STEP = 1 / 16
"""Registration differs in the last bits with the thread count, which can flip a rounding."""


@pytest.fixture
def pair(phantoms, tmp_path):
    """A directory with copies of two phantoms, which a test may modify."""
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
        for path in (phantoms / part).glob("10000[01]_*"):
            shutil.copy(path, tmp_path / part)
    return tmp_path


def run_prepare(directory, *options):
    return invoke_cli(
        "prepare",
        directory / "images",
        "-o",
        directory / "cohort",
        "--masks",
        directory / "masks",
        *options,
    )


def get_modification_times(cohort):
    return [path.stat().st_mtime_ns for path in sorted(cohort.glob("*/study.json"))]


def test_prepare_writes_row_and_gland_for_each_study(cohort, phantoms):
    rows = read_csv_rows(cohort / "cohort.csv")
    assert [row["status"] for row in rows] == ["ok"] * 12
    gland = read_mask(cohort / "10000001" / "gland.nii.gz")
    supplied = read_mask(phantoms / "masks" / "100000_10000001.nii.gz")
    assert gland.grid.matches(read_volume(phantoms / "images" / "100000_10000001_t2w.nii.gz").grid)
    assert np.array_equal(gland.array, supplied.array)
    for column, label in [("gland_ml", None), ("peripheral_zone_ml", 1), ("transition_zone_ml", 2)]:
        assert float(rows[0][column]) == pytest.approx(supplied.get_volume_ml(label), abs=0.06)


def test_prepare_repeats_only_failed_or_changed_studies(pair):
    mask = pair / "masks" / "100001_10000101.nii.gz"
    mask.rename(pair / "aside.nii.gz")
    result = run_prepare(pair)
    assert result.exit_code == 1
    assert "10000101: --masks has no gland mask" in result.output
    first = get_modification_times(pair / "cohort")

    (pair / "aside.nii.gz").rename(mask)
    assert run_prepare(pair).exit_code == 0
    second = get_modification_times(pair / "cohort")
    assert np.not_equal(first, second).tolist() == [False, True]

    image = pair / "images" / "100000_10000001_adc.nii.gz"
    image.write_bytes(image.read_bytes()[:5000])
    assert run_prepare(pair, "--overwrite").exit_code == 1
    assert np.not_equal(second, get_modification_times(pair / "cohort")).tolist() == [True, False]
    assert "truncated" in read_csv_rows(pair / "cohort" / "cohort.csv")[0]["reason"]
    assert not (pair / "cohort" / "10000001" / "arrays.safetensors").exists()

    (pair / "recipe.yaml").write_text("spacing_mm: [3, 0.8, 0.8]")
    run_prepare(pair, "--config", pair / "recipe.yaml", "--shard", "2/2")
    (study,) = Cohort.open(pair / "cohort").usable_studies()
    assert study.load().grid.spacing_mm == pytest.approx([3, 0.8, 0.8])


def test_prepare_shards_complete_one_table(pair):
    assert [run_prepare(pair, "--shard", f"{index}/3").exit_code for index in (2, 3, 1)] == [
        0,
        0,
        0,
    ]
    assert [row["study_id"] for row in read_csv_rows(pair / "cohort" / "cohort.csv")] == [
        "10000001",
        "10000101",
    ]


@pytest.mark.parametrize("name", ["10000001/t2.txt", "cohort.csv"])
def test_prepare_rejects_directory_with_user_files(pair, name):
    user_file = pair / "cohort" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("mine")
    result = run_prepare(pair)
    assert (result.exit_code, user_file.read_text()) == (2, "mine")
    assert "did not write it" in result.output


def test_prepare_keeps_user_file_in_study_directory(pair):
    run_prepare(pair, "--shard", "1/2")
    directory, arguments = (
        pair / "cohort" / "10000001",
        ("prepare", pair / "images", "-o", pair / "cohort"),
    )
    assert "would be replaced" in invoke_cli(*arguments, "--masks", pair / "cohort").output
    (directory / "notes.txt").write_text("mine")
    assert run_prepare(pair, "--shard", "1/2").exit_code == 0
    assert "notes.txt would be replaced" in invoke_cli(*arguments, "--overwrite").output
    assert (directory / "notes.txt").exists()


def test_prepare_keeps_cohort_after_mistaken_runs(pair):
    run_prepare(pair, "--shard", "1/2")
    before, other = get_modification_times(pair / "cohort"), pair / "other"
    for part in ("images", "masks"):
        (other / part).mkdir(parents=True)
        for path in (pair / part).glob("100001_*"):
            shutil.copy(
                path, other / part / path.name.replace("100001_10000101", "100000_10000001")
            )
    options = ("-o", pair / "cohort", "--masks")
    collision = invoke_cli("prepare", other / "images", *options, other / "masks")
    assert (collision.exit_code, "different scan under this ID" in collision.output) == (1, True)
    (other / "masks" / "100000_10000001.nii.gz").rename(other / "masks" / "nobody.nii.gz")
    assert invoke_cli("prepare", pair / "images", *options, other / "masks").exit_code == 2
    for path in (pair / "images").glob("100000_*"):
        path.unlink()
    (pair / "recipe.yaml").write_text("spacing_mm: [3, 0.8, 0.8]")
    assert "another recipe" in run_prepare(pair, "--config", pair / "recipe.yaml").output
    assert get_modification_times(pair / "cohort") == before
    assert len(Cohort.open(pair / "cohort").usable_studies()) == 1


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
@pytest.mark.parametrize("max_bytes", [3000, 100_000])
def test_prepare_leaves_no_partial_study_on_full_disk(pair, max_bytes):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    arguments = ("-o", pair / "cohort", "--masks", pair / "masks", "--shard", "1/2")
    process = start_cli_process("prepare", pair / "images", *arguments, preexec_fn=limit_file_size)
    stderr = process.communicate()[1]
    assert (process.returncode, "Traceback" in stderr) == (2, False)
    assert ("cut short" in stderr) == (max_bytes == 3000)
    assert not list((pair / "cohort").glob("*10000001"))


@pytest.mark.skipif(os.name != "posix", reason="sends signals to process groups")
def test_prepare_resumes_after_kill_and_interrupt_with_concurrent_runs(phantoms, cohort, tmp_path):
    arguments = (
        "prepare",
        phantoms / "images",
        "-o",
        tmp_path,
        "--masks",
        phantoms / "masks",
        "--workers",
        1,
    )
    killed = start_cli_process(*arguments)
    wait_until(
        lambda: get_modification_times(tmp_path) and list(tmp_path.glob(".partial-*/gland.nii.gz")),
        killed,
    )
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    done = [study.load() for study in Cohort.open(tmp_path).list_studies()]

    stopped = start_cli_process(*arguments)
    wait_until(lambda: len(list(tmp_path.glob("1*"))) > len(done), stopped)
    os.killpg(stopped.pid, signal.SIGINT)
    stderr = stopped.communicate()[1]
    assert (stopped.returncode, "Interrupted" in stderr, "Traceback" in stderr) == (
        130,
        True,
        False,
    )

    both = [start_cli_process(*arguments) for _ in range(2)]
    assert [(process.communicate(), process.returncode)[1] for process in both] == [0, 0]
    assert read_csv_rows(tmp_path / "cohort.csv") == read_csv_rows(cohort / "cohort.csv")
    assert not list(tmp_path.glob(".partial*"))
    for actual, expected in zip(
        Cohort.open(tmp_path).list_studies(), Cohort.open(cohort).list_studies(), strict=True
    ):
        assert abs(actual.load().image - expected.load().image).max() <= QUANTIZATION_STEP


def test_prepare_derives_adc_and_high_b_of_real_study(real_data, tmp_path):
    directory = real_data / "prostatex"
    images = dicom_editing.read_datasets(directory / "dicom" / "ProstateX-0005")
    dicom_editing.save_datasets(
        [image for image in images if image.SeriesNumber not in (7, 8)], tmp_path / "scans"
    )
    (metadata,) = prepare(tmp_path / "scans", tmp_path / "cohort", masks=directory / "zones")
    assert len(metadata.info.derived) == 2

    study, zones = load_real_study(real_data, 5)
    fitted = Cohort.open(tmp_path / "cohort").list_studies()[0].load().display_images.adc
    actual, expected = (
        np.median(resample_volume(adc, zones.grid).array[zones.array > 0])
        for adc in (fitted, study.adc)
    )
    assert actual == pytest.approx(expected, rel=0.07)


def test_prepare_repeats_corrupt_study(pair):
    run_prepare(pair)
    path = pair / "cohort" / "10000001" / "arrays.safetensors"
    stored = Cohort.open(pair / "cohort").usable_studies()[0]
    expected = stored.load().image
    path.write_bytes(path.read_bytes()[:-100])
    assert "1 of 2 studies are already prepared" in run_prepare(pair).output
    assert abs(stored.load().image - expected).max() <= QUANTIZATION_STEP


def test_prepare_rejects_input_as_output(pair):
    result = invoke_cli("prepare", pair / "images", "-o", pair / "images")
    assert (result.exit_code, "is the input" in result.output) == (2, True)
