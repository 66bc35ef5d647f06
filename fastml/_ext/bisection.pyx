"""The largest eigenpairs of a symmetric tridiagonal matrix T, one in each lane.

T - x I has as many negative pivots as T has eigenvalues below x, so bisection finds each value.
Its vector follows from eliminating from both ends, towards the row where the two agree best.
"""

import numpy as np

from libc.float cimport DBL_EPSILON

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, count_from, intp, load, muladd, round_up, splat, store, vabs,
    vsqrt, where_equal, where_less,
)
from .threads cimport Job

cdef enum:
    VECTORS = 4  # of eigenvalues bisected together, which hides the latency of division
    GROUP = VECTORS * DOUBLE_LANES
    HALVINGS = 56

cdef double LEAST_PIVOT = DBL_EPSILON * DBL_EPSILON


cdef inline Vec[double] _pivot(Vec[double] entry, double link, Vec[double] last) noexcept nogil:
    cdef Vec[double] pivot = entry - splat(link * link) / last
    return where_less(vabs(pivot), splat(LEAST_PIVOT), splat(-LEAST_PIVOT), pivot)


cdef class _Bisection(Job):
    cdef const double[::1] diagonal
    cdef const double[::1] links  # links[i] joins rows i - 1 and i, and is 0 at both ends
    cdef double[::1] values
    cdef double[:, ::1] vectors  # as columns

    cdef void task(self, intp group, char* scratch) noexcept nogil:
        cdef intp first
        self.find_values(group * GROUP)
        for first from group * GROUP <= first < (group + 1) * GROUP by DOUBLE_LANES:
            self.find_vectors(first, <double*>scratch)

    cdef void find_values(self, intp first) noexcept nogil:
        cdef intp i, n = self.diagonal.shape[0]
        cdef Vec[double] guesses[VECTORS]
        cdef Vec[double] pivots[VECTORS]
        cdef Vec[double] spare[VECTORS]  # larger eigenvalues allowed, less those met
        cdef Vec[double] zero = splat(0.0), one = splat(1.0)
        cdef double step = 0.5
        cdef int v, _
        for v in range(VECTORS):
            guesses[v] = zero
        for _ in range(HALVINGS):
            for v in range(VECTORS):
                pivots[v], spare[v] = one, count_from(<double>(first + v * DOUBLE_LANES))
            for i in range(n):
                for v in range(VECTORS):
                    pivots[v] = _pivot(
                        splat(self.diagonal[i]) - guesses[v], self.links[i], pivots[v]
                    )
                    spare[v] = spare[v] - where_less(zero, pivots[v], one, zero)
            for v in range(VECTORS):
                guesses[v] = guesses[v] + where_less(spare[v], zero, splat(step), splat(-step))
            step /= 2
        for v in range(VECTORS):
            store(&self.values[first + v * DOUBLE_LANES], guesses[v])

    cdef void find_vectors(self, intp first, double* work) noexcept nogil:
        cdef intp i, n = self.diagonal.shape[0]
        cdef double* down = work  # each row's pivots, eliminating downwards
        cdef double* up = work + n * DOUBLE_LANES
        cdef Vec[double] value = load(&self.values[first]), zero = splat(0.0), one = splat(1.0)
        cdef Vec[double] entry, gap, pivot = one, least = splat(1e300), meeting = zero
        for i in range(n):
            pivot = _pivot(splat(self.diagonal[i]) - value, self.links[i], pivot)
            store(down + i * DOUBLE_LANES, pivot)
        for i in reversed(range(n)):
            entry = splat(self.diagonal[i]) - value
            pivot = _pivot(entry, self.links[i + 1], pivot)
            store(up + i * DOUBLE_LANES, pivot)
            gap = vabs(load(down + i * DOUBLE_LANES) + (pivot - entry))
            meeting = where_less(gap, least, splat(<double>i), meeting)
            least = where_less(gap, least, gap, least)

        # The vector is 1 where they meet. Its entries above that row replace `down`.
        cdef Vec[double] z = zero, squares = zero
        for i in reversed(range(n)):
            z = splat(-self.links[i + 1]) / load(down + i * DOUBLE_LANES) * z
            z = where_equal(splat(<double>i), meeting, one, z)
            store(down + i * DOUBLE_LANES, z)
        for i in range(n):
            z = splat(-self.links[i]) / load(up + i * DOUBLE_LANES) * z
            z = where_less(meeting, splat(<double>i), z, load(down + i * DOUBLE_LANES))
            store(down + i * DOUBLE_LANES, z)
            squares = muladd(z, z, squares)
        z = one / vsqrt(squares)
        for i in range(n):
            store(&self.vectors[i, first], load(down + i * DOUBLE_LANES) * z)


def largest_pairs(diagonal, subdiagonal, intp k):
    """The k largest eigenvalues, descending, and unit vectors as rows.

    Each pair's residual is near the rounding of T's largest entry, so two vectors are orthogonal
    only to that over the gap between their values.
    """
    cdef _Bisection job = _Bisection()
    cdef intp n = len(diagonal), width = round_up(k, GROUP)
    if len(subdiagonal) != n - 1 or not 0 < k <= n:
        raise ValueError("Expected a subdiagonal one shorter than the diagonal, and k up to that.")
    bound = np.abs(diagonal).max() + 2 * np.abs(subdiagonal).max(initial=0) or 1.0
    job.diagonal, job.links = diagonal / bound, np.concatenate([[0], subdiagonal / bound, [0]])
    job.values = values = np.empty(width)
    job.vectors = vectors = np.empty((n, width))
    job.run(ceil_div(k, GROUP), <double>HALVINGS * n * width, 16 * n * DOUBLE_LANES)
    return values[:k] * bound, vectors[:, :k].T
