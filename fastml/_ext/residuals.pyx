"""The gradient of a sum of squares, in twice the precision of float64."""

import numpy as np

from .matrix cimport Matrix, as_matrix, load_panel
from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, load, load_first, muladd, product_error, round_up, splat,
    store,
)
from .threads cimport Job, count_parts, part_start

cdef enum:
    VECTORS = 4  # independent sums, which hide the latency of an addition
    HEIGHT = VECTORS * DOUBLE_LANES


# A compensated sum is a pair (high, low): `low` collects what rounding takes from `high`.
cdef inline inlined _add(Vec[double]* high, Vec[double]* low, Vec[double] term) noexcept nogil:
    cdef Vec[double] total = high[0] + term
    cdef Vec[double] taken = total - high[0]
    low[0] = low[0] + ((high[0] - (total - taken)) + (term - taken))
    high[0] = total


cdef inline inlined _add_product(
    Vec[double]* high, Vec[double]* low, Vec[double] a, Vec[double] b
) noexcept nogil:
    low[0] = low[0] + product_error(a, b)
    _add(high, low, a * b)


cdef void _add_gradient(
    const double* panel, intp m, const double* y, const double* weight, const double* coef,
    double* sums,
) noexcept nogil:
    """Add panel @ (weight * r), then Σ weight r², for r = y - coef @ panel.

    panel[column, row] has m columns. Each of the m + 1 sums is a high vector, then a low one.
    """
    cdef Vec[double] high[VECTORS]
    cdef Vec[double] low[VECTORS]
    cdef Vec[double] x, r, w, total, rest
    cdef intp j
    cdef int i
    for i in range(VECTORS):
        high[i], low[i] = load(y + i * DOUBLE_LANES), splat(0.0)
    for j in range(m):
        for i in range(VECTORS):
            x = load(panel + j * HEIGHT + i * DOUBLE_LANES)
            _add_product(&high[i], &low[i], x, splat(-coef[j]))
    total = load(sums + 2 * m * DOUBLE_LANES)
    for i in range(VECTORS):
        r, rest, w = high[i], splat(0.0), load(weight + i * DOUBLE_LANES)
        _add(&r, &rest, low[i])
        high[i], low[i] = w * r, muladd(w, rest, product_error(w, r))
        total = muladd(high[i], r, total)
    store(sums + 2 * m * DOUBLE_LANES, total)
    for j in range(m):
        total, rest = load(sums), load(sums + DOUBLE_LANES)
        for i in range(VECTORS):
            x = load(panel + j * HEIGHT + i * DOUBLE_LANES)
            rest = muladd(x, low[i], rest)
            _add_product(&total, &rest, x, high[i])
        store(sums, total)
        store(sums + DOUBLE_LANES, rest)
        sums += 2 * DOUBLE_LANES


cdef class _Gradient(Job):
    cdef Matrix X, Y
    cdef const double* weight
    cdef const double* shift
    cdef const double* scale
    cdef const double* coef  # (k, d + 1)
    cdef double* sums  # (parts, k, d + 2, 2, lanes)
    cdef intp n_parts

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef intp i, c, count, d = self.X.n_cols, k = self.Y.n_cols
        cdef intp size = 2 * (d + 2) * DOUBLE_LANES
        cdef double* panel = <double*>scratch  # X, a column of ones, Y
        cdef double* y = panel + (d + 1) * HEIGHT
        cdef double[HEIGHT] weight
        for i in range((d + 1 + k) * HEIGHT):
            panel[i] = 1  # rows past the end have no weight, but must be finite
        while start < stop and not self.interrupted():
            count = min(<intp>HEIGHT, stop - start)
            load_panel(&self.X, NULL, start, count, self.shift, self.scale, panel, HEIGHT)
            load_panel(&self.Y, NULL, start, count, self.shift + d, self.scale + d, y, HEIGHT)
            for i in range(HEIGHT):
                weight[i] = 0 if i >= count else self.weight[start + i] if self.weight else 1
            for c in range(k):
                _add_gradient(
                    panel, d + 1, y + c * HEIGHT, weight, self.coef + c * (d + 1),
                    self.sums + (part * k + c) * size,
                )
            start += count


def exact_gradient(
    X, Y, const double[::1] weight, const double[::1] shift, const double[::1] scale,
    const double[:, ::1] coef,
):
    """A' W r and then r' W r for each target, with shape (2, k, d + 2): high parts, low parts.

    The columns of [X, Y] are first shifted and scaled. A is then [X, 1], and r = Y - A coef'.
    """
    cdef _Gradient job = _Gradient.__new__(_Gradient)
    job.X, job.Y = as_matrix(X), as_matrix(Y)
    cdef intp n = job.X.n_rows, d = job.X.n_cols, k = job.Y.n_cols
    if (
        job.Y.n_rows != n or (weight is not None and weight.shape[0] != n)
        or not shift.shape[0] == scale.shape[0] == d + k
        or coef.shape[0] != k or coef.shape[1] != d + 1
    ):
        raise ValueError("The rows, targets, weights and coefficients differ in size.")
    job.shift, job.scale, job.coef = &shift[0], &scale[0], &coef[0, 0]
    if weight is not None:
        job.weight = &weight[0]
    cdef double work = (d + 2) * (1 + 3 * k)
    job.n_parts = count_parts(n, work, 16 * work * DOUBLE_LANES)
    sums = np.zeros((job.n_parts, k * (d + 2), 2 * DOUBLE_LANES))
    job.sums = <double*>as_matrix(sums[0]).data
    job.run(job.n_parts, n * work, 8 * (d + 1 + k) * HEIGHT)
    return exact_sum(sums.transpose(0, 2, 1).reshape(-1, k, d + 2))


def exact_sum(terms):
    """The sum over the first axis, which becomes a high part and a low part."""
    cdef const double[:, ::1] rows = np.ascontiguousarray(terms).reshape(len(terms), -1)
    cdef intp i, j, m = rows.shape[1]
    pair = np.empty((2, round_up(m, DOUBLE_LANES)))
    cdef double[:, ::1] out = pair
    cdef Vec[double] high, low
    for j from 0 <= j < m by DOUBLE_LANES:
        high, low = splat(0.0), splat(0.0)
        for i in range(rows.shape[0]):
            _add(&high, &low, load_first(&rows[i, j], min(<intp>DOUBLE_LANES, m - j)))
        store(&out[0, j], high)
        store(&out[1, j], low)
    return pair[:, :m].reshape(2, *terms.shape[1:])
