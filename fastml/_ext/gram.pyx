"""Symmetric products, of which only the lower triangle is computed."""

import numpy as np

from libc.math cimport sqrt

from .matrix cimport Matrix, as_matrix, column_range, load_panel
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, VECTOR_REGISTERS, Vec, ceil_div, inlined, lanes, load, load_wide,
    prefetch, round_up, store, transpose,
)
from .tiles cimport add_tile, clear_tile

from .checks import require_finite

cdef enum:
    # Rows of a tile three vectors wide: they divide a panel, and the sums fit in the registers.
    # That is 8 on AVX-512, 4 on AVX2, 3 on SSE2 and 6 on NEON.
    TALL = VECTOR_BYTES // 8 + 16 // VECTOR_BYTES * (3 * VECTOR_REGISTERS // 16 - 2)
    SHORT = VECTOR_BYTES // 16  # divides a vector, so a last tile stays within the padding
    CHUNK_BYTES = 1 << 22  # a shared chunk stays in L3


# Value (k, j) of an operand is at (j // panel_width) * panel + k * row + j % panel_width.
cdef struct Steps:
    intp gram
    intp row
    intp panel


cdef inline inlined _tile(
    int rows, int vectors, double* gram, const real* a, const real* b, Steps steps, intp count,
    intp n_kept,
) noexcept nogil:
    cdef Vec[real] sums[TALL * 3]
    cdef real spilled[FLOAT_LANES]
    cdef double* out
    cdef int i, v, j
    for i in range(rows):
        for j in range(0, vectors * lanes(a), 8):
            prefetch(gram + i * steps.gram + j)
    clear_tile(&sums[0], rows * vectors)
    add_tile(&sums[0], rows, vectors, a, 1, steps.row, b, steps.row, count)
    for i in range(rows):
        if i < n_kept:
            for v in range(vectors):
                out = gram + i * steps.gram + v * lanes(a)
                store(&spilled[0], sums[i * vectors + v])
                store(out, load(out) + load_wide(&spilled[0]))
                if real is float:
                    out += DOUBLE_LANES
                    store(out, load(out) + load_wide(&spilled[0] + DOUBLE_LANES))


cdef inline inlined _tile_of_width(
    int rows, intp vectors, double* gram, const real* a, const real* b, Steps steps, intp count,
    intp n_kept,
) noexcept nogil:
    if vectors >= 3:
        _tile(rows, 3, gram, a, b, steps, count, n_kept)
    elif vectors == 2:
        _tile(rows, 2, gram, a, b, steps, count, n_kept)
    else:
        _tile(rows, 1, gram, a, b, steps, count, n_kept)


cdef void _add_block(
    double* gram, const real* a, const real* b, Steps steps, intp count,
    intp top, intp bottom, intp left, intp right, Upcoming upcoming,
) noexcept nogil:
    """The part of gram[top:bottom, left:right] that is on or below the diagonal."""
    cdef intp i, j, rows, vectors, across = panel_width(a), quota = 0
    cdef const real* a_tile
    cdef const real* b_tile
    cdef double* out
    if upcoming.n_bytes:
        quota = round_up(2 * TALL * across * upcoming.n_bytes // (bottom * (bottom + across)), 64)
    for j from left <= j < right by across:
        b_tile = b + j // across * steps.panel
        i = max(top, j)
        while i < bottom:
            _prefetch_some(&upcoming, quota)
            rows = TALL if bottom - i > TALL - SHORT else SHORT
            vectors = ceil_div(min(i + rows, bottom) - j, lanes(a))
            a_tile, out = a + i // across * steps.panel + i % across, gram + i * steps.gram + j
            if rows == TALL:
                _tile_of_width(TALL, vectors, out, a_tile, b_tile, steps, count, bottom - i)
            else:
                _tile_of_width(SHORT, vectors, out, a_tile, b_tile, steps, count, bottom - i)
            i += rows


cdef inline inlined _prefetch_some(Upcoming* upcoming, intp n_bytes) noexcept nogil:
    cdef intp offset
    n_bytes = min(n_bytes, upcoming.n_bytes)
    for offset from 0 <= offset < n_bytes by 64:
        prefetch(upcoming.start + offset)
    upcoming.start += n_bytes
    upcoming.n_bytes -= n_bytes


cdef void add_gram(
    double* gram, intp gram_stride, const real* a, const real* b, intp stride, intp width,
    intp count,
) noexcept nogil:
    cdef Steps steps = Steps(gram_stride, stride, panel_width(a))
    _add_block(gram, a, b, steps, count, 0, width, 0, width, Upcoming(NULL, 0))


cdef void add_packed_gram(
    double* gram, intp gram_stride, const real* chunk, intp depth, intp width, intp count,
    Upcoming upcoming,
) noexcept nogil:
    cdef Steps steps = Steps(gram_stride, panel_width(chunk), depth * panel_width(chunk))
    _add_block(gram, chunk, chunk, steps, count, 0, width, 0, width, upcoming)


cdef void _add_shared_block(SharedGram job, const real* chunk, intp index) noexcept nogil:
    """Blocks below the diagonal come first, so that the half-sized ones even out the end."""
    cdef intp n_blocks = ceil_div(job.width, BLOCK_WIDTH), k, across = panel_width(chunk)
    cdef intp row = index - n_blocks * (n_blocks - 1) // 2, column = row
    cdef Steps steps = Steps(job.stride, across, job.depth * across)
    if row < 0:
        row = <intp>((1 + sqrt(1 + 8.0 * index)) / 2)
        column = index - row * (row - 1) // 2
    for k from 0 <= k < job.count by SLICE_DEPTH:
        _add_block(
            job.gram, chunk + k * across, chunk + k * across, steps,
            min(<intp>SLICE_DEPTH, job.count - k),
            row * BLOCK_WIDTH, min((row + 1) * BLOCK_WIDTH, job.width),
            column * BLOCK_WIDTH, min((column + 1) * BLOCK_WIDTH, job.width), Upcoming(NULL, 0),
        )


cdef class SharedGram(Job):
    cdef void pack(self, intp first, intp n_columns, char* panels, char* scratch) noexcept nogil:
        pass

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp first = index * BLOCK_WIDTH
        if self.packing:
            self.pack(
                first, min(<intp>BLOCK_WIDTH, self.width - first),
                self.chunk + first * self.depth * (4 if self.single else 8), scratch,
            )
        elif self.single:
            _add_shared_block(self, <const float*>self.chunk, index)
        else:
            _add_shared_block(self, <const double*>self.chunk, index)

    cdef int accumulate(self, double[:, ::1] gram, intp n_rows, intp scratch_bytes) except -1:
        self.gram, self.width, self.stride = &gram[0, 0], gram.shape[0], gram.shape[1]
        cdef intp n_blocks = ceil_div(self.width, BLOCK_WIDTH)
        cdef intp row_bytes = n_blocks * BLOCK_WIDTH * (4 if self.single else 8)
        cdef intp height = max(CHUNK_BYTES // row_bytes // SLICE_DEPTH, 2) * SLICE_DEPTH
        self.depth = min(height, n_rows) | 1  # odd, so that panels start in different cache sets
        cdef double[::1] chunk = aligned_zeros((self.depth * row_bytes // 8,))
        self.chunk, self.start = <char*>&chunk[0], 0
        while self.start < n_rows:
            self.count = min(height, n_rows - self.start)
            self.packing = True
            self.run(n_blocks, <double>self.count * self.width, scratch_bytes)
            self.packing = False
            self.run(n_blocks * (n_blocks + 1) // 2, self.count / 16.0 * self.width * self.width)
            self.start += self.count
        return 0


def aligned_zeros(shape):
    """np.zeros, starting on a cache line."""
    size = 1
    for length in shape:
        size *= length
    spare = np.zeros(size + 8)
    cdef double[::1] values = spare
    cdef intp skip = (-<intp>&values[0] & 63) // 8
    return spare[skip : skip + size].reshape(shape)


def padded_squares(intp count, intp width):
    """Zeros to accumulate Gram matrices in. An odd number of lines a row spreads them in cache."""
    cdef intp stride = round_up(width, FLOAT_LANES if FLOAT_LANES > 8 else 8)
    return aligned_zeros((count, width, stride | 8 if width > 64 else stride))


def mirror(double[:, :] square):
    """Copy the lower triangle into the upper one."""
    cdef intp i, j, k, top, n = square.shape[0], whole = n - n % DOUBLE_LANES
    cdef Vec[double] tile[DOUBLE_LANES]
    if square.shape[1] != n or (n > 1 and square.strides[1] != 8):
        raise ValueError("Expected a square matrix with contiguous rows.")
    with nogil:
        for top from 0 <= top < whole by 64:  # bands keep the pages being written few
            for j from 0 <= j < min(top + 64, whole) by DOUBLE_LANES:
                for i from max(top, j + DOUBLE_LANES) <= i < min(top + 64, whole) by DOUBLE_LANES:
                    for k in range(DOUBLE_LANES):
                        tile[k] = load(&square[i + k, j])
                    transpose(&tile[0])
                    for k in range(DOUBLE_LANES):
                        store(&square[j + k, i], tile[k])
        for i in range(n):
            for j in range(i - i % DOUBLE_LANES if i < whole else 0, i):
                square[j, i] = square[i, j]


cdef class _RowGram(SharedGram):
    """The Gram matrix of X.T, whose rows are X's columns."""

    cdef Matrix X
    cdef const double* shift
    cdef const double* scale

    cdef void pack(self, intp first, intp n_columns, char* panels, char* scratch) noexcept nogil:
        if self.single:
            _pack_transposed(self, first, first + n_columns, <float*>panels)
        else:
            _pack_transposed(self, first, first + n_columns, <double*>panels)


cdef void _pack_transposed(_RowGram job, intp first, intp stop, real* panels) noexcept nogil:
    cdef Matrix columns = column_range(job.X, job.start, job.count)
    cdef intp row, across = panel_width(panels)
    for row from first <= row < stop by across:
        load_panel(
            &columns, NULL, row, min(across, stop - row), job.shift + job.start,
            job.scale + job.start, panels + (row - first) * job.depth, across,
        )


def row_gram(X, shift=None, scale=None, bint single=False):
    """Z @ Z.T in float64, for Z = (X - shift) * scale and dense X. Raises where X is not finite.

    `single` takes the products in float32, so Z's squares must be within its range.
    """
    cdef _RowGram job = _RowGram.__new__(_RowGram)
    job.X, job.single = as_matrix(X), single
    cdef intp n = job.X.n_rows, d = job.X.n_cols
    cdef const double[::1] shifts = np.zeros(d) if shift is None else np.array(shift, float)
    cdef const double[::1] scales = np.ones(d) if scale is None else np.array(scale, float)
    if job.X.sparse or n == 0 or d == 0 or shifts.shape[0] != d or scales.shape[0] != d:
        raise ValueError("Expected a dense matrix, and one shift and scale for each column.")
    job.shift, job.scale = &shifts[0], &scales[0]
    gram = padded_squares(1, n)[0]
    job.accumulate(gram, d, 0)
    gram = gram[:, :n]
    if not np.isfinite(gram.diagonal()).all():
        require_finite(X)
        raise ValueError("X holds values whose squares overflow. Rescale it.")
    mirror(gram)
    return gram
