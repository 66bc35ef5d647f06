"""From the Gram matrices of a loss pass to a Hessian that can be factorised."""

import numpy as np

from .simd cimport intp


def softmax_hessian(const double[:, :, :] grams, intp k):
    """Its lower triangle, class by class, from the lower triangle for each pair of classes."""
    cdef intp a, b, i, j, pair = 0, width = grams.shape[1]
    cdef double value
    if grams.shape[0] != k * (k - 1) // 2 or grams.shape[2] != width:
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


def regularise(
    double[:, ::1] matrix, const double[:] l2, double damping, double flat, double replacement
):
    """Add l2, and `damping` of itself, to the diagonal, and replace what is still under `flat`.

    Returns the sum of the diagonal as it was.
    """
    cdef intp i
    cdef double value, trace = 0
    if not matrix.shape[0] == matrix.shape[1] == l2.shape[0]:
        raise ValueError("Expected a square matrix, and one strength for each of its rows.")
    for i in range(l2.shape[0]):
        trace += matrix[i, i]
        value = matrix[i, i] * (1 + damping) + l2[i]
        matrix[i, i] = replacement if value < flat else value
    return trace
