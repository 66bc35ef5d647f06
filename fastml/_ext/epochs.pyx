"""One epoch of stochastic gradient descent, for one linear model or one for each class."""

import numpy as np

cimport cython
from libc.math cimport INFINITY, copysign, fabs
from libc.stdint cimport uint64_t
from libc.string cimport memset

from .losses cimport Loss, Terms, as_loss, evaluate
from .matrix cimport Matrix, values_per_row
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, count_from, inlined, intp, lane, lane_sum, load, muladd, prefetch,
    splat, store, vabs, vexp, vlog, vmax, vmin,
)
from .threads cimport Job
from .user cimport UserFunction, as_user_function, call_loss, has_failed
from .visits cimport (
    DENSE_AHEAD, POLL_WORK, STEP_WORK, Row, Visitor, add_row, dot, padded, padded_width, shuffle,
    squared_norm, upcoming, visit, visitable,
)

from .gram import aligned_zeros
from .threads import max_threads

cdef enum StepKind:
    GRADIENT
    CAPPED
    CLASSIC
    PASSIVE_AGGRESSIVE_1
    PASSIVE_AGGRESSIVE_2

cdef dict STEP_KINDS = {
    "gradient": GRADIENT, "capped": CAPPED, "classic": CLASSIC,
    "pa1": PASSIVE_AGGRESSIVE_1, "pa2": PASSIVE_AGGRESSIVE_2,
}

cdef intp USER_LOSS_WORK = 1000  # a guess, on the dear side, so that Ctrl-C is still heard
# The running sum of the weights loses as many digits as the lazy factor strays from 1.
cdef double MAX_DRIFT = 1e5
# With scaled columns the L2 penalty is applied in arrears, once it would shrink a weight by this.
cdef double MAX_ARREARS = 0.02


cdef struct Rule:  # see fastml._solvers.sgd.epochs.Rule
    StepKind kind
    double l2
    double l1
    double offset
    double power
    double intercept_rate
    double average_from


# One score's weights during an epoch. They are `factor * v`, so that shrinking costs nothing,
# and the sum of their values after each step is `total + factor_total * v`.
cdef struct Model:
    intp index
    double rate
    double* v
    double factor
    double intercept
    double* total  # NULL without averaging
    double factor_total
    double intercept_total
    double l2_arrears
    intp work_in_arrears
    double l1_due  # what the L1 penalty could have taken from a weight so far
    double* l1_paid  # what it has taken from each, negative for a positive weight
    double loss
    double errors


cdef inline inlined _truncate(
    Vec[double]* v, Vec[double]* paid, Vec[double] due, double factor
) noexcept nogil:
    """The cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou: pay up, but stop at zero."""
    cdef Vec[double] zero = splat(0.0), old = v[0] * splat(factor)
    cdef Vec[double] new = vmax(zero, old - (due + paid[0])) + vmin(zero, old + (due - paid[0]))
    paid[0] = paid[0] + (new - old)
    v[0] = new * splat(1 / factor)


cdef void _pay_l1(Model* m, Row row, const double* scale) noexcept nogil:
    """On the row's columns. `scale` is padded."""
    cdef Vec[double] old, new, paid, due = splat(m.l1_due)
    cdef double* v = m.v
    cdef double* l1_paid = m.l1_paid
    cdef double* total = m.total
    cdef double factor = m.factor
    cdef intp j, position
    if row.indices:
        for position in range(row.length):
            j = row.indices[position]
            old = new = splat(v[j])
            paid = splat(l1_paid[j])
            _truncate(&new, &paid, due * splat(scale[j]) if scale else due, factor)
            v[j], l1_paid[j] = lane(new, 0), lane(paid, 0)
            if total:
                total[j] += m.factor_total * lane(old - new, 0)
        return
    for j from 0 <= j < row.length by DOUBLE_LANES:
        old = new = load(v + j)
        paid = load(l1_paid + j)
        _truncate(&new, &paid, due * load(scale + j) if scale else due, factor)
        store(v + j, new)
        store(l1_paid + j, paid)
        if total:
            store(total + j, muladd(splat(m.factor_total), old - new, load(total + j)))


cdef void _settle(Model* m, intp width, double factor, const double* scale) noexcept nogil:
    """Multiply v by `factor`, apply the arrears, and clear everything that was lazy."""
    cdef Vec[double] v, s
    cdef intp j
    for j from 0 <= j < width by DOUBLE_LANES:
        v = load(m.v + j)
        if m.total:
            store(m.total + j, muladd(splat(m.factor_total), v, load(m.total + j)))
        if scale:
            s = load(scale + j)
            v = v / muladd(splat(m.l2_arrears) * s, s, splat(1.0))
        store(m.v + j, v * splat(factor))
    m.factor, m.factor_total, m.l2_arrears, m.work_in_arrears = 1, 0, 0, 0


cdef double _penalty(Rule rule, const double* w, intp width, const double* scale) noexcept nogil:
    """NaN if a weight is not finite."""
    cdef Vec[double] size, total = splat(0.0)
    cdef intp j
    for j from 0 <= j < width by DOUBLE_LANES:
        size = vabs(load(w + j) * load(scale + j) if scale else load(w + j))
        total = muladd(muladd(splat(rule.l2 / 2), size, splat(rule.l1)), size, total)
    return lane_sum(total)


cdef inline double _step(
    StepKind kind, double rate, double weight, double loss, double slope, double miss, double norm,
) noexcept nogil:
    """The multiple of the row to add. `miss` is target - score, and `norm` the row's, squared."""
    if kind == GRADIENT:
        return -rate * weight * slope
    if kind == CAPPED:
        return copysign(min(fabs(rate * weight * slope), fabs(miss) / norm), -slope)
    if loss == 0:
        return 0
    if kind == CLASSIC:
        return -rate * weight * slope
    if kind == PASSIVE_AGGRESSIVE_1:
        return -slope * weight * min(rate, loss / norm) if norm else 0
    return -slope * weight * loss / (norm + 0.5 / rate)


@cython.final
cdef class Epochs(Job):
    """The weights of `n_scores` models of the rows (X - shift) * scale, and how to train them.

    y holds float targets, or int32 class codes, which become -1 and 1: a single score stands
    for class 1, and several are set one against the rest. `picks` are the rows to learn from.
    Models are independent, so how they are shared out to threads changes nothing.
    """

    cdef readonly object coef, intercept, coef_total, intercept_total
    cdef object _arrays
    cdef Matrix X
    cdef const double[::1] targets, weights, shift
    cdef const int[::1] codes
    cdef double[:, ::1] v, totals, l1_paid, results
    cdef double[::1] scale, intercepts, intercept_totals, l1_due
    cdef const double[::1] rates
    cdef intp[::1] order, active
    cdef intp n_scores, n_groups, width
    cdef double largest_scale, first_step
    cdef uint64_t seed
    cdef Rule rule
    cdef Loss loss
    cdef UserFunction user_loss

    def __init__(self, X, y, weights, picks, shift, scale, intp n_scores, loss, uint64_t seed):
        self.X, self._arrays = visitable(X, shift), X
        cdef intp n = self.X.n_rows, d = self.X.n_cols
        self.order = picks = np.array(picks, np.intp)
        if len(y) != n or (weights is not None and len(weights) != n):
            raise ValueError(f"Expected targets and weights for {n} rows.")
        if not len(picks) or picks.min() < 0 or picks.max() >= n or n_scores < 1:
            raise ValueError("Expected some rows of X, and a score, to learn.")
        self.codes, self.targets = (y, None) if y.dtype.kind == "i" else (None, y)
        self.weights, self.n_scores, self.seed = weights, n_scores, seed
        self.shift, self.scale = padded(&self.X, shift), padded(&self.X, scale)
        self.largest_scale = 1 if scale is None else scale.max()
        self.width = padded_width(&self.X)
        self.totals = self.l1_paid = None
        if hasattr(loss, "address"):
            self.user_loss = as_user_function(loss, 1)
        else:
            self.loss = as_loss(loss)
        self.v = wide = aligned_zeros((n_scores, self.width))
        self.coef = wide[:, :d]
        self.intercepts = self.intercept = np.zeros(n_scores)
        self.intercept_totals = self.intercept_total = np.zeros(n_scores)
        self.l1_due = np.zeros(n_scores)

    def keep_totals(self):
        """Start `coef_total`, the sum of the weights after each step from `average_from` on."""
        self.totals = wide = aligned_zeros((self.n_scores, self.width))
        self.coef_total = wide[:, : self.X.n_cols]

    def advance(self, rule, rates, double first_step, bint shuffled):
        """Run an epoch for each model whose rate is not zero.

        Returns three rows: each model's weighted sum of the losses that it met, how many of
        those were positive, and its penalty at the end.
        """
        self.rule = Rule(
            STEP_KINDS[rule.step], rule.l2, rule.l1, rule.offset, rule.power, rule.intercept_rate,
            rule.average_from if self.totals is not None else INFINITY,
        )
        if len(rates) != self.n_scores:
            raise ValueError(f"Expected {self.n_scores} rates.")
        self.rates, self.active, self.first_step = rates, rates.nonzero()[0], first_step
        self.results = results = np.zeros((3, self.n_scores))
        if rule.l1 and self.l1_paid is None:
            self.l1_paid = aligned_zeros((self.n_scores, self.width))
        if shuffled:
            with nogil:
                shuffle(&self.order[0], self.order.shape[0], &self.seed)

        # Models that share a task share each dense row, and a vector of losses. Sparse rows go to
        # one model at a time, whose weights then stay in cache.
        cdef intp n_active = self.active.shape[0], n_threads = max_threads()
        self.n_groups = n_active
        if not self.X.sparse:
            self.n_groups = min(n_active, ceil_div(n_active, n_threads * DOUBLE_LANES) * n_threads)
        cdef double work = self.order.shape[0] * (values_per_row(&self.X) + STEP_WORK) * n_active
        self.run(self.n_groups, work, self.width * sizeof(double))
        return results

    cdef void task(self, intp group, char* scratch) noexcept nogil:
        cdef Model models[DOUBLE_LANES]
        cdef Model* m
        cdef const double* scale = &self.scale[0] if self.scale is not None else NULL
        cdef intp first = group * self.active.shape[0] // self.n_groups, c, k
        cdef intp count = (group + 1) * self.active.shape[0] // self.n_groups - first
        memset(models, 0, sizeof(models))
        for c in range(count):
            m, k = &models[c], self.active[first + c]
            m.index, m.rate, m.v, m.factor = k, self.rates[k], &self.v[k, 0], 1
            m.intercept, m.intercept_total = self.intercepts[k], self.intercept_totals[k]
            m.l1_due = self.l1_due[k]
            if self.totals is not None:
                m.total = &self.totals[k, 0]
            if self.l1_paid is not None:
                m.l1_paid = &self.l1_paid[k, 0]
        self.train(models, count, scale, scratch)
        for c in range(count):
            m, k = &models[c], models[c].index
            _settle(m, self.width, m.factor, scale)
            self.intercepts[k], self.intercept_totals[k] = m.intercept, m.intercept_total
            self.l1_due[k] = m.l1_due
            self.results[0, k], self.results[1, k] = m.loss, m.errors
            self.results[2, k] = _penalty(self.rule, m.v, self.width, scale)

    cdef void train(
        self, Model* models, intp count, const double* scale, char* scratch
    ) noexcept nogil:
        cdef const double* shift = &self.shift[0] if self.shift is not None else NULL
        cdef Visitor visitor = Visitor(
            self.X, shift, scale, &self.order[0], self.order.shape[0], <double*>scratch
        )
        cdef const double* weights = &self.weights[0] if self.weights is not None else NULL
        cdef const double* targets = &self.targets[0] if self.targets is not None else NULL
        cdef const int* codes = &self.codes[0] if self.codes is not None else NULL
        cdef double[DOUBLE_LANES] decay, score, y, loss, slope
        cdef Rule rule = self.rule
        cdef Row row
        cdef Model* m
        cdef intp position, i, c, work = 0, first_class = self.n_scores == 1
        cdef intp overhead = USER_LOSS_WORK if self.user_loss.address else STEP_WORK
        cdef double t, weight, rate, step, norm = 0
        for c in range(DOUBLE_LANES):
            score[c] = y[c] = 0

        for position in range(visitor.count):
            i = upcoming(&visitor, position, DENSE_AHEAD)
            prefetch(<const char*>(codes + i) if codes else <const char*>(targets + i))
            if weights:
                prefetch(weights + i)
            t = self.first_step + position
            if position % DOUBLE_LANES == 0:
                _decay(t + rule.offset, rule.power, decay)
            i = visitor.order[position]
            weight = weights[i] if weights else 1
            visit(&visitor, position, &row)
            if rule.kind == CAPPED:
                norm = squared_norm(row) + rule.intercept_rate
            elif rule.kind >= PASSIVE_AGGRESSIVE_1:
                norm = squared_norm(row)

            for c in range(count):
                m = &models[c]
                score[c] = m.factor * dot(row, m.v) + m.intercept
                y[c] = 2 * (codes[i] == m.index + first_class) - 1 if codes else targets[i]
            self.evaluate(count, score, y, loss, slope)
            for c in range(count):
                m = &models[c]
                m.loss += weight * loss[c]
                m.errors += loss[c] > 0
                rate = m.rate * decay[position % DOUBLE_LANES]
                step = _step(rule.kind, rate, weight, loss[c], slope[c], y[c] - score[c], norm)
                self.update(m, &rule, row, rate, step, t, scale)

            work += (row.length + overhead) * count
            if work > POLL_WORK:
                work = 0
                if self.interrupted() or (self.user_loss.address and has_failed(&self.user_loss)):
                    return

    cdef inline inlined evaluate(
        self, intp count, const double* score, const double* y, double* loss, double* slope
    ) noexcept nogil:
        cdef Terms terms
        cdef intp c
        if self.user_loss.address:
            for c in range(count):
                loss[c] = call_loss(&self.user_loss, y[c], score[c], &slope[c])
            return
        if count == 1:  # loading a vector that was just stored in pieces stalls
            evaluate(self.loss, splat(score[0]), splat(y[0]), &terms)
        else:
            evaluate(self.loss, load(score), load(y), &terms)
        store(loss, terms.value)
        store(slope, terms.slope)

    cdef inline inlined update(
        self, Model* m, const Rule* rule, Row row, double rate, double step, double t,
        const double* scale,
    ) noexcept nogil:
        cdef double shrink = 1 - rate * rule.l2, factor
        if scale:
            m.l2_arrears += rate * rule.l2
            m.work_in_arrears += row.length + 1
            if m.work_in_arrears >= self.width:
                if m.l2_arrears * self.largest_scale * self.largest_scale > MAX_ARREARS:
                    _settle(m, self.width, 1, scale)
        else:
            if rule.kind == CLASSIC:
                m.intercept *= shrink
            elif shrink < 0:
                shrink = 0
            factor = m.factor * shrink
            if 1 / MAX_DRIFT < fabs(factor) < MAX_DRIFT:
                m.factor = factor
            else:
                _settle(m, self.width, factor, NULL)

        if step != 0:
            add_row(row, step / m.factor, m.v)
            m.intercept += step * rule.intercept_rate
            if m.factor_total != 0:
                add_row(row, -m.factor_total * step / m.factor, m.total)
        if rule.l1 != 0:
            m.l1_due += rate * rule.l1
            _pay_l1(m, row, scale)
        if t >= rule.average_from:
            m.factor_total += m.factor
            m.intercept_total += m.intercept


cdef inline inlined _decay(double t, double power, double* out) noexcept nogil:
    """t ** -power, and the same for the steps that follow, to fill a vector."""
    if power == 0:
        store(out, splat(1.0))
    elif power == 1:
        store(out, splat(1.0) / count_from(t))
    else:
        store(out, vexp(splat(-power) * vlog(count_from(t))))


def sum_user_loss(compiled, const double[:, ::1] scores, const double[:, ::1] y, weights):
    """The sum of a compiled loss over scores and targets of shape (n, k), weighted by row."""
    cdef UserFunction function = as_user_function(compiled, 1)
    cdef const double[::1] weight = weights
    cdef intp i, c, n = scores.shape[0], k = scores.shape[1]
    cdef double slope, total = 0
    if y.shape[0] != n or y.shape[1] != k or weight.shape[0] != n:
        raise ValueError(f"Expected {n} weights, and targets of shape {(n, k)}.")
    with nogil:
        for i in range(n):
            for c in range(k if weight[i] and not has_failed(&function) else 0):
                total += weight[i] * call_loss(&function, y[i, c], scores[i, c], &slope)
    return total
