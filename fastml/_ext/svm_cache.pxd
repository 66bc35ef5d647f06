from .simd cimport intp
from .svm_gram cimport Gram, Product
from .threads cimport Job

cdef enum Chore:
    TOUCH
    GATHER
    COMBINE


cdef class RowCache(Job):
    cdef Gram gram
    cdef object memory
    cdef char* values
    cdef intp n_bytes
    cdef intp touched_bytes
    cdef intp line_bytes
    cdef intp length
    cdef intp capacity
    cdef intp n_used
    cdef intp hand
    cdef intp clock
    cdef intp[::1] slot_of
    cdef intp[::1] owner
    cdef intp[::1] last_use
    cdef intp[::1] missing
    cdef intp[::1] missing_lines
    cdef bint single
    # The call in progress.
    cdef Chore chore
    cdef const intp* positions
    cdef char** lines
    cdef intp count
    cdef Product product

    cdef void clear(self, intp length) noexcept nogil
    cdef bint has_room(self, intp count) noexcept nogil
    cdef bint fits_whole_in_float64(self) noexcept nogil
    cdef char* find(self, intp position) noexcept nogil
    cdef void fetch(
        self, const intp* rows, const intp* positions, intp m, char** lines
    ) noexcept nogil
    cdef void fetch_all(self, const intp* rows) noexcept nogil
    cdef void touch(self) noexcept nogil
    cdef void read_block(self, const intp* positions, intp m, char** lines) noexcept nogil
    cdef void multiply(self, char** lines, intp m, Product product) noexcept nogil
    cdef void multiply_all(self, Product product) noexcept nogil
    cdef void keep(self, const intp* kept, intp length) noexcept nogil


# The product of m lines in float64, for j from `start` up to `stop`, rounded up to whole vectors.
cdef void combine(
    char** lines, intp m, intp start, intp stop, bint single, Product product
) noexcept nogil
