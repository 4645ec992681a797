import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import picai_eval
import pytest

from prostate_mil.errors import InputError
from prostate_mil.evaluation.lesions.batch import compare_files
from prostate_mil.image.io import read_mask
from prostate_mil.reports import evaluation
from prostate_mil.workflows.evaluate import evaluate
from tests.evaluation.detection_maps import (
    ALTERATIONS,
    GRID,
    draw_boxes,
    write_altered_maps,
    write_map,
    write_mask,
)
from tests.support import invoke_cli

STUDY_COUNT = 30
LESION = np.s_[2:4, 10:20, 10:20]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Masks in which every second study has lesions, and the maps of two models."""
    directory = tmp_path_factory.mktemp("lesions")
    paths = [directory / "masks" / f"case-{index:02}.nii.gz" for index in range(STUDY_COUNT)]
    for index, path in enumerate(paths):
        boxes = [(LESION, 1), (np.s_[4:6, 24:32, 24:32], 2)][: index % 2 * (1 + index % 3)]
        write_mask(draw_boxes(*boxes), GRID, path)
    write_altered_maps(paths, directory / "first", seed=0)
    write_altered_maps(paths, directory / "second", seed=1)
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "study")


@pytest.fixture
def run_evaluate(directory, monkeypatch):
    monkeypatch.setattr(evaluation, "draw_charts", lambda _: [])

    def run_with_tables(*names):
        tables = [directory / name for name in names or ["first/results.csv"]]
        labels, masks = directory / "first/labels.csv", directory / "masks"
        return evaluate(tables, labels, directory / "out", lesion_masks=masks, resamples=200)

    return run_with_tables


def evaluate_with_picai(results_directory, mask_paths):
    study_ids = [path.name.removesuffix(".nii.gz") for path in mask_paths]
    maps = [results_directory / study_id / "detection.nii.gz" for study_id in study_ids]
    return picai_eval.evaluate(maps, mask_paths, num_parallel_calls=1)


def test_evaluate_lesion_metrics_equal_picai_eval_on_altered_real_masks(real_data, tmp_path):
    masks = real_data / "prostatex-cohort/lesions"
    mask_paths = sorted(masks.glob("*.nii.gz"))
    alteration_counts = write_altered_maps(mask_paths, tmp_path)
    assert min(alteration_counts[name] for name in (*ALTERATIONS, "merged", "extra")) >= 2
    evaluate(tmp_path / "results.csv", tmp_path / "labels.csv", tmp_path, lesion_masks=masks)
    lesions = json.loads((tmp_path / "metrics.json").read_text())["lesions"]
    reference = evaluate_with_picai(tmp_path, mask_paths)
    expected = {
        "average_precision": reference.AP,
        "sensitivity_at_0_5_fp": reference.lesion_TPR_at_FPR(0.5),
        "sensitivity_at_1_fp": reference.lesion_TPR_at_FPR(1),
        "auroc": reference.auroc,
        "picai_score": reference.score,
    }
    for name, value in expected.items():
        assert list(lesions[name]) == ["value", "low", "high", "n"]
        assert lesions[name]["value"] == pytest.approx(value, abs=1e-7)
        assert lesions[name]["low"] < value < lesions[name]["high"]
        assert lesions[name]["n"] == 150
    assert lesions["counts"]["lesions"] == reference.num_lesions
    # picai_eval appends a point at infinitely many false positives.
    froc = lesions["froc"]
    np.testing.assert_array_equal(froc["thresholds"], reference.thresholds[:-1])
    np.testing.assert_allclose(froc["sensitivity"], reference.lesion_TPR[:-1], 1e-6)
    np.testing.assert_allclose(froc["false_positives_per_study"], reference.lesion_FPR[:-1], 1e-6)


def test_evaluate_counts_and_names_missing_and_invalid_files(run_evaluate, directory, caplog):
    for name in ("case-00", "case-01", "case-04"):
        (directory / f"masks/{name}.nii.gz").unlink()
    for name in ("case-03", "case-04"):
        shutil.rmtree(directory / "first" / name)
    (directory / "first/case-05/detection.nii.gz").write_bytes(b"corrupt")
    result = run_evaluate()
    counts = result.lesions.counts
    assert (counts.missing_mask, counts.missing_map, counts.invalid) == (3, 2, 1)
    assert (counts.studies, result.lesions.average_precision.n, result.cspca.auroc.n) == (
        25,
        25,
        30,
    )
    complete = [directory / f"masks/case-{index:02}.nii.gz" for index in (2, *range(6, 30))]
    expected = evaluate_with_picai(directory / "first", complete)
    assert result.lesions.picai_score.value == pytest.approx(expected.score)

    assert "no lesion mask for case-00, case-01, case-04." in caplog.text
    assert "no detection map for case-03, case-04." in caplog.text
    assert "case-05 (detection.nii.gz cannot be read" in caplog.text
    assert "3 without a lesion mask, 2 without a detection map, 1 with an" in result.summary()
    studies = pd.read_csv(directory / "out/studies.csv", index_col="study_id")
    assert studies.lesion_status[studies.lesions.isna()].to_dict() == {
        "case-00": "missing_mask",
        "case-01": "missing_mask",
        "case-03": "missing_map",
        "case-04": "missing_mask_and_map",
        "case-05": "invalid",
    }
    assert studies.lesions_detected.sum() == counts.detected
    for name in ("metrics.json", "evaluation.html"):
        assert "case-0" not in (directory / "out" / name).read_text(encoding="utf-8")


def test_evaluate_aligns_masks_on_another_grid(run_evaluate, directory):
    expected = run_evaluate().lesions
    for path in list((directory / "masks").iterdir()):
        fine = read_mask(path).array.repeat(3, axis=2)[:, 5:]
        grid = GRID.crop_to_shape((0, 5, 0), (8, 35, 40)).resize_to_shape(fine.shape)
        path.unlink()
        write_mask(fine, grid, path.with_name(path.name.replace(".nii.gz", "_label.mha")))
    lesions = run_evaluate().lesions
    assert lesions.counts.resampled == STUDY_COUNT // 2
    assert lesions.model_dump(exclude={"counts"}) == expected.model_dump(exclude={"counts"})


@pytest.mark.parametrize(
    "pattern", ["held-out/{}/detection.nii.gz", "{}_detection_map.nii.gz", "{}-detection.nii.gz"]
)
def test_evaluate_finds_held_out_and_flat_maps(run_evaluate, directory, pattern):
    expected = run_evaluate().lesions
    for path in list(directory.glob("first/*/detection.nii.gz")):
        target = directory / "model" / pattern.format(path.parent.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    rows = pd.read_csv(directory / "first/results.csv").assign(seen_in_training=False)
    training_row = pd.DataFrame({"study_id": ["trained"], "seen_in_training": [True]})
    pd.concat([rows, training_row]).to_csv(directory / "model/splits.csv", index=False)
    assert run_evaluate("model/splits.csv").lesions == expected


def test_evaluate_rejects_two_maps_of_one_study(run_evaluate, directory):
    write_map(draw_boxes(), GRID, directory / "first/case-07_detection_map.mha")
    with pytest.raises(InputError, match="are detection maps of case-07"):
        run_evaluate()


def test_evaluate_rejects_table_without_maps_unless_compared(run_evaluate, directory):
    shutil.copy(directory / "second/results.csv", directory / "scores.csv")
    with pytest.raises(InputError, match=r"30 without a detection map.*detection\.nii\.gz"):
        run_evaluate("scores.csv")
    assert not (directory / "out").exists()
    result = run_evaluate("scores.csv", "first/results.csv")
    assert result.lesions.average_precision.value is None
    assert [table.lesion_counts.studies for table in result.comparison.tables] == [0, 30]
    assert "lesions.picai_score" in result.comparison.tables[1].metrics
    assert all(pair.metric.startswith("cspca") for pair in result.comparison.differences)


def test_evaluate_notes_masks_that_contradict_labels(run_evaluate, directory):
    write_mask(draw_boxes(), GRID, directory / "masks/case-01.nii.gz")
    assert "contradicts their csPCa label: 1." in run_evaluate().summary()
    studies = pd.read_csv(directory / "out/studies.csv", index_col="study_id")
    assert "mask_contradicts_label" in studies.errors["case-01"]


def test_evaluate_compares_lesion_metrics_on_common_maps(run_evaluate, directory):
    shutil.rmtree(directory / "second/case-29")
    comparison = run_evaluate("first/results.csv", "second/results.csv").comparison
    mask_paths = sorted((directory / "masks").iterdir())[:-1]
    first, second = (evaluate_with_picai(directory / n, mask_paths) for n in ("first", "second"))
    differences = {pair.metric: pair.difference for pair in comparison.differences}
    assert differences["lesions.average_precision"].value == pytest.approx(first.AP - second.AP)
    assert (differences["lesions.picai_score"].n, differences["cspca.auroc"].n) == (29, 30)


def test_evaluate_command_writes_every_plot(directory, monkeypatch):
    monkeypatch.chdir(directory)
    outcome = invoke_cli(
        *("evaluate", "first/results.csv", "second/results.csv", "--labels", "first/labels.csv"),
        *("--lesion-masks", "masks", "--group-by", "cspca", "-o", "out", "--workers", 2),
    )
    assert outcome.exit_code == 0, outcome.output
    assert "PI-CAI score, first/results.csv minus second/results.csv: " in outcome.output
    names = ["roc", "calibration", "decision-curve", "froc", "lesion-precision-recall"]
    names += ["comparison-roc", "comparison-froc", "comparison-differences"]
    expected = {f"{name}.{suffix}" for name in names for suffix in ("pdf", "png")}
    assert {path.name for path in (directory / "out/plots").iterdir()} == expected
    assert (directory / "out/evaluation.html").read_text("utf-8").count("<img") == len(names)


def test_compare_files_retains_no_voxels(template_directory):
    pair = (
        template_directory / "first/case-01/detection.nii.gz",
        template_directory / "masks/case-01.nii.gz",
    )

    def measure_peak_bytes(study_count):
        tracemalloc.start()
        try:
            outcomes = compare_files([pair] * study_count, workers=2)
            assert {outcome.status for outcome in outcomes} == {"scored"}
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The two images of one study take 64,000 bytes.
    baseline = measure_peak_bytes(20)
    assert (measure_peak_bytes(200) - baseline) / 180 < 4_000
