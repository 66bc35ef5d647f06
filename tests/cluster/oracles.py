"""Slow, obvious k-means, and data that is hard on fast versions."""

import numpy as np


def squared_distances(X, centers):
    X, centers = np.asarray(X, float), np.asarray(centers, float)
    return np.stack([((X - center) ** 2).sum(axis=1) for center in centers], axis=1)


def assert_nearest(X, centers, labels):
    """Only the order of a float64 sum may excuse a label."""
    distances = squared_distances(X, centers)
    assert (distances[np.arange(len(X)), labels] <= distances.min(axis=1) * (1 + 1e-13)).all()


def lloyd(X, centers, n_iter, weight=None):
    """The centres after n_iter iterations, and the inertia before each. No cluster may empty."""
    X, weight = X.astype(float), np.ones(len(X)) if weight is None else weight
    losses = []
    for _ in range(n_iter):
        distances = squared_distances(X, centers)
        members = weight * (distances.argmin(axis=1) == np.arange(len(centers))[:, None])
        losses.append(weight @ distances.min(axis=1))
        centers = members @ X / members.sum(axis=1, keepdims=True)
    return centers, losses


def blobs(rng, n, d, k, spread=1.0):
    return spread * rng.normal(size=(k, d))[np.arange(n) % k] + rng.normal(size=(n, d))


def _with_outliers(X):
    X = X.copy()
    X[[1, -1]] *= [[1e30], [-1e12]]
    return X


DISTORTIONS = {
    "plain": lambda X: X,
    "timestamps": lambda X: X + 1.7e9,
    "mixed units": lambda X: X * np.geomspace(1e-6, 1e6, X.shape[1]),
    "huge": lambda X: X * 1e150,
    "tiny": lambda X: X * 1e-150,
    "outliers": _with_outliers,
    "tight and far apart": lambda X: 1e4 * np.sign(X[:, :1]) + 1e-3 * X,
}
