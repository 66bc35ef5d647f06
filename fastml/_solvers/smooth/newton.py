"""Newton's method, with quasi-Newton steps for as long as a new Hessian is not worth its cost."""

from math import inf, sqrt

import numpy as np

from fastml._ext.margins import Order
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.curvature import Factored, Model, require_representable
from fastml._solvers.smooth.directions import Directions
from fastml._solvers.smooth.plans import Plan, affordable, list_plans
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

# All three are fractions of the objective.
UNMEASURABLE = 1e-12  # a change this small is judged by slopes, as values are too noisy
NOISE = 1e-20  # a decrement this small is the gradient's rounding
VANISHED = 1e-10  # of its value with no weights: accuracy is relative to no less than this

SUFFICIENT = 1e-4  # Armijo's share of the predicted fall
MAX_BACKTRACKS = 30
QUADRATIC = 0.2  # the slope may keep this share over a Newton step whose model is believed


class Newton:
    """An iteration builds a model of the Hessian and takes one or more steps with it."""

    def __init__(self, problem: Problem, start: LinearFit | None, rtol: float) -> None:
        self.problem, self.rtol = problem, rtol
        self.plans = list_plans(problem)
        self.plan = affordable(self.plans, 0)
        self.directions = Directions(problem)
        self.n_iter = self.n_steps = 0
        self.step: Array | None = None
        self.decrement = inf
        self.undershoot = 0.0  # how much longer the last Newton step should have been
        self.converged = self.stuck = False

        null_value = inf
        if start is not None:
            null_value = problem.origin_value()
            self.point = problem.evaluate(problem.parameters(start), self.plan.lead_in)
        if start is None or not self.point.value <= null_value:
            self.point = problem.evaluate(problem.origin(), self.plan.lead_in)
            null_value = self.point.value
        if not null_value < inf:
            require_representable(np.array(null_value))
        self.floor = VANISHED * null_value

    def fit(self) -> LinearFit:
        return self.problem.fit(self.point.theta, self.n_iter)

    def run(self, max_iter: int, progress: Progress) -> bool:
        """False if it ran out of iterations, or of steps that help."""
        for self.n_iter in progress.iterations(max_iter):
            self._iterate()
            stop = progress.report(self.problem.factor * self.point.value, self.fit)
            if stop or self.converged:
                return True
            if self.stuck:
                break
        return False

    def _iterate(self) -> None:
        plan = self.plan
        model = plan.build(self.problem, self.point)
        n_steps = plan.n_steps(self.n_steps)
        self.plan = affordable(self.plans, self.n_steps + n_steps)
        if plan.distrust == 1:
            self.directions.pairs.clear()
        for taken in range(n_steps):
            is_last = taken == n_steps - 1
            if not self._advance(model, plan if taken == 0 else None, is_last):
                break

    def _advance(self, model: Model, fresh: Plan | None, is_last: bool) -> bool:
        """Take a step; False ends the iteration. `fresh` is the plan of a model built just here."""
        problem, point = self.problem, self.point
        size = max(point.value, self.floor)
        target = self.rtol * size
        accuracy = max(target, min(self.decrement, size) / 10) / 100
        step, decrement = self.directions.propose(model, point, accuracy)
        if decrement != decrement:
            require_representable(step)
        is_close = decrement <= 2 * target
        if is_close and problem.duality_gap(point) <= target:
            self.converged = True
            return False
        is_newton = fresh is not None and fresh.distrust == 1
        if decrement <= NOISE * size or (
            fresh is not None and not is_newton and fresh.distrust * decrement <= 2 * target
        ):
            self.converged = fresh is not None
            return False

        length = 1.0
        if is_newton and problem.l1 is None:
            length += self.undershoot * min(1.0, 2 * sqrt(decrement / self.decrement))
        order = self.plan.lead_in if is_last and not (is_close and is_newton) else Order.GRADIENT
        keep_signs = problem.l1 is not None and not isinstance(model, Factored)
        found = line_search(problem, point, step, decrement, length, order, keep_signs)
        if found is None:
            self.stuck = fresh is not None and not self.directions.pairs
            self.converged = self.stuck and is_close
            self.directions.pairs.clear()
            return False

        self.point, length = found
        self.step, self.decrement, self.undershoot = step, decrement, 0.0
        self.n_steps += 1
        if not is_last or self.plan.distrust > 1:
            self.directions.remember(point, self.point)
        if is_newton:
            # A far outlier's curvature can hide all else, yet fade within a step. So the
            # decrement counts only where the slope vanished as the model said it would.
            slope_left = float(np.vdot(step, problem.steepest(self.point))) / decrement
            self.converged = is_close and slope_left < QUADRATIC
            self.undershoot = max(length / (1 - min(slope_left, 0.5)) - 1, 0.0)
        return not self.converged


def line_search(
    problem: Problem,
    point: Point,
    step: Array,
    decrement: float,
    length: float,
    order: Order,
    keep_signs: bool,
) -> tuple[Point, float] | None:
    """Shorten `length` until subtracting that much of `step` lowers the objective enough."""
    if not keep_signs:  # the objective cannot fall below zero
        length = min(length, 4 * point.value / decrement)
    for _ in range(MAX_BACKTRACKS):
        theta = step * -length
        theta += point.theta
        predicted = length * decrement
        if keep_signs:
            theta[:-1][np.sign(theta[:-1]) == -np.sign(point.theta[:-1])] = 0
            predicted = -problem.first_order_change(point.theta, theta, point.gradient)
            if predicted <= 0:
                length /= 2
                continue
        trial = problem.evaluate(theta, order)
        change = trial.value - point.value
        if abs(change) <= UNMEASURABLE * point.value:
            mean_gradient = (point.gradient + trial.gradient) / 2
            change = problem.first_order_change(point.theta, theta, mean_gradient)
        if change <= -SUFFICIENT * predicted:
            return trial, length
        vertex = predicted / (2 * (predicted + change)) if change < inf else 0.0
        length *= min(max(vertex, 0.1 if change < 100 * point.value else 1e-3), 0.5)
    return None
