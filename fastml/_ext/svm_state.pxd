from .simd cimport intp
from .svm_cache cimport RowCache
from .svm_gram cimport Gram, Product
from .svm_selection cimport Slopes


cdef class Problems:
    cdef const intp[::1] rows, starts
    cdef const double[::1] target, lower, upper, magnitude
    cdef double epsilon, kernel_size, tol, max_effort
    cdef intp max_updates
    cdef bint shrinking, single, hard
    cdef readonly intp count, largest
    cdef readonly double[:, ::1] coef  # (classes - 1, rows)
    cdef readonly double[::1] intercept, objective, violation  # (pairs,)
    cdef readonly intp[::1] n_updates, status


cdef class State:
    cdef Problems problems
    cdef Gram gram
    cdef RowCache cache  # among the active rows; may be None
    cdef object memory
    cdef intp pair, first_class, second_class, n

    # For each row of the problem.
    cdef intp* rows
    cdef double* beta
    cdef double* target
    cdef double* lower
    cdef double* upper
    cdef double* magnitude
    cdef double* exposure  # Σ |change of βⱼ| magnitudeⱼ² K[i, j], while `has_relative_errors`
    cdef double* saved_beta  # as they were when all rows were last active
    cdef double* saved_gradient
    # For each active row, which is known by its position in these.
    cdef Slopes active
    cdef intp* members
    cdef intp* active_rows
    # Lists for the call at hand.
    cdef intp* sources
    cdef intp* targets
    cdef intp* picks
    cdef double* coef
    cdef double* sums
    cdef double* weights
    cdef double* sizes

    cdef double objective
    cdef double travel  # Σ |change of β| magnitude, since the gradient was last computed afresh
    cdef double squares  # Σ (β magnitude)²
    cdef double free_magnitude  # the largest among the free βs of the last move, or a typical one
    cdef double largest_target, least_magnitude, largest_magnitude
    cdef double work_while_shrunk

    cdef void start(self, intp pair) noexcept nogil
    cdef void add_class(self, intp label, double sign) noexcept nogil
    cdef double move(
        self, const intp* positions, const double* beta, intp count, char** block
    ) noexcept nogil
    cdef void update_gradient(self, intp m, intp count, char** block) noexcept nogil
    cdef Product product(self, double* sums, intp n) noexcept nogil
    cdef void add_exposure(self, const intp* members, intp n) noexcept nogil
    cdef double half_the_change(self, intp m) noexcept nogil
    cdef void set_offsets(self, intp position) noexcept nogil
    cdef void resize(self, intp size) noexcept nogil
    cdef void activate_all(self) noexcept nogil
    cdef intp shrink(self, double low, double high, intp* positions, intp count) noexcept nogil
    cdef bint has_shrunk_for_long(self) noexcept nogil
    cdef void unshrink(self) noexcept nogil
    cdef double noise(self) noexcept nogil
    cdef double violation(self) noexcept nogil
    cdef bint has_relative_errors(self) noexcept nogil
    cdef double error(self, intp i) noexcept nogil
    cdef double certain_violation(self) noexcept nogil
    cdef void recompute(self, intp n) noexcept nogil
    cdef void leave_float32(self) noexcept nogil
    cdef void store(self) noexcept nogil
