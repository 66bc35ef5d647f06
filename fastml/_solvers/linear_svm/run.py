"""Every score's best weights so far, and the methods that improve them."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, MemoryRows
from fastml._data.sparse import narrowed
from fastml._ext.checks import require_finite
from fastml._ext.dual import DualDescent
from fastml._solvers.linear_svm.columns import improve_by_columns, takes_all_columns
from fastml._solvers.linear_svm.costs import (
    NARROW,
    WIDE_EPOCHS,
    epochs_in,
    interior_point_time,
    rotated_descent_time,
    rotation_time,
    suits_side_by_side,
)
from fastml._solvers.linear_svm.design import MAX_FACTORED, used_columns
from fastml._solvers.linear_svm.interior import interior_points
from fastml._solvers.linear_svm.problem import Problem, Solution, class_hinges, tube_hinges
from fastml._solvers.linear_svm.rounded import round_corners
from fastml._solvers.linear_svm.row_space import Restore, rotate
from fastml._solvers.linear_svm.working_set import improve
from fastml._solvers.moments import block_moments
from fastml._solvers.objective import LinearFit, Objective
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.newton import VANISHED
from fastml._typing import Array, Matrix

GAP_CUT = 0.003  # a round of descent aims at this share of the last gap
MAX_ROUNDS = 40  # descent that needs more is held up by rounding
MAX_MULTIPLIERS = 1 << 24  # of the scores that descend side by side
FEWEST_EPOCHS = 12  # descent is not worth starting with fewer
MOST_EPOCHS = 5000  # about what conjugate gradients take, where nothing can be factored
EPOCHS_PER_REACH, SQUARED_EPOCHS = 1.5, 12  # that descent needs on tall data, by its loss
EASY_REACH, HARD_REACH = 5.0, 1e4
PROBED_ROWS = 1000
FEW_VALUES = 4  # for each sparse column: with fewer, many columns hold none, and are left out


class Run:
    """Dense rows and float targets are centred, if there is an intercept to make that free."""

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
            probe = np.sort(self.y[:: len(cost) // PROBED_ROWS + 1])
            self.origin = float(probe[len(probe) // 2])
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
        X, self.columns = block.X, None
        if sp.issparse(X) and X.nnz < FEW_VALUES * X.shape[1]:
            self.columns = used_columns(X)
            X = narrowed(X, self.columns)
        self._start_on(X)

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
        if self.columns is not None:
            narrow, coef = coef, np.zeros((len(coef), self.block.X.shape[1]))
            coef[:, self.columns] = narrow
        return LinearFit(coef, intercept, int(self.rounds.max()))

    def _moved(self, coef: Array) -> Array:
        return np.zeros(len(coef)) if self.shift is None else coef @ self.shift

    def _report(self) -> None:
        def snapshot() -> LinearFit:
            fit = self.fit()
            return fit._replace(coef=fit.coef.copy())

        self.stopped = self.progress.report(float(self.objectives.sum()), snapshot)

    def _unsolved(self) -> Array:
        return np.flatnonzero(~self.solved & (self.rounds < self.max_iter) & (not self.stopped))

    def _epochs_in(self, time: float) -> float:
        return min(epochs_in(time, self.X, len(self.solved)), MOST_EPOCHS)

    def adopt(self, fit: LinearFit) -> None:
        """Go on from this fit."""
        self.coef[:] = fit.coef if self.columns is None else fit.coef[:, self.columns]
        self.intercept[:] = fit.intercept - self.origin + self._moved(self.coef)
        self.rounds[:] = fit.n_iter
        for k, (coef, intercept) in enumerate(zip(self.coef, self.intercept)):
            problem = self._problem(k)
            self.objectives[k] = problem.objective(coef, problem.shortfalls(coef, intercept))

    def round_corners(self) -> None:
        """Newton's method on plain hinges, for one score after another until it fails."""
        usual = 1.0 if self.classify else float(np.abs(self.y) @ self.cost / self.cost.sum())
        for k in self._unsolved():
            solution = round_corners(self._problem(k), self.tol, usual)
            if solution is not None:
                self._record(k, [solution])
            if solution is None or self.stopped:
                return

    def rotate_if_wide(self) -> None:
        """Move to the span of the rows, unless descent finishes in less time than that takes."""
        time = rotation_time(self.X)
        if time < math.inf:
            if self.reach() < EASY_REACH:  # descent is likely to finish, and save a second fit
                time += rotated_descent_time(self.X.shape[0], len(self.solved))
            n_epochs = self._epochs_in(time)
            self.descend(n_epochs if n_epochs > WIDE_EPOCHS else 0)
            if len(self._unsolved()):
                X, self.restore = rotate(self.X, self.fit_intercept, self.tol)
                self.solved[:], self.objectives[:] = False, self.null_objective
                self._start_on(X)

    def reach(self) -> float:
        """How far a row's full multiplier moves its own score, over how far that has to move."""
        total = float(self.cost.sum())
        usual_excess = 1.0 if self.squared else self.null_objective / total
        return total / len(self.cost) * self.row_norm / (usual_excess or math.inf)

    def worthwhile_epochs(self) -> float:
        """For how long descent should be tried."""
        n, d = self.X.shape
        n_epochs = self._epochs_in(interior_point_time(self.X, len(self.solved)))
        reach = self.reach()
        if self.squared:
            return n_epochs if d > NARROW or SQUARED_EPOCHS * (1 + reach) < n_epochs else 0
        if self.restore is not None and reach > HARD_REACH:
            return 0  # it leaves rows right on their corners, where rotating back could cost dear
        is_tall = 1.5 * d < n and n_epochs < MOST_EPOCHS
        return 0 if is_tall and EPOCHS_PER_REACH * reach > n_epochs else n_epochs

    def descend(self, n_epochs: float) -> None:
        """Dual coordinate descent, for each score that is still unsolved."""
        X, scores = self.X, self._unsolved()
        if n_epochs < FEWEST_EPOCHS or not len(scores):
            return
        if isinstance(X, np.ndarray) and X.strides[1] != X.itemsize:
            X = np.ascontiguousarray(X)
        size = max(MAX_MULTIPLIERS // len(self.cost), 2)
        for first in range(0, len(scores), size):
            if not self.stopped:
                self._descend_group(X, scores[first : first + size], n_epochs)

    def _descend_group(self, X: Matrix, scores: Array, n_epochs: float) -> None:
        positives, intercept = self.positives[scores], None
        if self.fit_intercept:
            intercept = self._mean_labels(positives) if self.classify else np.zeros(1)
        descent = DualDescent(
            X, self.y, self.cost, self.shift, positives, intercept, self.loss.epsilon, self.squared
        )
        gaps, spent = np.full(len(scores), self.null_objective), np.zeros(len(scores))
        going = np.ones(len(scores), bool)
        for _ in self.progress.iterations(
            min(self.max_iter - self.rounds[scores].max(), MAX_ROUNDS)
        ):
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

    def _mean_labels(self, positives: Array) -> Array:
        totals = np.bincount(self.y, self.cost, positives[-1] + 1)
        return 2 * totals[positives] / totals.sum() - 1

    def _problem(self, k: int) -> Problem:
        if self.classify:
            hinges = class_hinges(self.y == self.positives[k])
        else:
            hinges = tube_hinges(self.y, self.loss.epsilon)
        options = self.fit_intercept, self.l1, self.squared
        return Problem(self.X, *hinges, self.cost, self.shift, *options)

    def finish(self, newton: Callable[..., LinearFit]) -> None:
        """A second-order method for each score that is still unsolved."""
        scores = [k for k in self._unsolved() if not self.squared or self._defeats_newton(k)]
        for k, solutions in zip(scores, self._follow_paths(scores)):
            self._record(k, solutions)
            if self.stopped:
                return
        for k in self._unsolved() if self.squared else ():
            if not self.stopped:
                self._take_newton_steps(newton, k)

    def _defeats_newton(self, k: int) -> bool:
        """Whether the interior-point method should take over a squared loss.

        With about as few rows in play as weights, Newton's steps trade them a few at a time.
        """
        d = self.X.shape[1]
        if d <= NARROW or (self.l1 and not self.rounds[k]):
            return True
        if self.objectives[k] < VANISHED * self.null_objective:
            return d <= MAX_FACTORED
        shortfalls = self._problem(k).shortfalls(self.coef[k], self.intercept[k])
        return d <= MAX_FACTORED and np.count_nonzero(shortfalls > 0) <= 2 * d

    def _follow_paths(self, scores: list[int]) -> Iterable[Iterable[Solution]]:
        """The interior-point method's solutions for each of the scores, as they are asked for."""
        problems = map(self._problem, scores)
        if self.l1 and not takes_all_columns(*self.X.shape):
            return (improve_by_columns(problem, self.tol) for problem in problems)
        if suits_side_by_side(self.X, len(scores)):
            return ([solution] for solution in interior_points(problems, self.tol))
        starts = (
            LinearFit(self.coef[[k]], self.intercept[[k]]) if self.squared and not self.l1 else None
            for k in scores
        )
        return (improve(problem, self.tol, start) for problem, start in zip(problems, starts))

    def _record(self, k: int, solutions: Iterable[Solution]) -> None:
        for solution in islice(solutions, self.max_iter - self.rounds[k]):
            self.rounds[k] += 1
            self.solved[k] = solution.is_within(self.tol)
            if self.solved[k] or solution.objective < self.objectives[k]:
                self.coef[k], self.intercept[k], self.objectives[k] = solution[:3]
            self._report()
            if self.stopped:
                return

    def _take_newton_steps(self, newton: Callable[..., LinearFit], k: int) -> None:
        """It gives its own warnings."""
        y = (self.y == self.positives[k]).astype(np.int32) if self.classify else self.y
        rows, progress = MemoryRows(Block(self.X, y, self.block.weight)), Progress()
        start = LinearFit(self.coef[[k]], self.intercept[k] - self._moved(self.coef[[k]]))
        limit = self.max_iter - int(self.rounds[k])
        fit = newton(rows, n_scores=1, max_iter=limit, progress=progress, start=start)
        self.coef[k], self.intercept[k] = fit.coef[0], (fit.intercept + self._moved(fit.coef))[0]
        self.objectives[k], self.solved[k] = progress.losses[-1], True
        self.rounds[k] += fit.n_iter
        self._report()
