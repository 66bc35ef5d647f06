# The softmax loss of a chunk of rows, whose values lie as [class * height + row].

from .simd cimport (
    DOUBLE_LANES, Vec, intp, lane_sum, load, muladd, splat, store, vexp, vlog1p, vmax, where_equal,
)


cdef inline double softmax_terms(
    double* scores, const double* targets, const double* weights, double* slopes, intp k,
    intp height, intp count,
) noexcept nogil:
    """The weighted loss. Scores become probabilities; `slopes` gets k slopes, then k curvatures.

    The true class's 1 - p comes from the sum of the others, so it is accurate when tiny.
    """
    cdef intp i, c
    cdef Vec[double] y, p, top, own, others, rest, weight, inverse
    cdef Vec[double] zero = splat(0.0), one = splat(1.0), total = zero
    for i from 0 <= i < count by DOUBLE_LANES:
        y, top, own = load(targets + i), load(scores + i), zero
        for c in range(k):
            top = vmax(top, load(scores + c * height + i))
            own = where_equal(y, splat(<double>c), load(scores + c * height + i), own)
        for c in range(k):
            store(scores + c * height + i, load(scores + c * height + i) - top)
        total = muladd(load(weights + i), top - own, total)
    for i from 0 <= i < k * height by 2 * DOUBLE_LANES:  # two long chains run side by side
        p, rest = vexp(load(scores + i)), vexp(load(scores + i + DOUBLE_LANES))
        store(scores + i, p)
        store(scores + i + DOUBLE_LANES, rest)
    for i from 0 <= i < count by DOUBLE_LANES:
        y, weight, own, others = load(targets + i), load(weights + i), zero, zero
        for c in range(k):
            p = load(scores + c * height + i)
            own = where_equal(y, splat(<double>c), p, own)
            others = others + where_equal(y, splat(<double>c), zero, p)
        inverse = one / (own + others)
        total = muladd(weight, vlog1p(own - one + others), total)
        others = others * inverse
        for c in range(k):
            p = load(scores + c * height + i) * inverse
            rest = where_equal(y, splat(<double>c), others, vmax(zero, one - p))
            store(scores + c * height + i, p)
            store(slopes + c * height + i, weight * where_equal(y, splat(<double>c), -rest, p))
            store(slopes + (k + c) * height + i, weight * p * rest)
    return lane_sum(total)
