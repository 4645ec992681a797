"""Calibration of the csPCa logit, the clinical risk model, and threshold selection."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit

from prostate_mil.model_store.manifest import LogisticModel, Threshold, compute_clinical_features
from prostate_mil.training.splits import LabeledStudy

# Minimum numbers of validation studies in each class.
MIN_CALIBRATION_CLASS_COUNT = 5
MIN_CLINICAL_CLASS_COUNT = 10

_CALIBRATION_L2_PENALTY = 1e-4
_CLINICAL_L2_PENALTY = 1.0


def has_min_class_count(labels: Sequence[bool | None], min_count: int) -> bool:
    """Return whether `labels` has at least `min_count` positives and `min_count` negatives."""
    return min(labels.count(True), labels.count(False)) >= min_count


def fit_calibration(features: ArrayLike, labels: Sequence[bool]) -> LogisticModel | None:
    """Fit Platt scaling to logits, or to rows of a logit and other image features.

    Returns:
        None if a class is too small, or if the risk would not rise with the logit.
    """
    if not has_min_class_count(labels, MIN_CALIBRATION_CLASS_COUNT):
        return None
    rows = np.reshape(features, (len(labels), -1))
    model = _fit_logistic_regression(rows, labels, _CALIBRATION_L2_PENALTY)
    return model if model.weights[0] > 0 else None


def fit_clinical(
    features: Sequence[Sequence[float]], labels: Sequence[bool]
) -> LogisticModel | None:
    """Fit a logistic regression on clinical `features`. Return None if a class is too small."""
    if not has_min_class_count(labels, MIN_CLINICAL_CLASS_COUNT):
        return None
    return _fit_logistic_regression(np.array(features), labels, _CLINICAL_L2_PENALTY)


def fit_clinical_model(
    studies: Sequence[LabeledStudy], image_features: Sequence[Sequence[float]]
) -> LogisticModel | None:
    """Fit the risk from `image_features`, PSA density and age, on the `studies` that have both."""
    features, labels = [], []
    for labeled, values in zip(studies, image_features, strict=True):
        record, gland_ml = labeled.record, labeled.study.metadata.volumes.gland_ml
        if record.psa is not None and record.age is not None:
            features.append(
                [*values, *compute_clinical_features(record.psa / gland_ml, record.age)]
            )
            labels.append(bool(record.cspca))
    return fit_clinical(features, labels)


def select_threshold(
    risks: Sequence[float], labels: Sequence[bool], sensitivity: float
) -> Threshold | None:
    """Return the highest threshold that reaches `sensitivity`, or None if a class is too small.

    The threshold is rounded down to the five decimals of results.csv.
    """
    if not has_min_class_count(labels, MIN_CALIBRATION_CLASS_COUNT):
        return None
    positive_risks = sorted(
        (risk for risk, is_positive in zip(risks, labels, strict=True) if is_positive), reverse=True
    )
    risk = positive_risks[math.ceil(round(sensitivity * len(positive_risks), 9)) - 1]
    return Threshold(risk=math.floor(risk * 1e5) / 1e5, sensitivity=sensitivity)


def _fit_logistic_regression(
    features: np.ndarray, labels: Sequence[bool], l2_penalty: float
) -> LogisticModel:
    """Minimize the summed cross-entropy plus `l2_penalty` / 2 times the squared weights.

    The penalty applies to the weights of standardized features, and not to the intercept. Platt's
    smoothed targets keep a small, separable sample from giving probabilities of 0 and 1.
    """
    positive_count, count = sum(labels), len(labels)
    targets = np.where(
        labels, (positive_count + 1) / (positive_count + 2), 1 / (count - positive_count + 2)
    )
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-9
    design = np.column_stack([(features - mean) / scale, np.ones(count)])
    penalties = np.append(np.full(features.shape[1], l2_penalty), 0)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ coefficients
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + penalties @ coefficients**2 / 2
        gradient = design.T @ (expit(logits) - targets) + penalties * coefficients
        return loss / count, gradient / count

    coefficients = minimize(
        compute_loss_and_gradient, np.zeros(len(penalties)), method="L-BFGS-B", jac=True, tol=1e-14
    ).x
    weights = coefficients[:-1] / scale
    return LogisticModel(
        weights=weights.tolist(), intercept=float(coefficients[-1] - weights @ mean)
    )
