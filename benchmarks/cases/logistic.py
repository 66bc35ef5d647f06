"""Logistic and softmax regression, and gradient descent."""

from functools import partial

import numpy as np
from scipy.special import logsumexp

from benchmarks.case import Case, classification, documents, peer
from benchmarks.real_data import fashion_mnist, news20
from benchmarks.snapml_peer import SnapML

FIT, CV = "linear_model.LogisticRegression", "linear_model.LogisticRegressionCV"
SKLEARN = "sklearn.linear_model.LogisticRegression"
NEWTON = {"sklearn newton": peer(SKLEARN, solver="newton-cholesky")}
NEWTON_CG = {"sklearn newton-cg": peer(SKLEARN, solver="newton-cg", tol=1e-5)}
SNAPML = {"snapml": partial(SnapML, "LogisticRegression", FIT, {"tol": 1e-2})}
SAG = {"sklearn sag": peer(SKLEARN, solver="sag")}
# A large constant column leaves liblinear's intercept all but unpenalised.
LIBLINEAR = peer(SKLEARN, solver="liblinear", intercept_scaling=10)
# The weakest penalties would otherwise be scored far from their optimum.
TIGHT_CV = {"sklearn tol=1e-7": peer(SKLEARN + "CV", tol=1e-7, max_iter=1000)}


def summed_log_loss(model, X, y):
    scores = np.asarray(model.decision_function(X), float)
    if scores.ndim == 1:
        scores = np.column_stack([np.zeros(len(y)), scores])
    own = scores[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    return (logsumexp(scores, axis=1) - own).sum()


def objective(result, model, X, y):
    coef, share = np.asarray(model.coef_, float), model.l1_ratio
    penalty = share * np.abs(coef).sum() + (1 - share) / 2 * (coef**2).sum()
    return model.C * summed_log_loss(model, X, y) + penalty


def held_out_loss(result, model, X, y):
    return -model.scores_.mean(axis=0).max()


def raw_columns(n):
    """Mixed units, and one-hot categories of which some are rare."""
    X, y = classification(n, 12)
    rng = np.random.default_rng(4)
    categories = [np.eye(16)[np.minimum(rng.geometric(0.35, n), 16) - 1] for _ in range(6)]
    return np.hstack([(X + 3) * np.logspace(0, 5, 12), *categories]), y


def pixels(n):
    X, y = fashion_mnist(n)
    return X / X.max(), y


def fit(name, data, peers, **params):
    return Case(name, FIT, data, params=params, loss=objective, peers=peers)


def cross_validated(name, data):
    params = {"l1_ratios": [0], "scoring": "neg_log_loss", "use_legacy_attributes": False}
    return Case(name, CV, data, params=params, loss=held_out_loss, slack=1e-3, peers=TIGHT_CV)


CASES = [
    fit("logistic_dense", lambda size: classification(size(500_000), 50), NEWTON),
    fit("logistic_small", lambda size: classification(500, 10), {"liblinear": LIBLINEAR}),
    fit("logistic_raw_columns", lambda size: raw_columns(size(50_000)), NEWTON),
    fit("logistic_wide", lambda size: classification(size(1000), size(10_000)), NEWTON_CG),
    fit(
        "logistic_sparse",
        lambda size: documents(size(200_000), size(100_000), 80),
        NEWTON_CG | SNAPML,
    ),
    fit(
        "logistic_l1_dense",
        lambda size: classification(size(200_000), 50),
        {"sklearn": LIBLINEAR},
        l1_ratio=1,
        solver="saga",
    ),
    fit(
        "logistic_l1_sparse",
        lambda size: documents(size(50_000), size(50_000), 80),
        {"sklearn": LIBLINEAR},
        l1_ratio=1,
        solver="saga",
    ),
    fit("softmax", lambda size: classification(size(100_000), size(100), 10), NEWTON_CG),
    fit("softmax_fashion_mnist", lambda size: pixels(size(20_000)), NEWTON_CG),
    fit("softmax_news20", lambda size: news20(size(18_846)), NEWTON_CG | SAG),
    cross_validated("logistic_cv", lambda size: classification(size(50_000), 50)),
    cross_validated("logistic_cv_wide", lambda size: classification(size(200), size(5000))),
    cross_validated("softmax_cv", lambda size: classification(size(10_000), 10, 3)),
    *(
        Case(
            f"logistic_{method}_{name}",
            FIT,
            lambda size, n=n: classification(size(n), 20),
            method,
            loss=objective,
            n_queries=n_queries,
        )
        for method in ("predict", "predict_proba", "predict_log_proba", "decision_function")
        for name, n, n_queries in (("one_row", 2000, 1), ("million", 1_000_000, None))
    ),
]
