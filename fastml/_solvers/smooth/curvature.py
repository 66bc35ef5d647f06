"""Models of the Hessian, from its diagonal to the whole matrix."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastml._ext.active_set import ActiveSet
from fastml._ext.gram import mirror
from fastml._ext.hessians import regularise, softmax_hessian
from fastml._ext.margins import Order
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

DAMPING = 1e-13  # of the diagonal, so that collinear columns can be factorised
# A parameter without curvature has no gradient either, and is held still by a huge one.
FLAT, RIGID = 1e-307, 1e307


def require_representable(total: float) -> None:
    if not abs(total) < RIGID:
        raise ValueError("X, y or the weights hold values whose squares overflow. Rescale them.")


class Diagonal:
    """Exact if the columns, once centred, were uncorrelated. Each weight also gets `floor`."""

    def __init__(self, problem: Problem, sums: Array, floor: float = 0.0) -> None:
        require_representable(sums.max())
        k = problem.shape[1]
        first, second = sums[:, :k], sums[:, k:]
        total = np.where(first[-1] > 0, first[-1], np.inf)  # zero without an intercept
        self.means = np.divide(first, total, order="C")
        self.means[-1] = 0
        spreads = np.multiply(second, 1 + DAMPING, order="C")
        spreads -= self.means * first
        spreads += problem.l2
        spreads[:-1] += floor
        spreads[spreads < FLAT] = RIGID
        self.inverse = np.reciprocal(spreads, out=spreads)

    def centred(self, gradient: Array) -> Array:
        """The gradient if the intercept were to follow the weights."""
        centred = self.means * -gradient[-1]
        centred += gradient
        return centred

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        """The inverse times `gradient`, as if the parameters that are not `free` were fixed."""
        step = self.centred(gradient)
        step *= self.inverse
        if free is not None:
            step *= free
        step[-1] -= np.einsum("jk,jk->k", self.means, step)
        return step


class _Matrices:
    """Whole matrices: one for each score, or one for all the parameters of a softmax."""

    def __init__(self, problem: Problem, order: Order, grams: Array, floor: float) -> None:
        self.problem, ridge = problem, problem.l2
        if floor:
            ridge = ridge + floor
            ridge[-1] = 0
        if order is Order.PAIRS:
            assemble = partial(softmax_hessian, grams, problem.shape[1])
            self.blocks = [
                self._prepare(assemble, np.broadcast_to(ridge, problem.shape).ravel("F"))
            ]
        else:
            self.blocks = [self._prepare(gram.copy, l2) for gram, l2 in zip(grams, cycle(ridge.T))]

    def _prepare(self, assemble: Callable[[], Array], l2: Array) -> Any:
        """What to keep of a matrix, given a way to make its lower triangle."""
        raise NotImplementedError

    def _by_block(self, parameters: Array) -> Array:
        return parameters.T.reshape(len(self.blocks), -1)

    def _joined(self, parts: list[Array]) -> Array:
        return np.reshape(parts, self.problem.shape[::-1]).T.copy()


class Factored(_Matrices):
    """For a smooth objective."""

    def _prepare(self, assemble: Callable[[], Array], l2: Array) -> Array:
        damping = DAMPING
        while True:
            matrix = assemble()
            require_representable(regularise(matrix, l2, damping, FLAT, RIGID))
            factor, failed = dpotrf(matrix.T, False, False, True)
            if not failed:
                return factor
            damping *= 100

    def solve(self, gradient: Array) -> Array:
        """The inverse times `gradient`."""
        if gradient.shape[1] == 1:
            return dpotrs(self.blocks[0], gradient)[0]
        parts = zip(self.blocks, self._by_block(gradient))
        return self._joined([dpotrs(factor, part)[0] for factor, part in parts])


class Proximal(_Matrices):
    """For an objective with an L1 penalty."""

    def _prepare(self, assemble: Callable[[], Array], l2: Array) -> ActiveSet:
        matrix = assemble()
        require_representable(regularise(matrix, l2, DAMPING, FLAT, RIGID))
        mirror(matrix)
        return ActiveSet(matrix)

    def minimum(self, point: Point) -> Array:
        """Of this quadratic model around `point`, plus the L1 penalty."""
        parts = zip(self.blocks, self._by_block(point.theta), self._by_block(point.gradient))
        l1 = np.resize(self.problem.l1_strengths(), point.theta.size // len(self.blocks))
        return self._joined([block.minimise(start, slope, l1) for block, start, slope in parts])


Model: TypeAlias = Diagonal | Factored | Proximal
