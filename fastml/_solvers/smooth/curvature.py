"""Models of the Hessian, from its diagonal to the whole matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastml._ext.coordinate import Penalty
from fastml._ext.gram import mirror
from fastml._ext.hessians import regularise, softmax_hessian
from fastml._ext.margins import Order
from fastml._solvers.lasso.quadratic import GramQuadratic
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

DAMPING = 1e-13  # of the diagonal, so that collinear columns can be factorised
# A parameter without curvature has no gradient either, and is held still by a huge one.
FLAT, RIGID = 1e-307, 1e307
COMMON_STIFFNESS = 3e-3  # of a feature's least curvature in any class
MAX_ROUNDS = 4  # of coordinate descent for one step


def require_representable(total: float) -> None:
    if not abs(total) < RIGID:
        raise ValueError("X, y or the weights hold values whose squares overflow. Rescale them.")


class Model(ABC):
    """A positive definite stand-in for the Hessian."""

    problem: Problem
    is_solved = True  # whether the last step was the model's minimum

    def solve(self, gradient: Array) -> Array:
        """The inverse times `gradient`."""
        step = self._solve(gradient)
        if self.problem.is_softmax and not self.problem.l1:
            # Moving all classes alike changes no probability, and the optimum has none of it.
            step -= step @ np.full((step.shape[1], 1), 1 / step.shape[1])
        return step

    @abstractmethod
    def _solve(self, gradient: Array) -> Array: ...


class Diagonal(Model):
    """Exact if the columns, once centred, were uncorrelated."""

    def __init__(self, problem: Problem, sums: Array, floor: float = 0.0) -> None:
        require_representable(sums.max())
        k = problem.shape[1]
        first, second = sums[:, :k], sums[:, k:]
        self.problem = problem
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

    def solve_among(self, free: Array | None, gradient: Array) -> Array:
        """As if the parameters that are not `free` were fixed."""
        step = self.centred(gradient)
        step *= self.inverse
        if free is not None:
            step *= free
        step[-1] -= np.einsum("jk,jk->k", self.means, step)
        return step

    def _solve(self, gradient: Array) -> Array:
        return self.solve_among(None, gradient)


class Factored(Model):
    """Whole matrices: one for each score, or one for all the parameters of a softmax."""

    def __init__(self, problem: Problem, order: Order, grams: Array) -> None:
        self.problem, self.coupled = problem, order is Order.PAIRS
        if self.coupled:
            l2 = np.broadcast_to(problem.l2, problem.shape).ravel("F")
            self.matrices = [self._prepare(partial(softmax_hessian, grams, problem.shape[1]), l2)]
        else:
            strengths = cycle(problem.l2.T)
            self.matrices = [self._prepare(gram.copy, l2) for gram, l2 in zip(grams, strengths)]

    def _prepare(self, assemble: Callable[[], Array], l2: Array) -> Array:
        """The Cholesky factor, or under an L1 penalty the symmetric matrix itself."""
        damping, is_smooth = DAMPING, not self.problem.l1
        while True:
            matrix = assemble()
            require_representable(
                regularise(matrix, l2, damping, FLAT, RIGID if is_smooth else FLAT)
            )
            if not is_smooth:
                mirror(matrix)
                if self.coupled:
                    _stiffen_common_moves(matrix, *self.problem.shape)
                return matrix
            factor, failed = dpotrf(matrix.T, False, False, True)
            if not failed:
                return factor
            damping *= 100

    def _solve(self, gradient: Array) -> Array:
        if gradient.shape[1] == 1:
            return dpotrs(self.matrices[0], gradient)[0]
        parts = zip(self.matrices, self._by_block(gradient))
        return self._joined([dpotrs(factor, part)[0] for factor, part in parts])

    def proximal_target(self, point: Point, accuracy: float) -> Array:
        """The minimum, to within `accuracy`, of this quadratic model plus the L1 penalty."""
        l1 = np.broadcast_to(self.problem.l1_strengths(), self.problem.shape)
        targets, self.is_solved = self._by_block(point.theta), True
        parts = zip(self.matrices, targets, self._by_block(point.gradient), self._by_block(l1))
        for matrix, theta, gradient, strength in parts:
            pull = matrix @ theta
            energy = 2 * float(pull @ theta) + 100 * point.value  # a generous y'y
            penalty = Penalty(strength, np.zeros(len(theta)))
            quadratic = GramQuadratic(matrix, pull - gradient, energy, penalty)
            self.is_solved &= quadratic.minimise(theta, 1, 0, accuracy / len(targets), MAX_ROUNDS)
        target = self._joined(targets)
        if self.coupled:
            target[:-1] -= _cheapest_common_move(
                target[:-1], self.problem.l1, self.problem.least_l2
            )
        return target

    def _by_block(self, parameters: Array) -> Array:
        return parameters.T.copy().reshape(len(self.matrices), -1)

    def _joined(self, parts: list[Array] | Array) -> Array:
        return np.reshape(parts, self.problem.shape[::-1]).T.copy()


def _stiffen_common_moves(hessian: Array, width: int, k: int) -> None:
    """The loss ignores a move of all classes alike, and coordinate descent would crawl along it."""
    stiffness = COMMON_STIFFNESS / k * hessian.diagonal().reshape(k, width).min(axis=0)
    features = np.arange(width)
    hessian.reshape(k, width, k, width)[:, features, :, features] += stiffness[:, None, None]


def _cheapest_common_move(weights: Array, l1: float, l2: float) -> Array:
    """For each row, what to subtract from all its k weights to make their penalty least.

    It is the median of the weights and of the k + 1 places where the penalty's slope, on each
    stretch between them, would vanish.
    """
    k = weights.shape[1]
    imbalances = np.arange(-k, k + 1, 2) / k
    if l2:
        zeros = weights.mean(axis=1, keepdims=True) + imbalances * (l1 / l2)
    else:
        zeros = np.broadcast_to(imbalances * RIGID, (len(weights), k + 1))
    return np.partition(np.hstack([weights, zeros]), k, axis=1)[:, k : k + 1]
