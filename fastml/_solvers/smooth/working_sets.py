"""An L1 penalty on many columns: solve on a few, add those whose zeros are not optimal, repeat."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.columnwise import select_columns
from fastml._ext.margins import Order
from fastml._solvers.loss_sums import count_stored
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.curvature import Diagonal
from fastml._solvers.smooth.newton import ROUGH, Newton
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

WIDE = 400  # columns from which working sets pay
LONG = 100  # values for each sparse weight: beyond it, a pass costs as much on a set, plus a copy
FIRST_SET_DENSE = 100
FIRST_SET_SPARSE = 16_000  # rare columns are short, so a pass over these costs little more
NEARLY = 0.8  # a zero whose gradient is this share of the penalty may well move yet
SETTLED = 1e-3  # of the objective: when unused columns promise less, the set is nearly final


class Choice(NamedTuple):
    columns: Array  # a mask
    promise: float  # what the unused columns would gain, each by itself, relatively


def wants_working_sets(problem: Problem) -> bool:
    rows, (width, k) = problem.rows, problem.shape
    if not problem.l1 or rows.n_features < WIDE:
        return False
    return not rows.is_sparse or count_stored(rows) < LONG * width * k


def minimise_on_working_sets(
    rows: Rows,
    problem: Problem,
    start: LinearFit | None,
    rtol: float,
    max_iter: int,
    progress: Progress,
) -> tuple[LinearFit, bool]:
    """The fit, and whether it converged. An iteration is one set."""
    fit = (start or problem.fit(problem.origin()))._replace(n_iter=0)
    point = problem.evaluate(problem.parameters(fit), Order.DIAGONAL)
    columns, is_final = np.zeros(rows.n_features, bool), False
    for iteration in progress.iterations(max_iter):
        choice, last_columns = _choose(problem, point), columns
        # Near the end no column leaves, so that the sets cannot cycle.
        columns = choice.columns | columns if is_final else choice.columns
        is_final = is_final or choice.promise < SETTLED or not (columns & ~last_columns).any()
        subset = rows
        if columns.mean() > 0.5:
            columns[:], is_final = True, True
        else:
            subset = rows.derive(_keep_columns, columns)
        newton = Newton(
            Problem(subset, problem.objective, problem.shape[1], problem.fit_intercept),
            LinearFit(fit.coef[:, columns], fit.intercept),
            rtol if is_final else min(ROUGH, choice.promise * ROUGH / 10),
        )
        if is_final:
            converged = newton.run(max_iter, Progress())
        else:
            newton.approach()
        part = newton.fit()
        fit = LinearFit(np.zeros_like(fit.coef), part.intercept, iteration)
        fit.coef[:, columns] = part.coef

        if progress.report(problem.factor * newton.point.value, partial(LinearFit, *fit)):
            return fit, True
        if subset is not rows:
            point = problem.evaluate(problem.parameters(fit), Order.DIAGONAL)
        if is_final and not (np.abs(point.gradient[:-1][~columns]) > problem.l1).any():
            return (fit, True) if converged else (fit._replace(n_iter=part.n_iter), False)
    return fit, False


def _choose(problem: Problem, point: Point) -> Choice:
    """The columns in use, and as many again of the most promising others."""
    model = Diagonal(problem, point.curvature, problem.l2)
    pull = np.maximum(np.abs(model.centred(point.gradient)), np.abs(point.gradient))[:-1]
    in_use = np.count_nonzero(point.theta[:-1], axis=1) > 0
    others = np.flatnonzero(~in_use & (pull > NEARLY * problem.l1).any(axis=1))
    surplus = pull[others] - problem.l1
    merit = (surplus * np.sqrt(model.inverse[others])).max(axis=1)
    promise = float(np.square(merit[merit > 0]).sum()) / (2 * point.value) if len(others) else 0.0

    rows = problem.rows
    room = max(FIRST_SET_SPARSE if rows.is_sparse else FIRST_SET_DENSE, int(in_use.sum()))
    if not rows.is_sparse and rows.n_rows > 4 * rows.n_features:  # all of them may well stay
        room = max(room, len(others) if len(others) > 0.9 * rows.n_features else 0)
    in_use[others[np.argsort(-merit)[:room]]] = True
    in_use[0] |= not in_use.any()
    return Choice(in_use, promise)


def _keep_columns(block: Block, columns: Array) -> Block:
    return Block(select_columns(block.X, columns), block.y, block.weight, block.start)
