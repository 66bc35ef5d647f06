"""A cache of the kernel matrix's rows."""

import numpy as np

from libc.string cimport memset

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, load, load_wide, muladd, real, round_up, splat, store,
)
from .svm_kernel cimport PADDING, item_bytes

cdef enum:
    PAGE = 1 << 12
    HUGE_PAGE = 1 << 21
    TASK_ROWS = 32
    TASK_COLUMNS = 1024
    GROUP = 8  # lines that are added in one pass


cdef class RowCache(Job):
    """Rows of the kernel matrix among a list of rows, which are known by their positions in it."""

    def __init__(self, Gram gram, intp n_bytes, intp max_length):
        cdef char[::1] memory = np.empty(n_bytes + 64, np.int8)
        self.gram, self.memory, self.n_bytes = gram, memory, n_bytes
        self.values = <char*>round_up(<intp>&memory[0], 64)
        self.slot_of, self.owner, self.last_use, self.missing, self.missing_lines = np.empty(
            (5, max_length), np.intp
        )

    cdef void clear(self, intp length) noexcept nogil:
        self.length, self.single, self.n_used, self.hand = length, self.gram.single, 0, 0
        self.line_bytes = round_up(max(length, 1), PADDING) * item_bytes(self.single)
        self.capacity = min(self.n_bytes // self.line_bytes, length)
        memset(&self.slot_of[0], -1, length * sizeof(intp))

    cdef bint has_room(self, intp count) noexcept nogil:
        return min(self.n_used + count, self.length) <= self.capacity

    cdef bint fits_whole_in_float64(self) noexcept nogil:
        return 8 * self.length * round_up(self.length, PADDING) <= self.n_bytes

    cdef char* find(self, intp position) noexcept nogil:
        cdef intp slot = self.slot_of[position]
        return self.values + slot * self.line_bytes if slot >= 0 else NULL

    cdef void fetch(
        self, const intp* rows, const intp* positions, intp m, char** lines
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
        self.touch()
        self.gram.fill(&self.missing[0], n_missing, rows, self.length, fresh)

    cdef void fetch_all(self, const intp* rows) noexcept nogil:
        """Compute the whole matrix, which must fit. By symmetry that costs half of its rows."""
        cdef char** lines = <char**>&self.missing_lines[0]
        cdef intp i
        for i in range(self.length):
            self.slot_of[i], self.owner[i], self.last_use[i] = i, i, self.clock
            lines[i] = self.find(i)
        self.n_used = self.length
        self.touch()
        self.gram.fill_square(rows, self.length, lines)

    cdef void touch(self) noexcept nogil:
        """Give each fresh huge page to one thread. Threads that meet on one would all clear it."""
        cdef intp n_fresh = self.n_used * self.line_bytes - self.touched_bytes
        if n_fresh > 0:
            self.chore = TOUCH
            self.gram.share(self, ceil_div(n_fresh, HUGE_PAGE) + 1, n_fresh, NULL, 0)
            self.touched_bytes += n_fresh

    cdef void read_block(self, const intp* positions, intp m, char** lines) noexcept nogil:
        """lines[i][j] = K[positions[i], positions[j]], for each i whose row is here."""
        self.chore, self.positions, self.count, self.lines = GATHER, positions, m, lines
        self.gram.share(self, ceil_div(m, TASK_ROWS), 8.0 * m * min(m, self.n_used), NULL, 0)

    cdef void multiply(self, char** lines, intp m, Product product) noexcept nogil:
        """`combine` whole lines from `fetch`."""
        self.chore, self.lines, self.count, self.product = COMBINE, lines, m, product
        self.gram.share(self, ceil_div(self.length, TASK_COLUMNS), 1.0 * m * self.length, NULL, 0)

    cdef void multiply_all(self, Product product) noexcept nogil:
        """By the whole matrix, which must be here."""
        cdef char** lines = <char**>&self.missing_lines[0]
        cdef intp i
        for i in range(self.length):
            lines[i] = self.find(i)
        self.multiply(lines, self.length, product)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, start, stop
        cdef const char* line
        if self.chore == TOUCH:
            start = self.touched_bytes - <size_t>(self.values + self.touched_bytes) % HUGE_PAGE
            start += index * HUGE_PAGE
            stop = min(start + HUGE_PAGE, self.n_used * self.line_bytes)
            for i from max(start, self.touched_bytes) <= i < stop by PAGE:
                self.values[i] = 0
        elif self.chore == GATHER:
            for i in range(index * TASK_ROWS, min((index + 1) * TASK_ROWS, self.count)):
                line = self.find(self.positions[i])
                if line:
                    _gather(line, self.positions, self.count, self.single, self.lines[i])
        else:
            start, stop = index * TASK_COLUMNS, min((index + 1) * TASK_COLUMNS, self.length)
            combine(self.lines, self.count, start, stop, self.single, self.product)

    cdef void keep(self, const intp* kept, intp length) noexcept nogil:
        """Shorten the list to these ascending positions. Shorter rows make room for more."""
        cdef intp i, slot, old_bytes = self.line_bytes, n_old = self.n_used
        for slot in range(n_old):
            self.owner[slot] = -1
        for i in range(length):
            if self.slot_of[kept[i]] >= 0:
                self.owner[self.slot_of[kept[i]]] = i
        self.clear(length)
        for slot in range(n_old):
            if self.owner[slot] >= 0:
                self.owner[self.n_used] = self.owner[slot]
                self.last_use[self.n_used] = self.last_use[slot]
                self.slot_of[self.owner[slot]] = self.n_used
                _gather(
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


cdef void _gather(
    const char* line, const intp* picks, intp n, bint single, char* to
) noexcept nogil:
    """to[j] = line[picks[j]], then zeros up to PADDING. If picks ascend, `to` may precede line."""
    cdef intp j
    if single:
        for j in range(n):
            (<float*>to)[j] = (<const float*>line)[picks[j]]
    else:
        for j in range(n):
            (<double*>to)[j] = (<const double*>line)[picks[j]]
    memset(to + n * item_bytes(single), 0, (round_up(n, PADDING) - n) * item_bytes(single))


cdef inline inlined _combine(
    real** lines, intp m, intp start, intp stop, Product product, bint with_sizes
) noexcept nogil:
    cdef Vec[double] coef[GROUP]
    cdef Vec[double] weights[GROUP]
    cdef Vec[double] value, total, size
    cdef const real* group[GROUP]
    cdef intp first, j
    cdef int i
    for first from 0 <= first < m by GROUP:
        for i in range(GROUP):
            group[i] = lines[min(first + i, m - 1)]
            coef[i] = splat(product.coef[first + i] if first + i < m else 0.0)
            weights[i] = splat(product.weights[first + i] if with_sizes and first + i < m else 0.0)
        for j from start <= j < stop by DOUBLE_LANES:
            total, size = load(product.sums + j), splat(0.0)
            for i in range(GROUP):
                value = load_wide(group[i] + j)
                total, size = muladd(coef[i], value, total), muladd(weights[i], value, size)
            store(product.sums + j, total)
            if with_sizes:
                store(product.sizes + j, load(product.sizes + j) + size)


cdef void combine(
    char** lines, intp m, intp start, intp stop, bint single, Product product
) noexcept nogil:
    """Only float32 lines give `product.sizes`."""
    if not single:
        _combine(<double**>lines, m, start, stop, product, False)
    elif product.sizes:
        _combine(<float**>lines, m, start, stop, product, True)
    else:
        _combine(<float**>lines, m, start, stop, product, False)
