"""The rule for too few cases, shared by `train` and `evaluate`.

It counts patients rather than studies, because the bootstrap resamples patients.
"""

import numpy as np
from numpy.typing import ArrayLike

MIN_PATIENTS_PER_CLASS = 10
MIN_GRADED_PATIENTS = 30


def count_patients(patients: ArrayLike, subset: ArrayLike) -> int:
    """Return the number of distinct `patients` among the studies where `subset` is true."""
    return len(np.unique(np.asarray(patients)[np.asarray(subset, bool)]))


def has_enough_patients(patients: ArrayLike, subset: ArrayLike) -> bool:
    """Return whether `subset` is large enough for a metric of one class, such as sensitivity."""
    return count_patients(patients, subset) >= MIN_PATIENTS_PER_CLASS


def has_enough_per_class(patients: ArrayLike, labels: ArrayLike) -> bool:
    """Return whether both classes of the binary `labels` are large enough, as for AUROC."""
    is_positive = np.asarray(labels, bool)
    return has_enough_patients(patients, is_positive) and has_enough_patients(
        patients, ~is_positive
    )


def has_enough_grades(patients: ArrayLike, grades: ArrayLike) -> bool:
    """Return whether the reported `grades` are numerous and varied enough for kappa."""
    return len(np.unique(patients)) >= MIN_GRADED_PATIENTS and len(np.unique(grades)) > 1
