"""Sparse rows in which the columns that a row has to itself are merged into one."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs, sqrt

from .matrix cimport Matrix, as_matrix, stored_value
from .simd cimport intp

cdef intp POLL_MASK = (1 << 10) - 1  # rows between two looks for Ctrl-C


def count_uses(X):
    """For each column, in how many rows it is stored: 0, 1, or 2 for any more."""
    cdef Matrix rows = _sparse(X)
    cdef unsigned char[::1] uses = np.zeros(rows.n_cols, np.uint8)
    cdef intp i, j, position
    for i in range(rows.n_rows):
        for position in range(rows.indptr[i], rows.indptr[i + 1]):
            j = rows.indices[position]
            uses[j] += uses[j] < 2
        if i & POLL_MASK == 0:
            PyErr_CheckSignals()
    return uses.base


def merge_columns(X, const unsigned char[::1] uses):
    """The shared columns, then one for each row that has lone values, which holds their length.

    Returns CSR's three arrays, the new width, and for each old column its place and its share
    in the unit vector there. A column that is left out has a share of zero.
    """
    cdef Matrix rows = _sparse(X)
    if uses.shape[0] != rows.n_cols:
        raise ValueError(f"Expected the uses of {rows.n_cols} columns.")
    cdef intp i, j, position, n_lone, filled = 0, width = 0, size = rows.indptr[rows.n_rows] + 1
    cdef double[::1] data = np.empty(size), shares = np.empty(rows.n_cols)
    cdef int[::1] indices = np.empty(size, np.intc), indptr = np.zeros(rows.n_rows + 1, np.intc)
    cdef int[::1] places = np.empty(rows.n_cols, np.intc), lone = np.empty(size, np.intc)
    cdef bint is_shared
    cdef double length
    # Which values are shared is unpredictable, so each is written to both lists, and kept in one.
    for j in range(rows.n_cols):
        is_shared = uses[j] > 1
        places[j], shares[j] = width * is_shared, is_shared
        width += is_shared
    for i in range(rows.n_rows):
        n_lone = 0
        for position in range(rows.indptr[i], rows.indptr[i + 1]):
            j = rows.indices[position]
            data[filled], indices[filled] = stored_value(&rows, position), places[j]
            lone[n_lone], is_shared = position, uses[j] > 1
            filled, n_lone = filled + is_shared, n_lone + 1 - is_shared
        length = _length(&rows, &lone[0], n_lone)
        if length != 0:  # also if it is not finite, which the first pass reports
            for position in range(n_lone):
                j = rows.indices[lone[position]]
                places[j], shares[j] = width, stored_value(&rows, lone[position]) / length
            data[filled], indices[filled] = length, width
            filled, width = filled + 1, width + 1
        indptr[i + 1] = filled
        if i & POLL_MASK == 0:
            PyErr_CheckSignals()
    return (data.base[:filled], indices.base[:filled], indptr.base), width, places.base, shares.base


cdef Matrix _sparse(object X) except *:
    cdef Matrix rows = as_matrix(X)
    if not rows.sparse:
        raise ValueError("Expected sparse X.")
    return rows


cdef inline double _length(const Matrix* X, const int* positions, intp count) noexcept:
    """Of these stored values, even if their squares would overflow or vanish."""
    cdef double value, unit = 0, total = 0
    cdef intp i
    for i in range(count):
        unit += fabs(stored_value(X, positions[i])) / count
    if unit == 0:
        return 0
    for i in range(count):
        value = stored_value(X, positions[i]) / unit
        total += value * value
    return unit * sqrt(total)
