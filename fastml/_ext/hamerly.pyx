"""Assignment with one bound for each row. Rows that it cannot settle meet all the centres."""

from libc.math cimport INFINITY

from .assignment cimport Assignment, Ranking, Verdict, judge, no_ranking, rank
from .centers cimport batch_bytes, exact_distance, read_rows
from .matrix cimport load_panel, stored_value
from .screening cimport distance_below, grown, row_term, shrunk, square_above
from .simd cimport (
    FLOAT_LANES, Vec, inlined, intp, lane, load, muladd, prefetch, round_up, splat, store, vsqrt,
)
from .threads cimport carve
from .tiles cimport clear_tile, multiply

cdef enum:
    SPARSE_VECTORS = 4  # of centres, summed in registers along one sparse row


cdef struct Panel:  # scratch in which each lane holds one row
    float* values  # (d, height)
    float* products  # (width, height)
    float* lengths
    double* row


cdef class Hamerly(Assignment):
    """One bound for each row: how much farther than its own centre all the others are."""

    cdef float* erosion  # what the last move takes off that margin, for each label

    def __init__(self, X, intp k, bint bounded=True):
        self.set_up(X, k)
        cdef intp per_row = k + (0 if self.X.sparse else self.d)
        self.erosion = self.drift
        self.cut_tasks(128 if per_row <= 32 else 64 if per_row <= 2048 else 32, bounded)

    cdef intp prepare(self) except -1:
        cdef float largest = 0, second = 0
        cdef intp j
        for j in range(self.k):
            second, largest = max(second, min(self.drift[j], largest)), max(largest, self.drift[j])
        for j in range(self.k):
            self.erosion[j] = grown(self.drift[j] + (second if self.drift[j] == largest else largest))
        cdef intp lines = self.width + 1 + (0 if self.X.sparse else self.d)
        return 8 * self.rows_per_task + 4 * self.height * lines + batch_bytes(self, 1) + 320

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * self.rows_per_task, height = self.height
        cdef intp i, count = min(self.rows_per_task, self.X.n_rows - start), n_moved = 0
        cdef intp* picks = <intp*>carve(&scratch, 8 * self.rows_per_task)
        cdef Panel panel
        panel.products = <float*>carve(&scratch, 4 * height * self.width)
        panel.lengths = <float*>carve(&scratch, 4 * height)
        panel.row = <double*>carve(&scratch, batch_bytes(self, 1))
        panel.values = <float*>scratch
        cdef intp n_picks = self.erode(start, count, picks) if self.bounds else count
        # Unless rows are contiguous, picking many of them costs more than taking them all.
        cdef bint whole = n_picks == count or (
            not self.X.sparse and self.X.col_stride != 1 and n_picks * 8 > count + self.k
        )
        if whole:
            n_picks = count
            for i in range(count):
                picks[i] = start + i
        for i from 0 <= i < n_picks by height:
            if self.overflowed:
                return
            count = min(height, n_picks - i)
            if self.X.sparse:
                self.multiply_sparse(picks + i, count, &panel)
            elif whole:
                self.multiply_dense(NULL, start + i, count, &panel)
            else:
                self.multiply_dense(picks, i, count, &panel)
            n_moved += self.relabel(picks + i, count, &panel)
        self.n_moved.fetch_add(n_moved)

    cdef intp erode(self, intp start, intp count, intp* picks) noexcept nogil:
        """List the rows whose margin is used up."""
        cdef float* margins = self.bounds
        cdef const float* erosion = self.erosion
        cdef const int* label = self.label
        cdef float margin
        cdef intp i, n_picks = 0
        for i in range(start, start + count):
            margins[i] = margin = shrunk(margins[i]) - erosion[label[i]]
            picks[n_picks] = i
            n_picks += not margin > 0
        return n_picks

    cdef void multiply_dense(
        self, const intp* picks, intp start, intp count, Panel* panel
    ) noexcept nogil:
        cdef intp i, c, height = self.height
        cdef Vec[float] v, length
        load_panel(&self.X, picks, start, count, self.shift, self.scales, panel.values, height)
        for i from 0 <= i < count by FLOAT_LANES:
            length = splat(<float>0)
            for c in range(self.d):
                v = load(panel.values + c * height + i)
                length = muladd(v, v, length)
            store(panel.lengths + i, length)
        multiply(
            panel.products, height, <const float*>self.packed, self.stride, 1,
            <const float*>panel.values, height, self.k, count, self.d, False,
        )

    cdef void multiply_sparse(self, const intp* picks, intp count, Panel* panel) noexcept nogil:
        cdef intp i, j, vectors
        for i in range(round_up(count, FLOAT_LANES)):
            j = 0
            while j < self.width:
                vectors = (self.width - j) // FLOAT_LANES
                if vectors >= SPARSE_VECTORS:
                    _sparse_tile(self, picks[i] if i < count else -1, i, &j, SPARSE_VECTORS, panel)
                elif vectors >= 2:
                    _sparse_tile(self, picks[i] if i < count else -1, i, &j, 2, panel)
                else:
                    _sparse_tile(self, picks[i] if i < count else -1, i, &j, 1, panel)

    cdef intp relabel(self, const intp* picks, intp count, Panel* panel) noexcept nogil:
        cdef float[FLOAT_LANES] winners, margins, ceilings
        cdef const float* center_terms = self.center_terms
        cdef const float* products
        cdef int* label = self.label
        cdef float* bounds = self.bounds
        cdef Vec[float] term, ceiling, score
        cdef Ranking ranking
        cdef intp first, i, j, k = self.k, height = self.height, n_moved = 0
        cdef int winner
        for first from 0 <= first < count by FLOAT_LANES:
            ranking, products = no_ranking(), panel.products + first
            for j in range(k):
                score = muladd(load(products + j * height), splat(<float>-2), splat(center_terms[j]))
                rank(&ranking, score, splat(<float>j))
            term = row_term(load(panel.lengths + first), self.rounding)
            ceiling = square_above(ranking.best + term, term, self.rounding)
            store(winners, ranking.label)
            store(margins, distance_below(ranking.second + term) - vsqrt(ceiling))
            store(ceilings, ceiling)
            for i in range(min(<intp>FLOAT_LANES, count - first)):
                winner = <int>winners[i]
                if not margins[i] > 0:
                    winner = self.decide(
                        picks[first + i], products + i, lane(term, i), ceilings[i], panel.row,
                        &margins[i],
                    )
                n_moved += label[picks[first + i]] != winner
                label[picks[first + i]] = winner
                if bounds:
                    bounds[picks[first + i]] = margins[i]
        return n_moved

    cdef int decide(
        self, intp i, const float* products, float term, float ceiling, double* row, float* margin
    ) noexcept nogil:
        """Compare exactly the centres whose lower bound is not above the winner's `ceiling`."""
        cdef Verdict verdict = Verdict(INFINITY, INFINITY, 0)
        cdef float lower, rest = INFINITY
        cdef intp j
        read_rows(self, NULL, i, 1, row)
        for j in range(self.k):
            lower = self.center_terms[j] - <float>2 * products[j * self.height] + term
            if lower > ceiling:
                rest = min(rest, lower)
            else:
                judge(&verdict, exact_distance(self, i, row, j), j)
        if verdict.best == INFINITY:
            self.overflowed = True
        rest = min(lane(distance_below(splat(rest)), 0), self.below(verdict.second))
        margin[0] = rest - self.above(verdict.best)
        return verdict.label


cdef inline inlined _sparse_tile(
    Hamerly job, intp row, intp slot, intp* first, int vectors, Panel* panel
) noexcept nogil:
    """Products of one row, or of zeros if it is -1, with the next few vectors of centres."""
    cdef Vec[float] sums[SPARSE_VECTORS]
    cdef float[SPARSE_VECTORS * FLOAT_LANES] products
    cdef const float* column
    cdef float value, length = 0
    cdef intp position, v
    clear_tile(&sums[0], vectors)
    if row >= 0:
        for position in range(job.X.indptr[row], job.X.indptr[row + 1]):
            value = stored_value(&job.X, position) * job.scale
            column = job.packed + job.X.indices[position] * job.width + first[0]
            length += value * value
            for v in range(vectors):
                sums[v] = muladd(splat(value), load(column + v * FLOAT_LANES), sums[v])
    for v in range(vectors):
        store(products + v * FLOAT_LANES, sums[v])
    for v in range(min(<intp>vectors * FLOAT_LANES, job.k - first[0])):
        panel.products[(first[0] + v) * job.height + slot] = products[v]
    panel.lengths[slot] = length
    first[0] += vectors * FLOAT_LANES
