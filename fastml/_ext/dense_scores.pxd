# A few dense rows against k rows of weights, and the adjoint. The rows are read where they lie,
# and widened, shifted and, if asked, squared in registers.

from libc.float cimport DBL_MAX

from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, inlined, intp, load, load_wide, load_wide_first, muladd, prefetch,
    splat, store, stored, sum_each, vmin,
)
from .tiles cimport TILE_VECTORS, clear_tile


cdef struct Strip:
    intp count  # of rows
    intp width
    intp step  # from one row of X to the next
    bint squared
    const double* shift  # like each row of weights or sums, padded with zeros to `stride`
    intp stride
    intp height  # from one score's values to the next's


cdef inline inlined _read(
    Vec[double]* out, const stored* x, int n, Vec[double] shift, bint squared
) noexcept nogil:
    """Squares are kept finite, so that a row without weight adds nothing."""
    out[0] = (load_wide(x) if n == DOUBLE_LANES else load_wide_first(x, n)) - shift
    if squared:
        out[0] = vmin(out[0] * out[0], splat(DBL_MAX))


cdef inline inlined _add_products(
    Vec[double]* sums, int n_scores, const stored** rows, intp j, int n, Strip s, bint squared,
    const double* weights,
) noexcept nogil:
    cdef Vec[double] x, shift = load(s.shift + j)
    cdef Vec[double] w[3]
    cdef int i, c
    for c in range(n_scores):
        w[c] = load(weights + c * s.stride + j)
    for i in range(DOUBLE_LANES):
        _read(&x, rows[i] + j, n, shift, squared)
        for c in range(n_scores):
            sums[c * DOUBLE_LANES + i] = muladd(x, w[c], sums[c * DOUBLE_LANES + i])


cdef inline inlined _score_tile(
    int n_scores, const stored** rows, Strip s, bint squared, const double* weights, double* out,
    const char* upcoming, intp quota,
) noexcept nogil:
    """A vector's worth of rows times one to three rows of weights."""
    cdef Vec[double] sums[3 * DOUBLE_LANES]
    cdef intp j, offset, whole = s.width - s.width % DOUBLE_LANES
    cdef int c
    clear_tile(&sums[0], n_scores * DOUBLE_LANES)
    for j from 0 <= j < whole by DOUBLE_LANES:
        for offset from 0 <= offset < quota by 64:
            prefetch(upcoming + offset)
        upcoming += quota
        _add_products(&sums[0], n_scores, rows, j, DOUBLE_LANES, s, squared, weights)
    if whole < s.width:
        _add_products(&sums[0], n_scores, rows, whole, s.width - whole, s, squared, weights)
    for c in range(n_scores):
        store(out + c * s.height, sum_each(&sums[c * DOUBLE_LANES]))


cdef inline void dense_scores(
    const stored* x, Strip s, const double* weights, intp k, double* out, intp ahead
) noexcept nogil:
    """out[score, row], in whole vectors. Meanwhile it fetches the rows that lie `ahead` rows on."""
    cdef const stored* rows[DOUBLE_LANES]
    cdef const char* upcoming
    cdef const double* w
    cdef double* scores
    cdef intp first, i, c, n_vectors = max(1, s.width // DOUBLE_LANES)
    cdef intp share = ceil_div(DOUBLE_LANES * s.width * sizeof(stored), ceil_div(k, 3))
    cdef intp quota = ceil_div(share, n_vectors) if ahead else 0
    for first from 0 <= first < s.count by DOUBLE_LANES:
        for i in range(DOUBLE_LANES):
            rows[i] = x + min(first + i, s.count - 1) * s.step
        upcoming, c = <const char*>(x + (first + ahead) * s.step), 0
        while c < k:
            w, scores = weights + c * s.stride, out + c * s.height + first
            if s.squared:
                _score_tile(1, rows, s, True, w, scores, upcoming, 0)
            elif k - c >= 3:
                _score_tile(3, rows, s, False, w, scores, upcoming, quota)
                c += 2
            else:
                _score_tile(1, rows, s, False, w, scores, upcoming, quota)
            c += 1
            upcoming += share


cdef inline inlined _sum_tile(
    int n_factors, int vectors, intp n, const stored* x, Strip s, const double* factors,
    double* out,
) noexcept nogil:
    """The weighted sums of n columns, which fill at most `vectors` vectors."""
    cdef Vec[double] sums[5 * 4]
    cdef Vec[double] row[4]
    cdef Vec[double] factor
    cdef int widths[4]
    cdef intp i
    cdef int c, v
    clear_tile(&sums[0], n_factors * vectors)
    for v in range(vectors):
        widths[v] = min(max(n - v * DOUBLE_LANES, 0), <intp>DOUBLE_LANES)
    for i in range(s.count):
        for v in range(vectors):
            _read(
                &row[v], x + i * s.step + v * DOUBLE_LANES, widths[v],
                load(s.shift + v * DOUBLE_LANES), s.squared,
            )
        for c in range(n_factors):
            factor = splat(factors[c * s.height + i])
            for v in range(vectors):
                sums[c * vectors + v] = muladd(factor, row[v], sums[c * vectors + v])
    for c in range(n_factors):
        for v in range(vectors):
            if widths[v]:
                store(out + v * DOUBLE_LANES, load(out + v * DOUBLE_LANES) + sums[c * vectors + v])
        out += s.stride


cdef inline inlined _sum_tiles(
    int vectors, intp n, const stored* x, Strip s, const double* factors, intp k, double* out
) noexcept nogil:
    cdef intp c = 0
    while c < k:
        if k - c >= 5:
            _sum_tile(5, vectors, n, x, s, factors + c * s.height, out + c * s.stride)
            c += 5
        elif k - c >= 2:
            _sum_tile(2, vectors, n, x, s, factors + c * s.height, out + c * s.stride)
            c += 2
        else:
            _sum_tile(1, vectors, n, x, s, factors + c * s.height, out + c * s.stride)
            c += 1


cdef inline void add_dense_sums(
    const stored* x, Strip s, const double* factors, intp k, double* out
) noexcept nogil:
    """out[score, column] += factors[score, row] @ rows. `shift` needs a spare vector."""
    cdef intp n, j = 0
    while j < s.width:
        if s.width - j >= TILE_VECTORS * DOUBLE_LANES:
            n = TILE_VECTORS * DOUBLE_LANES
            _sum_tiles(TILE_VECTORS, n, x + j, s, factors, k, out + j)
        else:
            n = min(s.width - j, 2 * DOUBLE_LANES)
            _sum_tiles(2, n, x + j, s, factors, k, out + j)
        j += n
        s.shift += n
