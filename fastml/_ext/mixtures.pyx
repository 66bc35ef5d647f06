"""One pass of EM for a Gaussian mixture: responsibilities, and the moments that they weight.

Responsibilities exist for one batch of rows at a time. Few columns are summed with a row in each
lane. More are summed along rows, so that a component can skip the rows that it has no share in.
"""

import numpy as np

from .gaussians cimport DensityJob
from .gram cimport add_gram
from .links cimport SOFTMAX, apply_link
from .matrix cimport as_matrix, load_rows
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, count_bits, inlined, intp, lane_sum, lanes_less, load,
    muladd, round_up, splat, store, where_less,
)
from .threads cimport carve, count_parts, part_start
from .tiles cimport clear_tile

from .checks import require_finite
from .gram import aligned_zeros, mirror

# Smaller responsibilities are dropped. All of them together are below rounding level in any
# component that holds over a ten-thousandth of the data.
cdef double NEGLIGIBLE = 1e-20

cdef enum:
    NARROW_PRODUCTS = 21  # up to this many second moments, a row in each lane is faster
    PAIRS = 4  # of columns, multiplied in one sweep of the rows
    PICK_COST = 3 * DOUBLE_LANES  # of picking out a row, in products
    STRIP_VECTORS = 4
    GRAM_ROWS = 64  # two chunks of this many rows share L1 with the batch
    MAX_BATCH = 2048
    # One thread clears and adds the parts' sums, so beyond a few parts each must have many rows.
    FEW_PARTS = 16
    PART_ROWS = 4096
    SLOW_BATCH = 10_000_000  # work of a few milliseconds, so worth interrupting


# Where one component's sums are. Products are a line of `width` values, or n_cols such lines.
cdef struct Sums:
    double* first
    double* products


# The rows of a batch that a component has a share in.
cdef struct Members:
    intp count
    const double** rows
    double* shares


cdef inline inlined _add_pairs(
    int n, double* first, double* products, const double* columns, const double* centre, intp own,
    intp stride, const double* shares, intp count,
) noexcept nogil:
    """Sum column `own`, and its products with the first n columns."""
    cdef Vec[double] sums[PAIRS]
    cdef Vec[double] weighted, deviation, total = splat(0.0)
    cdef intp row
    cdef int j
    clear_tile(&sums[0], n)
    for row from 0 <= row < count by DOUBLE_LANES:
        weighted = load(shares + row) * (load(columns + own * stride + row) - splat(centre[own]))
        total = total + weighted
        for j in range(n):
            deviation = load(columns + j * stride + row) - splat(centre[j])
            sums[j] = muladd(weighted, deviation, sums[j])
    first[0] = lane_sum(total)
    for j in range(n):
        products[j] += lane_sum(sums[j])


cdef void _add_narrow(
    Sums sums, const double* panel, intp stride, const double* centre, intp d, intp width,
    bint full, const double* shares, intp count,
) noexcept nogil:
    cdef const double* columns
    cdef double* out
    cdef double total
    cdef intp i, j
    for i in range(d):
        for j from (0 if full else i) <= j <= i by PAIRS:
            columns, out = panel + j * stride, sums.products + (i * width if full else 0) + j
            if i == j:
                _add_pairs(1, &total, out, columns, centre + j, 0, stride, shares, count)
            elif i == j + 1:
                _add_pairs(2, &total, out, columns, centre + j, 1, stride, shares, count)
            elif i == j + 2:
                _add_pairs(3, &total, out, columns, centre + j, 2, stride, shares, count)
            else:
                _add_pairs(PAIRS, &total, out, columns, centre + j, i - j, stride, shares, count)
        sums.first[i] += total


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
        j = column + v * DOUBLE_LANES
        store(sums.first + j, load(sums.first + j) + first[v])
        if not full:
            store(sums.products + j, load(sums.products + j) + squares[v])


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


cdef Members _find_members(Members batch, const double** found, double dense) noexcept nogil:
    """Move the non-zero shares to the front, unless they are over the `dense` part of them all."""
    cdef intp i, row, n_found = 0
    cdef double* shares = batch.shares
    cdef double share
    for i from 0 <= i < batch.count by DOUBLE_LANES:
        n_found += count_bits(lanes_less(splat(0.0), load(shares + i)))
    if n_found > dense * batch.count:
        return batch
    n_found = 0
    for i from 0 <= i < batch.count by DOUBLE_LANES:
        if lanes_less(splat(0.0), load(shares + i)):
            for row in range(i, i + DOUBLE_LANES):  # a branch here would be unpredictable
                share = shares[row]
                shares[n_found], found[n_found] = share, batch.rows[row]
                n_found += share > 0
    return Members(n_found, found, shares)


cdef class _Expectation(DensityJob):
    cdef const double* weights
    cdef const double* centres  # (k, width)
    cdef double* summaries  # (parts, k, lines, width): total, first moments, then products
    cdef double* log_likelihoods
    cdef intp n_parts, batch, width, lines
    cdef bint full, narrow, slow

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef double* summary = self.summaries + part * self.k * self.lines * self.width
        cdef double* shares = <double*>carve(&scratch, 8 * self.k * self.batch)
        cdef double* work = <double*>scratch
        cdef double log_likelihood = 0
        cdef intp i, count
        while start < stop:
            count = min(self.batch, stop - start)
            for i from 0 <= i < count by self.height:
                if self.slow and self.interrupted():
                    return
                log_likelihood += self.share_out(
                    start + i, min(self.height, count - i), work, shares + i, summary
                )
            self.accumulate(start, count, work, shares, summary)
            start += count
            if start < stop and self.interrupted():
                return
        self.log_likelihoods[part] = log_likelihood

    cdef double share_out(
        self, intp start, intp count, double* panels, double* shares, double* summary
    ) noexcept nogil:
        """Split each row's weight among the components. Returns the rows' log-likelihood."""
        cdef intp i, c, stride = self.stride, batch = self.batch
        cdef double* levels = panels + 3 * self.X.n_cols * stride
        cdef double* weights = levels + stride
        cdef double* scores = weights + stride
        cdef Vec[double] share, total, zero = splat(0.0), cut = splat(NEGLIGIBLE)
        self.score(start, count, panels, scores)
        apply_link(scores, self.k, stride, count, SOFTMAX, levels)
        for i in range(count):
            weights[i] = self.weights[start + i] if self.weights else 1
        store(weights + count, zero)
        for c in range(self.k):
            total = zero
            for i from 0 <= i < count by DOUBLE_LANES:
                share = load(scores + c * stride + i)
                share = where_less(cut, share, share * load(weights + i), zero)
                store(shares + c * batch + i, share)
                total = total + share
            summary[c * self.lines * self.width] += lane_sum(total)
        total = zero
        for i from 0 <= i < count by DOUBLE_LANES:
            share = load(weights + i)
            total = total + where_less(zero, share, share * load(levels + i), zero)
        return lane_sum(total)

    cdef void accumulate(
        self, intp start, intp count, double* work, double* shares, double* summary
    ) noexcept nogil:
        """`work` still holds the panel of a narrow batch, which is a single block."""
        cdef intp c, i, d = self.X.n_cols, width = self.width
        cdef const double** rows = <const double**>(work + self.batch * width)
        cdef const double** found = rows + self.batch
        cdef double dense = 1 - PICK_COST / (width * (d / 2.0 if self.full else 2.0))
        cdef const double* centre
        cdef Members members
        cdef Sums sums
        if not self.narrow:
            load_rows(&self.X, NULL, start, count, NULL, NULL, work, width)
            for i in range(self.batch):
                rows[i] = work + i * width
        for c in range(self.k):
            if self.slow and self.interrupted():
                return
            sums = Sums(summary + width, summary + 2 * width)
            centre = self.centres + c * width
            if self.narrow:
                _add_narrow(sums, work, self.stride, centre, d, width, self.full, shares, count)
            else:
                members = _find_members(Members(count, rows, shares), found, dense)
                if self.full:
                    _add_products(sums, members, centre, d, width, <double*>(found + self.batch))
                elif members.count:
                    _add_squares(sums, members, centre, width)
            summary += self.lines * width
            shares += self.batch


def expect(X, weights, gaussians, centres, bint full):
    """The log-likelihood, and for each component Σ r, Σ r (x - c) and Σ r (x - c)(x - c)ᵀ.

    r is a row's weight times its responsibility, and c the component's row of `centres`. The last
    sum is only the diagonal unless `full`. Raises where X is not finite.
    """
    cdef _Expectation job = _Expectation.__new__(_Expectation)
    job.prepare(X, gaussians)
    cdef intp n = job.X.n_rows, d = job.X.n_cols, k = job.k, width = round_up(d, DOUBLE_LANES)
    if weights is not None:
        job.weights = job.hold(weights, (n,), "sample weights")
    padded = np.zeros((k, width))
    padded[:, :d] = centres
    job.centres = job.hold(padded, (k, width), "means")

    job.full, job.width, job.lines = full, width, 2 + (d if full else 1)
    job.narrow = (d * (d + 1) // 2 if full else 2 * d) <= NARROW_PRODUCTS
    # A component's sums are read and written once a batch, so large sums need large batches.
    cdef intp wanted = min(8 * d, <intp>MAX_BATCH) if full else 128
    job.batch = job.height if job.narrow else round_up(min(wanted, n), job.height)

    cdef double work = job.work_per_row + k * job.lines * width / 16.0
    job.slow = job.batch * work > SLOW_BATCH
    job.n_parts = count_parts(n, work, k * job.lines * width / 4.0)
    job.n_parts = min(job.n_parts, max(<intp>FEW_PARTS, n // PART_ROWS))
    parts = aligned_zeros((job.n_parts, k, job.lines, width))
    log_likelihoods = np.zeros(job.n_parts)
    job.summaries = <double*>as_matrix(parts.reshape(1, -1)).data
    job.log_likelihoods = <double*>as_matrix(log_likelihoods.reshape(1, -1)).data
    cdef intp scoring = (3 * d + 2 + k) * job.stride
    cdef intp summing = job.batch * (width + 2) + (2 * GRAM_ROWS * width if full else 0)
    job.run(job.n_parts, n * work, 8 * (k * job.batch + max(scoring, summing)) + 64)
    if job.non_finite:
        require_finite(X)

    with np.errstate(over="ignore", invalid="ignore"):
        summary = parts.sum(axis=0) if job.n_parts > 1 else parts[0]
    products = summary[:, 2:, :d] if full else summary[:, 2, :d]
    if full:
        for square in products:
            mirror(square)
    return float(log_likelihoods.sum()), summary[:, 0, 0], summary[:, 1, :d], products
