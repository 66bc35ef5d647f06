"""Leave-one-out for rows whose leverage is too near 1 to subtract from it.

They are all held out of one fit. Its errors on them have a covariance C, up to a factor, and each
row's error given the others is that row of C⁻¹ errors, over the diagonal of C⁻¹.
"""

import numpy as np
from scipy import linalg

from fastml._data.rows import Block
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._solvers.least_squares.rank import RowSpace
from fastml._solvers.qr import column_norms, dense_values
from fastml._typing import Array


def held_out_errors(problem: LeastSquares, space: RowSpace, picks: Array, alphas: Array) -> Array:
    """Of shape (len(picks), n_targets, n_alphas), for ascending rows that have weight.

    `space` is that of all the rows, of which some must be left.
    """
    d, held = space.n_features, problem.rows.take(picks)
    others = problem.rows.derive(_without_rows, picks)
    factor = LeastSquares(others, problem.n_targets, problem.centred).factor
    roots = np.ones(len(picks)) if held.weight is None else np.sqrt(held.weight)
    values = (dense_values(held) - factor.shift - factor.offset).T * roots
    coordinates, level = space.reduce(values[:d]), roots * problem.centred / np.sqrt(factor.weight)
    errors = []
    for alpha in alphas:
        system = Triangular.within(space, factor.R, alpha)
        whitened = linalg.solve_triangular(system.upper, coordinates, "T", check_finite=False)
        root = np.vstack([whitened, level, np.eye(len(picks))])
        errors.append(_given_the_others(values[d:].T - whitened.T @ system.targets, root))
    return np.stack(errors, axis=-1) / roots[:, None, None]


def _given_the_others(errors: Array, root: Array) -> Array:
    """For C = root.T @ root, whose rows and columns may both differ vastly in size."""
    largest_first = np.argsort(-np.abs(root).max(axis=1), kind="stable")
    upper, order = linalg.qr(root[largest_first], mode="r", pivoting=True, check_finite=False)
    inverse = linalg.lapack.dtrtri(upper[: len(order)])[0]
    lengths = column_norms(inverse.T)[:, None]
    return ((inverse / lengths) @ (inverse.T @ errors[order]) / lengths)[np.argsort(order)]


def _without_rows(block: Block, picks: Array) -> Block:
    kept = ~np.isin(np.arange(block.start, block.start + block.n_rows), picks)
    weight = kept * (1.0 if block.weight is None else block.weight)
    return Block(block.X, block.y, weight, block.start)
