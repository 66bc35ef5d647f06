"""Leave-one-out for rows whose leverage is too near 1 to subtract from it.

They are all held out of one fit. Its errors on them have a covariance C, up to a factor, and each
row's error given the others is that row of C⁻¹ errors, over the diagonal of C⁻¹.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from fastml._data.rows import Block
from fastml._ext.pivoted import PivotedQR, column_norms
from fastml._solvers.least_squares.cholesky import TRUSTED, Cholesky
from fastml._solvers.least_squares.columns import EPS, FACTOR_NOISE, Columns
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.leave_one_out.tall import FEW_ALPHAS, left_singular
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._solvers.qr import dense_values
from fastml._typing import Array

# For each alpha: the errors of the fit, and a root of what its coefficients add to C.
Fits = Iterator[tuple[Array, Array]]


def held_out_errors(problem: LeastSquares, picks: Array, alphas: Array) -> Array:
    """Of shape (len(picks), n_targets, n_alphas), for some of the rows with weight, ascending."""
    held, rows = problem.rows.take(picks), problem.rows.derive(_without_rows, picks)
    others = LeastSquares(rows, problem.n_targets, problem.centred)
    level = np.full(len(picks), problem.centred / np.sqrt(rows.total_weight))
    own = np.diag(np.ones(len(picks)) if held.weight is None else held.weight**-0.5)

    def solved(fits: Fits) -> list[Array]:
        return [_given_the_others(errors, np.vstack([root, level, own])) for errors, root in fits]

    found = []
    if len(alphas) <= FEW_ALPHAS and not others.is_wide:
        found = solved(_by_cholesky(others, held, alphas))
    if len(found) < len(alphas):
        found = solved(_by_spectrum(others, held, alphas))
    return np.stack(found, axis=-1)


def _by_cholesky(others: LeastSquares, held: Block, alphas: Array) -> Fits:
    """Until one is inaccurate."""
    if (gram := others.gram) is None:
        return
    d, (X, Y) = others.rows.n_features, _centred(held, gram.columns)
    for alpha in alphas:
        cholesky = Cholesky.of(gram.scatter[:d, :d], alpha)
        if cholesky.condition > TRUSTED:
            return
        root = linalg.solve_triangular(cholesky.upper, X / cholesky.sizes, "T", check_finite=False)
        yield Y.T - X.T @ cholesky.solve(gram.scatter[:d, d:]), root


def _by_spectrum(others: LeastSquares, held: Block, alphas: Array) -> Fits:
    columns = others.columns_of(factor := others.factor)
    system, (X, Y) = Triangular.of(factor.R, columns, 0, EPS), _centred(held, columns)
    values, U = left_singular(system.upper, 0)
    coordinates, targets = system.space.reduce(X), U.T @ system.targets
    seen = U.T @ linalg.solve_triangular(system.upper, coordinates, "T", check_finite=False)
    unseen = X - system.space.expand(coordinates)  # only the penalty bounds this part's effect
    noise = FACTOR_NOISE * np.abs(X) + columns.noise(EPS)[:, None] / np.sqrt(columns.weight)
    upper, order = _graded_triangle(np.where(np.abs(unseen) > noise, unseen, 0))
    unseen = upper[:, np.argsort(order)]
    for root_alpha in np.sqrt(alphas):
        kept = (values / np.hypot(values, root_alpha))[:, None]
        root = kept * seen
        yield Y.T - root.T @ (kept * targets), np.vstack([root, unseen / root_alpha])


def _centred(held: Block, columns: Columns) -> list[Array]:
    """X and y, with a column for each row."""
    return np.vsplit((dense_values(held) - columns.shift - columns.offset).T, [columns.n_features])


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
