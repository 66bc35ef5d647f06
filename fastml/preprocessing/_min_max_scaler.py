"""Scaling to a given range."""

from typing import Any, Self

import numpy as np

from fastml._base import fitting, rowwise
from fastml._data.rows import Block
from fastml._ext.checks import require_finite
from fastml._ext.column_moments import extremes
from fastml._ext.columnwise import rescale
from fastml._params import BOOLEAN, Rule, real
from fastml._typing import Array, Data
from fastml.preprocessing._scaler import Scaler, safe_divisor

_FINITE = real()


def _is_interval(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(map(_FINITE.accepts, value))
    return is_pair and value[0] < value[1]


class MinMaxScaler(Scaler):
    """Map each column linearly, so that its lowest and highest values become a range's ends.

    NaN is ignored by `fit` and kept by `transform`. A constant column goes to the lower end.

    Parameters
    ----------
    feature_range : tuple (low, high), default=(0, 1)
    copy : bool, default=True
        If False, a contiguous, writable float array is transformed in place.
    clip : bool, default=False
        Hold the output of `transform` within `feature_range`, also for new data.

    Attributes
    ----------
    data_min_, data_max_, data_range_ : ndarray of shape (n_features_in_,)
        Each column's lowest and highest value, and their difference.
    scale_, min_ : ndarray of shape (n_features_in_,)
        The map as ``X * scale_ + min_``. `transform` subtracts `data_min_` first instead, which
        loses no digits to a column's offset.
    n_samples_seen_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only where X had string column names.

    Examples
    --------
    >>> from fastml import MinMaxScaler
    >>> MinMaxScaler().fit_transform([[10, 0], [15, 1e-20], [30, 2e-20]])
    array([[0.  , 0.  ],
           [0.25, 0.5 ],
           [1.  , 1.  ]])
    """

    _accepts_sparse = False
    _rules = {
        "feature_range": Rule(_is_interval, "a tuple of a finite minimum and a larger maximum"),
        "copy": BOOLEAN,
        "clip": BOOLEAN,
    }

    def __init__(
        self, feature_range: tuple[float, float] = (0, 1), *, copy: bool = True, clip: bool = False
    ) -> None:
        self.feature_range = feature_range
        self.copy = copy
        self.clip = clip

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find each column's extremes.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None
            Rows of zero weight are left out.

        Returns
        -------
        self
        """
        return self._learn(X, sample_weight, first=True)

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        return self._learn(X, sample_weight, first=not self.__sklearn_is_fitted__())

    @rowwise
    def transform(self, X: Data) -> Array:
        """Map the columns to `feature_range`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        X = self._features(X)
        low, high = self._range
        bounds = self._range if self.clip else None
        return rescale(X, self.data_min_, self._divisor, high - low, low, bounds, not self.copy)

    @rowwise
    def inverse_transform(self, X: Data) -> Array:
        """Undo `transform`, but for any clipping.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        X = self._scaled_features(X)
        low, high = self._range
        return rescale(X, low, high - low, self._divisor, self.data_min_, None, not self.copy)

    def _learn(self, X: Data, sample_weight: Data, *, first: bool) -> Self:
        rows = self._plain_rows(X, sample_weight, reset=first)
        found = rows.reduce(_block_extremes, merge=_widest)
        if not first:
            found = _widest(found, (self.data_min_, self.data_max_))
        self.data_min_: Array = found[0]
        self.data_max_: Array = found[1]
        self.n_samples_seen_: int = rows.n_rows + (0 if first else self.n_samples_seen_)

        low, high = self._range = float(self.feature_range[0]), float(self.feature_range[1])
        with np.errstate(over="ignore", invalid="ignore"):
            self.data_range_ = self.data_max_ - self.data_min_
            self._divisor = safe_divisor(self.data_range_, self.data_max_)
            self.scale_ = (high - low) / self._divisor
            self.min_ = low - self.data_min_ * self.scale_
        if np.isinf(self.data_range_).any():
            raise ValueError("The range of a column of X is too large for float64. Rescale it.")
        return self


def _block_extremes(block: Block) -> tuple[Array, Array]:
    """NaN for a column without values."""
    low, high = extremes(block.X, block.weight)
    if block.weight is not None or not (np.isfinite(low).all() and np.isfinite(high).all()):
        require_finite(block.X, allow_nan=True)
    empty = low > high
    low[empty] = high[empty] = np.nan
    return low, high


def _widest(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    return np.fmin(left[0], right[0]), np.fmax(left[1], right[1])
