"""A short cut for small, penalised logistic fits of two classes."""

from functools import partial

from fastml._ext.margins import Order, prepare_pass
from fastml._ext.small_newton import whole_steps
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.problem import Problem

MOST_WORK = 800_000  # rows times squared width; beyond it, saving steps counts for more than calls
ROW_OVERHEAD = 8  # in columns
MAX_STEPS = 16


def fit_if_small(
    problem: Problem, start: LinearFit | None, rtol: float, max_iter: int, progress: Progress
) -> LinearFit | None:
    """The certified optimum; or None, with nothing reported, if it is not so easily had."""
    rows, (width, k), l2 = problem.rows, problem.shape, problem.objective.penalty.l2
    if (
        rows.n_rows * (width + ROW_OVERHEAD) ** 2 > MOST_WORK
        or rows.is_sparse
        or not rows.in_memory
    ):
        return None
    if k > 1 or not problem.is_logistic or problem.l1 or not (isinstance(l2, float) and l2):
        return None
    block, intercept = rows.local("", ""), problem.fit_intercept
    data = block.X, block.y, block.weight
    loss_pass = prepare_pass(*data, problem.loss, 1, Order.BLOCKS, problem.shift, intercept)
    theta = problem.origin() if start is None else problem.parameters(start)
    found = whole_steps(
        loss_pass, theta, problem.least_l2, intercept, rtol, min(max_iter, MAX_STEPS)
    )
    if found is None or max_iter == 0:
        return None
    thetas, values = found
    first = min(len(values) - 1, 1)  # the start counts as an iteration only if it is the optimum
    for n_iter in progress.iterations(len(values) - first):
        fit = partial(problem.fit, thetas[first + n_iter - 1], n_iter)
        if progress.report(problem.factor * values[first + n_iter - 1], fit):
            break
    return fit()
