"""Products of small matrices, cut into register tiles."""

from .simd cimport ceil_div, store


cdef struct Strides:
    intp c_row
    intp a_row
    intp a_step
    intp b_step


cdef inline inlined _one_tile(
    int rows, int vectors, real* c, const real* a, const real* b, Strides s, intp depth,
    bint accumulate,
) noexcept nogil:
    cdef Vec[real] sums[TILE_ROWS * MAX_TILE_VECTORS]
    cdef int i, v
    clear_tile(&sums[0], rows * vectors)
    if accumulate:
        for i in range(rows):
            for v in range(vectors):
                sums[i * vectors + v] = load(c + i * s.c_row + v * lanes(c))
    add_tile(&sums[0], rows, vectors, a, s.a_row, s.a_step, b, s.b_step, depth)
    for i in range(rows):
        for v in range(vectors):
            store(c + i * s.c_row + v * lanes(c), sums[i * vectors + v])


cdef inline inlined _strip(
    int vectors, real* c, const real* a, const real* b, Strides s, intp m, intp depth,
    bint accumulate,
) noexcept nogil:
    """All m rows of a strip of C that is `vectors` wide."""
    cdef int tall = 8 if vectors == 1 else TILE_ROWS  # 8 sums hide the latency of muladd
    cdef intp i = 0
    while m - i >= tall:
        _one_tile(tall, vectors, c + i * s.c_row, a + i * s.a_row, b, s, depth, accumulate)
        i += tall
    if m - i >= 4:
        _one_tile(4, vectors, c + i * s.c_row, a + i * s.a_row, b, s, depth, accumulate)
        i += 4
    if m - i >= 2:
        _one_tile(2, vectors, c + i * s.c_row, a + i * s.a_row, b, s, depth, accumulate)
        i += 2
    if m - i:
        _one_tile(1, vectors, c + i * s.c_row, a + i * s.a_row, b, s, depth, accumulate)


cdef void multiply(
    real* c, intp c_row, const real* a, intp a_row, intp a_step, const real* b, intp b_step,
    intp m, intp n, intp depth, bint accumulate,
) noexcept nogil:
    cdef Strides s = Strides(c_row, a_row, a_step, b_step)
    cdef intp vectors, remaining = ceil_div(n, lanes(c))
    while remaining:
        # Even strips: 5 vectors go as 3 + 2, since a strip of 1 loads more than it multiplies.
        vectors = ceil_div(remaining, ceil_div(remaining, TILE_VECTORS))
        if TILE_VECTORS >= 4 and vectors == 4:
            _strip(4, c, a, b, s, m, depth, accumulate)
        elif TILE_VECTORS >= 3 and vectors == 3:
            _strip(3, c, a, b, s, m, depth, accumulate)
        elif vectors == 2:
            _strip(2, c, a, b, s, m, depth, accumulate)
        else:
            _strip(1, c, a, b, s, m, depth, accumulate)
        b += vectors * lanes(c)
        c += vectors * lanes(c)
        remaining -= vectors
