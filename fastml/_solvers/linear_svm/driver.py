"""Choosing among the methods, score by score.

Dual coordinate descent has cheap steps, but needs very many where columns differ in scale or C is
large. So it runs only where it has a chance, and only for about as long as a second-order method
would take, which then takes over.
"""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.checks import require_finite
from fastml._ext.dual import DualDescent
from fastml._solvers.blas import serial_blas
from fastml._solvers.linear_svm.columns import improve_by_columns
from fastml._solvers.linear_svm.costs import epoch_time, interior_point_time, rotation_time
from fastml._solvers.linear_svm.problem import Problem, class_hinges, tube_hinges
from fastml._solvers.linear_svm.row_space import Restore, rotate
from fastml._solvers.linear_svm.working_set import improve
from fastml._solvers.moments import block_moments
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth import minimise
from fastml._typing import Array, Matrix

GAP_CUT = 0.01  # a round of descent aims at this share of the last gap
MAX_ROUNDS = 40  # descent that needs more is held up by rounding
MAX_MULTIPLIERS = 1 << 24  # of the scores that descend side by side
FEWEST_EPOCHS = 12  # descent is not worth starting with fewer
FEWEST_WIDE_EPOCHS = 30  # the same, where nearly every row stays in play
MOST_EPOCHS = 5000  # about what conjugate gradients take, where nothing can be factored
NARROW = 200  # columns, up to which Newton's method is the fastest on a squared loss
EPOCHS_PER_REACH, HARD_REACH = 1.5, 1e4  # see worthwhile_epochs
PROBED_ROWS = 1000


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

    def newton(rows: Rows, n_scores: int, max_iter: int, progress: Progress) -> LinearFit:
        return minimise(
            rows, objective, n_scores,
            fit_intercept=fit_intercept, tol=tol, max_iter=max_iter, progress=progress,
        )  # fmt: skip

    squared = objective.loss.name.startswith("squared")
    is_wide = rows.n_features > (NARROW if rows.is_sparse else max(NARROW, rows.n_rows / 2))
    if squared and (objective.penalty.l1 or not (rows.in_memory and is_wide)):
        return newton(rows, n_scores, max_iter, progress)

    block = rows.local(f"The {objective.loss.name} loss", f"Use 'squared_{objective.loss.name}'")
    gap = relative_accuracy(tol) if squared else tol
    run = _Run(block, objective, n_scores, fit_intercept, gap, max_iter, progress)
    with serial_blas:
        if not objective.penalty.l1:
            run.rotate_if_wide()
            run.descend(run.worthwhile_epochs())
        if squared:
            run.finish_by(newton)
        else:
            run.finish()
        fit = run.fit()
    if not fit.coef.any():  # any other result comes from passes that check X
        require_finite(block.X)
    if not (run.stopped or run.solved.all()):
        advice = (
            "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
        )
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
        tol: float,
        max_iter: int,
        progress: Progress,
    ) -> None:
        cost = np.full(block.n_rows, float(objective.scale))
        if block.weight is not None:
            cost *= block.weight
        if sp.issparse(block.X) or not cost.all():
            require_finite(block.X)
        if not cost.all():
            block, cost = block.select(np.flatnonzero(cost)), cost[cost > 0]
        if not 0 < cost.sum() < np.inf:
            raise ValueError("C times the weights must be positive for some sample, and finite.")
        self.block, self.y, self.cost, self.origin = block, block.y, cost, 0.0
        self.classify = block.y.dtype.kind == "i"
        if fit_intercept and not self.classify:
            self.origin = float(np.median(self.y[:: len(cost) // PROBED_ROWS + 1]))
            self.y = self.y - self.origin
        self.positives = np.arange(n_scores, dtype=np.int32) + (n_scores == 1)
        self.loss, self.l1 = objective.loss, bool(objective.penalty.l1)
        self.squared = self.loss.name.startswith("squared")
        self.fit_intercept, self.tol = fit_intercept, tol
        self.max_iter, self.progress = max_iter, progress

        excess = 1 if self.classify else np.maximum(np.abs(self.y) - self.loss.epsilon, 0)
        self.null_objective = float((cost * excess ** (1 + self.squared)).sum())
        self.objectives = np.full(n_scores, self.null_objective)
        self.rounds, self.solved = np.zeros(n_scores, int), np.zeros(n_scores, bool)
        self.stopped = False  # by a callback
        self.restore: Restore | None = None
        self._start_on(block.X)

    def _start_on(self, X: Matrix) -> None:
        self.X, self.shift = X, None
        if sp.issparse(X):
            self.row_norm = float(np.einsum("i,i", X.data, X.data, dtype=float)) / X.shape[0]
        else:
            probe = X[:: X.shape[0] // PROBED_ROWS + 1]
            moments = block_moments(Block(probe), "diagonal")
            self.shift = moments.mean if self.fit_intercept else None
            squares = moments.scatter if self.fit_intercept else moments.about_origin()
            self.row_norm = float(squares.sum()) / len(probe)
        self.coef = np.zeros((len(self.solved), X.shape[1]))
        self.intercept = np.zeros(len(self.solved))

    def fit(self) -> LinearFit:
        coef, intercept = self.coef, self.intercept + self.origin - self._moved(self.coef)
        if self.restore is not None:
            coef, intercept = self.restore(coef, intercept)
        return LinearFit(coef, intercept, int(self.rounds.max()))

    def _moved(self, coef: Array) -> Array | float:
        return 0.0 if self.shift is None else coef @ self.shift

    def _report(self) -> None:
        def snapshot() -> LinearFit:
            fit = self.fit()
            return fit._replace(coef=fit.coef.copy())

        self.stopped = self.progress.report(float(self.objectives.sum()), snapshot)

    def _unsolved(self) -> Array:
        return np.flatnonzero(~self.solved & (self.rounds < self.max_iter) & (not self.stopped))

    def _epochs_in(self, time: float) -> float:
        """How many epochs each score can run in this time for each. They share two threads."""
        return min(time * min(len(self.solved), 2) / epoch_time(self.X), MOST_EPOCHS)

    def rotate_if_wide(self) -> None:
        """Move to the span of the rows, unless descent finishes in less time than that takes."""
        time = rotation_time(self.X)
        if time < math.inf:
            n_epochs = self._epochs_in(time / len(self.solved))
            self.descend(n_epochs if n_epochs > FEWEST_WIDE_EPOCHS else 0)
            if len(self._unsolved()):
                X, self.restore = rotate(self.X, self.fit_intercept, self.tol)
                self.solved[:], self.objectives[:] = False, self.null_objective
                self._start_on(X)

    def worthwhile_epochs(self) -> float:
        """For how long descent should be tried."""
        n, d = self.X.shape
        n_epochs = self._epochs_in(interior_point_time(self.X))
        if self.squared:
            return n_epochs if d > NARROW else 0
        # How far a row at its bound moves its own score, over how far the score has to move.
        usual_excess = self.null_objective / float(self.cost.sum())
        reach = float(self.cost.mean()) * self.row_norm / (usual_excess or math.inf)
        if self.restore is not None and reach > HARD_REACH:
            return 0  # it leaves rows right on their corners, where rotating back could cost dear
        is_tall = 1.5 * d < n and n_epochs < MOST_EPOCHS
        return 0 if is_tall and EPOCHS_PER_REACH * reach > n_epochs else n_epochs

    def descend(self, n_epochs: float) -> None:
        """Dual coordinate descent, for each score that is still unsolved."""
        if n_epochs < FEWEST_EPOCHS:
            return
        X, scores = self.X, self._unsolved()
        if isinstance(X, np.ndarray) and X.strides[1] != X.itemsize:
            X = np.ascontiguousarray(X)
        size = max(MAX_MULTIPLIERS // len(self.cost), 2)
        for first in range(0, len(scores), size):
            if not self.stopped:
                self._descend_group(X, scores[first : first + size], n_epochs)

    def _descend_group(self, X: Matrix, scores: Array, n_epochs: float) -> None:
        positives, intercept = self.positives[scores], None
        if self.fit_intercept:
            intercept = np.zeros(len(positives))
            if self.classify:  # the mean label
                intercept = 2 * np.bincount(self.y, self.cost, positives[-1] + 1)[positives]
                intercept = intercept / self.cost.sum() - 1
        descent = DualDescent(
            X, self.y, self.cost, self.shift, positives, intercept, self.loss.epsilon, self.squared
        )
        gaps, spent = np.full(len(scores), self.null_objective), np.zeros(len(scores))
        going = np.ones(len(scores), bool)
        for _ in self.progress.iterations(min(self.max_iter - self.rounds[scores].max(), MAX_ROUNDS)):
            goals = np.maximum(GAP_CUT * gaps, self.tol / 2 * self.objectives[scores])
            # Rounds grow, so that rows which dropped out too early do not wait long.
            length = min(FEWEST_EPOCHS + spent.max() / 3, n_epochs - spent[going].min())
            found, gaps[going], epochs = descent.advance(np.where(going, goals, np.inf), length)
            if not np.isfinite(found + gaps[going]).all():
                return
            spent[going] += epochs
            moved = scores[going]
            self.rounds[moved] += 1
            self.objectives[moved], self.solved[moved] = found, gaps[going] <= self.tol * found
            for slot, k in zip(np.flatnonzero(going), moved):
                self.coef[k], self.intercept[k] = descent.coef[slot], descent.intercept[slot]
            self._report()
            going = ~self.solved[scores] & (spent < n_epochs)
            if self.stopped or not going.any():
                return

    def finish(self) -> None:
        """The interior-point method, for each score that is still unsolved."""
        for k in self._unsolved():
            if self.classify:
                hinges = class_hinges(self.y == self.positives[k])
            else:
                hinges = tube_hinges(self.y, self.loss.epsilon)
            problem = Problem(self.X, *hinges, self.cost, self.shift, self.fit_intercept, self.l1)
            solutions = (improve_by_columns if self.l1 else improve)(problem, self.tol)
            for solution in islice(solutions, self.max_iter - self.rounds[k]):
                self.rounds[k] += 1
                self.solved[k] = solution.is_within(self.tol)
                if self.solved[k] or solution.objective < self.objectives[k]:
                    self.coef[k], self.intercept[k], self.objectives[k] = solution[:3]
                self._report()
                if self.stopped:
                    return

    def finish_by(self, newton: Callable[[Rows, int, int, Progress], LinearFit]) -> None:
        """Newton's method, which gives its own warnings, for each score that is still unsolved."""
        for k in self._unsolved():
            y = (self.y == self.positives[k]).astype(np.int32) if self.classify else self.y
            rows, progress = MemoryRows(Block(self.X, y, self.block.weight)), Progress()
            fit = newton(rows, 1, self.max_iter - int(self.rounds[k]), progress)
            self.coef[k], self.intercept[k] = (
                fit.coef[0],
                (fit.intercept + self._moved(fit.coef))[0],
            )
            self.objectives[k], self.solved[k] = progress.losses[-1], True
            self.rounds[k] += fit.n_iter
            self._report()
            if self.stopped:
                return
