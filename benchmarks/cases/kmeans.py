"""`KMeans` and `MiniBatchKMeans`."""

from types import SimpleNamespace

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

from benchmarks.case import Case, clusters, documents, peer
from benchmarks.real_data import fashion_mnist

KMEANS, MINI_BATCH = "cluster.KMeans", "cluster.MiniBatchKMeans"
N_STEPS = 30
N_JUDGED = 50_000  # rows on which a fit's quality is measured
LUCK = 0.05  # how far the inertia may differ between random starts


class Faiss:
    def __init__(self, n_clusters: int, init: np.ndarray, max_iter: int, **unused) -> None:
        import faiss

        self.start = init.astype(np.float32)
        self.model = faiss.Kmeans(
            init.shape[1], n_clusters, niter=max_iter, max_points_per_centroid=2**20
        )

    def fit(self, X):
        self.model.train(X, init_centroids=self.start)
        return SimpleNamespace(cluster_centers_=self.model.centroids)


def inertia(fitted, model, X) -> float:
    rows, centers = X[:N_JUDGED].astype(float), fitted.cluster_centers_.astype(float)
    return float((pairwise_distances_argmin_min(rows, centers)[1] ** 2).sum())


def groups(n: int, d: int, k: int, dtype: type = np.float64):
    return lambda size: clusters(size(n) + 4 * k, d, k, dtype)[:1]


def texts(size):
    return documents(size(20_000), size(100_000), 80)[:1]


def images(size):
    return fashion_mnist(size(69_000) + 1000)[:1]


def same_start(k: int, **more):
    def params(X):
        start = X[:k] if isinstance(X, np.ndarray) else X[:k].toarray()
        return {"n_clusters": k, "init": start.copy(), "n_init": 1} | more

    return params


def lloyd(name: str, data, k: int, dense: bool = True) -> Case:
    peers = {"sklearn elkan": peer(f"sklearn.{KMEANS}", algorithm="elkan")}
    peers |= {"faiss": Faiss} if dense else {}
    params = same_start(k, max_iter=N_STEPS, tol=0)
    return Case(f"kmeans {name}", KMEANS, data, "fit", params, inertia, slack=1e-3, peers=peers)


def default(estimator: str, name: str, data, k: int, method: str = "fit") -> Case:
    params = {"n_clusters": k, "random_state": 0}
    label = "kmeans default" if estimator == KMEANS else f"mini-batch kmeans {method}"
    return Case(f"{label} {name}", estimator, data, method, params, inertia, slack=LUCK)


def query(method: str, n_queries: int) -> Case:
    name, data = f"kmeans {method} {n_queries}x32", groups(200_000, 32, 64)
    return Case(name, KMEANS, data, method, same_start(64, max_iter=3), n_queries=n_queries)


CASES = [
    lloyd("1000000x8 k=16", groups(1_000_000, 8, 16), 16),
    lloyd("1000000x8 float32 k=16", groups(1_000_000, 8, 16, np.float32), 16),
    lloyd("200000x64 float32 k=256", groups(200_000, 64, 256, np.float32), 256),
    lloyd("50000x16 k=1000", groups(50_000, 16, 1000), 1000),
    lloyd("fashion_mnist k=64", images, 64),
    lloyd("sparse k=20", texts, 20, dense=False),
    default(KMEANS, "200000x32 k=64", groups(200_000, 32, 64), 64),
    default(KMEANS, "500x10 k=4", groups(500, 10, 4), 4),
    default(MINI_BATCH, "200000x32 k=64", groups(200_000, 32, 64), 64),
    default(MINI_BATCH, "sparse k=20", texts, 20),
    default(MINI_BATCH, "10000x32 k=64", groups(10_000, 32, 64), 64, "partial_fit"),
    *(query(method, n) for method in ("predict", "transform", "score") for n in (1, 200_000)),
]
