"""Moments of CSR rows, at a cost that follows their stored values."""

import numpy as np

from .matrix cimport stored_value, values_per_row
from .moments cimport Source, Table, add_parts, label_of, set_shift, target_of, weight_of
from .simd cimport inlined, intp
from .threads cimport Job, count_parts, part_start

from .gram import aligned_zeros, padded_squares

cdef enum:
    POLL_ROWS = 256
    # A Gram matrix beyond L2 is cut into interleaved bands of rows, one for each task.
    BAND_BYTES = 1 << 20
    MAX_BANDS = 8
    VALUES_PER_BAND = 16  # each band lists the row again, which its products must repay

# A column's tallies are adjacent, so that a stored value touches one cache line.
cdef enum Tally:
    SUM
    SQUARES
    STORED_WEIGHT  # this and the next only where there is a shift
    NAN_WEIGHT


cdef inline inlined _tally(
    double* tallies, intp j, double value, double weight, const double* shift, bint skip_nan
) noexcept nogil:
    tallies += j * (4 if shift else 2)
    if shift:
        value -= shift[j]
        tallies[<int>STORED_WEIGHT] += weight
        if skip_nan and value != value:
            tallies[<int>NAN_WEIGHT] += weight
            return
    tallies[<int>SUM] += weight * value
    tallies[<int>SQUARES] += weight * value * value


cdef class _Squares(Job):
    cdef Source source
    cdef double[:, :, :, ::1] tallies  # (parts, classes, width, 2 or 4)
    cdef double[:, ::1] weight  # (parts, classes and a cache line)
    cdef bint skip_nan

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef Source source = self.source
        cdef intp row, j, position, label, n = source.X.n_rows, n_parts = self.weight.shape[0]
        cdef double weight
        cdef double* tallies
        cdef const double* shift
        cdef bint skip_nan = self.skip_nan
        for row in range(part_start(n, n_parts, part), part_start(n, n_parts, part + 1)):
            label, weight = label_of(&source, row), weight_of(&source, row)
            tallies = &self.tallies[part, label, 0, 0]
            shift = source.shift + label * source.padded if source.shift else NULL
            self.weight[part, label] += weight
            for position in range(source.X.indptr[row], source.X.indptr[row + 1]):
                j = source.X.indices[position]
                _tally(tallies, j, stored_value(&source.X, position), weight, shift, skip_nan)
            for j in range(source.X.n_cols, source.width):
                _tally(tallies, j, target_of(&source, row, j), weight, shift, False)
            if row % POLL_ROWS == 0 and self.interrupted():
                return


cdef Source _sparse_source(Table table) except *:
    if not table.source.X.sparse:
        raise ValueError("Expected sparse rows.")
    return table.source


def sum_sparse(Table table not None, shift, bint skip_nan=False):
    """For each class: the weight, and the sums and squares of the deviations from `shift`.

    `skip_nan` gives a weight for each class and column.
    """
    cdef _Squares job = _Squares.__new__(_Squares)
    job.source, job.skip_nan = _sparse_source(table), skip_nan
    cdef bint shifted = skip_nan or shift.any()
    if shifted:
        shift = set_shift(&job.source, shift)[:, : job.source.width]
    cdef intp n = job.source.X.n_rows, k = job.source.n_classes, width = job.source.width
    cdef double work = 4 * values_per_row(&job.source.X)
    cdef intp n_parts = count_parts(n, work, 2 * k * width)
    job.tallies = aligned_zeros((n_parts, k, width, 4 if shifted else 2))
    job.weight = np.zeros((n_parts, k + 8))
    job.run(n_parts, n * work)

    weight, tallies = add_parts(job.weight.base)[:k], add_parts(job.tallies.base)
    sums, squares = tallies[:, :, SUM], tallies[:, :, SQUARES]
    if shifted:
        # Both weights were added in the same order, so a full column has exactly no zeros.
        zeros = np.maximum(weight[:, None] - tallies[:, :, STORED_WEIGHT], 0)
        with np.errstate(all="ignore"):
            sums -= zeros * shift
            squares += zeros * shift * shift
    return weight[:, None] - tallies[:, :, NAN_WEIGHT] if skip_nan else weight, sums, squares


cdef class _Products(Job):
    cdef Source source
    cdef const int[::1] shifted  # ascending columns, then the width
    cdef double[:, :, :, ::1] grams  # (parts, classes or 1, width, stride)
    cdef intp n_bands

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef Source source = self.source
        cdef intp part = index // self.n_bands, band = index % self.n_bands, mask = self.n_bands - 1
        cdef intp row, p, q, count, g, n = source.X.n_rows, n_parts = self.grams.shape[0]
        cdef double* values = <double*>scratch
        cdef int* columns = <int*>(values + source.width)
        cdef double* out
        cdef double factor
        for row in range(part_start(n, n_parts, part), part_start(n, n_parts, part + 1)):
            count = _deviations(&source, row, &self.shifted[0], columns, values)
            g = label_of(&source, row) if self.grams.shape[1] > 1 else 0
            for p in range(count):
                if columns[p] & mask == band:
                    out = &self.grams[part, g, columns[p], 0]
                    factor = weight_of(&source, row) * values[p]
                    for q in range(p):
                        out[columns[q]] += factor * values[q]
            if row % POLL_ROWS == 0 and self.interrupted():
                return


cdef intp _deviations(
    const Source* source, intp row, const int* shifted, int* columns, double* values
) noexcept nogil:
    """List a row's stored and shifted columns in order, with their deviations; count them."""
    cdef const double* shift = source.shift + label_of(source, row) * source.padded
    cdef intp position = source.X.indptr[row], end = source.X.indptr[row + 1], count = 0
    cdef int j
    cdef double value
    while position < end or shifted[0] < source.width:
        if position < end and source.X.indices[position] <= shifted[0]:
            j, value = source.X.indices[position], stored_value(&source.X, position)
            position += 1
        else:
            j = shifted[0]
            value = 0 if j < source.X.n_cols else target_of(source, row, j)
        shifted += j == shifted[0]
        columns[count], values[count] = j, value - shift[j]
        count += 1
    return count


def sum_sparse_products(Table table not None, shift, bint pooled):
    """Products of deviations, below the diagonal, for each class or `pooled` into one.

    A column with a shift in any class costs as much as a full one.
    """
    cdef _Products job = _Products.__new__(_Products)
    job.source = _sparse_source(table)
    shift = set_shift(&job.source, shift)
    cdef intp n = job.source.X.n_rows, width = job.source.width
    cdef intp n_grams = 1 if pooled else job.source.n_classes
    listed = shift[:, :width].any(axis=0)
    listed[job.source.X.n_cols :] = True
    job.shifted = np.append(np.flatnonzero(listed), width).astype(np.intc)
    cdef double length = values_per_row(&job.source.X) + job.shifted.shape[0], work = length ** 2
    cdef double most_bands = min(<double>MAX_BANDS, max(2.0, length / VALUES_PER_BAND))
    job.n_bands = 1
    while 4 * width * width > BAND_BYTES * job.n_bands and 2 * job.n_bands <= most_bands:
        job.n_bands *= 2
    cdef intp n_parts = count_parts(n, work / job.n_bands, n_grams * width * width)
    grams = padded_squares(n_parts * n_grams, width).reshape(n_parts, n_grams, width, -1)
    job.grams = grams
    job.run(n_parts * job.n_bands, n * work, 12 * width)
    return add_parts(grams)[:, :, :width]
