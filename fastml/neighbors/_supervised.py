"""Classification and regression by the targets of the nearest rows."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.utils import Tags

from fastml._base import fitting, rowwise
from fastml._data.rows import stack
from fastml._data.targets import as_column, as_floats, as_targets, encode_labels
from fastml._ext.neighbor_votes import average, vote
from fastml._params import CALLABLE, NONE, one_of
from fastml._scoring import ClassifierMixin, RegressorMixin
from fastml._typing import Array, Data
from fastml.neighbors._base import Metric, NeighborsEstimator

WEIGHTS = one_of("uniform", "distance") | CALLABLE | NONE
NEIGHBORS_AT_ONCE = 2**21  # bounds the memory of a prediction


class NeighborsPredictor(NeighborsEstimator):
    """Predicts from each query's weighted neighbours."""

    _rules = NeighborsEstimator._rules | {"weights": WEIGHTS}

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Metric = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def _poll(self, X: Data, combine: Callable[[Array, Array | None], Any]) -> Any:
        """``combine(rows, weights)`` of the queries' neighbours, a block of queries at a time."""
        Q = self._queries(X)
        k = self._count(None, Q, X is None)
        n_queries, step = Q.shape[0], max(1, NEIGHBORS_AT_ONCE // k)
        parts = []
        for start in range(0, n_queries, step):
            block = Q if n_queries <= step else Q[start : start + step]
            distances, rows = self._nearest(block, k, start if X is None else None)
            parts.append(combine(rows, self._weigh(distances)))
        return stack(parts)

    def _weigh(self, distances: Array) -> Array | None:
        if self.weights is None or self.weights == "uniform":
            return None
        if callable(self.weights):
            weights = as_floats(self.weights(distances), "weights")
        else:
            WEIGHTS.check("weights", self.weights, type(self).__name__)
            weights = _inverse(distances)
        if weights.shape != distances.shape:
            raise ValueError(f"Expected weights of shape {distances.shape}, got {weights.shape}.")
        if not weights.sum(axis=1).all():
            raise ValueError("All neighbors of some sample are getting zero weights.")
        return weights


def _inverse(distances: Array) -> Array:
    """1 / distance, except that neighbours at distance zero share all the weight."""
    # Scaling by a power of two changes no ratio, and keeps the weights from overflowing.
    nearest = distances[:, :1]
    with np.errstate(divide="ignore", over="ignore"):
        weights = 1 / np.ldexp(distances, -np.frexp(nearest)[1])
    return np.where(nearest == 0, distances == 0, weights)


class KNeighborsClassifier(ClassifierMixin, NeighborsPredictor):
    """Classification by a vote of the nearest training rows.

    The search is exact. Equal distances go to the lower row, and equal votes to the first class.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours vote.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        A neighbour's weight: 1, the inverse of its distance, or what a function makes of an array
        of distances. Under "distance", neighbours at distance zero share all the weight.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Has no effect: every route gives the same answer, and the fastest is taken.
    leaf_size : int, default=30
        Has no effect.
    metric : str or callable, default="minkowski"
        "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "precomputed" or another of
        scikit-learn's names; or a function of two rows, which `jit_metric` makes fast.
    p : float, default=2
        The power of the Minkowski metric.
    metric_params : dict, default=None
        Further arguments of the metric, such as the column weights ``w`` of "minkowski".
    n_jobs : int, default=None
        Has no effect. Limit the threads with ``threadpoolctl`` or ``OMP_NUM_THREADS``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels; with several outputs, a list of such arrays.
    outputs_2d_ : bool
        Whether there are several outputs.
    effective_metric_ : str or callable
        The metric, under its usual name where it is Minkowski's with p of 1, 2 or infinity.
    effective_metric_params_ : dict
        Its arguments.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The columns' names, where X had them.

    Examples
    --------
    >>> from fastml import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
    >>> model.predict([[0.9]])
    array(['low'], dtype='<U4')
    >>> model.predict_proba([[0.9]]).round(2)
    array([[0.33, 0.67]])
    """

    classes_: Any

    @fitting
    def fit(self, X: Data, y: Data) -> Self:
        """Keep the training data. A float array X is not copied, so do not change it afterwards.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows; under ``metric="precomputed"``, the square matrix of their distances.
        y : {array-like, sparse matrix} of shape (n_samples,) or (n_samples, n_outputs)
            The labels.

        Returns
        -------
        self
        """
        self._keep_rows(X)
        y = y.toarray() if sp.issparse(y) else y
        labels = as_column(y, self.n_samples_fit_, multi_output=True)
        self.outputs_2d_ = labels.ndim == 2 and labels.shape[1] > 1
        columns = labels.T if self.outputs_2d_ else [as_column(labels, len(labels))]
        classes, codes = zip(*map(encode_labels, columns))
        self.classes_ = list(classes) if self.outputs_2d_ else classes[0]
        self._codes = list(codes)
        self._search()
        return self

    def _vote(self, X: Data, shares: bool) -> tuple[Array, ...]:
        """For each output, the classes' shares or the winners' codes."""

        def each_output(rows: Array, weights: Array | None) -> tuple[Array, ...]:
            classes = self.classes_ if self.outputs_2d_ else [self.classes_]
            outputs = zip(self._codes, classes, strict=True)
            return tuple([vote(rows, weights, codes, len(c), shares) for codes, c in outputs])

        return self._poll(X, each_output)

    @rowwise
    def predict(self, X: Data) -> Array:
        """The class with the most weight among each query's neighbours.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features) or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
        """
        winners = self._vote(X, shares=False)
        if not self.outputs_2d_:
            return self.classes_[winners[0]]
        return np.stack([classes[codes] for classes, codes in zip(self.classes_, winners)], axis=1)

    @rowwise
    def predict_proba(self, X: Data) -> Array | list[Array]:
        """Each class's share of the weight among each query's neighbours.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features) or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            With several outputs, a list of such arrays.
        """
        shares = self._vote(X, shares=True)
        return list(shares) if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class KNeighborsRegressor(RegressorMixin, NeighborsPredictor):
    """Regression by the mean target of the nearest training rows.

    The search is exact, and equal distances go to the lower row.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours are averaged.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        As for `KNeighborsClassifier`.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Has no effect: every route gives the same answer, and the fastest is taken.
    leaf_size : int, default=30
        Has no effect.
    metric : str or callable, default="minkowski"
        "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "precomputed" or another of
        scikit-learn's names; or a function of two rows, which `jit_metric` makes fast.
    p : float, default=2
        The power of the Minkowski metric.
    metric_params : dict, default=None
        Further arguments of the metric, such as the column weights ``w`` of "minkowski".
    n_jobs : int, default=None
        Has no effect. Limit the threads with ``threadpoolctl`` or ``OMP_NUM_THREADS``.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric, under its usual name where it is Minkowski's with p of 1, 2 or infinity.
    effective_metric_params_ : dict
        Its arguments.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The columns' names, where X had them.

    Examples
    --------
    >>> from fastml import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0.0, 10.0, 20.0, 30.0])
    >>> model.predict([[1.4]])
    array([15.])
    """

    @fitting
    def fit(self, X: Data, y: Data) -> Self:
        """Keep the training data. Float arrays are not copied, so do not change them afterwards.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows; under ``metric="precomputed"``, the square matrix of their distances.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.

        Returns
        -------
        self
        """
        self._keep_rows(X)
        self._y = as_targets(y, self.n_samples_fit_, multi_output=True)
        self._search()
        return self

    @rowwise
    def predict(self, X: Data) -> Array:
        """The weighted mean target of each query's neighbours.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features) or None
            The queries. None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
        """
        self._check_fitted()
        targets = self._y.reshape(len(self._y), -1)
        means = self._poll(X, lambda rows, weights: average(rows, weights, targets))
        return means if self._y.ndim == 2 else means[:, 0]
