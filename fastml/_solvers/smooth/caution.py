"""Curvature to add to a logistic fit's model of the Hessian while the optimum is still far.

Where classes are nearly separable, some directions have next to no curvature until a few rows
come up against them. A step overshoots in those, and the line search then shortens it in all
others too. So the model gets a ridge, as in the Levenberg-Marquardt method. It is in proportion to
what the last steps gained, and thus fades as the fit ends. The objective stays as it is.
"""

from collections import deque
from functools import cached_property

import numpy as np

from fastml._ext.margins import Order
from fastml._solvers.smooth.curvature import RIGID, Diagonal
from fastml._solvers.smooth.problem import Problem
from fastml._typing import Array

RECENT = 10  # steps; an easy problem is over in about as many
STRENGTH = 0.02  # so moving a score by 10 costs the model what the recent steps gained
MOST_EVENED = 100  # the ratio by which a column's variance is moved towards the typical one


class Caution:
    """Follows the objective from step to step."""

    def __init__(self, problem: Problem, rtol: float) -> None:
        self.problem, self.rtol = problem, rtol
        self.values: deque[float] = deque(maxlen=RECENT + 1)

    @property
    def recent_gain(self) -> float:
        return self.values[0] - self.values[-1]

    def ridge(self) -> Array | None:
        """For each row of the parameters; None where it would not matter."""
        problem, values = self.problem, self.values
        if len(values) <= RECENT or not problem.is_logistic or problem.l1:
            return None
        if self.recent_gain <= self.rtol * values[-1]:
            return None
        ridge = STRENGTH * min(self.recent_gain, values[-1]) * self._variances
        return ridge if ridge.max() > problem.least_l2 else None

    @cached_property
    def _variances(self) -> Array:
        """Evened out, since a rare column moves a few scores far more than its variance says."""
        problem = self.problem
        sums = problem.sums(problem.origin(), Order.DIAGONAL)[2]
        inverse = Diagonal(problem, sums, np.zeros_like(problem.l2)).inverse[:, :1]
        varies = inverse > 2 / RIGID
        varies[-1] = False
        k = max(problem.shape[1], 2)  # at the origin, a row's curvature is 1 / k times 1 - 1 / k
        variances = varies / inverse / problem.rows.total_weight * (k * k / (k - 1))
        typical = np.median(variances[varies]) if varies.any() else 0.0
        return np.clip(typical, variances / MOST_EVENED, variances * MOST_EVENED)
