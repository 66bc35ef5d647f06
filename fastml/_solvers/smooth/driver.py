"""Around Newton's method: a start from a sample, working sets, and the warnings."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.margins import Order
from fastml._solvers.blas import serial_blas
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth.curvature import Diagonal
from fastml._solvers.smooth.inference import is_separable, warn_separable
from fastml._solvers.smooth.newton import Newton
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

UNTHREADED_SIZE = 60  # BLAS starts no threads for so few parameters

SAMPLE_VALUES = 1 << 21  # the sample is a copy
ROWS_PER_PARAMETER = 10  # with fewer, a sample's optimum is a poor start
FEWEST_SAMPLED = 2000  # with fewer, calls cost more than rows
ROUGH = 1e-3  # relative accuracy of a fit that is only a start
ROUGH_ITERATIONS = 12

WIDE = 400  # columns from which working sets pay
FIRST_SET_DENSE = 100
FIRST_SET_SPARSE = 4000  # a pass over these costs little more, as rare columns are short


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
    problem = Problem(rows, objective, n_scores, fit_intercept)
    rtol = relative_accuracy(tol)
    with serial_blas if (rows.n_features + 1) * n_scores > UNTHREADED_SIZE else nullcontext():
        spent = 0
        if start is None and (pilot := _fit_sample(rows, objective, problem)):
            start, spent = pilot.fit(), pilot.n_steps
        if problem.l1 is not None and rows.n_features >= WIDE:
            fit, converged = _on_working_sets(
                rows, objective, problem, start, rtol, max_iter, progress
            )
        else:
            newton = Newton(problem, start, rtol, spent)
            converged, fit = newton.run(max_iter, progress), newton.fit()
            if is_separable(problem, newton.point.theta, newton.drift):
                warn_separable()
                return fit
    if not converged:
        advice = "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
        warn_unconverged("Newton's method", fit.n_iter, advice)
    return fit


def _fit_sample(rows: Rows, objective: Objective, problem: Problem) -> Newton | None:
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
    scaled = replace(objective, scale=scale, mean=False)
    newton = Newton(Problem(sample, scaled, k, problem.fit_intercept), None, ROUGH)
    newton.run(ROUGH_ITERATIONS, Progress())
    return newton


def _on_working_sets(
    rows: Rows,
    objective: Objective,
    problem: Problem,
    start: LinearFit | None,
    rtol: float,
    max_iter: int,
    progress: Progress,
) -> tuple[LinearFit, bool]:
    """Solve on a few columns; add those whose zero weights are not optimal; repeat."""
    fit = start or problem.fit(problem.origin())
    point = problem.evaluate(problem.parameters(fit), Order.DIAGONAL)
    columns, rough = _choose_columns(problem, point)
    for iteration in progress.iterations(max_iter):
        whole = len(columns) > rows.n_features // 2
        if whole:
            columns, rough = np.arange(rows.n_features), False
        subset = rows if whole else rows.derive(_keep_columns, columns)
        newton = Newton(
            Problem(subset, objective, problem.shape[1], problem.fit_intercept),
            LinearFit(fit.coef[:, columns], fit.intercept),
            max(rtol, ROUGH) if rough else rtol,
        )
        converged = newton.run(ROUGH_ITERATIONS if rough else max_iter, Progress())
        part = newton.fit()
        fit = LinearFit(np.zeros_like(fit.coef), part.intercept, iteration)
        fit.coef[:, columns] = part.coef

        point = problem.evaluate(problem.parameters(fit), Order.DIAGONAL)
        if progress.report(problem.factor * point.value, fit._replace):
            return fit, True
        if not rough and not np.delete(problem.steepest(point)[:-1], columns, axis=0).any():
            return fit, converged
        # Near the end no column leaves, so that the sets cannot cycle.
        kept = columns[:0] if rough else columns
        columns, rough = _choose_columns(problem, point)
        columns, rough = np.union1d(columns, kept), rough and not len(kept)
    return fit, False


def _choose_columns(problem: Problem, point: Point) -> tuple[Array, bool]:
    """The columns in use and the most promising others; and whether some that promise are left."""
    assert problem.l1 is not None
    model = Diagonal(problem, point.curvature)
    strength = problem.l1[0, 0]
    pull = np.maximum(np.abs(model.centred(point.gradient)), np.abs(point.gradient))[:-1]
    surplus = pull - strength
    promise = np.where(surplus > 0, surplus * np.sqrt(model.inverse[:-1]), surplus).max(axis=1)
    in_use = point.theta[:-1].any(axis=1)
    promise[in_use] = np.inf
    limit = FIRST_SET_SPARSE if problem.rows.is_sparse else FIRST_SET_DENSE
    limit = max(limit, 2 * int(in_use.sum()))
    candidates = max(1, int((promise > -strength / 3).sum()))
    count = min(limit, candidates)
    return np.sort(np.argpartition(-promise, count - 1)[:count]), int((promise > 0).sum()) > limit


def _keep_columns(block: Block, columns: Array) -> Block:
    X = block.X
    X = X.take(columns, axis=1) if isinstance(X, np.ndarray) and X.flags.c_contiguous else X[:, columns]
    return Block(X, block.y, block.weight, block.start)
