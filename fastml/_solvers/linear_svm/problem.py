"""A linear support vector machine as a sum of hinges."""

from typing import NamedTuple

import numpy as np

from fastml._ext.products import project
from fastml._typing import Array, Matrix

PROBED_ROWS = 500


class Solution(NamedTuple):
    coef: Array
    intercept: float  # the score at the problem's `shift`
    objective: float
    bound: float  # no weights have a lower objective
    multipliers: Array  # of the rows; they prove the bound. Under L2, coef ≈ multipliers @ X

    def is_within(self, tol: float) -> bool:
        return self.objective - self.bound <= tol * self.objective


class Problem(NamedTuple):
    """Minimise ½‖w‖², or ‖w‖₁, plus Σ cost * max(0, threshold - sign * score), maybe squared.

    The scores are ``(X - shift) @ w + b``. A row has one hinge in classification, and one for
    each side of the tube in regression.
    """

    X: Matrix
    sign: Array  # (n_hinges, n_rows)
    threshold: Array  # (n_hinges, n_rows)
    cost: Array  # (n_rows,), positive
    shift: Array | None = None
    fit_intercept: bool = True
    l1: bool = False
    squared: bool = False

    def shortfalls(self, coef: Array, intercept: float) -> Array:
        """How far each score falls short of each hinge's corner."""
        scores = project(self.X, coef[None], np.array([intercept]), self.shift)[:, 0]
        return self.threshold - self.sign * scores

    def objective(self, coef: Array, shortfalls: Array) -> float:
        penalty = np.abs(coef).sum() if self.l1 else coef @ coef / 2
        losses = np.maximum(shortfalls, 0)
        return float(penalty + ((losses * losses if self.squared else losses) @ self.cost).sum())

    def flat_solution(self) -> Solution | None:
        """Zero weights, if they incur no loss: no relative gap could certify that optimum."""
        for rows in slice(PROBED_ROWS), slice(None):  # the first few nearly always rule it out
            upward, threshold = self.sign[:, rows] > 0, self.threshold[:, rows]
            low = threshold[upward].max(initial=-np.inf)
            high = -threshold[~upward].max(initial=-np.inf)
            if low > high or not (self.fit_intercept or low <= 0 <= high):
                return None
        ends = [end for end in (low, high) if np.isfinite(end)]
        intercept = float(np.mean(ends)) if self.fit_intercept else 0.0
        return Solution(np.zeros(self.X.shape[1]), intercept, 0.0, 0.0, np.zeros(len(self.cost)))


def class_hinges(is_positive: Array) -> tuple[Array, Array]:
    """Signs and thresholds for the hinge loss."""
    sign = 2.0 * is_positive[None] - 1
    return sign, np.broadcast_to(1.0, sign.shape)


def tube_hinges(y: Array, epsilon: float) -> tuple[Array, Array]:
    """Signs and thresholds for the epsilon-insensitive loss."""
    sign = np.broadcast_to([[1.0], [-1.0]], (2, len(y)))
    return sign, sign * y - epsilon
