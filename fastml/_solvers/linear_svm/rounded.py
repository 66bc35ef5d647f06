"""Newton's method on rounded corners (``_ext/rounded.pyx``), started from ever larger samples."""

import numpy as np
import scipy.sparse as sp

from fastml._ext.rounded import RoundedNewton
from fastml._solvers.linear_svm.costs import NARROW, suits_side_by_side
from fastml._solvers.linear_svm.problem import Problem, Solution
from fastml._typing import Matrix

MOST_COLUMNS = 1000
DEAR_COLUMNS = 64  # beyond which the Hessians take much of the time
# Rows for each column. Among many classes, the interior-point method has threads in its favour.
TALL, TALL_AMONG_MANY = 5, 60
STRIDE = 7  # rows for each one in the sample; a prime, because labels may come in turns
FEWEST_ROWS = 40  # of a sample, for each column
LONG_ROW = 256  # bytes: such rows are read as fast where they lie
FIRST_WIDTH = 4  # times a typical shortfall, so that the first step is least squares
NEXT_WIDTH = 0.6  # times the width that a sample ended with


def suits_rounding(X: Matrix, n_scores: int, reach: float) -> bool:
    """Whether the rows are so many that a narrow band still holds more of them than columns.

    Dual descent needs few epochs at a short `reach`, which then cost less than large Hessians.
    """
    n, d = X.shape
    if d > DEAR_COLUMNS * max(reach, 1) and not _has_sample(X):
        return False
    fewest = TALL_AMONG_MANY if suits_side_by_side(X, n_scores) else TALL
    return bool(d <= (NARROW if sp.issparse(X) else MOST_COLUMNS) and n >= d * max(fewest, d / 4))


def round_corners(problem: Problem, tol: float, usual_shortfall: float) -> Solution | None:
    """The optimum of plain hinges under L2, if a relative gap of `tol` is proved in good time."""
    if flat := problem.flat_solution():
        return flat
    newton = _solve(problem, tol, FIRST_WIDTH * usual_shortfall)
    if newton is None:
        return None
    return Solution(
        newton.coef, newton.intercept, newton.objective, newton.bound, newton.multipliers
    )


def _solve(problem: Problem, tol: float, width: float) -> RoundedNewton | None:
    n, d = problem.X.shape
    coef, intercept = np.zeros(d), 0.0
    if _has_sample(problem.X):
        rows = slice(None, None, STRIDE)
        sample = problem._replace(
            X=_compact(problem.X[rows]),
            sign=problem.sign[:, rows],
            threshold=problem.threshold[:, rows],
            cost=STRIDE * problem.cost[rows],
        )
        # The sample's own optimum is about this far from the whole's.
        if not sample.flat_solution() and (start := _solve(sample, d * STRIDE / n, width)):
            coef, intercept, width = start.coef, start.intercept, NEXT_WIDTH * start.width
    newton = RoundedNewton(problem, coef, intercept, width)
    return newton if newton.solve(tol) else None


def _has_sample(X: Matrix) -> bool:
    return bool(X.shape[0] >= STRIDE * FEWEST_ROWS * (X.shape[1] + 5))


def _compact(X: Matrix) -> Matrix:
    if sp.issparse(X) or (X[0].flags.contiguous and X[0].nbytes >= LONG_ROW):
        return X
    return X.copy()
