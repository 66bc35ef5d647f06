"""X times a few vectors: the scores of every linear model, and their adjoint."""

import numpy as np

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .direct_scores cimport add_direct_scores, is_packed
from .links cimport ARGMAX, IDENTITY, SOFTMAX, Link, apply_link, as_link, write_rows
from .matrix cimport (
    Matrix, as_matrix, column_range, load_panel, load_rows, stored_value, values_per_row,
)
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, intp, lanes, load, load_first, load_wide, load_wide_first,
    muladd, real, round_up, splat, store, stored, vabs, vexp, vlog1p, where_less,
)
from .threads cimport Job, carve, count_parts, part_start
from .tiles cimport TILE_DEPTH, multiply
from .winners cimport Contest, add_sizes, choose_winners, screening_pays

from .checks import require_finite
from .gram import aligned_zeros

cdef object empty = np.empty
cdef object FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef object INT64 = np.dtype(np.int64)

cdef enum:
    PANEL_VALUES = 4096  # a panel of X stays in L1
    FEW_SCORES = 5
    COLUMN_RUN = 2048  # rows read from a column at a time, where it is read in place
    # Weights beyond L2 are copied a slice at a time, which a tall panel must repay.
    CACHED_WEIGHTS = 1 << 16
    SLICE_SCORES = 96
    TALL_STEPS = 7  # odd, so that a panel's lines spread over all of L1
    MAX_TALL_SCORES = 4096
    STRIP_COLUMNS = 256
    DEEP_ROWS = 96  # between visits to many sums
    LONG_STRIP_COLUMNS = 2048  # where rows are read in place: sums and shifts still fit in L1


cdef const double[::1] _vector(object values, intp length, str name):
    cdef const double[::1] vector = np.ascontiguousarray(values, FLOAT64).reshape(-1)
    if vector.shape[0] != length:
        raise ValueError(f"Expected {length} values in {name}, got {vector.shape[0]}.")
    return vector


cdef void _binarise(double* panel, intp d, intp height, intp count, double level) noexcept nogil:
    cdef Vec[double] limit = splat(level), one = splat(1.0), zero = splat(0.0)
    cdef intp i, j
    for j in range(d):
        for i from j * height <= i < j * height + count by DOUBLE_LANES:
            store(panel + i, where_less(limit, load(panel + i), one, zero))


cdef class _Projection(Job):
    """Each lane holds one row of X, so the link works on whole vectors whatever k is."""

    cdef Matrix X, W, bias, out
    cdef const double* shift
    cdef const double* threshold
    cdef Link link
    cdef intp n_parts, height, n_scores
    cdef bint in_place, narrow, sliced, non_finite
    cdef Contest contest  # in use if it has heights
    cdef object contest_arrays

    cdef bint prepare_contest(self, weights, bias) except -1:
        """Whether the weights and biases are within float32's range."""
        weights = np.ascontiguousarray(weights, FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)
        heights = np.maximum(weights.max(axis=0), -weights.min(axis=0), dtype=FLOAT64) + 1e-30
        base = 1e-30 * (1 + heights.sum())
        if bias is not None:
            base += np.abs(bias).max(initial=0, where=bias != -np.inf)
        if not (base < 1e30 and heights.max() < 1e30):
            return False
        cdef const float[::1] narrow_heights = heights.astype(FLOAT32)
        self.contest_arrays = weights, narrow_heights
        self.contest = Contest(
            &self.X, NULL, &self.bias, as_matrix(weights), &narrow_heights[0], base
        )
        return True

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        while start < stop:
            if self.narrow:
                _project_rows(self, <const float*>self.W.data, start, stop, scratch)
            else:
                _project_rows(self, <const double*>self.W.data, start, stop, scratch)
            start += self.height
            if start < stop and self.interrupted():
                return


cdef void _project_rows(
    _Projection job, const real* w, intp start, intp stop, char* scratch
) noexcept nogil:
    cdef intp i, c, first, height = job.height, count = min(height, stop - start)
    cdef intp k = job.W.n_rows
    cdef real* scores = <real*>carve(&scratch, job.n_scores * height * sizeof(real))
    cdef float* sizes = <float*>carve(&scratch, height * sizeof(float))
    cdef real* work = <real*>scratch
    cdef real bias
    cdef bint finite = True
    cdef Matrix columns
    for c in range(k):
        bias = <real>stored_value(&job.bias, c * job.bias.col_stride) if job.bias.data else 0
        for i in range(round_up(count, lanes(w))):
            scores[c * height + i] = bias
    for i in range(height if job.contest.heights else 0):
        sizes[i] = job.contest.base

    if job.in_place and job.X.single:  # `real` is then double
        finite = add_direct_scores(
            &job.X, <const float*>job.X.data, start, count, job.threshold, &job.W, <double*>scores,
            height, <double*>work,
        )
    elif job.in_place:
        finite = add_direct_scores(
            &job.X, <const double*>job.X.data, start, count, job.threshold, &job.W, <double*>scores,
            height, <double*>work,
        )
    else:
        for first from 0 <= first < job.X.n_cols by TILE_DEPTH:
            columns = column_range(job.X, first, min(<intp>TILE_DEPTH, job.X.n_cols - first))
            finite &= load_panel(
                &columns, NULL, start, count, job.shift + first if job.shift else NULL, NULL,
                work, height,
            )
            if job.threshold:
                _binarise(<double*>work, columns.n_cols, height, count, job.threshold[0])
            if job.contest.heights:
                add_sizes(
                    job.contest.heights + first, <float*>work, columns.n_cols, height, count, sizes
                )
            if job.sliced:
                if job.interrupted():
                    return
                _multiply_slices(job, first, columns.n_cols, work, count, scores)
            else:
                multiply(
                    scores, height, w + first * job.W.col_stride, job.W.row_stride,
                    job.W.col_stride, work, height, k, count, columns.n_cols, True,
                )
    if not finite:
        job.non_finite = True
    if job.contest.heights:
        choose_winners(
            &job.contest, start, count, <float*>scores, sizes, height, <double*>work,
            <int64_t*>job.out.data + start,
        )
    else:
        _write_predictions(job, scores, start, count)


cdef void _multiply_slices(
    _Projection job, intp first, intp depth, real* panel, intp count, real* scores
) noexcept nogil:
    cdef Matrix W = column_range(job.W, first, depth)
    cdef real* weights = panel + TILE_DEPTH * job.height
    cdef intp c, k
    for c from 0 <= c < W.n_rows by SLICE_SCORES:
        k = min(W.n_rows - c, <intp>SLICE_SCORES)
        load_rows(&W, NULL, c, k, NULL, NULL, weights, TILE_DEPTH)
        multiply(
            scores + c * job.height, job.height, weights, TILE_DEPTH, 1, panel, job.height, k,
            count, depth, True,
        )


cdef void _write_predictions(_Projection job, real* scores, intp start, intp count) noexcept nogil:
    cdef intp i, k = job.n_scores
    cdef int64_t* winners = <int64_t*>job.out.data + start
    if job.link == ARGMAX and job.W.n_rows == 1:
        for i in range(count):
            winners[i] = scores[i] > 0
        return
    if k > job.W.n_rows:
        _split_log_odds(scores, scores + job.height, count, job.link)
    elif job.link != IDENTITY:
        apply_link(scores, k, job.height, count, job.link, <real*>NULL)
    if job.link == ARGMAX:
        for i in range(count):
            winners[i] = <int>scores[i]
    elif job.out.single:
        write_rows(scores, k, job.height, count, <float*>job.out.data + start * k)
    else:
        write_rows(scores, k, job.height, count, <double*>job.out.data + start * k)


cdef inline void _split_log_odds(real* first, real* second, intp count, Link link) noexcept nogil:
    """From log odds in `first` to both classes' probabilities, or their logarithms."""
    cdef Vec[real] z, odds, likely, unlikely, zero = splat(<real>0), one = splat(<real>1)
    cdef intp i
    for i from 0 <= i < count by lanes(first):
        z = load(first + i)
        odds = vexp(-vabs(z))
        if link == SOFTMAX:
            likely = one / (one + odds)
            unlikely = odds * likely
        else:
            likely = zero - vlog1p(odds)
            unlikely = likely - vabs(z)
        store(first + i, where_less(zero, z, unlikely, likely))
        store(second + i, where_less(zero, z, likely, unlikely))


def project(
    X, weights, bias=None, shift=None, str link="identity", bint single=False, threshold=None
):
    """link((X - shift) @ weights.T + bias), for weights of shape (k, n_features).

    "argmax" gives int64 indices of shape (n,); the others give (n, k), as float32 if `single`.
    Where k is 1, the links but "identity" act on the two scores (0, z). The sums are in
    float64 unless `single` is set and dense X is shifted, which removes the cancellation.
    A `threshold` takes the place of a shift: X is then read as X > threshold, in zeros and ones.
    Raises where X is not finite.
    """
    cdef double level
    cdef _Projection job = _Projection.__new__(_Projection)
    cdef const double[::1] shift_values
    cdef int64_t[::1] winners
    job.X, job.link = as_matrix(X), as_link(link)
    cdef intp n = job.X.n_rows, d = job.X.n_cols
    weights = np.asarray(weights)
    if bias is not None:
        bias = np.asarray(bias, FLOAT64).reshape(1, -1)
    job.narrow = single and shift is not None and not job.X.sparse
    if job.link == ARGMAX and not job.narrow and threshold is None and weights.shape[1:] == (d,):
        job.narrow = screening_pays(&job.X, len(weights)) and job.prepare_contest(weights, bias)
    if not job.X.sparse and min(n, d) > 32 and weights.size > CACHED_WEIGHTS:
        job.sliced = len(weights) > SLICE_SCORES
    # Widening all the weights first could be most of the work.
    cdef bint reads_single = job.sliced or (job.X.sparse and threshold is None)
    if not (reads_single and weights.dtype == FLOAT32):
        weights = np.asarray(weights, FLOAT32 if job.narrow else FLOAT64)
    job.W = as_matrix(weights)
    cdef intp k = job.W.n_rows
    if job.W.n_cols != d or k == 0:
        raise ValueError(f"The model's weights have shape {weights.shape}, but X has {d} features.")

    if threshold is not None:
        level, job.threshold = threshold, &level
        if shift is not None or not level >= 0:
            raise ValueError("A threshold cannot be negative, or go with a shift.")
    if shift is not None:
        shift_values = _vector(shift, d, "the mean")
        if job.X.sparse:
            bias = (0 if bias is None else bias) - np.einsum("kd,d->k", weights, shift_values)
        else:
            job.shift = job.contest.shift = &shift_values[0]
    if job.X.sparse and k > 1 and job.X.indptr[n] > d:  # each nonzero then reads one cache line
        weights = np.asfortranarray(weights)
        job.W = as_matrix(weights)
    if bias is not None:
        bias = bias.reshape(1, -1)
        job.bias = as_matrix(bias)
        if job.bias.n_cols == 1:
            job.bias.col_stride = 0
        elif job.bias.n_cols != k:
            raise ValueError(f"The model has {k} rows of weights but {bias.size} intercepts.")

    cdef bint simple = k <= FEW_SCORES and shift is None and threshold is None
    cdef bint by_columns = simple and not job.X.sparse and job.X.row_stride == 1
    cdef bint by_rows = simple and job.X.col_stride == 1 and (d > 2 * k or is_packed(&job.X))
    if by_rows and job.W.col_stride != 1:
        weights = np.ascontiguousarray(weights)
        job.W = as_matrix(weights)
    job.in_place = job.X.sparse or by_columns or by_rows
    job.n_scores = 2 if k == 1 and job.link != IDENTITY else k
    if job.link == ARGMAX:
        winners = out = empty(n, INT64)
        job.out.data = <const char*>&winners[0]
    else:
        out = empty((n, job.n_scores), FLOAT32 if single else FLOAT64)
        job.out = as_matrix(out)
    cdef intp depth = min(d, <intp>TILE_DEPTH), step = 64 if job.narrow else 32
    job.height = min(max(PANEL_VALUES // max(depth, k) // step, 1) * step, 256, round_up(n, 16))
    cdef double work = values_per_row(&job.X) * (1 + k / 8.0) + 4 * job.n_scores
    job.n_parts = count_parts(n, work, 0)
    if by_columns:
        job.height, depth = min(<intp>COLUMN_RUN, round_up(n, 16)), 0
        job.n_parts = min(job.n_parts, round_up(ceil_div(n, COLUMN_RUN), 2))
    cdef intp workspace = 8 * (k + 16) if job.X.sparse else job.height * depth
    if job.sliced:
        job.height = min(step * (TALL_STEPS if k <= MAX_TALL_SCORES else 1), round_up(n, 16))
        job.n_parts = min(job.n_parts, round_up(ceil_div(n, job.height), 2))
        workspace = (job.height + SLICE_SCORES) * TILE_DEPTH
    if job.contest.heights:
        workspace = max(workspace, round_up(d, 16))
    job.run(job.n_parts, n * work, 8 * (job.height * (job.n_scores + 1) + workspace) + 128)
    if job.non_finite:
        require_finite(X)
    return out


cdef inline inlined _add_rows(
    int count, const stored* x, intp stride, intp width, const double* r, const double* shift,
    double* sums,
) noexcept nogil:
    cdef Vec[double] total, origin = splat(0.0)
    cdef intp i, j, rest = width % DOUBLE_LANES, whole = width - rest
    for j from 0 <= j < whole by DOUBLE_LANES:
        total = load(sums + j)
        if shift:
            origin = load(shift + j)
        for i in range(count):
            total = muladd(load_wide(x + i * stride + j) - origin, splat(r[i]), total)
        store(sums + j, total)
    if rest:
        total = load(sums + whole)
        if shift:
            origin = load_first(shift + whole, rest)
        x += whole
        for i in range(count):
            total = muladd(load_wide_first(x + i * stride, rest) - origin, splat(r[i]), total)
        store(sums + whole, total)


cdef void _add_rows_in_place(
    const stored* x, intp stride, intp width, intp count, const double* r, const double* shift,
    double* sums,
) noexcept nogil:
    """One vector times long rows: too little arithmetic to pay for loading them first."""
    cdef intp i, whole = count - count % 4
    for i in range(0, whole, 4):
        _add_rows(4, x + i * stride, stride, width, r + i, shift, sums)
    for i in range(whole, count):
        _add_rows(1, x + i * stride, stride, width, r + i, shift, sums)


cdef class _BackProjection(Job):
    cdef Matrix X, R
    cdef const double* shift
    cdef double* sums  # (parts, k, padded columns); (parts, columns, k) for sparse X
    cdef intp n_parts, n_strips, strip, padded
    cdef bint in_place

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp part = index // self.n_strips, first = index % self.n_strips * self.strip
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef double* sums = self.sums + part * self.R.n_cols * self.padded
        cdef intp width = min(self.strip, self.X.n_cols - first)
        cdef intp count, stride = round_up(width, 8) | 8  # odd in cache lines
        cdef intp least = DEEP_ROWS if self.R.n_cols > FEW_SCORES else 32
        cdef Matrix columns = column_range(self.X, first, width)
        if self.in_place:  # another thread's prefetches would keep taking away lines of `sums`
            memset(scratch, 0, stride * sizeof(double))
        while start < stop and not self.interrupted():
            count = min(stop - start, max(least, PANEL_VALUES // stride // 8 * 8))
            if self.X.sparse:
                self.scatter(start, count, sums)
            elif self.in_place:
                self.add_in_place(columns, first, start, count, <double*>scratch)
            else:
                load_rows(
                    &columns, NULL, start, count, self.shift + first if self.shift else NULL, NULL,
                    <double*>scratch, stride,
                )
                multiply(
                    sums + first, self.padded, <const double*>self.R.data + start * self.R.n_cols,
                    1, self.R.n_cols, <const double*>scratch, stride, self.R.n_cols, width, count,
                    True,
                )
            start += count
        if self.in_place:
            memcpy(sums + first, scratch, width * sizeof(double))

    cdef void add_in_place(
        self, Matrix X, intp first, intp start, intp count, double* sums
    ) noexcept nogil:
        cdef const double* r = <const double*>self.R.data + start
        cdef const double* shift = self.shift + first if self.shift else NULL
        cdef intp offset = start * X.row_stride
        if X.single:
            _add_rows_in_place(
                <const float*>X.data + offset, X.row_stride, X.n_cols, count, r, shift, sums
            )
        else:
            _add_rows_in_place(
                <const double*>X.data + offset, X.row_stride, X.n_cols, count, r, shift, sums
            )

    cdef void scatter(self, intp start, intp count, double* sums) noexcept nogil:
        cdef Matrix X = self.X
        cdef intp i, c, position, k = self.R.n_cols
        cdef const double* r
        cdef double* column
        cdef double value
        for i in range(start, start + count):
            r = <const double*>self.R.data + i * k
            if k == 1:
                value = r[0]
                for position in range(X.indptr[i], X.indptr[i + 1]):
                    sums[X.indices[position]] += stored_value(&X, position) * value
                continue
            for position in range(X.indptr[i], X.indptr[i + 1]):
                value, column = stored_value(&X, position), sums + X.indices[position] * k
                for c in range(k):
                    column[c] += value * r[c]


def back_project(X, R, shift=None):
    """R.T @ (X - shift) in float64, for R of shape (n, k). NaN and infinity in X carry over."""
    cdef _BackProjection job = _BackProjection.__new__(_BackProjection)
    cdef const double[::1] shift_values
    R = np.ascontiguousarray(R, FLOAT64)
    job.X, job.R = as_matrix(X), as_matrix(R)
    cdef intp n = job.X.n_rows, d = job.X.n_cols, k = job.R.n_cols
    if job.R.n_rows != n or k == 0:
        raise ValueError(f"Cannot multiply {n} rows by an array of shape {R.shape}.")
    if shift is not None:
        shift_values = _vector(shift, d, "the mean")
        job.shift = &shift_values[0]

    cdef double work = values_per_row(&job.X) * (k if job.X.sparse else 1 + k / 8.0)
    job.padded = d if job.X.sparse else round_up(d, 8)
    job.in_place = k == 1 and job.X.col_stride == 1 and d >= 16
    job.strip = LONG_STRIP_COLUMNS if job.in_place else STRIP_COLUMNS
    job.n_strips = 1 if job.X.sparse else ceil_div(d, job.strip)
    job.n_parts = count_parts(n, (4 if job.X.sparse else 1.0 / job.n_strips) * work, k * d)
    sums = aligned_zeros((job.n_parts, k * job.padded))
    job.sums = <double*>as_matrix(sums).data
    job.run(job.n_parts * job.n_strips, n * work, 8 * DEEP_ROWS * (STRIP_COLUMNS + 8))
    total = sums.sum(axis=0) if job.n_parts > 1 else sums[0]
    if not job.X.sparse:
        return total.reshape(k, job.padded)[:, :d]
    total = total.reshape(d, k).T
    return total if shift is None else total - np.outer(R.sum(axis=0), shift)
