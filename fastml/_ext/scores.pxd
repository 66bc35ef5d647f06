# A few rows of X against k columns of weights, and the adjoint, for margins.pyx.

from libc.float cimport DBL_MAX

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, intp, load, load_first, muladd, prefetch, splat, store,
    store_first, stored, sum_each, vexp, vmin,
)
from .tiles cimport clear_tile

cdef enum:
    PAD = 8  # doubles in a cache line; a whole number of vectors


cdef inline inlined _dense_tile(
    int n_scores, const double* rows, const double* weights, intp stride, double* out, intp height,
    const char** upcoming, intp quota,
) noexcept nogil:
    """Dot products of a vector's worth of rows with one to three rows of weights."""
    cdef Vec[double] sums[3 * DOUBLE_LANES]
    cdef Vec[double] x
    cdef intp j, offset
    cdef const char* ahead = upcoming[0]
    cdef int i, c
    clear_tile(&sums[0], n_scores * DOUBLE_LANES)
    for j from 0 <= j < stride by DOUBLE_LANES:
        for offset from 0 <= offset < quota by 64:
            prefetch(ahead + offset)
        ahead += quota
        for i in range(DOUBLE_LANES):
            x = load(rows + i * stride + j)
            for c in range(n_scores):
                sums[c * DOUBLE_LANES + i] = muladd(
                    x, load(weights + c * stride + j), sums[c * DOUBLE_LANES + i]
                )
    upcoming[0] = ahead
    for c in range(n_scores):
        store(out + c * height, sum_each(&sums[c * DOUBLE_LANES]))


cdef inline void dense_scores(
    const double* rows, intp count, const double* weights, intp k, intp stride,
    double* out, intp height, const char* upcoming, intp value_bytes,
) noexcept nogil:
    """Meanwhile it prefetches as many values of `value_bytes` each from `upcoming` on."""
    cdef intp i, c, quota = ceil_div(DOUBLE_LANES * DOUBLE_LANES * value_bytes, ceil_div(k, 3))
    cdef const double* x
    cdef const double* w
    for c from 0 <= c < k by 3:
        for i from 0 <= i < count by DOUBLE_LANES:
            x, w = rows + i * stride, weights + c * stride
            if k - c >= 3:
                _dense_tile(3, x, w, stride, out + c * height + i, height, &upcoming, quota)
            elif k - c == 2:
                _dense_tile(2, x, w, stride, out + c * height + i, height, &upcoming, quota)
            else:
                _dense_tile(1, x, w, stride, out + c * height + i, height, &upcoming, quota)


cdef inline void exponentiate(double* values, intp count) noexcept nogil:
    """Two vectors at a time, since each is one long chain of operations."""
    cdef Vec[double] first, second
    cdef intp i
    for i from 0 <= i < count by 2 * DOUBLE_LANES:
        first, second = vexp(load(values + i)), vexp(load(values + i + DOUBLE_LANES))
        store(values + i, first)
        store(values + i + DOUBLE_LANES, second)


cdef inline void square(double* values, intp count) noexcept nogil:
    """Kept finite, so that a row without weight adds nothing."""
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        store(values + i, vmin(load(values + i) * load(values + i), splat(DBL_MAX)))


cdef inline inlined sparse_scores(
    const stored* x, const int* columns, intp length, bint squared, const double* theta, intp k,
    double* out, intp height,
) noexcept nogil:
    """Adds one row's products to out[score * height]."""
    cdef double sums[PAD]
    cdef Vec[double] total
    cdef double value
    cdef intp j, c, first
    cdef int width
    if k == 1:
        for c in range(4):
            sums[c] = 0
        for j from 0 <= j < length - 3 by 4:
            for c in range(4):
                value = x[j + c]
                sums[c] += (value * value if squared else value) * theta[columns[j + c]]
        for j in range(length - length % 4, length):
            value = x[j]
            sums[0] += (value * value if squared else value) * theta[columns[j]]
        out[0] += (sums[0] + sums[1]) + (sums[2] + sums[3])
        return
    for first from 0 <= first < k by DOUBLE_LANES:
        width, total = min(<intp>DOUBLE_LANES, k - first), splat(0.0)
        for j in range(length):
            value = x[j]
            prefetch(theta + columns[j] * k + first + 2 * PAD - 1)
            total = muladd(
                splat(value * value if squared else value),
                load_first(theta + columns[j] * k + first, width), total,
            )
        store(&sums[0], total)
        for c in range(width):
            out[(first + c) * height] += sums[c]


cdef inline inlined add_multiple(
    double* out, double factor, const double* values, intp n
) noexcept nogil:
    cdef intp j = 0
    cdef int rest = n % DOUBLE_LANES
    while j < n - rest:
        store(out + j, muladd(splat(factor), load(values + j), load(out + j)))
        j += DOUBLE_LANES
    if rest:
        store_first(
            out + j, muladd(splat(factor), load(values + j), load_first(out + j, rest)), rest
        )


cdef inline inlined scatter(
    const stored* x, const int* columns, intp length, const double* factors, intp k,
    bint with_diagonal, double* sums,
) noexcept nogil:
    """Adds one row to sums[column]. `factors` holds its k slopes, then its k curvatures."""
    cdef double slope = factors[0], curvature = factors[k], value
    cdef double* out
    cdef intp j
    if k == 1 and not with_diagonal:
        for j in range(length):
            sums[columns[j]] += slope * x[j]
    elif k == 1:
        for j in range(length):
            value, out = x[j], sums + 3 * <intp>columns[j]
            out[0] += slope * value
            out[1] += curvature * value
            out[2] += curvature * value * value
    elif not with_diagonal:
        for j in range(length):
            add_multiple(sums + columns[j] * k, x[j], factors, k)
    else:
        for j in range(length):
            value, out = x[j], sums + columns[j] * 3 * k
            add_multiple(out, value, factors, 2 * k)
            add_multiple(out + 2 * k, min(value * value, DBL_MAX), factors + k, k)
