"""Orienting loadings, which the likelihood fixes only up to a rotation."""

import numpy as np

from fastml._solvers.gaussians import leading_signs
from fastml._typing import Array

ORTHOMAX_WEIGHTS = {"varimax": 1.0, "quartimax": 0.0}
MAX_SWEEPS = 200
GAIN_TOLERANCE = 1e-14  # relative to the criterion


def orient(loadings: Array, noise: Array, rotation: str | None) -> Array:
    """The factors in use, strongest first, with fixed signs.

    Unrotated ones are independent given a row.
    """
    loadings = loadings[loadings.any(axis=1)]
    loadings = np.linalg.svd(loadings / np.sqrt(noise), full_matrices=False)[0].T @ loadings
    if rotation is not None:
        loadings = _orthomax(loadings, ORTHOMAX_WEIGHTS[rotation])
        loadings = loadings[np.argsort(-np.square(loadings).sum(axis=1), kind="stable")]
    return loadings * leading_signs(loadings)[:, None] if loadings.size else loadings


def _orthomax(loadings: Array, weight: float) -> Array:
    """Kaiser's method: turn each pair of factors by its best angle, until none gains.

    Unlike a gradient method, it also leaves a start that is the criterion's minimum, as that of
    symmetric data is.
    """
    k, n_features = loadings.shape
    for _ in range(MAX_SWEEPS):
        gain = 0.0
        for offset in range(k):  # pairs with the same sum modulo k are disjoint
            partners = (offset - np.arange(k)) % k
            first = np.flatnonzero(np.arange(k) < partners)
            second = partners[first]
            planes = loadings[first] + 1j * loadings[second]
            squares = planes * planes
            # Turning by φ changes the criterion as the real part of this times exp(-4iφ).
            swing = (squares * squares).sum(axis=1) - weight / n_features * squares.sum(axis=1) ** 2
            planes *= np.exp(-0.25j * np.angle(swing))[:, None]
            loadings[first], loadings[second] = planes.real, planes.imag
            gain += (abs(swing) - swing.real).sum()
        if gain <= GAIN_TOLERANCE * np.square(np.square(loadings)).sum():
            break
    return loadings
