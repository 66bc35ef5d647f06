"""Symmetric products, of which only the lower triangle is computed."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport sqrt
from libc.string cimport memset

from .matrix cimport Matrix, as_matrix, column_range, load_panel
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, VECTOR_REGISTERS, Vec, ceil_div, inlined, lanes, load, load_wide,
    prefetch, round_up, store, transpose,
)
from .threads cimport part_start
from .tiles cimport add_tile, clear_tile

from .checks import require_finite
from .threads import max_threads

cdef enum:
    # Rows of a tile three vectors wide: they divide a panel, and the sums fit in the registers.
    # That is 8 on AVX-512, 4 on AVX2, 3 on SSE2 and 6 on NEON.
    TALL = VECTOR_BYTES // 8 + 16 // VECTOR_BYTES * (3 * VECTOR_REGISTERS // 16 - 2)
    SHORT = VECTOR_BYTES // 16  # divides a vector, so a last tile stays within the padding
    MAX_SIDE = 1152  # a block of sums stays in L3
    MIN_ROWS_PER_COLUMN = 12  # to keep a second part's matrix small beside X
    TASKS_PER_THREAD = 4
    ZEROS_AT_ONCE = 1 << 20  # between two looks for Ctrl-C; fresh pages are slow


# Value (k, j) of an operand is at (j // panel_width) * panel + k * row + j % panel_width.
cdef struct Steps:
    intp gram
    intp row
    intp panel


cdef extern from *:
    ctypedef void outlined "__attribute__((noinline)) void"


cdef inline inlined _add_rows(
    double* gram, intp stride, const real* sums, intp rows, intp width
) noexcept nogil:
    cdef intp _, j
    for _ in range(rows):
        for j from 0 <= j < width by DOUBLE_LANES:
            store(gram + j, load(gram + j) + load_wide(sums + j))
        gram, sums = gram + stride, sums + width


cdef outlined _add_singles(
    double* gram, intp stride, const float* sums, intp rows, intp width
) noexcept nogil:
    """Where gcc can see them read in half vectors, it keeps a tile's sums out of the registers."""
    _add_rows(gram, stride, sums, rows, width)


cdef inline inlined _tile(
    int rows, int vectors, double* gram, const real* a, const real* b, Steps steps, intp count,
    intp n_kept,
) noexcept nogil:
    cdef Vec[real] sums[TALL * 3]
    cdef real spilled[TALL * 3 * FLOAT_LANES]
    cdef int i, v, j, width = vectors * lanes(a)
    for i in range(rows):
        clear_tile(&sums[i * vectors], vectors)  # gcc unrolls no loop over all 24
        for j from 0 <= j < width by 8:
            prefetch(gram + i * steps.gram + j)
    add_tile(&sums[0], rows, vectors, a, 1, steps.row, b, steps.row, count)
    for i in range(rows):
        for v in range(vectors):
            store(&spilled[i * width + v * lanes(a)], sums[i * vectors + v])
    if real is float:
        _add_singles(gram, steps.gram, &spilled[0], min(<intp>rows, n_kept), width)
    else:
        _add_rows(gram, steps.gram, &spilled[0], min(<intp>rows, n_kept), width)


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
    intp top, intp bottom, intp n_columns, bint triangular, Upcoming upcoming,
) noexcept nogil:
    """gram[top:bottom, :n_columns]; if `triangular`, little more than its lower triangle."""
    cdef intp i, j, rows, vectors, across = panel_width(a), quota = 0
    cdef const real* a_tile
    cdef const real* b_tile
    cdef double* out
    if upcoming.n_bytes:
        quota = round_up(2 * TALL * across * upcoming.n_bytes // (bottom * (bottom + across)), 64)
    for j from 0 <= j < n_columns by across:
        b_tile = b + j // across * steps.panel
        i = max(top, j) if triangular else top
        while i < bottom:
            _prefetch_some(&upcoming, quota)
            rows = TALL if bottom - i > TALL - SHORT else SHORT
            vectors = ceil_div(min(i + rows, bottom) - j, lanes(a)) if triangular else 3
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
    _add_block(gram, a, b, steps, count, 0, width, width, True, Upcoming(NULL, 0))


cdef void add_packed_gram(
    double* gram, intp gram_stride, const real* chunk, intp depth, intp width, intp count,
    Upcoming upcoming,
) noexcept nogil:
    cdef Steps steps = Steps(gram_stride, panel_width(chunk), depth * panel_width(chunk))
    _add_block(gram, chunk, chunk, steps, count, 0, width, width, True, upcoming)


cdef class BlockedGram(Job):
    cdef void pack(self, Piece piece, char* scratch) noexcept nogil:
        pass

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        # Blocks below the diagonal come first, so that the half-sized ones even out the end.
        cdef intp n = ceil_div(self.width, self.side), block = index // self.n_parts
        cdef intp row = block - n * (n - 1) // 2, column = row
        if row < 0:
            row = <intp>((1 + sqrt(1 + 8.0 * block)) / 2)
            column = block - row * (row - 1) // 2
        row, column = row * self.side, column * self.side
        if self.single:
            _fill_block(self, index % self.n_parts, row, column, <float*>scratch)
        else:
            _fill_block(self, index % self.n_parts, row, column, <double*>scratch)

    cdef int accumulate(self, double[:, ::1] gram, intp n_rows, intp scratch_bytes) except -1:
        self.width, self.stride, self.n_rows = gram.shape[0], gram.shape[1], n_rows
        self.depth = min(n_rows, 2 * SLICE_DEPTH if self.single else SLICE_DEPTH)
        # Halving the rows packs nothing twice. Blocks do, but their size changes no bit of the
        # result, so it may follow the number of threads.
        tall = self.width <= MAX_SIDE and n_rows >= MIN_ROWS_PER_COLUMN * self.width
        self.n_parts = MAX_PARTS if tall else 1
        cdef intp n = ceil_div(self.width, MAX_SIDE), n_threads = max_threads()
        while self.n_parts < n_threads and self.n_parts * n * n < 2 * TASKS_PER_THREAD * n_threads:
            n += 1
        self.side = round_up(ceil_div(self.width, n), STRIP_WIDTH // 4)
        n = ceil_div(self.width, self.side)

        cdef double[:, ::1] second = padded_squares(1, self.width)[0] if tall else gram
        self.grams[0], self.grams[1] = &gram[0, 0], &second[0, 0]
        self.run(
            self.n_parts * n * (n + 1) // 2, n_rows / 16.0 * self.width * self.width,
            16 * self.side * min(self.depth, <intp>SLICE_DEPTH) + scratch_bytes,
        )
        cdef intp i, j
        for i in range(self.width if tall else 0):
            for j in range(i + 1):
                gram[i, j] += second[i, j]
        return 0


cdef void _fill_block(BlockedGram job, intp part, intp row, intp column, real* a) noexcept nogil:
    cdef intp top, bottom, size = job.side * job.depth, height = min(job.side, job.width - row)
    cdef intp stop = part_start(job.n_rows, job.n_parts, part + 1)
    cdef bint diagonal = row == column
    cdef real* b = a if diagonal else a + size
    cdef char* scratch = <char*>(a + 2 * size)
    cdef Steps steps = Steps(job.stride, panel_width(a), job.depth * panel_width(a))
    cdef Piece piece = Piece(
        part, part_start(job.n_rows, job.n_parts, part), 0, 0, 0, NULL, diagonal
    )
    while piece.start < stop and not job.interrupted():
        piece.count = min(job.depth, stop - piece.start)
        for top from 0 <= top < (0 if diagonal else job.side) by STRIP_WIDTH:
            piece.first, piece.n_columns = column + top, min(<intp>STRIP_WIDTH, job.side - top)
            piece.panels = <char*>(b + top * job.depth)
            job.pack(piece, scratch)
        for top from 0 <= top < height by STRIP_WIDTH:
            bottom = min(top + STRIP_WIDTH, height)
            piece.first, piece.n_columns = row + top, bottom - top
            piece.panels = <char*>(a + top * job.depth)
            job.pack(piece, scratch)
            _add_block(
                job.grams[part] + row * job.stride + column, a, b, steps, piece.count, top, bottom,
                bottom if diagonal else job.side, diagonal, Upcoming(NULL, 0),
            )
        piece.start += piece.count


def aligned_zeros(shape):
    """Zeros that start on a cache line, for threads to add to.

    They are written here: a page of np.zeros that is read first faults twice, and the second
    fault interrupts every other thread.
    """
    size = 1
    for length in shape:
        size *= length
    spare = np.empty(size + 8)
    cdef double[::1] values = spare
    cdef intp start, count = values.shape[0]
    for start in range(0, count, ZEROS_AT_ONCE):
        memset(&values[start], 0, min(count - start, <intp>ZEROS_AT_ONCE) * sizeof(double))
        PyErr_CheckSignals()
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


cdef class _RowGram(BlockedGram):
    """The Gram matrix of X.T, whose rows are X's columns."""

    cdef Matrix X
    cdef const double* shift
    cdef const double* scale

    cdef void pack(self, Piece piece, char* scratch) noexcept nogil:
        if self.single:
            _pack_transposed(self, piece, <float*>piece.panels)
        else:
            _pack_transposed(self, piece, <double*>piece.panels)


cdef void _pack_transposed(_RowGram job, Piece piece, real* panels) noexcept nogil:
    cdef Matrix columns = column_range(job.X, piece.start, piece.count)
    cdef intp i, across = panel_width(panels)
    for i from 0 <= i < piece.n_columns by across:
        load_panel(
            &columns, NULL, piece.first + i, min(across, piece.n_columns - i),
            job.shift + piece.start, job.scale + piece.start, panels + i * job.depth, across,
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
