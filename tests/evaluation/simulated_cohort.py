"""Simulated cohorts with correlated visits, for the tests and the benchmark."""

import numpy as np
from scipy.special import expit

from prostate_mil.evaluation import statistics
from prostate_mil.evaluation.bootstrap import BootstrapConfig, Metric
from prostate_mil.evaluation.lesions.outcome import LesionMatches
from prostate_mil.evaluation.lesions.scoring import LesionData
from prostate_mil.evaluation.metrics import (
    define_auroc,
    define_difference,
    define_proportion,
    define_qwk,
)


class SimulatedCohort:
    """Patients with a csPCa prevalence of 30% and one to three strongly correlated visits."""

    def __init__(self, generator, patient_count):
        self.generator, self.patient_count = generator, patient_count
        self.patients = np.repeat(np.arange(patient_count), generator.integers(1, 4, patient_count))
        self.labels = (generator.random(patient_count) < 0.3)[self.patients]

    def draw_scores(self, signal):
        """Return one reader's scores, whose class means differ by `signal`."""
        patient_noise = self.generator.normal(size=self.patient_count)[self.patients]
        visit_noise = self.generator.normal(size=len(self.patients))
        return signal * self.labels + 0.9 * patient_noise + 0.4 * visit_noise

    def define_study_metrics(self, scores, reference_scores):
        """Return the study-level metrics of `scores`, with PI-RADS from `reference_scores`."""
        labels, patients, risks = self.labels, self.patients, expit(1.5 * scores - 2)
        grades = [np.digitize(values, [0, 0.7, 1.5]) + 2 for values in (reference_scores, scores)]
        auroc = define_auroc(labels, risks, patients)
        has_enough = auroc.has_enough_patients
        return {
            "AUROC": auroc,
            "Average precision": Metric(
                statistics.build_average_precision(labels, risks), has_enough
            ),
            "Brier score": Metric(statistics.build_mean((risks - labels) ** 2), has_enough),
            "Sensitivity": define_proportion(risks >= 0.25, labels, patients),
            "QWK": define_qwk(*grades, patients),
        }

    def define_lesion_metrics(self, scores):
        """Return the metrics of a detector that misses lesions with low `scores`."""
        studies = []
        for label, score, distractor in zip(self.labels, scores, self.draw_scores(0), strict=True):
            hits = (expit(score),) if label and score > 0.5 else ()
            false_hits = (expit(distractor),) if distractor > -0.7 else ()
            studies.append(
                LesionMatches(int(label), hits, false_hits, max((0, *hits, *false_hits)))
            )
        metrics = LesionData.from_matches(studies, self.patients).define_metrics()
        return {
            "Lesion average precision": metrics["average_precision"],
            "Lesion sensitivity at 0.5 FP": metrics["sensitivity_at_0_5_fp"],
            "PI-CAI score": metrics["picai_score"],
        }


def measure_rejection_rates(trial_count, patient_count, resamples, signals=(1.5, 1.5), names=None):
    """Return, by metric, the fraction of cohorts in which two models differ with p < 0.05."""
    generator, rejections = np.random.default_rng(0), []
    for trial in range(trial_count):
        cohort = SimulatedCohort(generator, patient_count)
        reference, shared = cohort.draw_scores(1.2), cohort.draw_scores(0)
        first, second = (
            cohort.define_study_metrics(scores, reference) | cohort.define_lesion_metrics(scores)
            for scores in (0.7 * shared + 0.7 * cohort.draw_scores(s / 0.7) for s in signals)
        )
        differences = {key: define_difference(first[key], second[key]) for key in names or first}
        bootstrap = BootstrapConfig(resamples=resamples, seed=trial)
        distributions = bootstrap.resample_metrics(differences, cohort.patients).values()
        rejections.append([(one.compute_p_value() or 1) < 0.05 for one in distributions])
    return dict(zip(differences, np.mean(rejections, axis=0).tolist(), strict=True))
