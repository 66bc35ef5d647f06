"""Reading rows of X, so that no kernel has to know how they are stored."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_CheckBuffer
from cpython.buffer cimport PyObject_GetBuffer
from libc.string cimport memset

from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, inlined, keep_first, lanes, load, load_first, load_wide,
    load_wide_first, prefetch, round_up, splat, store_narrow, stored, transpose,
)


cdef struct Array:
    const char* data
    intp itemsize
    intp[2] shape
    intp[2] strides  # in values


cdef Array _describe(object array, int ndim, bytes formats) except *:
    cdef Py_buffer buffer
    cdef Array found
    cdef int axis
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)
    cdef bint valid = buffer.ndim == ndim and buffer.format[1] == 0 and buffer.format[0] in formats
    if valid:
        found.data, found.itemsize = <const char*>buffer.buf, buffer.itemsize
        for axis in range(ndim):
            found.shape[axis] = buffer.shape[axis]
            found.strides[axis] = buffer.strides[axis] // buffer.itemsize
        if found.shape[ndim - 1] < 2:
            found.strides[ndim - 1] = 1
    PyBuffer_Release(&buffer)
    if not valid or (ndim == 1 and found.strides[0] != 1):
        raise ValueError(
            f"Expected an aligned {ndim}-d array of type {' or '.join(formats.decode())}; "
            f"got shape {array.shape} and type {array.dtype}."
        )
    return found


cdef Matrix as_matrix(object X) except *:
    cdef Matrix view
    cdef Array values, indptr, indices
    memset(&view, 0, sizeof(view))
    view.sparse = not PyObject_CheckBuffer(X)
    if view.sparse:
        if getattr(X, "format", None) != "csr":
            raise TypeError(f"Expected an array or a CSR matrix; got {type(X).__name__}.")
        view.n_rows, view.n_cols = X.shape
        values = _describe(X.data, 1, b"fd")
        indptr = _describe(X.indptr, 1, b"il")
        indices = _describe(X.indices, 1, b"il")
        if indptr.shape[0] != view.n_rows + 1 or indptr.itemsize != 4 or indices.itemsize != 4:
            raise ValueError("Expected a CSR matrix with 32-bit indices.")
        view.indptr, view.indices = <const int*>indptr.data, <const int*>indices.data
    else:
        values = _describe(X, 2, b"fd")
        view.n_rows, view.n_cols = values.shape[0], values.shape[1]
        view.row_stride, view.col_stride = values.strides[0], values.strides[1]
    view.data, view.single = values.data, values.itemsize == 4
    return view


cdef const double* as_values(object array, intp length) except? NULL:
    if array is None:
        return NULL
    cdef Array values = _describe(array, 1, b"d")
    if values.shape[0] != length:
        raise ValueError(f"Expected {length} values, got {values.shape[0]}.")
    return <const double*>values.data


# A line is a run of adjacent values in X: a row in C order, a column in Fortran order.
cdef struct Lines:
    intp count
    intp length
    intp stride
    const intp* picks
    const double* shift
    const double* scale


cdef inline const stored* _line(const stored* x, const Lines* lines, intp i) noexcept nogil:
    return x + (lines.picks[i] if lines.picks else i) * lines.stride


cdef inline inlined _read(
    Vec[double]* out, const stored* line, const Lines* lines, intp i, intp j, int n,
    bint are_columns,
) noexcept nogil:
    """Shift and scale n values from position j of line i."""
    cdef bint whole = n == DOUBLE_LANES
    cdef Vec[double] v = load_wide(line + j) if whole else load_wide_first(line + j, n)
    if are_columns:
        if lines.shift:
            v = v - splat(lines.shift[i])
        if lines.scale:
            v = v * splat(lines.scale[i])
        if not whole:
            v = keep_first(v, n)
    else:
        if lines.shift:
            v = v - (load(lines.shift + j) if whole else load_first(lines.shift + j, n))
        if lines.scale:
            v = v * (load(lines.scale + j) if whole else load_first(lines.scale + j, n))
    out[0] = v


cdef inline inlined _copy_along(
    const stored* x, Lines lines, bint are_columns, real* out, intp stride, Vec[double]* poison,
) noexcept nogil:
    cdef intp i, j, whole = lines.length - lines.length % DOUBLE_LANES
    cdef intp ahead = _distance_ahead(&lines, are_columns)
    cdef const stored* line
    cdef Vec[double] v
    for i in range(lines.count):
        line = _line(x, &lines, i)
        if lines.picks:
            ahead = _line(x, &lines, min(i + 6, lines.count - 1)) - line
        for j from 0 <= j < whole by DOUBLE_LANES:
            prefetch(line + j + ahead)
            _read(&v, line, &lines, i, j, DOUBLE_LANES, are_columns)
            poison[0] = poison[0] | (v - v)
            store_narrow(out + i * stride + j, v)
        if whole < lines.length:
            prefetch(line + whole + ahead)
            _read(&v, line, &lines, i, whole, lines.length - whole, are_columns)
            poison[0] = poison[0] | (v - v)
            store_narrow(out + i * stride + whole, v)


cdef inline inlined _copy_square(
    const stored* x, const Lines* lines, intp i, intp j, int n_lines, int n_values,
    bint are_columns, real* out, intp stride, Vec[double]* poison,
) noexcept nogil:
    cdef Vec[double] square[DOUBLE_LANES]
    cdef const stored* line
    cdef int k
    for k in range(DOUBLE_LANES):
        square[k] = splat(0.0)
        if k < n_lines:
            line = _line(x, lines, i + k)
            if lines.picks:
                prefetch(_line(x, lines, min(i + k + DOUBLE_LANES, lines.count - 1)) + j)
            else:
                prefetch(line + j + _distance_ahead(lines, are_columns))
            _read(&square[k], line, lines, i + k, j, n_values, are_columns)
            poison[0] = poison[0] | (square[k] - square[k])
    transpose(&square[0])
    for k in range(DOUBLE_LANES):
        if k < n_values:
            store_narrow(out + (j + k) * stride + i, square[k])


cdef inline inlined _copy_across(
    const stored* x, Lines lines, bint are_columns, real* out, intp stride, Vec[double]* poison,
) noexcept nogil:
    cdef intp i, j
    cdef int n_lines, n_values
    for i from 0 <= i < lines.count by DOUBLE_LANES:
        n_lines = min(<intp>DOUBLE_LANES, lines.count - i)
        for j from 0 <= j < lines.length by DOUBLE_LANES:
            n_values = min(<intp>DOUBLE_LANES, lines.length - j)
            if n_lines == n_values == DOUBLE_LANES:
                _copy_square(
                    x, &lines, i, j, DOUBLE_LANES, DOUBLE_LANES, are_columns, out, stride, poison
                )
            else:
                _copy_square(x, &lines, i, j, n_lines, n_values, are_columns, out, stride, poison)


cdef inline intp _distance_ahead(const Lines* lines, bint are_columns) noexcept nogil:
    """Offset to prefetch: the same place in the rows that the next call will likely load."""
    return lines.length if are_columns else lines.count * lines.stride


cdef bint _transpose_plain(const stored* x, Lines rows, real* out, intp stride) noexcept nogil:
    """With no options to test, squares stay in registers."""
    cdef Vec[double] poison = splat(0.0)
    rows = Lines(rows.count, rows.length, rows.stride, NULL, NULL, NULL)
    _copy_across(x, rows, False, out, stride, &poison)
    return not any_nan(poison)


cdef bint _copy_lines(
    const stored* x, Lines lines, bint are_columns, bint across, real* out, intp stride
) noexcept nogil:
    cdef Vec[double] poison = splat(0.0)  # v - v is 0, or NaN where v is not finite
    if across and not (are_columns or lines.picks) and 2 <= lines.length == lines.stride <= 4:
        return _copy_narrow(x, lines, out, stride)
    cdef bint plain = not (are_columns or lines.picks or lines.shift or lines.scale)
    if across and plain and lines.length <= 64:  # longer rows would only wait for memory
        return _transpose_plain(x, lines, out, stride)
    if across and are_columns:
        _copy_across(x, lines, True, out, stride, &poison)
    elif across:
        _copy_across(x, lines, False, out, stride, &poison)
    elif are_columns:
        _copy_along(x, lines, True, out, stride, &poison)
    else:
        _copy_along(x, lines, False, out, stride, &poison)
    return not any_nan(poison)


cdef bint _copy_values(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp row_step, intp col_step,
) noexcept nogil:
    """One value at a time, for sparse and scattered storage."""
    cdef intp i, j, row, position = 0, end = 0
    cdef double value
    cdef bint finite = True
    for i in range(count):
        row = picks[start + i] if picks else start + i
        if X.sparse:
            position, end = X.indptr[row], X.indptr[row + 1]
        for j in range(X.n_cols):
            if not X.sparse:
                value = stored_value(X, row * X.row_stride + j * X.col_stride)
            elif position < end and X.indices[position] == j:
                value = stored_value(X, position)
                position += 1
            else:
                value = 0
            if shift:
                value -= shift[j]
            if scale:
                value *= scale[j]
            finite &= value - value == 0
            out[i * row_step + j * col_step] = <real>value
    return finite


cdef bint _gather_columns(
    const stored* x, Lines columns, real* out, intp row_step, intp col_step
) noexcept nogil:
    """Picked rows of Fortran order, a column at a time, so that each is read forwards."""
    cdef intp i, j, last = columns.count - 1
    cdef const stored* column
    cdef const stored* ahead
    cdef double value, shift, scale
    cdef bint finite = True
    for j in range(columns.count):
        column, ahead = x + j * columns.stride, x + min(j + 2, last) * columns.stride
        shift = columns.shift[j] if columns.shift else 0
        scale = columns.scale[j] if columns.scale else 1
        for i in range(columns.length):
            prefetch(ahead + columns.picks[i])
            value = (column[columns.picks[i]] - shift) * scale
            finite &= value - value == 0
            out[i * row_step + j * col_step] = <real>value
    return finite


cdef inline inlined _split_rows(
    const stored* x, intp width, Lines rows, real* out, intp stride, int* flawed
) noexcept nogil:
    cdef intp i, j
    cdef double value, shift, scale
    cdef int n_flawed = 0
    for j in range(width):
        shift = rows.shift[j] if rows.shift else 0
        scale = rows.scale[j] if rows.scale else 1
        for i in range(rows.count):
            value = (x[i * width + j] - shift) * scale
            n_flawed += value - value != 0
            out[j * stride + i] = <real>value
    flawed[0] = n_flawed


cdef bint _copy_narrow(const stored* x, Lines rows, real* out, intp stride) noexcept nogil:
    """Adjacent rows of 2 to 4 values, as a panel. A constant width lets the compiler vectorise."""
    cdef int flawed = 0
    if rows.length == 2:
        _split_rows(x, 2, rows, out, stride, &flawed)
    elif rows.length == 3:
        _split_rows(x, 3, rows, out, stride, &flawed)
    else:
        _split_rows(x, 4, rows, out, stride, &flawed)
    return not flawed


cdef bint _load(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp stride, bint as_panel,
) noexcept nogil:
    cdef intp i, offset = 0 if picks else start * X.row_stride
    cdef intp length = count if as_panel else X.n_cols
    cdef intp row_step = 1 if as_panel else stride, col_step = stride if as_panel else 1
    cdef intp last_vector = round_up(length, lanes(out)) - lanes(out)
    cdef bint by_rows = not X.sparse and X.col_stride == 1
    cdef bint by_columns = not X.sparse and X.row_stride == 1 and picks == NULL
    cdef Lines lines
    if length % lanes(out):
        for i in range(X.n_cols if as_panel else count):
            memset(out + i * stride + last_vector, 0, lanes(out) * sizeof(real))

    if by_columns and (as_panel or not by_rows):
        lines = Lines(X.n_cols, count, X.col_stride, NULL, shift, scale)
    elif by_rows:
        lines = Lines(count, X.n_cols, X.row_stride, NULL, shift, scale)
        if picks:
            lines.picks = picks + start
        by_columns = False
    elif not X.sparse and X.row_stride == 1:
        lines = Lines(X.n_cols, count, X.col_stride, picks + start, shift, scale)
        if X.single:
            return _gather_columns(<const float*>X.data, lines, out, row_step, col_step)
        return _gather_columns(<const double*>X.data, lines, out, row_step, col_step)
    else:
        return _copy_values(X, picks, start, count, shift, scale, out, row_step, col_step)

    cdef bint across = by_columns != as_panel
    if X.single:
        return _copy_lines(<const float*>X.data + offset, lines, by_columns, across, out, stride)
    return _copy_lines(<const double*>X.data + offset, lines, by_columns, across, out, stride)


cdef bint load_rows(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp stride,
) noexcept nogil:
    return _load(X, picks, start, count, shift, scale, out, stride, False)


cdef bint load_panel(
    const Matrix* X, const intp* picks, intp start, intp count,
    const double* shift, const double* scale, real* out, intp stride,
) noexcept nogil:
    return _load(X, picks, start, count, shift, scale, out, stride, True)
