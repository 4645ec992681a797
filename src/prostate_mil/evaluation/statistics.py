"""Metrics as functions of study weights, the form that the bootstrap evaluates."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from prostate_mil.evaluation.bootstrap import Floats, Statistic
from prostate_mil.model_store.architecture import GRADES

Bools = NDArray[np.bool_]
Ints = NDArray[np.intp]


def build_auroc(labels: Bools, scores: Floats) -> Statistic:
    """Return the probability that a positive study outranks a negative one. A tie counts half."""
    positive_matrix, negative_matrix = build_rank_matrices(labels, scores)

    def compute_statistic(weights: Floats) -> Floats:
        positives, negatives = positive_matrix @ weights, negative_matrix @ weights
        higher_positives = positives.cumsum(0) - positives / 2
        pair_count = positives.sum(0) * negatives.sum(0)
        return np.asarray((negatives * higher_positives).sum(0) / pair_count)

    return compute_statistic


def build_average_precision(labels: Bools, scores: Floats) -> Statistic:
    """Return the mean over positive studies of the precision at their score, not interpolated."""
    positive_matrix, negative_matrix = build_rank_matrices(labels, scores)

    def compute_statistic(weights: Floats) -> Floats:
        positives = positive_matrix @ weights
        return np.asarray(sum_precision(positives, negative_matrix @ weights) / positives.sum(0))

    return compute_statistic


def build_mean(values: Floats | Bools, subset: Bools | None = None) -> Statistic:
    """Return the mean of `values` over the studies in `subset`, or over all studies."""
    is_included = np.ones(len(values)) if subset is None else subset
    terms = csr_array(np.stack([values * is_included, is_included]).astype(float))

    def compute_statistic(weights: Floats) -> Floats:
        total, count = terms @ weights
        return np.asarray(total / count)

    return compute_statistic


def build_qwk(reported: Ints, predicted: Ints) -> Statistic:
    """Return quadratic weighted kappa. A grade that does not occur still counts as a step."""
    pair_matrix = build_grade_pair_matrix(reported, predicted)
    cost = np.subtract.outer(GRADES, GRADES) ** 2

    def compute_statistic(weights: Floats) -> Floats:
        counts = (pair_matrix @ weights).reshape(*cost.shape, -1)
        observed = np.einsum("tp,tpr->r", cost, counts)
        expected = np.einsum("tp,tr,pr->r", cost, counts.sum(1), counts.sum(0)) / weights.sum(0)
        return np.asarray(1 - observed / expected)

    return compute_statistic


def build_difference(first: Statistic, second: Statistic) -> Statistic:
    """Return `first` minus `second`, both evaluated on the same weights."""
    return lambda weights: first(weights) - second(weights)


def sum_precision(positives: Floats, negatives: Floats) -> Floats:
    """Return the sum over positives of the precision at their score.

    Both arguments are counts [distinct scores in descending order, resamples].
    """
    true_positives = positives.cumsum(0)
    precision = true_positives / np.maximum(true_positives + negatives.cumsum(0), 1)
    return np.asarray((positives * precision).sum(0))


def build_rank_matrices(labels: Bools, scores: Floats) -> tuple[csr_array, csr_array]:
    """Return matrices that sum the weights of positives, and of negatives, by descending score."""
    distinct_scores, ranks = np.unique(-scores, return_inverse=True)
    return (
        _build_bin_matrix(ranks, len(distinct_scores), labels),
        _build_bin_matrix(ranks, len(distinct_scores), ~labels),
    )


def build_grade_pair_matrix(reported: Ints, predicted: Ints) -> csr_array:
    """Return a matrix that sums weights into the confusion matrix, flattened in row-major order."""
    pair_indices = (reported - GRADES[0]) * len(GRADES) + predicted - GRADES[0]
    return _build_bin_matrix(pair_indices, len(GRADES) ** 2, np.ones(len(reported), dtype=bool))


def _build_bin_matrix(bin_indices: Ints, bin_count: int, subset: Bools) -> csr_array:
    columns = np.flatnonzero(subset)
    shape = (bin_count, len(bin_indices))
    return csr_array((np.ones(len(columns)), (bin_indices[columns], columns)), shape)
