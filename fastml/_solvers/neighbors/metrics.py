"""Which search serves which metric."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._data.targets import as_floats
from fastml._ext.checks import require_finite
from fastml._jit import JitMetric
from fastml._solvers.neighbors.embedded import CorrelationSearch, HaversineSearch, MahalanobisSearch
from fastml._solvers.neighbors.norms import Norm, cosine_search, norm_search
from fastml._solvers.neighbors.pairwise import (
    BOOLEAN_METRICS,
    CompiledSearch,
    PairwiseSearch,
    PrecomputedSearch,
    require_distances,
)
from fastml._solvers.neighbors.questions import Search
from fastml._typing import Array, Matrix

PLAIN_NORMS = {
    **dict.fromkeys(["euclidean", "l2"], Norm(2)),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], Norm(1)),
    **dict.fromkeys(["chebyshev", "infinity"], Norm(math.inf)),
    "sqeuclidean": Norm(2, rooted=False),
    "hamming": Norm(0),
}
PAIRWISE_ONLY = ("braycurtis", "canberra", "nan_euclidean", *BOOLEAN_METRICS)
METRICS = (
    *PLAIN_NORMS,
    *("minkowski", "p", "seuclidean", "cosine", "correlation", "mahalanobis", "haversine"),
    "precomputed",
    *PAIRWISE_ONLY,
)


def search_for(X: Matrix, metric: Any, params: dict[str, Any]) -> Search:
    """Check X and the metric's parameters, and prepare to search the rows of X."""
    if metric == "precomputed":
        require_distances(X)
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed matrix must be square. Got shape {X.shape}.")
        return PrecomputedSearch(X.shape[0])
    require_finite(X, allow_nan=metric == "nan_euclidean")
    if isinstance(metric, JitMetric):
        _allow_only(params, metric)
        return CompiledSearch(X, metric)
    if callable(metric):
        return PairwiseSearch(X, metric, params)
    if metric in ("minkowski", "p"):
        _allow_only(params, metric, "p", "w")
        return _minkowski(X, params.get("p", 2), params.get("w"))
    if metric == "seuclidean":
        _allow_only(params, metric, "V")
        variances = _per_column(params.get("V"), "V", X)
        if not variances.all():
            raise ValueError("V must be positive.")
        return _minkowski(X, 2, 1 / variances)
    if metric == "mahalanobis":
        _allow_only(params, metric, "V", "VI")
        return MahalanobisSearch(X, params)
    if metric in PAIRWISE_ONLY or params.keys() - {"p"}:
        if sp.issparse(X):
            raise ValueError(f"Metric {metric!r} is not valid for sparse input.")
        return PairwiseSearch(X, metric, params)
    if metric == "haversine":
        return HaversineSearch(X)
    if metric == "correlation":
        return CorrelationSearch(X)
    if metric == "cosine":
        return cosine_search(X)
    return norm_search(X, PLAIN_NORMS[metric])


def _minkowski(X: Matrix, p: float, weights: Any) -> Search:
    if weights is None:
        return norm_search(X, Norm(p))
    weights = _per_column(weights, "w", X)
    if p == math.inf:
        return PairwiseSearch(X, "chebyshev", {"w": weights})
    return norm_search(X, Norm(p, weights=weights))


def _per_column(values: Any, name: str, X: Matrix) -> Array:
    if np.shape(values) != X.shape[1:]:
        raise ValueError(f"metric_params[{name!r}] must hold {X.shape[1]} numbers, one a column.")
    values = as_floats(values, name).copy()
    if values.min() < 0:
        raise ValueError(f"{name} cannot contain negative values.")
    return values


def _allow_only(params: dict[str, Any], metric: Any, *names: str) -> None:
    if unknown := sorted(params.keys() - {*names}):
        raise ValueError(f"The metric {metric!r} does not take the metric_params {unknown}.")
