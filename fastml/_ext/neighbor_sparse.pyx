"""Neighbours among sparse rows, through an inverted index.

Only the columns that two rows share make their distance differ from the sum of their sizes, and
the index lists exactly those. For the cosine that is the answer. Euclidean and Manhattan
distances found this way suffer cancellation, so they only screen the rows to be measured.
"""

import numpy as np

from libc.math cimport INFINITY, fabs
from libc.string cimport memset
from libcpp.algorithm cimport lower_bound

from .matrix cimport Matrix, as_matrix, stored_value, values_per_row
from .neighbor_metric cimport (
    COSINE, EUCLIDEAN, MANHATTAN, STRIP, Panel, Query, cosine_distance, measure,
)
from .neighbor_route cimport Batch, Plan, Route
from .shortlist cimport Neighbor, Shortlist, capacity_for, new_shortlist, offer_run, trim
from .simd cimport (
    DOUBLE_LANES, Vec, intp, lanes_less, load, load_first, lowest_bit, round_up, splat, store,
    stored,
)
from .threads cimport Job, carve

from .neighbor_metric import row_sizes

# Covers the rounding of sums over a million columns, relative to the two rows' sizes.
cdef double CANCELLATION = 1e-9
cdef double UNDERFLOW = 1e-280
# A column in more rows than this is faster to add up in vectors, zeros and all.
cdef double COMMON_SHARE = 0.25


cdef struct Row:
    const int* columns
    double* values
    intp count


cdef class Postings(Route):
    """For finite CSR rows and queries. Unless asked to `invert`, it reads all rows each time."""

    cdef Matrix by_column
    cdef const int[::1] columns  # those in use, where most are not
    cdef const int[::1] common  # ascending rows of `by_column` that are also kept dense
    cdef const double[:, ::1] common_values
    cdef const double[::1] sizes
    cdef bint additive, inverted, compressed
    cdef intp longest

    def __init__(self, X, norm, bint invert=True):
        Route.__init__(self, X, norm)
        if not self.X.sparse or self.metric.weights:
            raise TypeError("An inverted index needs sparse rows and no weights.")
        self.longest = _longest_row(&self.X)
        self.additive = self.metric.kind in (EUCLIDEAN, MANHATTAN, COSINE)
        if not self.additive:
            return
        self.sizes = norm.squares if self.metric.kind == COSINE else row_sizes(X, norm.p == 2)
        self.compressed = X.shape[1] > 4 * X.nnz + 1024
        self.inverted = invert or self.compressed
        if self.compressed:
            self.columns = np.union1d(X.indices, np.zeros(1, np.intc))
            slots = np.searchsorted(self.columns, X.indices).astype(np.intc)
            X = type(X)((X.data, slots, X.indptr), shape=(X.shape[0], len(self.columns)))
        if self.inverted:
            by_column = X.T.tocsr()
            self.arrays.append(by_column)
            self.by_column = as_matrix(by_column)
            common = np.flatnonzero(np.diff(by_column.indptr) > COMMON_SHARE * X.shape[0])
            self.common = common.astype(np.intc)
            self.common_values = by_column[common].astype(np.float64).toarray()

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        if not Q.sparse:
            raise TypeError("An inverted index needs sparse queries.")
        cdef intp n = self.X.n_rows, longest = _longest_row(Q)
        return Plan(
            batch_size=8 if self.inverted else 1, divisible=False, dense_queries=False,
            work=n * (2 + values_per_row(&self.X) / (8 if self.inverted else 1)),
            scratch_bytes=(
                8 * (2 * n + 3 * longest + 2 * self.longest + STRIP)
                + 8 * Q.n_cols * (self.additive and not self.inverted)
                + capacity_for(k) * sizeof(Neighbor) + 6 * 64
            ),
            scratch_per_query=0,
        )

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef intp q
        for q in range(batch.count):
            if job.interrupted():
                return
            self.find_one(batch.Q, batch.start + q, batch.queries + q, scratch)

    cdef void find_one(
        self, const Matrix* Q, intp index, Query* query, char* scratch
    ) noexcept nogil:
        cdef intp i, n = self.X.n_rows, first = Q.indptr[index]
        cdef Row row = Row(Q.indices + first, NULL, Q.indptr[index + 1] - first)
        cdef double* shared = <double*>carve(&scratch, 8 * n)
        cdef Vec[double] squares
        row.values = <double*>carve(&scratch, 8 * row.count)
        for i in range(row.count):
            row.values[i] = stored_value(Q, first + i)
        if not self.additive:
            for i in range(n):
                self.measure_row(&row, i, query, scratch)
            return
        memset(shared, 0, 8 * round_up(n, DOUBLE_LANES))
        if not self.inverted:
            _share_by_rows(self, &row, shared, <double*>scratch)
        elif self.by_column.single:
            _share_by_columns(self, <const float*>self.by_column.data, &row, shared)
        else:
            _share_by_columns(self, <const double*>self.by_column.data, &row, shared)
        if self.metric.kind != COSINE:
            self.screen(&row, shared, query, scratch)
            return
        for i from 0 <= i < n by DOUBLE_LANES:
            squares = load_first(&self.sizes[i], min(<intp>DOUBLE_LANES, n - i))
            store(shared + i, cosine_distance(load(shared + i), query.square, squares))
        offer_run(&query.found, shared, 0, n)

    cdef void screen(
        self, const Row* row, double* shared, Query* query, char* scratch
    ) noexcept nogil:
        """Measure the rows whose lower bound is within the k-th upper bound."""
        cdef intp i, first, n = self.X.n_rows, k = query.found.k
        cdef double* lower = shared
        cdef double* upper = <double*>carve(&scratch, 8 * n)
        cdef Shortlist best = new_shortlist(
            <Neighbor*>carve(&scratch, capacity_for(k) * sizeof(Neighbor)), k, INFINITY
        )
        cdef Vec[double] sizes, estimate, error
        cdef double size = 0
        cdef unsigned hits
        for i in range(row.count):
            size += row.values[i] * row.values[i] if self.metric.p == 2 else fabs(row.values[i])
        for i from 0 <= i < n by DOUBLE_LANES:
            sizes = splat(size) + load_first(&self.sizes[i], min(<intp>DOUBLE_LANES, n - i))
            estimate = sizes - load(shared + i) - load(shared + i)
            error = sizes * splat(CANCELLATION) + splat(UNDERFLOW)
            store(lower + i, estimate - error)
            store(upper + i, estimate + error)
        if k:
            offer_run(&best, upper, 0, n)
            trim(&best)
        for first from 0 <= first < n by DOUBLE_LANES:
            # Put this way round, a bound that overflowed to NaN rules nothing out.
            hits = ~lanes_less(splat(min(best.last.distance, query.bound)), load(lower + first))
            hits &= (1 << min(<intp>DOUBLE_LANES, n - first)) - 1
            while hits:
                self.measure_row(row, first + lowest_bit(hits), query, scratch)
                hits &= hits - 1

    cdef void measure_row(
        self, const Row* row, int index, Query* query, char* scratch
    ) noexcept nogil:
        """Line both rows up on the union of their columns, which makes a panel of one row."""
        cdef Matrix X = self.X
        cdef intp i = 0, j = X.indptr[index], stop = X.indptr[index + 1], n_cols = 0
        cdef double* ours = <double*>carve(&scratch, 8 * (row.count + stop - j))
        cdef double* theirs = <double*>scratch
        cdef bint in_ours, in_theirs
        while i < row.count and j < stop:
            in_ours, in_theirs = row.columns[i] <= X.indices[j], X.indices[j] <= row.columns[i]
            ours[n_cols], theirs[n_cols] = in_ours * row.values[i], in_theirs * stored_value(&X, j)
            i, j, n_cols = i + in_ours, j + in_theirs, n_cols + 1
        for i in range(i, row.count):
            ours[n_cols], theirs[n_cols] = row.values[i], 0
            n_cols += 1
        for j in range(j, stop):
            ours[n_cols], theirs[n_cols] = 0, stored_value(&X, j)
            n_cols += 1
        memset(theirs + n_cols, 0, 8 * STRIP)
        cdef Panel panel = Panel(scratch, False, 1, n_cols, &index, 1)
        query.values = ours
        measure(&self.metric, &panel, query, 1)


cdef inline double _overlap(bint manhattan, double a, double b) noexcept nogil:
    """Half of what a shared column takes off the sum of two rows' sizes."""
    return 0.5 * (fabs(a) + fabs(b) - fabs(a - b)) if manhattan else a * b


cdef void _share_by_rows(
    Postings index, const Row* row, double* shared, double* dense
) noexcept nogil:
    cdef Matrix X = index.X
    cdef bint manhattan = index.metric.kind == MANHATTAN
    cdef intp i, position
    cdef double total
    memset(dense, 0, 8 * X.n_cols)
    for i in range(row.count):
        dense[row.columns[i]] = row.values[i]
    for i in range(X.n_rows):
        total = 0
        for position in range(X.indptr[i], X.indptr[i + 1]):
            total += _overlap(manhattan, dense[X.indices[position]], stored_value(&X, position))
        shared[i] = total


cdef void _share_by_columns(
    Postings index, const stored* values, const Row* row, double* shared
) noexcept nogil:
    cdef const int* rows = index.by_column.indices
    cdef const int* starts = index.by_column.indptr
    cdef const double* dense
    cdef bint manhattan = index.metric.kind == MANHATTAN
    cdef intp i, j, slot, place
    cdef double ours
    for j in range(row.count):
        ours, slot = row.values[j], row.columns[j]
        if index.compressed:
            slot = _position(index.columns, slot)
            if slot < 0:
                continue
        place = _position(index.common, slot)
        if place < 0:
            for i in range(starts[slot], starts[slot + 1]):
                shared[rows[i]] += _overlap(manhattan, ours, values[i])
        else:
            dense = &index.common_values[place, 0]
            for i in range(index.X.n_rows):
                shared[i] += _overlap(manhattan, ours, dense[i])


cdef inline intp _position(const int[::1] ascending, int value) noexcept nogil:
    """-1 where the value is absent."""
    cdef intp count = ascending.shape[0]
    if not count:
        return -1
    cdef int* first = <int*>&ascending[0]
    cdef intp place = lower_bound(first, first + count, value) - first
    return place if place < count and first[place] == value else -1


cdef intp _longest_row(const Matrix* X) noexcept nogil:
    cdef intp i, longest = 0
    for i in range(X.n_rows):
        longest = max(longest, X.indptr[i + 1] - X.indptr[i])
    return longest
