"""Which columns depend on others, judged against each column's own rounding error.

Both the minimum-norm solution and every ridge solution lie in the row space of X. Over an
orthonormal basis of that space the problem has full rank, and the same penalty.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastml._solvers.least_squares.cholesky import inverse_norm
from fastml._solvers.least_squares.columns import or_one
from fastml._solvers.qr import column_norms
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

    R, order = linalg.qr(scaled, overwrite_a=True, mode="r", pivoting=True, check_finite=False)
    # Column j of the inverse combines the first j + 1 pivots into a vector of norm 1. If it is
    # longer than 1, that vector is smaller than the noise which the combination gathers.
    rank = _count_leading(np.abs(R.diagonal()) > 1)
    inverse = linalg.solve_triangular(R[:rank, :rank], np.eye(rank), check_finite=False)
    rank = _count_leading(column_norms(inverse) < 1)
    inverse, pivots, others = inverse[:rank, :rank], order[:rank], order[rank:]

    # Each other column is pivots @ mix. Entries that are only noise must be exactly zero, or
    # they would pass weight between unrelated columns whose units are far apart.
    mix = linalg.solve_triangular(R[:rank, :rank], R[:rank, rank:], check_finite=False)
    mix[np.abs(mix) <= np.outer(column_norms(inverse.T), np.hypot(1, column_norms(mix)))] = 0
    shared, dependent = mix.any(axis=1), mix.any(axis=0)
    tied = np.concatenate([pivots[shared], others[dependent]])
    span = np.vstack([np.eye(shared.sum()), mix[np.ix_(shared, dependent)].T])
    span *= np.outer(noise[tied], column_norms(R[:, :rank])[shared])
    return RowSpace(d, np.sort(pivots[~shared]), *_orthonormal(tied, span))


def _count_leading(passes: Array) -> int:
    return int(np.append(passes, False).argmin())


def _orthonormal(tied: Array, span: Array) -> tuple[Array, Array]:
    """With the largest rows first and pivoting, Householder QR is accurate in every row."""
    if not len(tied):
        return tied, span
    order = np.argsort(-np.abs(span).max(axis=1), kind="stable")
    basis = linalg.qr(span[order], overwrite_a=True, mode="economic", pivoting=True)[0]
    return tied[order], basis
