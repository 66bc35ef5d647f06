"""Around Newton's method: a start from a smaller problem, fewer columns, and the warnings."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from fastml._data.rows import MemoryRows, Rows
from fastml._solvers.blas import serial_blas
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth.inference import is_separable, warn_separable
from fastml._solvers.smooth.lone_columns import merge_lone_columns
from fastml._solvers.smooth.newton import ROUGH, Newton
from fastml._solvers.smooth.problem import Problem
from fastml._solvers.smooth.row_span import RowSpan, find_span
from fastml._solvers.smooth.small import fit_if_small
from fastml._solvers.smooth.working_sets import minimise_on_working_sets, wants_working_sets

UNTHREADED_SIZE = 60  # BLAS starts no threads for so few parameters
SPAN_MARGIN = 10  # on the accuracy in the rows' span, so that one pass over X can confirm it

SAMPLE_VALUES = 1 << 21  # the sample is a copy
ROWS_PER_PARAMETER = 10  # with fewer, a sample's optimum is a poor start
FEWEST_SAMPLED = 2000  # with fewer, calls cost more than rows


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
    if not objective.penalty.l1:
        rows, basis = merge_lone_columns(rows, n_scores)
    if basis is not None and start is not None:
        start = start._replace(coef=start.coef @ basis)
    problem = Problem(rows, objective, n_scores, fit_intercept)
    if basis is None and (small := fit_if_small(problem, start, rtol, max_iter, progress)):
        return small

    def finished() -> LinearFit:
        fit = newton.fit()
        return fit if basis is None else fit._replace(coef=np.ascontiguousarray(fit.coef @ basis.T))

    with serial_blas if (rows.n_features + 1) * n_scores > UNTHREADED_SIZE else nullcontext():
        spent = 0
        if span := find_span(problem):
            start = _fit_span(span, problem, start, rtol, max_iter)
        elif start is None:
            start, spent = _fit_sample(rows, problem)
        if wants_working_sets(problem):
            fit, converged = minimise_on_working_sets(
                rows, problem, start, rtol, max_iter, progress
            )
        else:
            newton = Newton(problem, start, rtol, spent)
            converged, fit = newton.run(max_iter, progress, finished), finished()
            if is_separable(problem, newton.point.theta, newton.drift):
                warn_separable()
                return fit
    if not converged:
        advice = (
            "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
        )
        warn_unconverged("Newton's method", fit.n_iter, advice)
    return fit


def _fit_span(
    span: RowSpan, problem: Problem, start: LinearFit | None, rtol: float, max_iter: int
) -> LinearFit:
    small = Problem(span.rows, problem.objective, problem.shape[1], problem.fit_intercept)
    newton = Newton(small, start and span.reduce(start), rtol / SPAN_MARGIN)
    newton.run(max_iter, Progress())
    return span.expand(newton.fit())


def _fit_sample(rows: Rows, problem: Problem) -> tuple[LinearFit | None, int]:
    """Most of Newton's steps only get near the optimum, and a few rows show the way.

    Returns their fit, if there are rows to spare, and the steps that it took.
    """
    width, k = problem.shape
    needed = max(FEWEST_SAMPLED, ROWS_PER_PARAMETER * width * k)
    size = min(max(rows.n_rows // 32, 2 * needed), rows.n_rows // 8, SAMPLE_VALUES // width)
    if size < needed:
        return None, 0
    sample = MemoryRows(rows.take(np.linspace(0, rows.n_rows - 1, size).astype(np.intp)))
    if sample.total_weight == 0:
        return None, 0
    scale = problem.factor * rows.total_weight / sample.total_weight
    scaled = replace(problem.objective, scale=scale, mean=False)
    newton = Newton(Problem(sample, scaled, k, problem.fit_intercept), None, ROUGH)
    newton.approach()
    return newton.fit(), newton.n_steps
