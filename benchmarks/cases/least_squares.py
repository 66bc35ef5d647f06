"""Least squares, ridge regression and the polynomial features that often feed them."""

import numpy as np

from benchmarks.case import Case, documents, features, peer, regression

ALPHAS = np.logspace(-2, 4, 13)


def tall(size):
    return regression(size(1_000_000), 50)


def many_columns(size):
    return regression(size(20_000), size(1000))


def wide(size):
    return regression(size(1000), 2 * size(10_000))


def wide_raw(size):
    """One column is in far larger units."""
    X, y = wide(size)
    X[:, 0] *= 1e8
    return X, y


def narrow(size):
    X, y = regression(size(1_000_000), 2)
    return X.astype(np.float32), y


def small(size):
    return regression(size(500), 10)


def one_hot(size):
    """Every level is kept, so the columns are dependent."""
    X, y = regression(size(200_000), 10)
    levels = np.arange(len(X)) % 40
    return np.c_[X, np.eye(40)[levels]], y + np.sin(levels)


def many_targets(size):
    X = features(size(50_000), 100)
    return X, X @ features(100, 30, seed=1) + features(len(X), 30, seed=2)


def text(size):
    X, labels = documents(size(100_000), size(50_000), 60)
    return X, labels.astype(float)


def objective(_, model, X, y):
    alpha = getattr(model, "alpha", 0)
    return ((X @ model.coef_.T + model.intercept_ - y) ** 2).sum() + alpha * (model.coef_**2).sum()


def left_out_error(_, model, X, y):
    return -model.best_score_


def fit(name, estimator, data, peers=None, **params):
    path = f"linear_model.{estimator}"
    return Case(name, path, data, params=params, loss=objective, slack=1e-7, peers=peers or {})


def leave_one_out(name, data):
    return Case(name, "linear_model.RidgeCV", data, params={"alphas": ALPHAS}, loss=left_out_error)


def predict(name, estimator, n_queries=None):
    return Case(name, f"linear_model.{estimator}", tall, "predict", n_queries=n_queries)


def expand(name, data, n_queries=None, **params):
    return Case(
        name, "preprocessing.PolynomialFeatures", data, "transform", params, n_queries=n_queries
    )


CASES = [
    fit(
        "ols_tall",
        "LinearRegression",
        tall,
        {"ridge": peer("sklearn.linear_model.Ridge", alpha=1e-9)},
    ),
    fit("ols_small", "LinearRegression", small),
    fit("ols_one_hot", "LinearRegression", one_hot),
    fit(
        "ols_positive",
        "LinearRegression",
        lambda size: regression(size(100_000), 50),
        positive=True,
    ),
    fit("ridge_positive", "Ridge", lambda size: regression(size(5000), size(600)), positive=True),
    fit("ridge_many_columns", "Ridge", many_columns),
    fit("ridge_wide", "Ridge", wide),
    fit("ridge_wide_raw", "Ridge", wide_raw),
    fit("ridge_many_targets", "Ridge", many_targets),
    fit("ridge_sparse", "Ridge", text),
    leave_one_out("ridge_cv_tall", lambda size: regression(size(200_000), 50)),
    leave_one_out("ridge_cv_wide", wide),
    Case("ridge_cv_default", "linear_model.RidgeCV", many_columns, loss=left_out_error),
    Case("ols_predict_narrow", "linear_model.LinearRegression", narrow, "predict"),
    predict("ols_predict", "LinearRegression"),
    predict("ols_predict_one_row", "LinearRegression", 1),
    predict("ridge_predict", "Ridge"),
    predict("ridge_predict_one_row", "Ridge", 1),
    expand("polynomial_transform", lambda size: (features(size(1_000_000), 8),)),
    expand("polynomial_transform_narrow", lambda size: narrow(size)[:1]),
    expand("polynomial_transform_one_row", lambda size: (features(10, 8),), 1),
    expand("polynomial_transform_cubic", lambda size: (features(size(20_000), 20),), degree=3),
    expand("polynomial_transform_sparse", lambda size: documents(size(50_000), size(2000), 30)[:1]),
]
