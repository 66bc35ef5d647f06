"""Weighted sums, squares and products of the rows' deviations from a shift for each class."""

import numpy as np

from libc.string cimport memset

from .batches cimport (
    AHEAD, MIN_BATCH, Batch, Totals, absorb, batch_bytes, batch_in_place, batch_rows, load_batch,
    reads_in_place,
)
from .gram cimport (
    MAX_PARTS, PANEL_BYTES, SLICE_DEPTH, STRIP_WIDTH, BlockedGram, Piece, Upcoming,
    add_packed_gram, panel_width,
)
from .matrix cimport Matrix, as_matrix, value_bytes
from .simd cimport ceil_div, intp, real, round_up
from .threads cimport Job, carve, count_parts, part_start

from .gram import aligned_zeros, padded_squares

cdef enum:
    SHALLOW_DEPTH = 48  # up to SLICE_DEPTH columns, a chunk this shallow stays in L1
    MAX_SQUARES_WIDTH = 512  # a class's shift, sums and squares stay in L1
    MAX_NARROW_WIDTH = 320  # up to here, a whole Gram matrix and its chunk fit in L2
    CHUNKS_BYTES = 1 << 19  # the chunks of all classes together, where they can, fit in L2
    SAMPLE_ROWS = 32  # their mean is all but always within a standard deviation of the true one


cdef class Table:
    """The rows of a block, checked once for any number of passes."""

    def __init__(self, X, targets=None, weights=None, labels=None, intp n_classes=1):
        cdef Source* source = &self.source
        self.X, source.X = X, as_matrix(X)
        cdef intp i, n = source.X.n_rows
        cdef unsigned int top = 0
        source.width, source.n_classes = source.X.n_cols, n_classes
        if min(n, source.width, n_classes) < 1 or any(
            [part is not None and len(part) != n for part in (targets, weights, labels)]
        ):
            raise ValueError("Expected some rows, with one target, weight and label for each.")
        if targets is not None:
            self.targets = np.ascontiguousarray(targets, np.float64).reshape(n, -1)
            source.targets = &self.targets[0, 0]
            source.width += self.targets.shape[1]
        if weights is not None:
            self.weights = np.ascontiguousarray(weights, np.float64)
            source.weights = &self.weights[0]
        if labels is not None:
            self.labels = np.ascontiguousarray(labels, np.intc)
            source.labels = &self.labels[0]
            for i in range(n):
                top = max(top, <unsigned int>source.labels[i])
            if top >= n_classes:
                raise ValueError(f"Class codes must be between 0 and {n_classes - 1}.")
        source.padded = round_up(source.width, 8)
        self.n_columns, self.is_sparse = source.width, source.X.sparse
        self.is_fortran = source.X.row_stride == 1 and source.X.col_stride != 1

    def typical_rows(self):
        """For each class, the mean of its first few rows; exact in a constant column."""
        cdef Source source = self.source
        cdef intp i, j, count, label, n_full = 0, width = source.width
        cdef double[:, ::1] first = np.zeros((source.n_classes, width))
        cdef double[:, ::1] mean = np.zeros((source.n_classes, width))
        cdef intp[::1] seen = np.zeros(source.n_classes, np.intp)
        cdef intp height = MIN_BATCH if self.is_fortran else 1
        cdef double[:, ::1] rows = np.empty((height, source.padded))
        cdef intp top = -height
        for i in range(source.X.n_rows):
            label = label_of(&source, i)
            if seen[label] == SAMPLE_ROWS or weight_of(&source, i) == 0:
                continue
            if i >= top + height:
                top = i
                count = min(height, source.X.n_rows - i)
                load_batch(&source, i, count, 0, width, &rows[0, 0], source.padded)
            if not seen[label]:
                first[label, :] = rows[i - top, :width]
            for j in range(width):
                mean[label, j] += rows[i - top, j] - first[label, j]
            seen[label] += 1
            n_full += seen[label] == SAMPLE_ROWS
            if n_full == source.n_classes:
                break
        for label in range(source.n_classes):
            for j in range(width):
                mean[label, j] = first[label, j] + mean[label, j] / max(seen[label], 1)
        return mean.base

    def sum_squares(self, shift):
        """For each class: the weight, and the sums and squares of the deviations from `shift`."""
        cdef _Squares job = _Squares.__new__(_Squares)
        job.source = self.source
        shift = set_shift(&job.source, shift)
        cdef intp n = job.source.X.n_rows, padded = job.source.padded
        job.n_strips = ceil_div(padded, MAX_SQUARES_WIDTH)
        job.strip = round_up(ceil_div(padded, job.n_strips), 8)
        job.n_parts = count_parts(n, job.strip, 2 * job.source.n_classes * job.strip)
        totals = _new_totals(&job.source, job.n_parts, &job.totals)
        cdef intp scratch = batch_bytes(&job.source, job.strip)
        job.run(job.n_parts * job.n_strips, <double>n * padded, scratch)
        return _added_totals(&job.source, totals)

    def sum_products(self, shift, bint pooled, bint single):
        """`sum_squares`, and lower triangles of products for each class, or one if `pooled`.

        `single` takes the products in float32.
        """
        cdef Source source = self.source
        shift = set_shift(&source, shift)
        cdef intp n_grams = 1 if pooled else source.n_classes
        if source.width <= MAX_NARROW_WIDTH:
            totals, grams = _narrow_products(source, n_grams, single)
        else:
            totals, grams = _wide_products(source, n_grams, single)
        weight, sums, squares = _added_totals(&source, totals)
        return weight, sums, squares, grams[:, :, : source.width]


cdef object set_shift(Source* source, object shift):
    padded = aligned_zeros((source.n_classes, source.padded))
    padded[:, : source.width] = shift
    source.shift = <const double*>as_matrix(padded).data
    return padded


cdef inline intp _totals_size(const Source* source) noexcept nogil:
    return 2 * source.n_classes * source.padded + round_up(source.n_classes, 16)


cdef object _new_totals(const Source* source, intp n_parts, double** address):
    totals = aligned_zeros((n_parts, _totals_size(source)))
    address[0] = <double*>as_matrix(totals).data
    return totals


cdef inline Totals _totals_of(const Source* source, double* totals, intp part) noexcept nogil:
    cdef intp size = source.n_classes * source.padded
    totals += part * _totals_size(source)
    return Totals(totals + 2 * size, totals, totals + size)


cdef tuple _added_totals(const Source* source, object totals):
    cdef intp k = source.n_classes, size = 2 * k * source.padded
    total = add_parts(totals)
    columns = total[:size].reshape(2, k, source.padded)[:, :, : source.width]
    return total[size : size + k], columns[0], columns[1]


cdef object add_parts(object parts):
    if len(parts) == 1:
        return parts[0]
    with np.errstate(all="ignore"):  # the caller reports what is not finite
        return parts.sum(axis=0)


cdef class _Squares(Job):
    cdef Source source
    cdef double* totals
    cdef intp n_parts, n_strips, strip

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef Source source = self.source
        cdef intp count, part = index // self.n_strips, stride = self.strip
        cdef intp first = index % self.n_strips * stride, width = min(stride, source.width - first)
        cdef intp start = part_start(source.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(source.X.n_rows, self.n_parts, part + 1)
        cdef intp batch = batch_rows(&source, stride), n_batches = 0
        cdef Totals totals = _totals_of(&source, self.totals, part)
        cdef Batch rows
        while start < stop and width > 0:
            count = min(batch, stop - start)
            rows = load_batch(&source, start, count, first, width, <double*>scratch, stride)
            while rows.count:
                absorb(<double*>rows.x, &source, &rows, True, totals, False, <double*>NULL, 0)
            start += count
            n_batches += 1
            if n_batches % 256 == 0 and self.interrupted():
                return


cdef class _NarrowProducts(Job):
    """Each part deals its rows to a chunk for each class, and multiplies a chunk when it fills."""

    cdef Source source
    cdef double* totals
    cdef double* grams  # (parts, n_grams, width, stride)
    cdef intp n_parts, n_grams, stride, depth, chunk_bytes
    cdef bint single

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        if self.single:
            _multiply_part(self, part, <float*>scratch)
        else:
            _multiply_part(self, part, <double*>scratch)


cdef void _multiply_part(_NarrowProducts job, intp part, real* chunks) noexcept nogil:
    cdef Source source = job.source
    cdef intp before, g, width = source.width, padded = source.padded, depth = job.depth
    cdef intp start = part_start(source.X.n_rows, job.n_parts, part)
    cdef intp stop = part_start(source.X.n_rows, job.n_parts, part + 1)
    cdef intp n_grams = job.n_grams, gram_size = width * job.stride
    cdef intp across = panel_width(chunks), chunk_size = job.chunk_bytes // sizeof(real)
    cdef intp batch = batch_rows(&source, padded), n_multiplied = 0
    cdef intp lead = AHEAD if reads_in_place(&source) else batch  # past what is prefetched already
    cdef Totals totals = _totals_of(&source, job.totals, part)
    cdef double* grams = job.grams + part * n_grams * gram_size
    cdef char* scratch = <char*>(chunks + n_grams * chunk_size)
    cdef double* buffer = <double*>carve(&scratch, batch_bytes(&source, padded))
    cdef Batch rows
    cdef real* packed
    cdef intp* filled = <intp*>scratch
    memset(filled, 0, n_grams * sizeof(intp))
    if real is float:  # rows are packed in half vectors, and leftovers may be slow subnormals
        memset(chunks, 0, n_grams * job.chunk_bytes)
    while start < stop:
        if reads_in_place(&source):
            rows = batch_in_place(&source, start, stop - start)
        else:
            rows = load_batch(&source, start, min(batch, stop - start), 0, width, buffer, padded)
        start += rows.count
        while rows.count:
            g, before = source.labels[rows.start] if n_grams > 1 else 0, rows.count
            packed = chunks + g * chunk_size + filled[g] * across
            if rows.single:
                absorb(<float*>rows.x, &source, &rows, True, totals, True, packed, depth * across)
            else:
                absorb(<double*>rows.x, &source, &rows, True, totals, True, packed, depth * across)
            filled[g] += before - rows.count
            if filled[g] == depth:
                add_packed_gram(
                    grams + g * gram_size, job.stride, chunks + g * chunk_size, depth, width,
                    depth, _upcoming(&source.X, rows.start + lead, depth),
                )
                filled[g] = 0
                n_multiplied += 1
                if n_multiplied % 16 == 0 and job.interrupted():
                    return
    for g in range(n_grams):
        if filled[g]:
            add_packed_gram(
                grams + g * gram_size, job.stride, chunks + g * chunk_size, depth, width,
                filled[g], Upcoming(NULL, 0),
            )


cdef inline Upcoming _upcoming(const Matrix* X, intp start, intp count) noexcept nogil:
    cdef intp row_bytes = X.n_cols * value_bytes(X)
    if X.sparse or X.row_stride != X.n_cols or start + count > X.n_rows:
        return Upcoming(NULL, 0)
    return Upcoming(X.data + start * row_bytes, count * row_bytes)


cdef tuple _narrow_products(Source source, intp n_grams, bint single):
    cdef _NarrowProducts job = _NarrowProducts.__new__(_NarrowProducts)
    cdef intp n = source.X.n_rows, width = source.width
    cdef intp row_bytes = round_up(width * (4 if single else 8), PANEL_BYTES)
    cdef double work = source.padded * (1 + width / 16.0)
    job.source, job.n_grams, job.single = source, n_grams, single
    cdef intp deepest = SHALLOW_DEPTH if width <= SLICE_DEPTH else SLICE_DEPTH
    job.depth = min(max(CHUNKS_BYTES // (n_grams * row_bytes) // 16, 1) * 16, deepest, n)
    job.chunk_bytes = round_up(job.depth * row_bytes, 64)
    # A part's results cost fresh pages, so it takes more work than usual to repay them.
    job.n_parts = count_parts(n, work / 4, n_grams * width * width + _totals_size(&source))
    totals = _new_totals(&source, job.n_parts, &job.totals)
    grams = padded_squares(job.n_parts * n_grams, width)
    cdef double[:, :, ::1] parts = grams
    job.grams, job.stride = &parts[0, 0, 0], parts.shape[2]
    cdef intp scratch = n_grams * (job.chunk_bytes + 8) + batch_bytes(&source, source.padded)
    job.run(job.n_parts, n * work, scratch)
    return totals, add_parts(grams.reshape(job.n_parts, n_grams, width, job.stride))


cdef class _WideProducts(BlockedGram):
    cdef Source source
    cdef double* totals

    cdef void pack(self, Piece piece, char* scratch) noexcept nogil:
        if self.single:
            _pack_columns(self, piece, <float*>piece.panels, <double*>scratch)
        else:
            _pack_columns(self, piece, <double*>piece.panels, <double*>scratch)


cdef void _pack_columns(
    _WideProducts job, Piece piece, real* panels, double* buffer
) noexcept nogil:
    cdef Source source = job.source
    cdef Totals totals = _totals_of(&source, job.totals, piece.part)
    cdef intp start, across = panel_width(panels), stop = piece.start + piece.count
    cdef intp batch = batch_rows(&source, STRIP_WIDTH)
    cdef Batch rows
    for start from piece.start <= start < stop by batch:
        rows = load_batch(
            &source, start, min(batch, stop - start), piece.first, piece.n_columns, buffer,
            STRIP_WIDTH,
        )
        while rows.count:
            absorb(
                <double*>rows.x, &source, &rows, piece.first_sight, totals,
                True, panels + (rows.start - piece.start) * across, job.depth * across,
            )


cdef tuple _wide_products(Source source, intp n_grams, bint single):
    cdef _WideProducts job = _WideProducts.__new__(_WideProducts)
    cdef const intp[::1] picks
    cdef intp n = source.X.n_rows
    job.source, job.single = source, single
    totals = _new_totals(&source, MAX_PARTS, &job.totals)
    grams = padded_squares(n_grams, source.width)
    for label in range(n_grams):
        if n_grams > 1:
            picks = np.flatnonzero(np.asarray(<int[:source.X.n_rows]><int*>source.labels) == label)
            n = picks.shape[0]
            if not n:
                continue
            job.source.picks = &picks[0]
        job.accumulate(grams[label], n, batch_bytes(&source, STRIP_WIDTH))
    return totals, grams
