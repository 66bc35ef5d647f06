"""The interior-point method on only those rows that lie near a hinge's corner.

A fit to a sample tells which they are. The others are merged, side by side, into their weighted
means (Portnoy and Koenker's "globs"). A hinge is convex, so merging can only lower the loss, and
the small problem's bound holds for the whole. It is tight once every merged row stays on its side.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from fastml._data.rows import Block, stack
from fastml._solvers.linear_svm.interior import interior_point
from fastml._solvers.linear_svm.problem import Problem, Solution, class_hinges
from fastml._solvers.moments import block_moments
from fastml._solvers.objective import LinearFit
from fastml._typing import Array, Matrix

THINNING = 8  # rows for each one in the sample
# A sample of m rows misplaces about n * sqrt(d / m) of all n. This many times that are kept.
BAND = 2.5
SQUARED_BAND = 4  # rows kept for each column
FEWEST_THINNED = 4000  # with fewer rows, calls cost more than arithmetic
SAMPLE_TOL = 1e-3  # a sample's own optimum is no nearer to the whole's
N_SIDES = 4  # two classes, each within or beyond the margin; or a tube's inside and two outsides
SLACK_SHARE = 0.4  # of the tolerance goes to the small problem, and the rest to misplaced rows


def working_set_size(n_rows: int, n_features: int) -> int:
    """How many rows the interior-point method will see at once."""
    size = int(BAND * math.sqrt(THINNING * n_rows * (n_features + 1)))
    return size if n_rows >= max(FEWEST_THINNED, 2 * size) else n_rows


def improve(problem: Problem, tol: float, start: LinearFit | None = None) -> Iterator[Solution]:
    """Solutions on growing sets of rows, up to one within `tol`, unless rounding forbids that.

    Merging loses the square of a hinge, so only rows without loss are merged under that. It takes
    a `start` at which they are most.
    """
    n_rows, n_features = problem.X.shape
    size = working_set_size(n_rows, n_features)
    if problem.squared:
        size = n_rows if start is None else max(SQUARED_BAND * n_features, FEWEST_THINNED // 2)
    if 2 * size > n_rows or problem.flat_solution():
        yield interior_point(problem, tol)
        return

    if start is None:
        *_, best = improve(_sample(problem), SAMPLE_TOL)
    else:
        best = Solution(start.coef[0], start.intercept[0], math.inf, 0.0, np.zeros(n_rows))
    shortfalls = problem.shortfalls(best.coef, best.intercept)
    best = best._replace(objective=problem.objective(best.coef, shortfalls))
    violated, inside = shortfalls > 0, _nearest(shortfalls, size)
    inside |= violated.any(axis=0) & problem.squared
    while 2 * np.count_nonzero(inside) < n_rows:
        small, spread = _merge(problem, violated, inside)
        found = interior_point(small, SLACK_SHARE * tol, best, disposable=True)
        shortfalls = problem.shortfalls(found.coef, found.intercept)
        found = found._replace(
            objective=problem.objective(found.coef, shortfalls),
            multipliers=spread(found.multipliers),
        )
        if found.objective > best.objective:
            found = best._replace(bound=found.bound, multipliers=found.multipliers)
        yield (best := found)
        misplaced = ((shortfalls > 0) != violated).any(axis=0) & ~inside
        if best.is_within(tol) or not misplaced.any():
            return
        inside |= misplaced | _nearest(shortfalls, size // 2)
    yield interior_point(problem, tol)


def _nearest(shortfalls: Array, count: int) -> Array:
    """A mask of about `count` rows nearest to a corner."""
    distance = np.abs(shortfalls).min(axis=0)
    stride = max(count // 1000, 1)
    return distance <= np.partition(distance[::stride], count // stride)[count // stride]


def _take(X: Matrix, rows: Array) -> Matrix:
    is_plain = isinstance(X, np.ndarray) and X.flags.c_contiguous  # or `take` would copy it all
    return X.take(rows, axis=0) if is_plain else X[rows]


def _sample(problem: Problem) -> Problem:
    """Rows at random from each class, a rare one whole, with the class's total cost."""
    rng, picks, costs = np.random.default_rng(0), [], []
    upward = problem.sign[0] > 0
    for members in np.flatnonzero(upward), np.flatnonzero(~upward):
        if count := max(len(members) // THINNING, min(len(members), FEWEST_THINNED // THINNING)):
            edges = np.arange(count + 1) * len(members) // count
            picks.append(members[rng.integers(edges[:-1], edges[1:])])
            cost = problem.cost[picks[-1]]
            costs.append(cost * (problem.cost[members].sum() / cost.sum()))
    rows = np.concatenate(picks)
    return problem._replace(
        X=_take(problem.X, rows),
        sign=problem.sign[:, rows],
        threshold=problem.threshold[:, rows],
        cost=np.concatenate(costs),
    )


def _merge(
    problem: Problem, violated: Array, inside: Array
) -> tuple[Problem, Callable[[Array], Array]]:
    """The rows inside and the means of the rest; and how to share out the means' multipliers."""
    X, is_tube = problem.X, len(violated) > 1
    group = violated[0] + np.int32(2) * (violated[1] if is_tube else problem.sign[0] > 0)
    picks = np.flatnonzero(inside)
    group[picks] = N_SIDES
    moments = block_moments(Block(X, group, problem.cost), "diagonal", n_classes=N_SIDES + 1)
    sides = np.flatnonzero(moments.weight[:N_SIDES])
    shift = np.zeros(X.shape[1]) if problem.shift is None else problem.shift
    cost, means = moments.weight[sides], moments.mean_from(shift)[sides]
    if sp.issparse(X):
        X = stack([X[picks], sp.csr_array(means)])
    else:
        X = _take(X, np.concatenate([picks, sides])).astype(np.float64, copy=False)
        X -= shift
        X[len(picks) :] = means

    sign, threshold = class_hinges(sides >= 2)
    if is_tube:
        sign = problem.sign[:, : len(sides)]
        threshold = [np.bincount(group, problem.cost * t)[sides] for t in problem.threshold] / cost
    small = problem._replace(
        X=X,
        sign=np.hstack([problem.sign[:, picks], sign]),
        threshold=np.hstack([problem.threshold[:, picks], threshold]),
        cost=np.concatenate([problem.cost[picks], cost]),
        shift=None,
    )

    def spread(multipliers: Array) -> Array:
        per_cost = np.zeros(N_SIDES + 1)
        per_cost[sides] = multipliers[len(picks) :] / cost
        everywhere = per_cost[group] * problem.cost
        everywhere[picks] = multipliers[: len(picks)]
        return everywhere

    return small, spread
