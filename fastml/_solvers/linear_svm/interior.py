"""Mehrotra's predictor-corrector interior-point method for a sum of hinges.

Each hinge has a share a in (0, 1) of its cost as multiplier, and its shortfall is split into
loss - surplus, both positive. The method follows a * surplus = (1 - a) * loss = μ / cost to μ = 0.
It takes a few dozen Newton steps whatever the units of the columns or the size of the costs.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastml._solvers.linear_svm.design import Design
from fastml._solvers.linear_svm.problem import ROUNDING, Problem, Solution
from fastml._typing import Array

MAX_STEPS = 300  # separable rows at a scale of 1e150 need μ to fall by 300 digits
MAX_STALLS = 10  # steps that only centre, before rounding gets the blame
TO_BOUNDARY = 0.995  # of the longest step that stays inside
# The bound holds for columns that differ from the given ones by this share of their largest
# value. Without that, rounding in multipliers @ X would swamp it wherever X is huge.
BACKWARD_ERROR = 1e-12


class Direction(NamedTuple):
    v: Array
    intercept: float
    dual: Array  # these two are relative changes, which cannot overflow
    slack: Array

    def reach(self) -> float:
        """The longest step, up to 1, that stays inside."""
        return float(TO_BOUNDARY / max(-self.dual.min(), -self.slack.min(), TO_BOUNDARY))


def interior_point(problem: Problem, tol: float, start: Solution | None = None) -> Solution:
    """The optimum to a relative gap of `tol`, or else the best point reached."""
    if flat := problem.flat_solution():
        return flat
    path = _Path(problem, start)
    best, stalls = path.solution(), 0
    with suppress(FloatingPointError), np.errstate(over="raise", divide="raise", invalid="raise"):
        for _ in range(MAX_STEPS):
            if best.is_within(tol) or stalls == MAX_STALLS:
                break
            # Near the goal, steps only centre. They are then whole, and clear every residual.
            floor = max(tol / 4, ROUNDING) * best.objective
            path.step(floor)
            stalls += path.complementarity() < 2 * floor
            best = _better(best, path.solution())
    coef, intercept = path.design.weights(best.coef, best.intercept)
    return best._replace(coef=coef, intercept=intercept)


def _better(old: Solution, new: Solution) -> Solution:
    """The lower objective, with the higher bound."""
    primal = new if new.objective < old.objective else old
    dual = new if new.bound > old.bound else old
    return primal._replace(bound=dual.bound, multipliers=dual.multipliers)


class _Path:
    """Hinges are flattened: those of the rows, then under L1 two on each weight, for |v|."""

    def __init__(self, problem: Problem, start: Solution | None) -> None:
        self.problem = problem
        self.design = design = Design(problem)
        self.n_row_hinges, d = problem.sign.size, len(design.scale)
        self.ridge = np.zeros(d) if problem.l1 else design.scale**2
        self.sign, self.threshold = problem.sign.ravel(), problem.threshold.ravel()
        self.cost = np.tile(problem.cost, len(problem.sign))
        if problem.l1:
            self.sign = np.concatenate([self.sign, np.ones(d), -np.ones(d)])
            self.threshold = np.concatenate([self.threshold, np.zeros(2 * d)])
            self.cost = np.concatenate([self.cost, design.scale, design.scale])

        self.v, self.intercept = np.zeros(d), 0.0
        if start is not None:
            self.v, self.intercept = design.coordinates(start.coef, start.intercept)
        self.shortfall = self.threshold - self._lift(self.v, self.intercept)
        # The point on the central path that has these shortfalls. Its μ is a typical row's loss.
        typical = slice(0, self.n_row_hinges, self.n_row_hinges // 256 + 1)
        size = np.abs(self.shortfall[typical]).mean() or np.abs(self.shortfall).mean() or 1.0
        width = size * np.median(self.cost[typical]) / self.cost
        larger = (np.hypot(self.shortfall, 2 * width) + np.abs(self.shortfall)) / 2
        pair = np.array([larger, width * (width / larger)])
        self.slack = width + np.where(self.shortfall < 0, pair, pair[::-1])  # surplus, loss
        self.dual = width / self.slack  # a, 1 - a
        if problem.fit_intercept:
            self._balance(*self.dual[:, : self.n_row_hinges])

    def _balance(self, share: Array, rest: Array) -> None:
        """Make the rows' multipliers sum to zero. Newton's steps keep them so."""
        upward, force = self.sign[: len(share)] > 0, share * self.cost[: len(share)]
        up, down = force @ upward, force @ ~upward
        kept = np.where(upward, min(down / up, 1), min(up / down, 1))
        rest += share * (1 - kept)
        share *= kept

    def _lift(self, v: Array, intercept: float) -> Array:
        """Each hinge's signed score."""
        parts = [self.design.scores(v) + intercept] * len(self.problem.sign) + [
            v,
            v,
        ] * self.problem.l1
        return self.sign * (np.concatenate(parts) if len(parts) > 1 else parts[0])

    def _gather(self, values: Array) -> tuple[Array, Array | float]:
        """The sums over the hinges of each row, and of each weight."""
        rows, weights = values[: self.n_row_hinges], values[self.n_row_hinges :]
        if len(self.problem.sign) > 1:
            rows = rows.reshape(self.problem.sign.shape).sum(axis=0)
        return rows, weights.reshape(2, -1).sum(axis=0) if self.problem.l1 else 0.0

    def complementarity(self) -> float:
        """The duality gap, once no residual is left."""
        return float(((self.dual * self.slack) @ self.cost).sum())

    def step(self, floor: float) -> None:
        """One Newton step, which aims at a complementarity no lower than `floor`."""
        dual, slack, cost = self.dual, self.slack, self.cost
        response = dual[::-1] / (slack[0] * dual[1] + slack[1] * dual[0])
        response[1] *= -1  # of dual, relatively, to a unit of shortfall
        stiffness = cost * dual[0] * response[0]
        row_stiffness, weight_stiffness = self._gather(stiffness)
        solve, mean = self.design.newton_system(row_stiffness, self.ridge + weight_stiffness)

        def direction(aim: Array | None) -> Direction:
            """Towards multiplying dual * slack by `aim`; None stands for zero."""
            excess = self.shortfall
            if aim is not None:
                excess = excess + aim[0] * slack[0] - aim[1] * slack[1]
            pull, weight_pull = self._gather(self.sign * (cost * dual[0] + stiffness * excess))
            total = pull.sum() if self.problem.fit_intercept else 0.0
            v = solve(self.design.pull(pull) - total * mean + weight_pull - self.ridge * self.v)
            intercept = total / row_stiffness.sum() - mean @ v
            change = response * (excess - self._lift(v, intercept))
            return Direction(v, intercept, change, (-1 if aim is None else aim - 1) - change)

        products = dual * slack * cost
        now, predictor = products.sum(), direction(None)
        length, second_order = predictor.reach(), predictor.dual * predictor.slack
        kept = 1 - length + length**2 * np.vdot(products, second_order) / now
        aim = max(now * kept**3, floor) / products.size / products
        move = direction(aim - second_order if now > 2 * floor else aim)
        length = move.reach()
        self.v, self.intercept = self.v + length * move.v, self.intercept + length * move.intercept
        dual *= 1 + length * move.dual
        slack *= 1 + length * move.slack
        self.shortfall = self.threshold - self._lift(self.v, self.intercept)

    def solution(self) -> Solution:
        """The current point in the design's coordinates, and what its multipliers prove."""
        problem, design, v, shortfall = self.problem, self.design, self.v, self.shortfall
        force = self.cost * self.dual[0]
        multipliers, weight_pull = self._gather(self.sign * force)
        slop = BACKWARD_ERROR * force[: self.n_row_hinges].sum() * design.peak
        pull = np.maximum(np.abs(design.pull(multipliers)) - slop, 0) / design.scale
        bound = force @ self.threshold - self.intercept * multipliers.sum()
        with np.errstate(over="ignore"):
            if problem.l1:
                excess = max(1.0, pull.max())
                bound, multipliers = bound / excess, multipliers / excess
                v = self._sparse_weights(weight_pull)
                shortfall = self.threshold - self._lift(v, self.intercept)
            else:
                bound -= pull @ pull / 2
            shortfalls = shortfall[: self.n_row_hinges].reshape(problem.sign.shape)
            objective = problem.objective(design.scale * v, shortfalls)
        bound += problem.rounding(shortfalls)
        return Solution(v, self.intercept, objective, float(bound), multipliers)

    def _sparse_weights(self, weight_pull: Array | float) -> Array:
        """v, with zeros where the penalty has more force to spare than the weight has size."""
        spare = 1 - np.abs(weight_pull) / self.design.scale
        size = np.abs(self.v) * self.design.peak
        return np.where(size > spare * size.max() * 0.1, self.v, 0)
