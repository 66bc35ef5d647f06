"""Neighbour queries without targets."""

from itertools import pairwise
from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._params import NONE, real
from fastml._solvers.neighbors import Within, keep_where
from fastml._typing import Array, Data, Matrix
from fastml.neighbors._base import GRAPH_MODE, Metric, NeighborsEstimator

RADIUS = real(0, ends="[]")


class NearestNeighbors(NeighborsEstimator):
    """Exact search for the nearest rows, or for all rows within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours `kneighbors` finds by default.
    radius : float, default=1.0
        How far `radius_neighbors` looks by default.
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
    >>> from fastml import NearestNeighbors
    >>> index = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [0, 1], [1, 0]])
    >>> index.kneighbors([[0, 0]])
    (array([[0., 1.]]), array([[0, 2]]))
    >>> index.radius_neighbors([[3, 3]], return_distance=False)[0]
    array([1])
    """

    _rules = NeighborsEstimator._rules | {"radius": RADIUS | NONE}

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Metric = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    @fitting
    def fit(self, X: Data, y: Data = None) -> Self:
        """Keep the rows to search. A float array is not copied, so do not change it afterwards.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows; under ``metric="precomputed"``, the square matrix of their distances.
        y : ignored

        Returns
        -------
        self
        """
        self._keep_rows(X)
        self._search()
        return self

    def _within(self, X: Data, radius: Data, by_distance: bool) -> tuple[Array, ...]:
        Q = self._queries(X)
        radius = self.radius if radius is None else radius
        if np.ndim(radius) == 0:
            RADIUS.check("radius", radius, type(self).__name__)
            radius = np.full(Q.shape[0], radius)
        radii = np.array(radius, np.float64)
        if radii.shape != Q.shape[:1] or not radii.min() >= 0:
            raise ValueError("radius must be a non-negative number, or hold one for each query.")
        found = self._search().answer(Within(radii, by_distance), Q)
        if X is not None:
            return found
        return keep_where(found[1] != np.repeat(np.arange(len(radii)), np.diff(found[2])), found)

    def radius_neighbors(
        self,
        X: Data = None,
        radius: Data = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the training rows within a radius of each query, the boundary included.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            As for `kneighbors`.
        radius : float or array-like of shape (n_queries,), default=None
            By default, the estimator's ``radius``.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether to order the neighbours by distance, not by row. Needs `return_distance`.

        Returns
        -------
        distances : ndarray of shape (n_queries,)
            An array for each query. Only if `return_distance` is true.
        indices : ndarray of shape (n_queries,)
            For each query, an array of its neighbours' positions in the training data.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        distances, rows, starts = self._within(X, radius, sort_results)
        if return_distance:
            return _split(distances, starts), _split(rows, starts)
        return _split(rows, starts)

    def radius_neighbors_graph(
        self,
        X: Data = None,
        radius: Data = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Matrix:
        """The result of `radius_neighbors` as a sparse matrix.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            As for `kneighbors`.
        radius : float or array-like of shape (n_queries,), default=None
            As for `radius_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its length.
        sort_results : bool, default=False
            Whether each row of a graph of distances stores its nearest neighbours first.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit)
        """
        GRAPH_MODE.check("mode", mode, "radius_neighbors_graph")
        distances, rows, starts = self._within(X, radius, sort_results and mode == "distance")
        return self._graph(distances, rows, starts, mode)


def _split(values: Array, starts: Array) -> Array:
    pieces = (values[start:stop] for start, stop in pairwise(starts.tolist()))
    return np.fromiter(pieces, object, len(starts) - 1)
