"""The choice of a route, and the pass that finds the errors."""

import numpy as np

from fastml._data.rows import Block, add_each
from fastml._ext.products import project
from fastml._memory import require_memory
from fastml._solvers.blas import factor_threads
from fastml._solvers.least_squares.leave_one_out.tall import Inverses, Spectrum
from fastml._solvers.least_squares.leave_one_out.wide import errors_from_rows
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._solvers.least_squares.residuals import chunks
from fastml._typing import Array

MAX_REFITS = 16  # of rows whose leverage is too near 1, the worst first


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
        found = (
            _by_inverses(problem, alphas, each_row)
            or _by_rows(problem, alphas, each_row)
            or _by_spectrum(problem, alphas, each_row)
        )
    return np.concatenate(found) if each_row else np.sum(found, axis=0)


def _by_inverses(problem: LeastSquares, alphas: Array, each_row: bool) -> list[Array] | None:
    rows = problem.rows
    if rows.is_sparse or problem.factor_is_the_data:
        return None
    if not Inverses.pay(rows.n_rows, rows.n_features, len(alphas)):
        return None
    if (inverses := problem.gram and Inverses.of(problem.gram, alphas)) is None:
        return None
    found, doubts = rows.reduce(_block_errors, inverses, {}, each_row, merge=add_each)
    return None if doubts else found


def _by_rows(problem: LeastSquares, alphas: Array, each_row: bool) -> list[Array] | None:
    rows = problem.rows
    if not (problem.is_wide and rows.in_memory) or problem.row_gram is None:
        return None
    errors = errors_from_rows(problem.block, problem.row_gram, alphas, rows.is_sparse)
    if errors is None:
        return None
    return [errors if each_row else _squared(errors, problem.block.weight)]


def _by_spectrum(problem: LeastSquares, alphas: Array, each_row: bool) -> list[Array]:
    rows, factor = problem.rows, problem.factor
    spectrum = Spectrum.of(factor, problem.columns_of(factor), alphas, problem.is_wide)
    found, doubts = rows.reduce(_block_errors, spectrum, {}, each_row, merge=add_each)
    if doubts:
        known = {row: _refit(problem, row, alphas) for _, row in sorted(doubts)[:MAX_REFITS]}
        found, _ = rows.reduce(_block_errors, spectrum, known, each_row, merge=add_each)
    return found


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


def _block_errors(
    block: Block, form: Inverses | Spectrum, known: dict[int, Array], each_row: bool
) -> tuple[list[Array], list[tuple[float, int]]]:
    """Each chunk's errors or their squares; and the rows with a denominator under its floor."""
    found, doubts = [], []
    for chunk in chunks(block, form.width):
        start, (errors, denominators) = chunk.start, form.residuals(chunk)
        with np.errstate(divide="ignore", invalid="ignore"):  # such a row is doubted
            errors /= denominators[:, None]
        for row in known.keys() & range(start, start + len(errors)) if known else ():
            errors[row - start] = known[row]
        if denominators.min() < form.floors.max():
            margins = (denominators / form.floors).min(axis=1)
            doubts += [(margins[i], start + i) for i in np.flatnonzero(margins < 1).tolist()]
        found.append(errors if each_row else _squared(errors, chunk.weight))
    return found if each_row else [np.sum(found, axis=0)], doubts


def _squared(errors: Array, weight: Array | None) -> Array:
    if weight is None:
        return np.einsum("nka,nka->ka", errors, errors)
    return np.einsum("n,nka,nka->ka", weight, errors, errors)
