"""`NearestNeighbors`, `KNeighborsClassifier` and `KNeighborsRegressor`."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree

from benchmarks.case import Case, classification, clusters, documents, peer, regression
from benchmarks.real_data import fashion_mnist
from fastml import jit_metric

SEARCH = "neighbors.NearestNeighbors"


class FitAndQuery:
    """Times both together, because libraries differ in which of them builds the index."""

    def __init__(self, library: str, method: str, **params) -> None:
        self.model, self.method = peer(f"{library}.{SEARCH}")(**params), method

    def fit_and_query(self, X, Q):
        return getattr(self.model.fit(X), self.method)(Q)[0]


class ScipyTree:
    def __init__(self, n_neighbors: int) -> None:
        self.k = n_neighbors

    def fit_and_query(self, X, Q):
        return KDTree(X, balanced_tree=False).query(Q, self.k, workers=-1)[0]


class Faiss:
    def __init__(self, n_neighbors: int) -> None:
        import faiss

        self.search = partial(faiss.knn, k=n_neighbors)

    def fit_and_query(self, X, Q):
        return np.sqrt(self.search(Q, X)[0])


def capped(a, b):
    total = 0.0
    for j in range(len(a)):
        total += min(abs(a[j] - b[j]), 1.0)
    return total


def total_distance(distances, *unused) -> float:
    return float(np.concatenate(distances).sum(dtype=np.float64))


def minus_count(distances, *unused) -> float:
    return -sum(map(len, distances))


def search(name, rows, n, n_queries, method="kneighbors", peers=None, **params) -> Case:
    def data(size):
        X = rows(size(n) + size(n_queries))
        return X[size(n_queries) :], X[: size(n_queries)]

    libraries = ("fastml", "sklearn", "sklearnex")
    makers = {library: partial(FitAndQuery, library, method) for library in libraries}
    loss = total_distance if method == "kneighbors" else minus_count
    peers = makers | (peers or {})
    return Case(f"knn {name}", SEARCH, data, "fit_and_query", params, loss, peers=peers)


def groups(d: int, dtype: type = np.float64):
    return lambda n: clusters(n, d, 100, dtype)[0]


def repeated(n: int):
    return groups(32)(50)[np.random.default_rng(0).integers(50, size=n)]


def compiled(metric) -> FitAndQuery:
    return FitAndQuery("fastml", "kneighbors", metric=jit_metric(metric))


def prediction(estimator: str, method: str, make, n: int, d: int, n_queries: int) -> Case:
    name = f"{estimator}.{method} {n_queries} of {n}x{d}"
    return Case(
        name, f"neighbors.{estimator}", lambda size: make(size(n), d), method, n_queries=n_queries
    )


FLAT, TREE = {"faiss": Faiss}, {"scipy": ScipyTree}

CASES = [
    search("100000x64 float32", groups(64, np.float32), 100_000, 5000, peers=FLAT, n_neighbors=10),
    search("100000x16", groups(16), 100_000, 10_000, peers=FLAT, n_neighbors=5),
    search("1000000x3", groups(3), 1_000_000, 200_000, peers=TREE, n_neighbors=5),
    search("fashion_mnist", lambda n: fashion_mnist(n)[0], 68_000, 2000, peers=FLAT, n_neighbors=5),
    search("10 queries", groups(50), 200_000, 10),
    search("k=200", groups(32), 50_000, 2000, n_neighbors=200),
    search("duplicates", repeated, 50_000, 2000),
    search("manhattan", groups(32), 20_000, 2000, p=1),
    search("minkowski p=3", groups(32), 20_000, 500, p=3),
    search("cosine", groups(64), 20_000, 2000, metric="cosine"),
    search("sparse cosine", lambda n: documents(n, 100_000, 80)[0], 20_000, 1000, metric="cosine"),
    search("radius 3 columns", groups(3), 200_000, 20_000, "radius_neighbors", radius=0.05),
    search("radius 32 columns", groups(32), 50_000, 2000, "radius_neighbors", radius=2.0),
    search("jit_metric", groups(10), 3000, 200, peers={"fastml": compiled}, metric=capped),
    *(
        prediction(estimator, method, make, *shape)
        for estimator, method, make in [
            ("KNeighborsClassifier", "predict", classification),
            ("KNeighborsClassifier", "predict_proba", classification),
            ("KNeighborsRegressor", "predict", regression),
        ]
        for shape in [(10_000, 20, 1), (1_000_000, 3, 1_000_000)]
    ),
]
