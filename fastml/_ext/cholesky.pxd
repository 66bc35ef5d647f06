from .simd cimport intp


# Overwrite the upper triangle of a d × d matrix with U, where U'U is the matrix, on one thread.
# Rows are padded to whole vectors. What lies below the diagonal within a vector becomes zero.
# Returns whether every pivot was positive. Given the matrix's `diagonal`, a pivot must exceed half
# of `damping` times that, and is otherwise replaced by it; given NULL, the first failure ends it.
cdef bint factorise(
    double* upper, intp stride, intp d, const double* diagonal, double damping
) noexcept nogil
