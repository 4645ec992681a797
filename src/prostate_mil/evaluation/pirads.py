"""Agreement between predicted and reported PI-RADS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prostate_mil.evaluation.bootstrap import BootstrapConfig, Metric
from prostate_mil.evaluation.metrics import define_proportion, define_qwk
from prostate_mil.evaluation.results import PiradsResults
from prostate_mil.evaluation.samples import EvaluationSample, get_patients
from prostate_mil.evaluation.statistics import Ints, build_grade_pair_matrix
from prostate_mil.model_store.architecture import GRADES


@dataclass(frozen=True)
class PiradsData:
    """The samples that have a predicted and a reported PI-RADS, as arrays."""

    patients: NDArray[np.str_]
    reported: Ints
    predicted: Ints

    @classmethod
    def from_samples(cls, samples: Sequence[EvaluationSample]) -> Self:
        """Select those of `samples` that have both grades."""
        samples = [sample for sample in samples if sample.has_pirads]
        reported = np.array([sample.record.pirads for sample in samples], dtype=np.intp)
        predicted = np.array([sample.predicted.pirads for sample in samples], dtype=np.intp)
        return cls(get_patients(samples), reported, predicted)

    def define_metrics(self) -> dict[str, Metric]:
        """Return the agreement metrics by their field names."""
        distances = np.abs(self.reported - self.predicted)
        all_studies = np.ones(len(distances), dtype=bool)
        return {
            "qwk": define_qwk(self.reported, self.predicted, self.patients),
            "exact": define_proportion(distances == 0, all_studies, self.patients),
            "within_one": define_proportion(distances <= 1, all_studies, self.patients),
        }


def score_pirads(data: PiradsData, bootstrap: BootstrapConfig) -> PiradsResults:
    """Return the agreement metrics and the confusion matrix."""
    pair_counts = build_grade_pair_matrix(data.reported, data.predicted).sum(axis=1)
    return PiradsResults(
        confusion=np.reshape(pair_counts, (len(GRADES), -1)).tolist(),
        **bootstrap.estimate_metrics(data.define_metrics(), data.patients),
    )
