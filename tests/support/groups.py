"""Labelled Gaussian groups."""

import numpy as np


def groups(n, d, k, spread=1.0, seed=0):
    """Groups of equal size, each with its own mean and correlated covariance."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n) % k
    means = spread * rng.normal(size=(k, d))
    roots = np.eye(d) + rng.normal(size=(k, d, d)) / (3 * d**0.5)
    return means[labels] + np.einsum("ni,nij->nj", rng.normal(size=(n, d)), roots[labels]), labels
