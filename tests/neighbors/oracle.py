"""Neighbours the slow, obvious way."""

import numpy as np


def minkowski(Q, X, p=2, weights=None):
    """All distances, adding up the columns in order."""
    Q, X = np.asarray(Q, float), np.asarray(X, float)
    total = np.zeros((len(Q), len(X)))
    for j in range(X.shape[1]):
        gap = np.abs(Q[:, j, None] - X[:, j])
        if p == np.inf:
            total = np.maximum(total, gap)
        else:
            total += gap**p * (1 if weights is None else weights[j])
    return total if p == np.inf else np.sqrt(total) if p == 2 else total ** (1 / p)


def hamming(Q, X):
    return (Q[:, None] != X).mean(axis=2)


def cosine(Q, X):
    Q, X = np.asarray(Q, float), np.asarray(X, float)
    products = sum(Q[:, j, None] * X[:, j] for j in range(X.shape[1]))
    lengths = np.sqrt(np.outer(sum(Q.T * Q.T), sum(X.T * X.T)))
    return np.clip(1 - products / np.where(lengths > 0, lengths, 1), 0, 2)


def nearest(distances, k):
    rows = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, rows, axis=1), rows


def within(distances, radius, by_distance=False):
    """Distances, rows and starts, as in a CSR matrix."""
    queries, rows = np.nonzero(distances <= np.reshape(radius, (-1, 1)))
    found = distances[queries, rows]
    order = np.lexsort((found, queries)) if by_distance else slice(None)
    return found[order], rows[order], np.searchsorted(queries, np.arange(len(distances) + 1))
