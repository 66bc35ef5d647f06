"""Leave-one-out for rows whose leverage is too near 1 to subtract from it.

They are all held out of one fit. Its errors on them have a covariance C, up to a factor, and each
row's error given the others is that row of C⁻¹ errors, over the diagonal of C⁻¹.
"""

import numpy as np
from scipy import linalg

from fastml._data.rows import Block
from fastml._ext.pivoted import PivotedQR, column_norms
from fastml._solvers.least_squares.columns import EPS, FACTOR_NOISE
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._solvers.least_squares.rank import row_space
from fastml._solvers.qr import dense_values
from fastml._typing import Array


def held_out_errors(problem: LeastSquares, picks: Array, alphas: Array) -> Array:
    """Of shape (len(picks), n_targets, n_alphas), for some of the rows with weight, ascending."""
    d, held = problem.rows.n_features, problem.rows.take(picks)
    others = problem.rows.derive(_without_rows, picks)
    factor = LeastSquares(others, problem.n_targets, problem.centred).factor
    noise = problem.columns_of(factor).noise(EPS)
    space = row_space(factor.R[:, :d], noise)

    roots = np.ones(len(picks)) if held.weight is None else np.sqrt(held.weight)
    X, Y = np.vsplit((dense_values(held) - factor.shift - factor.offset).T, [d])
    coordinates = space.reduce(X)
    unseen = X - space.expand(coordinates)  # by the fit, so that only the penalty bounds its effect
    unseen[np.abs(unseen) <= FACTOR_NOISE * np.abs(X) + noise[:, None] / np.sqrt(factor.weight)] = 0
    upper, order = _graded_triangle(unseen)
    unseen = upper[:, np.argsort(order)]
    level = np.full(len(picks), problem.centred / np.sqrt(factor.weight))

    errors = []
    for alpha in alphas:
        system = Triangular.within(space, factor.R, alpha)
        seen = linalg.solve_triangular(system.upper, coordinates, "T", check_finite=False)
        root = np.vstack([seen, unseen / np.sqrt(alpha), level, np.diag(1 / roots)])
        errors.append(_given_the_others(Y.T - seen.T @ system.targets, root))
    return np.stack(errors, axis=-1)


def _given_the_others(errors: Array, root: Array) -> Array:
    """For C = root.T @ root."""
    upper, order = _graded_triangle(root)
    inverse = linalg.lapack.dtrtri(upper)[0]
    lengths = column_norms(inverse.T)[:, None]
    return ((inverse / lengths) @ (inverse.T @ errors[order]) / lengths)[np.argsort(order)]


def _graded_triangle(A: Array) -> tuple[Array, Array]:
    """The QR factor of A[:, order], and that order. A's rows and columns may differ vastly."""
    pivoted = PivotedQR(A[np.argsort(-np.abs(A).max(axis=1), kind="stable")])
    return pivoted.upper, pivoted.order


def _without_rows(block: Block, picks: Array) -> Block:
    kept = ~np.isin(np.arange(block.start, block.start + block.n_rows), picks)
    weight = kept * (1.0 if block.weight is None else block.weight)
    return Block(block.X, block.y, weight, block.start)
