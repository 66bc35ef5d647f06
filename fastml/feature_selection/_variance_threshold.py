"""Dropping the columns that hardly vary."""

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags

from fastml._base import Estimator, fitting, rowwise
from fastml._data.features import as_features
from fastml._data.frames import is_frame
from fastml._ext.columnwise import select_columns
from fastml._params import NON_NEGATIVE
from fastml._solvers.moments import Moments, present_mean_and_variance, present_moments
from fastml._typing import Array, Data


class VarianceThreshold(SelectorMixin, Estimator):
    """Keep the columns whose variance exceeds a threshold. NaN is ignored.

    Parameters
    ----------
    threshold : float, default=0.0
        The default drops exactly the constant columns.

    Attributes
    ----------
    variances_ : ndarray of shape (n_features_in_,)
        With the number of values as divisor.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only where X had string column names.

    Examples
    --------
    >>> from fastml import VarianceThreshold
    >>> VarianceThreshold().fit_transform([[0.1, 1], [0.1, 2], [0.1, 4]])
    array([[1.],
           [2.],
           [4.]])
    """

    _rules = {"threshold": NON_NEGATIVE}

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the variances. Raises if no column would be kept.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts as k copies of the row.

        Returns
        -------
        self
        """
        rows = self._plain_rows(X, sample_weight)
        self._keep(present_moments(rows))
        if not self._get_support_mask().any():
            reason = " (X contains only one sample)" if rows.n_rows == 1 else ""
            raise ValueError(
                f"No feature in X meets the variance threshold {self.threshold:.5f}{reason}"
            )
        return self

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Add rows. The variances are those of all rows so far; as yet, none need be large enough.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        first = not self.__sklearn_is_fitted__()
        found = present_moments(self._plain_rows(X, sample_weight, reset=first))
        self._keep(found if first else Moments(**self._moments) + found)
        return self

    @rowwise
    def transform(self, X: Data) -> Any:
        """The columns that are kept.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_kept), of X's type
        """
        mask = self._get_support_mask()
        if _holds_floats(X) and mask.any():
            # What polars shares is read-only, so a writable array is a copy of our own.
            return select_columns(self._features(X), mask, in_place=_is_polars(X))
        if sp.issparse(X):  # SciPy's indexing trusts the structure, so check that first
            self._features(X)
        return super().transform(X)

    @rowwise
    def inverse_transform(self, X: Data) -> Any:
        """Put columns of zeros in the places of those that were dropped.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_kept)

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_features)
        """
        return super().inverse_transform(as_features(X) if sp.issparse(X) else X)

    def _keep(self, found: Moments) -> None:
        self._moments: dict[str, Any] = found.to_arrays()
        self.variances_ = present_mean_and_variance(found)[1]

    def _get_support_mask(self) -> Array:
        self._check_fitted()
        return self.variances_ > self.threshold

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _holds_floats(X: Data) -> bool:
    """Whether all values have one float type, so that reading X as features changes none."""
    if type(X) is np.ndarray or sp.issparse(X):
        return X.dtype in (np.float64, np.float32)
    if _is_polars(X):
        return {kind.__name__ for kind in set(map(type, X.dtypes))} in ({"Float64"}, {"Float32"})
    return is_frame(X) and set(map(str, set(X.dtypes))) in ({"float64"}, {"float32"})


def _is_polars(X: Data) -> bool:
    return is_frame(X) and not hasattr(X, "iloc")
