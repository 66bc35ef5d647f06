"""Decision values of the training rows, from models that were fitted without them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastml._data.samples import take_samples
from fastml._params import seed_from
from fastml._solvers.kernel_svm.decision import CHUNK_VALUES, Decide, pairs_of_classes
from fastml._solvers.kernel_svm.dual import Dual
from fastml._typing import Array, Data

N_FOLDS = 5
N_ANCHORS = 8  # rows of each class, on which the models are compared
FAR = 3.0  # margins: in a mean, no value counts as further out


class HeldOut:
    """`values` has a column for each of the dual's rows, and is laid out like ``dual_coef_``.

    Each is positive for its pair's first class. The intercept of a model with a small C jumps with
    every row that is left out, so each fold's values are shifted until they agree, on average over
    a few anchor rows, with those of `decide`: the model of all rows. Each pair's `centre` and
    `spread` describe that model's values there. Classes without rows in the dual are left out.
    """

    def __init__(
        self, model: Any, decide: Decide, X: Data, y: Array, weight: Array | None, dual: Dual
    ) -> None:
        """`model` is refitted for each fold."""
        self._rows, self.starts = dual.rows, np.unique(dual.starts)
        sizes, has_rows = np.diff(self.starts), np.diff(dual.starts) > 0
        self._codes = np.repeat(np.arange(len(sizes)), sizes)
        self.pairs = pairs_of_classes(len(sizes))
        self._kept = np.flatnonzero(np.outer(has_rows, has_rows)[np.triu_indices(len(has_rows), 1)])
        self._n_classes = len(has_rows)
        rank = np.arange(len(self._rows)) - self.starts[self._codes]
        self._anchors = np.flatnonzero(rank % -(-sizes // N_ANCHORS)[self._codes] == 0)

        marks = self._marks(lambda rows: decide(take_samples(X, rows), "pairs"))
        self.centre = self._pair_means(marks)
        offsets = marks - self.centre[self.pairs[self._codes[self._anchors]]]
        self.spread = np.sqrt(self._pair_means(offsets * offsets))

        def samples(train: Array, rows: Array) -> Data:
            is_matrix = model.kernel == "precomputed"
            return X[np.ix_(rows, train)] if is_matrix else take_samples(X, rows)

        def refitted(train: Array, rows: Array) -> Array:
            return model.decision_function(samples(train, rows))

        folds = deal_folds(self._codes, seed_from(model.random_state))
        has_company = sizes[self._codes] > 1  # a class's only row must stay, to be learnt
        self.values = np.empty((len(sizes) - 1, len(folds)))
        for fold in range(min(N_FOLDS, len(folds))):
            held = np.flatnonzero(folds == fold)
            train = np.delete(np.arange(len(y)), self._rows[held[has_company[held]]])
            model.fit(samples(train, train), y[train], None if weight is None else weight[train])
            score = partial(refitted, train)
            shift = self.centre - self._pair_means(self._marks(score))
            self.values[:, held] = (self._own(score, held) + shift[self.pairs[self._codes[held]]]).T

    def _own(self, score: Callable[[Array], Array], picks: Array) -> Array:
        """Each picked row's values in the pairs that its class is part of."""
        step = max(CHUNK_VALUES // self._n_classes**2, 1)
        own = np.empty((len(picks), len(self.pairs) - 1))
        for start in range(0, len(picks), step):
            chunk = picks[start : start + step]
            scores = score(self._rows[chunk]).reshape(len(chunk), -1)
            lines = np.arange(len(chunk))[:, None]
            own[start : start + step] = scores[lines, self._kept[self.pairs[self._codes[chunk]]]]
        return -own if self._n_classes == 2 else own

    def _marks(self, score: Callable[[Array], Array]) -> Array:
        return self._own(score, self._anchors).clip(-FAR, FAR)

    def _pair_means(self, marks: Array) -> Array:
        """Over the anchors, with equal weight on a pair's two classes."""
        codes = self._codes[self._anchors]
        shares = 0.5 / np.bincount(codes)[codes, None]
        return np.bincount(self.pairs[codes].ravel(), (marks * shares).ravel())


def deal_folds(codes: Array, seed: int) -> Array:
    """A fold for each of the sorted class codes, so that each class is spread evenly."""
    order = np.lexsort([np.random.default_rng(seed).random(len(codes)), codes])
    return order % N_FOLDS
