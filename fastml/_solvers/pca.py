"""Principal axes: the leading eigenvectors of the scatter ZᵀZ, where Z is the centred, weighted X.

Any route through ZᵀZ or ZZᵀ blurs eigenvalues far below the largest. Those are never taken on
trust: they are found again from the rows, with the stronger axes projected out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np
import scipy.linalg
from scipy.special import gammaln

from fastml._data.rows import Block, Rows
from fastml._ext.gram import row_gram
from fastml._ext.gram_times import gram_times
from fastml._ext.products import back_project, project
from fastml._memory import require_memory
from fastml._solvers import eigen
from fastml._solvers.moments import TOO_LARGE, Moments, block_moments, fits_single, moments
from fastml._solvers.qr import QRFactor, compress
from fastml._typing import Array

FAINT = 1e-6  # of the largest eigenvalue: above it, a float64 product leaves ten good digits
FAINT_IN_SINGLE = 1e-4
NOISE = 1e-13  # a spread this small, relative to its axis's columns, is their rounding error
MAX_DEPTH = 8  # rounds of rereading, each of which resolves at least six orders of magnitude
SMALL = 128  # up to this size, finding every eigenpair costs next to nothing
STEPS = 14  # that Lanczos takes on a decaying spectrum, to compare its cost with a Gram matrix's
CHUNK_VALUES = 1 << 19  # scores held at once
ADVICE = "Ask for a smaller, whole number of components"


@dataclass(frozen=True, slots=True)
class Spectrum:
    """Leading eigenpairs of the scatter."""

    weight: float
    mean: Array  # (d,)
    remainder: Array  # (d,), as in Moments
    squares: Array  # (d,), the scatter's diagonal
    values: Array  # (m,), descending
    axes: Array  # (m, d)
    complete: bool  # whether every other eigenvalue is zero


def principal_axes(rows: Rows, k: int, tol: float = 0, seed: int = 0) -> Spectrum:
    """At least k eigenpairs; all of them, where that costs no more."""
    wide = rows.in_memory and rows.n_rows < rows.n_features
    side = (_RowSide if wide else _ColumnSide)(rows, k)
    tol = max(tol, eigen.TOLERANCE if rows.dtype == np.float64 else 1e-6)
    require_memory(32 * k * rows.n_features, f"{k} components", ADVICE)
    if side.iterates:
        values, vectors = eigen.lanczos(side.apply, eigen.random_block(k, side.size, seed), k, tol)
    else:
        values, vectors = eigen.top_eigenpairs(side.matrix, side.size if side.size <= SMALL else k)

    strong = _count_strong(values, FAINT_IN_SINGLE if side.single else FAINT)
    if strong >= k:
        values, axes = values[:strong], side.axes(values[:strong], vectors[:strong])
    elif eigen.suits_lanczos(side.size, k):
        axes = side.axes(values[:strong], vectors[:strong])
        values, axes = _iterate_on_faint(side, values[:strong], axes, k, tol)
    else:
        if len(values) < side.size:
            values, vectors = eigen.top_eigenpairs(side.matrix, side.size)
        axes = side.axes(values[:strong], vectors[:strong])
        faint = side.faint_space(axes, vectors[strong:])
        values, axes = _resolve_faint(side, values[:strong], axes, faint, k)
    found = side.moments
    values, axes = _tidy(values, axes, found.squares)
    complete = len(values) == side.size
    return Spectrum(
        found.weight, found.mean, found.remainder, found.squares, values, axes, complete
    )


def axes_explaining(rows: Rows, fraction: float, limit: int, tol: float, seed: int) -> Spectrum:
    """Enough eigenpairs to hold more than a `fraction` of the variance, or else `limit`."""
    k = 30
    # A large sparse matrix may have no room for its Gram matrix, so it tries ever more axes.
    while rows.is_sparse and eigen.suits_lanczos(limit, 4 * k):
        spectrum = principal_axes(rows, k, tol, seed)
        if spectrum.values.sum() > fraction * spectrum.squares.sum():
            return spectrum
        k *= 2
    return principal_axes(rows, limit, tol, seed)


def spectrum_of(factor: QRFactor) -> Spectrum:
    """Every eigenpair, from a QR factor."""
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->j", factor.R, factor.R)
        _require_finite_total(squares)
    order = np.argsort(-squares, kind="stable")  # large first, as in top_eigenpairs
    with eigen.lapack_threads(len(factor.R)):
        _, lengths, axes = scipy.linalg.svd(factor.R[:, order], full_matrices=False)
    values, axes = _tidy(lengths**2, axes[:, np.argsort(order)], squares)
    mean = factor.mean
    remainder = (factor.shift - mean) + factor.offset
    return Spectrum(factor.weight, mean, remainder, squares, values, axes, True)


def factor_of(spectrum: Spectrum) -> QRFactor:
    """The summary that a complete spectrum amounts to."""
    R = np.sqrt(spectrum.values)[:, None] * spectrum.axes
    return QRFactor(spectrum.weight, spectrum.mean, spectrum.remainder, compress(R))


def unexplained(spectrum: Spectrum, k: int, rows: Rows | None) -> float:
    """The sum of the eigenvalues after the first k. An incomplete spectrum needs its `rows`."""
    if spectrum.complete or rows is None:
        return float(spectrum.values[k:].sum())
    axes = spectrum.axes[:k]
    left = spectrum.squares - np.einsum("k,kd,kd->d", spectrum.values[:k], axes, axes)
    # Where the axes explain nearly all of a large column, that difference is only rounding.
    faint = FAINT if rows.dtype == np.float64 else FAINT_IN_SINGLE
    if left.sum() < faint * spectrum.squares.sum():
        columns = np.flatnonzero(left < faint * spectrum.squares)
        left[columns] = rows.reduce(_residual_squares, spectrum.mean, axes, columns)
    total = float(np.maximum(left, 0).sum())
    return total if total > NOISE**2 * spectrum.squares @ (1 - (axes**2).sum(axis=0)) else 0.0


def likeliest_rank(values: Array, n: float) -> int:
    """The rank, from 1 to d - 1, with the most evidence by Minka's Laplace approximation.

    See "Automatic choice of dimensionality for PCA" (2000). `values` is the whole spectrum.
    """
    d, n_positive = len(values), int(np.count_nonzero(values))
    if n_positive < d or d == 1:  # no noise is left at the exact rank: the evidence is infinite
        return max(n_positive, 1)
    values = values / values[0]
    ranks = np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - ranks)
    halves = (d - ranks + 1) / 2
    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    fit = -n / 2 * (np.cumsum(np.log(values[:-1])) + (d - ranks) * np.log(noise))
    n_angles = d * ranks - ranks * (ranks + 1) / 2

    def log_gaps(larger: Array, smaller: Array) -> float:
        return float(np.log(np.maximum(larger - smaller, eigen.EPS * larger)).sum())

    # The Hessian's determinant has a factor for each kept axis paired with each later axis.
    gaps = np.cumsum([log_gaps(values[r - 1], values[r:]) for r in ranks])
    kept = np.cumsum([log_gaps(1 / values[r - 1], 1 / values[: r - 1]) for r in ranks])
    dropped = (d - ranks) * [log_gaps(1 / noise[r - 1], 1 / values[:r]) for r in ranks]
    volume = (n_angles + ranks) / 2 * np.log(2 * np.pi / n) - (gaps + kept + dropped) / 2
    return int(np.argmax(prior + fit + volume)) + 1


class _Side:
    """The scatter, or the Gram matrix of the rows, which has the same nonzero eigenvalues."""

    def __init__(self, rows: Rows, size: int, k: int) -> None:
        self.rows, self.size = rows, size
        width = eigen.block_size(k)
        # Float32 tiles are as good as float32 data, unless many faint axes must be reread.
        narrow = rows.dtype == np.float32 and size > max(SMALL, 4 * k)
        # The matrix takes n d size flops; a step takes 4 n d width, at two thirds of the rate.
        self._steps_left = size / (6 * width) / (2 if narrow else 1)
        if rows.is_sparse:  # then a step on the rows is cheaper than one on a large matrix
            self._steps_left = np.inf if size**2 > rows.reduce(_count_stored) else 0
        self.iterates = eigen.suits_lanczos(size, k) and self._steps_left > STEPS
        self.single = narrow and not self.iterates and not rows.is_sparse

    @cached_property
    def moments(self) -> Moments:
        found = self._find_moments()
        _require_finite_total(found.squares)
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
        return self.rows.reduce(_scatter_times, self.moments.mean, block)

    def axes(self, values: Array, vectors: Array) -> Array:
        """The principal axes that go with these strong eigenpairs."""
        return vectors

    def faint_space(self, axes: Array, vectors: Array) -> Array:
        """An orthonormal basis for the axes that go with the faint `vectors`."""
        return vectors

    def _find_moments(self) -> Moments:
        return moments(self.rows, "diagonal")

    def _find_matrix(self) -> Array:
        raise NotImplementedError

    def _apply_by_rows(self, block: Array) -> Array:
        raise NotImplementedError


class _ColumnSide(_Side):
    def __init__(self, rows: Rows, k: int) -> None:
        super().__init__(rows, rows.n_features, k)

    def _find_matrix(self) -> Array:
        self.moments = moments(self.rows, single=self.single)
        _require_finite_total(self.moments.squares)
        return self.moments.scatter

    def _apply_by_rows(self, block: Array) -> Array:
        return self.apply_scatter(block)


class _RowSide(_Side):
    def __init__(self, rows: Rows, k: int) -> None:
        super().__init__(rows, rows.n_rows, k)
        block = rows.local("PCA of wide data", "")
        self._X = block.X
        self._roots = np.ones(self.size) if block.weight is None else np.sqrt(block.weight)

    def axes(self, values: Array, vectors: Array) -> Array:
        if not len(values):
            return np.empty((0, self.rows.n_features))
        axes = self._times_rows(vectors / np.sqrt(values)[:, None])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        return axes

    def faint_space(self, axes: Array, vectors: Array) -> Array:
        return eigen.orthonormal_extension(axes, self._times_rows(vectors))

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
        mean = self.moments.mean
        if self.rows.is_sparse:
            return project(self._X, self._times_rows(block), shift=mean).T * self._roots
        return gram_times(self._X, mean, block * self._roots, of_rows=True) * self._roots

    def _times_rows(self, block: Array) -> Array:
        return back_project(self._X, (block * self._roots).T, self.moments.mean)


def _count_strong(values: Array, faint: float) -> int:
    return int(np.count_nonzero(values > faint * values[0]))


def _resolve_faint(
    side: _Side, values: Array, axes: Array, faint: Array, k: int
) -> tuple[Array, Array]:
    """Add the eigenpairs within the space `faint`, from the moments of the rows' scores in it."""
    for depth in range(1, MAX_DEPTH + 1):
        scatter = side.rows.reduce(_score_moments, side.moments.mean, faint).scatter
        found, turn = eigen.top_eigenpairs(scatter, len(scatter))
        faint = eigen.combine(turn, faint)
        strong = _count_strong(found, FAINT)
        if depth == MAX_DEPTH or _is_noise(found, faint, side.moments.squares)[strong:].all():
            strong = len(found)
        values, axes = np.append(values, found[:strong]), np.vstack([axes, faint[:strong]])
        faint = faint[strong:]
        if len(values) >= k:
            break
    return values, axes


def _iterate_on_faint(
    side: _Side, values: Array, axes: Array, k: int, tol: float
) -> tuple[Array, Array]:
    """Add eigenpairs up to k, by Lanczos on the rows with the known ones left out."""
    for depth in range(1, MAX_DEPTH + 1):
        missing = k - len(values)
        start = eigen.random_block(missing, side.rows.n_features, depth)
        known = (values, axes) if len(values) else None
        found, faint = eigen.lanczos(side.apply_scatter, start, missing, tol, known)
        strong = _count_strong(found, FAINT)
        if depth == MAX_DEPTH or _is_noise(found, faint, side.moments.squares)[strong:].all():
            strong = missing
        values, axes = np.append(values, found[:strong]), np.vstack([axes, faint[:strong]])
        if strong == missing:
            break
    return values, axes


def _is_noise(values: Array, axes: Array, squares: Array) -> Array:
    return np.sqrt(values) <= NOISE * np.einsum("kd,d->k", np.abs(axes), np.sqrt(squares))


def _tidy(values: Array, axes: Array, squares: Array) -> tuple[Array, Array]:
    """Zero what is only rounding, sort, and make each axis's largest entry positive."""
    values = np.where(_is_noise(values, axes, squares), 0, values)
    order = np.argsort(-values, kind="stable")
    values, axes = values[order], axes[order]
    sizes = np.abs(axes)
    # Entries often tie, as for two standardised columns; rounding must not pick between them.
    leading = (sizes >= (1 - 1e-6) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    axes *= np.sign(axes[np.arange(len(axes)), leading])[:, None]
    return values, axes


def _require_finite_total(squares: Array) -> None:
    with np.errstate(over="ignore"):
        if not np.isfinite(squares.sum()):
            raise ValueError(TOO_LARGE)


def _count_stored(block: Block) -> int:
    return int(block.X.nnz)


def _chunks(block: Block, width: int) -> Iterator[Block]:
    """Runs of rows, for each of which `width` values a row take little memory."""
    height = max(CHUNK_VALUES // width, width // 2)
    if height >= block.n_rows:
        return iter([block])
    return (block.select(slice(i, i + height)) for i in range(0, block.n_rows, height))


def _scatter_times(block: Block, mean: Array, vectors: Array) -> Array:
    if isinstance(block.X, np.ndarray):
        return gram_times(block.X, mean, vectors, block.weight)
    scores = project(block.X, vectors, shift=mean)
    if block.weight is not None:
        scores *= block.weight[:, None]
    return back_project(block.X, scores, mean)


def _score_moments(block: Block, mean: Array, axes: Array) -> Moments:
    chunks = _chunks(block, len(axes))
    scores = (Block(project(c.X, axes, shift=mean), None, c.weight) for c in chunks)
    return reduce(add, map(block_moments, scores))


def _residual_squares(block: Block, mean: Array, axes: Array, columns: Array) -> Array:
    total = np.zeros(len(columns))
    for chunk in _chunks(block, len(columns) + len(axes)):
        values = chunk.X[:, columns]
        residuals = (values if isinstance(values, np.ndarray) else values.toarray()) - mean[columns]
        residuals -= project(project(chunk.X, axes, shift=mean), axes[:, columns].T)
        residuals *= residuals
        total += residuals.sum(axis=0) if chunk.weight is None else chunk.weight @ residuals
    return total
