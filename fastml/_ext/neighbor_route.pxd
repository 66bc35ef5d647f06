from .matrix cimport Matrix
from .neighbor_metric cimport Metric, Query
from .simd cimport intp
from .threads cimport Job


# How a route wants its queries served.
cdef struct Plan:
    intp batch_size  # the most queries that gain from going together
    bint divisible  # threads may share out the rows, where queries are few
    bint dense_queries  # it reads Query.values, not Batch.Q
    double work  # for each query, in the units of Job.run
    intp scratch_bytes
    intp scratch_per_query


cdef struct Batch:
    Query* queries
    intp count
    const Matrix* Q
    intp start  # in Q, unless the route reorders its queries
    intp part  # which share of the rows to search
    intp n_parts


cdef class Route:
    cdef object arrays  # whatever the pointers point into
    cdef Matrix X
    cdef Metric metric

    # Override these two. k is 0 in a search by radius.
    cdef Plan plan(self, const Matrix* Q, intp k) except *
    # Offer each query at least the rows that belong in its shortlist.
    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil
    # The order in which to take the queries, as an intp array; None for their own.
    cdef object reorder(self, object Q)
