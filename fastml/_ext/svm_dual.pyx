"""The SVM dual, by decomposition into working sets.

    minimise ½ βᵀKβ - tᵀβ + ε‖β‖₁   subject to   Σβ = 0,   lower ≤ β ≤ upper

Each step solves for the βs that are furthest from optimal, and updates the gradient. Kernel
values are float32 while that is accurate enough. The last step checks the KKT conditions of all
rows as float64 gives them.
"""

import numpy as np

from libc.math cimport INFINITY, isfinite, ldexp, sqrt
from libc.string cimport memset
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from .simd cimport intp, round_up
from .svm_cache cimport RowCache, combine
from .svm_gram cimport Gram, Product
from .svm_kernel cimport PADDING, get_item, item_bytes
from .svm_selection cimport SELECTION_BYTES, choose_working_set, extreme_slopes
from .svm_state cimport Problems, State
from .svm_subproblem cimport WORK_ARRAYS, Outcome, Subproblem, pivot, update_pairs
from .threads cimport Job, carve

from .threads import max_threads

cpdef enum Status:
    RUNNING
    CONVERGED
    OUT_OF_UPDATES
    UNBOUNDED
    OVERFLOWED

cdef enum:
    # A working set starts as an eighth of the rows, within these limits, and grows if it must.
    MIN_SET = 64
    FIRST_SET = 512  # its float32 matrix fits in L2
    WHOLE_SET = 384  # a problem this small is one working set
    PATIENCE = 3  # sweeps over the active rows that may pass without halving the violation
    CACHED_COST = 64  # cheaper kernel values are faster to compute again than to store
    # From this cost, a whole matrix in float64 is cheaper than one in float32 and its final check.
    DOUBLE_COST = 400
    # Updates of pairs, for each row of the set, before its conditioning counts as poor.
    SINGLE_UPDATES = 50
    DOUBLE_UPDATES = 8
    PIVOTS = 4  # for each row of the set; rounding can make them cycle
    SINGLE_SETBACKS = 3

cdef double AIM = 0.9  # of the tolerance, which leaves the final check some room for rounding
# A set is solved to this share of the violation; the other rows would undo anything finer. A
# linear kernel's gradient is cheap to update, so it does better with more and rougher steps.
cdef double SET_TOLERANCE = 0.1, LINEAR_SET_TOLERANCE = 0.3
cdef double SINGLE_RESOLUTION = 1e-4  # of the violation: what one step in float32 can reach
# Most rows are expected to become support vectors where the first working set has at least this
# share of the rows, and each class this share; where this share of the set become support vectors;
# and where the others predict the side of fewer than this share of them.
cdef double LEAST_SAMPLE = 1.0 / 16, LEAST_CLASS = 0.3, LEAST_SUPPORT = 0.9, MOST_PREDICTED = 0.75


cdef class Solver(Job):
    """Solves one of the problems at a time, within `cache_bytes` for kernel values."""

    cdef Problems problems
    cdef Gram gram
    cdef State state
    cdef object memory
    cdef double cache_bytes
    cdef readonly intp kernel_bytes

    # The working set, whose rows are known by their positions among the active ones.
    cdef Subproblem sub
    cdef intp* positions
    cdef char* block
    cdef char** missing_lines
    cdef char* selection_memory
    cdef intp set_size, max_set

    cdef Status status
    cdef intp n_updates, n_setbacks
    cdef double effort  # in updates of a pair
    cdef intp pair_allowance  # updates of pairs that a float64 set gets before pivoting
    cdef double last_halving, visits_since  # of the violation; rows in working sets since then

    def __init__(self, Problems problems, Gram gram, double cache_bytes, intp max_set):
        self.problems, self.gram, self.cache_bytes = problems, gram, cache_bytes
        cdef intp n = round_up(max(problems.largest, 1), PADDING)
        # The working set's matrix and its factor take at most half of the budget.
        cdef intp q = <intp>min(sqrt(cache_bytes / 32), <double>max_set) // PADDING * PADDING
        self.max_set = q = min(max(q, MIN_SET), n)
        self.kernel_bytes = 16 * q * q
        cdef intp row_bytes = <intp>min(cache_bytes - self.kernel_bytes, 8.0 * n * n)
        cache = None
        if gram.cost >= CACHED_COST and not gram.is_linear and n > WHOLE_SET and row_bytes > 0:
            cache = RowCache(gram, row_bytes, n)
            self.kernel_bytes += row_bytes
        self.state = State(problems, gram, cache)

        cdef intp n_bytes = q * (8 * (7 + WORK_ARRAYS) + SELECTION_BYTES + 16 * q)
        cdef char[::1] memory = np.empty(n_bytes + 64, np.int8)
        cdef char* free = <char*>round_up(<intp>&memory[0], 64)
        self.memory = memory
        cdef double* values = <double*>carve(&free, 4 * 8 * q)
        self.sub.beta, self.sub.gradient = values, values + q
        self.sub.lower, self.sub.upper = values + 2 * q, values + 3 * q
        self.sub.kernel = <char**>carve(&free, 8 * q)
        self.sub.work = carve(&free, 8 * WORK_ARRAYS * q)
        self.positions, self.missing_lines = <intp*>carve(&free, 8 * q), <char**>carve(&free, 8 * q)
        self.selection_memory = carve(&free, SELECTION_BYTES * q)
        self.block, self.sub.factor = carve(&free, 8 * q * q), <double*>carve(&free, 8 * q * q)
        self.sub.epsilon, self.sub.kernel_size = problems.epsilon, problems.kernel_size
        self.begin(0)

    def start(self, intp pair):
        """Turn to another problem."""
        if not 0 <= pair < self.problems.count:
            raise ValueError(f"There is no problem {pair}.")
        self.begin(pair)

    def step(self):
        """One step, on all threads. True once the problem is finished and its result stored."""
        self.gram.host, self.gram.threaded = self, True
        try:
            self.run(1, 0)
        finally:
            self.gram.host = None
        if self.gram.error is not None:
            error, self.gram.error = self.gram.error, None
            raise error
        return self.status != RUNNING

    def store(self):
        """Store the present β as the problem's result."""
        self.record()

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        self.advance()

    cdef void begin(self, intp pair) noexcept nogil:
        self.state.start(pair)
        cdef intp n = self.state.n
        self.set_size = n if n <= WHOLE_SET else min(max(n // 8, MIN_SET), FIRST_SET)
        self.set_size = min(round_up(self.set_size, PADDING), self.max_set)
        self.status, self.sub.size, self.n_updates, self.n_setbacks = RUNNING, 0, 0, 0
        self.effort, self.last_halving, self.visits_since = 0, INFINITY, 0
        self.pair_allowance = DOUBLE_UPDATES * self.set_size

    cdef void advance(self) noexcept nogil:
        cdef double low, high, tol = self.tolerance()
        low, high = extreme_slopes(&self.state.active)
        if not isfinite(self.state.objective):
            self.status = OVERFLOWED
        elif not high - low > AIM * tol:
            self.check(tol)
        elif self.n_updates >= self.problems.max_updates or self.effort >= self.problems.max_effort:
            self.unshrink()
            self.status = OUT_OF_UPDATES
        elif self.state.has_shrunk_for_long():
            self.unshrink()
        else:
            if self.shrinking_pays():
                self.sub.size = self.state.shrink(low, high, self.positions, self.sub.size)
            self.adapt_set_size(high - low)
            self.load_set(low / 2 + high / 2)
            if not self.gram.stopped():
                self.solve_set(AIM * tol, high - low)
        self.problems.objective[self.state.pair] = self.state.objective
        if self.status != RUNNING:
            self.record()

    cdef double tolerance(self) noexcept nogil:
        """The one asked for, unless float64 cannot resolve it."""
        return max(self.problems.tol, ldexp(self.state.noise(), self.n_setbacks // 2))

    cdef void check(self, double tol) noexcept nogil:
        self.unshrink()
        if self.state.violation() > tol:
            return
        if self.state.certain_violation() > tol:
            self.note_setback()
        else:
            self.status = CONVERGED

    cdef void note_setback(self) noexcept nogil:
        """Rounding got in the way. First use more digits, and then ask for fewer."""
        self.n_setbacks += 1
        if self.gram.single and self.n_setbacks >= SINGLE_SETBACKS:
            self.leave_float32()

    cdef void leave_float32(self) noexcept nogil:
        self.state.leave_float32()
        self.sub.size, self.n_setbacks = 0, 0
        self.pair_allowance = SINGLE_UPDATES * self.set_size

    cdef void unshrink(self) noexcept nogil:
        if self.state.active.size < self.state.n:
            self.state.unshrink()
            self.sub.size = 0

    cdef bint shrinking_pays(self) noexcept nogil:
        """Not while the cache has room: whole rows would have to be computed in the end."""
        if not self.problems.shrinking or self.state.active.size <= self.set_size:
            return False
        return self.state.cache is None or not self.state.cache.has_room(self.set_size)

    cdef void adapt_set_size(self, double violation) noexcept nogil:
        if violation < self.last_halving / 2:
            self.last_halving, self.visits_since = violation, 0
        self.visits_since += self.set_size
        if self.visits_since > PATIENCE * (self.state.active.size + self.set_size):
            self.set_size, self.visits_since = min(2 * self.set_size, self.max_set), 0

    cdef void load_set(self, double level) noexcept nogil:
        """Subtracting `level` from the gradient changes no step, and saves float32 its digits."""
        cdef Subproblem* sub = &self.sub
        cdef intp* missing = self.state.sources
        cdef intp* rows = self.state.targets
        cdef intp i, k, n_missing = 0
        sub.single = self.gram.single
        sub.size = choose_working_set(
            &self.state.active, self.positions, sub.size, self.set_size, self.selection_memory
        )
        for k in range(sub.size):
            i = self.state.members[self.positions[k]]
            rows[k], sub.beta[k] = self.state.rows[i], self.state.beta[i]
            sub.lower[k], sub.upper[k] = self.state.lower[i], self.state.upper[i]
            sub.gradient[k] = self.state.active.gradient[self.positions[k]] - level
            sub.kernel[k] = self.block + k * round_up(sub.size, PADDING) * item_bytes(sub.single)
            if self.state.cache is None or not self.state.cache.find(self.positions[k]):
                missing[n_missing], self.missing_lines[n_missing] = rows[k], sub.kernel[k]
                n_missing += 1
        if n_missing == sub.size:
            self.gram.fill_square(rows, sub.size, sub.kernel)
        else:
            self.state.cache.read_block(self.positions, sub.size, sub.kernel)
            self.gram.fill(missing, n_missing, rows, sub.size, self.missing_lines)

    cdef void solve_set(self, double tol, double violation) noexcept nogil:
        """Pairs get half the time that pivoting last took, so a wrong choice costs little."""
        cdef Subproblem* sub = &self.sub
        cdef intp left = self.problems.max_updates - self.n_updates
        cdef intp allowance = SINGLE_UPDATES * self.set_size if sub.single else self.pair_allowance
        cdef double share = LINEAR_SET_TOLERANCE if self.gram.is_linear else SET_TOLERANCE
        if sub.size < self.state.active.size:
            tol = max(tol, violation * share)
        elif sub.single:
            tol = max(tol, violation * SINGLE_RESOLUTION)

        cdef Outcome pairs = update_pairs(sub, tol, min(allowance, left), self.gram)
        cdef Outcome pivots = Outcome(0, 0, True)
        if not pairs.solved and not sub.single:
            pivots = pivot(sub, tol, min(left - pairs.n_updates, PIVOTS * sub.size), self.gram)
            self.pair_allowance = max(<intp>pivots.effort // 2, self.set_size)
        self.n_updates += pairs.n_updates + pivots.n_updates
        self.effort += pairs.effort + pivots.effort + self.set_size

        if self.state.objective == 0 and self.whole_matrix_pays():
            self.fetch_whole_matrix()
        if self.problems.hard and _reaches_bound(sub):
            self.status = UNBOUNDED
        elif self.state.move(self.positions, sub.beta, sub.size, sub.kernel) >= 0:
            self.note_setback()
        elif sub.single and not pairs.solved and pairs.n_updates < left:
            self.leave_float32()

    cdef bint whole_matrix_pays(self) noexcept nogil:
        """A guess, from the solved first set, that over half of the rows would be fetched."""
        cdef intp i, n = self.state.n, n_rising = 0, n_falling = 0
        if self.state.cache is None or self.state.cache.n_used or not self.state.cache.has_room(n):
            return False
        for i in range(n):
            n_rising += self.state.upper[i] > 0
            n_falling += self.state.lower[i] < 0
        return (
            LEAST_SAMPLE * n <= self.sub.size < n
            and LEAST_CLASS * n <= min(n_rising, n_falling)
            and _is_hard_to_learn(&self.sub, self.state.sums)
        )

    cdef void fetch_whole_matrix(self) noexcept nogil:
        if self.gram.single and self.gram.cost >= DOUBLE_COST:
            if self.state.cache.fits_whole_in_float64():
                self.state.leave_float32()
                self.pair_allowance = SINGLE_UPDATES * self.set_size
        self.state.cache.fetch_all(self.state.active_rows)

    cdef void record(self) noexcept nogil:
        self.state.store()
        self.problems.n_updates[self.state.pair] = self.n_updates
        self.problems.status[self.state.pair] = self.status


cdef bint _is_hard_to_learn(Subproblem* sub, double* values) noexcept nogil:
    """Judged by each row's decision value without its own term. `values` is work space."""
    cdef intp k, n_support = 0, n_predicted = 0
    cdef double mean = 0
    memset(values, 0, round_up(sub.size, PADDING) * sizeof(double))
    combine(sub.kernel, sub.size, 0, sub.size, sub.single, Product(sub.beta, values, NULL, NULL))
    for k in range(sub.size):
        values[k] -= sub.beta[k] * get_item(sub.kernel[k], k, sub.single)
        mean += values[k] / sub.size
    for k in range(sub.size):
        n_support += sub.beta[k] != 0
        n_predicted += sub.beta[k] * (values[k] - mean) > 0
    return n_support >= LEAST_SUPPORT * sub.size and n_predicted < MOST_PREDICTED * n_support


cdef bint _reaches_bound(const Subproblem* sub) noexcept nogil:
    cdef intp k
    for k in range(sub.size):
        if sub.beta[k] != 0 and (sub.beta[k] == sub.lower[k] or sub.beta[k] == sub.upper[k]):
            return True
    return False


cdef class Team(Job):
    """Solves whole problems side by side, one on each thread that the budget has room for."""

    cdef list solvers
    cdef vector[void*] workers  # the same, for use without the GIL
    cdef atomic[intp] next_pair
    cdef intp end_pair

    def __init__(self, Solver first):
        room = int(min(first.cache_bytes / first.kernel_bytes, first.problems.count))
        self.solvers = [first] + [
            Solver(first.problems, first.gram.copy(), first.cache_bytes, first.max_set)
            for _ in range(min(max_threads(), room) - 1)
        ]
        for solver in self.solvers:
            self.workers.push_back(<void*>solver)

    def solve(self, intp start, intp stop):
        """Finish the problems from `start` up to `stop`, and store their results."""
        cdef Solver solver = self.solvers[0]
        cdef double size = solver.problems.largest + PADDING
        cdef double work = size * size * solver.gram.cost / 8
        self.next_pair.store(max(start, 0))
        self.end_pair = min(stop, solver.problems.count)
        for solver in self.solvers:
            solver.gram.host, solver.gram.threaded = self, False
        try:
            self.run(len(self.solvers), (self.end_pair - start) * work)
        finally:
            for solver in self.solvers:
                solver.gram.host = None

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp pair = self.next_pair.fetch_add(1)
        while pair < self.end_pair and not self.interrupted():
            (<Solver>self.workers[index]).begin(pair)
            while (<Solver>self.workers[index]).status == RUNNING and not self.interrupted():
                (<Solver>self.workers[index]).advance()
            pair = self.next_pair.fetch_add(1)
