from .distance cimport squared_distance
from .matrix cimport Matrix, load_rows
from .simd cimport intp
from .threads cimport Job


cdef class CenterJob(Job):
    cdef Matrix X
    cdef const double* centers  # (k, d)
    cdef intp k, d
    cdef intp stride  # d, rounded up to whole vectors of either type
    cdef double* norms  # the centres' squared lengths, where X is sparse
    cdef bint overflowed  # a task met a distance that is not finite
    cdef object X_object, centers_object
    cdef list _owned

    cdef int bind(self, object X, intp k) except -1
    # Keeps a reference, so the caller must not write to the array afterwards.
    cdef int set_centers(self, object centers) except -1
    # Aligned zeros that live as long as the job.
    cdef void* reserve(self, intp n_bytes) except NULL
    cdef int require_finite_distances(self) except -1
    cdef double sparse_distance(self, intp i, intp j) noexcept nogil


# Pointers into arrays that the caller keeps alive. data_of checks only that they are contiguous.
cdef void* data_of(object array) except? NULL
cdef const int* as_labels(object labels, intp n_rows, intp k) except? NULL
cdef const double* as_weights(object weight, intp n_rows) except? NULL  # NULL for None


cdef inline intp batch_rows(CenterJob job) noexcept nogil:
    """How many float64 rows to read at a time, so that they stay in L1 where they can."""
    return max(<intp>8, min(<intp>64, 2048 // job.stride // 8 * 8))


cdef inline intp batch_bytes(CenterJob job, intp count) noexcept nogil:
    return 0 if job.X.sparse else min(count, job.X.n_rows) * job.stride * sizeof(double)


cdef inline void read_rows(
    CenterJob job, const intp* picks, intp start, intp count, double* out
) noexcept nogil:
    """Float64 copies of dense rows, `job.stride` apart. Sparse rows are read where they lie."""
    if not job.X.sparse:
        load_rows(&job.X, picks, start, count, NULL, NULL, out, job.stride)


cdef inline double exact_distance(CenterJob job, intp i, const double* row, intp j) noexcept nogil:
    """The squared distance from row i, which read_rows left at `row`, to centre j."""
    if job.X.sparse:
        return job.sparse_distance(i, j)
    return squared_distance(row, job.centers + j * job.d, job.d)
