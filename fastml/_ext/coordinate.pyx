"""Coordinate descent on a sum of squares with an elastic-net penalty, stopped on its duality gap.

The objective is  |r|^2 / 2 + alpha * sum_j (l1[j] |b[j]| + l2[j] b[j]^2 / 2),  r = y - X b.
"""

import numpy as np

from libc.math cimport INFINITY, fabs, sqrt

from .matrix cimport Matrix, as_matrix
from .simd cimport intp, stored
from .threads cimport Job
from .vectors cimport add_multiple, add_then_dot, dot

from .columns import aligned_empty

# An unpenalised coordinate has no dual bound. Its share of the gap is what a step along it
# would gain, times this allowance for correlation with the others.
cdef double FREE_CONDITION = 1e6
cdef double ROUNDING = 2e-15  # error in X'r, relative to the sizes of the terms that cancel in it
cdef enum:
    STEPS = 6  # epochs over the nonzero coordinates that follow each sweep over all
    EPOCHS_PER_SWEEP = STEPS + 2  # in cost, with the sweep and the extrapolation


cdef bint _cancelling_blend(
    const double* steps, intp stride, intp n, double* shares
) noexcept nogil:
    """The shares, adding up to 1, that make the blend of the steps shortest; false if none do."""
    cdef double[STEPS][STEPS] gram
    cdef double factor, total = 0
    cdef intp i, j, k
    for i in range(STEPS):
        for j in range(i, STEPS):
            gram[i][j] = dot(steps + i * stride, steps + j * stride, n)
        gram[i][i] *= 1 + 1e-10  # the steps soon lie along one line
        shares[i] = 1
    for i in range(STEPS):
        if not gram[i][i] > 0:
            return False
        for j in range(i + 1, STEPS):
            factor = gram[i][j] / gram[i][i]
            shares[j] -= factor * shares[i]
            for k in range(j, STEPS):
                gram[j][k] -= factor * gram[i][k]
    for i in range(STEPS - 1, -1, -1):
        for j in range(i + 1, STEPS):
            shares[i] -= gram[i][j] * shares[j]
        shares[i] /= gram[i][i]
        total += shares[i]
    for i in range(STEPS):
        shares[i] /= total
    return 0 < total < INFINITY


cdef class Penalty:
    """Per-coordinate weights of the penalty at alpha = 1."""

    cdef const double[::1] _l1, _l2
    cdef readonly object l1, l2
    cdef readonly bint positive

    def __init__(self, l1, l2, bint positive=False):
        self._l1 = self.l1 = l1
        self._l2 = self.l2 = l2
        self.positive = positive
        if len(l1) != len(l2):
            raise ValueError("The penalty's weights differ in length.")

    def select(self, columns):
        return Penalty(self.l1[columns], self.l2[columns], self.positive)

    def certify(
        self, double alpha, const double[::1] coef, const double[::1] correlations,
        const double[::1] norms, double rss,
    ):
        """The objective and its duality gap, given X'r, the squared column norms and |r|^2."""
        if not coef.shape[0] == correlations.shape[0] == norms.shape[0] == self._l1.shape[0]:
            raise ValueError("Expected one value per coordinate.")
        return (
            rss / 2 + self.value(alpha, &coef[0]),
            self.gap(alpha, &coef[0], &correlations[0], &norms[0], rss),
        )

    cdef double value(self, double alpha, const double* coef) noexcept nogil:
        cdef double total = 0
        cdef intp j
        for j in range(self._l1.shape[0]):
            total += fabs(coef[j]) * (self._l1[j] + self._l2[j] * fabs(coef[j]) / 2)
        return alpha * total

    cdef double gap(
        self, double alpha, const double* coef, const double* correlations, const double* norms,
        double rss,
    ) noexcept nogil:
        """The better of two dual points: r itself, and r shrunk to meet the L1 bounds."""
        cdef double l1, l2, pull, shrink = 1, conjugates = 0, ridge_conjugates = 0
        cdef double inner = 0, free = 0, magnitude = sqrt(rss)
        cdef intp j
        for j in range(self._l1.shape[0]):
            if coef[j] != 0:
                magnitude += fabs(coef[j]) * sqrt(norms[j])
        for j in range(self._l1.shape[0]):
            l1, l2 = alpha * self._l1[j], alpha * self._l2[j]
            pull = correlations[j] if self.positive else fabs(correlations[j])
            if pull > l1:
                pull -= ROUNDING * magnitude * sqrt(norms[j])
            if l1 == 0 and l2 == 0:
                if norms[j] > 0 and (pull > 0 or coef[j] != 0):
                    free += correlations[j] / norms[j] * correlations[j] / 2
                continue
            inner += coef[j] * correlations[j]
            if pull > l1:
                conjugates += (pull - l1) / l2 * (pull - l1) / 2 if l2 > 0 else INFINITY
                if l1 > 0:
                    shrink = min(shrink, l1 / pull)
                else:
                    ridge_conjugates += pull / l2 * pull / 2
        cdef double shrunk = (
            (1 - shrink) * (1 - shrink) * rss / 2 + shrink * (shrink * ridge_conjugates - inner)
        )
        cdef double gap = self.value(alpha, coef) + min(conjugates - inner, shrunk)
        return max(gap + FREE_CONDITION * free - ROUNDING * magnitude * magnitude, 0.0)


cdef class Descent(Job):
    """The sweeps and the stopping rule. Subclasses keep the residual in some form."""

    cdef readonly Penalty penalty
    cdef readonly object correlations  # X'r after a run
    cdef readonly double objective, gap
    cdef readonly intp n_active
    cdef const double[::1] norms
    cdef double[::1] _correlations
    cdef intp[::1] active
    cdef double[:, ::1] steps  # (STEPS, size): how each epoch moved the active coordinates
    cdef double* coef
    cdef double alpha, rtol, atol
    cdef intp size, n_epochs

    def __init__(self, norms, Penalty penalty):
        self.norms, self.size, self.penalty = norms, len(norms), penalty
        self._correlations = self.correlations = aligned_empty(1, self.size)[0]
        self.active, self.steps = np.empty(self.size, np.intp), np.empty((STEPS, self.size))
        if len(penalty.l1) != self.size:
            raise ValueError("Expected one penalty weight per coordinate.")

    def descend(self, double[::1] coef, double alpha, intp n_epochs, double rtol, double atol):
        """Improve coef in place. Returns whether gap <= rtol * objective + atol was reached."""
        if coef.shape[0] != self.size:
            raise ValueError(f"Expected {self.size} coefficients, got {coef.shape[0]}.")
        self.coef, self.alpha, self.n_epochs = &coef[0], alpha, n_epochs
        self.rtol, self.atol = rtol, atol
        self.run(1, 0)
        return self.gap <= rtol * self.objective + atol

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp j, epoch = 0
        self.restart()
        for j in range(self.size):
            if self.coef[j] != 0:
                self.move(j, self.coef[j])
        while True:
            if self.n_epochs:
                self.sweep()
            self.update_correlations()
            self.objective = self.evaluate()
            self.gap = self.penalty.gap(
                self.alpha, self.coef, &self._correlations[0], &self.norms[0], self.rss()
            )
            epoch += EPOCHS_PER_SWEEP
            if epoch >= self.n_epochs or self.gap <= self.rtol * self.objective + self.atol:
                return
            if self.interrupted():
                return

    cdef void sweep(self) noexcept nogil:
        cdef intp j, epoch
        self.n_active = 0
        for j in range(self.size):
            self.update(j)
            if self.coef[j] != 0:
                self.active[self.n_active] = j
                self.n_active += 1
        for epoch in range(STEPS):
            if self.n_active > 256 and self.interrupted():
                return
            for j in range(self.n_active):
                self.steps[epoch, j] = self.update(self.active[j])
        self.extrapolate()

    cdef void extrapolate(self) noexcept nogil:
        """Anderson's step: the blend of the last iterates whose steps most nearly cancel."""
        cdef double[STEPS] shares
        cdef double* jump = &self.steps[0, 0]
        cdef double before = self.evaluate(), earlier = 0, old, new
        cdef intp i, j
        if not _cancelling_blend(jump, self.size, self.n_active, shares):
            return
        for j in range(self.n_active):
            jump[j] = 0
        for i in range(1, STEPS):
            earlier += shares[i - 1]
            add_multiple(jump, -earlier, &self.steps[i, 0], self.n_active)
        for j in range(self.n_active):
            old = self.coef[self.active[j]]
            new = old + jump[j] if old * (old + jump[j]) > 0 else 0
            jump[j] = old
            self.assign(self.active[j], new)
        if not self.evaluate() <= before:
            for j in range(self.n_active):
                self.assign(self.active[j], jump[j])

    cdef double evaluate(self) noexcept nogil:
        return self.rss() / 2 + self.penalty.value(self.alpha, self.coef)

    cdef inline void assign(self, intp j, double value) noexcept nogil:
        if value != self.coef[j]:
            self.move(j, value - self.coef[j])
            self.coef[j] = value

    cdef inline double update(self, intp j) noexcept nogil:
        cdef double old = self.coef[j], new = 0, threshold = self.alpha * self.penalty._l1[j]
        cdef double curvature = self.norms[j] + self.alpha * self.penalty._l2[j]
        cdef double pull = self.correlation(j) + self.norms[j] * old
        if self.norms[j] > 0:
            if pull > threshold:
                new = (pull - threshold) / curvature
            elif pull < -threshold and not self.penalty.positive:
                new = (pull + threshold) / curvature
        self.assign(j, new)
        return new - old

    cdef void restart(self) noexcept nogil:
        """Set r to y."""

    cdef void move(self, intp j, double step) noexcept nogil:
        """Subtract step times column j from r."""

    cdef double correlation(self, intp j) noexcept nogil:
        """Column j times r."""

    cdef double rss(self) noexcept nogil:
        """|r|^2."""

    cdef void update_correlations(self) noexcept nogil:
        pass


cdef class GramDescent(Descent):
    """Given X'X, X'y and y'y."""

    cdef const double[:, ::1] gram
    cdef const double[::1] targets
    cdef double energy

    def __init__(self, gram, targets, double energy, Penalty penalty):
        super().__init__(gram.diagonal().copy(), penalty)
        self.gram, self.targets, self.energy = gram, targets, energy
        if gram.shape != (len(targets), len(targets)):
            raise ValueError(f"A Gram matrix of shape {gram.shape} does not fit X'y.")

    cdef void restart(self) noexcept nogil:
        cdef intp j
        for j in range(self.size):
            self._correlations[j] = self.targets[j]

    cdef void move(self, intp j, double step) noexcept nogil:
        add_multiple(&self._correlations[0], -step, &self.gram[j, 0], self.size)

    cdef double correlation(self, intp j) noexcept nogil:
        return self._correlations[j]

    cdef double rss(self) noexcept nogil:
        cdef double explained = (
            dot(self.coef, &self.targets[0], self.size)
            + dot(self.coef, &self._correlations[0], self.size)
        )
        return max(self.energy - explained, 0.0)


cdef class ColumnDescent(Descent):
    """Given X's columns as the rows of a float array or a float64 CSR matrix.

    Centring would fill in a sparse column, so it is implied: the true column j is the stored
    one minus means[j] times a unit vector, to which y is orthogonal.
    """

    cdef object owner
    cdef Matrix columns
    cdef const double[::1] y, means
    cdef readonly object residual  # before centring
    cdef double[::1] _residual
    cdef double mean_fit
    # A dense move waits for the next product, to share its loop.
    cdef intp waiting_column
    cdef double waiting_step

    def __init__(self, columns, means, norms, y, Penalty penalty):
        super().__init__(norms, penalty)
        self.owner, self.columns = columns, as_matrix(columns)
        self.means, self.y = means, y
        self._residual = self.residual = aligned_empty(1, len(y))[0]
        usable = not self.columns.single if self.columns.sparse else self.columns.col_stride == 1
        if not usable or columns.shape != (len(means), len(y)):
            raise ValueError("Expected contiguous or float64 columns that match y and the means.")

    cdef void restart(self) noexcept nogil:
        cdef intp i
        self.mean_fit = self.waiting_step = 0
        for i in range(self.y.shape[0]):
            self._residual[i] = self.y[i]

    cdef void move(self, intp j, double step) noexcept nogil:
        cdef Matrix X = self.columns
        cdef const double* values = <const double*>X.data
        cdef double* residual = &self._residual[0]
        cdef intp position
        self.mean_fit += step * self.means[j]
        if not X.sparse:
            self.catch_up()
            self.waiting_column, self.waiting_step = j, step
            return
        for position in range(X.indptr[j], X.indptr[j + 1]):
            residual[X.indices[position]] -= step * values[position]

    cdef double correlation(self, intp j) noexcept nogil:
        cdef Matrix X = self.columns
        cdef const double* values = <const double*>X.data
        cdef double* residual = &self._residual[0]
        cdef double even = self.mean_fit * self.means[j], odd = 0
        cdef intp position
        if not X.sparse:
            if X.single:
                return even + _dense_product(self, <const float*>X.data, j)
            return even + _dense_product(self, values, j)
        for position from X.indptr[j] <= position < X.indptr[j + 1] - 1 by 2:
            even += values[position] * residual[X.indices[position]]
            odd += values[position + 1] * residual[X.indices[position + 1]]
        if (X.indptr[j + 1] - X.indptr[j]) % 2:
            position = X.indptr[j + 1] - 1
            even += values[position] * residual[X.indices[position]]
        return even + odd

    cdef void update_correlations(self) noexcept nogil:
        cdef intp j
        for j in range(self.size):
            self._correlations[j] = self.correlation(j)

    cdef double rss(self) noexcept nogil:
        self.catch_up()
        cdef double total = dot(&self._residual[0], &self._residual[0], self.y.shape[0])
        return max(total - self.mean_fit * self.mean_fit, 0.0)

    cdef inline void catch_up(self) noexcept nogil:
        cdef Matrix X = self.columns
        cdef double* residual = &self._residual[0]
        cdef intp first = self.waiting_column * X.row_stride
        if self.waiting_step != 0 and X.single:
            add_multiple(residual, -self.waiting_step, <const float*>X.data + first, X.n_cols)
        elif self.waiting_step != 0:
            add_multiple(residual, -self.waiting_step, <const double*>X.data + first, X.n_cols)
        self.waiting_step = 0


cdef inline double _dense_product(ColumnDescent job, const stored* values, intp j) noexcept nogil:
    """Column j times the residual, once the waiting move is made."""
    cdef intp stride = job.columns.row_stride, n = job.columns.n_cols
    cdef const stored* waiting = values + job.waiting_column * stride
    cdef double step = job.waiting_step
    job.waiting_step = 0
    if step == 0:
        return dot(values + j * stride, &job._residual[0], n)
    return add_then_dot(&job._residual[0], -step, waiting, values + j * stride, n)
