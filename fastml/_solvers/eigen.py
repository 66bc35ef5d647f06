"""The largest eigenvalues of a positive semi-definite matrix or operator.

Vectors are rows throughout, and values come in descending order.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal

from fastml._ext.bisection import largest_pairs
from fastml._ext.products import back_project, project
from fastml._ext.tridiagonal import Reduction, diagonalise
from fastml._solvers.blas import eigen_threads, serial_blas
from fastml._solvers.progress import warn_unconverged
from fastml._typing import Array

EPS = float(np.finfo(np.float64).eps)
TOLERANCE = 1e-10  # on a residual, relative to its eigenvalue; the value's error is its square
MAX_STEPS = 2000
MAX_ATTEMPTS = 20  # to orthonormalise a block; one is usual, three rare
TINY, HUGE = 12, 1500  # beyond these sizes, one call of LAPACK finds many pairs fastest
ROTATED = 200  # up to this size, plane rotations find all pairs faster than LAPACK
BISECTED = 32  # beyond this size, bisection finds up to half of them faster still
WORKING_EXPONENT = 400  # of a matrix's largest entry: its square is finite, and small ones normal
BASIS_BLOCKS = 12  # a longer basis saves steps, but each costs more to orthogonalise against
MIN_BLOCKS_FOR_LANCZOS = 32  # in a smaller matrix, reducing all of it to tridiagonal is cheaper


def block_size(k: int) -> int:
    """Whole vectors' worth. No less than k, or a repeated eigenvalue could be found too seldom."""
    return (k + 9) // 8 * 8


def suits_lanczos(size: int, k: int) -> bool:
    return size >= MIN_BLOCKS_FOR_LANCZOS * block_size(k)


def random_block(k: int, size: int, seed: int = 0) -> Array:
    """A start for `lanczos`."""
    return np.random.default_rng(seed).random((block_size(k), size)) - 0.5


def top_eigenpairs(matrix: Array, k: int) -> tuple[Array, Array]:
    """The k largest eigenvalues of a symmetric matrix, and their vectors."""
    size = len(matrix)
    if suits_lanczos(size // 2, k):  # with the matrix at hand, reducing it is cheaper for longer
        return lanczos(lambda block: combine(block, matrix), random_block(k, size), k)
    # Starting from the large entries, the reduction keeps the small eigenvalues of mixed units.
    order = np.argsort(-matrix.diagonal(), kind="stable")
    if size <= TINY or (size > HUGE and 2 * k > size):
        with eigen_threads(size):
            values, found = np.linalg.eigh(matrix.take(order, 0).take(order, 1))
        return np.maximum(values[::-1][:k], 0), found.T[::-1][:k].take(np.argsort(order), 1)

    scale = 2.0 ** min(WORKING_EXPONENT - math.frexp(matrix[order[0], order[0]])[1], 1000)
    order = order[::-1].copy()
    reduction = Reduction(matrix, order, scale)
    values, found = _tridiagonal_pairs(reduction.diagonal, reduction.subdiagonal, k)
    top = values.argsort(kind="stable")[::-1][:k]
    vectors = reduction.restore(found[top])
    return np.maximum(values[top], 0) / scale, vectors.take(order.argsort(), 1)


def _tridiagonal_pairs(diagonal: Array, subdiagonal: Array, k: int) -> tuple[Array, Array]:
    """The k largest at least, in any order."""
    size = len(diagonal)
    if size > BISECTED and 2 * k <= size:
        values, vectors = largest_pairs(diagonal, subdiagonal, k)
        if (polished := _polished(vectors)) is not None:
            return values, polished
    if size <= ROTATED:
        return diagonalise(diagonal, subdiagonal)
    with eigen_threads(size // 2):  # this is a fraction of a full decomposition's work
        values, vectors = eigh_tridiagonal(diagonal, subdiagonal, check_finite=False)
    return values, vectors.T


def _polished(vectors: Array) -> Array | None:
    """The nearest orthonormal rows. None if those are far, as where eigenvalues coincide."""
    while True:  # each step squares the error
        excess = dots(vectors, vectors) - np.eye(len(vectors))
        error = np.abs(excess).sum(axis=0).max()
        if not error < 0.01:
            return None
        vectors = vectors - combine(excess / 2, vectors)
        if error < np.sqrt(EPS):
            return vectors


def lanczos(
    apply: Callable[[Array], Array],
    start: Array,
    k: int,
    tol: float = TOLERANCE,
    known: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The k largest eigenpairs, by block Lanczos with thick restarts.

    `apply` maps a block of vectors, of the shape of `start`, to a new array of their images. The
    search skips the `known` eigenpairs. It stops when each residual is within `tol` of its
    eigenvalue, or down to the rounding error of `apply`. The size must pass `suits_lanczos`.
    """
    width, size = start.shape
    known_values, known_vectors = known or (np.zeros(1), np.empty((0, size)))
    first = len(known_vectors)
    vectors = np.empty((first + BASIS_BLOCKS * width, size))
    vectors[:first] = known_vectors
    basis = vectors[first:]
    projected = np.zeros((len(basis), len(basis)))  # the operator in the basis; lower triangle
    block, used, unit = start, 0, 0.0
    schedule = _Schedule()

    with serial_blas:
        for step in range(1, MAX_STEPS + 1):
            newest = slice(used, used + width)
            basis[newest] = orthonormal_extension(vectors[: first + used], block)
            used += width
            image = apply(basis[newest])
            unit = unit or float(np.abs(image).max()) or 1.0  # keeps squares within range
            image /= unit
            overlaps = dots(image, vectors[: first + used])
            projected[newest, :used] = overlaps[:, first:]
            block = np.subtract(image, combine(overlaps, vectors[: first + used]), out=image)
            if step < schedule.next_step and used < len(basis):
                continue

            lower, kept = projected[:used, :used], BASIS_BLOCKS // 3 * width
            whole = np.where(np.tri(used, dtype=bool), lower, lower.T)
            values, ritz = top_eigenpairs(whole, kept if used == len(basis) else k)
            residuals = np.linalg.norm(combine(ritz[:k, newest], block), axis=1)
            largest = max(np.sqrt(known_values[0]) / np.sqrt(unit), np.sqrt(values[0]))
            allowed = tol * values[:k] + 32 * EPS * largest * np.sqrt(values[0])
            if (residuals <= allowed).all():
                break
            if step == MAX_STEPS:
                warn_unconverged("The Lanczos iteration", MAX_STEPS, "Increase tol.")
                break
            schedule.plan(step, float(np.max(residuals / np.maximum(allowed, EPS**4))))
            if used == len(basis):
                used = kept
                basis[:used] = combine(ritz, basis)
                projected[:used, :used] = np.diag(values)
    return values[:k] * unit, combine(ritz[:k], basis[:used])


class _Schedule:
    """When to test next. A test can cost more than a step, so skip those that are sure to fail."""

    def __init__(self) -> None:
        self.next_step, self._step, self._digits = 2, 0, 0.0

    def plan(self, step: int, excess: float) -> None:
        digits = np.log10(excess)
        rate = (self._digits - digits) / (step - self._step)
        # Convergence speeds up as the basis grows, so count on more than the rate so far.
        wait = int(digits / max(1.5 * rate, 1)) if self._step else 1
        self.next_step = min(step + max(wait, 1), MAX_STEPS)
        self._step, self._digits = step, digits


def orthonormal_extension(basis: Array, block: Array) -> Array:
    """Orthonormal rows, orthogonal to `basis`, that span what `block` adds to it.

    The block's parts along the basis must have been subtracted once, unless it is random.
    Random directions make up for any rank that it lacks.
    """
    sizes = np.maximum(block.max(axis=1), -block.min(axis=1))
    block, _ = _whiten(block / np.where(sizes > 0, sizes, 1)[:, None])
    for attempt in range(MAX_ATTEMPTS):
        if len(basis):
            block -= combine(dots(block, basis), basis)
        block, squares = _whiten(block)
        if squares[-1] > 0.25:  # little cancelled, so the rounding errors were not magnified
            return block
        lost = squares < np.sqrt(EPS)
        noise = np.random.default_rng([attempt, len(basis)]).standard_normal(block[lost].shape)
        block[lost] = noise / np.sqrt(block.shape[1])
    raise np.linalg.LinAlgError("The basis leaves no room for more directions.")


def _whiten(block: Array) -> tuple[Array, Array]:
    """Rows of the same span, as near orthonormal as their Gram matrix allows; and its spectrum."""
    squares, turn = top_eigenpairs(dots(block, block), len(block))
    lengths = np.sqrt(np.maximum(squares, EPS * max(squares[0], EPS)))
    return combine(turn / lengths[:, None], block), squares


def dots(left: Array, right: Array) -> Array:
    """``left @ right.T``, on the kernels' threads."""
    return project(right, left).T


def combine(coefficients: Array, vectors: Array) -> Array:
    """``coefficients @ vectors``, on the kernels' threads."""
    return back_project(vectors, coefficients.T)
