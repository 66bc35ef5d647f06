"""Stochastic gradient descent. The shuffle alone moves a fit's objective by several per cent."""

import numpy as np

from benchmarks.case import Case, classification, documents, regression
from benchmarks.real_data import news20

CLASSIFIER, REGRESSOR = "linear_model.SGDClassifier", "linear_model.SGDRegressor"
TEN_EPOCHS = {"max_iter": 10, "tol": None}


def signs(model, y):
    """Targets of -1 and 1, shaped like the decision function."""
    classes = model.classes_
    return np.where(y == classes[1] if len(classes) == 2 else y[:, None] == classes, 1, -1)


def objective(result, model, X, y):
    if model.loss == "squared_error":
        losses = (model.predict(X) - y) ** 2 / 2
    else:
        margins = signs(model, y) * model.decision_function(X)
        losses = np.maximum(0, 1 - margins) if model.loss == "hinge" else np.logaddexp(0, -margins)
    penalty = abs(model.coef_) if model.penalty == "l1" else model.coef_**2 / 2
    return losses.sum() / len(y) + model.alpha * penalty.sum()


def fit(name, estimator, data, method="fit", **params):
    return Case(name, estimator, data, method, {"random_state": 0} | params, objective, slack=0.15)


CASES = [
    fit("sgd_hinge", CLASSIFIER, lambda size: classification(size(500_000), 50), **TEN_EPOCHS),
    fit("sgd_default", CLASSIFIER, lambda size: classification(size(50_000), 20)),
    fit("sgd_small", CLASSIFIER, lambda size: classification(300, 40)),
    fit(
        "sgd_classes",
        CLASSIFIER,
        lambda size: classification(size(20_000), 50, 10),
        loss="log_loss",
    ),
    fit("sgd_l1", CLASSIFIER, lambda size: classification(size(50_000), 50), penalty="l1"),
    fit("sgd_sparse", CLASSIFIER, lambda size: documents(50_000, size(100_000), 80), **TEN_EPOCHS),
    fit("sgd_news20", CLASSIFIER, lambda size: news20(max(size(18_846), 2000))),
    fit("sgd_regressor", REGRESSOR, lambda size: regression(size(200_000), 50)),
    fit(
        "sgd_partial_fit",
        REGRESSOR,
        lambda size: regression(1000, 20),
        "partial_fit",
        shuffle=False,
    ),
]
