"""Where to step next: a model of the Hessian, corrected by the steps taken since."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from fastml._ext.hessians import correct
from fastml._solvers.smooth.curvature import Diagonal, Model, Proximal
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

MEMORY_VALUES = 1 << 22  # for the remembered steps, within the two bounds below
FEWEST_PAIRS, MOST_PAIRS = 4, 20
MOST_RESCALED = 1e100  # a model that is further off holds the moved parameters still on purpose

Pair = tuple[Array, Array, float]  # a move, the gradient's change over it, and their product
Solve = Callable[..., Array | list[Array]]  # from gradients to a step for each


class Directions:
    """Limited-memory BFGS, with the model as its first guess. With no memory it is Newton."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        length = MEMORY_VALUES // (2 * problem.shape[0] * problem.shape[1])
        self.pairs: deque[Pair] = deque(maxlen=max(FEWEST_PAIRS, min(length, MOST_PAIRS)))

    def remember(self, before: Point, after: Point) -> None:
        move, change = after.theta - before.theta, after.gradient - before.gradient
        if (product := float(np.vdot(move, change))) > 0:
            self.pairs.append((move, change, product))

    def propose(self, model: Model, point: Point) -> tuple[Array, float]:
        """The step to subtract, and the decrement: the objective's rate of fall along it."""
        problem = self.problem
        if isinstance(model, Proximal):
            target = model.minimum(point)
            change = problem.first_order_change(point.theta, target, point.gradient)
            return point.theta - target, -change
        if problem.l1 and isinstance(model, Diagonal):
            return self._within_orthant(model, point)
        solve = partial(_without_common_move, model.solve) if problem.is_softmax else model.solve
        step = two_loops(point.gradient, self.pairs, solve)
        return step, float(np.vdot(step, point.gradient))

    def _within_orthant(self, model: Diagonal, point: Point) -> tuple[Array, float]:
        """While no weight changes sign, the L1 penalty is linear. Zeros that it holds stay put."""
        theta, steepest = point.theta, self.problem.steepest(point)
        at_zero = theta == 0
        # Weights that half a step of their own would take past zero go there, and sway no others.
        leaving = (np.sign(theta) * steepest > 0) & (
            2 * np.abs(theta) <= model.inverse * np.abs(steepest)
        )
        at_zero[-1] = leaving[-1] = False
        free = ~(leaving | (at_zero & (steepest == 0))) * 1.0
        pairs = []
        for move, change, _ in self.pairs:
            move = move * free
            if (product := float(np.vdot(move, change))) > 0:
                pairs.append((move, change * free, product))
        step = two_loops(steepest * free, pairs, partial(model.solve, free=free))
        step[at_zero & (step * steepest <= 0)] = 0
        step[leaving] = theta[leaving]
        return step, float(np.vdot(step, steepest))


def _without_common_move(solve: Solve, *gradients: Array) -> Array | list[Array]:
    """Moving all classes alike changes no probability, and the optimum has none of it."""
    steps = solve(*gradients)
    for step in steps:
        step -= step @ np.full((step.shape[1], 1), 1 / step.shape[1])
    return steps


def two_loops(gradient: Array, pairs: deque[Pair] | list[Pair], solve: Solve) -> Array:
    if not pairs:
        return solve(gradient)[0]
    moves, changes, products = map(list, zip(*pairs))
    rest, scales = gradient.copy(), [1 / product for product in products]
    shares = correct(rest, moves[::-1], changes[::-1], [0.0] * len(pairs), scales[::-1])
    step, last_move = solve(rest, changes[-1])
    if (predicted := float(np.vdot(changes[-1], last_move))) > products[-1] / MOST_RESCALED:
        step *= products[-1] / predicted
    correct(step, changes, moves, [-share for share in reversed(shares)], scales)
    return step
