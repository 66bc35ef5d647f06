"""A fitted SVM's decision values, Σ coef · k(support vector, x) + intercept, and their votes."""

import numpy as np

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t
from libc.string cimport memset

from .matrix cimport Matrix, as_matrix, load_panel
from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, ceil_div, intp, keep_first, load, real, round_up, splat, store,
    vabs, vmin, where_less,
)
from .svm_kernel cimport (
    BLOCK_BYTES, LINEAR_ERROR, PADDING, PANEL, PRECOMPUTED, RBF, UNDERFLOW, Kernel, Panel,
    unit_roundoff,
)
from .threads cimport Job, carve
from .tiles cimport multiply

from .checks import require_finite

cdef enum Output:
    PAIRS
    SCORES
    WINNER

cdef dict OUTPUTS = {"pairs": PAIRS, "scores": SCORES, "winner": WINNER}

cdef enum:
    FEW_ROWS = 4  # up to here, it is the support vectors that fill the lanes
    PAIR_VALUES = 1 << 19  # held by each thread, where panels of PADDING rows allow

# Magnitudes below this might underflow in float32, so error bounds treat them as this large.
cdef double SMALLEST_MAGNITUDE = 1e-9
cdef double SMALL_ERROR = 0.02  # decision values are of order 1, so few rows are then in doubt


cdef class Expansion:
    """Support vectors packed into panels, with the coefficients of a ``Machine``.

    For a precomputed kernel, `vectors` holds their column numbers.
    """

    cdef Kernel kernel
    cdef object vectors, memory
    cdef Matrix V
    cdef Panel* panels
    cdef intp n_vectors, n_classes, n_pairs
    cdef bint single
    cdef intp[::1] starts
    cdef Matrix coef
    cdef object coef_array
    cdef const double[::1] intercept
    cdef double[::1] errors  # of each pair's value, for a row of magnitude 1
    # An RBF value's error is relative, so each row can have a tighter bound from its own values.
    cdef bint relative

    def __init__(self, Kernel kernel, vectors, machine, bint single=False):
        machine.check(vectors.shape[0])
        coef, intercept, counts = machine
        self.kernel, self.single, self.n_vectors = kernel, single, vectors.shape[0]
        self.n_classes, self.n_pairs = machine.n_classes, len(intercept)
        self.starts = np.cumsum([0, *counts, 0], dtype=np.intp)
        with np.errstate(over="ignore"):
            self.coef_array = np.array(coef, np.float32 if single else np.float64, order="C")
        self.coef, self.intercept = as_matrix(self.coef_array), np.array(intercept, np.float64)
        self.pack(vectors)
        if single:
            self.bound_errors(coef)

    cdef int pack(self, vectors) except -1:
        cdef const intp[::1] columns
        cdef const intp* picks = NULL
        if self.kernel.kind == PRECOMPUTED:
            columns = vectors = np.array(vectors, np.intp)
            if ((vectors < 0) | (vectors >= self.kernel.n_features)).any():
                raise ValueError("The support indices lie outside the kernel matrix.")
            picks = &columns[0] if self.n_vectors else NULL
        else:
            self.vectors, self.V = vectors, as_matrix(vectors)
            if self.V.n_cols != self.kernel.n_features or self.kernel.sparse > self.V.sparse:
                raise ValueError("The kernel was prepared for other rows.")
        cdef intp i, n_panels = ceil_div(self.n_vectors, PANEL)
        cdef intp panel_bytes = self.kernel.panel_bytes(self.n_vectors) // (1 + self.single)
        cdef char[::1] memory = np.empty(n_panels * (sizeof(Panel) + panel_bytes) + 128, np.int8)
        cdef char* free = <char*>round_up(<intp>&memory[0], 64)
        self.memory, self.panels = memory, <Panel*>carve(&free, n_panels * sizeof(Panel))
        for i in range(n_panels):
            self.panels[i].values = carve(&free, panel_bytes)
            self.kernel.pack(
                &self.panels[i], &self.V, picks, i * PANEL, min(self.n_vectors - i * PANEL, PANEL),
                self.single,
            )
        return 0

    cdef int bound_errors(self, coef) except -1:
        cdef const double[:, ::1] values = np.ascontiguousarray(coef, np.float64)
        cdef intp label, k, line
        cdef double error, unit = unit_roundoff(True) * self.kernel.rounding
        self.errors = np.zeros(self.n_pairs)
        for label in range(self.n_classes):
            for k in range(self.starts[label], self.starts[label + 1]):
                error = self.kernel.magnitude(&self.panels[k // PANEL], k % PANEL)
                error = unit * (error + SMALLEST_MAGNITUDE)
                for line in range(self.n_classes - 1):
                    self.errors[_pair_of(label, line, self.n_classes)] += error * (
                        abs(values[line, k]) + SMALLEST_MAGNITUDE
                    )
        self.relative = self.kernel.kind == RBF and np.median(self.errors) > SMALL_ERROR
        for part in np.split(coef, self.starts[1:], axis=1) if self.relative else ():
            # The size of a sum must be the sum of its terms' sizes, as it is after a fit.
            self.relative &= not ((part > 0).any(axis=1) & (part < 0).any(axis=1)).any()
        return 0

    def decide(self, X, str output):
        """One of the outputs of `tally`. A float32 expansion gives -1 for an unsure winner."""
        cdef _Decision job = _Decision.__new__(_Decision)
        job.model, job.X = self, as_matrix(X)
        if job.X.n_cols != self.kernel.n_features or self.kernel.sparse > job.X.sparse:
            raise ValueError(f"The model's support vectors do not suit X, of shape {X.shape}.")
        cdef intp n_bytes = 2 * BLOCK_BYTES + self.kernel.table_bytes(&job.X)
        n_bytes += self.kernel.panel_bytes(job.X.n_rows)
        work = self.n_vectors * (self.kernel.cost + self.n_classes) / 8
        result = job.launch(self.n_classes, OUTPUTS[output], work, n_bytes)
        if job.non_finite:
            require_finite(X)
            raise ValueError("X is too large for this kernel: the decision function overflows.")
        return result


cdef inline intp _pair_of(intp label, intp line, intp n_classes) noexcept nogil:
    """The pair that a line of the coefficients belongs to, among a class's support vectors."""
    cdef intp first = min(label, line), second = label if line < label else line + 1
    return first * (2 * n_classes - first - 3) // 2 + second - 1


cdef class _Decision(Job):
    """Each task takes one panel of X, and each lane one row. Without a model, X holds pairs."""

    cdef Expansion model
    cdef Matrix X
    cdef Output output
    cdef intp n_classes, n_pairs, height
    cdef char* out
    cdef bint non_finite

    cdef object launch(self, intp n_classes, Output output, double work, intp scratch_bytes):
        cdef intp n = self.X.n_rows
        cdef int64_t[::1] winners
        self.n_classes, self.n_pairs = n_classes, n_classes * (n_classes - 1) // 2
        self.output = output
        self.height = min(PANEL, round_up(min(n, PAIR_VALUES // self.n_pairs + 1), PADDING))
        if output == WINNER:
            winners = result = np.empty(n, np.int64)
            self.out = <char*>&winners[0]
        else:
            result = np.empty((n, self.n_pairs if output == PAIRS else n_classes))
            self.out = <char*>as_matrix(result).data
        scratch_bytes += 8 * self.height * (self.n_pairs + 2 * n_classes)
        if self.model is not None and self.model.relative:
            scratch_bytes += 8 * self.height * self.n_pairs
        self.run(ceil_div(n, max(self.height, 1)), n * (work + self.n_pairs), scratch_bytes)
        return result

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, pair, height = self.height, start = index * height
        cdef intp count = min(height, self.X.n_rows - start)
        cdef bint relative = self.model is not None and self.model.relative
        # Where errors are relative, their bounds follow the values.
        cdef double* pairs = <double*>carve(&scratch, 8 * height * self.n_pairs * (1 + relative))
        cdef double* totals = <double*>carve(&scratch, 16 * height * self.n_classes)
        cdef double* out
        cdef double magnitudes[PANEL]
        cdef bint screening = self.model is not None and self.model.single
        if self.model is None:
            load_panel(&self.X, NULL, start, count, NULL, NULL, pairs, height)
        elif screening:
            _expand(self, start, count, pairs, <float*>totals, magnitudes, scratch)
        else:
            _expand(self, start, count, pairs, totals, <double*>NULL, scratch)
        if not screening and not _all_finite(pairs, self.n_pairs, height, count):
            self.non_finite = True

        if self.output == PAIRS:
            for i in range(count):
                out = <double*>self.out + (start + i) * self.n_pairs
                for pair in range(self.n_pairs):
                    out[pair] = pairs[pair * height + i]
            return
        for i from 0 <= i < count by DOUBLE_LANES:
            self.vote(pairs + i, &magnitudes[i] if screening else <double*>NULL, totals)
            self.write_votes(totals, start + i, min(count - i, DOUBLE_LANES), screening)

    cdef void vote(self, const double* pairs, const double* magnitudes, double* out) noexcept nogil:
        """For one vector of rows, each class's votes, and then the sum of its decision values.

        With `magnitudes`: the votes that it is sure of, and then those it is sure not to get.
        """
        cdef intp a, b, pair = 0, k = self.n_classes
        cdef double* second = out + k * DOUBLE_LANES
        cdef Vec[double] value, error, own, won, lost, zero = splat(0.0), one = splat(1.0)
        memset(out, 0, 2 * k * sizeof(Vec[double]))
        for a in range(k):
            for b in range(a + 1, k):
                value = load(pairs + pair * self.height)
                if k == 2:  # the sign of a binary model's values is reversed
                    value = -value
                if magnitudes:
                    error = load(magnitudes) * splat(self.model.errors[pair])
                    if self.model.relative:
                        own = load(pairs + (self.n_pairs + pair) * self.height)
                        error = vmin(own + splat(UNDERFLOW) * error, error)
                    error = error + (value - value)
                    won = where_less(error, value, one, zero)
                    lost = where_less(error, -value, one, zero)
                    _add(second, a, lost)
                    _add(second, b, won)
                else:
                    lost = where_less(value, zero, one, zero)
                    won = one - lost
                    _add(second, a, value)
                    _add(second, b, -value)
                _add(out, a, won)
                _add(out, b, lost)
                pair += 1

    cdef void write_votes(self, double* votes, intp row, intp count, bint screening) noexcept nogil:
        cdef intp i, c, k = self.n_classes
        cdef const double* second = votes + k * DOUBLE_LANES
        cdef Vec[double] value, most = load(votes), winner = splat(0.0)
        cdef double winners[DOUBLE_LANES]
        if self.output == SCORES:  # the sums, squeezed into (-1/3, 1/3), break ties between votes
            for c in range(k):
                value = load(second + c * DOUBLE_LANES)
                _add(votes, c, value / (splat(3.0) * (vabs(value) + splat(1.0))))
                for i in range(count):
                    (<double*>self.out)[(row + i) * k + c] = votes[c * DOUBLE_LANES + i]
            return
        for c in range(1, k):
            value = load(votes + c * DOUBLE_LANES)
            winner = where_less(most, value, splat(<double>c), winner)
            most = where_less(most, value, value, most)
        store(&winners[0], winner)
        for i in range(count):
            (<int64_t*>self.out)[row + i] = <int64_t>winners[i]
            if screening and not _is_sure(votes + i, second + i, k, <intp>winners[i]):
                (<int64_t*>self.out)[row + i] = -1


cdef inline void _add(double* totals, intp label, Vec[double] value) noexcept nogil:
    store(totals + label * DOUBLE_LANES, load(totals + label * DOUBLE_LANES) + value)


cdef bint _is_sure(const double* won, const double* lost, intp k, intp winner) noexcept nogil:
    cdef intp c
    for c in range(k):
        if c != winner and k - 1 - lost[c * DOUBLE_LANES] >= won[winner * DOUBLE_LANES]:
            return False
    return True


cdef bint _all_finite(const double* pairs, intp n_pairs, intp height, intp count) noexcept nogil:
    cdef Vec[double] value, poison = splat(0.0)
    cdef intp i, pair
    for pair in range(n_pairs):
        for i from 0 <= i < count by DOUBLE_LANES:
            value = keep_first(load(pairs + pair * height + i), min(count - i, DOUBLE_LANES))
            poison = poison | (value - value)
    return not any_nan(poison)


cdef void _expand(
    _Decision job, intp start, intp count, double* pairs, real* sums, double* magnitudes,
    char* scratch,
) noexcept nogil:
    """pairs[pair * height + i], for these rows. `sums` has room for a class's lines."""
    cdef intp i, k, line, first, stop, label = 0, height = job.height
    cdef intp n_lines = job.n_classes - 1, n_vectors = job.model.n_vectors
    cdef const real* coef = <const real*>job.model.coef.data
    cdef real* block = <real*>carve(&scratch, 2 * BLOCK_BYTES)
    cdef double* total
    cdef double shares[PANEL]
    cdef bint relative = job.model.relative
    cdef Panel rows
    rows.values = carve(&scratch, job.model.kernel.panel_bytes(job.X.n_rows))
    if not job.model.kernel.pack(&rows, &job.X, NULL, start, count, real is float):
        job.non_finite = True
        count = rows.count = 0
    job.model.kernel.tabulate(&rows, scratch)
    for k in range(job.n_pairs):
        for i in range(height):
            pairs[k * height + i] = job.model.intercept[k]
    memset(pairs + job.n_pairs * height, 0, relative * job.n_pairs * height * sizeof(double))
    if magnitudes:
        memset(magnitudes, 0, PANEL * sizeof(double))
        for i in range(count):
            magnitudes[i] = job.model.kernel.magnitude(&rows, i) + SMALLEST_MAGNITUDE

    for first from 0 <= first < n_vectors by PANEL:
        if not count or (first % (16 * PANEL) == 0 and job.interrupted()):
            return
        _evaluate(job, &job.model.panels[first // PANEL], &rows, block)
        if relative:
            _relative_errors(job.model.kernel, &job.model.panels[first // PANEL], &rows, shares)
        k = first
        while k < min(first + PANEL, n_vectors):
            while job.model.starts[label + 1] <= k:
                label += 1
            stop = min(first + PANEL, job.model.starts[label + 1])
            multiply(
                sums, height, coef + k, n_vectors, 1, block + (k - first) * PANEL, PANEL,
                n_lines, count, stop - k, False,
            )
            for line in range(n_lines):
                total = pairs + _pair_of(label, line, job.n_classes) * height
                for i in range(count):
                    total[i] += sums[line * height + i]
                total += job.n_pairs * height
                for i in range(count * relative):
                    total[i] += shares[i] * fabs(sums[line * height + i])
            k = stop


cdef void _relative_errors(
    Kernel kernel, const Panel* vectors, const Panel* rows, double* out
) noexcept nogil:
    """For each row, of its float32 RBF values against these vectors, and of their sum."""
    cdef double error, in_product = kernel.depth + 4
    cdef intp i
    for i in range(rows.count):
        error = in_product * (vectors.largest_square + (<const float*>rows.squares)[i])
        error = unit_roundoff(True) * (error + kernel.rounding - in_product)
        out[i] = (1 + LINEAR_ERROR) * error if error < LINEAR_ERROR else INFINITY


cdef void _evaluate(_Decision job, const Panel* vectors, Panel* rows, real* block) noexcept nogil:
    """block[vector * PANEL + row]. The second half of `block` is work space."""
    cdef real* other_way = block + PANEL * PANEL
    cdef intp i, j
    cdef bint few = rows.count <= FEW_ROWS and job.model.kernel.has_formula
    if job.model.kernel.kind != PRECOMPUTED and (job.model.kernel.sparse or not few):
        job.model.kernel.evaluate(vectors, rows, <char*>block)
        return
    job.model.kernel.evaluate(rows, vectors, <char*>other_way)
    for j in range(vectors.count):
        memset(block + j * PANEL + rows.stride - PADDING, 0, PADDING * sizeof(real))
        for i in range(rows.count):
            block[j * PANEL + i] = other_way[i * PANEL + j]


def tally(pairs, intp n_classes, str output):
    """Read decision values of shape (n, n_pairs) as one of these outputs.

    "pairs": themselves. "scores", (n, n_classes): votes, and a fraction that breaks ties.
    "winner", (n,): the first class with most votes. A pair votes for its first class unless its
    value is negative; with two classes, unless it is positive.
    """
    cdef _Decision job = _Decision.__new__(_Decision)
    job.X = as_matrix(pairs)
    if n_classes < 2 or job.X.n_cols != n_classes * (n_classes - 1) // 2:
        raise ValueError(f"{n_classes} classes do not make {job.X.n_cols} pairs.")
    return job.launch(n_classes, OUTPUTS[output], 0, 0)
