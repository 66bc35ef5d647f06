"""Probabilities from decision values: a sigmoid for each class, fitted on held-out rows."""

from typing import Any

import numpy as np
from scipy.special import log_expit, log_softmax

from fastml._data.samples import take_samples
from fastml._params import seed_from
from fastml._typing import Array, Data

N_FOLDS = 5


def fit_sigmoids(model: Any, X: Data, y: Array, weight: Array | None) -> tuple[Array, Array]:
    """Platt's A and B for each column of the one-vs-rest decision function of `model`."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.model_selection import StratifiedKFold

    if weight is not None:
        kept = np.flatnonzero(weight)
        X, y, weight = take_samples(X, kept), y[kept], weight[kept]
        X = X[:, kept] if model.kernel == "precomputed" else X
    n_folds = min(N_FOLDS, np.bincount(y).min())
    if n_folds > 1:
        seed = seed_from(model.random_state) % 2**32
        folds = list(StratifiedKFold(n_folds, shuffle=True, random_state=seed).split(y, y))
    else:  # holding out a class's only row would leave nothing to learn it from
        folds = [(np.arange(len(y)), np.arange(len(y)))]
    calibration = CalibratedClassifierCV(model, method="sigmoid", cv=folds, ensemble=False)
    sigmoids = calibration.fit(X, y, sample_weight=weight).calibrated_classifiers_[0].calibrators
    return np.array([s.a_ for s in sigmoids]), np.array([s.b_ for s in sigmoids])


def log_probabilities(scores: Array, A: Array, B: Array) -> Array:
    """Of each class, from scores of shape (n, n_classes), or (n, 1) for two classes."""
    if not np.shape(A) == np.shape(B) == scores.shape[1:]:
        raise ValueError(f"probA_ and probB_ must have shape {scores.shape[1:]}.")
    logits = -(scores * A + B)
    if scores.shape[1] == 1:
        return log_expit(np.hstack([-logits, logits]))
    return log_softmax(log_expit(logits), axis=1)
