"""Search under distances that are given, or that only a function of two rows can tell."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._ext.checks import require_finite
from fastml._ext.neighbor_scan import CompiledScan, Precomputed
from fastml._jit import JitMetric
from fastml._solvers.neighbors.questions import Answer, Question
from fastml._typing import Matrix

BLOCK_VALUES = 2**20  # distances held at once
BOOLEAN_METRICS = ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def require_distances(X: Matrix) -> None:
    require_finite(X)
    if (X.data if sp.issparse(X) else X).min(initial=0) < 0:
        raise ValueError("Negative values in data passed as precomputed distances.")


class PrecomputedSearch:
    """Each query holds its distance to every row; a sparse one, to the rows that it stores."""

    def __init__(self, n_rows: int) -> None:
        self._route = Precomputed(n_rows)

    def answer(self, question: Question, Q: Matrix) -> Answer:
        require_distances(Q)
        return question.put_to(self._route, Q)


class CompiledSearch:
    def __init__(self, X: Matrix, metric: JitMetric) -> None:
        self._X, self._metric = X, metric

    def answer(self, question: Question, Q: Matrix) -> Answer:
        require_finite(Q)
        with self._metric.running(Q.shape[1]) as compiled:
            return question.put_to(CompiledScan(self._X, compiled), Q)


class PairwiseSearch:
    """Any metric of ``sklearn.metrics.pairwise_distances``, on a few queries at a time."""

    def __init__(self, X: Matrix, metric: str | Callable[..., Any], params: dict[str, Any]) -> None:
        dtype = bool if metric in BOOLEAN_METRICS else np.float64
        self._X, self._metric, self._params = X.astype(dtype, copy=False), metric, params
        self._route = Precomputed(X.shape[0])

    def answer(self, question: Question, Q: Matrix) -> Answer:
        from sklearn.metrics import pairwise_distances  # slow to import, and seldom needed

        require_finite(Q, allow_nan=self._metric == "nan_euclidean")
        step = max(1, BLOCK_VALUES // self._X.shape[0])
        answers = []
        for start in range(0, Q.shape[0], step):
            queries = slice(start, start + step)
            block = Q[queries].astype(self._X.dtype)
            if sp.issparse(block) and not sp.issparse(self._X):
                block = block.toarray()
            distances = pairwise_distances(block, self._X, self._metric, **self._params)
            undefined = np.isnan(distances)
            if callable(self._metric) and undefined.any():
                raise ValueError(f"The metric {self._metric!r} returned NaN.")
            distances[undefined] = np.inf
            answers.append(question.about(queries).put_to(self._route, distances))
        return question.join(answers)
