# Reading rows one at a time in a given order, for kernels that update weights after each.

from libc.math cimport copysign
from libc.stdint cimport uint64_t

from .matrix cimport Matrix, as_matrix, value_bytes
from .rng cimport next_below
from .simd cimport (
    DOUBLE_LANES, VECTOR_BYTES, Vec, inlined, intp, lane_sum, load, load_wide, load_wide_first,
    muladd, prefetch, round_up, splat, store, stored,
)
from .vectors cimport dot as dense_dot

cdef enum:
    DENSE_AHEAD = 16  # rows; enough short rows to cover a miss in memory
    SPARSE_AHEAD = 4
    PREFETCH_BYTES = 4096  # past this the hardware has noticed the stream
    POLL_WORK = 1 << 20  # values read between two looks for Ctrl-C
    SPACING = 264  # values between two models' weights, or one thread prefetches another's
    STEP_WORK = 30  # what a visit costs beyond reading the row, in values read


# A dense row has no indices, and is padded with zeros to whole vectors; so must weights be.
cdef struct Row:
    const double* values
    const int* indices
    intp length


cdef struct Visitor:
    Matrix X  # a dense row's values must be adjacent
    const double* shift  # these two are for dense rows only; padded, or NULL for none
    const double* scale
    const intp* order
    intp count
    double* buffer  # of the padded width


cdef inline intp padded_width(const Matrix* X) noexcept nogil:
    """Whole cache lines, so that threads never share one between two vectors of weights."""
    return round_up(X.n_cols, 8)


cdef inline Matrix visitable(object X) except *:
    cdef Matrix view = as_matrix(X)
    if view.col_stride != 1 and not view.sparse:
        raise ValueError("Expected each dense row's values to be adjacent.")
    return view


cdef inline object padded(const Matrix* X, object per_column):
    if per_column is None:
        return None
    import numpy
    values = numpy.zeros(padded_width(X))
    values[: X.n_cols] = per_column
    return values


cdef inline inlined _prefetch_span(const char* start, intp n_bytes) noexcept nogil:
    cdef intp offset
    n_bytes = min(n_bytes, <intp>PREFETCH_BYTES)
    for offset from 0 <= offset < n_bytes by 64:
        prefetch(start + offset)
    prefetch(start + n_bytes - 1)


cdef inline intp upcoming(const Visitor* visitor, intp position, intp ahead) noexcept nogil:
    return visitor.order[min(position + ahead, visitor.count - 1)]


cdef inline inlined _convert(
    const stored* x, intp n, const double* shift, const double* scale, double* out
) noexcept nogil:
    """Unlike `load_rows`, cheap for a single row, so that loads overlap the caller's work."""
    cdef Vec[double] v
    cdef intp j
    for j from 0 <= j < n by DOUBLE_LANES:
        v = load_wide(x + j) if j + DOUBLE_LANES <= n else load_wide_first(x + j, n - j)
        if shift:
            v = v - load(shift + j)
        store(out + j, v * load(scale + j) if scale else v)


cdef inline inlined visit(const Visitor* visitor, intp position, Row* row) noexcept nogil:
    """(X[order[position]] - shift) * scale. Rows further on in the order are fetched meanwhile."""
    cdef const Matrix* X = &visitor.X
    cdef double* buffer = visitor.buffer
    cdef intp size = value_bytes(X), i = visitor.order[position], later, first, j
    row.values = buffer
    if not X.sparse:
        row.indices = NULL
        row.length = round_up(X.n_cols, DOUBLE_LANES)
        later = upcoming(visitor, position, DENSE_AHEAD) * X.row_stride
        # The masked load of a row's tail waits even for lines that its mask leaves out.
        _prefetch_span(X.data + later * size, (row.length - DOUBLE_LANES) * size + VECTOR_BYTES)
        first = i * X.row_stride
        if X.single:
            _convert(<const float*>X.data + first, X.n_cols, visitor.shift, visitor.scale, buffer)
        else:
            _convert(<const double*>X.data + first, X.n_cols, visitor.shift, visitor.scale, buffer)
        return

    prefetch(X.indptr + upcoming(visitor, position, 3 * SPARSE_AHEAD))
    later = upcoming(visitor, position, SPARSE_AHEAD)
    first = X.indptr[later]
    _prefetch_span(X.data + first * size, (X.indptr[later + 1] - first) * size)
    _prefetch_span(<const char*>(X.indices + first), (X.indptr[later + 1] - first) * sizeof(int))
    first = X.indptr[i]
    row.indices, row.length = X.indices + first, X.indptr[i + 1] - first
    if X.single:
        for j in range(row.length):
            buffer[j] = (<const float*>X.data)[first + j]
    else:
        row.values = <const double*>X.data + first


cdef inline double side(bint is_positive) noexcept nogil:
    """1 or -1. Compilers turn the obvious ways into a branch, which labels mispredict."""
    return copysign(1, is_positive - 0.5)


cdef inline double dot(Row row, const double* w) noexcept nogil:
    cdef const double* x = row.values
    cdef const int* at = row.indices
    cdef intp j = 0, n = row.length
    cdef double a = 0, b = 0, c = 0, d = 0
    if not at and n == DOUBLE_LANES:  # the next step waits for every addition
        return lane_sum(load(x) * load(w))
    if not at:
        return dense_dot(x, w, n & -DOUBLE_LANES)  # the mask tells the compiler there is no tail
    while j + 4 <= n:
        a += x[j] * w[at[j]]
        b += x[j + 1] * w[at[j + 1]]
        c += x[j + 2] * w[at[j + 2]]
        d += x[j + 3] * w[at[j + 3]]
        j += 4
    while j < n:
        a += x[j] * w[at[j]]
        j += 1
    return (a + b) + (c + d)


cdef inline inlined add_row(Row row, double factor, double* w) noexcept nogil:
    """w += factor * row."""
    cdef intp j
    if row.indices:
        for j in range(row.length):
            w[row.indices[j]] += factor * row.values[j]
    else:
        for j from 0 <= j < row.length by DOUBLE_LANES:
            store(w + j, muladd(splat(factor), load(row.values + j), load(w + j)))


cdef inline inlined score_then_add(
    Row row, Row other, double factor, double* w, double* product, double* cross, double* norm
) noexcept nogil:
    """A dense row's products with w, with another row and with itself; then w += factor * other."""
    cdef Vec[double] x = load(row.values), y = load(other.values), weights = load(w)
    cdef Vec[double] products = x * weights, crosses = x * y, squares = x * x
    cdef intp j
    store(w, muladd(splat(factor), y, weights))
    for j from DOUBLE_LANES <= j < row.length by DOUBLE_LANES:
        x, y, weights = load(row.values + j), load(other.values + j), load(w + j)
        products, crosses = muladd(x, weights, products), muladd(x, y, crosses)
        squares = muladd(x, x, squares)
        store(w + j, muladd(splat(factor), y, weights))
    product[0], cross[0], norm[0] = lane_sum(products), lane_sum(crosses), lane_sum(squares)


cdef inline double squared_norm(Row row) noexcept nogil:
    cdef intp j, whole = row.length - row.length % DOUBLE_LANES
    cdef double rest = 0
    for j in range(whole, row.length):
        rest += row.values[j] * row.values[j]
    return rest + dot(Row(row.values, NULL, whole), row.values)


cdef inline void shuffle(intp* order, intp count, uint64_t* seed) noexcept nogil:
    cdef uint64_t state = seed[0]
    cdef intp i, j
    for i in range(count - 1, 0, -1):
        j = next_below(&state, i + 1)
        order[i], order[j] = order[j], order[i]
    seed[0] = state
