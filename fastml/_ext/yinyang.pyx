"""Assignment with a bound for each group of centres, so that a row meets only a few groups.

Rows and centres meet as 16-bit integers (short_rows.pxd). The bounds allow for that rounding.
"""

from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport uint64_t
from libc.string cimport memset

from .assignment cimport Assignment, Ranking, no_ranking, rank
from .centers cimport batch_bytes, exact_distance, list_clear_bits, read_rows
from .matrix cimport Matrix, load_rows, value_bytes
from .screening cimport distance_below, grown, rounding_of, row_term, shrunk, square_above
from .short_rows cimport MAX_COLUMNS, SHORT_LANES, Rounded, round_row, short_product
from .simd cimport (
    FLOAT_LANES, Vec, as_floats, ceil_div, count_from, inlined, intp, lane, lane_min, lanes_equal,
    lanes_less, load, load_ints, lowest_bit, min_each, muladd, pair_products, prefetch, round_up,
    splat, store, vmax, vmin, vsqrt, where_equal,
)
from .threads cimport carve

cdef enum:
    MAX_HEIGHT = 512
    CHUNK_VALUES = 1 << 16  # a chunk's rows are read once for each group, so they should stay in L2
    LOADED_ROWS = 16
    ROW_FACTS = 4  # floats kept for each row beside its groups' bounds
    TILE_ROWS = 8
    # Memory delivers about this many cache lines while a tile takes this many pairs of columns.
    PREFETCH_LINES = 12
    PREFETCH_DEPTH = 32


cdef struct Lookahead:  # rows to prefetch a little at a time, so that memory works while tiles do
    const char* next
    intp n_bytes


cdef struct Chunk:  # `height` consecutive rows, numbered from 0
    intp start
    intp count
    short* rows  # (height, row_size)
    float* units  # these three are the fields of Rounded
    float* squares
    float* residuals
    float* upper  # bounds on the distance to the own centre
    float* lower  # (groups, height): bounds on the distance to each group's other centres
    # Scratch, valid for the rows whose upper bound has been tightened:
    float* terms  # see row_term
    float* blurs  # how far rounding can change a distance, apart from a share of that distance
    float* own_slot
    float* own_lower
    char* loaded
    Lookahead ahead


cdef struct Favourite:  # the centre of a group that seems nearest to a row
    intp slot
    float upper  # a bound on the distance to it
    float rest  # a lower bound on the distance to the others


cdef class Yinyang(Assignment):
    """For each row, a bound on the distance to its centre and to each group of the others."""

    cdef intp n_groups, group_size
    cdef intp* order  # the label in each slot. A group is a run of slots.
    cdef intp* slot_of
    cdef short* kept  # the first n_kept rows, rounded. The others are rounded in every pass.
    cdef intp n_kept, row_size, center_size
    # By slot, -2 times the centres:
    cdef short* rounded  # (k, center_size)
    cdef int* strips  # the same as (width / FLOAT_LANES, pairs of columns, FLOAT_LANES)
    cdef float* slot_units
    cdef float* slot_terms
    cdef float* group_drift
    cdef float center_blur  # no centre's residual is a larger share of its length

    def __init__(self, X, order, intp max_groups, intp max_bytes):
        """`order` lists the labels so that neighbours in it, which share a group, lie close.

        What the bounds leave of `max_bytes` is spent on keeping rounded rows.
        """
        cdef intp slot, k = len(order)
        self.set_up(X, k)
        if self.X.sparse or self.d > MAX_COLUMNS:
            raise ValueError(f"Expected dense rows of at most {MAX_COLUMNS} values.")
        if max_groups < 1 or sorted(order) != list(range(k)):
            raise ValueError("Expected each label once, and room for a group.")
        self.rounding = rounding_of(0)  # the sums are exact
        self.order = <intp*>self.reserve(2 * k * sizeof(intp))
        self.slot_of = self.order + k
        for slot in range(k):
            self.order[slot] = order[slot]
            self.slot_of[self.order[slot]] = slot
        self.group_size = round_up(ceil_div(k, max_groups), FLOAT_LANES)
        self.n_groups = ceil_div(k, self.group_size)
        self.cut_tasks(
            min(<intp>MAX_HEIGHT, round_up(CHUNK_VALUES // self.d, 64)), ROW_FACTS + self.n_groups
        )
        self.row_size, self.center_size = round_up(self.d, 2), round_up(self.d, SHORT_LANES)
        self.n_kept = self.rows_within(max_bytes, 2 * self.row_size)
        self.kept = <short*>self.reserve(2 * (self.n_kept * self.row_size + SHORT_LANES))
        self.rounded = <short*>self.reserve_zeros(2 * k * self.center_size)
        self.strips = <int*>self.reserve_zeros(2 * self.width * self.row_size)
        self.slot_units = <float*>self.reserve_zeros(4 * (2 * self.width + self.n_groups))
        self.slot_terms = self.slot_units + self.width
        self.group_drift = self.slot_terms + self.width
        for slot in range(k, self.width):
            self.slot_terms[slot] = INFINITY

    cdef intp prepare(self) except -1:
        cdef intp slot, c, group, n_pairs = self.row_size // 2
        cdef short* center
        cdef int* pairs
        cdef Rounded rounded
        cdef float share = 0
        memset(self.group_drift, 0, self.n_groups * sizeof(float))
        for slot in range(self.k):
            center = self.rounded + slot * self.center_size
            rounded = round_row(self.packed + self.order[slot] * self.stride, self.row_size, center)
            self.slot_units[slot] = rounded.unit
            self.slot_terms[slot] = rounded.square / 4 * (1 - self.rounding.error)
            if rounded.square > 1e-28:  # `blurs` covers the whole of a smaller one's residual
                share = max(share, rounded.residual / sqrtf(rounded.square))
            pairs = self.strips + slot // FLOAT_LANES * FLOAT_LANES * n_pairs + slot % FLOAT_LANES
            for c in range(n_pairs):
                pairs[c * FLOAT_LANES] = (<int*>center)[c]
            group = slot // self.group_size
            self.group_drift[group] = max(self.group_drift[group], self.drift[self.order[slot]])
        self.center_blur = share + 4e-6  # the excess covers rounding in applying it
        cdef intp per_row = 2 * self.row_size + 4 * 4
        return self.height * per_row + max(batch_bytes(self, 1), 4 * LOADED_ROWS * self.stride)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp height = self.height, n_moved = 0
        cdef intp stop = min((index + 1) * self.rows_per_task, self.X.n_rows)
        cdef short* spare_rows = <short*>carve(&scratch, 2 * height * self.row_size)
        cdef Chunk chunk
        chunk.terms = <float*>carve(&scratch, 4 * height)
        chunk.blurs = <float*>carve(&scratch, 4 * height)
        chunk.own_slot = <float*>carve(&scratch, 4 * height)
        chunk.own_lower = <float*>carve(&scratch, 4 * height)
        chunk.loaded = scratch
        chunk.start = index * self.rows_per_task
        self.clear(chunk.start, stop)
        while chunk.start < stop and not self.overflowed:
            chunk.count = min(height, stop - chunk.start)
            chunk.units = self.bounds + chunk.start * self.bounds_per_row
            chunk.squares, chunk.residuals = chunk.units + height, chunk.units + 2 * height
            chunk.upper, chunk.lower = chunk.units + 3 * height, chunk.units + ROW_FACTS * height
            chunk.rows = spare_rows
            if chunk.start < self.n_kept:
                chunk.rows = self.kept + chunk.start * self.row_size
            chunk.ahead = self.look_ahead(chunk.start + height)
            n_moved += self.relabel(&chunk)
            chunk.start += height
        self.n_moved.fetch_add(n_moved)

    cdef Lookahead look_ahead(self, intp start) noexcept nogil:
        """Covers a chunk's rows where they are one stretch of memory, and otherwise nothing."""
        cdef intp count = min(self.height, self.X.n_rows - start), size = 2 * self.row_size
        if start < self.n_kept and not self.is_fresh:
            return Lookahead(<const char*>self.kept + start * size, count * size)
        if count <= 0 or self.X.col_stride != 1 or self.X.row_stride != self.d:
            return Lookahead(NULL, 0)
        size = self.d * value_bytes(&self.X)
        return Lookahead(self.X.data + start * size, count * size)

    cdef intp relabel(self, Chunk* chunk) noexcept nogil:
        """Returns how many rows moved."""
        cdef intp[MAX_HEIGHT + FLOAT_LANES] listed
        cdef intp i, group, n_moved = 0
        self.loosen(chunk)
        cdef intp count = _list_overlaps(chunk, self.height, 0, self.n_groups, listed)
        if not count:
            return 0
        if self.is_fresh or chunk.start >= self.n_kept:
            self.round_rows(chunk, listed, count)
        self.tighten(chunk, listed, count)
        for group in range(self.n_groups):
            count = _list_overlaps(chunk, self.height, group, 1, listed)
            self.search_group(chunk, group, listed, count)
        for i in range(_list_overlaps(chunk, self.height, 0, self.n_groups, listed)):
            n_moved += self.settle(chunk, listed[i])
        return n_moved

    cdef void loosen(self, Chunk* chunk) noexcept nogil:
        cdef const int* label = self.label + chunk.start
        cdef const float* own_drift = self.drift
        cdef float* upper = chunk.upper
        cdef float* lower
        cdef Vec[float] drift
        cdef intp i, group, count = chunk.count
        for i in range(count):
            upper[i] = grown(upper[i] + own_drift[label[i]])
        for group in range(self.n_groups):
            lower, drift = chunk.lower + group * self.height, splat(self.group_drift[group])
            for i from 0 <= i < count by FLOAT_LANES:
                store(lower + i, (load(lower + i) - drift) * splat(shrunk(1)))

    cdef void round_rows(self, Chunk* chunk, const intp* listed, intp count) noexcept nogil:
        cdef Matrix X = self.X
        cdef float* values = <float*>chunk.loaded
        cdef Rounded rounded
        cdef intp first, i, at, n_loaded
        X.data += chunk.start * X.row_stride * value_bytes(&X)
        if X.col_stride != 1 or count == chunk.count:  # picking would cost more than it saves
            listed = NULL
            count = chunk.count
        for first from 0 <= first < count by LOADED_ROWS:
            n_loaded = min(<intp>LOADED_ROWS, count - first)
            load_rows(&X, listed, first, n_loaded, self.shift, self.scales, values, self.stride)
            for i in range(n_loaded):
                at = listed[first + i] if listed else first + i
                rounded = round_row(
                    values + i * self.stride, self.row_size, chunk.rows + at * self.row_size
                )
                chunk.units[at], chunk.squares[at] = rounded.unit, rounded.square
                chunk.residuals[at] = rounded.residual

    cdef void tighten(self, Chunk* chunk, const intp* listed, intp count) noexcept nogil:
        """Measure afresh the distance from the listed rows to their own centres."""
        cdef float* scores = chunk.own_lower
        cdef Vec[float] square, term, blur, lower, unlisted = splat(<float>INFINITY)
        cdef intp i, at, slot, size = self.row_size
        cdef float product
        for i from 0 <= i < chunk.count by FLOAT_LANES:
            store(scores + i, unlisted)
        for i in range(count):
            at = listed[i]
            prefetch(chunk.rows + listed[i + FLOAT_LANES] * size)
            chunk.own_slot[at] = slot = self.slot_of[self.label[chunk.start + at]]
            product = short_product(
                chunk.rows + at * size, self.rounded + slot * self.center_size, size
            )
            scores[at] = self.slot_terms[slot] + product * self.slot_units[slot] * chunk.units[at]
        for i from 0 <= i < chunk.count by FLOAT_LANES:
            # A centre's length is at most the row's plus their distance.
            square = load(chunk.squares + i)
            blur = muladd(vsqrt(square), splat(self.center_blur), load(chunk.residuals + i))
            blur, term = blur + splat(<float>1e-14), row_term(square, self.rounding)
            lower = load(scores + i) + term
            store(chunk.upper + i, where_equal(
                load(scores + i), unlisted, load(chunk.upper + i), _above(self, lower, term, blur)
            ))
            store(chunk.own_lower + i, _below(self, lower, blur))
            store(chunk.terms + i, term)
            store(chunk.blurs + i, blur)

    cdef void search_group(
        self, Chunk* chunk, intp group, const intp* listed, intp count
    ) noexcept nogil:
        """Renew the listed rows' bounds for a group."""
        cdef Vec[float] lowest[FLOAT_LANES]
        cdef float[FLOAT_LANES] terms, blurs, lowers
        cdef float* lower = chunk.lower + group * self.height
        cdef intp first, i, slot, stop = self.group_end(group)
        cdef int tall = min(<int>TILE_ROWS, <int>FLOAT_LANES)
        for first from 0 <= first < count by FLOAT_LANES:
            for i in range(FLOAT_LANES):
                terms[i], blurs[i] = chunk.terms[listed[first + i]], chunk.blurs[listed[first + i]]
                lowest[i] = splat(<float>INFINITY)
            for i from 0 <= i < min(<intp>FLOAT_LANES, count - first) by tall:
                for slot from group * self.group_size <= slot < stop by FLOAT_LANES:
                    _score_strip(self, chunk, listed + first + i, tall, slot, &lowest[i])
            store(lowers, _below(self, min_each(&lowest[0]) + load(terms), load(blurs)))
            for i in reversed(range(FLOAT_LANES)):  # so that the last row overwrites its repeats
                lower[listed[first + i]] = lowers[i]

    cdef inline intp group_end(self, intp group) noexcept nogil:
        return min(self.k, (group + 1) * self.group_size)

    cdef bint settle(self, Chunk* chunk, intp i) noexcept nogil:
        """Label a row for which some other centre may be nearer. Returns whether it moved."""
        cdef float* lower = chunk.lower + i
        cdef float bound, best = chunk.own_lower[i], second = INFINITY
        cdef intp group, likeliest = -1, height = self.height, own = <intp>chunk.own_slot[i]
        cdef Favourite favourite = Favourite(own, 0, 0)
        for group in range(self.n_groups):
            bound = lower[group * height]
            likeliest = group if bound < best else likeliest
            second, best = min(second, max(bound, best)), min(best, bound)
        if likeliest >= 0:
            favourite = self.favourite_in(chunk, i, likeliest)
            chunk.upper[i] = min(chunk.upper[i], favourite.upper)
            second = min(second, favourite.rest)
        cdef intp slot = favourite.slot if chunk.upper[i] < second else self.decide(chunk, i)
        if slot == own:
            return False
        if slot == favourite.slot:
            lower[likeliest * height] = favourite.rest
        lower += <unsigned>own // <unsigned>self.group_size * height
        lower[0] = min(lower[0], chunk.own_lower[i])
        self.label[chunk.start + i] = self.order[slot]
        return True

    cdef inline Favourite favourite_in(self, Chunk* chunk, intp i, intp group) noexcept nogil:
        cdef Vec[float] scores, term = splat(chunk.terms[i]), blur = splat(chunk.blurs[i])
        cdef Ranking ranking = no_ranking()
        cdef intp slot
        for slot from group * self.group_size <= slot < self.group_end(group) by FLOAT_LANES:
            scores = splat(<float>INFINITY)
            _score_strip(self, chunk, &i, 1, slot, &scores)
            rank(&ranking, scores, splat(<float>slot))
        cdef Vec[float] best = splat(lane_min(ranking.best)), zero = splat(<float>0)
        cdef int winner = lowest_bit(lanes_equal(ranking.best, best))
        scores = where_equal(count_from(<float>-winner), zero, ranking.second, ranking.best)
        return Favourite(
            <intp>lane(ranking.label, winner) + winner,
            lane(_above(self, best + term, term, blur), 0),
            lane(_below(self, splat(lane_min(scores)) + term, blur), 0),
        )

    cdef intp decide(self, Chunk* chunk, intp i) noexcept nogil:
        """Compare exactly the centres that the bounds cannot rule out. Returns the best's slot."""
        cdef double* values = <double*>chunk.loaded
        cdef Vec[float] scores, term = splat(chunk.terms[i]), blur = splat(chunk.blurs[i])
        cdef intp group, first, slot, row = chunk.start + i, label = self.label[row]
        cdef unsigned ruled_out
        read_rows(self, NULL, row, 1, values)
        cdef double distance, best = exact_distance(self, row, values, label)
        for group in range(self.n_groups):
            if chunk.upper[i] < chunk.lower[group * self.height + i]:
                continue
            for first from group * self.group_size <= first < self.group_end(group) by FLOAT_LANES:
                scores = splat(<float>INFINITY)
                _score_strip(self, chunk, &i, 1, first, &scores)
                ruled_out = lanes_less(splat(chunk.upper[i]), _below(self, scores + term, blur))
                for slot in range(first, min(first + FLOAT_LANES, self.k)):
                    if not ruled_out >> (slot - first) & 1:
                        distance = exact_distance(self, row, values, self.order[slot])
                        if distance < best or (distance == best and self.order[slot] < label):
                            best, label = distance, self.order[slot]
        if not best < INFINITY:
            self.overflowed = True
        chunk.upper[i] = self.above(best)
        return self.slot_of[label]


cdef inline Vec[float] _below(Yinyang job, Vec[float] lower, Vec[float] blur) noexcept nogil:
    """A bound on the true distance, from a lower bound on the rounded rows' squared distance."""
    cdef Vec[float] distance = distance_below(lower) * splat(1 - job.center_blur)
    return vmax(distance - blur, splat(<float>0))


cdef inline Vec[float] _above(
    Yinyang job, Vec[float] lower, Vec[float] term, Vec[float] blur
) noexcept nogil:
    return muladd(vsqrt(square_above(lower, term, job.rounding)), splat(1 + job.center_blur), blur)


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


cdef inline inlined _advance(Lookahead* ahead) noexcept nogil:
    cdef int line
    if ahead.n_bytes > 0:
        for line in range(PREFETCH_LINES):
            prefetch(ahead.next + 64 * line)
        ahead.next += 64 * PREFETCH_LINES
        ahead.n_bytes -= 64 * PREFETCH_LINES


cdef inline inlined _score_strip(
    Yinyang job, Chunk* chunk, const intp* listed, int count, intp slot, Vec[float]* lowest
) noexcept nogil:
    """Lower lowest[i] to row listed[i]'s scores for a vector of centres, other than its own.

    A score plus the row's term is a lower bound on the rounded rows' squared distance.
    """
    cdef const int* rows[TILE_ROWS]
    cdef Vec[int] sums[TILE_ROWS]
    cdef Vec[int] centers
    cdef intp start, c, n_pairs = job.row_size // 2
    cdef const int* strip = job.strips + slot * n_pairs
    cdef int i
    for i in range(count):
        rows[i], sums[i] = <const int*>chunk.rows + listed[i] * n_pairs, splat(<int>0)
    for start from 0 <= start < n_pairs by PREFETCH_DEPTH:
        if count > 1:
            _advance(&chunk.ahead)
        for c in range(start, min(start + PREFETCH_DEPTH, n_pairs)):
            centers = load_ints(strip + c * FLOAT_LANES)
            for i in range(count):
                sums[i] = sums[i] + pair_products(splat(rows[i][c]), centers)
    cdef Vec[float] units = load(job.slot_units + slot), terms = load(job.slot_terms + slot)
    cdef Vec[float] score, slots = count_from(<float>slot)
    for i in range(count):
        score = muladd(as_floats(sums[i]) * units, splat(chunk.units[listed[i]]), terms)
        lowest[i] = where_equal(
            slots, splat(chunk.own_slot[listed[i]]), lowest[i], vmin(score, lowest[i])
        )
