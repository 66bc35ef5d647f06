"""Choosing among the methods, score by score.

Dual coordinate descent has cheap steps, but needs very many where columns differ in scale or C is
large. So it runs for about as long as a second-order method would take, which then takes over.
"""

from itertools import islice

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._ext.checks import require_finite
from fastml._ext.dual import DualDescent
from fastml._solvers.blas import serial_blas
from fastml._solvers.linear_svm.design import MAX_FACTORED
from fastml._solvers.linear_svm.problem import Problem, class_hinges, tube_hinges
from fastml._solvers.linear_svm.working_set import improve, working_set_size
from fastml._solvers.moments import block_moments
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth import minimise
from fastml._typing import Matrix

GAP_CUT = 0.01  # a round of descent aims at this share of the last gap
MAX_ROUNDS = 50
FULL_ROUNDS = 8  # rounds that miss their aim and together use up the budget
MAX_MULTIPLIERS = 1 << 24  # of the scores that descend side by side

# Rough costs in nanoseconds, of which only the ratios matter.
VISIT, DENSE_VALUE, SPARSE_VALUE = 20.0, 0.25, 1.0
NEWTON_STEP, MULTIPLY_ADD = 100_000.0, 0.02
NEWTON_STEPS = 20
FEWEST_EPOCHS = 15  # descent is not worth starting with fewer
SMOOTH_EPOCHS = 60  # about what Newton's method costs on a squared loss
CG_EPOCHS = 3000
NARROW = 200  # sparse columns, up to which a Hessian is cheap


def fit_linear_svm(
    rows: Rows,
    objective: Objective,
    n_scores: int,
    *,
    fit_intercept: bool,
    tol: float,
    max_iter: int,
    progress: Progress,
) -> LinearFit:
    """Minimise a hinge or epsilon-insensitive loss, or its square, under a unit L2 or L1 penalty.

    The relative gap reached is `tol`, or its `relative_accuracy` for a squared loss.
    """
    settings = {"fit_intercept": fit_intercept, "tol": tol, "progress": progress}
    squared = objective.loss.name.startswith("squared")
    is_wide = rows.n_features > (NARROW if rows.is_sparse else max(NARROW, rows.n_rows / 2))
    if squared and (objective.penalty.l1 or not (rows.in_memory and is_wide)):
        return minimise(rows, objective, n_scores, max_iter=max_iter, **settings)

    block = rows.local(f"The {objective.loss.name} loss", f"Use 'squared_{objective.loss.name}'")
    run = _Run(block, objective, n_scores, fit_intercept, max_iter, progress)
    if not objective.penalty.l1:
        run.descend(relative_accuracy(tol) if squared else tol, squared)
    if not squared:
        with serial_blas:
            run.finish(tol)
    fit = run.fit()
    if run.stopped or run.solved.all():
        return fit
    if squared and fit.n_iter < max_iter:
        rest = minimise(rows, objective, n_scores, max_iter=max_iter - fit.n_iter, **settings)
        return rest._replace(n_iter=fit.n_iter + rest.n_iter)
    advice = "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
    warn_unconverged("The linear support vector machine", fit.n_iter, advice)
    return fit


class _Run:
    """Every score's best weights so far. Rows and float targets are centred, if that is free."""

    def __init__(
        self,
        block: Block,
        objective: Objective,
        n_scores: int,
        fit_intercept: bool,
        max_iter: int,
        progress: Progress,
    ) -> None:
        self.shift, self.origin = None, 0.0
        if fit_intercept and not sp.issparse(block.X):
            self.shift = block_moments(block, "diagonal").mean
        else:
            require_finite(block.X)
        cost = objective.scale * (np.ones(block.n_rows) if block.weight is None else block.weight)
        if not cost.all():
            block, cost = block.select(np.flatnonzero(cost)), cost[cost > 0]
        if not 0 < cost.sum() < np.inf:
            raise ValueError("C times the weights must be positive for some sample, and finite.")
        self.X, self.y, self.cost = block.X, block.y, cost
        self.classify = block.y.dtype.kind == "i"
        if fit_intercept and not self.classify:
            self.origin = float(np.median(self.y[:: len(cost) // 1000 + 1]))
            self.y = self.y - self.origin
        self.positives = np.arange(n_scores, dtype=np.int32) + (n_scores == 1)
        self.loss, self.l1 = objective.loss, bool(objective.penalty.l1)
        self.fit_intercept, self.max_iter, self.progress = fit_intercept, max_iter, progress

        self.coef, self.intercept = np.zeros((n_scores, block.X.shape[1])), np.zeros(n_scores)
        excess = 1 if self.classify else np.maximum(np.abs(self.y) - self.loss.epsilon, 0)
        power = 2 if self.loss.name.startswith("squared") else 1
        self.objectives = np.full(n_scores, (cost * excess**power).sum())
        self.rounds, self.solved = np.zeros(n_scores, int), np.zeros(n_scores, bool)
        self.stopped = False  # by a callback

    def fit(self) -> LinearFit:
        moved = 0 if self.shift is None else np.einsum("kd,d->k", self.coef, self.shift)
        return LinearFit(self.coef, self.intercept + self.origin - moved, int(self.rounds.max()))

    def _report(self) -> None:
        snapshot = lambda: self.fit()._replace(coef=self.coef.copy())
        self.stopped = self.progress.report(float(self.objectives.sum()), snapshot)

    def descend(self, tol: float, squared: bool) -> None:
        """Dual coordinate descent, for as long as it may pay."""
        n_epochs = SMOOTH_EPOCHS if squared else _epochs_per_interior_point(self.X)
        if n_epochs < FEWEST_EPOCHS:
            return
        X = self.X
        if isinstance(X, np.ndarray) and X.strides[1] != X.itemsize:
            X = np.ascontiguousarray(X)
        group = max(MAX_MULTIPLIERS // len(self.cost), 2)
        for first in range(0, len(self.coef), group):
            if not self.stopped:
                self._descend_group(X, slice(first, first + group), tol, squared, n_epochs)

    def _descend_group(
        self, X: Matrix, group: slice, tol: float, squared: bool, n_epochs: float
    ) -> None:
        positives, intercept = self.positives[group], None
        if self.fit_intercept:
            intercept = np.zeros(len(positives))
            if self.classify:  # the mean label
                intercept = 2 * np.bincount(self.y, self.cost, positives[-1] + 1)[positives]
                intercept = intercept / self.cost.sum() - 1
        descent = DualDescent(
            X, self.y, self.cost, self.shift, positives, intercept, self.loss.epsilon, squared, 0
        )
        objectives, solved, rounds = self.objectives[group], self.solved[group], self.rounds[group]
        gaps, spent = objectives.copy(), np.zeros(len(positives))
        for _ in self.progress.iterations(min(self.max_iter, MAX_ROUNDS)):
            going = ~solved & (spent < n_epochs)
            goals = np.where(going, np.maximum(GAP_CUT * gaps, tol / 2 * objectives), np.inf)
            found, gaps[going], epochs = descent.advance(
                goals, max(n_epochs / FULL_ROUNDS, FEWEST_EPOCHS)
            )
            spent[going] += epochs
            rounds += going
            if not np.isfinite(found + gaps[going]).all():
                return
            objectives[going] = found
            solved[:] = gaps <= tol * objectives
            self.coef[group], self.intercept[group] = descent.coef, descent.intercept
            self._report()
            if self.stopped or (solved | (spent >= n_epochs)).all():
                return

    def finish(self, tol: float) -> None:
        """The interior-point method, for each score that is still unsolved."""
        for k in np.flatnonzero(~self.solved):
            if self.classify:
                hinges = class_hinges(self.y == self.positives[k])
            else:
                hinges = tube_hinges(self.y, self.loss.epsilon)
            problem = Problem(self.X, *hinges, self.cost, self.shift, self.fit_intercept, self.l1)
            for solution in islice(improve(problem, tol), self.max_iter - self.rounds[k]):
                self.rounds[k] += 1
                self.solved[k] = solution.is_within(tol)
                if self.solved[k] or solution.objective < self.objectives[k]:
                    self.coef[k], self.intercept[k], self.objectives[k] = solution[:3]
                self._report()
                if self.stopped:
                    return


def _epochs_per_interior_point(X: Matrix) -> float:
    n, d = X.shape
    value_cost = SPARSE_VALUE * X.nnz / n if sp.issparse(X) else DENSE_VALUE * d
    size = working_set_size(n, d)
    order = min(size, d)
    if order > MAX_FACTORED:
        return CG_EPOCHS
    step = NEWTON_STEP + size * (2 * VISIT + 3 * DENSE_VALUE * order)
    step += MULTIPLY_ADD * order**2 * (size / 2 + d)
    return min(NEWTON_STEPS * step / (n * (VISIT + value_cost)), CG_EPOCHS)
