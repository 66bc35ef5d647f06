# The best rows offered so far for one query. Equal distances rank by row, so the order of the
# offers never matters.

from cpython.mem cimport PyMem_RawRealloc
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY
from libc.string cimport memset

from .simd cimport (
    DOUBLE_LANES, intp, lanes_at_most, lanes_less, load_wide, lowest_bit, splat, stored,
)

cdef enum:
    NO_ROW = INT_MAX
    MAX_SORTED = 24  # up to this k, keeping the list sorted beats selecting now and then
    MAX_INSERTED = 8  # insertion sorts this many faster than partitioning does


cdef struct Neighbor:
    double distance
    intp row


cdef struct Shortlist:
    Neighbor* items
    intp size
    intp capacity  # negative once an allocation has failed
    intp k  # 0 keeps all that are within a radius, in items that the owner must free
    Neighbor last  # only what precedes this can enter


cdef inline bint precedes(Neighbor a, Neighbor b) noexcept nogil:
    return (a.distance < b.distance) | ((a.distance == b.distance) & (a.row < b.row))


cdef inline intp capacity_for(intp k) noexcept nogil:
    return k if k <= MAX_SORTED else 2 * k


cdef inline Shortlist new_shortlist(Neighbor* items, intp k, double radius) noexcept nogil:
    return Shortlist(items, 0, capacity_for(k), k, Neighbor(radius, NO_ROW))


cdef inline bint offer(Shortlist* found, double distance, intp row) noexcept nogil:
    """Return whether `last` may have moved. A NaN never enters."""
    cdef Neighbor new = Neighbor(distance, row)
    if not precedes(new, found.last):
        return False
    if 0 < found.k <= MAX_SORTED:
        found.size = min(found.size + 1, found.k)
        _insert(found.items, found.size - 1, new, False)
        if found.size < found.k:
            return False
        found.last = found.items[found.k - 1]
        return True
    if found.k == 0 and found.size == found.capacity and not _grow(found):
        return True
    found.items[found.size] = new
    found.size += 1
    if found.k == 0 or found.size < found.capacity:
        return False
    trim(found)
    return True


cdef inline void offer_run(
    Shortlist* found, const stored* distances, intp first_row, intp count
) noexcept nogil:
    """Offer consecutive rows, all after those offered so far."""
    cdef intp i, start, whole = count - count % DOUBLE_LANES
    cdef unsigned hits
    for start from 0 <= start < whole by DOUBLE_LANES:
        if found.last.row == NO_ROW:
            hits = lanes_at_most(load_wide(distances + start), splat(found.last.distance))
        else:
            hits = lanes_less(load_wide(distances + start), splat(found.last.distance))
        while hits:
            i = start + lowest_bit(hits)
            hits &= hits - 1
            offer(found, distances[i], first_row + i)
    for i in range(whole, count):
        offer(found, distances[i], first_row + i)


cdef inline void trim(Shortlist* found) noexcept nogil:
    """Drop all but the best k, by quickselect, which makes `last` as tight as it can be."""
    cdef intp middle, start = 0, stop = found.size, target = found.k - 1
    if found.k <= MAX_SORTED or found.size < found.k:
        return
    while stop - start > 1:
        middle = start + _partition(found.items + start, stop - start, False)
        if middle <= target:
            start = middle + 1
        if middle >= target:
            stop = middle
    found.size, found.last = found.k, found.items[target]


cdef inline intp sorting_bytes(intp count) noexcept nogil:
    return count * (sizeof(Neighbor) + sizeof(int)) + 16


cdef inline const Neighbor* sorted_neighbors(
    Neighbor* items, intp count, bint by_row, char* scratch
) noexcept nogil:
    """The items in order: dealt into as many even buckets, which leaves little to sort."""
    cdef Neighbor* dealt = <Neighbor*>scratch
    cdef int* ends = <int*>(dealt + count)
    cdef double low = INFINITY, high = -INFINITY
    cdef intp i, bucket, start = 0
    for i in range(count):
        low, high = min(low, _key(items[i], by_row)), max(high, _key(items[i], by_row))
    cdef double scale = (count - 1) / (high - low)
    if count <= MAX_INSERTED or not 0 < scale < INFINITY:
        _quicksort(items, count, by_row)
        return items
    memset(ends, 0, (count + 1) * sizeof(int))
    for i in range(count):
        ends[1 + <intp>((_key(items[i], by_row) - low) * scale)] += 1
    for bucket in range(count):
        ends[bucket + 1] += ends[bucket]
    for i in range(count):
        bucket = <intp>((_key(items[i], by_row) - low) * scale)
        dealt[ends[bucket]] = items[i]
        ends[bucket] += 1
    for bucket in range(count):
        if ends[bucket] - start > MAX_INSERTED:
            _quicksort(dealt + start, ends[bucket] - start, by_row)
        start = ends[bucket]
    _insertion_sort(dealt, count, by_row)
    return dealt


cdef inline double _key(Neighbor item, bint by_row) noexcept nogil:
    return item.row if by_row else item.distance


cdef inline void _quicksort(Neighbor* items, intp count, bint by_row) noexcept nogil:
    cdef intp middle
    while count > MAX_INSERTED:
        middle = _partition(items, count, by_row)
        _quicksort(items, middle, by_row)
        items += middle + 1
        count -= middle + 1
    _insertion_sort(items, count, by_row)


cdef inline void _insertion_sort(Neighbor* items, intp count, bint by_row) noexcept nogil:
    cdef intp i
    for i in range(1, count):
        _insert(items, i, items[i], by_row)


cdef inline bint _sorts_before(Neighbor a, Neighbor b, bint by_row) noexcept nogil:
    return a.row < b.row if by_row else precedes(a, b)


cdef inline void _insert(Neighbor* items, intp count, Neighbor new, bint by_row) noexcept nogil:
    while count and _sorts_before(new, items[count - 1], by_row):
        items[count] = items[count - 1]
        count -= 1
    items[count] = new


cdef inline intp _partition(Neighbor* items, intp count, bint by_row) noexcept nogil:
    """Lomuto's scheme, without branches. Rows are distinct, so no two items are equal."""
    cdef unsigned long long scrambled = <unsigned>((items[0].row + count) * 2654435761LL)
    cdef intp i, front = 0, chosen = scrambled * count >> 32
    cdef Neighbor item, pivot = items[chosen]
    items[chosen] = items[count - 1]
    for i in range(count - 1):
        item = items[i]
        items[i] = items[front]
        items[front] = item
        front += _sorts_before(item, pivot, by_row)
    items[count - 1] = items[front]
    items[front] = pivot
    return front


cdef inline bint _grow(Shortlist* found) noexcept nogil:
    cdef intp capacity = max(16, 2 * found.capacity)
    cdef void* items = PyMem_RawRealloc(found.items, capacity * sizeof(Neighbor))
    if items == NULL:
        found.capacity, found.last = -1, Neighbor(-INFINITY, 0)
        return False
    found.items, found.capacity = <Neighbor*>items, capacity
    return True
