"""L-BFGS on the profile likelihood of a factor model, over the logarithms of the noise.

For given noise, the best loadings are the leading eigenvectors of the correlations with each
column in units of its noise. They are found only as well as the next step needs: the discrepancy
under any other vectors is an upper bound, whose gradient is exact for those vectors.
"""

import numpy as np

from libc.math cimport fabs, log
from libc.string cimport memset

from .simd cimport DOUBLE_LANES, intp, load, store, vexp
from .subspace cimport Subspace
from .vectors cimport add_multiple, dot

from .gram import aligned_zeros

cdef enum:
    MEMORY = 5  # curvature changes quickly as a noise variance falls, so older steps mislead
    BACKTRACKS = 6

cdef double LONGEST_STEP = 2.0
cdef double SHORTENING = 0.3
cdef double SUFFICIENT_SHARE = 1e-4  # of the fall that the gradient promises
cdef double VECTORS_SHARE = 0.05  # of the same: a step of the eigenvectors that gains less is last
# Near zero noise the discrepancy is linear in it, and L-BFGS would only halve it at each step. So
# a column with this little freedom, whose Fisher step would pass zero, takes a fixed step instead.
cdef double PLUNGE_FREEDOM = 0.02
cdef double PLUNGE = 3.0
cdef double ROUNDING = 1e-14
# A descent is given up once this many times its own guess of the fall would not make it the best.
cdef double OPTIMISM = 20


# Lines of one value for each column. In the padding the noise is 1 and the gradient 0.
cdef struct Point:
    double discrepancy
    double* log_noise
    double* precisions
    double* gradient
    double* freedom  # the root of the diagonal of Fisher's information


cdef class Climb:
    """Descents of the discrepancy, one after another, which keep the noise at or above `floor`.

    The first eigenvectors of each are refined until a step of theirs gains at most `tolerance`.
    """

    cdef readonly double remaining  # a guess at how far the discrepancy can still fall
    cdef readonly intp n_steps  # of all descents
    cdef Subspace subspace
    cdef double[:, ::1] memory
    cdef Point point, trial
    cdef double* direction
    cdef double* scales  # inverse curvatures; 0 for the columns that L-BFGS leaves out
    cdef double* moves  # MEMORY lines each, used as rings
    cdef double* changes
    cdef double products[MEMORY]
    cdef double floor, log_floor, tolerance
    cdef intp d, padded, n_pairs

    def __init__(self, Subspace subspace not None, double floor, double tolerance):
        self.subspace, self.tolerance = subspace, tolerance
        self.floor, self.log_floor = floor, log(floor)
        self.d, self.padded = subspace.n_features, subspace.padded
        cdef double[:, ::1] m = aligned_zeros((10 + 2 * MEMORY, self.padded))
        self.memory = m
        self.point = Point(0, &m[0, 0], &m[1, 0], &m[2, 0], &m[3, 0])
        self.trial = Point(0, &m[4, 0], &m[5, 0], &m[6, 0], &m[7, 0])
        self.direction, self.scales = &m[8, 0], &m[9, 0]
        self.moves, self.changes = &m[10, 0], &m[10 + MEMORY, 0]

    def start(self, const double[::1] noise, vectors=None):
        """Begin a descent. Its eigenvectors begin as the last ones, or as earlier `vectors()`."""
        cdef intp j
        if noise.shape[0] != self.d:
            raise ValueError(f"Expected {self.d} noise variances.")
        for j in range(self.d):
            self.point.log_noise[j] = log(noise[j]) if noise[j] > self.floor else self.log_floor
        if vectors is not None:
            np.asarray(self.subspace.lines)[:] = vectors
        self.n_pairs = 0
        self.evaluate(&self.point, self.tolerance)
        self.plan()

    def chase(
        self, double goal, const double[::1] noise, const double[::1] margins, double tolerance,
        intp max_steps,
    ):
        """Go on while the discrepancy may yet get below `goal`, that of a maximum at `noise`.

        Returns the discrepancy, and whether the descent came within `margins` of that maximum.
        """
        cdef intp _
        cdef double behind
        if not noise.shape[0] == margins.shape[0] == self.d:
            raise ValueError(f"Expected {self.d} noise variances.")
        for _ in range(max_steps):
            behind = self.point.discrepancy - goal
            if self.remaining <= tolerance or behind > OPTIMISM * self.remaining:
                break
            if (behind > 0 and self.is_near(&noise[0], &margins[0])) or not self.step():
                break
        return self.point.discrepancy, self.is_near(&noise[0], &margins[0])

    def vectors(self):
        return np.array(self.subspace.lines)

    def residuals(self):
        """What the eigenvectors leave of each column's variance."""
        result = np.zeros(self.padded)
        cdef double[::1] values = result
        self.subspace.residuals(&values[0])
        return result[: self.d]

    def estimate(self):
        """The discrepancy, the loadings and the noise."""
        cdef Subspace subspace = self.subspace
        cdef intp i, j
        cdef double size
        out = np.empty((subspace.k + 1, self.d))
        cdef double[:, ::1] lines = out
        for i in range(subspace.k):
            size = (1 - 1 / max(subspace.values[i], 1)) ** 0.5
            for j in range(self.d):
                lines[i, j] = size * subspace.lines[i, subspace.split + j]
        for j in range(self.d):
            lines[subspace.k, j] = 1 / self.point.precisions[j]
        return self.point.discrepancy, out[: subspace.k], out[subspace.k]

    cpdef bint step(self) except -1:
        """Move on, and say whether rounding error allowed it. If not, the descent is over."""
        self.n_steps += 1
        self.subspace.save()
        while not self.search_line():
            if not self.n_pairs:
                return False
            self.n_pairs = 0
            self.plan()
        self.remember()
        self.point, self.trial = self.trial, self.point
        self.plan()
        return True

    cdef bint is_near(self, const double* noise, const double* margins) noexcept:
        cdef intp j
        for j in range(self.d):
            if fabs(1 / self.point.precisions[j] - noise[j]) > margins[j]:
                return False
        return True

    cdef int evaluate(self, Point* point, double tolerance) except -1:
        cdef Subspace subspace = self.subspace
        cdef double* residuals = point.gradient
        cdef double* explained = point.freedom
        cdef double* sums
        cdef const double* scores
        cdef double value, share, total = 0
        cdef intp i, j
        for j from 0 <= j < self.padded by DOUBLE_LANES:
            store(point.precisions + j, vexp(-load(point.log_noise + j)))
        subspace.follow(point.precisions, tolerance)
        subspace.residuals(residuals)
        memset(explained, 0, 8 * self.padded)
        for i in range(subspace.k):
            value, scores = subspace.values[i], &subspace.lines[i, subspace.split]
            # A direction weaker than the noise gets no loadings.
            sums, share = explained if value > 1 else residuals, 1 / max(value, 1)
            total += 1 + log(value) if value > 1 else 0
            for j in range(self.padded):
                sums[j] += share * scores[j] * scores[j]
        total += dot(residuals, point.precisions, self.padded)
        for j in range(self.d):
            total += point.log_noise[j]
            point.freedom[j] = 1 - explained[j] * point.precisions[j]
            point.gradient[j] = point.freedom[j] - residuals[j] * point.precisions[j]
        point.discrepancy = total
        return 0

    cdef void plan(self) noexcept:
        """Choose the direction to subtract."""
        cdef Point point = self.point
        cdef double slope, information, plain = 0
        cdef intp j
        for j in range(self.d):
            slope, information = point.gradient[j], point.freedom[j] * point.freedom[j]
            # Towards zero noise the information vanishes faster than the gradient, which is then
            # the true curvature.
            self.scales[j] = 1 / max(information, fabs(slope), ROUNDING)
            if point.log_noise[j] <= self.log_floor and slope >= 0:
                self.scales[j] = 0
            plain += slope * slope * self.scales[j]
            if slope > information and point.freedom[j] < PLUNGE_FREEDOM:
                self.scales[j] = 0
            self.direction[j] = slope if self.scales[j] else 0
        self.two_loops()
        for j in range(self.d):
            if not self.scales[j]:
                self.direction[j] = PLUNGE if point.log_noise[j] > self.log_floor else 0
        self.remaining = max(dot(point.gradient, self.direction, self.padded), plain)
        self.remaining += self.subspace.last_gain

    cdef void two_loops(self) noexcept:
        cdef double* direction = self.direction
        cdef double weights[MEMORY]
        cdef intp i, j, slot, n = self.padded, oldest = max(self.n_pairs - MEMORY, 0)
        for i in range(self.n_pairs - 1, oldest - 1, -1):
            slot = i % MEMORY
            weights[slot] = dot(self.moves + slot * n, direction, n) / self.products[slot]
            add_multiple(direction, -weights[slot], self.changes + slot * n, n)
        for j in range(n):
            direction[j] *= self.scales[j]
        for i in range(oldest, self.n_pairs):
            slot = i % MEMORY
            weights[slot] -= dot(self.changes + slot * n, direction, n) / self.products[slot]
            add_multiple(direction, weights[slot], self.moves + slot * n, n)

    cdef bint search_line(self) except -1:
        cdef Point point = self.point
        cdef double promised, length = LONGEST_STEP
        cdef intp _, j
        for j in range(self.d):
            if self.scales[j] > 0:
                length = max(length, fabs(self.direction[j]))
        length = LONGEST_STEP / length
        for _ in range(BACKTRACKS):
            promised = 0
            for j in range(self.d):
                self.trial.log_noise[j] = max(
                    point.log_noise[j] - length * self.direction[j], self.log_floor
                )
                promised += point.gradient[j] * (point.log_noise[j] - self.trial.log_noise[j])
            self.evaluate(&self.trial, VECTORS_SHARE * self.remaining)
            if self.trial.discrepancy < point.discrepancy - SUFFICIENT_SHARE * max(promised, 0):
                return True
            self.subspace.restore()
            length *= SHORTENING
        return False

    cdef void remember(self) noexcept:
        cdef intp j, slot = self.n_pairs % MEMORY, n = self.padded
        cdef double* move = self.moves + slot * n
        cdef double* change = self.changes + slot * n
        for j in range(n):
            move[j] = (self.trial.log_noise[j] - self.point.log_noise[j]) * (self.scales[j] > 0)
            change[j] = (self.trial.gradient[j] - self.point.gradient[j]) * (self.scales[j] > 0)
        self.products[slot] = dot(move, change, n)
        self.n_pairs = self.n_pairs + 1 if self.products[slot] > 0 else 0
