from .simd cimport intp, real


# A view of X that owns nothing: keep the Python object alive while it is in use.
cdef struct Matrix:
    const char* data  # dense values, or CSR's nonzeros
    intp n_rows
    intp n_cols
    bint single  # float32, else float64
    bint sparse
    intp row_stride  # dense only, in values; any sign
    intp col_stride
    const int* indptr  # CSR only
    const int* indices  # ascending and distinct within a row, except for `project`


# X is what the input layer returns: an aligned 2-d float array or a canonical 32-bit CSR.
cdef Matrix as_matrix(object X) except *
# The values of a contiguous float64 array of this length, or NULL for None.
cdef const double* as_values(object array, intp length) except? NULL

# The loaders copy `count` rows into a work buffer as (x - shift) * scale, computed in float64,
# whatever X's type and layout. The rows are start, start + 1, ..., or picks[start], ... where
# picks is not NULL. shift and scale hold n_cols values, or are NULL. Each line of `out` is
# filled with zeros up to whole vectors, so `stride` must allow for that. They return whether
# every value was finite before it was narrowed to `real`.

# out[i * stride + j] is column j of row i: lanes run along a row.
cdef bint load_rows(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp stride,
) noexcept nogil

# out[j * stride + i] is column j of row i: each lane holds one row.
cdef bint load_panel(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp stride,
) noexcept nogil


cdef inline intp value_bytes(const Matrix* X) noexcept nogil:
    return 4 if X.single else 8


cdef inline double values_per_row(const Matrix* X) noexcept nogil:
    if X.sparse:
        return 1 + (X.indptr[X.n_rows] - X.indptr[0]) / max(1.0, <double>X.n_rows)
    return X.n_cols


cdef inline double stored_value(const Matrix* X, intp position) noexcept nogil:
    return (<const float*>X.data)[position] if X.single else (<const double*>X.data)[position]


cdef inline Matrix transposed(Matrix X) noexcept nogil:
    """Dense only."""
    X.n_rows, X.n_cols = X.n_cols, X.n_rows
    X.row_stride, X.col_stride = X.col_stride, X.row_stride
    return X


cdef inline Matrix column_range(Matrix X, intp start, intp count) noexcept nogil:
    """Dense only."""
    X.data += start * X.col_stride * value_bytes(&X)
    X.n_cols = count
    return X
