"""Rough times of the methods, in nanoseconds. Only their ratios matter."""

import math

import scipy.sparse as sp

from fastml._solvers.linear_svm.design import MAX_FACTORED, used_columns
from fastml._solvers.linear_svm.working_set import working_set_size
from fastml._typing import Matrix

VISIT, DENSE_VALUE, SPARSE_VALUE = 30.0, 0.27, 1.0  # of descent
NEWTON_STEPS, NEWTON_CALLS, NEWTON_ROW = 18, 60_000.0, 12.0
GRAM_PRODUCT, FACTOR_PRODUCT = 0.007, 0.008
NARROW = 200  # columns, up to which a Hessian is cheap
MAX_ROTATED_COPY = 1 << 25  # values, once sparse rows are made dense


def epoch_time(X: Matrix) -> float:
    """Of one visit to every row, for one score."""
    return float(X.shape[0] * VISIT + X.size * (SPARSE_VALUE if sp.issparse(X) else DENSE_VALUE))


def interior_point_time(X: Matrix) -> float:
    """Of one score's fit. Infinite where its linear systems are too large to factor."""
    n, d = X.shape
    if d > MAX_FACTORED:
        return math.inf
    row = NEWTON_ROW + 2 * DENSE_VALUE * d + GRAM_PRODUCT * d * d
    step = NEWTON_CALLS + working_set_size(n, d) * row + FACTOR_PRODUCT * d**3
    return NEWTON_STEPS * step + 2 * epoch_time(X)


def rotation_time(X: Matrix) -> float:
    """Of moving to the span of the rows. Infinite where that gains little, or is too large."""
    n, d = X.shape
    if not 2 <= n <= MAX_FACTORED:
        return math.inf
    if sp.issparse(X) and d > n:
        d = len(used_columns(X))
    if d <= min(1.5 * n, MAX_FACTORED) or (sp.issparse(X) and n * d > MAX_ROTATED_COPY):
        return math.inf
    return 2 * NEWTON_CALLS + n * d * (2 + GRAM_PRODUCT * n) + 2 * FACTOR_PRODUCT * n**3
