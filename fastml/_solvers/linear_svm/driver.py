"""Choosing among the methods.

Newton's method is the fastest on a squared loss, unless the rows are wide or the classes all but
separable; and on a plain one with its corners rounded, if rows far outnumber columns. Dual
coordinate descent has cheap steps, but needs very many where columns differ in scale or C is large.
Each runs only where it has a chance, and only for about as long as the interior-point method would
take, which depends on none of that and then takes over.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, Rows
from fastml._data.sparse import dense_if_faster
from fastml._ext.checks import require_finite
from fastml._solvers.blas import serial_blas
from fastml._solvers.linear_svm.costs import NARROW
from fastml._solvers.linear_svm.design import MAX_FACTORED, SMALL_STEP, step_work
from fastml._solvers.linear_svm.repeats import merge_repeats
from fastml._solvers.linear_svm.rounded import suits_rounding
from fastml._solvers.linear_svm.run import Run
from fastml._solvers.moments import block_moments
from fastml._solvers.objective import LinearFit, Objective, relative_accuracy
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth import minimise
from fastml._solvers.smooth.newton import VANISHED

USUAL_ITERATIONS = 20  # of Newton's method, unless the classes are all but separable
# For each column and class, and in any case: with fewer, some class is often all but separable.
FEW_ROWS, ENOUGH_ROWS = 6, 40
SEPARATING_PULL = 5.0  # times the L1 penalty


def fit_linear_svm(
    rows: Rows,
    objective: Objective,
    n_scores: int,
    *,
    fit_intercept: bool,
    tol: float,
    max_iter: int,
    progress: Progress,
) -> LinearFit:
    """Minimise a hinge or epsilon-insensitive loss, or its square, under a unit L2 or L1 penalty.

    The relative gap reached is `tol`, or its `relative_accuracy` for a squared loss.
    """
    newton = partial(minimise, objective=objective, fit_intercept=fit_intercept, tol=tol)
    squared, l1 = objective.loss.name.startswith("squared"), objective.penalty.l1
    if squared and not rows.in_memory:
        return newton(rows, n_scores=n_scores, max_iter=max_iter, progress=progress)

    start, rows = None, dense_if_faster(rows)
    block = rows.local(f"The {objective.loss.name} loss", f"Use 'squared_{objective.loss.name}'")
    if squared and _suits_newton(block, objective, n_scores):
        patience = _Patience(progress)
        start = newton(rows, n_scores=n_scores, max_iter=max_iter, progress=patience)
        if not (patience.ran_out or _has_vanished(patience, block, objective, fit_intercept)):
            return start

    block = block if squared else merge_repeats(block)
    gap = relative_accuracy(tol) if squared else tol
    run = Run(block, objective, n_scores, fit_intercept, gap, max_iter, progress)
    with serial_blas:
        if start is not None:
            run.adopt(start)
        elif not (l1 or squared) and suits_rounding(run.X, n_scores, run.reach()):
            run.round_corners()
        if not run.solved.all():
            if start is None and not l1:
                run.rotate_if_wide()
                run.descend(run.worthwhile_epochs())
            run.finish(newton)
        fit = run.fit()
    if not fit.coef.any():  # any other result comes from passes that check X
        require_finite(block.X)
    if not (run.stopped or run.solved.all()):
        advice = (
            "Increase max_iter." if fit.n_iter == max_iter else "Rounding stopped its progress."
        )
        warn_unconverged("The linear support vector machine", fit.n_iter, advice)
    return fit


def _suits_newton(block: Block, objective: Objective, n_scores: int) -> bool:
    """Whether Newton's method should be the first to try a squared loss."""
    X, (n, d) = block.X, block.X.shape
    has_few_rows = n < min(FEW_ROWS * n_scores, ENOUGH_ROWS) * (d + 5)
    if has_few_rows and step_work(n, d) < SMALL_STEP and objective.loss.name == "squared_hinge":
        return False
    if not objective.penalty.l1:
        return d <= (NARROW if sp.issparse(X) else max(NARROW, n / 2))
    if 4 * d < n or n > MAX_FACTORED:
        return True
    # Wide rows can be separated, and will be if even a column of noise pulls hard at its weight.
    total_cost = objective.scale * (n if block.weight is None else block.weight.sum())
    squares = block_moments(Block(X), "diagonal").scatter
    largest = np.sort(squares[squares > 0])[-n:]  # as many as there are rows will do it
    typical = np.median(largest) if len(largest) else 0.0
    return bool(total_cost / n * math.sqrt(typical) < SEPARATING_PULL)


def _has_vanished(newton: "_Patience", block: Block, objective: Objective, centred: bool) -> bool:
    """Whether the rows are fitted so well that Newton's method no longer measured its error."""
    if newton.stopped or not newton.losses:
        return False
    size = 1.0
    if block.y.dtype.kind != "i":
        size = float(np.ptp(block.y) if centred else np.abs(block.y).max())
    total = block.n_rows if block.weight is None else block.weight.sum()
    return bool(newton.losses[-1] < VANISHED * objective.scale * total * size * size)


class _Patience(Progress):
    """Passes reports on, and stops Newton's method once it has taken unusually long."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress, self.watched = progress, progress.watched
        self.stopped = self.ran_out = False

    def iterations(self, limit: int) -> Iterable[int]:
        return self.progress.iterations(limit)

    def report(self, loss: float, solution: Callable[[], Any] | None = None) -> bool:
        super().report(loss)
        self.stopped = self.progress.report(loss, solution)
        self.ran_out = not self.stopped and len(self.losses) >= USUAL_ITERATIONS
        return self.stopped or self.ran_out
