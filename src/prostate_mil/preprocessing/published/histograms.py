"""Computation of reference histograms, and histogram matching."""

import numpy as np
from numpy.typing import NDArray

from prostate_mil.data.recipe import Histogram


def compute_histogram(values: NDArray[np.float32]) -> Histogram:
    """Return the histogram of `values` rounded to integers."""
    integers = np.rint(values).astype(np.int64)
    counts = np.bincount(integers - integers.min())
    return Histogram(lowest=int(integers.min()), counts=" ".join(map(str, counts)))


def match_histogram(values: NDArray[np.float32], reference: Histogram) -> NDArray[np.float32]:
    """Map `values` to the same quantiles of `reference`, truncated to integers."""
    reference_counts = np.array(reference.counts.split(), np.int64)
    nonempty_bins = np.flatnonzero(reference_counts)
    _, inverse_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    quantiles = counts.cumsum() / len(values)
    reference_quantiles = reference_counts.cumsum() / reference_counts.sum()
    lookup_table = np.interp(
        quantiles, reference_quantiles[nonempty_bins], nonempty_bins + reference.lowest
    )
    return np.asarray(np.trunc(lookup_table)[inverse_indices], np.float32)
