"""Greedy k-means++: each seed is the best of a few rows drawn by weighted squared distance.

The odds need few digits, so dense rows are compared in float32, relative to the first seed.
"""

import numpy as np

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .centers cimport CenterJob, batch_bytes, data_of, read_rows
from .distance cimport squared_distance
from .matrix cimport (
    Matrix, as_values, column_range, load_panel, load_rows, stored_value, values_per_row,
)
from .rng cimport next_uniform
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, Vec, ceil_div, inlined, intp, lane_sum, lanes_less, load, load_wide,
    lowest_bit, muladd, prefetch, round_up, splat, store, vmin,
)
from .threads cimport carve
from .tiles cimport MAX_TILE_VECTORS, TILE_VECTORS, clear_tile

# A squared distance below this share of the squared lengths that it came from is recomputed. Any
# other keeps at least 3 digits in float32 differences, and 8 in sparse float64 products.
cdef double CANCELLATION = 1e-8
cdef double FLOAT_RANGE = 1e30  # so is one that float32 could lose to overflow or underflow

cdef enum:
    CHUNK_ROWS = 64  # a draw finds its chunk from the chunks' sums, then its row within that
    TILE_SLOTS = 4
    DEPTH = 64  # columns of a chunk that stay in L1 together
    VALUES_AHEAD = 2048  # how far kept panels are prefetched


cdef class _Seeding(CenterJob):
    """One pass for each seed. It scores the trials, and applies the last seed on the way.

    Slot 0 holds that seed, and the other slots the trials.
    """

    cdef const double* weight
    cdef double* closest  # each row's squared distance to the seeds before the last
    cdef double* potentials  # (slots, chunks): weighted sums of it, were a slot's row a seed
    cdef double* cumulative  # running sums over chunks, for the last seed
    cdef double* points  # the slots' rows: (slots, stride), or (d, slots) if X is sparse
    cdef double* lengths  # their squared lengths, less `shift` if X is dense
    cdef double* shift
    cdef float* shifted  # `points` less `shift`
    cdef float* panels  # the first n_kept chunks less `shift`, each (d, CHUNK_ROWS)
    cdef intp n_kept
    cdef bint is_first_pass
    cdef intp* slot_rows
    cdef intp n_slots, n_used, n_chunks, chunks_per_task
    cdef intp scratch_bytes
    cdef char* own_scratch

    cdef int allocate(self, intp n_slots, intp max_bytes) except -1:
        cdef intp i, n = self.X.n_rows, n_chunks = ceil_div(n, CHUNK_ROWS)
        cdef intp dense_size = 0 if self.X.sparse else self.stride
        self.n_slots, self.n_chunks, self.is_first_pass = n_slots, n_chunks, True
        self.scratch_bytes = 4 * CHUNK_ROWS * (3 * n_slots + DEPTH) + batch_bytes(self, 1)
        self.own_scratch = <char*>self.reserve(self.scratch_bytes)
        self.closest = <double*>self.reserve(8 * n_chunks * (CHUNK_ROWS + n_slots + 1))
        self.potentials = self.closest + n_chunks * CHUNK_ROWS
        self.cumulative = self.potentials + n_chunks * n_slots
        for i in range(n_chunks * CHUNK_ROWS):
            self.closest[i] = INFINITY if i < n else 0
        cdef char* memory = <char*>self.reserve_zeros(
            8 * n_slots * (self.stride + 2) + (8 + 4 * n_slots) * dense_size + 64
        )
        self.points = <double*>carve(&memory, 8 * n_slots * self.stride)
        self.lengths = <double*>carve(&memory, 8 * n_slots)
        self.slot_rows = <intp*>carve(&memory, 8 * n_slots)
        self.shift = <double*>carve(&memory, 8 * dense_size)
        self.shifted = <float*>memory
        if not self.X.sparse:
            max_bytes = max(<intp>0, max_bytes - 9 * n)
            self.n_kept = min(n_chunks, max_bytes // (4 * CHUNK_ROWS * self.d))
            self.panels = <float*>self.reserve(4 * self.n_kept * CHUNK_ROWS * self.d)
        return 0

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp chunk, first = index * self.chunks_per_task
        for chunk in range(first, min(first + self.chunks_per_task, self.n_chunks)):
            self.score_chunk(chunk, self.n_used, scratch)

    cdef void score_chunk(self, intp chunk, intp n_used, char* scratch) noexcept nogil:
        cdef intp i, slot, start = chunk * CHUNK_ROWS
        cdef intp count = min(<intp>CHUNK_ROWS, self.X.n_rows - start)
        cdef double* distances = <double*>carve(&scratch, 8 * self.n_slots * CHUNK_ROWS)
        cdef double* closest = self.closest + start
        cdef double[CHUNK_ROWS] weight
        cdef Vec[double] total
        if self.X.sparse:
            self.sparse_distances(start, count, n_used, distances)
        else:
            self.dense_distances(start, count, n_used, distances, scratch)
        for i from 0 <= i < CHUNK_ROWS by DOUBLE_LANES:
            store(closest + i, vmin(load(closest + i), load(distances + i)))
        if self.weight:
            memset(weight, 0, sizeof(weight))
            memcpy(weight, self.weight + start, count * sizeof(double))
        for slot in range(n_used):
            total = splat(0.0)
            for i from 0 <= i < CHUNK_ROWS by DOUBLE_LANES:
                total = muladd(
                    vmin(load(distances + slot * CHUNK_ROWS + i), load(closest + i)),
                    load(weight + i) if self.weight else splat(1.0), total,
                )
            self.potentials[slot * self.n_chunks + chunk] = lane_sum(total)

    cdef void dense_distances(
        self, intp start, intp count, intp n_used, double* distances, char* scratch
    ) noexcept nogil:
        cdef float* estimates = <float*>carve(&scratch, 4 * self.n_slots * CHUNK_ROWS)
        cdef float* panel = <float*>scratch
        cdef bint is_kept = start < self.n_kept * CHUNK_ROWS
        cdef Matrix columns
        cdef intp first, slot, i, stride = self.stride
        for first from 0 <= first < self.d by DEPTH:
            columns = column_range(self.X, first, min(<intp>DEPTH, self.d - first))
            if is_kept:
                panel = self.panels + start * self.d + first * CHUNK_ROWS
            if self.is_first_pass or not is_kept:
                if count < CHUNK_ROWS:
                    memset(panel, 0, columns.n_cols * CHUNK_ROWS * sizeof(float))
                load_panel(
                    &columns, NULL, start, count, self.shift + first, NULL, panel, CHUNK_ROWS
                )
            for slot from 0 <= slot < n_used by TILE_SLOTS:
                for i from 0 <= i < CHUNK_ROWS by TILE_VECTORS * FLOAT_LANES:
                    _add_squared_gaps(
                        estimates + slot * CHUNK_ROWS + i, self.shifted + slot * stride + first,
                        stride, panel + i, columns.n_cols, first > 0,
                    )
        for slot in range(n_used):
            i = slot * CHUNK_ROWS
            self.widen(start, slot, estimates + i, distances + i, <double*>scratch)

    cdef inline void widen(
        self, intp start, intp slot, const float* estimates, double* distances, double* row
    ) noexcept nogil:
        """Take over one slot's estimates, but measure again those that float32 has spoilt."""
        cdef Vec[float] low = splat(<float>(CANCELLATION * self.lengths[slot] + 1 / FLOAT_RANGE))
        cdef Vec[float] value, high = splat(<float>FLOAT_RANGE)
        cdef uint64_t sound = 0
        cdef intp i
        for i from 0 <= i < CHUNK_ROWS by DOUBLE_LANES:
            store(distances + i, load_wide(estimates + i))
        for i from 0 <= i < CHUNK_ROWS by FLOAT_LANES:
            value = load(estimates + i)
            sound |= <uint64_t>(lanes_less(low, value) & lanes_less(value, high)) << i
        while ~sound:
            i = lowest_bit(~sound)
            sound |= sound + 1
            distances[i] = 0
            if self.closest[start + i]:  # it is zero for the seeds, and past the last row
                read_rows(self, NULL, start + i, 1, row)
                distances[i] = squared_distance(row, self.points + slot * self.stride, self.d)

    cdef void sparse_distances(
        self, intp start, intp count, intp n_used, double* distances
    ) noexcept nogil:
        cdef Matrix X = self.X
        cdef double[DOUBLE_LANES] products
        cdef Vec[double] total
        cdef const double* column
        cdef double value, length, squares
        cdef intp i, first, slot, position
        if count < CHUNK_ROWS:
            memset(distances, 0, n_used * CHUNK_ROWS * sizeof(double))
        for i in range(count):
            for first from 0 <= first < n_used by DOUBLE_LANES:
                total, length = splat(0.0), 0
                for position in range(X.indptr[start + i], X.indptr[start + i + 1]):
                    value = stored_value(&X, position)
                    length += value * value
                    column = self.points + X.indices[position] * self.n_slots
                    total = muladd(splat(value), load(column + first), total)
                store(products, total)
                for slot in range(first, min(first + DOUBLE_LANES, n_used)):
                    squares = length + self.lengths[slot]
                    value = squares - 2 * products[slot - first]
                    if not value >= CANCELLATION * squares:
                        value = _between_sparse_rows(&X, start + i, self.slot_rows[slot])
                    distances[slot * CHUNK_ROWS + i] = value

    cdef void put(self, intp slot, intp row) noexcept:
        cdef Matrix X = self.X
        cdef intp position, before = self.slot_rows[slot]
        cdef double value
        cdef double* point = self.points + slot * self.stride
        self.slot_rows[slot] = row
        if not X.sparse:
            read_rows(self, NULL, row, 1, point)
            load_rows(&X, NULL, row, 1, self.shift, NULL, self.shifted + slot * self.stride, 0)
            self.lengths[slot] = squared_distance(point, self.shift, self.d)
            return
        for position in range(X.indptr[before], X.indptr[before + 1]):
            self.points[X.indices[position] * self.n_slots + slot] = 0
        self.lengths[slot] = 0
        for position in range(X.indptr[row], X.indptr[row + 1]):
            value = stored_value(&X, position)
            self.points[X.indices[position] * self.n_slots + slot] = value
            self.lengths[slot] += value * value

    cdef intp best_slot(self, intp first_slot) except -1:
        """The slot with the lowest potential, whose running sums it leaves in `cumulative`."""
        cdef double total, lowest = INFINITY
        cdef intp slot, chunk, best = first_slot
        for slot in range(first_slot, self.n_used):
            total = 0
            for chunk in range(self.n_chunks):
                total += self.potentials[slot * self.n_chunks + chunk]
            if total < lowest:
                lowest, best = total, slot
        self.overflowed = lowest == INFINITY
        self.require_finite_distances()
        total = 0
        for chunk in range(self.n_chunks):
            total += self.potentials[best * self.n_chunks + chunk]
            self.cumulative[chunk] = total
        return best

    cdef intp draw(self, double uniform) noexcept:
        """A row, with odds of its weight times its squared distance to the nearest seed."""
        cdef double total = self.cumulative[self.n_chunks - 1], target = uniform * total
        cdef intp middle, low = 0, high = self.n_chunks - 1
        if total == 0:  # every row is a seed already
            return self.draw_by_weight(uniform)
        while low < high:
            middle = (low + high) // 2
            if self.cumulative[middle] > target or self.cumulative[middle] == total:
                high = middle
            else:
                low = middle + 1
        self.score_chunk(low, 1, self.own_scratch)  # applies the last seed to this chunk
        return _find_row(
            self.weight, self.closest, low * CHUNK_ROWS, min((low + 1) * CHUNK_ROWS, self.X.n_rows),
            target - (self.cumulative[low - 1] if low else 0),
        )

    cdef intp draw_by_weight(self, double uniform) noexcept:
        cdef intp i, n = self.X.n_rows
        cdef double total = 0
        if not self.weight:
            return <intp>(uniform * n)
        for i in range(n):
            total += self.weight[i]
        return _find_row(self.weight, NULL, 0, n, uniform * total)


cdef intp _find_row(
    const double* weight, const double* factor, intp start, intp stop, double target
) noexcept nogil:
    """The row at which the running sum of weight * factor passes the target; never one of 0."""
    cdef intp i, found = start
    cdef double odds, total = 0
    for i in range(start, stop):
        odds = (weight[i] if weight else 1) * (factor[i] if factor else 1)
        if odds > 0:
            found, total = i, total + odds
            if total > target:
                break
    return found


cdef inline inlined _add_squared_gaps(
    float* totals, const float* points, intp stride, const float* panel, intp depth,
    bint accumulate,
) noexcept nogil:
    cdef Vec[float] sums[TILE_SLOTS * MAX_TILE_VECTORS]
    cdef Vec[float] gap
    cdef const float* column
    cdef intp c
    cdef int slot, v, vectors = TILE_VECTORS
    clear_tile(&sums[0], TILE_SLOTS * vectors)
    if accumulate:
        for slot in range(TILE_SLOTS):
            for v in range(vectors):
                sums[slot * vectors + v] = load(totals + slot * CHUNK_ROWS + v * FLOAT_LANES)
    for c in range(depth):
        column = panel + c * CHUNK_ROWS
        for v from 0 <= v < vectors * FLOAT_LANES by 16:
            prefetch(column + VALUES_AHEAD + v)
        for slot in range(TILE_SLOTS):
            for v in range(vectors):
                gap = load(column + v * FLOAT_LANES) - splat(points[slot * stride + c])
                sums[slot * vectors + v] = muladd(gap, gap, sums[slot * vectors + v])
    for slot in range(TILE_SLOTS):
        for v in range(vectors):
            store(totals + slot * CHUNK_ROWS + v * FLOAT_LANES, sums[slot * vectors + v])


cdef double _between_sparse_rows(const Matrix* X, intp a, intp b) noexcept nogil:
    cdef intp p = X.indptr[a], p_end = X.indptr[a + 1], q = X.indptr[b], q_end = X.indptr[b + 1]
    cdef intp in_a, in_b
    cdef double gap, total = 0
    while p < p_end or q < q_end:
        in_a = q == q_end or (p < p_end and X.indices[p] <= X.indices[q])
        in_b = p == p_end or (q < q_end and X.indices[q] <= X.indices[p])
        gap = (stored_value(X, p) if in_a else 0) - (stored_value(X, q) if in_b else 0)
        total += gap * gap
        p, q = p + in_a, q + in_b
    return total


def plus_plus(X, weight, intp k, intp n_trials, uint64_t seed, intp max_bytes=0):
    """The indices of k seeds. They repeat only when no other distinct row has any weight.

    What the distances leave of `max_bytes` is spent on keeping dense rows as they were loaded.
    """
    cdef _Seeding job = _Seeding()
    job.bind(X, k)
    if not 0 < n_trials < 1 << 16:
        raise ValueError(f"There must be between 1 and 65535 trials; got {n_trials}.")
    job.weight = as_values(weight, job.X.n_rows)
    job.allocate(round_up(n_trials + 1, 8), max_bytes)
    cdef double work = CHUNK_ROWS * (values_per_row(&job.X) + 2) * (1 + job.n_slots / 8.0)
    job.chunks_per_task = <intp>min(4e5 / work, job.n_chunks / 2.0) + 1

    indices = np.empty(k, np.intp)
    cdef intp* chosen = <intp*>data_of(indices)
    cdef intp j, slot, first = job.draw_by_weight(next_uniform(&seed))
    read_rows(job, NULL, first, 1, job.shift)
    job.put(0, first)
    for j in range(k):
        job.n_used = 1 + n_trials if j else 1
        for slot in range(1, job.n_used):
            job.put(slot, job.draw(next_uniform(&seed)))
        job.run(ceil_div(job.n_chunks, job.chunks_per_task), job.n_chunks * work, job.scratch_bytes)
        job.is_first_pass = False
        chosen[j] = job.slot_rows[job.best_slot(1 if j else 0)]
        job.put(0, chosen[j])
    return indices
