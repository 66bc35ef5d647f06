"""Scans that the input layer needs: finiteness, sparse structure and label codes."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t

from .matrix cimport Matrix, as_matrix, stored_value, transposed
from .simd cimport Vec, any_nan, intp, lanes, load, load_first, real, splat
from .threads cimport Job, count_parts, part_start

ctypedef fused index:
    int32_t
    int64_t


cdef bint _finite(const real* x, intp n) noexcept nogil:
    cdef Vec[real] v, poison = splat(<real>0)
    cdef intp i = 0
    while i + lanes(x) <= n:
        v = load(x + i)
        poison = poison | (v - v)
        i += lanes(x)
    v = load_first(x + i, n - i)
    return not any_nan(poison | (v - v))


cdef class _FiniteScan(Job):
    cdef Matrix X
    cdef intp n_parts
    cdef bint found

    cdef bint finite_run(self, intp start, intp n) noexcept nogil:
        cdef intp j
        cdef double value
        if self.X.col_stride == 1 and self.X.single:
            return _finite(<const float*>self.X.data + start, n)
        if self.X.col_stride == 1:
            return _finite(<const double*>self.X.data + start, n)
        for j in range(n):
            value = stored_value(&self.X, start + j * self.X.col_stride)
            if value - value != 0:
                return False
        return True

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp i, size = self.X.n_cols if self.X.n_rows == 1 else self.X.n_rows
        cdef intp start = part_start(size, self.n_parts, part)
        cdef intp stop = part_start(size, self.n_parts, part + 1)
        if self.X.n_rows == 1:
            if not self.finite_run(start * self.X.col_stride, stop - start):
                self.found = True
            return
        for i in range(start, stop):
            if not self.finite_run(i * self.X.row_stride, self.X.n_cols):
                self.found = True


def all_finite(X):
    """Whether a 2-d float array or a CSR matrix is free of NaN and infinity."""
    cdef _FiniteScan job = _FiniteScan()
    cdef Matrix view = as_matrix(X)
    if view.sparse:
        view.n_rows, view.n_cols, view.col_stride = 1, view.indptr[view.n_rows], 1
    elif view.col_stride != 1:
        view = transposed(view)
    if view.col_stride == 1 and view.row_stride == view.n_cols:
        view.n_rows, view.n_cols = 1, view.n_rows * view.n_cols
    cdef intp size = view.n_rows * view.n_cols
    job.X, job.n_parts = view, count_parts(size, 0.5, 0)
    job.run(job.n_parts, 0.5 * size)
    return not job.found


def require_finite(X, name="X", *, allow_nan=False):
    """Raise a ValueError that says whether NaN or infinity was found, if either is."""
    if all_finite(X):
        return
    values = X if isinstance(X, np.ndarray) else X.data
    if not allow_nan and np.isnan(values.min()):
        raise ValueError(f"Input {name} contains NaN. Impute or drop the missing values first.")
    if np.isinf([np.fmin.reduce(values, None), np.fmax.reduce(values, None)]).any():
        raise ValueError(f"Input {name} contains infinity or a value too large for {X.dtype}.")


cdef int _row_flaws(
    const index* indptr, const index* indices, intp start, intp stop, intp n_cols, bint any_order
) noexcept nogil:
    """Bit 0: a row is unsorted or repeats an index. Bit 1: an index is out of range."""
    cdef intp i, first = indptr[start], end = indptr[stop]
    cdef index lowest, highest, descents = 0
    if first == end:
        return 0
    lowest = highest = indices[first]
    for i in range(first + 1, end):  # one flat loop, which the compiler vectorises
        lowest, highest = min(lowest, indices[i]), max(highest, indices[i])
        descents += indices[i] <= indices[i - 1]
    if any_order:
        descents = 0
    for i in range(start + 1, stop if descents else 0):  # one from row to row is no flaw
        if first < indptr[i] < indptr[i + 1]:
            descents -= indices[indptr[i]] <= indices[indptr[i] - 1]
    return (descents > 0) + 2 * (lowest < 0 or highest >= n_cols)


cdef class _StructureScan(Job):
    cdef const void* indptr
    cdef const void* indices
    cdef bint wide, any_order, unsorted, out_of_range
    cdef intp n_rows, n_cols, n_parts

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.n_rows, self.n_parts, part + 1)
        cdef int flaws
        if self.wide:
            flaws = _row_flaws(
                <const int64_t*>self.indptr, <const int64_t*>self.indices, start, stop,
                self.n_cols, self.any_order,
            )
        else:
            flaws = _row_flaws(
                <const int32_t*>self.indptr, <const int32_t*>self.indices, start, stop,
                self.n_cols, self.any_order,
            )
        if flaws & 1:
            self.unsorted = True
        if flaws & 2:
            self.out_of_range = True


def is_canonical(
    const index[::1] indptr, const index[::1] indices, intp n_rows, intp n_cols,
    bint any_order=False,
):
    """Whether each row's indices ascend strictly, or `any_order` will do.

    Raises where the structure is malformed.
    """
    cdef _StructureScan job = _StructureScan()
    cdef intp i
    cdef index falls = 0
    if indptr.shape[0] != n_rows + 1 or indptr[0] != 0 or indptr[n_rows] > indices.shape[0]:
        raise ValueError("Malformed sparse matrix: indptr does not match its shape and indices.")
    for i in range(n_rows):
        falls |= indptr[i + 1] < indptr[i]
    if falls:
        raise ValueError("Malformed sparse matrix: indptr decreases.")
    if indptr[n_rows] == 0:
        return True
    job.indptr, job.indices, job.wide = &indptr[0], &indices[0], sizeof(index) == 8
    job.n_rows, job.n_cols, job.any_order = n_rows, n_cols, any_order
    job.n_parts = count_parts(n_rows, <double>indptr[n_rows] / n_rows, 0)
    job.run(job.n_parts, indptr[n_rows])
    if job.out_of_range:
        raise ValueError(f"Malformed sparse matrix: indices must lie in [0, {n_cols}).")
    return not job.unsorted


def encode_integers(labels, int32_t[::1] codes):
    """The sorted distinct labels, or None where their range is too wide.

    Each label's code goes to `codes`, which may be the labels' own array if they are int32.
    """
    if len(labels) != codes.shape[0]:
        raise ValueError(f"Expected {codes.shape[0]} labels, got {len(labels)}.")
    if labels.itemsize == 4:
        return _encode_integers[int32_t](labels, codes)
    return _encode_integers[int64_t](labels, codes)


cdef object _encode_integers(const index[::1] labels, int32_t[::1] code):
    cdef intp i, n = labels.shape[0], n_classes = 0
    cdef int64_t lowest = labels[0], highest = labels[0]
    for i in range(n):
        lowest, highest = min(lowest, labels[i]), max(highest, labels[i])
    if <uint64_t>highest - <uint64_t>lowest > <uint64_t>(n + 1024):
        return None

    cdef intp span = highest - lowest + 1
    classes = np.empty(span, np.int64)
    cdef int32_t[::1] table = np.zeros(span, np.int32)
    cdef int64_t[::1] found = classes
    for i in range(n):
        table[labels[i] - lowest] = 1
    for i in range(span):
        if table[i]:
            found[n_classes], table[i] = lowest + i, n_classes
            n_classes += 1
    for i in range(n):
        code[i] = table[labels[i] - lowest]
    return classes[:n_classes]


def encode_objects(labels):
    """Distinct labels in order of first appearance, and each one's code."""
    cdef dict seen = {}
    cdef intp i, start
    cdef list piece
    codes = np.empty(len(labels), np.int32)
    cdef int32_t[::1] code = codes
    for start in range(0, len(labels), 1024):  # as objects, strings take some 50 bytes each
        piece = labels[start : start + 1024].tolist()
        for i, label in enumerate(piece):
            code[start + i] = seen.setdefault(label, len(seen))
    return list(seen), codes
