# One CSR row against k columns of weights, and the adjoint.

from libc.float cimport DBL_MAX

from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, load, load_first, muladd, prefetch, splat, store,
    store_first, stored,
)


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
