"""A Gram matrix times a block of vectors, in one read of X and without forming the matrix."""

import numpy as np

from .matrix cimport (
    Matrix, as_matrix, column_range, load_panel, load_rows, stored_value, values_per_row,
)
from .moments cimport add_parts
from .simd cimport DOUBLE_LANES, Vec, inlined, intp, load, muladd, round_up, splat, store
from .threads cimport Job, count_parts, part_start
from .tiles cimport TILE_DEPTH, multiply

from .gram import aligned_zeros

cdef enum:
    LINES = 48  # of a chunk: whole tiles, and enough that adding to the result costs little
    LINE_COST = 4  # of a sparse line, in stored values


cdef class _Product(Job):
    cdef Matrix X
    cdef const double* weights
    cdef const double[:, ::1] vectors  # (size, width)
    cdef double[:, :, ::1] results  # (parts, size and a spare row, width)
    cdef intp n_lines

    cdef object compute(self, vectors, const double[::1] weights, double work, intp scratch):
        """`work` is for one line and one vector, and `scratch` is beside LINES rows of scores."""
        cdef intp k = len(vectors), size = vectors.shape[1], width = round_up(k, 8)
        if k == 0 or (weights is not None and weights.shape[0] != self.n_lines):
            raise ValueError(f"Expected some vectors, and {self.n_lines} weights or none.")
        if weights is not None:
            self.weights = &weights[0]
        padded = aligned_zeros((size, width))
        padded[:, :k] = vectors.T
        work *= width
        results = aligned_zeros((count_parts(self.n_lines, work, size * width), size + 1, width))
        self.vectors, self.results = padded, results
        self.run(len(results), self.n_lines * work, 8 * LINES * width + scratch)
        return np.ascontiguousarray(add_parts(results)[:, :k].T)


cdef class _DenseProduct(_Product):
    """A line is a row of Z for ZᵀZ, and a column for ZZᵀ. Each chunk of lines is used twice."""

    cdef const double[::1] shift
    cdef intp stride
    cdef bint of_rows

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp size = self.vectors.shape[0], width = self.vectors.shape[1], stride = self.stride
        cdef intp start = part_start(self.n_lines, self.results.shape[0], part)
        cdef intp stop = part_start(self.n_lines, self.results.shape[0], part + 1)
        cdef intp i, j, first, count, length
        # Adjacent lines are read in order; others a slice at a time, just before it is used.
        cdef bint streams = (self.X.row_stride if self.of_rows else self.X.col_stride) == 1
        cdef double* scores = <double*>scratch
        cdef double* chunk = scores + LINES * width
        while start < stop and not self.interrupted():
            count = min(<intp>LINES, stop - start)
            for i in range(count if streams else 0):
                self.load_lines(start + i, 1, 0, size, chunk + i * stride)
            for first from 0 <= first < size by TILE_DEPTH:
                length = min(<intp>TILE_DEPTH, size - first)
                if not streams:
                    self.load_lines(start, count, first, length, chunk + first)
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

    cdef void load_lines(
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
    cdef _DenseProduct job = _DenseProduct.__new__(_DenseProduct)
    job.X, job.shift, job.of_rows = as_matrix(X), np.ascontiguousarray(shift, float), of_rows
    cdef intp n = job.X.n_rows, d = job.X.n_cols, size = n if of_rows else d
    job.n_lines, job.stride = d if of_rows else n, round_up(size, 8) | 8  # odd in cache lines
    if job.X.sparse or job.shift.shape[0] != d or vectors.shape[1:] != (size,):
        raise ValueError("Expected dense X, and a shift and vectors that match it.")
    return job.compute(vectors, weights, size / 4.0, 8 * LINES * job.stride)[:, :size]


cdef intp _even_start(const Matrix* X, intp n_parts, intp part) noexcept nogil:
    """`part_start` for parts of equal work. The lines of a text matrix's words differ greatly."""
    cdef intp middle, low = 0, high = X.n_rows
    cdef intp wanted = (X.indptr[high] + LINE_COST * high) * part // n_parts
    while low < high:
        middle = (low + high) // 2
        if X.indptr[middle] + LINE_COST * middle < wanted:
            low = middle + 1
        else:
            high = middle
    return low


cdef class _SparseProduct(_Product):
    """The spare row of the results sums the scores times `left`."""

    cdef const double[::1] left
    cdef const double[::1] offsets  # vectors @ right

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp row, j, width = self.vectors.shape[1], n_parts = self.results.shape[0]
        cdef intp stop = _even_start(&self.X, n_parts, part + 1)
        for row in range(_even_start(&self.X, n_parts, part), stop):
            j = 0
            while width - j >= 3 * DOUBLE_LANES:
                _add_sparse_row(self, 3, row, j, &self.results[part, 0, j])
                j += 3 * DOUBLE_LANES
            for j from j <= j < width by DOUBLE_LANES:
                _add_sparse_row(self, 1, row, j, &self.results[part, 0, j])
            if row % 256 == 0 and self.interrupted():
                return


cdef inline inlined _add_sparse_row(
    _SparseProduct job, int n_vectors, intp row, intp first, double* result
) noexcept nogil:
    cdef Matrix X = job.X
    cdef intp position, width = job.vectors.shape[1]
    cdef const double* vectors = &job.vectors[0, first]
    cdef Vec[double] scores[3]
    cdef Vec[double] value, left = splat(job.left[row])
    cdef double* out
    cdef int v
    for v in range(n_vectors):
        scores[v] = -left * load(&job.offsets[first + v * DOUBLE_LANES])
    for position in range(X.indptr[row], X.indptr[row + 1]):
        value = splat(stored_value(&X, position))
        for v in range(n_vectors):
            scores[v] = muladd(
                value, load(vectors + X.indices[position] * width + v * DOUBLE_LANES), scores[v]
            )
    for v in range(n_vectors):
        scores[v] = scores[v] * splat(job.weights[row] if job.weights else 1.0)
        out = result + X.n_cols * width + v * DOUBLE_LANES
        store(out, muladd(left, scores[v], load(out)))
    for position in range(X.indptr[row], X.indptr[row + 1]):
        value, out = splat(stored_value(&X, position)), result + X.indices[position] * width
        for v in range(n_vectors):
            store(out + v * DOUBLE_LANES, muladd(value, scores[v], load(out + v * DOUBLE_LANES)))


def sparse_gram_times(X, left, right, vectors, const double[::1] weights=None):
    """vectors @ Z.T @ diag(weights) @ Z, for Z = X - outer(left, right) and CSR X."""
    cdef _SparseProduct job = _SparseProduct.__new__(_SparseProduct)
    job.X, job.left = as_matrix(X), np.ascontiguousarray(left, float)
    job.n_lines = job.X.n_rows
    if not job.X.sparse or (job.left.shape[0], vectors.shape[1]) != X.shape:
        raise ValueError("Expected sparse X, and vectors that match it.")
    job.offsets = np.append(np.einsum("kd,d->k", vectors, right), np.zeros(8))
    result = job.compute(vectors, weights, values_per_row(&job.X), 0)
    product = result[:, : job.X.n_cols]
    product -= result[:, job.X.n_cols :] * right
    return product
