"""The sum of each cluster's rows, and the centres that follow from it."""

import numpy as np

from libc.math cimport isfinite, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .centers cimport (
    CenterJob, as_labels, batch_bytes, batch_rows, data_of,
    list_clear_bits, prefetch_rows, read_rows, sum_over_centers,
)
from .distance cimport squared_distance
from .matrix cimport Matrix, as_matrix, as_values, stored_value, value_bytes, values_per_row
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, Vec, ceil_div, inlined, intp, keep_first, lane_max, lane_sum,
    lanes_equal, load, load_first, muladd, prefetch, round_up, splat, store, store_first, vabs,
    vmax,
)
from .threads cimport carve, count_parts, part_start

cdef object empty = np.empty

# Rows far bigger than the rest leave rounding errors behind when they leave a cluster. Once the
# inertia, or a cluster's largest sum, is this share of its peak, everything is summed afresh.
cdef double FRESH_INERTIA = 2.0 ** -26, FRESH_SUM = 2.0 ** -40
cdef double PARTS_SHARE = 0.25  # of X's memory, for the tallies of parts summed in parallel

cdef enum:
    SCAN_ROWS = 8192
    LABELS_AHEAD = 1024  # how far they are prefetched
    # A cluster's tally is [high (width), low (width), weight high, weight low, members, peak].
    TALLY_EXTRAS = 8
    MEMBERS = 2
    PEAK = 3


cdef inline void _add_vector(double* high, double* low, Vec[double] value) noexcept nogil:
    """Knuth's two-sum: `low` collects what rounding takes from `high`."""
    cdef Vec[double] before = load(high), total = before + value, taken = total - before
    store(low, load(low) + ((before - (total - taken)) + (value - taken)))
    store(high, total)


cdef inline void _add_value(double* high, double* low, double value) noexcept nogil:
    cdef double before = high[0], total = before + value, taken = total - before
    low[0] += (before - (total - taken)) + (value - taken)
    high[0] = total


cdef inline Vec[double] _load_part(const double* values, intp count) noexcept nogil:
    return load(values) if count >= DOUBLE_LANES else load_first(values, count)


cdef inline void _store_part(double* out, Vec[double] values, intp count) noexcept nogil:
    if count >= DOUBLE_LANES:
        store(out, values)
    else:
        store_first(out, values, count)


cdef inline unsigned _same_labels(const int* a, const int* b) noexcept nogil:
    """A bit for each lane. Labels have 24 bits, so with those of 2.0 they are normal floats."""
    cdef Vec[float] two = splat(<float>2)
    return lanes_equal(load(<const float*>a) | two, load(<const float*>b) | two)


cdef class ClusterSums(CenterJob):
    """Sums that are updated only for the rows whose label has changed.

    They are kept in twice float64's precision. Rounded, they therefore do not depend on which
    rows passed through a cluster earlier, or on how the work was cut up.
    """

    cdef object weight_object, part_memory
    cdef const double* weight
    cdef const int* labels
    cdef int* counted  # the label under which each row is in the sums
    cdef bint is_empty, has_bad_label
    cdef double* tallies
    cdef double* part_tallies  # for all parts but the first, which adds to `tallies` itself
    cdef double* part_inertia
    cdef intp width, tally_size, n_parts
    cdef double inertia, peak_inertia
    cdef const double* previous  # the centres of the last call
    cdef double* sums  # what this call returns
    cdef double* weights

    def __init__(self, X, weight, intp k):
        self.bind(X, k)
        self.weight_object, self.weight = weight, as_values(weight, self.X.n_rows)
        self.width = round_up(self.d, DOUBLE_LANES)
        self.tally_size = 2 * self.width + TALLY_EXTRAS
        cdef char* memory = <char*>self.reserve(8 * k * self.tally_size + 4 * self.X.n_rows + 64)
        self.tallies = <double*>carve(&memory, 8 * k * self.tally_size)
        self.counted, self.is_empty = <int*>memory, True

    def update(self, centers, labels, intp n_moved):
        """The (k, d) weighted sums, the (k,) weights, and the inertia about `centers`.

        n_moved, about how many labels have changed, only decides how the work is shared out.
        The inertia is found by differences, to about 8 digits. Keeps a reference to centers.
        """
        previous = self.centers_object
        self.set_centers(centers)
        cdef const int[::1] view = labels  # only those that changed are checked for range
        if view.shape[0] != self.X.n_rows:
            raise ValueError(f"Expected {self.X.n_rows} labels, got {view.shape[0]}.")
        self.labels = &view[0]
        sums, weights = empty((self.k, self.d)), empty(self.k)
        self.sums, self.weights = <double*>data_of(sums), <double*>data_of(weights)
        if not self.is_empty:
            self.previous = <const double*>data_of(previous)
            self.inertia += sum_over_centers(_inertia_change, <void*>self, self.k, self.d)
            self.move_rows(n_moved)
            self.is_empty = not self.finish()
        if self.is_empty:
            self.inertia = self.peak_inertia = 0
            self.move_rows(self.X.n_rows)
            self.finish()
            self.is_empty = False
        self.overflowed = not isfinite(self.inertia)
        self.require_finite_distances()
        return sums, weights, self.inertia

    cdef int finish(self) except -1:
        """Fill in the sums and weights. Returns whether they and the inertia can be trusted."""
        cdef double n_spoilt = sum_over_centers(_finish_cluster, <void*>self, self.k, self.d)
        self.part_memory = None
        self.peak_inertia = max(self.peak_inertia, self.inertia)
        return not n_spoilt and self.inertia >= FRESH_INERTIA * self.peak_inertia

    cdef bint finish_cluster(self, intp j) noexcept nogil:
        """Merge its parts' tallies, and round the result. Returns whether that is spoilt."""
        cdef Vec[double] total, largest = splat(0.0)
        cdef intp part, c, d = self.d, width = self.width
        cdef double* tally = self.tallies + j * self.tally_size
        cdef double* extras = tally + 2 * width
        for part in range(self.n_parts - 1):
            _merge(tally, self.part_tallies + (part * self.k + j) * self.tally_size, width)
        if extras[MEMBERS] == 0:
            memset(tally, 0, self.tally_size * sizeof(double))
        for c from 0 <= c < d by DOUBLE_LANES:
            total = load(tally + c) + load(tally + width + c)
            largest = vmax(largest, vabs(total))
            _store_part(self.sums + j * d + c, total, d - c)
        self.weights[j] = extras[0] + extras[1]
        extras[PEAK] = max(extras[PEAK], lane_max(largest))
        return not lane_max(largest) >= FRESH_SUM * extras[PEAK]

    cdef double inertia_change(self, intp j) noexcept nogil:
        """Under the old labels: (new - old) . (weight * (new + old) - 2 * sum)."""
        cdef const double* tally = self.tallies + j * self.tally_size
        cdef intp c, d = self.d, width = self.width
        cdef Vec[double] old, new, pull, total = splat(0.0)
        cdef Vec[double] weight = splat(tally[2 * width] + tally[2 * width + 1])
        for c from 0 <= c < d by DOUBLE_LANES:
            old = _load_part(self.previous + j * d + c, d - c)
            new = _load_part(self.centers + j * d + c, d - c)
            pull = load(tally + c) + load(tally + width + c)
            total = muladd(new - old, muladd(weight, new + old, -(pull + pull)), total)
        return lane_sum(total)

    cdef int move_rows(self, intp n_moved) except -1:
        cdef intp part, size = self.k * self.tally_size, n = self.X.n_rows
        cdef double work = 0.25 + 4 * (values_per_row(&self.X) + 8) * min(n_moved, n) / n
        self.n_parts = count_parts(n, work, size / 2)
        cdef double n_bytes = n * values_per_row(&self.X) * value_bytes(&self.X)
        self.n_parts = <intp>min(<double>self.n_parts, 1 + PARTS_SHARE * n_bytes / (8 * size))
        self.part_memory = empty((self.n_parts - 1) * size + self.n_parts + 8)
        self.part_tallies = <double*>round_up(<intp>data_of(self.part_memory), 64)
        self.part_inertia = self.part_tallies + (self.n_parts - 1) * size
        cdef intp picks_bytes = 8 * min(n, <intp>SCAN_ROWS) + 64
        self.run(self.n_parts, n * work, picks_bytes + batch_bytes(self, batch_rows(self)))
        if self.has_bad_label:
            raise ValueError(f"Expected labels between 0 and {self.k - 1}.")
        for part in range(self.n_parts):
            self.inertia += self.part_inertia[part]
        return 0

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef intp* picks = <intp*>carve(&scratch, 8 * min(self.X.n_rows, <intp>SCAN_ROWS))
        cdef double* rows = <double*>scratch
        cdef double* tallies = self.tallies
        cdef intp first, i, count, n_picks
        cdef Vec[double] inertia = splat(0.0)
        if part:
            tallies = self.part_tallies + (part - 1) * self.k * self.tally_size
        if part or self.is_empty:
            memset(tallies, 0, self.k * self.tally_size * sizeof(double))
        while start < stop and not self.interrupted():
            n_picks = self.list_moved(start, min(start + SCAN_ROWS, stop), picks)
            if not self.is_empty:
                prefetch_rows(self, picks, min(batch_rows(self), n_picks))
            for first from 0 <= first < n_picks by batch_rows(self):
                count = min(batch_rows(self), n_picks - first)
                if self.is_empty:
                    read_rows(self, NULL, start + first, count, rows)
                else:
                    prefetch_rows(self, picks + first + count, min(count, n_picks - first - count))
                    read_rows(self, picks, first, count, rows)
                for i in range(count):
                    _move_row(self, tallies, picks[first + i], rows + i * self.stride, &inertia)
            start += SCAN_ROWS
        self.part_inertia[part] = lane_sum(inertia)

    cdef intp list_moved(self, intp start, intp stop, intp* picks) noexcept nogil:
        cdef const int* labels = self.labels
        cdef const int* counted = self.counted
        cdef intp first, i, count = 0
        cdef uint64_t same
        for first from start <= first < stop by 64:
            same = 0
            if self.is_empty:
                pass
            elif first + 64 <= stop:
                for i from 0 <= i < 64 by FLOAT_LANES:
                    prefetch(labels + first + i + LABELS_AHEAD)
                    prefetch(counted + first + i + LABELS_AHEAD)
                    same |= <uint64_t>_same_labels(labels + first + i, counted + first + i) << i
            else:
                for i in range(first, stop):
                    same |= <uint64_t>(labels[i] == counted[i]) << (i - first)
            count += list_clear_bits(same, first, stop, picks + count)
        return count


cdef double _inertia_change(void* job, intp j) noexcept nogil:
    return (<ClusterSums>job).inertia_change(j)


cdef double _finish_cluster(void* job, intp j) noexcept nogil:
    return (<ClusterSums>job).finish_cluster(j)


cdef void _merge(double* tally, const double* other, intp width) noexcept nogil:
    cdef intp c
    for c from 0 <= c < width by DOUBLE_LANES:
        _add_vector(tally + c, tally + width + c, load(other + c))
        store(tally + width + c, load(tally + width + c) + load(other + width + c))
    tally, other = tally + 2 * width, other + 2 * width
    _add_value(tally, tally + 1, other[0])
    tally[1] += other[1]
    tally[MEMBERS] += other[MEMBERS]


cdef inline inlined _move_row(
    ClusterSums job, double* tallies, intp i, const double* row, Vec[double]* inertia
) noexcept nogil:
    cdef double weight = job.weight[i] if job.weight else 1
    cdef int before = -1 if job.is_empty else job.counted[i], after = job.labels[i]
    if <size_t>after >= <size_t>job.k:
        job.has_bad_label = True
        return
    job.counted[i] = after
    if weight:
        if before >= 0:
            _add_row(job, tallies, before, i, row, -weight, inertia)
        _add_row(job, tallies, after, i, row, weight, inertia)


cdef inline inlined _add_row(
    ClusterSums job, double* tallies, intp j, intp i, const double* row, double weight,
    Vec[double]* inertia,
) noexcept nogil:
    """Add row i to cluster j, and its share of the inertia to the lanes of `inertia`."""
    cdef intp c, position, width = job.width, d = job.d
    cdef double* tally = tallies + j * job.tally_size
    cdef const double* center = job.centers + j * d
    cdef Vec[double] gap, squares = splat(0.0)
    if job.X.sparse:
        for position in range(job.X.indptr[i], job.X.indptr[i + 1]):
            c = job.X.indices[position]
            _add_value(tally + c, tally + width + c, weight * stored_value(&job.X, position))
        squares = keep_first(splat(job.sparse_distance(i, j)), 1)
    else:
        for c from 0 <= c < d by DOUBLE_LANES:
            _add_vector(tally + c, tally + width + c, splat(weight) * load(row + c))
            gap = load(row + c) - _load_part(center + c, d - c)
            squares = muladd(gap, gap, squares)
    inertia[0] = muladd(splat(weight), squares, inertia[0])
    _add_value(tally + 2 * width, tally + 2 * width + 1, weight)
    tally[2 * width + MEMBERS] += 1 if weight > 0 else -1


cdef struct Recentering:
    double* sums
    const double* weights
    const double* centers
    intp d
    bint on_sphere


cdef int _check_shapes(Matrix a, Matrix b, intp n_weights) except -1:
    if a.single or b.single or a.n_cols != b.n_cols or not a.n_rows == b.n_rows == n_weights:
        raise ValueError("Expected float64 sums and centres of one shape, and a weight for each.")
    return 0


def recenter(sums, weights, centers, bint on_sphere):
    """Overwrite `sums` with the clusters' means, or their directions if `on_sphere`.

    A cluster that has none keeps its centre. Returns the sum of the squared moves.
    """
    cdef Matrix shape = as_matrix(centers)
    _check_shapes(as_matrix(sums), shape, len(weights))
    cdef Recentering job = Recentering(
        <double*>data_of(sums), as_values(weights, shape.n_rows), <const double*>data_of(centers),
        shape.n_cols, on_sphere,
    )
    return sum_over_centers(_recenter, &job, shape.n_rows, shape.n_cols)


cdef double _recenter(void* context, intp j) noexcept nogil:
    cdef const Recentering* job = <Recentering*>context
    cdef intp c, d = job.d
    cdef double* new = job.sums + j * d
    cdef const double* old = job.centers + j * d
    cdef double divisor = job.weights[j]
    if job.on_sphere and divisor > 0:
        divisor *= _length(new, d, 1 / divisor)
    if divisor > 0:
        for c in range(d):
            new[c] /= divisor
    else:
        memcpy(new, old, d * sizeof(double))
    return squared_distance(new, old, d)


cdef double _length(const double* values, intp d, double scale) noexcept nogil:
    cdef Vec[double] v, total = splat(0.0)
    cdef intp c
    for c from 0 <= c < d by DOUBLE_LANES:
        v = _load_part(values + c, d - c) * splat(scale)
        total = muladd(v, v, total)
    return sqrt(lane_sum(total))


cdef class _Absorption(CenterJob):
    """Pulls each centre towards its rows. Tasks write to the same centres, so they run in turn."""

    cdef const int* labels
    cdef const double* weight
    cdef double* moved  # (k, d)
    cdef const double* before  # each cluster's weight without the batch
    cdef const double* totals  # and with it
    cdef double inertia

    cdef void dilute(self, intp j) noexcept nogil:
        """Copy a centre. Sparse rows are added whole, so there it shrinks to its own share."""
        cdef intp c, d = self.d
        cdef const double* center = self.centers + j * d
        cdef double* moved = self.moved + j * d
        cdef double total = self.totals[j]
        cdef double share = self.before[j] / total if self.X.sparse and total else 1
        for c in range(d):
            moved[c] = share * center[c]

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * batch_rows(self), i
        cdef intp count = min(batch_rows(self), self.X.n_rows - start)
        cdef double* rows = <double*>scratch
        cdef double weight, inertia = 0
        read_rows(self, NULL, start, count, rows)
        for i in range(start, start + count):
            weight = self.weight[i] if self.weight else 1
            if weight:
                inertia += weight * self.pull(i, rows + (i - start) * self.stride, weight)
        self.inertia += inertia

    cdef inline double pull(self, intp i, const double* row, double weight) noexcept nogil:
        """Returns the row's squared distance to its centre as it was."""
        cdef intp c, j = self.labels[i], d = self.d
        cdef const double* center = self.centers + j * d
        cdef double* moved = self.moved + j * d
        cdef double share = weight / self.totals[j]
        cdef Vec[double] gap, squares = splat(0.0)
        if self.X.sparse:
            for c in range(self.X.indptr[i], self.X.indptr[i + 1]):
                moved[self.X.indices[c]] += share * stored_value(&self.X, c)
            return self.sparse_distance(i, j)
        for c from 0 <= c < d by DOUBLE_LANES:
            gap = load(row + c) - _load_part(center + c, d - c)
            squares = muladd(gap, gap, squares)
            _store_part(moved + c, muladd(splat(share), gap, _load_part(moved + c, d - c)), d - c)
        return lane_sum(squares)


cdef double _dilute(void* job, intp j) noexcept nogil:
    (<_Absorption>job).dilute(j)
    return 0


def absorb(X, weight, labels, centers, counts):
    """New centres and counts, where each centre is the mean of `counts` earlier rows and X's.

    Also returns X's inertia about the old centres.
    """
    cdef _Absorption job = _Absorption()
    job.bind(X, len(centers))
    job.set_centers(centers)
    cdef intp i, n = job.X.n_rows
    job.labels, job.weight = as_labels(labels, n, job.k), as_values(weight, n)
    totals, moved = counts.copy(), empty((job.k, job.d))
    cdef double* total = <double*>as_values(totals, job.k)
    job.totals, job.moved = total, <double*>data_of(moved)
    for i in range(n):
        total[job.labels[i]] += job.weight[i] if job.weight else 1
    job.before = as_values(counts, job.k)
    sum_over_centers(_dilute, <void*>job, job.k, job.d)
    job.run(ceil_div(n, batch_rows(job)), 0, batch_bytes(job, batch_rows(job)))  # on one thread
    job.overflowed = not isfinite(job.inertia)
    job.require_finite_distances()
    return moved, totals, job.inertia
