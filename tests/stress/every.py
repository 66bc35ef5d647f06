"""Every estimator, with data that suits it, and everything that it can say about rows."""

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, is_classifier

import fastml

SETTINGS = {
    "ElasticNet": {"alpha": 0.05},
    "ElasticNetCV": {"alphas": 4, "cv": 2},
    "FactorAnalysis": {"n_components": 1},
    "GaussianMixture": {"n_components": 2},
    "KMeans": {"n_clusters": 3},
    "Lasso": {"alpha": 0.05},
    "LassoCV": {"alphas": 4, "cv": 2},
    "LogisticRegressionCV": {"Cs": 3, "cv": 2},
    "MiniBatchKMeans": {"n_clusters": 3},
    "BernoulliNB": {"binarize": 1.5},
}
NAMES = [
    name
    for name in fastml.__all__
    if isinstance(public := getattr(fastml, name), type) and issubclass(public, BaseEstimator)
]
METHODS = ["predict", "predict_proba", "decision_function", "transform", "score_samples"]


def make(name, **params):
    model = getattr(fastml, name)(**SETTINGS.get(name, {}) | params)
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def dataset(name, n=60, d=4, seed=0):
    """Non-negative multiples of 1/1024, which shifts and float32 leave exact."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 3
    X = np.abs(rng.normal(size=(n, d)) + rng.normal(size=(n, 1)) + 2 * rng.random((3, d))[labels])
    X = np.floor(X) if name == "CategoricalNB" else np.round(1024 * X) / 1024
    return X, labels if is_classifier(make(name)) else X[:, 0] - X[:, -1] / 2 + rng.normal(size=n)


def outputs(model, X):
    results = {method: getattr(model, method)(X) for method in METHODS if hasattr(model, method)}
    if hasattr(model, "kneighbors"):
        results["distances"] = model.kneighbors(X)[0]
    return {key: value.toarray() if sp.issparse(value) else value for key, value in results.items()}


def assert_same(got, expected, tolerance=0.0):
    """To within a share of each output's largest value."""
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        atol = tolerance * np.abs(value).max()
        np.testing.assert_allclose(got[key], value, rtol=0, atol=atol, err_msg=key)
