"""Mehrotra's predictor-corrector interior-point method for a sum of hinges.

It takes a few dozen Newton steps whatever the units of the columns or the size of the costs.
``barrier.pyx`` describes its variables.
"""

import numpy as np

cimport cython
from cpython.ref cimport PyObject
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, copysign, fabs, isfinite
from libc.string cimport memcpy
from libcpp.algorithm cimport nth_element
from libcpp.vector cimport vector

from .barrier cimport COST, DUAL, EXCHANGE, SHORTFALL, SIGN, STIFFNESS, Hinges
from .barrier_system cimport System
from .simd cimport DOUBLE_LANES, Vec, intp, lane_sum, load, load_first, round_up
from .threads cimport Job
from .vectors cimport add_multiple, dot, rescale

from .gram import aligned_zeros

cdef enum:
    MAX_STEPS = 300  # separable rows at a scale of 1e150 need μ to fall by 300 digits
    MAX_STALLS = 12  # steps that only centre, before rounding gets the blame
    N_TYPICAL = 256  # hinges that set the first μ

cdef double ROUNDING = 16 * DBL_EPSILON
cdef double WORTH_CHECKING = 4  # times the tolerance: the path's own gap overstates the true one
cdef double TRUSTED_LENGTH = 0.3  # a shorter predictor's second-order term would mislead the step
cdef double L1_DESCENT = 0.1  # of μ after each stall, until weights that belong at zero stand out
# The bound holds for columns that differ from the given ones by this share of their largest
# value. Without that, rounding in multipliers @ X would swamp it wherever X is huge.
cdef double BACKWARD_ERROR = 1e-12


@cython.final
cdef class Path:
    """Solves a problem on the system's rows, which are the problem's own times `scale`.

    `peak` is the largest size in each of their columns. The path starts at the weights `v`, in
    the system's units, and `intercept`. Hinges are flattened: those of the rows, then under L1
    two on each weight, for |v|.
    """

    cdef System system
    cdef Hinges hinges
    cdef const double[::1] threshold, scale, peak
    cdef double[::1] v, best_v, multipliers, best_multipliers
    cdef double[:, ::1] memory
    cdef double* ridge
    cdef double* mean
    cdef double* change  # of v
    cdef double* column_sums  # of the hinges on each weight
    cdef intp n, d, n_row_hinges
    cdef bint fit_intercept, l1
    cdef double tol, intercept, intercept_change, total_stiffness
    cdef double gap, objective  # estimates
    cdef double best_intercept, best_objective, best_bound
    cdef double rounding  # how much of the best objective may be due to it

    def __init__(self, problem, System system not None, scale, peak, v, intercept, double tol):
        self.system, self.scale, self.peak, self.tol = system, scale, peak, tol
        self.fit_intercept, self.l1 = problem.fit_intercept, problem.l1
        self.n, self.d, self.n_row_hinges = system.n_rows, system.n_cols, problem.sign.size
        if problem.sign.shape not in ((1, self.n), (2, self.n)) or not (
            problem.threshold.shape == problem.sign.shape and len(scale) == len(peak) == self.d
        ):
            raise ValueError(f"Expected a problem on {self.n} rows and {self.d} columns.")
        sign, cost = [*problem.sign], [problem.cost] * len(problem.sign)
        if self.l1:
            sign, cost = [*sign, np.ones(self.d), np.full(self.d, -1.0)], [*cost, scale, scale]
        n_squared = self.n_row_hinges * problem.squared
        self.hinges = Hinges(np.concatenate(sign), np.concatenate(cost), n_squared)
        self.threshold = problem.threshold.ravel()
        self.multipliers, self.best_multipliers = np.empty(self.n), np.zeros(self.n)

        self.memory = memory = aligned_zeros((6, round_up(self.d, 8)))
        memory[0, : self.d], self.intercept = v, intercept
        self.v, self.best_v = self.memory[0], self.memory[1]
        self.ridge, self.mean = &self.memory[2, 0], &self.memory[3, 0]
        self.change, self.column_sums = &self.memory[4, 0], &self.memory[5, 0]
        self.best_objective = INFINITY

    def best(self):
        """Weights, intercept and their objective; a bound and the multipliers that prove it."""
        v, multipliers = self.memory.base[1, : self.d], self.best_multipliers.base
        return v, self.best_intercept, self.best_objective, self.best_bound, multipliers

    def follow(self):
        """Go on to a relative gap of `tol`, or as far as rounding allows."""
        with nogil:
            self.run(None)

    cdef int run(self, Job job) except -1 nogil:
        cdef double floor, depth = max(self.tol / 4, ROUNDING)
        cdef int _, stalls = 0
        self.start()
        self.check(True)
        for _ in range(MAX_STEPS):
            if self.is_solved() or stalls == MAX_STALLS or (job is not None and job.interrupted()):
                break
            # Near the goal, steps only centre. They are then whole, and clear every residual.
            floor = depth * min(self.best_objective, self.objective)
            if not self.step(floor):
                break
            if self.gap < 2 * floor:
                stalls += 1
                depth *= L1_DESCENT if self.l1 else 1
            if self.gap < max(WORTH_CHECKING * self.tol * self.objective, 2 * floor):
                self.check(True)
        if not self.is_solved():
            self.best_bound += self.rounding  # no gap can get below it
        return 0 if self.is_solved() else self.check(False)

    cdef bint is_solved(self) noexcept nogil:
        return self.best_objective - self.best_bound <= self.tol * self.best_objective < INFINITY

    cdef int start(self) except -1 nogil:
        """On the central path, at a typical row's μ."""
        cdef double* shortfall = self.hinges.line(SHORTFALL)
        cdef double costs[N_TYPICAL]
        cdef double size = 0
        cdef intp j, count = 0, stride = self.n_row_hinges // N_TYPICAL + 1
        self.find_shortfalls(&self.v[0], shortfall)
        for j from 0 <= j < self.n_row_hinges by stride:
            size += fabs(shortfall[j])
            costs[count] = self.hinges.line(COST)[j]
            count += 1
        size /= count
        if size == 0:
            for j in range(self.hinges.count):
                size += fabs(shortfall[j]) / self.hinges.count
        nth_element(&costs[0], &costs[count // 2], &costs[0] + count)
        self.hinges.centre(size if size else 1, costs[count // 2])
        if self.fit_intercept:
            self.hinges.balance(self.n_row_hinges)  # and Newton's steps keep them so
        self.linearise()
        return 0

    cdef int find_scores(self, const double* v, double intercept, double* out) except -1 nogil:
        """Of each hinge."""
        cdef intp i
        self.system.scores(v, out)
        for i in range(self.n):
            out[i] += intercept
        memcpy(out + self.n, out, (self.n_row_hinges - self.n) * sizeof(double))
        for i from self.n_row_hinges <= i < self.hinges.count by self.d:
            memcpy(out + i, v, self.d * sizeof(double))
        return 0

    cdef int find_shortfalls(self, const double* v, double* out) except -1 nogil:
        cdef const double* sign = self.hinges.line(SIGN)
        cdef intp j
        self.find_scores(v, self.intercept, out)
        for j in range(self.hinges.count):
            out[j] = (self.threshold[j] if j < self.n_row_hinges else 0) - sign[j] * out[j]
        return 0

    cdef double gather(self, const double* values) noexcept nogil:
        """Sum each row's hinges into `multipliers`, and each weight's into `column_sums`.

        Returns the sum over all rows.
        """
        cdef double* rows = &self.multipliers[0]
        cdef const double* weights = values + self.n_row_hinges
        cdef intp j
        memcpy(rows, values, self.n * sizeof(double))
        add_multiple(rows, 1, values + self.n, self.n_row_hinges - self.n)
        for j in range(self.d):
            self.column_sums[j] = weights[j] + weights[self.d + j] if self.l1 else 0
        return _sum(rows, self.n)

    cdef double penalty(self, const double* v) noexcept nogil:
        cdef double w, total = 0
        cdef intp j
        for j in range(self.d):
            w = self.scale[j] * v[j]
            total += fabs(w) if self.l1 else w * w / 2
        return total

    cdef void linearise(self) noexcept nogil:
        self.gap, self.objective = self.hinges.linearise()
        if not self.l1:
            self.objective += self.penalty(&self.v[0])

    cdef int step(self, double floor) except -1 nogil:
        """One Newton step, which aims at a gap no lower than `floor`. False if rounding forbids."""
        cdef double aimed_gap = floor, correction = 0, length, bend, kept
        cdef intp j
        self.total_stiffness = self.gather(self.hinges.line(STIFFNESS))
        if not (0 < self.gap < INFINITY and 0 < self.total_stiffness < INFINITY):
            return False
        for j in range(self.d):
            self.ridge[j] = self.column_sums[j] if self.l1 else self.scale[j] * self.scale[j]
        if not self.system.factor(&self.multipliers[0], self.ridge, self.mean):
            return False
        if self.gap > 2 * floor:
            if not self.find_direction(0, 0):
                return False
            length, bend = self.hinges.respond()
            kept = min(1 - length + length * length * bend / self.gap, 1.0)
            aimed_gap = max(self.gap * kept * kept * kept, floor)
            correction = min(length / TRUSTED_LENGTH, 1.0)
        if not self.find_direction(aimed_gap, correction):
            return False
        length, bend = self.hinges.respond()
        if not 0 < length <= 1:
            return False
        add_multiple(&self.v[0], length, self.change, self.d)
        self.intercept += length * self.intercept_change
        self.hinges.move(length)
        self.linearise()
        return True

    cdef int find_direction(self, double aimed_gap, double correction) except -1 nogil:
        """Leaves the change of each score for the hinges to respond to. False if not finite."""
        cdef double* exchange = self.hinges.line(EXCHANGE)
        cdef intp j
        self.hinges.aim(aimed_gap / (2 * self.hinges.count - self.hinges.n_squared), correction)
        cdef double total = self.gather(exchange) * self.fit_intercept
        self.system.pull(&self.multipliers[0], self.change)
        for j in range(self.d):
            self.change[j] -= total * self.mean[j]
            self.change[j] += self.column_sums[j] if self.l1 else -self.ridge[j] * self.v[j]
        self.system.solve(self.change)
        self.intercept_change = total / self.total_stiffness - dot(self.mean, self.change, self.d)
        if not isfinite(self.intercept_change):
            return False
        self.find_scores(self.change, self.intercept_change, exchange)
        return True

    cdef int check(self, bint exact_zeros) except -1 nogil:
        """Keep the current weights if they are the best so far, and likewise the multipliers."""
        cdef const double* cost = self.hinges.line(COST)
        cdef double* shortfall = self.hinges.line(EXCHANGE)
        cdef double* v = self.change
        cdef double excess, slope, rounding = 0, bound = self.prove_bound()
        cdef intp j
        memcpy(v, &self.v[0], self.d * sizeof(double))
        if self.l1 and exact_zeros:
            self.sparsify(v)
        self.find_shortfalls(v, shortfall)
        cdef double objective = self.penalty(v)
        for j in range(self.n_row_hinges):
            excess = 0 if shortfall[j] <= 0 else shortfall[j]
            slope = cost[j] * (excess if self.hinges.n_squared else <double>(excess > 0))
            objective += slope * excess
            rounding += slope * fabs(self.threshold[j])
        if objective < self.best_objective:
            memcpy(&self.best_v[0], v, self.d * sizeof(double))
            self.best_objective, self.best_intercept = objective, self.intercept
            self.rounding = ROUNDING * rounding * (2 if self.hinges.n_squared else 1)
        if self.best_bound < bound < INFINITY:
            memcpy(&self.best_multipliers[0], &self.multipliers[0], self.n * sizeof(double))
            self.best_bound = bound
        return 0

    cdef double prove_bound(self) except? -1 nogil:
        """The dual objective of the current multipliers, which it gathers."""
        cdef const double* share = self.hinges.line(DUAL)
        cdef double* signed_force = self.hinges.line(EXCHANGE)
        cdef const double* cost = self.hinges.line(COST)
        cdef double loss, row_bound, weight, error, excess, pull
        cdef double slop = 0, bound = 0, squares = 0, hardest = 1
        cdef intp i, j
        for j in range(self.hinges.count):
            signed_force[j] = self.hinges.line(SIGN)[j] * cost[j] * share[j]
        for i in range(self.n):
            row_bound = 0  # a tube's two terms may all but cancel, so they meet first
            for j from i <= j < self.n_row_hinges by self.n:
                loss = share[j] / 2 if self.hinges.n_squared else 0
                row_bound += cost[j] * share[j] * (self.threshold[j] - loss / 2)
            bound += row_bound
        bound -= self.intercept * self.gather(signed_force)
        for j in range(self.n):
            slop += BACKWARD_ERROR * fabs(self.multipliers[j])
        self.system.pull(&self.multipliers[0], self.change)
        for j in range(self.d):
            # Under L2 the pull belongs at the weight, and going further would flatter the bound.
            weight = 0 if self.l1 else self.scale[j] * self.v[j]
            error = self.change[j] / self.scale[j] - weight
            excess = fabs(error) - slop * self.peak[j] / self.scale[j]
            pull = fabs(weight if excess <= 0 else weight + copysign(excess, error))
            squares, hardest = squares + pull * pull, max(hardest, pull)
        if not self.l1:
            return bound - squares / 2
        rescale(&self.multipliers[0], 1 / hardest, self.n)
        return bound / hardest

    cdef void sparsify(self, double* v) noexcept nogil:
        """Zero the weights whose penalty has more force to spare than they have size."""
        cdef double spare, largest = 0
        cdef intp j
        for j in range(self.d):
            largest = max(largest, fabs(v[j]) * self.peak[j])
        for j in range(self.d):
            spare = 1 - fabs(self.column_sums[j]) / self.scale[j]
            if not fabs(v[j]) * self.peak[j] > spare * largest * 0.1:
                v[j] = 0


cdef double _sum(const double* values, intp n) noexcept nogil:
    cdef Vec[double] total = load_first(values + n - n % DOUBLE_LANES, n % DOUBLE_LANES)
    cdef intp i
    for i in range(n // DOUBLE_LANES):
        total = total + load(values + i * DOUBLE_LANES)
    return lane_sum(total)


@cython.final
cdef class _SideBySide(Job):
    cdef vector[PyObject*] paths

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        (<Path>self.paths[index]).run(self)


def follow_side_by_side(list paths):
    """`follow` each path, on as many threads as pay. Their systems must be small ones."""
    cdef _SideBySide job = _SideBySide()
    cdef Path path
    cdef double work = 0
    for path in paths:
        job.paths.push_back(<PyObject*>path)
        work += path.n * (path.d + 16.0) * (path.d + 16.0)
    job.run(len(paths), work)
