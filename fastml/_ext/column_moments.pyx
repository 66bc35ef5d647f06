"""Moments and extremes with a row in each lane, for one class.

This way round no lane idles when columns are few, and Fortran order needs no transposing.
"""

import numpy as np

from libc.math cimport INFINITY, NAN

from .matrix cimport Matrix, column_range, load_panel
from .moments cimport Source, Table, add_parts, set_shift, target_of, weight_of
from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, lane_max, lane_min, lane_sum, load, muladd, round_up, splat,
    store, vmax, vmin, where_equal, where_less,
)
from .threads cimport Job, count_parts, part_start

cdef enum:
    HEIGHT = 256  # rows of a panel, which with STRIP columns stays in L1
    STRIDE = HEIGHT + 8  # an odd number of cache lines
    STRIP = 16

MAX_PRODUCTS_WIDTH = 12  # beyond it, register tiles win

cdef enum Statistic:
    SQUARES  # rows of results: weight, sums, squares
    PRESENT_SQUARES  # the same, over the values that are not NaN
    PRODUCTS  # as SQUARES, then the lower triangle
    EXTREMES  # lowest, highest


cdef class _Scan(Job):
    cdef Source source
    cdef double[:, :, ::1] results  # (parts, rows of results, padded)
    cdef Statistic statistic

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef Source source = self.source
        cdef intp i, first, width, count, n_parts = self.results.shape[0]
        cdef intp start = part_start(source.X.n_rows, n_parts, part)
        cdef intp stop = part_start(source.X.n_rows, n_parts, part + 1)
        cdef double* weights = <double*>scratch
        cdef double* panel = weights + 2 * STRIDE
        while start < stop and not self.interrupted():
            count = min(<intp>HEIGHT, stop - start)
            for i in range(count):
                weights[i] = weight_of(&source, start + i)
            for i in range(count, round_up(count, DOUBLE_LANES)):
                weights[i] = 0
            for first from 0 <= first < source.width by STRIP:
                width = min(<intp>STRIP, source.width - first)
                _load(&source, start, count, first, width, panel)
                self.add_panel(panel, weights, width, count, &self.results[part, 0, first])
            start += count

    cdef void add_panel(
        self, const double* panel, double* weights, intp width, intp count, double* out
    ) noexcept nogil:
        cdef intp j, step = self.source.padded
        cdef double* weighted = weights + STRIDE
        for j in range(width):
            if self.statistic == EXTREMES:
                _add_extremes(panel + j * STRIDE, weights, count, out + j, step)
            elif self.statistic == PRESENT_SQUARES:
                _add_squares(panel + j * STRIDE, weights, count, True, weighted, out + j, step)
            else:
                _add_squares(panel + j * STRIDE, weights, count, False, weighted, out + j, step)
            if self.statistic == PRODUCTS:
                _add_products(weighted, panel, j, count, out + (3 + j) * step)

    cdef object scan(self, Table table, shift, Statistic statistic):
        """Each part's results."""
        self.source, self.statistic = table.source, statistic
        if shift is not None:
            shift = set_shift(&self.source, shift)
        cdef intp n = self.source.X.n_rows, width = self.source.width
        cdef intp n_results = 3 + width if statistic == PRODUCTS else 3
        cdef double work = width * (1 + n_results / 16.0)
        results = np.zeros((count_parts(n, work, n_results * width), n_results, self.source.padded))
        if statistic == EXTREMES:
            results[:, 0], results[:, 1] = INFINITY, -INFINITY
        self.results = results
        self.run(len(results), n * work, 8 * STRIDE * (2 + STRIP))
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


cdef inline inlined _add_squares(
    const double* column, const double* weights, intp count, bint skip_nan, double* weighted,
    double* out, intp step,
) noexcept nogil:
    """Also leaves the column times the weights in `weighted`."""
    cdef Vec[double] v, w, zero = splat(0.0), total = zero, sums = zero, squares = zero
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        v, w = load(column + i), load(weights + i)
        if skip_nan:
            v, w = where_equal(v, v, v, zero), where_equal(v, v, w, zero)
        store(weighted + i, w * v)
        total, sums, squares = total + w, sums + w * v, squares + w * v * v
    out[0] += lane_sum(total)
    out[step] += lane_sum(sums)
    out[2 * step] += lane_sum(squares)


cdef void _add_products(
    const double* weighted, const double* panel, intp n_columns, intp count, double* out
) noexcept nogil:
    """Four columns at a time, the last one repeated to fill up, hide the latency of muladd."""
    cdef Vec[double] sums[4]
    cdef const double* columns[4]
    cdef intp i, j, k
    for j from 0 <= j < n_columns by 4:
        for k in range(4):
            sums[k], columns[k] = splat(0.0), panel + min(j + k, n_columns - 1) * STRIDE
        for i from 0 <= i < count by DOUBLE_LANES:
            for k in range(4):
                sums[k] = muladd(load(weighted + i), load(columns[k] + i), sums[k])
        for k in range(4):
            if j + k < n_columns:
                out[j + k] += lane_sum(sums[k])


cdef void _add_extremes(
    const double* column, const double* weights, intp count, double* out, intp step
) noexcept nogil:
    cdef Vec[double] v, low = splat(out[0]), high = splat(out[step]), absent = splat(<double>NAN)
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        v = where_less(splat(0.0), load(weights + i), load(column + i), absent)
        low, high = vmin(v, low), vmax(v, high)
    out[0], out[step] = lane_min(low), lane_max(high)


cdef object _scan(Table table, shift, Statistic statistic):
    if table.source.X.sparse or table.source.n_classes != 1:
        raise ValueError("Expected dense rows of one class.")
    return (<_Scan>_Scan.__new__(_Scan)).scan(table, shift, statistic)


def sum_columns(Table table not None, shift not None, bint skip_nan=False):
    """Rows of each column's weight, and of the sums and squares of its deviations from `shift`."""
    return add_parts(_scan(table, shift, PRESENT_SQUARES if skip_nan else SQUARES))


def sum_column_products(Table table not None, shift not None):
    """`sum_columns`, followed by the rows of the products below the diagonal."""
    if table.source.width > STRIP:
        raise ValueError(f"Expected {STRIP} columns at most.")
    return add_parts(_scan(table, shift, PRODUCTS))


def extremes(X, weights=None):
    """Each column's lowest and highest value but NaN in rows with weight; (inf, -inf) if none."""
    parts = _scan(Table(X, None, weights), None, EXTREMES)
    return parts[:, 0].min(axis=0), parts[:, 1].max(axis=0)
