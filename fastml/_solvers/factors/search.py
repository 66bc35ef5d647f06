"""The best of the likelihood's local maxima.

There are often several, unless the data clearly holds just k factors, so several starts are tried.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._ext.factors import Climb
from fastml._solvers.eigen import top_eigenpairs
from fastml._solvers.factors.likelihood import NOISE_FLOOR, Estimate, Sample, leading_subspace
from fastml._solvers.factors.methods import Steps, expectation_maximisation, quasi_newton
from fastml._solvers.progress import Progress
from fastml._typing import Array

METHODS = {"lbfgs": quasi_newton, "em": expectation_maximisation}
# The shares of `tol` that the log-likelihood may have left to gain: in total, and per row.
# Digits are cheap for L-BFGS and dear for EM.
TOLERANCE_SHARES = {"lbfgs": (1e-2, 5e-7), "em": (1e-1, 5e-4)}


class Effort(NamedTuple):
    random_starts: int
    agreeing_starts: int  # the search ends early if this many have all met the same maximum
    customary_steps: int  # of the customary iteration, before the last start leaves its path
    first_gain: float  # for each column: the `tolerance` of a start's eigenvectors


# In a small problem maxima are many, and starts are cheap.
FEW_COLUMNS = 64
THOROUGH, BRIEF = Effort(8, 5, 16, 1e-8), Effort(4, 3, 1, 1e-3)
RANDOM_RANGE = 4.0  # of a random start's log noise
SMALLEST_START = 1e-3
# A later run is dropped once this many times its own guess of the fall would not make it best,
# or once its noise is this close to the best run's.
OPTIMISM = 30
SAME_NOISE = 0.05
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
    subspace, effort = leading_subspace(root, k), THOROUGH if n_features <= FEW_COLUMNS else BRIEF

    def climb_from(start: Array) -> Climb:
        return Climb(subspace, start, NOISE_FLOOR, effort.first_gain * n_features)

    def run_from(start: Array, best: Run | None = None) -> Run:
        steps = METHODS[method](root, climb_from(start))
        return _follow(sample, steps, tol, max_iter, progress, best)

    if noise is not None:
        # Noise far below what its own loadings leave over would take many steps to grow.
        return run_from(np.maximum(noise, _unexplained(climb_from(noise)) / 2))
    if saturated:
        return run_from(_exact_noise(sample, k))
    best = run_from(_regression_noise(sample, k))
    if best.stopped:
        return best

    maxima = [best.estimate.noise]
    for start, droppable in _other_starts(sample, climb_from, effort, maxima):
        run = run_from(start, best if droppable else None)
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


def _unexplained(climb: Climb) -> Array:
    return 1 - np.square(climb.estimate()[1]).sum(axis=0)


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


def _other_starts(
    sample: Sample, climb_from: Callable[[Array], Climb], effort: Effort, maxima: list[Array]
) -> Iterator[tuple[Array, bool]]:
    """What k principal components leave unexplained, under various scalings of the columns.

    With each comes whether its run may be dropped for falling behind.
    """
    n_features, rng = sample.root.shape[1], np.random.default_rng(0)

    def unexplained(noise: Array, least: float = SMALLEST_START) -> Array:
        return np.maximum(_unexplained(climb_from(noise)), least)

    yield unexplained(np.ones(n_features)), True
    for _ in range(effort.random_starts):
        if len(maxima) == effort.agreeing_starts and all(map(partial(_agree, maxima[0]), maxima)):
            break
        yield unexplained(np.exp(rng.uniform(-RANDOM_RANGE, 0, n_features))), True
    # Unit noise in the columns' own units is the customary start. As the last, it matters only
    # if it leads to a higher maximum than all those that ignore units.
    deviations = sample.deviations[sample.deviations > 0]
    noise = np.clip(deviations, NOISE_FLOOR**0.5, NOISE_FLOOR**-0.5) ** -2.0
    for _ in range(effort.customary_steps):
        noise = unexplained(noise, NOISE_FLOOR)  # beside an outlier, all noise is a tiny share
    yield noise, effort is not THOROUGH
