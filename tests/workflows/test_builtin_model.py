"""The built-in model. It was trained on these patients, so they test plumbing, not accuracy."""

import highdicom as hd
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from prostate_mil import Model
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.inference.detection import DetectorInput
from prostate_mil.model_store.builtin import BUILTIN_MODEL_DIRECTORY
from prostate_mil.networks.detector import SIZE_MULTIPLE, STEM_KEY
from prostate_mil.patches.bag import cut
from prostate_mil.preprocessing.study import prepare_study
from prostate_mil.workflows.export import export
from prostate_mil.workflows.train import train
from tests.support import invoke_cli, read_csv_rows

CANCER_PATIENT = "ProstateX-0000"


@pytest.fixture(scope="module")
def study_directory(real_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("results")
    source = real_data / "prostatex" / "dicom" / CANCER_PATIENT
    result = invoke_cli("predict", source, "-o", output, "--dicom")
    assert result.exit_code == 0, result.output
    (path,) = output.glob("*/result.json")
    return path.parent


def test_builtin_model_is_small_and_holds_no_clinical_values():
    assert sum(path.stat().st_size for path in BUILTIN_MODEL_DIRECTORY.iterdir()) < 30e6
    columns = list(read_csv_rows(BUILTIN_MODEL_DIRECTORY / "splits.csv")[0])
    assert columns == ["study_id", "patient_id", "table_patient_id", "t2_digest"]


def test_predict_without_model_outlines_cancer_and_states_limits(study_directory, real_data):
    (row,) = read_csv_rows(study_directory.parent / "results.csv")
    assert row["seen_in_training"] == "true"
    assert float(row["cspca_risk"]) > float(row["cspca_threshold"])
    assert "one hospital" in row["model_caveat"]
    detection = read_volume(study_directory / "detection.nii.gz").array
    (mask_path,) = (real_data / "prostatex" / "lesions").glob(f"{CANCER_PATIENT}*")
    is_cancer, is_first = read_mask(mask_path).array > 0, detection == detection.max()
    assert np.sum(is_cancer & is_first) / np.sum(is_cancer | is_first) > 0.1


def test_dicom_segment_equals_first_lesion(study_directory):
    detection = read_volume(study_directory / "detection.nii.gz").array
    segmentation = hd.seg.segread(study_directory / "dicom" / "segmentation.dcm")
    numbers = segmentation.get_segment_numbers(segment_label="Lesion 1")
    segment = segmentation.get_volume(segment_numbers=numbers).array
    assert segment.sum() == pytest.approx(np.sum(detection == detection.max()), rel=0.02)


def test_exported_graphs_reproduce_prediction(phantom, tmp_path):
    model = Model(precision="float32")
    prediction = model(phantom.study, mask=phantom.zones)
    export("builtin", tmp_path / "m.onnx")

    prepared = prepare_study(phantom.study, model.manifest.recipe, phantom.zones)
    detector_input = DetectorInput.from_study(prepared)
    shape = detector_input.channels.shape[1:]
    padding = [(0, -size % step) for size, step in zip(shape, SIZE_MULTIPLE, strict=True)]
    image = np.pad(detector_input.channels, [(0, 0), *padding])
    session = onnxruntime.InferenceSession(tmp_path / "m.detector.onnx")
    logits = session.run(None, {"image": image})[0][:, : shape[0], : shape[1], : shape[2]]
    logits = np.where(detector_input.study.region.array > 0, logits, -np.inf)
    risks = [
        member.compute_risk(detector_input.compute_peak_logit(values), prediction.result.gland_ml)
        for member, values in zip(model.manifest.members, logits, strict=True)
    ]
    assert np.mean(risks) == pytest.approx(prediction.result.cspca_risk, abs=1e-4)

    covering, patch_shape = prediction.covering, model.manifest.bags.patch_shape
    bags = cut(prediction.study.voxels, covering.corners, patch_shape)[covering.bags]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (probabilities,) = session.run(["pirads_probabilities"], {"patches": bags})
    assert probabilities[:, 0].mean() == pytest.approx(prediction.result.p_pirads_2, abs=1e-4)


def test_fine_tuning_builtin_adds_dwi_channel(cohort, phantoms, tmp_path):
    manifest = train(
        cohort, phantoms / "labels.csv", tmp_path, start_from="builtin", epochs=1, folds=2
    )
    assert manifest.recipe.modalities == ("t2", "dwi", "adc")
    assert "starting from a model of 150 studies" in manifest.caveat
    parent = load_file(BUILTIN_MODEL_DIRECTORY / "detector-0.safetensors")[STEM_KEY]
    tuned = load_file(tmp_path / "detector-0.safetensors")[STEM_KEY]
    assert np.delete(tuned, 1, axis=1) == pytest.approx(parent, abs=0.01)
    assert 0 < abs(tuned[:, 1]).max() < 0.01


def test_predict_without_model_keeps_results_of_other_model(cohort, model, tmp_path):
    assert (
        invoke_cli("predict", cohort, "--model", model, "-o", tmp_path, "--shard", "1/12").exit_code
        == 0
    )
    result = invoke_cli("predict", cohort, "-o", tmp_path)
    assert (result.exit_code, "results of another model" in result.output) == (2, True)
