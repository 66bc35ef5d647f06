"""Rows scaled to length one, at any magnitude."""

import numpy as np

from libc.float cimport DBL_MIN
from libc.math cimport isfinite, sqrt

from .centers cimport CenterJob, batch_bytes, batch_rows, data_of, read_rows
from .matrix cimport stored_value, values_per_row
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, intp, lane_max, lane_sum, load, muladd, round_up, splat, store,
    stored, vabs, vmax,
)


cdef double _normalise(double* values, intp count, stored* out) noexcept nogil:
    """Returns a number that is zero or not finite if the length is. Pads `values` with zeros."""
    cdef Vec[double] v, largest = splat(0.0), total = splat(0.0)
    cdef intp c
    for c in range(count, round_up(count, DOUBLE_LANES)):
        values[c] = 0
    for c from 0 <= c < count by DOUBLE_LANES:
        largest = vmax(largest, vabs(load(values + c)))
    cdef double scale = 1 / max(lane_max(largest), DBL_MIN)
    for c from 0 <= c < count by DOUBLE_LANES:
        v = load(values + c) * splat(scale)
        store(values + c, v)
        total = muladd(v, v, total)
    cdef double length = sqrt(lane_sum(total))
    scale = 1 / length if length else 0
    for c in range(count):
        out[c] = <stored>(values[c] * scale)
    return length


cdef class _Directions(CenterJob):
    cdef char* out
    cdef char* is_zero

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * batch_rows(self), i, c, first, count
        cdef intp stop = min(start + batch_rows(self), self.X.n_rows)
        cdef double* values = <double*>scratch
        cdef double length
        read_rows(self, NULL, start, stop - start, values)
        for i in range(start, stop):
            if self.X.sparse:
                first, count = self.X.indptr[i], self.X.indptr[i + 1] - self.X.indptr[i]
                for c in range(count):
                    values[c] = stored_value(&self.X, first + c)
            else:
                first, count = i * self.d, self.d
                values = <double*>scratch + (i - start) * self.stride
            if self.X.single:
                length = _normalise(values, count, <float*>self.out + first)
            else:
                length = _normalise(values, count, <double*>self.out + first)
            self.is_zero[i] = length == 0
            if not isfinite(length):
                self.overflowed = True


def unit_rows(X):
    """A copy of X whose rows have length 1, and a mask of the rows of zeros, which stay so."""
    cdef _Directions job = _Directions()
    job.bind(X, 1)
    cdef intp n = job.X.n_rows, scratch_bytes = batch_bytes(job, batch_rows(job))
    values = np.empty(X.data.shape if job.X.sparse else X.shape, X.dtype)
    is_zero = np.empty(n, bool)
    job.out, job.is_zero = <char*>data_of(values), <char*>data_of(is_zero)
    if job.X.sparse:
        scratch_bytes = 8 * (np.diff(X.indptr).max() + DOUBLE_LANES)
    job.run(ceil_div(n, batch_rows(job)), 4 * n * values_per_row(&job.X), scratch_bytes)
    job.require_finite_distances()
    if job.X.sparse:
        values = type(X)((values, X.indices, X.indptr), shape=X.shape)
    return values, is_zero
