"""Epochs of stochastic gradient descent, for one linear model or one for each class."""

import numpy as np

cimport cython
from libc.math cimport INFINITY, isfinite, pow
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from .losses cimport HINGE, SQUARED_ERROR, Loss, Terms, as_loss, evaluate, evaluate_one
from .matrix cimport Matrix, values_per_row
from .simd cimport DOUBLE_LANES, VECTOR_BYTES, ceil_div, inlined, intp, load, prefetch, store
from .steps cimport (
    CAPPED, CLASSIC, GRADIENT, PASSIVE_AGGRESSIVE_1, PASSIVE_AGGRESSIVE_2, RATES_AHEAD, Model, Rule,
    fill_decays, must_settle, settle, step_size, take_step,
)
from .threads cimport Job, carve
from .user cimport UserFunction, as_user_function, call_loss, has_failed
from .visits cimport (
    DENSE_AHEAD, POLL_WORK, SPACING, STEP_WORK, Row, Visitor, add_row, dot, padded, padded_width,
    score_then_add, shuffle, side, squared_norm, upcoming, visit, visitable,
)
from .weight_table cimport add_to_table, empty_table, fill_table, table_products

from .gram import aligned_zeros
from .threads import max_threads

cdef dict STEP_KINDS = {
    "gradient": GRADIENT, "capped": CAPPED, "classic": CLASSIC,
    "pa1": PASSIVE_AGGRESSIVE_1, "pa2": PASSIVE_AGGRESSIVE_2,
}

cdef intp USER_LOSS_WORK = 1000  # a guess, on the dear side, so that Ctrl-C is still heard
cdef intp SHORT_ROW = 16 * DOUBLE_LANES  # up to here, a step's latency outweighs its arithmetic
cdef intp FEW_MODELS = 4  # so few gain nothing by sharing short rows
cdef intp TABLE_USES = 4  # stored values for each column that repay copying the weights to a table
cdef double RATE_CUT = 5  # the adaptive schedule divides the rate by this,
cdef double MIN_RATE = 1e-6  # until it is down to this


cdef struct Learner:
    Model model
    int positive  # the class whose target is 1
    double rate  # zero once it is done
    double n_averaged
    double loss  # these two over the current epoch
    double errors
    double objective
    double best
    intp stalls
    intp n_epochs


@cython.final
cdef class Epochs(Job):
    """Models of the rows (X - shift) * scale, and how to train them.

    y holds float targets, or int32 class codes, which become -1 and 1: a single score stands
    for class 1, and several are set one against the rest. `picks` are the rows to learn from;
    without a seed they go in order. Weights come and go in the units of X, but sparse rows must
    be shifted and scaled already. Models are independent, so how they are shared out to threads
    changes nothing.
    """

    cdef readonly double next_step
    cdef object _arrays
    cdef Matrix X
    cdef const double* targets
    cdef const int* codes
    cdef const double* weights
    cdef const double* shift
    cdef const intp[::1] picks
    cdef bint shuffled, adaptive, judges_objective, overlaps, tabulates
    cdef uint64_t seed
    cdef Rule rule
    cdef Loss loss
    cdef UserFunction user_loss
    cdef double tol
    cdef intp patience
    cdef Learner* learners
    cdef intp* active
    cdef intp n_scores, n_active, n_groups, n_epochs
    cdef double[:, :, ::1] curves

    def __init__(self, X, y, weights, picks, scaling, loss, rule, stopping, start, seed):
        self.X, self._arrays = visitable(X), [X]
        self._read_targets(y, weights, picks)
        self.shuffled, self.seed = seed is not None, (seed or 0) % 2**64
        if hasattr(loss, "address"):
            self.user_loss = as_user_function(loss, 1)
        else:
            self.loss = as_loss(loss)
        self.shift = self._kept(padded(&self.X, scaling.shift))
        self.rule = Rule(
            STEP_KINDS[rule.step], rule.l2, rule.l1, rule.offset, rule.power, rule.intercept_rate,
            rule.average_from, self._kept(padded(&self.X, scaling.scale)), 0, padded_width(&self.X),
        )
        for j in range(self.X.n_cols if self.rule.scale else 0):
            self.rule.largest_scale = max(self.rule.largest_scale, self.rule.scale[j])
        self.tol = -INFINITY if stopping.tol is None else stopping.tol
        self.patience, self.adaptive = stopping.patience, stopping.adaptive
        self.judges_objective = stopping.held_out_error is None
        self._start(start, rule.rate)
        self.overlaps = self.n_scores <= FEW_MODELS and self.X.n_cols <= SHORT_ROW and not rule.l1
        first_cut = rule.rate * rule.l2 * pow(self.next_step + rule.offset, -rule.power)
        self.tabulates = (
            self.X.sparse and self.n_scores > FEW_MODELS and not rule.l1 and first_cut < 0.5
            and len(picks) * values_per_row(&self.X) >= TABLE_USES * self.X.n_cols
        )

    cdef double* _kept(self, array) except? NULL:
        """The values of a flat float64 array, which then lives as long as this job."""
        if array is None:
            return NULL
        cdef const double[::1] values = array
        self._arrays.append(array)
        return <double*>&values[0]

    cdef int _read_targets(self, y, weights, picks) except -1:
        cdef const int[::1] codes
        cdef intp position, n = self.X.n_rows
        self.picks = picks
        if len(y) != n or (weights is not None and len(weights) != n) or not len(picks):
            raise ValueError(f"Expected targets and weights for {n} rows, and some to learn from.")
        self.weights = self._kept(weights)
        if y.dtype.kind == "i":
            codes = y
            self.codes = &codes[0]
            self._arrays.append(y)
        else:
            self.targets = self._kept(y)
        for position in range(self.picks.shape[0]):
            if not 0 <= self.picks[position] < n:
                raise IndexError(f"Rows must lie in [0, {n}).")
        return 0

    cdef int _start(self, start, double rate) except -1:
        cdef const double[::1] intercept = start.intercept, counts
        cdef intp c, k = intercept.shape[0], width = self.rule.width
        cdef bint averaged = self.rule.average_from < INFINITY
        cdef intp stride = width * (1 + averaged + (self.rule.l1 != 0)) + SPACING * (k > 1)
        cdef intp tail = ceil_div(k * (sizeof(Learner) + sizeof(intp)), sizeof(double))
        cdef double* vectors = self._kept(aligned_zeros((k * stride + tail,)))
        self.n_scores, self.next_step = k, start.next_step
        self.learners = <Learner*>(vectors + k * stride)
        self.active = <intp*>(self.learners + k)
        for c in range(k):
            learner = &self.learners[c]
            learner.positive, learner.rate, learner.best = c + (k == 1), rate, INFINITY
            learner.model.v, learner.model.factor = vectors + c * stride, 1
            learner.model.intercept = intercept[c]
            if averaged:
                learner.model.total = learner.model.v + width
            if self.rule.l1 != 0:
                learner.model.l1_paid = learner.model.v + (1 + averaged) * width
        if start.coef is not None:
            coef = self._checked(start.coef)
            for c in range(k):
                m = &self.learners[c].model
                m.intercept += self._read_weights(&coef[c, 0], 1, m.v)
        if averaged and start.average is not None:
            coef = self._checked(start.average[0])
            intercept, counts = start.average[1:]
            if intercept.shape[0] != k or counts.shape[0] != k:
                raise ValueError(f"Expected averages for {k} scores.")
            for c in range(k):
                m, self.learners[c].n_averaged = &self.learners[c].model, counts[c]
                moved = self._read_weights(&coef[c, 0], counts[c], m.total)
                m.intercept_total = counts[c] * (intercept[c] + moved)
        return 0

    cdef const double[:, ::1] _checked(self, const double[:, ::1] coef):
        if coef.shape[0] != self.n_scores or coef.shape[1] != self.X.n_cols:
            raise ValueError(f"Expected weights of shape {(self.n_scores, self.X.n_cols)}.")
        return coef

    cdef double _read_weights(self, const double* coef, double factor, double* v) noexcept nogil:
        """v = factor * coef, for the scaled columns. Returns what the shift adds to a score."""
        cdef const double* scale = self.rule.scale
        cdef intp j
        for j in range(self.X.n_cols):
            v[j] = factor * coef[j] / scale[j] if scale else factor * coef[j]
        return self._moved(coef)

    cdef double _moved(self, const double* coef) noexcept nogil:
        cdef double total = 0
        cdef intp j
        for j in range(self.X.n_cols if self.shift else 0):
            total += coef[j] * self.shift[j]
        return total

    def weights_now(self, bint averaged):
        """New arrays of coef, intercept, and how many steps each score's average has taken in.

        A score whose average has not begun gives its latest weights in any case.
        """
        cdef intp c, j, k = self.n_scores, d = self.X.n_cols
        cdef const double* scale = self.rule.scale
        cdef double[:, ::1] coef, rest
        coef = all_coef = np.empty((k, d))
        rest = all_rest = np.empty((2, k))
        for c in range(k):
            m, rest[1, c] = &self.learners[c].model, self.learners[c].n_averaged
            v, intercept, factor, out = m.v, m.intercept, 1.0, &coef[c, 0]
            if averaged and rest[1, c]:
                v, intercept, factor = m.total, m.intercept_total, 1 / rest[1, c]
            for j in range(d):
                out[j] = factor * v[j] * scale[j] if scale else factor * v[j]
            rest[0, c] = factor * intercept - self._moved(out)
        return all_coef, all_rest[0], all_rest[1]

    @property
    def is_done(self):
        cdef intp c
        for c in range(self.n_scores):
            if self.learners[c].rate:
                return False
        return True

    def judge(self, const double[::1] errors):
        """After an epoch, tell each model's error on held-out rows."""
        cdef intp c
        for c in range(min(self.n_scores, errors.shape[0])):
            self._judge(&self.learners[c], errors[c])

    cdef void _judge(self, Learner* learner, double error) noexcept nogil:
        learner.stalls = learner.stalls + 1 if error > learner.best - self.tol else 0
        learner.best = min(learner.best, error)
        if learner.stalls >= self.patience:
            learner.stalls = 0
            learner.rate /= RATE_CUT if self.adaptive and learner.rate > MIN_RATE else INFINITY

    def advance(self, intp n_epochs):
        """Run up to this many epochs, for each model until it is done or its objective overflows.

        Returns two lists with a sum over the models for each epoch. The first is of objectives:
        the mean of the weighted losses met, plus the penalty at the end. The second counts the
        losses that were positive.
        """
        cdef intp c, epoch, n_run = 0, n_threads = max_threads(), n = self.picks.shape[0]
        cdef double objective, errors
        self.n_active, self.n_epochs = 0, n_epochs
        for c in range(self.n_scores):
            self.active[self.n_active], self.learners[c].n_epochs = c, 0
            self.n_active += self.learners[c].rate != 0
        self.curves = np.empty((self.n_scores, n_epochs, 2))

        # Models that share a task share each row, and a vector of losses. Without a table, sparse
        # rows go to one model at a time, whose weights then stay in cache.
        self.n_groups = self.n_active
        if self.tabulates or not (self.X.sparse or self.overlaps):
            self.n_groups = ceil_div(self.n_active, n_threads * DOUBLE_LANES) * n_threads
            self.n_groups = min(self.n_active, self.n_groups)
        cdef double work = n * (values_per_row(&self.X) + STEP_WORK) + self.rule.width
        self.run(
            self.n_groups, work * self.n_active * min(n_epochs, self.patience + 1),
            ((2 + DOUBLE_LANES * self.tabulates) * self.rule.width + n) * sizeof(double) + 192,
        )

        for c in range(self.n_scores):
            n_run = max(n_run, self.learners[c].n_epochs)
        self.next_step += n_run * n
        objectives, counts = [], []
        for epoch in range(n_run):
            objective = errors = 0
            for c in range(self.n_scores):
                going = epoch < self.learners[c].n_epochs
                objective += self.curves[c, epoch, 0] if going else self.learners[c].objective
                errors += self.curves[c, epoch, 1] if going else 0
            objectives.append(objective)
            counts.append(<intp>errors)
        return objectives, counts

    cdef void task(self, intp group, char* scratch) noexcept nogil:
        cdef Learner team[DOUBLE_LANES]  # copies, because threads would share cache lines
        cdef intp epoch, c, n = self.picks.shape[0], kept
        cdef intp* members = self.active + group * self.n_active // self.n_groups
        cdef intp count = self.active + (group + 1) * self.n_active // self.n_groups - members
        cdef intp* order = <intp*>carve(&scratch, n * sizeof(intp))
        cdef intp table_bytes = self.tabulates * VECTOR_BYTES * self.rule.width
        cdef double* table = <double*>carve(&scratch, table_bytes)
        cdef Visitor visitor = Visitor(self.X, NULL, NULL, &self.picks[0], n, <double*>scratch)
        cdef Rule rule = self.rule
        cdef double t
        cdef uint64_t seed
        if not self.X.sparse:
            visitor.shift, visitor.scale = self.shift, rule.scale
        for c in range(count):
            team[c] = self.learners[members[c]]

        for epoch in range(self.n_epochs):
            t = self.next_step + epoch * n
            if self.shuffled:
                visitor.order, seed = order, self.seed + (<uint64_t>t << 32) + <uint64_t>t
                memcpy(order, &self.picks[0], n * sizeof(intp))
                shuffle(order, n, &seed)
            if rule.kind == CLASSIC:
                rule.l2 = self.rule.l2 / ((t - 1) / n + 1)
            if self.tabulates:
                _sweep(self, team, count, visitor, &rule, self.loss, t, False, table)
            elif count > 1:
                _sweep(self, team, count, visitor, &rule, self.loss, t, False, NULL)
            else:
                self.sweep_alone(team, visitor, rule, t)
            kept = 0
            for c in range(count):
                self.end_epoch(&team[c], &rule, t + n)
                self.curves[members[c], epoch, 0] = team[c].objective
                self.curves[members[c], epoch, 1] = team[c].errors
                self.learners[members[c]] = team[c]
                team[kept], members[kept] = team[c], members[c]
                kept += team[kept].rate != 0
            count = kept
            if count == 0 or self.must_stop():
                return

    cdef bint must_stop(self) noexcept nogil:
        return self.interrupted() or (self.user_loss.address and has_failed(&self.user_loss))

    cdef void end_epoch(self, Learner* learner, const Rule* rule, double next_step) noexcept nogil:
        cdef intp n = self.picks.shape[0]
        cdef double b = learner.model.intercept
        learner.objective = learner.loss / n + settle(&learner.model, rule)
        learner.objective += rule.l2 / 2 * b * b if rule.kind == CLASSIC else b - b
        learner.n_averaged += max(0.0, min(<double>n, next_step - rule.average_from))
        learner.n_epochs += 1
        if not isfinite(learner.objective):
            learner.rate = 0
        elif self.judges_objective and self.tol > -INFINITY:
            self._judge(learner, learner.objective)

    cdef void sweep_alone(
        self, Learner* learner, Visitor visitor, Rule rule, double t
    ) noexcept nogil:
        """`_sweep`, compiled for a model that lives in registers."""
        cdef Learner local = learner[0]
        cdef Loss loss = self.loss
        # The compiler drops the branches that these tests rule out.
        if not self.overlaps or rule.l1 != 0 or visitor.X.sparse or self.user_loss.address:
            _sweep(self, &local, 1, visitor, &rule, loss, t, False, NULL)
        elif rule.kind == GRADIENT and loss.kind == HINGE:
            _sweep(self, &local, 1, visitor, &rule, loss, t, True, NULL)
        elif rule.kind == CAPPED and loss.kind == SQUARED_ERROR:
            _sweep(self, &local, 1, visitor, &rule, loss, t, True, NULL)
        else:
            _sweep(self, &local, 1, visitor, &rule, loss, t, True, NULL)
        learner[0] = local


cdef inline inlined _sweep(
    Epochs job, Learner* team, intp count, Visitor visitor, const Rule* rule, Loss function,
    double first_step, bint overlap, double* table,
) noexcept nogil:
    """Visit every row once.

    With `overlap`, a row is added to the weights only after the next has been scored, and
    that score is corrected. A step then need not wait for the whole of the last one.
    With a `table`, the weights lie there for the time of the sweep.
    """
    cdef const double* weights = job.weights
    cdef const double* targets = job.targets
    cdef const int* codes = job.codes
    cdef double[RATES_AHEAD] decay
    cdef double[DOUBLE_LANES] score, y, loss, slope, owed
    cdef Row row, last
    cdef Learner* learner
    cdef intp position, i, c, work = 0
    cdef intp overhead = USER_LOSS_WORK if job.user_loss.address else STEP_WORK
    cdef double* vectors[DOUBLE_LANES]
    cdef double* debt
    cdef double* buffers = visitor.buffer
    cdef double t, weight, rate, step, derivative, product, cross, norm = 0
    if overlap:
        visit(&visitor, 0, &last)
    for c in range(DOUBLE_LANES):
        score[c] = y[c] = owed[c] = 0
    for c in range(count):
        team[c].loss = team[c].errors = 0
        vectors[c] = team[c].model.v
    if table:
        fill_table(table, vectors, count, rule.width)

    for position in range(visitor.count):
        i = upcoming(&visitor, position, DENSE_AHEAD)
        prefetch(<const char*>(codes + i) if codes else <const char*>(targets + i))
        if weights:
            prefetch(weights + i)
        t = first_step + position
        if position % RATES_AHEAD == 0:
            fill_decays(t + rule.offset, rule.power, decay)
        i = visitor.order[position]
        weight = weights[i] if weights else 1
        if overlap:
            visitor.buffer = buffers + position % 2 * rule.width
        visit(&visitor, position, &row)
        if overlap:
            score_then_add(row, last, owed[0], team.model.v, &product, &cross, &norm)
            score[0] = team.model.factor * product + team.model.intercept
            score[0] += team.model.factor * cross * owed[0]
            last = row
        else:
            if rule.kind == CAPPED or rule.kind >= PASSIVE_AGGRESSIVE_1:
                norm = squared_norm(row)
            if table:
                table_products(row, table, score)
            for c in range(count):
                product = score[c] if table else dot(row, team[c].model.v)
                score[c] = team[c].model.factor * product + team[c].model.intercept
        if rule.kind == CAPPED:
            norm += rule.intercept_rate
        for c in range(count):
            y[c] = side(codes[i] == team[c].positive) if codes else targets[i]
        if not overlap and job.user_loss.address:
            for c in range(count):
                loss[c] = call_loss(&job.user_loss, y[c], score[c], &derivative)
                slope[c] = derivative
        else:
            _evaluate(function, count, score, y, loss, slope)
        for c in range(count):
            learner = &team[c]
            learner.loss += weight * loss[c]
            learner.errors += loss[c] > 0
            rate = learner.rate * decay[position % RATES_AHEAD]
            step = step_size(rule.kind, rate, weight, loss[c], slope[c], y[c] - score[c], norm)
            debt = &owed[c] if overlap or table != NULL else <double*>NULL
            take_step(&learner.model, rule, row, rate, step, t, debt, table == NULL)
        if table:
            add_to_table(row, owed, table)
            _settle_table(table, team, vectors, count, rule)

        work += (row.length + overhead) * count
        if work > POLL_WORK:
            work = 0
            if job.must_stop():
                return
    if overlap:
        add_row(last, owed[0], team.model.v)
    if table:
        empty_table(table, vectors, count, rule.width)


cdef inline inlined _settle_table(
    double* table, Learner* team, double** vectors, intp count, const Rule* rule
) noexcept nogil:
    """Settle the models that are due."""
    cdef intp c, n_due = 0
    for c in range(count):
        if must_settle(&team[c].model, rule):
            if n_due == 0:
                empty_table(table, vectors, count, rule.width)
            settle(&team[c].model, rule)
            n_due += 1
    if n_due:
        fill_table(table, vectors, count, rule.width)


cdef inline inlined _evaluate(
    Loss function, intp count, const double* score, const double* y, double* loss, double* slope
) noexcept nogil:
    cdef Terms terms
    if count == 1:
        evaluate_one(function, score[0], y[0], loss, slope)
    else:
        evaluate(function, load(score), load(y), &terms)
        store(loss, terms.value)
        store(slope, terms.slope)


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
