"""The arithmetic between two passes of EM, which NumPy's overhead would dominate on small data.

So would checking and allocating arrays. The classes here do that once, and then work in place.
"""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport M_PI, fabs, log, sqrt
from libc.string cimport memcpy, memset

from .cholesky cimport factorise
from .simd cimport DOUBLE_LANES, intp, round_up
from .tiles cimport multiply
from .vectors cimport rescale

cdef object empty = np.empty, zeros = np.zeros
cdef double SMALLEST_WEIGHT = 1e-15  # keeps the logarithm of an empty component's weight finite
cdef double LOG_ROOT_TWO_PI = 0.5 * log(2 * M_PI)
cdef double SAFE_PRODUCT = 1e100
cdef intp FEW_COLUMNS = 200  # with more, LAPACK's blocked factorisation is faster


@cython.final
cdef class Tally:
    """The moments of components, from their sums about `means`.

    `scatters` is (k, d, d) if `full`, and otherwise (k, 1, d).
    """

    cdef readonly object arrays  # counts, means, what rounding took from the means, and scatters
    cdef double[::1] counts
    cdef double[:, ::1] means, remainders
    cdef double[:, :, ::1] scatters

    def __init__(self, means, bint full):
        means = np.array(means, np.float64, order="C")
        k, d = means.shape
        self.arrays = empty(k), means, empty((k, d)), empty((k, d if full else 1, d))
        self.counts, self.means, self.remainders, self.scatters = self.arrays

    def settle(self, const double[:, :, ::1] sums):
        """Move the means by sums from `expect`, and centre the products.

        Returns the largest ratio of squares before to squares after, or NaN if any is not finite.
        """
        cdef intp c, i, j, line, n_lines = self.scatters.shape[1], d = self.means.shape[1]
        cdef double count, step, mean, squares, centred, worst = 1, poison = 0
        if (
            sums.shape[0] != self.means.shape[0] or sums.shape[1] != 2 + n_lines
            or sums.shape[2] != d
        ):
            raise ValueError("The sums and means differ in shape.")
        for c in range(sums.shape[0]):
            count = self.counts[c] = sums[c, 0, 0]
            for i in range(d):
                step, line = sums[c, 1, i] / count if count else 0, min(i, n_lines - 1)
                mean = self.means[c, i] + step
                self.remainders[c, i] = step - (mean - self.means[c, i])
                self.means[c, i] = mean
                squares = sums[c, 2 + line, i]
                centred = self.scatters[c, line, i] = max(squares - step * sums[c, 1, i], 0)
                poison += squares - squares
                if squares > worst * centred:
                    worst = squares / centred
                for j in range(line):
                    centred = sums[c, 2 + i, j] - step * sums[c, 1, j]
                    self.scatters[c, i, j] = self.scatters[c, j, i] = centred
            PyErr_CheckSignals()
        return worst + poison


@cython.final
cdef class Maximisation:
    """The parameters that follow from moments, which may be rewritten between steps.

    Scatters are (k, d, d), (k, 1, d) if diagonal, or (1, d, d) if pooled. So are the covariances
    and whiteners, but (k, 1, 1) if `spherical`. The floor is `least_floor` plus `floor_share` of
    the variance within components.
    """

    cdef readonly object arrays  # weights, means, covariances, whiteners, floor and offsets
    cdef readonly bint moved  # whether the last step changed a parameter by over `rounding`
    cdef const double[::1] counts, least_floor
    cdef const double[:, ::1] centres
    cdef const double[:, :, ::1] scatters
    cdef double[::1] weights, floor, offsets, work
    cdef double[:, ::1] means
    cdef double[:, :, ::1] covariances, whiteners
    cdef double floor_share, rounding
    cdef bint spherical
    cdef intp k, d

    def __init__(
        self, counts, means, scatters, least_floor, double floor_share, bint spherical,
        double rounding,
    ):
        self.counts, self.centres, self.scatters = counts, means, scatters
        self.least_floor, self.floor_share = least_floor, floor_share
        self.spherical, self.rounding = spherical, rounding
        cdef intp k = self.counts.shape[0], d = self.least_floor.shape[0]
        cdef intp n_scatters = self.scatters.shape[0], n_lines = self.scatters.shape[1]
        if (
            means.shape != (k, d) or scatters.shape not in ((k, d, d), (k, 1, d), (1, d, d))
            or (spherical and (n_scatters != k or n_lines != 1))
        ):
            raise ValueError("The counts, means, scatters and floor differ in shape.")
        self.k, self.d, shape = k, d, (n_scatters, n_lines, 1 if spherical else d)
        self.arrays = zeros(k), zeros((k, d)), zeros(shape), empty(shape), empty(d), empty(k)
        self.weights, self.means, self.covariances, self.whiteners = self.arrays[:4]
        self.floor, self.offsets = self.arrays[4:]
        self.work = empty(_work_size(d) if 1 < n_lines <= FEW_COLUMNS else d)

    def step(self):
        """Returns whether the whiteners and offsets were found too."""
        cdef intp c, g, n_scatters = self.scatters.shape[0]
        cdef double total = _sum(&self.counts[0], self.k)
        _find_floor(
            self.scatters, total, self.floor_share, self.spherical, self.least_floor, self.floor
        )
        self.moved = False
        for c in range(self.k):
            if c < n_scatters:
                self.find_covariance(c, (self.counts[c] if n_scatters == self.k else total) or 1)
            self.find_weight_and_mean(c, max(self.counts[c] / total, SMALLEST_WEIGHT))
        for g in range(n_scatters):
            if not self.whiten(g):
                return False
            PyErr_CheckSignals()
        return _find_offsets(self.weights, self.whiteners, self.d, self.offsets)

    cdef inline void put(self, double* place, double value, double scale) noexcept:
        self.moved |= not fabs(value - place[0]) <= self.rounding * scale
        place[0] = value

    cdef void find_covariance(self, intp g, double count) noexcept:
        """Leaves the standard deviations in `work`."""
        cdef intp i, j, line, d = self.d, n_lines = self.scatters.shape[1]
        cdef double* deviations = &self.work[0]
        cdef double variance, covariance
        if self.spherical:
            variance = _sum(&self.scatters[g, 0, 0], d) / d / count + self.floor[0]
            self.put(&self.covariances[g, 0, 0], variance, variance)
            self.work[:] = sqrt(variance)
            return
        for i in range(d):
            line = min(i, n_lines - 1)
            variance = self.scatters[g, line, i] / count + self.floor[i]
            self.put(&self.covariances[g, line, i], variance, variance)
            deviations[i] = sqrt(variance)
            for j in range(line):
                covariance = self.covariances[g, j, i] = self.scatters[g, i, j] / count
                self.put(&self.covariances[g, i, j], covariance, deviations[i] * deviations[j])

    cdef void find_weight_and_mean(self, intp c, double weight) noexcept:
        cdef intp j
        self.put(&self.weights[c], weight, weight)
        for j in range(self.d):
            self.put(&self.means[c, j], self.centres[c, j], self.work[j])

    cdef bint whiten(self, intp g) noexcept:
        cdef intp j, n_lines = self.covariances.shape[1]
        if n_lines > 1:
            return n_lines <= FEW_COLUMNS and _invert_root(
                &self.covariances[g, 0, 0], self.d, &self.work[0], &self.whiteners[g, 0, 0]
            )
        for j in range(self.covariances.shape[2]):
            if not self.covariances[g, 0, j] > 0:
                return False
            self.whiteners[g, 0, j] = 1 / sqrt(self.covariances[g, 0, j])
        return True


def covariance_floor(
    const double[:, :, ::1] scatters, double total, const double[::1] least, double share,
    bint spherical,
):
    """The floor that `Maximisation` finds, where the components' counts sum to `total`."""
    if scatters.shape[2] != least.shape[0] or scatters.shape[1] not in (1, least.shape[0]):
        raise ValueError("The scatters and floor differ in shape.")
    result = empty(least.shape[0])
    _find_floor(scatters, total, share, spherical, least, result)
    return result


def log_offsets(const double[::1] weights, const double[:, :, ::1] whiteners, intp d):
    """Each Gaussian's log density at its mean, or None unless the scales are all positive.

    `whiteners` is shaped as in `Maximisation`.
    """
    cdef intp k = weights.shape[0], n_lines = whiteners.shape[1], n_scales = whiteners.shape[2]
    if whiteners.shape[0] not in (1, k) or n_scales not in (1, d) or n_lines not in (1, n_scales):
        raise ValueError("The model's weights, means and covariances differ in shape.")
    result = empty(k)
    return result if _find_offsets(weights, whiteners, d, result) else None


cdef double _sum(const double* values, intp count) noexcept:
    cdef intp i
    cdef double total = 0
    for i in range(count):
        total += values[i]
    return total


cdef void _find_floor(
    const double[:, :, ::1] scatters, double total, double share, bint spherical,
    const double[::1] least, double[::1] floor,
) noexcept:
    cdef intp g, j, d = floor.shape[0], last_line = scatters.shape[1] - 1
    floor[:] = 0
    for g in range(scatters.shape[0] if share else 0):
        for j in range(d):
            floor[j] += scatters[g, min(j, last_line), j]
    if spherical:
        floor[:] = _sum(&floor[0], d) / d
    for j in range(d):
        floor[j] = share * (floor[j] / total) + least[j]


cdef bint _find_offsets(
    const double[::1] weights, const double[:, :, ::1] whiteners, intp d, double[::1] offsets
) noexcept:
    cdef intp c, j, last_line = whiteners.shape[1] - 1, n_scales = whiteners.shape[2]
    cdef double scale, product, total = 0
    for c in range(weights.shape[0]):
        if c < whiteners.shape[0]:
            product, total = 1, 0
            for j in range(n_scales):
                scale = whiteners[c, min(j, last_line), j]
                if not scale > 0:
                    return False
                if 1 / SAFE_PRODUCT < product * scale < SAFE_PRODUCT:
                    product *= scale
                else:
                    product, total = scale, total + log(product)
            total = (total + log(product)) * (d // n_scales)
        offsets[c] = log(weights[c]) + total - d * LOG_ROOT_TWO_PI
    return True


cdef inline intp _work_size(intp d) noexcept:
    return 2 * d * round_up(d, DOUBLE_LANES)


cdef bint _invert_root(const double* covariance, intp d, double* upper, double* whitener) noexcept:
    """The inverse of the lower Cholesky factor, if there is one. `upper` is `_work_size` long."""
    cdef intp i, width = round_up(d, DOUBLE_LANES)
    cdef double* inverse = upper + d * width  # with padded rows
    cdef double* row
    cdef double scale
    memset(upper, 0, 8 * _work_size(d))
    for i in range(d):
        memcpy(upper + i * width, covariance + i * d, 8 * d)
    if not factorise(upper, width, d, NULL, 0):
        return False
    for i in range(d):
        row, scale = inverse + i * width, 1 / upper[i * width + i]
        multiply(row, 0, upper + i, 0, width, inverse, width, 1, i, i, False)
        rescale(row, -scale, i)
        row[i] = scale
        memcpy(whitener + i * d, row, 8 * d)
    return True
