"""Platt's sigmoid for a pair of classes, and one distribution from all pairs' probabilities."""

import numpy as np

cimport cython
from libc.math cimport exp, fabs, log, log1p

from .simd cimport DOUBLE_LANES, Vec, intp, load_first, round_up, splat, store, vexp, vmax, vmin
from .threads cimport Job, count_parts, part_start
from .vectors cimport dot, rescale

cdef enum:
    MAX_STEPS = 100
    MAX_HALVINGS = 30
    MAX_SWEEPS = 1000

cdef double SOLVED = 1e-13  # Newton's decrement, over the loss
cdef double LEAST_PROBABILITY = 1e-7  # as in libsvm: no pair rules a class out
cdef double SETTLED = 1e-8  # change of any probability in a sweep


cdef struct Line:
    double slope
    double offset


cdef struct Sums:
    double loss
    Line gradient
    double curvature[3]  # weighted sums of 1, x and x²


cdef void _add_side(
    Sums* sums, Line line, const double[::1] values, const double[::1] weights, double target
) noexcept:
    cdef double x, logit, tail, p, bend
    cdef intp i
    for i in range(values.shape[0]):
        x = values[i]
        logit = line.slope * x + line.offset
        tail = exp(-fabs(logit))
        p, bend = (1 if logit > 0 else tail) / (1 + tail), weights[i] * tail / (1 + tail) ** 2
        sums.loss += weights[i] * (max(logit, 0.0) + log1p(tail) - target * logit)
        sums.gradient.slope += weights[i] * (p - target) * x
        sums.gradient.offset += weights[i] * (p - target)
        sums.curvature[0] += bend
        sums.curvature[1] += bend * x
        sums.curvature[2] += bend * x * x


def fit_sigmoid(const double[::1] values, const double[::1] weights, intp n_first):
    """A and B, with which 1 / (1 + exp(A * value + B)) is the first class's probability.

    The first `n_first` values are of that class. Targets are drawn towards ½ by one imagined row
    of each class, so the optimum is finite. A is never positive: that would reverse the SVM.
    """
    cdef intp i, n = values.shape[0]
    if weights.shape[0] != n or not 0 <= n_first <= n:
        raise ValueError(f"Expected {n} weights, and a class of at most as many.")
    cdef double first = 0, second = 0
    for i in range(n):
        first, second = first + weights[i] * (i < n_first), second + weights[i] * (i >= n_first)
    if first + second == 0:
        return 0.0, 0.0
    cdef double high = (first + 1) / (first + 2), low = 1 / (second + 2)
    cdef double mean = (first * high + second * low) / (first + second)
    cdef Line step, trial, line = Line(0, log(mean / (1 - mean)))
    cdef Sums sums
    cdef double centre, spread, decrement, loss = np.inf
    cdef int n_halvings = 0
    trial, step = line, Line(0, 0)
    for _ in range(MAX_STEPS):
        sums = Sums(0, Line(0, 0), [0, 0, 0])
        _add_side(&sums, trial, values[:n_first], weights[:n_first], high)
        _add_side(&sums, trial, values[n_first:], weights[n_first:], low)
        if not sums.loss < loss:
            n_halvings += 1
            step = Line(step.slope / 2, step.offset / 2)
        else:
            line, loss, n_halvings = trial, sums.loss, 0
            centre = sums.curvature[1] / sums.curvature[0]
            spread = sums.curvature[2] - centre * sums.curvature[1]
            if not spread > SOLVED * sums.curvature[2]:  # the values are all alike
                break
            step.slope = (sums.gradient.slope - centre * sums.gradient.offset) / spread
            step.offset = sums.gradient.offset / sums.curvature[0] - centre * step.slope
            decrement = step.slope * sums.gradient.slope + step.offset * sums.gradient.offset
            if decrement <= SOLVED * loss or (line.slope == 0 and step.slope > 0):
                break
        if n_halvings > MAX_HALVINGS:
            break
        trial = Line(line.slope - step.slope, line.offset - step.offset)
    return -line.slope, -line.offset


@cython.final
cdef class _Coupling(Job):
    cdef const double[:, ::1] logits
    cdef double[:, ::1] out
    cdef intp k, n_parts

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, k = self.k, n = self.out.shape[0]
        cdef double* Q = <double*>scratch
        for i in range(part_start(n, self.n_parts, index), part_start(n, self.n_parts, index + 1)):
            if i % 16 == 15 and self.interrupted():
                return
            self.fill(Q, &self.logits[i, 0], Q + k * k)
            _minimise(Q, k, &self.out[i, 0])

    cdef void fill(self, double* Q, const double* logits, double* wins) noexcept nogil:
        """pᵀQp is the sum over pairs of (p[a] * P(b beats a) - p[b] * P(a beats b))²."""
        cdef intp a, b, pair, k = self.k, n_pairs = self.logits.shape[1]
        cdef Vec[double] r, one = splat(1.0), least = splat(LEAST_PROBABILITY)
        cdef double won, lost
        for pair from 0 <= pair < n_pairs by DOUBLE_LANES:
            r = load_first(logits + pair, min(n_pairs - pair, <intp>DOUBLE_LANES))
            store(wins + pair, vmin(vmax(one / (one + vexp(-r)), least), one - least))
        for a in range(k):
            Q[a * k + a] = 0
        for a in range(k):
            for b in range(a + 1, k):
                won, lost = wins[0], 1 - wins[0]
                wins += 1
                Q[a * k + b] = Q[b * k + a] = -won * lost
                Q[a * k + a] += lost * lost
                Q[b * k + b] += won * won


cdef void _minimise(const double* Q, intp k, double* p) noexcept nogil:
    """The least pᵀQp with Σp = 1, one class at a time. Every p stays positive."""
    cdef double value, total, pull, change, largest
    cdef intp a
    cdef int _
    for a in range(k):
        p[a] = 1.0 / k
    for _ in range(MAX_SWEEPS):
        value, total, largest = 0, 1, 0
        for a in range(k):
            value += p[a] * dot(Q + a * k, p, k)
        for a in range(k):
            pull = dot(Q + a * k, p, k)
            change = (max(value, 0.0) / total - pull) / Q[a * k + a]
            value += change * (2 * pull + change * Q[a * k + a])
            p[a] += change
            total += change
            largest = max(largest, fabs(change) * (1 - p[a] / total) / total)
        rescale(p, 1 / total, k)
        if largest <= SETTLED:
            return


def couple(const double[:, ::1] logits, intp n_classes):
    """Each row's class probabilities, from the log odds of each pair's first class.

    This is the second method of Wu, Lin and Weng, as in libsvm.
    """
    cdef intp n = logits.shape[0], n_pairs = logits.shape[1]
    if n_classes < 2 or n_pairs != n_classes * (n_classes - 1) // 2:
        raise ValueError(f"{n_classes} classes do not make {n_pairs} pairs.")
    cdef _Coupling job = _Coupling.__new__(_Coupling)
    cdef double work = 100.0 * n_pairs
    job.logits, job.k, job.n_parts = logits, n_classes, count_parts(n, work, 0)
    job.out = out = np.empty((n, n_classes))
    job.run(job.n_parts, n * work, 8 * (n_classes * n_classes + round_up(n_pairs, DOUBLE_LANES)))
    return out
