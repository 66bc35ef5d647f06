"""Predictions from each query's neighbours and their weights."""

import numpy as np

from libc.string cimport memset

from .simd cimport ceil_div, intp
from .threads cimport Job

cdef object empty = np.empty
cdef object INTP = np.dtype(np.intp)

cdef enum:
    QUERIES_PER_TASK = 512


cdef class _Poll(Job):
    cdef const intp[:, ::1] rows
    cdef const double[:, ::1] weights
    cdef bint weighted, invalid
    cdef intp n_rows, width

    cdef int hold(self, rows, weights, intp n_rows, intp width) except -1:
        self.rows, self.weighted = rows, weights is not None
        self.n_rows, self.width = n_rows, width
        if self.weighted:
            self.weights = weights
            if weights.shape != rows.shape:
                raise ValueError(f"Expected weights of shape {rows.shape}, got {weights.shape}.")
        cdef intp n = self.rows.shape[0], k = self.rows.shape[1]
        self.run(ceil_div(n, QUERIES_PER_TASK), 8.0 * n * k + n * width, 8 * width)
        if self.invalid:
            raise ValueError("The model's targets do not match its rows or its classes.")
        return 0

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp q, i, first = index * QUERIES_PER_TASK
        cdef double total
        for q in range(first, min(first + QUERIES_PER_TASK, self.rows.shape[0])):
            memset(scratch, 0, 8 * self.width)
            total = 0
            for i in range(self.rows.shape[1]):
                total += self.weight(q, i)
                if not 0 <= self.rows[q, i] < self.n_rows:
                    self.invalid = True
                    return
            self.count(q, total, <double*>scratch)

    cdef inline double weight(self, intp q, intp i) noexcept nogil:
        return self.weights[q, i] if self.weighted else 1

    cdef void count(self, intp q, double total, double* sums) noexcept nogil:
        """Answer query q, whose weights add up to `total`, given `width` zeros to work in."""


cdef class _Vote(_Poll):
    cdef const int[::1] codes
    cdef double[:, ::1] shares
    cdef intp[::1] winners
    cdef bint wants_shares

    cdef void count(self, intp q, double total, double* sums) noexcept nogil:
        cdef intp i, code, winner = 0
        for i in range(self.rows.shape[1]):
            code = self.codes[self.rows[q, i]]
            if not 0 <= code < self.width:
                self.invalid = True
                return
            sums[code] += self.weight(q, i)
        if self.wants_shares:
            for code in range(self.width):
                self.shares[q, code] = sums[code] / total
            return
        for i in range(self.rows.shape[1]):
            code = self.codes[self.rows[q, i]]
            if sums[code] > sums[winner] or (sums[code] == sums[winner] and code < winner):
                winner = code
        self.winners[q] = winner


cdef class _Average(_Poll):
    cdef const double[:, ::1] targets
    cdef double[:, ::1] means

    cdef void count(self, intp q, double total, double* sums) noexcept nogil:
        cdef intp i, j
        for i in range(self.rows.shape[1]):
            for j in range(self.width):
                sums[j] += self.weight(q, i) * self.targets[self.rows[q, i], j]
        for j in range(self.width):
            self.means[q, j] = sums[j] / total


def vote(rows, weights, codes, intp n_classes, bint shares):
    """Each class's share of the weight, or else the winning class: the lowest, in a tie."""
    cdef _Vote job = _Vote.__new__(_Vote)
    if n_classes < 1:
        raise ValueError("The model has no classes.")
    job.codes, job.wants_shares = codes, shares
    if shares:
        job.shares = out = empty((len(rows), n_classes))
    else:
        job.winners = out = empty(len(rows), INTP)
    job.hold(rows, weights, job.codes.shape[0], n_classes)
    return out


def average(rows, weights, targets):
    """The weighted mean of the neighbours' rows of `targets`."""
    cdef _Average job = _Average.__new__(_Average)
    job.targets = targets
    job.means = out = empty((len(rows), job.targets.shape[1]))
    job.hold(rows, weights, job.targets.shape[0], job.targets.shape[1])
    return out
