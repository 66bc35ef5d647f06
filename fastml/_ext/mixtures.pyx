"""One pass of EM for a Gaussian mixture: responsibilities, and the moments that they weight.

Responsibilities exist for one batch of rows at a time. A component that has a share in most of
them sums them with a row in each lane. Otherwise it picks out its members, and sums along them.
"""

import numpy as np

from libc.string cimport memcpy, memset

from .gaussians cimport DensityJob
from .gram cimport add_gram
from .matrix cimport as_matrix
from .simd cimport (
    DOUBLE_LANES, VECTOR_REGISTERS, Vec, ceil_div, count_bits, inlined, intp, lane_sum, lanes_less,
    load, muladd, round_up, splat, store, sum_each, vexp, vlog, vmax, where_less,
)
from .threads cimport carve, count_parts, part_start
from .tiles cimport clear_tile
from .vectors cimport add_multiple

from .checks import require_finite

# Smaller responsibilities are dropped. All of them together are below rounding level in any
# component that holds over a ten-thousandth of the data.
cdef double NEGLIGIBLE = 1e-20

cdef enum:
    SIDE = 2 + VECTOR_REGISTERS // 16  # of a tile of products: 3 x 3 in 16 registers, 4 x 4 in 32
    MAX_SIDE = 4
    MAX_LANE_COLUMNS = 8 * SIDE  # with more, a full scatter is faster along rows
    MAX_LANE_SUMS = 8192  # vectors, which stay in L2
    STRIP_VECTORS = 4
    GRAM_ROWS = 64  # two chunks of this many rows share L1 with the batch
    MAX_BATCH = 2048
    # One thread adds the parts' sums, so beyond a few parts each must have many rows.
    FEW_PARTS = 8
    PART_ROWS = 4096
    SLOW_BATCH = 10_000_000  # work of a few milliseconds, so worth interrupting


# Where one component's sums are. Products are a line of `width` values, or n_cols such lines.
# Sums in lanes have the same layout, with a vector in place of each value.
cdef struct Sums:
    double* first
    double* products


# A batch with a row in each lane, and one component's shares in it.
cdef struct Panel:
    const double* columns
    intp stride
    intp count
    const double* shares


# The rows of a batch that a component has a share in.
cdef struct Members:
    intp count
    const double** rows
    double* shares


# Which products of some columns with some others a tile holds.
cdef enum Tile:
    SQUARES
    TRIANGLE
    RECTANGLE


cdef inline inlined _add_vector(double* sums, intp index, Vec[double] v) noexcept nogil:
    store(sums + index * DOUBLE_LANES, load(sums + index * DOUBLE_LANES) + v)


cdef inline inlined _add_tile(
    Tile tile, int n, intp top, intp left, Sums sums, Panel panel, const double* centre, intp width
) noexcept nogil:
    """Products of the n columns from `top` with those from `left`; on the diagonal, sums too."""
    cdef Vec[double] products[MAX_SIDE * MAX_SIDE]
    cdef Vec[double] first[MAX_SIDE]
    cdef Vec[double] deviations[MAX_SIDE]
    cdef Vec[double] weighted
    cdef const double* own = panel.columns + top * panel.stride
    cdef const double* others = panel.columns + left * panel.stride
    cdef intp row
    cdef int i, j
    for i in range(n):
        first[i] = splat(0.0)
        clear_tile(&products[i * SIDE], SIDE)
    for row from 0 <= row < panel.count by DOUBLE_LANES:
        for j in range(SIDE if tile == RECTANGLE else n):
            deviations[j] = load(others + j * panel.stride + row) - splat(centre[left + j])
        for i in range(n):
            if tile == RECTANGLE:
                weighted = load(own + i * panel.stride + row) - splat(centre[top + i])
            else:
                weighted = deviations[i]
            weighted = weighted * load(panel.shares + row)
            first[i] = first[i] + weighted
            for j in range(SIDE):
                if tile == RECTANGLE or j == i or (tile == TRIANGLE and j < i):
                    products[i * SIDE + j] = muladd(weighted, deviations[j], products[i * SIDE + j])
    for i in range(n):
        if tile != RECTANGLE:
            _add_vector(sums.first, top + i, first[i])
        for j in range(SIDE):
            if tile == RECTANGLE or j == i or (tile == TRIANGLE and j < i):
                _add_vector(sums.products, (top + i) * width + left + j, products[i * SIDE + j])


cdef inline inlined _add_band(
    int n, intp top, bint full, Sums sums, Panel panel, const double* centre, intp width
) noexcept nogil:
    cdef intp left
    if full:
        for left from 0 <= left < top by SIDE:
            _add_tile(RECTANGLE, n, top, left, sums, panel, centre, width)
        _add_tile(TRIANGLE, n, top, top, sums, panel, centre, width)
    else:
        _add_tile(SQUARES, n, top, top, sums, panel, centre, 0)


cdef void _add_in_lanes(
    bint full, Sums sums, Panel panel, const double* centre, intp d, intp width
) noexcept nogil:
    cdef intp top
    for top from 0 <= top < d by SIDE:
        if d - top >= SIDE:
            _add_band(SIDE, top, full, sums, panel, centre, width)
        elif d - top == 3:
            _add_band(3, top, full, sums, panel, centre, width)
        elif d - top == 2:
            _add_band(2, top, full, sums, panel, centre, width)
        else:
            _add_band(1, top, full, sums, panel, centre, width)


cdef void _fold_lanes(const double* lanes, double* sums, intp count) noexcept nogil:
    cdef Vec[double] square[DOUBLE_LANES]
    cdef intp i
    cdef int j
    for i from 0 <= i < count by DOUBLE_LANES:
        for j in range(DOUBLE_LANES):
            square[j] = load(lanes + (i + j) * DOUBLE_LANES)
        _add_vector(sums + i, 0, sum_each(&square[0]))


cdef inline inlined _add_strip(
    int vectors, bint full, Sums sums, Members members, const double* centre, intp column,
    double* plain, double* weighted, intp width,
) noexcept nogil:
    """Sum some columns' deviations, and their squares; or if `full`, write them out instead."""
    cdef Vec[double] first[STRIP_VECTORS]
    cdef Vec[double] squares[STRIP_VECTORS]
    cdef Vec[double] centres[STRIP_VECTORS]
    cdef Vec[double] share, deviation, scaled
    cdef const double* row
    cdef intp i, j
    cdef int v
    clear_tile(&first[0], vectors)
    clear_tile(&squares[0], vectors)
    for v in range(vectors):
        centres[v] = load(centre + column + v * DOUBLE_LANES)
    for i in range(members.count):
        row, share = members.rows[i], splat(members.shares[i])
        for v in range(vectors):
            j = column + v * DOUBLE_LANES
            deviation = load(row + j) - centres[v]
            scaled = share * deviation
            first[v] = first[v] + scaled
            if full:
                store(plain + i * width + j, deviation)
                store(weighted + i * width + j, scaled)
            else:
                squares[v] = muladd(scaled, deviation, squares[v])
    for v in range(vectors):
        _add_vector(sums.first + column, v, first[v])
        if not full:
            _add_vector(sums.products + column, v, squares[v])


cdef inline inlined _add_strips(
    bint full, Sums sums, Members members, const double* centre, double* plain, double* weighted,
    intp width,
) noexcept nogil:
    cdef intp column = 0
    while width - column >= STRIP_VECTORS * DOUBLE_LANES:
        _add_strip(STRIP_VECTORS, full, sums, members, centre, column, plain, weighted, width)
        column += STRIP_VECTORS * DOUBLE_LANES
    if width - column == 3 * DOUBLE_LANES:
        _add_strip(3, full, sums, members, centre, column, plain, weighted, width)
    elif width - column == 2 * DOUBLE_LANES:
        _add_strip(2, full, sums, members, centre, column, plain, weighted, width)
    elif width > column:
        _add_strip(1, full, sums, members, centre, column, plain, weighted, width)


cdef void _add_squares(
    Sums sums, Members members, const double* centre, intp width
) noexcept nogil:
    _add_strips(False, sums, members, centre, NULL, NULL, width)


cdef void _add_products(
    Sums sums, Members members, const double* centre, intp d, intp width, double* chunks
) noexcept nogil:
    cdef double* weighted = chunks + GRAM_ROWS * width
    cdef intp remaining = members.count
    while remaining:
        members.count = ceil_div(remaining, ceil_div(remaining, GRAM_ROWS))
        _add_strips(True, sums, members, centre, chunks, weighted, width)
        add_gram(sums.products, width, weighted, chunks, width, d, members.count)
        members.rows += members.count
        members.shares += members.count
        remaining -= members.count


cdef Members _find_members(Members batch, const double** found) noexcept nogil:
    """Move the non-zero shares to the front."""
    cdef intp i, row, n_found = 0
    cdef double* shares = batch.shares
    cdef double share
    for i from 0 <= i < batch.count by DOUBLE_LANES:
        if lanes_less(splat(0.0), load(shares + i)):
            for row in range(i, i + DOUBLE_LANES):  # a branch here would be unpredictable
                share = shares[row]
                shares[n_found], found[n_found] = share, batch.rows[row]
                n_found += share > 0
    return Members(n_found, found, shares)


cdef double _exponentiate(
    double* scores, intp k, intp stride, intp count, const double* weights, double* factors
) noexcept nogil:
    """Returns the log-likelihood. A row's shares are then its scores times its factor."""
    cdef Vec[double] top, total, odds, weight, zero = splat(0.0), log_likelihood = zero
    cdef double* tops = factors + stride
    cdef intp i, c
    for i from 0 <= i < count by DOUBLE_LANES:
        top, total = load(scores + i), zero
        for c in range(1, k):
            top = vmax(load(scores + c * stride + i), top)
        for c in range(k):
            odds = vexp(load(scores + c * stride + i) - top)
            store(scores + c * stride + i, odds)
            total = total + odds
        store(tops + i, top)
        store(factors + i, total)
    for i from 0 <= i < count by DOUBLE_LANES:  # apart, more of these long chains overlap
        weight, total = load(weights + i), load(factors + i)
        top = weight * (load(tops + i) + vlog(total))
        log_likelihood = log_likelihood + where_less(zero, weight, top, zero)
        store(factors + i, weight / total)
    return lane_sum(log_likelihood)


cdef intp _share_out(
    double* scores, const double* factors, intp count, double* total
) noexcept nogil:
    """Turn a component's scores into shares, and add those to `total`. Counts the members."""
    cdef Vec[double] odds, share, zero = splat(0.0), shares = zero, cut = splat(NEGLIGIBLE)
    cdef intp i, n_members = 0
    for i from 0 <= i < count by DOUBLE_LANES:
        odds = load(scores + i)
        share = where_less(cut, odds, odds * load(factors + i), zero)
        store(scores + i, share)
        shares = shares + share
        n_members += count_bits(lanes_less(zero, share))
    total[0] += lane_sum(shares)
    return n_members


# One thread's scratch.
cdef struct Work:
    double* panels
    double* shares  # (k + 3, score_stride): the shares, the rows' weights, and two spare lines
    double* lanes
    double* copy  # (batch, width)
    const double** rows  # (2, batch): all rows, then a component's members
    double* chunks  # (2, GRAM_ROWS, width)


cdef class _Expectation(DensityJob):
    cdef const double* weights
    cdef double* centres  # (k, width)
    cdef double* summaries  # (parts, size)
    # A summary has lines of `width` values: for each component its total, its first moments and
    # its products, and last the log-likelihood.
    cdef intp n_parts, batch, lines, size
    cdef bint full, has_lanes, slow
    # With over these shares of a batch as members, a component sums in lanes, or along all rows.
    cdef double lanes_above, all_above

    cdef intp lay_out(self, Work* work, char* scratch) noexcept nogil:
        """Carve `work` out of `scratch`. Returns the number of bytes that takes."""
        cdef char* free = scratch
        work.panels = <double*>carve(&free, 8 * 3 * self.X.n_cols * self.stride)
        work.shares = <double*>carve(&free, 8 * (self.k + 3) * self.score_stride)
        work.lanes = <double*>carve(&free, 8 * self.has_lanes * self.size * DOUBLE_LANES)
        work.copy = <double*>carve(&free, 8 * self.batch * self.width)
        work.rows = <const double**>carve(&free, 8 * 2 * self.batch)
        work.chunks = <double*>carve(&free, 8 * 2 * self.full * GRAM_ROWS * self.width)
        return free - scratch

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp i, count, start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef double* summary = self.summaries + part * self.size
        cdef Work work
        self.lay_out(&work, scratch)
        memset(summary, 0, 8 * self.size)
        memset(work.lanes, 0, 8 * self.has_lanes * self.size * DOUBLE_LANES)
        while start < stop:
            count = min(self.batch, stop - start)
            for i from 0 <= i < count by self.height:
                if self.slow and self.interrupted():
                    return
                self.score(start + i, min(self.height, count - i), work.panels, work.shares + i)
            self.accumulate(start, count, work, summary)
            start += count
            if start < stop and self.interrupted():
                return
        _fold_lanes(work.lanes, summary, self.has_lanes * self.size)

    cdef void accumulate(self, intp start, intp count, Work work, double* summary) noexcept nogil:
        cdef intp c, i, n_members, d = self.X.n_cols, width = self.width, stride = self.score_stride
        cdef double* weights = work.shares + self.k * stride
        cdef double* factors = weights + stride
        cdef double* shares
        cdef double* lanes
        cdef double* total
        cdef const double* centre
        cdef bint has_rows = False
        cdef Members members
        if self.weights:
            memcpy(weights, self.weights + start, 8 * count)
        else:
            for i from 0 <= i < count by DOUBLE_LANES:
                store(weights + i, splat(1.0))
        store(weights + count, splat(0.0))
        summary[self.size - width] += _exponentiate(
            work.shares, self.k, stride, count, weights, factors
        )
        for c in range(self.k):
            if self.slow and self.interrupted():
                return
            shares, centre = work.shares + c * stride, self.centres + c * width
            total = summary + c * self.lines * width
            n_members = _share_out(shares, factors, count, total)
            if not n_members:
                continue
            if self.has_lanes and n_members > self.lanes_above * count:
                lanes = work.lanes + (c * self.lines + 1) * width * DOUBLE_LANES
                _add_in_lanes(
                    self.full, Sums(lanes, lanes + width * DOUBLE_LANES),
                    Panel(work.panels, self.stride, count, shares), centre, d, width,
                )
                continue
            if not has_rows:
                self.point_at_rows(start, count, work.copy, work.rows)
                has_rows = True
            members = Members(count, work.rows, shares)
            if n_members <= self.all_above * count:
                members = _find_members(members, work.rows + self.batch)
            if self.full:
                _add_products(
                    Sums(total + width, total + 2 * width), members, centre, d, width, work.chunks
                )
            else:
                _add_squares(Sums(total + width, total + 2 * width), members, centre, width)

    cdef void plan(self) noexcept:
        cdef intp d = self.X.n_cols, width = self.width
        self.lines = 2 + (d if self.full else 1)
        self.size = (self.k * self.lines + 1) * width
        self.has_lanes = (
            self.size <= MAX_LANE_SUMS and not self.along_rows
            and not (self.full and d > MAX_LANE_COLUMNS)
        )
        # A component's sums are read and written once a batch, so large sums need large batches.
        cdef intp wanted = min(8 * d, <intp>MAX_BATCH) if self.full else 1
        self.batch = round_up(1 if self.has_lanes else min(wanted, self.X.n_rows), self.height)
        self.score_stride = self.batch + 8
        # Cycles a row: to pick it out, to sum it in a lane, and to sum along it.
        cdef double picking = 1.5, in_lanes, along = max(width / DOUBLE_LANES, 4)
        if self.full:
            in_lanes = 0.6 * (d + 2) * (d + 1) / 2 / DOUBLE_LANES
            along += 0.7 * d * (width / DOUBLE_LANES + 1) / 2
        else:
            in_lanes = 1.2 * d / DOUBLE_LANES
        self.lanes_above = (in_lanes - picking) / along
        self.all_above = 1 - picking / along


def expect(X, weights, gaussians, centres, bint full):
    """The log-likelihood, and for each component Σ r, Σ r (x - c) and Σ r (x - c)(x - c)ᵀ.

    r is a row's weight times its responsibility, and c the component's row of `centres`. Of the
    last sum there is the lower triangle if `full`, and otherwise only the diagonal. Raises where X
    is not finite.
    """
    cdef _Expectation job = _Expectation.__new__(_Expectation)
    job.prepare(X, gaussians)
    cdef intp i, j, n = job.X.n_rows, d = job.X.n_cols, k = job.k, width = job.width
    if weights is not None:
        job.weights = job.hold(weights, (n,), "sample weights")
    job.full = full
    job.plan()
    cdef double work = job.work_per_row + job.size / 16.0
    job.slow = job.batch * work > SLOW_BATCH
    job.n_parts = count_parts(n, work, job.size * (1.0 if job.has_lanes else 0.25))
    job.n_parts = min(job.n_parts, max(<intp>FEW_PARTS, n // PART_ROWS))

    # The parts' summaries, which start on a cache line, and then the padded centres.
    memory = np.empty((1, k * width + job.n_parts * job.size + 8))
    cdef double* base = <double*>as_matrix(memory).data
    job.summaries = <double*>round_up(<intp>base, 64)
    job.centres = job.summaries + job.n_parts * job.size
    cdef const double* given = job.hold(centres, (k, d), "means")
    for i in range(k):
        for j in range(width):
            job.centres[i * width + j] = given[i * d + j] if j < d else 0
    cdef Work unused
    job.run(job.n_parts, n * work, job.lay_out(&unused, NULL))
    if job.non_finite:
        require_finite(X)

    for i in range(1, job.n_parts):
        add_multiple(job.summaries, 1, job.summaries + i * job.size, job.size)
    cdef intp skipped = job.summaries - base
    summary = memory[0, skipped : skipped + job.size - width].reshape(k, job.lines, width)
    products = summary[:, 2:, :d] if full else summary[:, 2, :d]
    return job.summaries[job.size - width], summary[:, 0, 0], summary[:, 1, :d], products
