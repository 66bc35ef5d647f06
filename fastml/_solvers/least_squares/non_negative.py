"""Coefficients that may not be negative, from the QR factor of [X, y]."""

import numpy as np
from scipy import optimize

from fastml._ext.gram import row_gram
from fastml._ext.pivoted import column_norms
from fastml._solvers.least_squares.cholesky import CONVERTIBLE, Cholesky
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, or_one
from fastml._solvers.least_squares.factored import upper_factor
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

NNLS_STEPS = 50  # for each column; the active set rarely changes more than three times as often
PIVOTING_FEATURES = 128  # from here, moving many columns at once is quicker than one at a time
MAX_EXCHANGES = 30  # five to ten are usual
PATIENCE = 3  # exchanges in a row that may fail to leave fewer wrong columns than ever


def solve_non_negative(factor: QRFactor, columns: Columns, alpha: float) -> Solution:
    """Block pivoting where it is safe, and otherwise Lawson and Hanson's active set method."""
    d, R = columns.n_features, factor.R
    sizes = column_norms(R)
    sizes[:d] = np.hypot(sizes[:d], np.sqrt(alpha))
    sizes = or_one(sizes)
    R, roots = R / sizes, np.sqrt(alpha) / sizes[:d]  # of each scaled column's penalty
    scaled = _by_pivoting(R, roots) if PIVOTING_FEATURES <= d < 2 * len(R) else None
    if scaled is None:
        if alpha:
            R = upper_factor(np.vstack([R, roots[:, None] * np.eye(d, R.shape[1])]))
        scaled = [optimize.nnls(R[:, :d], y, maxiter=NNLS_STEPS * d)[0] for y in R[:, d:].T]
    coef = np.column_stack(scaled) * sizes[d:] / sizes[:d, None]
    return Solution(coef, columns.intercept(coef), "nnls", factor=factor)


def _by_pivoting(R: Array, roots: Array) -> list[Array] | None:
    d, solutions = len(roots), []
    products = row_gram(R.T)
    products[range(d), range(d)] += roots**2
    for right in products[d:, :d]:
        if (solution := _exchange_blocks(products[:d, :d], right)) is None:
            return None
        solutions.append(solution)
    return solutions


def _exchange_blocks(matrix: Array, right: Array) -> Array | None:
    """Solve on the free columns; fix the negative ones, free those that would rise, and repeat.

    None if that goes round in circles, or meets free columns that are ill-conditioned.
    """
    is_free, fewest, patience = right > 0, len(right) + 1, PATIENCE
    for _ in range(MAX_EXCHANGES):
        x, free = np.zeros(len(right)), np.flatnonzero(is_free)
        if len(free):
            cholesky = Cholesky.of(matrix[free][:, free], 0)
            if cholesky.condition > CONVERTIBLE:
                return None
            x[free] = cholesky.solve(right[free, None])[:, 0]
        rounding = 8 * EPS * (1 + np.abs(x).sum())  # of a gradient, for columns of norm 1
        is_wrong = np.where(is_free, x < 0, right - matrix @ x > rounding)
        if not (n_wrong := int(is_wrong.sum())):
            return x
        fewest, patience = (n_wrong, PATIENCE) if n_wrong < fewest else (fewest, patience - 1)
        if patience < 0:
            break
        is_free ^= is_wrong
    return None
