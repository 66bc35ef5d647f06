"""Samples that only the user's own function can read: strings, graphs, frames of any type."""

import numpy as np
import scipy.sparse as sp

from fastml._typing import Array, Data


def as_samples(X: Data) -> Data:
    """X in a form that can be counted and indexed. Lists of numbers become arrays."""
    if sp.issparse(X):
        return X.tocsr()
    if not hasattr(X, "shape"):
        if isinstance(X, str | bytes) or not hasattr(X, "__len__"):
            raise TypeError(f"X must be a collection of samples; got {type(X).__name__}.")
        X = list(X)
        if all(isinstance(row, list | tuple) and len(row) == len(X[0]) for row in X):
            numbers = all(isinstance(value, int | float) for row in X for value in row)
            X = np.array(X, np.float64) if numbers else X
    if not np.size(getattr(X, "shape", 1)) or not count_samples(X):
        raise ValueError("Found X with 0 samples while a minimum of 1 is required.")
    return X


def count_samples(X: Data) -> int:
    return len(X) if isinstance(X, list) else int(X.shape[0])


def take_samples(X: Data, picks: Array | slice) -> Data:
    if isinstance(X, list) and not isinstance(picks, slice):
        return [X[i] for i in picks]
    return X.iloc[picks] if hasattr(X, "iloc") else X[picks]
