"""How far to go along a step."""

from math import inf

import numpy as np

from fastml._ext.margins import Order
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

UNMEASURABLE = 1e-12  # of the objective: a change this small is judged by slopes, not values
SUFFICIENT = 1e-4  # Armijo's share of the predicted fall
STEEP = 0.7  # Wolfe's share of the first slope
MAX_TRIALS = 30


def line_search(
    problem: Problem,
    point: Point,
    step: Array,
    decrement: float,
    length: float,
    order: Order,
    keep_signs: bool,
) -> tuple[Point, float] | None:
    """Shorten `length` until subtracting that much of `step` lowers the objective enough.

    Once a length has failed, look on between it and the best while the slope stays steep.
    Whatever stopped the step must show in the next Hessian, or it would stop the next one too.
    """
    if not keep_signs:  # the objective cannot fall below zero
        length = min(length, 4 * point.value / decrement)
    found, too_long = None, inf
    for _ in range(MAX_TRIALS):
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
            found = trial, length
            if too_long == inf or keep_signs:
                break
            if problem.first_order_change(point.theta, theta, trial.gradient) > -STEEP * predicted:
                break
        else:
            too_long, order = length, Order.GRADIENT
        if found:
            length = (found[1] + too_long) / 2
        else:
            vertex = predicted / (2 * (predicted + change)) if change < inf else 0.0
            length *= min(max(vertex, 0.1), 0.5)
    return found
