from .simd cimport VECTOR_REGISTERS, Vec, inlined, intp, lanes, load, muladd, real, splat

cdef enum:
    # Sums, one row of B and a broadcast must fit in the registers: 6 x 2 of 16, 6 x 4 of 32.
    TILE_ROWS = 6
    TILE_VECTORS = VECTOR_REGISTERS // 8
    MAX_TILE_VECTORS = 4
    # Values of depth that keep a tile's slice of B (at most 256 bytes wide) within L1.
    TILE_DEPTH = 128


cdef inline inlined clear_tile(Vec[real]* sums, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        sums[i] = splat(<real>0)


cdef inline inlined add_tile(
    Vec[real]* sums, int rows, int vectors,
    const real* a, intp a_row, intp a_step, const real* b, intp b_step, intp depth,
) noexcept nogil:
    """The micro-kernel: sums[i * vectors + v] += A[i, :] @ B[:, vector v].

    A[i, k] is a[i * a_row + k * a_step], and row k of B starts at b + k * b_step. With
    constant `rows` and `vectors`, and `sums` a local array, the sums stay in registers.
    Every sum runs in order of k, so its bits do not depend on the tile's shape.
    """
    cdef Vec[real] b_row[MAX_TILE_VECTORS]
    cdef Vec[real] factor
    cdef intp k
    cdef int i, v
    for k in range(depth):
        for v in range(vectors):
            b_row[v] = load(b + k * b_step + v * lanes(b))
        for i in range(rows):
            factor = splat(a[i * a_row + k * a_step])
            for v in range(vectors):
                sums[i * vectors + v] = muladd(factor, b_row[v], sums[i * vectors + v])


# C[m, n] = A[m, depth] @ B[depth, n], or += where `accumulate`, on one thread, for operands in
# cache. A and B are laid out as for add_tile; rows of B and C are padded to whole vectors.
cdef void multiply(
    real* c, intp c_row, const real* a, intp a_row, intp a_step, const real* b, intp b_step,
    intp m, intp n, intp depth, bint accumulate,
) noexcept nogil
