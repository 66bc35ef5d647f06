# Each row's highest score, as float64 finds it, from float32 scores and a bound on their error.
# Scores lie as scores[class * stride + row].

from libc.float cimport FLT_EPSILON
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from .matrix cimport Matrix, load_rows, stored_value
from .simd cimport (
    FLOAT_LANES, Vec, intp, lane, lanes_equal, load, muladd, round_up, splat, store, vabs, vmax,
    where_less,
)
from .vectors cimport dot


cdef struct Contest:
    const Matrix* X
    const double* shift
    const Matrix* bias
    Matrix W  # as given, with adjacent values in each row
    const float* heights  # no less than each column's weights, in size
    float base  # no less than each finite bias, or than what underflow can take from a score


cdef inline bint screening_pays(const Matrix* X, intp k) noexcept nogil:
    """The bound takes a pass over the weights, and rules out few scores of very long rows."""
    cdef intp n = X.n_rows, d = X.n_cols
    return not X.sparse and n >= 256 and k >= 16 and 16 <= d <= 4096 and <double>n * d * k > 1e6


cdef inline void add_sizes(
    const float* heights, const float* panel, intp depth, intp stride, intp count, float* sizes
) noexcept nogil:
    """Add a bound on the sum of the sizes of any score's terms."""
    cdef Vec[float] total
    cdef intp i, j
    for i from 0 <= i < count by FLOAT_LANES:
        total = load(sizes + i)
        for j in range(depth):
            total = muladd(vabs(load(panel + j * stride + i)), splat(heights[j]), total)
        store(sizes + i, total)


cdef inline void choose_winners(
    const Contest* contest, intp start, intp count, const float* scores, const float* sizes,
    intp stride, double* work, int64_t* winners,
) noexcept nogil:
    """`work` has room for a row of X."""
    cdef Vec[float] top, floor, winner, n_close, score, zero = splat(<float>0)
    # Each of two scores is off by half an epsilon for each term. The rest is room to spare.
    cdef Vec[float] error = splat(<float>(1.1 * FLT_EPSILON * (contest.W.n_cols + 8)))
    cdef intp first, i, c, k = contest.W.n_rows
    cdef unsigned clear
    for first from 0 <= first < count by FLOAT_LANES:
        top, winner, n_close = load(scores + first), zero, zero
        for c in range(1, k):
            score = load(scores + c * stride + first)
            top, winner = vmax(score, top), where_less(top, score, splat(<float>c), winner)
        floor = top - error * load(sizes + first)
        for c in range(k):
            score = load(scores + c * stride + first)
            n_close = n_close + where_less(score, floor, zero, splat(<float>1))
        clear = lanes_equal(n_close, splat(<float>1))
        for i in range(first, min(first + FLOAT_LANES, count)):
            if clear >> (i - first) & 1:
                winners[i] = <int>lane(winner, i - first)
            else:
                winners[i] = _recheck(
                    contest, start + i, scores + i, stride, lane(floor, i - first), work
                )


cdef inline intp _recheck(
    const Contest* contest, intp row, const float* scores, intp stride, float floor, double* x
) noexcept nogil:
    """Among the scores that are not below `floor`, which is NaN or -inf after an overflow."""
    cdef const Matrix* W = &contest.W
    cdef intp c, winner = 0, d = W.n_cols
    cdef double score, best = -INFINITY
    load_rows(contest.X, NULL, row, 1, contest.shift, NULL, x, round_up(d, FLOAT_LANES))
    for c in range(W.n_rows):
        if scores[c * stride] < floor:
            continue
        if W.single:
            score = dot(<const float*>W.data + c * W.row_stride, x, d)
        else:
            score = dot(<const double*>W.data + c * W.row_stride, x, d)
        if contest.bias.data:
            score += stored_value(contest.bias, c * contest.bias.col_stride)
        if score > best:
            winner, best = c, score
    return winner
