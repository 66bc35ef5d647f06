"""Greedy k-means++: each seed is the best of a few rows drawn by weighted squared distance."""

import numpy as np

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .centers cimport CenterJob, as_weights, data_of
from .matrix cimport Matrix, column_range, load_panel, load_rows, stored_value, values_per_row
from .rng cimport next_uniform
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, intp, lane_sum, load, muladd, round_up, splat, store,
    vmin,
)
from .threads cimport carve
from .tiles cimport MAX_TILE_VECTORS, TILE_VECTORS, clear_tile

cdef double CANCELLATION = 1e-8  # a sparse distance with fewer digits left is recomputed

cdef enum:
    CHUNK_ROWS = 64  # a draw finds its chunk from the chunks' sums, then its row within that
    TILE_SLOTS = 4
    DEPTH = 48  # columns of a chunk that stay in L1 together


cdef class _Seeding(CenterJob):
    """One pass for each seed. It scores the trials, and applies the last seed on the way.

    Slot 0 holds that seed, and the other slots the trials.
    """

    cdef const double* weight
    cdef double* closest  # each row's squared distance to the seeds before the last
    cdef double* potentials  # (slots, chunks): weighted sums of it, were a slot's row a seed
    cdef double* cumulative  # running sums over chunks, for the last seed
    cdef double* points  # the slots' rows: (slots, stride), or (d, slots) if X is sparse
    cdef double* lengths  # their squared lengths, if X is sparse
    cdef intp* slot_rows
    cdef intp n_slots, n_used, n_chunks, chunks_per_task
    cdef char* own_scratch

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
            self.dense_distances(start, count, n_used, distances, <double*>scratch)
        for i from 0 <= i < CHUNK_ROWS by DOUBLE_LANES:
            store(closest + i, vmin(load(closest + i), load(distances + i)))
        if self.weight:
            memset(weight, 0, sizeof(weight))
            memcpy(weight, self.weight + start, count * sizeof(double))
        for i in range(count, CHUNK_ROWS):
            closest[i] = 0
        for slot in range(n_used):
            total = splat(0.0)
            for i from 0 <= i < CHUNK_ROWS by DOUBLE_LANES:
                total = muladd(
                    vmin(load(distances + slot * CHUNK_ROWS + i), load(closest + i)),
                    load(weight + i) if self.weight else splat(1.0), total,
                )
            self.potentials[slot * self.n_chunks + chunk] = lane_sum(total)

    cdef void dense_distances(
        self, intp start, intp count, intp n_used, double* distances, double* panel
    ) noexcept nogil:
        cdef Matrix columns
        cdef intp first, slot, i
        if count < CHUNK_ROWS:
            memset(panel, 0, min(self.d, <intp>DEPTH) * CHUNK_ROWS * sizeof(double))
        for first from 0 <= first < self.d by DEPTH:
            columns = column_range(self.X, first, min(<intp>DEPTH, self.d - first))
            load_panel(&columns, NULL, start, count, NULL, NULL, panel, CHUNK_ROWS)
            for slot from 0 <= slot < n_used by TILE_SLOTS:
                for i from 0 <= i < CHUNK_ROWS by TILE_VECTORS * DOUBLE_LANES:
                    _add_squared_gaps(
                        distances + slot * CHUNK_ROWS + i, self.points + slot * self.stride + first,
                        self.stride, panel + i, columns.n_cols, first > 0,
                    )

    cdef void sparse_distances(
        self, intp start, intp count, intp n_used, double* distances
    ) noexcept nogil:
        cdef Matrix X = self.X
        cdef double[DOUBLE_LANES] products
        cdef Vec[double] total
        cdef double value, length, squares
        cdef intp i, first, slot, position
        for i in range(count):
            for first from 0 <= first < n_used by DOUBLE_LANES:
                total, length = splat(0.0), 0
                for position in range(X.indptr[start + i], X.indptr[start + i + 1]):
                    value = stored_value(&X, position)
                    length += value * value
                    total = muladd(
                        splat(value), load(self.points + X.indices[position] * self.n_slots + first),
                        total,
                    )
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
        self.slot_rows[slot] = row
        if not X.sparse:
            load_rows(&X, NULL, row, 1, NULL, NULL, self.points + slot * self.stride, self.stride)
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
    double* distances, const double* points, intp stride, const double* panel, intp depth,
    bint accumulate,
) noexcept nogil:
    cdef Vec[double] sums[TILE_SLOTS * MAX_TILE_VECTORS]
    cdef Vec[double] gap
    cdef intp c
    cdef int slot, v, vectors = TILE_VECTORS
    clear_tile(&sums[0], TILE_SLOTS * vectors)
    if accumulate:
        for slot in range(TILE_SLOTS):
            for v in range(vectors):
                sums[slot * vectors + v] = load(distances + slot * CHUNK_ROWS + v * DOUBLE_LANES)
    for c in range(depth):
        for slot in range(TILE_SLOTS):
            for v in range(vectors):
                gap = load(panel + c * CHUNK_ROWS + v * DOUBLE_LANES) - splat(points[slot * stride + c])
                sums[slot * vectors + v] = muladd(gap, gap, sums[slot * vectors + v])
    for slot in range(TILE_SLOTS):
        for v in range(vectors):
            store(distances + slot * CHUNK_ROWS + v * DOUBLE_LANES, sums[slot * vectors + v])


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


def plus_plus(X, weight, intp k, intp n_trials, uint64_t seed):
    """The indices of k seeds. They repeat only when no other distinct row has any weight."""
    cdef _Seeding job = _Seeding()
    job.bind(X, k)
    if not 0 < n_trials < 1 << 16:
        raise ValueError(f"There must be between 1 and 65535 trials; got {n_trials}.")
    cdef intp i, j, slot, n = job.X.n_rows
    job.weight = as_weights(weight, n)
    job.n_slots, job.n_chunks = round_up(n_trials + 1, 8), ceil_div(n, CHUNK_ROWS)
    cdef intp scratch_bytes = 8 * CHUNK_ROWS * (job.n_slots + min(job.d, <intp>DEPTH))
    cdef char* memory = <char*>job.reserve_zeros(
        8 * job.n_chunks * (CHUNK_ROWS + job.n_slots + 1) + 8 * job.n_slots * (job.stride + 2)
        + scratch_bytes + 64
    )
    job.own_scratch = carve(&memory, scratch_bytes)
    job.closest = <double*>carve(&memory, 8 * job.n_chunks * CHUNK_ROWS)
    job.points = <double*>carve(&memory, 8 * job.n_slots * job.stride)
    job.lengths = <double*>carve(&memory, 8 * job.n_slots)
    job.slot_rows = <intp*>carve(&memory, 8 * job.n_slots)
    job.potentials = <double*>carve(&memory, 8 * job.n_slots * job.n_chunks)
    job.cumulative = <double*>memory
    for i in range(n):
        job.closest[i] = INFINITY
    cdef double work = CHUNK_ROWS * (values_per_row(&job.X) + 2) * (1 + job.n_slots / 8.0)
    job.chunks_per_task = <intp>min(1e5 / work, job.n_chunks / 2.0) + 1

    indices = np.empty(k, np.intp)
    cdef intp* chosen = <intp*>data_of(indices)
    job.put(0, job.draw_by_weight(next_uniform(&seed)))
    for j in range(k):
        job.n_used = 1 + n_trials if j else 1
        for slot in range(1, job.n_used):
            job.put(slot, job.draw(next_uniform(&seed)))
        job.run(ceil_div(job.n_chunks, job.chunks_per_task), job.n_chunks * work, scratch_bytes)
        chosen[j] = job.slot_rows[job.best_slot(1 if j else 0)]
        job.put(0, chosen[j])
    return indices
