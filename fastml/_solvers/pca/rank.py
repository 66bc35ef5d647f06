"""Choosing the number of components from the spectrum."""

import numpy as np
from scipy.special import gammaln

from fastml._solvers.eigen import EPS
from fastml._typing import Array


def likeliest_rank(values: Array, n: float) -> int:
    """The rank, from 1 to d - 1, with the most evidence by Minka's Laplace approximation.

    See "Automatic choice of dimensionality for PCA" (2000). `values` is the whole spectrum.
    """
    d, n_positive = len(values), int(np.count_nonzero(values))
    if n_positive < d or d == 1:  # no noise is left at the exact rank: the evidence is infinite
        return max(n_positive, 1)
    values = values / values[0]
    ranks = np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - ranks)
    halves = (d - ranks + 1) / 2
    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    fit = -n / 2 * (np.cumsum(np.log(values[:-1])) + (d - ranks) * np.log(noise))
    n_angles = d * ranks - ranks * (ranks + 1) / 2

    def log_gaps(larger: Array, smaller: Array) -> float:
        return float(np.log(np.maximum(larger - smaller, EPS * larger)).sum())

    # The Hessian's determinant has a factor for each kept axis paired with each later axis.
    gaps = np.cumsum([log_gaps(values[r - 1], values[r:]) for r in ranks])
    kept = np.cumsum([log_gaps(1 / values[r - 1], 1 / values[: r - 1]) for r in ranks])
    dropped = (d - ranks) * [log_gaps(1 / noise[r - 1], 1 / values[:r]) for r in ranks]
    volume = (n_angles + ranks) / 2 * np.log(2 * np.pi / n) - (gaps + kept + dropped) / 2
    return int(np.argmax(prior + fit + volume)) + 1
