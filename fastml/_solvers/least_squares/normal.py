"""The fast route for tall data: Cholesky on the normal equations, refined where they lose digits."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._data.rows import Rows
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, or_one
from fastml._solvers.least_squares.residuals import Residuals, refine
from fastml._solvers.moments import moments
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

# Limits on `Cholesky.condition`, which multiplies the rounding error of the matrix.
UNREFINED = 1e3  # twelve digits are right without refinement
TRUSTED = 1e8  # the factor serves for standard errors, and plain gradients suffice
REFINABLE = 1e12  # refinement converges, and gains a few digits in each pass
REFINABLE_IN_SINGLE = 1e4
SINGLE_EPS = float(np.finfo(np.float32).eps)
CLOSE_FIT = 1e-5  # below this share of the variance, the residuals' sum of squares cancels
SMALLEST = 1e-120  # products of smaller values may underflow


class Cholesky(NamedTuple):
    """The factor of a matrix that has been scaled to a unit diagonal."""

    upper: Array
    sizes: Array  # (d, 1), the roots of the diagonal
    condition: float

    @classmethod
    def of(cls, matrix: Array, alpha: float) -> "Cholesky":
        """Factorise matrix + alpha I. A row of zeros is left out; failure is infinite condition."""
        sizes = or_one(np.sqrt(np.maximum(matrix.diagonal(), 0) + alpha))
        scaled = matrix * (1 / sizes)
        scaled *= (1 / sizes)[:, None]
        np.fill_diagonal(scaled, 1)
        upper, failed = lapack.dpotrf(scaled.T, overwrite_a=True)
        return cls(upper, sizes[:, None], np.inf if failed else inverse_norm(upper))

    def solve(self, right: Array) -> Array:
        return lapack.dpotrs(self.upper, right / self.sizes)[0] / self.sizes


class Gram(NamedTuple):
    """The scatter of [X, y] about the model's centre."""

    scatter: Array
    columns: Columns
    single: bool  # whether the products were taken in float32

    def take(self, keep: Array) -> "Gram":
        return Gram(self.scatter[np.ix_(keep, keep)], self.columns.take(keep), self.single)


def inverse_norm(upper: Array) -> float:
    """An estimate of the 1-norm of the inverse of ``upper.T @ upper``."""
    reciprocal = lapack.dpocon(upper, 1.0)[0]
    return 1 / reciprocal if reciprocal > EPS**4 else np.inf


def squares_are_safe(columns: Columns) -> bool:
    """Whether no column is so small that its moments have lost digits."""
    sizes = np.abs(columns.shift) + columns.norms
    return not ((sizes > 0) & (sizes < SMALLEST)).any()


def form_gram(rows: Rows, centred: bool, single: bool) -> Gram | None:
    """One pass. None where the values are too large or too small to square, or not finite."""
    try:
        summary = moments(rows, targets=True, single=single)
        with np.errstate(over="raise"):
            scatter = summary.scatter if centred else summary.about_origin()
    except (ValueError, FloatingPointError):
        return None
    columns = Columns.of_moments(summary, rows.n_features, centred)
    return Gram(scatter, columns, single) if squares_are_safe(columns) else None


def solve_normal(rows: Rows, gram: Gram, alpha: float, resolution: float) -> Solution | None:
    """None where the matrix is too ill-conditioned, or the rank is in doubt."""
    d, columns = rows.n_features, gram.columns
    cholesky = Cholesky.of(gram.scatter[:d, :d], alpha)
    condition = cholesky.condition
    limit = REFINABLE if alpha and not rows.is_sparse else TRUSTED
    if condition > (REFINABLE_IN_SINGLE if gram.single else limit):
        return None
    if not (alpha or _is_clear_of_noise(cholesky, columns, resolution)):
        return None

    coef = cholesky.solve(gram.scatter[:d, d:])
    intercept, norms = columns.intercept(coef), _residual_norms(gram, coef)
    close = not alpha and (norms < np.sqrt(CLOSE_FIT * condition) * columns.norms[d:]).any()
    if close or gram.single or condition > UNREFINED:
        residuals = Residuals(rows, columns, exact=close or condition > TRUSTED)
        rate = condition * (SINGLE_EPS if gram.single else EPS)
        coef, intercept, measured = refine(residuals, cholesky.solve, alpha, coef, rate)
        norms = norms if measured is None else measured
    solution = Solution(coef, intercept, "cholesky")
    if alpha:
        return solution
    factor, rank = _as_factor(cholesky, columns, coef, norms), np.count_nonzero(columns.norms[:d])
    return solution._replace(factor=factor, residual_norms=norms, rank=int(rank))


def factor_from_gram(gram: Gram, resolution: float) -> QRFactor | None:
    """The QR factor of [X, y] for no further pass, if X is well conditioned."""
    d = gram.columns.n_features
    cholesky = Cholesky.of(gram.scatter[:d, :d], 0)
    if cholesky.condition > UNREFINED**2 or gram.single:
        return None
    if not _is_clear_of_noise(cholesky, gram.columns, resolution):
        return None
    coef = cholesky.solve(gram.scatter[:d, d:])
    return _as_factor(cholesky, gram.columns, coef, _residual_norms(gram, coef))


def _is_clear_of_noise(cholesky: Cholesky, columns: Columns, resolution: float) -> bool:
    """Whether every combination of the varying columns is ten times its rounding error or more."""
    norms = columns.norms[: columns.n_features]
    return not (10 * np.sqrt(cholesky.condition) * columns.noise(resolution) > norms)[norms > 0].any()


def _residual_norms(gram: Gram, coef: Array) -> Array:
    d = len(coef)
    explained = np.einsum("dk,dk->k", coef, gram.scatter[:d, d:])
    return np.sqrt(np.maximum(gram.scatter.diagonal()[d:] - explained, 0))


def _as_factor(cholesky: Cholesky, columns: Columns, coef: Array, residual_norms: Array) -> QRFactor:
    """Products between the residuals of different targets, which no fit needs, are left out."""
    d = columns.n_features
    R = np.diag(np.concatenate([np.zeros(d), residual_norms]))
    np.multiply(cholesky.upper, columns.norms[:d], out=R[:d, :d])
    R[:d, d:] = R[:d, :d] @ coef
    return QRFactor(columns.weight, columns.shift, columns.offset, R)
