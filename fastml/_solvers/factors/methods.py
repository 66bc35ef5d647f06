"""Two ways to a local maximum of the likelihood.

Each yields ever better estimates, with a guess at how far the discrepancy can still fall, and
ends if rounding error leaves it no step.
"""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from fastml._solvers.factors.likelihood import NOISE_FLOOR, Estimate, ProfilePoint, profile
from fastml._solvers.smooth.directions import Pair, two_loops
from fastml._typing import Array

Steps = Iterator[tuple[Estimate, float]]

MEMORY = 5  # curvature changes quickly as a noise variance falls, so older steps mislead
LONGEST_STEP = 2.0  # in the logarithm of a noise variance
BACKTRACKS = 0.3 ** np.arange(6)
SUFFICIENT_SHARE = 1e-4  # of the fall that the gradient promises
ROUNDING = 1e-14


def quasi_newton(root: Array, noise: Array, k: int) -> Steps:
    """L-BFGS on the profile likelihood in log noise, from the diagonal of Fisher's information."""
    point = profile(root, noise, k)
    pairs: deque[Pair] = deque(maxlen=MEMORY)
    while True:
        free = (point.estimate.noise > NOISE_FLOOR) | (point.gradient < 0)
        gradient = point.gradient * free
        # Towards zero noise the information vanishes faster than the gradient, which is then
        # the true curvature.
        curvature = np.maximum(np.maximum(point.curvature, abs(gradient)), ROUNDING)
        step = two_loops(gradient, pairs, partial(np.multiply, 1 / curvature)) * free
        yield point.estimate, max(gradient @ step, gradient @ (gradient / curvature))

        found = _line_search(root, point, step, k)
        if found is None:
            if not pairs:
                return
            pairs.clear()
            continue
        move = np.log(found.estimate.noise / point.estimate.noise)
        change = (found.gradient - point.gradient) * free
        if (product := move @ change) > 0:
            pairs.append((move, change, product))
        else:
            pairs.clear()
        point = found


def _line_search(root: Array, point: ProfilePoint, step: Array, k: int) -> ProfilePoint | None:
    discrepancy, _, noise = point.estimate
    step = step * (LONGEST_STEP / max(LONGEST_STEP, abs(step).max()))
    for length in BACKTRACKS:
        trial = profile(root, np.maximum(noise * np.exp(-length * step), NOISE_FLOOR), k, point)
        promised = max(float(point.gradient @ np.log(noise / trial.estimate.noise)), 0)
        if trial.estimate.discrepancy < discrepancy - SUFFICIENT_SHARE * promised:
            return trial
    return None


def expectation_maximisation(root: Array, noise: Array, k: int) -> Steps:
    """Rubin and Thayer's (1982) EM. The root's rows stand in for the data's."""
    loadings = profile(root, noise, k).estimate.loadings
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
