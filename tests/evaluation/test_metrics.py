import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from prostate_mil.evaluation import curves, statistics
from prostate_mil.evaluation.bootstrap import BootstrapConfig
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.metrics import compute_auroc, compute_proportions, compute_qwk

seeds = st.integers(0, 2**32 - 1)


def create_tied_scores(seed, n=30):
    generator = np.random.default_rng(seed)
    labels = np.r_[True, False, generator.random(n - 2) < 0.3]
    weights = np.r_[1, 1, generator.integers(0, 4, n - 2)].astype(float)
    return labels, (labels + generator.normal(size=n)).round(1), weights


@given(seeds)
def test_ranking_statistics_match_sklearn_with_ties_and_weights(seed):
    labels, score, weights = create_tied_scores(seed)
    for build_statistic, compute_expected in [
        (statistics.build_auroc, sk.roc_auc_score),
        (statistics.build_average_precision, sk.average_precision_score),
    ]:
        expected = compute_expected(labels, score, sample_weight=weights)
        assert build_statistic(labels, score)(weights[:, None])[0] == pytest.approx(expected)


@given(seeds, st.sampled_from([(2, 3, 4, 5), (2, 4, 5), (2, 3, 5), (3, 5)]))
def test_compute_qwk_matches_sklearn_with_absent_grades(seed, grades):
    labels, predicted = np.random.default_rng(seed).choice(grades, size=(2, 30))
    expected = sk.cohen_kappa_score(labels, predicted, weights="quadratic", labels=[2, 3, 4, 5])
    assert compute_qwk(labels, predicted, np.arange(30), resamples=0).value == pytest.approx(
        expected
    )


def test_compute_roc_matches_sklearn():
    labels, score, _ = create_tied_scores(0)
    curve = curves.compute_roc("", labels, score)
    expected = sk.roc_curve(labels, score, drop_intermediate=False)[:2]
    np.testing.assert_allclose([curve.x, curve.y], expected)


def test_compute_decision_curves_weights_false_positives_by_odds():
    labels, risk = np.array([1, 1, 0, 0, 0], bool), np.array([0.9, 0.1, 0.2, 0.6, 0.1])
    at_20_percent = [
        curve.y[curve.x.index(0.2)]
        for curve in curves.compute_decision_curves(labels, risk, np.array([5, 3, 2, 4, 2]))
    ]
    assert at_20_percent == pytest.approx([(1 - 2 / 4) / 5, (2 - 3 / 4) / 5, (2 - 1 / 4) / 5])


def test_metrics_are_undefined_for_one_class_or_no_studies():
    undefined = {"value": None, "low": None, "high": None}
    assert compute_auroc([1, 1], [0.2, 0.4], ["a", "b"]).model_dump() == {**undefined, "n": 2}
    assert compute_qwk([4, 4], [4, 4], ["a", "b"]).model_dump() == {**undefined, "n": 2}
    assert compute_auroc([], [], []).model_dump() == {**undefined, "n": 0}


def test_metrics_reject_unknown_labels_and_class_indices():
    with pytest.raises(ValueError, match="leave out unknown"):
        compute_auroc([1, np.nan], [0.2, 0.4], ["a", "b"])
    with pytest.raises(ValueError, match="not classes"):
        compute_qwk([0, 3], [1, 2], ["a", "b"])


def test_compute_auroc_interval_ignores_repeated_visits_and_row_order():
    labels, score, _ = create_tied_scores(1, n=80)
    patients = np.arange(80)
    once = compute_auroc(labels, score, patients)
    rows = np.random.default_rng(0).permutation(np.tile(patients, 4))
    repeated = compute_auroc(labels[rows], score[rows], patients[rows])
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert compute_auroc(labels, score, patients, seed=1).low != once.low


def test_compute_proportions_uses_exact_interval_at_zero_and_one():
    all_studies = np.ones(10, bool)
    proportions = compute_proportions(
        {10: (all_studies, all_studies), 0: (~all_studies, all_studies)},
        range(10),
        BootstrapConfig(),
    )
    for hits, proportion in proportions.items():
        assert (proportion.low, proportion.high) == pytest.approx(
            stats.binomtest(hits, 10).proportion_ci()
        )


def test_compute_auroc_interval_has_nominal_coverage_with_correlated_visits():
    generator = np.random.default_rng(0)
    true_auroc = stats.norm.cdf(1 / np.sqrt(2))
    clustered_coverage_count = unclustered_coverage_count = 0
    for trial in range(300):
        patients = np.repeat(np.arange(120), 3)
        labels = (generator.random(120) < 0.4)[patients]
        noise = 0.9 * generator.normal(size=120)[patients] + 0.19**0.5 * generator.normal(size=360)
        clustered = compute_auroc(labels, labels + noise, patients, resamples=300, seed=trial)
        unclustered = compute_auroc(
            labels, labels + noise, np.arange(360), resamples=100, seed=trial
        )
        clustered_coverage_count += clustered.low <= true_auroc <= clustered.high
        unclustered_coverage_count += unclustered.low <= true_auroc <= unclustered.high
    assert 0.91 <= clustered_coverage_count / 300 <= 0.98
    assert unclustered_coverage_count / 300 < 0.85


@pytest.mark.parametrize(("positive_count", "has_interval"), [(1, False), (9, False), (10, True)])
def test_compute_auroc_withholds_interval_for_small_class(positive_count, has_interval):
    labels, scores = np.arange(60) < positive_count, np.random.default_rng(0).random(60)
    # Repeated visits add studies but no patients.
    estimate = compute_auroc(np.tile(labels, 3), np.tile(scores, 3), np.tile(np.arange(60), 3))
    assert estimate.value == pytest.approx(sk.roc_auc_score(labels, scores))
    assert (estimate.low is not None, estimate.high is not None) == (has_interval, has_interval)
    assert str(estimate).endswith("(no interval: too few patients)") != has_interval


@pytest.mark.parametrize(("patient_count", "has_interval"), [(29, False), (30, True)])
def test_compute_qwk_withholds_interval_for_few_patients(patient_count, has_interval):
    grades = np.random.default_rng(0).integers(2, 6, (2, patient_count))
    assert (compute_qwk(*grades, np.arange(patient_count)).low is not None) == has_interval


def test_compute_auroc_withholds_zero_width_interval():
    estimate = compute_auroc(np.arange(60) >= 30, np.arange(60), np.arange(60))
    assert str(estimate) == "1.000 (no interval: all resamples agree)"


def test_estimate_never_rounds_interval_to_zero_width():
    estimate = Estimate(value=0.9999, low=0.9996, high=1, n=500)
    assert str(estimate) == "1.000 (95% CI 0.9996 to 1.0000)"
