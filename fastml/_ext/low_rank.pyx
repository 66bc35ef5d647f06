"""Mahalanobis distances under a covariance that is isotropic but for a few axes."""

import numpy as np

from .matrix cimport Matrix, as_matrix, load_panel
from .simd cimport DOUBLE_LANES, Vec, intp, load, muladd, round_up, splat, store_first
from .threads cimport Job, count_parts, part_start
from .tiles cimport multiply

from .checks import require_finite

cdef enum:
    PANEL_ROWS = 32  # one register tile wide


cdef class _Distances(Job):
    cdef Matrix X
    cdef const double[::1] shift, scale, inverse_spreads
    cdef const double[:, ::1] axes
    cdef double[::1] out
    cdef double inverse_rest
    cdef intp n_parts, height
    cdef bint non_finite

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        while start < stop:
            self.measure(start, min(self.height, stop - start), <double*>scratch)
            start += self.height
            if start % (8 * PANEL_ROWS) < PANEL_ROWS and self.interrupted():
                return

    cdef void measure(self, intp start, intp count, double* panel) noexcept nogil:
        cdef intp i, j, d = self.X.n_cols, k = self.axes.shape[0], height = self.height
        cdef double* scores = panel + d * height
        cdef const double* axes = &self.axes[0, 0] if k else NULL
        cdef Vec[double] v, total
        if not load_panel(
            &self.X, NULL, start, count, &self.shift[0], &self.scale[0], panel, height
        ):
            self.non_finite = True
        multiply(scores, height, axes, d, 1, panel, height, k, count, d, False)
        if self.inverse_rest:
            # The residual itself: a difference of squared lengths would cancel.
            for j in range(k):
                for i in range(round_up(count, DOUBLE_LANES)):
                    scores[j * height + i] = -scores[j * height + i]
            multiply(panel, height, axes, 1, d, scores, height, d, count, k, True)
        for i from 0 <= i < count by DOUBLE_LANES:
            total = splat(0.0)
            for j in range(k):
                v = load(scores + j * height + i) * splat(self.inverse_spreads[j])
                total = muladd(v, v, total)
            for j in range(d if self.inverse_rest else 0):
                v = load(panel + j * height + i) * splat(self.inverse_rest)
                total = muladd(v, v, total)
            store_first(&self.out[start + i], total, min(<intp>DOUBLE_LANES, count - i))


def squared_distances(X, shift, scale, axes, inverse_spreads, double inverse_rest):
    """For z = (x - shift) * scale: |axes z * inverse_spreads|² + |z off the axes * inverse_rest|².

    The rows of `axes` are orthonormal. Raises where X is not finite.
    """
    cdef _Distances job = _Distances.__new__(_Distances)
    job.X, job.inverse_rest = as_matrix(X), inverse_rest
    job.shift, job.scale, job.axes, job.inverse_spreads = [
        np.ascontiguousarray(part, np.float64) for part in (shift, scale, axes, inverse_spreads)
    ]
    cdef intp n = job.X.n_rows, d = job.X.n_cols, k = job.inverse_spreads.shape[0]
    if not job.shift.shape[0] == job.scale.shape[0] == job.axes.shape[1] == d:
        raise ValueError(f"The model's arrays do not all have X's {d} features.")
    if job.axes.shape[0] != k:
        raise ValueError(f"The model has {job.axes.shape[0]} axes but {k} variances.")
    out = np.empty(n)
    job.out, job.height = out, min(<intp>PANEL_ROWS, round_up(n, 8))
    cdef double work = d * (2 + k / 4.0)
    job.n_parts = count_parts(n, work, 0)
    job.run(job.n_parts, n * work, 8 * job.height * (d + k))
    if job.non_finite:
        require_finite(X)
    return out
