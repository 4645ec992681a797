import pytest

from prostate_mil.evaluation.comparison import adjust_holm
from tests.evaluation.simulated_cohort import measure_rejection_rates

METRIC_NAMES = ("AUROC", "QWK", "Lesion average precision")


def test_paired_test_rejects_about_5_percent_without_true_difference():
    rates = measure_rejection_rates(600, patient_count=150, resamples=200, names=METRIC_NAMES)
    # The standard error of a rate of 0.05 in 600 trials is 0.009.
    assert rates == pytest.approx(dict.fromkeys(METRIC_NAMES, 0.05), abs=0.025)


def test_paired_test_detects_true_difference():
    rates = measure_rejection_rates(40, 150, 200, signals=(2.0, 0.7), names=METRIC_NAMES)
    assert rates["AUROC"] > 0.9
    assert rates["Lesion average precision"] > 0.9


def test_adjust_holm_is_monotonic_and_skips_missing_values():
    assert adjust_holm([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])
    assert adjust_holm([0.7, 0.9]) == [1, 1]
