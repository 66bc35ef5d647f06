# One CSR row against k columns of weights, and the adjoint.

from .simd cimport (
    DOUBLE_LANES, Vec, inlined, intp, load, load_first, muladd, prefetch, splat, store, stored,
)

cdef enum:
    AHEAD = 512  # stored values to fetch in advance
    COLUMNS_AHEAD = 12  # stored values between fetching a column's weights or sums and using them
    GROUP = 3  # vectors of scores in one read of the row


cdef struct Row:
    const int* columns
    intp length
    intp readable  # the last valid index into `columns`, which go on into later rows


cdef inline inlined sparse_scores(
    const stored* x, Row row, bint squared, const double* theta, intp k, double* out, intp height
) noexcept nogil:
    """Adds one row's products to out[score * height]."""
    cdef intp first = 0
    if k == 1:
        _one_score(x, row, squared, theta, out)
        return
    while k - first > (GROUP - 1) * DOUBLE_LANES:
        _score_vectors(GROUP, x, row, squared, theta, k, first, out, height)
        first += GROUP * DOUBLE_LANES
    if k - first > DOUBLE_LANES:
        _score_vectors(2, x, row, squared, theta, k, first, out, height)
    elif k > first:
        _score_vectors(1, x, row, squared, theta, k, first, out, height)


cdef inline inlined _one_score(
    const stored* x, Row row, bint squared, const double* theta, double* out
) noexcept nogil:
    cdef double sums[4]
    cdef double value
    cdef intp j, c
    for c in range(4):
        sums[c] = 0
    for j from 0 <= j < row.length - 3 by 4:
        prefetch(x + j + AHEAD)
        prefetch(row.columns + j + AHEAD)
        for c in range(4):
            value = x[j + c]
            sums[c] += (value * value if squared else value) * theta[row.columns[j + c]]
    for j in range(row.length - row.length % 4, row.length):
        value = x[j]
        sums[0] += (value * value if squared else value) * theta[row.columns[j]]
    out[0] += (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline inlined _score_vectors(
    int n_vectors, const stored* x, Row row, bint squared, const double* theta, intp k,
    intp first, double* out, intp height,
) noexcept nogil:
    """The scores from `first` on. The last vector may be short."""
    cdef Vec[double] totals[GROUP]
    cdef double sums[GROUP * DOUBLE_LANES]
    cdef Vec[double] value
    cdef const double* weights
    cdef const double* later
    cdef intp j, count = min(k - first, <intp>n_vectors * DOUBLE_LANES)
    cdef int v, last = n_vectors - 1, rest = count - last * DOUBLE_LANES
    for v in range(n_vectors):
        totals[v] = splat(0.0)
    for j in range(row.length):
        later = theta + row.columns[min(j + COLUMNS_AHEAD, row.readable)] * k + first
        for v in range(n_vectors):
            prefetch(later + v * DOUBLE_LANES)
        prefetch(later + count - 1)
        value, weights = splat(<double>x[j]), theta + row.columns[j] * k + first
        if squared:
            value = value * value
        for v in range(last):
            totals[v] = muladd(value, load(weights + v * DOUBLE_LANES), totals[v])
        totals[last] = muladd(value, load_first(weights + last * DOUBLE_LANES, rest), totals[last])
    for v in range(n_vectors):
        store(&sums[v * DOUBLE_LANES], totals[v])
    for j in range(count):
        out[(first + j) * height] += sums[j]


cdef inline inlined scatter(
    const stored* x, Row row, const double* factors, intp pitch, bint with_squares, double* sums
) noexcept nogil:
    """Adds each value times `pitch` factors to sums[column * pitch], and its square times as many.

    The pitch is 1 without squares, 3 with them, or else a whole number of vectors.
    """
    cdef const int* columns = row.columns
    cdef double slope = factors[0], curvature = factors[1], value
    cdef double totals[4]
    cdef intp places[4]
    cdef Vec[double] values, factor
    cdef double* out
    cdef intp j, c
    if pitch == 1:
        for j from 0 <= j < row.length - 3 by 4:  # a row's columns differ, so loads may go first
            for c in range(4):
                places[c] = columns[j + c]
                totals[c] = sums[places[c]] + slope * x[j + c]
            for c in range(4):
                sums[places[c]] = totals[c]
        for j in range(row.length - row.length % 4, row.length):
            sums[columns[j]] += slope * x[j]
    elif pitch == 3:
        for j in range(row.length):
            value, out = x[j], sums + 3 * <intp>columns[j]
            out[0] += slope * value
            out[1] += curvature * value
            out[2] += curvature * value * value
    else:
        for j in range(row.length):
            values, out = splat(<double>x[j]), sums + columns[j] * pitch
            for c from 0 <= c < pitch by DOUBLE_LANES:
                factor = load(factors + c)
                if with_squares:
                    factor = muladd(values, load(factors + pitch + c), factor)
                store(out + c, muladd(values, factor, load(out + c)))
