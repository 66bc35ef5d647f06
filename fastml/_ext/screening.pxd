# Strict bounds on a distance, from float32 products of shifted and scaled vectors.
#
# In float32, |x|² + |c|² - 2 x·c is within error * (|x|² + |c|²) of the squared distance, where
# `error` covers narrowing both vectors and every rounding in the sums. Taking that much off both
# squared lengths beforehand makes the result a lower bound. Since |c|² <= 2 |x|² + 2 |x - c|²,
# an upper bound follows from the lower one and |x|² alone.

from libc.float cimport FLT_EPSILON
from libc.math cimport INFINITY, NAN, expm1

from .simd cimport Vec, intp, muladd, splat, vmax, vmin, vsqrt, where_less


cdef struct Rounding:
    float error
    float widening  # infinite where the sums are too long for float32 to prove anything


cdef inline Rounding rounding_of(intp n_terms) noexcept nogil:
    cdef double error = expm1((n_terms + 16) * <double>FLT_EPSILON)
    return Rounding(error, 1 / (1 - 6 * error) if error < 0.125 else INFINITY)


cdef inline float shrunk(float bound) noexcept nogil:
    """A bound moved outwards by more than the next few roundings can move it back."""
    return bound * (<float>1 - <float>4 * FLT_EPSILON)


cdef inline float grown(float bound) noexcept nogil:
    return bound * (<float>1 + <float>4 * FLT_EPSILON)


cdef inline Vec[float] underflow() noexcept nogil:
    """More than a sum can lose to underflow. Its inverse is safely short of overflow."""
    return splat(<float>1e-30)


cdef inline Vec[float] row_term(Vec[float] length, Rounding rounding) noexcept nogil:
    """What a row's squared length adds to the lower bounds: NaN, proving nothing, if it is huge."""
    cdef Vec[float] term = length * splat(<float>1 - rounding.error) - underflow()
    return where_less(length * underflow(), splat(<float>1), term, splat(<float>NAN))


cdef inline Vec[float] distance_below(Vec[float] lower) noexcept nogil:
    """A finite lower bound on the distance, from one on its square."""
    cdef Vec[float] clamped = vmin(vmax(lower, splat(<float>0)), splat(<float>1) / underflow())
    return vsqrt(clamped) * splat(shrunk(1))


cdef inline Vec[float] square_above(
    Vec[float] lower, Vec[float] row_term, Rounding rounding
) noexcept nogil:
    """An upper bound on the squared distance whose lower bound is `lower`."""
    cdef Vec[float] padded = muladd(underflow(), splat(<float>3), vmax(splat(<float>0), lower))
    return muladd(row_term, splat(<float>7 * rounding.error), padded) * splat(rounding.widening)
