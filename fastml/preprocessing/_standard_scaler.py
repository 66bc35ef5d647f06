"""Scaling to zero mean and unit variance."""

from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from fastml._base import fitting, rowwise
from fastml._ext.columnwise import rescale, scaled_values
from fastml._iterative import IterativeEstimator
from fastml._params import BOOLEAN
from fastml._solvers.moments import Moments, present_mean_and_variance, present_moments
from fastml._typing import Array, Data, Matrix
from fastml.preprocessing._scaler import Scaler, safe_divisor


class StandardScaler(Scaler, IterativeEstimator):
    """Subtract each column's mean and divide by its standard deviation.

    NaN is ignored by `fit` and kept by `transform`. A constant column is centred only.

    Parameters
    ----------
    copy : bool, default=True
        If False, a contiguous, writable float array is transformed in place.
    with_mean : bool, default=True
        Subtract the mean. It must be False for sparse data, which centring would fill.
    with_std : bool, default=True
        Divide by the standard deviation.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features_in_,) or None
        None where both `with_mean` and `with_std` are False.
    var_ : ndarray of shape (n_features_in_,) or None
        The variance, with the number of values as divisor. None without `with_std`.
    scale_ : ndarray of shape (n_features_in_,) or None
        Its square root, or 1 for a constant column.
    n_samples_seen_ : number or ndarray of shape (n_features_in_,)
        The count or total weight of the rows; one for each column where NaN makes them differ.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only where X had string column names.

    Examples
    --------
    >>> from fastml import StandardScaler
    >>> StandardScaler().fit_transform([[1.7e9, 5], [1.7e9 + 2, 5]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """

    _rules = {"copy": BOOLEAN, "with_mean": BOOLEAN, "with_std": BOOLEAN}

    def __init__(self, *, copy: bool = True, with_mean: bool = True, with_std: bool = True) -> None:
        self.copy = copy
        self.with_mean = with_mean
        self.with_std = with_std

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the means and standard deviations.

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
        return self._learn(X, sample_weight, first=True)

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far, to rounding.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        return self._learn(X, sample_weight, first=not self.__sklearn_is_fitted__())

    @rowwise
    def transform(self, X: Data, copy: bool | None = None) -> Matrix:
        """Standardise the columns.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        copy : bool, default=None
            Overrides the estimator's `copy`.

        Returns
        -------
        ndarray or CSR matrix of shape (n_samples, n_features)
        """
        X = self._features(X)
        mean, scale = self._terms()
        if not isinstance(X, np.ndarray):
            return self._scale_sparse(X, None if scale is None else 1 / scale)
        return rescale(X, mean, scale, in_place=not (self.copy if copy is None else copy))

    @rowwise
    def inverse_transform(self, X: Data, copy: bool | None = None) -> Matrix:
        """Undo `transform`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        copy : bool, default=None
            Overrides the estimator's `copy`.

        Returns
        -------
        ndarray or CSR matrix of shape (n_samples, n_features)
        """
        X = self._scaled_features(X)
        mean, scale = self._terms()
        if not isinstance(X, np.ndarray):
            return self._scale_sparse(X, scale)
        in_place = not (self.copy if copy is None else copy)
        return rescale(X, factor=scale, offset=mean, in_place=in_place)

    def _learn(self, X: Data, sample_weight: Data, *, first: bool) -> Self:
        rows = self._plain_rows(X, sample_weight, reset=first)
        if rows.is_sparse:
            self._refuse_centring()
        found = self._iterate(lambda _: present_moments(rows), None, X)  # one step, for callbacks
        if not first:
            found = Moments(**self._moments) + found
        if self.with_std:
            found.require_no_underflow()
        self._moments: dict[str, Any] = found.to_arrays()

        seen = found.weight
        mean, variance = present_mean_and_variance(found)
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        self.scale_ = safe_divisor(np.sqrt(variance), mean) if self.with_std else None
        if not rows.is_weighted and (first or self.n_samples_seen_.dtype.kind == "i"):
            seen = seen.astype(np.int64)
        self.n_samples_seen_: Array = seen[0] if seen.min() == seen.max() else seen.copy()
        return self

    def _terms(self) -> tuple[Array | None, Array | None]:
        return self.mean_ if self.with_mean else None, self.scale_ if self.with_std else None

    def _scale_sparse(self, X: Matrix, factors: Array | None) -> Matrix:
        self._refuse_centring()
        values = scaled_values(X, np.ones(X.shape[1]) if factors is None else factors)
        return type(X)((values, X.indices.copy(), X.indptr.copy()), shape=X.shape)

    def _refuse_centring(self) -> None:
        if self.with_mean:
            raise ValueError(
                "Cannot center sparse matrices, since that makes them dense. Pass with_mean=False."
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self.with_mean
        return tags
