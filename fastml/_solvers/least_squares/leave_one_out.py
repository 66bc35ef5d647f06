"""Each row's error when ridge regression is fitted without it, for many penalties at once.

With the weighted, centred X = U S V', the error is the row's residual over one minus its
leverage. Both are split into a part outside the span of U, which is the same for every penalty,
and a part within it that is a multiple of alpha / (s² + alpha), so that nothing cancels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastml._data.rows import Block
from fastml._ext.products import project
from fastml._memory import require_memory
from fastml._solvers.least_squares.columns import EPS, Columns
from fastml._solvers.least_squares.dual import RowGram
from fastml._solvers.least_squares.factored import Triangular
from fastml._solvers.least_squares.normal import TRUSTED, Cholesky
from fastml._solvers.least_squares.problem import TINY_WORK, LeastSquares, lapack_threads
from fastml._solvers.least_squares.residuals import chunks
from fastml._solvers.qr import QRFactor
from fastml._typing import Array

FEW_ALPHAS = 6  # an inverse for each is then cheaper than the eigenvectors
RESOLVED = 1e-9  # the least eigenvalue plus alpha, over the trace, that squaring preserves
FULL_LEVERAGE = 1e-10  # nearer to 1 than this, a leverage is 1 but for rounding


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
    size = min(rows.n_rows, rows.n_features)
    require_memory(40 * size**2, f"Leave-one-out at rank {size}", "Pass cv=5 to use folds instead.")
    with lapack_threads(size):
        if problem.is_wide and problem.work > TINY_WORK and problem.row_gram is not None:
            errors = _errors_from_rows(problem.block, problem.row_gram, alphas, rows.is_sparse)
            if errors is not None:
                return errors if each_row else _squared(errors, problem.block.weight)
        spectrum = _decompose(problem.factor, rows.n_features, problem.centred, alphas)
        if each_row:
            return np.concatenate(
                [errors for errors, _ in _errors_by_chunk(problem.block, spectrum)]
            )
        return rows.reduce(_block_squares, spectrum)


def _errors_from_rows(block: Block, gram: RowGram, alphas: Array, sparse: bool) -> Array | None:
    """With H = (Z Z' + alpha I)⁻¹, the errors are H y over H's diagonal. None if that is unsafe."""
    Y = block.y.reshape(block.n_rows, -1)
    targets = gram.centred(Y - Y[gram.kept[0]] * gram.null.any())
    found = _by_inversion(gram, targets, alphas) if len(alphas) <= FEW_ALPHAS else None
    if found is None:
        found = _by_eigenvectors(gram, targets, alphas, insist=sparse)
    if found is None:
        return None
    errors = np.zeros((*Y.shape, len(alphas)))
    errors[gram.kept] = found / gram.roots[..., None]
    return errors


def _by_inversion(gram: RowGram, targets: Array, alphas: Array) -> Array | None:
    lift = gram.products.diagonal().mean()
    lifted, errors = gram.lifted(lift), []
    for alpha in alphas:
        cholesky = Cholesky.of(lifted, alpha)
        if cholesky.condition > TRUSTED:
            return None
        solved = cholesky.solve(targets)
        root = linalg.lapack.dtrtri(cholesky.upper, overwrite_c=True)[0]
        diagonal = np.einsum("ij,ij->i", root, root)[:, None] / cholesky.sizes**2
        errors.append(solved / (diagonal - gram.null**2 / (lift + alpha)))
    return np.stack(errors, axis=-1)


def _by_eigenvectors(gram: RowGram, targets: Array, alphas: Array, insist: bool) -> Array | None:
    """U is square, so nothing lies outside it."""
    trace = gram.products.trace()
    squares, U = linalg.eigh(gram.lifted(2 * trace + alphas.min()), driver="evd", overwrite_a=True)
    if gram.null.any():  # it now has the largest eigenvalue
        squares, U = squares[:-1], U[:, :-1]
    if squares[0] + alphas.min() < RESOLVED * trace and not insist:
        return None
    shrinkage = alphas[:, None] / (np.maximum(squares, 0) + alphas[:, None])
    residuals = project(U, _shrunk(U.T @ targets, shrinkage))
    return residuals.reshape(len(U), -1, len(alphas)) / project(U * U, shrinkage)[:, None]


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


def _errors_by_chunk(block: Block, spectrum: Spectrum) -> Iterator[tuple[Array, Array | None]]:
    """The errors and the weights of a few rows at a time."""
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
        errors /= (slack * outside + leverages[:, 1:])[:, None]
        yield errors, chunk.weight


def _shrunk(targets: Array, shrinkage: Array) -> Array:
    """What each penalty takes from each target, with shape (n_targets * n_alphas, rank)."""
    return (targets.T[:, None] * shrinkage).reshape(-1, len(targets))


def _squared(errors: Array, weight: Array | None) -> Array:
    if weight is None:
        return np.einsum("nka,nka->ka", errors, errors)
    return np.einsum("n,nka,nka->ka", weight, errors, errors)


def _block_squares(block: Block, spectrum: Spectrum) -> Array:
    return np.sum([_squared(*chunk) for chunk in _errors_by_chunk(block, spectrum)], axis=0)
