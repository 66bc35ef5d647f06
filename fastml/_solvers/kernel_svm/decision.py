"""The decision function of a fitted SVM.

A `Decide` takes rows and the name of an output of `fastml._ext.svm_expansion.tally`.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from fastml._data.samples import count_samples, take_samples
from fastml._ext.checks import require_finite
from fastml._ext.products import back_project, project
from fastml._ext.svm_expansion import Expansion, tally
from fastml._ext.svm_kernel import Kernel
from fastml._typing import Array, Data, Matrix

Decide: TypeAlias = Callable[[Data, str], Array]

CHUNK_VALUES = 1 << 21  # in the temporary that one chunk of rows needs
MIN_SCREENED_ROWS = 128  # fewer do not repay a second copy of the support vectors
PROBED_ROWS, MOST_UNSURE = 60, 0.4  # with more in doubt, float32 saves no time
MAX_DENSE_WEIGHTS = 1 << 22  # larger sparse weights stay sparse


class Machine(NamedTuple):
    coef: Array  # (classes - 1, support vectors), in libsvm's layout
    intercept: Array  # (pairs,)
    counts: list[int]  # support vectors in each class; a regression has one class

    @property
    def n_classes(self) -> int:
        return max(len(self.counts), 2)

    def check(self, n_vectors: int) -> None:
        k = self.n_classes
        shapes = np.shape(self.coef), np.shape(self.intercept), sum(self.counts)
        if shapes != ((k - 1, n_vectors), (k * (k - 1) // 2,), n_vectors) or min(self.counts) < 0:
            raise ValueError(
                f"The fitted attributes do not match: {n_vectors} support vectors, counts of "
                f"{self.counts}, coefficients of shape {shapes[0]}, intercepts of {shapes[1]}."
            )


class ScreenedExpansion:
    """Finds winners in float32, and in float64 again for the rows that its error could change."""

    def __init__(self, kernel: Kernel, vectors: Matrix, machine: Machine) -> None:
        self._parts = kernel, vectors, machine
        self._screens: bool | None = None  # until the first large batch has shown it

    @cached_property
    def _exact(self) -> Expansion:
        return Expansion(*self._parts)

    @cached_property
    def _rough(self) -> Expansion:
        return Expansion(*self._parts, single=True)

    def __call__(self, X: Matrix, output: str) -> Array:
        is_batch = output == "winner" and X.shape[0] >= MIN_SCREENED_ROWS
        if is_batch and self._screens is None:
            probe = X[:: X.shape[0] // PROBED_ROWS]
            self._screens = bool(np.mean(self._rough.decide(probe, output) < 0) < MOST_UNSURE)
        if not (is_batch and self._screens):
            return self._exact.decide(X, output)
        winners = self._rough.decide(X, output)
        unsure = np.flatnonzero(winners < 0)
        step = max(CHUNK_VALUES // X.shape[1], MIN_SCREENED_ROWS)
        for start in range(0, len(unsure), step):
            picks = unsure[start : start + step]
            winners[picks] = self._exact.decide(X[picks], output)
        return winners


def linear_weights(vectors: Matrix, machine: Machine, centre: Array | None) -> Matrix:
    """Each pair's Σ coef · vector, of shape (pairs, features); sparse where the vectors are.

    A pair's coefficients add up to zero, so subtracting `centre` only avoids cancellation.
    """
    machine.check(vectors.shape[0])
    k = machine.n_classes
    if sp.issparse(vectors):
        if centre is None:
            return _coef_by_pair(machine) @ sp.csr_array(vectors)
        return sp.csr_array(linear_weights(vectors.toarray(), machine, centre))
    weights = np.zeros((k * (k - 1) // 2, vectors.shape[1]))
    for pairs, count, end in zip(pairs_of_classes(k), machine.counts, np.cumsum(machine.counts)):
        if count:
            own = slice(end - count, end)
            weights[pairs] += back_project(vectors[own], machine.coef[:, own].T, centre)
    return weights


def linear_decider(weights: Matrix, machine: Machine) -> Decide:
    if sp.issparse(weights) and np.prod(weights.shape) <= MAX_DENSE_WEIGHTS:
        weights = weights.toarray(order="F")
    columns = weights.T.tocsr() if sp.issparse(weights) else None

    def decide(X: Matrix, output: str) -> Array:
        if columns is None:
            pairs = project(X, weights, machine.intercept)
        else:
            require_finite(X)
            pairs = (sp.csr_array(X) @ columns).toarray() + machine.intercept
        return pairs if output == "pairs" else tally(pairs, machine.n_classes, output)

    return in_chunks(decide, weights.shape[0])


def in_chunks(decide: Decide, values_per_row: int) -> Decide:
    step = max(CHUNK_VALUES // max(values_per_row, 1), 1)

    def decide_chunks(X: Data, output: str) -> Array:
        n_rows = count_samples(X)
        if n_rows <= step:
            return decide(X, output)
        chunks = (take_samples(X, slice(start, start + step)) for start in range(0, n_rows, step))
        return np.concatenate([decide(chunk, output) for chunk in chunks])

    return decide_chunks


def pairs_of_classes(n_classes: int) -> Array:
    """[c, line]: the pair that a line of the coefficients belongs to, among class c's vectors."""
    table = np.empty((n_classes, n_classes - 1), np.intp)
    for pair, (first, second) in enumerate(combinations(range(n_classes), 2)):
        table[first, second - 1] = table[second, first] = pair
    return table


def _coef_by_pair(machine: Machine) -> Matrix:
    k, n_vectors = machine.n_classes, machine.coef.shape[1]
    pairs = np.repeat(pairs_of_classes(k)[: len(machine.counts)], machine.counts, axis=0)
    starts = np.arange(n_vectors + 1) * (k - 1)
    shape = k * (k - 1) // 2, n_vectors
    return sp.csc_array((machine.coef.T.ravel(), pairs.ravel(), starts), shape=shape).tocsr()
