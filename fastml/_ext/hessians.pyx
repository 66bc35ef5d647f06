"""Hessians that can be factorised, from Gram matrices; and their corrections by past steps."""

import numpy as np

from .simd cimport intp
from .vectors cimport add_multiple, add_then_dot, dot, rescale


def softmax_hessian(const double[:, :, :] grams, intp k):
    """Its lower triangle, class by class, from the lower triangle for each pair of classes."""
    cdef intp a, b, i, j, pair = 0, width = grams.shape[1]
    cdef double value
    if grams.shape[0] != k * (k - 1) // 2 or grams.shape[2] < width:
        raise ValueError(f"Expected one square matrix for each pair of {k} classes.")
    result = np.zeros((k * width, k * width))
    cdef double[:, ::1] hessian = result
    with nogil:
        for a in range(k):
            for b in range(a):
                for i in range(width):
                    for j in range(i + 1):
                        value = grams[pair, i, j]
                        hessian[a * width + i, a * width + j] += value
                        hessian[b * width + i, b * width + j] += value
                        hessian[a * width + i, b * width + j] = -value
                        hessian[a * width + j, b * width + i] = -value
                pair += 1
    return result


def relative_hessian(double[:, :, ::1] grams, intp k, const double[:] l2):
    """Turn the pairs' matrices into the blocks of the Hessian with one class held at zero.

    Returns the other classes, and a table of which block couples which two of them. The penalty
    `l2` is on the weights less their mean over all classes. Only lower triangles are filled.
    """
    cdef intp a, b, i, held, width = grams.shape[1]
    if grams.shape[0] != k * (k - 1) // 2 or grams.shape[2] < width or l2.shape[0] != width:
        raise ValueError(f"Expected one square matrix for each pair of {k} classes.")
    # Holding a class with little curvature would leave the others all but free to move as one.
    cdef double[::1] traces = np.zeros(k)
    for a in range(k):
        for b in range(a):
            for i in range(width):
                traces[a] += grams[_pair(a, b), i, i]
                traces[b] += grams[_pair(a, b), i, i]
    held = np.argmax(traces)
    cdef intp[::1] free = np.empty(k - 1, np.intp)
    cdef intp[:, ::1] places = np.empty((k - 1, k - 1), np.intp)
    cdef double* line
    with nogil:
        for a in range(k - 1):
            free[a] = a + (a >= held)
            places[a, a] = _pair(max(free[a], held), min(free[a], held))
            for i in range(width):
                grams[places[a, a], i, i] += l2[i] * (k - 1) / k
            for b in range(a):
                places[a, b] = places[b, a] = _pair(free[a], free[b])
                for i in range(width):
                    line = &grams[places[a, b], i, 0]
                    add_multiple(&grams[places[a, a], i, 0], 1, line, i + 1)
                    add_multiple(&grams[places[b, b], i, 0], 1, line, i + 1)
                    line[i] += l2[i] / k
                    rescale(line, -1, i + 1)
    return free.base, places.base


cdef inline intp _pair(intp a, intp b) noexcept nogil:
    return a * (a - 1) // 2 + b


def regularise(
    double[:, ::1] matrix, const double[:] l2, double damping, double flat, double replacement
):
    """Add l2, and `damping` of itself, to the diagonal, and replace what is still under `flat`.

    Returns the sum of the diagonal as it was.
    """
    cdef intp i
    cdef double value, trace = 0
    if not l2.shape[0] == matrix.shape[0] <= matrix.shape[1]:
        raise ValueError("Expected a square matrix, and one strength for each of its rows.")
    for i in range(l2.shape[0]):
        trace += matrix[i, i]
        value = matrix[i, i] * (1 + damping) + l2[i]
        matrix[i, i] = replacement if value < flat else value
    return trace


def correct(double[:, ::1] vector, list probes, list directions, list offsets, list scales):
    """One loop of limited-memory BFGS, in place. Returns the shares.

    For each entry in turn: share = offset - scale * (probe . vector); vector += share * direction.
    """
    cdef intp size = vector.shape[0] * vector.shape[1]
    cdef const double[:, ::1] probe, direction
    cdef const double* waiting = NULL
    cdef double product, share = 0
    cdef double* values = &vector[0, 0]
    shares = []
    for probe, direction, offset, scale in zip(probes, directions, offsets, scales, strict=True):
        if not size == probe.shape[0] * probe.shape[1] == direction.shape[0] * direction.shape[1]:
            raise ValueError("Expected arrays of one size.")
        with nogil:
            if waiting:
                product = add_then_dot(values, share, waiting, &probe[0, 0], size)
            else:
                product = dot(values, &probe[0, 0], size)
        share, waiting = offset - scale * product, &direction[0, 0]
        shares.append(share)
    if waiting:
        add_multiple(values, share, waiting, size)
    return shares
