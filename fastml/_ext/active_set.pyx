"""The exact minimum of a quadratic plus an L1 penalty, by an active-set method.

With the signs of the nonzero coordinates fixed, the minimum solves a linear system. Go towards
it until a coordinate reaches zero and leaves; once there, let in the zeros that most want to
move. Unlike coordinate descent, this does not slow down as the Hessian nears singularity, as it
does for a softmax or a nearly separable fit. A Cholesky factor follows the set, across calls too.
"""

import numpy as np

from libc.math cimport copysign, fabs, hypot, sqrt
from libc.string cimport memmove

from .simd cimport intp
from .threads cimport Job
from .vectors cimport add_multiple, dot

cdef double LEAST_PIVOT = 1e-14  # of the diagonal entry; rounding can make it negative
cdef double SLACK = 1e-12  # of the penalty: a zero's gradient may exceed it by rounding
cdef double FIRM_PIVOT = 1e-6  # with less, a coordinate nearly depends on the set, and enters alone
cdef enum:
    MAX_NEWCOMERS = 16  # at a time


cdef class ActiveSet(Job):
    """For a symmetric positive semidefinite `hessian`."""

    cdef const double[:, ::1] hessian
    cdef const double[::1] l1
    cdef double[:, ::1] factor  # R, upper triangular: R'R is the Hessian among the members
    cdef intp[::1] members
    cdef double[::1] signs, step, point
    cdef double[::1] gradient, moves  # the gradient is yet to take in the moves
    cdef double[::1] pulls  # the members' gradients with the penalty's, which are up to date
    cdef unsigned char[::1] is_member, is_barred
    cdef intp size, count

    def __init__(self, hessian):
        self.hessian, self.size = hessian, len(hessian)
        if hessian.shape != (self.size, self.size):
            raise ValueError("Expected a square matrix.")
        self.factor, self.members = np.empty(hessian.shape), np.empty(self.size, np.intp)
        self.signs, self.step, self.pulls = np.zeros((3, self.size))
        self.is_member, self.is_barred = np.zeros((2, self.size), np.uint8)

    def minimise(self, start, gradient, l1):
        """The minimum, given the quadratic's gradient at `start`. Strengths in `l1` may be 0."""
        if not len(start) == len(gradient) == len(l1) == self.size:
            raise ValueError(f"Expected {self.size} coordinates.")
        self.point = result = np.array(start, np.float64)
        self.gradient, self.l1 = np.array(gradient, np.float64), l1
        self.moves = np.zeros(self.size)
        self.run(1, 0)
        return result

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp j, place, n_old, _round
        cdef bint alone = False
        for place in range(self.count - 1, -1, -1):
            if self.point[self.members[place]] == 0 and self.l1[self.members[place]] > 0:
                self.remove(place)
        for j in range(self.size):
            self.signs[j] = copysign(1, self.point[j])
            self.is_barred[j] = self.hessian[j, j] <= 0
            if self.is_member[j] or self.is_barred[j]:
                continue
            if self.point[j] != 0 or self.l1[j] == 0:
                self.admit(j, 0)
                if self.interrupted():
                    return
        self.descend(0)
        for _round in range(100 + 20 * self.size):  # finite in theory; the limit is for rounding
            j = self.most_eager()
            if j < 0 or self.interrupted():
                return
            n_old = self.count
            self.admit(j, 0)
            for _ in range(0 if alone or self.is_weak(self.count - 1) else MAX_NEWCOMERS - 1):
                place = self.most_eager()
                if place < 0 or not self.admit(place, FIRM_PIVOT):
                    break
            if self.descend(n_old):
                alone = False
            else:  # in exact arithmetic a lone newcomer moves off zero, so this one only saw noise
                self.is_barred[j], alone = alone, not alone

    cdef bint descend(self, intp n_old) noexcept nogil:
        """Go to the members' minimum, shedding those that reach zero.

        False if that only sheds the newcomers, which follow the first `n_old` members.
        """
        cdef intp i, j, place = 0
        cdef bint changed = False, is_fresh = False
        while place >= 0 and not self.interrupted():
            if not is_fresh:
                self.update_gradient()
                for i in range(self.count):
                    j = self.members[i]
                    self.pulls[j] = self.gradient[j] + self.l1[j] * self.signs[j]
            self.solve()
            place = self.advance()
            # A step along a near dependency is too inexact for the pulls to follow it.
            is_fresh = not self.is_weak(self.count - 1)
            if place >= 0:
                changed = changed or place < n_old
                self.remove(place)
        self.update_gradient()
        return changed or self.count > n_old

    cdef void update_gradient(self) noexcept nogil:
        cdef intp j
        for j in range(self.size):
            if self.moves[j] != 0:
                add_multiple(&self.gradient[0], self.moves[j], &self.hessian[j, 0], self.size)
                self.moves[j] = 0

    cdef bint is_weak(self, intp place) noexcept nogil:
        if place < 0:
            return False
        cdef intp j = self.members[place]
        return self.factor[place, place] < sqrt(FIRM_PIVOT * self.hessian[j, j])

    cdef void solve(self) noexcept nogil:
        """The step to the minimum at the present signs."""
        cdef intp i, n = self.count
        cdef double* step = &self.step[0]
        cdef const double* row
        for i in range(n):
            step[i] = -self.pulls[self.members[i]]
        self.substitute(step)
        for i in range(n - 1, -1, -1):
            row = &self.factor[i, i]
            step[i] = (step[i] - dot(row + 1, step + i + 1, n - i - 1)) / row[0]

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
            self.moves[j] += move
            self.pulls[j] *= 1 - length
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

    cdef bint admit(self, intp j, double least) noexcept nogil:
        """Unless its pivot is under `least` of its diagonal entry."""
        cdef intp i, n = self.count
        cdef double* column = &self.step[0]
        cdef double pivot = self.hessian[j, j]
        for i in range(n):
            column[i] = self.hessian[j, self.members[i]]
        self.substitute(column)
        for i in range(n):
            self.factor[i, n] = column[i]
            pivot -= column[i] * column[i]
        if least and pivot < least * self.hessian[j, j]:
            return False
        if self.point[j] == 0:
            self.signs[j] = -copysign(1, self.gradient[j])
        self.factor[n, n] = sqrt(max(pivot, LEAST_PIVOT * self.hessian[j, j]))
        self.members[n], self.is_member[j], self.count = j, True, n + 1
        return True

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
