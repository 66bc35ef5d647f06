"""The lasso, the elastic net and their cross-validated forms."""

import numpy as np

from benchmarks.case import Case, documents, peer, regression


def tall(size):
    return regression(size(100_000), 200, informative=30)


def wide(size):
    return regression(size(1000), size(20_000), informative=50)


def text(size):
    X, labels = documents(size(100_000), size(50_000), 60)
    return X, labels.astype(float)


def share_of_largest_alpha(share):
    return lambda X, y: {"alpha": share * np.abs(X.T @ (y - y.mean())).max() / len(y)}


def objective(_, model, X, y):
    alpha, ratio = getattr(model, "alpha_", None) or model.alpha, getattr(model, "l1_ratio", 1)
    penalty = ratio * np.abs(model.coef_).sum() + (1 - ratio) * (model.coef_**2).sum() / 2
    return np.mean((X @ model.coef_ + model.intercept_ - y) ** 2) / 2 + alpha * penalty


def best_fold_error(_, model, X, y):
    return model.mse_path_.mean(axis=-1).min()


def fit(name, estimator, data, share, **peers):
    peers |= {library: peer(f"{library}.{estimator}") for library in ("skglm", "celer")}
    params = share_of_largest_alpha(share)
    return Case(name, f"linear_model.{estimator}", data, params=params, loss=objective, peers=peers)


def cross_validated(name, estimator, data, **params):
    """celer's cross-validated classes do not run on scikit-learn 1.9, so it is no peer here."""
    path = f"linear_model.{estimator}"
    return Case(name, path, data, params=params, loss=best_fold_error, slack=0.02)


CASES = [
    fit(
        "lasso_tall", "Lasso", tall, 0.01, gram=peer("sklearn.linear_model.Lasso", precompute=True)
    ),
    fit("lasso_wide", "Lasso", wide, 0.02),
    fit("lasso_sparse", "Lasso", text, 0.01),
    fit("lasso_small", "Lasso", lambda size: regression(size(500), 10), 0.01),
    fit("elastic_net_wide", "ElasticNet", wide, 0.05),
    cross_validated("lasso_cv_tall", "LassoCV", tall),
    cross_validated("lasso_cv_small", "LassoCV", lambda size: regression(size(500), 10)),
    cross_validated(
        "lasso_cv_wide",
        "LassoCV",
        lambda size: regression(size(300), size(3000), informative=20),
        eps=0.01,
    ),
    cross_validated(
        "lasso_cv_saturated",
        "LassoCV",
        lambda size: regression(size(300), size(600), informative=20),
    ),
    cross_validated("elastic_net_cv", "ElasticNetCV", lambda size: regression(size(20_000), 100)),
]
