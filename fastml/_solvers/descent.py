"""Batch gradient descent, with a proximal step for an L1 penalty."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.margins import Order
from fastml._solvers.blas import serial_blas
from fastml._solvers.objective import (
    LinearFit,
    Loss,
    Objective,
    relative_accuracy,
    summed_loss,
)
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.smooth.curvature import Diagonal, require_representable
from fastml._solvers.smooth.directions import Directions
from fastml._solvers.smooth.inference import is_separable, warn_separable
from fastml._solvers.smooth.line_search import UNMEASURABLE
from fastml._solvers.smooth.newton import NOISE, VANISHED
from fastml._solvers.smooth.plans import affordable, list_plans
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

# The largest second derivative of each loss in its scores.
CURVATURE_BOUNDS = {"log_loss": 0.25, "softmax": 0.5, "squared_error": 1.0}
POWER_STEPS = 20  # enough to come within the factor of 2 that descent needs
RISE = 1e-7  # of the objective: more than rounding explains
EXPLOSION = 1e8  # times the objective's first value
# Newton's last step takes the weights far beyond the certified accuracy. Descent has none.
EXTRA_ACCURACY = 1e-4


def gradient_descent(
    rows: Rows,
    objective: Objective,
    n_scores: int,
    *,
    fit_intercept: bool,
    learning_rate: float | None,
    tol: float,
    max_iter: int,
    progress: Progress,
    start: LinearFit | None = None,
    validation: Rows | None = None,
) -> LinearFit:
    """Step against the gradient of the mean loss plus the penalty's share of it.

    Without a `learning_rate`, the steps are those on standardised columns, of a length at which
    the objective must fall. The validation losses are means, without the penalty.
    """
    problem = Problem(rows, objective, n_scores, fit_intercept)
    curve: list[float] = []
    with serial_blas, np.errstate(over="ignore", invalid="ignore"):
        if learning_rate is None:
            stepper, theta = _safe_stepper(rows, problem), problem.origin()
        else:
            stepper, theta = _plain_stepper(problem, learning_rate), np.zeros(problem.shape)
        point = problem.evaluate(theta if start is None else problem.parameters(start))
        null_value = problem.origin_value()
        ceiling = max(point.value, null_value)
        require_representable(point.value + null_value)
        judge = _Judge(problem, VANISHED * null_value)
        rtol, n_iter, last_rise, last_peak, done = relative_accuracy(tol), 0, 0, 0.0, False

        for n_iter in progress.iterations(max_iter):
            before, point = point, problem.evaluate(stepper.next(point))
            if point.value > before.value + RISE * judge.size(before):
                if learning_rate is None:  # the largest eigenvalue was underestimated
                    point, stepper.rates = before, stepper.rates / 2
                else:
                    last_rise, last_peak = n_iter, point.value
            if not point.value <= EXPLOSION * ceiling:
                raise _divergence(learning_rate, n_iter)
            solution = partial(problem.fit, point.theta, n_iter)
            if validation is not None:
                total = summed_loss(validation, objective.loss, *solution()[:2])
                curve.append(total / validation.total_weight)
            done = progress.report(problem.factor * point.value, solution)
            if done := done or judge.has_arrived(before, point, n_iter, EXTRA_ACCURACY * rtol):
                break

        oscillates = not done and last_rise > 0.75 * n_iter
        if oscillates and last_peak > ceiling:
            raise _divergence(learning_rate, n_iter)
        if is_separable(problem, point.theta, point.gradient):
            warn_separable()
        elif not done and not judge.is_optimal(point, n_iter, max(rtol, UNMEASURABLE)):
            advice = "Lower learning_rate." if oscillates else "Increase max_iter."
            warn_unconverged("Gradient descent", max_iter, advice)
    fit = problem.fit(point.theta, n_iter)
    return fit if validation is None else fit._replace(validation_losses=curve)


def _divergence(learning_rate: float | None, n_iter: int) -> ValueError:
    return ValueError(
        f"Gradient descent diverged: after {n_iter} steps with learning_rate={learning_rate}, the "
        "objective is above where it began. Lower learning_rate, or leave it as None for a step "
        "that is sure to converge."
    )


@dataclass
class _Stepper:
    """Gradient steps in the coordinates where the problem's columns are measured from `centre`."""

    centre: Array  # like the rates, it broadcasts against the parameters
    rates: Array
    l1: Array  # each parameter's strength

    def next(self, point: Point) -> Array:
        target = point.theta - self.rates * (point.gradient - self.centre * point.gradient[-1])
        if self.l1.any():
            threshold = self.rates * self.l1
            target -= np.clip(target, -threshold, threshold)
        target[-1] -= (self.centre * (target - point.theta)).sum(axis=0)
        return target


def _plain_stepper(problem: Problem, learning_rate: float) -> _Stepper:
    centre = np.zeros((problem.shape[0], 1))
    if problem.shift is not None:
        centre[:-1, 0] = -problem.shift
    return _Stepper(
        centre, np.array(learning_rate / problem.rows.total_weight), problem.l1_strengths()
    )


def _safe_stepper(rows: Rows, problem: Problem) -> _Stepper:
    """One over the largest eigenvalue that the Hessian can have, on standardised columns."""
    # With targets of zero, the gradient of the squared error is X'X times the weights.
    squares = Problem(
        rows.derive(_zero_targets), Objective(Loss("squared_error")), 1, problem.fit_intercept
    )
    sums = squares.sums(squares.origin(), Order.DIAGONAL)[2]
    standard = Diagonal(squares, sums, squares.l2)
    noise = np.random.default_rng(0).standard_normal(squares.shape)
    vector, largest = standard.solve(noise * np.sqrt(sums[:, 1:]))[0], 1.0
    for _ in range(POWER_STEPS):
        energy, pull, _ = squares.sums(vector, Order.GRADIENT)
        if not energy > 0:
            break
        pull = pull / np.sqrt(2 * energy)
        vector = standard.solve(pull)[0]
        largest = float(np.vdot(vector, pull))
    curvatures = CURVATURE_BOUNDS[problem.loss.name] * largest / standard.inverse + problem.l2
    return _Stepper(standard.means, 1 / curvatures, problem.l1_strengths())


def _zero_targets(block: Block) -> Block:
    return Block(block.X, np.zeros(block.n_rows), block.weight, block.start)


class _Judge:
    """Slow progress does not prove that little is left to gain, so ask Newton's method."""

    def __init__(self, problem: Problem, floor: float) -> None:
        self.problem, self.floor, self.plans = problem, floor, list_plans(problem)
        self.next_look = 0.0

    def size(self, point: Point) -> float:
        return max(point.value, self.floor)

    def has_arrived(self, before: Point, point: Point, n_iter: int, rtol: float) -> bool:
        if n_iter < self.next_look or before.value - point.value > rtol * self.size(point):
            return False
        self.next_look = 1.1 * n_iter + affordable(self.plans, n_iter).cost
        return self.is_optimal(point, n_iter, rtol)

    def is_optimal(self, point: Point, n_iter: int, rtol: float) -> bool:
        plan, target = affordable(self.plans, n_iter), rtol * self.size(point)
        model = plan.build(self.problem, point)
        decrement = Directions(self.problem).propose(model, point)[1]
        bound = min(plan.distrust * decrement / 2, self.problem.duality_gap(point))
        return max(decrement / 2, bound) <= target or decrement <= NOISE * self.size(point)
