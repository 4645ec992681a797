import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from prostate_mil.errors import InputError
from prostate_mil.model_store.manifest import SIMULATION_CAVEAT
from prostate_mil.reports import evaluation
from prostate_mil.workflows.evaluate import evaluate

STUDY_COUNT = 200


@pytest.fixture
def tables():
    """Predictions and labels of 100 patients with two visits each."""
    generator = np.random.default_rng(0)
    ids = {
        "study_id": [f"s{i}" for i in range(STUDY_COUNT)],
        "patient_id": [f"p{i // 2}" for i in range(STUDY_COUNT)],
    }
    y_true = generator.random(STUDY_COUNT) < 0.35

    def draw_grades():
        return np.digitize(2 * y_true + generator.normal(size=STUDY_COUNT), [0, 1, 2]) + 2

    risk = 1 / (1 + np.exp(1 - 1.5 * y_true - generator.normal(size=STUDY_COUNT)))
    predictions = pd.DataFrame({**ids, "cspca_risk": risk, "pirads": draw_grades()})
    return predictions, pd.DataFrame({**ids, "cspca": y_true.astype(int), "pirads": draw_grades()})


@pytest.fixture
def run_evaluate(tmp_path):
    def run_with_tables(predictions, labels, charts=False, **options):
        predictions.to_csv(tmp_path / "results.csv", index=False)
        labels.to_csv(tmp_path / "labels.csv", index=False)
        with pytest.MonkeyPatch.context() as patch:
            if not charts:  # Drawing takes most of the time.
                patch.setattr(evaluation, "draw_charts", lambda _: [])
            paths = (tmp_path / name for name in ("results.csv", "labels.csv", "out"))
            return evaluate(*paths, **{"resamples": 200, **options})

    return run_with_tables


def read_report(tmp_path):
    return (tmp_path / "out/evaluation.html").read_text(encoding="utf-8")


def test_evaluate_scores_reported_pirads_on_marksheet(real_data, tmp_path):
    marksheet = real_data / "picai/marksheet.csv"
    evaluate(marksheet, str(marksheet), tmp_path, risk_column="lesion_PIRADS")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    auroc = metrics["cspca"]["auroc"]
    assert (round(auroc["value"], 3), auroc["n"]) == (0.860, 1500)
    assert 0.83 < auroc["low"] < auroc["value"] < auroc["high"] < 0.89
    assert metrics["counts"]["patients"] == 1476
    assert [site["site"] for site in metrics["sites"]] == ["PCNN", "RUMC", "ZGT"]


def test_evaluate_metrics_match_sklearn(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    result = run_evaluate(predictions, labels.sample(frac=1, random_state=0))
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    y_true, risk = labels.cspca, predictions.cspca_risk
    expected = {
        "auroc": sk.roc_auc_score(y_true, risk),
        "average_precision": sk.average_precision_score(y_true, risk),
        "brier": sk.brier_score_loss(y_true, risk),
        "sensitivity": sk.recall_score(y_true, risk >= 0.5),
        "specificity": sk.recall_score(1 - y_true, risk < 0.5),
        "ppv": sk.precision_score(y_true, risk >= 0.5),
        "npv": sk.precision_score(1 - y_true, risk < 0.5),
    }
    assert {name: metrics["cspca"][name]["value"] for name in expected} == pytest.approx(expected)
    grades = labels.pirads, predictions.pirads
    kappa = sk.cohen_kappa_score(*grades, weights="quadratic")
    assert metrics["pirads"]["qwk"]["value"] == pytest.approx(kappa)
    assert metrics["pirads"]["confusion"] == sk.confusion_matrix(*grades).tolist()
    np.testing.assert_allclose(
        np.transpose(
            [(group.observed.value, group.mean_risk) for group in result.cspca.calibration]
        ),
        calibration_curve(y_true, risk, n_bins=10, strategy="quantile"),
    )


def test_evaluate_excludes_and_counts_seen_failed_and_unlabeled_rows(
    run_evaluate, tables, tmp_path
):
    predictions, labels = tables
    predictions["seen_in_training"] = predictions.index < 20
    predictions["status"] = np.where(predictions.index.isin([20, 21]), "failed", "ok")
    predictions.loc[22, ["cspca_risk", "pirads"]] = np.nan
    labels.loc[23:25, ["cspca", "pirads"]] = np.nan
    result = run_evaluate(predictions, labels.drop(26))
    expected = sk.roc_auc_score(labels.cspca[27:], predictions.cspca_risk[27:])
    assert result.cspca.auroc.value == pytest.approx(expected)
    for text in (result.summary(), read_report(tmp_path)):
        assert "Scored 173 of 200" in text
        assert "20 seen in training, 3 failed, 4 unlabelled" in text


def test_evaluate_uses_stored_thresholds_unless_overridden(run_evaluate, tables):
    predictions, labels = tables
    predictions["cspca_threshold"] = np.where(predictions.index % 2, 0.2, 0.6)
    predictions["other"] = risk = predictions.cspca_risk
    for options, threshold in [
        ({}, predictions.cspca_threshold),
        ({"threshold": 0.7}, 0.7),
        ({"risk_column": "other"}, 0.5),
    ]:
        sensitivity = run_evaluate(predictions, labels, **options).cspca.sensitivity
        assert sensitivity.value == pytest.approx(sk.recall_score(labels.cspca, risk >= threshold))
        assert sensitivity.n == labels.cspca.sum()


def test_evaluate_pairs_reference_scores_on_common_studies(run_evaluate, tables):
    predictions, labels = tables
    predictions["gland_ml"] = np.linspace(20, 90, STUDY_COUNT)
    labels["psa"] = (predictions.cspca_risk * predictions.gland_ml).where(labels.index < 120)
    reported, density = run_evaluate(predictions, labels).cspca.comparisons
    model, reader = (
        sk.roc_auc_score(labels.cspca, x) for x in (predictions.cspca_risk, labels.pirads)
    )
    assert reported.difference.value == pytest.approx(model - reader)
    # This density ranks studies as the model does, so paired resamples always differ by 0.
    assert density.difference.model_dump() == {"value": 0, "low": None, "high": None, "n": 120}
    assert (density.difference.withheld_reason, density.p_value) == ("all resamples agree", 1)


def test_evaluate_reports_single_class_site_as_undefined(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    small = labels.index[labels.cspca == 0][:5]
    labels["site"] = np.where(
        labels.index.isin(small), "Small", ["Large", "LARGE"] * (STUDY_COUNT // 2)
    )
    large, small_site = run_evaluate(predictions, labels).sites
    expected = sk.roc_auc_score(labels.cspca.drop(small), predictions.cspca_risk.drop(small))
    assert large.auroc.value == pytest.approx(expected)
    assert (small_site.auroc.value, small_site.positives, small_site.negatives) == (None, 0, 5)
    assert re.search("0 / 5.*Undefined", read_report(tmp_path))


def test_evaluate_groups_patients_by_label_table_ids(run_evaluate, tables):
    predictions, labels = tables
    anonymous = predictions.assign(patient_id=predictions.study_id)
    assert (
        run_evaluate(anonymous, labels).cspca.auroc == run_evaluate(predictions, labels).cspca.auroc
    )


def test_evaluate_accepts_mapped_columns_and_unbounded_scores(run_evaluate, tables):
    predictions, labels = tables
    external = pd.DataFrame({"Case": predictions.study_id, "Score": 100 * predictions.cspca_risk})
    result = run_evaluate(
        external, labels, risk_column="score", prediction_columns={"study_id": "case"}
    )
    assert result.cspca.auroc.value == pytest.approx(sk.roc_auc_score(labels.cspca, external.Score))
    assert result.cspca.brier.value is result.cspca.sensitivity.value is None
    assert result.pirads.qwk.value is None
    assert "--threshold" in result.summary()


def test_evaluate_joins_both_picai_id_forms(run_evaluate, tables):
    predictions, labels = tables
    short = {"patient_id": 10000 + labels.index // 2, "study_id": 1000000 + labels.index}
    long = {
        "study_id": [f"{p}_{s}" for p, s in zip(*short.values(), strict=True)],
        "patient_id": "",
    }
    for prediction_ids, label_ids in [(short, long), (long, short)]:
        counts = run_evaluate(
            predictions.assign(**prediction_ids), labels.assign(**label_ids)
        ).counts
        assert (counts.scored, counts.patients) == (STUDY_COUNT, STUDY_COUNT // 2)


def test_evaluate_warns_about_unflagged_training_rows(run_evaluate, tables):
    predictions, labels = tables
    labels["split"] = np.where(labels.index < 150, "train", "test")
    assert "150 of the scored studies in the train" in run_evaluate(predictions, labels).summary()
    assert run_evaluate(predictions, labels, split="test").cspca.auroc.n == 50


def test_evaluate_writes_report_for_one_label_type_or_one_class(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    assert run_evaluate(predictions, labels.drop(columns="cspca"), charts=True).cspca.auroc.n == 0
    assert "Quadratic weighted kappa" in read_report(tmp_path)
    result = run_evaluate(predictions, labels.assign(cspca=0), charts=True)
    assert "undefined; 0 with csPCa, 200 without" in result.summary()


def test_evaluate_report_is_self_contained_and_escaped(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    predictions["model_caveat"] = f"Trained on <script>. {SIMULATION_CAVEAT}"
    labels["site"] = ["<script>", "B"] * (STUDY_COUNT // 2)
    assert run_evaluate(predictions, labels, charts=True).summary().startswith("Simulation")
    html = read_report(tmp_path)
    assert "<script>" not in html
    assert html.count("&lt;script&gt;") == 2
    assert "(simulation)" in html
    assert "accuracy" not in html.lower()
    assert "not for clinical decisions" in html
    assert re.findall(r'src="([^;]*)', html) == ["data:image/svg+xml"] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"study_id": "same"}, "row 2 and .*row 3 both predict same"),
        ({"cspca_risk": "high"}, "row 2: cspca_risk 'high' is not a number"),
        ({"seen_in_training": True}, "200 seen in training"),
        ({"study_id": range(STUDY_COUNT), "patient_id": "x"}, "No label matches"),
        ({"cspca_threshold": [0.5] * (STUDY_COUNT - 1) + [None]}, "row 201 has no cspca_threshold"),
    ],
)
def test_evaluate_rejects_invalid_predictions_without_writing(
    run_evaluate, tables, tmp_path, change, message
):
    predictions, labels = tables
    with pytest.raises(InputError, match=message):
        run_evaluate(predictions.assign(**change), labels)
    assert not (tmp_path / "out").exists()


def test_evaluate_does_not_flag_fine_tuned_model_as_simulation(run_evaluate, tables):
    predictions, labels = tables
    predictions["model_caveat"] = (
        "Trained on 9 studies, starting from a model of 120 simulated phantoms."
    )
    assert not run_evaluate(predictions, labels).simulation


def test_evaluate_groups_patient_ids_case_insensitively(run_evaluate, tables):
    predictions, labels = tables
    predictions.loc[::2, "patient_id"] = predictions.patient_id.str.upper()
    assert (
        run_evaluate(predictions, labels.drop(columns="patient_id")).counts.patients
        == STUDY_COUNT // 2
    )


@pytest.mark.parametrize("is_failed_row_first", [True, False])
def test_evaluate_counts_failed_row_with_colliding_id(run_evaluate, tables, is_failed_row_first):
    predictions, labels = tables
    expected = run_evaluate(predictions, labels)
    rejected = pd.DataFrame({"study_id": ["s3"], "patient_id": ["p70"], "status": ["failed"]})
    parts = [predictions.assign(status="ok"), rejected]
    result = run_evaluate(pd.concat(parts[::-1] if is_failed_row_first else parts), labels)
    assert (result.counts.rows, result.counts.scored, result.counts.failed) == (201, 200, 1)
    assert result.cspca == expected.cspca
    assert "repeat the study_id of another row: 1" in result.summary()


def test_evaluate_withholds_intervals_for_one_positive(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    labels["cspca"] = (predictions.cspca_risk == predictions.cspca_risk.max()).astype(int)
    result = run_evaluate(predictions, labels)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())["cspca"]
    assert metrics["auroc"] == {"value": 1, "low": None, "high": None, "n": STUDY_COUNT}
    assert metrics["sensitivity"]["low"] is metrics["comparisons"][0]["p_value"] is None
    assert metrics["specificity"]["low"] < metrics["specificity"]["high"]
    for text in (result.summary(), read_report(tmp_path)):
        assert "1.000 to 1.000" not in text
        assert "The minimum is 10 patients in each class" in text


def test_evaluate_reports_target_and_achieved_sensitivity(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    predictions = predictions.assign(cspca_threshold=0.6, cspca_target_sensitivity=0.9)
    result = run_evaluate(predictions, labels)
    achieved = sk.recall_score(labels.cspca, predictions.cspca_risk >= 0.6)
    for text in (result.summary(), read_report(tmp_path)):
        assert f"chosen for a sensitivity of 0.90, reached {achieved:.2f}" in text
        assert "threshold does not transfer" in text
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["cspca"]["threshold"]["target_sensitivity"] == 0.9
    assert "chosen for" not in run_evaluate(predictions, labels, threshold=0.3).summary()


def test_evaluate_lists_errors_first_in_study_table(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    predictions["seen_in_training"] = predictions.index < 2
    run_evaluate(predictions, labels)
    studies = pd.read_csv(tmp_path / "out/studies.csv")
    assert list(studies.status) == ["scored"] * 198 + ["seen_in_training"] * 2
    scored, y_true = predictions[2:].sort_values("cspca_risk"), labels.cspca[2:]
    false_negatives = scored.study_id[(scored.cspca_risk < 0.5) & (y_true[scored.index] == 1)]
    false_positives = scored.study_id[(scored.cspca_risk >= 0.5) & (y_true[scored.index] == 0)]
    expected = [*false_negatives, *false_positives[::-1]]
    assert list(studies.study_id[: len(expected)]) == expected
    assert studies.errors.isna().is_monotonic_increasing


@pytest.fixture
def run_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "draw_charts", lambda _: [])

    def compare_tables(prediction_tables, labels, **options):
        labels.to_csv(tmp_path / "labels.csv", index=False)
        paths = [tmp_path / name / "results.csv" for name in "abc"[: len(prediction_tables)]]
        for path, table in zip(paths, prediction_tables, strict=True):
            path.parent.mkdir(exist_ok=True)
            table.to_csv(path, index=False)
        return evaluate(paths, tmp_path / "labels.csv", tmp_path / "out", resamples=400, **options)

    return compare_tables


def test_evaluate_compares_tables_on_common_studies(run_comparison, tables, tmp_path):
    first, labels = tables
    second = first.assign(cspca_risk=np.random.default_rng(1).random(STUDY_COUNT))
    second["seen_in_training"] = second.index < 10
    result = run_comparison([first[:180], second.sample(frac=1, random_state=0), first], labels)
    assert (result.counts.scored, result.comparison.studies) == (180, 170)
    assert "uses the 170 studies that are scored in every table" in result.summary()
    aurocs = [sk.roc_auc_score(labels.cspca[10:180], t.cspca_risk[10:180]) for t in (first, second)]
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())["comparison"]
    assert metrics["tables"][1]["metrics"]["cspca.auroc"]["value"] == pytest.approx(aurocs[1])
    better, identical, worse = (d for d in metrics["differences"] if d["metric"] == "cspca.auroc")
    assert (better["first"], better["second"]) == ("a/results.csv", "b/results.csv")
    assert better["difference"]["value"] == pytest.approx(aurocs[0] - aurocs[1])
    assert worse["difference"]["high"] < 0 < better["difference"]["low"]
    assert (better["p_value"], better["p_value_holm"]) == pytest.approx((2 / 401, 6 / 401))
    assert (identical["difference"]["value"], identical["p_value"]) == (0, 1)
    assert "Holm-adjusted p" in read_report(tmp_path)


def test_evaluate_compares_tables_with_different_ids_and_columns(run_comparison, tables):
    predictions, labels = tables
    labels["accession"] = [f"A{index}" for index in labels.index]
    external = pd.DataFrame({"accession": labels.accession, "score": 100 * predictions.cspca_risk})
    comparison = run_comparison(
        [predictions, external[::-1]], labels, risk_column="score"
    ).comparison
    assert (comparison.studies, comparison.patients) == (STUDY_COUNT, STUDY_COUNT // 2)
    assert {pair.metric: pair.difference.value for pair in comparison.differences} == {
        "cspca.auroc": 0,
        "cspca.average_precision": 0,
    }


def test_evaluate_rejects_tables_without_common_studies(run_comparison, tables):
    predictions, labels = tables
    with pytest.raises(InputError, match="No study is scored in all of"):
        run_comparison([predictions[:100], predictions[100:]], labels)


def test_evaluate_groups_by_text_column(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    labels["Scanner Vendor"] = ["GE", "Philips", "ge", None] * 50
    groups = run_evaluate(predictions, labels, group_by="scanner vendor").groups
    sizes = [(group.name, group.studies) for group in groups]
    assert sizes == [("GE", 100), ("Philips", 50), ("(not given)", 50)]
    expected = sk.roc_auc_score(labels.cspca[::2], predictions.cspca_risk[::2])
    assert groups[0].auroc.value == pytest.approx(expected)
    assert "Philips" in read_report(tmp_path)
    studies = pd.read_csv(tmp_path / "out/studies.csv", index_col="study_id")
    assert studies["group_scanner vendor"]["s1"] == "Philips"


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("age", np.linspace(40.1, 79.9, 200), ["< 50", "50 to < 60", "60 to < 70", ">= 70"]),
        (
            "weight",
            np.linspace(0.001, 0.399, 200),
            ["< 0.1", "0.1 to < 0.2", "0.2 to < 0.3", ">= 0.3"],
        ),
        ("prior_biopsies", [0] * 180 + list(range(1, 21)), ["< 1", ">= 1"]),
        ("field_strength", [3, 1.5] * 100, ["1.5", "3"]),
        ("readers", [10, 9] * 100, ["9", "10"]),
        ("lesion_PIRADS", ["4,3", "2,5"] * 100, ["4", "5"]),
        ("mri_date", ["2012-01-30", "2015-06-01"] * 100, ["2012", "2015"]),
    ],
)
def test_evaluate_bins_numeric_groups(run_evaluate, tables, column, values, expected):
    predictions, labels = tables
    labels = labels.drop(columns="pirads").assign(**{column: values})
    groups = run_evaluate(predictions, labels, group_by=[column], resamples=0).groups
    assert [group.name for group in groups] == expected
    assert sum(group.studies for group in groups) == STUDY_COUNT


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("vendor", "'vendor' is not in .*Found: study_id"),
        ("patient_id", "is an identifier"),
        ("surname", "100 distinct values for 100 patients"),
        ("comment", "has no value for any scored study"),
    ],
)
def test_evaluate_rejects_unusable_group_column(run_evaluate, tables, column, message):
    predictions, labels = tables
    labels = labels.assign(surname="name-" + labels.patient_id, comment=None)
    with pytest.raises(InputError, match=message):
        run_evaluate(predictions, labels, group_by=column)


def test_evaluate_replaces_own_plots_and_keeps_user_files(run_evaluate, tables, tmp_path):
    predictions, labels = tables
    labels["vendor"] = ["$x_{", "_GE"] * 100
    run_evaluate(predictions, labels, charts=True, group_by="vendor")
    plots = tmp_path / "out/plots"
    with Image.open(plots / "roc.png") as image:
        assert (image.size, round(image.info["dpi"][0])) == ((1050, 1050), 300)
    pdf = (plots / "groups.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    assert b"/Subtype /Image" not in pdf
    shutil.copy(plots / "calibration.pdf", plots / "calibration.pdf.pdf")
    shutil.copy(plots / "groups.png", plots / "figure-2.png")
    (plots / "froc.png").write_text("user content")

    run_evaluate(predictions.drop(columns="cspca_risk"), labels, charts=True)
    expected = {"roc.pdf", "roc.png", "calibration.pdf.pdf", "figure-2.png", "froc.png"}
    assert {path.name for path in plots.iterdir()} == expected


@pytest.mark.parametrize("name", ["studies.csv", "metrics.json", "plots/roc.png"])
def test_evaluate_rejects_foreign_file_at_output_path(run_evaluate, tables, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"AP": 0.5}')
    with pytest.raises(InputError, match="was not written by evaluate"):
        run_evaluate(*tables, charts=name.startswith("plots"))
    assert [file for file in (tmp_path / "out").rglob("*") if file.is_file()] == [path]
    assert path.read_text() == '{"AP": 0.5}'
