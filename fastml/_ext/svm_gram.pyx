"""The kernel matrix of the training rows, which is never held whole."""

import numpy as np

from libc.string cimport memcpy, memset

from .matrix cimport as_matrix, load_rows, stored_value
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, Vec, ceil_div, lane_sum, lanes, load, muladd, real, round_up, splat,
    store, transpose,
)
from .svm_kernel cimport BLOCK_BYTES, LINEAR, PADDING, PANEL, RBF, item_bytes, set_item
from .threads cimport carve
from .tiles cimport multiply

cdef enum:
    SOURCE_PANELS = 8  # enough rows to outweigh packing the columns once more for each such group
    SOURCE_ROWS = SOURCE_PANELS * PANEL
    CALLBACK_VALUES = 1 << 20  # in one result of a Python kernel
    CALLBACK_SIDE = 1 << 10
    LINEAR_TASK_ROWS = 256

cdef enum Operation:
    FILL
    FILL_SQUARE
    ACCUMULATE
    PROJECT


cdef class Gram(Job):
    """Blocks of a kernel matrix, and its products with vectors. One thread may call at a time."""

    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil:
        pass

    cdef void fill_square(self, const intp* rows, intp n, char** out) noexcept nogil:
        self.fill(rows, n, rows, n, out)

    cdef void accumulate(
        self, const intp* rows, intp m, const intp* columns, intp n, Product product
    ) noexcept nogil:
        pass

    cdef void share(
        self, Job job, intp n_tasks, double work, char* scratch, intp scratch_bytes
    ) noexcept nogil:
        cdef intp index
        if self.threaded and not self.stopped():
            with gil:
                try:
                    job.run(n_tasks, work, scratch_bytes)
                except BaseException as error:
                    self.error = error
            return
        for index in range(n_tasks):
            if index % 8 == 0 and self.stopped():
                return
            job.task(index, scratch)

    cdef bint stopped(self) noexcept nogil:
        return self.error is not None or (self.host is not None and self.host.interrupted())


cdef class PanelGram(Gram):
    """For a `Kernel` on the rows of X. Each task takes one panel of columns."""

    cdef Kernel kernel
    cdef object data, memory
    cdef Matrix X
    cdef Panel sources[SOURCE_PANELS]
    cdef double factors[2 * SOURCE_ROWS]  # coefficients, then weights; floats where `single`
    cdef double[::1] weights  # the linear kernel's Σ coef[i] X[rows[i]]; zeros between calls
    cdef char* own_scratch
    cdef intp scratch_bytes
    # The call in progress.
    cdef Operation operation
    cdef intp n_sources, n_columns
    cdef const intp* columns
    cdef char** lines
    cdef intp corner  # of the part of a square that is left
    cdef Product product

    def __init__(self, Kernel kernel, X):
        self.kernel, self.data, self.X = kernel, X, as_matrix(X)
        if self.X.n_cols != kernel.n_features or (kernel.sparse and not self.X.sparse):
            raise ValueError("The kernel was prepared for other rows.")
        self.n_rows, self.cost, self.rounding = self.X.n_rows, kernel.cost, kernel.rounding
        self.is_linear, self.is_rbf = kernel.kind == LINEAR, kernel.kind == RBF
        # Sparse rows gain too little from float32 to repay checking them in float64.
        self.prefers_single = kernel.has_formula and not (self.is_linear or kernel.sparse)
        if self.is_linear:
            self.weights = np.zeros(round_up(self.X.n_cols, PADDING))
        cdef intp i, panel_bytes = kernel.panel_bytes(self.n_rows)
        cdef intp n_panels = min(<intp>SOURCE_PANELS, ceil_div(self.n_rows, PANEL))
        self.scratch_bytes = BLOCK_BYTES + panel_bytes + kernel.table_bytes(&self.X)
        cdef char[::1] memory = np.empty(n_panels * panel_bytes + self.scratch_bytes + 64, np.int8)
        self.memory, self.own_scratch = memory, <char*>round_up(<intp>&memory[0], 64)
        for i in range(n_panels):
            self.sources[i].values = carve(&self.own_scratch, panel_bytes)

    def copy(self):
        """The same matrix, for another thread to use."""
        return PanelGram(self.kernel, self.data)

    def magnitudes(self):
        """Each row's `Kernel.magnitude`, which is about the root of its diagonal entry."""
        cdef double[::1] out = np.empty(self.n_rows)
        cdef Panel* panel = &self.sources[0]
        cdef intp i, start
        for start in range(0, self.n_rows, PANEL):
            self.kernel.pack(panel, &self.X, NULL, start, min(self.n_rows - start, PANEL), False)
            for i in range(panel.count):
                out[start + i] = self.kernel.magnitude(panel, i)
        return out.base

    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil:
        cdef intp first
        self.columns, self.n_columns = columns, n
        for first from 0 <= first < m by SOURCE_ROWS:
            self.pack_sources(rows + first, m - first)
            self.lines = out + first
            self.launch(FILL, PANEL, self.n_sources * self.cost / 8)

    cdef void fill_square(self, const intp* rows, intp n, char** out) noexcept nogil:
        cdef intp first
        for first from 0 <= first < n by SOURCE_ROWS:
            self.columns, self.n_columns = rows + first, n - first
            self.pack_sources(rows + first, n - first)
            self.lines, self.corner = out + first, first
            self.launch(FILL_SQUARE, PANEL, self.n_sources * self.cost / 8)

    cdef void accumulate(
        self, const intp* rows, intp m, const intp* columns, intp n, Product product
    ) noexcept nogil:
        cdef intp i, first
        self.columns, self.n_columns, self.product = columns, n, product
        if self.is_linear:
            self.add_to_weights(rows, product.coef, m)
            self.launch(PROJECT, LINEAR_TASK_ROWS, self.cost)
            self.clear_weights(rows, m)
            return
        for first from 0 <= first < m by SOURCE_ROWS:
            self.pack_sources(rows + first, m - first)
            for i in range(self.n_sources):
                set_item(self.factors, i, product.coef[first + i], self.single)
                if product.sizes:
                    set_item(self.factors, SOURCE_ROWS + i, product.weights[first + i], self.single)
            self.launch(ACCUMULATE, PANEL, (self.n_sources + 16) * self.cost / 8)

    cdef void pack_sources(self, const intp* rows, intp available) noexcept nogil:
        cdef intp first
        self.n_sources = 0 if self.stopped() else min(available, SOURCE_ROWS)
        for first from 0 <= first < self.n_sources by PANEL:
            self.kernel.pack(
                &self.sources[first // PANEL], &self.X, rows, first,
                min(self.n_sources - first, PANEL), self.single,
            )

    cdef void launch(self, Operation operation, intp task_columns, double work) noexcept nogil:
        cdef intp n_tasks = ceil_div(self.n_columns, task_columns)
        self.operation = operation
        self.share(self, n_tasks, self.n_columns * work, self.own_scratch, self.scratch_bytes)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        if self.operation == PROJECT:
            self.project(index * LINEAR_TASK_ROWS, <double*>scratch)
            return
        if self.operation == FILL_SQUARE:  # the longest tasks go first
            index = (self.n_columns - 1) // PANEL - index
        cdef char* block = carve(&scratch, BLOCK_BYTES)
        cdef intp first, start = index * PANEL, count = min(self.n_columns - start, PANEL)
        cdef Panel panel
        cdef Panel* source
        panel.values = carve(&scratch, self.kernel.panel_bytes(self.n_rows))
        self.kernel.pack(&panel, &self.X, self.columns, start, count, self.single)
        self.kernel.tabulate(&panel, scratch)
        for first from 0 <= first < self.n_sources by PANEL:
            if self.operation == FILL_SQUARE and first > start:
                return
            source = &self.sources[first // PANEL]
            self.kernel.evaluate(source, &panel, block)
            if self.operation == FILL:
                _copy_out(block, source.count, count, self.lines + first, start, self.single)
            elif self.operation == FILL_SQUARE:
                self.copy_both_ways(block, first, source.count, start, count)
            elif self.single:
                _add_up(
                    <float*>block, <float*>self.factors + first, source.count, count,
                    &self.product, start,
                )
            else:
                _add_up(
                    <double*>block, &self.factors[first], source.count, count, &self.product, start
                )

    cdef void copy_both_ways(
        self, const char* block, intp first, intp m, intp start, intp n
    ) noexcept nogil:
        _copy_out(block, m, n, self.lines + first, self.corner + start, self.single)
        if first == start:
            return
        if self.single:
            _copy_transposed(<float*>block, n, <float**>self.lines + start, self.corner + first)
        else:
            _copy_transposed(<double*>block, n, <double**>self.lines + start, self.corner + first)

    cdef void add_to_weights(self, const intp* rows, const double* coef, intp m) noexcept nogil:
        cdef Matrix X = self.X
        cdef double* weights = &self.weights[0]
        cdef double* loaded = <double*>self.own_scratch
        cdef intp i, position, count, stride = self.weights.shape[0]
        if self.kernel.sparse:
            for i in range(m):
                for position in range(X.indptr[rows[i]], X.indptr[rows[i] + 1]):
                    weights[X.indices[position]] += coef[i] * stored_value(&X, position)
            return
        for i from 0 <= i < m by PADDING:
            count = min(m - i, PADDING)
            load_rows(&X, rows, i, count, self.shift(), NULL, loaded, stride)
            multiply(weights, 0, coef + i, 0, 1, loaded, stride, 1, X.n_cols, count, True)

    cdef void clear_weights(self, const intp* rows, intp m) noexcept nogil:
        cdef intp i, position
        if not self.kernel.sparse:
            memset(&self.weights[0], 0, self.weights.shape[0] * sizeof(double))
            return
        for i in range(m):
            for position in range(self.X.indptr[rows[i]], self.X.indptr[rows[i] + 1]):
                self.weights[self.X.indices[position]] = 0

    cdef void project(self, intp start, double* loaded) noexcept nogil:
        """Add each row's product with the weights to its sum."""
        cdef Matrix X = self.X
        cdef const double* weights = &self.weights[0]
        cdef const intp* rows = self.columns
        cdef intp i, j, k, count, stride = self.weights.shape[0], d = X.n_cols
        cdef intp stop = min(start + LINEAR_TASK_ROWS, self.n_columns)
        cdef double total
        cdef Vec[double] totals
        if self.kernel.sparse:
            for i in range(start, stop):
                total = 0
                for k in range(X.indptr[rows[i]], X.indptr[rows[i] + 1]):
                    total += weights[X.indices[k]] * stored_value(&X, k)
                self.product.sums[i] += total
            return
        for i from start <= i < stop by PADDING:
            count = min(stop - i, PADDING)
            load_rows(&X, rows, i, count, self.shift(), NULL, loaded, stride)
            for j in range(count):
                totals = splat(0.0)
                for k from 0 <= k < d by DOUBLE_LANES:
                    totals = muladd(load(weights + k), load(loaded + j * stride + k), totals)
                self.product.sums[i + j] += lane_sum(totals)

    cdef const double* shift(self) noexcept nogil:
        return &self.kernel.shift[0] if self.kernel.shift is not None else NULL


cdef void _copy_out(
    const char* block, intp m, intp n, char** lines, intp start, bint single
) noexcept nogil:
    cdef intp i, size = item_bytes(single)
    for i in range(m):
        memcpy(lines[i] + start * size, block + i * PANEL * size, n * size)
        if n % PADDING:
            memset(lines[i] + (start + n) * size, 0, (round_up(n, PADDING) - n) * size)


cdef void _copy_transposed(const real* block, intp n, real** lines, intp start) noexcept nogil:
    """lines[j][start + i] = block[i, j], for a block of full height."""
    cdef Vec[real] square[FLOAT_LANES]
    cdef intp i, j, k
    for j from 0 <= j < n by lanes(block):
        for i from 0 <= i < PANEL by lanes(block):
            for k in range(lanes(block)):
                square[k] = load(block + (i + k) * PANEL + j)
            transpose(&square[0])
            for k in range(lanes(block)):
                if j + k < n:
                    store(lines[j + k] + start + i, square[k])


cdef void _add_up(
    const real* block, const real* factors, intp m, intp n, const Product* product, intp start
) noexcept nogil:
    cdef real sums[2 * PANEL]
    cdef intp j, n_lines = 2 if product.sizes else 1
    multiply(&sums[0], PANEL, factors, SOURCE_ROWS, 1, block, PANEL, n_lines, n, m, False)
    for j in range(n):
        product.sums[start + j] += sums[j]
    for j in range(n if product.sizes else 0):
        product.sizes[start + j] += sums[PANEL + j]


cdef class CallbackGram(Gram):
    """For a Python function ``entries(rows, columns)``, which is asked for large blocks."""

    cdef object entries

    def __init__(self, entries, intp n_rows):
        self.entries, self.n_rows = entries, n_rows
        self.cost, self.rounding = 1000, PANEL

    def magnitudes(self):
        """The root of each diagonal entry."""
        groups = np.array_split(np.arange(self.n_rows), ceil_div(self.n_rows, 4 * PANEL))
        return np.sqrt(np.abs(np.concatenate([self.entries(g, g).diagonal() for g in groups])))

    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil:
        with gil:
            _call_back(self, rows, NULL, m, columns, n, out, NULL)

    cdef void accumulate(
        self, const intp* rows, intp m, const intp* columns, intp n, Product product
    ) noexcept nogil:
        with gil:
            _call_back(self, rows, product.coef, m, columns, n, NULL, product.sums)


cdef void _call_back(
    CallbackGram gram, const intp* rows, const double* coef, intp m, const intp* columns, intp n,
    char** lines, double* sums,
) noexcept:
    cdef intp i, j, first, start, height, count
    cdef intp width = CALLBACK_VALUES // min(max(m, 1), CALLBACK_SIDE) // PADDING * PADDING
    cdef const double[:, ::1] block
    try:
        for first from 0 <= first < m by CALLBACK_SIDE:
            for start from 0 <= start < n by width:
                if gram.stopped():
                    return
                height, count = min(m - first, CALLBACK_SIDE), min(n - start, width)
                block = gram.entries(_listed(rows + first, height), _listed(columns + start, count))
                if block.shape[0] != height or block.shape[1] != count:
                    raise ValueError(f"Expected {height} x {count} kernel values.")
                for i in range(height):
                    if lines:
                        _copy_out(<char*>&block[i, 0], 1, count, lines + first + i, start, False)
                        continue
                    for j in range(count):
                        sums[start + j] += coef[first + i] * block[i, j]
    except BaseException as error:
        gram.error = error


cdef object _listed(const intp* values, intp count):
    cdef intp[::1] copy = np.empty(count, np.intp)
    memcpy(&copy[0], values, count * sizeof(intp))
    return copy.base
