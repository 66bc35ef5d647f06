"""Euclidean and cosine neighbours, screened in 16-bit integers.

Rows and queries are centred, scaled, pulled into a ball and rounded to the integer grid.
Distances on the grid are exact in 32 bits, and take half the time and memory of float32.
Rounding changes a distance by at most sqrt(n_features), and pulling points into a ball never
lengthens one. So a row that is too far on the grid is too far, and only the rest are measured.

A score is half a squared distance on the grid, less at most 1.
"""

import numpy as np

from libc.math cimport sqrt
from libc.stdint cimport uint8_t, uint64_t

from .matrix cimport Matrix, load_panel
from .neighbor_metric cimport COSINE, STRIP, Panel, Query, length_of, measure, measure_in_place
from .neighbor_route cimport Batch, Plan, Route
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, Vec, ceil_div, count_bits, inlined, intp, lanes_equal,
    lanes_negative, load, load_first, load_ints, lowest_bit, muladd, pair_products, round_up, splat,
    store, store_ints, store_narrow, vmax, vmin, vsqrt, where_less,
)
from .threads cimport Job, carve
from .tiles cimport TILE_ROWS, TILE_VECTORS

cdef enum:
    WIDTH = TILE_VECTORS * FLOAT_LANES  # rows in a panel
    GROUP = 2 * DOUBLE_LANES  # rows rounded, or measured, together
    GRID_RADIUS = 32_700  # twice its square fits in an int
    MAX_SCORE = 2 * GRID_RADIUS * GRID_RADIUS
    BATCH_PAIRS = 1 << 17  # a batch of rounded queries stays in L2
    COLUMNS_PER_TASK = 512  # in the panels that are rounded together


cdef struct Grid:
    const double* center
    double scale
    double radius  # of the ball, before rounding
    double blur  # how far rounding can change a distance
    intp n_pairs


# One query's progress.
cdef struct Sieve:
    int half_square
    int limit  # the highest score that could enter the shortlist
    bint pulled  # into the ball, so that its scores bound distances from below only
    int* rows  # waiting to be measured, unless the limit falls below their scores first
    int* scores
    intp n_waiting
    intp next_review  # when this many are waiting


cdef inline Vec[double] _rounded(Vec[double] x) noexcept nogil:
    cdef Vec[double] rounder = splat(1.5 * 2.0 ** 52)
    return x + rounder - rounder


cdef unsigned _round_vector(
    const Grid* grid, double* x, intp n_cols, Vec[double] unit, double sign, int* out,
    intp out_stride,
) noexcept nogil:
    """Round the rows in one vector of a panel, each multiplied by its `unit` first.

    out[0] gets half the squared length and out[(1 + j) * out_stride] columns 2j and 2j + 1.
    The result's bits tell which rows were pulled in.
    """
    cdef Vec[double] low, high, factor, zero = splat(0.0), far = splat(1e100)
    cdef Vec[double] total = zero
    cdef intp j
    for j in range(n_cols):
        low = (load(x + j * GROUP) * unit - splat(grid.center[j])) * splat(grid.scale)
        low = vmin(vmax(low, -far), far)
        store(x + j * GROUP, low)
        total = total + low * low
    factor = vmin(splat(grid.radius) / vsqrt(total), splat(1.0))
    cdef unsigned inside = lanes_equal(factor, splat(1.0)) & ~lanes_equal(unit, zero)
    factor, total = factor * splat(sign), zero
    for j in range(grid.n_pairs):
        low = _rounded(load(x + 2 * j * GROUP) * factor)
        high = _rounded(load(x + (2 * j + 1) * GROUP) * factor) if 2 * j + 1 < n_cols else zero
        total = total + muladd(low, low, high * high)
        low = where_less(low, zero, low + splat(65536.0), low)
        store_narrow(out + (1 + j) * out_stride, muladd(high, splat(65536.0), low))
    store_narrow(out, total * splat(0.5))
    return ~inside


cdef void _round_group(
    const Grid* grid, const Matrix* X, const double* squares, intp start, intp count, double sign,
    int* out, intp out_stride, uint8_t* pulled, double* panel,
) noexcept nogil:
    """Round up to GROUP rows, scaled to unit length if their `squares` are given."""
    cdef Vec[double] unit = splat(1.0)
    cdef intp i, first, n
    cdef unsigned bits
    load_panel(X, NULL, start, count, NULL, NULL, panel, GROUP)
    for first from 0 <= first < count by DOUBLE_LANES:
        n = min(<intp>DOUBLE_LANES, count - first)
        if squares:
            unit = splat(1.0) / vsqrt(load_first(squares + first, n))
        bits = _round_vector(grid, panel + first, X.n_cols, unit, sign, out + first, out_stride)
        for i in range(n):
            pulled[first + i] = bits >> i & 1


cdef inline inlined _score_tile(
    int height, const int* panel, const int* pairs, intp n_pairs, const Sieve* sieves,
    int* scores, unsigned* passed,
) noexcept nogil:
    """Score a panel against negated queries. `scores` is filled only if some row passes."""
    cdef Vec[int] sums[TILE_ROWS * TILE_VECTORS]
    cdef Vec[int] line[TILE_VECTORS]
    cdef Vec[int] factor, signs
    cdef intp j
    cdef int i, v
    for i in range(height):
        factor = splat(<int>(sieves[i].half_square - sieves[i].limit - 1))
        for v in range(TILE_VECTORS):
            sums[i * TILE_VECTORS + v] = load_ints(panel + v * FLOAT_LANES) + factor
    for j in range(n_pairs):
        for v in range(TILE_VECTORS):
            line[v] = load_ints(panel + (1 + j) * WIDTH + v * FLOAT_LANES)
        for i in range(height):
            factor = splat(pairs[i * n_pairs + j])
            for v in range(TILE_VECTORS):
                sums[i * TILE_VECTORS + v] = (
                    sums[i * TILE_VECTORS + v] + pair_products(factor, line[v])
                )
    passed[0] = 0
    for i in range(height):
        signs = sums[i * TILE_VECTORS]
        for v in range(1, TILE_VECTORS):
            signs = signs | sums[i * TILE_VECTORS + v]
        passed[0] |= <unsigned>(lanes_negative(signs) != 0) << i
    if passed[0]:
        for i in range(height * TILE_VECTORS):
            store_ints(scores + i * FLOAT_LANES, sums[i])


cdef class Screen(Route):
    """Resolves the rows within `spread` of `center` finely; any choice gives the same answers."""

    cdef Grid grid
    cdef int* panels  # (n_panels, 1 + n_pairs, WIDTH)
    cdef uint8_t* pulled
    cdef bint any_pulled
    cdef intp n_panels, leap

    def __init__(self, X, norm, center, double spread):
        Route.__init__(self, X, norm)
        cdef intp n = self.X.n_rows, d = self.X.n_cols
        cdef const double[::1] center_view = center
        cdef int[::1] panel_view
        cdef uint8_t[::1] pulled_view
        if center_view.shape[0] != d or not 1e-300 <= spread <= 1e300:
            raise ValueError(f"Expected a centre of {d} values and a finite, positive spread.")
        cdef double radius = GRID_RADIUS - sqrt(d) / 2 - 1, blur = sqrt(d) + 0.01
        if self.metric.kind == COSINE:  # a cosine distance has a rounding error of its own
            blur += radius / spread * sqrt((d + 8) * 1e-15)
        self.grid = Grid(&center_view[0], radius / spread, radius, blur, ceil_div(d, 2))

        # Panels are visited in leaps of the golden ratio: in sorted data, each would otherwise
        # be nearer than all before it.
        self.n_panels = ceil_div(n, WIDTH)
        self.leap = <intp>(0.618 * self.n_panels)
        while np.gcd(self.leap, self.n_panels) != 1:
            self.leap += 1
        panel_view = panels = np.empty(self.n_panels * self.panel_size() + 16, np.intc)
        pulled_view = pulled = np.empty(n, np.uint8)
        self.arrays += [center, panels, pulled]
        self.panels, self.pulled = <int*>round_up(<intp>&panel_view[0], 64), &pulled_view[0]
        cdef _Rounding job = _Rounding.__new__(_Rounding)
        job.screen, job.n_panels = self, ceil_div(COLUMNS_PER_TASK, d)
        job.run(ceil_div(self.n_panels, job.n_panels), <double>n * d, 8 * GROUP * d)
        self.any_pulled = pulled.any()

    cdef inline intp panel_size(self) noexcept nogil:
        return (1 + self.grid.n_pairs) * WIDTH

    cdef inline intp first_row(self, intp panel) noexcept nogil:
        return panel * self.leap % self.n_panels * WIDTH

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        cdef intp n_pairs = self.grid.n_pairs
        return Plan(
            batch_size=min(252, max(48, BATCH_PAIRS // n_pairs)), divisible=True,
            dense_queries=True, work=self.X.n_rows * (n_pairs + 2) / 8.0,
            scratch_bytes=8 * (GROUP * self.X.n_cols + STRIP) + 4 * GROUP * (1 + n_pairs) + 5 * 64,
            scratch_per_query=sizeof(Sieve) + 4 * n_pairs + 8 * _waiting_room(k),
        )

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef intp n = batch.count, n_pairs = self.grid.n_pairs, k = batch.queries.found.k
        cdef Sieve* sieves = <Sieve*>carve(&scratch, n * sizeof(Sieve))
        cdef int* pairs = <int*>carve(&scratch, 4 * n * n_pairs)
        cdef intp q, index, room = _waiting_room(k)
        cdef int* waiting = <int*>carve(&scratch, 8 * n * room)
        cdef double radius
        for q in range(n):
            sieves[q] = Sieve(0, MAX_SCORE, False, waiting, waiting + room, 0, _review_step(k))
            waiting += 2 * room
            radius = length_of(&self.metric, batch.queries[q].found.last.distance)
            self.tighten(sieves + q, radius * self.grid.scale)
        self.round_queries(batch, sieves, pairs, scratch)
        for index in range(
            self.n_panels * batch.part // batch.n_parts,
            self.n_panels * (batch.part + 1) // batch.n_parts,
        ):
            if (n > TILE_ROWS or index % 64 == 63) and job.interrupted():
                return
            self.sift(index, batch, sieves, pairs, <double*>scratch)
        for q in range(n):
            self.review(sieves + q, batch.queries + q)
            self.measure_waiting(sieves + q, batch.queries + q, <double*>scratch)

    cdef void round_queries(
        self, const Batch* batch, Sieve* sieves, int* pairs, char* scratch
    ) noexcept nogil:
        cdef intp i, j, first, count, n_pairs = self.grid.n_pairs
        cdef int* rounded = <int*>carve(&scratch, 4 * GROUP * (1 + n_pairs))
        cdef double squares[GROUP]
        cdef uint8_t pulled[GROUP]
        for first from 0 <= first < batch.count by GROUP:
            count = min(<intp>GROUP, batch.count - first)
            for i in range(count):
                squares[i] = batch.queries[first + i].square
            _round_group(
                &self.grid, batch.Q, &squares[0] if self.metric.squares else NULL,
                batch.start + first, count, -1, rounded, GROUP, pulled, <double*>scratch,
            )
            for i in range(count):
                sieves[first + i].half_square, sieves[first + i].pulled = rounded[i], pulled[i]
                for j in range(n_pairs):
                    pairs[(first + i) * n_pairs + j] = rounded[(1 + j) * GROUP + i]

    cdef inline void sift(
        self, intp index, const Batch* batch, Sieve* sieves, const int* pairs, double* work
    ) noexcept nogil:
        """Pass one panel through every query's sieve."""
        cdef const int* panel = self.panels + index * self.panel_size()
        cdef int scores[TILE_ROWS * WIDTH]
        cdef intp i, height, q = 0, n_pairs = self.grid.n_pairs
        cdef unsigned passed
        while q < batch.count:
            height = TILE_ROWS if q + TILE_ROWS <= batch.count else 1
            if height == 1:
                _score_tile(1, panel, pairs + q * n_pairs, n_pairs, sieves + q, scores, &passed)
            else:
                _score_tile(
                    TILE_ROWS, panel, pairs + q * n_pairs, n_pairs, sieves + q, scores, &passed
                )
            while passed:
                i = lowest_bit(passed)
                passed &= passed - 1
                self.collect(
                    &scores[i * WIDTH], self.first_row(index), sieves + q + i,
                    batch.queries + q + i, work,
                )
            q += height

    cdef inline void collect(
        self, const int* excess, intp first_row, Sieve* sieve, Query* query, double* work
    ) noexcept nogil:
        """Take in the rows of a panel whose scores, given less (limit + 1), are negative."""
        cdef intp i, n = sieve.n_waiting, stop = self.X.n_rows
        cdef int base = sieve.limit + 1
        cdef uint64_t hits = 0
        if query.found.last.distance == 0:  # k rows equal the query: only earlier ones can enter
            stop = min(stop, query.found.last.row)
        if stop <= first_row:
            return
        for i from 0 <= i < WIDTH by FLOAT_LANES:
            hits |= <uint64_t>lanes_negative(load_ints(excess + i)) << i
        hits &= ~(<uint64_t>0) >> max(<intp>0, first_row + 64 - stop)
        while hits:
            i = lowest_bit(hits)
            hits &= hits - 1
            sieve.rows[n], sieve.scores[n] = first_row + i, excess[i] + base
            n += 1
        sieve.n_waiting = n
        if n >= sieve.next_review:
            self.review(sieve, query)
            if sieve.n_waiting > _most_kept(query.found.k):
                self.measure_waiting(sieve, query, work)
            sieve.next_review = sieve.n_waiting + _review_step(query.found.k)

    cdef inline void tighten(self, Sieve* sieve, double distance) noexcept nogil:
        """Lower the limit to suit a distance, in units of the grid, within which k rows lie."""
        cdef double reach = distance + self.grid.blur
        if reach < 2 * GRID_RADIUS:
            sieve.limit = min(sieve.limit, <int>(reach * reach / 2))

    cdef void review(self, Sieve* sieve, const Query* query) noexcept nogil:
        """Tighten the limit by the waiting rows' scores, and drop those that are then above it."""
        cdef int* rows = sieve.rows
        cdef int* scores = sieve.scores
        cdef intp i, kept = 0, n = sieve.n_waiting, needed = query.found.k
        if not needed or sieve.pulled:
            return
        if self.any_pulled:
            for i in range(n):
                needed += self.pulled[rows[i]]
        if n >= needed:
            self.tighten(sieve, sqrt(2.0 * _ceiling(scores, n, needed) + 2) + self.grid.blur)
        cdef int score, limit = sieve.limit
        for i in range(n):
            score = scores[i]
            rows[kept], scores[kept] = rows[i], score
            kept += score <= limit
        sieve.n_waiting = kept

    cdef void measure_waiting(self, Sieve* sieve, Query* query, double* work) noexcept nogil:
        if not self.X.sparse and self.X.col_stride == 1:
            measure_in_place(&self.metric, &self.X, sieve.rows, sieve.n_waiting, query)
        else:
            self.measure_copies(sieve.rows, sieve.n_waiting, query, work)
        sieve.n_waiting = 0
        self.tighten(sieve, length_of(&self.metric, query.found.last.distance) * self.grid.scale)

    cdef void measure_copies(
        self, const int* rows, intp count, Query* query, double* work
    ) noexcept nogil:
        cdef intp picks[GROUP]
        cdef Panel panel = Panel(<const char*>work, False, GROUP, self.X.n_cols, NULL, 0)
        cdef intp i, first
        for first from 0 <= first < count by GROUP:
            panel.rows, panel.count = rows + first, min(<intp>GROUP, count - first)
            for i in range(GROUP):  # whole vectors of rows load faster
                picks[i] = panel.rows[min(i, panel.count - 1)]
            load_panel(
                &self.X, picks, 0, round_up(panel.count, DOUBLE_LANES), NULL, NULL, work, GROUP
            )
            measure(&self.metric, &panel, query, 1)


cdef inline intp _review_step(intp k) noexcept nogil:
    return k + 8 if k else GROUP


cdef inline intp _most_kept(intp k) noexcept nogil:
    """If more rows than this survive a review, the grid cannot tell them apart."""
    return k + k // 2 + 24


cdef inline intp _waiting_room(intp k) noexcept nogil:
    return _most_kept(k) + _review_step(k) + WIDTH + FLOAT_LANES


cdef int _ceiling(int* scores, intp n, intp k) noexcept nogil:
    """A value that k of the n scores do not exceed, and few more. Pads them to whole vectors."""
    cdef int middle, low = MAX_SCORE, high = -1
    cdef intp i, count, n_within = n
    for i in range(n):
        low, high = min(low, scores[i] - 1), max(high, scores[i])
    store_ints(scores + n, splat(high))
    while n_within > k + k // 16 and high - low > 2 + (high >> 14):
        middle, count = low + (high - low) // 2, 0
        for i from 0 <= i < n by FLOAT_LANES:
            count += count_bits(lanes_negative(load_ints(scores + i) + splat(<int>(-middle - 1))))
        low, high = (low, middle) if count >= k else (middle, high)
        n_within = count if count >= k else n_within
    return high


cdef class _Rounding(Job):
    cdef Screen screen
    cdef intp n_panels  # in a task

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp panel, first = index * self.n_panels
        for panel in range(first, min(first + self.n_panels, self.screen.n_panels)):
            _round_panel(self.screen, panel, <double*>scratch)


cdef void _round_panel(Screen screen, intp index, double* work) noexcept nogil:
    cdef int* panel = screen.panels + index * screen.panel_size()
    cdef intp i, start = screen.first_row(index), count = min(<intp>WIDTH, screen.X.n_rows - start)
    cdef const double* squares = screen.metric.squares
    if count < WIDTH:
        for i in range(screen.panel_size()):
            panel[i] = 0
    for i from 0 <= i < count by GROUP:
        _round_group(
            &screen.grid, &screen.X, squares + start + i if squares else NULL, start + i,
            min(<intp>GROUP, count - i), 1, panel + i, WIDTH, screen.pulled + start + i, work,
        )
