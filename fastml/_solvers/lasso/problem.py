"""The lasso on a data set: which form to hold it in, and solving it for one alpha or a path.

The objective is the weighted mean of ``(y - X b - intercept)² / 2``, plus alpha times the penalty.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.coordinate import Penalty
from fastml._solvers.lasso.columns import Columns, SparseColumns, normalised_scatter
from fastml._solvers.lasso.quadratic import GramQuadratic, Quadratic
from fastml._solvers.lasso.working_set import WorkingSet
from fastml._solvers.loss_sums import count_stored
from fastml._solvers.moments import Moments, moments
from fastml._solvers.progress import Progress
from fastml._typing import Array

GAP_PER_TOL = 1e-2  # the default tol of 1e-4 certifies the objective to 1e-6
# Up to these widths, the whole Gram matrix costs less than the passes of a working set.
GRAM_WIDTH = 256
TALL_GRAM_WIDTH = 400  # for each target, where X is dense and has no fewer rows than columns
DISTRIBUTED_GRAM_WIDTH = 640  # the same where a pass is dearer
PATH_GRAM_WIDTH = 4096  # a path makes a pass per alpha; this Gram matrix takes 128 MB
GRAM_PER_STORED = 16  # a sweep reads this many of its entries in the time of one sparse value
APPROACH_ROUNDS = 10


class Solution(NamedTuple):
    coef: Array
    intercept: float
    gap: float
    n_iter: int
    converged: bool


class Path(NamedTuple):
    coefs: Array  # (n_alphas, n_features)
    intercepts: Array
    gaps: Array
    n_iters: list[int]
    converged: bool


@dataclass
class Problem:
    """The data, in a form that serves any penalty."""

    solver: Callable[[Penalty], Quadratic | WorkingSet]
    mean: Array  # of X's columns, then of y; zeros without an intercept
    correlations: Array  # X'y
    underdetermined: bool = False  # whether nearly as many columns could enter as there are rows

    def intercept(self, coef: Array) -> Array:
        return self.mean[-1] - np.einsum("...d,d", coef, self.mean[:-1])

    def largest_alpha(self, penalty: Penalty) -> float:
        """The smallest alpha at which every penalised coefficient is zero."""
        pull, free = self.correlations, (penalty.l1 == 0) & (penalty.l2 == 0)
        if free.all():
            return 0.0
        if free.any():  # what they explain must be taken out first
            solver = self.solver(Penalty(np.where(free, 0, 1e300), penalty.l2, penalty.positive))
            coef = np.zeros(len(free))
            any(solver.improve(coef, 1.0, 1e-12) for _ in range(100))
            pull = solver.correlations
        pull = np.maximum(pull, 0) if penalty.positive else np.abs(pull)
        return float(np.max(pull[~free] / penalty.l1[~free]))

    def solve(
        self,
        penalty: Penalty,
        alpha: float,
        start: Array,
        tol: float,
        max_iter: int,
        progress: Progress,
    ) -> Solution:
        solver, coef = self.solver(penalty), _feasible_copy(start, penalty)
        n_iter, finished = 0, False
        if self.underdetermined and not coef.any():
            for larger in self._approach(penalty, alpha):
                any(solver.improve(coef, larger, 1e-3) for _ in range(APPROACH_ROUNDS))

        def solution() -> Solution:
            return Solution(coef.copy(), float(self.intercept(coef)), solver.gap, n_iter, finished)

        for n_iter in progress.iterations(max_iter):  # noqa: B007  (solution reads it)
            finished = solver.improve(coef, alpha, GAP_PER_TOL * tol)
            finished |= progress.report(solver.objective, solution)
            if finished:
                break
        return solution()

    def _approach(self, penalty: Penalty, alpha: float) -> list[float]:
        """Alphas to pass through on the way down to a small one.

        Started from zero, descent would take on more columns than there are rows, and shed them
        only slowly.
        """
        if alpha == 0 or not penalty.l1.any():
            return []
        steps = 0.01 * self.largest_alpha(penalty) * 0.3 ** np.arange(25)
        return list(steps[steps > 2 * alpha])

    def path(
        self, penalty: Penalty, alphas: Array, start: Array, tol: float, max_iter: int
    ) -> Path:
        """Solve for each alpha in turn, starting from the answer for the one before."""
        solver, coef = self.solver(penalty), _feasible_copy(start, penalty)
        coefs, gaps = np.empty((len(alphas), len(coef))), np.empty(len(alphas))
        n_iters, converged = [], True
        for i, alpha in enumerate(alphas.tolist()):
            if i > 1 and alphas[i - 1] < alphas[i - 2]:
                reach = (alphas[i - 1] - alpha) / (alphas[i - 2] - alphas[i - 1])
                _extrapolate(coef, coefs[i - 2], min(reach, 1.0))
            n_iter = 1
            while not solver.improve(coef, alpha, GAP_PER_TOL * tol):
                if n_iter == max_iter:
                    converged = False
                    break
                n_iter += 1
            coefs[i], gaps[i] = coef, solver.gap
            n_iters.append(n_iter)
        return Path(coefs, self.intercept(coefs), gaps, n_iters, converged)


def prefers_gram(rows: Rows, *, for_path: bool = False, n_targets: int = 1) -> bool:
    widest = GRAM_WIDTH
    if not rows.is_sparse and rows.n_rows >= rows.n_features:
        widest = n_targets * (TALL_GRAM_WIDTH if rows.in_memory else DISTRIBUTED_GRAM_WIDTH)
    if rows.n_features <= min(widest, PATH_GRAM_WIDTH):
        return True
    if not for_path or rows.n_features > min(3 * rows.n_rows, PATH_GRAM_WIDTH):
        return False
    return not rows.is_sparse or rows.n_features**2 <= GRAM_PER_STORED * count_stored(rows)


def pose(rows: Rows, fit_intercept: bool, *, for_path: bool = False) -> Problem:
    """The problem for rows with one target."""
    if prefers_gram(rows, for_path=for_path):
        problem = from_moments(moments(rows, targets=True), fit_intercept)
    else:
        data = _measure(rows, fit_intercept)
        problem = Problem(partial(WorkingSet, data), data.mean, data.at_zero.correlations)
    problem.underdetermined = 2 * rows.n_features > rows.n_rows
    return problem


def one_target(block: Block, target: int) -> Block:
    return Block(block.X, block.y[:, target].copy(), block.weight, block.start)


def from_moments(summary: Moments, fit_intercept: bool) -> Problem:
    """The problem from the full moments of X with y as its last column."""
    scatter = normalised_scatter(summary, fit_intercept)
    gram, correlations = np.ascontiguousarray(scatter[:-1, :-1]), scatter[-1, :-1]
    solver = partial(GramQuadratic, gram, correlations, scatter[-1, -1])
    return Problem(solver, summary.mean * fit_intercept, correlations)


def _measure(rows: Rows, fit_intercept: bool) -> Columns:
    if not (rows.is_sparse and rows.in_memory):
        return Columns(rows, fit_intercept)
    block = rows.local("", "")
    if block.weight is not None and not block.weight.all():
        rows = MemoryRows(block.select(block.weight.nonzero()[0]))
    return SparseColumns(rows, fit_intercept)


def _extrapolate(coef: Array, before: Array, reach: float) -> None:
    """While the signs hold, the lasso's path is a straight line."""
    support = coef.nonzero()[0]
    now = coef[support]
    ahead = now + reach * (now - before[support])
    coef[support] = np.where(np.sign(ahead) == np.sign(now), ahead, 0)


def _feasible_copy(start: Array, penalty: Penalty) -> Array:
    return np.maximum(start, 0.0) if penalty.positive else np.array(start, np.float64)
