"""Newton's method on a few rows, where Python's calls would cost ten times the arithmetic.

It takes whole steps, and gives up at the first sign that they will not do.
"""

import numpy as np

from libc.math cimport INFINITY, sqrt

from .simd cimport intp
from .vectors cimport dot

cdef double LEAST_PIVOT = 1e-10  # of the diagonal; below it, a step has too few digits


cdef bint _solve(double[:, :, ::1] matrix, double* vector) noexcept:
    """In place, given the lower triangle of `matrix[0]`. False if it is all but singular."""
    cdef intp i, j, size = matrix.shape[1]
    cdef double* row
    cdef double pivot
    for i in range(size):
        row = &matrix[0, i, 0]
        for j in range(i):
            row[j] = (row[j] - dot(row, &matrix[0, j, 0], j)) / matrix[0, j, j]
        pivot = row[i] - dot(row, row, i)
        if not LEAST_PIVOT * row[i] < pivot < INFINITY:
            return False
        row[i] = sqrt(pivot)
        vector[i] = (vector[i] - dot(row, vector, i)) / row[i]
    for i in range(size - 1, -1, -1):
        vector[i] /= matrix[0, i, i]
        for j in range(i):
            vector[j] -= vector[i] * matrix[0, i, j]
    return True


def whole_steps(loss_pass, start, double l2, bint fit_intercept, double rtol, intp max_steps):
    """Minimise a prepared pass of one score, with its Hessian, plus `l2` / 2 on squared weights.

    Returns the parameters and the objective from the `start` to the last step, at which both the
    decrement and the duality gap are within `rtol` of the objective. None if it gave up.
    """
    cdef intp i, j, last = len(start) - 1
    cdef double[:, :, ::1] hessian
    cdef const double[:, :] slopes
    cdef double[:, :, ::1] path = np.empty((max_steps + 3, last + 1, 1))
    cdef double* gradient = &path[max_steps + 1, 0, 0]
    cdef double* step = &path[max_steps + 2, 0, 0]
    cdef double* theta
    cdef double value, gap, before = INFINITY
    thetas, values = path.base, []
    thetas[0] = start
    for i in range(max_steps + 1):
        theta, found = &path[i, 0, 0], loss_pass.at(thetas[i])
        if i == 0:
            slopes, hessian = found[1:]
        value = <double>found[0] + l2 / 2 * dot(theta, theta, last)
        if not value < before:
            return None
        values.append(value)
        for j in range(last):
            gradient[j] = step[j] = slopes[j, 0] + l2 * theta[j]
            hessian[0, j, j] += l2
        gradient[last] = step[last] = slopes[last, 0]
        hessian[0, last, last] += not fit_intercept  # its slope is then zero, so it stays still
        if not _solve(hessian, step):
            return None
        gap = dot(gradient, gradient, last) / (2 * l2)
        if gap <= rtol * value and dot(gradient, step, last + 1) <= 2 * rtol * value:
            return thetas[: i + 1], values
        for j in range(last + 1):
            path[i + 1, j, 0] = theta[j] - step[j]
        before = value
    return None
