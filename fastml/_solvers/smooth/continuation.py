"""A start for a logistic fit under a weak L2 penalty, from fits under stronger ones.

Where the classes are nearly separable, steps from zero overshoot to where the curvature has
vanished, and then crawl. Along the penalty's path they never do: the weights grow with the
logarithm of C, so each fit can be predicted from the last two.
"""

from dataclasses import replace

import numpy as np

from fastml._data.rows import Rows
from fastml._ext.margins import Order
from fastml._solvers.objective import Penalty
from fastml._solvers.smooth.curvature import RIGID, Diagonal
from fastml._solvers.smooth.newton import Newton
from fastml._solvers.smooth.problem import Problem
from fastml._typing import Array

STRONGEST = 0.02  # of the columns' mean curvature at zero: a penalty under which the fit is easy
RATIO = 4.0  # of one penalty to the next
FEWEST_STAGES, MOST_STAGES = 3, 24
ACCURACY = 1e-4  # of each stage


def follow_penalty(rows: Rows, problem: Problem, spent: int) -> tuple[Array, int] | None:
    """Parameters near the optimum and the steps spent so far, or None if the penalty is strong."""
    strengths = _strengths(problem)
    if len(strengths) < FEWEST_STAGES:
        return None
    path: list[Array] = []
    for l2 in strengths:
        objective = replace(problem.objective, penalty=Penalty(l2 * problem.factor))
        stage = Problem(rows, objective, problem.shape[1], problem.fit_intercept)
        start = stage.fit(_predict(stage, path)) if path else None
        newton = Newton(stage, start, ACCURACY, spent)
        newton.approach()
        point, spent = newton.point, newton.n_steps
        path = [*path[-1:], point.theta]
        if point.value - point.loss < ACCURACY * point.value or point.value < newton.floor:
            break  # the penalty no longer matters
    return _predict(problem, path), spent


def _strengths(problem: Problem) -> list[float]:
    """Falling to a step above the problem's own, if that is within reach."""
    inverse = Diagonal(problem, problem.sums(problem.origin(), Order.DIAGONAL)[2]).inverse[:-1]
    strongest = STRONGEST * float(np.divide(inverse > 2 / RIGID, inverse * inverse.size).sum())
    weakest = max(problem.least_l2, strongest / RATIO**MOST_STAGES)
    strengths = weakest * RATIO ** np.arange(MOST_STAGES, 0, -1)
    return list(strengths[strengths <= strongest].tolist())


def _predict(problem: Problem, path: list[Array]) -> Array:
    """The last parameters, or as far again beyond them if that is better."""
    guesses = path[-1], 2 * path[-1] - path[0]
    return min(guesses, key=lambda theta: problem.evaluate(theta, Order.GRADIENT).value)
