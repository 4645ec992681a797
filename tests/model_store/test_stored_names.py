"""The JSON keys of model.json, and the model IDs that hash them, must not change."""

import json
import tarfile
from pathlib import Path

import pytest

from prostate_mil.model_store.manifest import MANIFEST_FILE, Manifest
from prostate_mil.utils.serialization import write_record

ARCHIVE_PATH = Path(__file__).parents[1] / "stored" / "format-1.tar.xz"


@pytest.fixture
def model_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "model"


def add_optional_fields(model_directory):
    """Set the fields that have their default value in the archive, so that the ID hashes them."""
    path = model_directory / MANIFEST_FILE
    stored = json.loads(path.read_bytes())
    stored["members"][0]["clinical"] = {"weights": [1.0, 0.5, 0.25], "intercept": -1.0}
    stored["trained_on"] |= {"may_include_held_out": True, "b_values": [1400.0]}
    estimate = {"value": 0.8, "low": 0.7, "high": 0.9, "n": 50}
    stored["validation"] = {"cspca_auroc": estimate, "pirads_qwk": estimate}
    path.write_text(json.dumps(stored))
    return stored


def test_model_id_matches_version_0_1_0(model_directory):
    assert Manifest.read(model_directory).model_id == "df80b5eaf6f4"
    add_optional_fields(model_directory)
    assert Manifest.read(model_directory).model_id == "0e2a9357441e"


def test_written_manifest_has_format_1_keys_and_values(model_directory, tmp_path):
    expected = add_optional_fields(model_directory)
    expected["recipe"] |= {
        "modalities": ["t2", "dwi", "adc"],
        "registration": "none",
        "t2_normalization": "iqr",
        "adc_normalization": "fixed",
        "gland_margin_mm": 0,
    }
    expected["members"][0] |= {"detector_weights": None, "detects_cspca": False}
    expected["trained_on"] |= {"limits": "", "ranges": {}}
    expected["prevalence"] = None
    write_record(Manifest.read(model_directory), tmp_path / MANIFEST_FILE)
    assert json.loads((tmp_path / MANIFEST_FILE).read_bytes()) == expected
