"""The arithmetic between two passes of EM, which NumPy's overhead would dominate on small data."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport M_PI, log, sqrt
from libc.string cimport memset

from .simd cimport DOUBLE_LANES, intp, round_up
from .tiles cimport multiply

cdef object empty = np.empty
cdef double SMALLEST_WEIGHT = 1e-15  # keeps the logarithm of an empty component's weight finite
cdef double LOG_ROOT_TWO_PI = 0.5 * log(2 * M_PI)
cdef double SAFE_PRODUCT = 1e100


def weights_and_covariances(
    const double[:] counts, const double[:, :, :] scatters, const double[:] floor
):
    """Scatters are (k, d, d), (k, 1, d) if diagonal, or (1, d, d) if pooled; so is the result."""
    cdef intp c, i, j, k = counts.shape[0], d = floor.shape[0]
    cdef intp n_scatters = scatters.shape[0], n_lines = scatters.shape[1]
    cdef double count, total = 0
    if n_scatters not in (1, k) or n_lines not in (1, d) or scatters.shape[2] != d:
        raise ValueError("The counts, scatters and floor differ in shape.")
    result = empty(k), empty((n_scatters, n_lines, d))
    cdef double[::1] weights = result[0]
    cdef double[:, :, ::1] covariances = result[1]
    for c in range(k):
        total += counts[c]
    for c in range(k):
        weights[c] = max(counts[c] / total, SMALLEST_WEIGHT)
    for c in range(n_scatters):
        count = (counts[c] if n_scatters == k else total) or 1
        for i in range(n_lines):
            for j in range(d):
                covariances[c, i, j] = scatters[c, i, j] / count
        for j in range(d):
            covariances[c, j if n_lines == d else 0, j] += floor[j]
    return result


def log_offsets(const double[:] weights, const double[:, :] scales, intp d):
    """Each Gaussian's log density at its mean, or None unless the scales are all positive.

    `scales` holds the whiteners' diagonals. An axis of length 1 stands for equal values.
    """
    cdef intp c, j, k = weights.shape[0], n_scales = scales.shape[1]
    cdef double scale, product, total = 0
    if scales.shape[0] not in (1, k) or n_scales not in (1, d):
        raise ValueError("The model's weights, means and covariances differ in shape.")
    result = empty(k)
    cdef double[::1] offsets = result
    for c in range(k):
        if c < scales.shape[0]:
            product, total = 1, 0
            for j in range(n_scales):
                scale = scales[c, j]
                if not scale > 0:
                    return None
                if 1 / SAFE_PRODUCT < product * scale < SAFE_PRODUCT:
                    product *= scale
                else:
                    product, total = scale, total + log(product)
            total = (total + log(product)) * (d // n_scales)
        offsets[c] = log(weights[c]) + total - d * LOG_ROOT_TWO_PI
    return result


cdef bint _invert_root(
    const double* covariance, intp d, intp width, double* upper, double* lower
) noexcept nogil:
    """Cholesky's elimination, applied to the identity alongside, leaves the whitener in `lower`."""
    cdef double* factors = lower + d * width
    cdef double* u
    cdef double* w
    cdef double scale
    cdef intp i, j, first
    memset(upper, 0, 8 * d * width)
    memset(lower, 0, 8 * d * width)
    for i in range(d):
        u, w, first = upper + i * width, lower + i * width, i - i % DOUBLE_LANES
        for j in range(i):
            factors[j] = -upper[j * width + i]
        for j in range(first, d):
            u[j] = covariance[i * d + j]
        multiply(u + first, 0, factors, 0, 1, upper + first, width, 1, d - first, i, True)
        multiply(w, 0, factors, 0, 1, lower, width, 1, i, i, False)
        if not u[i] > 0:
            return False
        w[i], scale = 1, 1 / sqrt(u[i])
        for j in range(first, d):
            u[j] *= scale
        for j in range(i + 1):
            w[j] *= scale
    return True


def whiten_each(const double[:, :, ::1] covariances):
    """The inverses of the lower Cholesky factors, or None if some matrix has none."""
    cdef intp c, i, j, k = covariances.shape[0], d = covariances.shape[1]
    cdef intp width = round_up(d, DOUBLE_LANES)
    if covariances.shape[2] != d:
        raise ValueError("Expected square matrices.")
    result = empty((k, d, d))
    cdef double[:, :, ::1] whiteners = result
    cdef double[:, ::1] work = empty((2 * d + 1, width))
    for c in range(k):
        if not _invert_root(&covariances[c, 0, 0], d, width, &work[0, 0], &work[d, 0]):
            return None
        for i in range(d):
            for j in range(d):
                whiteners[c, i, j] = work[d + i, j] if j <= i else 0
        PyErr_CheckSignals()
    return result
