"""Copying chosen columns out of a dense X."""

import numpy as np

from .matrix cimport Matrix, as_matrix
from .simd cimport ceil_div, intp, prefetch, real, round_up, stored
from .threads cimport Job

cdef enum:
    C_ORDER_HEIGHT = 16  # rows read side by side: few enough streams, whole lines written
    FORTRAN_HEIGHT = 512
    AHEAD = 4  # columns


cdef class _Gather(Job):
    cdef Matrix X
    cdef const intp[::1] chosen, places
    cdef const double[::1] shift, row_scale
    cdef Matrix out
    cdef intp height

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef const char* x = self.X.data
        cdef intp start = index * self.height
        if self.X.single and self.out.single:
            _gather(self, <const float*>x, <float*>self.out.data, start)
        elif self.X.single:
            _gather(self, <const float*>x, <double*>self.out.data, start)
        elif self.out.single:
            _gather(self, <const double*>x, <float*>self.out.data, start)
        else:
            _gather(self, <const double*>x, <double*>self.out.data, start)


cdef void _gather(_Gather job, const stored* x, real* lines, intp start) noexcept nogil:
    cdef Matrix X = job.X
    cdef intp i, c, count = min(job.height, X.n_rows - start), n_chosen = job.chosen.shape[0]
    cdef const double* scale = &job.row_scale[start]
    cdef const stored* column
    cdef const stored* later
    cdef real* out
    cdef double shift
    x += start * X.row_stride
    for c in range(n_chosen):
        column, shift = x + job.chosen[c] * X.col_stride, job.shift[c]
        out = lines + job.places[c] * job.out.row_stride + start
        later = x + job.chosen[min(c + AHEAD, n_chosen - 1)] * X.col_stride
        for i in range(count):
            prefetch(later + i * X.row_stride)
            out[i] = <real>((column[i * X.row_stride] - shift) * scale[i])


def aligned_empty(intp n_lines, intp length, bint single=False):
    """Lines that each start a cache line, so that no vector straddles two."""
    cdef intp size = 4 if single else 8, pitch = round_up(length * size, 64)
    cdef unsigned char[::1] memory = np.empty(n_lines * pitch + 64, np.uint8)
    cdef intp first = -<intp>&memory[0] & 63
    dtype = np.float32 if single else np.float64
    return np.ndarray((n_lines, length), dtype, memory.base, first, (pitch, size))


def take_columns(X, chosen, shift=None, row_scale=None, out=None, places=None):
    """``(X[:, chosen] - shift).T * row_scale``, in float64, with each line contiguous.

    Given `out`, which may be float32, the lines are written to its distinct `places`.
    """
    cdef _Gather job = _Gather()
    job.X, job.chosen = as_matrix(X), chosen
    cdef intp n = job.X.n_rows, m = len(chosen)
    job.shift = np.zeros(m) if shift is None else shift
    job.row_scale = np.ones(n) if row_scale is None else row_scale
    if job.X.sparse or job.shift.shape[0] != m or job.row_scale.shape[0] != n:
        raise ValueError("Expected dense X, a shift for each column and a scale for each row.")
    if chosen.min() < 0 or chosen.max() >= job.X.n_cols:
        raise IndexError(f"Columns must lie in [0, {job.X.n_cols}).")
    if out is None:
        out, places = aligned_empty(m, n), np.arange(m)
    elif len(places) != m or places.min() < 0 or places.max() >= len(out):
        raise IndexError(f"Expected {m} places in [0, {len(out)}).")
    job.out, job.places = as_matrix(out), places
    if job.out.n_cols != n or (n > 1 and job.out.col_stride != 1):
        raise ValueError(f"Expected contiguous lines of {n} values.")
    job.height = FORTRAN_HEIGHT if job.X.row_stride == 1 else C_ORDER_HEIGHT
    job.run(ceil_div(n, job.height), 8.0 * n * m)
    return out
