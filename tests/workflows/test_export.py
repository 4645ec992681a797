import json
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from prostate_mil.cli.app import app
from prostate_mil.cohort.arrays import PatchSource
from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.errors import InputError
from prostate_mil.inference.aggregation import aggregate_scores
from prostate_mil.inference.scoring import score_bags
from prostate_mil.model_store.architecture import GRADES, Architecture
from prostate_mil.model_store.manifest import (
    EnsembleMember,
    LogisticModel,
    Manifest,
    TrainingDataSummary,
    WeightsFile,
)
from prostate_mil.networks.cspca import csPCa_Model
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.networks.weights import load_networks, save_weights
from prostate_mil.patches.bag import BagSettings
from prostate_mil.patches.covering import Covering
from prostate_mil.patches.sampling import sample_bag
from prostate_mil.utils.serialization import write_record
from prostate_mil.workflows.export import export

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def study(cohort):
    return Cohort.open(cohort).usable_studies()[0].load()


def write_random_model(model_directory, recipe, architecture, cspca_types):
    """Write a model with random weights and one member per entry of `cspca_types`.

    An entry is None (no csPCa network), `calibrated` (a calibrated head on the PI-RADS backbone)
    or `own backbone`.
    """
    torch.manual_seed(0)

    def save_network(module, name):
        save_weights(module, model_directory / f"{name}.safetensors")
        return WeightsFile.from_path(model_directory / f"{name}.safetensors")

    members = []
    for member_index, cspca_type in enumerate(cspca_types):
        pirads_network = MILModel_3D.from_architecture(architecture)
        cspca_network, calibration = None, None
        if cspca_type == "calibrated":
            cspca_network = csPCa_Model(pirads_network).get_head()
            calibration = LogisticModel(weights=(9,), intercept=-1)
        elif cspca_type == "own backbone":
            cspca_network = csPCa_Model(MILModel_3D.from_architecture(architecture))
        member = EnsembleMember(
            pirads_weights=save_network(pirads_network, f"pirads-{member_index}"),
            cspca_weights=cspca_network and save_network(cspca_network, f"cspca-{member_index}"),
            calibration=calibration,
        )
        members.append(member)
    manifest = Manifest(
        software_version="0",
        recipe=recipe,
        architecture=architecture,
        bags=BagSettings(tile_size=32),
        members=members,
        trained_on=TrainingDataSummary(description="nothing"),
    )
    write_record(manifest, model_directory / "model.json")
    return manifest


def compute_expected_outputs(bag, study, manifest, networks):
    covering = Covering(bag.corners, np.arange(len(bag.corners))[None])
    device_config = DeviceConfig.select("cpu", "float32")
    scores = [
        score_bags(member, study, covering, manifest.bags, device_config) for member in networks
    ]
    result_fields = aggregate_scores(manifest.members, scores, [], ClinicalRecord(), gland_ml=40)
    return {
        "pirads_probabilities": [result_fields[f"p_pirads_{grade}"] for grade in GRADES],
        "attention": np.mean([score.attention for score in scores], axis=0),
    } | ({"cspca_risk": result_fields["cspca_risk"]} if "cspca_risk" in result_fields else {})


@pytest.mark.parametrize(
    ("mode", "backbone", "cspca_types"),
    [
        ("mean", "resnet10", [None]),
        ("max", "resnet18_2d", [None]),
        ("att", "resnet18_2d", ["calibrated", "own backbone"]),
        ("att_trans", "resnet18_2d", [None]),
        ("att_trans_pyramid", "resnet18_2d", ["calibrated"]),
    ],
)
def test_export_matches_predict_for_any_bag_size(mode, backbone, cspca_types, study, tmp_path):
    architecture = Architecture(mil_mode=mode, backbone=backbone, trans_blocks=1)
    manifest = write_random_model(tmp_path, study.metadata.recipe, architecture, cspca_types)
    onnx_path = tmp_path / "out" / "model.onnx"
    assert CliRunner().invoke(app, ["export", str(tmp_path), "-o", str(onnx_path)]).exit_code == 0
    assert list(onnx_path.parent.iterdir()) == [onnx_path]
    assert b"prostate_mil/" not in onnx_path.read_bytes(), "the file contains local source paths"

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_path, options)
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["caveat"] == manifest.caveat
    assert json.loads(metadata["bags"])["tile_size"] == 32
    output_names = [output.name for output in session.get_outputs()]
    cpu, rng = torch.device("cpu"), np.random.default_rng(0)
    networks = [load_networks(architecture, tmp_path, member, cpu) for member in manifest.members]
    for batch_size, patch_count in ((1, 7), (3, 2)):
        settings = BagSettings(tile_size=32, tile_count=patch_count)
        bags = [sample_bag(PatchSource.from_study(study), settings, rng) for _ in range(batch_size)]
        patches = np.stack([bag.patches for bag in bags])
        expected = [compute_expected_outputs(bag, study, manifest, networks) for bag in bags]
        assert output_names == list(expected[0])
        for name, values in zip(output_names, session.run(None, {"patches": patches}), strict=True):
            error = abs(values - [scores[name] for scores in expected]).max()
            print(f"{mode}, {patch_count} patches: {name} differs by {error:.1e}")
            assert error < 1e-4


def test_export_does_not_overwrite_existing_file(model, tmp_path):
    (tmp_path / "model.onnx").write_text("previous content")
    with pytest.raises(InputError, match="exists"):
        export(model, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_text() == "previous content"


def test_export_reports_missing_onnx_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install onnx onnxscript"):
        export(tmp_path, tmp_path / "model.onnx")
