"""Principal component analysis."""

import numpy as np

from benchmarks.case import Case, clusters, documents


def tall(size):
    return clusters(size(500_000), 100, 20)[:1]


def wide(size):
    return clusters(size(5000), size(3000), 20)[:1]


def images(size):
    return clusters(size(70_000), size(784), 10, np.float32)[:1]


def text(size):
    return documents(size(20_000), size(100_000), 100)[:1]


def million(size):
    return clusters(size(1_000_000), 50, 20)[:1]


def narrow(size):
    return clusters(size(1_000_000), 20, 20)[:1]


def unexplained(_, model, X):
    """The share of the variance that lies outside the components' span."""
    basis = np.linalg.qr(model.components_.T.astype(float))[0]
    mean = np.asarray(X.mean(axis=0, dtype=float)).ravel()
    squares = (X**2 if isinstance(X, np.ndarray) else X.power(2)).sum(dtype=float)
    return 1 - (X @ basis).var(axis=0).sum() / (squares / X.shape[0] - mean @ mean)


def fit(name, data, k):
    params = {"n_components": k}
    return Case(f"pca_{name}", PCA, data, "fit", params, unexplained, slack=1e-5)


def queries(method, data, k):
    for suffix, n_queries in ("", None), ("_one_row", 1):
        params = {"n_components": k}
        yield Case(f"pca_{method}{suffix}", PCA, data, method, params, n_queries=n_queries)


PCA = "decomposition.PCA"
CASES = [
    fit("tall", tall, 10),
    fit("wide", wide, 20),
    fit("float32", images, 50),
    fit("fraction", images, 0.9),
    fit("sparse", text, 20),
    *queries("transform", million, 10),
    *queries("score_samples", million, 10),
    *queries("inverse_transform", narrow, 20),  # with every component, X can stand for scores
]
