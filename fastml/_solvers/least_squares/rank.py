"""Which columns depend on others, judged against each column's own rounding error.

Both the minimum-norm solution and every ridge solution lie in the row space of X. Over an
orthonormal basis of that space the problem has full rank, and the same penalty.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._ext.pivoted import PivotedQR, column_norms
from fastml._solvers.least_squares.cholesky import inverse_norm
from fastml._solvers.least_squares.columns import or_one
from fastml._typing import Array

CLEARLY_INDEPENDENT = 0.01  # the estimate of `inverse_norm`, in units of noise, with a margin


class RowSpace(NamedTuple):
    """An orthonormal basis. A column in neither group is constant, and gets no weight."""

    n_features: int
    free: Array  # columns that take part in no dependency: each is a basis vector
    tied: Array
    basis: Array  # (len(tied), their rank)

    @classmethod
    def whole(cls, d: int) -> "RowSpace":
        return cls(d, np.arange(d), np.empty(0, np.intp), np.empty((0, 0)))

    @property
    def rank(self) -> int:
        return len(self.free) + self.basis.shape[1]

    def reduce(self, vectors: Array) -> Array:
        """The coordinates of `vectors`, which have shape (n_features, k)."""
        return np.concatenate([vectors[self.free], self.basis.T @ vectors[self.tied]])

    def expand(self, coordinates: Array) -> Array:
        vectors = np.zeros((self.n_features, coordinates.shape[1]))
        vectors[self.free] = coordinates[: len(self.free)]
        vectors[self.tied] = self.basis @ coordinates[len(self.free) :]
        return vectors


def row_space(A: Array, noise: Array) -> RowSpace:
    """The row space of a QR factor whose columns have errors of norm `noise`.

    A must be triangular if it has more rows than columns.
    """
    d = A.shape[1]
    scaled = A / or_one(noise)
    if len(A) > d and inverse_norm(scaled[:d]) < CLEARLY_INDEPENDENT:
        return RowSpace.whole(d)

    varying = np.flatnonzero(column_norms(scaled) > 1)
    if not len(varying):
        return RowSpace.whole(d)._replace(free=varying)
    pivoted = PivotedQR(scaled[:, varying], floor=1)
    R, order = pivoted.upper, varying[pivoted.order]
    # Column j of the inverse combines the first j + 1 pivots into a vector of norm 1. If it is
    # longer than 1, that vector is smaller than the noise which the combination gathers.
    inverse = lapack.dtrtri(R[:, : len(R)])[0]
    rank = int(np.append(column_norms(inverse) < 1, False).argmin())
    inverse, pivots, others = inverse[:rank, :rank], order[:rank], order[rank:]

    # Each other column is pivots @ mix. Entries that are only noise must be exactly zero, or
    # they would pass weight between unrelated columns whose units are far apart.
    mix = lapack.dtrtrs(R[:rank, :rank], R[:rank, rank:])[0]
    mix[np.abs(mix) <= np.outer(column_norms(inverse.T), np.hypot(1, column_norms(mix)))] = 0
    shared, dependent = mix.any(axis=1), mix.any(axis=0)
    tied = np.concatenate([pivots[shared], others[dependent]])
    span = np.vstack([np.eye(shared.sum()), mix[np.ix_(shared, dependent)].T])
    span *= np.outer(noise[tied], column_norms(R[:, :rank])[shared])
    return RowSpace(d, np.sort(pivots[~shared]), *_orthonormal(tied, span))


def _orthonormal(tied: Array, span: Array) -> tuple[Array, Array]:
    """With the largest rows first and pivoting, Householder QR is accurate in every row."""
    if not len(tied):
        return tied, span
    order = np.argsort(-np.abs(span).max(axis=1), kind="stable")
    return tied[order], PivotedQR(span[order]).basis()
