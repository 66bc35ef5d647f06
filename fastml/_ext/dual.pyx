"""Dual coordinate descent for linear support vector machines.

The primal is ½‖w‖² + Σ cost * excess, or excess², where excess is how far the residual y - score
lies beyond ±epsilon. For a class label y = ±1 only the side that has y's sign counts. Each row
has a multiplier β, with w = Σ β x. A free intercept adds the constraint Σ β = 0, which an
augmented Lagrangian enforces: the intercept is its multiplier plus `stiffness` times Σ β.
"""

import numpy as np

cimport cython
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, copysign, fabs, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memset

from .matrix cimport Matrix, values_per_row
from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, lane_sum, load, muladd, round_up, splat, store, vabs, vmax,
    vmin, where_equal, where_less,
)
from .threads cimport Job, carve, count_parts, part_start
from .visits cimport (
    POLL_WORK, SPACING, STEP_WORK, Row, Visitor, add_row, dot, padded, padded_width, shuffle, side,
    squared_norm, visit, visitable,
)

from .gram import aligned_zeros

# Rows whose slack is this many times the typical violation drop out. The factor doubles after each
# round whose gap turns out to be mostly theirs, as happens where descent is slow.
cdef double FIRST_CAUTION = 1
cdef double STIFFNESS = 0.1  # times a typical row's squared norm; more would shorten every step
cdef intp SAMPLED_ROWS = 32  # for that norm
# A step's length, over the best for its row alone. Where rows overlap, later steps undo a part.
cdef double RELAXATION = 1.25


cdef enum:
    BATCH = 64


cdef enum Phase:
    FINDING_NORMS
    DESCENDING
    MEASURING


cdef struct Problem:
    const int* codes  # NULL in regression
    int positive
    const double* targets
    const double* costs
    double* beta
    double epsilon
    bint squared


# Each step waits for the last one's weights. All else is done before and after a batch of steps,
# on vectors, where it neither lengthens that chain nor mispredicts branches.
cdef struct Batch:
    double[BATCH] target
    double[BATCH] cost
    double[BATCH] beta  # before the step
    double[BATCH] score
    double[BATCH] gap  # the row's share of the duality gap
    double[BATCH] slack  # how far the score may move before β must; negative if it must now


# The new β is `rate` times what lies beyond ±epsilon of aim - score, kept within its bounds.
cdef struct Steps:
    double[BATCH] aim
    double[BATCH] rate
    double[BATCH] low
    double[BATCH] high


cdef struct State:
    double base  # the intercept's multiplier
    double imbalance  # Σ β
    intp work


cdef inline inlined _gather(const Problem* p, const intp* rows, intp size, Batch* b) noexcept nogil:
    """Fills the last vector with rows that have no loss and no gap."""
    cdef intp j, i
    for j in range(size):
        i = rows[j]
        b.target[j] = side(p.codes[i] == p.positive) if p.codes else p.targets[i]
        b.cost[j], b.beta[j] = p.costs[i], p.beta[i]
    for j in range(size, round_up(size, DOUBLE_LANES)):
        b.target[j], b.cost[j], b.beta[j], b.score[j] = 0, 1, 0, 0


cdef inline Vec[double] _bound(const Problem* p, Vec[double] cost) noexcept nogil:
    """On the size of β."""
    return splat(<double>INFINITY) if p.squared else cost


cdef inline Vec[double] _ridge(const Problem* p, Vec[double] cost) noexcept nogil:
    """A squared loss adds ridge * β² / 2 to the dual."""
    return splat(0.5) / cost if p.squared else splat(0.0)


cdef inline inlined _plan(
    const Problem* p, const Batch* b, const double* norms, double stiffness, intp size, Steps* s
) noexcept nogil:
    cdef Vec[double] zero = splat(0.0), target, cost, curvature, low, high
    cdef intp j
    for j from 0 <= j < size by DOUBLE_LANES:
        target, cost = load(&b.target[j]), load(&b.cost[j])
        curvature = (load(norms + j) + splat(stiffness + DBL_MIN)) * splat(1 / RELAXATION)
        store(&s.aim[j], muladd(curvature, load(&b.beta[j]), target))
        store(&s.rate[j], splat(1.0) / (curvature + _ridge(p, cost)))
        high = _bound(p, cost)
        low = -high
        if p.codes:
            low, high = vmin(zero, target * high), vmax(zero, target * high)
        store(&s.low[j], low)
        store(&s.high[j], high)


cdef inline double _assess(const Problem* p, Batch* b, intp size) noexcept nogil:
    """Find the gaps and the slacks from the scores. Returns the loss."""
    cdef Vec[double] zero = splat(0.0), epsilon = splat(p.epsilon), total = zero
    cdef Vec[double] target, cost, beta, force, residual, excess, loss, damping, pull, slack
    cdef intp j
    for j from 0 <= j < size by DOUBLE_LANES:
        target, cost, beta = load(&b.target[j]), load(&b.cost[j]), load(&b.beta[j])
        residual, force = target - load(&b.score[j]), vabs(beta)
        excess = target * residual if p.codes else vabs(residual) - epsilon
        loss = cost * vmax(zero, excess)
        if p.squared:
            loss = loss * excess
        damping = _ridge(p, cost) * force
        pull = where_less(beta, zero, -residual, residual) - epsilon - damping
        store(&b.gap[j], loss - force * muladd(damping, splat(0.5), pull))
        slack = where_equal(force, _bound(p, cost), pull, -vabs(pull))
        store(&b.slack[j], where_equal(beta, zero, -excess, slack))
        total = total + loss
    return lane_sum(total)


@cython.final
cdef class DualDescent(Job):
    """Several problems on the rows X - shift, which threads solve side by side.

    y holds float targets, for one problem; or int32 class codes, for one problem for each of
    the `positives` against the rest. `costs` are positive. `intercept` starts as given, and
    stays zero if that is None.
    """

    cdef readonly object coef, intercept, multipliers
    cdef object _arrays
    cdef Matrix X
    cdef Problem problem
    cdef const double[::1] shift, goals
    cdef const int[::1] positives
    cdef double[:, ::1] w, beta
    cdef double[:, :, ::1] sums
    cdef unsigned char[:, ::1] awake  # rows that the next round visits
    cdef double[::1] norms  # of the rows, squared
    cdef double[::1] b, caution, tolerated, work_done
    cdef uint64_t[::1] seeds
    cdef intp[::1] unsolved
    cdef double stiffness, work_limit
    cdef double row_work
    cdef intp n_parts, scratch_bytes
    cdef Phase phase

    def __init__(
        self, X, y, const double[::1] costs, shift, const int[::1] positives, intercept,
        double epsilon, bint squared,
    ):
        cdef const int[::1] codes
        cdef const double[::1] targets
        self.X, self._arrays = visitable(X), (X, y, costs)
        cdef intp n = self.X.n_rows, d = self.X.n_cols, k = positives.shape[0]
        if len(y) != n or costs.shape[0] != n or n == 0 or k == 0:
            raise ValueError(f"Expected a problem, with targets and costs for {n} rows.")
        self.problem = Problem(NULL, 0, NULL, &costs[0], NULL, epsilon, squared)
        if y.dtype.kind == "i":
            codes = y
            self.problem.codes = &codes[0]
        else:
            targets = y
            self.problem.targets = &targets[0]
        self.shift, self.positives = padded(&self.X, shift), positives
        self.w = wide = aligned_zeros((k, padded_width(&self.X) + SPACING))
        self.coef = wide[:, :d]
        self.beta = self.multipliers = np.zeros((k, n))
        self.b = self.intercept = np.zeros(k)
        self.awake = np.ones((k, n), np.uint8)
        self.tolerated, self.work_done = np.zeros(k), np.zeros(k)
        self.caution = np.full(k, FIRST_CAUTION)
        self.seeds = np.zeros(k, np.uint64)
        self.row_work = values_per_row(&self.X) + STEP_WORK
        self.n_parts = count_parts(n, self.row_work, 0)
        self.scratch_bytes = n * sizeof(intp) + padded_width(&self.X) * sizeof(double) + 64
        self.norms = norms = np.empty(n)
        self.run_phase(FINDING_NORMS, self.n_parts, 1)
        if intercept is not None:
            self.intercept[:] = intercept
            # However short the rows, the multipliers must be able to move the intercept.
            reach = 1.0 if self.problem.codes else np.abs(y).mean()
            typical_norm = norms[:: n // SAMPLED_ROWS + 1].mean()
            self.stiffness = max(STIFFNESS * typical_norm, reach / np.sum(costs), DBL_MIN)

    def advance(self, goals, double max_epochs):
        """Descend until each problem's gap seems below its goal, then measure it on all rows.

        Problems whose goal is infinite are left alone, and each other one may do the work of
        about `max_epochs` visits to all rows. Returns, for each of those, its objective, its
        duality gap, and the work done, in the same unit.
        """
        cdef double epoch_work = self.X.n_rows * self.row_work
        if len(goals) != self.b.shape[0]:
            raise ValueError(f"Expected {self.b.shape[0]} goals.")
        self.unsolved = unsolved = np.flatnonzero(goals < INFINITY)
        cdef intp k = len(unsolved)
        self.goals, self.work_limit = goals, max_epochs * epoch_work
        self.run_phase(DESCENDING, k, 4 * k)
        self.sums = sums = np.zeros((4, k, self.n_parts))
        self.run_phase(MEASURING, k * self.n_parts, k)
        objective, gap, norm, missed = sums.sum(axis=2)
        np.asarray(self.caution)[unsolved[2 * missed > gap]] *= 2
        return objective + norm / 2, gap, 1 + np.asarray(self.work_done)[unsolved] / epoch_work

    cdef int run_phase(self, Phase phase, intp n_tasks, double n_epochs) except -1:
        self.phase = phase
        return self.run(n_tasks, n_epochs * self.X.n_rows * self.row_work, self.scratch_bytes)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp n = self.X.n_rows, part = index % self.n_parts, position
        cdef intp* order = <intp*>carve(&scratch, n * sizeof(intp))
        if self.phase == DESCENDING:
            self.descend(self.unsolved[index], order, <double*>scratch)
            return
        cdef intp start = part_start(n, self.n_parts, part)
        cdef intp count = part_start(n, self.n_parts, part + 1) - start
        cdef Visitor visitor = self.visits(order, count, <double*>scratch)
        cdef Row row
        for position in range(count):
            order[position] = start + position
        if self.phase == MEASURING:
            self.measure(index // self.n_parts, part, visitor)
            return
        for position in range(count):
            visit(&visitor, position, &row)
            self.norms[start + position] = squared_norm(row)

    cdef Problem problem_of(self, intp k) noexcept nogil:
        cdef Problem problem = self.problem
        problem.positive, problem.beta = self.positives[k], &self.beta[k, 0]
        return problem

    cdef Visitor visits(self, const intp* order, intp count, double* buffer) noexcept nogil:
        cdef const double* shift = &self.shift[0] if self.shift is not None else NULL
        return Visitor(self.X, shift, NULL, order, count, buffer)

    cdef void descend(self, intp k, intp* order, double* buffer) noexcept nogil:
        """Epochs over the rows that are awake. Those that lie well clear of a change drop out."""
        cdef Problem problem = self.problem_of(k)
        cdef State state = State(self.b[k], 0, 0)
        cdef double tolerated = INFINITY, gap = INFINITY, violations, violation
        cdef intp i, j, start, size, kept, n_moved, count = 0, next_poll = POLL_WORK
        cdef Visitor visitor
        cdef Batch batch
        for i in range(self.X.n_rows):
            order[count] = i
            count += self.awake[k, i]

        while gap > self.goals[k] and state.work < self.work_limit and count:
            shuffle(order, count, &self.seeds[k])
            visitor = self.visits(order, count, buffer)
            state.base += self.stiffness * state.imbalance
            gap = violations = kept = n_moved = 0
            for start from 0 <= start < count by BATCH:
                size = min(count - start, <intp>BATCH)
                _gather(&problem, order + start, size, &batch)
                self.step(&problem, visitor, start, size, &batch, &self.w[k, 0], &state)
                _assess(&problem, &batch, size)
                for j in range(size):
                    order[kept] = order[start + j]
                    kept += batch.slack[j] <= tolerated
                    violation = batch.slack[j] - fabs(batch.slack[j])  # twice its size
                    violations += violation * violation
                    n_moved += batch.slack[j] < 0
                    gap += batch.gap[j]
                if state.work > next_poll:
                    next_poll = state.work + POLL_WORK
                    if self.interrupted():
                        return
            count = kept
            tolerated = self.caution[k] * sqrt(violations / max(n_moved, 1)) / 2

        memset(&self.awake[k, 0], 0, self.X.n_rows)
        for j in range(count):
            self.awake[k, order[j]] = True
        self.b[k] = state.base + self.stiffness * state.imbalance
        self.tolerated[k], self.work_done[k] = tolerated, state.work
        if self.stiffness:
            self.balance(k, buffer)

    cdef void step(
        self, const Problem* problem, Visitor visitor, intp start, intp size, Batch* batch,
        double* w, State* state,
    ) noexcept nogil:
        """Move the multiplier of each row of a batch in turn, and note the score that it had."""
        cdef const intp* rows = visitor.order + start
        cdef double stiffness = self.stiffness, base = state.base, imbalance = state.imbalance
        cdef double epsilon = problem.epsilon, score, best
        cdef double[BATCH] norms
        cdef intp j, work = size * STEP_WORK
        cdef Steps steps
        cdef Row row
        for j in range(round_up(size, DOUBLE_LANES)):
            norms[j] = self.norms[rows[min(j, size - 1)]]
        _plan(problem, batch, &norms[0], stiffness, size, &steps)
        for j in range(size):
            visit(&visitor, start + j, &row)
            batch.score[j] = score = dot(row, w) + (base + stiffness * imbalance)
            best = steps.aim[j] - score
            if epsilon:
                best -= min(max(best, -epsilon), epsilon)
            best = min(max(best * steps.rate[j], steps.low[j]), steps.high[j])
            if best != batch.beta[j]:
                problem.beta[rows[j]] = best
                add_row(row, best - batch.beta[j], w)
                imbalance += best - batch.beta[j]
            work += row.length
        state.imbalance, state.work = imbalance, state.work + work

    cdef void balance(self, intp k, double* buffer) noexcept nogil:
        """Make Σ β zero, as the certificate needs, by moving multipliers towards zero.

        Those between their bounds go first, because the dual is flat along them.
        """
        cdef double* beta = &self.beta[k, 0]
        cdef double excess = 0, change
        cdef intp i, n = self.X.n_rows
        cdef int any_will_do
        cdef Visitor visitor
        cdef Row row
        for i in range(n):
            excess += beta[i]
        for any_will_do in range(2):
            for i in range(n):
                if excess == 0:
                    return
                if beta[i] == 0 or (beta[i] > 0) != (excess > 0):
                    continue
                if any_will_do or fabs(beta[i]) != self.problem.costs[i]:
                    change = -copysign(min(fabs(excess), fabs(beta[i])), excess)
                    beta[i] += change
                    excess += change
                    visitor = self.visits(&i, 1, buffer)
                    visit(&visitor, 0, &row)
                    add_row(row, change, &self.w[k, 0])

    cdef void measure(self, intp slot, intp part, Visitor visitor) noexcept nogil:
        """Sum a part's losses and gaps, and wake its rows that are near a change."""
        cdef intp k = self.unsolved[slot], start, size, j
        cdef const double* w = &self.w[k, 0]
        cdef unsigned char* awake = &self.awake[k, visitor.order[0]]
        cdef double b = self.b[k], tolerated = self.tolerated[k], loss = 0, gap = 0, missed = 0
        cdef Problem problem = self.problem_of(k)
        cdef Batch batch
        cdef Row row
        for start from 0 <= start < visitor.count by BATCH:
            size = min(visitor.count - start, <intp>BATCH)
            _gather(&problem, visitor.order + start, size, &batch)
            for j in range(size):
                visit(&visitor, start + j, &row)
                batch.score[j] = dot(row, w) + b
            loss += _assess(&problem, &batch, size)
            for j in range(size):
                gap += batch.gap[j]
                missed += batch.gap[j] * (1 - awake[start + j])
                awake[start + j] = batch.slack[j] <= tolerated
        self.sums[0, slot, part], self.sums[1, slot, part] = loss, gap
        self.sums[3, slot, part] = missed
        if part == 0:
            self.sums[2, slot, 0] = squared_norm(Row(w, NULL, self.X.n_cols))
