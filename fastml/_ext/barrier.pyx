"""The arithmetic of an interior-point step that is done hinge by hinge.

A hinge has a share a in (0, 1) of its cost as multiplier, and its shortfall is split into
loss - surplus, both positive. On the central path, cost * a * surplus = cost * (1 - a) * loss = μ.
Changes are relative to the values that they change, so they cannot overflow.

A squared hinge has no upper bound on a, and its loss is a / 2. It obeys the same formulas if the
places of 1 - a and of the loss hold the constants 1 and 1 / 2, and its second aim is a.
"""

cimport cython
from libc.math cimport fabs, sqrt

from .simd cimport (
    DOUBLE_LANES, Vec, intp, keep_first, lane_min, lane_sum, load, muladd, round_up, splat,
    store, vmax, vmin, where_equal,
)

from .gram import aligned_zeros

cdef double TO_BOUNDARY = 0.995  # of the longest step that stays inside


cdef inline (double, double) _roots(double half, double mean) noexcept nogil:
    """Two positive numbers with this geometric mean, the second larger by twice `half`."""
    cdef double larger = sqrt(half * half + mean * mean) + fabs(half)
    cdef double smaller = mean * (mean / larger)
    return (larger, smaller) if half < 0 else (smaller, larger)


@cython.final
cdef class Hinges:
    """A step is `linearise`, then `aim` and `respond` for each direction tried, then `move`.

    The line `exchange` carries forces out of `aim`, and the change of each hinge's score into
    `respond`.
    """

    def __init__(self, sign, cost, intp n_squared):
        """The first `n_squared` are squared."""
        self.count, self.n_squared = len(sign), n_squared
        # An odd number of cache lines, so that the rows fall into different sets.
        self.table = padded = aligned_zeros((N_ROWS, round_up(self.count, 8) | 8))
        rows = padded[:, : self.count]
        rows[SIGN], rows[COST], rows[PLAIN, n_squared:] = sign, cost, 1

    cdef inline Vec[double] get(self, int row, intp j) noexcept nogil:
        return load(&self.table[row, j])

    cdef inline void put(self, int row, intp j, Vec[double] values) noexcept nogil:
        store(&self.table[row, j], values)

    cdef inline Vec[double] if_plain(
        self, intp j, Vec[double] plain, Vec[double] squared
    ) noexcept nogil:
        return where_equal(self.get(PLAIN, j), splat(1.0), plain, squared)

    cdef inline Vec[double] real_ones(self, Vec[double] values, intp j) noexcept nogil:
        """Zero in the padding, whose arithmetic is garbage."""
        return values if j + DOUBLE_LANES <= self.count else keep_first(values, self.count - j)

    cpdef void centre(self, double size, double cost) noexcept nogil:
        """Go to the point on the central path that has these shortfalls.

        μ is what a hinge of this cost loses at a shortfall of this size.
        """
        cdef double half, width, surplus, loss
        cdef intp j
        for j in range(self.count):
            half, width = self.table[SHORTFALL, j] / (2 * size), cost / self.table[COST, j]
            if j < self.n_squared:
                surplus, loss = _roots(half, sqrt(width / 2))
                self.table[SLACK, j], self.table[DUAL, j] = size * surplus, 2 * size * loss
                self.table[SLACK + 1, j], self.table[DUAL + 1, j] = 0.5, 1
            else:
                surplus, loss = _roots(half, width)
                surplus, loss = surplus + width, loss + width
                self.table[SLACK, j], self.table[DUAL, j] = size * surplus, width / surplus
                self.table[SLACK + 1, j], self.table[DUAL + 1, j] = size * loss, width / loss

    cpdef void balance(self, intp count) noexcept nogil:
        """Make the first `count` signed multipliers sum to zero, by lowering the heavier side."""
        cdef intp j
        cdef double[2] sides = [0, 0]
        for j in range(count):
            sides[self.table[SIGN, j] > 0] += self.table[COST, j] * self.table[DUAL, j]
        cdef bint heavier = sides[1] > sides[0]
        cdef double kept = sides[not heavier] / sides[heavier]
        for j in range(count):
            if (self.table[SIGN, j] > 0) == heavier:
                if j >= self.n_squared:
                    self.table[DUAL + 1, j] += self.table[DUAL, j] * (1 - kept)
                self.table[DUAL, j] *= kept

    cpdef (double, double) linearise(self) noexcept nogil:
        """Set `stiffness`: by how much each multiplier grows with its shortfall.

        Returns the sum of cost * dual * slack, which is the duality gap once no residual is left,
        and the summed cost of the shortfalls.
        """
        cdef Vec[double] a, rest, surplus, loss, cost, response, excess, zero = splat(0.0)
        cdef Vec[double] gap = zero, total = zero
        cdef intp j
        for j from 0 <= j < self.count by DOUBLE_LANES:
            a, rest, cost = self.get(DUAL, j), self.get(DUAL + 1, j), self.get(COST, j)
            surplus, loss = self.get(SLACK, j), self.get(SLACK + 1, j)
            response = splat(1.0) / muladd(surplus, rest, loss * a)
            self.put(RESPONSE, j, response)
            self.put(STIFFNESS, j, cost * a * (rest * response))
            loss = self.if_plain(j, rest * loss, zero)
            gap = gap + self.real_ones(cost * muladd(a, surplus, loss), j)
            excess = vmax(zero, self.get(SHORTFALL, j))
            total = total + self.real_ones(cost * self.if_plain(j, excess, excess * excess), j)
        return lane_sum(gap), lane_sum(total)

    cpdef void aim(self, double mu, double correction) noexcept nogil:
        """Put in `exchange` the signed multipliers that μ asks for, were no score to change.

        It allows for `correction` times the second-order error of the direction last tried.
        """
        cdef Vec[double] cost, aim, error, force
        cdef intp j
        cdef int side
        for j from 0 <= j < self.count by DOUBLE_LANES:
            cost = self.get(COST, j)
            for side in range(2):
                aim = splat(0.0)
                if mu:
                    aim = splat(mu) / (cost * self.get(DUAL + side, j) * self.get(SLACK + side, j))
                if correction:
                    error = self.get(DUAL_CHANGE + side, j) * self.get(SLACK_CHANGE + side, j)
                    aim = muladd(splat(-correction), error, aim)
                self.put(AIM + side, j, self.if_plain(j, aim, self.get(DUAL, j)) if side else aim)
            force = muladd(self.get(STIFFNESS, j), self.excess(j), cost * self.get(DUAL, j))
            self.put(EXCHANGE, j, self.get(SIGN, j) * force)

    cdef inline Vec[double] excess(self, intp j) noexcept nogil:
        return (
            muladd(self.get(AIM, j), self.get(SLACK, j), self.get(SHORTFALL, j))
            - self.get(AIM + 1, j) * self.get(SLACK + 1, j)
        )

    cpdef (double, double) respond(self) noexcept nogil:
        """Complete the direction in which the scores change by `exchange`.

        Returns the longest step, up to 1, that stays inside; and the second-order term of the gap.
        """
        cdef Vec[double] left, dual, slack, product, zero = splat(0.0)
        cdef Vec[double] lowest = splat(-TO_BOUNDARY), bend = zero
        cdef intp j
        cdef int side
        for j from 0 <= j < self.count by DOUBLE_LANES:
            left = self.excess(j) - self.get(SIGN, j) * self.get(EXCHANGE, j)
            for side in range(2):
                dual = self.get(DUAL + 1 - side, j) * self.get(RESPONSE, j)
                dual = dual * (-left if side else left)
                slack = self.get(AIM + side, j) - splat(1.0) - dual
                if side:
                    dual, slack = self.if_plain(j, dual, zero), self.if_plain(j, slack, zero)
                self.put(DUAL_CHANGE + side, j, dual)
                self.put(SLACK_CHANGE + side, j, slack)
                lowest = vmin(lowest, self.real_ones(vmin(dual, slack), j))
                product = self.get(COST, j) * self.get(DUAL + side, j) * self.get(SLACK + side, j)
                bend = bend + self.real_ones(product * dual * slack, j)
        return -TO_BOUNDARY / lane_min(lowest), lane_sum(bend)

    cpdef void move(self, double length) noexcept nogil:
        """Go this far in the direction last tried."""
        cdef Vec[double] step = splat(length), one = splat(1.0), change
        cdef intp j
        cdef int row
        for j from 0 <= j < self.count by DOUBLE_LANES:
            change = step * self.get(SIGN, j) * self.get(EXCHANGE, j)
            self.put(SHORTFALL, j, self.get(SHORTFALL, j) - change)
            for row in range(4):
                change = muladd(step, self.get(DUAL_CHANGE + row, j), one)
                self.put(DUAL + row, j, self.get(DUAL + row, j) * change)
