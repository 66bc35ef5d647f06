"""Kernel functions, evaluated between two panels of rows at a time."""

import numpy as np

from libc.math cimport fabs, pow, sqrt
from libc.string cimport memset

from .matrix cimport load_panel, load_rows, stored_value
from .simd cimport (
    Vec, inlined, lane_max, lanes, load, muladd, real, round_up, splat, store, vexp, vmax, vmin,
)
from .tiles cimport clear_tile, multiply
from .user cimport as_user_function, call_pair, has_failed

cdef dict KINDS = {
    "linear": LINEAR, "poly": POLYNOMIAL, "rbf": RBF, "sigmoid": SIGMOID,
    "compiled": COMPILED, "precomputed": PRECOMPUTED,
}

# Beyond this squared length, |a|² + |b|² - 2ab loses over 1e-11, so close pairs are subtracted.
cdef double FAR_SQUARE = 1e5
cdef double EXP_UNDERFLOW = 750
cdef double LINEAR_ERROR = 0.1, UNDERFLOW = 1e-20
cdef double HOPELESS_SQUARE = 2e6  # from here, the bound on a float32 RBF value's error exceeds 1
cdef double SUM_ROUNDING = 8 + PANEL  # roundings in exp, and in a sum over one panel


# A sparse panel, spread out so that one load reads a column of all its rows. `slots` is never
# cleared: an entry counts only where `columns` points back to it.
cdef struct Table:
    unsigned size  # slot 0 is a column of zeros
    unsigned* slots  # (n_features,)
    int* columns  # (size,)
    char* values  # (size, stride)


cdef inline unsigned _slot_of(const Table* table, int column) noexcept nogil:
    cdef unsigned slot = table.slots[column]
    slot &= -<unsigned>(slot < table.size)
    return slot & -<unsigned>(table.columns[slot] == column)


cdef inline intp _table_capacity(const Matrix* X, intp depth) noexcept nogil:
    return 1 + min(X.n_cols, PANEL * depth, <intp>X.indptr[X.n_rows])


cdef void _fill_table(Table* table, const Panel* panel, real* values, double scale) noexcept nogil:
    cdef const Matrix* X = panel.X
    cdef intp i, position, stride = panel.stride
    cdef unsigned slot
    table.size, table.columns[0] = 1, -1
    memset(values, 0, stride * sizeof(real))
    for i in range(panel.count):
        for position in range(X.indptr[panel.rows[i]], X.indptr[panel.rows[i] + 1]):
            slot = _slot_of(table, X.indices[position])
            if not slot:
                slot = table.slots[X.indices[position]] = table.size
                table.columns[slot] = X.indices[position]
                table.size += 1
                memset(values + slot * stride, 0, stride * sizeof(real))
            values[slot * stride + i] = <real>(stored_value(X, position) * scale)


cdef inline inlined _sparse_strip(
    int vectors, const Matrix* X, intp row, double scale, const Table* table, const real* values,
    intp stride, real* out,
) noexcept nogil:
    cdef Vec[real] sums[8]
    cdef Vec[real] factor
    cdef const real* column
    cdef intp position
    cdef int v
    clear_tile(&sums[0], vectors)
    for position in range(X.indptr[row], X.indptr[row + 1]):
        column = values + _slot_of(table, X.indices[position]) * stride
        factor = splat(<real>(stored_value(X, position) * scale))
        for v in range(vectors):
            sums[v] = muladd(factor, load(column + v * lanes(out)), sums[v])
    for v in range(vectors):
        store(out + v * lanes(out), sums[v])


cdef void _sparse_products(const Panel* a, const Panel* b, double scale, real* out) noexcept nogil:
    cdef Table table = (<const Table*>b.values)[0]
    cdef Matrix X = a.X[0]
    cdef const real* values = <const real*>table.values
    cdef intp i, j, width = lanes(out), stride = b.stride, end = round_up(b.count, lanes(out))
    for i in range(a.count):
        j = 0
        while j < end:
            if 8 * width <= PANEL and end - j >= 8 * width:
                _sparse_strip(8, &X, a.rows[i], scale, &table, values + j, stride, out + j)
                j += 8 * width
            elif end - j >= 4 * width:
                _sparse_strip(4, &X, a.rows[i], scale, &table, values + j, stride, out + j)
                j += 4 * width
            else:
                _sparse_strip(1, &X, a.rows[i], scale, &table, values + j, stride, out + j)
                j += width
        out += PANEL


cdef bint _pack_sparse(Panel* panel, double scale) noexcept nogil:
    cdef const Matrix* X = panel.X
    cdef intp i, position
    cdef double value, total, poison = 0
    memset(panel.squares, 0, sizeof(panel.squares))
    for i in range(panel.count):
        total = 0
        for position in range(X.indptr[panel.rows[i]], X.indptr[panel.rows[i] + 1]):
            value = stored_value(X, position) * scale
            total += value * value
        poison += total - total
        set_item(panel.squares, i, total, panel.single)
        panel.largest_square = max(panel.largest_square, total)
    return poison == 0


cdef bint _pack_dense(Kernel kernel, Panel* panel, real* values) noexcept nogil:
    cdef const double* shift = &kernel.shift[0] if kernel.shift is not None else NULL
    cdef const double* scales = &kernel.scales[0] if kernel.scale != 1 else NULL
    cdef intp i, k, stride = panel.stride, d = kernel.n_features
    cdef const intp* rows = panel.rows
    cdef bint finite = load_panel(panel.X, rows, 0, panel.count, shift, scales, values, stride)
    cdef Vec[real] value, total, largest = splat(<real>0)
    for i from 0 <= i < panel.count by lanes(values):
        total = splat(<real>0)
        for k in range(d):
            value = load(values + k * stride + i)
            total = muladd(value, value, total)
        store(<real*>panel.squares + i, total)
        largest = vmax(total, largest)
    panel.largest_square = lane_max(largest)
    return finite


cdef double _squared_distance(
    Kernel kernel, const Panel* a, intp i, const Panel* b, intp j
) noexcept nogil:
    """By direct differences of the rows as they were given."""
    cdef const Matrix* A = a.X
    cdef const Matrix* B = b.X
    cdef intp p, q, p_end, q_end, column
    cdef double difference, total = 0
    p, p_end = _extent(A, a.rows[i])
    q, q_end = _extent(B, b.rows[j])
    while p < p_end or q < q_end:
        column = min(_column_at(A, p, p_end), _column_at(B, q, q_end))
        difference = _take(A, a.rows[i], column, &p, p_end) - _take(B, b.rows[j], column, &q, q_end)
        total += (difference * kernel.scale) * (difference * kernel.scale)
    return total


cdef inline (intp, intp) _extent(const Matrix* X, intp row) noexcept nogil:
    if X.sparse:
        return X.indptr[row], X.indptr[row + 1]
    return 0, X.n_cols


cdef inline intp _column_at(const Matrix* X, intp position, intp end) noexcept nogil:
    if position == end:
        return X.n_cols
    return X.indices[position] if X.sparse else position


cdef inline double _take(
    const Matrix* X, intp row, intp column, intp* position, intp end
) noexcept nogil:
    """The row's value in this column, moving `position` past it if it is stored."""
    if _column_at(X, position[0], end) != column:
        return 0
    position[0] += 1
    if X.sparse:
        return stored_value(X, position[0] - 1)
    return stored_value(X, row * X.row_stride + column * X.col_stride)


cdef void _mend_far_products(
    Kernel kernel, const Panel* a, const Panel* b, double* block
) noexcept nogil:
    """Turn products into RBF exponents, without cancellation where the value will matter."""
    cdef intp i, j
    cdef double squares, exponent
    for i in range(a.count):
        for j in range(b.count):
            squares = a.squares[i] + b.squares[j]
            exponent = block[i * PANEL + j] - squares / 2
            if squares > FAR_SQUARE and not exponent < -EXP_UNDERFLOW - 1e-9 * squares:
                exponent = -_squared_distance(kernel, a, i, b, j) / 2
            block[i * PANEL + j] = exponent


cdef inline Vec[real] _power(Vec[real] base, intp degree) noexcept nogil:
    cdef Vec[real] result = base if degree & 1 else splat(<real>1)
    while degree > 1:
        degree >>= 1
        base = base * base
        if degree & 1:
            result = result * base
    return result


cdef void _evaluate(Kernel kernel, const Panel* a, const Panel* b, real* block) noexcept nogil:
    cdef intp i, j, count = b.count, degree = kernel.degree
    cdef Vec[real] value, square, zero = splat(<real>0), one = splat(<real>1)
    cdef Vec[real] coef0 = splat(<real>kernel.coef0), half = splat(<real>-0.5)
    cdef real* row
    if kernel.sparse:
        _sparse_products(a, b, kernel.scale, block)
    else:
        multiply(
            block, PANEL, <const real*>a.values, 1, a.stride, <const real*>b.values, b.stride,
            a.count, count, kernel.n_features, False,
        )
    if real is double and kernel.kind == RBF:
        if min(a.largest_square, b.largest_square) > FAR_SQUARE:
            _mend_far_products(kernel, a, b, <double*>block)
            half = zero

    for i in range(a.count):
        row = block + i * PANEL
        if kernel.kind == RBF:
            square = splat((<const real*>a.squares)[i])
            for j from 0 <= j < count by lanes(block):
                value = muladd(square + load(<const real*>b.squares + j), half, load(row + j))
                store(row + j, vexp(vmin(zero, value)))
        elif kernel.kind == POLYNOMIAL:
            for j from 0 <= j < count by lanes(block):
                store(row + j, _power(load(row + j) + coef0, degree))
        elif kernel.kind == SIGMOID:
            for j from 0 <= j < count by lanes(block):
                value = load(row + j) + coef0
                store(row + j, one - (one + one) / (vexp(value + value) + one))


cdef void _look_up(Kernel kernel, const Panel* a, const Panel* b, double* block) noexcept nogil:
    """Kernels without a formula: the user's function, or entry [a, b] of the given matrix."""
    cdef intp i, j, count = b.count, stride = round_up(kernel.n_features, PADDING)
    cdef Matrix given = a.X[0]
    cdef UserFunction function = kernel.function
    cdef const double* first = <const double*>a.values
    cdef const double* second = <const double*>b.values
    for i in range(a.count):
        memset(block + count, 0, (b.stride - count) * sizeof(double))
        if kernel.kind == PRECOMPUTED:
            for j in range(count):
                block[j] = stored_value(
                    &given, a.rows[i] * given.row_stride + b.rows[j] * given.col_stride
                )
        elif has_failed(&function):
            memset(block, 0, count * sizeof(double))
        else:
            for j in range(count):
                block[j] = call_pair(&function, first + i * stride, second + j * stride)
        block += PANEL


cdef class Kernel:
    """A kernel function, for rows stored like those of X.

    `shift` is subtracted from dense rows. "compiled" calls `function`, from ``running``.
    """

    def __init__(self, str name, X, double gamma=1, intp degree=1, double coef0=0, shift=None,
                 function=None):
        self.kind, self.n_features = KINDS[name], X.shape[1]
        self.has_formula = self.kind != COMPILED and self.kind != PRECOMPUTED
        self.sparse = self.has_formula and not isinstance(X, np.ndarray)
        self.depth = np.diff(X.indptr).max(initial=1) if self.sparse else self.n_features
        self.degree = degree if self.kind == POLYNOMIAL else 1
        self.coef0 = coef0 if self.kind == POLYNOMIAL or self.kind == SIGMOID else 0
        # Scaling the rows keeps them within float32's range, whatever their units.
        self.scale = 1 if self.kind == LINEAR else sqrt(gamma) * sqrt(2 if self.kind == RBF else 1)
        self.shift = shift
        if shift is not None and (self.sparse or self.shift.shape[0] != self.n_features):
            raise ValueError(f"Only dense rows of {self.shift.shape[0]} features can be shifted.")
        if self.has_formula and not self.sparse:
            self.scales = np.full(self.n_features, self.scale)
        if self.kind == COMPILED:
            self.function = as_user_function(function, self.n_features)

        self.rounding = SUM_ROUNDING
        if self.has_formula:  # a dot product, and its inputs
            self.rounding += <double>self.degree * (self.depth + 4)
        if self.sparse:
            self.cost = 16 + 4.0 * X.nnz / max(X.shape[0], 1)
        elif self.kind == COMPILED:
            self.cost = 200 + 16 * self.depth
        else:
            self.cost = 16 + self.depth if self.has_formula else 32

    cdef intp panel_bytes(self, intp count) noexcept nogil:
        """Of the `values` of a panel of at most `count` rows."""
        if self.sparse or self.kind == PRECOMPUTED:
            return 0
        return 8 * round_up(min(count, <intp>PANEL), PADDING) * round_up(self.n_features, PADDING)

    cdef intp table_bytes(self, const Matrix* X) noexcept nogil:
        """Of a table for any panel of X."""
        cdef intp row, depth = 0
        if not self.sparse:
            return 0
        for row in range(X.n_rows):
            depth = max(depth, X.indptr[row + 1] - X.indptr[row])
        return round_up(4 * X.n_cols + (4 + 8 * PANEL) * _table_capacity(X, depth) + 256, 64)

    cdef bint pack(
        self, Panel* panel, const Matrix* X, const intp* picks, intp start, intp count, bint single
    ) noexcept nogil:
        """Load rows as the loaders do, into a panel whose `values` are set. True if finite."""
        cdef intp i
        panel.X, panel.count, panel.single = X, count, single
        panel.stride, panel.largest_square = round_up(count, PADDING), 0
        for i in range(count):
            panel.rows[i] = picks[start + i] if picks else start + i
        if self.kind == PRECOMPUTED:
            return True
        if self.kind == COMPILED:
            return load_rows(
                X, picks, start, count, NULL, NULL, <double*>panel.values,
                round_up(self.n_features, PADDING),
            )
        if self.sparse:
            return _pack_sparse(panel, self.scale)
        if single:
            return _pack_dense(self, panel, <float*>panel.values)
        return _pack_dense(self, panel, <double*>panel.values)

    cdef void tabulate(self, Panel* panel, char* memory) noexcept nogil:
        """Make a packed panel fit to be the second argument of `evaluate`."""
        if not self.sparse:
            return
        cdef const Matrix* X = panel.X
        cdef Table* table = <Table*>memory
        cdef intp i, depth = 0
        for i in range(panel.count):
            depth = max(depth, X.indptr[panel.rows[i] + 1] - X.indptr[panel.rows[i]])
        table.slots = <unsigned*>(memory + 64)
        table.columns = <int*>(table.slots + X.n_cols)
        table.values = <char*>round_up(<intp>(table.columns + _table_capacity(X, depth)), 64)
        panel.values = memory
        if panel.single:
            _fill_table(table, panel, <float*>table.values, self.scale)
        else:
            _fill_table(table, panel, <double*>table.values, self.scale)

    cdef void evaluate(self, const Panel* a, const Panel* b, char* block) noexcept nogil:
        """block[i * PANEL + j] = k(row i of a, row j of b), in the panels' type."""
        if not self.has_formula:
            _look_up(self, a, b, <double*>block)
        elif a.single:
            _evaluate(self, a, b, <float*>block)
        else:
            _evaluate(self, a, b, <double*>block)

    cdef double magnitude(self, const Panel* panel, intp i) noexcept nogil:
        """m(x), where k(a, b) is off by at most rounding * unit roundoff * m(a) * m(b)."""
        cdef const double* row
        cdef intp position = panel.rows[i] * (panel.X.row_stride + panel.X.col_stride)
        if self.kind == PRECOMPUTED:
            return sqrt(fabs(stored_value(panel.X, position)))
        if self.kind == COMPILED:
            row = <const double*>panel.values + i * round_up(self.n_features, PADDING)
            return sqrt(fabs(call_pair(&self.function, row, row)))
        cdef double square = get_item(panel.squares, i, panel.single) + fabs(self.coef0)
        if self.kind == RBF:  # where one row is much the longer, the value itself is tiny
            square = (self.depth + 4) * (3 * min(square, HOPELESS_SQUARE) + 2)
            return sqrt((square + SUM_ROUNDING) / self.rounding)
        if self.kind == SIGMOID:
            return sqrt(square + 1)
        return sqrt(square if self.degree == 1 else pow(square, self.degree))
