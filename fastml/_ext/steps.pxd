# One linear model's weights under stochastic gradient descent, and one step on them.

from libc.math cimport copysign, fabs

from .simd cimport (
    DOUBLE_LANES, Vec, count_from, inlined, intp, lane, lane_sum, load, muladd, splat, store, vabs,
    vexp, vlog, vmax, vmin, vsqrt,
)
from .visits cimport Row, add_row

cdef enum:
    # The running sum of the weights loses as many digits as the lazy factor strays from 1.
    MAX_DRIFT = 100000
    # With scaled columns the L2 penalty is applied in arrears, once it would shrink some weight
    # by one part in this many.
    ARREARS_PARTS = 50
    RATES_AHEAD = 64  # steps; with fewer, the steps would wait for the powers


cdef enum StepKind:
    GRADIENT
    CAPPED
    CLASSIC
    PASSIVE_AGGRESSIVE_1
    PASSIVE_AGGRESSIVE_2


cdef struct Rule:  # see fastml._solvers.sgd.epochs.Rule
    StepKind kind
    double l2
    double l1
    double offset
    double power
    double intercept_rate
    double average_from
    # The penalties are on `scale * weights`, the weights in the user's units.
    const double* scale  # padded, or NULL for none
    double largest_scale
    intp width  # padded


# The weights are `factor * v`, so that shrinking costs nothing, and the sum of their values
# after each step is `total + factor_total * v`.
cdef struct Model:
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


cdef inline void fill_decays(double t, double power, double* out) noexcept nogil:
    """t ** -power, and the same for the steps that follow, RATES_AHEAD in all."""
    cdef intp i
    for i from 0 <= i < RATES_AHEAD by DOUBLE_LANES:
        if power == 0:
            store(out + i, splat(1.0))
        elif power == 1:
            store(out + i, splat(1.0) / count_from(t + i))
        elif power == 0.25:  # the regressor's default
            store(out + i, splat(1.0) / vsqrt(vsqrt(count_from(t + i))))
        else:
            store(out + i, vexp(splat(-power) * vlog(count_from(t + i))))


cdef inline double step_size(
    StepKind kind, double rate, double weight, double loss, double slope, double miss, double norm,
) noexcept nogil:
    """The multiple of the row to add. `miss` is target - score, and `norm` the row's, squared."""
    if kind == GRADIENT:
        return -rate * weight * slope
    if kind == CAPPED:
        return copysign(min(rate * weight * fabs(slope), 1 / norm * fabs(miss)), -slope)
    if loss == 0:
        return 0
    if kind == CLASSIC:
        return -rate * weight * slope
    if kind == PASSIVE_AGGRESSIVE_1:
        return -slope * weight * min(rate, loss / norm) if norm else 0
    return -slope * weight * loss / (norm + 0.5 / rate)


cdef inline inlined take_step(
    Model* m, const Rule* rule, Row row, double rate, double step, double t, double* owed,
    bint settles,
) noexcept nogil:
    """Shrink the weights at this `rate`, and add `step` times the row.

    If `owed` is not NULL, the caller must add that multiple of the row to v before the next step.
    Unless this `settles`, the caller must do that too, and no step may shrink the weights to zero.
    """
    cdef double shrink = 1 - rate * rule.l2
    if rule.scale:
        m.l2_arrears += rate * rule.l2
        m.work_in_arrears += row.length + 1
    else:
        if rule.kind == CLASSIC:
            m.intercept *= shrink
        elif shrink < 0:
            shrink = 0
        m.factor *= shrink
    if settles and must_settle(m, rule):
        settle(m, rule)

    if owed or step != 0:
        m.intercept += step * rule.intercept_rate
        step *= 1 / m.factor  # the division need not wait for the step
        if owed:
            owed[0] = step
        else:
            add_row(row, step, m.v)
        if m.factor_total != 0 and (step != 0 or not row.indices):
            add_row(row, -m.factor_total * step, m.total)
    if rule.l1 != 0:
        m.l1_due += rate * rule.l1
        _pay_l1(m, row, rule.scale)
    if t >= rule.average_from:
        m.factor_total += m.factor
        m.intercept_total += m.intercept


cdef inline bint must_settle(const Model* m, const Rule* rule) noexcept nogil:
    if not rule.scale:
        return not 1.0 / MAX_DRIFT < fabs(m.factor) < MAX_DRIFT
    cdef double most_shrunk = m.l2_arrears * rule.largest_scale * rule.largest_scale
    return most_shrunk * ARREARS_PARTS > 1 and m.work_in_arrears >= rule.width


cdef inline double settle(Model* m, const Rule* rule) noexcept nogil:
    """Apply everything that was lazy. Returns the penalty, or NaN if a weight is not finite."""
    cdef double penalty = _settle(m[0], rule[0])
    m.factor, m.factor_total, m.l2_arrears, m.work_in_arrears = 1, 0, 0, 0
    return penalty


cdef inline double _settle(Model m, Rule rule) noexcept nogil:
    """Takes copies, so that the caller's structs can stay in registers."""
    cdef Vec[double] v, size, scale = splat(1.0), penalty = splat(0.0)
    cdef intp j
    for j from 0 <= j < rule.width by DOUBLE_LANES:
        v = load(m.v + j)
        if m.total:
            store(m.total + j, muladd(splat(m.factor_total), v, load(m.total + j)))
        v = v * splat(m.factor)
        if rule.scale:
            scale = load(rule.scale + j)
            v = v / muladd(splat(m.l2_arrears) * scale, scale, splat(1.0))
        store(m.v + j, v)
        size = vabs(v * scale)
        penalty = penalty + muladd(splat(rule.l2 / 2), size, splat(rule.l1)) * size
    return lane_sum(penalty)


cdef inline inlined _truncate(
    Vec[double]* v, Vec[double]* paid, Vec[double] due, double factor
) noexcept nogil:
    """The cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou: pay up, but stop at zero."""
    cdef Vec[double] zero = splat(0.0), old = v[0] * splat(factor)
    cdef Vec[double] new = vmax(zero, old - (due + paid[0])) + vmin(zero, old + (due - paid[0]))
    paid[0] = paid[0] + (new - old)
    v[0] = new * splat(1 / factor)


cdef inline inlined _pay_l1(Model* m, Row row, const double* scale) noexcept nogil:
    """On the row's columns."""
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
