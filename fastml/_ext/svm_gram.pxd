from .matrix cimport Matrix
from .simd cimport intp
from .svm_kernel cimport Kernel, Panel
from .threads cimport Job


cdef class Gram(Job):
    cdef Job host  # whose task is calling
    cdef bint threaded
    cdef bint single  # the type that kernel values are computed and stored in
    cdef object error  # what went wrong, for the host to raise
    cdef intp n_rows
    cdef double cost  # this and `rounding` are as in Kernel
    cdef double rounding
    cdef bint prefers_single
    cdef bint is_linear

    # out[i][j] = K[rows[i], columns[j]]; each line is then filled with zeros up to PADDING.
    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil
    # out[j] += Σᵢ coef[i] K[rows[i], columns[j]]
    cdef void accumulate(
        self, const intp* rows, const double* coef, intp m, const intp* columns, intp n, double* out
    ) noexcept nogil
    # After this turns true, results are unfinished.
    cdef bint stopped(self) noexcept nogil


cdef class RowCache:
    cdef object memory
    cdef char* values
    cdef intp n_bytes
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

    cdef void clear(self, intp length, bint single) noexcept nogil
    cdef bint has_room(self, intp count) noexcept nogil
    cdef char* find(self, intp position) noexcept nogil
    cdef void fetch(
        self, Gram gram, const intp* rows, const intp* positions, intp m, char** lines
    ) noexcept nogil
    cdef void keep(self, const intp* kept, intp length) noexcept nogil


# out[j] += Σᵢ coef[i] lines[i][j] in float64, for j below n rounded up to whole vectors.
cdef void combine(
    char** lines, const double* coef, intp m, intp n, bint single, double* out
) noexcept nogil

# to[j] = line[picks[j]], then zeros up to PADDING. With ascending picks, `to` may precede line.
cdef void gather(const char* line, const intp* picks, intp n, bint single, char* to) noexcept nogil
