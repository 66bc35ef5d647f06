from .matrix cimport Matrix
from .simd cimport intp
from .threads cimport Job

cdef enum Form:
    SPHERICAL
    DIAGONAL
    TIED
    FULL


# A job that scores blocks of rows under k Gaussians.
cdef class DensityJob(Job):
    cdef Matrix X
    cdef Form form
    cdef intp k
    cdef const double* means
    cdef const double* whiteners
    cdef const double* offsets
    cdef const double* origin  # tied only; the means are then whitened, and relative to it
    cdef list _arrays
    cdef intp height  # rows in a block
    cdef intp stride  # between lines of a panel
    cdef intp score_stride  # between lines of scores; `prepare` makes it the same
    cdef intp width  # of a row, in whole vectors
    cdef bint along_rows  # whether `score` does without a panel
    cdef double work_per_row
    cdef bint non_finite  # whether X may be so

    cdef int prepare(self, X, gaussians) except -1
    # The values of a float64 copy or view, which lives as long as the job.
    cdef const double* hold(self, values, tuple shape, str name) except NULL
    # scores[c * score_stride + i] becomes the log density of row start + i under Gaussian c, or
    # -inf where that overflows. `panels` has room for three panels; unless `along_rows`, the
    # first is left holding the rows.
    cdef void score(self, intp start, intp count, double* panels, double* scores) noexcept nogil
    # rows[i] becomes `width` values that begin with row start + i: in X where it is stored so,
    # and otherwise in `copy`. The last pointer is repeated up to whole vectors of rows.
    cdef void point_at_rows(
        self, intp start, intp count, double* copy, const double** rows
    ) noexcept nogil
