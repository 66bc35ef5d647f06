"""Two eigenproblems with the same nonzero values: ZᵀZ for tall data, ZZᵀ for wide.

Z is X, centred and with each row times the root of its weight.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.gram import row_gram
from fastml._ext.gram_times import gram_times, sparse_gram_times
from fastml._ext.products import back_project
from fastml._memory import require_memory
from fastml._solvers import eigen
from fastml._solvers.moments import SMALLEST_SQUARE, TOO_LARGE, Moments, fits_single, moments
from fastml._typing import Array, Matrix

FAINT = 1e-6  # of the largest eigenvalue: above it, a float64 product leaves ten good digits
FAINT_IN_SINGLE = 1e-4  # the same for float32 products
FAINT_FOR_SINGLE = 1e-10  # float64 products of float32 data, which needs only six digits
SMALL = 128  # up to this size, finding every eigenpair costs next to nothing
STEPS = 14  # that Lanczos takes on a decaying spectrum, to compare its cost with a Gram matrix's
ADVICE = "Ask for a smaller, whole number of components."


class Side(ABC):
    """One of the two, as a matrix or as an operator, for finding k eigenpairs.

    `known` is the rows' diagonal moments, if a pass has found them already.
    """

    def __init__(self, rows: Rows, size: int, k: int, known: Moments | None) -> None:
        self.rows, self.size, self._known = rows, size, known
        width = eigen.block_size(k)
        # Float32 tiles are as good as float32 data, unless many faint axes must be reread.
        narrow = rows.dtype == np.float32 and size > max(SMALL, 4 * k)
        # The matrix takes n d size flops; a step takes 4 n d width, at two thirds of the rate.
        self._steps_left = size / (6 * width)
        if rows.is_sparse:  # then a step on the rows is cheaper than one on a large matrix
            self._steps_left = np.inf if size**2 > rows.reduce(_n_stored) else 0
        self.iterates = eigen.suits_lanczos(size, k) and self._steps_left > STEPS
        self.single = narrow and not self.iterates and not rows.is_sparse
        self.faint = FAINT
        if rows.dtype == np.float32:
            self.faint = FAINT_IN_SINGLE if self.single else FAINT_FOR_SINGLE

    @cached_property
    def moments(self) -> Moments:
        found = self._known or moments(self.rows, "diagonal")
        _check_range(found)
        return found

    @cached_property
    def matrix(self) -> Array:
        require_memory(32 * self.size**2, f"A decomposition of size {self.size}", ADVICE)
        return self._find_matrix()

    def apply(self, block: Array) -> Array:
        """Multiply through the rows until that has cost as much as forming the matrix."""
        self._steps_left -= 1
        if self._steps_left < 0:
            return eigen.combine(block, self.matrix)
        return self._apply_by_rows(block)

    def apply_scatter(self, block: Array) -> Array:
        return self.rows.reduce(_times_scatter, self.moments.mean, block)

    def axes(self, values: Array, vectors: Array) -> Array:
        """The principal axes that go with these strong eigenpairs."""
        return vectors

    def faint_space(self, axes: Array, vectors: Array) -> Array:
        """An orthonormal basis for the axes that go with the faint `vectors`."""
        return vectors

    @abstractmethod
    def _find_matrix(self) -> Array: ...

    @abstractmethod
    def _apply_by_rows(self, block: Array) -> Array: ...


class ColumnSide(Side):
    def __init__(self, rows: Rows, k: int, known: Moments | None) -> None:
        super().__init__(rows, rows.n_features, k, known)

    def _find_matrix(self) -> Array:
        self.moments = moments(self.rows, single=self.single)
        _check_range(self.moments)
        return self.moments.scatter

    def _apply_by_rows(self, block: Array) -> Array:
        return self.apply_scatter(block)


class RowSide(Side):
    def __init__(self, rows: Rows, k: int, known: Moments | None) -> None:
        super().__init__(rows, rows.n_rows, k, known)
        block = rows.local("PCA by the products of rows", "Use the products of columns")
        self._X = block.X
        self._roots = np.ones(self.size) if block.weight is None else np.sqrt(block.weight)

    def axes(self, values: Array, vectors: Array) -> Array:
        if not len(values):
            return np.empty((0, self.rows.n_features))
        axes = self._times_rows(vectors / np.sqrt(values)[:, None])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        return axes

    def faint_space(self, axes: Array, vectors: Array) -> Array:
        faint = self._times_rows(vectors)
        if len(axes):
            faint -= eigen.combine(eigen.dots(faint, axes), axes)
        return eigen.orthonormal_extension(axes, faint)

    def _find_matrix(self) -> Array:
        if self.rows.is_sparse:
            units = (np.eye(min(32, self.size - i), self.size, i) for i in range(0, self.size, 32))
            return np.vstack([self._apply_by_rows(block) for block in units])
        found = self.moments
        single = self.single and not self.rows.is_weighted and fits_single(found.squares)
        matrix = row_gram(self._X, found.mean, single=single)
        if self.rows.is_weighted:
            matrix *= self._roots
            matrix *= self._roots[:, None]
        return matrix

    def _apply_by_rows(self, block: Array) -> Array:
        mean, block = self.moments.mean, block * self._roots
        if self.rows.is_sparse:
            image = sparse_gram_times(self._columns, mean, np.ones(self.size), block)
        else:
            image = gram_times(self._X, mean, block, of_rows=True)
        return image * self._roots

    @cached_property
    def _columns(self) -> Matrix:
        return self._X.T.tocsr()

    def _times_rows(self, block: Array) -> Array:
        return back_project(self._X, (block * self._roots).T, self.moments.mean)


def choose_side(rows: Rows, k: int, known: Moments | None) -> Side:
    """The smaller, unless a few columns are in units so mixed that only ZᵀZ keeps them apart."""
    if not rows.in_memory or rows.n_rows >= rows.n_features:
        return ColumnSide(rows, k, known)
    side = RowSide(rows, k, known)
    if rows.n_features <= min(SMALL, 4 * rows.n_rows):
        squares = np.sort(side.moments.squares)
        if squares[-k] < side.faint * squares[-1]:
            return ColumnSide(rows, k, side.moments)
    return side


def require_total_in_range(squares: Array) -> None:
    with np.errstate(over="ignore"):
        if not np.isfinite(squares.sum()):
            raise ValueError(TOO_LARGE)


def _check_range(found: Moments) -> None:
    require_total_in_range(found.squares)
    if found.squares.max() < SMALLEST_SQUARE:  # beside a larger column, a tiny one is harmless
        found.require_no_underflow()


def _n_stored(block: Block) -> int:
    return int(block.X.nnz)


def _times_scatter(block: Block, mean: Array, vectors: Array) -> Array:
    if isinstance(block.X, np.ndarray):
        return gram_times(block.X, mean, vectors, block.weight)
    return sparse_gram_times(block.X, np.ones(block.n_rows), mean, vectors, block.weight)
