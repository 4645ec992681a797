"""The format of the weights that users have trained with `train-segmenter`."""

import hashlib
import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from prostate_mil.errors import InputError
from prostate_mil.networks.unet import GlandNetworks
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.segmentation.segmenter import (
    DEFAULT_INFERENCE_CONFIG,
    Segmenter,
    read_inference_config,
    save_networks,
)

RELEASED_LAYOUT = (222, "530f547b24116d3a")
"""The tensor count, and a hash of the keys, dtypes and shapes, in the first release's file."""
STORED_CONFIG = (
    '{"gland_threshold":0.25,"peripheral_threshold":0.5,'
    '"roi_scale":0.8,"smoothing_sigma_mm":[2.3,1.5,1.5]}'
)
"""The first release's constants, as metadata."""


def compute_layout(path):
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        rows = sorted([key, each.get_dtype(), each.get_shape()] for key, each in tensors.items())
    return len(rows), hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def write_weights(path, metadata):
    save_file(load_file(DEFAULT_SEGMENTER_PATH), path, metadata)
    return path


def test_new_and_builtin_weights_have_released_layout_and_default_config(tmp_path):
    save_networks(GlandNetworks(), tmp_path / "new.safetensors")
    for path in (tmp_path / "new.safetensors", DEFAULT_SEGMENTER_PATH):
        assert compute_layout(path) == RELEASED_LAYOUT
        assert read_inference_config(path) == DEFAULT_INFERENCE_CONFIG


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"inference": STORED_CONFIG}])
def test_read_inference_config_defaults_to_released_constants(tmp_path, metadata):
    config = read_inference_config(write_weights(tmp_path / "weights.safetensors", metadata))
    assert config.model_dump_json() == STORED_CONFIG


def test_segmenter_applies_stored_threshold(phantom, tmp_path):
    volumes_ml = []
    for threshold in ("0.25", "0.5"):
        metadata = {"inference": STORED_CONFIG.replace("0.25", threshold)}
        segmenter = Segmenter.from_file(write_weights(tmp_path / threshold, metadata))
        volumes_ml.append(segmenter(phantom.study.t2).get_volume_ml())
    assert volumes_ml[0] > 1.01 * volumes_ml[1]


@pytest.mark.parametrize("stored", ["", "{}", STORED_CONFIG.replace("0.25", "1")])
def test_segmenter_rejects_invalid_metadata(tmp_path, stored):
    path = write_weights(tmp_path / "weights.safetensors", {"inference": stored})
    with pytest.raises(InputError, match="invalid or unsupported 'inference' metadata"):
        Segmenter.from_file(path)
