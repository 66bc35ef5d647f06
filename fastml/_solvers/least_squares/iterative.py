"""Routes that only multiply by X, for sparse or distributed data with too many columns."""

import numpy as np
from scipy import optimize

from fastml._data.rows import Rows
from fastml._ext.conjugate import advance
from fastml._solvers.least_squares.columns import Columns, Solution, or_one
from fastml._solvers.least_squares.residuals import Residuals
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array

TIGHTEST = 1e-13  # a relative residual that rounding still allows
UNEVEN = 100  # the ratio of the columns' squared norms from which preconditioning pays
EVEN_UP_TO = 8  # times the mean squared norm of a row: lighter columns of wide data are not scaled
PROBE_RESIDUAL, PROBE_LEFTOVER = 1e-10, 1e-6
# Of a column's squared norm: an alpha that needs a tighter residual, and one none can see.
FAINT, UNSEEN = 1e-4, 1e-10


class ImplicitEquations:
    """(scatter + alpha I) coef = right, for targets scaled to a norm near 1.

    The rows may hold only the features that the mask `used` picks. The others get no weight.
    """

    def __init__(
        self, rows: Rows, columns: Columns, used: Array, alpha: float, tol: float, max_iter: int
    ) -> None:
        d, self.used = rows.n_features, used
        self.residuals, self.columns = Residuals(rows, columns), columns
        self.alpha, self.tol, self.max_iter = alpha, max(tol, TIGHTEST), max_iter
        self.diagonal = or_one(columns.norms[:d, None] ** 2 + alpha)
        self.varies = columns.norms[:d, None] > 0
        sizes = self.diagonal[self.varies] if self.varies.any() else self.diagonal
        typical, self.large = np.quantile(sizes, [0.5, 0.9])
        self.is_penalised = alpha > UNSEEN * typical
        self.right = self.residuals.slope(np.zeros((d, len(columns.norms) - d))).descent

    def times(self, vectors: Array) -> Array:
        product = self.residuals.scatter_times(vectors)
        product += self.alpha * vectors
        return product

    def solve(self, progress: Progress) -> Solution:
        """Preconditioned conjugate gradients, on all targets at once."""
        steps, tol = _ConjugateGradients(self, self.right, self._preconditioner()), self.tol
        if self.is_penalised and self.alpha < FAINT * self.large:
            # Among dependent columns, an error shows in the residual only through alpha.
            tol = max(tol * self.alpha / (FAINT * self.large), TIGHTEST)
        for _ in progress.iterations(self.max_iter):
            steps.advance(tol)
            loss = self._loss(steps.gain)
            if progress.report(loss, lambda: self._solution(steps.x)) or steps.done(tol):
                break
        else:
            warn_unconverged("The conjugate gradient method", self.max_iter)
        return self._solution(steps.x)._replace(n_iter=steps.count)

    def solve_non_negative(self, progress: Progress) -> Solution:
        """L-BFGS-B, on columns of norm 1."""
        scale, shape = self.diagonal**-0.5, self.right.shape
        gain = np.zeros(shape[1])

        def value_and_gradient(flat: Array) -> tuple[float, Array]:
            x = flat.reshape(shape) * scale
            gradient = self.times(x) - self.right
            gain[:] = _dots(x, self.right - gradient)
            return -gain.sum() / 2, (gradient * scale).ravel()

        def report(flat: Array) -> None:
            x = flat.reshape(shape) * scale
            if progress.report(self._loss(gain), lambda: self._solution(x)):
                raise StopIteration

        gtol = self.tol * np.abs(self.right * scale).max()
        result = optimize.minimize(
            value_and_gradient,
            np.zeros(self.right.size),
            method="L-BFGS-B",
            jac=True,
            bounds=optimize.Bounds(0, np.inf),
            callback=report,
            options={"maxiter": self.max_iter, "maxfun": np.inf, "ftol": 0, "gtol": gtol},
        )
        if result.status == 1:
            warn_unconverged("L-BFGS-B", self.max_iter)
        solution = self._solution(result.x.reshape(shape) * scale)
        return solution._replace(method="lbfgs", n_iter=max(result.nit, 1))

    def _preconditioner(self) -> Array:
        """The diagonal, evened out where it would otherwise decide which solution is found.

        Of many solutions, the method finds the least in the preconditioner's norm. That is the
        least in the plain norm if all columns that take part in a dependency share one entry.
        """
        diagonal, varies = self.diagonal, self.varies
        n_rows = self.residuals.rows.n_rows
        if self.is_penalised or not varies.any():
            # Wide data has the eigenvalue alpha many times over. Uneven entries would spread it.
            floor = EVEN_UP_TO * self.columns.bulk(n_rows) ** 2 / n_rows
            return np.maximum(diagonal, floor + self.alpha) if floor else diagonal
        tied = varies
        is_tall = n_rows > varies.sum()
        if is_tall and diagonal[varies].max() > UNEVEN * diagonal[varies].min():
            tied = self._tied_columns()
        return np.where(tied, np.median(diagonal[tied]), diagonal) if tied.any() else diagonal

    def _tied_columns(self) -> Array:
        """Those in which a random vector cannot be recovered from its product."""
        sizes = np.sqrt(self.diagonal)
        probe = np.random.default_rng(0).standard_normal(sizes.shape) * self.varies
        steps = _ConjugateGradients(self, self.times(probe / sizes), self.diagonal)
        for _ in range(self.max_iter):
            steps.advance(PROBE_RESIDUAL)
            if steps.done(PROBE_RESIDUAL):
                break
        return np.abs(steps.x * sizes - probe) > PROBE_LEFTOVER

    def _loss(self, gain: Array) -> float:
        """The objective, from how far each scaled target's part of it has fallen."""
        y_norms = self.columns.norms[self.columns.n_features :]
        return float(np.maximum(y_norms**2 - gain * self.residuals.y_units**2, 0).sum())

    def _solution(self, x: Array) -> Solution:
        coef = np.zeros((len(self.used), x.shape[1]))
        coef[np.flatnonzero(self.used)] = fitted = x * self.residuals.y_units
        return Solution(coef, self.columns.intercept(fitted), "sparse_cg")


class _ConjugateGradients:
    """Convergence is judged on columns of norm 1, whatever the preconditioner."""

    def __init__(self, equations: ImplicitEquations, right: Array, preconditioner: Array) -> None:
        self.equations = equations
        self.scales = 1 / np.vstack([preconditioner.T, equations.diagonal.T])
        # For each target: the solution, the residual and the direction.
        self.states = np.zeros((right.shape[1], 3, len(right)))
        self.states[:, 1], self.states[:, 2] = right.T, right.T * self.scales[0]
        self.energy, self.size = np.einsum("sd,dk->sk", self.scales, np.square(right))
        self.first_size = self.size.copy()
        self.gain, self.count = np.zeros(right.shape[1]), 0

    @property
    def x(self) -> Array:
        return self.states[:, 0].T

    def done(self, tol: float) -> bool:
        return not self._active(tol).any()

    def advance(self, tol: float) -> None:
        self.count += 1
        products = self.equations.residuals.scatter_times(self.states[:, 2].T)
        products, alpha = np.ascontiguousarray(products.T), self.equations.alpha
        for t in self._active(tol).nonzero()[0]:
            found = advance(self.states[t], products[t], self.scales, alpha, self.energy[t])
            fall, self.energy[t], self.size[t] = found
            self.gain[t] += fall

    def _active(self, tol: float) -> Array:
        return self.size > tol**2 * self.first_size


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("dk,dk->k", a, b)
