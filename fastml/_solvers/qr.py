"""The QR factor of centred rows: a mergeable summary that does not square their conditioning."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._ext.householder import triangle
from fastml._memory import require_memory
from fastml._typing import Array


class QRFactor(NamedTuple):
    """``R.T @ R`` is the weighted scatter about the mean of the columns of X, then of y.

    ``left + right`` is the factor of both sets of rows. An estimator keeps ``tuple(factor)``.
    """

    weight: float
    # The mean is kept in two parts, so that merging loses nothing to a large offset.
    shift: Array  # (m,), one of the rows
    offset: Array  # (m,), the mean minus the shift
    R: Array  # (at most m, m); triangular if square, with exact zeros for a constant column

    @property
    def mean(self) -> Array:
        return self.shift + self.offset

    def take(self, keep: Array) -> "QRFactor":
        """The factor of these columns."""
        return QRFactor(self.weight, self.shift[keep], self.offset[keep], compress(self.R[:, keep]))

    def uncentred(self) -> Array:
        """The like of R for the scatter about zero."""
        return compress(np.vstack([np.sqrt(self.weight) * self.mean, self.R]))

    def __add__(self, other: Any) -> "QRFactor":
        if not (self.weight and other.weight):
            return self if self.weight else other
        if other.weight > self.weight:  # the heavier mean moves least
            return other + self
        weight = self.weight + other.weight
        gap = (other.shift - self.shift) + (other.offset - self.offset)
        share = other.weight / weight
        R = compress(np.vstack([self.R, other.R, np.sqrt(self.weight * share) * gap]))
        return QRFactor(weight, self.shift, self.offset + share * gap, R)


def qr_factor(rows: Rows) -> QRFactor:
    """Factorise X, with y as further columns if the rows have one, in one pass."""
    size = min(rows.n_rows, rows.n_features), rows.n_features
    require_memory(16 * size[0] * size[1], f"A QR factor of shape {size}", "Use fewer features.")
    factor = rows.reduce(_factor_block)
    if not (np.isfinite(factor.R).all() and np.isfinite(factor.offset).all()):
        rows.require_finite()
        raise ValueError("The data's values are too large to be summed in float64. Rescale them.")
    return factor


def class_factor(rows: Rows, code: int) -> QRFactor:
    """Factorise the rows of one class, which are known to be finite."""
    return rows.reduce(_factor_class, code)


def compress(A: Array) -> Array:
    """A matrix with the same Gram matrix as A, and no more rows than columns."""
    return A if len(A) < A.shape[1] else triangle(A)


def dense_values(block: Block) -> Array:
    """A dense float64 copy of [X, y]."""
    parts = [block.X.toarray() if sp.issparse(block.X) else block.X]
    if block.y is not None:
        parts.append(block.y.reshape(block.n_rows, -1))
    return np.concatenate(parts, axis=1, dtype=np.float64)


def _factor_block(block: Block) -> QRFactor:
    Y = None if block.y is None else block.y.reshape(block.n_rows, -1)
    weight = float(block.n_rows if block.weight is None else block.weight.sum())
    heaviest = 0 if block.weight is None else int(block.weight.argmax())
    shift = dense_values(block.select(slice(heaviest, heaviest + 1)))[0]
    with np.errstate(invalid="ignore", over="ignore"):
        if block.n_rows < len(shift):  # the centred rows are smaller than their triangle
            shares = np.ones(block.n_rows) if block.weight is None else block.weight
            R = dense_values(block)
            R -= shift
            offset = np.einsum("i,ij->j", shares / (weight or 1), R)
            R -= offset
            R *= np.sqrt(shares)[:, None]
            return QRFactor(weight, shift, offset, R)
        # Eliminating a leading column of ones centres the others.
        R = triangle(block.X, Y, block.weight, shift)
        return QRFactor(weight, shift, R[0, 1:] / (R[0, 0] or 1), R[1:, 1:])


def _factor_class(block: Block, code: int) -> QRFactor:
    members = block.select(np.flatnonzero(block.y == code))
    if not members.n_rows:
        return _factor_block(Block(block.X[:1], None, np.zeros(1)))
    return _factor_block(Block(members.X, None, members.weight))
