"""Newton's method for a sum of hinges under an L2 penalty, with the corners rounded.

Within a band of some `width` around its corner, a hinge is replaced by a parabola. Its multiplier
is then cost * clip(½ + shortfall / width, 0, 1), which is feasible in the dual of the true problem,
so every step comes with a duality gap. Only rows in the band have curvature, and only they change
their multipliers. The band narrows until the gap is small enough; where rows far outnumber columns,
that takes under ten steps.
"""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, NAN, fabs, isfinite, sqrt

from .barrier_system cimport System
from .matrix cimport Matrix, as_matrix, as_values, load_rows
from .simd cimport (
    DOUBLE_LANES, Vec, intp, lane_sum, lanes_equal, load, load_first,
    lowest_bit, muladd, round_up, splat, store, vabs, vmax, vmin, where_less,
)
from .tiles cimport multiply
from .vectors cimport add_multiple, dot

from .barrier_system import SmallSystem
from .gram import aligned_zeros
from .products import back_project, project

cdef enum:
    MAX_STEPS = 64  # cost about as much as the interior-point method
    PATIENCE = 14  # steps at one width
    MAX_TRIALS = 40  # of a line search
    CHUNK_ROWS = 64
    MANY_MOVED = 5  # once one row in so many has moved, a pass over all is faster
    ROWS_PER_COLUMN = 6  # in a sample of the band, at least
    THIN_BAND = 3  # rows for each column: fewer mostly stay in the band as it narrows
    MAX_BAND_VALUES = 1 << 23

cdef double FASTEST_NARROWING = 0.15, SLOWEST_NARROWING = 0.7
cdef double AIMED_SHARE = 0.5, ENOUGH_SHARE = 0.8  # of the tolerance, for the rounded corners
cdef double NEAR_ENOUGH = 3  # times the corners' gap: a step that gains less narrows the band
cdef double CROWDED = 0.6  # of a band's rows stay in it as it narrows
cdef double FULL = 0.9  # of the rows, in the band
cdef double TINY = 1e-3  # of the first width, and of the first objective
cdef double FLAT_ENOUGH = 0.02  # of the first slope ends a line search
cdef double SHORT_STEP = 0.5  # shows that the band's sample was too small
cdef double STALE = 100  # once multipliers have shrunk so much, old rounding would swamp their pull
cdef double HARMLESS_SHIFT = 1e6  # widths, in a score
cdef double SETTLED = 1e-10  # of the objective: a step that gains less is taken whole


cdef struct Slope:
    double first
    double second


cdef inline Vec[double] _part(const double* values, intp i, intp n) noexcept nogil:
    return load(values + i) if i + DOUBLE_LANES <= n else load_first(values + i, n - i)


@cython.final
cdef class RoundedNewton:
    """Solves a problem with plain hinges, starting from these weights and this width."""

    cdef readonly object coef, multipliers
    cdef readonly double intercept, width, objective, bound
    cdef readonly int n_steps
    cdef object problem
    cdef Matrix X
    cdef System system
    cdef const double[:, ::1] sign, threshold
    cdef const double[::1] cost
    cdef const double* shift
    cdef double[:, ::1] rows, columns, band_rows, chunk
    cdef intp[:, ::1] lists  # the rows in the band, and those whose multipliers moved
    cdef double* score
    cdef double* change  # of the scores, or of the multipliers of the rows that moved
    cdef double* beta
    cdef double* stiffness  # of the rows in the band
    cdef double* w
    cdef double* pull  # beta @ X
    cdef double* direction
    cdef double* ridge  # the penalty's curvature
    cdef double* mean  # of the band
    cdef intp n, d, n_band, n_moved, sample_size
    cdef double imbalance  # the sum of beta, which a free intercept needs to be zero
    cdef double force, peak_force  # the sum of beta's sizes: now, and at most since a full pass
    cdef double first_width
    cdef double corner_gap  # the part of the gap that is due to the band's width
    cdef bint fit_intercept

    def __init__(self, problem, coef, double intercept, double width):
        self.problem, self.fit_intercept = problem, problem.fit_intercept
        self.X = as_matrix(problem.X)
        self.n, self.d = self.X.n_rows, self.X.n_cols
        if not (problem.sign.shape == problem.threshold.shape and self.n > 0 and self.d > 0):
            raise ValueError("Expected rows, and a threshold for each sign.")
        self.sign = np.ascontiguousarray(problem.sign)
        self.threshold = np.ascontiguousarray(problem.threshold)
        self.cost, self.shift = problem.cost, as_values(problem.shift, self.d)
        if not self.sign.shape[1] == self.cost.shape[0] == self.n:
            raise ValueError(f"Expected hinges and costs for {self.n} rows.")
        self.rows = rows = np.zeros((4, round_up(self.n, 8)))
        self.score, self.change = &self.rows[0, 0], &self.rows[1, 0]
        self.beta, self.stiffness = &self.rows[2, 0], &self.rows[3, 0]
        self.lists = np.empty((2, round_up(self.n, 8)), np.intp)
        self.columns = columns = aligned_zeros((5 + CHUNK_ROWS, round_up(self.d, 8)))
        self.w, self.pull = &self.columns[0, 0], &self.columns[1, 0]
        self.direction, self.chunk = &self.columns[2, 0], self.columns[5:]
        self.ridge, self.mean, columns[3, : self.d] = &self.columns[3, 0], &self.columns[4, 0], 1
        self.coef, self.multipliers = columns[0, : self.d], rows[2, : self.n]
        self.coef[:], self.intercept, self.width, self.first_width = coef, intercept, width, width
        self.sample_size = max(ROWS_PER_COLUMN * (self.d + 16), 2 * self.n // (self.d + 16))

    def solve(self, double tol):
        """Whether a relative gap of `tol` was proved. It gives up where progress is slow."""
        cdef double gain, narrowing, reach = self.width, tiny_objective = 0
        cdef intp earlier_band = 2 * self.n
        cdef int deadline = PATIENCE
        if self.intercept or self.coef.any():
            self.rescore()
        while self.n_steps < min(deadline, <int>MAX_STEPS):
            PyErr_CheckSignals()
            self.assess(reach)
            was_true, reach = reach == self.width, self.width
            if not isfinite(self.bound):
                return False
            if was_true and self.objective - self.bound <= tol * self.objective:
                return True
            if self.n_steps == 0:
                tiny_objective = TINY * self.objective
            if self.objective < tiny_objective and self.width < TINY * self.first_width:
                if self.n_band > FULL * self.n:  # an interior point finds an exact fit sooner
                    return False
            is_last = self.corner_gap <= ENOUGH_SHARE * tol * self.objective
            gain = self.step(is_last)
            self.n_steps += 1
            if was_true and gain < NEAR_ENOUGH * self.corner_gap and not is_last:
                # In an evenly filled band, the corners' gap goes with the square of the width.
                narrowing = sqrt(AIMED_SHARE * tol * self.objective / self.corner_gap)
                self.width *= min(max(narrowing, FASTEST_NARROWING), SLOWEST_NARROWING)
                # Rows that belong right on their corners will follow the band as it narrows,
                # so for one step their parabolas keep the old reach.
                if THIN_BAND * self.d < self.n_band < CROWDED * earlier_band:
                    reach = self.width
                earlier_band, deadline = self.n_band, self.n_steps + PATIENCE
        return False

    cdef int assess(self, double reach) except -1:
        """Find the objective and its bound. Parabolas extend over a band of `reach`."""
        cdef double loss, misfit = 0
        cdef intp j
        with nogil:
            loss = self.find_multipliers(reach)
        self.update_pull()
        for j in range(self.d):
            misfit += (self.w[j] - self.pull[j]) ** 2
        self.objective = dot(self.w, self.w, self.d) / 2 + loss
        # The bound falls by the imbalance times the intercept's error, which is far below this.
        cdef double leeway = self.first_width + fabs(self.intercept)
        self.bound = self.objective - self.corner_gap - misfit / 2 - fabs(self.imbalance) * leeway
        return 0

    cdef double find_multipliers(self, double reach) noexcept nogil:
        """Also lists the rows in the band, and those that moved. Returns the true loss."""
        cdef Vec[double] zero = splat(0.0), half = splat(0.5), one = splat(1.0)
        cdef Vec[double] inverse = splat(1 / self.width), edge = splat(reach / 2)
        cdef Vec[double] loss = zero, gap = zero, total = zero, force = zero
        cdef Vec[double] cost, score, sign, shortfall, share, excess, beta, count
        cdef intp i, k, n = self.n, n_band = 0, n_moved = 0
        cdef intp* band = &self.lists[0, 0]
        cdef intp* moved = &self.lists[1, 0]
        for i from 0 <= i < n by DOUBLE_LANES:
            cost, score, beta, count = _part(&self.cost[0], i, n), load(self.score + i), zero, zero
            for k in range(self.sign.shape[0]):
                sign = _part(&self.sign[k, 0], i, n)
                shortfall = _part(&self.threshold[k, 0], i, n) - sign * score
                share = where_less(zero, shortfall, one, zero)
                share = where_less(vabs(shortfall), edge, muladd(shortfall, inverse, half), share)
                count = where_less(vabs(shortfall), edge, count + inverse, count)
                excess = vmax(zero, shortfall)
                loss = muladd(cost, excess, loss)
                gap = muladd(cost, excess - share * shortfall, gap)
                beta = muladd(sign, share, beta)
            beta = beta * cost
            total, force = total + beta, force + vabs(beta)
            n_moved += _list(beta - load(self.beta + i), i, moved + n_moved, self.change + n_moved)
            n_band += _list(count * cost, i, band + n_band, self.stiffness + n_band)
            store(self.beta + i, beta)
        self.n_band, self.n_moved = n_band, n_moved
        self.imbalance, self.force = lane_sum(total) * self.fit_intercept, lane_sum(force)
        self.corner_gap = lane_sum(gap)
        return lane_sum(loss)

    cdef int update_pull(self) except -1:
        cdef intp start, count, width = self.chunk.shape[1]
        self.peak_force = max(self.peak_force, self.force)
        if MANY_MOVED * self.n_moved > self.n or self.peak_force > STALE * self.force:
            pull = back_project(self.problem.X, self.multipliers[:, None], self.problem.shift)
            self.columns.base[1, : self.d], self.peak_force = pull[0], self.force
            return 0
        for start from 0 <= start < self.n_moved by CHUNK_ROWS:
            count, rows = min(self.n_moved - start, <intp>CHUNK_ROWS), &self.chunk[0, 0]
            load_rows(&self.X, &self.lists[1, 0], start, count, self.shift, NULL, rows, width)
            multiply(self.pull, 0, self.change + start, 0, 1, rows, width, 1, self.d, count, True)
        return 0

    cdef double step(self, bint is_last) except? -1:
        """Newton's step, as far as is best. Returns the gain that it foresaw, if that was right."""
        cdef double* p = self.direction
        cdef double total = self.factor(is_last)
        cdef intp j
        for j in range(self.d):
            p[j] = self.pull[j] - self.w[j] - self.imbalance * self.mean[j]
        self.system.solve(p)
        cdef double rise = self.imbalance / total - dot(self.mean, p, self.d)
        if not isfinite(rise):
            return INFINITY
        # Scoring the step's end, and not the step, keeps rounding errors from adding up.
        self.find_change(self.coef + self.columns.base[2, : self.d], self.intercept + rise)
        cdef Slope penalty = Slope(dot(self.w, p, self.d), dot(p, p, self.d))
        cdef double slope = self.slope_at(0, penalty).first
        if slope > SETTLED * self.objective:  # only if the parabolas were extended
            return 0
        cdef double length = 1
        if slope < -SETTLED * self.objective:
            with nogil:
                length = self.search(penalty, -FLAT_ENOUGH * slope)
        if length < SHORT_STEP:
            self.sample_size = min(2 * self.sample_size, self.n)
        add_multiple(self.w, length, p, self.d)
        add_multiple(self.score, length, self.change, self.n)
        self.intercept += length * rise
        if length > 2:  # it has magnified the rounding errors of the change
            self.rescore()
        return -slope / 2 if SHORT_STEP < length < 2 else INFINITY

    cdef double factor(self, bint whole) except? -1:
        """The Hessian of a sample of the band. Returns the intercept's curvature, or NaN."""
        cdef intp i, count = self.n_band, width = self.chunk.shape[1]
        cdef intp most = min(self.n if whole else self.sample_size, MAX_BAND_VALUES // width)
        cdef intp* band = &self.lists[0, 0]
        cdef double total = 0
        if count == 0:  # any row keeps the intercept's step finite
            count, band[0], self.stiffness[0] = 1, 0, self.cost[0] / self.width
        cdef intp size = min(count, most)
        for i in range(size):
            band[i] = band[i * count // size]
            self.stiffness[i] = self.stiffness[i * count // size] * count / size
            total += self.stiffness[i]
        if self.system is None or size > self.band_rows.shape[0]:
            self.band_rows = aligned_zeros((round_up(size, 8), width))
            self.system = SmallSystem(self.band_rows, round_up(size, 8), self.d, self.fit_intercept)
        self.system.n_rows = size
        with nogil:
            load_rows(&self.X, band, 0, size, self.shift, NULL, &self.band_rows[0, 0], width)
            return total if self.system.factor(self.stiffness, self.ridge, self.mean) else NAN

    cdef int find_change(self, coef, double intercept) except -1:
        """From the current scores to those of these weights."""
        cdef const double[::1] w = coef
        cdef double moved = 0, size = 0
        cdef intp i
        shift = self.problem.shift
        for i in range(self.d if self.shift else 0):
            moved, size = moved + self.shift[i] * w[i], size + fabs(self.shift[i] * w[i])
        if size < HARMLESS_SHIFT * self.width:  # rows are then read in place, which is faster
            shift, intercept = None, intercept - moved
        cdef const double[:, ::1] scores = project(
            self.problem.X, coef[None], np.array([intercept]), shift
        )
        cdef const double* new = &scores[0, 0]
        for i from 0 <= i < self.n by DOUBLE_LANES:
            store(self.change + i, _part(new, i, self.n) - load(self.score + i))
        return 0

    cdef int rescore(self) except -1:
        self.find_change(self.coef, self.intercept)
        add_multiple(self.score, 1, self.change, self.n)
        return 0

    cdef double search(self, Slope penalty, double flat) noexcept nogil:
        """A length at which the slope, which is piecewise linear, is within `flat` of zero."""
        cdef double length = 1, low = 0, high = INFINITY
        cdef Slope slope
        cdef int _
        for _ in range(MAX_TRIALS):
            slope = self.slope_at(length, penalty)
            if fabs(slope.first) <= flat:
                break
            low, high = (length, high) if slope.first < 0 else (low, length)
            length -= slope.first / slope.second
            if not low < length < high:
                length = (low + high) / 2 if high < INFINITY else 2 * low
        return length

    cdef Slope slope_at(self, double length, Slope penalty) noexcept nogil:
        """Of the rounded objective, this far along the change of the scores."""
        cdef Vec[double] zero = splat(0.0), half = splat(0.5), one = splat(1.0)
        cdef Vec[double] inverse = splat(1 / self.width), first = zero, second = zero
        cdef Vec[double] change, score, weighted, sign, position
        cdef intp i, k, n = self.n
        for i from 0 <= i < n by DOUBLE_LANES:
            change = load(self.change + i)
            score = muladd(splat(length), change, load(self.score + i))
            weighted = _part(&self.cost[0], i, n) * change
            for k in range(self.sign.shape[0]):
                sign = _part(&self.sign[k, 0], i, n)
                position = (_part(&self.threshold[k, 0], i, n) - sign * score) * inverse
                first = muladd(weighted * sign, vmin(vmax(position + half, zero), one), first)
                second = where_less(vabs(position), half, muladd(weighted, change, second), second)
        return Slope(
            penalty.first + length * penalty.second - lane_sum(first),
            penalty.second + lane_sum(second) / self.width,
        )


cdef inline intp _list(Vec[double] values, intp first, intp* places, double* out) noexcept nogil:
    """Write the lanes that are not zero, and their row numbers. Returns how many there are."""
    cdef double[DOUBLE_LANES] spilled
    cdef unsigned mask = ~lanes_equal(values, splat(0.0)) & ((1u << DOUBLE_LANES) - 1)
    cdef intp count = 0
    store(&spilled[0], values)
    while mask:
        places[count], out[count] = first + lowest_bit(mask), spilled[lowest_bit(mask)]
        mask &= mask - 1
        count += 1
    return count
