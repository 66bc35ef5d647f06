from .simd cimport VECTOR_BYTES, intp, real
from .threads cimport Job

cdef enum:
    PANEL_BYTES = 3 * VECTOR_BYTES  # the width of a register tile
    SLICE_DEPTH = 128  # rows of a panel that stay in L1 while the other operand streams past
    STRIP_WIDTH = 192  # whole panels on every variant; a packed strip stays in L2
    MAX_PARTS = 2  # of the rows, in a BlockedGram


# gram[i * gram_stride + j] += sum of a[k * stride + i] * b[k * stride + j] over k < count, for
# j <= i < width, on one thread. Rows of a, b and gram are padded to whole vectors of `real`.
# Entries above the diagonal are spoilt.
cdef void add_gram(
    double* gram, intp gram_stride, const real* a, const real* b, intp stride, intp width,
    intp count,
) noexcept nogil


# Memory to prefetch, a little before each tile, so that fetching overlaps with arithmetic.
cdef struct Upcoming:
    const char* start
    intp n_bytes


# add_gram of a packed chunk with itself. The chunk has room for `depth` rows.
cdef void add_packed_gram(
    double* gram, intp gram_stride, const real* chunk, intp depth, intp width, intp count,
    Upcoming upcoming,
) noexcept nogil


cdef inline intp panel_width(const real* chunk) noexcept nogil:
    """A packed chunk has shape (panels, depth, panel_width), so that tiles read it in order."""
    return PANEL_BYTES // sizeof(real)


# Some columns of some rows, to be packed at `panels`. Across a job, each value is in exactly one
# piece that is the `first_sight` of it.
cdef struct Piece:
    intp part
    intp start
    intp count
    intp first
    intp n_columns
    char* panels
    bint first_sight


# A Gram matrix larger than L2, cut into blocks. Each task packs its own operands: to share them
# would save less than moving them between the cores' caches costs.
cdef class BlockedGram(Job):
    cdef double* grams[MAX_PARTS]
    cdef intp width, stride, n_rows, n_parts, side, depth
    cdef bint single

    # Override. A piece has STRIP_WIDTH columns at most.
    cdef void pack(self, Piece piece, char* scratch) noexcept nogil
    # Add the products of `n_rows` rows to the lower triangle of one of the `padded_squares`.
    cdef int accumulate(self, double[:, ::1] gram, intp n_rows, intp scratch_bytes) except -1
