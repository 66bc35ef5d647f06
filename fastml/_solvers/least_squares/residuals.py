"""Passes over the residuals, and the iterative refinement that they allow."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._ext.margins import Order
from fastml._ext.residuals import exact_gradient, exact_sum
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, or_one
from fastml._solvers.loss_sums import loss_sums
from fastml._solvers.objective import Loss
from fastml._typing import Array

# A column is shifted first if its mean is this many deviations from zero. Subtraction is then
# exact, but for outliers. Shifting sparse X takes a copy, so it waits until more is at stake.
FAR, FAR_IF_SPARSE = 16, 1e4
# Limits on the condition number of the scatter matrix, scaled to a unit diagonal.
UNREFINED = 1e3  # twelve digits are right without refinement
PLAIN_SUFFICES = 1e8  # gradients need no compensation
FEW_TARGETS = 4  # for which compensation costs little beside reading dense X
CLOSE_FIT = 1e-7  # times that condition: a share of the variance that subtraction cannot measure
CHUNK_VALUES = 1 << 17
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
        theta = np.concatenate([vectors, -(self.x_mean[None] @ vectors)])
        return self._centred(self.rows.reduce(_plain_sums, theta, self.x_pivot, False))

    def _centred(self, sums: Array) -> Array:
        centred = self.x_mean[:, None] * -sums[-1]
        centred += sums[:-1]
        return centred


def refine(
    first: Solution,
    rows: Rows,
    columns: Columns,
    alpha: float,
    solve: Callable[[Array], Array],
    condition: float,
    precision: float = EPS,
) -> Solution:
    """Correct a solution by Newton steps, unless it is accurate already.

    `solve` inverts the penalised scatter matrix, whose entries have this `precision`.
    """
    coef, norms, d = first.coef, first.residual_norms, columns.n_features
    limit = np.sqrt(CLOSE_FIT * condition)
    close = norms is not None and bool((norms < limit * columns.norms[d:]).any())
    coarse, rate = precision > EPS, precision * condition
    if not (close or coarse or condition > UNREFINED):
        return first
    cheap = coef.shape[1] <= FEW_TARGETS and not (rows.is_sparse or coarse)
    residuals = Residuals(rows, columns, exact=cheap or close or condition > PLAIN_SUFFICES)

    sizes, y_units = np.hypot(columns.norms[:d], np.sqrt(alpha))[:, None], residuals.y_units
    wanted, previous = EXACT_ERROR if residuals.exact else PLAIN_ERROR, 1.0
    for count in range(MAX_STEPS):
        slope = residuals.slope(coef)
        unit_step = solve(slope.descent - alpha * (coef / y_units))
        step = unit_step * y_units
        level = residuals.level(coef) + slope.drift * y_units - residuals.x_mean @ step
        coef = coef + step
        size = relative_size(step * sizes, coef * sizes)
        if size * max(rate, size / previous) <= wanted or (count and size > previous / 2):
            break
        previous = size

    intercept = columns.centred * ((residuals.y_pivot - residuals.x_pivot @ coef) + level)
    if norms is not None and slope.squares is not None:
        gain = (unit_step * slope.descent).sum(axis=0)
        gain += columns.centred * columns.weight * slope.drift**2
        norms = np.sqrt(np.maximum(slope.squares - gain, 0)) * y_units
    return first._replace(coef=coef, intercept=intercept, residual_norms=norms)


def relative_size(step: Array, whole: Array) -> float:
    """For the target where it is largest."""
    return float((np.abs(step).max(axis=0) / or_one(np.abs(whole).max(axis=0))).max())


def chunks(block: Block, width: int) -> Iterator[Block]:
    """Few enough rows at a time that results of this width stay in cache."""
    return block.chunks(max(256, CHUNK_VALUES // width))


def far_means(columns: Columns, sparse: bool) -> Array:
    """The mean of each column that needs shifting, and zero for the others."""
    limit = FAR_IF_SPARSE if sparse else FAR
    far = np.abs(columns.shift) * (np.sqrt(columns.weight) / limit) > columns.norms
    return np.where(far, columns.shift, 0)


def _plain_sums(block: Block, theta: Array, pivot: Array, with_targets: bool) -> Array:
    if not with_targets:
        block = replace(block, y=np.zeros((block.n_rows, theta.shape[1])))
    shift = None if sp.issparse(block.X) else pivot
    return loss_sums(block, SQUARED_ERROR, theta, Order.GRADIENT, shift)[1]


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
