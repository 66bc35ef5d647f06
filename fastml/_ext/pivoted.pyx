"""Householder QR that takes the longest column next, and so reveals the rank."""

import numpy as np

from libc.math cimport copysign, fabs, sqrt
from libc.string cimport memset

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, intp, lane_sum, load, muladd, round_up, splat, store,
)
from .threads cimport Job, count_parts
from .tiles cimport clear_tile

from .gram import aligned_zeros

cdef enum:
    GROUP = 4  # columns reflected together

cdef double SAFE = 1e280  # between 1 / SAFE and SAFE, a sum of squares has lost nothing


cdef inline double _norm(double squares, const double* x, intp count, intp step) noexcept nogil:
    """The norm of x, from its plain sum of squares unless that is out of range."""
    cdef double largest = 0, total = 0
    cdef intp i
    if not (squares < 1 / SAFE or squares > SAFE):
        return sqrt(squares)
    for i in range(count):
        largest = max(largest, fabs(x[i * step]))
    if largest == 0:
        return 0
    for i in range(count):
        total += (x[i * step] / largest) * (x[i * step] / largest)
    return largest * sqrt(total)


def column_norms(A):
    """Euclidean norms of float64 columns, which neither overflow nor underflow."""
    cdef const double[:, :] values = A
    cdef intp j, n = values.shape[0]
    norms = np.einsum("ij,ij->j", A, A)
    cdef double[::1] out = norms
    for j in range(values.shape[1] if n else 0):
        out[j] = _norm(out[j], &values[0, j], n, values.strides[0] // 8)
    return norms


cdef class PivotedQR(Job):
    """A[:, order] = basis() @ upper, but for remainders no longer than `floor`.

    `upper` has a row for each pivot above that. With A's largest rows first, each row's error is
    small beside that row.
    """

    cdef readonly object upper, order
    cdef double[:, ::1] columns  # and spare ones, of zeros, to fill the last group
    cdef double[:, ::1] reflectors  # each is the u of I - u uᵀ
    cdef double[::1] lengths  # of the columns, below the current row
    cdef double[::1] below  # 1 for those rows, else 0
    cdef intp n_rows, row, first, stop, n_parts
    cdef bint measuring

    def __init__(self, A, double floor=0):
        cdef intp n = A.shape[0], d = A.shape[1], stride = round_up(n, 8), rank = 0, longest, c
        self.n_rows, self.lengths, self.order = n, column_norms(A), np.arange(d, dtype=np.intp)
        self.columns = columns = aligned_zeros((d + GROUP, stride))
        self.reflectors, self.below = aligned_zeros((min(n, d), stride)), np.ones(stride)
        columns[:d, :n], self.measuring = A.T, True
        cdef intp[::1] order = self.order
        while rank < min(n, d):
            longest = rank
            for c in range(rank + 1, d):
                if self.lengths[c] > self.lengths[longest]:
                    longest = c
            if not self.lengths[longest] > floor:
                break
            order[rank], order[longest] = order[longest], order[rank]
            self.make_pivot(rank, longest)
            self.reflect(rank, rank + 1, d)
            rank += 1
        self.upper = columns[:d, :rank].T

    def basis(self):
        """Orthonormal columns, one for each row of `upper`."""
        cdef intp j, rank = len(self.upper)
        self.columns = columns = aligned_zeros((rank + GROUP, self.reflectors.shape[1]))
        self.measuring = False
        for j in range(rank - 1, -1, -1):
            self.columns[j, j] = 1
            self.reflect(j, j, rank)
        return columns[:rank, :self.n_rows].T

    cdef void make_pivot(self, intp j, intp chosen) noexcept:
        """Swap a column into place j, and fold it into its diagonal entry."""
        cdef double* x = &self.columns[j, 0]
        cdef double* other = &self.columns[chosen, 0]
        cdef double* u = &self.reflectors[j, 0]
        cdef intp i, n = self.n_rows
        for i in range(n):
            x[i], other[i] = other[i], x[i]
        cdef double length = copysign(self.lengths[chosen], x[j])
        cdef double head = sqrt(1 + x[j] / length)
        for i in range(j + 1, n):
            u[i] = x[i] / length / head
        memset(x + j, 0, 8 * (n - j))
        u[j], x[j], self.below[j], self.lengths[chosen] = head, -length, 0, self.lengths[j]

    cdef int reflect(self, intp row, intp first, intp stop) except -1:
        """Apply the reflector of this row to a range of columns."""
        cdef double height = self.n_rows - row
        self.row, self.first, self.stop = row, first, stop
        self.n_parts = count_parts(stop - first, height, 0)
        return self.run(self.n_parts, (stop - first) * height)

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp group, n_groups = ceil_div(self.stop - self.first, GROUP)
        for group in range(n_groups * part // self.n_parts, n_groups * (part + 1) // self.n_parts):
            self.reflect_group(self.first + group * GROUP)

    cdef void reflect_group(self, intp first) noexcept nogil:
        cdef intp i, row = self.row, start = row - row % DOUBLE_LANES
        cdef intp stride = self.columns.shape[1]
        cdef const double* u = &self.reflectors[row, 0]
        cdef const double* below = &self.below[0]
        cdef double* x = &self.columns[first, 0]
        cdef Vec[double] sums[GROUP]
        cdef Vec[double] factors[GROUP]
        cdef Vec[double] value, u_i, counted
        cdef double squares[GROUP]
        cdef int c
        clear_tile(&sums[0], GROUP)
        for i from start <= i < stride by DOUBLE_LANES:
            for c in range(GROUP):
                sums[c] = muladd(load(u + i), load(x + c * stride + i), sums[c])
        for c in range(GROUP):
            factors[c], sums[c] = splat(-lane_sum(sums[c])), splat(0.0)
        for i from start <= i < stride by DOUBLE_LANES:
            u_i, counted = load(u + i), load(below + i)
            for c in range(GROUP):
                value = muladd(factors[c], u_i, load(x + c * stride + i))
                store(x + c * stride + i, value)
                sums[c] = muladd(value * counted, value, sums[c])
        for c in range(GROUP):
            squares[c] = lane_sum(sums[c])
        x += row + 1
        for c in range(min(self.stop - first, <intp>GROUP) if self.measuring else 0):
            self.lengths[first + c] = _norm(squares[c], x + c * stride, self.n_rows - row - 1, 1)
