# Choosing rows of the SVM dual by their slopes (see svm_subproblem.pxd).

from libc.math cimport INFINITY
from libcpp.algorithm cimport nth_element, sort, unique
from libcpp.utility cimport pair

from .simd cimport (
    DOUBLE_LANES, Vec, count_bits, intp, lane_max, lane_min, lanes_at_most, lanes_less, load,
    lowest_bit, splat, vmax, vmin,
)

ctypedef pair[double, intp] Candidate

cdef enum:
    SELECTION_BYTES = 32  # of work space, for each row of a working set


# Arrays are padded to whole vectors with rows that can move neither way.
cdef struct Slopes:
    intp size
    double* gradient
    double* rise
    double* fall


cdef inline (double, double) extreme_slopes(const Slopes* rows) noexcept nogil:
    """The least rising slope and the greatest falling one."""
    cdef Vec[double] gradient, low = splat(<double>INFINITY), high = -low
    cdef intp k
    for k from 0 <= k < rows.size by DOUBLE_LANES:
        gradient = load(rows.gradient + k)
        low = vmin(gradient + load(rows.rise + k), low)
        high = vmax(gradient + load(rows.fall + k), high)
    return lane_min(low), lane_max(high)


cdef inline unsigned _unsettled(const Slopes* rows, intp k, double low, double high) noexcept nogil:
    cdef Vec[double] gradient = load(rows.gradient + k)
    return lanes_at_most(gradient + load(rows.rise + k), splat(high)) | lanes_at_most(
        splat(low), gradient + load(rows.fall + k)
    )


cdef inline intp find_unsettled(
    const Slopes* rows, double low, double high, double limit, intp* positions
) noexcept nogil:
    """List the rows that belong to some violating pair and count them; -1 if over `limit`."""
    cdef intp k, count = 0
    cdef unsigned found
    for k from 0 <= k < rows.size by DOUBLE_LANES:
        count += count_bits(_unsettled(rows, k, low, high))
    if count > limit:
        return -1
    for k from 0 <= k < rows.size by DOUBLE_LANES:
        found = _unsettled(rows, k, low, high)
        while found:
            positions[0] = k + lowest_bit(found)
            positions += 1
            found &= found - 1
    return count


cdef inline intp _most_extreme(
    const Slopes* rows, bint rising, intp wanted, Candidate* best, intp* positions
) noexcept nogil:
    """List up to `wanted` rows of least rising, or greatest falling, slope."""
    cdef const double* offsets = rows.rise if rising else rows.fall
    cdef double sign = 1 if rising else -1, threshold = INFINITY
    cdef intp i, k, count = 0
    cdef unsigned found
    for k from 0 <= k < rows.size by DOUBLE_LANES:
        found = lanes_less(
            (load(rows.gradient + k) + load(offsets + k)) * splat(sign), splat(threshold)
        )
        while found:
            i = k + lowest_bit(found)
            best[count].first, best[count].second = sign * (rows.gradient[i] + offsets[i]), i
            count += 1
            found &= found - 1
        if count >= 2 * wanted:
            nth_element(best, best + wanted - 1, best + count)
            count, threshold = wanted, best[wanted - 1].first
    if count > wanted:
        nth_element(best, best + wanted - 1, best + count)
        count = wanted
    for k in range(count):
        positions[k] = best[k].second
    return count


cdef inline intp choose_working_set(
    const Slopes* rows, intp* positions, intp n_previous, intp size, char* memory
) noexcept nogil:
    """Replace the set at `positions` by one of at most `size` rows, ascending, and count them.

    The worst violators on either side join free rows of the last set, which stops the βs from
    zigzagging.
    """
    cdef intp k, count = 0
    if rows.size <= size:
        for k in range(rows.size):
            positions[k] = k
        return rows.size
    for k in range(n_previous):
        if rows.rise[positions[k]] == rows.fall[positions[k]]:
            positions[count] = positions[k]
            count += 1
    cdef intp n_free = count
    if n_free > size // 2:
        count = size // 2
        for k in range(count):
            positions[k] = positions[k * n_free // count]
    cdef intp wanted = (size - count) // 2
    count += _most_extreme(rows, True, wanted, <Candidate*>memory, positions + count)
    count += _most_extreme(rows, False, wanted, <Candidate*>memory, positions + count)
    sort(positions, positions + count)
    return unique(positions, positions + count) - positions
