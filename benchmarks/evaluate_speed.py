"""Time `evaluate`, and measure the coverage of its intervals and the size of its paired test.

python -m benchmarks.evaluate_speed MARKSHEET.csv [--trials 1000] [--patients 200]
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from prostate_mil.evaluation.bootstrap import BootstrapConfig
from prostate_mil.evaluation.estimate import Estimate
from prostate_mil.evaluation.metrics import define_auroc, define_difference
from prostate_mil.workflows.evaluate import evaluate
from tests.evaluation.simulated_cohort import SimulatedCohort, measure_rejection_rates

POPULATION_SIZE = 500_000


def time_marksheet(marksheet: Path) -> None:
    """Score the reported PI-RADS of `marksheet`, and print the CPU time of this process."""
    with tempfile.TemporaryDirectory() as directory:
        result = evaluate(marksheet, marksheet, directory, risk_column="lesion_PIRADS")
    print(f"Reported PI-RADS: AUROC {result.cspca.auroc}, {result.counts.scored} studies")
    print(f"{time.process_time():.2f} s of CPU for 2,000 resamples, including imports and outputs")


def estimate_cohort(cohort: SimulatedCohort, bootstrap: BootstrapConfig) -> dict[str, Estimate]:
    """Return the metrics of a simulated model, and its AUROC difference from a weaker reader."""
    scores, reader_scores = cohort.draw_scores(1.5), cohort.draw_scores(1.2)
    metrics = cohort.define_study_metrics(scores, reader_scores)
    reader_auroc = define_auroc(cohort.labels, reader_scores, cohort.patients)
    metrics["AUROC difference"] = define_difference(metrics["AUROC"], reader_auroc)
    return bootstrap.estimate_metrics(metrics, cohort.patients)


def measure_coverage(trial_count: int, patient_count: int) -> dict[str, float]:
    """Return, by metric, the fraction of cohorts whose interval contains the population value."""
    generator = np.random.default_rng(0)
    population = estimate_cohort(
        SimulatedCohort(generator, POPULATION_SIZE), BootstrapConfig(resamples=0)
    )
    coverage_counts: Counter[str] = Counter()
    for trial in range(trial_count):
        cohort = SimulatedCohort(generator, patient_count)
        for name, estimate in estimate_cohort(cohort, BootstrapConfig(seed=trial)).items():
            if estimate.low is not None:
                coverage_counts[name] += estimate.low <= population[name].value <= estimate.high
    return {name: count / trial_count for name, count in coverage_counts.items()}


def print_fractions(title: str, fractions: dict[str, float]) -> None:
    """Print `fractions` as percentages under `title`."""
    print(f"{title}:", *(f"  {name:30} {value:.1%}" for name, value in fractions.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("marksheet", type=Path, help="PI-CAI's marksheet.csv")
    parser.add_argument("--trials", type=int, default=0, help="the number of simulated cohorts")
    parser.add_argument("--patients", type=int, default=200, help="patients per cohort")
    arguments = parser.parse_args()
    time_marksheet(arguments.marksheet)
    if arguments.trials:
        print(f"{arguments.trials} cohorts of {arguments.patients} patients")
        print_fractions(
            "Coverage of the 95% intervals", measure_coverage(arguments.trials, arguments.patients)
        )
        print_fractions(
            "Rejections at p < 0.05 without a true difference",
            measure_rejection_rates(arguments.trials, arguments.patients, resamples=2000),
        )
