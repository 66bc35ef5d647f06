"""An objective on a data set, as a function of one array of parameters."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows, add_each, stack
from fastml._ext.margins import Order, loss_pass
from fastml._solvers.loss_sums import loss_sums
from fastml._solvers.objective import LinearFit, Loss, Objective
from fastml._typing import Array

PROBE_ROWS = 7  # their median is central enough, and a few outliers cannot move it
FAR_OFFSET = 1e3  # times a sparse column's spread: beyond it, sums of squares cancel badly


@dataclass(slots=True)
class Point:
    theta: Array  # (n_features + 1, n_scores); the last row is the intercept of the shifted X
    value: float  # of the whole objective
    loss: float
    gradient: Array  # of all but the L1 penalty
    order: Order
    curvature: Any  # as `loss_pass` returns it at that order


class Problem:
    """The objective, divided by its loss factor, on X shifted to a typical row.

    The shift removes cancellation from columns like timestamps, and makes constant columns
    exactly zero. Columns are not rescaled: the solvers are invariant to that.
    """

    def __init__(
        self, rows: Rows, objective: Objective, n_scores: int, fit_intercept: bool
    ) -> None:
        self.rows, self.loss, self.fit_intercept = rows, objective.loss, fit_intercept
        self.objective, self.shape = objective, (rows.n_features + 1, n_scores)
        self.factor = objective.loss_factor(rows)
        self.is_softmax = self.loss.name == "softmax"
        self.is_logistic = self.is_softmax or self.loss.name == "log_loss"

        l2, l1 = objective.penalty
        self.l2 = self._per_parameter(l2)
        self.least_l2 = (l2 if isinstance(l2, float) else float(np.min(l2))) / self.factor
        self.l1 = float(l1) / self.factor

        self.shift: Array | None = None
        self.typical_target: Any = 0.0
        if fit_intercept:
            self._find_centre()

    def _per_parameter(self, strength: Any) -> Array:
        if not isinstance(strength, float):
            strength = np.atleast_2d(strength).T
        spread = np.zeros((self.shape[0], 1 if isinstance(strength, float) else strength.shape[1]))
        spread[:-1] = strength / self.factor
        return spread

    def _find_centre(self) -> None:
        X, y = stack(self.rows.reduce(_probe))
        if y.dtype.kind == "f":
            self.typical_target = _middle(y)
        if not self.rows.is_sparse:
            self.shift = _middle(X).astype(np.float64, copy=False)
            return
        columns, counts = np.unique(X.indices, return_counts=True)
        columns = columns[counts == X.shape[0]]
        if len(columns):
            full = X[:, columns].toarray().astype(np.float64)
            centre = _middle(full)
            far = np.abs(centre) > FAR_OFFSET * _middle(np.abs(full - centre))
            if far.any():
                self.rows = self.rows.derive(_shift_columns, columns[far], centre[far])
                self.shift = np.zeros(self.rows.n_features)
                self.shift[columns[far]] = centre[far]

    def origin(self) -> Array:
        """No weights, and for a regression an intercept near the targets."""
        theta = np.zeros(self.shape)
        theta[-1] = self.typical_target
        return theta

    def origin_value(self) -> float:
        """The objective at `origin`, without reading X."""
        return self.rows.reduce(_constant_loss, self.loss, self.origin()[-1:])

    def parameters(self, fit: LinearFit) -> Array:
        theta = np.zeros(self.shape)
        theta[:-1] = fit.coef.T
        if self.fit_intercept:
            theta[-1] = fit.intercept + self._offset(theta)
        if self.is_softmax and not self.l1:  # the optimum sums to zero, and so do all steps
            theta -= theta.mean(axis=1, keepdims=True)
        return theta

    def fit(self, theta: Array, n_iter: int = 0) -> LinearFit:
        intercept = theta[-1] - self._offset(theta)
        if self.is_softmax:
            intercept -= intercept.mean()
        return LinearFit(theta[:-1].T.copy(), intercept, n_iter)

    def _offset(self, theta: Array) -> Any:
        return 0.0 if self.shift is None else self.shift.dot(theta[:-1])

    def sums(self, theta: Array, order: Order, *sampling: Any) -> tuple[Any, ...]:
        """One pass: the loss and its derivatives, without the penalty. See `loss_pass`."""
        shift = None if self.rows.is_sparse else self.shift
        arguments = self.loss, theta, order, shift, self.fit_intercept, *sampling
        return self.rows.reduce(loss_sums, *arguments, merge=add_each)

    def evaluate(self, theta: Array, order: Order = Order.GRADIENT) -> Point:
        loss, loss_gradient, curvature = self.sums(theta, order)
        gradient = self.l2 * theta
        value = loss + float(np.vdot(gradient, theta)) / 2
        gradient += loss_gradient
        if self.l1:
            value += self.l1_norm(theta)
        return Point(theta, value, loss, gradient, order, curvature)

    def l1_norm(self, theta: Array) -> float:
        return self.l1 * float(np.abs(theta[:-1]).sum())

    def l1_strengths(self) -> Array:
        """For each row of the parameters."""
        return self._per_parameter(float(self.objective.penalty.l1))

    def first_order_change(self, start: Array, end: Array, gradient: Array) -> float:
        """Of the objective from `start` to `end`, with the smooth part taken as linear."""
        change = float(np.vdot(gradient, end - start))
        if self.l1:
            change += self.l1 * float((np.abs(end) - np.abs(start))[:-1].sum())
        return change

    def steepest(self, point: Point) -> Array:
        """The shortest subgradient. It is zero at the optimum."""
        if not self.l1:
            return point.gradient
        held = (-point.gradient).clip(-self.l1, self.l1)
        pull = np.where(point.theta == 0, held, np.copysign(self.l1, point.theta))
        pull[-1] = 0
        return np.add(point.gradient, pull, out=pull)

    def duality_gap(self, point: Point) -> float:
        """A bound on what other weights could gain at this intercept; infinite if unpenalised."""
        gap = inf
        if self.least_l2 > 0:
            slopes = self.steepest(point)[:-1]
            gap = float(np.vdot(slopes, slopes)) / (2 * self.least_l2)
        if self.l1:
            # The dual point is the slopes, shrunk to feasibility; the dual is concave, and 0 at 0.
            slopes = point.gradient[:-1]
            excess = max(1.0, float(np.abs(slopes).max()) / self.l1)
            smooth = point.value - self.l1_norm(point.theta)
            dual = (smooth - float(np.vdot(slopes, point.theta[:-1]))) / excess
            gap = min(gap, point.value - dual)
        return gap


def _middle(values: Array) -> Array:
    """A median that is one of the values."""
    values = values.copy()
    values.sort(axis=0)
    return values[len(values) // 2]


def _probe(block: Block) -> list[tuple[Any, Array]]:
    if block.weight is None:
        picks: Any = slice(None, None, len(block.y) // PROBE_ROWS + 1)
    else:
        stride = len(block.y) // 1000 + 1  # a list of all the rows may be large beside X
        picks = np.flatnonzero(block.weight[::stride]) * stride
        if len(picks) < PROBE_ROWS:
            picks = np.flatnonzero(block.weight)
        picks = picks[:: len(picks) // PROBE_ROWS + 1]
    return [(block.X[picks].copy(), block.y[picks].copy())]  # a view would keep its block alive


def _shift_columns(block: Block, columns: Array, centre: Array) -> Block:
    n = block.n_rows
    parts = np.tile(centre, n), np.tile(columns, n), np.arange(n + 1) * len(columns)
    X = sp.csr_array(block.X) - sp.csr_array(parts, shape=block.X.shape)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return Block(X, block.y, block.weight, block.start)


def _constant_loss(block: Block, loss: Loss, intercept: Array) -> float:
    no_columns = np.empty((block.n_rows, 0))
    return loss_pass(no_columns, block.y, block.weight, loss, intercept, Order.VALUE)[0]
