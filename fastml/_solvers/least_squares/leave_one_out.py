"""Each row's error when ridge regression is fitted without it, for many penalties at once.

With the weighted, centred X = U S V', the error is the row's residual over one minus its
leverage. Both are split into a part outside the span of U, which is the same for every penalty,
and a part within it that is a multiple of alpha / (s² + alpha), so that nothing cancels.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fastml._data.rows import Block, add_each
from fastml._ext.products import project
from fastml._memory import require_memory
from fastml._solvers.blas import factor_threads
from fastml._solvers.least_squares.columns import EPS, Columns
from fastml._solvers.least_squares.dual import RowGram, heavy_system
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.normal import TRUSTED, Cholesky
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._solvers.least_squares.residuals import chunks
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

FEW_ALPHAS = 6  # an inverse for each is then cheaper than the eigenvectors
RESOLVED = 1e-9  # the least eigenvalue plus alpha, over the trace, that squaring preserves
FULL_LEVERAGE = 1e-10  # nearer to 1 than this, a leverage is 1 but for rounding
DOUBTFUL = 1e-9  # nearer than this, as for a far outlier, it has too few digits to divide by
MAX_REFITS = 16  # of such rows, the worst first

# For one alpha after another, until one is unsafe: the inverse of the rows' products plus alpha
# times some columns, and that inverse's diagonal.
Inverses = Iterator[tuple[Array, Array]]


class Spectrum(NamedTuple):
    """A row of U, over the root of its weight, is ``directions @ (x - centre)``."""

    columns: Columns
    directions: Array  # (rank, n_features)
    targets: Array  # U' y, (rank, n_targets)
    shrinkage: Array  # alpha / (s² + alpha), (n_alphas, rank)


def leave_one_out(problem: LeastSquares, alphas: Array, each_row: bool) -> Array:
    """The errors, of shape (n_rows, n_targets, n_alphas), or their weighted sum of squares."""
    if groups := problem.target_batches():
        parts = [leave_one_out(problem.batch(group), alphas, each_row) for group in groups]
        return np.concatenate(parts, axis=-2)
    rows = problem.rows
    if problem.factor_is_the_data:
        rows.local("Leave-one-out on wide data", "Fit Ridge at a few alphas")
    size = min(rows.n_rows, rows.n_features)
    require_memory(40 * size**2, f"Leave-one-out at rank {size}", "Pass cv=5 to use folds instead.")
    with factor_threads(size):
        if problem.factor_is_the_data and problem.row_gram is not None:
            errors = _errors_from_rows(problem.block, problem.row_gram, alphas, rows.is_sparse)
            if errors is not None:
                return errors if each_row else _squared(errors, problem.block.weight)
        return _errors_from_factor(problem, alphas, each_row)


def _errors_from_factor(problem: LeastSquares, alphas: Array, each_row: bool) -> Array:
    rows = problem.rows
    spectrum = _decompose(problem.factor, rows.n_features, problem.centred, alphas)
    # In wide data nothing lies outside U, so every denominator may be as small as the shrinkage.
    floors = DOUBTFUL * (spectrum.shrinkage.max(axis=1) if problem.is_wide else 1)
    found, doubts = rows.reduce(_block_errors, spectrum, floors, {}, each_row, merge=add_each)
    if doubts:
        known = {row: _refit(problem, row, alphas) for _, row in sorted(doubts)[:MAX_REFITS]}
        found, _ = rows.reduce(_block_errors, spectrum, floors, known, each_row, merge=add_each)
    return np.concatenate(found) if each_row else np.sum(found, axis=0)


def _refit(problem: LeastSquares, row: int, alphas: Array) -> Array:
    """One row's errors, of shape (n_targets, n_alphas), from fits without it."""
    k, left_out = problem.n_targets, problem.rows.take(np.array([row]))
    others = LeastSquares(problem.rows.derive(_without_row, row), k, problem.centred)
    fits = (others.solve(np.full(k, alpha)) for alpha in alphas)
    return np.vstack(
        [left_out.y - project(left_out.X, fit.coef.T, fit.intercept) for fit in fits]
    ).T


def _without_row(block: Block, row: int) -> Block:
    kept = np.arange(block.start, block.start + block.n_rows) != row
    weight = kept * (1.0 if block.weight is None else block.weight)
    return Block(block.X, block.y, weight, block.start)


def _errors_from_rows(block: Block, gram: RowGram, alphas: Array, sparse: bool) -> Array | None:
    """With H = (Z Z' + alpha I)⁻¹, the errors are H y over H's diagonal. None if that is unsafe."""
    Y = block.y.reshape(block.n_rows, -1)
    targets = gram.centred(Y - Y[gram.kept[0]] * gram.null.any())
    right = np.hstack([targets, gram.heavy])
    found = None
    if len(alphas) <= FEW_ALPHAS:
        found = _collect_errors(gram, _by_inversion(gram, right, alphas), len(alphas))
    if found is None:
        found = _collect_errors(gram, _by_eigenvectors(gram, right, alphas, sparse), len(alphas))
    if found is None:
        return None
    errors = np.zeros((*Y.shape, len(alphas)))
    errors[gram.kept] = found / gram.roots[..., None]
    return errors


def _collect_errors(gram: RowGram, inverses: Inverses, n_alphas: int) -> Array | None:
    """Bring the heavy columns into each inverse, and divide."""
    errors, n_heavy = [], gram.heavy.shape[1]
    for solved, diagonal in inverses:
        if n_heavy:
            solved, heavy = solved[:, :-n_heavy], solved[:, -n_heavy:]
            if (system := heavy_system(gram, heavy)) is None:
                return None
            solved = solved - heavy @ system.solve(gram.heavy.T @ solved)
            taken = np.einsum("nh,hn->n", heavy, system.solve(heavy.T))
            if (diagonal - taken < RESOLVED * system.condition * diagonal).any():
                return None
            diagonal = diagonal - taken
        errors.append(solved / diagonal[:, None])
    return np.stack(errors, axis=-1) if len(errors) == n_alphas else None


def _by_inversion(gram: RowGram, right: Array, alphas: Array) -> Inverses:
    lift = gram.products.diagonal().mean()
    lifted = gram.lifted(lift)
    for alpha in alphas:
        cholesky = Cholesky.of(lifted, alpha)
        if cholesky.condition > TRUSTED:
            return
        solved = cholesky.solve(right)
        root = linalg.lapack.dtrtri(cholesky.upper, overwrite_c=True)[0]
        diagonal = np.einsum("ij,ij->i", root, root)[:, None] / cholesky.sizes**2
        yield solved, (diagonal - gram.null**2 / (lift + alpha))[:, 0]


def _by_eigenvectors(gram: RowGram, right: Array, alphas: Array, insist: bool) -> Inverses:
    """U is square, so nothing lies outside it."""
    trace = gram.products.trace()
    squares, U = linalg.eigh(gram.lifted(2 * trace + alphas.min()), driver="evd", overwrite_a=True)
    if gram.null.any():  # it now has the largest eigenvalue
        squares, U = squares[:-1], U[:, :-1]
    if squares[0] + alphas.min() < RESOLVED * trace and not insist:
        return
    inverses = 1 / (np.maximum(squares, 0) + alphas[:, None])
    coordinates = U.T @ right
    for inverse, diagonal in zip(inverses, inverses @ np.square(U).T):
        yield U @ (inverse[:, None] * coordinates), diagonal


def _left_singular(upper: Array, least_alpha: float) -> tuple[Array, Array]:
    """Values and vectors. Jacobi's slow method keeps small values beside columns in large units."""
    unit = np.abs(upper).max()
    scaled = upper / unit
    squares, U = linalg.eigh(scaled @ scaled.T, driver="evd", overwrite_a=True)
    values = np.sqrt(np.maximum(squares, 0)) * unit
    if np.hypot(values[0], np.sqrt(least_alpha)) >= np.sqrt(RESOLVED * squares.sum()) * unit:
        return values, U
    values, U, _, scaling, _, _ = linalg.lapack.dgejsv(upper, joba=0, jobv=3, jobr=0)
    return values * (scaling[0] / scaling[1]), U


def _decompose(factor: QRFactor, n_features: int, centred: bool, alphas: Array) -> Spectrum:
    columns = Columns.of_factor(factor, n_features, centred)
    system = Triangular.of(factor.R, columns, 0, EPS)
    if not system.space.rank:  # one direction of no length keeps the shapes usable
        no_targets = np.zeros((1, system.targets.shape[1]))
        return Spectrum(columns, np.zeros((1, n_features)), no_targets, np.ones((len(alphas), 1)))
    values, U = _left_singular(system.upper, alphas.min())
    roots = np.sqrt(alphas)[:, None]
    shrinkage = (roots / np.hypot(values, roots)) ** 2
    return Spectrum(columns, system.back_substitute(U).T, U.T @ system.targets, shrinkage)


def _block_errors(
    block: Block, spectrum: Spectrum, floors: Array, known: dict[int, Array], each_row: bool
) -> tuple[list[Array], list[tuple[float, int]]]:
    """Each chunk's errors or their squares; and the rows whose denominators are under `floors`."""
    found, doubts, start = [], [], block.start
    for errors, denominators, weight in _errors_by_chunk(block, spectrum):
        for row in known.keys() & range(start, start + len(errors)) if known else ():
            errors[row - start] = known[row]
        if denominators.min() < np.max(floors):
            margins = (denominators / floors).min(axis=1)
            doubts += [(margins[i], start + i) for i in np.flatnonzero(margins < 1).tolist()]
        found.append(errors if each_row else _squared(errors, weight))
        start += len(errors)
    return found if each_row else [np.sum(found, axis=0)], doubts


def _errors_by_chunk(block: Block, spectrum: Spectrum) -> Iterator[tuple[Array, Array, Any]]:
    """The errors, one minus the leverages, and the weights of a few rows at a time."""
    columns, directions, targets, shrinkage = spectrum
    d, (rank, k), n_alphas = columns.n_features, targets.shape, len(shrinkage)
    bias = -(directions @ columns.offset[:d])
    fit_terms = np.vstack([targets.T, _shrunk(targets, shrinkage)])
    leverage_terms = np.vstack([np.ones(rank), shrinkage])
    for chunk in chunks(block, max(rank, k * n_alphas)):
        weight = 1.0 if chunk.weight is None else chunk.weight[:, None]
        U = project(chunk.X, directions, bias, columns.shift[:d])
        fits = project(U, fit_terms)
        leverages = project(np.square(U, out=U), leverage_terms) * weight
        slack = 1 - weight * (columns.centred / columns.weight) - leverages[:, :1]
        outside = slack > FULL_LEVERAGE
        Y = chunk.y.reshape(-1, k) - columns.shift[d:] - columns.offset[d:]
        errors = fits[:, k:].reshape(-1, k, n_alphas) + ((Y - fits[:, :k]) * outside)[..., None]
        denominators = slack * outside + leverages[:, 1:]
        with np.errstate(divide="ignore", invalid="ignore"):  # such a row is refitted
            errors /= denominators[:, None]
        yield errors, denominators, chunk.weight


def _shrunk(targets: Array, shrinkage: Array) -> Array:
    """What each penalty takes from each target, with shape (n_targets * n_alphas, rank)."""
    return (targets.T[:, None] * shrinkage).reshape(-1, len(targets))


def _squared(errors: Array, weight: Array | None) -> Array:
    if weight is None:
        return np.einsum("nka,nka->ka", errors, errors)
    return np.einsum("n,nka,nka->ka", weight, errors, errors)
