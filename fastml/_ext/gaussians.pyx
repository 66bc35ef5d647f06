"""Log densities of rows under several Gaussians.

Each lane holds one row, except that long rows under few axis-aligned Gaussians are read as they
lie. Means are subtracted before anything is multiplied, so nothing cancels, however far the
Gaussians lie from the origin or from each other.
"""

import numpy as np

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from .links cimport ARGMAX, IDENTITY, LOG_SUM_EXP, Link, apply_link, as_link, write_rows
from .matrix cimport as_matrix, load_panel, load_rows, value_bytes
from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, ceil_div, in_register, inlined, load, load_first, muladd, prefetch,
    round_up, splat, store, sum_each, vmax,
)
from .threads cimport count_parts, part_start
from .tiles cimport MAX_TILE_VECTORS, TILE_VECTORS, add_tile, clear_tile

from .checks import require_finite
from .products import project

cdef object empty = np.empty, ascontiguousarray = np.ascontiguousarray
cdef object FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef dict FORMS = {"spherical": SPHERICAL, "diag": DIAGONAL, "tied": TIED, "full": FULL}

cdef enum:
    # A tile is DEPTH columns or Gaussians by STRIP rows, which leaves registers for its squares.
    DEPTH = 4
    STRIP = TILE_VECTORS * DOUBLE_LANES
    # A block's panel stays in L1 where it can. Its scores, which are read in order, need not.
    BLOCK_VALUES = 4096
    MIN_HEIGHT = 32
    MAX_HEIGHT = 256
    LONG_ROW = 2 * DOUBLE_LANES  # for few Gaussians, adding up lanes costs less than a panel


cdef inline inlined _store_scores(
    int vectors, Vec[double]* squares, double factor, double offset, double* scores
) noexcept nogil:
    cdef int v
    cdef Vec[double] score
    for v in range(vectors):
        score = muladd(squares[v] * splat(factor), splat(-0.5 * factor), splat(offset))
        store(scores + v * DOUBLE_LANES, vmax(score, splat(<double>-INFINITY)))  # NaN too


cdef inline inlined _add_column(
    Vec[double]* z, int j, int rows, const double* triangle, intp d, const double* strip
) noexcept nogil:
    add_tile(
        z + j * TILE_VECTORS, rows - j, TILE_VECTORS, triangle + j * d + j, d, 1,
        strip + j * STRIP, STRIP, 1,
    )


cdef inline inlined _whiten_tile(
    int rows, intp first, const double* whitener, intp d, const double* strip, bint keep,
    Vec[double]* squares, double* out, intp stride,
) noexcept nogil:
    """Coordinates first to first + rows of whitener @ strip, touching no zero of the triangle."""
    cdef Vec[double] z[DEPTH * MAX_TILE_VECTORS]
    cdef const double* w = whitener + first * d
    cdef int i, v
    clear_tile(&z[0], rows * TILE_VECTORS)
    add_tile(&z[0], rows, TILE_VECTORS, w, d, 1, strip, STRIP, first)
    w, strip = w + first, strip + first * STRIP
    # As a loop, this triangle is not unrolled, and the sums leave the registers.
    _add_column(&z[0], 0, rows, w, d, strip)
    if rows > 1:
        _add_column(&z[0], 1, rows, w, d, strip)
    if rows > 2:
        _add_column(&z[0], 2, rows, w, d, strip)
        _add_column(&z[0], 3, rows, w, d, strip)
    for i in range(rows):
        for v in range(TILE_VECTORS):
            if keep:
                store(out + (first + i) * stride + v * DOUBLE_LANES, z[i * TILE_VECTORS + v])
            else:
                squares[v] = muladd(z[i * TILE_VECTORS + v], z[i * TILE_VECTORS + v], squares[v])


cdef inline inlined _whiten(
    const double* whitener, intp d, const double* strip, bint keep, Vec[double]* squares,
    double* out, intp stride,
) noexcept nogil:
    """whitener @ strip, stored in `out` if `keep`, and otherwise squared and summed."""
    cdef intp first
    if d & 1:
        _whiten_tile(1, 0, whitener, d, strip, keep, squares, out, stride)
    if d & 2:
        _whiten_tile(2, d & 1, whitener, d, strip, keep, squares, out, stride)
    for first from d % DEPTH <= first < d by DEPTH:
        _whiten_tile(DEPTH, first, whitener, d, strip, keep, squares, out, stride)


cdef inline inlined _centre(
    const double* panel, intp stride, const double* mean, intp d, double* strip
) noexcept nogil:
    cdef intp j
    cdef int v
    cdef Vec[double] centre
    for j in range(d):
        centre = splat(mean[j])
        for v in range(TILE_VECTORS):
            store(
                strip + j * STRIP + v * DOUBLE_LANES,
                load(panel + j * stride + v * DOUBLE_LANES) - centre,
            )


cdef void _score_full(
    DensityJob job, const double* panel, double* strip, double* scores
) noexcept nogil:
    cdef Vec[double] squares[MAX_TILE_VECTORS]
    cdef intp c, d = job.X.n_cols
    for c in range(job.k):
        _centre(panel, job.stride, job.means + c * d, d, strip)
        clear_tile(&squares[0], TILE_VECTORS)
        _whiten(job.whiteners + c * d * d, d, strip, False, &squares[0], NULL, 0)
        _store_scores(TILE_VECTORS, &squares[0], 1, job.offsets[c], scores + c * job.score_stride)


cdef inline inlined _score_tile(
    DensityJob job, int n_gaussians, intp first, bint by_column, const double* panel,
    intp panel_stride, double* scores,
) noexcept nogil:
    cdef Vec[double] squares[DEPTH * MAX_TILE_VECTORS]
    cdef Vec[double] x[MAX_TILE_VECTORS]
    cdef Vec[double] z
    cdef intp j, d = job.X.n_cols
    cdef const double* means = job.means + first * d
    cdef const double* scales = job.whiteners + first * (d if by_column else 1)
    cdef int c, v
    clear_tile(&squares[0], n_gaussians * TILE_VECTORS)
    for j in range(d):
        for v in range(TILE_VECTORS):
            x[v] = load(panel + j * panel_stride + v * DOUBLE_LANES)
        for c in range(n_gaussians):
            for v in range(TILE_VECTORS):
                z = x[v] - splat(means[c * d + j])
                if by_column:
                    z = z * splat(scales[c * d + j])
                squares[c * TILE_VECTORS + v] = muladd(z, z, squares[c * TILE_VECTORS + v])
    for c in range(n_gaussians):
        _store_scores(
            TILE_VECTORS, &squares[c * TILE_VECTORS], scales[c] if job.form == SPHERICAL else 1,
            job.offsets[first + c], scores + (first + c) * job.score_stride,
        )


cdef inline inlined _score_tiles(
    DensityJob job, bint by_column, const double* panel, intp panel_stride, double* scores
) noexcept nogil:
    cdef intp first, k = job.k
    if k & 1:
        _score_tile(job, 1, 0, by_column, panel, panel_stride, scores)
    if k & 2:
        _score_tile(job, 2, k & 1, by_column, panel, panel_stride, scores)
    for first from k % DEPTH <= first < k by DEPTH:
        _score_tile(job, DEPTH, first, by_column, panel, panel_stride, scores)


cdef void _score_diagonal(DensityJob job, const double* panel, double* scores) noexcept nogil:
    _score_tiles(job, True, panel, job.stride, scores)


cdef void _score_round(DensityJob job, const double* panel, double* scores) noexcept nogil:
    _score_tiles(job, False, panel, job.stride, scores)


cdef void _score_tied(
    DensityJob job, const double* panel, double* work, double* scores
) noexcept nogil:
    cdef intp d = job.X.n_cols
    cdef double* white = work + d * STRIP
    _centre(panel, job.stride, job.origin, d, work)
    _whiten(job.whiteners, d, work, True, NULL, white, job.stride)
    _score_round(job, white, scores)


cdef inline inlined _add_row_squares(
    Vec[double]* squares, int n_gaussians, bint by_column, const double** rows, intp column, int n,
    const double* means, const double* scales, intp d,
) noexcept nogil:
    """Of n columns, for a vector's worth of rows."""
    cdef Vec[double] mean[2]
    cdef Vec[double] scale[2]
    cdef Vec[double] x, z
    cdef int i, c
    for c in range(n_gaussians):
        mean[c] = _load_some(means + c * d + column, n)
        if by_column:
            scale[c] = _load_some(scales + c * d + column, n)
    for i in range(DOUBLE_LANES):
        x = in_register(_load_some(rows[i] + column, n))
        for c in range(n_gaussians):
            z = (x - mean[c]) * scale[c] if by_column else x - mean[c]
            squares[c * DOUBLE_LANES + i] = muladd(z, z, squares[c * DOUBLE_LANES + i])


cdef inline Vec[double] _load_some(const double* values, int n) noexcept nogil:
    return load(values) if n == DOUBLE_LANES else load_first(values, n)


cdef inline inlined _score_row_tile(
    DensityJob job, int n_gaussians, intp first, bint by_column, const double** rows,
    const char** upcoming, intp n_bytes, double* scores,
) noexcept nogil:
    """Fetches n_bytes from `upcoming` for each vector of columns."""
    cdef Vec[double] squares[2 * DOUBLE_LANES]
    cdef Vec[double] total
    cdef intp j, offset, d = job.X.n_cols, whole = d - d % DOUBLE_LANES
    cdef const double* means = job.means + first * d
    cdef const double* scales = job.whiteners + first * (d if by_column else 1)
    cdef int c
    for c in range(n_gaussians):
        clear_tile(&squares[c * DOUBLE_LANES], DOUBLE_LANES)
    for j from 0 <= j < whole by DOUBLE_LANES:
        for offset from 0 <= offset < n_bytes by 64:
            prefetch(upcoming[0] + offset)
        upcoming[0] += n_bytes
        _add_row_squares(
            &squares[0], n_gaussians, by_column, rows, j, DOUBLE_LANES, means, scales, d
        )
    if whole < d:
        _add_row_squares(
            &squares[0], n_gaussians, by_column, rows, whole, d - whole, means, scales, d
        )
    for c in range(n_gaussians):
        total = sum_each(&squares[c * DOUBLE_LANES])
        if any_nan(total - total):
            job.non_finite = True
        _store_scores(
            1, &total, 1 if by_column else scales[c], job.offsets[first + c],
            scores + (first + c) * job.score_stride,
        )


cdef inline inlined _score_along_rows(
    DensityJob job, bint by_column, intp start, intp count, double* copy, double* scores
) noexcept nogil:
    """The next block is fetched a little at a time, so that memory and arithmetic overlap."""
    cdef const double* rows[MAX_HEIGHT]
    cdef intp i, first, k = job.k, row_bytes = job.X.row_stride * value_bytes(&job.X)
    cdef const char* upcoming = job.X.data + (start + count) * row_bytes
    cdef intp n_bytes = DOUBLE_LANES * job.X.n_cols * value_bytes(&job.X)
    n_bytes = ceil_div(n_bytes, (k + 1) // 2 * (job.X.n_cols // DOUBLE_LANES))
    job.point_at_rows(start, count, copy, &rows[0])
    for i from 0 <= i < count by DOUBLE_LANES:
        if k & 1:
            _score_row_tile(job, 1, 0, by_column, &rows[i], &upcoming, n_bytes, scores + i)
        for first from k % 2 <= first < k by 2:
            _score_row_tile(job, 2, first, by_column, &rows[i], &upcoming, n_bytes, scores + i)


cdef class DensityJob(Job):
    cdef const double* hold(self, values, tuple shape, str name) except NULL:
        values = ascontiguousarray(values, FLOAT64)
        if values.shape != shape:
            raise ValueError(f"The model's {name} have shape {values.shape}; expected {shape}.")
        cdef Py_buffer buffer
        PyObject_GetBuffer(values, &buffer, PyBUF_SIMPLE)
        cdef const double* data = <const double*>buffer.buf
        PyBuffer_Release(&buffer)
        if <size_t>data % sizeof(double):
            return self.hold(values.copy(), shape, name)
        self._arrays.append(values)
        return data

    cdef int prepare(self, X, gaussians) except -1:
        self.X, self.form, self._arrays = as_matrix(X), FORMS[gaussians.form], []
        cdef intp d = self.X.n_cols, k = max(len(gaussians.means), 1)
        self.k = k
        self.means = self.hold(gaussians.means, (k, d), "means")
        self.offsets = self.hold(gaussians.offsets, (k,), "weights")
        shape = ((k,), (k, d), (d, d), (k, d, d))[self.form]
        self.whiteners = self.hold(gaussians.whiteners, shape, "covariances")
        if self.form == TIED:
            means, offsets, whitener = self._arrays
            origin = means[offsets.argmax()]
            white = project(means, whitener, None, origin)
            self.origin = self.hold(origin, (d,), "means")
            self.means = self.hold(white, (k, d), "means")

        self.along_rows = (
            self.form <= DIAGONAL and self.X.col_stride == 1 and d >= max(<intp>LONG_ROW, 4 * k)
        )
        self.height = max(BLOCK_VALUES // (d + k // 8), MIN_HEIGHT * (1 + self.along_rows))
        self.height = min(self.height - self.height % MIN_HEIGHT, <intp>MAX_HEIGHT)
        self.height = min(self.height, round_up(self.X.n_rows, STRIP))
        self.stride = self.height + 8  # lines a power of two apart would evict each other
        self.score_stride, self.width = self.stride, round_up(d, DOUBLE_LANES)
        cdef double triangles = k if self.form == FULL else self.form == TIED
        self.work_per_row = d + k * (4 + d / 4.0) + triangles * d * d / 16
        return 0

    cdef void score(self, intp start, intp count, double* panels, double* scores) noexcept nogil:
        cdef intp i, j, d = self.X.n_cols
        cdef double* work = panels + d * self.stride
        if self.along_rows:
            if self.form == DIAGONAL:
                _score_along_rows(self, True, start, count, panels, scores)
            else:
                _score_along_rows(self, False, start, count, panels, scores)
            return
        if not load_panel(&self.X, NULL, start, count, NULL, NULL, panels, self.stride):
            self.non_finite = True
        for i from round_up(count, DOUBLE_LANES) <= i < round_up(count, STRIP) by DOUBLE_LANES:
            for j in range(d):  # leftovers may be subnormal, which is slow
                store(panels + j * self.stride + i, splat(0.0))
        for i from 0 <= i < count by STRIP:
            if self.form == FULL:
                _score_full(self, panels + i, work, scores + i)
            elif self.form == TIED:
                _score_tied(self, panels + i, work, scores + i)
            elif self.form == DIAGONAL:
                _score_diagonal(self, panels + i, scores + i)
            else:
                _score_round(self, panels + i, scores + i)

    cdef void point_at_rows(
        self, intp start, intp count, double* copy, const double** rows
    ) noexcept nogil:
        cdef intp i, d = self.X.n_cols, step = d
        cdef const double* first = <const double*>self.X.data + start * d
        cdef bint packed = not self.X.single and self.X.col_stride == 1 and self.X.row_stride == d
        if not packed or (self.X.n_rows - start - count + 1) * d < self.width:
            load_rows(&self.X, NULL, start, count, NULL, NULL, copy, self.width)
            first, step = copy, self.width
        for i in range(round_up(count, DOUBLE_LANES)):
            rows[i] = first + min(i, count - 1) * step


cdef class _Evaluation(DensityJob):
    cdef Link link
    cdef Matrix out
    cdef intp n_parts
    cdef bint overflow

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef double* levels = <double*>scratch
        cdef double* scores = levels + self.stride
        cdef intp count
        while start < stop:
            count = min(self.height, stop - start)
            self.score(start, count, scores + self.k * self.stride, scores)
            if self.link != IDENTITY:
                apply_link(scores, self.k, self.stride, count, self.link, levels)
                self.check(levels, count)
            self.write(scores, start, count)
            start += count
            if start < stop and self.interrupted():
                return

    cdef void check(self, const double* levels, intp count) noexcept nogil:
        cdef intp i, n_finite = 0
        for i in range(count):
            n_finite += levels[i] > -INFINITY
        if n_finite < count:
            self.overflow = True

    cdef void write(self, const double* scores, intp start, intp count) noexcept nogil:
        cdef intp i, width = self.out.n_cols
        if self.link == ARGMAX:
            for i in range(count):
                (<int64_t*>self.out.data)[start + i] = <int>scores[i]
        elif self.out.single:
            write_rows(scores, width, self.stride, count, <float*>self.out.data + start * width)
        else:
            write_rows(scores, width, self.stride, count, <double*>self.out.data + start * width)


def evaluate(X, gaussians, str link="identity", bint single=False):
    """link(log densities). Raises where X is not finite.

    "argmax" gives int64 of shape (n,), "log_sum_exp" floats of shape (n,) and the others (n, k).
    Floats are float32 if `single`.
    """
    cdef _Evaluation job = _Evaluation.__new__(_Evaluation)
    job.prepare(X, gaussians)
    job.link = as_link(link)
    cdef intp n = job.X.n_rows
    cdef bint one_column = job.link == ARGMAX or job.link == LOG_SUM_EXP
    out = empty(
        (n, 1 if one_column else job.k), FLOAT32 if single and job.link != ARGMAX else FLOAT64
    )
    job.out = as_matrix(out)
    job.n_parts = count_parts(n, job.work_per_row, 0)
    job.run(job.n_parts, n * job.work_per_row, 8 * job.stride * (1 + job.k + 3 * job.X.n_cols))
    if job.non_finite:
        require_finite(X)
    if job.overflow:
        raise ValueError("A row of X is so far from every mean that its log density overflows.")
    if job.link == ARGMAX:
        out = out.view(np.int64)
    return out[:, 0] if one_column else out
