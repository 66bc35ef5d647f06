"""The graph of a data set's own neighbours, in one call."""

from typing import Any

from fastml._data.features import as_features
from fastml._data.ingest import is_lazy
from fastml._params import BOOLEAN, one_of
from fastml._typing import Data, Matrix
from fastml.neighbors._base import Metric, NeighborsEstimator
from fastml.neighbors._unsupervised import NearestNeighbors

INCLUDE_SELF = BOOLEAN | one_of("auto")


def kneighbors_graph(
    X: Data,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Metric = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Matrix:
    """The sparse graph that joins each row of X to its nearest rows.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows, or a neighbour estimator that was fitted on them with the same metric.
    n_neighbors : int
        How many edges leave each row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether an edge holds 1 or its length.
    metric, p, metric_params, n_jobs
        As for `NearestNeighbors`.
    include_self : bool or "auto", default=False
        Whether a row may be its own neighbour; "auto" allows it in a graph of connectivity.

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from fastml import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [1]], 1, mode="distance").toarray()
    array([[0., 0., 1.],
           [0., 0., 2.],
           [1., 0., 0.]])
    """
    index = _index(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return index.kneighbors_graph(_queries(index, include_self, mode), n_neighbors, mode)


def radius_neighbors_graph(
    X: Data,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Metric = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Matrix:
    """The sparse graph that joins each row of X to all rows within a radius.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows, or a `NearestNeighbors` that was fitted on them with the same metric.
    radius : float
        The length of the longest edge allowed.
    mode, metric, p, metric_params, include_self, n_jobs
        As for `kneighbors_graph`.

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from fastml import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [3], [1]], 1.5).toarray()
    array([[0., 0., 1.],
           [0., 0., 0.],
           [1., 0., 0.]])
    """
    index = _index(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return index.radius_neighbors_graph(_queries(index, include_self, mode), radius, mode)


def _index(X: Data, n_jobs: int | None, **metric: Any) -> Any:
    if not isinstance(X, NeighborsEstimator):
        X = X if is_lazy(X) else as_features(X)  # without names, like the queries
        return NearestNeighbors(n_jobs=n_jobs, **metric).fit(X)
    X._check_fitted()
    for name, value in metric.items():
        if getattr(X, name) != value:
            raise ValueError(f"Got {name}={value!r}, but the estimator has {getattr(X, name)!r}.")
    return X


def _queries(index: NeighborsEstimator, include_self: bool | str, mode: str) -> Data:
    INCLUDE_SELF.check("include_self", include_self, "a neighbour graph")
    included = mode == "connectivity" if include_self == "auto" else include_self
    return index._fit_X if included else None
