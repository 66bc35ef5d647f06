from libc.math cimport sqrt

from .matrix cimport Matrix
from .shortlist cimport Shortlist
from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, splat, vabs, vexp, vlog, vmax, vmin, vsqrt, where_equal,
    where_less,
)

cdef enum Kind:
    EUCLIDEAN
    MANHATTAN
    CHEBYSHEV
    MINKOWSKI  # any other power, or any weights
    HAMMING
    COSINE

cdef enum:
    STRIP_VECTORS = 4
    STRIP = STRIP_VECTORS * DOUBLE_LANES  # rows measured at once


cdef struct Metric:
    Kind kind
    double p
    int whole_p  # p where it is a small integer, else 0
    double n_cols
    bint rooted  # false for the squared Euclidean distance
    const double* weights  # of the columns, or NULL
    const double* squares  # cosine only: each row's sum of squares, infinite for a zero row


cdef struct Query:
    Shortlist found
    const double* values
    double square  # as Metric.squares
    double bound  # no row whose sum of terms exceeds this can enter `found`
    intp n_measured


# Rows side by side: column j of rows[i] is values[j * stride + i]. STRIP more values must be
# readable after the last.
cdef struct Panel:
    const char* values
    bint single
    intp stride
    intp n_cols
    const int* rows
    intp count


cdef Metric as_metric(object norm, intp n_rows, intp n_cols) except *

# Offer each row of the panel to each query, at its exact distance.
cdef void measure(
    const Metric* metric, const Panel* panel, Query* queries, intp n_queries
) noexcept nogil

# The same for a few rows where they lie in X, which is dense with adjacent columns. Euclidean and
# cosine only. The query's values are padded with zeros to whole vectors.
cdef void measure_in_place(
    const Metric* metric, const Matrix* X, const int* rows, intp count, Query* query
) noexcept nogil

# An upper bound on the sum of terms of any row that is within this distance.
cdef double bound_for(const Metric* metric, double distance) noexcept nogil


cdef inline inlined add_term(
    Kind kind, const Metric* metric, Vec[double] gap, Vec[double] weight, Vec[double]* total
) noexcept nogil:
    """Add one column's share of a distance. Nothing is fused, so all CPUs agree."""
    if kind == EUCLIDEAN:
        total[0] = total[0] + gap * gap
    elif kind == MANHATTAN:
        total[0] = total[0] + vabs(gap)
    elif kind == CHEBYSHEV:
        total[0] = vmax(total[0], vabs(gap))
    elif kind == HAMMING:
        total[0] = where_equal(gap, splat(0.0), total[0], total[0] + splat(1.0))
    else:
        gap = where_less(splat(0.0), weight, vabs(gap), splat(0.0))
        total[0] = total[0] + weight * _power(metric, gap)


cdef inline double length_of(const Metric* metric, double distance) noexcept nogil:
    """The norm of the difference of two rows at this distance; for the cosine, of unit rows."""
    if metric.kind == COSINE:
        return sqrt(2 * distance)
    return distance if metric.rooted else sqrt(distance)


cdef inline Vec[double] cosine_distance(
    Vec[double] products, double square, Vec[double] squares
) noexcept nogil:
    """Exactly 0 between equal rows, and exactly 1 where rows share no column or one is zero."""
    cdef Vec[double] distance = splat(1.0) - products / vsqrt(splat(square) * squares)
    return vmin(splat(2.0), vmax(splat(0.0), distance))


cdef inline Vec[double] _power(const Metric* metric, Vec[double] base) noexcept nogil:
    cdef Vec[double] result = base
    cdef int _
    if metric.whole_p:  # exact on small integers, so that their ties stay ties
        for _ in range(metric.whole_p - 1):
            result = result * base
        return result
    result = vexp(splat(metric.p) * vlog(base))
    result = where_less(base, splat(1e308), result, base)
    return where_less(splat(1e-307), base, result, splat(0.0))
