"""The Cholesky factor of a matrix that is held in square blocks, computed in place.

A softmax's Hessian comes in that form, and may be too large to copy. Unlike LAPACK, this hears
Ctrl-C, and the number of threads changes no bit of the result.
"""

import numpy as np

cimport cython
from libc.math cimport sqrt

from .simd cimport DOUBLE_LANES, ceil_div, intp, load, round_up, splat, store
from .threads cimport Job
from .tiles cimport TILE_DEPTH, multiply
from .vectors cimport add_multiple, dot

from .gram import mirror

cdef enum:
    SIDE = TILE_DEPTH  # the most rows and columns of a tile
    PITCH = SIDE + 8  # an odd number of lines a row spreads a copied tile in cache
    LINE = 8  # rows of a small factor that are found together
    SMALL = 64  # columns, up to which a Python call costs more than copying a block


cdef struct Span:  # of rows or columns, within one block
    intp block
    intp first
    intp count


cdef bint factorise(
    double* upper, intp stride, intp d, const double* diagonal, double damping
) noexcept nogil:
    """The rows in hand hold minus the matrix, so that products are added to them."""
    cdef intp top, bottom, i, j, n
    cdef double* row
    cdef const double* above
    cdef double pivot
    cdef bint positive = True
    for top from 0 <= top < d by LINE:
        bottom, n = min(top + LINE, d), round_up(d - top, DOUBLE_LANES)
        for i in range(top, bottom):
            _scale(upper + i * stride + top, -1, upper + i * stride + top, n)
        if top:
            multiply(
                upper + top * stride + top, stride, upper + top, 1, stride, upper + top, stride,
                bottom - top, n, top, True,
            )
        for i in range(bottom - top):
            row = upper + (top + i) * stride + top
            for j in range(i):
                above = upper + (top + j) * stride + top
                add_multiple(row, above[i], above, n)
            pivot = -row[i]
            if not pivot > (damping / 2 * diagonal[top + i] if diagonal else 0):
                if not diagonal:
                    return False
                pivot, positive = diagonal[top + i], False
            pivot = sqrt(pivot)
            _scale(row, -1 / pivot, row, n)
            for j in range(i):
                row[j] = 0
            row[i] = pivot
    return positive


@cython.final
cdef class Cholesky(Job):
    """U'U = A, where block (a, b) of A, for a <= b, is `blocks[places[a, b]]`.

    Each block is symmetric, and given by its lower triangle in rows padded to whole vectors. They
    are overwritten with U. The diagonal is first raised by `damping` of itself. Where rounding
    takes half of that back, the unknown depends on earlier ones, and its pivot is the diagonal,
    which holds it nearly still.
    """

    cdef double[:, :, ::1] blocks
    cdef const intp[:, ::1] places
    cdef double[::1] diagonal
    cdef double damping
    cdef intp m, width, stride, tiles_per_block
    cdef intp level  # the row of tiles in hand
    cdef bint updating

    def __init__(self, double[:, :, ::1] blocks, const intp[:, ::1] places, double damping):
        self.blocks, self.places, self.damping = blocks, places, damping
        self.m, self.width, self.stride = places.shape[0], blocks.shape[1], blocks.shape[2]
        if places.shape[1] != self.m or self.stride < round_up(self.width, DOUBLE_LANES):
            raise ValueError("Expected a square table of square blocks with padded rows.")
        cdef intp a, b, i
        self.diagonal = np.empty(self.m * self.width)
        for a in range(self.m):
            for b in range(a, self.m):
                if not 0 <= places[a, b] < blocks.shape[0]:
                    raise IndexError(f"Places must lie in [0, {blocks.shape[0]}).")
                self._mirror(places[a, b])
            for i in range(self.width):
                self.at(a, a, i)[i] *= 1 + damping
                self.diagonal[a * self.width + i] = self.at(a, a, i)[i]
        self.tiles_per_block = ceil_div(self.width, SIDE)
        self._factorise()

    cdef int _mirror(self, intp place) except -1:
        cdef intp i, j
        if self.width > SMALL:
            mirror(self.blocks[place, :, : self.width])
            return 0
        for i in range(self.width):
            for j in range(i):
                self.blocks[place, j, i] = self.blocks[place, i, j]
        return 0

    cdef int _factorise(self) except -1:
        cdef intp n_tiles = self.m * self.tiles_per_block, left
        cdef intp side = min(<intp>SIDE, self.width), scratch_bytes = 16 * side * PITCH
        cdef double tile_work = side ** 3 / 8.0
        for self.level in range(n_tiles):
            left, self.updating = n_tiles - self.level, True
            self.run(left, left * self.level * tile_work, scratch_bytes)
            self.updating = False
            self.run(left - 1, left * tile_work, scratch_bytes)
        return 0

    cdef inline double* at(self, intp a, intp b, intp row) noexcept nogil:
        return &self.blocks[self.places[a, b], row, 0]

    cdef inline double* tile(self, Span rows, Span columns) noexcept nogil:
        return self.at(rows.block, columns.block, rows.first) + columns.first

    cdef inline Span span(self, intp index) noexcept nogil:
        cdef intp first = index % self.tiles_per_block * SIDE
        return Span(index // self.tiles_per_block, first, min(<intp>SIDE, self.width - first))

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        """A row of tiles is updated, and then divided by its first one, once that is finished."""
        cdef Span rows = self.span(self.level)
        if not self.updating:
            self.eliminate(rows, self.span(self.level + 1 + index), <double*>scratch)
            return
        self.update(rows, self.span(self.level + index), <double*>scratch)
        if index == 0:
            diagonal = &self.diagonal[rows.block * self.width + rows.first]
            factorise(self.tile(rows, rows), self.stride, rows.count, diagonal, self.damping)

    cdef void update(self, Span rows, Span columns, double* negated) noexcept nogil:
        """Subtract the products of the finished tiles above."""
        cdef intp earlier, i, stride = self.stride
        cdef Span above
        cdef double* copy = negated + min(<intp>SIDE, self.width) * PITCH
        for earlier in range(self.level):
            above = self.span(earlier)
            left, right = self.tile(above, rows), self.tile(above, columns)
            for i in range(above.count):
                _scale(negated + i * PITCH, -1, right + i * stride, columns.count)
                _scale(copy + i * PITCH, 1, left + i * stride, rows.count)
            multiply(
                self.tile(rows, columns), stride, copy, 1, PITCH, negated, PITCH, rows.count,
                columns.count, above.count, True,
            )

    cdef void eliminate(self, Span rows, Span columns, double* negated) noexcept nogil:
        """Finish the rows of a tile beside the diagonal, one after the other."""
        cdef double* corner = self.tile(rows, rows)
        cdef double* line
        cdef intp i, stride = self.stride
        for i in range(rows.count):
            line = self.tile(rows, columns) + i * stride
            multiply(line, 0, corner + i, 0, stride, negated, PITCH, 1, columns.count, i, True)
            _scale(line, 1 / corner[i * stride + i], line, columns.count)
            _scale(negated + i * PITCH, -1, line, columns.count)

    def solve(self, double[:, :, :] vectors):
        """Multiply each vector, which has a row for each block, by the inverse of A, in place."""
        if (vectors.shape[1], vectors.shape[2], vectors.strides[2]) != (self.m, self.width, 8):
            raise ValueError(f"Expected vectors of {self.m} contiguous rows of {self.width}.")
        cdef _Substitution job = _Substitution.__new__(_Substitution)
        job.factor, job.vectors = self, vectors
        job.sweep(True)
        job.sweep(False)


@cython.final
cdef class _Substitution(Job):
    """Reading the factor is most of the work, so each of its rows serves all vectors at once."""

    cdef Cholesky factor
    cdef double[:, :, :] vectors
    cdef intp known  # the block of unknowns that was found last
    cdef bint forward  # solving with U', else with U

    cdef int sweep(self, bint forward) except -1:
        cdef intp left, m = self.factor.m, width = self.factor.width
        self.forward = forward
        for left in reversed(range(m)):
            self.known = m - 1 - left if forward else left
            with nogil:
                self.find_block()
            if left:
                self.run(left, left * width * width)
        return 0

    cdef void find_block(self) noexcept nogil:
        cdef intp i, v, step, a = self.known, width = self.factor.width
        cdef double* line
        cdef double* x
        for step in range(width):
            i = step if self.forward else width - 1 - step
            line = self.factor.at(a, a, i) + i
            for v in range(self.vectors.shape[0]):
                x = &self.vectors[v, a, i]
                if self.forward:
                    x[0] /= line[0]
                    add_multiple(x + 1, -x[0], line + 1, width - i - 1)
                else:
                    x[0] = (x[0] - dot(x + 1, line + 1, width - i - 1)) / line[0]

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        """Take the known block's part out of another."""
        cdef intp i, v, width = self.factor.width
        cdef intp a = self.known if self.forward else index
        cdef intp b = self.known + 1 + index if self.forward else self.known
        cdef double* line
        for i in range(width):
            line = self.factor.at(a, b, i)
            for v in range(self.vectors.shape[0]):
                if self.forward:
                    add_multiple(&self.vectors[v, b, 0], -self.vectors[v, a, i], line, width)
                else:
                    self.vectors[v, a, i] -= dot(line, &self.vectors[v, b, 0], width)


cdef inline void _scale(double* out, double factor, const double* line, intp n) noexcept nogil:
    cdef intp j
    for j from 0 <= j < n by DOUBLE_LANES:
        store(out + j, splat(factor) * load(line + j))
