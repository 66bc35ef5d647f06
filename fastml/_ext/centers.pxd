from libc.stdint cimport uint64_t

from .distance cimport squared_distance
from .matrix cimport Matrix, load_rows, value_bytes
from .simd cimport inlined, intp, lowest_bit, prefetch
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
    # Aligned memory that lives as long as the job. Write to it before reading it, even zeros:
    # a fresh page that is read first faults twice, and stalls the other threads.
    cdef void* reserve(self, intp n_bytes) except NULL
    cdef void* reserve_zeros(self, intp n_bytes) except NULL
    cdef int require_finite_distances(self) except -1
    cdef double sparse_distance(self, intp i, intp j) noexcept nogil


# Pointers into arrays that the caller keeps alive. data_of checks only that they are contiguous.
cdef void* data_of(object array) except? NULL
cdef const int* as_labels(object labels, intp n_rows, intp k) except? NULL

# The sum of task(context, j) over k centres of d values, in order, on threads where they are large.
ctypedef double (*CenterTask)(void* context, intp j) noexcept nogil
cdef double sum_over_centers(CenterTask task, void* context, intp k, intp d) except? -1

cdef double squared_length(const double* a, intp d) noexcept nogil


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


cdef inline inlined prefetch_rows(CenterJob job, const intp* picks, intp count) noexcept nogil:
    """The first 512 bytes of each. The loaders look far enough ahead only on longer rows."""
    cdef intp i, offset, size = value_bytes(&job.X)
    cdef intp step = job.X.row_stride * size, last = min(job.d * size, <intp>512) - 1
    cdef const char* data = job.X.data
    if not job.X.sparse and job.X.col_stride == 1:
        for i in range(count):
            for offset from 0 <= offset < last by 64:
                prefetch(data + picks[i] * step + offset)
            prefetch(data + picks[i] * step + last)


cdef inline intp list_clear_bits(uint64_t mask, intp first, intp stop, intp* out) noexcept nogil:
    """Write first + i for each clear bit i, short of `stop`. Returns how many."""
    cdef intp count = 0
    mask = ~mask & (~(<uint64_t>0) >> max(<intp>0, first + 64 - stop))
    while mask:
        out[count] = first + lowest_bit(mask)
        count += 1
        mask &= mask - 1
    return count


cdef inline double exact_distance(CenterJob job, intp i, const double* row, intp j) noexcept nogil:
    """The squared distance from row i, which read_rows left at `row`, to centre j."""
    if job.X.sparse:
        return job.sparse_distance(i, j)
    return squared_distance(row, job.centers + j * job.d, job.d)
