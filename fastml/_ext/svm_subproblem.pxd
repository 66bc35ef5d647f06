from libc.math cimport INFINITY

from .simd cimport intp
from .svm_gram cimport Gram


# Minimise ½ βᵀKβ - tᵀβ + ε‖β‖₁ over a few of the βs, keeping their bounds and their sum.
# Arrays have room for `size` rounded up to PADDING.
cdef struct Subproblem:
    intp size
    bint single
    char** kernel  # rows of K, in float32 where `single`
    double epsilon
    double kernel_size  # a typical diagonal entry
    double* beta
    double* lower
    double* upper
    double* gradient  # Kβ - t on entry; overwritten
    char* work  # WORK_ARRAYS arrays of doubles
    double* factor  # (size, padded size), for pivoting

cdef enum:
    WORK_ARRAYS = 8

cdef struct Outcome:
    intp n_updates
    double effort  # in updates of a pair
    bint solved


# The objective's slope is gradient + rise as β goes up, and gradient + fall as it goes down.
# β is optimal where no rising slope lies below a falling one.

cdef inline double rise_offset(double beta, double upper, double epsilon) noexcept nogil:
    return INFINITY if beta >= upper else (epsilon if beta >= 0 else -epsilon)


cdef inline double fall_offset(double beta, double lower, double epsilon) noexcept nogil:
    return -INFINITY if beta <= lower else (epsilon if beta > 0 else -epsilon)


# Each stops once the slopes overlap by at most `tol`, at `limit` updates, or with `gram`.
cdef Outcome update_pairs(Subproblem* problem, double tol, intp limit, Gram gram) noexcept nogil
cdef Outcome pivot(Subproblem* problem, double tol, intp limit, Gram gram) noexcept nogil
