"""The exact minimum of a quadratic plus an L1 penalty, by an active-set method.

With the signs of the nonzero coordinates fixed, the minimum solves a linear system. Go towards
it until a coordinate reaches zero and leaves; once there, let in the zero that most wants to
move. Unlike coordinate descent, this does not slow down as the Hessian nears singularity, as it
does for a softmax or a nearly separable fit. A Cholesky factor follows the set, across calls too.
"""

import numpy as np

from libc.math cimport copysign, fabs, hypot, sqrt
from libc.string cimport memmove

from .simd cimport DOUBLE_LANES, Vec, intp, lane_sum, load, load_first, muladd, splat
from .threads cimport Job
from .vectors cimport add_multiple

cdef double LEAST_PIVOT = 1e-14  # of the diagonal entry; rounding can make it negative
cdef double SLACK = 1e-12  # of the penalty: a zero's gradient may exceed it by rounding


cdef class ActiveSet(Job):
    """For a symmetric positive definite `hessian`, and strengths `l1` of which some may be 0."""

    cdef const double[:, ::1] hessian
    cdef const double[::1] l1
    cdef double[:, ::1] factor  # R, upper triangular: R'R is the Hessian among the members
    cdef intp[::1] members
    cdef double[::1] signs, step, point, gradient
    cdef unsigned char[::1] is_member, is_barred
    cdef intp size, count
    cdef bint stalled  # whether the last step had no length

    def __init__(self, hessian, l1):
        self.hessian, self.l1, self.size = hessian, l1, len(l1)
        if hessian.shape != (self.size, self.size):
            raise ValueError("Expected a square matrix, and one strength for each of its rows.")
        self.factor, self.members = np.empty(hessian.shape), np.empty(self.size, np.intp)
        self.signs, self.step = np.zeros((2, self.size))
        self.is_member = np.zeros(self.size, np.uint8)

    def minimise(self, start, gradient):
        """The minimum, given the quadratic's gradient at `start`."""
        if not len(start) == len(gradient) == self.size:
            raise ValueError(f"Expected {self.size} coordinates.")
        self.point = result = np.array(start, np.float64)
        self.gradient = np.array(gradient, np.float64)
        self.is_barred = np.zeros(self.size, np.uint8)
        self.run(1, 0)
        return result

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp j, place, _round, newest = -1
        for place in range(self.count - 1, -1, -1):
            if self.point[self.members[place]] == 0 and self.l1[self.members[place]] > 0:
                self.remove(place)
        for j in range(self.size):
            self.signs[j] = copysign(1, self.point[j])
            if not self.is_member[j] and (self.point[j] != 0 or self.l1[j] == 0):
                self.admit(j)
                if self.interrupted():
                    return
        for _round in range(100 + 20 * self.size):  # finite in theory; the limit is for rounding
            self.solve()
            place = self.advance()
            if place >= 0:
                # In exact arithmetic a newcomer moves off zero, so this one only saw noise.
                self.is_barred[self.members[place]] = self.members[place] == newest and self.stalled
                self.remove(place)
            else:
                newest = self.most_eager()
                if newest < 0:
                    return
                self.signs[newest] = -copysign(1, self.gradient[newest])
                self.admit(newest)
            if self.interrupted():
                return

    cdef void solve(self) noexcept nogil:
        """The step to the minimum at the present signs."""
        cdef intp i, j, n = self.count
        cdef double* step = &self.step[0]
        cdef const double* row
        cdef Vec[double] total
        cdef int rest
        for i in range(n):
            j = self.members[i]
            step[i] = -(self.gradient[j] + self.l1[j] * self.signs[j])
        self.substitute(step)
        for i in range(n - 1, -1, -1):
            row, j, total = &self.factor[i, 0], i + 1, splat(0.0)
            while j + DOUBLE_LANES <= n:
                total = muladd(load(row + j), load(step + j), total)
                j += DOUBLE_LANES
            rest = n - j
            total = muladd(load_first(row + j, rest), load_first(step + j, rest), total)
            step[i] = (step[i] - lane_sum(total)) / row[i]

    cdef void substitute(self, double* values) noexcept nogil:
        """Solve R' x = values in place."""
        cdef intp i
        for i in range(self.count):
            values[i] /= self.factor[i, i]
            add_multiple(values + i + 1, -values[i], &self.factor[i, i] + 1, self.count - i - 1)

    cdef intp advance(self) noexcept nogil:
        """Take the step, or as much as keeps the signs. Returns the place that stops it, or -1."""
        cdef intp i, j, blocker = -1
        cdef double move, length = 1
        for i in range(self.count):
            j = self.members[i]
            if self.l1[j] > 0 and self.signs[j] * (self.point[j] + length * self.step[i]) < 0:
                length, blocker = max(0.0, -self.point[j] / self.step[i]), i
        for i in range(self.count):
            j = self.members[i]
            move = -self.point[j] if i == blocker else length * self.step[i]
            self.point[j] += move
            add_multiple(&self.gradient[0], move, &self.hessian[j, 0], self.size)
        self.stalled = length == 0
        return blocker

    cdef intp most_eager(self) noexcept nogil:
        """The zero whose own step would gain most, or -1."""
        cdef intp j, best = -1
        cdef double surplus, most = 0
        for j in range(self.size):
            surplus = fabs(self.gradient[j]) - self.l1[j] * (1 + SLACK)
            if surplus > 0 and not (self.is_member[j] or self.is_barred[j]):
                surplus /= sqrt(self.hessian[j, j])
                if surplus > most:
                    most, best = surplus, j
        return best

    cdef void admit(self, intp j) noexcept nogil:
        cdef intp i, n = self.count
        cdef double* column = &self.step[0]
        cdef double pivot = self.hessian[j, j]
        for i in range(n):
            column[i] = self.hessian[j, self.members[i]]
        self.substitute(column)
        for i in range(n):
            self.factor[i, n] = column[i]
            pivot -= column[i] * column[i]
        self.factor[n, n] = sqrt(max(pivot, LEAST_PIVOT * self.hessian[j, j]))
        self.members[n], self.is_member[j], self.count = j, True, n + 1

    cdef void remove(self, intp place) noexcept nogil:
        """Drop a column of R, and rotate pairs of rows to make it triangular again."""
        cdef intp i, j, first, n = self.count - 1
        cdef double* upper
        cdef double* lower
        cdef double norm, cosine, sine
        self.is_member[self.members[place]], self.count = False, n
        for i in range(n + 1):
            first = max(place, i - 1)
            memmove(&self.factor[i, first], &self.factor[i, first] + 1, 8 * (n - first))
        for i in range(place, n):
            self.members[i] = self.members[i + 1]
            upper, lower = &self.factor[i, 0], &self.factor[i + 1, 0]
            norm = hypot(upper[i], lower[i])
            cosine, sine = upper[i] / norm, lower[i] / norm
            for j in range(i, n):
                upper[j], lower[j] = (
                    cosine * upper[j] + sine * lower[j], cosine * lower[j] - sine * upper[j]
                )
