"""The kernel matrix of the training rows, which is never held whole, and a cache of its rows."""

import numpy as np

from libc.string cimport memcpy, memset

from .matrix cimport as_matrix, load_rows, stored_value
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, lane_sum, load, load_wide, muladd, real, round_up, splat, store,
)
from .svm_kernel cimport BLOCK_BYTES, LINEAR, PADDING, PANEL, item_bytes, set_item
from .threads cimport carve
from .tiles cimport multiply

cdef enum:
    SOURCE_PANELS = 8  # enough rows to outweigh packing the columns once more for each such group
    CALLBACK_VALUES = 1 << 20  # in one result of a Python kernel
    CALLBACK_SIDE = 1 << 10
    LINEAR_TASK_ROWS = 256

cdef enum Operation:
    FILL
    ACCUMULATE
    PROJECT


cdef class Gram(Job):
    """Blocks of a kernel matrix, and its products with vectors. One thread may call at a time."""

    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil:
        pass

    cdef void accumulate(
        self, const intp* rows, const double* coef, intp m, const intp* columns, intp n, double* out
    ) noexcept nogil:
        pass

    cdef bint stopped(self) noexcept nogil:
        return self.error is not None or (self.host is not None and self.host.interrupted())


cdef class PanelGram(Gram):
    """For a `Kernel` on the rows of X. Each task takes one panel of columns."""

    cdef Kernel kernel
    cdef object data, memory
    cdef Matrix X
    cdef Panel sources[SOURCE_PANELS]
    cdef double coef[SOURCE_PANELS * PANEL]  # floats where `single`
    cdef double[::1] weights  # the linear kernel's Σ coef[i] X[rows[i]]; zeros between calls
    cdef char* own_scratch
    cdef intp scratch_bytes
    # The call in progress.
    cdef Operation operation
    cdef intp n_sources, n_columns
    cdef const intp* columns
    cdef char** lines
    cdef double* sums

    def __init__(self, Kernel kernel, X):
        self.kernel, self.data, self.X = kernel, X, as_matrix(X)
        if self.X.n_cols != kernel.n_features or (kernel.sparse and not self.X.sparse):
            raise ValueError("The kernel was prepared for other rows.")
        self.n_rows, self.cost, self.rounding = self.X.n_rows, kernel.cost, kernel.rounding
        self.is_linear = kernel.kind == LINEAR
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
        for first from 0 <= first < m by SOURCE_PANELS * PANEL:
            self.pack_sources(rows + first, m - first)
            self.lines = out + first
            self.launch(FILL, PANEL, self.n_sources * self.cost / 8)

    cdef void accumulate(
        self, const intp* rows, const double* coef, intp m, const intp* columns, intp n, double* out
    ) noexcept nogil:
        cdef intp i, first
        self.columns, self.n_columns, self.sums = columns, n, out
        if self.is_linear:
            self.add_to_weights(rows, coef, m)
            self.launch(PROJECT, LINEAR_TASK_ROWS, self.cost)
            self.clear_weights(rows, m)
            return
        for first from 0 <= first < m by SOURCE_PANELS * PANEL:
            self.pack_sources(rows + first, m - first)
            for i in range(self.n_sources):
                set_item(self.coef, i, coef[first + i], self.single)
            self.launch(ACCUMULATE, PANEL, (self.n_sources + 16) * self.cost / 8)

    cdef void pack_sources(self, const intp* rows, intp available) noexcept nogil:
        cdef intp first
        self.n_sources = 0 if self.stopped() else min(available, SOURCE_PANELS * PANEL)
        for first from 0 <= first < self.n_sources by PANEL:
            self.kernel.pack(
                &self.sources[first // PANEL], &self.X, rows, first,
                min(self.n_sources - first, PANEL), self.single,
            )

    cdef void launch(self, Operation operation, intp task_columns, double work) noexcept nogil:
        cdef intp index, n_tasks = ceil_div(self.n_columns, task_columns)
        self.operation = operation
        if self.threaded and not self.stopped():
            with gil:
                try:
                    self.run(n_tasks, self.n_columns * work, self.scratch_bytes)
                except BaseException as error:
                    self.error = error
            return
        for index in range(n_tasks):
            if index % 8 == 0 and self.stopped():
                return
            self.task(index, self.own_scratch)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        if self.operation == PROJECT:
            self.project(index * LINEAR_TASK_ROWS, <double*>scratch)
            return
        cdef char* block = carve(&scratch, BLOCK_BYTES)
        cdef intp first, start = index * PANEL, count = min(self.n_columns - start, PANEL)
        cdef Panel panel
        cdef Panel* source
        panel.values = carve(&scratch, self.kernel.panel_bytes(self.n_rows))
        self.kernel.pack(&panel, &self.X, self.columns, start, count, self.single)
        self.kernel.tabulate(&panel, scratch)
        for first from 0 <= first < self.n_sources by PANEL:
            source = &self.sources[first // PANEL]
            self.kernel.evaluate(source, &panel, block)
            if self.operation == FILL:
                _copy_out(block, source.count, count, self.lines + first, start, self.single)
            elif self.single:
                _add_up(
                    <float*>block, <float*>self.coef + first, source.count, count,
                    self.sums + start,
                )
            else:
                _add_up(<double*>block, &self.coef[first], source.count, count, self.sums + start)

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
                self.sums[i] += total
            return
        for i from start <= i < stop by PADDING:
            count = min(stop - i, PADDING)
            load_rows(&X, rows, i, count, self.shift(), NULL, loaded, stride)
            for j in range(count):
                totals = splat(0.0)
                for k from 0 <= k < d by DOUBLE_LANES:
                    totals = muladd(load(weights + k), load(loaded + j * stride + k), totals)
                self.sums[i + j] += lane_sum(totals)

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


cdef void _add_up(const real* block, const real* coef, intp m, intp n, double* out) noexcept nogil:
    cdef real sums[PANEL]
    cdef intp j
    multiply(&sums[0], 0, coef, 0, 1, block, PANEL, 1, n, m, False)
    for j in range(n):
        out[j] += sums[j]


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
        self, const intp* rows, const double* coef, intp m, const intp* columns, intp n, double* out
    ) noexcept nogil:
        with gil:
            _call_back(self, rows, coef, m, columns, n, NULL, out)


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


cdef class RowCache:
    """Rows of the kernel matrix among a list of rows, which are known by their positions in it."""

    def __init__(self, intp n_bytes, intp max_length):
        cdef char[::1] memory = np.empty(n_bytes + 64, np.int8)
        self.memory, self.n_bytes = memory, n_bytes
        self.values = <char*>round_up(<intp>&memory[0], 64)
        self.slot_of, self.owner, self.last_use, self.missing, self.missing_lines = np.empty(
            (5, max_length), np.intp
        )

    cdef void clear(self, intp length, bint single) noexcept nogil:
        self.length, self.single, self.n_used, self.hand = length, single, 0, 0
        self.line_bytes = round_up(max(length, 1), PADDING) * item_bytes(single)
        self.capacity = min(self.n_bytes // self.line_bytes, length)
        memset(&self.slot_of[0], -1, length * sizeof(intp))

    cdef bint has_room(self, intp count) noexcept nogil:
        return min(self.n_used + count, self.length) <= self.capacity

    cdef char* find(self, intp position) noexcept nogil:
        cdef intp slot = self.slot_of[position]
        return self.values + slot * self.line_bytes if slot >= 0 else NULL

    cdef void fetch(
        self, Gram gram, const intp* rows, const intp* positions, intp m, char** lines
    ) noexcept nogil:
        """Point `lines` at the rows of these positions, of which `capacity` fit at once."""
        cdef char** fresh = <char**>&self.missing_lines[0]
        cdef intp i, slot, n_missing = 0
        self.clock += 1
        for i in range(m):
            if self.slot_of[positions[i]] >= 0:
                self.last_use[self.slot_of[positions[i]]] = self.clock
        for i in range(m):
            if self.slot_of[positions[i]] < 0:
                slot = self.slot_of[positions[i]] = _free_slot(self)
                self.owner[slot], self.last_use[slot] = positions[i], self.clock
                self.missing[n_missing] = rows[positions[i]]
                fresh[n_missing] = self.find(positions[i])
                n_missing += 1
            lines[i] = self.find(positions[i])
        gram.fill(&self.missing[0], n_missing, rows, self.length, fresh)

    cdef void keep(self, const intp* kept, intp length) noexcept nogil:
        """Shorten the list to these ascending positions. Shorter rows make room for more."""
        cdef intp i, slot, old_bytes = self.line_bytes, n_old = self.n_used
        for slot in range(n_old):
            self.owner[slot] = -1
        for i in range(length):
            if self.slot_of[kept[i]] >= 0:
                self.owner[self.slot_of[kept[i]]] = i
        self.clear(length, self.single)
        for slot in range(n_old):
            if self.owner[slot] >= 0:
                self.owner[self.n_used] = self.owner[slot]
                self.last_use[self.n_used] = self.last_use[slot]
                self.slot_of[self.owner[slot]] = self.n_used
                gather(
                    self.values + slot * old_bytes, kept, length, self.single,
                    self.values + self.n_used * self.line_bytes,
                )
                self.n_used += 1


cdef intp _free_slot(RowCache cache) noexcept nogil:
    """An unused slot, or else the next in turn that the present fetch does not need."""
    if cache.n_used < cache.capacity:
        cache.n_used += 1
        return cache.n_used - 1
    while cache.last_use[cache.hand] == cache.clock:
        cache.hand = (cache.hand + 1) % cache.capacity
    cache.slot_of[cache.owner[cache.hand]] = -1
    return cache.hand


cdef void gather(const char* line, const intp* picks, intp n, bint single, char* to) noexcept nogil:
    cdef intp j
    if single:
        for j in range(n):
            (<float*>to)[j] = (<const float*>line)[picks[j]]
    else:
        for j in range(n):
            (<double*>to)[j] = (<const double*>line)[picks[j]]
    memset(to + n * item_bytes(single), 0, (round_up(n, PADDING) - n) * item_bytes(single))


cdef void _combine(real** lines, const double* coef, intp m, intp n, double* out) noexcept nogil:
    cdef Vec[double] factors[4]
    cdef Vec[double] total
    cdef const real* group[4]
    cdef intp first, j
    cdef int i
    for first from 0 <= first < m by 4:
        for i in range(4):
            group[i] = lines[min(first + i, m - 1)]
            factors[i] = splat(coef[first + i] if first + i < m else 0.0)
        for j from 0 <= j < n by DOUBLE_LANES:
            total = load(out + j)
            for i in range(4):
                total = muladd(factors[i], load_wide(group[i] + j), total)
            store(out + j, total)


cdef void combine(
    char** lines, const double* coef, intp m, intp n, bint single, double* out
) noexcept nogil:
    if single:
        _combine(<float**>lines, coef, m, n, out)
    else:
        _combine(<double**>lines, coef, m, n, out)
