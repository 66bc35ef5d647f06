"""What the neighbour estimators share: the stored rows, their metric, and `kneighbors`."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags

from fastml._base import Estimator, rowwise
from fastml._params import CALLABLE, N_JOBS, NONE, instance_of, integer, one_of, real
from fastml._solvers.neighbors import METRICS, Nearest, Search, search_for
from fastml._typing import Array, Data, Matrix

Metric = str | Callable[..., float]

N_NEIGHBORS = integer(1)
POWER = real(0, ends="(]")
GRAPH_MODE = one_of("connectivity", "distance")
NAMED_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


class NeighborsEstimator(MultiOutputMixin, Estimator):
    """Keeps the training rows, and finds the nearest of them."""

    _rules = {
        "n_neighbors": N_NEIGHBORS | NONE,
        "algorithm": one_of("auto", "ball_tree", "kd_tree", "brute"),
        "leaf_size": integer(1),
        "metric": one_of(*METRICS) | CALLABLE,
        "p": POWER | NONE,
        "metric_params": instance_of(dict) | NONE,
        "n_jobs": N_JOBS,
    }

    n_neighbors: int
    metric: Metric
    p: float | None
    metric_params: dict[str, Any] | None

    def _keep_rows(self, X: Data) -> None:
        """Store X. A fit ends by calling `_search`, which checks the values."""
        rows = self._plain_rows(X).local("A neighbour search", "Fit on a sample of the rows")
        self._fit_X = rows.X.copy() if sp.issparse(rows.X) else rows.X
        self.n_samples_fit_ = rows.n_rows
        self.effective_metric_, self.effective_metric_params_ = self._effective_metric()

    def _effective_metric(self) -> tuple[Metric, dict[str, Any]]:
        params = dict(self.metric_params or {})
        if "p" in params and self.p is not None:
            warnings.warn(
                "Parameter p is found in metric_params, so the estimator's own p is ignored.",
                SyntaxWarning,
                stacklevel=5,
            )
        if self.metric not in ("minkowski", "p"):
            return self.metric, params
        p, weights = params.pop("p", self.p), params.pop("w", None)
        POWER.check("p", p, type(self).__name__)
        if weights is None and p in NAMED_POWERS and not params:
            return NAMED_POWERS[p], params
        return "minkowski", params | {"p": p, "w": weights}

    def _search(self) -> Search:
        return self._cached("search", self._new_search)

    def _new_search(self) -> Search:
        return search_for(self._fit_X, self.effective_metric_, self.effective_metric_params_)

    def _queries(self, X: Data) -> Matrix:
        if X is not None:
            return self._features(X)
        self._check_fitted()
        return self._fit_X

    def _count(self, n_neighbors: int | None, Q: Matrix, own_rows: bool) -> int:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        N_NEIGHBORS.check("n_neighbors", k, type(self).__name__)
        if k + own_rows > self._fit_X.shape[0]:
            raise ValueError(
                f"Expected n_neighbors {'<' if own_rows else '<='} n_samples_fit, but n_neighbors "
                f"= {k}, n_samples_fit = {self._fit_X.shape[0]}, n_samples = {Q.shape[0]}."
            )
        return int(k)

    def _nearest(self, Q: Matrix, k: int, first_row: int | None = None) -> tuple[Array, ...]:
        """Where Q holds the training rows from `first_row` on, none is its own neighbour."""
        if first_row is None:
            return self._search().answer(Nearest(k), Q)
        distances, rows = self._search().answer(Nearest(k + 1), Q)
        others = rows != np.arange(first_row, first_row + len(rows))[:, None]
        others[others.all(axis=1), -1] = False  # earlier duplicates crowded the row itself out
        return distances[others].reshape(-1, k), rows[others].reshape(-1, k)

    def _all_nearest(self, X: Data, n_neighbors: int | None) -> tuple[Array, ...]:
        Q = self._queries(X)
        return self._nearest(Q, self._count(n_neighbors, Q, X is None), 0 if X is None else None)

    def _graph(self, distances: Array, rows: Array, starts: Array, mode: str) -> Matrix:
        if mode == "connectivity":
            distances.fill(1)
        kind = sp.csr_array if get_config()["sparse_interface"] == "sparray" else sp.csr_matrix
        return kind((distances, rows, starts), shape=(len(starts) - 1, self._fit_X.shape[0]))

    def kneighbors(
        self, X: Data = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the training rows nearest to each query. Equal distances go to the lower row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            The queries; under ``metric="precomputed"``, their distances to the training rows.
            None asks for the neighbours of each training row other than itself.
        n_neighbors : int, default=None
            How many to find; by default, the estimator's ``n_neighbors``.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            In ascending order. Only if `return_distance` is true.
        indices : ndarray of shape (n_queries, n_neighbors)
            The neighbours' positions in the training data.
        """
        return self._kneighbors(X, n_neighbors, return_distance)

    @rowwise
    def _kneighbors(self, X: Data, n_neighbors: int | None, return_distance: bool) -> Any:
        found = self._all_nearest(X, n_neighbors)
        return found if return_distance else found[1]

    def kneighbors_graph(
        self, X: Data = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Matrix:
        """The result of `kneighbors` as a sparse matrix.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            As for `kneighbors`.
        n_neighbors : int, default=None
            As for `kneighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its length.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit)
            Each row stores its neighbours, the nearest first.
        """
        GRAPH_MODE.check("mode", mode, "kneighbors_graph")
        distances, rows = self._all_nearest(X, n_neighbors)
        starts = np.arange(0, rows.size + 1, rows.shape[1])
        return self._graph(distances.ravel(), rows.ravel(), starts, mode)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags
