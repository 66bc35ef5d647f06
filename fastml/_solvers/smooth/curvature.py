"""Models of the Hessian, from its diagonal to the whole matrix."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastml._ext.coordinate import Penalty
from fastml._ext.gram import mirror
from fastml._ext.margins import Order
from fastml._solvers.lasso.quadratic import GramQuadratic
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

DAMPING = 1e-13  # of the diagonal, so that collinear columns can be factorised
FLAT = 1e-300  # stands in for the curvature of a column of zeros, whose gradient is zero too


def require_representable(sums: Array) -> None:
    if not sums.max() < np.inf:
        raise ValueError("X, y or the weights hold values whose squares overflow. Rescale them.")


class Model(ABC):
    """A positive definite stand-in for the Hessian."""

    problem: Problem

    def solve(self, gradient: Array) -> Array:
        """The inverse times `gradient`."""
        step = self._solve(gradient)
        if self.problem.is_softmax and self.problem.l1 is None:
            # Moving all classes alike changes no probability, and the optimum has none of it.
            step -= step @ np.full((step.shape[1], 1), 1 / step.shape[1])
        return step

    @abstractmethod
    def _solve(self, gradient: Array) -> Array: ...


class Diagonal(Model):
    """Exact if the columns, once centred, were uncorrelated."""

    def __init__(self, problem: Problem, sums: Array, floor: float = 0.0) -> None:
        require_representable(sums)
        k = problem.shape[1]
        first, second = sums[:, :k], sums[:, k:]
        self.problem = problem
        self.means = np.divide(first, np.maximum(first[-1], FLAT), order="C")
        self.means[-1] = 0
        spreads = np.multiply(second, 1 + DAMPING, order="C")
        spreads -= self.means * first
        spreads += problem.l2
        spreads[:-1] += floor
        np.maximum(spreads, FLAT, out=spreads)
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
        blocks = [softmax_hessian(grams, problem.shape[1])] if self.coupled else grams
        l2 = problem.l2
        if self.coupled:
            l2 = np.broadcast_to(l2, problem.shape).reshape(-1, 1, order="F")
        self.matrices = [
            self._prepare(block, l2[:, score % l2.shape[1]])
            for score, block in enumerate(blocks)
        ]

    def _prepare(self, block: Array, l2: Array) -> Array:
        """The Cholesky factor, or under an L1 penalty the symmetric matrix itself."""
        damping = DAMPING
        while True:
            matrix = block.copy()
            diagonal = matrix.ravel()[:: len(matrix) + 1]
            diagonal *= 1 + damping
            diagonal += l2
            diagonal += FLAT
            if self.problem.l1 is not None:
                require_representable(diagonal)
                mirror(matrix)
                return matrix
            factor, failed = dpotrf(matrix.T, False, False, True)
            if not failed:
                return factor
            require_representable(block.diagonal())
            damping *= 100

    def _solve(self, gradient: Array) -> Array:
        if gradient.shape[1] == 1:
            return dpotrs(self.matrices[0], gradient)[0]
        parts = zip(self.matrices, self._by_block(gradient))
        return self._joined([dpotrs(factor, part)[0] for factor, part in parts])

    def proximal_target(self, point: Point, accuracy: float) -> Array:
        """The minimum, to within `accuracy`, of this quadratic model plus the L1 penalty."""
        assert self.problem.l1 is not None
        l1 = np.broadcast_to(self.problem.l1, self.problem.shape)
        targets = self._by_block(point.theta)
        parts = zip(self.matrices, targets, self._by_block(point.gradient), self._by_block(l1))
        for matrix, theta, gradient, strength in parts:
            pull = matrix @ theta
            energy = 2 * float(pull @ theta) + 100 * point.value  # a generous y'y
            penalty = Penalty(strength, np.zeros(len(theta)))
            quadratic = GramQuadratic(matrix, pull - gradient, energy, penalty)
            quadratic.minimise(theta, 1.0, 0.0, accuracy / len(targets), max_rounds=10)
        return self._joined(targets)

    def _by_block(self, parameters: Array) -> Array:
        return parameters.T.copy().reshape(len(self.matrices), -1)

    def _joined(self, parts: list[Array] | Array) -> Array:
        return np.reshape(parts, self.problem.shape[::-1]).T.copy()


def softmax_hessian(grams: Array, k: int) -> Array:
    """The lower triangle, class by class, from the Gram matrix of each pair of classes."""
    width = grams.shape[1]
    hessian = np.zeros((k, width, k, width))
    classes = np.arange(k)
    own = np.zeros((k, width, width))
    for a in range(1, k):
        pairs = np.tril(grams[a * (a - 1) // 2 :][:a])
        own[a] += pairs.sum(axis=0)
        own[:a] += pairs
        hessian[a, :, :a] = -(pairs + np.triu(pairs.transpose(0, 2, 1), 1)).transpose(1, 0, 2)
    hessian[classes, :, classes] = own
    return hessian.reshape(k * width, k * width)
