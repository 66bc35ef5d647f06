"""A Gram matrix times a block of vectors, in one read of X and without forming the matrix."""

import numpy as np

from .matrix cimport Matrix, as_matrix, column_range, load_panel, load_rows
from .moments cimport add_parts
from .simd cimport intp, round_up
from .threads cimport Job, count_parts, part_start
from .tiles cimport TILE_DEPTH, multiply

from .gram import aligned_zeros

cdef enum:
    LINES = 48  # of a chunk: whole tiles, and enough that adding to the result costs little


cdef class _GramTimes(Job):
    """A line is a row of Z for ZᵀZ, and a column for ZZᵀ. Each chunk of lines is used twice."""

    cdef Matrix X
    cdef const double[::1] shift
    cdef const double* weights
    cdef const double[:, ::1] vectors  # (size, width)
    cdef double[:, :, ::1] results  # (parts, size, width)
    cdef intp n_lines, stride
    cdef bint of_rows

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp size = self.vectors.shape[0], width = self.vectors.shape[1], stride = self.stride
        cdef intp start = part_start(self.n_lines, self.results.shape[0], part)
        cdef intp stop = part_start(self.n_lines, self.results.shape[0], part + 1)
        cdef intp i, j, first, count, length
        cdef double* scores = <double*>scratch
        cdef double* chunk = scores + LINES * width
        while start < stop and not self.interrupted():
            count = min(<intp>LINES, stop - start)
            for first from 0 <= first < size by TILE_DEPTH:
                length = min(<intp>TILE_DEPTH, size - first)
                self.load(start, count, first, length, chunk + first)
                multiply(
                    scores, width, chunk + first, stride, 1, &self.vectors[first, 0], width,
                    count, width, length, first > 0,
                )
            for i in range(count if self.weights else 0):
                for j in range(width):
                    scores[i * width + j] *= self.weights[start + i]
            multiply(
                &self.results[part, 0, 0], width, chunk, 1, stride, scores, width,
                size, width, count, True,
            )
            start += count

    cdef void load(
        self, intp start, intp count, intp first, intp length, double* out
    ) noexcept nogil:
        cdef Matrix columns
        if self.of_rows:
            columns = column_range(self.X, start, count)
            load_panel(&columns, NULL, first, length, &self.shift[start], NULL, out, self.stride)
        else:
            columns = column_range(self.X, first, length)
            load_rows(&columns, NULL, start, count, &self.shift[first], NULL, out, self.stride)


def gram_times(X, shift, vectors, const double[::1] weights=None, bint of_rows=False):
    """vectors @ Z.T @ diag(weights) @ Z for dense Z = X - shift; with Z.T for Z if `of_rows`."""
    cdef _GramTimes job = _GramTimes.__new__(_GramTimes)
    job.X, job.shift, job.of_rows = as_matrix(X), np.ascontiguousarray(shift, float), of_rows
    cdef intp k = len(vectors), width = round_up(k, 8), n = job.X.n_rows, d = job.X.n_cols
    cdef intp size = n if of_rows else d
    job.n_lines, job.stride = d if of_rows else n, round_up(size, 8) | 8  # odd in cache lines
    if job.X.sparse or job.shift.shape[0] != d or not k or vectors.shape != (k, size):
        raise ValueError("Expected dense X, and a shift and vectors that match it.")
    if weights is not None:
        if weights.shape[0] != job.n_lines:
            raise ValueError(f"Expected {job.n_lines} weights.")
        job.weights = &weights[0]
    padded = aligned_zeros((size, width))
    padded[:, :k] = vectors.T
    cdef double work = size * width / 4.0
    results = aligned_zeros((count_parts(job.n_lines, work, size * width), size, width))
    job.vectors, job.results = padded, results
    job.run(len(results), job.n_lines * work, 8 * LINES * (job.stride + width))
    return np.ascontiguousarray(add_parts(results)[:, :k].T)
