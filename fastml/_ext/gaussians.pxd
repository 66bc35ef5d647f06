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
    cdef intp stride  # between lines of a panel, or of scores
    cdef double work_per_row
    cdef bint non_finite

    cdef int prepare(self, X, gaussians) except -1
    # The values of a float64 copy or view, which lives as long as the job.
    cdef const double* hold(self, values, tuple shape, str name) except NULL
    # scores[c * stride + i] becomes the log density of row start + i under Gaussian c, or
    # -inf where that overflows. `panels` has room for three panels; the first is left holding
    # the rows.
    cdef void score(self, intp start, intp count, double* panels, double* scores) noexcept nogil
