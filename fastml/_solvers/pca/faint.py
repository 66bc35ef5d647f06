"""Eigenvalues far below the largest, which a product such as ZᵀZ blurs.

They are never taken on trust, but found again with the stronger axes set aside.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from fastml._data.rows import Block
from fastml._ext.products import project
from fastml._solvers import eigen
from fastml._solvers.moments import Moments, block_moments
from fastml._solvers.pca.sides import FAINT, Side
from fastml._typing import Array

NOISE = 1e-13  # a spread this small, relative to its axis's columns, is their rounding error
MAX_DEPTH = 8  # rounds of rereading, each of which resolves at least six orders of magnitude
CHUNK_VALUES = 1 << 19  # scores held at once


def count_strong(values: Array, faint: float) -> int:
    return int(np.count_nonzero(values > faint * values[0]))


def resolve_small_units(
    side: Side, values: Array, axes: Array, faint: Array
) -> tuple[Array, Array, Array, float]:
    """Move out of `faint` the axes that the scatter does resolve, and so spare a pass.

    Its entries are accurate relative to their own columns, so an axis that is faint for its
    units alone, and not by cancellation, comes out once the stronger ones are set aside.
    The last result is the sum of the eigenvalues that are left.
    """
    while len(faint):
        scatter = eigen.dots(eigen.combine(faint, side.matrix), faint)
        found, floor = scatter.diagonal(), _least_resolved(side, faint)
        if found.sum() > floor and not _is_diagonal(side, scatter, floor):
            found, turn = eigen.top_eigenpairs(scatter, len(scatter))
            faint = eigen.combine(turn, faint)
            floor = _least_resolved(side, faint)
        strong = found > floor
        if not strong.any():
            return values, axes, faint, max(float(found.sum()), 0.0)
        values, axes = np.append(values, found[strong]), np.vstack([axes, faint[strong]])
        faint = faint[~strong]
    return values, axes, faint, 0.0


def resolve_faint(
    side: Side, values: Array, axes: Array, faint: Array, k: int
) -> tuple[Array, Array]:
    """Add eigenpairs from the space `faint`, by the moments of the rows' scores in it."""
    for depth in range(1, MAX_DEPTH + 1):
        if len(values) >= k:
            break
        scatter = side.rows.reduce(_moments_of_scores, side.moments.mean, faint).scatter
        found, turn = eigen.top_eigenpairs(scatter, len(scatter))
        faint = eigen.combine(turn, faint)
        n = _count_final(side, found, faint, depth)
        values, axes, faint = np.append(values, found[:n]), np.vstack([axes, faint[:n]]), faint[n:]
    return values, axes


def iterate_on_faint(
    side: Side, values: Array, axes: Array, k: int, tol: float
) -> tuple[Array, Array]:
    """Add eigenpairs up to k, by Lanczos on the rows with the known ones left out."""
    for depth in range(1, MAX_DEPTH + 1):
        missing = k - len(values)
        if not missing:
            break
        start = eigen.random_block(missing, side.rows.n_features, depth)
        known = (values, axes) if len(values) else None
        found, faint = eigen.lanczos(side.apply_scatter, start, missing, tol, known)
        n = _count_final(side, found, faint, depth)
        values, axes = np.append(values, found[:n]), np.vstack([axes, faint[:n]])
    return values, axes


def unexplained(side: Side, values: Array, axes: Array) -> float:
    """The sum of the eigenvalues but these."""
    squares = side.moments.squares
    left = squares - np.einsum("k,kd,kd->d", values, axes, axes)
    # Where the axes explain nearly all of a large column, that difference is only rounding.
    if left.sum() < side.faint * squares.sum():
        columns = np.flatnonzero(left < side.faint * squares)
        residuals = side.rows.reduce(_moments_of_residuals, side.moments.mean, axes, columns)
        left[columns] = residuals.squares
    total = float(np.maximum(left, 0).sum())
    outside = squares * (1 - (axes**2).sum(axis=0))
    return total if total > NOISE**2 * outside.sum() else 0.0


def is_noise(values: Array, axes: Array, squares: Array) -> Array:
    return np.sqrt(values) <= NOISE * _reach(axes, squares)


def _least_resolved(side: Side, axes: Array) -> float:
    """The eigenvalue below which the scatter's rounding spoils these axes."""
    return side.faint * float(_reach(axes, side.moments.squares).max()) ** 2


def _is_diagonal(side: Side, scatter: Array, floor: float) -> bool:
    """Whether the first decomposition has separated the axes above `floor`, as it often does."""
    sizes = np.sqrt(np.maximum(scatter.diagonal(), floor))
    couplings = np.abs(scatter)
    np.fill_diagonal(couplings, 0)
    return bool((couplings <= np.outer(eigen.EPS / side.faint * sizes, sizes)).all())


def _reach(axes: Array, squares: Array) -> Array:
    """The length that each axis's scores would have if none of its columns cancelled."""
    return np.einsum("kd,d->k", np.abs(axes), np.sqrt(squares))


def _count_final(side: Side, values: Array, axes: Array, depth: int) -> int:
    """How many of these eigenpairs another round could not improve."""
    strong = count_strong(values, FAINT)
    done = depth == MAX_DEPTH or is_noise(values, axes, side.moments.squares)[strong:].all()
    return len(values) if done else strong


def _chunks(block: Block, width: int) -> Iterator[Block]:
    """Runs of rows, for each of which `width` values a row take little memory."""
    return block.chunks(max(CHUNK_VALUES // width, width // 2))


def _moments_of_scores(block: Block, mean: Array, axes: Array) -> Moments:
    chunks = _chunks(block, len(axes))
    scores = (Block(project(c.X, axes, shift=mean), None, c.weight) for c in chunks)
    return reduce(add, map(block_moments, scores))


def _moments_of_residuals(block: Block, mean: Array, axes: Array, columns: Array) -> Moments:
    def residuals(chunk: Block) -> Block:
        values = chunk.X[:, columns]
        left = (values if isinstance(values, np.ndarray) else values.toarray()) - mean[columns]
        left -= project(project(chunk.X, axes, shift=mean), axes[:, columns].T)
        return Block(left, None, chunk.weight)

    chunks = _chunks(block, len(columns) + len(axes))
    return reduce(add, (block_moments(residuals(chunk), "diagonal") for chunk in chunks))
