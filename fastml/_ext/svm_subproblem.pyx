"""Two solvers for a working set of the SVM dual, whose kernel matrix is at hand.

Updating one pair at a time (SMO) is far the cheaper while the matrix is well conditioned.
Pivoting, an active-set method, takes a number of steps that conditioning does not affect.
"""

from libc.math cimport fabs, hypot, sqrt
from libc.string cimport memmove

from .simd cimport (
    DOUBLE_LANES, Vec, count_from, lane_max, lane_min, lane_sum, lanes, load, load_first,
    muladd, real, round_up, splat, store, vmax, vmin, where_equal, where_less,
)
from .svm_cache cimport combine
from .svm_gram cimport Product
from .svm_kernel cimport PADDING, unit_roundoff
from .threads cimport carve


cdef struct Extremes:
    double low  # the least rising slope
    double high  # the greatest falling slope
    intp lowest


cdef inline double _ceiling(const Subproblem* p, intp i) noexcept nogil:
    """How far up β can go at its present slope."""
    return 0 if p.beta[i] < 0 else p.upper[i]


cdef inline double _floor(const Subproblem* p, intp i) noexcept nogil:
    return 0 if p.beta[i] > 0 else p.lower[i]


cdef inline double _moved(double beta, double step, double end) noexcept nogil:
    """beta + step, which lands on `end` exactly if it gets there but for rounding."""
    return end if fabs(end - beta) <= fabs(step) * (1 + 1e-14) else beta + step


cdef inline void _set_offsets(const Subproblem* p, intp i, real* rise, real* fall) noexcept nogil:
    rise[i] = <real>rise_offset(p.beta[i], p.upper[i], p.epsilon)
    fall[i] = <real>fall_offset(p.beta[i], p.lower[i], p.epsilon)


cdef void _set_all_offsets(const Subproblem* p, real* rise, real* fall) noexcept nogil:
    cdef intp i
    for i in range(p.size):
        _set_offsets(p, i, rise, fall)
    for i in range(p.size, round_up(p.size, PADDING)):
        rise[i], fall[i], p.gradient[i] = INFINITY, -INFINITY, 0


cdef inline intp _first_with(Vec[real] values, real wanted, Vec[real] indices) noexcept nogil:
    return <intp>lane_min(where_equal(values, splat(wanted), indices, splat(<real>INFINITY)))


cdef inline Extremes _shift_and_scan(
    real* gradient, real step, const real* first, const real* second,
    const real* rise, const real* fall, intp n,
) noexcept nogil:
    """Add step * (first - second) to the gradient, and find its extreme slopes."""
    cdef Vec[real] low = splat(<real>INFINITY), high = -low, factor = splat(step), value, slope
    cdef Vec[real] index = count_from(<real>0), lowest = index, stride = splat(<real>lanes(rise))
    cdef intp k
    for k from 0 <= k < n by lanes(rise):
        value = muladd(factor, load(first + k) - load(second + k), load(gradient + k))
        store(gradient + k, value)
        slope = value + load(rise + k)
        lowest = where_less(slope, low, index, lowest)
        low = vmin(slope, low)
        high = vmax(value + load(fall + k), high)
        index = index + stride
    cdef real least = lane_min(low)
    return Extremes(least, lane_max(high), _first_with(low, least, lowest))


cdef inline intp _best_partner(
    const real* gradient, const real* fall, real low, const real* row, const real* diagonal,
    real own, real flat, intp n,
) noexcept nogil:
    """The β to lower that gains most along a parabola (Fan, Chen and Lin, 2005), or -1."""
    cdef Vec[real] zero = splat(<real>0), best = zero, excess, curvature, gain
    cdef Vec[real] index = count_from(<real>0), chosen = index, stride = splat(<real>lanes(row))
    cdef intp k
    for k from 0 <= k < n by lanes(row):
        excess = vmax(load(gradient + k) + load(fall + k) - splat(low), zero)
        curvature = muladd(load(row + k), splat(<real>-2), load(diagonal + k) + splat(own))
        gain = excess * excess / vmax(curvature, splat(flat))
        chosen = where_less(best, gain, index, chosen)
        best = vmax(gain, best)
        index = index + stride
    cdef real most = lane_max(best)
    return _first_with(best, most, chosen) if most > 0 else -1


cdef Outcome _update_pairs(
    Subproblem* p, real** kernel, double tol, intp limit, Gram gram
) noexcept nogil:
    cdef intp i, j, n = p.size, padded = round_up(p.size, PADDING), n_updates = 0
    cdef real* gradient = <real*>p.work
    cdef real* rise = gradient + padded
    cdef real* fall = rise + padded
    cdef real* diagonal = fall + padded
    cdef double curvature, step, top, bottom, flat = 1e-20 * p.kernel_size
    _set_all_offsets(p, rise, fall)
    for i in range(padded):
        gradient[i], diagonal[i] = <real>p.gradient[i], kernel[i][i] if i < n else 0

    cdef Extremes slopes = _shift_and_scan(gradient, <real>0, kernel[0], kernel[0], rise, fall, n)
    while slopes.high - slopes.low > tol and n_updates < limit:
        i = slopes.lowest
        j = _best_partner(
            gradient, fall, <real>slopes.low, kernel[i], diagonal, diagonal[i], <real>flat, n
        )
        if j < 0 or (n_updates % 1024 == 1023 and gram.stopped()):
            break
        curvature = max(<double>diagonal[i] + diagonal[j] - 2.0 * kernel[i][j], flat)
        top, bottom = _ceiling(p, i), _floor(p, j)
        step = (gradient[j] + fall[j] - slopes.low) / curvature
        step = min(step, top - p.beta[i], p.beta[j] - bottom)
        p.beta[i], p.beta[j] = _moved(p.beta[i], step, top), _moved(p.beta[j], -step, bottom)
        _set_offsets(p, i, rise, fall)
        _set_offsets(p, j, rise, fall)
        slopes = _shift_and_scan(gradient, <real>step, kernel[i], kernel[j], rise, fall, n)
        n_updates += 1
    for i in range(n):
        p.gradient[i] = gradient[i]
    return Outcome(n_updates, n_updates, not slopes.high - slopes.low > tol)


cdef Outcome update_pairs(Subproblem* problem, double tol, intp limit, Gram gram) noexcept nogil:
    if problem.single:
        return _update_pairs(problem, <float**>problem.kernel, tol, limit, gram)
    return _update_pairs(problem, <double**>problem.kernel, tol, limit, gram)


# The βs whose slopes are kept equal, with RᵀR = K[members, members] + lift. Adding a constant
# to K changes nothing while Σβ is fixed, and makes it definite on affinely independent rows.
cdef struct Basis:
    intp size
    intp stride
    double lift
    intp* members
    double* signs  # each member's side of zero
    double* R  # upper triangular
    double* ones  # R⁻ᵀ 1
    double* column  # R⁻ᵀ (K[members, entering] + lift)
    double remainder  # what `column` leaves of the entering β's diagonal entry


cdef inline double _dot(const double* a, const double* b, intp n) noexcept nogil:
    cdef intp k, whole = n - n % DOUBLE_LANES
    cdef Vec[double] total = load_first(a + whole, n - whole) * load_first(b + whole, n - whole)
    for k from 0 <= k < whole by DOUBLE_LANES:
        total = muladd(load(a + k), load(b + k), total)
    return lane_sum(total)


cdef void _express(Basis* basis, const double* row, intp entering) noexcept nogil:
    """Set `column` and `remainder`, by forward substitution."""
    cdef intp a, b, n = basis.size
    cdef double* column = basis.column
    cdef const double* line
    cdef double value
    for a in range(n):
        column[a] = row[basis.members[a]] + basis.lift
    for a in range(n):
        line = basis.R + a * basis.stride
        value = column[a] = column[a] / line[a]
        for b in range(a + 1, n):
            column[b] -= value * line[b]
    basis.remainder = row[entering] + basis.lift - _dot(column, column, n)


cdef double _direction(const Basis* basis, double sign, double* moves) noexcept nogil:
    """How the members answer a move of the entering β by `sign`. Returns the curvature."""
    cdef intp a, n = basis.size
    cdef const double* line
    cdef double weight = _dot(basis.ones, basis.ones, n)
    cdef double multiplier = (_dot(basis.ones, basis.column, n) - 1) / weight
    for a in range(n - 1, -1, -1):
        line = basis.R + a * basis.stride
        moves[a] = sign * (multiplier * basis.ones[a] - basis.column[a])
        moves[a] = (moves[a] - _dot(line + a + 1, moves + a + 1, n - a - 1)) / line[a]
    cdef double drift = sign
    for a in range(n):
        drift += moves[a]
    moves[0] -= drift  # rounding must not change Σβ
    return basis.remainder + multiplier * (multiplier * weight)


cdef void _admit(Basis* basis, intp entering, double side) noexcept nogil:
    cdef intp a, n = basis.size
    cdef double root = sqrt(basis.remainder)
    for a in range(n):
        basis.R[a * basis.stride + n] = basis.column[a]
    basis.R[n * basis.stride + n] = root
    basis.ones[n] = (1 - _dot(basis.ones, basis.column, n)) / root
    basis.members[n], basis.signs[n] = entering, side
    basis.size += 1


cdef void _dismiss(Basis* basis, intp place) noexcept nogil:
    """Delete a member's column of R, and rotate what is left back into a triangle."""
    basis.size -= 1
    cdef intp a, b, n = basis.size
    cdef double cosine, sine, length, top
    cdef double* line
    cdef double* below
    for a in range(n + 1):
        line = basis.R + a * basis.stride + max(place, a - 1)
        memmove(line, line + 1, (n - max(place, a - 1)) * sizeof(double))
    for a in range(place, n):
        basis.members[a], basis.signs[a] = basis.members[a + 1], basis.signs[a + 1]
        line, below = basis.R + a * basis.stride, basis.R + (a + 1) * basis.stride
        length = hypot(line[a], below[a])
        cosine, sine = line[a] / length, below[a] / length
        for b in range(a, n):
            top = line[b]
            line[b], below[b] = cosine * top + sine * below[b], cosine * below[b] - sine * top
        basis.ones[a], basis.ones[a + 1] = (
            cosine * basis.ones[a] + sine * basis.ones[a + 1],
            cosine * basis.ones[a + 1] - sine * basis.ones[a],
        )


cdef inline double _end_of_move(
    const Subproblem* p, intp i, double side, double move
) noexcept nogil:
    if move > 0:
        return p.upper[i] if side > 0 else 0
    return p.lower[i] if side < 0 else 0


cdef intp _advance(
    Subproblem* p, Basis* basis, double* moves, char** lines, double step
) noexcept nogil:
    """Move the members, and the entering β listed after them, by up to step * moves.

    Returns the place of the one whose bound cut the step short, or -1.
    """
    cdef intp a, i, blocking = -1
    cdef double room
    for a in range(basis.size + 1):
        i = basis.members[a]
        room = fabs(_end_of_move(p, i, basis.signs[a], moves[a]) - p.beta[i])
        if moves[a] != 0 and room <= step * fabs(moves[a]):
            step, blocking = room / fabs(moves[a]), a
    for a in range(basis.size + 1):
        i = basis.members[a]
        if moves[a] != 0:
            p.beta[i] = _moved(
                p.beta[i], step * moves[a], _end_of_move(p, i, basis.signs[a], moves[a])
            )
        moves[a], lines[a] = step * moves[a], p.kernel[i]
    combine(lines, basis.size + 1, 0, p.size, False, Product(moves, p.gradient, NULL, NULL))
    return blocking


cdef inline double _level(const Subproblem* p, const Basis* basis) noexcept nogil:
    return p.gradient[basis.members[0]] + p.epsilon * basis.signs[0]


cdef Outcome pivot(Subproblem* p, double tol, intp limit, Gram gram) noexcept nogil:
    """Each step moves the worst β against the whole basis, until it joins it or meets a bound."""
    cdef intp place, entering = -1, n = p.size, padded = round_up(p.size, PADDING)
    cdef char* work = p.work
    cdef double* rise = <double*>carve(&work, 8 * padded)
    cdef double* fall = <double*>carve(&work, 8 * padded)
    cdef double* moves = <double*>carve(&work, 8 * padded)
    cdef char** lines = <char**>carve(&work, 8 * padded)
    cdef double** kernel = <double**>p.kernel
    cdef Basis basis = Basis(
        size=0, stride=padded, lift=p.kernel_size, R=p.factor, remainder=0,
        members=<intp*>carve(&work, 8 * padded), signs=<double*>carve(&work, 8 * padded),
        ones=<double*>carve(&work, 8 * padded), column=<double*>carve(&work, 8 * padded),
    )
    cdef Outcome outcome = Outcome(0, 0, False)
    cdef Extremes slopes
    cdef double level, descent, curvature, rounding, sign = 1, side = 1
    _set_all_offsets(p, rise, fall)

    while outcome.n_updates < limit and not (outcome.n_updates % 8 == 0 and gram.stopped()):
        if entering < 0:
            slopes = _shift_and_scan(p.gradient, 0.0, kernel[0], kernel[0], rise, fall, n)
            level = _level(p, &basis) if basis.size else slopes.high
            if not max(slopes.high, level) - min(slopes.low, level) > tol:
                outcome.solved = True
                break
            entering, sign = slopes.lowest, 1
            if slopes.high - level > level - slopes.low:
                entering, sign = 0, -1
                while p.gradient[entering] + fall[entering] != slopes.high:
                    entering += 1
            side = sign if p.beta[entering] == 0 else (1 if p.beta[entering] > 0 else -1)

        outcome.n_updates += 1
        outcome.effort += 1 + basis.size * (n + 2.0 * basis.size + 240) / (8 * n + 800)
        _express(&basis, kernel[entering], entering)
        place = -1
        if basis.size:
            descent = sign * (_level(p, &basis) - p.gradient[entering] - p.epsilon * side)
            curvature = _direction(&basis, sign, moves)
            basis.members[basis.size], basis.signs[basis.size] = entering, side
            moves[basis.size] = sign
            descent = max(descent, 0.0)
            place = _advance(
                p, &basis, moves, lines, descent / curvature if curvature > 0 else INFINITY
            )
        if 0 <= place < basis.size:
            _set_offsets(p, basis.members[place], rise, fall)
            _dismiss(&basis, place)
            continue
        _set_offsets(p, entering, rise, fall)
        rounding = 16 * unit_roundoff(False) * (fabs(kernel[entering][entering]) + basis.lift)
        if place < 0 and basis.remainder > rounding:
            _admit(&basis, entering, side)
            rise[entering], fall[entering] = INFINITY, -INFINITY
        entering = -1
    return outcome
