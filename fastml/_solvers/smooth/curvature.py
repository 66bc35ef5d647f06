"""Models of the Hessian, from its diagonal to the whole matrix.

Each is built from what a pass has summed, which it may overwrite, and a `ridge` for its diagonal.
"""

from itertools import cycle
from typing import TypeAlias

import numpy as np

from fastml._ext.active_set import ActiveSet
from fastml._ext.cholesky import Cholesky
from fastml._ext.gram import mirror
from fastml._ext.hessians import regularise, relative_hessian, softmax_hessian
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

DAMPING = 1e-13  # of the diagonal, so that collinear columns can be factorised
# A parameter without curvature has no gradient either, and is held still by a huge one.
FLAT, RIGID = 1e-307, 1e307
ONE_BLOCK = np.zeros((1, 1), np.intp)


def require_representable(total: float) -> None:
    if not abs(total) < RIGID:
        raise ValueError("X, y or the weights hold values whose squares overflow. Rescale them.")


class Diagonal:
    """Exact if the columns, once centred, were uncorrelated."""

    def __init__(self, problem: Problem, sums: Array, ridge: Array) -> None:
        require_representable(sums.max())
        k = problem.shape[1]
        first, second = sums[:, :k], sums[:, k:]
        total = np.where(first[-1] > 0, first[-1], np.inf)  # zero without an intercept
        self.means = np.divide(first, total, order="C")
        self.means[-1] = 0
        spreads = np.multiply(second, 1 + DAMPING, order="C")
        spreads -= self.means * first
        spreads += ridge
        spreads[spreads < FLAT] = RIGID
        self.inverse = np.reciprocal(spreads, out=spreads)

    def centred(self, gradient: Array) -> Array:
        """The gradient if the intercept were to follow the weights."""
        centred = self.means * -gradient[-1]
        centred += gradient
        return centred

    def solve(self, *gradients: Array, free: Array | None = None) -> list[Array]:
        """The inverse times each, as if the parameters that are not `free` were fixed."""
        steps = [self.centred(gradient) for gradient in gradients]
        for step in steps:
            step *= self.inverse
            if free is not None:
                step *= free
            step[-1] -= np.einsum("jk,jk->k", self.means, step)
        return steps


class Factored:
    """A matrix for each score of a smooth objective."""

    def __init__(self, grams: Array, ridge: Array) -> None:
        self.factors = []
        for gram, l2 in zip(grams, cycle(ridge.T)):
            require_representable(regularise(gram, l2, 0, FLAT, RIGID))
            self.factors.append(Cholesky(gram[None], ONE_BLOCK, DAMPING))

    def solve(self, *gradients: Array) -> Array:
        """The inverse times each."""
        steps = np.array([gradient.T for gradient in gradients], order="C")
        for score, factor in enumerate(self.factors):
            factor.solve(steps[:, score : score + 1])
        return np.ascontiguousarray(steps.transpose(0, 2, 1))


class Coupled:
    """One matrix for all the classes of a smooth softmax, of which one can stay as it is."""

    def __init__(self, pairs: Array, n_classes: int, ridge: Array) -> None:
        self.free, places = relative_hessian(pairs, n_classes, ridge[:, 0])
        no_ridge = np.zeros(len(ridge))
        for place in places.diagonal():
            require_representable(regularise(pairs[place], no_ridge, 0, FLAT, RIGID))
        self.factor = Cholesky(pairs, places, DAMPING)

    def solve(self, *gradients: Array) -> Array:
        """The inverse times each, up to a move of all classes alike."""
        moves = np.array([gradient.T[self.free] for gradient in gradients], order="C")
        self.factor.solve(moves)
        steps = np.zeros((len(gradients), *gradients[0].shape))
        steps[:, :, self.free] = moves.transpose(0, 2, 1)
        return steps


class Proximal:
    """For an objective with an L1 penalty: a matrix for each score, or one for a softmax."""

    def __init__(self, problem: Problem, grams: Array, ridge: Array) -> None:
        self.problem, (width, k) = problem, problem.shape
        if problem.is_softmax:
            matrices, ridge = [softmax_hessian(grams, k)], np.tile(ridge, (k, 1))
        else:
            matrices = [gram[:, :width].copy() for gram in grams]
        for matrix, l2 in zip(matrices, cycle(ridge.T)):
            require_representable(regularise(matrix, l2, DAMPING, FLAT, RIGID))
            mirror(matrix)
        self.blocks = [ActiveSet(matrix) for matrix in matrices]

    def minimum(self, point: Point) -> Array:
        """Of this quadratic model around `point`, plus the L1 penalty."""
        shape = len(self.blocks), -1
        parts = zip(self.blocks, point.theta.T.reshape(shape), point.gradient.T.reshape(shape))
        l1 = np.resize(self.problem.l1_strengths(), point.theta.size // len(self.blocks))
        found = [block.minimise(start, slope, l1) for block, start, slope in parts]
        return np.reshape(found, self.problem.shape[::-1]).T.copy()


Model: TypeAlias = Diagonal | Factored | Coupled | Proximal
