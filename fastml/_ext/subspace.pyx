"""The leading eigenvectors of root @ diag(precisions) @ root.T, followed as the precisions change.

A step is one of conjugate gradients for each vector in turn, and reads the root twice. Products
with the root are carried along with the vectors, so the matrix itself is never formed. Nothing is
lost to precisions that span twelve orders of magnitude.
"""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport copysign, fabs, sqrt
from libc.string cimport memcpy, memset

from .matrix cimport Matrix, as_matrix, column_range, load_rows
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, lane_sum, load, muladd, round_up, splat, store, sum_each,
)
from .tiles cimport TILE_DEPTH, clear_tile, multiply
from .vectors cimport add_multiple, dot, rescale

from .gram import aligned_zeros

cdef enum:
    STRIP = 32  # columns: whole register tiles
    MAX_STEPS = 200
    MAX_SWEEPS = 30
    TINY_WORK = 20_000  # beside it, even a job on one thread is dear to start

cdef double SMALL_RESIDUAL = 1e-3  # below it, finding a residual by subtraction would cancel
cdef double LOOSE_COUPLING = 1e-4  # of two vectors, squared: it hardly slows their steps
cdef double LEAST_COUPLING = 1e-28
cdef double LOST = 1e-8  # the share of a squared length below which a direction is rounding error


cdef inline bint _is_zero(const double* row) noexcept nogil:
    return dot(row, row, STRIP) == 0


cdef class Strips(Job):
    def __init__(self, matrix, intp n_rows, intp stride):
        cdef Matrix columns, whole = as_matrix(matrix)
        self.depth, self.width = whole.n_rows, whole.n_cols
        self.n_rows, self.stride = n_rows, stride
        cdef intp index, top, bottom, n_strips = ceil_div(self.width, STRIP)
        self.strips = aligned_zeros((n_strips, self.depth, STRIP))
        self.spans = np.empty((n_strips, 2), np.intp)
        for index in range(n_strips):
            columns = column_range(whole, index * STRIP, self.strip_width(index))
            load_rows(&columns, NULL, 0, self.depth, NULL, NULL, &self.strips[index, 0, 0], STRIP)
            top, bottom = 0, self.depth
            while top + 1 < bottom and _is_zero(&self.strips[index, top, 0]):
                top += 1
            while top + 1 < bottom and _is_zero(&self.strips[index, bottom - 1, 0]):
                bottom -= 1
            self.spans[index, 0], self.spans[index, 1] = top, bottom
            PyErr_CheckSignals()

    cdef intp strip_width(self, intp index) noexcept nogil:
        return min(<intp>STRIP, self.width - index * STRIP)

    cdef int premultiply(self, const double* left, double* out) except -1:
        self.left, self.right, self.out = left, <const double*>NULL, out
        return self._run_strips(0)

    cdef int misfit(self, const double* left, const double* right, double* out) except -1:
        self.left, self.right, self.out = left, right, out
        return self._run_strips(8 * TILE_DEPTH * STRIP)

    cdef int _run_strips(self, intp scratch_bytes) except -1:
        cdef double work = self.depth * self.width * (1 + self.n_rows / 8.0)
        cdef intp index
        if scratch_bytes or work > TINY_WORK:
            return self.run(self.strips.shape[0], work, scratch_bytes)
        for index in range(self.strips.shape[0]):
            self.task(index, NULL)
        return 0

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, top = self.spans[index, 0], bottom = self.spans[index, 1]
        if self.right:
            self._add_misfit(index, <double*>scratch)
            return
        for i from top <= i < bottom by TILE_DEPTH:
            multiply(
                self.out + index * STRIP, self.stride, self.left + i, self.stride, 1,
                &self.strips[index, i, 0], STRIP, self.n_rows,
                self.strip_width(index), min(<intp>TILE_DEPTH, bottom - i), i > top,
            )

    cdef void _add_misfit(self, intp index, double* fitted) noexcept nogil:
        cdef intp i, j, first, count, width = self.strip_width(index)
        cdef double* out = self.out + index * STRIP
        cdef Vec[double] gap, total
        cdef double least = 1
        for j in range(width):
            least = min(least, out[j])
        if least >= SMALL_RESIDUAL:
            return
        memset(out, 0, 8 * width)
        for first from 0 <= first < self.depth by TILE_DEPTH:
            count = min(<intp>TILE_DEPTH, self.depth - first)
            multiply(
                fitted, STRIP, self.left + first, 1, self.stride, self.right + index * STRIP,
                self.stride, count, width, self.n_rows, False,
            )
            for j from 0 <= j < width by DOUBLE_LANES:
                total = load(out + j)
                for i in range(count):
                    gap = load(&self.strips[index, first + i, j]) - load(fitted + i * STRIP + j)
                    total = muladd(gap, gap, total)
                store(out + j, total)


cdef inline double _tangent(double a, double b, double c) noexcept nogil:
    """Of the smaller angle that makes [[a, b], [b, c]] diagonal; a then grows by b times it."""
    cdef double half = (a - c) / 2
    return b / (half + copysign(sqrt(half * half + b * b), half)) if b else 0


cdef inline void _rotate(double* a, double* b, double cos, double sin, intp count) noexcept nogil:
    cdef Vec[double] x, y
    cdef intp i
    for i from 0 <= i < count by DOUBLE_LANES:
        x, y = load(a + i), load(b + i)
        store(a + i, muladd(splat(sin), y, splat(cos) * x))
        store(b + i, muladd(splat(-sin), x, splat(cos) * y))


cdef void _products(
    const double* a, const double* lines, intp stride, intp n_lines, intp count, double* out
) noexcept nogil:
    """out[i] = a · line i, in whole vectors of i."""
    cdef Vec[double] sums[DOUBLE_LANES]
    cdef const double* each[DOUBLE_LANES]
    cdef intp first, j
    cdef int i
    for first from 0 <= first < n_lines by DOUBLE_LANES:
        clear_tile(&sums[0], DOUBLE_LANES)
        for i in range(DOUBLE_LANES):
            each[i] = lines + min(first + i, n_lines - 1) * stride
        for j from 0 <= j < count by DOUBLE_LANES:
            for i in range(DOUBLE_LANES):
                sums[i] = muladd(load(a + j), load(each[i] + j), sums[i])
        store(out + first, sum_each(&sums[0]))


cdef bint _sweep(double[:, ::1] matrix, double[:, ::1] turn, double tolerance) noexcept nogil:
    """One of Jacobi's, which is accurate whatever the scales. Returns whether it rotated."""
    cdef intp i, j, r, k = matrix.shape[0], width = matrix.shape[1]
    cdef double a, b, c, tan, cos
    cdef bint rotated = False
    for i in range(k):
        for j in range(i + 1, k):
            a, b, c = matrix[i, i], matrix[i, j], matrix[j, j]
            if b * b <= tolerance * fabs(a * c):
                continue
            tan, rotated = _tangent(a, b, c), True
            cos = 1 / sqrt(1 + tan * tan)
            _rotate(&turn[i, 0], &turn[j, 0], cos, cos * tan, width)
            _rotate(&matrix[i, 0], &matrix[j, 0], cos, cos * tan, width)
            for r in range(k):
                matrix[r, i], matrix[r, j] = matrix[i, r], matrix[j, r]
            matrix[i, i], matrix[j, j], matrix[i, j], matrix[j, i] = a + tan * b, c - tan * b, 0, 0
    return rotated


cdef class Subspace:
    """It starts from the k orthonormal rows of `start`.

    ``solve(precisions)``, if given, returns the eigenvectors, and so replaces the steps.
    """

    def __init__(self, root, start, solve=None):
        cdef intp m = len(root), k = len(start)
        if not 1 <= k <= m or start.shape != (k, m):
            raise ValueError(f"Expected 1 to {m} vectors of length {m}.")
        self.k, self.n_features, self.solve = k, root.shape[1], solve
        self.split, self.padded = round_up(m, 8), round_up(self.n_features, 8)
        self.length = self.split + self.padded
        self.lines, self.moves, self.trials, self.saved = aligned_zeros((4, k, self.length))
        self.projected, self.turn = aligned_zeros((2, k, round_up(k, 8)))
        self.values = np.zeros(k)
        self.root = Strips(root, k, self.length)
        if solve is None:
            self.transposed = Strips(root.T, k, self.length)
            self._adopt(start)

    cdef int follow(self, const double* precisions, double tolerance) except -1:
        cdef intp _
        self.precisions, self.last_gain = precisions, 0
        if self.solve is not None:
            self._adopt(self.solve(np.array(<const double[:self.n_features]>precisions)))
        for _ in range(MAX_STEPS if self.solve is None else 0):
            self._align(LOOSE_COUPLING)
            self._step()
            if self.last_gain <= tolerance:
                break
        return self._align(max(min(tolerance / self.k ** 2, LOOSE_COUPLING), LEAST_COUPLING))

    cdef int residuals(self, double* out) except -1:
        cdef intp i, j
        cdef const double* scores
        cdef double least = 1
        for j in range(self.n_features):
            out[j] = 1
        for i in range(self.k):
            scores = &self.lines[i, self.split]
            for j from 0 <= j < self.padded by DOUBLE_LANES:
                store(out + j, muladd(-load(scores + j), load(scores + j), load(out + j)))
        for j in range(self.n_features):
            least = min(least, out[j])
        if least < SMALL_RESIDUAL:
            self.root.misfit(&self.lines[0, 0], &self.lines[0, self.split], out)
        return 0

    cdef void save(self) noexcept:
        memcpy(&self.saved[0, 0], &self.lines[0, 0], 8 * self.k * self.length)

    cdef void restore(self) noexcept:
        memcpy(&self.lines[0, 0], &self.saved[0, 0], 8 * self.k * self.length)

    cdef int _adopt(self, vectors) except -1:
        np.asarray(self.lines)[:, : self.root.depth] = vectors
        return self.root.premultiply(&self.lines[0, 0], &self.lines[0, self.split])

    cdef int _align(self, double tolerance) except -1:
        """Turn the lines, within their span, until the matrix hardly couples any two."""
        cdef intp i, j, k = self.k, n_sweeps = 0
        memset(&self.turn[0, 0], 0, 8 * k * self.turn.shape[1])
        for i in range(k):
            self.turn[i, i] = 1
            if self.solve is None:
                _products(
                    self._weigh(i), &self.lines[0, self.split], self.length, i + 1, self.padded,
                    &self.projected[i, 0],
                )
            for j in range(i):
                self.projected[j, i] = self.projected[i, j]
            PyErr_CheckSignals()
        while n_sweeps < MAX_SWEEPS and _sweep(self.projected, self.turn, tolerance):
            n_sweeps += 1
            PyErr_CheckSignals()
        if n_sweeps:
            self._turn(&self.lines[0, 0])
            self._turn(&self.moves[0, 0])
        for i in range(k):
            self.values[i] = self._energy(&self.lines[i, 0], &self.lines[i, 0])
        return 0

    cdef void _turn(self, double* lines) noexcept:
        cdef double* turned = &self.trials[0, 0]
        multiply(
            turned, self.length, &self.turn[0, 0], self.turn.shape[1], 1, lines, self.length,
            self.k, self.length, self.k, False,
        )
        memcpy(lines, turned, 8 * self.k * self.length)

    cdef const double* _weigh(self, intp i) noexcept:
        """Line i's product with the root, times the precisions. It is kept in trial i."""
        cdef double* out = &self.trials[i, self.split]
        cdef intp j
        for j from 0 <= j < self.padded by DOUBLE_LANES:
            store(out + j, load(&self.lines[i, self.split + j]) * load(self.precisions + j))
        return out

    cdef int _step(self) except -1:
        cdef intp i, split = self.split
        cdef double* trial
        for i in range(self.k):
            self._weigh(i)
        self.transposed.premultiply(&self.trials[0, split], &self.trials[0, 0])
        for i in range(self.k):
            trial = &self.trials[i, 0]
            add_multiple(trial, -self.values[i], &self.lines[i, 0], split)
            self._project_out(trial, split)
        self.root.premultiply(&self.trials[0, 0], &self.trials[0, split])
        self.last_gain = 0
        for i in range(self.k):
            self.last_gain += self._improve(i)
            PyErr_CheckSignals()
        return 0

    cdef double _improve(self, intp i) noexcept:
        """Turn line i towards its residual, made conjugate to its last move. Returns the gain."""
        cdef double* line = &self.lines[i, 0]
        cdef double* move = &self.moves[i, 0]
        cdef double* trial = &self.trials[i, 0]
        cdef double value = self.values[i], before, after, coupling, other, tan, cos, sin, gain
        cdef double curvature = value * dot(move, move, self.split) - self._energy(move, move)
        # Taken first: where the root leaves only one direction to move in, conjugating cancels.
        before = dot(trial, trial, self.split)
        if curvature > 0:
            coupling = self._energy(trial, move) - value * dot(trial, move, self.split)
            add_multiple(trial, coupling / curvature, move, self.length)
            before = max(before, dot(trial, trial, self.split))
        self._project_out(trial, self.length)
        after = dot(trial, trial, self.split)
        if not after > LOST * before:
            memset(move, 0, 8 * self.length)
            return 0
        if 4 * after < before:  # what cancelled has left rounding error behind
            self._project_out(trial, self.length)
        memcpy(move, trial, 8 * self.length)
        rescale(move, 1 / sqrt(after), self.length)

        coupling, other = self._energy(line, move), self._energy(move, move)
        tan = _tangent(value, coupling, other)
        cos = 1 / sqrt(1 + tan * tan)
        sin = cos * tan
        if value < other:  # the two change places
            _rotate(line, move, -sin, cos, self.length)
            gain = other - value - tan * coupling
        else:
            _rotate(line, move, cos, sin, self.length)
            gain = tan * coupling
        if 4 * after < before:  # the error in its product would compound from step to step
            memset(move, 0, 8 * self.length)
        return gain

    cdef double _energy(self, const double* a, const double* b) noexcept:
        """aᵀ root diag(precisions) rootᵀ b, for two lines."""
        cdef Vec[double] total = splat(0.0)
        cdef intp j
        a, b = a + self.split, b + self.split
        for j from 0 <= j < self.padded by DOUBLE_LANES:
            total = muladd(load(a + j) * load(self.precisions + j), load(b + j), total)
        return lane_sum(total)

    cdef void _project_out(self, double* line, intp count) noexcept:
        """Make the first `count` values those of a line orthogonal to all of `lines`."""
        cdef intp j
        cdef double* overlaps = &self.turn[0, 0]
        _products(line, &self.lines[0, 0], self.length, self.k, self.split, overlaps)
        for j in range(self.k):
            overlaps[j] = -overlaps[j]
        multiply(line, 0, overlaps, 0, 1, &self.lines[0, 0], self.length, 1, count, self.k, True)
