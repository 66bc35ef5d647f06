"""Prediction for every model whose scores are ``X @ coef_.T + intercept_``."""

from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastml._base import Estimator, rowwise
from fastml._data.features import FLOAT32
from fastml._ext.products import project
from fastml._scoring import ClassifierMixin, RegressorMixin
from fastml._typing import Array, Data


class LinearPredictor(Estimator):
    """Reads ``coef_`` and ``intercept_`` on every call, so edits to them take effect."""

    coef_: Any
    intercept_: Any

    def _scores(self, X: Data, link: Any = "identity") -> Array:
        X = self._features(X, any_order=True)
        coef = self.coef_
        if type(coef) is not np.ndarray:
            coef = coef.toarray() if sp.issparse(coef) else np.asarray(coef)
        single = X.dtype == FLOAT32 and self._is_single(coef)
        return project(
            X, coef if coef.ndim == 2 else coef[None], self.intercept_, None, link, single
        )

    def _is_single(self, coef: Array) -> bool:
        """Whether the model answers float32 rows in float32."""
        return bool(coef.dtype == FLOAT32)


class LinearRegressor(RegressorMixin, LinearPredictor):
    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        scores = self._scores(X)
        return scores if np.ndim(self.coef_) == 2 else scores[:, 0]


class LinearClassifier(ClassifierMixin, LinearPredictor):
    @rowwise
    def decision_function(self, X: Data) -> Array:
        """Score each row for each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to score.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, one score, which is positive for ``classes_[1]``.
        """
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class with the highest score.
        """
        winners = self._scores(X, "argmax")
        return self.classes_.take(winners)


class SoftmaxClassifier(LinearClassifier):
    """A linear classifier whose scores are log probabilities, up to a constant."""

    @rowwise
    def predict_proba(self, X: Data) -> Array:
        """Estimate each row's class probabilities.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities, in the order of ``classes_``.
        """
        return self._scores(X, "softmax")

    @rowwise
    def predict_log_proba(self, X: Data) -> Array:
        """Estimate the logarithm of each row's class probabilities, without underflow.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log probabilities, in the order of ``classes_``.
        """
        return self._scores(X, "log_softmax")


class SparsifiableMixin(LinearPredictor):
    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix, which is smaller where most weights are zero.

        Returns
        -------
        self
            The estimator.
        """
        self._check_fitted()
        self.coef_ = sp.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
            The estimator.
        """
        self._check_fitted()
        if sp.issparse(self.coef_):
            self.coef_ = self.coef_.toarray()
        return self
