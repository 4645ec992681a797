"""Confidence intervals and p-values from a bootstrap over patients.

A resample is a column of study weights: the number of times that each study's patient was drawn.
A statistic is then a few matrix operations over all resamples, and statistics that are evaluated
on the same columns are paired.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prostate_mil.evaluation.estimate import Estimate, WithheldReason
from prostate_mil.evaluation.sample_size import count_patients
from prostate_mil.utils.serialization import FrozenModel

Floats = NDArray[np.float64]
Statistic = Callable[[Floats], Floats]
"""Maps weights [studies, resamples] to one value per resample, NaN where it is undefined."""

_TAIL_PROBABILITY = 0.025
_ROUNDING_TOLERANCE = 1e-9
_MAX_BATCH_ELEMENTS = 100_000


@dataclass(frozen=True)
class Metric:
    """A statistic, and the properties of its data that determine its interval."""

    statistic: Statistic
    has_enough_patients: bool
    """The result of the rule in `sample_size`. If it is false, the interval is withheld."""
    denominator: NDArray[np.bool_] | None = None
    """For a proportion, the studies in its denominator."""


@dataclass(frozen=True)
class Distribution:
    """A metric's value on the data, and on each resample in which it is defined."""

    metric: Metric
    patients: NDArray[Any]
    value: float
    resampled: Floats

    def compute_estimate(self) -> Estimate:
        """Return the value with its percentile interval, unless that would be misleading."""
        denominator = self.metric.denominator
        n = len(self.patients) if denominator is None else int(denominator.sum())
        if not np.isfinite(self.value):
            return Estimate(value=None, low=None, high=None, n=n)
        low = high = None
        reason: WithheldReason | None = None
        if not self.metric.has_enough_patients:
            reason = "too few patients"
        elif len(self.resampled):
            low, high = self._compute_interval()
            if high - low < _ROUNDING_TOLERANCE:
                low, high, reason = None, None, "all resamples agree"
        return Estimate(value=self.value, low=low, high=high, n=n, withheld_reason=reason)

    def compute_p_value(self) -> float | None:
        """Return the two-sided p-value for a true value of 0, by inverting the interval.

        It is None where the interval is withheld, except that a difference which is 0 in the
        resamples has a p-value of 1.
        """
        estimate = self.compute_estimate()
        if estimate.withheld_reason == "all resamples agree":
            return 1.0 if abs(self.value) < _ROUNDING_TOLERANCE else None
        if estimate.low is None:
            return None
        tail_count = min(
            np.count_nonzero(self.resampled < _ROUNDING_TOLERANCE),
            np.count_nonzero(self.resampled > -_ROUNDING_TOLERANCE),
        )
        # Adding 1 keeps the p-value above the resolution of the resamples.
        return min(1.0, 2 * (int(tail_count) + 1) / (len(self.resampled) + 1))

    def _compute_interval(self) -> tuple[float, float]:
        if self.metric.denominator is not None and self.value in (0, 1):
            # Every resample repeats a proportion of 0 or 1, so use the Clopper-Pearson interval.
            patient_count = count_patients(self.patients, self.metric.denominator)
            bound = _TAIL_PROBABILITY ** (1 / patient_count)
            return (bound, 1.0) if self.value else (0.0, 1 - bound)
        low, high = np.quantile(self.resampled, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
        return float(low), float(high)


class BootstrapConfig(FrozenModel):
    """The number of resamples and their seed. With 0 resamples there are no intervals."""

    resamples: int = 2000
    seed: int = 0

    def estimate_metrics[K](
        self, metrics: Mapping[K, Metric], patients: ArrayLike
    ) -> dict[K, Estimate]:
        """Return each metric with its 95% interval. `patients` has one entry per study."""
        distributions = self.resample_metrics(metrics, patients)
        return {key: distribution.compute_estimate() for key, distribution in distributions.items()}

    def resample_metrics[K](
        self, metrics: Mapping[K, Metric], patients: ArrayLike
    ) -> dict[K, Distribution]:
        """Evaluate all `metrics` on the same resamples. A patient's studies are drawn together."""
        patients = np.asarray(patients)
        if not (len(patients) and metrics):
            return {
                key: Distribution(metric, patients, np.nan, np.empty(0))
                for key, metric in metrics.items()
            }

        def evaluate_statistics(weights: Floats) -> Floats:
            with np.errstate(invalid="ignore", divide="ignore"):
                return np.stack([metric.statistic(weights) for metric in metrics.values()])

        distinct_patients, patient_indices = np.unique(patients, return_inverse=True)
        batches = [evaluate_statistics(np.ones((len(patients), 1)))]
        if any(metric.has_enough_patients for metric in metrics.values()):
            for weights in self._draw_weights(len(distinct_patients)):
                batches.append(evaluate_statistics(weights[patient_indices]))
        return {
            key: Distribution(metric, patients, float(row[0]), row[1:][np.isfinite(row[1:])])
            for (key, metric), row in zip(metrics.items(), np.hstack(batches), strict=True)
        }

    def _draw_weights(self, patient_count: int) -> Iterator[Floats]:
        """Yield weights [patients, resamples] in batches that fit in the processor's cache."""
        generator = np.random.default_rng(self.seed)
        batch_size = max(1, _MAX_BATCH_ELEMENTS // patient_count)
        for start in range(0, self.resamples, batch_size):
            count = min(batch_size, self.resamples - start)
            draws = generator.integers(patient_count, size=(count, patient_count))
            flat_indices = (draws * count + np.arange(count)[:, None]).ravel()
            yield np.bincount(flat_indices, minlength=draws.size).reshape(-1, count).astype(float)
