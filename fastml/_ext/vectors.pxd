# Arithmetic in float64 on contiguous values, of which those called `stored` may be float32.

from .simd cimport DOUBLE_LANES, Vec, intp, lane_sum, load, load_wide, muladd, splat, store, stored


cdef inline double dot(const stored* a, const double* b, intp n) noexcept nogil:
    cdef Vec[double] sums[4]
    cdef intp v, i = 0
    for v in range(4):
        sums[v] = splat(0.0)
    while i + 4 * DOUBLE_LANES <= n:
        for v in range(4):
            sums[v] = muladd(load_wide(a + i), load(b + i), sums[v])
            i += DOUBLE_LANES
    while i + DOUBLE_LANES <= n:
        sums[0] = muladd(load_wide(a + i), load(b + i), sums[0])
        i += DOUBLE_LANES
    cdef double total = lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))
    for i in range(i, n):
        total += a[i] * b[i]
    return total


cdef inline double add_then_dot(
    double* out, double factor, const stored* a, const stored* b, intp n
) noexcept nogil:
    """`add_multiple`, and then the result times b, in one loop."""
    cdef Vec[double] sums[4]
    cdef Vec[double] updated
    cdef intp v, i = 0
    for v in range(4):
        sums[v] = splat(0.0)
    while i + 4 * DOUBLE_LANES <= n:
        for v in range(4):
            updated = muladd(splat(factor), load_wide(a + i), load(out + i))
            store(out + i, updated)
            sums[v] = muladd(updated, load_wide(b + i), sums[v])
            i += DOUBLE_LANES
    add_multiple(out + i, factor, a + i, n - i)
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3])) + dot(b + i, out + i, n - i)


cdef inline void add_multiple(double* out, double factor, const stored* a, intp n) noexcept nogil:
    cdef intp i = 0
    while i + DOUBLE_LANES <= n:
        store(out + i, muladd(splat(factor), load_wide(a + i), load(out + i)))
        i += DOUBLE_LANES
    for i in range(i, n):
        out[i] += factor * a[i]


cdef inline void rescale(double* a, double factor, intp n) noexcept nogil:
    cdef intp i
    for i in range(n):
        a[i] *= factor
