import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from prostate_mil.model_store.manifest import compute_clinical_features
from prostate_mil.training.calibration import fit_calibration, fit_clinical, select_threshold


def test_fit_calibration_corrects_overconfident_logits():
    rng = np.random.default_rng(0)
    true_logit = rng.normal(-1, 1.5, 20_000)
    model = fit_calibration(3 * true_logit + 2, (rng.random(20_000) < expit(true_logit)).tolist())
    for logit in (-3, 0, 2):
        assert model(3 * logit + 2) == pytest.approx(expit(logit), abs=0.02)


def test_fit_calibration_smooths_small_separable_sample():
    model = fit_calibration([-1] * 8 + [1] * 8, [False] * 8 + [True] * 8)
    assert (model(-1), model(1)) == pytest.approx((0.1, 0.9), abs=0.005)


def test_fit_calibration_rejects_small_sample_and_negative_slope():
    assert fit_calibration([0, 1, 2, 3], [False, False, True, True]) is None
    assert fit_calibration(range(20), [True] * 10 + [False] * 10) is None


@pytest.mark.parametrize(
    ("sensitivity", "risk"), [(0.9, 0.25), (0.7, 0.5), (0.71, 0.375), (1, 0.125)]
)
def test_select_threshold_returns_highest_that_reaches_sensitivity(sensitivity, risk):
    risks = [0.125, 0.25, 0.375, 0.5, *[0.875] * 6, *[0.3] * 5]
    assert select_threshold(risks, [True] * 10 + [False] * 5, sensitivity).risk == risk


def test_fit_clinical_recovers_psa_density_coefficient():
    rng = np.random.default_rng(0)
    logit, density, age = (
        rng.normal(size=40_000),
        rng.lognormal(-2, 0.6, 40_000),
        rng.normal(65, 7, 40_000),
    )
    labels = rng.random(40_000) < expit(logit + 1.5 * np.log(density) + 3)
    features = np.column_stack([logit, list(map(compute_clinical_features, density, age))])
    model = fit_clinical(features.tolist(), labels.tolist())
    assert model.weights == pytest.approx((1, 1.5, 0), abs=0.15)


def predict_with_sklearn(features, labels, l2_penalty):
    """Fit Platt's smoothed targets by listing each sample under both labels, with weights."""
    positive_count, negative_count = labels.sum(), (~labels).sum()
    targets = np.where(
        labels, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)
    )
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    reference = LogisticRegression(alpha=l2_penalty, tol=1e-10).fit(
        np.tile(standardized, (2, 1)),
        np.repeat([1, 0], len(labels)),
        sample_weight=np.concatenate([targets, 1 - targets]),
    )
    return reference.predict_proba(standardized)[:, 1]


@pytest.mark.parametrize("count", [24, 500])
@pytest.mark.parametrize("separation", [1, 10])
def test_logistic_regressions_match_sklearn(count, separation):
    labels = np.arange(count) % 12 < 5
    features = np.random.default_rng(0).normal([0, -2, 65], [1, 0.6, 7], (count, 3))
    features[:, 0] += separation * labels

    calibration = fit_calibration(features[:, 0], labels.tolist())
    expected = predict_with_sklearn(features[:, :1], labels, l2_penalty=1e-4)
    assert [calibration(logit) for logit in features[:, 0]] == pytest.approx(expected, abs=1e-6)

    clinical = fit_clinical(features.tolist(), labels.tolist())
    expected = predict_with_sklearn(features, labels, l2_penalty=1)
    assert [clinical(*row) for row in features] == pytest.approx(expected, abs=1e-6)
