"""A start for wide dense data, from a fit in the span of its rows.

Under an L2 penalty the best weights lie in that span, which has no more dimensions than there are
rows. The rows' coordinates in it are found in float32, so the solver still has the last word.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._data.rows import Block, MemoryRows
from fastml._ext.gram import row_gram
from fastml._ext.products import back_project, project
from fastml._solvers.objective import LinearFit
from fastml._solvers.smooth.problem import Problem
from fastml._typing import Array

ASPECT = 3  # columns for each row, from which the span is enough smaller
MOST_ROWS = 1000  # their products then cost as much as 20 steps
SQUARE_PER_COLUMN = 150  # and up to this ratio of rows squared to columns, their factor costs less
FEWEST_VALUES = 100_000  # with fewer, calls cost more than columns
WEAK = 30  # a row's squared length over the penalty: with less, a few steps are enough anyway
RESOLUTION = 1e-5  # of the longest row's square


class RowSpan(NamedTuple):
    """``X - shift`` is about ``rows`` times an orthonormal basis, which is never formed."""

    X: Array
    shift: Array
    rows: MemoryRows
    pivots: Array  # the rows of X that span the others
    lower: Array  # their coordinates

    def reduce(self, fit: LinearFit) -> LinearFit:
        products = project(self.X, fit.coef, None, self.shift)[self.pivots]
        coef = lapack.dtrtrs(self.lower, products, lower=True)[0].T
        return LinearFit(coef, fit.intercept + fit.coef @ self.shift)

    def expand(self, fit: LinearFit) -> LinearFit:
        factors = np.zeros((len(self.X), len(fit.coef)))
        factors[self.pivots] = lapack.dtrtrs(self.lower, fit.coef.T, lower=True, trans=True)[0]
        coef = back_project(self.X, factors, self.shift)
        return LinearFit(coef, fit.intercept - coef @ self.shift)


def find_span(problem: Problem) -> RowSpan | None:
    """None where it would save no time."""
    rows, (n, d) = problem.rows, (problem.rows.n_rows, problem.rows.n_features)
    if n > min(d / ASPECT, MOST_ROWS, (SQUARE_PER_COLUMN * d) ** 0.5) or n * d < FEWEST_VALUES:
        return None
    if rows.is_sparse or not rows.in_memory or problem.l1 or not problem.least_l2:
        return None
    return rows.reduce(_span_of, problem)


def _span_of(block: Block, problem: Problem) -> RowSpan | None:
    if "span" not in block.scratch:  # a path fits the same block many times
        shift = np.zeros(block.X.shape[1]) if problem.shift is None else problem.shift
        with np.errstate(over="ignore", invalid="ignore"):
            square = float(np.square(block.X[block.n_rows // 2] - shift).sum())
        mean_weight = problem.rows.total_weight / block.n_rows
        if not WEAK * problem.least_l2 < square * mean_weight < np.inf:
            return None
        block.scratch["span"] = _factorise(block, shift, square**0.5)
    return block.scratch["span"]


def _factorise(block: Block, shift: Array, length: float) -> RowSpan | None:
    try:
        products = row_gram(block.X, shift, np.full(len(shift), 1 / length), single=True)
    except ValueError:  # beyond float32's range, or not finite, which the first pass reports
        return None
    least = RESOLUTION * products.diagonal().max()
    factor, order, rank, _ = lapack.dpstrf(products.T, tol=least, lower=True)
    if 2 * rank < block.n_rows:  # as where a column in large units drowns the others
        return None
    coordinates = np.empty((block.n_rows, rank))
    coordinates[order - 1] = lower = np.tril(factor[:, :rank]) * length
    rows = MemoryRows(Block(coordinates, block.y, block.weight))
    return RowSpan(block.X, shift, rows, order[:rank] - 1, np.asfortranarray(lower[:rank]))
