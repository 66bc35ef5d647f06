"""The SVM dual, by decomposition into working sets.

    minimise ½ βᵀKβ - tᵀβ + ε‖β‖₁   subject to   Σβ = 0,   lower ≤ β ≤ upper

Each step solves for the βs that are furthest from optimal, and updates the gradient of the
active rows: those not yet shrunk away as settled. Kernel values are float32 while that is
accurate enough. The last step checks the KKT conditions of all rows as float64 gives them.
"""

import numpy as np

from libc.math cimport INFINITY, fabs, isfinite, sqrt
from libc.string cimport memcpy
from libcpp.atomic cimport atomic

from .simd cimport intp, round_up
from .svm_gram cimport Gram, RowCache, combine, gather
from .svm_kernel cimport PADDING, item_bytes, unit_roundoff
from .svm_selection cimport Slopes, choose_working_set, extreme_slopes, find_unsettled
from .svm_subproblem cimport (
    WORK_ARRAYS, Outcome, Subproblem, fall_offset, pivot, rise_offset, update_pairs,
)
from .threads cimport Job, carve

from .threads import max_threads

cpdef enum Status:
    RUNNING
    CONVERGED
    OUT_OF_UPDATES
    UNBOUNDED
    OVERFLOWED

cdef enum:
    MIN_SET = 64
    MAX_SET = 2048  # beyond this, one step would take seconds
    WHOLE_SET = 384  # a problem of this size is one working set
    CACHED_COST = 64  # cheaper kernel values are faster to compute again than to store
    ROW_ARRAYS = 18
    SET_ARRAYS = 15

import os
cdef double P[10]
for _i, _v in enumerate(eval(os.environ.get("SVMP", "[16,512,0.1,8,50,0.75,4,3,0.5,0]"))):
    P[_i] = _v


cdef class Problems:
    """The duals of all pairs of classes, and their results in libsvm's layout.

    `rows` lists the rows by class, class c from ``starts[c]``. `target`, `lower`, `upper` and
    `magnitude` go with it, the first three as for the first class of a pair; the second has
    them mirrored about zero. A regression is a pair whose second class is empty.
    """

    cdef const intp[::1] rows, starts
    cdef const double[::1] target, lower, upper, magnitude
    cdef double epsilon, tol, max_effort
    cdef intp max_updates
    cdef bint shrinking, single, hard
    cdef readonly intp count, largest
    cdef readonly double[:, ::1] coef  # (classes - 1, rows)
    cdef readonly double[::1] intercept, objective, violation  # (pairs,)
    cdef readonly intp[::1] n_updates, status

    def __init__(self, rows, starts, target, lower, upper, magnitude, *, epsilon, tol, max_updates,
                 max_effort, shrinking, single, hard):
        self.rows, self.starts, self.magnitude = rows, starts, magnitude
        self.target, self.lower, self.upper = target, lower, upper
        self.epsilon, self.tol, self.max_updates = epsilon, tol, max_updates
        self.max_effort, self.shrinking, self.single, self.hard = max_effort, shrinking, single, hard
        sizes = sorted(np.diff(starts).tolist())
        lengths = {len(rows), len(target), len(lower), len(upper), len(magnitude), starts[len(sizes)]}
        if len(sizes) < 2 or starts[0] != 0 or sizes[0] < 0 or len(lengths) > 1:
            raise ValueError("The classes do not divide the rows.")
        self.count, self.largest = len(sizes) * (len(sizes) - 1) // 2, sizes.pop() + sizes.pop()
        self.coef = np.zeros((len(starts) - 2, len(rows)))
        self.intercept, self.objective, self.violation = np.zeros((3, self.count))
        self.n_updates, self.status = np.zeros((2, self.count), np.intp)


cdef class Solver(Job):
    """Solves one of the problems at a time, within `cache_bytes` for kernel values."""

    cdef Problems problems
    cdef Gram gram
    cdef RowCache cache
    cdef object memory
    cdef readonly intp kernel_bytes
    cdef intp pair, first_class, second_class, n
    cdef Status status

    # For each row of the problem. `gradient` is that of `saved_beta`: β when it was last whole.
    cdef intp* rows
    cdef double* beta
    cdef double* saved_beta
    cdef double* gradient
    cdef double* target
    cdef double* lower
    cdef double* upper
    cdef double* magnitude
    # For each active row.
    cdef Slopes active
    cdef intp* members
    cdef intp* active_rows
    # Lists of rows, for the call at hand.
    cdef intp* sources
    cdef intp* targets
    cdef intp* picks
    cdef double* coef
    cdef double* sums

    # The working set, whose rows are known by their positions among the active ones.
    cdef Subproblem sub
    cdef intp* positions
    cdef char* block
    cdef char** lines
    cdef char* selection_memory
    cdef intp set_size, max_set

    cdef intp n_updates, n_failed_checks
    cdef double effort
    cdef double pair_allowance  # updates of pairs that a working set gets before pivoting
    cdef double travel  # Σ |change of β| magnitude since the gradient was computed afresh
    cdef double squares  # Σ (β magnitude)²
    cdef double objective, largest_target, typical_magnitude
    cdef double work_while_shrunk, work_at_gap, benchmark_gap

    def __init__(self, Problems problems, Gram gram, double cache_bytes):
        rows = np.asarray(problems.rows)
        if len(rows) and not 0 <= rows.min() <= rows.max() < gram.n_rows:
            raise ValueError("The problems' rows lie outside the kernel matrix.")
        self.problems, self.gram = problems, gram
        cdef intp n = round_up(max(problems.largest, 1), PADDING)
        # The working set's matrix and its factor take at most half of the budget.
        cdef intp q = <intp>min(sqrt(cache_bytes / 32), <double>MAX_SET) // PADDING * PADDING
        self.max_set = q = min(max(q, MIN_SET), n)
        self.kernel_bytes = 16 * q * q
        cdef intp row_bytes = <intp>min(cache_bytes - self.kernel_bytes, 8.0 * n * n)
        if gram.cost >= CACHED_COST and not gram.is_linear and n > WHOLE_SET and row_bytes > 0:
            self.cache = RowCache(row_bytes, n)
            self.kernel_bytes += row_bytes
        _allocate(self, n, q)

    def start(self, intp pair):
        """Begin a problem, to be solved by `step` on all threads."""
        if not 0 <= pair < self.problems.count:
            raise ValueError(f"There is no problem {pair}.")
        _start(self, pair)

    def step(self):
        """Solve one working set. True once the problem is finished and its results are stored."""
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
        _store(self)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        _step(self)


cdef void _allocate(Solver s, intp n, intp q) except *:
    cdef intp n_bytes = 8 * (ROW_ARRAYS * n + (SET_ARRAYS + WORK_ARRAYS) * q + 2 * q * q)
    cdef char[::1] memory = np.empty(n_bytes + 64, np.int8)
    cdef char* free = <char*>round_up(<intp>&memory[0], 64)
    s.memory = memory
    s.rows, s.members, s.active_rows = _indices(&free, n), _indices(&free, n), _indices(&free, n)
    s.sources, s.targets, s.picks = _indices(&free, n), _indices(&free, n), _indices(&free, n)
    s.beta, s.saved_beta, s.gradient = _numbers(&free, n), _numbers(&free, n), _numbers(&free, n)
    s.target, s.lower, s.upper = _numbers(&free, n), _numbers(&free, n), _numbers(&free, n)
    s.magnitude, s.coef, s.sums = _numbers(&free, n), _numbers(&free, n), _numbers(&free, n)
    s.active.gradient = _numbers(&free, n)
    s.active.rise, s.active.fall = _numbers(&free, n), _numbers(&free, n)
    s.sub.beta, s.sub.gradient = _numbers(&free, q), _numbers(&free, q)
    s.sub.lower, s.sub.upper = _numbers(&free, q), _numbers(&free, q)
    s.sub.kernel, s.lines = <char**>_indices(&free, q), <char**>_indices(&free, q)
    s.positions, s.sub.work = _indices(&free, q), carve(&free, 8 * WORK_ARRAYS * q)
    s.selection_memory = carve(&free, 64 * q)
    s.block, s.sub.factor = carve(&free, 8 * q * q), _numbers(&free, q * q)


cdef inline intp* _indices(char** free, intp n) noexcept:
    return <intp*>carve(free, 8 * n)


cdef inline double* _numbers(char** free, intp n) noexcept:
    return <double*>carve(free, 8 * n)


cdef void _start(Solver s, intp pair) noexcept nogil:
    cdef intp n_classes = s.problems.starts.shape[0] - 1, first = 0, rest = pair
    while rest >= n_classes - first - 1:
        rest -= n_classes - first - 1
        first += 1
    s.pair, s.first_class, s.second_class, s.n = pair, first, first + 1 + rest, 0
    s.largest_target = s.typical_magnitude = 0
    _add_class(s, s.first_class, 1)
    _add_class(s, s.second_class, -1)
    s.typical_magnitude = sqrt(s.typical_magnitude)

    s.status, s.n_updates, s.n_failed_checks = RUNNING, 0, 0
    s.objective = s.effort = s.travel = s.squares = s.work_at_gap = 0
    s.benchmark_gap = INFINITY
    s.set_size = s.n if s.n <= WHOLE_SET else <intp>min(max(s.n / P[0], MIN_SET), P[1])
    s.set_size = min(round_up(s.set_size, PADDING), s.max_set)
    s.gram.single = s.problems.single and s.gram.has_formula and not s.gram.is_linear
    s.pair_allowance = P[3] * s.set_size
    s.sub.epsilon = s.problems.epsilon
    _activate_all(s)


cdef void _add_class(Solver s, intp label, double sign) noexcept nogil:
    cdef intp i, k
    for k in range(s.problems.starts[label], s.problems.starts[label + 1]):
        i = s.n
        s.n += 1
        s.rows[i], s.magnitude[i] = s.problems.rows[k], s.problems.magnitude[k]
        s.target[i] = sign * s.problems.target[k]
        s.lower[i] = s.problems.lower[k] if sign > 0 else -s.problems.upper[k]
        s.upper[i] = s.problems.upper[k] if sign > 0 else -s.problems.lower[k]
        s.beta[i], s.saved_beta[i], s.gradient[i] = 0, 0, -s.target[i]
        s.largest_target = max(s.largest_target, fabs(s.target[i]))
        s.typical_magnitude += (s.magnitude[i] * s.magnitude[i] - s.typical_magnitude) / s.n


cdef void _step(Solver s) noexcept nogil:
    cdef double low, high, tol = _tolerance(s)
    low, high = extreme_slopes(&s.active)
    if not isfinite(s.objective):
        s.status = OVERFLOWED
    elif not high - low > 0.9 * tol:  # leaves the check some room for rounding
        if s.active.size < s.n:
            _unshrink(s)
        if _passes_check(s, tol):
            s.status = CONVERGED
    elif s.n_updates >= s.problems.max_updates or s.effort >= s.problems.max_effort:
        s.status = OUT_OF_UPDATES
    elif s.active.size < s.n and s.work_while_shrunk > P[6] * _unshrinking_work(s):
        _unshrink(s)  # in case a row that was set aside now matters more than those left
    else:
        _shrink(s, low, high)
        _adapt_set_size(s, high - low)
        _load_working_set(s, (low + high) / 2)
        if not s.gram.stopped():
            _solve_working_set(s, 0.9 * tol, high - low)
    s.problems.objective[s.pair] = s.objective
    if s.status != RUNNING:
        _store(s)


cdef double _tolerance(Solver s) noexcept nogil:
    """`tol`, or the rounding error of a float64 gradient where that is larger."""
    cdef double noise = s.largest_target + s.typical_magnitude * sqrt(max(s.squares, 0.0))
    return max(s.problems.tol, unit_roundoff(False) * noise * (1 << s.n_failed_checks // 2))


cdef void _adapt_set_size(Solver s, double gap) noexcept nogil:
    """Double the working set when many sweeps over the active rows have not halved the gap."""
    if gap < s.benchmark_gap / 2:
        s.benchmark_gap, s.work_at_gap = gap, 0
    s.work_at_gap += s.set_size
    if s.work_at_gap > P[7] * s.active.size + 4 * s.set_size:
        s.set_size, s.work_at_gap = min(2 * s.set_size, s.max_set), 0


cdef void _load_working_set(Solver s, double level) noexcept nogil:
    """Subtracting `level` from the gradient changes no step, and saves float32 its digits."""
    cdef intp i, k, n_missing = 0
    cdef intp size = choose_working_set(
        &s.active, s.positions, s.sub.size, s.set_size, s.selection_memory
    )
    cdef const char* cached
    s.sub.size, s.sub.single = size, s.gram.single
    for k in range(size):
        i = s.members[s.positions[k]]
        s.sub.beta[k], s.sub.lower[k], s.sub.upper[k] = s.beta[i], s.lower[i], s.upper[i]
        s.sub.gradient[k] = s.active.gradient[s.positions[k]] - level
        s.sub.kernel[k] = s.block + k * round_up(size, PADDING) * item_bytes(s.sub.single)
        s.targets[k] = s.rows[i]
        cached = s.cache.find(s.positions[k]) if s.cache is not None else NULL
        if cached:
            gather(cached, s.positions, size, s.sub.single, s.sub.kernel[k])
        else:
            s.sources[n_missing], s.lines[n_missing] = s.rows[i], s.sub.kernel[k]
            n_missing += 1
    s.gram.fill(s.sources, n_missing, s.targets, size, s.lines)


cdef void _solve_working_set(Solver s, double tol, double gap) noexcept nogil:
    """Pairs get about as much time as pivoting last took, so neither choice can cost much."""
    cdef double allowance = P[4] * s.set_size if s.sub.single else s.pair_allowance
    if s.sub.size < s.active.size:
        tol = max(tol, P[2] * gap)  # the other rows will soon undo anything finer
    elif s.sub.single:
        tol = max(tol, 1e-4 * gap)
    cdef intp remaining = s.problems.max_updates - s.n_updates
    cdef Outcome pairs = update_pairs(&s.sub, tol, min(<intp>allowance, remaining))
    cdef Outcome pivots = Outcome(0, 0, True)
    if not pairs.solved and not s.sub.single:
        remaining = min(remaining - pairs.n_updates, 20 * s.sub.size)
        pivots = pivot(&s.sub, tol, remaining, s.gram)
        s.pair_allowance = min(max(pivots.effort * P[8], <double>s.set_size), 50.0 * s.set_size)
    s.n_updates += pairs.n_updates + pivots.n_updates
    s.effort += pairs.effort + pivots.effort + s.set_size
    if P[9]:
        with gil:
            print(f"gap {gap:.4g} act {s.active.size} q {s.sub.size} single {s.sub.single} pairs {pairs.n_updates} piv {pivots.n_updates} eff {pivots.effort:.0f} obj {s.objective:.8g}")
    if not _apply_changes(s):
        _note_failure(s)
    elif not pairs.solved and s.sub.single:
        _leave_float32(s)


cdef bint _apply_changes(Solver s) noexcept nogil:
    """Take the working set's βs, and update the gradient. False if none moved."""
    cdef intp i, k, position, m = 0
    cdef double old, new
    for k in range(s.sub.size):
        position = s.positions[k]
        i = s.members[position]
        old, new = s.beta[i], s.sub.beta[k]
        if new == old:
            continue
        s.beta[i] = new
        _set_offsets(s, position)
        s.picks[m], s.sources[m], s.lines[m] = position, s.rows[i], s.sub.kernel[k]
        s.coef[m] = new - old
        m += 1
        s.travel += fabs(new - old) * s.magnitude[i]
        s.squares += ((new - old) * s.magnitude[i]) * ((new + old) * s.magnitude[i])
        s.objective += s.sub.epsilon * (fabs(new) - fabs(old))
        if s.problems.hard and new != 0 and (new == s.lower[i] or new == s.upper[i]):
            s.status = UNBOUNDED

    _add_half_the_change(s, m)
    if s.sub.size == s.active.size and not s.gram.is_linear:
        combine(s.lines, s.coef, m, s.active.size, s.sub.single, s.active.gradient)
    elif s.cache is not None and s.cache.capacity >= m:
        s.cache.fetch(s.gram, s.active_rows, s.picks, m, s.lines)
        combine(s.lines, s.coef, m, s.active.size, s.sub.single, s.active.gradient)
    else:
        s.gram.accumulate(s.sources, s.coef, m, s.active_rows, s.active.size, s.active.gradient)
    _add_half_the_change(s, m)
    s.work_while_shrunk += (s.active.size + s.sub.size) * (1.0 if s.gram.is_linear else m + 16.0)
    return m > 0


cdef void _add_half_the_change(Solver s, intp m) noexcept nogil:
    """A quadratic changes by the step times the mean of its gradients before and after."""
    cdef intp k
    for k in range(m):
        s.objective += s.coef[k] * s.active.gradient[s.picks[k]] / 2


cdef inline void _set_offsets(Solver s, intp position) noexcept nogil:
    cdef intp i = s.members[position]
    s.active.rise[position] = rise_offset(s.beta[i], s.upper[i], s.sub.epsilon)
    s.active.fall[position] = fall_offset(s.beta[i], s.lower[i], s.sub.epsilon)


cdef void _set_active_size(Solver s, intp size) noexcept nogil:
    cdef intp k
    s.active.size = size
    for k in range(size, round_up(size, PADDING)):
        s.active.gradient[k], s.active.rise[k], s.active.fall[k] = 0, INFINITY, -INFINITY


cdef void _activate_all(Solver s) noexcept nogil:
    cdef intp i
    for i in range(s.n):
        s.members[i], s.active_rows[i], s.active.gradient[i] = i, s.rows[i], s.gradient[i]
        _set_offsets(s, i)
    _set_active_size(s, s.n)
    s.sub.size = 0
    if s.cache is not None:
        s.cache.clear(s.n, s.gram.single)


cdef void _shrink(Solver s, double low, double high) noexcept nogil:
    """Set aside the rows that no pair could now move, if they are many."""
    if not s.problems.shrinking or s.active.size <= s.set_size:
        return
    if s.cache is not None and s.cache.n_used + s.set_size < s.cache.capacity:
        return  # whole rows would have to be computed in the end, and there is room for them
    cdef intp k, old, n_kept = 0, in_set = 0
    cdef intp size = find_unsettled(&s.active, low, high, <intp>(P[5] * s.active.size), s.picks)
    if size < 0:
        return
    if s.active.size == s.n:
        memcpy(s.gradient, s.active.gradient, s.n * sizeof(double))
        memcpy(s.saved_beta, s.beta, s.n * sizeof(double))
        s.work_while_shrunk = 0
    for k in range(size):
        old = s.picks[k]
        s.members[k], s.active_rows[k] = s.members[old], s.active_rows[old]
        s.active.gradient[k] = s.active.gradient[old]
        s.active.rise[k], s.active.fall[k] = s.active.rise[old], s.active.fall[old]
        while in_set < s.sub.size and s.positions[in_set] <= old:
            if s.positions[in_set] == old:
                s.positions[n_kept] = k
                n_kept += 1
            in_set += 1
    s.sub.size = n_kept
    _set_active_size(s, size)
    if s.cache is not None:
        s.cache.keep(s.picks, size)


cdef double _unshrinking_work(Solver s) noexcept nogil:
    return s.n * (8.0 if s.gram.is_linear else s.active.size + 256.0)


cdef void _unshrink(Solver s) noexcept nogil:
    """Bring the gradient of the rows set aside up to date, and make all rows active."""
    cdef intp i, k, position = 0, m = 0, n = 0
    for i in range(s.n):
        if s.beta[i] != s.saved_beta[i]:
            s.sources[m], s.coef[m] = s.rows[i], s.beta[i] - s.saved_beta[i]
            m += 1
        if position < s.active.size and s.members[position] == i:
            s.gradient[i] = s.active.gradient[position]
            position += 1
        else:
            s.picks[n], s.targets[n], s.sums[n] = i, s.rows[i], s.gradient[i]
            n += 1
    s.gram.accumulate(s.sources, s.coef, m, s.targets, n, s.sums)
    for k in range(n):
        s.gradient[s.picks[k]] = s.sums[k]
    _activate_all(s)


cdef bint _passes_check(Solver s, double tol) noexcept nogil:
    """Whether all rows meet the KKT conditions, given a bound on the gradient's rounding.

    Every row whose slope might be one of the two extremes has it computed afresh in float64.
    """
    cdef double bound = unit_roundoff(s.gram.single) * s.gram.rounding * s.travel
    cdef double error, low, high, at_most = INFINITY, at_least = -INFINITY
    cdef const double* gradient = s.active.gradient
    cdef intp i, n = 0
    low, high = extreme_slopes(&s.active)
    if high - low > tol:
        return False
    for i in range(s.n):
        error = bound * s.magnitude[i]
        at_most = min(at_most, gradient[i] + s.active.rise[i] + error)
        at_least = max(at_least, gradient[i] + s.active.fall[i] - error)
    for i in range(s.n):
        error = bound * s.magnitude[i]
        if (
            gradient[i] + s.active.rise[i] - error <= at_most
            or gradient[i] + s.active.fall[i] + error >= at_least
        ):
            s.picks[n] = i
            n += 1
    _recompute(s, n)
    low, high = extreme_slopes(&s.active)
    if P[9]:
        with gil:
            print(f"check {n} of {s.n} bound {bound:.3g} gap {high-low:.4g} tol {tol:.3g}")
    if high - low > tol:
        _note_failure(s)
    return not high - low > tol


cdef void _recompute(Solver s, intp n) noexcept nogil:
    """The gradient of the first n of `picks`, from nothing but β, while all rows are active."""
    cdef bint single = s.gram.single
    cdef intp i, k, m = 0
    for i in range(s.n):
        if s.beta[i] != 0:
            s.sources[m], s.coef[m] = s.rows[i], s.beta[i]
            m += 1
    for k in range(n):
        s.targets[k], s.sums[k] = s.rows[s.picks[k]], -s.target[s.picks[k]]
    s.gram.single = False
    s.gram.accumulate(s.sources, s.coef, m, s.targets, n, s.sums)
    s.gram.single = single
    for k in range(n):
        s.active.gradient[s.picks[k]] = s.sums[k]
    if n == s.n:
        s.travel = 0


cdef void _note_failure(Solver s) noexcept nogil:
    """Rounding got in the way: first use more digits, then ask for fewer."""
    s.n_failed_checks = min(s.n_failed_checks + 1, 60)
    if s.gram.single and s.n_failed_checks >= 3:
        _leave_float32(s)


cdef void _leave_float32(Solver s) noexcept nogil:
    cdef intp i
    s.gram.single, s.n_failed_checks = False, 0
    _activate_all(s)
    for i in range(s.n):
        s.picks[i] = i
    _recompute(s, s.n)


cdef void _store(Solver s) noexcept nogil:
    cdef intp i, k, n_free = 0
    cdef intp start = s.problems.starts[s.first_class]
    cdef intp n_first = s.problems.starts[s.first_class + 1] - start
    cdef double low, high, level = 0
    for i in range(n_first):
        s.problems.coef[s.second_class - 1, start + i] = s.beta[i]
    for i in range(n_first, s.n):
        s.problems.coef[s.first_class, s.problems.starts[s.second_class] + i - n_first] = s.beta[i]

    # The free βs share one slope, which is minus the intercept.
    for k in range(s.active.size):
        if s.active.rise[k] == s.active.fall[k]:
            level += s.active.gradient[k] + s.active.rise[k]
            n_free += 1
    low, high = extreme_slopes(&s.active)
    if n_free:
        level /= n_free
    elif isfinite(low) and isfinite(high):
        level = low / 2 + high / 2
    elif isfinite(low) or isfinite(high):
        level = low if isfinite(low) else high
    s.problems.intercept[s.pair], s.problems.violation[s.pair] = -level, high - low
    s.problems.n_updates[s.pair], s.problems.status[s.pair] = s.n_updates, s.status


cdef class Team(Job):
    """Solves whole problems side by side, one on each thread that the budget has room for."""

    cdef list solvers
    cdef void* workers[256]
    cdef atomic[intp] next_pair
    cdef intp end_pair

    def __init__(self, Solver first, double cache_bytes):
        cdef intp i, size = min(max_threads(), first.problems.count, 256)
        size = max(<intp>min(<double>size, cache_bytes / first.kernel_bytes), 1)
        self.solvers = [first]
        for i in range(1, size):
            self.solvers.append(Solver(first.problems, first.gram.copy(), cache_bytes))
        for i in range(size):
            self.workers[i] = <void*>self.solvers[i]

    def solve(self, intp start, intp stop):
        """Finish the problems from `start` up to `stop`, and store their results."""
        cdef Solver solver = self.solvers[0]
        cdef double work = <double>solver.problems.largest ** 2 * solver.gram.cost / 8 + 4000
        self.next_pair.store(max(start, 0))
        self.end_pair = min(stop, solver.problems.count)
        for solver in self.solvers:
            solver.gram.host, solver.gram.threaded = self, False
        try:
            self.run(len(self.solvers), work * (stop - start))
        finally:
            for solver in self.solvers:
                solver.gram.host = None

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp pair = self.next_pair.fetch_add(1)
        while pair < self.end_pair and not self.interrupted():
            _start(<Solver>self.workers[index], pair)
            while (<Solver>self.workers[index]).status == RUNNING and not self.interrupted():
                _step(<Solver>self.workers[index])
            pair = self.next_pair.fetch_add(1)
