import json
import os
import shutil
import signal
from dataclasses import replace

import pytest
from scipy.ndimage import distance_transform_edt

from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.errors import InputError
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.inference.predictor import Predictor
from prostate_mil.inference.result import Result
from prostate_mil.model_store.manifest import Manifest, TrainingDataSummary
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.prepare import prepare
from tests.support import invoke_cli, read_csv_rows, start_cli_process, wait_until


@pytest.fixture(scope="module")
def results(cohort, model, phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    result = invoke_cli(
        "predict", cohort, "--model", model, "-o", directory, "--clinical", phantoms / "labels.csv"
    )
    assert result.exit_code == 0
    assert "simulated phantoms" in result.output
    return directory


def get_scores(result):
    return result.model_dump(exclude={"provenance", "psa", "psa_density"})


def read_result(results, study_id):
    return Result.model_validate_json((results / study_id / "result.json").read_text())


def test_predict_writes_complete_rows(results, model, phantoms):
    rows = read_csv_rows(results / "results.csv")
    splits = {row["study_id"]: row for row in read_csv_rows(model / "splits.csv")}
    for row, labels in zip(rows, read_csv_rows(phantoms / "labels.csv"), strict=True):
        probabilities = {grade: float(row[f"p_pirads_{grade}"]) for grade in "2345"}
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
        assert row["pirads"] == max(probabilities, key=probabilities.get)
        assert (
            0
            <= float(row["cspca_risk_low"])
            <= float(row["cspca_risk"])
            <= float(row["cspca_risk_high"])
            <= 1
        )
        assert float(row["psa_density"]) == pytest.approx(
            float(labels["psa"]) / float(row["gland_ml"]), abs=1e-5
        )
        assert row["seen_in_training"] == splits[row["study_id"]]["seen_in_training"]
        assert splits[row["study_id"]]["cspca_risk"] in ("", row["cspca_risk"])
        assert "phantoms" in row["model_caveat"]


def test_predict_writes_maps_on_source_t2_inside_analyzed_region(results, phantoms):
    t2 = read_volume(phantoms / "images" / "100000_10000001_t2w.nii.gz")
    gland = read_mask(results / "10000001" / "gland.nii.gz")
    distance_mm = distance_transform_edt(gland.array == 0, gland.grid.spacing_mm)
    for name in ("heatmap", "attention"):
        volume = read_volume(results / "10000001" / f"{name}.nii.gz")
        assert volume.grid.matches(t2.grid)
        assert 0.8 < volume.array.max() <= 1
        assert 3 <= distance_mm[volume.array > 0].max() < 5.5  # The margin is 4 mm.
    assert (
        len(
            json.loads((results / "10000001" / "result.json").read_text())["findings"][0][
                "position_lps_mm"
            ]
        )
        == 3
    )


@pytest.mark.parametrize("index", [1, 7])
def test_predict_gives_same_scores_from_scans_and_cohort(results, model, phantoms, tmp_path, index):
    (alone,) = predict(
        phantoms / "images", model, tmp_path, masks=phantoms / "masks", shard=f"{index}/12"
    )
    assert get_scores(alone) == get_scores(read_result(results, alone.study_id))


def test_predict_rescores_only_when_model_changes(cohort, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "splits.csv").unlink()
    manifest = json.loads((other / "model.json").read_text())
    manifest["members"][0]["calibration"] = {"weights": [0], "intercept": 0}
    (other / "model.json").write_text(json.dumps(manifest))
    times = []
    for directory, shard in [(model, "2/12"), (model, "1/12"), (model, "1/12"), (other, "1/12")]:
        (result,) = predict(cohort, directory, tmp_path / "results", shard=shard, pages=False)
        times.append((tmp_path / "results" / result.study_id / "result.json").stat().st_mtime_ns)
    assert times[1] == times[2] != times[3]
    assert (result.cspca_risk, result.seen_in_training) == (0.5, None)
    assert [row["study_id"] for row in read_csv_rows(tmp_path / "results" / "results.csv")] == [
        result.study_id
    ]


def test_predict_gives_reason_and_no_score_on_failure(model, phantoms, tmp_path):
    (tmp_path / "masks").mkdir()
    shutil.copy(phantoms / "lesions" / "100000_10000001.nii.gz", tmp_path / "masks")
    options = ("--masks", tmp_path / "masks", "--shard", "1/12")
    assert (
        invoke_cli(
            "predict", phantoms / "images", "--model", model, "-o", tmp_path / "out", *options
        ).exit_code
        == 1
    )
    (row,) = read_csv_rows(tmp_path / "out" / "results.csv")
    assert (row["status"], row["pirads"], row["cspca_risk"]) == ("failed", "", "")
    assert "plausible prostate" in row["reason"]


def test_predict_rejects_cohort_of_other_recipe(cohort, model, tmp_path):
    Cohort.create(tmp_path, Cohort.open(cohort).recipe.model_copy(update={"spacing_mm": (3, 1, 1)}))
    result = invoke_cli("predict", tmp_path, "--model", model, "-o", tmp_path / "results")
    assert (result.exit_code, "another recipe" in result.output) == (2, True)


@pytest.mark.parametrize(("b_value", "warns"), [(1500, False), (2000, True), (None, False)])
def test_predictor_warns_of_b_value_unlike_training(model, prepared, b_value, warns):
    trained_on = TrainingDataSummary(description="studies", b_values=(1000, 1400))
    update = {"trained_on": trained_on, "recipe": prepared.metadata.recipe}
    manifest = Manifest.read(model).model_copy(update=update)
    info = prepared.metadata.info.model_copy(update={"b_value": b_value})
    study = replace(prepared, metadata=prepared.metadata.model_copy(update={"info": info}))
    result = Predictor(model, manifest, DeviceConfig.select())(study, ClinicalRecord()).result
    assert (
        any("unlike the model's training data" in warning for warning in result.warnings) == warns
    )


def copy_as_case1(phantoms, name, directory):
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
        for path in (phantoms / part).glob(f"{name}*"):
            shutil.copy(path, directory / part / path.name.replace(name, "case1"))
    return directory


def test_predict_keeps_score_of_study_that_fails_in_cohort(model, phantoms, tmp_path):
    root = copy_as_case1(phantoms, "100000_10000001", tmp_path)
    prepare(root / "images", root / "cohort", masks=root / "masks")
    predict(root / "cohort", model, root / "out", pages=False)
    (root / "images" / "case1_adc.nii.gz").write_bytes(b"")
    prepare(root / "images", root / "cohort", masks=root / "masks", overwrite=True)
    for overwrite, status in ((False, "ok"), (True, "failed")):
        (result,) = predict(root / "cohort", model, root / "out", overwrite=overwrite)
        assert result.status == "failed"
        assert [row["status"] for row in read_csv_rows(root / "out" / "results.csv")] == [status]


@pytest.mark.skipif(os.name != "posix", reason="sends signals to process groups")
def test_predict_resumes_after_kill(results, cohort, model, tmp_path):
    arguments = ("predict", cohort, "--model", model, "-o", tmp_path, "--shard", "1/2")
    killed = start_cli_process(*arguments)
    wait_until(lambda: any(tmp_path.glob("1*")) and any(tmp_path.glob(".partial-*/*.gz")), killed)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("1*/*")}
    assert len(written) == 6 * len(list(tmp_path.glob("1*"))) < 6 * 6
    assert invoke_cli(*arguments).exit_code == 0
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert not any(tmp_path.glob(".partial*"))
    names = [row["study_id"] for row in read_csv_rows(tmp_path / "results.csv")]
    assert len(names) == 6
    assert all(
        get_scores(read_result(tmp_path, name)) == get_scores(read_result(results, name))
        for name in names
    )


def test_predict_imports_no_unused_heavy_library(cohort, model, tmp_path):
    arguments = ("predict", cohort, "--model", model, "-o", tmp_path, "--shard", "1/12")
    stderr = start_cli_process(
        *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    ).communicate()[1]
    imported = {line.split("|")[-1].strip() for line in stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"monai", "pandas", "matplotlib", "sklearn", "lightning", "torch._dynamo"}


def test_predict_omits_copied_and_corrupt_results(results, cohort, model, phantoms, tmp_path):
    for name in ("10000001", "copy", "corrupt"):
        shutil.copytree(results / "10000001", tmp_path / name)
    shutil.copy(results / "results.json", tmp_path)
    (tmp_path / "corrupt" / "result.json").write_text("")
    predict(cohort, model, tmp_path, shard="1/12", clinical=phantoms / "labels.csv")
    assert [row["study_id"] for row in read_csv_rows(tmp_path / "results.csv")] == ["10000001"]


def test_predict_keeps_dicom_and_accepts_other_t2_series(real_data, model, tmp_path):
    scans, out = real_data / "prostatex" / "dicom" / "ProstateX-0001", tmp_path / "out"
    (first,) = predict(scans, model, out, dicom=True)
    dicom = out / first.study_id / "dicom"
    (dicom / "report.dcm").unlink()
    predict(scans, model, out, dicom=True)
    (dicom / "mine.dcm").touch()
    assert predict(scans, model, out, pages=False) == [first]
    assert len(list(dicom.iterdir())) == 5

    (tmp_path / "series.csv").write_text(f"study_id,t2_series\n{first.study_id},6")
    copy = shutil.copytree(scans, tmp_path / "copy")
    with pytest.raises(InputError, match=r"mine\.dcm would be replaced"):
        predict(copy, model, out, series=tmp_path / "series.csv")
    (dicom / "mine.dcm").unlink()
    (corrected,) = predict(copy, model, out, series=tmp_path / "series.csv")
    assert corrected.provenance.t2_series == "6" != first.provenance.t2_series
