"""One distribution over the classes, from the probabilities of all their pairs."""

import numpy as np

cimport cython
from libc.math cimport fabs

from .simd cimport DOUBLE_LANES, Vec, intp, load_first, round_up, splat, store, vexp, vmax, vmin
from .threads cimport Job, count_parts, part_start
from .vectors cimport dot, rescale

cdef enum:
    MAX_SWEEPS = 1000

cdef double LEAST_PROBABILITY = 1e-7  # as in libsvm: no pair rules a class out
cdef double SETTLED = 1e-8  # change of any probability in a sweep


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
