"""The best of the likelihood's local maxima.

There are several unless the data clearly holds just k factors, so other starts are tried then.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._solvers.eigen import top_eigenpairs
from fastml._solvers.factors.likelihood import NOISE_FLOOR, Estimate, Sample, profile
from fastml._solvers.factors.methods import Steps, expectation_maximisation, quasi_newton
from fastml._solvers.progress import Progress
from fastml._typing import Array

METHODS = {"lbfgs": quasi_newton, "em": expectation_maximisation}
# The shares of `tol` that the log-likelihood may have left to gain: in total, and per row.
# Digits are cheap for L-BFGS and dear for EM.
TOLERANCE_SHARES = {"lbfgs": (1e-2, 5e-7), "em": (1e-1, 5e-4)}

CLEAR_GAP = 0.1  # the strongest factor left out over the weakest one kept
RANDOM_STARTS = 8
AGREEING_STARTS = 4  # the search ends early if this many have all met the same maximum
RANDOM_RANGE = 4.0  # of a random start's log noise
SMALLEST_START = 1e-3
# A later run is dropped once this many times its own guess of the fall would not make it best,
# or once its noise is this close to the best run's.
OPTIMISM = 30
SAME_NOISE = 0.03
SAME_DISCREPANCY = 1e-6


class Run(NamedTuple):
    estimate: Estimate
    losses: list[float]  # the negated mean log-likelihood of each iteration
    converged: bool = True
    stopped: bool = False  # by a callback


def fit_factors(
    sample: Sample,
    k: int,
    *,
    method: str,
    noise: Array | None,
    tol: float,
    max_iter: int,
    progress: Progress,
) -> Run:
    """Fit up to k factors, from `noise` alone if it is given. Call it under `serial_blas`."""
    root, n_features = sample.root, sample.root.shape[1]
    k = min(k, sample.rank)
    saturated = k >= min(sample.rank, n_features - 1)
    if k == 0:
        estimate = Estimate(n_features, np.zeros((0, n_features)), np.ones(n_features))
        return _follow(sample, iter([(estimate, 0.0)]), 0, max_iter, progress, None)

    of_total, of_row = TOLERANCE_SHARES[method]
    tol *= 2 * min(of_total / sample.weight, of_row)

    def run_from(start: Array, best: Run | None = None) -> Run:
        steps = METHODS[method](root, np.clip(start, NOISE_FLOOR, 1), k)
        return _follow(sample, steps, tol, max_iter, progress, best)

    if noise is not None:
        return run_from(noise)
    if saturated:
        return run_from(_exact_noise(sample, k))
    best = run_from(_regression_noise(sample, k))
    if best.stopped or _is_clear(root, best.estimate):
        return best

    maxima = [best.estimate.noise]
    for start in _other_starts(sample, k, maxima):
        run = run_from(start, best)
        if run.estimate.discrepancy < best.estimate.discrepancy - max(SAME_DISCREPANCY, tol):
            best = run
        if run.stopped:
            return best._replace(stopped=True)
        maxima.append(run.estimate.noise)
    return best


def _follow(
    sample: Sample, steps: Steps, tol: float, max_iter: int, progress: Progress, best: Run | None
) -> Run:
    losses: list[float] = []
    constant = sample.constant_loss()
    for _, (estimate, remaining) in zip(progress.iterations(max_iter), steps):
        losses.append(float(estimate.discrepancy / 2 + constant))
        if progress.report(losses[-1], partial(Run, estimate, losses)):
            return Run(estimate, losses, converged=False, stopped=True)
        if remaining <= tol or (best and _is_hopeless(estimate, remaining, best.estimate)):
            return Run(estimate, losses)
    return Run(estimate, losses, converged=len(losses) < max_iter)


def _is_hopeless(estimate: Estimate, remaining: float, best: Estimate) -> bool:
    behind = estimate.discrepancy - best.discrepancy
    return behind > OPTIMISM * remaining or (behind > 0 and _agree(estimate.noise, best.noise))


def _agree(noise: Array, other: Array) -> bool:
    return bool(abs(noise - other).max() < SAME_NOISE)


def _is_clear(root: Array, estimate: Estimate) -> bool:
    k = len(estimate.loadings)
    loadings = profile(root, estimate.noise, k + 1).estimate.loadings
    terms = np.square(loadings) / estimate.noise
    # A factor that copies one column looks strong, but could as well copy another.
    weakest_kept = (terms[:k].sum(axis=1) - terms[:k].max(axis=1)).min()
    return bool(terms[k].sum() < CLEAR_GAP * weakest_kept)


def _exact_noise(sample: Sample, k: int) -> Array:
    """With this many factors, any noise up to R's smallest eigenvalue reproduces R."""
    n_features = sample.root.shape[1]
    if sample.rank < n_features:
        return np.zeros(n_features)
    smallest = top_eigenpairs(sample.root @ sample.root.T, n_features)[0][-1]
    return np.full(n_features, smallest / 2 if k == n_features else smallest)


def _regression_noise(sample: Sample, k: int) -> Array:
    """Jöreskog's start: most of what regression on the other columns leaves unexplained."""
    n_features = sample.root.shape[1]
    if sample.unexplained is None:
        return np.full(n_features, 0.5)
    return np.maximum((1 - k / (2 * n_features)) * sample.unexplained, SMALLEST_START)


def _other_starts(sample: Sample, k: int, maxima: list[Array]) -> Iterator[Array]:
    """What k principal components leave unexplained, under various scalings of the columns."""
    n_features, rng = sample.root.shape[1], np.random.default_rng(0)

    def unexplained(noise: Array) -> Array:
        loadings = profile(sample.root, noise, k).estimate.loadings
        return np.maximum(1 - np.square(loadings).sum(axis=0), SMALLEST_START)

    yield unexplained(np.ones(n_features))
    for _ in range(RANDOM_STARTS):
        if len(maxima) == AGREEING_STARTS and all(_agree(maxima[0], other) for other in maxima):
            break
        yield unexplained(np.exp(rng.uniform(-RANDOM_RANGE, 0, n_features)))
    # Unit noise in the columns' own units is the customary start. As the last, it matters only
    # if it leads to a higher maximum than all those that ignore units.
    deviations = sample.deviations[sample.deviations > 0]
    yield unexplained(np.clip(deviations, NOISE_FLOOR**0.5, NOISE_FLOOR**-0.5) ** -2.0)
