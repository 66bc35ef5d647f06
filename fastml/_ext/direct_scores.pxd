# Rows of X times rows of weights W, with X read where it lies: one loop for each kind of storage.
# Each adds to scores[weight row * stride + row of X], which has room for whole vectors.

from .matrix cimport Matrix
from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, ceil_div, inlined, intp, load, load_first, load_wide,
    load_wide_first, muladd, prefetch, real, round_up, splat, store, stored, sum_each, transpose,
)

cdef enum:
    FEW_COLUMNS = 4
    COLUMNS_AT_ONCE = 4
    PREFETCH_VALUES = 1024  # far enough ahead to hide the latency of memory


cdef inline bint is_packed(const Matrix* X) noexcept nogil:
    return X.col_stride == 1 and 2 <= X.n_cols == X.row_stride <= FEW_COLUMNS


cdef inline bint add_direct_scores(
    const Matrix* X, const stored* x, intp start, intp count, const double* threshold,
    const Matrix* W, double* scores, intp stride, double* work,
) noexcept nogil:
    """Whether the first scores are finite: NaN or infinity in X spoils them under any weight.

    Only sparse X may have a threshold, or else weights in float32. It needs `work` for 8 rows of
    scores, each padded by 16.
    """
    cdef Vec[double] poison = splat(0.0)
    cdef const double* w = <const double*>W.data
    cdef intp i
    if threshold:
        _sparse_scores(X[0], x, start, count, threshold, W[0], w, scores, stride, work)
    elif W.single:
        _sparse_scores(X[0], x, start, count, NULL, W[0], <const float*>w, scores, stride, work)
    elif X.sparse:
        _sparse_scores(X[0], x, start, count, NULL, W[0], w, scores, stride, work)
    elif X.row_stride == 1:
        _column_scores(X, x + start, count, W, scores, stride)
    elif is_packed(X):
        _packed_scores(x + start * X.n_cols, count, W, scores, stride)
    else:
        _row_scores(X, x, start, count, W, scores, stride)
    for i from 0 <= i < count by DOUBLE_LANES:
        poison = poison | (load(scores + i) - load(scores + i))
    return not any_nan(poison)


cdef inline double _read(double value, const double* threshold) noexcept nogil:
    """The value, or whether it exceeds any threshold. NaN and infinity carry over."""
    return <int>(value > threshold[0]) + (value - value) if threshold else value


cdef inline inlined _sparse_dots(
    const stored* x, const int* columns, const int* starts, intp count, const double* threshold,
    const real* w, intp step, double* scores,
) noexcept nogil:
    """Each row's product with one vector of weights."""
    cdef intp i, j, end
    cdef double even, odd
    for i in range(count):
        j, end, even, odd = starts[i], starts[i + 1], scores[i], 0
        while j + 1 < end:
            even += _read(x[j], threshold) * w[columns[j] * step]
            odd += _read(x[j + 1], threshold) * w[columns[j + 1] * step]
            j += 2
        if j < end:
            even += _read(x[j], threshold) * w[columns[j] * step]
        scores[i] = even + odd


cdef inline inlined _sparse_row(
    const stored* x, const int* columns, intp length, const double* threshold, const real* w,
    intp k, intp step, double* sums,
) noexcept nogil:
    """One row's products with k interleaved vectors. `sums` has room for whole pairs of vectors."""
    cdef intp j, c
    cdef Vec[double] value, low, high
    cdef const real* column
    cdef int n_low, n_high
    for c from 0 <= c < k by 2 * DOUBLE_LANES:
        n_low = min(k - c, <intp>DOUBLE_LANES)
        n_high = min(k - c - n_low, <intp>DOUBLE_LANES)
        low = high = splat(0.0)
        for j in range(length):
            value = splat(_read(x[j], threshold))
            column = w + columns[j] * step + c
            low = muladd(value, load_wide_first(column, n_low), low)
            if n_high:
                high = muladd(value, load_wide_first(column + n_low, n_high), high)
        store(sums + c, low)
        store(sums + c + DOUBLE_LANES, high)


cdef inline inlined _add_transposed(
    const double* sums, intp pitch, intp k, double* scores, intp stride
) noexcept nogil:
    """From a vector's worth of rows with k sums each."""
    cdef Vec[double] square[DOUBLE_LANES]
    cdef double* out
    cdef intp c
    cdef int line
    for c from 0 <= c < k by DOUBLE_LANES:
        for line in range(DOUBLE_LANES):
            square[line] = load(sums + line * pitch + c)
        transpose(&square[0])
        for line in range(DOUBLE_LANES):
            if c + line < k:
                out = scores + (c + line) * stride
                store(out, load(out) + square[line])


cdef inline inlined _sparse_scores(
    Matrix X, const stored* x, intp start, intp count, const double* threshold, Matrix W,
    const real* w, double* scores, intp stride, double* sums,
) noexcept nogil:
    cdef const int* starts = X.indptr + start
    cdef intp i, c, first, line, pitch = round_up(W.n_rows, 2 * DOUBLE_LANES)
    if W.n_rows == 1 and W.col_stride == 1:  # a constant step saves a multiplication a value
        _sparse_dots(x, X.indices, starts, count, threshold, w, 1, scores)
    elif W.n_rows == 1 or W.row_stride != 1:
        for c in range(W.n_rows):
            _sparse_dots(
                x, X.indices, starts, count, threshold, w + c * W.row_stride, W.col_stride,
                scores + c * stride,
            )
    else:
        for first from 0 <= first < count by DOUBLE_LANES:
            for line in range(DOUBLE_LANES):
                i = min(first + line, count - 1)
                _sparse_row(
                    x + starts[i], X.indices + starts[i], starts[i + 1] - starts[i], threshold, w,
                    W.n_rows, W.col_stride, sums + line * pitch,
                )
            _add_transposed(sums, pitch, W.n_rows, scores + first, stride)


cdef inline inlined _packed_dots(
    int d, const stored* x, intp count, const double* w, double* scores
) noexcept nogil:
    cdef double factors[FEW_COLUMNS]
    cdef double total
    cdef intp i
    cdef int j
    for j in range(d):
        factors[j] = w[j]
    for i in range(count):
        total = scores[i]
        for j in range(d):
            total += x[i * d + j] * factors[j]
        scores[i] = total


cdef inline void _packed_scores(
    const stored* x, intp count, const Matrix* W, double* scores, intp stride
) noexcept nogil:
    """Short rows that lie end to end. Told their length, the compiler gives each a lane."""
    cdef const double* w
    cdef intp c
    for c in range(W.n_rows):
        w = <const double*>W.data + c * W.row_stride
        if W.n_cols == 2:
            _packed_dots(2, x, count, w, scores + c * stride)
        elif W.n_cols == 3:
            _packed_dots(3, x, count, w, scores + c * stride)
        else:
            _packed_dots(4, x, count, w, scores + c * stride)


cdef inline void _row_scores(
    const Matrix* X, const stored* x, intp start, intp count, const Matrix* W, double* scores,
    intp stride,
) noexcept nogil:
    """Dot products along rows, read in place: for a few scores, cheaper than transposing."""
    cdef Vec[double] sums[DOUBLE_LANES]
    cdef const stored* rows[DOUBLE_LANES]
    cdef Vec[double] factor
    cdef const double* w
    cdef int r, rest = X.n_cols % DOUBLE_LANES
    cdef intp i, j, c, whole = X.n_cols - rest
    cdef intp ahead = X.row_stride * round_up(ceil_div(PREFETCH_VALUES, X.n_cols), DOUBLE_LANES)
    for i from 0 <= i < count by DOUBLE_LANES:
        for r in range(DOUBLE_LANES):
            rows[r] = x + (start + min(i + r, count - 1)) * X.row_stride
        for c in range(W.n_rows):
            w = <const double*>W.data + c * W.row_stride
            factor = load_first(w + whole, rest)
            for r in range(DOUBLE_LANES):
                prefetch(rows[r] + whole + ahead)
                sums[r] = load_wide_first(rows[r] + whole, rest) * factor
            for j from 0 <= j < whole by DOUBLE_LANES:
                factor = load(w + j)
                for r in range(DOUBLE_LANES):
                    prefetch(rows[r] + j + ahead)
                    sums[r] = muladd(load_wide(rows[r] + j), factor, sums[r])
            store(scores + c * stride + i, load(scores + c * stride + i) + sum_each(&sums[0]))


cdef inline inlined _add_columns(
    int n_columns, const stored* x, intp stride, intp count, const double* w, intp w_step,
    double* sums,
) noexcept nogil:
    cdef Vec[double] factors[COLUMNS_AT_ONCE]
    cdef Vec[double] total
    cdef intp i, j, rest = count % DOUBLE_LANES, whole = count - rest
    for j in range(n_columns):
        factors[j] = splat(w[j * w_step])
    for i from 0 <= i < whole by DOUBLE_LANES:
        total = load(sums + i)
        for j in range(n_columns):
            total = muladd(load_wide(x + j * stride + i), factors[j], total)
        store(sums + i, total)
    if rest:
        total = load(sums + whole)
        for j in range(n_columns):
            total = muladd(load_wide_first(x + j * stride + whole, rest), factors[j], total)
        store(sums + whole, total)


cdef inline void _column_scores(
    const Matrix* X, const stored* x, intp count, const Matrix* W, double* scores, intp stride
) noexcept nogil:
    """Sums of columns, read in place a few at a time: long runs keep memory streaming."""
    cdef const double* w
    cdef intp c, j = 0, step = X.col_stride
    cdef bint several
    while j < X.n_cols:
        several = j + COLUMNS_AT_ONCE <= X.n_cols
        for c in range(W.n_rows):
            w = <const double*>W.data + c * W.row_stride + j * W.col_stride
            if several:
                _add_columns(
                    COLUMNS_AT_ONCE, x + j * step, step, count, w, W.col_stride, scores + c * stride
                )
            else:
                _add_columns(1, x + j * step, step, count, w, 0, scores + c * stride)
        j += COLUMNS_AT_ONCE if several else 1
