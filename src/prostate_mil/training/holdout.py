"""The metrics of a run's held-out predictions, and of the baselines on the same studies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prostate_mil.evaluation import metrics, sample_size
from prostate_mil.model_store.manifest import MetricEstimate, MetricName
from prostate_mil.training.splits import LabeledStudy

type HoldoutPredictions = Mapping[LabeledStudy, dict[str, Any]]


def compute_holdout_metrics(predictions: HoldoutPredictions) -> dict[MetricName, MetricEstimate]:
    """Return each metric that has enough patients."""
    estimates: dict[MetricName, metrics.Estimate] = {}
    rows = {
        study: row | {"reported_pirads": study.record.pirads}
        for study, row in predictions.items()
        if study.record.cspca is not None and "cspca_risk" in row
    }
    columns: dict[MetricName, str] = {
        "cspca_auroc": "cspca_risk",
        "clinical_auroc": "cspca_risk_clinical",
        "psa_density_auroc": "psa_density",
        "reported_pirads_auroc": "reported_pirads",
    }
    for name, column in columns.items():
        scores = {study: row[column] for study, row in rows.items() if row.get(column) is not None}
        patients, labels = [s.patient for s in scores], [s.record.cspca for s in scores]
        if sample_size.has_enough_per_class(patients, np.array(labels)):
            estimates[name] = metrics.compute_auroc(
                np.array(labels), np.array([*scores.values()]), patients
            )
    grades = {
        s: s.record.pirads for s, row in predictions.items() if s.record.pirads and "pirads" in row
    }
    patients = [study.patient for study in grades]
    if sample_size.has_enough_grades(patients, list(grades.values())):
        predicted = [predictions[study]["pirads"] for study in grades]
        estimates["pirads_qwk"] = metrics.compute_qwk(list(grades.values()), predicted, patients)
    return {
        name: MetricEstimate(
            value=estimate.value, low=estimate.low, high=estimate.high, n=estimate.n
        )
        for name, estimate in estimates.items()
        if estimate.value is not None
    }
