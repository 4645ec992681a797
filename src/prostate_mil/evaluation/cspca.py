"""Study-level metrics for clinically significant prostate cancer (csPCa)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prostate_mil.evaluation import curves, statistics
from prostate_mil.evaluation.bootstrap import BootstrapConfig, Floats, Metric
from prostate_mil.evaluation.estimate import UNDEFINED
from prostate_mil.evaluation.metrics import define_auroc, define_difference, define_proportion
from prostate_mil.evaluation.predictions import PredictionTable
from prostate_mil.evaluation.results import CspcaResults, ReferenceComparison, Threshold
from prostate_mil.evaluation.samples import EvaluationSample, get_patients
from prostate_mil.evaluation.statistics import Bools

_OPTIONAL_METRICS = ("brier", "sensitivity", "specificity", "ppv", "npv")


@dataclass(frozen=True)
class CspcaData:
    """The samples of one table that have a score and a csPCa label, as arrays."""

    predictions: PredictionTable
    samples: list[EvaluationSample]
    patients: NDArray[np.str_]
    labels: Bools
    scores: Floats

    @classmethod
    def from_samples(
        cls, predictions: PredictionTable, samples: Sequence[EvaluationSample]
    ) -> Self:
        """Select those of `samples` that have a score and a csPCa label."""
        samples = [sample for sample in samples if sample.has_cspca]
        labels = np.array([sample.record.cspca for sample in samples], dtype=bool)
        scores = _to_floats([sample.predicted.score for sample in samples])
        return cls(predictions, samples, get_patients(samples), labels, scores)

    @property
    def positives(self) -> int:
        return int(self.labels.sum())

    @property
    def negatives(self) -> int:
        return len(self.labels) - self.positives

    @property
    def has_both_classes(self) -> bool:
        return _has_both_classes(self.labels)

    def define_metrics(self) -> dict[str, Metric]:
        """Return the metrics that the score's scale and threshold allow, by their field names."""
        labels, scores, patients = self.labels, self.scores, self.patients
        auroc = define_auroc(labels, scores, patients)
        has_enough = auroc.has_enough_patients
        metrics = {
            "auroc": auroc,
            "average_precision": Metric(
                statistics.build_average_precision(labels, scores), has_enough
            ),
        }
        if self.predictions.score_is_probability:
            metrics["brier"] = Metric(statistics.build_mean((scores - labels) ** 2), has_enough)
        if self.predictions.threshold_source:
            is_called = scores >= self._get_thresholds()
            metrics |= {
                "sensitivity": define_proportion(is_called, labels, patients),
                "specificity": define_proportion(~is_called, ~labels, patients),
                "ppv": define_proportion(labels, is_called, patients),
                "npv": define_proportion(~labels, ~is_called, patients),
            }
        return metrics

    def describe_threshold(self) -> Threshold | None:
        """Return the source and range of the thresholds, or None if the score has none."""
        source = self.predictions.threshold_source
        if not (source and self.samples):
            return None
        thresholds = self._get_thresholds()
        targets = {sample.predicted.target_sensitivity for sample in self.samples}
        return Threshold(
            source=source,
            lowest=thresholds.min(),
            highest=thresholds.max(),
            target_sensitivity=targets.pop() if len(targets) == 1 else None,
        )

    def _get_thresholds(self) -> Floats:
        return _to_floats([sample.predicted.threshold for sample in self.samples])


def score_cspca(data: CspcaData, bootstrap: BootstrapConfig) -> CspcaResults:
    """Return all csPCa metrics, their curves, and the comparisons with reference scores."""
    labels, scores = data.labels, data.scores
    estimates = bootstrap.estimate_metrics(data.define_metrics(), data.patients)
    references = _collect_reference_scores(data)
    roc = [curves.compute_roc(curves.MODEL, labels, scores)] if data.has_both_classes else []
    for name, reference in references.items():
        is_known = np.isfinite(reference)
        roc.append(curves.compute_roc(name, labels[is_known], reference[is_known]))
    is_risk = data.predictions.score_is_probability and data.has_both_classes
    reported = _to_floats([sample.record.pirads for sample in data.samples])
    return CspcaResults(
        score_column=data.predictions.score_column,
        positives=data.positives,
        negatives=data.negatives,
        threshold=data.describe_threshold(),
        comparisons=tuple(
            _compare_with_reference(data, name, reference, bootstrap)
            for name, reference in references.items()
        ),
        calibration=(
            curves.compute_calibration(labels, scores, data.patients, bootstrap) if is_risk else ()
        ),
        roc=tuple(roc),
        net_benefit=curves.compute_decision_curves(labels, scores, reported) if is_risk else (),
        **dict.fromkeys(_OPTIONAL_METRICS, UNDEFINED) | estimates,
    )


def _compare_with_reference(
    data: CspcaData, name: str, reference_scores: Floats, bootstrap: BootstrapConfig
) -> ReferenceComparison:
    is_known = np.isfinite(reference_scores)
    labels, patients = data.labels[is_known], data.patients[is_known]
    model = define_auroc(labels, data.scores[is_known], patients)
    reference = define_auroc(labels, reference_scores[is_known], patients)
    distributions = bootstrap.resample_metrics(
        {
            "model_auroc": model,
            "auroc": reference,
            "difference": define_difference(model, reference),
        },
        patients,
    )
    return ReferenceComparison(
        name=name,
        p_value=distributions["difference"].compute_p_value(),
        **{key: distribution.compute_estimate() for key, distribution in distributions.items()},
    )


def _collect_reference_scores(data: CspcaData) -> dict[str, Floats]:
    """Return the reference scores that are known for studies of both classes. NaN is unknown."""
    references = {
        "Reported PI-RADS": _to_floats([sample.record.pirads for sample in data.samples]),
        "PSA density": _to_floats([sample.psa_density for sample in data.samples]),
        "Model with PSA density and age": _to_floats(
            [sample.predicted.clinical_risk for sample in data.samples]
        ),
    }
    return {
        name: scores
        for name, scores in references.items()
        if _has_both_classes(data.labels[np.isfinite(scores)])
    }


def _has_both_classes(labels: Bools) -> bool:
    return bool(labels.any() and not labels.all())


def _to_floats(values: Sequence[float | None]) -> Floats:
    return np.array(values, dtype=float)
