from .matrix cimport Matrix
from .simd cimport intp


# X with the targets as further columns. Pointers are NULL for what is absent.
cdef struct Source:
    Matrix X
    const double* targets
    const double* weights
    const int* labels
    const intp* picks
    const double* shift  # (classes, padded)
    intp width
    intp padded
    intp n_classes


cdef class Table:
    cdef Source source
    cdef const double[:, ::1] targets
    cdef const double[::1] weights
    cdef const int[::1] labels
    cdef object X
    cdef readonly intp n_columns
    cdef readonly bint is_sparse, is_fortran


# Point source.shift at a padded copy of `shift`, which is returned and must be kept alive.
cdef object set_shift(Source* source, object shift)
# The sum over the first axis, in order.
cdef object add_parts(object parts)


cdef inline intp label_of(const Source* source, intp row) noexcept nogil:
    return source.labels[row] if source.labels else 0


cdef inline double weight_of(const Source* source, intp row) noexcept nogil:
    return source.weights[row] if source.weights else 1


cdef inline double target_of(const Source* source, intp row, intp column) noexcept nogil:
    cdef intp d = source.X.n_cols
    return source.targets[row * (source.width - d) + column - d]
