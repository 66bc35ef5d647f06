# Arithmetic on lines of float64 values. Counts are whole vectors.

from .simd cimport DOUBLE_LANES, Vec, intp, lane_sum, load, muladd, splat, store


cdef inline double dot(const double* a, const double* b, intp count) noexcept nogil:
    cdef Vec[double] even = splat(0.0), odd = even
    cdef intp i = 0
    while i + DOUBLE_LANES < count:
        even = muladd(load(a + i), load(b + i), even)
        odd = muladd(load(a + i + DOUBLE_LANES), load(b + i + DOUBLE_LANES), odd)
        i += 2 * DOUBLE_LANES
    if i < count:
        even = muladd(load(a + i), load(b + i), even)
    return lane_sum(even + odd)


cdef inline void add_multiple(double* a, double factor, const double* b, intp count) noexcept nogil:
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        store(a + i, muladd(splat(factor), load(b + i), load(a + i)))


cdef inline void rescale(double* a, double factor, intp count) noexcept nogil:
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        store(a + i, load(a + i) * splat(factor))
