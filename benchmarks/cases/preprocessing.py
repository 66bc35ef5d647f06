"""Scalers and feature selection."""

import importlib

import numpy as np
from sklearn.feature_selection import SelectKBest

from benchmarks.case import Case, classification, documents, features


def dense(size):
    return (features(size(1_000_000), 50),)


def by_column(size):
    return (np.asfortranarray(*dense(size)),)


def text(size):
    return documents(size(200_000), size(100_000), 80)


def labelled(size):
    X, y = classification(size(500_000), 50, n_classes=5)
    return np.abs(X), y


def transformer(name, estimator):
    yield Case(name, estimator, dense, "fit_transform")
    yield Case(f"{name}_fortran", estimator, by_column, "fit_transform")
    yield Case(f"{name}_transform", estimator, dense, "transform")
    yield Case(f"{name}_transform_one_row", estimator, dense, "transform", n_queries=1)


def score(function):
    """Each library's score, inside the same selector. The answer is the columns that it keeps."""

    def selector(library):
        def make():
            module = importlib.import_module(f"{library}.feature_selection")
            return SelectKBest(getattr(module, function), k=3)

        return make

    peers = {library: selector(library) for library in ("fastml", "sklearn")}
    return Case(function, "feature_selection.SelectKBest", labelled, "fit_transform", peers=peers)


STANDARD = "preprocessing.StandardScaler"
CASES = [
    *transformer("scaler", STANDARD),
    Case("scaler_sparse", STANDARD, text, "fit_transform", {"with_mean": False}),
    *transformer("min_max", "preprocessing.MinMaxScaler"),
    *transformer("variance_threshold", "feature_selection.VarianceThreshold"),
    *map(score, ["f_classif", "f_regression", "chi2"]),
]
