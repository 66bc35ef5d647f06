"""Principal axes: the leading eigenvectors of the scatter."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from fastml._data.features import as_features
from fastml._data.rows import Block, Rows
from fastml._memory import require_memory
from fastml._solvers import eigen
from fastml._solvers.blas import eigen_threads
from fastml._solvers.moments import Moments, moments
from fastml._solvers.pca import faint
from fastml._solvers.pca.sides import (
    ADVICE,
    SMALL,
    ColumnSide,
    Side,
    choose_side,
    require_total_in_range,
)
from fastml._solvers.qr import QRFactor, compress
from fastml._typing import Array

SINGLE_TOLERANCE = 1e-6  # on a residual, for float32 data
MAX_OFFSET = 10  # standard deviations; a column with its mean further out is all but full


@dataclass(frozen=True, slots=True)
class Spectrum:
    """Leading eigenpairs of the scatter."""

    weight: float
    mean: Array  # (d,)
    remainder: Array  # (d,), as in Moments
    squares: Array  # (d,), the scatter's diagonal
    values: Array  # (m,), descending
    axes: Array  # (m, d)
    rest: float  # the sum of the other eigenvalues
    complete: bool  # whether any others are zero


def principal_axes(rows: Rows, k: int, tol: float = 0, seed: int = 0) -> Spectrum:
    """At least k eigenpairs; all of them, where that costs no more."""
    require_memory(32 * k * rows.n_features, f"Finding {k} components", ADVICE)
    found = None
    if rows.is_sparse:
        # Sparse products centre afterwards, which cancels, so centre any far-off column first.
        found = moments(rows, "diagonal")
        far = np.abs(found.mean) > MAX_OFFSET * np.sqrt(found.squares / found.weight)
        if far.any():
            rows = rows.derive(_shifted, np.where(far, found.mean, 0))
            spectrum = _solve(rows, k, tol, seed, None)
            return replace(spectrum, mean=found.mean, remainder=found.remainder)
    return _solve(rows, k, tol, seed, found)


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
        require_total_in_range(squares)
    order = np.argsort(-squares, kind="stable")  # large first, as in top_eigenpairs
    with eigen_threads(len(factor.R)):
        _, lengths, axes = scipy.linalg.svd(factor.R[:, order], full_matrices=False)
    values, axes = _tidy(lengths**2, axes[:, np.argsort(order)], squares)
    mean = factor.mean
    remainder = (factor.shift - mean) + factor.offset
    return Spectrum(factor.weight, mean, remainder, squares, values, axes, 0.0, True)


def factor_of(spectrum: Spectrum) -> QRFactor:
    """The summary that a complete spectrum amounts to."""
    R = np.sqrt(spectrum.values)[:, None] * spectrum.axes
    return QRFactor(spectrum.weight, spectrum.mean, spectrum.remainder, compress(R))


def _solve(rows: Rows, k: int, tol: float, seed: int, known: Moments | None) -> Spectrum:
    side = choose_side(rows, k, known)
    tol = max(tol, eigen.TOLERANCE if rows.dtype == np.float64 else SINGLE_TOLERANCE)
    values, axes, rest = _eigenpairs(side, k, tol, seed)
    found, complete = side.moments, len(values) >= min(rows.n_rows - 1, rows.n_features)
    values, axes = _tidy(values, axes, found.squares)
    if complete:
        rest = 0.0
    else:
        left_out, values, axes = float(values[k:].sum()), values[:k], axes[:k]
        rest = faint.unexplained(side, values, axes) if rest is None else rest + left_out
    return Spectrum(
        found.weight, found.mean, found.remainder, found.squares, values, axes, rest, complete
    )


def _eigenpairs(side: Side, k: int, tol: float, seed: int) -> tuple[Array, Array, float | None]:
    """At least k; and the sum of the other eigenvalues, if that came to light."""
    if side.iterates:
        values, vectors = eigen.lanczos(side.apply, eigen.random_block(k, side.size, seed), k, tol)
    else:
        values, vectors = eigen.top_eigenpairs(side.matrix, side.size if side.size <= SMALL else k)
    strong = faint.count_strong(values, side.faint)
    iterated = eigen.suits_lanczos(side.size, k)
    if strong < k and len(values) < side.size and not iterated:
        values, vectors = eigen.top_eigenpairs(side.matrix, side.size)

    values, axes = values[:strong], side.axes(values[:strong], vectors[:strong])
    if strong >= k:
        return values, axes, None
    if iterated:
        return *faint.iterate_on_faint(side, values, axes, k, tol), None
    space = side.faint_space(axes, vectors[strong:])
    if isinstance(side, ColumnSide) and not side.single:
        values, axes, space, rest = faint.resolve_small_units(side, values, axes, space)
        if len(values) > k:  # one that is left out then dwarfs the error of the rest
            return values, axes, rest
    return *faint.resolve_faint(side, values, axes, space, k), None


def _tidy(values: Array, axes: Array, squares: Array) -> tuple[Array, Array]:
    """Zero what is only rounding, sort, and make each axis's largest entry positive."""
    values = np.where(faint.is_noise(values, axes, squares), 0, values)
    order = np.argsort(-values, kind="stable")
    values, axes = values[order], axes[order]
    sizes = np.abs(axes)
    # Entries often tie, as for two standardised columns; rounding must not pick between them.
    leading = (sizes >= (1 - 1e-6) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    axes *= np.sign(axes[np.arange(len(axes)), leading])[:, None]
    return values, axes


def _shifted(block: Block, shift: Array) -> Block:
    offsets = sp.kron(np.ones((block.n_rows, 1)), sp.csr_array(shift[None]), format="csr")
    return Block(as_features(block.X - offsets), None, block.weight, block.start)
