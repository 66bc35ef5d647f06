"""Products of a row's values, up to some degree, at one multiplication each.

In lexicographic order, the terms of one degree that begin with feature j are x[j] times a tail
of the terms of the degree below: those that begin with j or later, or strictly later where a
feature may not repeat. The output is an optional 1, then the terms of degree `low` to `high`.
"""

import numpy as np

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .matrix cimport Matrix, as_matrix, load_panel, load_rows, stored_value
from .simd cimport (
    Vec, any_nan, ceil_div, inlined, intp, lanes, load, load_first, real, round_up, splat, store,
    store_first,
)
from .threads cimport Job, carve, count_parts, part_start

from .checks import require_finite

cdef enum:
    CHUNK_VALUES = 16384  # the terms of a chunk of rows stay in L2 while they are extended
    MAX_HEIGHT = 512
    PANEL_VALUES = 1 << 16  # for output by columns: the rows and their hidden terms stay in L2
    TOUCHED_BYTES = 1 << 23  # four huge pages
    LONG_CHUNK = 1 << 22  # values that take long enough to listen for Ctrl-C meanwhile


cdef void _plan(int64_t* starts, intp d, intp high, bint distinct) noexcept nogil:
    """starts[p, j], of shape (high, d + 1), is where the terms of degree p + 1 reach feature j."""
    cdef int64_t position = 0
    cdef const int64_t* below = NULL
    cdef intp _, j
    for _ in range(high):
        for j in range(d):
            starts[j] = position
            position += below[d] - below[j + distinct] if below else 1
        starts[d] = position
        below, starts = starts, starts + d + 1


cdef class _Expansion(Job):
    cdef Matrix X
    cdef int64_t[:, ::1] starts
    cdef intp low, high, hidden, n_out, n_parts  # the `hidden` terms, below `low`, are not output
    cdef bint distinct, bias, non_finite
    cdef char* out

    cdef int bind(self, X, intp low, intp high, bint distinct, bint bias) except -1:
        self.X = as_matrix(X)
        if not 1 <= low <= high:
            raise ValueError(f"Cannot make the terms of degree {low} to {high}.")
        self.low, self.high, self.distinct, self.bias = low, high, distinct, bias
        self.starts = np.empty((high, self.X.n_cols + 1), np.int64)
        _plan(&self.starts[0, 0], self.X.n_cols, high, distinct)
        self.hidden = self.starts[low - 1, 0]
        self.n_out = bias + self.starts[high - 1, self.X.n_cols] - self.hidden
        return 0

    cdef int expand(self, X, double work_per_row, intp height, intp scratch_bytes) except -1:
        cdef intp n = self.X.n_rows
        self.n_parts = min(count_parts(n, work_per_row, 0), ceil_div(n, height))
        self.run(self.n_parts, n * work_per_row, scratch_bytes)
        if self.non_finite:
            require_finite(X)
            raise ValueError(f"Products of degree {self.high} overflow {X.dtype}. Rescale X.")
        return 0


cdef inline inlined _multiply(
    real* out, const real* a, const real* b, bint b_is_scalar, intp count, Vec[real]* poison
) noexcept nogil:
    cdef Vec[real] v, factor = splat(b[0])
    cdef intp i = 0
    while count - i > lanes(a):
        v = load(a + i) * (factor if b_is_scalar else load(b + i))
        store(out + i, v)
        poison[0] = poison[0] | (v - v)
        i += lanes(a)
    v = load_first(a + i, count - i) * (factor if b_is_scalar else load_first(b + i, count - i))
    store_first(out + i, v, count - i)
    poison[0] = poison[0] | (v - v)


cdef class _DenseExpansion(_Expansion):
    cdef bint by_columns
    cdef intp height

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp count, start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        while start < stop and not self.interrupted():
            count = min(self.height, stop - start)
            if self.X.single:
                _expand_chunk(self, <float*>self.out, start, count, scratch)
            else:
                _expand_chunk(self, <double*>self.out, start, count, scratch)
            start += count


# Term t of row i lies t * term + i * row values after the first.
cdef struct Steps:
    intp term
    intp row


cdef inline Steps _steps(bint by_columns, intp n_rows, intp n_terms) noexcept nogil:
    return Steps(n_rows, 1) if by_columns else Steps(1, n_terms)


cdef inline inlined _extend(
    real* out, Steps to, const real* tail, Steps within, const real* x, intp x_step,
    intp n_terms, intp n_rows, bint by_columns, Vec[real]* poison,
) noexcept nogil:
    """Multiply each row's terms in `tail` by its value of one feature."""
    cdef intp i
    if by_columns:
        for i in range(n_terms):
            _multiply(out + i * to.term, tail + i * within.term, x, False, n_rows, poison)
    else:
        for i in range(n_rows):
            _multiply(out, tail + i * within.row, x + i * x_step, True, n_terms, poison)
            out += to.row


cdef void _expand_chunk(
    _DenseExpansion job, real* out, intp start, intp count, char* scratch
) noexcept nogil:
    cdef intp i, j, p, source, d = job.X.n_cols, hidden = job.hidden
    cdef bint finite, by_columns = job.by_columns
    cdef Steps to, within, shown = _steps(by_columns, job.X.n_rows, job.n_out)
    cdef Steps unseen = _steps(by_columns, job.height, hidden)
    cdef Steps given = _steps(by_columns, job.height, round_up(d, 16))
    cdef real* x = <real*>carve(&scratch, job.height * round_up(d, 16) * sizeof(real))
    cdef real* ones = <real*>carve(&scratch, job.height * sizeof(real))
    cdef real* lower = <real*>scratch
    cdef real* terms
    cdef const real* below = x
    cdef Vec[real] poison = splat(<real>0)
    if by_columns:
        finite = load_panel(&job.X, NULL, start, count, NULL, NULL, x, given.term)
    else:
        finite = load_rows(&job.X, NULL, start, count, NULL, NULL, x, given.row)
    out += start * shown.row
    for i in range(count):
        ones[i] = 1
        if job.bias:
            out[i * shown.row] = 1

    within = given
    for p in range(job.high):
        to = shown if p + 1 >= job.low else unseen
        terms = out + (job.bias - hidden) * to.term if p + 1 >= job.low else lower
        if p == 0:
            _extend(terms, to, x, given, ones, 1, d, count, by_columns, &poison)
        for j in range(d if p else 0):
            if count * job.n_out > LONG_CHUNK and job.interrupted():
                return
            source = job.starts[p - 1, j + job.distinct]
            _extend(
                terms + job.starts[p, j] * to.term, to, below + source * within.term, within,
                x + j * given.term, given.row, job.starts[p - 1, d] - source, count, by_columns,
                &poison,
            )
        below, within = terms, to
    if not finite or any_nan(poison):
        job.non_finite = True


cdef class _FirstTouch(Job):
    """Threads that each write a piece of every column would otherwise all clear the same pages."""

    cdef char* start
    cdef intp n_bytes

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, first = index * TOUCHED_BYTES
        for i from first <= i < min(first + TOUCHED_BYTES, self.n_bytes) by 4096:
            self.start[i] = 0


def expand_dense(X, intp low, intp high, bint distinct, bint bias, str order):
    """The terms of each row, in X's type. Their number must be known to fit in memory."""
    cdef _DenseExpansion job = _DenseExpansion.__new__(_DenseExpansion)
    cdef _FirstTouch touch = _FirstTouch.__new__(_FirstTouch)
    job.bind(np.asarray(X), low, high, distinct, bias)
    out = np.empty((job.X.n_rows, job.n_out), X.dtype, order)
    job.out, job.by_columns = <char*>as_matrix(out).data, order == "F"
    cdef intp n_terms = job.hidden + job.n_out
    job.height = min(max(CHUNK_VALUES // (n_terms + 1), 1), <intp>MAX_HEIGHT, job.X.n_rows)
    if job.by_columns:  # long runs of each column matter more than the cache
        job.height = max(PANEL_VALUES // (job.hidden + job.X.n_cols), <intp>MAX_HEIGHT)
        job.height = round_up(min(job.height, job.X.n_rows), 16)
        touch.start, touch.n_bytes = job.out, out.nbytes
        touch.run(ceil_div(touch.n_bytes, TOUCHED_BYTES), out.size)
    job.expand(X, n_terms, job.height, 8 * job.height * (job.hidden + job.X.n_cols + 17) + 128)
    return out


cdef class _SparseExpansion(_Expansion):
    cdef const int64_t* indptr
    cdef char* indices
    cdef bint long_indices
    cdef intp longest, most_terms  # in any one row: values, and terms with the hidden ones

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp row = part_start(self.X.n_rows, self.n_parts, part), since_poll = 0
        while row < part_start(self.X.n_rows, self.n_parts, part + 1):
            if self.X.single:
                _expand_row(self, <float*>self.out, row, scratch)
            else:
                _expand_row(self, <double*>self.out, row, scratch)
            since_poll += 1 + self.indptr[row + 1] - self.indptr[row]
            row += 1
            if since_poll > CHUNK_VALUES:
                since_poll = 0
                if self.interrupted():
                    return


cdef void _expand_row(_SparseExpansion job, real* out, intp row, char* scratch) noexcept nogil:
    """Expand the row's stored values as a short dense row, and carry their columns along."""
    cdef intp first = job.X.indptr[row], m = job.X.indptr[row + 1] - first
    cdef intp i, j, p, source, count, position = m
    cdef int64_t move
    cdef int64_t* own = <int64_t*>carve(&scratch, 8 * job.high * (job.longest + 1))
    cdef int64_t* columns = <int64_t*>carve(&scratch, 8 * job.most_terms)
    cdef real* values = <real*>scratch
    cdef Vec[real] poison = splat(<real>0)
    _plan(own, m, job.high, job.distinct)
    for j in range(m):
        values[j], columns[j] = <real>stored_value(&job.X, first + j), job.X.indices[first + j]
        poison = poison | splat(values[j] - values[j])
    for p in range(1, job.high):
        for j in range(m):
            source = own[(p - 1) * (m + 1) + j + job.distinct]
            count = own[p * (m + 1)] - source
            move = job.starts[p, columns[j]] - job.starts[p - 1, columns[j] + job.distinct]
            _multiply(values + position, values + source, values + j, True, count, &poison)
            for i in range(count):
                columns[position + i] = columns[source + i] + move
            position += count
    if any_nan(poison):
        job.non_finite = True

    source, position = own[(job.low - 1) * (m + 1)], job.indptr[row] + job.bias
    count, move = job.indptr[row + 1] - position, job.bias - job.hidden
    memcpy(out + position, values + source, count * sizeof(real))
    if job.bias:
        out[position - 1] = 1  # its column, 0, is already in place
    if job.long_indices:
        for i in range(count):
            (<int64_t*>job.indices)[position + i] = columns[source + i] + move
    else:
        for i in range(count):
            (<int*>job.indices)[position + i] = <int>(columns[source + i] + move)


def expand_sparse(X, intp low, intp high, bint distinct, bint bias):
    """The data, indices and indptr of the terms of a CSR matrix, on the same condition."""
    cdef _SparseExpansion job = _SparseExpansion.__new__(_SparseExpansion)
    job.bind(X, low, high, distinct, bias)
    lengths = np.diff(X.indptr)
    job.longest = lengths.max()
    cdef int64_t[::1] n_stored = np.zeros(job.longest + 1, np.int64)
    cdef int64_t[::1] own = np.empty(high * (job.longest + 1), np.int64)
    cdef intp m
    for m in np.flatnonzero(np.bincount(lengths)):
        _plan(&own[0], m, high, distinct)
        job.most_terms = own[high * (m + 1) - 1]
        n_stored[m] = bias + job.most_terms - own[(low - 1) * (m + 1)]
    indptr = np.zeros(job.X.n_rows + 1, np.int64)
    np.cumsum(np.take(n_stored, lengths), out=indptr[1:])
    cdef const int64_t[::1] ends = indptr
    cdef intp total = ends[job.X.n_rows]

    job.long_indices = max(total, job.n_out) >= 2.0 ** 31
    indices = np.zeros(total, np.int64 if job.long_indices else np.int32)
    data = np.empty(total, X.dtype)
    cdef unsigned char[::1] index_bytes = indices.view(np.uint8)
    job.indptr, job.indices = &ends[0], <char*>&index_bytes[0] if total else <char*>NULL
    job.out = <char*>as_matrix(data.reshape(1, -1)).data
    cdef intp scratch_bytes = 8 * (own.shape[0] + 2 * job.most_terms) + 128
    job.expand(X, 8 + 2.0 * total / job.X.n_rows, 1, scratch_bytes)
    return data, indices, indptr.astype(indices.dtype, copy=False)
