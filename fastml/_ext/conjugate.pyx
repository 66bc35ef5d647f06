"""The vector work in a step of preconditioned conjugate gradients, in three loops."""

from .simd cimport DOUBLE_LANES, Vec, intp, lane_sum, load, muladd, splat, store
from .vectors cimport dot


def advance(
    double[:, ::1] state, const double[::1] product, const double[:, ::1] scales, double alpha,
    double energy,
):
    """One step on (A + alpha I) x = b. Returns the objective's fall and the residual's two sizes.

    `state` holds x, the residual and the direction, and `product` is A times the direction.
    `scales` holds the weights of the residual's squares in each size. The first are the inverse
    of the preconditioner, and `energy` is that size before the step.
    """
    cdef intp i, n = product.shape[0], whole = n - n % DOUBLE_LANES
    if not n or (state.shape[0], state.shape[1], scales.shape[0], scales.shape[1]) != (3, n, 2, n):
        raise ValueError(f"Expected a state of 3 vectors and 2 of scales, each of {n} values.")
    cdef double* x = &state[0, 0]
    cdef double* residual = &state[1, 0]
    cdef double* direction = &state[2, 0]
    cdef Vec[double] p, r, energies = splat(0.0), sizes = splat(0.0)
    cdef double curvature, step, share, new_energy, size
    with nogil:
        curvature = dot(direction, &product[0], n) + alpha * dot(direction, direction, n)
        step = energy / curvature if curvature > 0 else 0
        for i from 0 <= i < whole by DOUBLE_LANES:
            p = load(direction + i)
            r = muladd(splat(-step), muladd(splat(alpha), p, load(&product[i])), load(residual + i))
            store(residual + i, r)
            store(x + i, muladd(splat(step), p, load(x + i)))
            energies = muladd(r * r, load(&scales[0, i]), energies)
            sizes = muladd(r * r, load(&scales[1, i]), sizes)
        new_energy, size = lane_sum(energies), lane_sum(sizes)
        for i in range(whole, n):
            residual[i] -= step * (alpha * direction[i] + product[i])
            x[i] += step * direction[i]
            new_energy += residual[i] * residual[i] * scales[0, i]
            size += residual[i] * residual[i] * scales[1, i]
        share = new_energy / energy if energy > 0 else 0
        for i from 0 <= i < whole by DOUBLE_LANES:
            r = load(residual + i) * load(&scales[0, i])
            store(direction + i, muladd(splat(share), load(direction + i), r))
        for i in range(whole, n):
            direction[i] = share * direction[i] + residual[i] * scales[0, i]
    return step * energy, new_energy, size
