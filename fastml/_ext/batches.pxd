# A few rows of a Table at a time: reading them, and taking their deviations from a shift into the
# totals and into packed chunks.

from libc.math cimport sqrt
from libc.string cimport memset

from .gram cimport panel_width
from .matrix cimport Matrix, column_range, load_rows, stored_value, value_bytes
from .moments cimport Source, label_of, target_of
from .simd cimport (
    DOUBLE_LANES, Vec, count_from, inlined, intp, load, load_wide, load_wide_first, muladd,
    prefetch, real, round_up, splat, store, store_narrow, stored, where_equal,
)

cdef enum:
    BATCH_VALUES = 512  # loaded at a time, while the next batch is on its way from memory
    COLUMN_BATCH_VALUES = 4096  # in Fortran order, where short runs would stall on memory
    MIN_BATCH = 8  # the loader transposes Fortran-ordered rows in eights
    RUN = 8  # rows of one class, added up in registers between visits to the totals
    AHEAD = 24  # rows between those read in place and those prefetched


# One part's results.
cdef struct Totals:
    double* weight  # (classes,)
    double* sums  # (classes, padded)
    double* squares


# Rows in a buffer, or in place: x[i * stride + j] is column first + j of row start + i.
cdef struct Batch:
    const char* x
    bint single
    intp stride
    intp start
    intp count
    intp first
    intp whole  # columns that can be read as whole vectors; in place, one more may follow
    intp n_columns


cdef inline intp batch_rows(const Source* source, intp stride) noexcept nogil:
    cdef intp values = COLUMN_BATCH_VALUES if source.X.col_stride > 1 else BATCH_VALUES
    return max(values // stride // MIN_BATCH, 1) * MIN_BATCH


cdef inline intp batch_bytes(const Source* source, intp stride) noexcept nogil:
    return 8 * stride * batch_rows(source, stride)


cdef inline intp _row(const Source* source, intp position) noexcept nogil:
    return source.picks[position] if source.picks else position


cdef inline Batch load_batch(
    const Source* source, intp start, intp count, intp first, intp n_columns, double* out,
    intp stride,
) noexcept nogil:
    """`load_rows` for a range of the columns, which may reach into the targets."""
    cdef intp i, j, row, position, d = source.X.n_cols, stop = first + n_columns
    cdef Matrix columns = column_range(source.X, first, min(stop, d) - first)
    if stop > d and round_up(stop, DOUBLE_LANES) > round_up(d, DOUBLE_LANES):
        for i in range(count):
            store(out + i * stride + round_up(n_columns, DOUBLE_LANES) - DOUBLE_LANES, splat(0.0))
    if source.X.sparse:
        memset(out, 0, count * stride * sizeof(double))
        for i in range(count):
            row = _row(source, start + i)
            for position in range(source.X.indptr[row], source.X.indptr[row + 1]):
                j = source.X.indices[position]
                if first <= j < stop:
                    out[i * stride + j - first] = stored_value(&source.X, position)
    elif first < d:
        load_rows(&columns, source.picks, start, count, NULL, NULL, out, stride)
    for j in range(max(first, d), stop):
        for i in range(count):
            out[i * stride + j - first] = target_of(source, _row(source, start + i), j)
    return Batch(<char*>out, False, stride, start, count, first, n_columns, n_columns)


cdef inline bint reads_in_place(const Source* source) noexcept nogil:
    return source.X.col_stride == 1 and source.width <= source.X.n_cols + 1


cdef inline Batch batch_in_place(const Source* source, intp start, intp count) noexcept nogil:
    cdef const Matrix* X = &source.X
    return Batch(
        X.data + start * X.row_stride * value_bytes(X), X.single, X.row_stride, start, count, 0,
        X.n_cols - X.n_cols % DOUBLE_LANES, source.width,
    )


cdef inline inlined _absorb_vector(
    int n, Vec[double]* values, const double* weights, const double* shift, bint tallies,
    double* sums, double* squares, bint packs, real* packed,
) noexcept nogil:
    """One vector of each of n rows. `weights` is NULL, or theirs followed by their roots."""
    cdef Vec[double] deviation, weighted, total, square, origin = load(shift)
    cdef int i
    if tallies:
        total, square = load(sums), load(squares)
    for i in range(n):
        deviation = values[i] - origin
        if tallies:
            weighted = deviation * splat(weights[i]) if weights else deviation
            total, square = total + weighted, muladd(weighted, deviation, square)
        if packs:
            weighted = deviation * splat(weights[n + i]) if weights else deviation
            store_narrow(packed + i * panel_width(packed), weighted)
    if tallies:
        store(sums, total)
        store(squares, square)


cdef inline inlined _absorb_run(
    int n, bint weighted, const stored* x, const Source* source, const Batch* batch, bint tallies,
    Totals totals, bint packs, real* packed, intp panel_step,
) noexcept nogil:
    cdef Vec[double] values[RUN]
    cdef double weights[2 * RUN]
    cdef double run_weight = 0 if weighted else n
    cdef intp j = 0, place = 0, stride = batch.stride, whole = batch.whole
    cdef intp label = label_of(source, _row(source, batch.start))
    cdef intp offset = label * source.padded + batch.first
    cdef const double* shift = source.shift + offset
    cdef double* sums = totals.sums + offset
    cdef double* squares = totals.squares + offset
    cdef const double* factors = &weights[0] if weighted else NULL
    cdef int i, rest = source.X.n_cols - whole
    for i in range(n if weighted else 0):
        weights[i] = source.weights[_row(source, batch.start + i)]
        weights[n + i] = sqrt(weights[i]) if packs else 0
        run_weight += weights[i]
    if tallies and batch.first == 0:
        totals.weight[label] += run_weight
    while j < whole:
        for i in range(n):
            prefetch(x + (i + AHEAD) * stride + j)
            values[i] = load_wide(x + i * stride + j)
        _absorb_vector(
            n, values, factors, shift + j, tallies, sums + j, squares + j, packs, packed + place
        )
        j, place = j + DOUBLE_LANES, place + DOUBLE_LANES
        if packs and place == panel_width(packed):
            packed, place = packed + panel_step, 0
    if j < batch.n_columns:
        for i in range(n):
            values[i] = load_wide_first(x + i * stride + j, rest)
            if source.targets:
                values[i] = where_equal(
                    count_from(0.0), splat(<double>rest), splat(source.targets[batch.start + i]),
                    values[i],
                )
        _absorb_vector(
            n, values, factors, shift + j, tallies, sums + j, squares + j, packs, packed + place
        )


cdef inline inlined absorb(
    const stored* x, const Source* source, Batch* batch, bint tallies, Totals totals,
    bint packs, real* packed, intp panel_step,
) noexcept nogil:
    """Take a row or a run of them off a batch, into the totals and a packed chunk as asked.

    x is the batch's own, with its type. Rows are packed times the root of their weight, so that
    one operand serves both sides.
    """
    cdef int n = RUN if batch.count >= RUN and not source.labels else 1
    if n == RUN and source.weights:
        _absorb_run(RUN, True, x, source, batch, tallies, totals, packs, packed, panel_step)
    elif n == RUN:
        _absorb_run(RUN, False, x, source, batch, tallies, totals, packs, packed, panel_step)
    elif source.weights:
        _absorb_run(1, True, x, source, batch, tallies, totals, packs, packed, panel_step)
    else:
        _absorb_run(1, False, x, source, batch, tallies, totals, packs, packed, panel_step)
    batch.x += n * batch.stride * sizeof(stored)
    batch.start += n
    batch.count -= n
