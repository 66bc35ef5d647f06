"""Transforms that treat each column alone. They let NaN through and raise on infinity."""

import numpy as np

from libc.math cimport INFINITY, fabs

from .matrix cimport Matrix, as_matrix, transposed
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, intp, lane_max, lanes, load, load_first, load_wide,
    load_wide_first, prefetch, real, round_up, splat, store, store_first, store_narrow, vabs, vmax,
    vmin,
)
from .threads cimport Job

from .checks import require_finite

cdef enum:
    # Each task writes whole huge pages of its own, so threads do not queue for the same fault.
    TASK_VALUES = 1 << 19
    MIN_PERIOD = 64  # short rows are joined to at least this many values, to fill the vectors
    RUN_VALUES = 1024  # of rows that lie end to end, checked together and then picked from in L1
    AHEAD = 256  # values to prefetch


# x -> clip((x - shift) / divisor * factor + offset, low, high); arrays run along the columns.
cdef struct Map:
    const double* shift
    const double* divisor
    const double* factor
    const double* offset
    double low
    double high


cdef inline inlined _apply(Vec[double]* v, const Map* m, intp j, bint one_column) noexcept nogil:
    if one_column:
        v[0] = (v[0] - splat(m.shift[0])) / splat(m.divisor[0])
        v[0] = v[0] * splat(m.factor[0]) + splat(m.offset[0])
    else:
        v[0] = (v[0] - load(m.shift + j)) / load(m.divisor + j)
        v[0] = v[0] * load(m.factor + j) + load(m.offset + j)
    v[0] = vmin(splat(m.high), vmax(splat(m.low), v[0]))


cdef inline inlined _map_run(
    const real* x, real* out, intp n, Map m, bint one_column, Vec[double]* largest
) noexcept nogil:
    cdef real tail[DOUBLE_LANES]
    cdef intp j, whole = n - n % DOUBLE_LANES
    cdef Vec[double] v
    for j from 0 <= j < whole by DOUBLE_LANES:
        prefetch(x + j + AHEAD)
        v = load_wide(x + j)
        largest[0] = vmax(vabs(v), largest[0])
        _apply(&v, &m, j, one_column)
        store_narrow(out + j, v)
    if whole < n:
        v = load_wide_first(x + whole, n - whole)
        largest[0] = vmax(vabs(v), largest[0])
        _apply(&v, &m, whole, one_column)
        store_narrow(&tail[0], v)
        for j in range(whole, n):
            out[j] = tail[j - whole]


cdef class _Rescale(Job):
    """Contiguous values as runs of `period`: some whole rows, or one column."""

    cdef Matrix X, out
    cdef Map map
    cdef intp period, size
    cdef bint by_column, infinite

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        if self.X.single:
            _rescale_values(self, <const float*>self.X.data, <float*>self.out.data, index)
        else:
            _rescale_values(self, <const double*>self.X.data, <double*>self.out.data, index)


cdef void _rescale_values(_Rescale job, const real* x, real* out, intp index) noexcept nogil:
    cdef intp start = index * TASK_VALUES, stop = min(start + TASK_VALUES, job.size)
    cdef intp j, n, run = start // job.period, place = start % job.period
    cdef Vec[double] largest = splat(0.0)
    cdef Map m = job.map, here
    while start < stop:
        n, j = min(job.period - place, stop - start), run if job.by_column else place
        here = Map(m.shift + j, m.divisor + j, m.factor + j, m.offset + j, m.low, m.high)
        if job.by_column:
            _map_run(x + start, out + start, n, here, True, &largest)
        else:
            _map_run(x + start, out + start, n, here, False, &largest)
        start, run, place = start + n, run + 1, 0
    if lane_max(largest) == INFINITY:
        job.infinite = True


cdef int _fill(double[::1] line, object values, double default, intp d) except -1:
    """Repeat one value, or one for each of d columns, along a line."""
    cdef const double[:] given
    cdef intp j
    if values is None or isinstance(values, float):
        line[:] = default if values is None else <double>values
        return 0
    given = np.asarray(values, np.float64)
    if given.shape[0] != d:
        raise ValueError(f"The model has {given.shape[0]} columns, but X has {d} features.")
    for j in range(line.shape[0]):
        line[j] = given[j] if j < d else line[j - d]
    return 0


def rescale(
    X, shift=None, divisor=None, factor=None, offset=None, bounds=None, bint in_place=False
):
    """(X - shift) / divisor * factor + offset, clipped to `bounds`, in X's type and order.

    It is computed in float64. `in_place` overwrites X where X is contiguous and writable.
    """
    cdef _Rescale job = _Rescale.__new__(_Rescale)
    flags = X.flags
    if not flags.forc:
        X = out = np.array(X)
    elif in_place and flags.writeable:
        require_finite(X, allow_nan=True)  # before anything is overwritten
        out = X
    else:
        out = np.empty_like(X)
    job.X, job.out, job.by_column = as_matrix(X), as_matrix(out), not X.flags.c_contiguous
    cdef intp n = job.X.n_rows, d = job.X.n_cols
    cdef intp n_joined = 1
    if not job.by_column and d < 2 * MIN_PERIOD:
        n_joined = min(round_up(ceil_div(MIN_PERIOD, d), 8), n)
    job.size, job.period = n * d, n if job.by_column else n_joined * d

    cdef double[:, ::1] terms = np.empty((4, n_joined * d + DOUBLE_LANES))
    _fill(terms[0], shift, 0, d)
    _fill(terms[1], divisor, 1, d)
    _fill(terms[2], factor, 1, d)
    _fill(terms[3], offset, 0, d)
    job.map = Map(&terms[0, 0], &terms[1, 0], &terms[2, 0], &terms[3, 0], -INFINITY, INFINITY)
    if bounds is not None:
        job.map.low, job.map.high = bounds
    job.run(ceil_div(job.size, TASK_VALUES), job.size)
    if job.infinite:
        raise ValueError(f"Input X contains infinity or a value too large for {X.dtype}.")
    return out


cdef enum Copy:
    SCALED_VALUES  # of CSR, each times its column's factor
    SOME_COLUMNS  # `places` lists them
    SOME_ROWS  # `places` has each row's place in the output, or -1


cdef class _Copy(Job):
    cdef Matrix X, out
    cdef Copy kind
    cdef const intp[::1] places
    cdef const double[::1] factors
    cdef intp height
    cdef bint in_order, infinite  # tasks that overwrite X must run in order

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * self.height, stop = min(start + self.height, self.X.n_rows)
        if self.X.single:
            _copy_rows(self, <const float*>self.X.data, <float*>self.out.data, start, stop)
        else:
            _copy_rows(self, <const double*>self.X.data, <double*>self.out.data, start, stop)

    cdef object copy(self, X, out, Copy kind):
        self.out, self.kind = as_matrix(out), kind
        self.height = max(TASK_VALUES * self.X.n_rows // max(X.size, 1), 1)
        self.run(ceil_div(self.X.n_rows, self.height), 0 if self.in_order else X.size)
        if self.infinite:
            require_finite(np.full((1, 1), np.inf))  # X itself may have been overwritten
        return out


cdef inline bint _any_infinite(const real* x, intp n, real* copy) noexcept nogil:
    """Copies the values too, unless `copy` is NULL."""
    cdef intp j, whole = n - n % lanes(x)
    cdef Vec[real] v = load_first(x + whole, n - whole), largest = vmax(vabs(v), splat(<real>0))
    if copy:
        store_first(copy + whole, v, n - whole)
    for j from 0 <= j < whole by lanes(x):
        v = load(x + j)
        largest = vmax(vabs(v), largest)
        if copy:
            store(copy + j, v)
    return lane_max(largest) == INFINITY


cdef void _copy_rows(_Copy job, const real* x, real* out, intp start, intp stop) noexcept nogil:
    cdef Matrix X = job.X
    cdef intp i, j, first, count, k = job.out.n_cols
    cdef intp run = ceil_div(RUN_VALUES, X.n_cols) if X.row_stride == X.n_cols else 1
    cdef const intp* places
    cdef const double* factors
    cdef const real* row
    cdef bint infinite = False, whole = k == X.n_cols
    if job.kind == SCALED_VALUES:
        factors = &job.factors[0]
        for i in range(X.indptr[start], X.indptr[stop]):
            infinite |= fabs(x[i]) == INFINITY
            out[i] = <real>(x[i] * factors[X.indices[i]])
    elif job.kind == SOME_ROWS:
        for i in range(start, stop):
            row, j = x + i * X.row_stride, job.places[i]
            infinite |= _any_infinite(row, k, out + j * k if j >= 0 else NULL)
    else:
        places = &job.places[0]
        for first from start <= first < stop by run:
            row, count = x + first * X.row_stride, min(run, stop - first)
            infinite |= _any_infinite(row, count * X.n_cols, out + first * k if whole else NULL)
            for i in range(first, first if whole else first + count):
                for j in range(k):
                    out[i * k + j] = x[i * X.row_stride + places[j]]
    if infinite:
        job.infinite = True


def scaled_values(X, factors):
    """The stored values of a CSR matrix, each times its column's factor."""
    cdef _Copy job = _Copy.__new__(_Copy)
    job.X, job.factors = as_matrix(X), np.ascontiguousarray(factors, np.float64)
    if not job.X.sparse or job.factors.shape[0] != job.X.n_cols:
        raise ValueError("Expected a sparse matrix, and one factor for each of its columns.")
    return job.copy(X, np.empty_like(X.data).reshape(1, -1), SCALED_VALUES)[0]


cdef intp _keep_stored(
    const Matrix* X, const int* places, real* values, int* indices, int* indptr
) noexcept nogil:
    """Every value is written, and a dropped one is then overwritten: a branch would mispredict."""
    cdef intp row, position, count = 0
    for row in range(X.n_rows):
        indptr[row] = count
        for position in range(X.indptr[row], X.indptr[row + 1]):
            values[count] = (<const real*>X.data)[position]
            indices[count] = places[X.indices[position]]
            count += indices[count] >= 0
    indptr[X.n_rows] = count
    return count


cdef object _select_sparse(X, const int[::1] places, intp k):
    require_finite(X, allow_nan=True)
    cdef Matrix view = as_matrix(X)
    values = np.empty_like(X.data)
    cdef int[::1] indices = np.empty(len(values) + 1, np.intc)
    cdef int[::1] indptr = np.empty(view.n_rows + 1, np.intc)
    cdef const char* out = as_matrix(values.reshape(1, -1)).data
    if view.single:
        count = _keep_stored(&view, &places[0], <float*>out, &indices[0], &indptr[0])
    else:
        count = _keep_stored(&view, &places[0], <double*>out, &indices[0], &indptr[0])
    return type(X)((values[:count], indices.base[:count], indptr.base), shape=(view.n_rows, k))


def select_columns(X, mask, bint in_place=False):
    """X[:, mask], in X's storage. `in_place` lets it overwrite X, and return a view of it."""
    cdef _Copy job = _Copy.__new__(_Copy)
    job.X, picks = as_matrix(X), mask.nonzero()[0]
    cdef intp n = job.X.n_rows, k = len(picks)
    if mask.shape != (job.X.n_cols,):
        raise ValueError(f"The model has {mask.size} columns, but X has {job.X.n_cols} features.")
    if job.X.col_stride == 1:
        job.places = picks
        return job.copy(X, np.empty((n, k), X.dtype), SOME_COLUMNS)
    places = np.full(len(mask), -1, np.intp)
    places[picks] = np.arange(k)
    if job.X.sparse:
        return _select_sparse(X, places.astype(np.intc), k)
    X = np.asfortranarray(X)
    job.X, job.places = transposed(as_matrix(X)), places
    job.in_order = in_place and X.flags.writeable and 2 * k > len(mask)
    return job.copy(X, X.T[:k] if job.in_order else np.empty((k, n), X.dtype), SOME_ROWS).T
