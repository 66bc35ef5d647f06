"""Naive Bayes on counts and categories."""

import numpy as np

from benchmarks.case import Case, classification, documents


def text(size):
    return documents(size(200_000), size(100_000), 80)


def short_texts(size):
    return documents(size(1_000_000), size(20_000), 12, n_classes=5)


def levels(size):
    X, y = classification(size(1_000_000), 20, n_classes=5)
    return np.floor(np.clip(X + 1, 0, 4)), y


def error_rate(_, model, X, y):
    return np.mean(model.predict(X) != y)


def cases(name, estimator, fitted_on, queried_on):
    path = f"naive_bayes.{estimator}"
    for kind, data in fitted_on.items():
        yield Case(f"nb_{name}_{kind}", path, data, loss=error_rate)
    for method in ("predict", "predict_proba"):
        yield Case(f"nb_{name}_{method}", path, queried_on, method)
        yield Case(f"nb_{name}_{method}_one_row", path, queried_on, method, n_queries=1)


BOTH = {"sparse": text, "dense": levels}
CASES = [
    *cases("bernoulli", "BernoulliNB", BOTH, short_texts),
    *cases("multinomial", "MultinomialNB", BOTH, short_texts),
    *cases("complement", "ComplementNB", {"sparse": text}, short_texts),
    *cases("categorical", "CategoricalNB", {"dense": levels}, levels),
]
