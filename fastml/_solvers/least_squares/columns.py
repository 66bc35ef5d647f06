"""What every route knows about the columns, and what it returns."""

from typing import NamedTuple

import numpy as np

from fastml._ext.pivoted import column_norms
from fastml._solvers.moments import Moments
from fastml._solvers.qr import QRFactor, compress
from fastml._typing import Array

EPS = float(np.finfo(np.float64).eps)
# A column computed from others carries the rounding of several operations in its own type.
INPUT_ROUNDINGS = 8
# What a factorisation adds, in float64, with room for a stream of many thousands of batches.
FACTOR_NOISE = 1024 * EPS


class Columns(NamedTuple):
    """The centre and size of each column of X, then of y. With no intercept, the centre is 0."""

    n_features: int
    centred: bool
    weight: float  # of all rows
    shift: Array
    offset: Array  # the centre is shift + offset, to more than float64's precision
    norms: Array  # about the centre

    @classmethod
    def of_moments(cls, moments: Moments, n_features: int, centred: bool) -> "Columns":
        norms = np.sqrt(moments.squares)
        if centred:
            return cls(n_features, True, moments.weight, moments.mean, moments.remainder, norms)
        norms, zero = np.hypot(norms, np.sqrt(moments.weight) * moments.mean), np.zeros(len(norms))
        return cls(n_features, False, moments.weight, zero, zero, norms)

    @classmethod
    def of_factor(cls, factor: QRFactor, n_features: int, centred: bool) -> "Columns":
        """For a factor that has been through `about_centre`."""
        norms = column_norms(factor.R)
        return cls(n_features, centred, factor.weight, factor.shift, factor.offset, norms)

    def take(self, keep: Array) -> "Columns":
        return self._replace(
            shift=self.shift[keep], offset=self.offset[keep], norms=self.norms[keep]
        )

    def with_factor(self, R: Array) -> QRFactor:
        return QRFactor(self.weight, self.shift, self.offset, R)

    def noise(self, resolution: float) -> Array:
        """The norm of the rounding error in each column of X, whose type has this epsilon."""
        d = self.n_features
        stored = np.sqrt(self.weight) * resolution / 2 * np.abs(self.shift[:d] + self.offset[:d])
        return stored + (INPUT_ROUNDINGS * resolution / 2 + FACTOR_NOISE) * self.norms[:d]

    def bulk(self, n_rows: int) -> float:
        """The norm of X without its n_rows / 2 largest columns, which units cannot sway much."""
        count = self.n_features - n_rows // 2
        if count <= 0:
            return 0.0
        smallest = np.partition(self.norms[: self.n_features], count - 1)[:count]
        return float(column_norms(smallest[:, None])[0])

    def intercept(self, coef: Array) -> Array:
        """The best intercept for these coefficients."""
        centre = self.shift + self.offset
        return centre[self.n_features :] - centre[: self.n_features] @ coef


class Solution(NamedTuple):
    coef: Array
    intercept: Array  # (n_targets,)
    method: str
    n_iter: int = 1
    factor: QRFactor | None = None  # of [X, y], where the route has an accurate one
    # The rest comes from direct routes without a penalty.
    residual_norms: Array | None = None  # (n_targets,)
    rank: int | None = None
    root: Array | None = None  # in place of a factor, a small matrix with X's singular values

    def with_factor(self, factor: QRFactor) -> "Solution":
        """As if it had been found from this factor."""
        if self.rank is None:
            return self._replace(factor=factor)
        X, Y = np.hsplit(factor.R, [len(self.coef)])
        norms = column_norms(Y - np.einsum("nd,dk->nk", X, self.coef))
        return self._replace(factor=factor, residual_norms=norms, root=None)

    def without_factor(self) -> "Solution":
        """For a factor that is as large as the data, or that covers only some of the targets."""
        if self.factor is None or self.rank is None:
            return self._replace(factor=None)
        R = self.factor.R[:, : len(self.coef)]
        return self._replace(factor=None, root=compress(R if len(R) > R.shape[1] else R.T))


def about_centre(factor: QRFactor, centred: bool) -> QRFactor:
    """The factor of the columns about the model's centre. Those about zero merge like others."""
    if centred:
        return factor
    zero = np.zeros(len(factor.shift))
    return QRFactor(factor.weight, zero, zero, factor.uncentred())


def or_one(sizes: Array) -> Array:
    """Sizes to divide by, where what has no size is all zeros."""
    return np.where(sizes > 0, sizes, 1)
