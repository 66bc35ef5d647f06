"""Units in which the usual learning rates work.

Those rates suit columns of about unit size. On others, descent runs on shifted and scaled
columns, with the penalty scaled to match: the path changes, and the objective does not.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block
from fastml._ext.column_moments import extremes
from fastml._ext.columnwise import scaled_values
from fastml._solvers.moments import Moments, block_moments
from fastml._typing import Array, Matrix

LEEWAY = 3.0  # sizes within this factor of 1 are left alone
SPARSE_INTERCEPT_RATE = 0.01  # the intercept is in every row, and a sparse column in few
TARGET_SAMPLE = 256


class Scaling(NamedTuple):
    """Descent sees the rows (X - shift) * scale. None stands for no change."""

    shift: Array | None = None
    scale: Array | None = None
    row_norm: float = 1.0  # the mean squared length of those rows

    @property
    def intercept_rate(self) -> float:
        """Where rows are short, full steps in the intercept would drown those in the weights."""
        return max(self.row_norm, SPARSE_INTERCEPT_RATE) if 0 < self.row_norm < LEEWAY**-2 else 1.0

    def rows(self, X: Matrix) -> Matrix:
        """X for the kernel, which shifts and scales dense rows as it reads them."""
        if isinstance(X, np.ndarray):
            return X if X.strides[1] == X.itemsize else np.ascontiguousarray(X)
        if self.shift is not None:
            X = X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(self.shift[None])
            X.sort_indices()
        if self.scale is not None:
            X = copy.copy(X)
            X.data = scaled_values(X, self.scale)
        return X

    def select(self, columns: Array) -> "Scaling":
        shift, scale = (None if part is None else part[columns] for part in self[:2])
        return Scaling(shift, scale, self.row_norm)

    def suits(self, X: Matrix) -> bool:
        """Whether these rows are finite, and not much longer than expected."""
        if not isinstance(X, np.ndarray):
            values = self.rows(X).data[None]
        else:
            values = X if self.shift is None else X - self.shift
            values = values if self.scale is None else values * self.scale
        return bool(np.einsum("nd,nd", values, values) <= LEEWAY * self.row_norm * X.shape[0])


def survey_columns(block: Block, earlier: dict[str, Any] | None, peaks: bool) -> dict[str, Any]:
    """Plain data on the columns of this block and those surveyed before. Raises on NaN."""
    moments = block_moments(block, "diagonal")
    peak = _peaks(block) if peaks else np.zeros(block.X.shape[1])
    if earlier is not None:
        moments, peak = Moments(**earlier["moments"]) + moments, np.maximum(earlier["peak"], peak)
    return {"moments": moments.to_arrays(), "peak": peak}


def choose_scaling(survey: dict[str, Any], *, centre: bool, sparse: bool, floor: float) -> Scaling:
    """Standardise the columns if any needs it, treating none as smaller than `floor`."""
    moments = Moments(**survey["moments"])
    mean = np.abs(moments.mean) if centre else 0
    variance = (moments.scatter if centre else moments.about_origin()) / moments.weight
    std = np.sqrt(variance)
    # A column that is mostly zero has a small variance, but its values need not be small.
    size = np.where(mean > LEEWAY * std, std, np.maximum(std, np.minimum(survey["peak"] / 2, 1)))
    size = np.where(std > 0, np.maximum(size, floor), 1)
    if not ((mean > LEEWAY * size).any() or size.max() > LEEWAY or size.min() < 1 / LEEWAY):
        return Scaling(row_norm=float((variance + mean * mean).sum()))
    # Shifting fills a sparse column, which is half full if its mean exceeds its spread.
    shifted = mean > std if sparse else np.bool_(centre)
    shift, left = np.where(shifted, moments.mean, 0), np.where(shifted, 0, mean)
    row_norm = float(((variance + left * left) / size / size).sum())
    return Scaling(shift if shifted.any() else None, 1 / size, row_norm)


def survey_targets(y: Array, earlier: Array | None) -> Array:
    """A sample of the targets, which stops growing once it is full."""
    sample = y[:: -(-len(y) // TARGET_SAMPLE)]
    return sample.copy() if earlier is None else np.concatenate([earlier, sample])[:TARGET_SAMPLE]


def centre_and_spread(sample: Array) -> tuple[float, float]:
    """Like the mean and the standard deviation, but proof against outliers."""
    centre = np.sort(sample)[len(sample) // 2]
    deviations = np.sort(np.abs(sample - centre))
    return float(centre), float(deviations[2 * len(sample) // 3] or deviations.mean() or 1)


def _peaks(block: Block) -> Array:
    """Each column's largest magnitude."""
    X = block.X
    if isinstance(X, np.ndarray):
        return np.abs(extremes(X, block.weight)).max(axis=0)
    X = X if block.weight is None else X[block.weight > 0]
    peak = np.zeros(X.shape[1], X.dtype)
    np.maximum.at(peak, X.indices, np.abs(X.data))
    return peak
