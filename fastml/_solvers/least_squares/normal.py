"""The fast route for tall data: Cholesky on the normal equations, refined if they lose digits."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._data.rows import Block, Rows
from fastml._ext.householder import triangle
from fastml._ext.pivoted import column_norms
from fastml._ext.products import project
from fastml._solvers.least_squares.cholesky import (
    CONVERTIBLE,
    REFINABLE,
    REFINABLE_IN_SINGLE,
    SINGLE_EPS,
    TRUSTED,
    Cholesky,
    inverse_norm,
)
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, or_one
from fastml._solvers.least_squares.residuals import chunks, refine
from fastml._solvers.moments import moments
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

DEPENDENT = 1e-11  # a column with less of its variance unexplained may depend on the others
SMALLEST = 1e-150  # the norm below which a column's squares lose digits to underflow


class Gram(NamedTuple):
    """The scatter of [X, y] about the model's centre."""

    scatter: Array
    columns: Columns
    single: bool  # whether the products were taken in float32

    def take(self, keep: Array) -> "Gram":
        return Gram(self.scatter[np.ix_(keep, keep)], self.columns.take(keep), self.single)


def squares_are_safe(columns: Columns) -> bool:
    """Whether no column is so small that its moments have lost digits, or look constant."""
    least_spread = EPS * np.sqrt(columns.weight) * np.abs(columns.shift)
    sizes = np.where(columns.norms > 0, columns.norms, least_spread)
    return not ((sizes > 0) & (sizes < SMALLEST)).any()


def form_gram(rows: Rows, centred: bool, single: bool) -> Gram | None:
    """One pass. None where the values are too large or too small to square, or not finite."""
    try:
        summary = moments(rows, targets=True, single=single)
        with np.errstate(over="raise"):
            scatter = summary.scatter if centred else summary.about_origin()
    except (ValueError, FloatingPointError):
        return None
    columns = Columns.of_moments(summary, rows.n_features, centred)
    return Gram(scatter, columns, single) if squares_are_safe(columns) else None


def solve_normal(rows: Rows, gram: Gram, alpha: float, resolution: float) -> Solution | None:
    """None where the matrix is too ill-conditioned, or the rank is in doubt."""
    d, columns = rows.n_features, gram.columns
    cholesky = Cholesky.of(gram.scatter[:d, :d], alpha)
    condition = cholesky.condition
    limit = REFINABLE if alpha and not rows.is_sparse else TRUSTED
    if condition > (REFINABLE_IN_SINGLE if gram.single else limit):
        return None
    if not (alpha or _is_clear_of_noise(cholesky, columns, resolution)):
        return None

    coef = cholesky.solve(gram.scatter[:d, d:])
    norms = None if alpha else _residual_norms(gram, coef)
    first = Solution(coef, columns.intercept(coef), "cholesky", residual_norms=norms)
    precision = SINGLE_EPS if gram.single else EPS
    solution = refine(first, rows, columns, alpha, cholesky.solve, condition, precision)
    if solution.residual_norms is None:
        return solution
    factor = _factor_from_cholesky(cholesky, columns, solution.coef, solution.residual_norms)
    rank = int(np.count_nonzero(columns.norms[:d]))
    return solution._replace(factor=factor, rank=rank)


def _factor_from_cholesky(
    cholesky: Cholesky, columns: Columns, coef: Array, residual_norms: Array
) -> QRFactor:
    d = columns.n_features
    R = np.diag(np.concatenate([np.zeros(d), residual_norms]))
    np.multiply(cholesky.upper, columns.norms[:d], out=R[:d, :d])
    R[:d, d:] = R[:d, :d] @ coef
    return columns.with_factor(R)


def factor_from_gram(gram: Gram, rows: Rows | None) -> QRFactor | None:
    """The QR factor of [X, y], if some well-conditioned columns span all the others.

    Squares cannot tell a dependency from a near one, so each is checked against the `rows`.
    Products between the residuals of different targets, which no fit needs, are left out.
    """
    d, columns = gram.columns.n_features, gram.columns
    cholesky = Cholesky.of(gram.scatter[:d, :d], 0)
    if cholesky.condition <= CONVERTIBLE:
        coef = cholesky.solve(gram.scatter[:d, d:])
        return _factor_from_cholesky(cholesky, columns, coef, _residual_norms(gram, coef))
    sizes = or_one(columns.norms[:d])
    scaled = gram.scatter[:d] / sizes[:, None]
    upper, order, rank, _ = lapack.dpstrf(scaled[:, :d] / sizes, tol=DEPENDENT)
    upper, pivots, others = np.triu(upper[:rank]), order[:rank] - 1, order[rank:] - 1
    if not rank or inverse_norm(upper[:, :rank]) > CONVERTIBLE:
        return None
    if (varies := columns.norms[others] > 0).any():
        null = np.zeros((d, len(others)))
        null[pivots] = lapack.dtrtrs(upper[:, :rank], upper[:, rank:])[0]
        null[others, np.arange(len(others))] = -1
        if rows is None or not _vanish(rows, columns, null[:, varies] / sizes[:, None]):
            return None
    top = np.empty((rank, len(columns.norms)))
    top[:, order - 1] = upper * columns.norms[order - 1]
    top[:, d:] = lapack.dtrtrs(upper[:, :rank], scaled[pivots, d:], trans=1)[0]
    norms = _unexplained(gram, np.square(top[:, d:]).sum(axis=0))
    bottom = np.hstack([np.zeros((len(norms), d)), np.diag(norms)])
    return columns.with_factor(triangle(np.vstack([top, bottom])))


def _vanish(rows: Rows, columns: Columns, vectors: Array) -> bool:
    """Whether X times each vector is no more than the columns' rounding errors."""
    d = columns.n_features
    squares = rows.reduce(_product_squares, vectors.T, columns.shift[:d], columns.offset[:d])
    return bool((np.sqrt(squares) <= column_norms(vectors * columns.noise(EPS)[:, None])).all())


def _product_squares(block: Block, vectors: Array, shift: Array, offset: Array) -> Array:
    total, bias = np.zeros(len(vectors)), -(vectors @ offset)
    for chunk in chunks(block, len(vectors)):
        products = project(chunk.X, vectors, bias, shift)
        weighted = products if chunk.weight is None else products * chunk.weight[:, None]
        total += np.einsum("nk,nk->k", weighted, products)
    return total


def _is_clear_of_noise(cholesky: Cholesky, columns: Columns, resolution: float) -> bool:
    """Whether every combination of the varying columns is ten times its rounding error or more."""
    norms = columns.norms[: columns.n_features]
    needed = 10 * np.sqrt(cholesky.condition) * columns.noise(resolution)
    return bool(((norms >= needed) | (norms == 0)).all())


def _residual_norms(gram: Gram, coef: Array) -> Array:
    """Those of the least-squares solution."""
    return _unexplained(gram, np.einsum("dk,dk->k", coef, gram.scatter[: len(coef), len(coef) :]))


def _unexplained(gram: Gram, explained: Array) -> Array:
    """The norms of the residuals, from the sums of squares that the fit accounts for."""
    return np.sqrt(np.maximum(gram.scatter.diagonal()[gram.columns.n_features :] - explained, 0))
