from .simd cimport (
    DOUBLE_LANES, Vec, intp, lane_sum, load_wide, load_wide_first, muladd, real, splat, stored,
)


cdef inline double squared_distance(const stored* a, const real* b, intp n) noexcept nogil:
    """From direct differences in float64, for two contiguous rows of either float type."""
    cdef Vec[double] gap, total = splat(0.0)
    cdef Vec[double] totals[4]  # independent, to hide the latency of muladd
    cdef intp j, start = n - n % (4 * DOUBLE_LANES), whole = n - n % DOUBLE_LANES
    cdef int v
    if start:
        for v in range(4):
            totals[v] = total
        for j from 0 <= j < start by 4 * DOUBLE_LANES:
            for v in range(4):
                gap = load_wide(a + j + v * DOUBLE_LANES) - load_wide(b + j + v * DOUBLE_LANES)
                totals[v] = muladd(gap, gap, totals[v])
        total = (totals[0] + totals[1]) + (totals[2] + totals[3])
    for j from start <= j < whole by DOUBLE_LANES:
        gap = load_wide(a + j) - load_wide(b + j)
        total = muladd(gap, gap, total)
    gap = load_wide_first(a + whole, n - whole) - load_wide_first(b + whole, n - whole)
    return lane_sum(muladd(gap, gap, total))
