"""What `SVC` and `SVR` share: kernel parameters, the fit, and the fitted attributes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import Tags

from fastml._data.features import as_features
from fastml._data.ingest import is_lazy
from fastml._data.rows import Block, Rows
from fastml._data.samples import as_samples, count_samples, take_samples
from fastml._ext.checks import require_finite
from fastml._iterative import IterativeEstimator
from fastml._jit import JitFunction, JitKernel
from fastml._params import BOOLEAN, NON_NEGATIVE, POSITIVE, VERBOSE, Rule, integer, one_of, real
from fastml._solvers.kernel_svm.decision import Decide, Machine, linear_decider, linear_weights
from fastml._solvers.kernel_svm.dual import Dual, Settings, Solution, solve_dual, warn_unresolved
from fastml._solvers.kernel_svm.kernels import (
    Callback,
    Compiled,
    Formula,
    KernelFunction,
    Precomputed,
    central_point,
)
from fastml._solvers.kernel_svm.units import column_scale, scale_columns
from fastml._solvers.moments import block_moments
from fastml._solvers.progress import Progress
from fastml._typing import Array, Data, Matrix


def _is_callback(kernel: Any) -> bool:
    return callable(kernel) and not isinstance(kernel, JitFunction)


KERNEL_RULES = {
    "C": real(0, ends="(]"),
    "kernel": one_of("linear", "poly", "rbf", "sigmoid", "precomputed")
    | Rule(lambda v: isinstance(v, JitKernel) or _is_callback(v), "a kernel function"),
    "degree": integer(0),
    "gamma": one_of("scale", "auto") | NON_NEGATIVE,
    "coef0": real(),
    "shrinking": BOOLEAN,
    "tol": POSITIVE,
    "cache_size": POSITIVE,
    "verbose": VERBOSE,
    "max_iter": integer(-1),
}


class KernelMachine(IterativeEstimator):
    C: float
    kernel: Any
    degree: int
    gamma: float | str
    coef0: float
    shrinking: bool
    tol: float
    cache_size: float
    max_iter: int

    support_: Array
    support_vectors_: Data
    n_support_: Array
    dual_coef_: Matrix
    intercept_: Array
    _gamma: float
    _centre: Array | None  # subtracted from dense rows before the kernel sees them
    _column_scale: Array | None  # see kernel_svm.units

    @property
    def _accepts_sparse(self) -> bool:  # type: ignore[override]
        return self.kernel != "precomputed"

    @property
    def coef_(self) -> Matrix:
        """The weights of a linear kernel, one row for each pair of classes. Read-only."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        self._check_fitted()
        weights = self._weights(self._vectors(), self._machine())
        (weights.data if sp.issparse(weights) else weights).flags.writeable = False
        return weights

    def _read(self, read: Callable[..., Rows], X: Data, y: Data, weight: Data) -> tuple[Data, Rows]:
        """The samples as the kernel takes them, and the rows that `read` makes."""
        if is_lazy(X) or not _is_callback(self.kernel):
            rows = read(X, y, weight)
            return self._block(rows).X, rows
        X = as_samples(X)
        rows = read(np.zeros((count_samples(X), 1)), y, weight)
        self.n_features_in_ = X.shape[1] if len(getattr(X, "shape", ())) > 1 else 1
        return X, rows

    def _block(self, rows: Rows) -> Block:
        name = type(self).__name__
        return rows.local(f"Fitting {name}", f"Fit it on a sample, or use Linear{name}")

    def _fit_dual(self, samples: Data, block: Block, dual: Dual, X: Data, y: Data) -> None:
        """`block` has the sample weights alone, without those of the classes."""
        self._gamma, self._centre, self._column_scale = 0.0, None, None
        if isinstance(self.kernel, str) and self.kernel != "precomputed":
            self._gamma = self._gamma_for(block)
            self._centre = central_point(self.kernel, samples, dual.rows)
        self.shape_fit_ = getattr(samples, "shape", (count_samples(samples),))

        def solve(progress: Progress) -> Solution:
            solution = self._solve(samples, self._centre, dual, progress)
            if solution.lowered_C and self.kernel == "linear":
                solution = self._solve_rescaled(block, solution.lowered_C / self.C, dual, progress)
            if solution.lowered_C:
                warn_unresolved(f"the fit used C={solution.lowered_C:.3g}")
            self.loss_curve_ = np.array(progress.losses)
            return solution

        def attributes(solution: Solution) -> dict[str, Any]:
            return self._attributes(solution, samples)

        self.__dict__.update(attributes(self._iterate(solve, attributes, X, y)))

    def _solve(self, X: Data, centre: Array | None, dual: Dual, progress: Progress) -> Solution:
        cache_bytes = self.cache_size * 2.0**20
        settings = Settings(self.C, self.tol, self.max_iter, self.shrinking, cache_bytes)
        with self._kernel_function(centre).gram(X, cache_bytes) as gram:
            return solve_dual(gram, dual, settings, progress)

    def _solve_rescaled(
        self, block: Block, share: float, dual: Dual, progress: Progress
    ) -> Solution:
        moments = block_moments(block, "diagonal")
        scale, safe = column_scale(block.X, moments.scatter / moments.weight, share)
        if not safe:
            warn_unresolved("the largest columns were penalised more than C asks")
        self._column_scale = scale
        centre = None if self._centre is None else self._centre * scale
        progress.losses.clear()
        return self._solve(as_features(scale_columns(block.X, scale)), centre, dual, progress)

    def _gamma_for(self, block: Block) -> float:
        """Also checks that X is finite."""
        if self.gamma != "scale" or self.kernel == "linear":
            require_finite(block.X)
            return 1 / self.n_features_in_ if isinstance(self.gamma, str) else float(self.gamma)
        moments = block_moments(block, "diagonal")
        offsets = moments.mean - moments.mean[0]
        if not (offsets.any() or moments.scatter.any()):
            return 1.0
        with np.errstate(over="ignore"):
            offsets -= offsets.sum() / len(offsets)
            total_variance = float((moments.scatter / moments.weight + offsets * offsets).sum())
        if not 1e-307 < total_variance < 1e307:
            raise ValueError('The variance of X is out of range for gamma="scale". Scale X first.')
        return 1 / total_variance

    def _kernel_function(self, centre: Array | None) -> KernelFunction:
        if callable(self.kernel):
            return (Callback if _is_callback(self.kernel) else Compiled)(self.kernel)
        if self.kernel == "precomputed":
            return Precomputed()
        return Formula(str(self.kernel), self._gamma, self.degree, self.coef0, centre)

    def _attributes(self, solution: Solution, X: Data) -> dict[str, Any]:
        support, counts, coef, intercept = solution[:4]
        vectors = np.empty((0, 0)) if self.kernel == "precomputed" else take_samples(X, support)
        if not _is_callback(self.kernel):
            vectors = vectors.astype(np.float64, copy=False)
        if self.kernel == "linear" and self._centre is not None:
            weights = self._weights(vectors, Machine(coef, intercept, counts.tolist()))
            intercept = intercept - weights @ self._centre
        if sp.issparse(vectors) and not callable(self.kernel):
            coef = type(vectors)(coef)
        return {
            "support_": support.astype(np.int32),
            "support_vectors_": vectors,
            "n_support_": counts.astype(np.int32),
            "dual_coef_": coef,
            "intercept_": intercept,
            "fit_status_": int(not solution.converged),
        }

    def _vectors(self) -> Data:
        vectors = self.support_vectors_
        if self.kernel == "precomputed":
            return np.ravel(self.support_)
        if _is_callback(self.kernel):
            return vectors
        vectors = as_features(vectors) if np.shape(vectors)[0] else np.empty(np.shape(vectors))
        if vectors.shape[1:] != (self.n_features_in_,):
            raise ValueError(f"support_vectors_ must have {self.n_features_in_} columns.")
        return vectors

    def _machine(self) -> Machine:
        coef = self.dual_coef_.toarray() if sp.issparse(self.dual_coef_) else self.dual_coef_
        counts = [int(count) for count in np.ravel(self.n_support_)]
        return Machine(np.asarray(coef), np.asarray(self.intercept_), counts)

    def _weights(self, vectors: Matrix, machine: Machine) -> Matrix:
        weights, scale = linear_weights(vectors, machine, self._centre), self._column_scale
        return weights if scale is None else scale_columns(scale_columns(weights, scale), scale)

    def _decider(self) -> Decide:
        machine, vectors = self._machine(), self._vectors()
        if self.kernel == "linear":
            return linear_decider(self._weights(vectors, machine), machine)
        return self._kernel_function(self._centre).decider(vectors, machine)

    def _queries(self, X: Data) -> Data:
        self._check_fitted()
        return as_samples(X) if _is_callback(self.kernel) else self._features(X)

    def _decide(self, X: Data, output: str) -> Array:
        X = self._queries(X)
        return self._cached("decide", self._decider)(X, output)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
