"""Two ways to a local maximum of the likelihood.

Each yields ever better estimates, with a guess at how far the discrepancy can still fall, and
ends if rounding error leaves it no step.
"""

import math
from collections.abc import Iterator

import numpy as np

from fastml._ext.factors import Climb
from fastml._solvers.factors.likelihood import NOISE_FLOOR, Estimate
from fastml._typing import Array

Steps = Iterator[tuple[Estimate, float]]

ROUNDING = 1e-14


def quasi_newton(root: Array, climb: Climb) -> Steps:
    """L-BFGS on the profile likelihood."""
    yield Estimate(*climb.estimate()), climb.remaining
    while climb.step():
        yield Estimate(*climb.estimate()), climb.remaining


def expectation_maximisation(root: Array, climb: Climb) -> Steps:
    """Rubin and Thayer's (1982) EM. The root's rows stand in for the data's."""
    _, loadings, noise = climb.estimate()
    previous, previous_fall = math.inf, math.inf
    while True:
        weights, posterior, log_determinant = posterior_of_factors(loadings, noise)
        factors = root @ weights.T
        misfit = np.square(root - factors @ loadings).sum(axis=0) / noise
        discrepancy = log_determinant + misfit.sum() + np.square(factors).sum()
        fall = previous - discrepancy
        if fall <= 0:
            return
        # Falls shrink geometrically, so the rest of them sum to this (Aitken's estimate).
        remaining = fall / (1 - fall / previous_fall) if fall < previous_fall else math.inf
        yield Estimate(discrepancy, loadings, noise), remaining

        loadings = np.linalg.solve(factors.T @ factors + posterior, factors.T @ root)
        residuals = np.square(root - factors @ loadings).sum(axis=0)
        noise = np.maximum(residuals + (posterior @ loadings * loadings).sum(axis=0), NOISE_FLOOR)
        previous, previous_fall = discrepancy, fall


def posterior_of_factors(loadings: Array, noise: Array) -> tuple[Array, Array, float]:
    """Given a centred row x, the factors have mean ``weights @ x`` and a fixed covariance.

    Returns the weights, that covariance, and the log determinant of x's.
    """
    units = np.sqrt(noise)
    turn, lengths, axes = np.linalg.svd(loadings / units, full_matrices=False)
    lengths[lengths < ROUNDING * lengths.max(initial=0)] = 0  # small noise would magnify these
    strengths = 1 + lengths**2
    weights = (turn * (lengths / strengths)) @ axes / units
    return weights, (turn / strengths) @ turn.T, np.log(noise).sum() + np.log(strengths).sum()
