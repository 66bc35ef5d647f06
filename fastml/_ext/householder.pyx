"""The triangle R of a QR factorisation, updated with one panel of rows at a time."""

import numpy as np

from libc.math cimport copysign, fabs, sqrt

from .matrix cimport Matrix, as_matrix, load_panel
from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, lane_sum, load, muladd, prefetch, round_up, splat, store,
)
from .threads cimport Job, count_parts, part_start

cdef enum:
    COLUMN_VECTORS = 8  # a reflector and the column that it acts on stay in registers
    HEIGHT = COLUMN_VECTORS * DOUBLE_LANES
    STRIP_COLUMNS = 48  # a strip of the panel stays in L1 while all reflectors go by

cdef double SAFE = 2.0 ** 400  # between 1 / SAFE and SAFE, squares lose nothing
cdef double RESCALE = 2.0 ** 600
cdef double NEGLIGIBLE = 1e-300  # has a finite reciprocal


cdef inline double _length(double top, const double* column, double scale) noexcept nogil:
    """The norm of (top, column), whose entries are squared after scaling; 0 if column is 0."""
    cdef Vec[double] v, squares = splat(0.0)
    cdef int i
    for i in range(COLUMN_VECTORS):
        v = load(column + i * DOUBLE_LANES) * splat(scale)
        squares = muladd(v, v, squares)
    cdef double total = lane_sum(squares)
    return sqrt(total + (top * scale) * (top * scale)) / scale if total else 0


cdef double _make_reflector(double* diagonal, double* column) noexcept nogil:
    """Fold `column` into `diagonal` by I - tau (1, v)(1, v)'. Leaves v there and returns tau."""
    cdef double top = diagonal[0], length = _length(top, column, 1)
    cdef int i
    if length > SAFE:
        length = _length(top, column, 1 / RESCALE)
    elif length < 1 / SAFE:
        length = _length(top, column, RESCALE if fabs(top) < 1 / SAFE else 1)
    if length < NEGLIGIBLE:
        return 0
    length = copysign(length, top)
    cdef Vec[double] factor = splat(1 / (top + length))
    for i in range(COLUMN_VECTORS):
        store(column + i * DOUBLE_LANES, load(column + i * DOUBLE_LANES) * factor)
    diagonal[0] = -length
    return (top + length) / length


cdef inline inlined _reflect(
    const double* reflector, double tau, double* tops, double* columns, intp count
) noexcept nogil:
    """Apply a reflector to `count` columns of the panel, and their entries in its row of R."""
    cdef Vec[double] v[COLUMN_VECTORS]
    cdef Vec[double] x[COLUMN_VECTORS]
    cdef Vec[double] even, odd
    cdef double step
    cdef intp k
    cdef int i
    for i in range(COLUMN_VECTORS):
        v[i] = load(reflector + i * DOUBLE_LANES)
    for k in range(count):
        for i in range(COLUMN_VECTORS):
            x[i] = load(columns + k * HEIGHT + i * DOUBLE_LANES)
        even, odd = v[0] * x[0], v[1] * x[1]
        for i in range(2, COLUMN_VECTORS, 2):
            even, odd = muladd(v[i], x[i], even), muladd(v[i + 1], x[i + 1], odd)
        step = -tau * (tops[k] + lane_sum(even + odd))
        tops[k] += step
        for i in range(COLUMN_VECTORS):
            store(columns + k * HEIGHT + i * DOUBLE_LANES, muladd(splat(step), v[i], x[i]))


cdef void _absorb(double* R, intp m, double* panel, double* taus) noexcept nogil:
    """Make R, of shape (m, m), the triangle of R stacked on panel[column, row]."""
    cdef intp j, k, first, stop, start
    for first from 0 <= first < m by STRIP_COLUMNS:
        stop = min(m, first + STRIP_COLUMNS)
        for j in range(stop):
            for k from first <= k < stop by 8:
                prefetch(R + (j + 2) * m + k)
            if j >= first:
                taus[j] = _make_reflector(R + j * m + j, panel + j * HEIGHT)
            if taus[j]:
                start = max(first, j + 1)
                _reflect(
                    panel + j * HEIGHT, taus[j], R + j * m + start, panel + start * HEIGHT,
                    stop - start,
                )


cdef class _Triangles(Job):
    cdef Matrix X, Y
    cdef const double* weight
    cdef const double* shift
    cdef double* triangles  # (parts, m, m)
    cdef intp m, n_parts
    cdef bint with_ones

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef intp m = self.m
        cdef double* panel = <double*>scratch
        while start < stop and not self.interrupted():
            self.fill(panel, start, min(<intp>HEIGHT, stop - start))
            _absorb(self.triangles + part * m * m, m, panel, panel + m * HEIGHT)
            start += HEIGHT

    cdef void fill(self, double* panel, intp start, intp count) noexcept nogil:
        cdef double[HEIGHT] roots
        cdef intp i, j, d = self.X.n_cols, filled = round_up(count, DOUBLE_LANES)
        cdef double* values = panel + self.with_ones * HEIGHT
        for i in range(HEIGHT):
            roots[i] = 0 if i >= count else sqrt(self.weight[start + i]) if self.weight else 1
            panel[i] = roots[i]
        load_panel(&self.X, NULL, start, count, self.shift, NULL, values, HEIGHT)
        if self.Y.n_cols:
            load_panel(
                &self.Y, NULL, start, count, self.shift + d, NULL, values + d * HEIGHT, HEIGHT
            )
        if self.weight or count < HEIGHT:
            for j in range(d + self.Y.n_cols):
                for i in range(filled):
                    values[j * HEIGHT + i] *= roots[i]
                for i in range(filled, HEIGHT):
                    values[j * HEIGHT + i] = 0


def triangle(X, Y=None, const double[::1] weight=None, shift=None):
    """A square, upper triangular R with R'R = Z' diag(weight) Z, where Z is [X, Y].

    With a `shift`, Z is [1, [X, Y] - shift]. NaN and infinity carry over.
    """
    cdef _Triangles job = _Triangles.__new__(_Triangles)
    job.X = as_matrix(X)
    if Y is not None:
        job.Y = as_matrix(Y)
    cdef intp n = job.X.n_rows, width = job.X.n_cols + job.Y.n_cols
    cdef const double[::1] origin = np.zeros(width) if shift is None else shift
    if (
        width == 0 or origin.shape[0] != width or (Y is not None and job.Y.n_rows != n)
        or (weight is not None and weight.shape[0] != n)
    ):
        raise ValueError("The rows, targets, weights and shift differ in size.")
    job.shift, job.with_ones = &origin[0], shift is not None
    if weight is not None:
        job.weight = &weight[0]

    cdef intp m = width + job.with_ones
    cdef double work = m * (4 + m / 4.0)
    job.m, job.n_parts = m, count_parts(n, work, m * work / 4)  # a part adds m rows to merge
    triangles = np.zeros((job.n_parts * m, m))
    job.triangles = <double*>as_matrix(triangles).data
    job.run(job.n_parts, n * work, 8 * m * (HEIGHT + 1))
    return triangles if job.n_parts == 1 else triangle(triangles)
