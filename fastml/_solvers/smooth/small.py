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
    if max_iter == 0 or not _suits(problem):
        return None
    block, intercept = problem.rows.local("", ""), problem.fit_intercept
    data = block.X, block.y, block.weight
    loss_pass = prepare_pass(*data, problem.loss, 1, Order.BLOCKS, problem.shift, intercept)
    theta = problem.origin() if start is None else problem.parameters(start)
    max_steps = min(max_iter, MAX_STEPS)
    found = whole_steps(loss_pass, theta, problem.least_l2, intercept, rtol, max_steps)
    if found is None:
        return None
    thetas, values = found
    first = min(len(values) - 1, 1)  # the start counts as an iteration only if it is the optimum
    for n_iter in progress.iterations(len(values) - first):
        fit = partial(problem.fit, thetas[first + n_iter - 1], n_iter)
        if progress.report(problem.factor * values[first + n_iter - 1], fit):
            break
    return fit()


def _suits(problem: Problem) -> bool:
    rows, (width, k), l2 = problem.rows, problem.shape, problem.objective.penalty.l2
    is_small = rows.n_rows * (width + ROW_OVERHEAD) ** 2 <= MOST_WORK
    is_ridge = isinstance(l2, float) and l2 > 0 and not problem.l1
    is_at_hand = rows.in_memory and not rows.is_sparse
    return is_small and is_ridge and is_at_hand and k == 1 and problem.is_logistic
