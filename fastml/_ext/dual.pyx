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
from .simd cimport inlined, intp, prefetch
from .threads cimport Job, carve, count_parts, part_start
from .visits cimport (
    DENSE_AHEAD, POLL_WORK, SPACING, STEP_WORK, Row, Visitor, add_row, dot, padded, padded_width,
    shuffle, side, squared_norm, upcoming, visit, visitable,
)

from .gram import aligned_zeros

# Rows whose slack is this many times the typical violation drop out. The factor doubles after each
# round whose gap turns out to be mostly theirs, as happens where descent is slow.
cdef double FIRST_CAUTION = 2.5
cdef double STIFFNESS = 0.1  # times a typical row's squared norm; more would shorten every step
cdef intp SAMPLED_ROWS = 32  # for that norm


cdef struct Problem:
    const int* codes  # NULL in regression
    int positive
    const double* targets
    const double* costs
    double epsilon
    bint squared


cdef struct Sample:
    double residual
    double low  # bounds on β
    double high
    double ridge  # a squared loss adds ridge * β² / 2 to the dual
    double loss
    double gap  # this row's share of the duality gap
    double slack  # how far the score may move before β must; negative if it must now


cdef inline inlined _assess(
    const Problem* p, intp i, double score, double beta, Sample* s
) noexcept nogil:
    cdef double cost = p.costs[i], bound = INFINITY if p.squared else cost, y, excess, pull
    if p.codes:
        y = side(p.codes[i] == p.positive)
        s.residual = y - score
        s.low, s.high = min(0.0, y * bound), max(0.0, y * bound)
        excess = y * s.residual
    else:
        s.residual = p.targets[i] - score
        s.low, s.high = -bound, bound
        excess = fabs(s.residual) - p.epsilon
    s.ridge = 0.5 / cost if p.squared else 0
    s.loss = cost * max(excess, 0.0) * (excess if p.squared else 1)
    pull = copysign(1, beta) * s.residual - p.epsilon - s.ridge * fabs(beta)
    s.gap = s.loss - fabs(beta) * (pull + s.ridge * fabs(beta) / 2)
    s.slack = -excess if beta == 0 else pull if fabs(beta) == bound else -fabs(pull)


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
    cdef double[::1] b, caution, tolerated, work_done
    cdef uint64_t[::1] seeds
    cdef intp[::1] unsolved
    cdef double stiffness, work_limit
    cdef intp n_parts  # 0 while descending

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
        self.problem = Problem(NULL, 0, NULL, &costs[0], epsilon, squared)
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
        if intercept is not None:
            self.intercept[:] = intercept
            # However short the rows, the multipliers must be able to move the intercept.
            reach = 1.0 if self.problem.codes else np.abs(y).mean()
            self.stiffness = max(STIFFNESS * self.typical_norm(), reach / np.sum(costs), DBL_MIN)

    cdef double typical_norm(self) except -1:
        cdef intp position, count = min(self.X.n_rows, SAMPLED_ROWS)
        cdef intp[::1] picks = np.arange(count) * self.X.n_rows // count
        cdef double[::1] buffer = np.empty(padded_width(&self.X))
        cdef Visitor visitor = self.visits(&picks[0], count, &buffer[0])
        cdef Row row
        cdef double total = 0
        for position in range(count):
            visit(&visitor, position, &row)
            total += squared_norm(row)
        return total / count

    def advance(self, goals, double max_epochs):
        """Descend until each problem's gap seems below its goal, then measure it on all rows.

        Problems whose goal is infinite are left alone, and each other one may do the work of
        about `max_epochs` visits to all rows. Returns, for each of those, its objective, its
        duality gap, and the work done, in the same unit.
        """
        cdef intp n = self.X.n_rows
        cdef double row_work = values_per_row(&self.X) + STEP_WORK
        cdef intp scratch_bytes = n * sizeof(intp) + padded_width(&self.X) * sizeof(double) + 64
        if len(goals) != self.b.shape[0]:
            raise ValueError(f"Expected {self.b.shape[0]} goals.")
        self.unsolved = unsolved = np.flatnonzero(goals < INFINITY)
        cdef intp k = len(unsolved)
        self.goals, self.work_limit, self.n_parts = goals, max_epochs * n * row_work, 0
        self.run(k, 4 * k * n * row_work, scratch_bytes)
        self.n_parts = count_parts(n, row_work, 0)
        self.sums = sums = np.zeros((4, k, self.n_parts))
        self.run(k * self.n_parts, k * n * row_work, scratch_bytes)
        objective, gap, norm, missed = sums.sum(axis=2)
        np.asarray(self.caution)[unsolved[2 * missed > gap]] *= 2
        return objective + norm / 2, gap, 1 + np.asarray(self.work_done)[unsolved] / (n * row_work)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp* order = <intp*>carve(&scratch, self.X.n_rows * sizeof(intp))
        if self.n_parts:
            self.measure(index // self.n_parts, index % self.n_parts, order, <double*>scratch)
        else:
            self.descend(self.unsolved[index], order, <double*>scratch)

    cdef Visitor visits(self, const intp* order, intp count, double* buffer) noexcept nogil:
        cdef const double* shift = &self.shift[0] if self.shift is not None else NULL
        return Visitor(self.X, shift, NULL, order, count, buffer)

    cdef void descend(self, intp k, intp* order, double* buffer) noexcept nogil:
        """Epochs over the rows that are awake. Those that lie well clear of a change drop out."""
        cdef Problem problem = self.problem
        cdef double* w = &self.w[k, 0]
        cdef double* beta = &self.beta[k, 0]
        cdef double stiffness = self.stiffness, base = self.b[k], imbalance = 0
        cdef double tolerated = INFINITY, gap = INFINITY, violations, curvature, best, change
        cdef intp i, position, kept, n_moved, count = 0, work = 0, next_poll = POLL_WORK
        cdef Visitor visitor
        cdef Row row
        cdef Sample s
        problem.positive = self.positives[k]
        for i in range(self.X.n_rows):
            order[count] = i
            count += self.awake[k, i]

        while gap > self.goals[k] and work < self.work_limit and count:
            shuffle(order, count, &self.seeds[k])
            visitor = self.visits(order, count, buffer)
            base += stiffness * imbalance
            gap = violations = kept = n_moved = 0
            for position in range(count):
                i = upcoming(&visitor, position, DENSE_AHEAD)
                prefetch(beta + i)
                prefetch(problem.costs + i)
                if problem.codes:
                    prefetch(problem.codes + i)
                else:
                    prefetch(problem.targets + i)
                i = order[position]
                visit(&visitor, position, &row)
                _assess(&problem, i, dot(row, w) + base + stiffness * imbalance, beta[i], &s)
                order[kept] = i
                kept += s.slack <= tolerated
                if s.slack < 0:
                    curvature = squared_norm(row) + stiffness + DBL_MIN
                    best = curvature * beta[i] + s.residual
                    best = copysign(max(fabs(best) - problem.epsilon, 0.0), best)
                    best = min(max(best / (curvature + s.ridge), s.low), s.high)
                    change, beta[i] = best - beta[i], best
                    add_row(row, change, w)
                    imbalance += change
                    gap += s.gap
                    violations += s.slack * s.slack
                    n_moved += 1
                work += row.length + STEP_WORK
                if work > next_poll:
                    next_poll += POLL_WORK
                    if self.interrupted():
                        return
            count = kept
            tolerated = self.caution[k] * sqrt(violations / max(n_moved, 1))

        memset(&self.awake[k, 0], 0, self.X.n_rows)
        for position in range(count):
            self.awake[k, order[position]] = True
        self.b[k] = base + stiffness * imbalance
        self.tolerated[k], self.work_done[k] = tolerated, work
        if stiffness:
            self.balance(k, buffer)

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

    cdef void measure(self, intp slot, intp part, intp* order, double* buffer) noexcept nogil:
        """Sum a part's losses and gaps, and wake its rows that are near a change."""
        cdef intp k = self.unsolved[slot], n = self.X.n_rows, position, i
        cdef intp start = part_start(n, self.n_parts, part)
        cdef intp count = part_start(n, self.n_parts, part + 1) - start
        cdef const double* w = &self.w[k, 0]
        cdef const double* beta = &self.beta[k, 0]
        cdef unsigned char* awake = &self.awake[k, 0]
        cdef double b = self.b[k], tolerated = self.tolerated[k], loss = 0, gap = 0, missed = 0
        cdef Problem problem = self.problem
        cdef Visitor visitor = self.visits(order, count, buffer)
        cdef Row row
        cdef Sample s
        problem.positive = self.positives[k]
        for position in range(count):
            order[position] = start + position
        for position in range(count):
            i = start + position
            visit(&visitor, position, &row)
            _assess(&problem, i, dot(row, w) + b, beta[i], &s)
            loss += s.loss
            gap += s.gap
            missed += s.gap * (1 - awake[i])
            awake[i] = s.slack <= tolerated
        self.sums[0, slot, part], self.sums[1, slot, part] = loss, gap
        self.sums[3, slot, part] = missed
        if part == 0:
            self.sums[2, slot, 0] = squared_norm(Row(w, NULL, self.X.n_cols))
