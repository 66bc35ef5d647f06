"""Householder's reduction of a symmetric matrix to a tridiagonal one with the same eigenvalues.

Each step reads the lower triangle once, applying the last reflection as it multiplies by the next.
Plane rotations then find the eigenpairs of a small one.
"""

import numpy as np

from libc.float cimport DBL_EPSILON
from libc.math cimport copysign, fabs, hypot, sqrt
from libc.string cimport memcpy, memset

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, intp, lane_sum, load, muladd, round_up, splat, store,
)
from .threads cimport Job, count_parts
from .tiles cimport clear_tile
from .vectors cimport add_multiple, dot, rescale

from .gram import aligned_zeros

cdef enum:
    BLOCK = 8  # squares of this side on the diagonal are stored whole
    ROWS = 4  # of the matrix, updated together
    GROUP = 6  # vectors, reflected together
    SWEEPS_PER_VALUE = 30  # under two is usual

cdef double UNDERFLOW = 1e-290  # a smaller square may have lost digits


cdef class Reduction(Job):
    """Of `scale` times the matrix, with its rows and columns in `order`.

    It works from the last row up, which keeps small eigenvalues if the large entries come last.
    """

    cdef readonly object diagonal, subdiagonal
    # Row i becomes the reflection I - u uᵀ that acts on the first i coordinates.
    cdef double[:, ::1] rows
    cdef double[:, ::1] images  # each part's share of the matrix times u
    cdef double[::1] v, w  # the matrix has yet to lose v wᵀ + w vᵀ
    cdef intp size, active, n_parts

    def __init__(self, const double[:, :] matrix, const intp[::1] order, double scale):
        cdef intp i, j, n = order.shape[0], stride = round_up(n, BLOCK) | 8
        if not matrix.shape[0] == matrix.shape[1] == n or np.max(np.asarray(order, np.uintp)) >= n:
            raise ValueError("Expected a square matrix and an order of its rows.")
        self.size, self.rows = n, aligned_zeros((round_up(n, BLOCK) + 1, stride))
        self.images = aligned_zeros((_count_parts(n), stride))
        self.v, self.w = aligned_zeros((2, stride))
        for i in range(n):
            for j in range(min(round_up(i + 1, BLOCK), n)):
                self.rows[i, j] = scale * matrix[order[i], order[j]]
        self.diagonal, self.subdiagonal = np.empty(n), np.empty(n)
        self.reduce(self.diagonal, self.subdiagonal)
        self.subdiagonal = self.subdiagonal[1:]

    cdef int reduce(self, double[::1] diagonal, double[::1] subdiagonal) except -1:
        cdef intp i, part, padded
        cdef double* v = &self.v[0]
        cdef double* w = &self.w[0]
        cdef double* u
        for i in range(self.size - 1, -1, -1):
            u, padded = &self.rows[i, 0], round_up(i + 1, BLOCK)
            add_multiple(u, -v[i], w, padded)
            add_multiple(u, -w[i], v, padded)
            diagonal[i], v[i], w[i] = u[i], 0, 0
            memset(u + i, 0, 8 * (padded - i))
            subdiagonal[i] = _make_reflection(u, i, padded)

            self.active, self.n_parts = i, _count_parts(i)
            self.run(self.n_parts, i * i / 2.0)
            memcpy(w, &self.images[0, 0], 8 * padded)
            for part in range(1, self.n_parts):
                add_multiple(w, 1, &self.images[part, 0], padded)
            memset(w + i, 0, 8 * (padded - i))
            add_multiple(w, -dot(u, w, padded) / 2, u, padded)
            memcpy(v, u, 8 * padded)
        return 0

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp first, step = ROWS * self.n_parts
        memset(&self.images[part, 0], 0, 8 * round_up(self.active + 1, BLOCK))
        for first from ROWS * part <= first < self.active by step:
            self.update_rows(first, &self.images[part, 0])

    cdef void update_rows(self, intp first, double* image) noexcept nogil:
        cdef Vec[double] sums[ROWS]
        cdef Vec[double] x, total
        cdef const double* u = &self.rows[self.active, 0]
        cdef const double* v = &self.v[0]
        cdef const double* w = &self.w[0]
        cdef double* rows = &self.rows[first, 0]
        cdef intp j, stride = self.rows.shape[1], corner = first - first % BLOCK
        cdef double own_u[ROWS]
        cdef double own_v[ROWS]
        cdef double own_w[ROWS]
        cdef Vec[double] u_j, v_j, w_j
        cdef int i
        for i in range(ROWS):
            own_u[i], own_v[i], own_w[i] = u[first + i], -v[first + i], -w[first + i]
            sums[i] = splat(0.0)
        for j from 0 <= j < corner + BLOCK by DOUBLE_LANES:
            u_j, v_j, w_j, total = load(u + j), load(v + j), load(w + j), load(image + j)
            for i in range(ROWS):
                x = muladd(splat(own_v[i]), w_j, load(rows + i * stride + j))
                x = muladd(splat(own_w[i]), v_j, x)
                store(rows + i * stride + j, x)
                sums[i], total = muladd(x, u_j, sums[i]), muladd(x, splat(own_u[i]), total)
            if j < corner:  # these values also stand for their mirror images
                store(image + j, total)
        for i in range(ROWS):
            image[first + i] += lane_sum(sums[i])

    def restore(self, vectors):
        """The matrix's eigenvectors, from those of the tridiagonal one. Both are rows."""
        cdef _Restoration job = _Restoration.__new__(_Restoration)
        cdef intp k = len(vectors), n = self.size
        out = aligned_zeros((round_up(k, GROUP), self.rows.shape[1]))
        out[:k, :n] = vectors
        job.reflections, job.vectors, job.size = self.rows, out, n
        job.run(ceil_div(k, GROUP), k * n * n / 4.0)
        return out[:k, :n]


cdef inline intp _count_parts(intp n) noexcept nogil:
    return count_parts(n, n / 2.0, n)


cdef double _make_reflection(double* row, intp count, intp padded) noexcept nogil:
    """Overwrite `row` with the u that folds it into its last value, and return that value."""
    cdef double length, last, largest = 0
    cdef intp j
    for j in range(count):
        largest = max(largest, fabs(row[j]))
    if largest == 0:
        return 0
    for j in range(count):
        row[j] /= largest  # keeps the squares within range
    last = row[count - 1]
    length = copysign(sqrt(dot(row, row, padded)), last)
    row[count - 1] += length
    rescale(row, 1 / sqrt(length * (length + last)), padded)
    return -length * largest


cdef class _Restoration(Job):
    cdef const double[:, ::1] reflections
    cdef double[:, ::1] vectors
    cdef intp size

    cdef void task(self, intp group, char* scratch) noexcept nogil:
        cdef double* vectors = &self.vectors[group * GROUP, 0]
        cdef intp i, j, stride = self.vectors.shape[1]
        cdef const double* u = &self.reflections[0, 0]
        cdef Vec[double] factors[GROUP]
        cdef Vec[double] sums[GROUP]
        cdef Vec[double] x, this, following
        cdef int g
        clear_tile(&factors[0], GROUP)
        for i in range(self.size):
            clear_tile(&sums[0], GROUP)
            for j from 0 <= j <= i by DOUBLE_LANES:
                this, following = load(u + j), load(u + stride + j)
                for g in range(GROUP):
                    x = muladd(factors[g], this, load(vectors + g * stride + j))
                    store(vectors + g * stride + j, x)
                    sums[g] = muladd(x, following, sums[g])
            for g in range(GROUP):
                factors[g] = splat(-lane_sum(sums[g]))
            u += stride


def diagonalise(diagonal, subdiagonal):
    """A tridiagonal matrix's eigenvalues, in no order, and its eigenvectors as rows, by QL.

    Small eigenvalues are kept if the large entries come last. Their squares must be finite.
    """
    cdef intp i, last, first = 0, n = len(diagonal), sweeps_left = SWEEPS_PER_VALUE * n
    if n < 1 or len(subdiagonal) != n - 1:
        raise ValueError("The subdiagonal must be one shorter than the diagonal.")
    values, beside = bands = np.zeros((2, n))
    values[:], beside[:n - 1] = diagonal, subdiagonal
    vectors = aligned_zeros((n, round_up(n, BLOCK)))
    cdef double[:, ::1] band_view = bands, rows = vectors
    cdef double* d = &band_view[0, 0]
    cdef double* e = &band_view[1, 0]
    with nogil:
        for i in range(n):
            rows[i, i] = 1
        while first < n and sweeps_left:
            last = first
            while last < n - 1 and _couples(e[last], d[last], d[last + 1]):
                last += 1
            if last == first:
                first += 1
            else:
                _sweep(d + first, e + first, last - first, &rows[first, 0], rows.shape[1])
                sweeps_left -= 1
    if first < n:
        raise np.linalg.LinAlgError("The eigenvalues did not converge.")
    return values, vectors[:, :n]


cdef inline bint _couples(double link, double above, double below) noexcept nogil:
    return link * link > DBL_EPSILON * DBL_EPSILON / 4 * fabs(above * below) + UNDERFLOW


cdef void _sweep(double* d, double* e, intp last, double* rows, intp width) noexcept nogil:
    """One step with Wilkinson's shift: chase a bulge from row `last` up to row 0."""
    cdef double half_gap = (d[1] - d[0]) / 2
    cdef double shift = d[0] - e[0] * e[0] / (half_gap + copysign(hypot(half_gap, e[0]), half_gap))
    cdef double pivot = d[last] - shift, sine = 1, cosine = 1, moved = 0
    cdef double bulge, link, square, length, mixed
    cdef intp i
    for i in range(last - 1, -1, -1):
        bulge, link = sine * e[i], cosine * e[i]
        square = bulge * bulge + pivot * pivot
        length = e[i + 1] = sqrt(square) if square > UNDERFLOW else hypot(bulge, pivot)
        if length > 0:
            sine, cosine = bulge / length, pivot / length
        else:
            sine, cosine = 0, 1
        d[i + 1] -= moved
        mixed = (d[i] - d[i + 1]) * sine + 2 * link * cosine
        moved, pivot = sine * mixed, cosine * mixed - link
        d[i + 1] += moved
        _rotate(rows + i * width, width, splat(sine), splat(cosine))
    d[0] -= moved
    e[0], e[last] = pivot, 0


cdef inline void _rotate(
    double* row, intp width, Vec[double] sine, Vec[double] cosine
) noexcept nogil:
    """Turn a row and the next."""
    cdef Vec[double] upper, lower
    cdef intp j
    for j from 0 <= j < width by DOUBLE_LANES:
        upper, lower = load(row + j), load(row + width + j)
        store(row + j, muladd(-sine, lower, cosine * upper))
        store(row + width + j, muladd(sine, upper, cosine * lower))
