"""Assignment with one bound for each row. Rows that it cannot settle meet all the centres."""

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from .assignment cimport RUN, Assignment, Ranking, Verdict, judge, no_ranking, rank
from .centers cimport batch_bytes, exact_distance, list_clear_bits, prefetch_rows, read_rows
from .matrix cimport Matrix, column_range, load_panel, stored_value
from .screening cimport distance_below, grown, row_term, shrunk, square_above
from .simd cimport (
    FLOAT_LANES, VECTOR_REGISTERS, Vec, ceil_div, inlined, intp, lane, lanes_less, load,
    lowest_bit, muladd, prefetch, round_up, splat, store, vsqrt,
)
from .threads cimport carve
from .tiles cimport add_tile, clear_tile

cdef enum:
    HEIGHT = 64  # rows in a panel
    # A dense tile is two vectors of rows by this many centres, beside the rows' rankings.
    TILE_CENTERS = VECTOR_REGISTERS // 4
    TILE_HEIGHT = 2 * FLOAT_LANES
    SPARSE_VECTORS = 4  # of centres, summed in registers along one sparse row
    RUNS_AHEAD = 2  # how far kept panels are prefetched
    TRIAL_ROWS = 256  # their bounds show whether a task's other rows are worth testing

# Costs in multiply-adds: of reading a value, of fetching a row out of order, and of fetching
# each of its values where they are not adjacent.
cdef double READING = 20, PICKING_ROW = 1200, PICKING_VALUE = 128


cdef struct Panel:  # each lane holds one row
    const intp* rows  # which, or NULL for start, start + 1, ...
    intp start
    intp count
    intp column  # the run of dense columns in hand starts here
    intp depth  # and has this many
    float* values  # (depth, HEIGHT)
    bint is_kept  # `values` lie in Hamerly.panels
    float* scores  # (width, HEIGHT): lower bounds on squared distances, without the row's term
    double* exact_row
    const char* ahead  # what to prefetch next
    intp pace  # bytes, for each column of a tile
    float[HEIGHT] lengths
    float[HEIGHT] winners
    float[HEIGHT] margins


cdef class Hamerly(Assignment):
    """The bound is a margin: how much farther than the row's own centre all the others are."""

    cdef float* erosion  # what the last move takes off the margin, for each label
    cdef float* panels  # the first n_kept rows, as the first pass loaded them
    cdef intp n_kept
    cdef float* float_labels  # 0, 1, 2, ...

    def __init__(self, X, intp k, bint bounded=True, intp max_bytes=0):
        """What the bounds leave of `max_bytes` is spent on keeping dense rows as panels."""
        self.set_up(X, k)
        self.cut_tasks(HEIGHT, bounded)
        if max_bytes and not self.X.sparse:
            self.n_kept = self.rows_within(max_bytes, 4 * self.d)
            self.panels = <float*>self.reserve(4 * self.d * self.n_kept)
        self.erosion = self.drift
        self.float_labels = <float*>self.reserve(self.width * sizeof(float))
        for k in range(self.width):
            self.float_labels[k] = k

    cdef intp prepare(self) except -1:
        cdef float largest = 0, second = 0, others
        cdef intp j
        for j in range(self.k):
            second, largest = max(second, min(self.drift[j], largest)), max(largest, self.drift[j])
        for j in range(self.k):
            others = second if self.drift[j] == largest else largest
            self.erosion[j] = grown(self.drift[j] + others)
        cdef intp lines = self.width + (0 if self.X.sparse else min(self.d, <intp>RUN))
        return 8 * self.rows_per_task + 4 * HEIGHT * lines + batch_bytes(self, 1) + 192

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * self.rows_per_task, i
        cdef intp stop = min(start + self.rows_per_task, self.X.n_rows)
        cdef intp* picks = <intp*>carve(&scratch, 8 * self.rows_per_task)
        cdef Panel panel
        panel.scores = <float*>carve(&scratch, 4 * HEIGHT * self.width)
        panel.exact_row = <double*>carve(&scratch, batch_bytes(self, 1))
        panel.rows = NULL
        self.clear(start, stop)
        cdef intp n_picks = self.pick(start, stop, picks), n_moved = 0
        cdef intp count = stop - start if n_picks < 0 else n_picks
        prefetch_rows(self, picks, min(<intp>HEIGHT, n_picks))
        for i from 0 <= i < count by HEIGHT:
            if self.overflowed:
                return
            panel.count = min(<intp>HEIGHT, count - i)
            panel.is_kept = n_picks < 0 and start + i < self.n_kept
            if n_picks < 0:
                panel.start = start + i
            else:
                panel.start, panel.rows = 0, picks + i
                prefetch_rows(self, picks + i + HEIGHT, min(<intp>HEIGHT, count - i - HEIGHT))
            if self.X.sparse:
                self.screen_sparse(&panel)
            else:
                self.screen_dense(&panel, <float*>scratch)
            n_moved += self.record(&panel)
        self.n_moved.fetch_add(n_moved)

    cdef intp pick(self, intp start, intp stop, intp* picks) noexcept nogil:
        """List the rows whose margin is used up, or return -1 if all rows should be taken."""
        if self.is_fresh or not self.bounds:
            return -1
        cdef intp middle = min(start + TRIAL_ROWS, stop), n_picks = self.erode(start, middle, picks)
        if n_picks >= self.pick_limit(start < self.n_kept) * (middle - start):
            return -1
        return n_picks + self.erode(middle, stop, picks + n_picks)

    cdef double pick_limit(self, bint is_kept) noexcept nogil:
        """The share of the rows from which taking all costs less than picking."""
        cdef double cost = (self.k + (0 if is_kept else READING)) * (self.d + 3)
        cdef double picking = PICKING_ROW + (self.X.col_stride != 1) * PICKING_VALUE * self.d
        return 1 if self.X.sparse else cost / (cost + picking)

    cdef intp erode(self, intp start, intp stop, intp* picks) noexcept nogil:
        cdef float[64] erosion
        cdef Vec[float] margins
        cdef uint64_t safe
        cdef float* bounds = self.bounds
        cdef const float* erosion_of = self.erosion
        cdef const int* label = self.label
        cdef intp first, i, n_picks = 0
        memset(erosion, 0, sizeof(erosion))
        for first from start <= first < stop by 64:
            for i in range(min(<intp>64, stop - first)):
                erosion[i] = erosion_of[label[first + i]]
            safe = 0
            for i from 0 <= i < 64 by FLOAT_LANES:
                margins = load(bounds + first + i) * splat(shrunk(1)) - load(&erosion[i])
                store(bounds + first + i, margins)
                safe |= <uint64_t>lanes_less(splat(<float>0), margins) << i
            n_picks += list_clear_bits(safe, first, stop, picks + n_picks)
        return n_picks

    cdef void screen_dense(self, Panel* panel, float* spare) noexcept nogil:
        panel.column = 0
        while panel.column < self.d:
            panel.depth, panel.values = min(<intp>RUN, self.d - panel.column), spare
            if panel.is_kept:
                panel.values = self.panels + panel.start * self.d + panel.column * HEIGHT
            if self.is_fresh or not panel.is_kept:
                self.fill(panel)
            self.screen_run(panel)
            panel.column += RUN

    cdef void fill(self, Panel* panel) noexcept nogil:
        cdef Matrix columns = column_range(self.X, panel.column, panel.depth)
        cdef intp j, last_vector = round_up(panel.count, TILE_HEIGHT) - FLOAT_LANES
        if panel.count <= last_vector:  # the loader pads to one vector only
            for j in range(panel.depth):
                store(panel.values + j * HEIGHT + last_vector, splat(<float>0))
        load_panel(
            &columns, panel.rows, panel.start, panel.count, self.shift + panel.column, self.scales,
            panel.values, HEIGHT,
        )

    cdef inline void screen_run(self, Panel* panel) noexcept nogil:
        """Add the run to the scores and lengths. After the last one, choose the winners."""
        cdef Ranking[2] rankings
        cdef Vec[float] lengths[2]
        cdef intp first, i, j, v, k = self.k
        # The fetching of a later run is spread over this one's tiles, so that the two overlap.
        panel.ahead, panel.pace = <const char*>panel.values, 0
        if panel.is_kept:
            panel.ahead += 4 * RUNS_AHEAD * HEIGHT * min(self.d, <intp>RUN)
            panel.pace = ceil_div(4 * TILE_HEIGHT, ceil_div(k, TILE_CENTERS))
        for first from 0 <= first < panel.count by TILE_HEIGHT:
            clear_tile(&lengths[0], 2)
            rankings[0] = rankings[1] = no_ranking()
            if k > TILE_CENTERS // 2:
                _dense_tile(self, panel, first, 0, TILE_CENTERS, rankings, &lengths[0])
            else:
                _dense_tile(self, panel, first, 0, TILE_CENTERS // 2, rankings, &lengths[0])
            j = TILE_CENTERS
            while k - j > TILE_CENTERS // 2:
                _dense_tile(self, panel, first, j, TILE_CENTERS, rankings, NULL)
                j += TILE_CENTERS
            if j < k:
                _dense_tile(self, panel, first, j, TILE_CENTERS // 2, rankings, NULL)
            for v in range(2):
                i = first + v * FLOAT_LANES
                if panel.column:
                    lengths[v] = lengths[v] + load(&panel.lengths[i])
                if panel.column + panel.depth < self.d:
                    store(&panel.lengths[i], lengths[v])
                else:
                    _certify(self, panel, i, rankings[v], lengths[v])

    cdef void screen_sparse(self, Panel* panel) noexcept nogil:
        cdef Ranking ranking
        cdef intp i, j, vectors
        for i in range(round_up(panel.count, FLOAT_LANES)):
            j = 0
            while j < self.width:
                vectors = (self.width - j) // FLOAT_LANES
                if vectors >= SPARSE_VECTORS:
                    _sparse_tile(self, panel, i, &j, SPARSE_VECTORS)
                elif vectors >= 2:
                    _sparse_tile(self, panel, i, &j, 2)
                else:
                    _sparse_tile(self, panel, i, &j, 1)
        for i from 0 <= i < panel.count by FLOAT_LANES:
            ranking = no_ranking()
            for j in range(self.k):
                rank(&ranking, load(panel.scores + j * HEIGHT + i), splat(<float>j))
            _certify(self, panel, i, ranking, load(&panel.lengths[i]))

    cdef void decide(self, Panel* panel, intp i, float term, float ceiling) noexcept nogil:
        """Compare exactly the centres whose lower bound is not above the winner's `ceiling`."""
        cdef Verdict verdict = Verdict(INFINITY, INFINITY, 0)
        cdef float lower, rest = INFINITY
        cdef intp j, row = _row_in(panel, i)
        read_rows(self, NULL, row, 1, panel.exact_row)
        for j in range(self.k):
            lower = panel.scores[j * HEIGHT + i] + term
            if lower > ceiling:
                rest = min(rest, lower)
            else:
                judge(&verdict, exact_distance(self, row, panel.exact_row, j), j)
        if verdict.best == INFINITY:
            self.overflowed = True
        rest = min(lane(distance_below(splat(rest)), 0), self.below(verdict.second))
        panel.winners[i], panel.margins[i] = verdict.label, rest - self.above(verdict.best)

    cdef int record(self, const Panel* panel) noexcept nogil:
        """Keep the panel's labels and margins. Returns how many labels changed."""
        cdef int* label = self.label + panel.start
        cdef float* bounds = self.bounds
        cdef const intp* rows = panel.rows
        cdef intp i, count = panel.count
        cdef int winner, n_moved = 0
        if rows:
            for i in range(count):
                winner = <int>panel.winners[i]
                n_moved += label[rows[i]] != winner
                label[rows[i]], bounds[rows[i]] = winner, panel.margins[i]
            return n_moved
        for i in range(count):
            winner = <int>panel.winners[i]
            n_moved += label[i] != winner
            label[i] = winner
        if bounds:
            memcpy(bounds + panel.start, panel.margins, sizeof(panel.margins))
        return n_moved


cdef inline intp _row_in(const Panel* panel, intp i) noexcept nogil:
    return panel.rows[i] if panel.rows else panel.start + i


cdef inline inlined _dense_tile(
    Hamerly job, Panel* panel, intp first, intp j, int n_centers, Ranking* rankings,
    Vec[float]* lengths,
) noexcept nogil:
    """Rank centres from j on. Also sums the rows' squared `lengths`, unless that is NULL."""
    cdef Vec[float] sums[2 * TILE_CENTERS]
    cdef Vec[float] values
    cdef const float* packed = job.packed + j * job.stride + panel.column
    cdef const float* column = panel.values + first
    cdef const char* ahead = panel.ahead
    cdef intp step, stride = job.stride, pace = panel.pace
    cdef const float* terms = job.center_terms + j
    cdef const float* labels = job.float_labels + j
    cdef float* scores = panel.scores + j * HEIGHT + first
    cdef int c, v
    for c in range(n_centers):
        sums[2 * c] = sums[2 * c + 1] = splat(<float>0) if panel.column else splat(terms[c])
    for step in range(panel.depth):
        prefetch(ahead)
        prefetch(ahead + 64)
        add_tile(&sums[0], n_centers, 2, packed + step, stride, 1, column, HEIGHT, 1)
        if lengths:
            for v in range(2):
                values = load(column + v * FLOAT_LANES)
                lengths[v] = muladd(values, values, lengths[v])
        ahead, column = ahead + pace, column + HEIGHT
    panel.ahead = ahead
    if panel.column:
        for c in range(n_centers):
            for v in range(2):
                sums[2 * c + v] = sums[2 * c + v] + load(scores + c * HEIGHT + v * FLOAT_LANES)
    for c in range(n_centers):
        for v in range(2):
            store(scores + c * HEIGHT + v * FLOAT_LANES, sums[2 * c + v])
            rank(&rankings[v], sums[2 * c + v], splat(labels[c]))


cdef inline inlined _sparse_tile(
    Hamerly job, Panel* panel, intp i, intp* first, int vectors
) noexcept nogil:
    """Scores of one row, which is zero past the panel's end, for the next few centres."""
    cdef Vec[float] sums[SPARSE_VECTORS]
    cdef Vec[float] run[SPARSE_VECTORS]
    cdef float[SPARSE_VECTORS * FLOAT_LANES] products
    cdef const float* column
    cdef float value, run_length, length = 0
    cdef intp position, v, start = 0, stop = 0, j = first[0]
    clear_tile(&sums[0], vectors)
    if i < panel.count:
        start, stop = job.X.indptr[_row_in(panel, i)], job.X.indptr[_row_in(panel, i) + 1]
    while start < stop:
        clear_tile(&run[0], vectors)
        run_length = 0
        for position in range(start, min(start + RUN, stop)):
            value = stored_value(&job.X, position) * job.scale
            column = job.packed + job.X.indices[position] * job.width + j
            run_length += value * value
            for v in range(vectors):
                run[v] = muladd(splat(value), load(column + v * FLOAT_LANES), run[v])
        for v in range(vectors):
            sums[v] = sums[v] + run[v]
        length += run_length
        start += RUN
    for v in range(vectors):
        store(products + v * FLOAT_LANES, sums[v])
    for v in range(min(<intp>vectors * FLOAT_LANES, job.k - j)):
        panel.scores[(j + v) * HEIGHT + i] = job.center_terms[j + v] + products[v]
    panel.lengths[i] = length
    first[0] += vectors * FLOAT_LANES


cdef inline inlined _certify(
    Hamerly job, Panel* panel, intp first, Ranking ranking, Vec[float] lengths
) noexcept nogil:
    """Fill in a vector of winners and margins, in float64 where float32 leaves any doubt."""
    cdef Vec[float] term = row_term(lengths, job.rounding)
    cdef Vec[float] ceiling = square_above(ranking.best + term, term, job.rounding)
    cdef Vec[float] margins = distance_below(ranking.second + term) - vsqrt(ceiling)
    cdef unsigned doubtful = lanes_less(splat(<float>0), margins) ^ ((1 << FLOAT_LANES) - 1)
    cdef int i
    store(&panel.winners[first], ranking.label)
    store(&panel.margins[first], margins)
    while doubtful:
        i = lowest_bit(doubtful)
        doubtful &= doubtful - 1
        if first + i < panel.count:
            job.decide(panel, first + i, lane(term, i), lane(ceiling, i))
