"""A Cholesky factor that knows its own conditioning, whatever the units of the matrix."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._ext import cholesky as tiled
from fastml._ext.gram import padded_squares
from fastml._solvers.eigen import combine
from fastml._solvers.least_squares.columns import EPS, or_one
from fastml._typing import Array

# Limits on `Cholesky.condition`, which multiplies the rounding error of the matrix.
CONVERTIBLE = 1e6  # the factor is as good as QR's for finding dependencies
TRUSTED = 1e8  # it serves for standard errors
REFINABLE = 1e12  # refinement converges, and gains a few digits in each pass
REFINABLE_IN_SINGLE = 1e4
SINGLE_EPS = float(np.finfo(np.float32).eps)
LAPACK_SIZE = 1000  # a larger matrix needs the kernels' threads, and an ear for Ctrl-C
LAPACK_INVERSE_SIZE = 100


class Cholesky(NamedTuple):
    """The factor of a matrix that has been scaled to a unit diagonal."""

    upper: Array  # in C order: LAPACK reads it as a lower triangle
    sizes: Array  # (d, 1), the roots of the diagonal
    condition: float

    @classmethod
    def of(cls, matrix: Array, alpha: float) -> "Cholesky":
        """Factorise matrix + alpha I. A row of zeros is left out; failure is infinite condition."""
        d, sizes = len(matrix), or_one(np.sqrt(np.maximum(matrix.diagonal(), 0) + alpha))
        padded = padded_squares(1, d) if d > LAPACK_SIZE else np.empty((1, d, d))
        scaled = np.multiply(matrix, 1 / sizes, out=padded[0, :, :d])
        scaled *= (1 / sizes)[:, None]
        np.fill_diagonal(scaled, 1)
        upper, failed = _by_tiles(padded) if d > LAPACK_SIZE else _by_lapack(scaled)
        return cls(upper, sizes[:, None], np.inf if failed else inverse_norm(upper))

    def solve(self, right: Array) -> Array:
        return lapack.dpotrs(self.upper.T, right / self.sizes, lower=True)[0] / self.sizes

    def inverse_root(self) -> Array:
        """The inverse of `upper`, which it overwrites."""
        _invert(self.upper)
        return self.upper


def inverse_norm(upper: Array) -> float:
    """An estimate of the 1-norm of the inverse of ``upper.T @ upper``."""
    factor, side = (upper.T, "L") if upper.flags.c_contiguous else (upper, "U")
    reciprocal = lapack.dpocon(factor, 1.0, side)[0]
    return 1 / reciprocal if reciprocal > EPS**4 else np.inf


def _invert(upper: Array) -> None:
    """In place, by halves, so that the kernels' products do most of the work."""
    half = len(upper) // 2
    if len(upper) <= LAPACK_INVERSE_SIZE:
        upper[:] = lapack.dtrtri(upper.T, lower=True, overwrite_c=True)[0].T
        return
    top, bottom = upper[:half, :half], upper[half:, half:]
    _invert(top)
    _invert(bottom)
    np.negative(combine(combine(top, upper[:half, half:]), bottom), out=upper[:half, half:])


def _by_lapack(matrix: Array) -> tuple[Array, bool]:
    lower, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    return lower.T, bool(failed)


def _by_tiles(padded: Array) -> tuple[Array, bool]:
    tiled.Cholesky(padded, np.zeros((1, 1), np.intp), 0.0)
    d = padded.shape[1]
    upper = np.zeros((d, d))
    for i in range(d):
        upper[i, i:] = padded[0, i, i:d]
    # Where nothing was left for a pivot, the kernel put in 1, which doubles that column's square.
    return upper, not (np.einsum("ij,ij->j", upper, upper) < 1.5).all()
