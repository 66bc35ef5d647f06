"""``score`` for classifiers and regressors: one output directly, the rest by scikit-learn."""

from typing import Any

import numpy as np
from sklearn import base

from fastml._data.features import as_features
from fastml._data.ingest import is_lazy
from fastml._data.rows import Block
from fastml._data.targets import as_floats, as_weights
from fastml._solvers.moments import block_moments
from fastml._typing import Array, Data

NUMBERS = "fiub"
CHUNK_ROWS = 1 << 15  # their differences stay in cache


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
        if (plain := _plain(y, predicted, sample_weight)) and _are_labels(plain[0], predicted):
            labels, weight = plain
            return _share(labels == predicted, weight)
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
        if (plain := _plain(y, predicted, sample_weight)) and plain[0].dtype.kind in NUMBERS:
            targets, weight = plain
            if total := _sum_of_squares(targets, weight):
                return 1 - _squared_distance(targets, predicted, weight) / total
        from sklearn.metrics import r2_score

        return float(r2_score(y, predicted, sample_weight=sample_weight))


def _gathered(y: Data, predicted: Data, weight: Data) -> tuple[Any, ...]:
    """Only these columns come to the client, never X."""
    if not is_lazy(predicted):
        return y, predicted, weight
    return tuple(part.compute() if is_lazy(part) else part for part in (y, predicted, weight))


def _plain(y: Data, predicted: Array, weight: Data) -> tuple[Array, Array | None] | None:
    """y and the weights as arrays, where there is one output and some weight."""
    if np.ma.isMaskedArray(y):
        return None
    y = np.asarray(y)
    if not y.shape == predicted.shape == (len(predicted),):
        return None
    weight = as_weights(weight, len(y))
    return (y, weight) if weight is None or weight.any() else None


def _are_labels(y: Array, predicted: Array) -> bool:
    """Whether both hold whole numbers, or both strings, so that comparing them means something."""
    if y.dtype.kind in NUMBERS and predicted.dtype.kind in NUMBERS:
        return y.dtype.kind != "f" or bool(np.isfinite(y).all() and (y == np.rint(y)).all())
    return isinstance(predicted[0], str) and (
        y.dtype.kind == "U" or (y.dtype.kind == "O" and set(map(type, y.tolist())) == {str})
    )


# einsum, unlike a dot product, wakes no BLAS threads.
def _share(hits: Array, weight: Array | None) -> float:
    if weight is not None:
        return float(np.einsum("i,i", hits, weight) / weight.sum())
    return float(np.count_nonzero(hits) / len(hits))


def _sum_of_squares(y: Array, weight: Array | None) -> float:
    """About the mean."""
    try:
        column = Block(as_features(y[:, None]), None, weight)
        return float(block_moments(column, "diagonal").squares[0])
    except ValueError:
        as_floats(y, "y")  # names any NaN or infinity as y's
        raise


def _squared_distance(a: Array, b: Array, weight: Array | None) -> float:
    total = 0.0
    for start in range(0, len(a), CHUNK_ROWS):
        part = slice(start, start + CHUNK_ROWS)
        gaps = a[part].astype(np.float64)
        gaps -= b[part]
        total += np.einsum("i,i", gaps, gaps if weight is None else gaps * weight[part])
    return float(total)
