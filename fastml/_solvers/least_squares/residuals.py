"""Passes over the residuals, and the iterative refinement that they allow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._ext.margins import Order, loss_pass
from fastml._ext.residuals import exact_gradient, exact_sum
from fastml._solvers.least_squares.columns import Columns, or_one
from fastml._solvers.objective import Loss
from fastml._typing import Array

# A column is shifted first if its mean is this many deviations from zero. Subtraction is then
# exact, but for outliers. Shifting sparse X takes a copy, so it waits until more is at stake.
FAR, FAR_IF_SPARSE = 16, 1e4
MAX_STEPS = 10
# The relative error at which refinement stops, for plain and for compensated gradients.
PLAIN_ERROR, EXACT_ERROR = 1e-13, 1e-17
SQUARED_ERROR = Loss("squared_error")


class Slope(NamedTuple):
    """The weighted residuals r at some coefficients, over the norm of their target."""

    descent: Array  # (X - centre)' r, which points downhill
    drift: Array  # the mean of r, which rounding leaves
    squares: Array | None  # r' r, from compensated passes only


class Residuals:
    """Products with the centred columns, in twice float64's precision if `exact`."""

    def __init__(self, rows: Rows, columns: Columns, exact: bool = False) -> None:
        d, norms = columns.n_features, columns.norms
        pivot = far_means(columns, sparse=rows.is_sparse and not exact)
        self.x_pivot, self.y_pivot = pivot[:d], pivot[d:]
        mean = (columns.shift - pivot) + columns.offset
        self.x_mean, self.y_mean = mean[:d], mean[d:]
        self.varies = (norms[:d] > 0)[:, None]
        self.units = np.ldexp(1.0, np.frexp(norms)[1])  # powers of two divide exactly
        self.y_units = self.units[d:]
        if rows.is_sparse and not exact and self.x_pivot.any():
            rows = rows.derive(shift_sparse, self.x_pivot)
        self.rows, self.columns, self.exact = rows, columns, exact

    def level(self, coef: Array) -> Array:
        """The intercept for the shifted columns."""
        return self.y_mean - self.x_mean @ coef

    def slope(self, coef: Array) -> Slope:
        if not self.exact:
            theta = np.vstack([coef, self.level(coef) + self.y_pivot])
            sums = self.rows.reduce(_plain_sums, theta, self.x_pivot, True) / -self.y_units
            return Slope(self._centred(sums), sums[-1] / self.columns.weight, None)
        units = np.append(self.units[: len(coef)], 1)[:, None]
        theta = np.vstack([coef, self.level(coef)]) * units / self.y_units
        pivot = np.concatenate([self.x_pivot, self.y_pivot])
        parts = self.rows.reduce(_exact_sums, pivot, 1 / self.units, theta, merge=_add_exactly)
        totals = (parts[0] + parts[1]).T
        sums = totals[:-1] * units
        return Slope(self._centred(sums), sums[-1] / self.columns.weight, totals[-1])

    def scatter_times(self, vectors: Array) -> Array:
        """The scatter matrix of X times `vectors`, without forming it."""
        theta = np.vstack([vectors, -(self.x_mean @ vectors)])
        return self._centred(self.rows.reduce(_plain_sums, theta, self.x_pivot, False))

    def _centred(self, sums: Array) -> Array:
        centred = self.x_mean[:, None] * -sums[-1]
        centred += sums[:-1]
        centred *= self.varies
        return centred


def refine(
    residuals: Residuals, solve: Callable[[Array], Array], alpha: float, coef: Array, rate: float
) -> tuple[Array, Array, Array | None]:
    """Correct `coef` by Newton steps. Returns it, the intercept and any norms of the residuals.

    `solve` inverts the penalised scatter matrix, with a relative error of about `rate`.
    """
    columns, y_units = residuals.columns, residuals.y_units
    sizes = np.hypot(columns.norms[: len(coef)], np.sqrt(alpha))[:, None]
    wanted, previous = EXACT_ERROR if residuals.exact else PLAIN_ERROR, 1.0
    for count in range(MAX_STEPS):
        slope = residuals.slope(coef)
        unit_step = solve(slope.descent - alpha * (coef / y_units))
        step = unit_step * y_units
        level = residuals.level(coef) + slope.drift * y_units - residuals.x_mean @ step
        coef = coef + step
        size = (np.abs(step * sizes).max(axis=0) / or_one(np.abs(coef * sizes).max(axis=0))).max()
        if size * max(rate, size / previous) <= wanted or (count and size > previous / 2):
            break
        previous = size

    intercept = (residuals.y_pivot - residuals.x_pivot @ coef) + level
    if not columns.centred:
        intercept = np.zeros(len(intercept))
    if slope.squares is None:
        return coef, intercept, None
    gain = (unit_step * slope.descent).sum(axis=0)
    gain += columns.centred * columns.weight * slope.drift**2
    return coef, intercept, np.sqrt(np.maximum(slope.squares - gain, 0)) * y_units


def far_means(columns: Columns, sparse: bool) -> Array:
    """The mean of each column that needs shifting, and zero for the others."""
    limit = FAR_IF_SPARSE if sparse else FAR
    far = np.abs(columns.shift) * (np.sqrt(columns.weight) / limit) > columns.norms
    return np.where(far, columns.shift, 0)


def _plain_sums(block: Block, theta: Array, pivot: Array, with_targets: bool) -> Array:
    y = block.y if with_targets else np.zeros((block.n_rows, theta.shape[1]))
    shift = None if sp.issparse(block.X) else pivot
    return loss_pass(block.X, y, block.weight, SQUARED_ERROR, theta, Order.GRADIENT, shift)[1]


def _exact_sums(block: Block, pivot: Array, scale: Array, theta: Array) -> Array:
    Y = block.y.reshape(block.n_rows, -1)
    return exact_gradient(block.X, Y, block.weight, pivot, scale, np.ascontiguousarray(theta.T))


def _add_exactly(left: Array, right: Array) -> Array:
    return exact_sum(np.concatenate([left, right]))


def shift_sparse(block: Block, pivot: Array) -> Block:
    """Sparse X minus `pivot`, whose nonzeros are in columns that are already full."""
    shifts = sp.csr_array(np.ones((block.n_rows, 1))) @ sp.csr_array(pivot[None])
    X = block.X - shifts.sorted_indices()
    return Block(X, block.y, block.weight, block.start)
