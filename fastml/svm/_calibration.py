"""Probabilities from decision values: a sigmoid for each pair of classes, from held-out rows."""

from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import log_expit

from fastml._data.samples import take_samples
from fastml._ext.svm_probability import couple, fit_sigmoid
from fastml._params import seed_from
from fastml._solvers.kernel_svm.decision import CHUNK_VALUES, pairs_of_classes
from fastml._solvers.kernel_svm.dual import Dual
from fastml._typing import Array, Data

N_FOLDS = 5


def fit_sigmoids(
    model: Any, X: Data, y: Array, weight: Array | None, dual: Dual
) -> tuple[Array, Array]:
    """Platt's A and B for each pair. `model` is refitted, and `dual` lists the rows that count."""
    values = _held_out_values(model, X, y, weight, dual)
    weight = np.ones(len(dual.rows)) if weight is None else weight[dual.rows]
    spans = [slice(start, end) for start, end in zip(dual.starts, dual.starts[1:])]
    sigmoids = [
        fit_sigmoid(
            np.concatenate([values[b - 1, first], values[a, second]]),
            np.concatenate([weight[first], weight[second]]),
            first.stop - first.start,
        )
        for (a, first), (b, second) in combinations(enumerate(spans), 2)
    ]
    A, B = np.array(sigmoids).T.copy()
    return A, B


def deal_folds(codes: Array, seed: int) -> Array:
    """A fold for each of the sorted class codes, so that each class is spread evenly."""
    order = np.lexsort([np.random.default_rng(seed).random(len(codes)), codes])
    return order % N_FOLDS


def _held_out_values(model: Any, X: Data, y: Array, weight: Array | None, dual: Dual) -> Array:
    """For each of the dual's rows, against each other class: laid out like ``dual_coef_``."""
    codes, n_classes = y[dual.rows], len(dual.starts) - 1
    folds, pairs = deal_folds(codes, seed_from(model.random_state)), pairs_of_classes(n_classes)
    has_company = np.diff(dual.starts)[codes] > 1  # a class's only row must stay, to be learnt
    values, step = np.empty((n_classes - 1, len(codes))), max(CHUNK_VALUES // pairs.size, 1)

    def samples(rows: Array) -> Data:
        return X[np.ix_(rows, train)] if model.kernel == "precomputed" else take_samples(X, rows)

    for fold in range(min(N_FOLDS, len(codes))):
        held = np.flatnonzero(folds == fold)
        train = np.delete(np.arange(len(y)), dual.rows[held[has_company[held]]])
        model.fit(samples(train), y[train], None if weight is None else weight[train])
        for start in range(0, len(held), step):
            picks = held[start : start + step]
            scores = model.decision_function(samples(dual.rows[picks]))
            scores = -scores[:, None] if n_classes == 2 else scores
            values[:, picks] = np.take_along_axis(scores, pairs[codes[picks]], axis=1).T
    return values


def log_probabilities(scores: Array, A: Array, B: Array, n_classes: int) -> Array:
    """Of each class, from each pair's decision value."""
    if not np.shape(A) == np.shape(B) == scores.shape[1:]:
        raise ValueError(f"probA_ and probB_ must have shape {scores.shape[1:]}.")
    if n_classes == 2:  # the value is then positive for the second class
        logits = scores * A - B
        return log_expit(np.hstack([logits, -logits]))
    return np.log(couple(np.ascontiguousarray(-(scores * A + B)), n_classes))
