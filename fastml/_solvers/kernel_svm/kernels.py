"""The four ways to give a kernel. Each yields a matrix to train on and a decision function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._data.samples import count_samples, take_samples
from fastml._data.targets import as_floats
from fastml._ext.checks import require_finite
from fastml._ext.products import project
from fastml._ext.svm_expansion import Expansion
from fastml._ext.svm_gram import CallbackGram, Gram, PanelGram
from fastml._ext.svm_kernel import Kernel
from fastml._jit import JitKernel
from fastml._solvers.kernel_svm.decision import Decide, Machine, ScreenedExpansion, in_chunks
from fastml._typing import Array, Data, Matrix

# Sparse rows at least this full, or this short, are faster and hardly larger as dense ones.
DENSE_SHARE, FEW_COLUMNS = 1 / 3, 16
CENTRE_ROWS = 31  # their median is close enough to the mean, and no outlier moves it


class KernelFunction(ABC):
    @abstractmethod
    def gram(self, X: Data, cache_bytes: float) -> AbstractContextManager[Gram]:
        """Lend the kernel matrix of the rows of X."""

    @abstractmethod
    def decider(self, vectors: Data, machine: Machine) -> Decide:
        """The decision function of these support vectors."""


@dataclass
class Formula(KernelFunction):
    """A built-in kernel. `centre`, from `central_point`, is subtracted from dense rows."""

    name: str
    gamma: float
    degree: int
    coef0: float
    centre: Array | None

    @contextmanager
    def gram(self, X: Matrix, cache_bytes: float) -> Iterator[Gram]:
        X = _stored(X)
        yield PanelGram(self._kernel(X), X)

    def decider(self, vectors: Matrix, machine: Machine) -> Decide:
        vectors = _stored(vectors)
        expansion = ScreenedExpansion(self._kernel(vectors), vectors, machine)
        if sp.issparse(vectors):
            return lambda X, output: expansion(X if sp.issparse(X) else sp.csr_array(X), output)
        return expansion

    def _kernel(self, X: Matrix) -> Kernel:
        shift = None if sp.issparse(X) else self.centre
        return Kernel(self.name, X, self.gamma, self.degree, self.coef0, shift)


@dataclass
class Compiled(KernelFunction):
    function: JitKernel

    @contextmanager
    def gram(self, X: Matrix, cache_bytes: float) -> Iterator[Gram]:
        require_finite(X)
        X = _stored(X)
        with self.function.running(X.shape[1]) as compiled:
            yield PanelGram(Kernel("compiled", X, function=compiled), X)

    def decider(self, vectors: Matrix, machine: Machine) -> Decide:
        def decide(X: Matrix, output: str) -> Array:
            with self.function.running(vectors.shape[1]) as compiled:
                kernel = Kernel("compiled", vectors, function=compiled)
                return Expansion(kernel, vectors, machine).decide(X, output)

        return decide


@dataclass
class Precomputed(KernelFunction):
    """X holds the kernel's values against the training rows, so vectors are column numbers."""

    @contextmanager
    def gram(self, X: Array, cache_bytes: float) -> Iterator[Gram]:
        require_finite(X)
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed kernel must be a square matrix; got {X.shape}.")
        X = X.T if X.flags.f_contiguous else X  # it is symmetric, and is read along its rows
        yield PanelGram(Kernel("precomputed", X), X)

    def decider(self, vectors: Array, machine: Machine) -> Decide:
        def decide(X: Array, output: str) -> Array:
            require_finite(X)
            return Expansion(Kernel("precomputed", X), vectors, machine).decide(X, output)

        return decide


@dataclass
class Callback(KernelFunction):
    """``function(A, B)`` gives the matrix between two sets of samples, which may be anything."""

    function: Callable[[Any, Any], Any]

    def gram(self, X: Data, cache_bytes: float) -> AbstractContextManager[Gram]:
        n_rows = count_samples(X)
        if 16 * n_rows**2 <= cache_bytes:  # half of the budget is left to the solver
            return Precomputed().gram(self._between(X, X), cache_bytes)
        return self._in_blocks(X)

    def decider(self, vectors: Data, machine: Machine) -> Decide:
        n_vectors = count_samples(vectors)
        given = Precomputed().decider(np.arange(n_vectors), machine)

        def decide(X: Data, output: str) -> Array:
            values = self._between(X, vectors) if n_vectors else np.zeros((count_samples(X), 1))
            return given(values, output)

        return in_chunks(decide, n_vectors)

    @contextmanager
    def _in_blocks(self, X: Data) -> Iterator[Gram]:
        def entries(rows: Array, columns: Array) -> Array:
            return self._between(take_samples(X, rows), take_samples(X, columns))

        yield CallbackGram(entries, count_samples(X))

    def _between(self, A: Data, B: Data) -> Array:
        values = self.function(A, B)
        values = as_floats(values.toarray() if sp.issparse(values) else values, "the kernel")
        shape = count_samples(A), count_samples(B)
        if values.shape != shape:
            raise ValueError(
                f"The kernel must return a matrix of shape {shape}, but gave {values.shape}. "
                "For a function of two single rows, use @fastml.jit_kernel."
            )
        return values


def central_point(kernel: str, X: Matrix, rows: Array) -> Array | None:
    """A point among these rows, if shifting to it changes only the intercept and the rounding."""
    if kernel not in ("rbf", "linear") or _stays_sparse(X):
        return None
    sample = X[rows[:: -(-len(rows) // CENTRE_ROWS)]]
    sample = np.sort(sample.toarray() if sp.issparse(sample) else sample, axis=0)
    return sample[len(sample) // 2].astype(np.float64)


def quadratic_form(K: Array, support: Array, coef: Array) -> float:
    """coef @ K[support][:, support] @ coef, without a copy of that block."""
    spread = np.zeros((1, len(K)))
    spread[0, support] = coef
    return float((project(K, spread)[support, 0] * coef).sum())


def _stays_sparse(X: Matrix) -> bool:
    return sp.issparse(X) and X.shape[1] > FEW_COLUMNS and X.nnz <= DENSE_SHARE * np.prod(X.shape)


def _stored(X: Matrix) -> Matrix:
    """X in the storage where scattered rows are fastest to read."""
    if not sp.issparse(X):
        return np.ascontiguousarray(X)
    return X if _stays_sparse(X) else X.toarray()
