"""The best of the likelihood's local maxima.

There are often several, unless the data clearly holds just k factors. So a first climb is followed
by quick ones from other starts, mostly random. None of them depends on the columns' units.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._ext.factors import Climb
from fastml._ext.subspace import Subspace
from fastml._solvers.eigen import top_eigenpairs
from fastml._solvers.factors.likelihood import NOISE_FLOOR, Estimate, Sample, leading_subspace
from fastml._solvers.factors.methods import Steps, expectation_maximisation, quasi_newton
from fastml._solvers.progress import Progress
from fastml._typing import Array

METHODS = {"lbfgs": quasi_newton, "em": expectation_maximisation}
# The shares of `tol` that the log-likelihood may have left to gain: in total, and per row.
# Digits are cheap for L-BFGS and dear for EM.
TOLERANCE_SHARES = {"lbfgs": (1e-2, 5e-7), "em": (1e-1, 5e-4)}
FIRST_GAIN = 1e-4  # for each column: the `tolerance` of a start's eigenvectors

# The search ends once it has done some work, in multiply-adds, and has either met its best maximum
# several times or tried enough starts. So small problems, where maxima are many, get more starts.
ENOUGH_MEETINGS = ((0, 9), (3e6, 5), (8e6, 3))  # (work, meetings)
ENOUGH_STARTS = ((0, 20), (6e6, 8), (2e7, 5))  # (work, starts)
STEP_OVERHEAD = 12_000
# With fewer rows than columns and few for each factor, factors that copy almost any set of columns
# are a maximum. The search then takes several times the work and starts.
FEW_ROWS_PER_FACTOR = 4
PATIENCE = 4
RIVAL_PATIENCE = 2  # also for fewer rows than columns, once a start has gone to another maximum
PRINCIPAL_ROUNDS = 10
PRINCIPAL_CHANGE = 0.01  # a round that changes no noise by a larger share is the last
SAME_DISCREPANCY = 1e-6
MAX_PAIRED_COLUMNS = 256  # with more, comparing all pairs would cost as much as a climb

# These three are relative to each column's scale of noise.
RANDOM_RANGE = 3.0  # of a random start's logarithm
SMALLEST_START = 1e-3
SAME_NOISE = 0.05
SCALE_ROUNDS = 3

Rule = Callable[[int, int, int], bool]  # whether so many steps, starts and meetings are enough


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
    if k == 0:
        estimate = Estimate(n_features, np.zeros((0, n_features)), np.ones(n_features))
        return _follow(sample, iter([(estimate, 0.0)]), 0, max_iter, progress)

    of_total, of_row = TOLERANCE_SHARES[method]
    tol *= 2 * min(of_total / sample.weight, of_row)
    searches = noise is None and k < min(sample.rank, n_features - 1)
    scales = _noise_scales(root) if searches else None
    climb = _new_climb(leading_subspace(root, k), root)

    def run_from(start: Array, vectors: Array | None = None, n_iter: int = max_iter) -> Run:
        climb.start(start, vectors)
        return _follow(sample, METHODS[method](root, climb), tol, n_iter, progress)

    if noise is not None:
        # Noise far below what its own loadings leave over would take many steps to grow.
        return run_from(np.maximum(noise, _left_over(climb, noise) / 2))
    if scales is None:
        return run_from(_exact_noise(sample, k))

    first = run_from(_regression_noise(sample, k, scales))
    spare = max_iter - len(first.losses)
    if first.stopped or not spare:
        return first
    better = _find_better(climb, first.estimate.noise, scales, _stopping_rule(sample, k), max_iter)
    if better is None:
        return first
    last = run_from(*better, spare)
    return last._replace(losses=first.losses + last.losses)


def _new_climb(subspace: Subspace, root: Array) -> Climb:
    return Climb(subspace, NOISE_FLOOR, FIRST_GAIN * root.shape[1])


def _follow(sample: Sample, steps: Steps, tol: float, max_iter: int, progress: Progress) -> Run:
    losses: list[float] = []
    constant = sample.constant_loss()
    for _, (estimate, remaining) in zip(progress.iterations(max_iter), steps):
        losses.append(float(estimate.discrepancy / 2 + constant))
        if progress.report(losses[-1], partial(Run, estimate, losses)):
            return Run(estimate, losses, converged=False, stopped=True)
        if remaining <= tol:
            return Run(estimate, losses)
    return Run(estimate, losses, converged=len(losses) < max_iter)


def _find_better(
    climb: Climb, noise: Array, scales: Array, is_enough: Rule, max_steps: int
) -> tuple[Array, Array] | None:
    """The noise and eigenvectors of a higher maximum than the one near `noise`, if any is found."""
    rng, margins = np.random.default_rng(0), SAME_NOISE * scales
    climb.start(noise)
    best = climb.chase(math.inf, noise, margins, SAME_DISCREPANCY, max_steps)[0]
    better, n_starts, n_meetings = None, 0, 1
    while not is_enough(climb.n_steps, n_starts, n_meetings):
        if n_starts:
            climb.start(scales * np.exp(rng.uniform(-RANDOM_RANGE, 0, len(scales))))
        else:
            climb.start(_principal_noise(climb, len(scales)))
        goal = best - 2 * SAME_DISCREPANCY
        discrepancy, met = climb.chase(goal, noise, margins, SAME_DISCREPANCY, max_steps)
        n_starts, n_meetings = n_starts + 1, n_meetings + met
        if discrepancy < goal:
            best, _, noise = climb.estimate()
            better, n_meetings = (noise, climb.vectors()), n_meetings if met else 1
    return better


def _stopping_rule(sample: Sample, k: int) -> Rule:
    size, n_features = sample.root.shape
    step_work = STEP_OVERHEAD + k * (size + 8 * k) * (n_features + 8 * k)
    is_wide = sample.rank < n_features
    least_patience = PATIENCE if is_wide and sample.rank < FEW_ROWS_PER_FACTOR * k else 1

    def is_enough(n_steps: int, n_starts: int, n_meetings: int) -> bool:
        doubt = RIVAL_PATIENCE if is_wide and n_meetings <= n_starts else 1
        patience = least_patience * doubt
        work, meetings = n_steps * step_work / patience, n_meetings / math.sqrt(doubt)
        return any(work >= least and meetings >= n for least, n in ENOUGH_MEETINGS) or any(
            work >= least and n_starts >= n * patience for least, n in ENOUGH_STARTS
        )

    return is_enough


def _left_over(climb: Climb, noise: Array) -> Array:
    """What the best loadings for this noise leave of each column's variance."""
    climb.start(noise)
    return 1 - np.square(climb.estimate()[1]).sum(axis=0)


def _principal_noise(climb: Climb, n_features: int) -> Array:
    """Iterated principal factors, which is how scikit-learn begins on standardised columns.

    Their short steps often lead to another maximum than L-BFGS's long ones.
    """
    noise = np.ones(n_features)
    for _ in range(PRINCIPAL_ROUNDS):
        previous, noise = noise, _left_over(climb, noise)
        if (abs(noise - previous) <= PRINCIPAL_CHANGE * noise).all():
            break
    return noise


def _noise_scales(root: Array) -> Array:
    """What one strong factor leaves of each column.

    An outlier is such a factor. It makes the columns' variances a poor guide to their noise.
    """
    climb, scales = _new_climb(Subspace(root, root[:, :1].T), root), np.ones(root.shape[1])
    for _ in range(SCALE_ROUNDS):
        climb.start(scales)
        residuals = np.maximum(climb.residuals(), NOISE_FLOOR)
        # Without a column's own part in the factor, so that it cannot come to explain itself.
        leverages = np.maximum(1 - residuals, NOISE_FLOOR) / scales
        scales = residuals / np.maximum(np.square(1 - leverages / leverages.sum()), residuals)
    return scales


def _exact_noise(sample: Sample, k: int) -> Array:
    """With this many factors, any noise up to R's smallest eigenvalue reproduces R."""
    n_features = sample.root.shape[1]
    if sample.rank < n_features:
        return np.zeros(n_features)
    smallest = top_eigenpairs(sample.root @ sample.root.T, n_features)[0][-1]
    return np.full(n_features, smallest / 2 if k == n_features else smallest)


def _regression_noise(sample: Sample, k: int, scales: Array) -> Array:
    """Jöreskog's start: most of what regression on the other columns leaves unexplained.

    Where they leave nothing, it is regression on the one most like it.
    """
    unexplained, n_features = sample.unexplained, len(scales)
    if unexplained is None:
        if n_features > MAX_PAIRED_COLUMNS:
            return scales / 2
        correlations = sample.root.T @ sample.root
        np.fill_diagonal(correlations, 0)
        unexplained = 1 - np.square(correlations).max(axis=0)
    return np.maximum((1 - k / (2 * n_features)) * unexplained, SMALLEST_START * scales)
