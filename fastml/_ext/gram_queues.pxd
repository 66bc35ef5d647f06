# Weighted Gram matrices of chosen rows of [X - shift, constant]. Rows wait in a queue for each
# matrix, so that its update is worth the traffic.

from libc.math cimport sqrt

from .gram cimport add_gram
from .matrix cimport Matrix, load_rows, stored_value
from .simd cimport DOUBLE_LANES, Vec, intp, load, lowest_bit, splat, store

cdef enum:
    QUEUE = 64


cdef struct Queue:
    intp length
    intp rows[QUEUE]
    double weights[QUEUE]
    double offered  # the weight of all rows so far, chosen or not
    double* gram  # (n_cols + 1, stride), of which the lower triangle is summed


cdef struct Source:
    const Matrix* X
    const double* shift
    double constant
    intp stride
    double* copies  # room for QUEUE dense rows


cdef inline bint enqueue(
    Queue* queue, intp first_row, Vec[double] weight, unsigned kept
) noexcept nogil:
    """Add the rows whose bits are set in `kept`. Returns whether the queue must now be flushed."""
    cdef double weights[DOUBLE_LANES]
    cdef intp length = queue.length
    store(&weights[0], weight)
    while kept:
        queue.rows[length] = first_row + lowest_bit(kept)
        queue.weights[length] = weights[lowest_bit(kept)]
        length += 1
        kept &= kept - 1
    queue.length = length
    return length > QUEUE - DOUBLE_LANES


cdef inline void flush(Queue* queue, Source source) noexcept nogil:
    cdef intp i, j, count = queue.length, stride = source.stride, width = source.X.n_cols + 1
    cdef double* rows = source.copies
    cdef Vec[double] root
    queue.length = 0
    if source.X.sparse:
        for i in range(count):
            _add_sparse_product(source, queue.rows[i], queue.weights[i], queue.gram)
    elif count:
        load_rows(source.X, &queue.rows[0], 0, count, source.shift, NULL, rows, stride)
        for i in range(count):
            rows[i * stride + width - 1] = source.constant
        for i in range(count):
            queue.weights[i] = sqrt(queue.weights[i])
        for i in range(count):
            root = splat(queue.weights[i])
            for j from i * stride <= j < (i + 1) * stride by DOUBLE_LANES:
                store(rows + j, root * load(rows + j))
        add_gram(queue.gram, stride, rows, rows, stride, width, count)


cdef inline void _add_sparse_product(
    Source source, intp row, double weight, double* gram
) noexcept nogil:
    cdef Matrix X = source.X[0]
    cdef intp a, b, first = X.indptr[row]
    cdef double* last = gram + X.n_cols * source.stride
    cdef double* line
    cdef double factor
    for a in range(first, X.indptr[row + 1]):
        factor, line = weight * stored_value(&X, a), gram + X.indices[a] * source.stride
        last[X.indices[a]] += factor * source.constant
        for b in range(first, a + 1):
            line[X.indices[b]] += factor * stored_value(&X, b)
    last[X.n_cols] += weight * source.constant
