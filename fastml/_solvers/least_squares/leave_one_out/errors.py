"""The choice of a route, and the pass that finds the errors."""

import numpy as np

from fastml._data.rows import Block, add_each
from fastml._memory import require_memory
from fastml._solvers.blas import factor_threads
from fastml._solvers.least_squares.leave_one_out.held_out import held_out_errors
from fastml._solvers.least_squares.leave_one_out.tall import Inverses, Spectrum
from fastml._solvers.least_squares.leave_one_out.wide import errors_from_rows
from fastml._solvers.least_squares.problem import SPARSE_QR_WORK, LeastSquares
from fastml._solvers.least_squares.residuals import chunks
from fastml._typing import Array

Doubt = tuple[int, Array]  # a row, and for each alpha its denominator over the floor
Known = dict[int, tuple[Array, Array]]  # for a row: some alphas' indices, and its errors at them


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
    return _errors_by(inverses, problem, alphas, each_row)


def _by_rows(problem: LeastSquares, alphas: Array, each_row: bool) -> list[Array] | None:
    rows = problem.rows
    if not (problem.is_wide and rows.in_memory) or problem.row_gram is None:
        return None
    insist = rows.is_sparse and problem.work > SPARSE_QR_WORK
    errors = errors_from_rows(problem.block, problem.row_gram, alphas, insist)
    if errors is None:
        return None
    return [errors if each_row else _squared(errors, problem.block.weight)]


def _by_spectrum(problem: LeastSquares, alphas: Array, each_row: bool) -> list[Array]:
    factor, n_rows = problem.factor, problem.rows.count_weighted()
    spectrum = Spectrum.of(factor, problem.columns_of(factor), alphas, n_rows)
    return _errors_by(spectrum, problem, alphas, each_row)


def _errors_by(
    form: Inverses | Spectrum, problem: LeastSquares, alphas: Array, each_row: bool
) -> list[Array]:
    """One pass; and if that leaves rows in doubt, a fit without them and another pass."""
    rows = problem.rows
    found, doubts = rows.reduce(_block_errors, form, {}, each_row, merge=add_each)
    if not doubts:
        return found
    picks, margins = map(np.array, zip(*doubts))
    doubted = np.flatnonzero((margins < 1).any(axis=0))
    groups = [picks]
    if len(picks) == rows.count_weighted():  # a fit needs a row, so the mildest goes alone
        stays = margins.min(axis=1).argmax()
        groups = [np.delete(picks, stays), picks[[stays]]]
    known: Known = {}
    for group in groups:
        errors = held_out_errors(problem, group, alphas[doubted])
        known |= {row: (doubted, own) for row, own in zip(group.tolist(), errors)}
    return rows.reduce(_block_errors, form, known, each_row, merge=add_each)[0]


def _block_errors(
    block: Block, form: Inverses | Spectrum, known: Known, each_row: bool
) -> tuple[list[Array], list[Doubt]]:
    """Each chunk's errors or their squares; and the rows with a denominator under its floor."""
    found: list[Array] = []
    doubts: list[Doubt] = []
    for chunk in chunks(block, form.width):
        start, (errors, denominators) = chunk.start, form.residuals(chunk)
        with np.errstate(divide="ignore", invalid="ignore"):  # such a row is doubted
            errors /= denominators[:, None]
        for row in known.keys() & range(start, start + len(errors)) if known else ():
            errors[row - start][:, known[row][0]] = known[row][1]
        if denominators.min() < form.floors.max():
            margins = denominators / form.floors
            low = np.flatnonzero(margins.min(axis=1) < 1)
            doubts += zip((start + low).tolist(), margins[low])
        found.append(errors if each_row else _squared(errors, chunk.weight))
    return found if each_row else [np.sum(found, axis=0)], doubts


def _squared(errors: Array, weight: Array | None) -> Array:
    if weight is None:
        return np.einsum("nka,nka->ka", errors, errors)
    return np.einsum("n,nka,nka->ka", weight, errors, errors)
