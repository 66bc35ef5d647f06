"""Rough times of the methods, in nanoseconds. Only their ratios matter."""

import math

import scipy.sparse as sp

from fastml._solvers.linear_svm.design import MAX_FACTORED, SMALL_STEP, step_work
from fastml._solvers.linear_svm.working_set import working_set_size
from fastml._typing import Matrix

VISIT, DENSE_VALUE, SPARSE_VALUE = 30.0, 0.27, 1.0  # of descent
DESCENT_CALLS = 200_000.0  # of its first few rounds
WIDE_EPOCHS = 30  # that it needs at best, where nearly every row stays in play
NEWTON_STEPS, NEWTON_CALLS, NEWTON_ROW = 18, 60_000.0, 12.0
SMALL_SHARE = 0.6  # of a step's arithmetic is left where the rows stay in cache
GRAM_PRODUCT, FACTOR_PRODUCT = 0.007, 0.008
MOST_SHARED = 8  # scores among which a step's threads are reckoned to be shared out
WHOLE_ROWS = 4  # times a working set's rows cost as much as its rounds and its sample
NARROW = 200  # columns, up to which a Hessian is cheap
MAX_ROTATED_COPY = 1 << 25  # values, once sparse rows are made dense


def epoch_time(X: Matrix) -> float:
    """Of one visit to every row, for one score."""
    return float(X.shape[0] * VISIT + X.size * (SPARSE_VALUE if sp.issparse(X) else DENSE_VALUE))


def epochs_in(time: float, X: Matrix, n_scores: int) -> float:
    """How many epochs of descent every score can run in this time. They share two threads."""
    return (time - DESCENT_CALLS) / epoch_time(X) * min(n_scores, 2) / n_scores


def interior_point_time(X: Matrix, n_scores: int) -> float:
    """Of all scores' fits. Infinite where the linear systems are too large to factor."""
    n, d = X.shape
    if d > MAX_FACTORED:
        return math.inf
    side_by_side = suits_side_by_side(X, n_scores)
    size = n if side_by_side else working_set_size(n, d)
    step = size * (NEWTON_ROW + 2 * DENSE_VALUE * d + GRAM_PRODUCT * d * d) + FACTOR_PRODUCT * d**3
    if side_by_side:
        return NEWTON_STEPS * SMALL_SHARE * step * n_scores / 2
    step = SMALL_SHARE * step if step_work(size, d) < SMALL_STEP else step + NEWTON_CALLS
    return n_scores * (NEWTON_STEPS * step + 2 * epoch_time(X))


def suits_side_by_side(X: Matrix, n_scores: int) -> bool:
    """Whether each score's interior-point method should take all rows, on a thread of its own."""
    n, d = X.shape
    is_small = step_work(n, d) < SMALL_STEP * min(n_scores, MOST_SHARED)
    return n_scores > 1 and is_small and n <= WHOLE_ROWS * working_set_size(n, d)


def rotation_time(X: Matrix) -> float:
    """Of moving to the span of the rows. Infinite where that gains little, or is too large."""
    n, d = X.shape
    if not 2 <= n <= MAX_FACTORED:
        return math.inf
    if d <= min(1.5 * n, MAX_FACTORED) or (sp.issparse(X) and n * d > MAX_ROTATED_COPY):
        return math.inf
    return 2 * NEWTON_CALLS + n * d * (2 + GRAM_PRODUCT * n) + 2 * FACTOR_PRODUCT * n**3


def rotated_descent_time(n: int, n_scores: int) -> float:
    """Of an easy fit in the span of n rows."""
    return DESCENT_CALLS + WIDE_EPOCHS * n * (VISIT + DENSE_VALUE * n) * max(n_scores / 2, 1)
