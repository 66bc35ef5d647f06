"""Products of a row's values, up to some degree, at one multiplication each.

In lexicographic order, the terms of one degree that begin with feature j are x[j] times a tail
of the terms of the degree below: those that begin with j or later, or strictly later where a
feature may not repeat. The output is an optional 1, then the terms of degree `low` to `high`.
"""

import numpy as np

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .links cimport write_rows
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
    FEW_TERMS = 64  # up to here, a row is too short to fill vectors, so each lane takes a row
    PANEL_HEIGHT = 64
    TASK_VALUES = 1 << 19  # whole huge pages, so that threads do not queue for the same fault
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
        return self.check(X)

    cdef int check(self, X) except -1:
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


cdef class _RowExpansion(_Expansion):
    """Output in C order, a chunk of rows at a time."""

    cdef bint by_lanes
    cdef intp height

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        if self.X.single:
            _expand_part(self, <float*>self.out, part, scratch)
        else:
            _expand_part(self, <double*>self.out, part, scratch)


cdef void _expand_part(_RowExpansion job, real* out, intp part, char* scratch) noexcept nogil:
    cdef intp count, start = part_start(job.X.n_rows, job.n_parts, part), n_chunks = 0
    cdef intp stop = part_start(job.X.n_rows, job.n_parts, part + 1)
    while start < stop:
        count, n_chunks = min(job.height, stop - start), n_chunks + 1
        if job.by_lanes:
            _expand_panel(job, out + start * job.n_out, start, count, <real*>scratch)
        else:
            _expand_rows(job, out + start * job.n_out, start, count, scratch)
        start += count
        if (not job.by_lanes or n_chunks % 256 == 0) and job.interrupted():
            return


cdef void _expand_rows(
    _RowExpansion job, real* out, intp start, intp count, char* scratch
) noexcept nogil:
    cdef intp i, j, p, source, length, d = job.X.n_cols, padded = round_up(d, 16)
    cdef real* x = <real*>carve(&scratch, job.height * padded * sizeof(real))
    cdef real* terms
    cdef const real* below = x
    cdef intp stride, below_stride = padded
    cdef Vec[real] poison = splat(<real>0)
    cdef bint finite = load_rows(&job.X, NULL, start, count, NULL, NULL, x, padded)
    for i in range(count):
        if job.bias:
            out[i * job.n_out] = 1
        if job.low == 1:
            memcpy(out + i * job.n_out + job.bias, x + i * padded, d * sizeof(real))
    for p in range(1, job.high):
        if p + 1 >= job.low:
            terms, stride = out + job.bias - job.hidden, job.n_out
        else:
            terms, stride = <real*>scratch, job.hidden
        for j in range(d):
            if count * job.n_out > LONG_CHUNK and job.interrupted():
                return
            source = job.starts[p - 1, j + job.distinct]
            length = job.starts[p - 1, d] - source
            for i in range(count):
                _multiply(
                    terms + i * stride + job.starts[p, j], below + i * below_stride + source,
                    x + i * padded + j, True, length, &poison,
                )
        below, below_stride = terms, stride
    if not finite or any_nan(poison):
        job.non_finite = True


cdef void _expand_panel(
    _RowExpansion job, real* out, intp start, intp count, real* panel
) noexcept nogil:
    """The panel has a spare line, then one for each term."""
    cdef intp i, j, p, source, d = job.X.n_cols, height = job.height
    cdef real* x = panel + height
    cdef real* term = x + d * height
    cdef Vec[real] v, poison = splat(<real>0)
    cdef bint finite = load_panel(&job.X, NULL, start, count, NULL, NULL, x, height)
    for p in range(1, job.high):
        for j in range(d):
            for source in range(job.starts[p - 1, j + job.distinct], job.starts[p - 1, d]):
                for i from 0 <= i < count by lanes(x):
                    v = load(x + source * height + i) * load(x + j * height + i)
                    store(term + i, v)
                    poison = poison | (v - v)
                term += height
    term = x + (job.hidden - job.bias) * height
    for i in range(height if job.bias else 0):
        term[i] = 1
    write_rows(term, job.n_out, height, count, out)
    if not finite or any_nan(poison):
        job.non_finite = True


cdef class _ColumnExpansion(_Expansion):
    """One degree's terms in Fortran order, from first to last: a fresh page is still in cache."""

    cdef Matrix below
    cdef intp p, size

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        if self.X.single:
            _expand_columns(self, <float*>self.out, index * TASK_VALUES)
        else:
            _expand_columns(self, <double*>self.out, index * TASK_VALUES)


cdef void _expand_columns(_ColumnExpansion job, real* out, intp start) noexcept nogil:
    cdef intp n = job.X.n_rows, stop = min(start + TASK_VALUES, job.size), row = start % n
    cdef const int64_t* starts = &job.starts[job.p, 0]
    cdef const int64_t* lower = &job.starts[job.p - 1, 0]
    cdef intp count, head, source, j = 0, term = starts[0] + start // n
    cdef const real* a
    cdef const real* b
    cdef Vec[real] poison = splat(<real>0)
    while start < stop:
        while term >= starts[j + 1]:
            j += 1
        source = (lower[j + job.distinct] - lower[0]) + (term - starts[j])
        count = min(n - row, stop - start)
        a = <const real*>job.below.data + source * n + row
        b = <const real*>job.X.data + j * n + row
        head = min(count - 1, (-<intp>(out + start) & 63) // <intp>sizeof(real))  # to a cache line
        _multiply(out + start, a, b, False, head, &poison)
        _multiply(out + start + head, a + head, b + head, False, count - head, &poison)
        start, term, row = start + count, term + 1, 0
    if any_nan(poison):
        job.non_finite = True


cdef object _expand_by_columns(X, intp low, intp high, bint distinct, bint bias):
    cdef _ColumnExpansion job = _ColumnExpansion.__new__(_ColumnExpansion)
    job.bind(X, low, high, distinct, bias)
    cdef intp first, last, n = job.X.n_rows, d = job.X.n_cols
    out = np.empty((n, job.n_out), X.dtype, "F")
    out[:, :bias] = 1
    if low == 1:
        out[:, bias : bias + d] = X
    features = below = out[:, bias : bias + d] if low == 1 else np.asfortranarray(X)
    job.X = as_matrix(features)
    if high == 1:  # otherwise the products show it
        require_finite(X)
    for p in range(1, high):
        first, last = job.starts[p, 0] - job.hidden, job.starts[p, d] - job.hidden
        if first >= 0:
            terms = out[:, bias + first : bias + last]
        else:
            terms = np.empty((n, last - first), X.dtype, "F")
        job.p, job.size = p, terms.size
        job.below, job.out = as_matrix(below), <char*>as_matrix(terms).data
        job.run(ceil_div(job.size, TASK_VALUES), job.size)
        below = terms
    job.check(X)
    return out


def expand_dense(X, intp low, intp high, bint distinct, bint bias, str order):
    """The terms of each row, in X's type. Their number must be known to fit in memory."""
    if order == "F":
        return _expand_by_columns(np.asarray(X), low, high, distinct, bias)
    cdef _RowExpansion job = _RowExpansion.__new__(_RowExpansion)
    job.bind(np.asarray(X), low, high, distinct, bias)
    out = np.empty((job.X.n_rows, job.n_out), X.dtype)
    job.out = <char*>as_matrix(out).data
    cdef intp n_terms = job.hidden + job.n_out, kept = job.hidden + job.X.n_cols + 16
    job.height = min(max(CHUNK_VALUES // (n_terms + 1), 1), <intp>MAX_HEIGHT, job.X.n_rows)
    if n_terms <= FEW_TERMS:
        job.by_lanes, job.height, kept = True, PANEL_HEIGHT, n_terms + 1
    job.expand(X, n_terms, job.height, 8 * job.height * kept + 64)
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
