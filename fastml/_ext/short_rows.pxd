# Rows rounded to 16-bit integers, each with a unit of its own. Their products are exact in 32 bits,
# and take half the time and memory of float32. By the triangle inequality, rounding a row changes
# its distances by no more than its residual.

from libc.math cimport NAN, sqrtf
from libc.string cimport memset

from .simd cimport (
    FLOAT_LANES, Vec, intp, lane_max, lane_sum, load, load_ints, muladd, pair_products, splat,
    store, vabs, vmax,
)

cdef enum:
    SHORT_LANES = 2 * FLOAT_LANES
    # With no more columns than this, a rounded row's squared length fits in an int.
    MAX_COLUMNS = 1 << 16
    MAX_LENGTH = 46_000
    MAX_VALUE = 32_700


cdef struct Rounded:  # all NaN, proving nothing, for a row that is huge or not finite
    float unit  # what 1 stands for
    float square  # the rounded row's squared length
    float residual  # a bound on its distance from the row as it was before narrowing to float32


cdef inline int short_product(const short* a, const short* b, intp count) noexcept nogil:
    """Reads whole vectors, so one of the rows must be padded with zeros."""
    cdef Vec[int] total = splat(<int>0)
    cdef intp c
    for c from 0 <= c < count by SHORT_LANES:
        total = total + pair_products(
            load_ints(<const int*>(a + c)), load_ints(<const int*>(b + c))
        )
    return lane_sum(total)


cdef inline Rounded round_row(float* values, intp count, short* out) noexcept nogil:
    """Write `count` integers. Overwrites `values`, which zeros must pad to whole vectors."""
    cdef Vec[float] value, whole, total = splat(<float>0), largest = splat(<float>1e-13)
    cdef Vec[float] rounder = splat(<float>(3 << 22))  # adding it rounds to an integer
    cdef intp c
    for c from 0 <= c < count by FLOAT_LANES:
        value = load(values + c)
        total, largest = muladd(value, value, total), vmax(largest, vabs(value))
    cdef float square = lane_sum(total)
    if not square < 1e30:
        memset(out, 0, count * sizeof(short))
        return Rounded(NAN, NAN, NAN)
    cdef float unit = max(sqrtf(square) / MAX_LENGTH, lane_max(largest) / MAX_VALUE)
    total = splat(<float>0)
    for c from 0 <= c < count by FLOAT_LANES:
        value = load(values + c) * splat(<float>1 / unit)
        whole = value + rounder - rounder
        total = muladd(value - whole, value - whole, total)
        store(values + c, whole)
    cdef int length = 0
    for c in range(count):
        out[c] = <short>values[c]
        length += out[c] * out[c]
    # The excess covers the rounding of that sum, and three of each value.
    cdef float residual = sqrtf(lane_sum(total)) * <float>1.002 + <float>0.02
    return Rounded(unit, length * unit * unit, residual * unit)
