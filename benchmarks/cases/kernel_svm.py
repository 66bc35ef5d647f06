"""`SVC` and `SVR`."""

import numpy as np
import scipy.sparse as sp
from sklearn.metrics.pairwise import pairwise_kernels

from benchmarks.case import Case, classification, documents, features
from benchmarks.real_data import fashion_mnist


def waves(n: int, d: int = 20) -> tuple:
    X = features(n, d)
    noise = np.random.default_rng(1).normal(0, 0.3, n)
    return X, np.cos(2 * X[:, 0]) + X[:, 2] * X[:, 5] + noise


def signs(n: int, d: int = 20) -> tuple:
    X, t = waves(n, d)
    return X, np.where(t > 0, 1, -1)


def dual_objective(result: object, model, X, y) -> float:
    """Of a regression, or of two classes labelled -1 and 1. Leaves gamma at its default."""
    beta, support = np.ravel(model.dual_coef_), np.ravel(model.support_)
    V = X[support]
    formula = {"gamma": 1 / (X.shape[1] * X.var()), "degree": model.degree, "coef0": model.coef0}
    quadratic = sum(
        beta[part]
        @ pairwise_kernels(V[part], V, model.kernel, filter_params=True, **formula)
        @ beta
        for part in np.array_split(np.arange(len(V)), len(V) // 500 + 1)
    )
    return quadratic / 2 - beta @ y[support] + getattr(model, "epsilon", 0) * np.abs(beta).sum()


def error(result: object, model, X, y) -> float:
    """One plus the error rate on some training rows, so that the slack is in that rate."""
    n = 500 if sp.issparse(X) else 2000
    return 1 + np.mean(model.predict(X[:n]) != y[:n])


def disagreement(result, model, X, y) -> float:
    return 1 + np.mean(result != y[: len(result)])


def fit(name: str, data, loss=dual_objective, estimator: str = "SVC", **params) -> Case:
    slack = 1e-4 if loss is dual_objective else 5e-3
    return Case(name, f"svm.{estimator}", data, params=params, loss=loss, slack=slack)


def queries(estimator: str, method: str, data, loss=None, **params) -> list[Case]:
    return [
        Case(
            f"{estimator.lower()}_{method}_{label}",
            f"svm.{estimator}",
            data,
            method,
            params,
            loss,
            slack=5e-3,
            n_queries=n,
        )
        for label, n in (("one_row", 1), ("10k", 10_000))
    ]


def brier_score(result, model, X, y) -> float:
    """On new rows: on the training rows, it would reward overconfidence."""
    X, y = (part[len(y) :] for part in signs(len(y) + 3000))
    return 1 + np.mean((model.predict_proba(X)[:, 1] - (y > 0)) ** 2)


CASES = [
    fit("svc_300", lambda size: signs(size(300))),
    fit("svc_20k", lambda size: signs(size(20_000))),
    fit("svc_100k", lambda size: signs(size(100_000))),
    fit("svc_large_c", lambda size: signs(size(5000), 10), C=100),
    fit("svc_linear", lambda size: signs(size(10_000)), kernel="linear"),
    fit("svc_poly", lambda size: signs(size(10_000)), kernel="poly", coef0=1),
    fit("svc_26_classes", lambda size: classification(size(16_000), 16, 26), error, C=10),
    fit("svc_fashion_mnist", lambda size: fashion_mnist(size(10_000)), error),
    fit("svc_sparse", lambda size: documents(size(5000), size(50_000), 80), error),
    fit("svr_15k", lambda size: waves(size(15_000)), estimator="SVR"),
    *queries("SVC", "predict", lambda size: signs(size(10_000)), disagreement),
    *queries("SVC", "decision_function", lambda size: signs(size(10_000))),
    *queries(
        "SVC",
        "predict_proba",
        lambda size: signs(size(10_000)),
        brier_score,
        probability=True,
        random_state=0,
    ),
    *queries("SVR", "predict", lambda size: waves(size(10_000))),
]
