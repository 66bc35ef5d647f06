# One CSR row against k columns of weights, and the adjoint.

from libc.float cimport DBL_MAX

from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, load, load_first, muladd, prefetch, splat, store,
    store_first, stored,
)

cdef enum:
    AHEAD = 512  # stored values to fetch in advance


cdef inline inlined sparse_scores(
    const stored* x, const int* columns, intp length, bint squared, const double* theta, intp k,
    double* out, intp height,
) noexcept nogil:
    """Adds one row's products to out[score * height]."""
    cdef double sums[DOUBLE_LANES + 4]
    cdef Vec[double] total
    cdef double value
    cdef intp j, c, first
    cdef int width
    if k == 1:
        for c in range(4):
            sums[c] = 0
        for j from 0 <= j < length - 3 by 4:
            prefetch(x + j + AHEAD)
            prefetch(columns + j + AHEAD)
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
            prefetch(theta + columns[j] * k + k - 1)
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
    cdef Vec[double] last
    cdef int c, rest = n % DOUBLE_LANES
    while j < n - rest:
        store(out + j, muladd(splat(factor), load(values + j), load(out + j)))
        j += DOUBLE_LANES
    if rest > 3:
        last = muladd(splat(factor), load_first(values + j, rest), load_first(out + j, rest))
        store_first(out + j, last, rest)
        return
    for c in range(3):  # a masked store would stall the load of the next column
        if c < rest:
            out[j + c] += factor * values[j + c]


cdef inline inlined scatter(
    const stored* x, const int* columns, intp length, const double* factors, intp k,
    bint with_diagonal, double* sums,
) noexcept nogil:
    """Adds one row to sums[column]. `factors` holds its k slopes, then its k curvatures."""
    cdef double slope = factors[0], curvature = factors[k], value
    cdef double totals[4]
    cdef intp places[4]
    cdef double* out
    cdef intp j, c
    if k == 1 and not with_diagonal:
        for j from 0 <= j < length - 3 by 4:  # a row's columns differ, so loads may go first
            for c in range(4):
                places[c] = columns[j + c]
                totals[c] = sums[places[c]] + slope * x[j + c]
            for c in range(4):
                sums[places[c]] = totals[c]
        for j in range(length - length % 4, length):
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
