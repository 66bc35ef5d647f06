"""One pass of EM for a Gaussian mixture: responsibilities, and the moments that they weight.

Responsibilities exist for one batch of rows at a time. A component that has a share in most of
them sums them with a row in each lane. Otherwise it picks out its members, and sums along them.
"""

import numpy as np

from libc.math cimport INFINITY, log
from libc.string cimport memcpy, memset

from .gaussians cimport DensityJob
from .matrix cimport as_matrix, as_values
from .share_sums cimport (
    GRAM_ROWS, SIDE, Component, Members, Panel, add_in_lanes, add_products, add_squares, fold_lanes,
)
from .simd cimport (
    DOUBLE_LANES, Vec, count_bits, intp, lane_sum, lanes_less, load, round_up, splat, store,
    store_first, vexp, vlog, vmax, vmin, where_less,
)
from .threads cimport carve, count_parts, part_start
from .vectors cimport add_multiple

from .checks import require_finite

cdef object empty = np.empty

# Smaller responsibilities are dropped. All of them together are below rounding level in any
# component that holds over a ten-thousandth of the data.
cdef double NEGLIGIBLE = 1e-20
cdef double PAIRED_COST = 0.7  # of a component's squares, when two are summed at once

cdef enum:
    MAX_LANE_COLUMNS = 8 * SIDE  # with more, a full scatter is faster along rows
    MAX_LANE_SUMS = 8192  # vectors, which stay in L2
    MAX_BATCH = 2048
    LOG_TERMS = 32  # a product of this many totals, each from 1 to k, cannot overflow
    # One thread adds the parts' sums, so beyond a few parts each must have many rows.
    FEW_PARTS = 8
    PART_ROWS = 4096
    SLOW_BATCH = 10_000_000  # work of a few milliseconds, so worth interrupting


cdef Members _find_members(Members batch, double* shares, const double** found) noexcept nogil:
    """Move the non-zero shares to the front."""
    cdef intp i, row, n_found = 0
    cdef double share
    for i from 0 <= i < batch.count by DOUBLE_LANES:
        if lanes_less(splat(0.0), load(shares + i)):
            for row in range(i, i + DOUBLE_LANES):  # a branch here would be unpredictable
                share = shares[row]
                shares[n_found], found[n_found] = share, batch.rows[row]
                n_found += share > 0
    return Members(found, n_found, batch.width)


cdef double _exponentiate(
    double* scores, intp k, intp stride, intp count, const double* weights, bint weighted,
    double* factors,
) noexcept nogil:
    """Returns the log-likelihood. A row's shares are then its scores times its factor."""
    cdef Vec[double] top, total, odds, weight, zero = splat(0.0), log_likelihood = zero
    cdef Vec[double] one = splat(1.0), product = one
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
        weight, total, top = load(weights + i), load(factors + i), load(tops + i)
        store(factors + i, weight / total)
        if weighted:
            top = weight * (top + vlog(total))
        else:  # each weight is 0 or 1, so one logarithm serves many rows
            product = product * where_less(zero, weight, total, one)
            if (i + DOUBLE_LANES) % (LOG_TERMS * DOUBLE_LANES) == 0:
                log_likelihood, product = log_likelihood + vlog(product), one
        log_likelihood = log_likelihood + where_less(zero, weight, top, zero)
    return lane_sum(log_likelihood + vlog(product))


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
    cdef double* soft_weights
    cdef double drift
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
        fold_lanes(work.lanes, summary, self.has_lanes * self.size)

    cdef void accumulate(self, intp start, intp count, Work work, double* summary) noexcept nogil:
        cdef intp i, stride = self.score_stride
        cdef double* weights = work.shares + self.k * stride
        cdef double* factors = weights + stride
        if self.weights:
            memcpy(weights, self.weights + start, 8 * count)
        else:
            for i from 0 <= i < count by DOUBLE_LANES:
                store(weights + i, splat(1.0))
        store(weights + count, splat(0.0))
        if self.soft_weights:
            self.set_soft_rows_aside(work.shares, count, weights, self.soft_weights + start)
        summary[self.size - self.width] += _exponentiate(
            work.shares, self.k, stride, count, weights, self.weights != NULL, factors
        )
        self.add_components(start, count, work, factors, summary)

    cdef void add_components(
        self, intp start, intp count, Work work, const double* factors, double* summary
    ) noexcept nogil:
        cdef intp c, n_members, place, d = self.X.n_cols, width = self.width
        cdef double* shares
        cdef bint has_rows = False
        cdef Members members, batch = Members(work.rows, count, width)
        cdef Component owner
        cdef Component pair[2]  # of those that sum squares along all rows
        cdef int n_waiting = 0
        for c in range(self.k):
            if self.slow and self.interrupted():
                return
            shares, place = work.shares + c * self.score_stride, c * self.lines * width
            n_members = _share_out(shares, factors, count, summary + place)
            if not n_members:
                continue
            owner = Component(shares, self.centres + c * width, summary + place + width)
            if self.has_lanes and n_members > self.lanes_above * count:
                owner.sums = work.lanes + (place + width) * DOUBLE_LANES
                add_in_lanes(self.full, owner, Panel(work.panels, self.stride, count), d, width)
                continue
            if not has_rows:
                self.point_at_rows(start, count, work.copy, work.rows)
                has_rows = True
            members = batch
            if n_members <= self.all_above * count:
                members = _find_members(batch, shares, work.rows + self.batch)
            if self.full:
                add_products(owner, members, d, work.chunks)
            elif members.count < count:
                add_squares(&owner, 1, members)
            else:
                pair[n_waiting], n_waiting = owner, 1 - n_waiting
                if not n_waiting:
                    add_squares(pair, 2, batch)
        if n_waiting:
            add_squares(pair, 1, batch)

    cdef void set_soft_rows_aside(
        self, const double* scores, intp count, double* weights, double* soft_weights
    ) noexcept nogil:
        cdef Vec[double] score, top, second, lead, weight, hard, zero = splat(0.0)
        cdef double peak = self.offsets[0]  # less a score, it is at least ‖z‖² / 2
        cdef intp i, c
        for c in range(1, self.k):
            peak = max(peak, self.offsets[c])
        cdef double needed = self.drift * (2 * peak + self.X.n_cols) - log(NEGLIGIBLE)
        for i from 0 <= i < count by DOUBLE_LANES:
            top, second = load(scores + i), splat(<double>-INFINITY)
            for c in range(1, self.k):
                score = load(scores + c * self.score_stride + i)
                second = vmax(vmin(score, top), second)
                top = vmax(score, top)
            lead = top * splat(1 + self.drift) - second * splat(1 - self.drift)
            weight = load(weights + i)
            hard = where_less(splat(needed), lead, weight, zero)
            store(weights + i, hard)
            store_first(soft_weights + i, weight - hard, min(count - i, <intp>DOUBLE_LANES))

    cdef unpadded_sums(self):
        cdef intp _, line, j, n_kept, d = self.X.n_cols
        cdef const double* source = self.summaries
        result = empty((self.k, self.lines, d))
        cdef double* out = <double*>self.hold(result, result.shape, "sums")
        for _ in range(self.k):
            for line in range(self.lines):
                n_kept = line - 1 if self.full and line > 1 else d
                for j in range(d):
                    out[j] = source[j if line else 0] if j < n_kept else 0
                source, out = source + self.width, out + d
        return result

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
        self.all_above = (1 if self.full else PAIRED_COST) - picking / along


def expect(X, weights, gaussians, centres, bint full, soft_weights=None, double drift=0):
    """The log-likelihood, and for each component Σ r, Σ r (x - c) and Σ r (x - c)(x - c)ᵀ.

    r is a row's weight times its responsibility, and c the component's row of `centres`. The sums
    are lines of d values: the first repeated, the second, and the lower triangle of the third if
    `full`, or else its diagonal. Raises where X is not finite.

    Given `soft_weights`, only hard rows count: those that would belong to one component alone even
    if each log density moved by `drift` times (‖z‖² + d) / 2, for the whitened row z. The other
    rows' weights are written there, among zeros.
    """
    cdef _Expectation job = _Expectation.__new__(_Expectation)
    job.prepare(X, gaussians)
    cdef intp i, j, n = job.X.n_rows, d = job.X.n_cols, k = job.k, width = job.width
    if weights is not None:
        job.weights = job.hold(weights, (n,), "sample weights")
    job.soft_weights, job.drift = <double*>as_values(soft_weights, n), drift
    job.full = full
    job.plan()
    cdef double work = job.work_per_row + job.size / 16.0
    job.slow = job.batch * work > SLOW_BATCH
    job.n_parts = count_parts(n, work, job.size * (1.0 if job.has_lanes else 0.25))
    job.n_parts = min(job.n_parts, max(<intp>FEW_PARTS, n // PART_ROWS))

    # The parts' summaries, which start on a cache line, and then the padded centres.
    memory = empty((1, k * width + job.n_parts * job.size + 8))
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
    return job.summaries[job.size - width], job.unpadded_sums()
