import shutil

import pytest
from safetensors.torch import load_file

from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from tests.support import invoke_cli, read_csv_rows


@pytest.fixture
def data_directory(phantoms, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for index, mask in enumerate(sorted((phantoms / "masks").iterdir())[:3]):
        t2 = phantoms / "images" / mask.name.replace(".nii", "_t2w.nii")
        shutil.copy(t2, tmp_path / "images" / f"case{index}.nii.gz")
        shutil.copy(mask, tmp_path / "masks" / f"case{index}.nii.gz")
    return tmp_path


def test_train_segmenter_fine_tunes_builtin_weights_for_prepare(data_directory, phantoms):
    weights = data_directory / "custom.safetensors"
    options = ("--steps", 2, "--start-from", "builtin", "--hold-out", "case2*")
    result = invoke_cli("train-segmenter", data_directory, "-o", weights, *options)
    assert "Training on 2 images, with 1 held out" in result.output
    assert float(result.output.split("mean Dice ")[1][:5]) > 0.8
    assert weights.read_bytes() != DEFAULT_SEGMENTER_PATH.read_bytes()
    options = ("--segmenter", weights, "--shard", "1/12")
    assert (
        invoke_cli(
            "prepare", phantoms / "images", "-o", data_directory / "cohort", *options
        ).exit_code
        == 0
    )
    assert read_csv_rows(data_directory / "cohort" / "cohort.csv")[0]["gland_source"] == "segmenter"


def test_train_segmenter_fine_only_keeps_coarse_network(data_directory):
    weights = data_directory / "custom.safetensors"
    options = ("--steps", 1, "--start-from", "builtin", "--fine-only", "--hold-out", "case2*")
    result = invoke_cli("train-segmenter", data_directory, data_directory, "-o", weights, *options)
    assert "Training on 2 images, with 1 held out" in result.output
    initial, trained = load_file(DEFAULT_SEGMENTER_PATH), load_file(weights)
    changed = {key.split(".")[0] for key in initial if not initial[key].equal(trained[key])}
    assert changed == {"outliners"}


def test_train_segmenter_reports_missing_mask(data_directory):
    (data_directory / "masks" / "case1.nii.gz").unlink()
    result = invoke_cli(
        "train-segmenter", data_directory, "-o", data_directory / "custom.safetensors"
    )
    assert (result.exit_code, "case1.nii.gz has no mask" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--hold-out", "other*"), "matches none of the 3 images"),
        (("--hold-out", "case*"), "3 of 3 are held out"),
        (("--fine-only",), "--fine-only needs --start-from"),
        (("--start-from", "missing.safetensors"), "missing.safetensors"),
    ],
)
def test_train_segmenter_rejects_invalid_options(data_directory, options, message):
    weights = data_directory / "custom.safetensors"
    result = invoke_cli("train-segmenter", data_directory, "-o", weights, *options)
    assert (result.exit_code, message in result.output) == (2, True)
