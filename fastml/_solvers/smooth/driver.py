"""Around Newton's method: a start from a sample, fewer columns, and the warnings."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from fastml._data.features import as_features
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._solvers.blas import serial_blas
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth.inference import is_separable, warn_separable
from fastml._solvers.smooth.newton import ROUGH, Newton
from fastml._solvers.smooth.problem import Problem
from fastml._solvers.smooth.working_sets import WIDE, minimise_on_working_sets
from fastml._typing import Matrix

UNTHREADED_SIZE = 60  # BLAS starts no threads for so few parameters

SAMPLE_VALUES = 1 << 21  # the sample is a copy
ROWS_PER_PARAMETER = 10  # with fewer, a sample's optimum is a poor start
FEWEST_SAMPLED = 2000  # with fewer, calls cost more than rows

FEWEST_MERGED = 10_000  # parameters whose removal repays a sparse product


def minimise(
    rows: Rows,
    objective: Objective,
    n_scores: int,
    *,
    fit_intercept: bool,
    tol: float,
    max_iter: int,
    progress: Progress,
    start: LinearFit | None = None,
) -> LinearFit:
    """The optimum, to the `relative_accuracy` of `tol`. Warns if that is not reached."""
    rtol, basis = relative_accuracy(tol), None
    if rows.is_sparse and rows.in_memory and not objective.penalty.l1:
        basis = rows.reduce(_lone_column_basis, n_scores)
    if basis is not None:
        rows = rows.derive(_in_basis, basis)
        start = start and start._replace(coef=start.coef @ basis)
    problem = Problem(rows, objective, n_scores, fit_intercept)

    def finished() -> LinearFit:
        fit = newton.fit()
        return fit if basis is None else fit._replace(coef=np.ascontiguousarray(fit.coef @ basis.T))

    with serial_blas if (rows.n_features + 1) * n_scores > UNTHREADED_SIZE else nullcontext():
        spent = 0
        if start is None and (pilot := _fit_sample(rows, problem)):
            start, spent = pilot.fit(), pilot.n_steps
        if problem.l1 and rows.n_features >= WIDE:
            fit, converged = minimise_on_working_sets(rows, problem, start, rtol, max_iter, progress)
        else:
            newton = Newton(problem, start, rtol, spent)
            converged, fit = newton.run(max_iter, progress, finished), finished()
            if is_separable(problem, newton.point.theta, newton.drift):
                warn_separable()
                return fit
    if not converged:
        advice = "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
        warn_unconverged("Newton's method", fit.n_iter, advice)
    return fit


def _fit_sample(rows: Rows, problem: Problem) -> Newton | None:
    """Most of Newton's steps only get near the optimum, and a few rows show the way."""
    width, k = problem.shape
    needed = max(FEWEST_SAMPLED, ROWS_PER_PARAMETER * width * k)
    size = min(max(rows.n_rows // 32, 2 * needed), rows.n_rows // 8, SAMPLE_VALUES // width)
    if size < needed:
        return None
    sample = MemoryRows(rows.take(np.linspace(0, rows.n_rows - 1, size).astype(np.intp)))
    if sample.total_weight == 0:
        return None
    scale = problem.factor * rows.total_weight / sample.total_weight
    scaled = replace(problem.objective, scale=scale, mean=False)
    newton = Newton(Problem(sample, scaled, k, problem.fit_intercept), None, ROUGH)
    newton.approach()
    return newton


def _lone_column_basis(block: Block, n_scores: int) -> Matrix | None:
    """Fewer, orthonormal columns that span X's rows, if that saves enough.

    Most of a vocabulary, or of a hashed one, occurs in one row or in none. Under an L2 penalty
    the columns that a row has to itself act as one.
    """
    X = block.X
    if X.shape[1] * n_scores < max(X.nnz / 2, FEWEST_MERGED):
        return None
    counts = np.bincount(X.indices, minlength=X.shape[1])
    shared = np.flatnonzero(counts > 1)
    lone = np.flatnonzero((counts == 1)[X.indices] & (X.data != 0))
    owners = np.searchsorted(X.indptr, lone, side="right")
    _, firsts, groups = np.unique(owners, return_index=True, return_inverse=True)
    width = len(shared) + len(firsts)
    if not len(shared) or width > 0.7 * X.shape[1]:
        return None
    values = X.data[lone].astype(np.float64)
    with np.errstate(invalid="ignore"):  # the first pass reports values that are not finite
        values /= np.hypot.reduceat(np.abs(values), firsts)[groups]
    places = np.r_[shared, X.indices[lone]], np.r_[np.arange(len(shared)), len(shared) + groups]
    return sp.csr_array((np.r_[np.ones(len(shared)), values], places), shape=(X.shape[1], width))


def _in_basis(block: Block, basis: Matrix) -> Block:
    X = as_features((sp.csr_array(block.X) @ basis).tocsc())  # converting back sorts each row
    return Block(X, block.y, block.weight, block.start)
