"""Mehrotra's predictor-corrector interior-point method for a sum of hinges.

It takes a few dozen Newton steps whatever the units of the columns or the size of the costs.
``_ext/barrier.pyx`` describes its variables.
"""

import math
from contextlib import suppress

import numpy as np

from fastml._ext.barrier import Hinges
from fastml._solvers.linear_svm.design import Design
from fastml._solvers.linear_svm.problem import ROUNDING, Problem, Solution
from fastml._typing import Array

MAX_STEPS = 300  # separable rows at a scale of 1e150 need μ to fall by 300 digits
WORTH_CHECKING = 4  # times the tolerance: the path's own gap overstates the true one
MAX_STALLS = 12  # steps that only centre, before rounding gets the blame
TRUSTED_LENGTH = 0.3  # a shorter predictor's second-order term would throw the step far off
L1_DESCENT = 0.1  # of μ after each stall, until weights that belong at zero can be told apart
# The bound holds for columns that differ from the given ones by this share of their largest
# value. Without that, rounding in multipliers @ X would swamp it wherever X is huge.
BACKWARD_ERROR = 1e-12


def interior_point(
    problem: Problem, tol: float, start: Solution | None = None, disposable: bool = False
) -> Solution:
    """The optimum to a relative gap of `tol`, or else the best point reached.

    `disposable` allows the problem's X to be overwritten.
    """
    if flat := problem.flat_solution():
        return flat
    path = _Path(problem, Design(problem, disposable), start)
    best, stalls = path.solution(), 0
    depth = max(tol / 4, ROUNDING)
    with suppress(FloatingPointError), np.errstate(over="raise", divide="raise", invalid="raise"):
        for _ in range(MAX_STEPS):
            if best.is_within(tol) or stalls == MAX_STALLS:
                break
            # Near the goal, steps only centre. They are then whole, and clear every residual.
            floor = depth * min(best.objective, path.objective)
            path.step(floor)
            if path.gap < 2 * floor:
                stalls += 1
                depth *= L1_DESCENT if problem.l1 else 1
            if path.gap < max(WORTH_CHECKING * tol * path.objective, 2 * floor):
                best = _better(best, path.solution())
    if not best.is_within(tol):
        with np.errstate(all="ignore"):
            best = _better(best, path.solution(exact_zeros=False))
    coef, intercept = path.design.weights(best.coef, best.intercept)
    return best._replace(coef=coef, intercept=intercept)


def _better(old: Solution, new: Solution) -> Solution:
    """The lower objective, with the higher bound."""
    primal = new if new.objective < old.objective else old
    dual = new if new.bound > old.bound else old
    return primal._replace(bound=dual.bound, multipliers=dual.multipliers)


def _roots(half: Array, mean: Array) -> Array:
    """Two positive numbers with this geometric mean, the second larger by twice `half`."""
    larger = np.sqrt(half * half + mean * mean) + np.abs(half)
    pair = np.array([larger, mean * (mean / larger)])
    return np.where(half < 0, pair, pair[::-1])


class _Path:
    """Hinges are flattened: those of the rows, then under L1 two on each weight, for |v|."""

    def __init__(self, problem: Problem, design: Design, start: Solution | None) -> None:
        self.problem, self.design = problem, design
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
        self.n_squared = self.n_row_hinges * problem.squared
        self.hinges = Hinges(self.sign, self.cost, self.n_squared)
        self._start(self._shortfall(self.v))
        if problem.fit_intercept:
            self._balance(*self.hinges.dual[:, : self.n_row_hinges])
        self._linearise()

    def _start(self, shortfall: Array) -> None:
        """Go to the point on the central path that has these shortfalls, at a typical row's μ."""
        hinges, typical = self.hinges, slice(0, self.n_row_hinges, self.n_row_hinges // 256 + 1)
        size = np.abs(shortfall[typical]).mean() or np.abs(shortfall).mean() or 1.0
        half, width = shortfall / (2 * size), np.median(self.cost[typical]) / self.cost
        hinges.shortfall[:] = shortfall

        plain = slice(self.n_squared, None)
        slack = width[plain] + _roots(half[plain], width[plain])
        hinges.slack[:, plain], hinges.dual[:, plain] = size * slack, width[plain] / slack
        if self.n_squared:
            squared = slice(self.n_squared)
            surplus, loss = size * _roots(half[squared], np.sqrt(width[squared] / 2))
            hinges.slack[0, squared], hinges.dual[0, squared] = surplus, 2 * loss
            hinges.slack[1, squared], hinges.dual[1, squared] = 0.5, 1

    def _balance(self, share: Array, rest: Array) -> None:
        """Make the rows' multipliers sum to zero. Newton's steps keep them so."""
        upward, force = self.sign[: len(share)] > 0, share * self.cost[: len(share)]
        up, down = force @ upward, force @ ~upward
        kept = np.where(upward, min(down / up, 1), min(up / down, 1))
        if not self.n_squared:
            rest += share * (1 - kept)
        share *= kept

    def _scores(self, v: Array, intercept: float, out: Array) -> Array:
        """Each hinge's score."""
        rows = out[: self.n_row_hinges].reshape(self.problem.sign.shape)
        np.add(self.design.scores(v), intercept, out=rows)
        if self.problem.l1:
            out[self.n_row_hinges :].reshape(2, -1)[:] = v
        return out

    def _shortfall(self, v: Array) -> Array:
        return self.threshold - self.sign * self._scores(
            v, self.intercept, np.empty(len(self.sign))
        )

    def _gather(self, values: Array) -> tuple[Array, Array | float]:
        """The sums over the hinges of each row, and of each weight."""
        rows, weights = values[: self.n_row_hinges], values[self.n_row_hinges :]
        if len(self.problem.sign) > 1:
            rows = rows.reshape(self.problem.sign.shape).sum(axis=0)
        return rows, weights.reshape(2, -1).sum(axis=0) if self.problem.l1 else 0.0

    def _linearise(self) -> None:
        """Also sets `gap` and `objective`, which are estimates."""
        self.gap, loss = self.hinges.linearise()
        self.objective = loss + float((self.ridge * self.v) @ self.v) / 2

    def step(self, floor: float) -> None:
        """One Newton step, which aims at a gap no lower than `floor`."""
        hinges, gap = self.hinges, self.gap
        row_stiffness, weight_stiffness = self._gather(hinges.stiffness)
        total_stiffness, penalty_pull = row_stiffness.sum(), self.ridge * self.v
        if not (0 < gap < math.inf and 0 < total_stiffness < math.inf):
            raise FloatingPointError
        solve, mean = self.design.newton_system(row_stiffness, self.ridge + weight_stiffness)

        def direction(aimed_gap: float, correction: float) -> tuple[Array, float, float, float]:
            hinges.aim(aimed_gap / (2 * len(self.sign) - self.n_squared), correction)
            pull, weight_pull = self._gather(hinges.exchange)
            total = pull.sum() if self.problem.fit_intercept else 0.0
            v = solve(self.design.pull(pull) - total * mean + (weight_pull - penalty_pull))
            intercept = total / total_stiffness - mean @ v
            if not math.isfinite(intercept):
                raise FloatingPointError
            self._scores(v, intercept, hinges.exchange)
            return v, intercept, *hinges.respond()

        aimed_gap, correction = floor, 0.0
        if gap > 2 * floor:
            *_, length, bend = direction(0.0, 0.0)
            kept = min(1 - length + length * length * bend / gap, 1.0)
            aimed_gap = max(gap * kept**3, floor)
            correction = min(length / TRUSTED_LENGTH, 1.0)
        v, intercept, length, _ = direction(aimed_gap, correction)
        self.v, self.intercept = self.v + length * v, self.intercept + length * intercept
        hinges.move(length)
        self._linearise()

    def solution(self, exact_zeros: bool = True) -> Solution:
        """The current point in the design's coordinates, and what its multipliers prove."""
        problem, design, v = self.problem, self.design, self.v
        force = self.cost * self.hinges.dual[0]
        multipliers, weight_pull = self._gather(self.sign * force)
        slop = BACKWARD_ERROR * force[: self.n_row_hinges].sum() * design.peak
        pull = np.maximum(np.abs(design.pull(multipliers)) - slop, 0) / design.scale
        bound = force @ self.threshold - self.intercept * multipliers.sum()
        bound -= force[: self.n_squared] @ self.hinges.dual[0, : self.n_squared] / 4
        with np.errstate(over="ignore"):
            if problem.l1:
                excess = max(1.0, pull.max())
                bound, multipliers = bound / excess, multipliers / excess
                v = self._sparse_weights(weight_pull) if exact_zeros else v
            else:
                bound -= pull @ pull / 2
            shortfalls = self._shortfall(v)[: self.n_row_hinges].reshape(problem.sign.shape)
            objective = problem.objective(design.scale * v, shortfalls)
        bound += problem.rounding(shortfalls)
        return Solution(v, self.intercept, objective, float(bound), multipliers)

    def _sparse_weights(self, weight_pull: Array | float) -> Array:
        """v, with zeros where the penalty has more force to spare than the weight has size."""
        spare = 1 - np.abs(weight_pull) / self.design.scale
        size = np.abs(self.v) * self.design.peak
        return np.where(size > spare * size.max() * 0.1, self.v, 0)
