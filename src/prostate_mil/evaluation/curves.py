"""ROC, calibration and decision curves."""

import numpy as np
from numpy.typing import ArrayLike

from prostate_mil.evaluation.bootstrap import BootstrapConfig, Floats
from prostate_mil.evaluation.metrics import compute_proportions
from prostate_mil.evaluation.results import CalibrationBin, Curve
from prostate_mil.evaluation.statistics import Bools, build_rank_matrices

MODEL = "Model"
BIOPSY_ALL = "Biopsy all"

# Biopsy thresholds above a risk of 0.5 are not used in practice.
_RISK_THRESHOLDS = np.arange(1, 51) / 100
_MAX_BIN_COUNT = 10
_STUDIES_PER_BIN = 20


def compute_roc(name: str, labels: Bools, scores: Floats) -> Curve:
    """Return sensitivity against 1 - specificity. `labels` must contain both classes."""
    true_positives, false_positives = (
        np.r_[0, matrix.sum(axis=1).cumsum()] for matrix in build_rank_matrices(labels, scores)
    )
    return Curve(
        name=name,
        x=tuple(false_positives / false_positives[-1]),
        y=tuple(true_positives / true_positives[-1]),
    )


def compute_calibration(
    labels: Bools, risks: Floats, patients: ArrayLike, bootstrap: BootstrapConfig
) -> tuple[CalibrationBin, ...]:
    """Return the observed csPCa fraction in quantile bins of `risks`."""
    bin_count = min(max(len(risks) // _STUDIES_PER_BIN, 2), _MAX_BIN_COUNT)
    bin_indices = np.searchsorted(np.quantile(risks, np.arange(1, bin_count) / bin_count), risks)
    proportions = {index: (labels, bin_indices == index) for index in np.unique(bin_indices)}
    return tuple(
        CalibrationBin(mean_risk=risks[bin_indices == index].mean(), observed=observed)
        for index, observed in compute_proportions(proportions, patients, bootstrap).items()
    )


def compute_decision_curves(
    labels: Bools, risks: Floats, reported_pirads: Floats
) -> tuple[Curve, ...]:
    """Return the net benefit (Vickers and Elkin, 2006) of each biopsy rule."""
    rules = {MODEL: risks[:, None] >= _RISK_THRESHOLDS, BIOPSY_ALL: np.ones((len(risks), 1), bool)}
    # Net benefit depends on prevalence, so a rule is included only if it covers the same studies.
    if np.isfinite(reported_pirads).all():
        rules["Reported PI-RADS 3 to 5"] = reported_pirads[:, None] >= 3
    odds = _RISK_THRESHOLDS / (1 - _RISK_THRESHOLDS)
    return tuple(
        Curve(
            name=name,
            x=tuple(_RISK_THRESHOLDS),
            y=tuple((biopsied[labels].sum(0) - odds * biopsied[~labels].sum(0)) / len(labels)),
        )
        for name, biopsied in rules.items()
    )
