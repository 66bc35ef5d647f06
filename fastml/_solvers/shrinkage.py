"""Covariances of classes, shrunk towards a diagonal."""

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._solvers.moments import Moments
from fastml._typing import Array

CHUNK_VALUES = 1 << 15  # deviations held at a time, which keeps them in L2


def shrink(covariances: Array, share: float, target: Array | float | None = None) -> None:
    """Blend in a diagonal `target`, in place. By default it is each matrix's mean variance."""
    diagonals = np.einsum("...ii->...i", covariances)
    addition = share * (diagonals.mean(axis=-1, keepdims=True) if target is None else target)
    covariances *= 1 - share
    diagonals += addition


def shrink_by_ledoit_wolf(covariances: Array, summary: Moments, rows: Rows) -> None:
    """Shrink each class's correlations, in place, by Ledoit and Wolf's (2004) estimate.

    The share is the sampling variance of the correlation matrix over its squared distance from
    the target. The first takes a second pass, for the fourth moments.
    """
    n_features = covariances.shape[-1]
    variances = covariances.diagonal(0, 1, 2).copy()
    # A column that is constant within a class takes its unit from the other classes.
    for substitute in (variances.mean(axis=0), summary.mean.var(axis=0), 1):
        variances = np.where(variances > 0, variances, substitute)
    scales = 1 / np.sqrt(variances)
    fourth_moments = rows.reduce(_fourth_moments, summary.mean, scales)

    for c, covariance in enumerate(covariances):
        correlations = covariance * scales[c] * scales[c][:, None]
        level, energy = correlations.trace() / n_features, np.square(correlations).sum()
        distance = energy - n_features * level**2
        noise = (fourth_moments[c] / summary.weight[c] - energy) / summary.weight[c]
        if distance > 0 and noise > 0:
            shrink(covariance, min(noise / distance, 1), level * variances[c])


def _fourth_moments(block: Block, means: Array, scales: Array) -> Array:
    """Σ w ‖z‖⁴ in each class, where z is a row in its class's standard units."""
    sums, step = np.zeros(len(means)), max(CHUNK_VALUES // means.shape[1], 1)
    for chunk in block.chunks(step):
        if chunk.weight is not None:
            chunk = chunk.select(chunk.weight > 0)
        standard = chunk.X - means.take(chunk.y, axis=0)
        standard *= scales.take(chunk.y, axis=0)
        powers = np.einsum("ij,ij->i", standard, standard) ** 2
        weighted = powers if chunk.weight is None else powers * chunk.weight
        sums += np.bincount(chunk.y, weighted, len(means))
    return sums
