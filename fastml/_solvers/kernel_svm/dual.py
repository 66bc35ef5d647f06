"""Setting up the SVM dual for each pair of classes, and running its solver to the end.

    minimise ½ βᵀKβ - tᵀβ + ε‖β‖₁   subject to   Σβ = 0,   lower ≤ β ≤ upper

For a pair of classes t is 1 in the first and -1 in the second, β has the sign of t, and ε is 0.
For a regression t is the target, and β may have either sign.
"""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastml._ext.svm_dual import Problems, Solver, Status, Team
from fastml._ext.svm_gram import Gram
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array

ROUNDOFF_32, ROUNDOFF_64 = 2.0**-24, 2.0**-53
# C is lowered to where rounding moves a decision value by this much of the targets' spread.
RESOLUTION = 1e-3
# With no max_iter, a problem gets the time of this many pair updates, and this many more a row.
BASE_EFFORT, EFFORT_PER_ROW = 50_000_000, 10_000
# Pairs this small, or this many, keep threads busier side by side than one at a time.
SMALL_PAIR, MANY_PAIRS = 4096, 10
MIN_BATCH, MAX_BATCHES = 64, 100  # of pairs solved side by side between two reports
SCALING_ADVICE = "Scale X, for example with StandardScaler, or lower C."


class Settings(NamedTuple):
    C: float
    tol: float
    max_iter: int  # updates for each problem; -1 for no limit
    shrinking: bool
    cache_bytes: float


class Dual(NamedTuple):
    rows: Array  # those that have weight, class by class
    starts: Array  # of each class in `rows`, and their end
    target: Array  # like `weight`, in the order of `rows`
    weight: Array
    epsilon: float | None  # None for classes
    centre: float = 0.0  # what was subtracted from the targets
    spread: float = 1.0


class Solution(NamedTuple):
    """In libsvm's layout, where a pair's decision value is positive for its first class."""

    support: Array
    counts: Array  # support vectors in each class
    coef: Array  # (classes - 1, support vectors)
    intercept: Array
    n_updates: Array
    converged: bool


def classification_dual(codes: Array, n_classes: int, weight: Array | None) -> Dual:
    rows = np.argsort(codes, kind="stable")
    if weight is not None:
        rows = rows[weight[rows] > 0]
    starts = np.searchsorted(codes[rows], np.arange(n_classes + 1))
    ones = np.ones(len(rows))
    return Dual(rows, starts, ones, ones if weight is None else weight[rows], None)


def regression_dual(y: Array, weight: Array | None, epsilon: float) -> Dual:
    rows = np.arange(len(y)) if weight is None else np.flatnonzero(weight)
    y, weight = y[rows], np.ones(len(rows)) if weight is None else weight[rows]
    centre, spread = _middle(y), float(y.max() / 2 - y.min() / 2)
    starts = np.array([0, len(rows), len(rows)], np.intp)
    return Dual(rows, starts, y - centre, weight, epsilon, centre, spread or 1.0)


def solve_dual(gram: Gram, dual: Dual, settings: Settings, progress: Progress) -> Solution:
    """Each report gives the sum of the pairs' objectives; those not yet begun count as zero."""
    problems, C = _problems(gram, dual, settings)
    solver = Solver(problems, gram, settings.cache_bytes)
    side_by_side = (
        problems.count > 1
        and (problems.largest <= SMALL_PAIR or problems.count >= MANY_PAIRS)
        and 2 * solver.kernel_bytes <= settings.cache_bytes
    )

    def solution() -> Solution:
        if not side_by_side:
            solver.store()
        return _solution(problems, dual)

    steps = _in_batches(problems, solver, settings) if side_by_side else _in_turn(problems, solver)
    for objective in steps:
        if progress.report(objective, solution):
            return solution()
    _review(problems, dual, settings, C)
    return _solution(problems, dual)


def _in_turn(problems: Problems, solver: Solver) -> Iterator[float]:
    earlier = 0.0
    for pair in range(problems.count):
        solver.start(pair)
        while not solver.step():
            yield earlier + problems.objective[pair]
        _require_solvable(problems, pair, pair + 1)
        earlier += problems.objective[pair]
        yield earlier


def _in_batches(problems: Problems, solver: Solver, settings: Settings) -> Iterator[float]:
    team = Team(solver, settings.cache_bytes)
    size = max(MIN_BATCH, problems.count // MAX_BATCHES)
    for start in range(0, problems.count, size):
        team.solve(start, start + size)
        _require_solvable(problems, start, start + size)
        yield float(np.sum(problems.objective))


def _problems(gram: Gram, dual: Dual, settings: Settings) -> tuple[Problems, float]:
    """The problems, and the C that bounds them: the one asked for, if float64 can resolve it."""
    n_rows, magnitude = len(dual.rows), gram.magnitudes()[dual.rows]
    with np.errstate(over="ignore"):
        kernel_size = max(float(np.square(magnitude).sum()) / n_rows, 1e-300)
    if not kernel_size < math.inf:
        raise ValueError(f"The kernel's values overflow. {SCALING_ADVICE}")
    typical_weight = _middle(dual.weight)
    noise = ROUNDOFF_64 * math.sqrt(n_rows) * kernel_size / dual.spread
    C = min(settings.C, RESOLUTION / max(noise, 1e-250) / typical_weight)
    upper = C * dual.weight
    tol, epsilon = settings.tol * min(dual.spread, 1.0), dual.epsilon or 0.0
    sizes = (kernel_size, C * typical_weight, dual.spread, max(magnitude.max(), upper.max()))
    problems = Problems(
        dual.rows,
        dual.starts,
        dual.target,
        np.zeros(n_rows) if dual.epsilon is None else -upper,
        upper,
        magnitude,
        epsilon=epsilon,
        tol=tol,
        max_updates=settings.max_iter if settings.max_iter >= 0 else 2**62,
        max_effort=math.inf if settings.max_iter >= 0 else BASE_EFFORT + EFFORT_PER_ROW * n_rows,
        shrinking=settings.shrinking,
        single=(
            all(1e-9 < size < 1e9 for size in sizes)
            and ROUNDOFF_32 * (C * typical_weight * kernel_size + 64 * epsilon) < tol
        ),
        hard=math.inf == settings.C,
    )
    return problems, C


def _middle(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def _require_solvable(problems: Problems, start: int, stop: int) -> None:
    status = problems.status[start:stop]
    if Status.OVERFLOWED in status:
        raise ValueError(f"The SVM's objective overflows. {SCALING_ADVICE}")
    if Status.UNBOUNDED in status:
        raise ValueError(
            "C=inf asks for a hard margin, but this kernel cannot separate the classes (or, in a "
            "regression, fit every row to within epsilon). Use a finite C or a richer kernel."
        )


def _review(problems: Problems, dual: Dual, settings: Settings, C: float) -> None:
    """Say where the result is not the optimum that was asked for."""
    if Status.OUT_OF_UPDATES in problems.status:
        if math.inf == settings.C and settings.max_iter < 0:
            raise ValueError(
                "C=inf asks for a hard margin, but none was found: this kernel can barely "
                "separate the data, if at all. Use a finite C."
            )
        advice = SCALING_ADVICE if settings.max_iter < 0 else "Increase max_iter, or scale X."
        warn_unconverged("The SVM solver", max(problems.n_updates), advice)
        return
    violation = max(problems.violation)
    if C < settings.C and (np.abs(problems.coef) == C * dual.weight).any():
        trouble = f"C={settings.C:g}, so the fit used C={C:.3g}"
    elif violation > max(settings.tol, RESOLUTION * dual.spread):
        trouble = f"tol={settings.tol:g}, so the KKT conditions hold only to {violation:.3g}"
    else:
        return
    warnings.warn(
        f"The kernel's values are too large for float64 to resolve {trouble}. {SCALING_ADVICE}",
        ConvergenceWarning,
        stacklevel=2,
    )


def _solution(problems: Problems, dual: Dual) -> Solution:
    coef = np.asarray(problems.coef)
    used = np.flatnonzero(coef.any(axis=0))
    ends = np.searchsorted(used, dual.starts)
    return Solution(
        dual.rows[used],
        ends[1:] - ends[:-1],
        coef.take(used, axis=1),
        np.asarray(problems.intercept) + dual.centre,
        np.array(problems.n_updates),
        all(status == Status.CONVERGED for status in problems.status),
    )
