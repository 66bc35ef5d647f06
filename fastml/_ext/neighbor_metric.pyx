"""The exact distances that every neighbour search ranks by.

A distance is a sum over the columns, in order, in float64. Each lane holds one row, so the bits
depend on neither the route, the storage nor the vector width.
"""

import numpy as np

from libc.math cimport INFINITY, fabs, pow, sqrt

from .matrix cimport as_matrix, as_values, load_panel, stored_value, values_per_row
from .shortlist cimport NO_ROW, offer
from .simd cimport (
    VECTOR_REGISTERS, ceil_div, count_bits, count_from, lane_min, lanes_at_most, lanes_equal, load,
    load_wide, load_wide_first, lowest_bit, prefetch, store, store_first, stored, transpose,
)
from .threads cimport Job

cdef enum:
    TILE_QUERIES = VECTOR_REGISTERS // 8
    MAX_WHOLE_P = 32  # beyond this, exp and log are cheaper than repeated products
    FEW_HITS = 4  # cheaper to offer one by one than to sort out in vectors
    ROWS_PER_TASK = 512
    BYTES_AHEAD = 512

# Outside this range a sum of powers may have underflowed or overflowed.
cdef double SMALLEST_SUM = 1e-280, LARGEST_SUM = 1e280
cdef double SLACK = 1 + 1e-9  # covers the rounding of a sum, its root and a power


cdef Metric as_metric(object norm, intp n_rows, intp n_cols) except *:
    cdef double p = norm.p
    cdef Metric metric = Metric(
        {0: HAMMING, 1: MANHATTAN, 2: EUCLIDEAN, INFINITY: CHEBYSHEV}.get(p, MINKOWSKI), p,
        <int>p if p <= MAX_WHOLE_P and p == <int>p else 0, n_cols, norm.rooted,
        as_values(norm.weights, n_cols), as_values(norm.squares, n_rows),
    )
    if metric.weights:
        metric.kind = MINKOWSKI
    elif metric.squares:
        metric.kind = COSINE
    return metric


cdef double bound_for(const Metric* metric, double distance) noexcept nogil:
    if metric.kind == EUCLIDEAN:
        return max((distance * distance if metric.rooted else distance) * SLACK, SMALLEST_SUM)
    if metric.kind == HAMMING:
        return distance * metric.n_cols * SLACK
    if metric.kind != MINKOWSKI:
        return distance * SLACK
    cdef double bound = pow(distance * SLACK, metric.p)
    return INFINITY if bound > LARGEST_SUM else max(bound, SMALLEST_SUM)


cdef double _rescaled_distance(
    const Metric* metric, const double* query, const stored* row, const Panel* panel
) noexcept nogil:
    """A Minkowski distance whose powers do not fit in a double."""
    cdef double gap, largest = 0, total = 0, p = metric.p
    cdef intp j
    for j in range(panel.n_cols):
        gap = fabs(query[j] - row[j * panel.stride])
        if gap and metric.weights:
            gap *= pow(metric.weights[j], 1 / p)
        if gap > largest:
            total, largest = 1 + total * pow(largest / gap, p), gap
        elif 0 < gap < INFINITY:
            total += pow(gap / largest, p)
    return largest * pow(total, 1 / p) if largest else 0


cdef inline void _admit_each(
    const Metric* metric, const Panel* panel, const stored* x, intp start, Query* query,
    const double* sums, unsigned hits,
) noexcept nogil:
    cdef double distance
    cdef int i
    while hits:
        i = lowest_bit(hits)
        hits &= hits - 1
        distance = sums[i]
        if distance > query.bound:
            continue
        if metric.kind == HAMMING:
            distance /= metric.n_cols
        elif metric.rooted and metric.kind in (EUCLIDEAN, MINKOWSKI):
            if not SMALLEST_SUM <= distance <= LARGEST_SUM:
                distance = _rescaled_distance(metric, query.values, x + i, panel)
            elif metric.kind == EUCLIDEAN:
                distance = sqrt(distance)
            else:
                distance = pow(distance, 1 / metric.p)
        if offer(&query.found, distance, panel.rows[start + i]):
            query.bound = bound_for(metric, query.found.last.distance)


cdef unsigned _losing_ties(
    const Metric* metric, const Panel* panel, intp start, const Query* query, const double* sums
) noexcept nogil:
    """The rows that only tie with the last on the list, if they all come after it."""
    cdef Vec[double] distances, last = splat(query.found.last.distance)
    cdef unsigned ties = 0
    cdef int first = NO_ROW
    cdef intp i
    for i in range(start, min(start + STRIP, panel.count)):
        first = min(first, panel.rows[i])
    if first < query.found.last.row or metric.kind == MINKOWSKI:
        return 0
    for i from 0 <= i < STRIP by DOUBLE_LANES:
        distances = load(sums + i)
        if metric.kind == HAMMING:
            distances = distances / splat(metric.n_cols)
        elif metric.kind == EUCLIDEAN and metric.rooted:
            if not SMALLEST_SUM < query.bound <= LARGEST_SUM:
                return 0
            distances = vsqrt(distances)
        ties |= lanes_equal(distances, last) << i
    return ties


cdef void _admit(
    const Metric* metric, const Panel* panel, const stored* x, intp start, Query* query,
    const double* sums, unsigned hits,
) noexcept nogil:
    """Where more rows pass than can stay, the nearest go first and shut the others out."""
    if count_bits(hits) > FEW_HITS and query.found.last.row != NO_ROW:
        hits &= ~_losing_ties(metric, panel, start, query, sums)
    if not 0 < query.found.k < count_bits(hits):
        _admit_each(metric, panel, x, start, query, sums, hits)
        return
    cdef Vec[double] left[STRIP_VECTORS]
    cdef Vec[double] least, far = splat(<double>INFINITY)
    cdef Vec[double] count = splat(<double>(panel.count - start))
    cdef unsigned equal = 1
    cdef int v
    for v in range(STRIP_VECTORS):
        left[v] = where_less(
            count_from(<double>(v * DOUBLE_LANES)), count, load(sums + v * DOUBLE_LANES), far
        )
    while equal:
        least = far
        for v in range(STRIP_VECTORS):
            least = vmin(left[v], least)
        if lane_min(least) > query.bound:
            return
        least, equal = splat(lane_min(least)), 0
        for v in range(STRIP_VECTORS):
            equal |= (lanes_equal(left[v], least) << v * DOUBLE_LANES) & hits
            left[v] = where_equal(left[v], least, far, left[v])
        hits &= ~equal
        _admit_each(metric, panel, x, start, query, sums, equal)


cdef inline inlined _measure_tile(
    Kind kind, int height, int vectors, const Metric* metric, const Panel* panel, const stored* x,
    intp start, Query* queries, const double* squares,
) noexcept nogil:
    cdef Vec[double] totals[TILE_QUERIES * STRIP_VECTORS]
    cdef Vec[double] value, column, weight = splat(1.0)
    cdef double sums[TILE_QUERIES * STRIP]
    cdef unsigned hits[TILE_QUERIES]
    cdef unsigned present = (1ULL << min(<intp>STRIP, panel.count - start)) - 1
    cdef intp j, stride = panel.stride
    cdef int i, v
    for i in range(height * vectors):
        totals[i] = splat(0.0)
    for j in range(panel.n_cols):
        if kind == MINKOWSKI and metric.weights:
            weight = splat(metric.weights[j])
        for i in range(height):
            value = splat(queries[i].values[j])
            for v in range(vectors):
                column = load_wide(x + j * stride + v * DOUBLE_LANES)
                if kind == COSINE:
                    totals[i * vectors + v] = totals[i * vectors + v] + value * column
                else:
                    add_term(kind, metric, value - column, weight, &totals[i * vectors + v])
    for i in range(height):
        hits[i] = 0
        for v in range(vectors):
            value = totals[i * vectors + v]
            if kind == COSINE:
                value = cosine_distance(value, queries[i].square, load(squares + v * DOUBLE_LANES))
            store(&sums[i * STRIP + v * DOUBLE_LANES], value)
            hits[i] |= lanes_at_most(value, splat(queries[i].bound)) << v * DOUBLE_LANES
    for i in range(height):
        if hits[i] & present:
            _admit(metric, panel, x, start, queries + i, &sums[i * STRIP], hits[i] & present)


cdef inline inlined _measure_as(
    Kind kind, const Metric* metric, const Panel* panel, const stored* x, Query* queries,
    intp n_queries,
) noexcept nogil:
    cdef double squares[STRIP]
    cdef intp i, start
    for start from 0 <= start < panel.count by STRIP:
        if kind == COSINE:
            for i in range(STRIP):
                squares[i] = metric.squares[panel.rows[min(start + i, panel.count - 1)]]
        i = 0
        if stored is double and kind != MINKOWSKI:  # float32 panels are leaves: one query
            while i + TILE_QUERIES <= n_queries:
                _measure_tile(
                    kind, TILE_QUERIES, STRIP_VECTORS, metric, panel, x + start, start, queries + i,
                    squares,
                )
                i += TILE_QUERIES
        for i in range(i, n_queries):
            if panel.count - start > STRIP // 2:
                _measure_tile(
                    kind, 1, STRIP_VECTORS, metric, panel, x + start, start, queries + i, squares
                )
            else:
                _measure_tile(
                    kind, 1, STRIP_VECTORS // 2, metric, panel, x + start, start, queries + i,
                    squares,
                )


cdef void _measure(
    const Metric* metric, const Panel* panel, const stored* x, Query* queries, intp n_queries
) noexcept nogil:
    if metric.kind == EUCLIDEAN:
        _measure_as(EUCLIDEAN, metric, panel, x, queries, n_queries)
    elif metric.kind == MANHATTAN:
        _measure_as(MANHATTAN, metric, panel, x, queries, n_queries)
    elif metric.kind == CHEBYSHEV:
        _measure_as(CHEBYSHEV, metric, panel, x, queries, n_queries)
    elif metric.kind == MINKOWSKI:
        _measure_as(MINKOWSKI, metric, panel, x, queries, n_queries)
    elif metric.kind == HAMMING:
        _measure_as(HAMMING, metric, panel, x, queries, n_queries)
    else:
        _measure_as(COSINE, metric, panel, x, queries, n_queries)


cdef void measure(
    const Metric* metric, const Panel* panel, Query* queries, intp n_queries
) noexcept nogil:
    cdef intp i
    for i in range(n_queries):
        queries[i].n_measured += panel.count
    if panel.single:
        _measure(metric, panel, <const float*>panel.values, queries, n_queries)
    else:
        _measure(metric, panel, <const double*>panel.values, queries, n_queries)


cdef inline inlined _add_square(
    Kind kind, const stored** rows, const double* query, intp j, int n_values, Vec[double]* total
) noexcept nogil:
    """Terms are found along each row, and turned so that each lane adds its own in order."""
    cdef Vec[double] terms[DOUBLE_LANES]
    cdef Vec[double] x, value = load(query + j)
    cdef int i
    for i in range(DOUBLE_LANES):
        if n_values == DOUBLE_LANES:
            prefetch(<const char*>(rows[i] + j) + BYTES_AHEAD)
            x = load_wide(rows[i] + j)
        else:
            x = load_wide_first(rows[i] + j, n_values)
        terms[i] = value * x if kind == COSINE else (value - x) * (value - x)
    transpose(&terms[0])
    for i in range(DOUBLE_LANES):
        total[0] = total[0] + terms[i]


cdef inline inlined _measure_vector(
    Kind kind, const Metric* metric, const Matrix* X, const stored* x, const int* picks, int count,
    Query* query,
) noexcept nogil:
    cdef const stored* rows[DOUBLE_LANES]
    cdef double sums[DOUBLE_LANES]
    cdef Vec[double] total = splat(0.0)
    cdef intp i, j, whole = X.n_cols - X.n_cols % DOUBLE_LANES
    for i in range(DOUBLE_LANES):
        j = picks[min(i, count - 1)]
        rows[i], sums[i] = x + j * X.row_stride, metric.squares[j] if kind == COSINE else 0
    for j from 0 <= j < whole by DOUBLE_LANES:
        _add_square(kind, &rows[0], query.values, j, DOUBLE_LANES, &total)
    if whole < X.n_cols:
        _add_square(kind, &rows[0], query.values, whole, X.n_cols - whole, &total)
    if kind == COSINE:
        total = cosine_distance(total, query.square, load(&sums[0]))
    store(&sums[0], total)
    cdef Panel row = Panel(NULL, X.single, 1, X.n_cols, picks, count)
    for i in range(count):
        _admit_each(metric, &row, rows[i], i, query, &sums[i], 1)


cdef void _measure_in_place(
    const Metric* metric, const Matrix* X, const stored* x, const int* rows, intp count,
    Query* query,
) noexcept nogil:
    cdef intp first
    cdef int n
    for first from 0 <= first < count by DOUBLE_LANES:
        n = min(count - first, <intp>DOUBLE_LANES)
        if metric.kind == COSINE:
            _measure_vector(COSINE, metric, X, x, rows + first, n, query)
        else:
            _measure_vector(EUCLIDEAN, metric, X, x, rows + first, n, query)


cdef void measure_in_place(
    const Metric* metric, const Matrix* X, const int* rows, intp count, Query* query
) noexcept nogil:
    query.n_measured += count
    if X.single:
        _measure_in_place(metric, X, <const float*>X.data, rows, count, query)
    else:
        _measure_in_place(metric, X, <const double*>X.data, rows, count, query)


cdef class _RowSizes(Job):
    cdef Matrix X
    cdef bint squared
    cdef double* sizes

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, j, count, start = index * ROWS_PER_TASK
        cdef intp stop = min(self.X.n_rows, start + ROWS_PER_TASK)
        cdef double value, total
        cdef Vec[double] totals, column
        if self.X.sparse:
            for i in range(start, stop):
                total = 0
                for j in range(self.X.indptr[i], self.X.indptr[i + 1]):
                    value = stored_value(&self.X, j)
                    total += value * value if self.squared else fabs(value)
                self.sizes[i] = total
            return
        for i from start <= i < stop by DOUBLE_LANES:
            count = min(<intp>DOUBLE_LANES, stop - i)
            load_panel(&self.X, NULL, i, count, NULL, NULL, <double*>scratch, DOUBLE_LANES)
            totals = splat(0.0)
            for j in range(self.X.n_cols):
                column = load(<double*>scratch + j * DOUBLE_LANES)
                totals = totals + (column * column if self.squared else vabs(column))
            store_first(self.sizes + i, totals, count)


def row_sizes(X, bint squared):
    """Each row's sum of squares, or of absolute values, added up as distances are."""
    cdef _RowSizes job = _RowSizes.__new__(_RowSizes)
    job.X, job.squared = as_matrix(X), squared
    cdef intp n = job.X.n_rows
    cdef double[::1] view
    view = sizes = np.empty(n)
    job.sizes = &view[0]
    job.run(
        ceil_div(n, ROWS_PER_TASK), n * values_per_row(&job.X),
        0 if job.X.sparse else 8 * DOUBLE_LANES * job.X.n_cols,
    )
    return sizes
