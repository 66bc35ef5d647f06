"""Counts of words and of categories in each class, and the scores of categorical rows."""

import numpy as np

from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t

from .links cimport ARGMAX, IDENTITY, Link, apply_link, as_link, write_rows
from .matrix cimport Matrix, as_matrix, load_rows, values_per_row
from .moments cimport add_parts
from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, intp, lane_min, lanes, load, load_first, load_wide, muladd,
    prefetch, round_up, splat, store, store_narrow, stored, vmax, vmin, where_less,
)
from .threads cimport Job, carve, count_parts, part_start

from .checks import require_finite

cdef enum:
    CHUNK_VALUES = 2048  # a chunk of rows stays in L1 beside the table


cdef class _Scan(Job):
    """Visits each part's rows a chunk at a time, and notes invalid values."""

    cdef Matrix X
    cdef const int* labels
    cdef const double* weight
    cdef double* tables  # one for each part
    cdef intp n_parts, height, stride, table_size
    cdef bint non_finite, negative

    cdef int bind(self, X, const int[::1] labels, const double[::1] weight, intp k) except -1:
        self.X = as_matrix(X)
        cdef intp n = self.X.n_rows
        self.stride = round_up(self.X.n_cols, 1 if self.X.sparse else DOUBLE_LANES)
        self.height = max(DOUBLE_LANES, CHUNK_VALUES // <intp>(values_per_row(&self.X) + 8))
        if labels is not None:
            codes = np.asarray(labels)
            if labels.shape[0] != n or codes.view(np.uint32).max() >= k:
                raise ValueError(f"Expected {n} class codes below {k}.")
            self.labels = &labels[0]
        if weight is not None:
            if weight.shape[0] != n:
                raise ValueError(f"Expected {n} weights, got {weight.shape[0]}.")
            self.weight = &weight[0]
        return 0

    cdef object scan(self, X, double work_per_value, intp table_size, intp extra_bytes):
        """Run over X, and return each part's table."""
        cdef double work = values_per_row(&self.X) * work_per_value
        self.n_parts = count_parts(self.X.n_rows, work, table_size)
        self.table_size = table_size
        tables = np.zeros((self.n_parts, table_size))
        self.tables = <double*>as_matrix(tables).data
        cdef intp chunk_bytes = 0 if self.X.sparse else 12 * self.height * self.stride + 128
        self.run(self.n_parts, self.X.n_rows * work, chunk_bytes + extra_bytes)
        if self.non_finite:
            require_finite(X)
        if self.negative:
            raise ValueError("Negative values in data passed to a model of counts or categories.")
        return tables

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef double* table = self.tables + part * self.table_size
        while start < stop and not self.interrupted():
            self.visit(start, min(self.height, stop - start), table, scratch)
            start += self.height

    cdef void visit(self, intp start, intp count, double* table, char* scratch) noexcept nogil:
        pass

    cdef double* read(self, intp start, intp count, char** scratch, bint any_sign) noexcept nogil:
        cdef double* rows = <double*>carve(scratch, 8 * self.height * self.stride)
        if not load_rows(&self.X, NULL, start, count, NULL, NULL, rows, self.stride):
            self.non_finite = True
        if not any_sign and _lowest(rows, count * self.stride) < 0:
            self.negative = True
        return rows


cdef class _FeatureCounts(_Scan):
    cdef bint binary
    cdef double threshold

    cdef void visit(self, intp start, intp count, double* table, char* scratch) noexcept nogil:
        if not self.X.sparse:
            self.add_dense(start, count, table, self.read(start, count, &scratch, self.binary))
        elif self.X.single:
            _add_sparse(self, <const float*>self.X.data, start, count, table)
        else:
            _add_sparse(self, <const double*>self.X.data, start, count, table)

    cdef void add_dense(
        self, intp start, intp count, double* table, const double* rows
    ) noexcept nogil:
        cdef Vec[double] v, weight, threshold = splat(self.threshold)
        cdef intp i, j, stride = self.stride
        cdef bint binary = self.binary
        cdef double* sums
        for i in range(count):
            sums = table + self.labels[start + i] * stride
            weight = splat(self.weight[start + i] if self.weight else 1.0)
            for j from 0 <= j < stride by DOUBLE_LANES:
                v = load(rows + i * stride + j)
                if binary:
                    v = where_less(threshold, v, splat(1.0), splat(0.0))
                store(sums + j, muladd(weight, v, load(sums + j)))


cdef double _lowest(const stored* values, intp count) noexcept nogil:
    """The least of the values, or NaN if one is not finite."""
    cdef Vec[stored] v, least = splat(<stored>INFINITY), poison = splat(<stored>0)
    cdef intp i = 0
    while i < count:
        prefetch(values + i + count)
        if count - i >= lanes(values):
            v = load(values + i)
            i += lanes(values)
        else:
            v = splat(values[i])
            i += 1
        least, poison = vmin(least, v), poison | (v - v)
    return NAN if any_nan(poison) else lane_min(least)


cdef void _add_sparse(
    _FeatureCounts job, const stored* values, intp start, intp count, double* table
) noexcept nogil:
    cdef const int* indptr = job.X.indptr
    cdef const int* indices = job.X.indices
    cdef double weight, threshold = job.threshold
    cdef double* sums
    cdef intp i, position
    cdef double lowest = _lowest(values + indptr[start], indptr[start + count] - indptr[start])
    if lowest != lowest:
        job.non_finite = True
    elif lowest < 0 and not job.binary:
        job.negative = True
    for i in range(start, start + count):
        sums, weight = table + job.labels[i] * job.stride, job.weight[i] if job.weight else 1.0
        if not job.binary:
            for position in range(indptr[i], indptr[i + 1]):
                sums[indices[position]] += weight * values[position]
        elif lowest > threshold:
            for position in range(indptr[i], indptr[i + 1]):
                sums[indices[position]] += weight
        else:
            for position in range(indptr[i], indptr[i + 1]):
                sums[indices[position]] += weight * (values[position] > threshold)


def count_features(X, labels, weight, intp n_classes, threshold=None):
    """Each class's weighted sum of X, or of X > threshold, with shape (n_classes, n_features).

    Raises where X is not finite or, without a threshold, negative.
    """
    cdef _FeatureCounts job = _FeatureCounts.__new__(_FeatureCounts)
    if labels is None or (threshold is not None and not threshold >= 0):
        raise ValueError("Counting needs labels, and a threshold that is not negative.")
    job.bind(X, labels, weight, n_classes)
    job.binary, job.threshold = threshold is not None, threshold or 0
    table = add_parts(job.scan(X, 2, n_classes * job.stride, 0)).reshape(n_classes, job.stride)
    return np.ascontiguousarray(table[:, :job.X.n_cols])


cdef class _HighestCodes(_Scan):
    cdef void visit(self, intp start, intp count, double* table, char* scratch) noexcept nogil:
        cdef const double* rows = self.read(start, count, &scratch, False)
        cdef intp i, j, stride = self.stride
        for i in range(count):
            if not self.weight or self.weight[start + i]:
                for j from 0 <= j < stride by DOUBLE_LANES:
                    store(table + j, vmax(load(rows + i * stride + j), load(table + j)))


def highest_codes(X, weight):
    """Each column's maximum over the rows that have weight. X is dense and must not be negative."""
    cdef _HighestCodes job = _HighestCodes.__new__(_HighestCodes)
    job.bind(np.asarray(X), None, weight, 0)
    return job.scan(X, 1, job.stride, 0).max(axis=0)[:job.X.n_cols]


cdef class _Lookup(_Scan):
    """A table has a slot for each category of each feature, then one for all its higher codes."""

    cdef double[:, ::1] bounds  # each feature's first slot, and its number of categories
    cdef intp k, n_slots

    cdef int lay_out(self, sizes) except -1:
        if np.shape(sizes) != (self.X.n_cols,) or np.min(sizes) < 0:
            raise ValueError(f"Expected a number of categories for {self.X.n_cols} features.")
        bounds = np.zeros((2, self.stride))
        bounds[1, :self.X.n_cols] = sizes
        ends = (bounds[1] + 1).cumsum()
        if ends[self.stride - 1] >= 2.0 ** 31:
            raise ValueError("The features have over 2**31 categories in all.")
        bounds[0, 1:] = ends[:self.stride - 1]
        self.bounds, self.n_slots = bounds, int(ends[self.X.n_cols - 1])
        return 0

    cdef const int* read_slots(self, intp start, intp count, char** scratch) noexcept nogil:
        cdef const double* rows = self.read(start, count, scratch, False)
        cdef const double* firsts = &self.bounds[0, 0]
        cdef intp i, j, stride = self.stride
        cdef int* slots = <int*>carve(scratch, 4 * self.height * stride)
        cdef Vec[double] code
        for i in range(count):
            for j from 0 <= j < stride by DOUBLE_LANES:
                # Clamping also keeps invalid values inside the table until they are reported.
                code = vmax(load(rows + i * stride + j), splat(0.0))
                store_narrow(slots + i * stride + j, vmin(code, load(firsts + stride + j)))
                code = load_wide(slots + i * stride + j) + load(firsts + j)
                store_narrow(slots + i * stride + j, code)
        return slots


cdef class _CategoryCounts(_Lookup):
    cdef void visit(self, intp start, intp count, double* table, char* scratch) noexcept nogil:
        cdef const int* slots = self.read_slots(start, count, &scratch)
        cdef intp i, j, stride = self.stride, d = self.X.n_cols
        cdef double* sums
        cdef double weight
        for i in range(count):
            sums = table + self.labels[start + i] * self.n_slots
            weight = self.weight[start + i] if self.weight else 1.0
            for j in range(d):
                sums[slots[i * stride + j]] += weight


def count_categories(X, labels, weight, intp n_classes, sizes):
    """The weight in each class and slot, with shape (n_classes, sum(sizes + 1)). X is dense."""
    cdef _CategoryCounts job = _CategoryCounts.__new__(_CategoryCounts)
    if labels is None:
        raise ValueError("Counting needs labels.")
    job.bind(np.asarray(X), labels, weight, n_classes)
    job.lay_out(sizes)
    return add_parts(job.scan(X, 3, n_classes * job.n_slots, 0)).reshape(n_classes, -1)


cdef class _CategoryScores(_Lookup):
    cdef const double* terms  # (n_slots, k)
    cdef const double* bias
    cdef void* out
    cdef Link link

    cdef void visit(self, intp start, intp count, double* table, char* scratch) noexcept nogil:
        cdef const int* slots = self.read_slots(start, count, &scratch)
        cdef const double* terms = self.terms
        cdef double* scores = <double*>scratch
        cdef double[DOUBLE_LANES] sums
        cdef intp i, j, c, first, k = self.k, stride = self.stride, d = self.X.n_cols
        cdef intp height = round_up(count, DOUBLE_LANES)
        cdef int width
        cdef Vec[double] total
        for first from 0 <= first < k by DOUBLE_LANES:
            width = min(<intp>DOUBLE_LANES, k - first)
            for i in range(height):
                total = load_first(self.bias + first, width)
                for j in range(d if i < count else 0):
                    total = total + load_first(terms + slots[i * stride + j] * k + first, width)
                store(sums, total)
                for c in range(width):
                    scores[(first + c) * height + i] = sums[c]
        if self.link != IDENTITY:
            apply_link(scores, k, height, count, self.link, <double*>NULL)
        if self.link == ARGMAX:
            for i in range(count):
                (<int64_t*>self.out)[start + i] = <int>scores[i]
        else:
            write_rows(scores, k, height, count, <double*>self.out + start * k)


def score_categories(X, sizes, const double[:, ::1] terms, const double[::1] bias, str link):
    """link(bias + the sum over features of terms[slot]), with links as in `project`."""
    cdef _CategoryScores job = _CategoryScores.__new__(_CategoryScores)
    cdef int64_t[::1] winners
    job.bind(np.asarray(X), None, None, 0)
    job.lay_out(sizes)
    job.k, job.link = bias.shape[0], as_link(link)
    if terms.shape[0] != job.n_slots or terms.shape[1] != job.k or job.k == 0:
        raise ValueError("The model's probabilities do not match its classes and categories.")
    job.terms, job.bias = &terms[0, 0], &bias[0]
    if job.link == ARGMAX:
        winners = out = np.empty(job.X.n_rows, np.int64)
        job.out = &winners[0]
    else:
        out = np.empty((job.X.n_rows, job.k))
        job.out = <void*>as_matrix(out).data
    job.scan(X, 2 + job.k / 4.0, 0, 8 * job.k * round_up(job.height, DOUBLE_LANES))
    return out
