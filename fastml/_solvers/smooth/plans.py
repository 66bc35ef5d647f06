"""Which model of the Hessian to buy, and when.

Nobody knows in advance whether a cheap model will do. So a dearer one is built only once the
solver has spent as much on steps as it costs, which wastes at most about half the time.
"""

from typing import NamedTuple

from fastml._data.rows import Block
from fastml._ext.margins import Order
from fastml._solvers.smooth.curvature import Diagonal, Factored, Model
from fastml._solvers.smooth.problem import Point, Problem

ADVANCE = 3.0  # steps' worth that may be spent on a model before any step was taken
OVERSAMPLING = 60  # rows for each column of a sampled matrix, whose error is then about a quarter
MATRIX_VALUES = 1 << 24  # the most that a model may hold
MAX_STEPS = 200  # on one model


class Plan(NamedTuple):
    order: Order
    sampled: bool
    cost: float  # in steps
    # How many times more than the model predicts there may be to gain; 1 for the true Hessian.
    distrust: float

    @property
    def lead_in(self) -> Order:
        """What the last step before building should compute on its way."""
        if self.sampled:
            return Order.DIAGONAL
        return self.order if self.cost <= ADVANCE else Order.GRADIENT

    def n_steps(self, spent: int) -> int:
        steps = self.cost if self.distrust == 1 else max(self.cost, spent / 2)
        return max(1, min(int(steps), MAX_STEPS))

    def build(self, problem: Problem, point: Point) -> Model:
        order = Order.DIAGONAL if self.sampled else self.order
        sums = point.curvature if point.order is order else problem.sums(point.theta, order)[2]
        point.order, point.curvature = Order.GRADIENT, None
        if order is not Order.DIAGONAL:
            return Factored(problem, order, sums)
        # Under an L1 penalty no weight exceeds value / l1, so none needs a longer step.
        strength = 0.0 if problem.l1 is None else float(problem.l1[0, 0])
        diagonal = Diagonal(problem, sums, strength and min(strength / point.value * strength, 1e300))
        if not self.sampled:
            return diagonal
        # Rows are drawn by leverage, so the few that hold a rare column are all kept.
        leverage = OVERSAMPLING / (1 / diagonal.inverse + diagonal.means * sums[:, : problem.shape[1]])
        return Factored(problem, self.order, problem.sums(point.theta, self.order, leverage)[2])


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
        length = 1 + rows.reduce(_count_stored) / n
        row_step, row_product = length * (0.7 + 0.15 * k), 5 + 0.25 * length**2
    else:
        row_step, row_product = width * (0.17 + 0.02 * k), 3 + width * (0.1 + 0.005 * width)
    latency = 15e3 if rows.in_memory else 1e7
    step = latency + n * (row_step + 1.5 * k) + 10 * width * k

    shapes = [(Order.BLOCKS, k, k, width)]  # order, Gram matrices, factors, their size
    if problem.is_softmax:
        pairs = Order.PAIRS, k * (k - 1) // 2, 1, k * width
        shapes = [pairs] if problem.l1 is not None else [pairs, *shapes]
    plans = []
    for order, n_grams, n_factors, size in shapes:
        if n_factors * size**2 + 128 * n_grams > MATRIX_VALUES:
            continue
        algebra = n_factors * (3e3 + size**2 * (4 + size / 120))
        is_whole = order is Order.PAIRS or not problem.is_softmax
        all_rows = (algebra + n_grams * n * row_product) / step
        plans.append(Plan(order, False, all_rows, 1 if is_whole else 1e4))
        if all_rows > ADVANCE:
            drawn = OVERSAMPLING * width * k
            sample = 2 + (algebra + drawn * row_product + 0.2 * n_grams * n) / step
            if sample < all_rows / 1.5:
                plans.append(Plan(order, True, sample, 1e4))
    return [*plans, Plan(Order.DIAGONAL, False, 1.0, 1e10)]


def _count_stored(block: Block) -> int:
    return int(block.X.nnz)
