"""A point of the SVM dual with its gradient, Kβ - t.

The gradient is kept up to date for the active rows only: those not yet set aside as settled.
It is summed in float64, from kernel values that may be float32, with a bound on its error.
"""

import numpy as np

from libc.math cimport INFINITY, fabs, isfinite, sqrt
from libc.string cimport memcpy, memset

from .simd cimport round_up
from .svm_cache cimport combine
from .svm_kernel cimport LINEAR_ERROR, PADDING, UNDERFLOW, unit_roundoff
from .svm_selection cimport extreme_slopes, find_unsettled
from .svm_subproblem cimport fall_offset, rise_offset

from .gram import aligned_zeros

cdef double SHRINK_TO = 0.75  # of the active rows, or it does not repay moving them
# The rows set aside are looked at again whenever that adds no more than this share of the work.
cdef double UNSHRINKING_SHARE = 0.25


cdef class Problems:
    """The duals of all pairs of classes, and their results in libsvm's layout.

    `rows` lists the rows by class, class c from ``starts[c]``. `target`, `lower`, `upper` and
    `magnitude` go with it, the first three as for the first class of a pair; the second has
    them mirrored about zero. A regression is a pair whose second class is empty. `kernel_size`
    is a typical squared magnitude. With `single`, kernel values may start out in float32. With
    `hard`, no β may reach its bound.
    """

    def __init__(self, rows, starts, target, lower, upper, magnitude, *, epsilon, kernel_size,
                 tol, max_updates, max_effort, shrinking, single, hard):
        self.rows, self.starts, self.magnitude = rows, starts, magnitude
        self.target, self.lower, self.upper, self.epsilon = target, lower, upper, epsilon
        self.tol, self.max_updates, self.max_effort = tol, max_updates, max_effort
        self.kernel_size = kernel_size
        self.shrinking, self.single, self.hard = shrinking, single, hard
        sizes = sorted(np.diff(starts).tolist())
        lengths = {len(rows), len(target), len(lower), len(upper), len(magnitude), sum(sizes)}
        if len(sizes) < 2 or starts[0] != 0 or sizes[0] < 0 or len(lengths) > 1:
            raise ValueError("The classes do not divide the rows.")
        self.count, self.largest = len(sizes) * (len(sizes) - 1) // 2, sizes.pop() + sizes.pop()
        self.coef = np.zeros((len(starts) - 2, len(rows)))
        self.intercept, self.objective, self.violation = np.zeros((3, self.count))
        self.n_updates, self.status = np.zeros((2, self.count), np.intp)


cdef class State:
    """Has room for any one of the problems. `start` chooses which."""

    def __init__(self, Problems problems, Gram gram, RowCache cache):
        rows = np.asarray(problems.rows)
        if len(rows) and not 0 <= rows.min() <= rows.max() < gram.n_rows:
            raise ValueError("The problems' rows lie outside the kernel matrix.")
        self.problems, self.gram, self.cache = problems, gram, cache
        cdef intp n = round_up(max(problems.largest, 1), PADDING)
        cdef intp[:, ::1] indices = np.empty((6, n), np.intp)
        cdef double[:, ::1] values = aligned_zeros((15, n))
        self.memory = indices, values
        self.rows, self.members, self.active_rows = &indices[0, 0], &indices[1, 0], &indices[2, 0]
        self.sources, self.targets, self.picks = &indices[3, 0], &indices[4, 0], &indices[5, 0]
        self.beta, self.target, self.magnitude = &values[0, 0], &values[1, 0], &values[2, 0]
        self.lower, self.upper = &values[3, 0], &values[4, 0]
        self.saved_beta, self.saved_gradient = &values[5, 0], &values[6, 0]
        self.active = Slopes(0, &values[7, 0], &values[8, 0], &values[9, 0])
        self.coef, self.sums = &values[10, 0], &values[11, 0]
        self.weights, self.sizes, self.exposure = &values[12, 0], &values[13, 0], &values[14, 0]

    cdef void start(self, intp pair) noexcept nogil:
        """Set β to zero."""
        cdef intp n_classes = self.problems.starts.shape[0] - 1, first = 0, rest = pair
        while rest >= n_classes - first - 1:
            rest -= n_classes - first - 1
            first += 1
        self.pair, self.first_class, self.second_class = pair, first, first + 1 + rest
        self.n, self.largest_target = 0, 0
        self.least_magnitude, self.largest_magnitude = INFINITY, 0
        self.add_class(self.first_class, 1)
        self.add_class(self.second_class, -1)
        self.objective = self.travel = self.squares = self.free_magnitude = 0
        self.gram.single = self.problems.single and self.gram.prefers_single
        self.activate_all()

    cdef void add_class(self, intp label, double sign) noexcept nogil:
        cdef intp k, i = self.n
        for k in range(self.problems.starts[label], self.problems.starts[label + 1]):
            self.rows[i], self.magnitude[i] = self.problems.rows[k], self.problems.magnitude[k]
            self.target[i] = sign * self.problems.target[k]
            self.lower[i] = self.problems.lower[k] if sign > 0 else -self.problems.upper[k]
            self.upper[i] = self.problems.upper[k] if sign > 0 else -self.problems.lower[k]
            self.beta[i], self.exposure[i], self.saved_gradient[i] = 0, 0, -self.target[i]
            self.largest_target = max(self.largest_target, fabs(self.target[i]))
            self.least_magnitude = min(self.least_magnitude, self.magnitude[i])
            self.largest_magnitude = max(self.largest_magnitude, self.magnitude[i])
            i += 1
        self.n = i

    cdef double move(
        self, const intp* positions, const double* beta, intp count, char** block
    ) noexcept nogil:
        """Set the βs at these positions, and return the change of the objective.

        `block` points to the rows of the kernel matrix among them, and is overwritten.
        """
        cdef intp i, k, m = 0, size = self.active.size
        cdef double old, change = 0
        self.free_magnitude = sqrt(self.problems.kernel_size)
        for k in range(count):
            i = self.members[positions[k]]
            if beta[k] != 0 and self.lower[i] < beta[k] < self.upper[i]:
                self.free_magnitude = max(self.free_magnitude, self.magnitude[i])
            old, self.beta[i] = self.beta[i], beta[k]
            if beta[k] == old:
                continue
            self.set_offsets(positions[k])
            self.picks[m], self.sources[m], self.coef[m] = positions[k], self.rows[i], beta[k] - old
            self.weights[m] = fabs(self.coef[m]) * self.magnitude[i] * self.magnitude[i]
            block[m] = block[k]
            self.travel += fabs(self.coef[m]) * self.magnitude[i]
            self.squares += self.coef[m] * self.magnitude[i] * ((beta[k] + old) * self.magnitude[i])
            change += self.problems.epsilon * (fabs(beta[k]) - fabs(old))
            m += 1

        change += self.half_the_change(m)
        self.update_gradient(m, count, block)
        change += self.half_the_change(m)
        self.work_while_shrunk += (size + count) * (1.0 if self.gram.is_linear else m + 16.0)
        self.objective += change
        return change

    cdef void update_gradient(self, intp m, intp count, char** block) noexcept nogil:
        """For the m rows that `move` listed, out of a set of `count`."""
        cdef intp size = self.active.size
        cdef Product product = self.product(self.active.gradient, size)
        if count == size and not self.gram.is_linear:
            combine(block, m, 0, size, self.gram.single, product)
        elif self.cache is not None and self.cache.capacity >= m:
            self.cache.fetch(self.active_rows, self.picks, m, block)
            self.cache.multiply(block, m, product)
        else:
            self.gram.accumulate(self.sources, m, self.active_rows, size, product)
        self.add_exposure(self.members, size)

    cdef Product product(self, double* sums, intp n) noexcept nogil:
        """Of `coef`, into these n sums. `add_exposure` must follow."""
        if not self.has_relative_errors():
            return Product(self.coef, sums, NULL, NULL)
        memset(self.sizes, 0, round_up(n, PADDING) * sizeof(double))
        return Product(self.coef, sums, self.weights, self.sizes)

    cdef void add_exposure(self, const intp* members, intp n) noexcept nogil:
        cdef intp k
        for k in range(n if self.has_relative_errors() else 0):
            self.exposure[members[k]] += self.sizes[k]

    cdef double half_the_change(self, intp m) noexcept nogil:
        """A quadratic changes by the step times the mean of its gradients before and after."""
        cdef intp k
        cdef double total = 0
        for k in range(m):
            total += self.coef[k] * self.active.gradient[self.picks[k]]
        return total / 2

    cdef void set_offsets(self, intp position) noexcept nogil:
        cdef intp i = self.members[position]
        self.active.rise[position] = rise_offset(self.beta[i], self.upper[i], self.problems.epsilon)
        self.active.fall[position] = fall_offset(self.beta[i], self.lower[i], self.problems.epsilon)

    cdef void resize(self, intp size) noexcept nogil:
        cdef intp k
        self.active.size = size
        for k in range(size, round_up(size, PADDING)):
            self.active.gradient[k] = 0
            self.active.rise[k], self.active.fall[k] = INFINITY, -INFINITY

    cdef void activate_all(self) noexcept nogil:
        cdef intp i
        for i in range(self.n):
            self.members[i], self.active_rows[i] = i, self.rows[i]
            self.active.gradient[i] = self.saved_gradient[i]
            self.set_offsets(i)
        self.resize(self.n)
        if self.cache is not None:
            self.cache.clear(self.n)

    cdef intp shrink(self, double low, double high, intp* positions, intp count) noexcept nogil:
        """Set aside the rows that no pair could now move, if they are many.

        Renumbers these ascending positions, and returns how many of them are still active.
        """
        cdef Slopes active = self.active
        cdef intp k, old, n_kept = 0, n_seen = 0
        cdef intp size = find_unsettled(&active, low, high, SHRINK_TO * active.size, self.picks)
        if size < 0:
            return count
        if active.size == self.n:
            memcpy(self.saved_gradient, active.gradient, self.n * sizeof(double))
            memcpy(self.saved_beta, self.beta, self.n * sizeof(double))
            self.work_while_shrunk = 0
        for k in range(size):
            old = self.picks[k]
            self.members[k], self.active_rows[k] = self.members[old], self.active_rows[old]
            active.gradient[k] = active.gradient[old]
            active.rise[k], active.fall[k] = active.rise[old], active.fall[old]
            while n_seen < count and positions[n_seen] <= old:
                if positions[n_seen] == old:
                    positions[n_kept] = k
                    n_kept += 1
                n_seen += 1
        self.resize(size)
        if self.cache is not None:
            self.cache.keep(self.picks, size)
        return n_kept

    cdef bint has_shrunk_for_long(self) noexcept nogil:
        """If so, a row that was set aside may by now matter more than those left."""
        cdef double work = self.n * (8.0 if self.gram.is_linear else self.active.size + 256.0)
        return self.active.size < self.n and work < UNSHRINKING_SHARE * self.work_while_shrunk

    cdef void unshrink(self) noexcept nogil:
        """Bring the gradient of the rows set aside up to date, and make all rows active."""
        cdef intp i, k, position = 0, m = 0, n = 0
        for i in range(self.n):
            if self.beta[i] != self.saved_beta[i]:
                self.sources[m], self.coef[m] = self.rows[i], self.beta[i] - self.saved_beta[i]
                self.weights[m] = fabs(self.coef[m]) * self.magnitude[i] * self.magnitude[i]
                m += 1
            if position < self.active.size and self.members[position] == i:
                self.saved_gradient[i] = self.active.gradient[position]
                position += 1
            else:
                self.picks[n], self.targets[n] = i, self.rows[i]
                self.sums[n] = self.saved_gradient[i]
                n += 1
        self.gram.accumulate(self.sources, m, self.targets, n, self.product(self.sums, n))
        self.add_exposure(self.picks, n)
        for k in range(n):
            self.saved_gradient[self.picks[k]] = self.sums[k]
        self.activate_all()

    cdef double noise(self) noexcept nogil:
        """About the rounding error of a gradient that is computed in float64."""
        cdef double terms = self.free_magnitude * sqrt(max(self.squares, 0.0))
        return unit_roundoff(False) * (self.largest_target + terms)

    cdef double violation(self) noexcept nogil:
        """Of the KKT conditions, among the active rows."""
        cdef double low, high
        low, high = extreme_slopes(&self.active)
        return high - low

    cdef bint has_relative_errors(self) noexcept nogil:
        """If so, K[i, j] is off by at most K[i, j] * (e[i] + e[j]) / 2.

        Here e is rounding * unit roundoff * magnitude², which covers an RBF exponent's error.
        """
        cdef double worst = unit_roundoff(True) * self.gram.rounding * self.largest_magnitude**2
        return self.gram.single and self.gram.is_rbf and worst < LINEAR_ERROR

    cdef double error(self, intp i) noexcept nogil:
        """A bound on that of a row's gradient."""
        cdef double size = self.travel * self.magnitude[i], ratio
        if self.has_relative_errors():
            ratio = self.magnitude[i] / self.least_magnitude
            size = min(size, self.exposure[i] * (1 + ratio * ratio) / 2 + UNDERFLOW * size)
        return unit_roundoff(self.gram.single) * self.gram.rounding * size

    cdef double certain_violation(self) noexcept nogil:
        """`violation`, with all rows active, as a gradient computed afresh in float64 gives it.

        Unless the cache holds the whole matrix in float64, the free rows are computed, since they
        will set the intercept, and those whose error bound lets them be one of the two extremes.
        """
        cdef Slopes active = self.active
        cdef double error, at_most = INFINITY, at_least = -INFINITY
        cdef intp i, n = 0
        if self.cache is not None and self.cache.n_used == self.n and not self.cache.single:
            for i in range(self.n):
                active.gradient[i] = -self.target[i]
            self.cache.multiply_all(Product(self.beta, active.gradient, NULL, NULL))
            return self.violation()
        for i in range(self.n):
            if active.rise[i] == active.fall[i]:
                self.picks[n] = i
                n += 1
        self.recompute(n)
        for i in range(self.n):
            error = 0 if active.rise[i] == active.fall[i] else self.error(i)
            at_most = min(at_most, active.gradient[i] + active.rise[i] + error)
            at_least = max(at_least, active.gradient[i] + active.fall[i] - error)
        n = 0
        for i in range(self.n):
            error = self.error(i)
            if active.rise[i] != active.fall[i] and (
                active.gradient[i] + active.rise[i] - error <= at_most
                or active.gradient[i] + active.fall[i] + error >= at_least
            ):
                self.picks[n] = i
                n += 1
        self.recompute(n)
        return self.violation()

    cdef void recompute(self, intp n) noexcept nogil:
        """The gradient of the first n of `picks`, in float64, while all rows are active."""
        cdef bint single = self.gram.single
        cdef intp i, k, m = 0
        if n == 0:
            return
        for i in range(self.n):
            if self.beta[i] != 0:
                self.sources[m], self.coef[m] = self.rows[i], self.beta[i]
                m += 1
        for k in range(n):
            self.targets[k], self.sums[k] = self.rows[self.picks[k]], -self.target[self.picks[k]]
        self.gram.single = False
        self.gram.accumulate(self.sources, m, self.targets, n, self.product(self.sums, n))
        self.gram.single = single
        for k in range(n):
            self.active.gradient[self.picks[k]] = self.sums[k]
        if n == self.n:
            self.travel = 0

    cdef void leave_float32(self) noexcept nogil:
        cdef intp i
        self.gram.single = False
        self.activate_all()
        for i in range(self.n):
            self.picks[i] = i
        self.recompute(self.n)

    cdef void store(self) noexcept nogil:
        """Write β, the intercept and the violation into the problems' results."""
        cdef intp first = self.problems.starts[self.first_class]
        cdef intp second = self.problems.starts[self.second_class]
        cdef intp i, n_first = self.problems.starts[self.first_class + 1] - first, n_free = 0
        cdef double low, high, level = 0
        for i in range(n_first):
            self.problems.coef[self.second_class - 1, first + i] = self.beta[i]
        for i in range(n_first, self.n):
            self.problems.coef[self.first_class, second + i - n_first] = self.beta[i]

        # The free βs share one slope, which is minus the intercept.
        for i in range(self.active.size):
            if self.active.rise[i] == self.active.fall[i]:
                level += self.active.gradient[i] + self.active.rise[i]
                n_free += 1
        low, high = extreme_slopes(&self.active)
        if n_free:
            level /= n_free
        elif isfinite(low) and isfinite(high):
            level = low / 2 + high / 2
        elif isfinite(low) or isfinite(high):
            level = low if isfinite(low) else high
        self.problems.intercept[self.pair], self.problems.violation[self.pair] = -level, high - low
