"""Linear support vector machines. The loss leaves the intercept free, which liblinear does not."""

from functools import partial

import numpy as np

from benchmarks.case import Case, classification, documents, peer, regression
from benchmarks.cases.logistic import raw_columns
from benchmarks.cases.sgd import signs
from benchmarks.real_data import fashion_mnist, news20
from benchmarks.snapml_peer import SnapML

SVC, SVR = "svm.LinearSVC", "svm.LinearSVR"
SNAPML = {"snapml": partial(SnapML, "SupportVectorMachine", SVC, {})}  # two classes, hinge


def objective(result, model, X, y):
    if "hinge" in model.loss:
        excess = 1 - signs(model, y) * model.decision_function(X)
    else:
        excess = abs(model.predict(X) - y) - model.epsilon
    losses = np.maximum(excess, 0) ** (2 if "squared" in model.loss else 1)
    is_l1 = getattr(model, "penalty", "l2") == "l1"
    return model.C * losses.sum() + (abs(model.coef_) if is_l1 else model.coef_**2 / 2).sum()


def fit(name, estimator, data, peers=None, **params):
    peers = {"sklearn tol=0.03": peer(f"sklearn.{estimator}", tol=0.03)} | (peers or {})
    return Case(name, estimator, data, params=params, loss=objective, slack=1e-3, peers=peers)


def tall(size):
    return classification(size(300_000), 50)


CASES = [
    fit("linear_svc_dense", SVC, tall),
    fit("linear_svc_hinge", SVC, tall, SNAPML, loss="hinge", C=0.01),
    fit("linear_svc_hinge_raw_columns", SVC, lambda size: raw_columns(size(20_000)), loss="hinge"),
    fit("linear_svc_small", SVC, lambda size: classification(500, 10), loss="hinge"),
    fit("linear_svc_classes", SVC, lambda size: classification(size(20_000), 30, 10), loss="hinge"),
    fit("linear_svc_wide", SVC, lambda size: classification(size(500), size(5000) * 2)),
    fit("linear_svc_l1", SVC, lambda size: classification(size(100_000), 50), penalty="l1"),
    fit(
        "linear_svc_sparse",
        SVC,
        lambda size: documents(size(200_000), size(100_000), 80),
        SNAPML,
        loss="hinge",
    ),
    fit("linear_svc_news20", SVC, lambda size: news20(size(18_846))),
    fit("linear_svc_fashion_mnist", SVC, lambda size: fashion_mnist(size(3000))),
    fit("linear_svr", SVR, lambda size: regression(size(100_000), 50)),
    fit("linear_svr_wide", SVR, lambda size: regression(size(300), size(600))),
]
