"""The rows as the interior-point method needs them: well scaled, with a linear solver."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from fastml._data.rows import Block
from fastml._data.sparse import DENSE_ENOUGH, SMALL_COPY, narrowed
from fastml._ext.barrier_system import SmallSystem, System, padded_rows
from fastml._ext.cholesky import Cholesky
from fastml._ext.column_moments import extremes
from fastml._ext.columnwise import rescale
from fastml._ext.gram import padded_squares
from fastml._ext.products import back_project, project
from fastml._solvers.linear_svm.problem import Problem
from fastml._solvers.moments import block_moments
from fastml._typing import Array, Matrix

MAX_FACTORED = 4000  # columns; beyond, a factorisation takes seconds and 128 MB
SMALL_STEP = 4e7  # multiply-adds, below which threads would not pay within a step
FULL_ENOUGH = 0.1  # of the values stored make a dense Gram matrix the faster one
CG_ACCURACY = 1e-6
MAX_CG_STEPS = 2000
DAMPING = 1e-14  # relative to the diagonal, for columns that repeat others

Solve = Callable[[Array], Array]


class Design:
    """Z, whose weights v give the problem's ``w = scale * v``.

    Dense rows are centred. Columns are scaled down to about 1, and never up, so that neither
    they nor their penalties can overflow.
    """

    def __init__(
        self, problem: Problem, disposable: bool = False, side_by_side: bool = False
    ) -> None:
        """`disposable` allows the problem's X to be overwritten."""
        X = problem.X
        n, self.n_features = X.shape
        self.columns = used_columns(X)
        if sp.issparse(X):
            X = narrowed(X, self.columns).astype(np.float64, copy=False)
            most = max(min(SMALL_COPY, X.nnz / FULL_ENOUGH), X.nnz / DENSE_ENOUGH)
            if side_by_side or step_work(*X.shape) < SMALL_STEP or n * X.shape[1] < most:
                X = X.toarray()
        self.centre = np.zeros(X.shape[1])
        if sp.issparse(X):
            peak = abs(X).max(axis=0).toarray().ravel()
            self.scale = 1 / np.maximum(peak, 1)
            X.data = X.data * self.scale[X.indices]
        else:
            X = np.ascontiguousarray(X, np.float64)
            mean = block_moments(Block(X, None, problem.cost), "diagonal").mean  # also checks X
            self.centre = mean if problem.fit_intercept else self.centre
            peak = np.abs(np.subtract(extremes(X), self.centre)).max(axis=0)
            if peak.any() and not peak.all():  # a constant column needs no weight
                kept = np.flatnonzero(peak)
                self.columns, self.centre, peak = self.columns[kept], self.centre[kept], peak[kept]
                X = X.take(kept, axis=1)
            self.scale = 1 / np.maximum(peak, 1)
            X = rescale(X, self.centre, factor=self.scale, in_place=disposable)
        if problem.shift is not None:
            self.centre = self.centre - problem.shift[self.columns]
        self.Z, self.peak, self.fit_intercept = X, peak * self.scale, problem.fit_intercept
        is_small = side_by_side or (not sp.issparse(X) and step_work(*X.shape) < SMALL_STEP)
        self.padded = padded_rows(X) if is_small else None

    def system(self) -> System:
        """For one path. A large one calls `scores`, `pull` and `newton_system`."""
        if self.padded is None:
            return System(self)
        return SmallSystem(self.padded, len(self.Z), len(self.scale), self.fit_intercept)

    def scores(self, v: Array) -> Array:
        """Z @ v."""
        return project(self.Z, v[None])[:, 0]

    def pull(self, multipliers: Array) -> Array:
        """multipliers @ Z."""
        return back_project(self.Z, multipliers[:, None])[0]

    def weights(self, v: Array, intercept: float) -> tuple[Array, float]:
        """The problem's weights and intercept."""
        w = self.scale * v
        coef = np.zeros(self.n_features)
        coef[self.columns] = w
        return coef, intercept - float(self.centre @ w)

    def coordinates(self, coef: Array, intercept: float) -> tuple[Array, float]:
        """The inverse of `weights`."""
        w = coef[self.columns]
        return w / self.scale, intercept + float(self.centre @ w)

    def newton_system(self, stiffness: Array, ridge: Array) -> tuple[Solve, Array]:
        """A solver for diag(ridge) + Σ stiffness (z - mean)(z - mean)ᵀ, and that mean.

        Centring eliminates the intercept exactly, however roughly the rest is solved.
        """
        Z, factored = self.Z, self.Z.shape[1] <= MAX_FACTORED
        moments = block_moments(Block(Z, None, stiffness), "full" if factored else "diagonal")
        mean = moments.mean if self.fit_intercept else np.zeros(Z.shape[1])
        scatter = moments.scatter if self.fit_intercept else moments.about_origin()
        if factored:
            return _cholesky_solver(scatter, ridge), mean

        def multiply(v: Array) -> Array:
            pull = stiffness * (self.scores(v) - mean @ v)
            return self.pull(pull) - pull.sum() * mean + ridge * v

        operator = LinearOperator((len(mean),) * 2, multiply, dtype=np.float64)
        jacobi = sp.diags_array(1 / (scatter + ridge))
        return lambda b: cg(operator, b, rtol=CG_ACCURACY, maxiter=MAX_CG_STEPS, M=jacobi)[0], mean


def step_work(n_rows: int, n_features: int) -> float:
    """Roughly the multiply-adds of a step on dense rows."""
    return (n_rows + n_features) * (n_features + 16.0) ** 2


def used_columns(X: Matrix) -> Array:
    """All but those of sparse X that hold nothing, and at least one."""
    if not sp.issparse(X):
        return np.arange(X.shape[1])
    return np.flatnonzero(np.bincount(X.indices)) if X.nnz else np.arange(1)


def _cholesky_solver(matrix: Array, ridge: Array) -> Solve:
    blocks = padded_squares(1, len(ridge))
    blocks[0, :, : len(ridge)] = matrix
    np.fill_diagonal(blocks[0], matrix.diagonal() + ridge)
    factor = Cholesky(blocks, np.zeros((1, 1), np.intp), DAMPING)

    def solve(b: Array) -> Array:
        x = b.copy()
        factor.solve(x[None, None])
        return x

    return solve
