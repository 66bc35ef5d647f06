from .simd cimport VECTOR_BYTES, intp, real
from .threads cimport Job

cdef enum:
    PANEL_BYTES = 3 * VECTOR_BYTES  # the width of a register tile
    SLICE_DEPTH = 128  # rows of a panel that stay in L1 while the other operand streams past
    BLOCK_WIDTH = 192  # whole panels on every variant; a block of sums and its operand fit in L2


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


# A Gram matrix too large for each thread to have its own. Threads pack a chunk of rows together,
# then share out the blocks of the matrix.
cdef class SharedGram(Job):
    cdef double* gram
    cdef char* chunk
    cdef intp width, stride, depth, start, count
    cdef bint single, packing

    # Override: pack `n_columns` from `first` on, of rows start to start + count, at `panels`.
    cdef void pack(self, intp first, intp n_columns, char* panels, char* scratch) noexcept nogil
    # Add the products of `n_rows` rows to the lower triangle of `gram`, from `padded_square`.
    cdef int accumulate(self, double[:, ::1] gram, intp n_rows, intp scratch_bytes) except -1
