"""``score`` for classifiers and regressors: plain arrays directly, the rest by scikit-learn."""

from typing import Any

import numpy as np
from sklearn import base

from fastml._data.ingest import is_lazy
from fastml._typing import Data


class ClassifierMixin(base.ClassifierMixin):
    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Compute the share of rows that are classified correctly.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            The accuracy.
        """
        y, predicted, sample_weight = _gathered(y, self.predict(X), sample_weight)
        if sample_weight is None and _are_plain(y, predicted, "iub"):
            return int(np.count_nonzero(y == predicted)) / len(y)
        from sklearn.metrics import accuracy_score

        return float(accuracy_score(y, predicted, sample_weight=sample_weight))


class RegressorMixin(base.RegressorMixin):
    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Compute R², the share of the target's variance that the predictions explain.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to predict for.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            R², averaged over the targets.
        """
        y, predicted, sample_weight = _gathered(y, self.predict(X), sample_weight)
        if sample_weight is None and _are_plain(y, predicted, "f") and np.isfinite(y).all():
            work = np.subtract(y, y.mean(dtype=np.float64), dtype=np.float64)
            if total := np.einsum("i,i", work, work):
                np.subtract(y, predicted, out=work)
                return float(1 - np.einsum("i,i", work, work) / total)
        from sklearn.metrics import r2_score

        return float(r2_score(y, predicted, sample_weight=sample_weight))


def _gathered(y: Data, predicted: Data, weight: Data) -> tuple[Any, ...]:
    """Only these columns come to the client, never X."""
    if not is_lazy(predicted):
        return y, predicted, weight
    import dask

    return tuple(dask.compute(y, predicted, weight, traverse=False))


def _are_plain(y: Data, predicted: Data, kinds: str) -> bool:
    return (
        type(y) is np.ndarray
        and y.shape == predicted.shape == (len(predicted),)
        and y.dtype.kind in kinds
        and predicted.dtype.kind in kinds
    )
