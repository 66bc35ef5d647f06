# Several models' weights side by side, a vector for each column, so that a sparse row's value
# meets all of them in one cache line.

from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, lanes_less, load, muladd, splat, store, transpose, vabs,
)
from .visits cimport Row


cdef inline void fill_table(double* table, double** weights, intp count, intp width) noexcept nogil:
    """Spare lanes repeat the last model."""
    cdef Vec[double] square[DOUBLE_LANES]
    cdef intp j, c
    for j from 0 <= j < width by DOUBLE_LANES:
        for c in range(DOUBLE_LANES):
            square[c] = load(weights[min(c, count - 1)] + j)
        transpose(square)
        for c in range(DOUBLE_LANES):
            store(table + (j + c) * DOUBLE_LANES, square[c])


cdef inline void empty_table(
    const double* table, double** weights, intp count, intp width
) noexcept nogil:
    cdef Vec[double] square[DOUBLE_LANES]
    cdef intp j, c
    for j from 0 <= j < width by DOUBLE_LANES:
        for c in range(DOUBLE_LANES):
            square[c] = load(table + (j + c) * DOUBLE_LANES)
        transpose(square)
        for c in range(count):
            store(weights[c] + j, square[c])


cdef inline inlined table_products(Row row, const double* table, double* out) noexcept nogil:
    """The row times each model's weights."""
    cdef Vec[double] sums[4]
    cdef Vec[double] weights
    cdef intp j, v, whole = row.length - row.length % 4
    for v in range(4):
        sums[v] = splat(0.0)
    for j from 0 <= j < whole by 4:
        for v in range(4):
            weights = load(table + <intp>row.indices[j + v] * DOUBLE_LANES)
            sums[v] = muladd(splat(row.values[j + v]), weights, sums[v])
    for j in range(whole, row.length):
        weights = load(table + <intp>row.indices[j] * DOUBLE_LANES)
        sums[0] = muladd(splat(row.values[j]), weights, sums[0])
    store(out, (sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline inlined add_to_table(Row row, const double* factors, double* table) noexcept nogil:
    """Each model's weights gain their own multiple of the row."""
    cdef Vec[double] multiples = load(factors)
    cdef double* weights
    cdef intp j
    if not lanes_less(splat(0.0), vabs(multiples)):
        return
    for j in range(row.length):
        weights = table + <intp>row.indices[j] * DOUBLE_LANES
        store(weights, muladd(splat(row.values[j]), multiples, load(weights)))
