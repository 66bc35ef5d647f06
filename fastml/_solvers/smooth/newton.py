"""Newton's method, with quasi-Newton steps for as long as a new Hessian is not worth its cost."""

from collections.abc import Callable
from math import inf, sqrt

import numpy as np

from fastml._ext.margins import Order
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress
from fastml._solvers.smooth.caution import RECENT, Caution
from fastml._solvers.smooth.curvature import Diagonal, Model, require_representable
from fastml._solvers.smooth.directions import Directions
from fastml._solvers.smooth.line_search import UNMEASURABLE, line_search
from fastml._solvers.smooth.plans import ADVANCE, EXACT, MAX_STEPS, Plan, affordable, list_plans
from fastml._solvers.smooth.problem import Problem
from fastml._typing import Array

# Both are fractions of the objective.
NOISE = 1e-20  # a decrement this small is the gradient's rounding
VANISHED = 1e-10  # of its value with no weights: accuracy is relative to no less than this

MOST_EXPLAINED = 0.6  # beyond this R², stretching the first step overshoots as often as not
ROUGH, ROUGH_ITERATIONS = 1e-3, 12  # the accuracy and the limit of a fit that is only a start
L1_SLACK = 100  # on the duality gap, once the decrement is as far inside its target
QUICK = 0.1  # ratio of one decrement to the last
QUADRATIC = 0.1  # the slope may keep this share over a Newton step whose model is believed
# With a piecewise quadratic loss no slope is left but rounding, unless a row has passed a corner.
# That row's curvature may have hidden much, so the duality gap must then meet its target.
ROUNDED = 1e-6


class Newton:
    """An iteration builds a model of the Hessian and takes one or more steps with it."""

    def __init__(
        self, problem: Problem, start: LinearFit | None, rtol: float, spent: int = 0
    ) -> None:
        """`spent` is how many steps a like problem took, which is a guide to what this needs."""
        self.problem, self.rtol = problem, rtol
        self.plans = list_plans(problem)
        self.plan = affordable(self.plans, spent)
        self.directions = Directions(problem)
        self.caution = Caution(problem, rtol)
        self.n_iter, self.n_steps = 0, spent
        self.drift: Array | None = None  # the last step, unless the slope vanished over it
        self.decrement = inf
        self.undershoot = 0.0  # how much longer the last Newton step should have been
        self.converged = self.stuck = self.is_rough = False

        null_value = inf
        if start is not None:
            null_value = problem.origin_value()
            self.point = problem.evaluate(problem.parameters(start), self.plan.lead_in)
        if start is None or not self.point.value <= null_value:
            self.point = problem.evaluate(problem.origin(), self.plan.lead_in)
            null_value = self.point.value
        require_representable(null_value)
        # A penalised logistic loss has a minimum, and keeps its digits however small that is.
        is_measurable = problem.is_logistic and (problem.l1 or problem.least_l2)
        self.floor = null_value * (VANISHED**2 if is_measurable else VANISHED)

    def fit(self) -> LinearFit:
        return self.problem.fit(self.point.theta, self.n_iter)

    def approach(self) -> None:
        """Get near the optimum as far as the model can tell, without a certificate."""
        self.is_rough = True
        self.run(ROUGH_ITERATIONS, Progress())

    def run(
        self, max_iter: int, progress: Progress, fit: Callable[[], LinearFit] | None = None
    ) -> bool:
        """False if it ran out of iterations, or of steps that help."""
        for self.n_iter in progress.iterations(max_iter):
            self._iterate()
            stop = progress.report(self.problem.factor * self.point.value, fit or self.fit)
            if stop or self.converged:
                return True
            if self.stuck:
                break
        return False

    def _iterate(self) -> None:
        plan = self.plan
        is_renewed_often = plan.distrust == EXACT and plan.cost <= ADVANCE
        ridge = None if is_renewed_often else self.caution.ridge()
        model = plan.build(self.problem, self.point, ridge)
        n_steps = plan.n_steps(self.n_steps)
        self.plan = affordable(self.plans, self.n_steps + n_steps)
        if ridge is not None:
            self._advance_cautiously(model, plan, n_steps)
            return
        if plan.distrust == EXACT:
            self.directions.pairs.clear()
        for taken in range(MAX_STEPS):
            if not self._advance(model, plan, taken == 0, taken + 1 >= n_steps):
                break

    def _advance_cautiously(self, model: Model, plan: Plan, n_steps: int) -> None:
        """A model with a ridge certifies nothing, so it yields as soon as the next one could."""
        spent = self.n_steps
        for taken in range(MAX_STEPS):
            if not self._advance(model, plan, False, taken + 1 >= n_steps):
                break
            possible_gain = self.plan.distrust * self.caution.recent_gain
            if taken >= RECENT and possible_gain <= self.rtol * self.point.value:
                break
        if self.n_steps == spent:  # not one step helped, so let a plain model judge
            self.caution.values.clear()

    def _advance(self, model: Model, plan: Plan, is_fresh: bool, is_due: bool) -> bool:
        """Take a step, and say whether to keep the model. It `is_due` once it has paid its way."""
        problem, point = self.problem, self.point
        size = max(point.value, self.floor)
        target = self.rtol * size
        step, decrement = self.directions.propose(model, point)
        require_representable(decrement)
        is_close = decrement <= 2 * target
        if is_close and (self.is_rough or self._gap_is_closed(decrement, target)):
            self.converged = True
            return False
        is_newton = is_fresh and plan.distrust == EXACT
        is_trusted = is_fresh and not is_newton and plan.distrust * decrement <= 2 * target
        if is_trusted or decrement <= NOISE * size:
            # The remembered steps can shrink the decrement too, so the model alone must agree.
            if is_fresh and self.directions.pairs:
                self.directions.pairs.clear()
                return self._advance(model, plan, is_fresh, is_due)
            self.stuck = is_fresh
            self.converged = is_fresh and decrement > -UNMEASURABLE * size  # or rounding spoilt it
            return False

        # A dear model is kept for as long as it gains digits quickly.
        is_last = is_due and not (plan.cost > 1 and decrement < QUICK * min(self.decrement, size))
        length = self._stretch(decrement) if is_newton and not problem.l1 else 1.0
        order = self.plan.lead_in if is_last and not (is_close and is_newton) else Order.GRADIENT
        keep_signs = problem.l1 > 0 and isinstance(model, Diagonal)
        found = line_search(problem, point, step, decrement, length, order, keep_signs)
        is_tiny = decrement <= UNMEASURABLE * size
        if found is None:
            self.stuck = is_fresh and not self.directions.pairs
            self.converged = self.stuck and (is_close or is_tiny)
            self.directions.pairs.clear()
            return False

        self.point, length = found
        self.drift, self.undershoot = step, 0.0
        if is_newton:
            self._check_step(step, decrement, length, is_close, is_tiny)
        self.decrement = decrement
        self.n_steps += 1
        self.caution.values.append(self.point.value)
        if not is_last or self.plan.distrust > EXACT:
            self.directions.remember(point, self.point)
        return not (self.converged or is_last)

    def _gap_is_closed(self, decrement: float, target: float) -> bool:
        """An L1 penalty's gap is of first order, the root of the true error, so it gets slack."""
        slack = L1_SLACK if self.problem.l1 and L1_SLACK * decrement <= target else 1
        return self.problem.duality_gap(self.point) <= slack * target

    def _check_step(
        self, step: Array, decrement: float, length: float, is_close: bool, is_tiny: bool
    ) -> None:
        """A decrement counts only if the slope vanished over the step, as the Hessian said.

        A far outlier's curvature can hide all else, yet fade within a step.
        """
        slope_left = float(np.vdot(step, self.problem.steepest(self.point))) / decrement
        if slope_left < QUADRATIC:
            is_believed = is_close and not self._passed_corner(slope_left, length)
            self.converged, self.drift = is_believed or is_tiny, None
        elif slope_left > 1 - QUADRATIC:  # flatter than the damping: nothing more can be done
            self.converged = is_tiny and decrement <= self.decrement
        self.undershoot = max(length / (1 - min(slope_left, 0.5)) - 1, 0.0)

    def _passed_corner(self, slope_left: float, length: float) -> bool:
        if self.problem.is_logistic or abs(slope_left + length - 1) <= ROUNDED:
            return False
        return self.problem.duality_gap(self.point) > self.rtol * self.point.value

    def _stretch(self, decrement: float) -> float:
        """Curvature falls as the fit improves, so Newton's steps fall short. Make up for it."""
        problem = self.problem
        if self.n_steps or not problem.is_logistic:
            return 1 + self.undershoot * min(1.0, sqrt(decrement / self.decrement))
        # From zero the step is a least-squares fit, short by 1 - R² if the classes are Gaussian.
        explained = decrement / problem.rows.total_weight / max(problem.shape[1] - 1, 1)
        return 1 / (1 - min(explained, MOST_EXPLAINED))
