"""Coefficients that may not be negative, from the QR factor of [X, y]."""

import numpy as np
from scipy import linalg, optimize

from fastml._ext.gram import row_gram
from fastml._ext.pivoted import column_norms
from fastml._solvers.least_squares.cholesky import CONVERTIBLE, Cholesky
from fastml._solvers.least_squares.columns import EPS, FACTOR_NOISE, Columns, Solution, or_one
from fastml._solvers.least_squares.factored import upper_factor
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

NNLS_STEPS = 50  # for each column; the active set rarely changes more than three times as often
MAX_CANCELLATION = 1e10  # terms so much larger than the target may be fitting rounding errors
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
        scaled = [_by_active_set(R[:, :d], y) for y in R[:, d:].T]
    coef = np.column_stack(scaled) * sizes[d:] / sizes[:d, None]
    return Solution(coef, columns.intercept(coef), "nnls", factor=factor)


def _by_active_set(A: Array, y: Array) -> Array:
    """For columns and a target of norm 1.

    SciPy's answer serves only as a start: where A has many zeros, it can be far from optimal, or
    set dependent columns against each other with vast coefficients.
    """
    max_steps, previous = NNLS_STEPS * A.shape[1], np.inf
    x = optimize.nnls(A, y, maxiter=max_steps)[0]
    if x.sum() > MAX_CANCELLATION:
        x = _descend(A, y, np.zeros(len(x)), np.flatnonzero(x))
    for _ in range(max_steps):
        residual, is_free = y - A @ x, x > 0
        loss, slopes = residual @ residual, residual @ A
        violation = np.where(is_free, np.abs(slopes), slopes).max()
        if violation <= FACTOR_NOISE * (1 + x.sum()) or loss >= previous:
            break
        is_free[np.where(is_free, 0, slopes).argmax()] = True
        x, previous = _descend(A, y, x, np.flatnonzero(is_free)), loss
    return x


def _descend(A: Array, y: Array, x: Array, free: Array) -> Array:
    """Go from x to the best fit by the `free` columns, dropping each that reaches zero."""
    while len(free):
        goal = np.zeros(len(x))
        goal[free] = linalg.lstsq(A[:, free], y, FACTOR_NOISE, lapack_driver="gelsy")[0]
        if not len(falling := np.flatnonzero(goal < 0)):
            return goal
        steps = x[falling] / (x - goal)[falling]
        x = np.maximum(x + steps.min() * (goal - x), 0)
        free = free[free != falling[steps.argmin()]]
    return np.zeros(len(x))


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
