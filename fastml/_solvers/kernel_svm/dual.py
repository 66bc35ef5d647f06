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

from fastml._ext.svm_dual import Solver, Status, Team
from fastml._ext.svm_gram import Gram, PanelGram
from fastml._ext.svm_state import Problems
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array

ROUNDOFF_32, ROUNDOFF_64 = 2.0**-24, 2.0**-53
# C is lowered to where rounding moves a decision value by this much of the targets' spread.
RESOLUTION = 1e-3
# With no max_iter, a problem gets the time of this many pair updates, and this many more a row.
BASE_EFFORT, EFFORT_PER_ROW = 50_000_000, 10_000
# Pairs this small, or this many, keep threads busier side by side than one at a time.
SMALL_PAIR, MANY_PAIRS = 4096, 10
# Rows in a working set: more would make one step take seconds. Many pairs get half as many, so
# that the cache has room for more threads.
MAX_SET = 2048
MIN_BATCH, MAX_BATCHES = 64, 100  # of pairs solved side by side between two reports
OUTLIER = 10  # times the magnitude that nine rows in ten stay below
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
    lowered_C: float | None = None  # set where a smaller C than was asked for made a difference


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
    centre, spread = _quantile(y, 0.5), float(y.max() / 2 - y.min() / 2)
    starts = np.array([0, len(rows), len(rows)], np.intp)
    return Dual(rows, starts, y - centre, weight, epsilon, centre, spread or 1.0)


def solve_dual(gram: Gram, dual: Dual, settings: Settings, progress: Progress) -> Solution:
    """Each report gives the sum of the pairs' objectives; those not yet begun count as zero."""
    problems, C = _problems(gram, dual, settings)
    many = problems.count >= MANY_PAIRS
    solver = Solver(problems, gram, settings.cache_bytes, MAX_SET // 2 if many else MAX_SET)
    side_by_side = (
        (many or (problems.count > 1 and problems.largest <= SMALL_PAIR))
        and isinstance(gram, PanelGram)  # a Python kernel would hold the GIL
        and 2 * solver.kernel_bytes <= settings.cache_bytes
    )

    def solution() -> Solution:
        if not side_by_side:
            solver.store()
        return _solution(problems, dual)

    steps = _in_batches(problems, solver) if side_by_side else _in_turn(problems, solver)
    for objective in steps:
        if progress.report(objective, solution):
            return solution()
    if C < settings.C and (np.abs(problems.coef) == C * dual.weight).any():
        return _solution(problems, dual)._replace(lowered_C=C)
    _warn_of_shortfall(problems, dual, settings)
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


def _in_batches(problems: Problems, solver: Solver) -> Iterator[float]:
    team = Team(solver)
    size = max(MIN_BATCH, problems.count // MAX_BATCHES)
    for start in range(0, problems.count, size):
        team.solve(start, start + size)
        _require_solvable(problems, start, start + size)
        yield float(np.sum(problems.objective))


def _problems(gram: Gram, dual: Dual, settings: Settings) -> tuple[Problems, float]:
    """The problems, and the C that bounds them: the one asked for, if float64 can resolve it."""
    n_rows, magnitude = len(dual.rows), gram.magnitudes()[dual.rows]
    kernel_size, typical_weight = _kernel_size(magnitude), _quantile(dual.weight, 0.5)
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
        kernel_size=kernel_size,
        tol=tol,
        max_updates=settings.max_iter if settings.max_iter >= 0 else 2**62,
        max_effort=math.inf if settings.max_iter >= 0 else BASE_EFFORT + EFFORT_PER_ROW * n_rows,
        shrinking=settings.shrinking,
        single=(
            all(1e-9 < size < 1e9 for size in sizes)
            and ROUNDOFF_32 * (C * typical_weight * kernel_size + 64 * epsilon) < tol
        ),
        hard=math.isinf(settings.C),
    )
    return problems, C


def _kernel_size(magnitude: Array) -> float:
    """The mean squared magnitude. Outliers are clipped: their βs will be small to match."""
    if not magnitude.max() < 1e154:
        raise ValueError(f"The kernel's values overflow. {SCALING_ADVICE}")
    magnitude = magnitude[magnitude > 0]
    if not len(magnitude):
        return 1.0
    squares = np.minimum(magnitude, OUTLIER * _quantile(magnitude, 0.9)) ** 2
    return max(float((squares / len(squares)).sum()), 1e-300)


def _quantile(values: Array, share: float) -> float:
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def _require_solvable(problems: Problems, start: int, stop: int) -> None:
    status = problems.status[start:stop]
    if Status.OVERFLOWED in status:
        raise ValueError(f"The SVM's objective overflows. {SCALING_ADVICE}")
    if Status.UNBOUNDED in status:
        raise ValueError(
            "C=inf asks for a hard margin, but this kernel cannot separate the classes (or, in a "
            "regression, fit every row to within epsilon) by any margin that float64 resolves. "
            "Use a finite C or a richer kernel, or scale X."
        )


def _warn_of_shortfall(problems: Problems, dual: Dual, settings: Settings) -> None:
    violation = max(problems.violation)
    if Status.OUT_OF_UPDATES in problems.status:
        if math.isinf(settings.C) and settings.max_iter < 0:
            raise ValueError(
                "C=inf asks for a hard margin, but none was found: this kernel can barely "
                "separate the data, if at all. Use a finite C."
            )
        advice = SCALING_ADVICE if settings.max_iter < 0 else "Increase max_iter, or scale X."
        warn_unconverged("The SVM solver", max(problems.n_updates), advice)
    elif violation > max(settings.tol, RESOLUTION * dual.spread):
        warn_unresolved(f"the KKT conditions hold only to {violation:.3g}")


def warn_unresolved(consequence: str) -> None:
    warnings.warn(
        f"C times the kernel's values is too large for float64, so {consequence}. {SCALING_ADVICE}",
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
