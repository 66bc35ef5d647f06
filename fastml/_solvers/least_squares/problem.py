"""The choice of a route. Each fast one checks its own conditioning, and may hand over."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._data.sparse import densified, narrowed
from fastml._solvers.blas import factor_threads, serial_blas
from fastml._solvers.least_squares.columns import EPS, Columns, Solution, about_centre
from fastml._solvers.least_squares.dual import RowGram, form_row_gram, solve_dual
from fastml._solvers.least_squares.factored import solve_factored
from fastml._solvers.least_squares.iterative import ImplicitEquations
from fastml._solvers.least_squares.non_negative import solve_non_negative
from fastml._solvers.least_squares.normal import (
    Gram,
    factor_from_gram,
    form_gram,
    solve_normal,
    squares_are_safe,
)
from fastml._solvers.loss_sums import count_stored
from fastml._solvers.moments import fits_single, moments
from fastml._solvers.progress import Progress
from fastml._solvers.qr import QRFactor, qr_factor
from fastml._typing import Array

# Limits on a dense factorisation's multiply-adds.
TINY_WORK = 1e6  # QR, whose factor a stream can always continue, costs next to nothing
SMALL_WORK = 3e7  # sparse X may as well be dense
SPARSE_QR_WORK = 5e9  # sparse X is still worth QR's certainty, where Cholesky has failed
CHOLESKY_PER_VALUE = 2000  # features³ for each stored value, at which iterating costs the same

SINGLE_SIZE = 400  # of a Gram matrix, for each target; from here, float32 repays refinement
CHEAP_FACTOR_FEATURES = 128  # up to here, a ridge fit keeps a factor so that a stream may follow
ACTIVE_SET_FEATURES = 300  # beyond this, a penalised non-negative fit iterates
TARGET_BATCH = 128  # or as many as the features: the products among targets are wasted work
FEW_PER_COLUMN = 10  # stored values, below which the columns take much of an iteration
MOSTLY_USED = 0.6  # with a smaller share of columns in use, a copy without the others pays
LARGEST_TRACE = 1e300  # of the rows' products, with room to add a few of them

DEFAULT_RESIDUAL, DEFAULT_MAX_ITER = 1e-8, 20_000


Value = TypeVar("Value")


class _Summary(Generic[Value]):
    """A cached property. Python 3.11's own takes one lock for all instances, and so all fits."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute

    def __get__(self, problem: Any, owner: type) -> Value:
        value = problem.__dict__[self.compute.__name__] = self.compute(problem)
        return value


class LeastSquares:
    """One data set, which keeps its summaries so that many penalties share the same passes.

    If it is `resumable`, a ridge solution comes with a factor for a stream, where that is cheap.
    """

    def __init__(self, rows: Rows, n_targets: int, centred: bool, resumable: bool = False) -> None:
        n, d = rows.n_rows, rows.n_features
        self.work = n * (d + n_targets) * min(n, d + n_targets)
        if rows.is_sparse and self.work <= SMALL_WORK:
            rows = rows.derive(densified)
        self.rows, self.n_targets, self.centred = rows, n_targets, centred
        self.is_wide, self.resumable = n <= d, resumable

    @property
    def factor_is_the_data(self) -> bool:
        """Whether a QR factor would be no summary: neither worth keeping, nor fit to travel."""
        return self.is_wide and self.work > TINY_WORK

    def solve(
        self,
        alpha: Array,
        positive: bool = False,
        tol: float = DEFAULT_RESIDUAL,
        max_iter: int = DEFAULT_MAX_ITER,
        progress: Progress | None = None,
    ) -> Solution:
        """`alpha` has one entry for each target. `tol` and `max_iter` bound iterative routes."""
        options = positive, tol, max_iter, progress or Progress()
        if groups := self.target_batches():
            return _joined([self.batch(g).solve(alpha[g], *options) for g in groups], groups)
        values, groups = _group_by_value(alpha)
        with factor_threads(min(self.rows.n_rows, self.rows.n_features)):
            if len(values) == 1:
                return self._solve(values[0], *options)
            parts = [_Part(self, g)._solve(value, *options) for value, g in zip(values, groups)]
            return _joined(parts, groups)

    def target_batches(self) -> list[Array]:
        """Groups of targets to treat as problems of their own, if there are too many for one."""
        size = max(TARGET_BATCH, self.rows.n_features)
        if self.n_targets <= size or self.is_wide:
            return []
        return np.array_split(np.arange(self.n_targets), -(-self.n_targets // size))

    def batch(self, targets: Array) -> "LeastSquares":
        return LeastSquares(self.rows.derive(_with_targets, targets), len(targets), self.centred)

    def _solve(
        self, alpha: float, positive: bool, tol: float, max_iter: int, progress: Progress
    ) -> Solution:
        solution = None
        if self.rows.in_memory or not self.factor_is_the_data:
            solution = self._solve_non_negative(alpha) if positive else self._solve_directly(alpha)
        if solution is not None:
            return solution.without_factor() if self.factor_is_the_data else solution
        used, narrow = self.narrowed or (np.ones(self.rows.n_features, bool), self)
        if narrow.columns is None:
            self.rows.require_finite()
            raise ValueError("The data's values are too large or small to square. Rescale them.")
        with serial_blas:
            equations = ImplicitEquations(narrow.rows, narrow.columns, used, alpha, tol, max_iter)
            return equations.solve_non_negative(progress) if positive else equations.solve(progress)

    def _solve_directly(self, alpha: float) -> Solution | None:
        rows, resolution = self.rows, resolution_of(self.rows.dtype, alpha)
        if self._gram_comes_first(alpha):
            if rows.is_sparse and not self._sparse_gram_pays():
                return None
            route = self._solve_wide if self.is_wide else self._solve_tall
            with serial_blas:  # the kernels do all that is large
                solution = route(alpha, resolution)
            if solution is not None:
                keeps_rows = self.resumable and self.is_wide and not self.factor_is_the_data
                return solution.with_factor(self.qr) if keeps_rows else solution
            if rows.is_sparse and self.work > SPARSE_QR_WORK and self.cheap_factor is None:
                return None
        return solve_factored(self.factor, self.columns_of(self.factor), alpha, resolution, rows)

    def _gram_comes_first(self, alpha: float) -> bool:
        if self.work > TINY_WORK:
            return True
        if self.is_wide:  # QR's search for dependencies is dear, and the factor is only the rows
            return self.work > TINY_WORK / 10 and self.rows.in_memory and self._is_flat(alpha)
        return bool(alpha) and not self.resumable

    def _is_flat(self, alpha: float) -> bool:
        """Whether the columns are so many that the rows are unlikely to depend on each other."""
        d = self.rows.n_features
        if not alpha and self.columns is not None:
            d = int(np.count_nonzero(self.columns.norms[:d]))
        return d >= 2 * self.rows.n_rows

    def _solve_tall(self, alpha: float, resolution: float) -> Solution | None:
        rows, solution = self.rows, None
        if self._single_pays(alpha):
            solution = self.single_gram and solve_normal(rows, self.single_gram, alpha, resolution)
        if solution is not None or self.gram is None:
            return solution
        solution = solve_normal(rows, self.gram, alpha, resolution)
        if solution and alpha and self.resumable and rows.n_features <= CHEAP_FACTOR_FEATURES:
            return solution._replace(factor=factor_from_gram(self.gram, None))
        return solution

    def _solve_wide(self, alpha: float, resolution: float) -> Solution | None:
        if (columns := self.columns) is None:
            return None
        solution = None
        if self._single_pays(alpha) and (gram := self.single_row_gram):
            solution = solve_dual(self.block, gram, columns, alpha, resolution)
        if solution is not None or self.row_gram is None:
            return solution
        return solve_dual(self.block, self.row_gram, columns, alpha, resolution)

    def _single_pays(self, alpha: float) -> bool:
        size = min(self.rows.n_rows, self.rows.n_features)
        return bool(alpha) and not self.rows.is_sparse and size >= SINGLE_SIZE * self.n_targets

    def _solve_non_negative(self, alpha: float) -> Solution | None:
        if self.rows.is_sparse and (self.work > SPARSE_QR_WORK or not self._sparse_gram_pays()):
            return None
        if alpha and self.rows.n_features > max(ACTIVE_SET_FEATURES, self.rows.n_rows):
            return None
        return solve_non_negative(self.factor, self.columns_of(self.factor), alpha)

    def _sparse_gram_pays(self) -> bool:
        n_stored = count_stored(self.rows)
        return not self.is_wide and self.rows.n_features**3 <= CHOLESKY_PER_VALUE * n_stored

    def columns_of(self, factor: QRFactor) -> Columns:
        return Columns.of_factor(factor, self.rows.n_features, self.centred)

    @property
    def block(self) -> Block:
        return self.rows.local("This fit", "Use Ridge at a few alphas")

    @property
    def factor(self) -> QRFactor:
        """An accurate factor of [X, y], by the cheapest means."""
        is_large_and_tall = self.work > TINY_WORK and not self.is_wide
        return (is_large_and_tall and self.cheap_factor) or self.qr

    @_Summary
    def narrowed(self) -> "tuple[Array, LeastSquares] | None":
        """Where many sparse columns are empty, as after hashing: the others, and their problem."""
        rows = self.rows
        if not (rows.is_sparse and 0 < count_stored(rows) < FEW_PER_COLUMN * rows.n_features):
            return None
        used = rows.reduce(_used_columns)
        if np.count_nonzero(used) > MOSTLY_USED * len(used):
            return None
        rows = rows.derive(_with_features, np.flatnonzero(used))
        return used, LeastSquares(rows, self.n_targets, self.centred)

    @_Summary
    def cheap_factor(self) -> QRFactor | None:
        return self.gram and factor_from_gram(self.gram, self.rows)

    @_Summary
    def qr(self) -> QRFactor:
        return about_centre(qr_factor(self.rows), self.centred)

    @_Summary
    def gram(self) -> Gram | None:
        return form_gram(self.rows, self.centred, single=False)

    @_Summary
    def single_gram(self) -> Gram | None:
        return self.__dict__.get("gram") or form_gram(self.rows, self.centred, single=True)

    @_Summary
    def columns(self) -> Columns | None:
        """None where the values cannot be squared."""
        try:
            summary = moments(self.rows, "diagonal", targets=True)
        except ValueError:
            return None
        columns = Columns.of_moments(summary, self.rows.n_features, self.centred)
        return columns if squares_are_safe(columns) else None

    @_Summary
    def row_gram(self) -> RowGram | None:
        if self.columns is None:
            return None
        with np.errstate(over="ignore"):
            trace = np.square(self.columns.norms).sum()
        return form_row_gram(self.block, self.columns) if trace < LARGEST_TRACE else None

    @_Summary
    def single_row_gram(self) -> RowGram | None:
        """None where the float64 one is at hand, or needed."""
        if "row_gram" in self.__dict__ or self.columns is None:
            return None
        with np.errstate(over="ignore"):
            in_range = fits_single(np.square(self.columns.norms[: self.rows.n_features]))
        usable = in_range and not self.rows.is_weighted  # weights are applied to the products
        return form_row_gram(self.block, self.columns, single=True) if usable else None


class _Part(LeastSquares):
    """Some of a problem's targets, with summaries cut from those of the whole."""

    def __init__(self, whole: LeastSquares, targets: Array) -> None:
        d = whole.rows.n_features
        super().__init__(whole.rows.derive(_with_targets, targets), len(targets), whole.centred)
        self.whole, self.work, self.keep = whole, whole.work, np.r_[:d, d + targets]

    @_Summary
    def qr(self) -> QRFactor:
        return self.whole.qr.take(self.keep)

    @_Summary
    def gram(self) -> Gram | None:
        return self.whole.gram and self.whole.gram.take(self.keep)

    @_Summary
    def single_gram(self) -> Gram | None:
        return self.gram

    @_Summary
    def columns(self) -> Columns | None:
        return self.whole.columns and self.whole.columns.take(self.keep)

    @_Summary
    def row_gram(self) -> RowGram | None:
        return self.whole.row_gram

    @_Summary
    def single_row_gram(self) -> RowGram | None:
        return None


def solve_stream(
    factor: QRFactor, centred: bool, alpha: Array, positive: bool, dtype: np.dtype
) -> Solution:
    """The solution for rows of which only the factor is left."""
    d, parts = len(factor.shift) - len(alpha), []
    values, groups = _group_by_value(alpha)
    with factor_threads(len(factor.R)):
        for value, group in zip(values, groups):
            part = factor if len(values) == 1 else factor.take(np.r_[:d, d + group])
            columns = Columns.of_factor(part, d, centred)
            if positive:
                parts.append(solve_non_negative(part, columns, value))
            else:
                parts.append(solve_factored(part, columns, value, resolution_of(dtype, value)))
        return _joined(parts, groups)._replace(factor=factor)


def resolution_of(dtype: np.dtype, alpha: float) -> float:
    """The epsilon that decides the rank. A penalty leaves only float64's to guard against."""
    return EPS if alpha else float(np.finfo(dtype).eps)


def _group_by_value(alpha: Array) -> tuple[list[float], list[Array]]:
    values = sorted(set(alpha.tolist()))
    return values, [np.flatnonzero(alpha == value) for value in values]


def _joined(parts: list[Solution], groups: list[Array]) -> Solution:
    """One solution from those for groups of targets."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(groups))
    coef = np.hstack([part.coef for part in parts])[:, order]
    intercept = np.concatenate([part.intercept for part in parts])[order]
    n_iter = max(part.n_iter for part in parts)
    return parts[0].without_factor()._replace(coef=coef, intercept=intercept, n_iter=n_iter)


def _used_columns(block: Block) -> Array:
    used = np.zeros(block.X.shape[1], bool)
    used[block.X.indices] = True
    return used


def _with_features(block: Block, kept: Array) -> Block:
    return Block(narrowed(block.X, kept), block.y, block.weight, block.start)


def _with_targets(block: Block, targets: Array) -> Block:
    return Block(block.X, block.y.take(targets, axis=1), block.weight, block.start)
