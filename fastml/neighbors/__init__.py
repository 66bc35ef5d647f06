"""Exact nearest neighbours."""

from fastml._namespace import publish
from fastml.neighbors._graph import kneighbors_graph, radius_neighbors_graph
from fastml.neighbors._supervised import KNeighborsClassifier, KNeighborsRegressor
from fastml.neighbors._unsupervised import NearestNeighbors

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "NearestNeighbors",
    "kneighbors_graph",
    "radius_neighbors_graph",
]
__getattr__ = publish(__name__)
