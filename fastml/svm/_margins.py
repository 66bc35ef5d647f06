"""The ``margins`` method of binary support vector classifiers."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from fastml._base import Estimator
from fastml._data.targets import as_column, encode_labels, recode
from fastml._typing import Array, Data


class Margins(NamedTuple):
    """Each row's margins, which are negative where it is misclassified."""

    functional: Array
    geometric: Array


class MarginsMixin(Estimator):
    """For a classifier whose ``decision_function`` is positive for ``classes_[1]``."""

    coef_: Any
    decision_function: Any

    def margins(self, X: Data, y: Data) -> Margins:
        """Measure how far each row lies on the right side of the boundary.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to measure.
        y : array-like of shape (n_samples,)
            Their labels. The model must have two classes.

        Returns
        -------
        functional : ndarray of shape (n_samples,)
            The decision function, with its sign reversed for rows of ``classes_[0]``.
        geometric : ndarray of shape (n_samples,)
            The functional margin over the length of the weight vector: the signed distance to
            the boundary, in the kernel's feature space if there is one. Where the weights are
            all zero there is no boundary, and it is infinite, or zero for a score of zero.
        """
        self._check_fitted()
        if len(self.classes_) != 2:
            raise ValueError(f"Margins need 2 classes, but this model has {len(self.classes_)}.")
        scores = np.asarray(self.decision_function(X))
        found, codes = encode_labels(as_column(y, len(scores)))
        functional = np.where(recode(codes, found, self.classes_, None), scores, -scores)
        with np.errstate(divide="ignore", invalid="ignore"):
            geometric = np.where(functional == 0, 0, functional / self._weight_norm())
        return Margins(functional, geometric)

    def _weight_norm(self) -> float:
        """‖w‖. A model with a kernel overrides this."""
        coef = self.coef_.data if sp.issparse(self.coef_) else np.ravel(self.coef_)
        return float(scipy.linalg.norm(coef))  # unlike NumPy's, it cannot overflow
