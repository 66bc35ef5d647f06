"""A linear model's scores, loss and derivatives, in one read of X.

`theta` has shape (n_features + 1, k). Its last row multiplies a constant column. Rows go
through in chunks, whose per-row values lie as [score, row], so that a lane holds a row.
"""

import numpy as np

from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from .dense_scores cimport Strip, add_dense_sums, dense_scores
from .gram_queues cimport QUEUE, Queue, Source, enqueue, flush
from .losses cimport SOFTMAX, Loss, Terms, as_loss, evaluate
from .matrix cimport Matrix, as_matrix, as_values, load_rows, stored_value, values_per_row
from .simd cimport (
    DOUBLE_LANES, Vec, any_nan, intp, lane_sum, lanes_less, load, muladd, round_up, splat, store,
    vmax, vmin, where_equal, where_less,
)
from .softmax cimport softmax_terms
from .sparse_scores cimport Row, scatter, sparse_scores
from .threads cimport Job, carve, count_parts, part_start
from .vectors cimport add_multiple

from .checks import require_finite
from .threads import max_threads

cdef object empty = np.empty, zeros = np.zeros

cpdef enum Order:
    VALUE
    GRADIENT
    DIAGONAL  # the curvature-weighted sums of each column and of its square
    BLOCKS  # for each score, the Gram matrix weighted by its curvature
    PAIRS  # for softmax classes b < a, the Gram matrix weighted by p[a] * p[b]

cdef enum:
    PAD = 8  # doubles in a cache line; a whole number of vectors
    CHUNK_VALUES = 2048  # a chunk of dense rows stays in L1
    PREFETCH_VALUES = 1 << 15  # two chunks no larger than this fit in L2
    # So many Gram matrices, with so many values in all, are shared out to threads in place of
    # the rows. Each thread then scores every row, but no matrix is held twice.
    SHARED_GRAMS = 8
    SHARED_VALUES = 1 << 20


cdef struct Chunk:
    intp first  # row of the task
    intp start
    intp count
    double* targets
    double* weights
    double* scores  # softmax leaves its probabilities here
    double* slopes  # like the curvatures that follow them, times the rows' weights
    double* rows  # copies of dense rows, or the factors to `scatter` a sparse row by
    Strip strip
    const double* doubles  # the dense rows, in place or copied; NULL if `floats` has them
    const float* floats
    Queue* queues  # one for each Gram matrix; the `gram` of another task's is NULL


cdef inline Row _row(const Matrix* X, intp i) noexcept nogil:
    cdef intp first = X.indptr[i]
    return Row(X.indices + first, X.indptr[i + 1] - first, X.indptr[X.n_rows] - 1 - first)


cdef class _LossPass(Job):
    cdef Matrix X, Y
    cdef Loss loss
    cdef Order order
    cdef const int* codes  # NULL for float targets
    cdef const double* weight
    cdef const double[::1] class_weight
    cdef const double* shift
    cdef const double* theta  # dense X: (k, stride); sparse X: (n_features + 1, k)
    cdef const double* leverage  # laid out like theta; NULL keeps every row
    cdef double[:, ::1] row_terms
    cdef double constant, least_share
    cdef intp k, stride, height, n_grams, n_parts, n_shares
    cdef intp pitch  # room for each column's sums
    # Each part's sums: the loss, in a line of its own, the columns' sums, the Gram matrices.
    cdef double* sums
    cdef intp grams_offset, part_size
    cdef intp scratch_bytes
    cdef double work
    cdef bint suspect
    cdef object data, owners, gradient, curvature

    def at(self, theta):
        """What `loss_pass` returns. The arrays are the same each time, and are written over."""
        cdef intp part
        _owner = self.attach_weights(theta, &self.theta)
        self.run(self.n_parts * self.n_shares, self.work, self.scratch_bytes)
        if self.suspect:
            require_finite(self.data[0])
        for part in range(1, self.n_parts):
            add_multiple(self.sums, 1, self.sums + part * self.part_size, self.part_size)
        return self.sums[0], self.gradient, self.curvature

    cdef intp lay_out(self, Chunk* chunk, char* scratch) noexcept nogil:
        """Returns the bytes used."""
        cdef char* first = scratch
        cdef intp line = 8 * self.height, room = 0 if self.X.col_stride == 1 else self.height
        room = max(room, QUEUE if self.n_grams else 0)
        cdef intp row_values = 2 * self.pitch if self.X.sparse else room * self.stride
        chunk.targets = <double*>carve(&scratch, line)
        chunk.weights = <double*>carve(&scratch, line)
        chunk.scores = <double*>carve(&scratch, self.k * line)
        chunk.slopes = <double*>carve(&scratch, 2 * self.k * line)
        chunk.rows = <double*>carve(&scratch, 8 * row_values)
        chunk.queues = <Queue*>carve(&scratch, self.n_grams * sizeof(Queue))
        return scratch - first

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp gram, part = index // self.n_shares, share = index % self.n_shares
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef intp gram_size = (self.X.n_cols + 1) * self.stride
        cdef double* sums = self.sums + part * self.part_size
        cdef double loss
        cdef Chunk chunk
        self.lay_out(&chunk, scratch)
        memset(scratch, 0, <char*>chunk.queues - scratch)
        if share == 0:
            memset(sums, 0, 8 * self.grams_offset)
        for gram in range(self.n_grams):
            chunk.queues[gram].length, chunk.queues[gram].offered = 0, 0
            chunk.queues[gram].gram = NULL
            if gram % self.n_shares == share and not self.is_cancelled():
                chunk.queues[gram].gram = sums + self.grams_offset + gram * gram_size
                memset(chunk.queues[gram].gram, 0, 8 * gram_size)
        chunk.start = chunk.first = part_start(self.X.n_rows, self.n_parts, part)
        while chunk.start < stop:
            chunk.count = min(self.height, stop - chunk.start)
            if not self.X.sparse:
                self.locate(&chunk)
            self.score(&chunk, self.theta, False, chunk.scores)
            self.read_weights(&chunk)
            loss = self.softmax(&chunk) if self.loss.kind == SOFTMAX else self.pointwise(&chunk)
            if share == 0:
                sums[0] += loss
                self.add_derivatives(&chunk, sums + PAD)
            if self.n_grams:
                self.choose_rows(&chunk)
            chunk.start += chunk.count
            if chunk.start % (16 * self.height) < self.height and self.interrupted():
                return
        for gram in range(self.n_grams):
            self.add_queued(&chunk, &chunk.queues[gram])

    cdef inline bint is_cancelled(self) noexcept nogil:
        """Asked before each piece of work on a Gram matrix, if that takes a while."""
        return self.X.n_cols >= 256 and self.interrupted()

    cdef void add_derivatives(self, Chunk* chunk, double* sums) noexcept nogil:
        cdef intp i, c, k = self.k
        if self.row_terms is not None:
            for i in range(chunk.count):
                for c in range(self.row_terms.shape[1]):
                    self.row_terms[chunk.start + i, c] = chunk.slopes[c * self.height + i]
        if self.order != VALUE and self.X.sparse:
            self.add_sparse(chunk, sums)
        elif self.order == DIAGONAL:
            self.add_dense(chunk, False, chunk.slopes, 2 * k, sums)
            sums += 2 * k * self.stride
            self.add_dense(chunk, True, chunk.slopes + k * self.height, k, sums)
        elif self.order != VALUE:
            self.add_dense(chunk, False, chunk.slopes, k, sums)

    cdef void locate(self, Chunk* chunk) noexcept nogil:
        """Dense rows are copied only if their values are not adjacent."""
        cdef Matrix X = self.X
        chunk.strip = Strip(
            chunk.count, X.n_cols, X.row_stride, False, self.shift, self.stride, self.height
        )
        chunk.doubles = NULL
        if X.col_stride != 1:
            load_rows(&X, NULL, chunk.start, chunk.count, NULL, NULL, chunk.rows, self.stride)
            chunk.doubles, chunk.strip.step = chunk.rows, self.stride
        elif X.single:
            chunk.floats = <const float*>X.data + chunk.start * X.row_stride
        else:
            chunk.doubles = <const double*>X.data + chunk.start * X.row_stride

    cdef void score(
        self, Chunk* chunk, const double* theta, bint squared, double* out
    ) noexcept nogil:
        """out[score, row] = the row, or its squares, times theta."""
        cdef Matrix X = self.X
        cdef intp i, c, first, ahead, k = self.k, height = self.height
        cdef double bias
        cdef Row row
        if X.sparse:
            memset(out, 0, 8 * k * height)
        else:
            ahead = 2 * height if X.col_stride == 1 and height * X.n_cols < PREFETCH_VALUES else 0
            chunk.strip.squared = squared
            if chunk.doubles:
                dense_scores(chunk.doubles, chunk.strip, theta, k, out, ahead)
            else:
                dense_scores(chunk.floats, chunk.strip, theta, k, out, ahead)
        for c in range(k):
            bias = theta[X.n_cols * k + c if X.sparse else c * self.stride + X.n_cols]
            bias *= self.constant
            for i from 0 <= i < chunk.count by DOUBLE_LANES:
                store(out + c * height + i, load(out + c * height + i) + splat(bias))
        if not X.sparse:
            return
        for i in range(chunk.count):
            first, row = X.indptr[chunk.start + i], _row(&X, chunk.start + i)
            if X.single:
                sparse_scores(<const float*>X.data + first, row, squared, theta, k, out + i, height)
            else:
                sparse_scores(
                    <const double*>X.data + first, row, squared, theta, k, out + i, height
                )

    cdef void read_weights(self, Chunk* chunk) noexcept nogil:
        """Rows without weight, and the padding, get a score of zero whatever they hold."""
        cdef intp i, c, count = chunk.count
        cdef const double* weight = self.weight
        cdef double* weights = chunk.weights
        cdef double* scores
        cdef Vec[double] z, zero = splat(0.0), poison = zero
        for i in range(count):
            weights[i] = weight[chunk.start + i] if weight else 1
        if self.class_weight is not None:
            for i in range(count):
                c = min(<size_t>self.codes[chunk.start + i], <size_t>self.class_weight.shape[0] - 1)
                weights[i] *= self.class_weight[c]
        for i in range(count, round_up(count, DOUBLE_LANES)):
            weights[i] = 0
        for c in range(self.k):
            scores = chunk.scores + c * self.height
            for i from 0 <= i < count by DOUBLE_LANES:
                z = load(scores + i)
                poison = poison | (z - z)
                store(scores + i, where_equal(load(weights + i), zero, zero, z))
        if any_nan(poison):
            self.suspect = True

    cdef double pointwise(self, Chunk* chunk) noexcept nogil:
        cdef intp i, c, k = self.k, height = self.height, count = chunk.count, start = chunk.start
        cdef double* targets = chunk.targets
        cdef double* slopes
        cdef const int* codes = self.codes
        cdef Matrix Y = self.Y
        cdef Loss loss = self.loss
        cdef Vec[double] weight, total = splat(0.0)
        cdef Terms terms
        cdef int positive
        for c in range(k):
            positive, slopes = 1 if k == 1 else c, chunk.slopes + c * height
            if codes:
                for i in range(count):
                    targets[i] = 2 * <int>(codes[start + i] == positive) - 1
            else:
                for i in range(count):
                    targets[i] = stored_value(&Y, (start + i) * Y.row_stride + c * Y.col_stride)
                    targets[i] *= chunk.weights[i] > 0
            for i from 0 <= i < count by DOUBLE_LANES:
                evaluate(loss, load(chunk.scores + c * height + i), load(targets + i), &terms)
                weight = load(chunk.weights + i)
                total = muladd(weight, terms.value, total)
                store(slopes + i, weight * terms.slope)
                store(slopes + k * height + i, weight * terms.curvature)
        return lane_sum(total)

    cdef double softmax(self, Chunk* chunk) noexcept nogil:
        cdef const int* codes = self.codes + chunk.start
        cdef double* targets = chunk.targets
        cdef intp i, count = chunk.count
        for i in range(count):
            targets[i] = codes[i]
        return softmax_terms(
            chunk.scores, targets, chunk.weights, chunk.slopes, self.k, self.height, count
        )

    cdef void add_dense(
        self, Chunk* chunk, bint squared, const double* factors, intp n_factors, double* sums
    ) noexcept nogil:
        """To sums[score, column]."""
        cdef intp i, c
        cdef Vec[double] total
        chunk.strip.squared = squared
        if chunk.doubles:
            add_dense_sums(chunk.doubles, chunk.strip, factors, n_factors, sums)
        else:
            add_dense_sums(chunk.floats, chunk.strip, factors, n_factors, sums)
        for c in range(n_factors):
            total = splat(0.0)
            for i from 0 <= i < chunk.count by DOUBLE_LANES:
                total = total + load(factors + c * self.height + i)
            sums[c * self.stride + self.X.n_cols] += self.constant * lane_sum(total)

    cdef void add_sparse(self, Chunk* chunk, double* sums) noexcept nogil:
        """To sums[column, score]."""
        cdef Matrix X = self.X
        cdef intp i, c, first, k = self.k, pitch = self.pitch
        cdef bint diagonal = self.order == DIAGONAL
        cdef double* factors = chunk.rows
        cdef double constant = self.constant
        cdef int last = X.n_cols
        cdef Row row
        for i in range(chunk.count):
            for c in range(k):
                factors[c] = chunk.slopes[c * self.height + i]
            for c in range(k, 2 * k if diagonal else k):
                factors[c] = factors[pitch + k + c] = chunk.slopes[c * self.height + i]
            if k == 1 and factors[0] == 0 and factors[1] == 0:
                continue
            first, row = X.indptr[chunk.start + i], _row(&X, chunk.start + i)
            if X.single:
                scatter(<const float*>X.data + first, row, factors, pitch, diagonal, sums)
            else:
                scatter(<const double*>X.data + first, row, factors, pitch, diagonal, sums)
            scatter(&constant, Row(&last, 1, 0), factors, pitch, diagonal, sums)

    cdef void choose_rows(self, Chunk* chunk) noexcept nogil:
        """Queue rows for each Gram matrix: all that count, or a reweighted sample of them."""
        cdef intp i, a, b, k = self.k, height = self.height
        cdef Queue* queue = chunk.queues
        cdef double* draws = chunk.targets
        if self.leverage:
            self.score(chunk, self.leverage, True, chunk.slopes)
            for i in range(chunk.count):  # steps of the golden ratio spread evenly over [0, 1)
                draws[i] = <uint32_t>((chunk.start + i + 1) * 2654435769ULL) / 4294967296.0
        for a in range(k):
            if self.order == BLOCKS:
                self.offer(chunk, queue + a, chunk.slopes + (k + a) * height, a, -1, 0)
                continue
            for b in range(a):
                if queue.gram:
                    self.offer_pair(chunk, queue, a, b)
                queue += 1

    cdef inline void offer_pair(self, Chunk* chunk, Queue* queue, intp a, intp b) noexcept nogil:
        cdef double* weights = chunk.slopes + self.k * self.height  # the curvatures are not needed
        cdef const double* first = chunk.scores + a * self.height
        cdef const double* second = chunk.scores + b * self.height
        cdef Vec[double] weight, total = splat(0.0)
        cdef intp i, n_seen = chunk.start + chunk.count - chunk.first
        for i from 0 <= i < chunk.count by DOUBLE_LANES:
            weight = load(chunk.weights + i) * load(first + i) * load(second + i)
            store(weights + i, weight)
            total = total + weight
        queue.offered += lane_sum(total)
        cdef double least = self.least_share * n_seen / max(queue.offered, 1e-290)
        self.offer(chunk, queue, weights, a, b, least)

    cdef inline void offer(
        self, Chunk* chunk, Queue* queue, const double* weights, intp a, intp b, double least
    ) noexcept nogil:
        """A row's chance is its weight times its reach in classes a and b, or times `least`."""
        cdef const double* reach = chunk.slopes
        cdef const double* draws = chunk.targets
        cdef Vec[double] weight, chance, zero = splat(0.0), one = splat(1.0)
        cdef intp i
        cdef unsigned kept
        for i from 0 <= i < (chunk.count if queue.gram else 0) by DOUBLE_LANES:
            weight = load(weights + i)
            kept = lanes_less(zero, weight)
            if self.leverage:
                chance = load(reach + a * self.height + i)
                if b >= 0:
                    chance = vmax(splat(least), chance + load(reach + b * self.height + i))
                chance = vmin(weight * chance, one)
                kept &= lanes_less(load(draws + i), chance)
                if kept:
                    weight = weight / where_less(zero, chance, chance, one)
            if kept and enqueue(queue, chunk.start + i, weight, kept):
                self.add_queued(chunk, queue)

    cdef void add_queued(self, Chunk* chunk, Queue* queue) noexcept nogil:
        if self.is_cancelled():
            queue.length = 0
        flush(queue, Source(&self.X, self.shift, self.constant, self.stride, chunk.rows))

    cdef object attach_weights(self, theta, const double** place):
        """Point `place` at theta, in the layout for X. Returns what owns the memory."""
        cdef Matrix given = as_matrix(theta)
        cdef intp j, c
        cdef double* padded
        if given.sparse or given.n_rows != self.X.n_cols + 1 or given.n_cols != self.k:
            raise ValueError(f"Weights of shape {theta.shape} do not fit X.")
        if self.X.sparse:
            theta = np.ascontiguousarray(theta, np.float64)
            place[0] = <const double*>as_matrix(theta).data
            return theta
        owner = zeros((1, self.k * self.stride + PAD))
        place[0] = padded = <double*>round_up(<intp>as_matrix(owner).data, 64)
        for j in range(given.n_rows):
            for c in range(self.k):
                padded[c * self.stride + j] = stored_value(
                    &given, j * given.row_stride + c * given.col_stride
                )
        return owner

    cdef object attach_shift(self, shift):
        owner = zeros((1, self.stride + PAD))
        self.shift = <const double*>as_matrix(owner).data
        if shift is not None:
            memcpy(<double*>self.shift, as_values(shift, self.X.n_cols), 8 * self.X.n_cols)
        return owner

    cdef int attach_targets(self, y, weight) except -1:
        cdef const int[::1] codes
        cdef intp n_targets = len(y)
        if y.dtype.kind == "i":
            codes = y
            self.codes = &codes[0]
        else:
            self.Y = as_matrix(y[:, None] if y.ndim == 1 else y)
            if self.Y.n_cols != self.k or self.loss.kind == SOFTMAX:
                raise ValueError(f"y has {self.Y.n_cols} columns, for {self.k} scores.")
        if n_targets != self.X.n_rows:
            raise ValueError(f"Expected {self.X.n_rows} targets, got {n_targets}.")
        self.weight = as_values(weight, n_targets)
        return 0


def loss_pass(
    X, y, weight, loss, theta, Order order, shift=None, bint constant=True, leverage=None,
    double least_share=0, row_terms=None,
):
    """The weighted sum of the losses at scores [X - shift, constant] @ theta, and derivatives.

    Returns (value, gradient, curvature). The curvature is None below DIAGONAL; there it has shape
    (n_features + 1, 2k); above, a stack of matrices with padded rows, summed up to the diagonal.
    Given `leverage`, a row enters a matrix with probability weight * (row ** 2 @ leverage).
    A pair of classes keeps about `least_share` of the rows, however small its weights are.
    `row_terms` gets each row's k weighted slopes and, if it is 2k wide, its curvatures.
    Only dense X can be shifted. Raises where X is not finite.
    """
    return prepare_pass(
        X, y, weight, loss, theta.shape[1], order, shift, constant, leverage, least_share, row_terms
    ).at(theta)


cpdef _LossPass prepare_pass(
    X, y, weight, loss, intp k, Order order, shift=None, bint constant=True, leverage=None,
    double least_share=0, row_terms=None,
):
    """A `loss_pass` for k scores that can be run `at` one theta after another."""
    cdef _LossPass job = _LossPass.__new__(_LossPass)
    cdef Chunk chunk
    job.X, job.loss, job.order, job.constant = as_matrix(X), as_loss(loss), order, constant
    cdef intp n = job.X.n_rows, width = job.X.n_cols + 1, stride = round_up(width, PAD)
    if k == 0 or (job.X.sparse and shift is not None):
        raise ValueError("Expected at least one score, and no shift for sparse X.")
    if row_terms is not None and row_terms.shape not in ((n, k), (n, 2 * k)):
        raise ValueError(f"row_terms has shape {row_terms.shape}, for {n} rows and {k} scores.")
    job.k, job.stride, job.row_terms, job.least_share = k, stride, row_terms, least_share
    job.attach_targets(y, weight)
    job.class_weight = None
    if loss.class_weight and job.codes != NULL:
        job.class_weight = np.array(loss.class_weight)
    job.data, job.owners = (X, y, weight), [] if job.X.sparse else [job.attach_shift(shift)]
    if leverage is not None:
        job.owners.append(job.attach_weights(leverage, &job.leverage))

    cdef intp n_sums = 0 if order == VALUE else 3 * k if order == DIAGONAL else k
    job.n_grams = k if order == BLOCKS else k * (k - 1) // 2 if order == PAIRS else 0
    job.pitch = round_up(n_sums, DOUBLE_LANES) if job.X.sparse and k > 1 else n_sums
    job.grams_offset = PAD + job.pitch * stride
    job.part_size = job.grams_offset + job.n_grams * width * stride
    job.height = round_up(CHUNK_VALUES // (3 * k + (0 if job.X.sparse else stride)), 16)
    job.height = min(max(job.height, 32 if k > 1 else 16), 128)
    if job.X.row_stride == 1:  # a column's values lie together, so take several cache lines of each
        job.height = max(job.height, 64)
    cdef double length = values_per_row(&job.X)
    cdef double work = length * (4 + k / 2.0 if job.X.sparse else 1 + k / 4.0) + 16 * k
    work += job.n_grams * (1 if leverage is not None else 8 + length * length / 8)
    job.n_parts, job.n_shares = count_parts(n, work, job.part_size * 4), 1
    if job.X.sparse and job.n_parts == 1:  # large as the sums are, a second thread repays its own
        job.n_parts = min(2, count_parts(n, work, job.part_size / 4))
    if job.n_grams >= SHARED_GRAMS and job.part_size >= SHARED_VALUES:
        job.n_parts, job.n_shares = 1, min(max_threads(), job.n_grams)

    buffer = empty((1, job.n_parts * job.part_size + PAD))
    cdef const double* memory = <const double*>as_matrix(buffer).data
    job.sums = <double*>round_up(<intp>memory, 64)
    job.work, job.scratch_bytes = n * work, job.lay_out(&chunk, <char*>memory)
    job.owners.append(buffer)

    cdef intp first = job.sums - memory
    cdef tuple steps = (8 * job.pitch, 8)
    if not job.X.sparse:
        steps = (8, 8 * stride)
    if order != VALUE:
        job.gradient = np.ndarray((width, n_sums), None, buffer, 8 * (first + PAD), steps)
    if order == DIAGONAL:
        job.gradient, job.curvature = job.gradient[:, :k], job.gradient[:, k:]
    elif job.n_grams:
        first += job.grams_offset
        job.curvature = np.ndarray((job.n_grams, width, stride), None, buffer, 8 * first)
    return job
