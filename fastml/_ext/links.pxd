# From scores to predictions. Scores lie as scores[class * stride + row]: a lane holds a row.

from .simd cimport (
    DOUBLE_LANES, Vec, intp, lanes, load, load_wide, real, splat, store, store_narrow, stored,
    transpose, vexp, vlog, vmax, where_less,
)

cdef enum Link:
    IDENTITY
    ARGMAX
    SOFTMAX
    LOG_SOFTMAX
    LOG_SUM_EXP


cdef inline Link as_link(str name) except *:
    return <Link><int>("identity", "argmax", "softmax", "log_softmax", "log_sum_exp").index(name)


cdef inline void apply_link(
    real* scores, intp k, intp stride, intp count, Link link, real* levels
) noexcept nogil:
    """In place. ARGMAX and LOG_SUM_EXP leave their one result in class 0's place.

    `levels`, unless NULL, gets each row's log-sum-exp; under ARGMAX, its highest score.
    """
    cdef Vec[real] top, total, winner, v
    cdef intp i = 0, c
    while i < count:
        top, winner, total = load(scores + i), splat(<real>0), splat(<real>0)
        for c in range(1, k):
            v = load(scores + c * stride + i)
            winner = where_less(top, v, splat(<real>c), winner)
            top = vmax(v, top)
        if link == ARGMAX:
            store(scores + i, winner)
        else:
            for c in range(k):
                v = load(scores + c * stride + i) - top
                store(scores + c * stride + i, vexp(v) if link == SOFTMAX else v)
                total = total + vexp(v)
            if levels or link == LOG_SUM_EXP:
                top = top + vlog(total)
            if link == LOG_SUM_EXP:
                store(scores + i, top)
            else:
                total = splat(<real>1) / total if link == SOFTMAX else vlog(total)
                for c in range(k):
                    v = load(scores + c * stride + i)
                    store(scores + c * stride + i, v * total if link == SOFTMAX else v - total)
        if levels:
            store(levels + i, top)
        i += lanes(scores)


cdef inline void write_rows(
    const real* scores, intp k, intp stride, intp count, stored* out
) noexcept nogil:
    """Copy to a C-ordered (count, k) array."""
    cdef Vec[double] square[DOUBLE_LANES]
    cdef intp i, c, first
    cdef int line
    if k == 1:
        for i in range(count):
            out[i] = <stored>scores[i]
        return
    if k == 2:
        for i in range(count):
            out[2 * i], out[2 * i + 1] = <stored>scores[i], <stored>scores[stride + i]
        return
    # A row shorter than a vector spills into those after it, which are written later.
    cdef intp whole = max(count - (DOUBLE_LANES - 1) // k, 0) // DOUBLE_LANES * DOUBLE_LANES
    for i from 0 <= i < whole by DOUBLE_LANES:
        for c from 0 <= c < k by DOUBLE_LANES:
            first = max(min(c, k - DOUBLE_LANES), 0)  # the last square overlaps the one before
            for line in range(DOUBLE_LANES):
                square[line] = load_wide(scores + min(first + line, k - 1) * stride + i)
            transpose(&square[0])
            for line in range(DOUBLE_LANES):
                store_narrow(out + (i + line) * k + first, square[line])
    for i in range(whole, count):
        for c in range(k):
            out[i * k + c] = <stored>scores[c * stride + i]
