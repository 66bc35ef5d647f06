"""Assignment with a bound for each group of centres, so that a row meets only a few groups."""

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .assignment cimport Assignment, Ranking, Verdict, judge, no_ranking, rank
from .centers cimport batch_bytes, exact_distance, list_clear_bits, read_rows
from .matrix cimport Matrix, load_rows, value_bytes
from .screening cimport distance_below, grown, row_term, shrunk, square_above
from .simd cimport (
    FLOAT_LANES, Vec, ceil_div, inlined, intp, lane, lanes_less, load, load_first, muladd, prefetch,
    round_up, splat, store, sum_each, transpose, vmin, vsqrt, where_equal,
)
from .threads cimport carve
from .tiles cimport clear_tile

cdef enum:
    MAX_HEIGHT = 128
    # Centres in a strip. Each fills two lanes, with two columns, to make groups smaller.
    STRIP = FLOAT_LANES // 2
    # Memory delivers about this many cache lines while a tile goes this much deeper.
    PREFETCH_LINES = 12
    PREFETCH_DEPTH = 32


cdef struct Lookahead:  # rows to prefetch a little at a time, so that memory works while tiles do
    const char* next
    intp n_bytes


cdef struct Chunk:  # `height` consecutive rows, numbered from 0
    intp start
    intp count
    float* upper  # bounds on the distance to the own centre
    float* lower  # (groups, height): bounds on the distance to each group's other centres
    # Scratch, valid for the rows that are loaded and the groups that are searched:
    float* values
    double* row
    float* runner_up  # (groups, height): `lower` without the group's nearest centre
    float* nearest  # (groups, height): the slot of that centre
    const float** address  # of each row in `values`
    float* terms  # see row_term
    float* own_lower
    Lookahead ahead


cdef inline Lookahead _look_ahead(const Matrix* X, intp start, intp count) noexcept nogil:
    """Covers these rows where they are one stretch of memory, and otherwise nothing."""
    cdef intp row_bytes = X.n_cols * value_bytes(X)
    if X.sparse or X.col_stride != 1 or X.row_stride != X.n_cols or start >= X.n_rows:
        return Lookahead(X.data, 0)
    return Lookahead(X.data + start * row_bytes, min(count, X.n_rows - start) * row_bytes)


cdef inline inlined _advance(Lookahead* ahead) noexcept nogil:
    cdef int line
    if ahead.n_bytes > 0:
        for line in range(PREFETCH_LINES):
            prefetch(ahead.next + 64 * line)
        ahead.next += 64 * PREFETCH_LINES
        ahead.n_bytes -= 64 * PREFETCH_LINES


cdef class Yinyang(Assignment):
    """For each row, a bound on the distance to its centre and to each group of the others."""

    cdef intp n_groups, group_size
    cdef intp* order  # the label in each slot. A group is a run of slots.
    cdef intp* slot_of
    cdef float* strips  # the centres again, by slot, as (width / STRIP, pairs of columns, STRIP, 2)
    cdef float* strip_terms
    cdef float* group_drift

    def __init__(self, X, order, intp max_groups):
        """`order` lists the labels so that neighbours in it, which share a group, lie close."""
        cdef intp slot, k = len(order)
        self.set_up(X, k)
        if self.X.sparse or max_groups < 1 or sorted(order) != list(range(k)):
            raise ValueError("Expected dense rows, each label once, and room for a group.")
        # Float32 rows that need no shift can be read where they lie, in whole pairs.
        self.wants_raw = self.X.single and self.X.col_stride == 1 and self.d % 2 == 0
        self.order = <intp*>self.reserve(2 * k * sizeof(intp))
        self.slot_of = self.order + k
        for slot in range(k):
            self.order[slot] = order[slot]
            self.slot_of[self.order[slot]] = slot
        self.strip_terms = <float*>self.reserve(self.width * sizeof(float))
        self.group_size = round_up(ceil_div(self.k, max_groups), STRIP)
        self.n_groups = ceil_div(self.k, self.group_size)
        self.strips = <float*>self.reserve_zeros(self.width * self.stride * sizeof(float))
        self.group_drift = <float*>self.reserve(self.n_groups * sizeof(float))
        # The rows of a chunk are read once for each group, so they should stay in L2.
        self.cut_tasks(
            MAX_HEIGHT if self.d <= 2048 else 64, 1 + self.n_groups
        )

    cdef intp prepare(self) except -1:
        cdef intp j, c, group
        cdef const float* center
        cdef float* pairs
        for j in range(self.k):
            center = self.packed + self.order[j] * self.stride
            pairs = self.strips + j // STRIP * STRIP * self.stride + j % STRIP * 2
            for c from 0 <= c < self.d by 2:
                memcpy(pairs + c * STRIP, center + c, 2 * sizeof(float))
        memset(self.group_drift, 0, self.n_groups * sizeof(float))
        for j in range(self.k):
            group = j // self.group_size
            self.group_drift[group] = max(self.group_drift[group], self.drift[self.order[j]])
            self.strip_terms[j] = self.center_terms[self.order[j]]
        for j in range(self.k, self.width):
            self.strip_terms[j] = INFINITY
        return 4 * self.height * (self.stride + 2 * self.n_groups + 4) + batch_bytes(self, 1) + 64

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp group, count, height = self.height, n_moved = 0
        cdef intp stop = min((index + 1) * self.rows_per_task, self.X.n_rows)
        cdef intp[MAX_HEIGHT + FLOAT_LANES] listed
        cdef Chunk chunk
        chunk.values = <float*>carve(&scratch, 4 * height * self.stride)
        chunk.runner_up = <float*>carve(&scratch, 4 * height * self.n_groups)
        chunk.nearest = <float*>carve(&scratch, 4 * height * self.n_groups)
        chunk.address = <const float**>carve(&scratch, 8 * height)
        chunk.terms = <float*>carve(&scratch, 4 * height)
        chunk.own_lower = <float*>carve(&scratch, 4 * height)
        chunk.row = <double*>scratch
        chunk.start = index * self.rows_per_task
        self.clear(chunk.start, stop)
        while chunk.start < stop and not self.overflowed:
            chunk.count = min(height, stop - chunk.start)
            chunk.upper = self.bounds + chunk.start * (1 + self.n_groups)
            chunk.lower = chunk.upper + height
            chunk.ahead = _look_ahead(&self.X, chunk.start + height, height)
            self.loosen(&chunk)
            count = _list_overlaps(&chunk, height, 0, self.n_groups, listed)
            if count:
                self.load_and_tighten(&chunk, listed, count)
                for group in range(self.n_groups):
                    count = _list_overlaps(&chunk, height, group, 1, listed)
                    self.search_group(&chunk, group, listed, count)
                for count in range(_list_overlaps(&chunk, height, 0, self.n_groups, listed)):
                    n_moved += self.settle(&chunk, listed[count])
            chunk.start += height
        self.n_moved.fetch_add(n_moved)

    cdef void loosen(self, Chunk* chunk) noexcept nogil:
        cdef float* lower
        cdef Vec[float] drift
        cdef intp i, group
        for i in range(chunk.count):
            chunk.upper[i] = grown(chunk.upper[i] + self.drift[self.label[chunk.start + i]])
        for group in range(self.n_groups):
            lower, drift = chunk.lower + group * self.height, splat(self.group_drift[group])
            for i from 0 <= i < chunk.count by FLOAT_LANES:
                store(lower + i, (load(lower + i) - drift) * splat(shrunk(1)))

    cdef void load_and_tighten(self, Chunk* chunk, const intp* listed, intp count) noexcept nogil:
        """Load the listed rows, and measure the distance to their own centres afresh."""
        cdef intp[MAX_HEIGHT] picks
        cdef Vec[float] lengths[FLOAT_LANES]
        cdef Vec[float] products[FLOAT_LANES]
        cdef float[FLOAT_LANES] center_terms, terms, lowers, uppers
        cdef Vec[float] term, lower
        cdef const float* rows[FLOAT_LANES]
        cdef const float* centers[FLOAT_LANES]
        cdef intp first, i, c, stride = self.stride
        cdef bint whole = self.X.col_stride != 1 or count == chunk.count
        cdef int label
        for i in range(count):
            picks[i] = chunk.start + listed[i]
            chunk.address[listed[i]] = chunk.values + (listed[i] if whole else i) * stride
        if self.is_raw:
            for i in range(count):
                chunk.address[listed[i]] = <const float*>self.X.data + picks[i] * self.X.row_stride
        elif whole:
            load_rows(
                &self.X, NULL, chunk.start, chunk.count, self.shift, self.scales, chunk.values,
                stride,
            )
        else:
            load_rows(&self.X, picks, 0, count, self.shift, self.scales, chunk.values, stride)
        for first from 0 <= first < count by FLOAT_LANES:
            for i in range(FLOAT_LANES):
                label = self.label[chunk.start + listed[first + i]]
                rows[i], centers[i] = chunk.address[listed[first + i]], self.packed + label * stride
                center_terms[i] = self.center_terms[label]
            for i from 0 <= i < FLOAT_LANES by 4:
                _own_products(&lengths[i], &products[i], &rows[i], &centers[i], self.d)
            term = row_term(sum_each(&lengths[0]), self.rounding)
            lower = sum_each(&products[0]) + load(center_terms) + term
            store(terms, term)
            store(lowers, distance_below(lower))
            store(uppers, vsqrt(square_above(lower, term, self.rounding)))
            for i in range(FLOAT_LANES):
                c = listed[first + i]
                chunk.terms[c], chunk.own_lower[c], chunk.upper[c] = terms[i], lowers[i], uppers[i]

    cdef void search_group(
        self, Chunk* chunk, intp group, const intp* listed, intp count
    ) noexcept nogil:
        """Find the listed rows' two nearest centres in the group, leaving out their own."""
        cdef Vec[float] square[FLOAT_LANES]
        cdef const float* rows[FLOAT_LANES]
        cdef float[FLOAT_LANES] terms, owners, lowers, seconds, winners
        cdef Vec[float] score, label
        cdef Ranking ranking
        cdef intp first, i, j, at, stop = min(self.k, (group + 1) * self.group_size)
        for first from 0 <= first < count by FLOAT_LANES:
            for i in range(FLOAT_LANES):
                at = listed[first + i]
                rows[i], terms[i] = chunk.address[at], chunk.terms[at]
                owners[i] = self.slot_of[self.label[chunk.start + at]]
            ranking = no_ranking()
            for j from group * self.group_size <= j < stop by STRIP:
                _strip_products(
                    &square[0], rows, count - first, self.strips + j * self.stride,
                    ceil_div(self.d, 2), &chunk.ahead,
                )
                transpose(&square[0])
                label = splat(<float>j)
                for i in range(STRIP):
                    score = square[2 * i] + square[2 * i + 1] + splat(self.strip_terms[j + i])
                    score = where_equal(label, load(owners), splat(<float>INFINITY), score)
                    rank(&ranking, score, label)
                    label = label + splat(<float>1)
            store(lowers, distance_below(ranking.best + load(terms)))
            store(seconds, distance_below(ranking.second + load(terms)))
            store(winners, ranking.label)
            for i in range(min(<intp>FLOAT_LANES, count - first)):
                at = group * self.height + listed[first + i]
                chunk.lower[at], chunk.runner_up[at] = lowers[i], seconds[i]
                chunk.nearest[at] = winners[i]

    cdef bint settle(self, Chunk* chunk, intp i) noexcept nogil:
        """Label a row for which some other centre may be nearer. Returns whether it moved."""
        cdef float* lower = chunk.lower + i
        cdef float best = chunk.own_lower[i], rest = INFINITY
        cdef intp group, at = -1, height = self.height
        cdef int before = self.label[chunk.start + i], label = before
        for group in range(self.n_groups):
            at = group * height if lower[group * height] < best else at
            best = min(best, lower[group * height])
        if at >= 0:
            label, lower[at] = self.order[<intp>chunk.nearest[at + i]], chunk.runner_up[at + i]
            at = self.slot_of[before] // self.group_size * height
            lower[at] = min(lower[at], chunk.own_lower[i])
            chunk.upper[i] = lane(
                vsqrt(square_above(splat(best * best), splat(chunk.terms[i]), self.rounding)), 0
            )
        for group in range(self.n_groups):
            rest = min(rest, lower[group * height])
        if not chunk.upper[i] < rest:
            label = self.decide(chunk, i, label, best)
        self.label[chunk.start + i] = label
        return label != before

    cdef int decide(self, Chunk* chunk, intp i, int favourite, float its_lower) noexcept nogil:
        """Compare exactly the centres of every group that the bounds cannot rule out."""
        cdef Verdict verdict = Verdict(INFINITY, INFINITY, 0)
        cdef float* lower = chunk.lower + i
        cdef intp j, at
        cdef float bound
        read_rows(self, NULL, chunk.start + i, 1, chunk.row)
        for j in range(self.k):
            bound = lower[self.slot_of[j] // self.group_size * self.height]
            if j == favourite or not chunk.upper[i] < bound:
                judge(&verdict, exact_distance(self, chunk.start + i, chunk.row, j), j)
        if verdict.best == INFINITY:
            self.overflowed = True
        if verdict.label != favourite:
            at = self.slot_of[favourite] // self.group_size * self.height
            lower[at] = min(lower[at], its_lower)
        chunk.upper[i] = self.above(verdict.best)
        return verdict.label


cdef intp _list_overlaps(
    const Chunk* chunk, intp height, intp first_group, intp n_groups, intp* listed
) noexcept nogil:
    """List the rows that these groups may be nearest to. The last is repeated to fill a vector."""
    cdef const float* lower
    cdef Vec[float] lowest
    cdef uint64_t apart
    cdef intp first, i, group, count = 0
    for first from 0 <= first < chunk.count by 64:
        apart = 0
        for i from 0 <= i < 64 by FLOAT_LANES:
            lower = chunk.lower + first_group * height + first + i
            lowest = load(lower)
            for group in range(1, n_groups):
                lowest = vmin(lowest, load(lower + group * height))
            apart |= <uint64_t>lanes_less(load(chunk.upper + first + i), lowest) << i
        count += list_clear_bits(apart, first, chunk.count, listed + count)
    if count:
        for i in range(FLOAT_LANES):
            listed[count + i] = listed[count - 1]
    return count


cdef inline inlined _own_products(
    Vec[float]* lengths, Vec[float]* products, const float** rows, const float** centers, intp depth
) noexcept nogil:
    """For four rows at once, the lanes that sum to row @ row and to row @ centre."""
    cdef Vec[float] sums[8]
    cdef Vec[float] values
    cdef intp c
    cdef int i
    clear_tile(&sums[0], 8)
    for c from 0 <= c < depth by FLOAT_LANES:
        for i in range(4):
            values = load(rows[i] + c) if c + FLOAT_LANES <= depth else load_first(
                rows[i] + c, depth - c
            )
            sums[i] = muladd(values, values, sums[i])
            sums[4 + i] = muladd(values, load(centers[i] + c), sums[4 + i])
    for i in range(4):
        lengths[i], products[i] = sums[i], sums[4 + i]


cdef inline Vec[float] _splat_pair(const float* pair) noexcept nogil:
    cdef Vec[double] both = splat((<const double*>pair)[0])
    return (<Vec[float]*>&both)[0]


cdef inline inlined _strip_products(
    Vec[float]* square, const float** rows, intp count, const float* strip, intp depth,
    Lookahead* ahead,
) noexcept nogil:
    """square[i] = rows[i] @ strip, with sums over even and odd columns in neighbouring lanes."""
    cdef Vec[float] sums[8]  # enough to hide the latency of muladd
    cdef Vec[float] centers
    cdef int first, i, tall = min(8, <int>FLOAT_LANES)
    cdef intp start, c
    for first from 0 <= first < FLOAT_LANES by tall:
        clear_tile(&sums[0], tall)
        if first < count:
            for start from 0 <= start < depth by PREFETCH_DEPTH:
                _advance(ahead)
                for c in range(start, min(start + PREFETCH_DEPTH, depth)):
                    centers = load(strip + c * FLOAT_LANES)
                    for i in range(tall):
                        sums[i] = muladd(_splat_pair(rows[first + i] + 2 * c), centers, sums[i])
        for i in range(tall):
            square[first + i] = sums[i]
