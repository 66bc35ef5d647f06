# Every pointwise loss, written once for whole vectors of scores z and targets y.
# Classification losses take y = -1 or +1. Results that a caller ignores cost nothing.

from .simd cimport Vec, inlined, lane, splat, vabs, vexp, vlog1p, vmax, vmin, where_less


cdef enum LossKind:
    LOG_LOSS
    HINGE
    PERCEPTRON
    SQUARED_HINGE
    MODIFIED_HUBER
    SQUARED_ERROR
    HUBER
    EPSILON_INSENSITIVE
    SQUARED_EPSILON_INSENSITIVE
    SOFTMAX  # couples a row's scores, so only the passes in margins.pyx know it


cdef struct Loss:
    LossKind kind
    double epsilon


cdef struct Terms:
    Vec[double] value
    Vec[double] slope  # in z; at a hinge's corner, that of the sloping side
    Vec[double] curvature  # with a trace on Huber's straight parts, so that Newton steps exist


cdef inline Loss as_loss(object loss) except *:
    """From a fastml._solvers.objective.Loss."""
    cdef dict kinds = {
        "log_loss": LOG_LOSS,
        "hinge": HINGE,
        "perceptron": PERCEPTRON,
        "squared_hinge": SQUARED_HINGE,
        "modified_huber": MODIFIED_HUBER,
        "squared_error": SQUARED_ERROR,
        "huber": HUBER,
        "epsilon_insensitive": EPSILON_INSENSITIVE,
        "squared_epsilon_insensitive": SQUARED_EPSILON_INSENSITIVE,
        "softmax": SOFTMAX,
    }
    return Loss(kinds[loss.name], loss.epsilon)


cdef inline inlined evaluate(Loss loss, Vec[double] z, Vec[double] y, Terms* out) noexcept nogil:
    cdef Vec[double] zero = splat(0.0), one = splat(1.0), two = splat(2.0), half = splat(0.5)
    cdef Vec[double] epsilon = splat(loss.epsilon), margin = y * z, error = z - y, t, u
    cdef Vec[double] trace = splat(0.01)
    out.curvature = zero
    if loss.kind == LOG_LOSS:
        t = vexp(-vabs(margin))
        u = one / (one + t)
        out.value = vmax(zero, -margin) + vlog1p(t)
        out.slope = -y * where_less(margin, zero, u, t * u)
        out.curvature = t * u * u
    elif loss.kind == HINGE or loss.kind == PERCEPTRON:
        t = (one if loss.kind == HINGE else zero) - margin
        out.value = vmax(zero, t)
        out.slope = where_less(t, zero, zero, -y)
    elif loss.kind == SQUARED_HINGE:
        t = vmax(zero, one - margin)
        out.value = t * t
        out.slope = -two * y * t
        out.curvature = where_less(zero, t, two, zero)
    elif loss.kind == MODIFIED_HUBER:
        t = vmax(zero, one - margin)
        u = vmin(two, t)
        out.value = u * (two * t - u)
        out.slope = -two * y * u
        out.curvature = where_less(two, t, trace / t, where_less(zero, t, two, zero))
    elif loss.kind == SQUARED_ERROR:
        out.value = half * error * error
        out.slope = error
        out.curvature = one
    elif loss.kind == HUBER:
        t = vmin(epsilon, vmax(-epsilon, error))
        out.value = t * (error - half * t)
        out.slope = t
        out.curvature = where_less(epsilon, vabs(error), trace * t / error, one)
    elif loss.kind == EPSILON_INSENSITIVE:
        out.value = vmax(zero, vabs(error) - epsilon)
        out.slope = where_less(epsilon, error, one, where_less(error, -epsilon, -one, zero))
    else:
        t = error - vmin(epsilon, vmax(-epsilon, error))
        out.value = t * t
        out.slope = two * t
        out.curvature = where_less(vabs(error), epsilon, zero, two)


cdef inline inlined evaluate_one(
    Loss loss, double z, double y, double* value, double* slope
) noexcept nogil:
    """For kernels that take one sample at a time."""
    cdef Terms terms
    evaluate(loss, splat(z), splat(y), &terms)
    value[0], slope[0] = lane(terms.value, 0), lane(terms.slope, 0)
