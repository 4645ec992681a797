"""Lesion detection metrics as functions of study weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from prostate_mil.evaluation.bootstrap import BootstrapConfig, Floats, Metric
from prostate_mil.evaluation.lesions.outcome import MIN_IOU, LesionMatches
from prostate_mil.evaluation.metrics import define_auroc
from prostate_mil.evaluation.results import FrocCurve, LesionCounts, LesionResults
from prostate_mil.evaluation.sample_size import has_enough_patients
from prostate_mil.evaluation.samples import EvaluationSample
from prostate_mil.evaluation.statistics import sum_precision


@dataclass(frozen=True)
class LesionData:
    """The lesion matches of several studies, as arrays."""

    patients: NDArray[np.str_]
    lesion_counts: Floats
    max_confidences: Floats
    thresholds: Floats
    """The distinct confidences of true and false positives, in descending order."""
    true_positives: csr_array
    """Counts [thresholds, studies] of the candidates with exactly that confidence."""
    false_positives: csr_array

    @classmethod
    def from_samples(cls, samples: Sequence[EvaluationSample]) -> Self:
        """Select those of `samples` that have a valid mask and a valid map."""
        pairs = _list_matches(samples)
        return cls.from_matches(
            [matches for _, matches in pairs], [sample.patient for sample, _ in pairs]
        )

    @classmethod
    def from_matches(cls, studies: Sequence[LesionMatches], patients: ArrayLike) -> Self:
        """Tabulate `studies`, where `patients` has one entry per study."""
        true_positives = [study.true_positives for study in studies]
        false_positives = [study.false_positives for study in studies]
        ascending = np.unique(
            [value for values in (*true_positives, *false_positives) for value in values]
        )

        def count_by_confidence(confidences: Sequence[tuple[float, ...]]) -> csr_array:
            flat = [value for values in confidences for value in values]
            rows = len(ascending) - 1 - np.searchsorted(ascending, flat)
            lengths = np.array(list(map(len, confidences)), dtype=np.intp)
            columns = np.repeat(np.arange(len(studies)), lengths)
            return csr_array((np.ones(len(flat)), (rows, columns)), (len(ascending), len(studies)))

        return cls(
            patients=np.asarray(patients, dtype=str),
            lesion_counts=np.array([study.lesion_count for study in studies], dtype=float),
            max_confidences=np.array([study.max_confidence for study in studies], dtype=float),
            thresholds=ascending[::-1],
            true_positives=count_by_confidence(true_positives),
            false_positives=count_by_confidence(false_positives),
        )

    def define_metrics(self) -> dict[str, Metric]:
        """Return the lesion metrics by their field names."""
        has_lesion = self.lesion_counts > 0
        has_enough = has_enough_patients(self.patients, has_lesion)
        auroc = define_auroc(has_lesion, self.max_confidences, self.patients)

        # Precision and sensitivity change only at the confidence of a true positive, so the false
        # positives between two of those are summed before the resampling.
        true_positive_rows = np.flatnonzero(self.true_positives.sum(axis=1))
        rows = np.arange(true_positive_rows[-1] + 1 if len(true_positive_rows) else 0)
        merge_rows = csr_array(
            (np.ones(len(rows)), (np.searchsorted(true_positive_rows, rows), rows)),
            (len(true_positive_rows), len(self.thresholds)),
        )
        true_positives, false_positives = (
            merge_rows @ self.true_positives,
            merge_rows @ self.false_positives,
        )

        def compute_average_precision(weights: Floats) -> Floats:
            total = sum_precision(true_positives @ weights, false_positives @ weights)
            return np.asarray(total / (self.lesion_counts @ weights))

        def compute_sensitivity(max_false_positive_rate: float, weights: Floats) -> Floats:
            max_count = max_false_positive_rate * weights.sum(0)
            is_allowed = (false_positives @ weights).cumsum(0) <= max_count
            return np.asarray(
                (true_positives @ weights * is_allowed).sum(0) / (self.lesion_counts @ weights)
            )

        def compute_picai_score(weights: Floats) -> Floats:
            return (auroc.statistic(weights) + compute_average_precision(weights)) / 2

        return {
            "average_precision": Metric(compute_average_precision, has_enough),
            "sensitivity_at_0_5_fp": Metric(partial(compute_sensitivity, 0.5), has_enough),
            "sensitivity_at_1_fp": Metric(partial(compute_sensitivity, 1.0), has_enough),
            "auroc": auroc,
            "picai_score": Metric(compute_picai_score, auroc.has_enough_patients),
        }

    def compute_froc(self) -> FrocCurve:
        """Return the operating point at each threshold. It is empty if there is no lesion."""
        if not self.lesion_counts.any():
            return FrocCurve(
                thresholds=(), false_positives_per_study=(), sensitivity=(), precision=()
            )
        true_positives = self.true_positives.sum(axis=1).cumsum()
        false_positives = self.false_positives.sum(axis=1).cumsum()
        return FrocCurve(
            thresholds=tuple(self.thresholds),
            false_positives_per_study=tuple(false_positives / len(self.patients)),
            sensitivity=tuple(true_positives / self.lesion_counts.sum()),
            precision=tuple(true_positives / (true_positives + false_positives)),
        )


def score_lesions(
    samples: Sequence[EvaluationSample], bootstrap: BootstrapConfig
) -> LesionResults | None:
    """Return the lesion metrics of `samples`, or None if no lesion masks were given."""
    counts = count_lesions(samples)
    if counts is None:
        return None
    data = LesionData.from_samples(samples)
    return LesionResults(
        min_iou=MIN_IOU,
        counts=counts,
        froc=data.compute_froc(),
        **bootstrap.estimate_metrics(data.define_metrics(), data.patients),
    )


def count_lesions(samples: Sequence[EvaluationSample]) -> LesionCounts | None:
    """Return the lesion counts of `samples`, or None if no lesion masks were given."""
    outcomes = [sample.lesions for sample in samples if sample.lesions]
    if not outcomes:
        return None
    pairs = _list_matches(samples)
    return LesionCounts(
        studies=len(pairs),
        patients=len({sample.patient for sample, _ in pairs}),
        missing_mask=sum(outcome.is_mask_missing for outcome in outcomes),
        missing_map=sum(outcome.is_map_missing for outcome in outcomes),
        invalid=sum(outcome.status == "invalid" for outcome in outcomes),
        resampled=sum(matches.is_resampled for _, matches in pairs),
        label_conflicts=sum(sample.has_label_conflict for sample in samples),
        lesions=sum(matches.lesion_count for _, matches in pairs),
        detected=sum(len(matches.true_positives) for _, matches in pairs),
        false_positives=sum(len(matches.false_positives) for _, matches in pairs),
    )


def _list_matches(
    samples: Sequence[EvaluationSample],
) -> list[tuple[EvaluationSample, LesionMatches]]:
    return [(sample, sample.lesion_matches) for sample in samples if sample.lesion_matches]
