"""Study-level metrics of arrays that have one entry per study."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from prostate_mil.evaluation import sample_size, statistics
from prostate_mil.evaluation.bootstrap import BootstrapConfig, Floats, Metric
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.statistics import Bools, Ints
from prostate_mil.model_store.architecture import GRADES

__all__ = [
    "Estimate",
    "compute_auroc",
    "compute_proportions",
    "compute_qwk",
    "define_auroc",
    "define_difference",
    "define_proportion",
    "define_qwk",
]


def compute_auroc(
    truth: ArrayLike, risk: ArrayLike, patients: ArrayLike, resamples: int = 2000, seed: int = 0
) -> Estimate:
    """Return the AUROC of `risk` for the binary labels `truth`. It is undefined for one class.

    Raises:
        ValueError: A label is not 0 or 1, or a risk is not finite.
    """
    if not (np.isin(truth, (0, 1)).all() and np.isfinite(np.asarray(risk)).all()):
        raise ValueError("truth must be 0 or 1 and risk must be finite: leave out unknown studies.")
    metric = define_auroc(np.asarray(truth, bool), np.asarray(risk, float), patients)
    return _estimate_metric(metric, patients, resamples, seed)


def compute_qwk(
    truth: ArrayLike,
    predicted: ArrayLike,
    patients: ArrayLike,
    resamples: int = 2000,
    seed: int = 0,
) -> Estimate:
    """Return the quadratic weighted kappa of PI-RADS grades. It is undefined for one grade.

    Raises:
        ValueError: A grade is outside 2 to 5.
    """
    if not (np.isin(truth, GRADES).all() and np.isin(predicted, GRADES).all()):
        raise ValueError("truth and predicted must be PI-RADS grades from 2 to 5, not classes.")
    metric = define_qwk(np.asarray(truth, np.intp), np.asarray(predicted, np.intp), patients)
    return _estimate_metric(metric, patients, resamples, seed)


def compute_proportions[K](
    proportions: Mapping[K, tuple[Bools, Bools]], patients: ArrayLike, bootstrap: BootstrapConfig
) -> dict[K, Estimate]:
    """Return, for each pair (hits, denominator), the fraction of the denominator that are hits."""
    metrics = {key: define_proportion(*pair, patients) for key, pair in proportions.items()}
    return bootstrap.estimate_metrics(metrics, patients)


def define_auroc(labels: Bools, scores: Floats, patients: ArrayLike) -> Metric:
    """Return the AUROC of `scores` as a bootstrap metric."""
    has_enough = sample_size.has_enough_per_class(patients, labels)
    return Metric(statistics.build_auroc(labels, scores), has_enough)


def define_qwk(reported: Ints, predicted: Ints, patients: ArrayLike) -> Metric:
    """Return quadratic weighted kappa as a bootstrap metric."""
    has_enough = sample_size.has_enough_grades(patients, reported)
    return Metric(statistics.build_qwk(reported, predicted), has_enough)


def define_proportion(hits: Bools, denominator: Bools, patients: ArrayLike) -> Metric:
    """Return the fraction of `hits` among the studies in `denominator` as a bootstrap metric."""
    has_enough = sample_size.has_enough_patients(patients, denominator)
    return Metric(statistics.build_mean(hits, denominator), has_enough, denominator)


def define_difference(first: Metric, second: Metric) -> Metric:
    """Return the paired difference `first` minus `second`, of metrics on the same studies."""
    return Metric(
        statistics.build_difference(first.statistic, second.statistic),
        first.has_enough_patients and second.has_enough_patients,
    )


def _estimate_metric(metric: Metric, patients: ArrayLike, resamples: int, seed: int) -> Estimate:
    bootstrap = BootstrapConfig(resamples=resamples, seed=seed)
    return bootstrap.resample_metrics({0: metric}, patients)[0].compute_estimate()
