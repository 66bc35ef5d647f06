"""Moments and extremes with a row in each lane, for one class.

This way round no lane idles when columns are few, and Fortran order needs no transposing.
"""

import numpy as np

from libc.math cimport INFINITY, NAN

from .matrix cimport Matrix, column_range, load_panel, value_bytes
from .moments cimport Source, Table, add_parts, set_shift, target_of, weight_of
from .simd cimport (
    DOUBLE_LANES, VECTOR_REGISTERS, Vec, inlined, intp, lane_max, lane_min, lane_sum, load,
    load_wide, muladd, prefetch, round_up, splat, store, stored, sum_each, vmax, vmin, vsqrt,
    where_equal, where_less,
)
from .threads cimport Job, count_parts, part_start
from .tiles cimport clear_tile

cdef enum:
    HEIGHT = 256  # rows of a panel, which with STRIP columns stays in L1
    STRIDE = HEIGHT + 8  # an odd number of cache lines
    STRIP = 16
    # A tile pairs TALL columns with WIDE others, and fills the registers.
    TALL = 3 * VECTOR_REGISTERS // 16
    WIDE = 4
    TILE_ROOM = (TALL + TALL % 2) * WIDE  # sum_each takes up to 8 vectors

cdef enum Statistic:
    SQUARES  # rows of results: weight, sums, squares
    PRESENT_SQUARES  # the same, over the values that are not NaN
    PRODUCTS  # as SQUARES, then the lower triangle
    EXTREMES  # lowest, highest


# The next rows of X's columns, to prefetch one column during each tile.
cdef struct Upcoming:
    const char* column
    intp stride  # in bytes
    intp size  # of a value
    intp count


# Rows of one column and their weights, in whole vectors.
cdef struct Run:
    intp count
    const double* weights  # NULL for ones
    const double* roots  # of the weights
    double shift
    double* results  # the column's first
    intp step  # between its results
    double* kept  # where PRODUCTS wants the deviations times the roots


cdef class _Scan(Job):
    cdef Source source
    cdef double[:, :, ::1] results  # (parts, rows of results, padded)
    cdef Statistic statistic

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp count, n_parts = self.results.shape[0]
        cdef intp start = part_start(self.source.X.n_rows, n_parts, part)
        cdef intp stop = part_start(self.source.X.n_rows, n_parts, part + 1)
        while start < stop and not self.interrupted():
            count = min(<intp>HEIGHT, stop - start)
            self.add_rows(start, count, &self.results[part, 0, 0], <double*>scratch)
            start += count

    cdef void add_rows(self, intp start, intp count, double* out, double* weights) noexcept nogil:
        cdef Source source = self.source
        cdef Matrix X = source.X
        cdef double* roots = weights + STRIDE
        cdef double* panel = roots + STRIDE
        cdef bint products = self.statistic == PRODUCTS, ragged = count % DOUBLE_LANES
        cdef intp i, j, first, n_in_place = X.n_cols if X.row_stride == 1 and not ragged else 0
        cdef Run run = Run(round_up(count, DOUBLE_LANES), NULL, roots, 0, out, source.padded, panel)
        cdef intp size = value_bytes(&X)
        cdef const char* column = X.data + start * size
        if source.weights or ragged:
            run.weights = weights
            for i in range(run.count):
                weights[i] = weight_of(&source, start + i) if i < count else 0
            for i from 0 <= i < (count if products else 0) by DOUBLE_LANES:
                store(roots + i, vsqrt(load(weights + i)))

        for j in range(n_in_place):
            run.shift, run.results = source.shift[j] if source.shift else 0, out + j
            run.kept = panel + j * STRIDE if products else panel
            if X.single:
                _add_run(<const float*>column + j * X.col_stride, run, self.statistic)
            else:
                _add_run(<const double*>column + j * X.col_stride, run, self.statistic)
        for first from n_in_place <= first < source.width by STRIP:
            run.shift, run.kept = 0, panel + first * STRIDE if products else panel
            _load(&source, start, count, first, min(<intp>STRIP, source.width - first), run.kept)
            for j in range(first, min(first + STRIP, source.width)):
                run.results = out + j
                _add_run(<const double*>run.kept, run, self.statistic)
                run.kept += STRIDE
        if products:
            _add_products(
                panel, source.width, run.count, out + 3 * run.step, run.step,
                Upcoming(column + HEIGHT * size, X.col_stride * size, size, n_in_place),
            )

    cdef object scan(self, Table table, shift, Statistic statistic):
        """Each part's results."""
        self.source, self.statistic = table.source, statistic
        if shift is not None:
            shift = set_shift(&self.source, shift)
        cdef intp n = self.source.X.n_rows, width = self.source.width
        cdef intp n_results = 3 + width if statistic == PRODUCTS else 3
        cdef double work = width * (1 + n_results / 16.0)
        cdef intp n_parts = count_parts(n, work, 4 * n_results * width)
        results = np.zeros((n_parts, n_results, self.source.padded))
        if statistic == EXTREMES:
            results[:, 0], results[:, 1] = INFINITY, -INFINITY
        self.results = results
        cdef intp n_held = width if statistic == PRODUCTS else STRIP
        self.run(len(results), n * work, 8 * STRIDE * (2 + n_held))
        return results[:, :, :width]


cdef void _load(
    const Source* source, intp start, intp count, intp first, intp width, double* panel
) noexcept nogil:
    cdef intp i, j, d = source.X.n_cols
    cdef Matrix columns = column_range(source.X, first, min(first + width, d) - first)
    cdef double* column
    if first < d:
        load_panel(
            &columns, NULL, start, count, source.shift + first if source.shift else NULL, NULL,
            panel, STRIDE,
        )
    for j in range(max(first, d), first + width):
        column = panel + (j - first) * STRIDE
        store(column + round_up(count, DOUBLE_LANES) - DOUBLE_LANES, splat(0.0))
        for i in range(count):
            column[i] = target_of(source, start + i, j) - source.shift[j]


cdef void _add_run(const stored* column, Run run, Statistic statistic) noexcept nogil:
    if statistic == EXTREMES:
        _add_extremes(column, run)
    elif statistic == PRESENT_SQUARES:
        _add_squares(column, run, run.weights != NULL, True, False)
    elif run.weights:
        _add_squares(column, run, True, False, statistic == PRODUCTS)
    elif statistic == PRODUCTS:
        _add_squares(column, run, False, False, True)
    else:
        _add_squares(column, run, False, False, False)


cdef inline inlined _add_squares(
    const stored* column, Run run, bint weighted, bint skip_nan, bint keeps
) noexcept nogil:
    cdef Vec[double] v, w, zero = splat(0.0), total = zero, sums = zero, squares = zero
    cdef intp i
    for i from 0 <= i < run.count by DOUBLE_LANES:
        prefetch(column + i + HEIGHT)
        v = load_wide(column + i) - splat(run.shift)
        w = load(run.weights + i) if weighted else splat(1.0)
        if keeps:
            store(run.kept + i, v * load(run.roots + i) if weighted else v)
        if skip_nan:
            v, w = where_equal(v, v, v, zero), where_equal(v, v, w, zero)
        total, w = total + w, w * v
        sums, squares = sums + w, squares + w * v
    run.results[0] += lane_sum(total)
    run.results[run.step] += lane_sum(sums)
    run.results[2 * run.step] += lane_sum(squares)


cdef inline inlined _add_tile(
    int tall, const double* panel, intp top, intp left, intp count, double* out, intp step,
    const char* ahead, intp size,
) noexcept nogil:
    """Columns past the tile's last row repeat it. Their sums are never read."""
    cdef Vec[double] sums[TILE_ROOM]
    cdef Vec[double] a[TALL]
    cdef Vec[double] b
    cdef double totals[TILE_ROOM]
    cdef const double* others[WIDE]
    cdef intp row
    cdef int i, j
    for j in range(WIDE):
        others[j] = panel + min(left + j, top + tall - 1) * STRIDE
    for i in range(tall + tall % 2):
        clear_tile(&sums[i * WIDE], WIDE)
    for row from 0 <= row < count by DOUBLE_LANES:
        prefetch(ahead + row * size)
        for i in range(tall):
            a[i] = load(panel + (top + i) * STRIDE + row)
        for j in range(WIDE):
            b = load(others[j] + row)
            for i in range(tall):
                sums[i * WIDE + j] = muladd(a[i], b, sums[i * WIDE + j])
    for i from 0 <= i < tall * WIDE by DOUBLE_LANES:
        store(&totals[i], sum_each(&sums[i]))
    for i in range(tall):
        for j in range(WIDE):
            out[(top + i) * step + left + j] += totals[i * WIDE + j]


cdef void _add_products(
    const double* panel, intp width, intp count, double* out, intp step, Upcoming upcoming
) noexcept nogil:
    """Those below the diagonal, from the bottom up, so that short tiles cover few of them."""
    cdef intp left, top, bottom = width, size = upcoming.size
    cdef const char* ahead
    while bottom > 1:
        top = bottom - (TALL if bottom >= TALL else 2)
        for left from 0 <= left < bottom - 1 by WIDE:
            ahead = upcoming.column if upcoming.count > 0 else <const char*>panel
            if bottom >= TALL:
                _add_tile(TALL, panel, top, left, count, out, step, ahead, size)
            else:
                _add_tile(2, panel, top, left, count, out, step, ahead, size)
            upcoming.column += upcoming.stride
            upcoming.count -= 1
        bottom = top


cdef inline inlined _add_extremes(const stored* column, Run run) noexcept nogil:
    cdef Vec[double] v, low = splat(run.results[0]), high = splat(run.results[run.step])
    cdef intp i
    for i from 0 <= i < run.count by DOUBLE_LANES:
        prefetch(column + i + HEIGHT)
        v = load_wide(column + i)
        if run.weights:
            v = where_less(splat(0.0), load(run.weights + i), v, splat(<double>NAN))
        low, high = vmin(v, low), vmax(v, high)
    run.results[0], run.results[run.step] = lane_min(low), lane_max(high)


cdef object _scan(Table table, shift, Statistic statistic):
    if table.source.X.sparse or table.source.n_classes != 1:
        raise ValueError("Expected dense rows of one class.")
    return (<_Scan>_Scan.__new__(_Scan)).scan(table, shift, statistic)


def sum_columns(Table table not None, shift not None, bint skip_nan=False):
    """Rows of each column's weight, and of the sums and squares of its deviations from `shift`."""
    return add_parts(_scan(table, shift, PRESENT_SQUARES if skip_nan else SQUARES))


def sum_column_products(Table table not None, shift not None):
    """`sum_columns`, followed by the rows of the products below the diagonal.

    Entries on and above it are spoilt.
    """
    return add_parts(_scan(table, shift, PRODUCTS))


def extremes(X, weights=None):
    """Each column's lowest and highest value but NaN in rows with weight; (inf, -inf) if none."""
    parts = _scan(Table(X, None, weights), None, EXTREMES)
    return parts[:, 0].min(axis=0), parts[:, 1].max(axis=0)
