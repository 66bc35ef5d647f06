from .simd cimport intp
from .threads cimport Job


# A matrix packed for products with a few rows.
cdef class Strips(Job):
    cdef double[:, :, ::1] strips
    cdef intp[:, ::1] spans  # of each strip's rows that are not zero: half of them, in a triangle
    cdef intp depth, width, n_rows, stride
    cdef const double* left
    cdef const double* right
    cdef double* out

    # out = left @ matrix. Both have `n_rows` rows, `stride` apart.
    cdef int premultiply(self, const double* left, double* out) except -1
    # The squared length of each column of matrix - left.T @ right. Only strips in which `out`
    # holds something below SMALL_RESIDUAL are summed.
    cdef int misfit(self, const double* left, const double* right, double* out) except -1
    cdef int _run_strips(self, intp scratch_bytes) except -1
    cdef intp strip_width(self, intp index) noexcept nogil
    cdef void _add_misfit(self, intp index, double* fitted) noexcept nogil


cdef class Subspace:
    cdef intp k, n_features
    cdef double last_gain  # in the sum of the eigenvalues
    # A line is a vector of length m, then its product with the root. Both parts are padded with
    # zeros to whole vectors, which puts the second at `split`.
    cdef intp split, padded, length
    cdef double[:, ::1] lines, saved
    cdef double[:, ::1] moves, trials  # each line's last direction, and its next
    cdef double[:, ::1] projected, turn  # (k, k)
    cdef double[::1] values
    cdef const double* precisions
    cdef Strips root, transposed
    cdef object solve

    # Improve `lines` and `values` until a step gains at most `tolerance`.
    cdef int follow(self, const double* precisions, double tolerance) except -1
    # What the lines leave unexplained of each column, whose length must be 1.
    cdef int residuals(self, double* out) except -1
    cdef void save(self) noexcept
    cdef void restore(self) noexcept

    cdef int _adopt(self, vectors) except -1
    cdef int _align(self, double tolerance) except -1
    cdef void _turn(self, double* lines) noexcept
    cdef const double* _weigh(self, intp i) noexcept
    cdef int _step(self) except -1
    cdef double _improve(self, intp i) noexcept
    cdef double _energy(self, const double* a, const double* b) noexcept
    cdef void _project_out(self, double* line, intp count) noexcept
