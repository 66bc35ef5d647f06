"""The ``objective`` method of every linear model."""

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier

from fastml._base import Estimator
from fastml._data.rows import Rows
from fastml._data.targets import as_floats, with_class_weight
from fastml._solvers.objective import Objective
from fastml._typing import Array, Data


class ObjectiveMixin(Estimator):
    """For estimators with ``coef_`` and ``intercept_`` that say what they minimise."""

    def _objective(self) -> Objective:
        raise NotImplementedError

    def objective(
        self,
        X: Data,
        y: Data,
        coef: Data = None,
        intercept: Data = None,
        sample_weight: Data = None,
    ) -> float:
        """Compute the value that ``fit`` minimises.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to sum the loss over.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        coef : array-like shaped like ``coef_``, default=None
            Weights to use in place of the fitted ones.
        intercept : float or array-like shaped like ``intercept_``, default=None
            Intercept to use in place of the fitted one.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight. The model's ``class_weight``, if any, multiplies it.

        Returns
        -------
        float
            Loss plus penalty, as the class's description defines them.
        """
        self._check_fitted()
        rows = self._scored_rows(X, y, sample_weight)
        return self._objective().value(rows, *self._checked_weights(coef, intercept))

    def _validation_rows(self, X_val: Data, y_val: Data) -> Rows | None:
        """Held-out rows passed to ``fit``, which must have read the training rows already."""
        if X_val is None and y_val is None:
            return None
        if X_val is None or y_val is None:
            raise ValueError("X_val and y_val must be passed together.")
        return self._scored_rows(X_val, y_val, None)

    def _scored_rows(self, X: Data, y: Data, sample_weight: Data) -> Rows:
        if not is_classifier(self):
            return self._regression_rows(X, y, sample_weight, multi_output=True, reset=False)
        rows = self._labelled_rows(X, y, sample_weight, reset=False)
        return with_class_weight(rows, getattr(self, "class_weight", None), self.classes_)

    def _checked_weights(self, coef: Data = None, intercept: Data = None) -> tuple[Array, Array]:
        """The given or else the fitted weights, with shapes (n_scores, n_features), (n_scores,)."""
        fitted = self.__dict__
        shape = (1, *np.shape(fitted["coef_"]))[-2], self.n_features_in_
        coef = fitted["coef_"] if coef is None else coef
        coef = np.atleast_2d(as_floats(coef.toarray() if sp.issparse(coef) else coef, "coef"))
        if coef.shape != shape:
            raise ValueError(f"coef has shape {coef.shape}, but the model needs {shape}.")
        intercept = as_floats(fitted["intercept_"] if intercept is None else intercept, "intercept")
        if intercept.size not in (1, len(coef)):
            raise ValueError(f"intercept has {intercept.size} values, for {len(coef)} scores.")
        return coef, np.zeros(len(coef)) + intercept.ravel()
