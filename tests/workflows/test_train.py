import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from prostate_mil import Model
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import InputError, StudyError
from prostate_mil.model_store.training_registry import TrainingRegistry
from prostate_mil.training import calibration
from prostate_mil.workflows.evaluate import evaluate
from prostate_mil.workflows.predict import predict
from prostate_mil.workflows.train import train
from tests.support import TINY_SETTINGS, invoke_cli, read_csv_rows, start_cli_process, wait_until

CLI_WITHOUT_READERS = """
import sys
sys.modules.update(SimpleITK=None, pydicom=None, highdicom=None, sklearn=None)
sys.modules.update({"lightning.pytorch": None, "pytorch_lightning": None})
from prostate_mil.cli.app import app
app()
"""


@pytest.fixture
def build_arguments(cohort, phantoms, tmp_path):
    def build_train_arguments(output="model", **settings):
        config = tmp_path / f"{output}.yaml"
        config.write_text(yaml.safe_dump(TINY_SETTINGS | settings))
        return [
            "train",
            cohort,
            "--labels",
            phantoms / "labels.csv",
            "-o",
            tmp_path / output,
            "--config",
            config,
        ]

    return build_train_arguments


def test_train_writes_no_pickle_and_patient_ids_only_to_splits_csv(model):
    files = {path.name for path in model.iterdir() if path.is_file()}
    weights = {"pirads-0.safetensors", "cspca-0.safetensors"}
    assert files == {
        "model.json",
        "model-card.md",
        "splits.csv",
        "curves.csv",
        "curves.png",
        *weights,
    }
    rows = read_csv_rows(model / "splits.csv")
    assert sorted(row["split"] for row in rows) == ["test"] * 2 + ["train"] * 8 + ["validation"] * 2
    assert all(bool(row["cspca_risk"]) == (row["split"] == "test") for row in rows)
    public_text = (model / "model.json").read_text() + (model / "model-card.md").read_text()
    assert not any(row["patient_id"] in public_text for row in rows)
    assert "csPCa AUROC: not validated" in public_text


@pytest.mark.skipif(os.name != "posix", reason="sends signals to process groups")
def test_train_resumes_exactly_after_kill_in_each_stage(build_arguments, tmp_path):
    settings = {"epochs": 3, "mil_mode": "att_trans", "trans_blocks": 1, "trans_dropout": 0.1}
    settings["stage2_batch_size"] = 1  # Makes stage 2 last long enough to be killed.
    assert invoke_cli(*build_arguments("uninterrupted", **settings)).exit_code == 0
    for stage in (1, 2):
        process = start_cli_process(*build_arguments("killed", **settings))
        checkpoint = tmp_path / "killed" / "in-progress" / f"member-0-stage-{stage}" / "last.ckpt"
        wait_until(checkpoint.exists, process)
        os.killpg(process.pid, signal.SIGKILL)
        assert ("resuming after epoch" in process.communicate()[1]) == (stage == 2)
    changed = invoke_cli(*build_arguments("killed", **settings), "--epochs", 4)
    assert (changed.exit_code, "differs in epochs" in changed.output) == (2, True)
    assert "resuming after epoch" in invoke_cli(*build_arguments("killed", **settings)).output
    for name in ("pirads-0.safetensors", "cspca-0.safetensors", "curves.csv", "splits.csv"):
        assert (tmp_path / "killed" / name).read_bytes() == (
            tmp_path / "uninterrupted" / name
        ).read_bytes()
    assert not (tmp_path / "killed" / "in-progress").exists()


@pytest.mark.skipif(os.name != "posix", reason="sends signals to process groups")
def test_train_exits_with_130_on_sigint(build_arguments, tmp_path):
    process = start_cli_process(*build_arguments(epochs=50, patience=50, workers=1))
    wait_until((tmp_path / "model/in-progress/member-0-stage-1/last.ckpt").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 130, stderr
    assert "Interrupted" in stderr


def test_train_explains_how_to_restart_version_1_run(build_arguments, tmp_path):
    work_directory = tmp_path / "model" / "in-progress"
    (work_directory / "member-0-stage-2").mkdir(parents=True)
    torch.save({"state_dict": {}}, work_directory / "member-0-stage-2" / "last.ckpt")
    (work_directory / "plan.json").write_text(json.dumps({"fingerprint": "0", "settings": {}}))
    (tmp_path / "model" / "pirads-0.safetensors").touch()
    result = invoke_cli(*build_arguments())
    assert result.exit_code == 2
    assert "another version" in result.output
    assert "delete in-progress/, pirads-0.safetensors" in result.output


def test_train_runs_ddp_without_simpleitk_and_pydicom(build_arguments, tmp_path):
    (tmp_path / "run.py").write_text(CLI_WITHOUT_READERS)
    arguments = build_arguments(devices=2, device="cpu", validation_fraction=0.3, epochs=1)
    subprocess.run([sys.executable, tmp_path / "run.py", *arguments], check=True, timeout=300)
    validation = [
        row
        for row in read_csv_rows(tmp_path / "model" / "splits.csv")
        if row["split"] == "validation"
    ]
    # An odd count, so padding the two shards to equal length would give 4.
    assert len(validation) == 3
    assert [
        row["validation_studies"] for row in read_csv_rows(tmp_path / "model" / "curves.csv")
    ] == [
        "3",
        "3",
    ]


def test_train_with_folds_gives_ensemble_and_out_of_fold_predictions(cohort, phantoms, tmp_path):
    labels = phantoms / "labels.csv"
    manifest = train(
        cohort,
        labels,
        tmp_path / "model",
        **TINY_SETTINGS | {"epochs": 1, "ordinal": True},
        folds=2,
    )
    assert len({member.pirads_weights.sha256 for member in manifest.members}) == 2
    rows = read_csv_rows(tmp_path / "model" / "splits.csv")
    assert {(row["fold"], row["seen_in_training"]) for row in rows} == {
        ("0", "false"),
        ("1", "false"),
    }
    assert not any(row["fold"] in row["validation_for_folds"] for row in rows)
    assert (
        evaluate(tmp_path / "model" / "splits.csv", labels, tmp_path / "evaluation").cspca.auroc.n
        == 12
    )
    (result,) = predict(cohort, tmp_path / "model", tmp_path / "results", shard="1/12", pages=False)
    assert (result.provenance.members, result.seen_in_training) == (2, True)

    (tmp_path / "model" / "splits.csv").unlink()
    options = {"start_from": tmp_path / "model", "stage2_only": True, "epochs": 1}
    child = train(cohort, labels, tmp_path / "child", **options)
    assert [member.pirads_weights for member in child.members] == [
        member.pirads_weights for member in manifest.members
    ]
    assert child.trained_on.may_include_held_out
    scored = [row for row in read_csv_rows(tmp_path / "child" / "splits.csv") if row["pirads"]]
    assert [row["seen_in_training"] for row in scored] == ["", ""]
    unknown_study = StudyInfo(study_id="new", patient_id="new")
    assert TrainingRegistry(tmp_path / "child").has_seen(unknown_study, ClinicalRecord()) is None
    assert (
        evaluate(tmp_path / "child" / "splits.csv", labels, tmp_path / "again").counts.scored == 2
    )


def test_training_registry_matches_patient_id_or_t2_digest(model, prepared):
    registry, rows = TrainingRegistry(model), read_csv_rows(model / "splits.csv")
    training_row = next(row for row in rows if row["split"] == "train")
    unknown_study = StudyInfo(study_id="new", patient_id="new")
    assert registry.has_seen(unknown_study, ClinicalRecord()) is False
    assert registry.has_seen(
        unknown_study, ClinicalRecord(patient_id=training_row["patient_id"] + ".0")
    )
    assert registry.has_seen(unknown_study, ClinicalRecord(), training_row["t2_digest"])
    assert prepared.metadata.t2_digest in [row["t2_digest"] for row in rows]


def test_train_runs_stage_2_only_on_rank_zero(model, cohort, phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    options = {"start_from": model, "stage2_only": True, "devices": 2}
    assert train(cohort, phantoms / "labels.csv", tmp_path, **options) is None
    assert not list(tmp_path.iterdir())


def test_train_accepts_new_settings_if_previous_run_saved_nothing(build_arguments):
    arguments = build_arguments(backbone="resnet10", pretrained=True, epochs=1)
    assert "--no-pretrained" in invoke_cli(*arguments).output
    arguments = build_arguments(tile_count=2, epochs=1)
    assert invoke_cli(*arguments, "--column", "cspca=").exit_code == 0


@pytest.mark.parametrize("mode", ["mean", "max", "att_trans_pyramid"])
def test_train_runs_the_stages_that_mil_mode_supports(build_arguments, cohort, tmp_path, mode):
    result = invoke_cli(
        *build_arguments(mil_mode=mode, trans_blocks=1, use_heatmap=mode != "max"), "--epochs", 1
    )
    (scored,) = predict(cohort, tmp_path / "model", tmp_path / "results", shard="1/12", pages=False)
    assert scored.findings
    assert (
        (scored.cspca_risk is None)
        == ("will have no csPCa risk" in result.output)
        == (mode in ("mean", "max"))
    )


def test_train_stops_early_and_selects_best_epoch_after_warmup(
    cohort, phantoms, tmp_path, monkeypatch
):
    validation_losses = iter([0.1, 0.9, 0.5, 0.6, 0.7, 0.2])
    weights = []

    def iter_validation_losses(stage, *_):
        weights.append(stage.network.myfc.weight.clone())
        return [torch.tensor(next(validation_losses))]

    monkeypatch.setattr(
        "prostate_mil.training.pirads_stage.PiradsStage.iter_validation_losses",
        iter_validation_losses,
    )
    settings = TINY_SETTINGS | {"epochs": 9, "patience": 2, "tile_count": 2, "batch_size": 8}
    train(cohort, phantoms / "labels.csv", tmp_path, columns={"cspca": ""}, **settings)
    assert [row["kept"] for row in read_csv_rows(tmp_path / "curves.csv")] == [
        "False",
        "False",
        "True",
        "False",
        "False",
    ]
    assert torch.equal(load_file(tmp_path / "pirads-0.safetensors")["myfc.weight"], weights[2])


def test_train_stage2_only_keeps_pirads_weights_and_excludes_parent_patients(
    model, cohort, phantoms, tmp_path
):
    options = {
        "start_from": model,
        "stage2_only": True,
        "epochs": 1,
        "seed": 5,
        "test_fraction": 0.5,
    }
    manifest = train(cohort, phantoms / "labels.csv", tmp_path, columns={"pirads": ""}, **options)
    assert (
        manifest.members[0].pirads_weights.sha256
        == json.loads((model / "model.json").read_text())["members"][0]["grader"]["sha256"]
    )
    unseen = {
        row["study_id"] for row in read_csv_rows(model / "splits.csv") if row["split"] == "test"
    }
    rows = read_csv_rows(tmp_path / "splits.csv")
    assert {row["study_id"] for row in rows if row["cspca_risk"]} <= unseen
    assert "inherited" in {row["split"] for row in rows}


def test_train_initializes_from_parent_weights(model, cohort, phantoms, tmp_path):
    train(
        cohort,
        phantoms / "labels.csv",
        tmp_path,
        start_from=model,
        epochs=1,
        seed=1,
        columns={"cspca": ""},
    )
    before, after = (
        load_file(directory / "pirads-0.safetensors")["net.conv1.weight"]
        for directory in (model, tmp_path)
    )
    assert 0 < (after - before).abs().max() < 0.001


def test_train_never_overwrites_finished_model(model, cohort, phantoms):
    before = (model / "model.json").read_bytes()
    settings = TINY_SETTINGS | {"tile_size": 64, "epochs": 1}
    assert train(cohort, phantoms / "labels.csv", model, **settings).members
    with pytest.raises(InputError, match="holds a finished model"):
        train(cohort, phantoms / "labels.csv", model, **settings, seed=1)
    assert (model / "model.json").read_bytes() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "epoch: no such key"),
        ({"mil_mode": "median"}, "mil_mode: Input should be"),
        ({"tile_size": 96}, "do not fit this cohort"),
        ({"stage2_only": True}, "needs a model to start from"),
    ],
)
def test_train_rejects_invalid_settings_before_writing(
    build_arguments, tmp_path, settings, message
):
    result = invoke_cli(*build_arguments(**settings))
    assert (result.exit_code, message in result.output) == (2, True)
    assert not (tmp_path / "model").exists()


def test_train_rejects_corrupt_study_before_training(cohort, phantoms, tmp_path):
    copy = shutil.copytree(cohort, tmp_path / "cohort")
    path = copy / "10000501" / "arrays.safetensors"
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(StudyError, match=r"10000501.* is corrupt"):
        train(copy, phantoms / "labels.csv", tmp_path / "model", **TINY_SETTINGS)
    assert not list((tmp_path / "model").rglob("*.safetensors"))


def test_train_clinical_risk_requires_psa_and_increases_with_it(
    cohort, phantoms, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "MIN_CLINICAL_CLASS_COUNT", 2)
    names = [row["study_id"] for row in read_csv_rows(phantoms / "labels.csv")]
    lines = [f"{name},3,{index % 2},{(2, 40)[index % 2]},60" for index, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("\n".join(["study_id,pirads,cspca,psa,age", *lines]))
    settings = TINY_SETTINGS | {"epochs": 1, "test_fraction": 0, "validation_fraction": 0.5}
    train(cohort, tmp_path / "labels.csv", tmp_path / "model", **settings, clinical=True)
    model, name = Model(tmp_path / "model"), "100000_10000001"
    for path in phantoms.glob(f"images/{name}*"):
        shutil.copy(path, tmp_path)
    risks = [
        model(
            tmp_path, mask=phantoms / f"masks/{name}.nii.gz", psa=psa, age=60
        ).result.cspca_risk_clinical
        for psa in (None, 2, 40)
    ]
    assert risks[0] is None
    assert risks[1] < 0.5 < risks[2]
