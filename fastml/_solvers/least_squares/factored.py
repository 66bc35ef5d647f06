"""The careful route, and the only one for streams: everything from the QR factor of [X, y]."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from fastml._data.rows import Rows
from fastml._ext.householder import triangle
from fastml._ext.pivoted import column_norms
from fastml._solvers.least_squares.cholesky import CONVERTIBLE, inverse_norm
from fastml._solvers.least_squares.columns import Columns, Solution
from fastml._solvers.least_squares.rank import RowSpace, row_space
from fastml._solvers.least_squares.residuals import refine
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

SPARE_COLUMNS = 256  # more than the rows, beyond which a square triangle wastes memory


class Triangular(NamedTuple):
    """The problem over the row space, as upper @ coordinates = targets."""

    space: RowSpace
    upper: Array  # (rank, rank)
    targets: Array  # (rank, n_targets)
    residual_norms: Array
    condition: float  # as in `Cholesky`

    @classmethod
    def of(cls, R: Array, columns: Columns, alpha: float, resolution: float) -> "Triangular":
        d = columns.n_features
        if d < len(R) < R.shape[1]:  # only the targets outnumber the rows
            R = upper_factor(R)
        if alpha and d < 2 * len(R):  # a fair penalty makes the search for dependencies needless
            system = cls.within(RowSpace.whole(d), R, alpha)
            if system.condition <= CONVERTIBLE:
                return system
        return cls.within(row_space(R[:, :d], columns.noise(resolution)), R, alpha)

    @classmethod
    def within(cls, space: RowSpace, R: Array, alpha: float) -> "Triangular":
        d, rank = space.n_features, space.rank
        if alpha or rank < d or len(R) <= d:
            R = np.hstack([space.reduce(R[:, :d].T).T, R[:, d:]])
            R = upper_factor(np.vstack([R, np.sqrt(alpha) * np.eye(rank, R.shape[1])]))
        upper = np.asfortranarray(R[:rank, :rank])
        condition = inverse_norm(upper / column_norms(upper)) if rank else 1.0
        return cls(space, upper, R[:rank, rank:], column_norms(R[rank:, rank:]), condition)

    def back_substitute(self, right: Array) -> Array:
        """The coefficients whose coordinates solve upper @ coordinates = right."""
        return self.space.expand(lapack.dtrtrs(self.upper, right)[0] if right.size else right)

    def solve(self, right: Array) -> Array:
        """The pseudo-inverse of the penalised scatter matrix, times `right`."""
        return self.back_substitute(lapack.dtrtrs(self.upper, self.space.reduce(right), trans=1)[0])


def solve_factored(
    factor: QRFactor, columns: Columns, alpha: float, resolution: float, rows: Rows | None = None
) -> Solution:
    """The minimum-norm or ridge solution, refined against the `rows` if they are still at hand."""
    system = Triangular.of(factor.R, columns, alpha, resolution)
    coef, rank = system.back_substitute(system.targets), system.space.rank
    solution = Solution(coef, columns.intercept(coef), "qr", factor=factor)
    if not alpha:
        solution = solution._replace(residual_norms=system.residual_norms, rank=rank)
    if rows is None or not rank:
        return solution
    return refine(solution, rows, columns, alpha, system.solve, system.condition)


def standard_errors(factor: QRFactor, columns: Columns, resolution: float) -> Array:
    """Those of any intercept, then of the coefficients, for noise of variance 1.

    A term gets NaN if other values of it would fit the data as well.
    """
    d = columns.n_features
    system = Triangular.of(factor.R, columns, 0, resolution)
    space = system.space
    root = system.back_substitute(np.eye(space.rank))  # the covariance is root @ root.T
    errors = np.full(d, np.nan)
    errors[space.free] = column_norms(root[space.free].T)
    if not columns.centred:
        return errors
    mean = factor.mean[:d, None]
    # Moving along a dependency shifts the intercept, unless the means obey it too.
    outside = np.abs(mean - space.expand(space.reduce(mean)))[:, 0]
    slack = np.abs(mean[:, 0]) + columns.norms[:d] / np.sqrt(columns.weight)
    if (outside > np.sqrt(resolution) * slack).any():
        return np.append(np.nan, errors)
    return np.append(np.hypot(columns.weight**-0.5, column_norms(root.T @ mean)), errors)


def upper_factor(A: Array) -> Array:
    """An upper triangular or trapezoidal matrix with the same Gram matrix."""
    if A.shape[1] > len(A) + SPARE_COLUMNS:
        return linalg.qr(A, mode="r", check_finite=False)[0]
    return triangle(A)
