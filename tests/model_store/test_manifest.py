import shutil

import pytest

from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import Manifest, MetricEstimate, TrainingDataSummary

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("cspca-0.safetensors", lambda data: data[:-9], "truncated or corrupt"),
        ("cspca-0.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("cspca-0.safetensors", lambda _: LFS_POINTER, "Git LFS pointer"),
        ("model.json", lambda data: data[:200], "Cannot read"),
        ("model.json", lambda data: data.replace(b'on": 2', b'on": 7', 1), "format version 7"),
        ("model.json", lambda data: data.replace(b'"cspca-0', b'"../cspca-0'), "is corrupt"),
    ],
)
def test_read_rejects_corrupt_model_with_one_line_error(
    model, tmp_path, file_name, corrupt, message
):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / file_name).write_bytes(corrupt((model / file_name).read_bytes()))
    with pytest.raises(InputError, match=message) as error:
        Manifest.read(tmp_path)
    assert "\n" not in str(error.value)


def test_caveat_reports_missing_validation_and_calibration(model):
    manifest = Manifest.read(model)
    assert "simulated phantoms" in manifest.caveat
    unvalidated = manifest.model_copy(
        update={"trained_on": TrainingDataSummary(description="9 studies")}
    )
    assert unvalidated.caveat.startswith(
        "Trained on 9 studies. Not validated. Its risk is uncalibrated."
    )
    estimate = MetricEstimate(value=0.8, low=0.7, high=0.9, n=50)
    pirads_validated = unvalidated.model_copy(update={"validation": {"pirads_qwk": estimate}})
    assert "Its risk is not validated." in pirads_validated.caveat
