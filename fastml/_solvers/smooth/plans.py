"""Which model of the Hessian to buy, and when.

Nobody knows in advance whether a cheap model will do. So a dearer one is built only once the
solver has spent as much on steps as it costs, which wastes at most about half the time.
"""

from math import ceil
from typing import NamedTuple

from fastml._ext.margins import Order
from fastml._solvers.loss_sums import count_stored
from fastml._solvers.smooth.curvature import (
    FLAT,
    RIGID,
    Coupled,
    Diagonal,
    Factored,
    Model,
    Proximal,
)
from fastml._solvers.smooth.problem import Point, Problem
from fastml._typing import Array

ADVANCE = 3.0  # steps' worth that may be spent on a model before any step was taken
MATRIX_VALUES = 1 << 25  # the most that a model may hold
MAX_STEPS = 200  # on one model
# Rows to sample for each column of a matrix. The error falls as the root, to about a quarter.
FEWEST_DRAWS, MOST_DRAWS = 12, 60
DRAW_BUDGET = 4  # steps' worth of sampling, or as much as the algebra, between those bounds
# How many times more than a model predicts there may be to gain.
EXACT, ROUGHLY_SHAPED, UNSHAPED = 1.0, 1e4, 1e10


class Plan(NamedTuple):
    order: Order
    draws: float  # rows sampled for each column; 0 uses all rows
    cost: float  # in steps
    distrust: float
    upkeep: float = 0.0  # what its use adds to the cost of each step

    @property
    def lead_in(self) -> Order:
        """What the last step before building should compute on its way."""
        if self.draws or self.order is Order.DIAGONAL:
            return Order.DIAGONAL
        return self.order if self.cost <= ADVANCE else Order.GRADIENT

    def n_steps(self, spent: int) -> int:
        """How many steps pay for this model. A long fit renews an inexact one ever less often."""
        steps = self.cost if self.distrust == EXACT else max(self.cost, spent / 2)
        return 1 if steps < 2 else min(ceil(steps / (1 + self.upkeep)), MAX_STEPS)

    def build(self, problem: Problem, point: Point, caution: Array | None = None) -> Model:
        """`caution` is curvature to add for each weight."""
        order = Order.DIAGONAL if self.draws else self.order
        theta, (width, k) = point.theta, problem.shape
        sums = point.curvature if point.order is order else problem.sums(theta, order)[2]
        point.order, point.curvature = Order.GRADIENT, None
        ridge = problem.l2 if caution is None else problem.l2 + caution
        if problem.l1:  # no weight exceeds value / l1, so none needs a far longer step
            # It fades with the slope, or steps between columns that are all but equal would crawl.
            slope = min(problem.l1, float(abs(problem.steepest(point)).max()))
            ridge = ridge + min(slope / max(point.value, FLAT) * problem.l1 / 1e3, RIGID / 10)
            ridge[-1] = 0
        if order is Order.DIAGONAL:
            diagonal = Diagonal(problem, sums, ridge)
            if not self.draws:
                return diagonal
            # Rows are drawn by leverage, so the few that hold a rare column are all kept. A
            # column's scale is the mean of its centred and its raw sum of squares.
            leverage = 2 * self.draws / (1 / diagonal.inverse + sums[:, k:])
            # Classes that are seldom confused add little to that scale, yet all that holds two
            # groups of classes apart. So each pair gets at least half of an even share.
            least_share = self.draws * width / max(k - 1, 1) / problem.rows.n_rows
            sums = problem.sums(theta, self.order, leverage, least_share)[2]
        if problem.l1:
            return Proximal(problem, sums, ridge)
        if not sums.flags.carray:  # it may come off the wire read-only or unaligned
            sums = sums.copy()
        if self.order is Order.PAIRS:
            return Coupled(sums, k, ridge)
        return Factored(sums, ridge)


def affordable(plans: list[Plan], spent: float) -> Plan:
    """The best of the plans that `spent` steps have paid for."""
    for plan in plans:
        if plan.cost <= ADVANCE + spent:
            break
    return plan


def list_plans(problem: Problem) -> list[Plan]:
    """Best first. The costs come from rough times in nanoseconds, of which only ratios matter."""
    rows, (width, k) = problem.rows, problem.shape
    n = rows.n_rows
    if rows.is_sparse:
        length = 1 + count_stored(rows) / n
        row_step, row_product = length * (0.7 + 0.15 * k), 5 + 0.25 * length**2
    else:
        row_step, row_product = width * (0.17 + 0.012 * k), 3 + width * (0.1 + 0.005 * width)
    latency, vector_work = 15e3 if rows.in_memory else 1e7, 10 * width * k
    step = latency + n * (row_step + 1.2 * k) + vector_work

    shapes = [(Order.BLOCKS, k, k, width)]  # order, Gram matrices, factors, their size
    if problem.is_softmax:
        pairs = Order.PAIRS, k * (k - 1) // 2, 1, (k if problem.l1 else k - 1) * width
        shapes = [pairs] if problem.l1 else [pairs, *shapes]
    plans = []
    for order, n_grams, n_factors, size in shapes:
        held = n_grams * (width * (width + 8) + 128)  # padded matrices, and a queue for each
        if problem.l1:  # an active set keeps a whole matrix and its factor
            held = max(held, 2 * n_factors * size**2)
        if held > MATRIX_VALUES:
            continue
        algebra = 3e3 * n_grams + n_factors * size**2 * (4 + size / (120 if problem.l1 else 400))
        is_whole = order is Order.PAIRS or not problem.is_softmax
        upkeep = (100 * n_grams + 0.25 * n_factors * size**2) / step
        all_rows = (algebra + n_grams * n * row_product) / step
        plans.append(Plan(order, 0, all_rows, EXACT if is_whole else ROUGHLY_SHAPED, upkeep))
        if all_rows > ADVANCE:
            each_draw = width * k * row_product / step
            budget = max(DRAW_BUDGET, algebra / step)
            draws = min(max(budget / each_draw, FEWEST_DRAWS), MOST_DRAWS)
            sample = 2 + draws * each_draw + (algebra + 0.2 * n_grams * n) / step
            if sample < 0.75 * all_rows:
                plans.append(Plan(order, draws, sample, ROUGHLY_SHAPED, upkeep))
    return [*plans, Plan(Order.DIAGONAL, 0, min(1 + 2 * vector_work / step, ADVANCE), UNSHAPED)]
