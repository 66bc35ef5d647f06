"""Distances from rows to cluster centres, as direct float64 differences give them."""

import numpy as np

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport isfinite
from libc.string cimport memcpy, memset

from .matrix cimport as_matrix, as_values, load_panel, stored_value, values_per_row
from .simd cimport (
    DOUBLE_LANES, FLOAT_LANES, Vec, ceil_div, lane_sum, lanes_less, load, load_first, lowest_bit,
    muladd, round_up, splat, store, store_first, store_narrow, vsqrt,
)
from .threads cimport carve, count_parts, part_start
from .tiles cimport multiply

from .checks import require_finite

cdef object empty = np.empty, contiguous = np.ascontiguousarray
cdef object FLOAT64 = np.dtype(np.float64), BYTE = np.dtype(np.uint8)

# A distance found as |x|² + |c|² - 2 x·c is recomputed if it is a smaller share of the squares
# than this, so cancellation costs it at most 4 of its 16 digits.
cdef double CANCELLATION = 1e-4
cdef intp MAX_CENTERS = 1 << 24  # labels pass through float32 lanes

cdef enum:
    FEW_ROWS = 4  # fewer are compared directly: packing the centres would cost more
    TRANSFORM_ROWS = 48
    PART_VALUES = 1 << 15  # of the centres, in one thread's turn
    MAX_CENTER_PARTS = 64
    NARROW = 5  # rows with fewer values would leave most of a vector empty


cdef void* data_of(object array) except? NULL:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)
    cdef void* data = buffer.buf
    PyBuffer_Release(&buffer)
    return data


cdef const int* as_labels(object labels, intp n_rows, intp k) except? NULL:
    cdef const int[::1] view = labels
    cdef const int* values = &view[0]
    cdef unsigned highest = 0
    cdef intp i
    for i in range(view.shape[0]):
        highest = max(highest, <unsigned>values[i])
    if view.shape[0] != n_rows or highest >= k:
        raise ValueError(f"Expected {n_rows} labels between 0 and {k - 1}.")
    return values


cdef double squared_length(const double* a, intp d) noexcept nogil:
    cdef Vec[double] v, total = splat(0.0)
    cdef intp j
    for j from 0 <= j < d by DOUBLE_LANES:
        v = load(a + j) if j + DOUBLE_LANES <= d else load_first(a + j, d - j)
        total = muladd(v, v, total)
    return lane_sum(total)


cdef class CenterJob(Job):
    """A job on the rows of X and k centres."""

    cdef int bind(self, object X, intp k) except -1:
        if not 0 < k <= MAX_CENTERS:
            raise ValueError(f"There must be between 1 and {MAX_CENTERS} centres; got {k}.")
        self.X_object, self.X, self._owned = X, as_matrix(X), []
        self.k, self.d, self.stride = k, self.X.n_cols, round_up(self.X.n_cols, FLOAT_LANES)
        if self.X.sparse:
            self.norms = <double*>self.reserve(k * sizeof(double))
        return 0

    cdef int set_centers(self, object centers) except -1:
        centers = contiguous(centers, FLOAT64)
        if centers.shape != (self.k, self.d):
            raise ValueError(
                f"The centres have shape {centers.shape}, but {(self.k, self.d)} is needed."
            )
        self.centers_object, self.centers = centers, <const double*>data_of(centers)
        if self.X.sparse:
            sum_over_centers(_measure_norm, <void*>self, self.k, self.d)
        return 0

    cdef void* reserve(self, intp n_bytes) except NULL:
        memory = empty(n_bytes + 64, BYTE)
        self._owned.append(memory)
        return <void*>round_up(<intp>data_of(memory), 64)

    cdef void* reserve_zeros(self, intp n_bytes) except NULL:
        return memset(self.reserve(n_bytes), 0, n_bytes)

    cdef int require_finite_distances(self) except -1:
        if self.overflowed:
            require_finite(self.X_object)
            if self.centers_object is not None:
                require_finite(self.centers_object, "cluster_centers_")
            raise ValueError("Squared distances overflow float64. Scale X or its weights down.")
        return 0

    cdef double sparse_distance(self, intp i, intp j) noexcept nogil:
        cdef Matrix X = self.X
        cdef const double* center = self.centers + j * self.d
        cdef double c, gap, stored_part = 0, covered = 0
        cdef intp position, column = 0
        for position in range(X.indptr[i], X.indptr[i + 1]):
            c = center[X.indices[position]]
            gap = stored_value(&X, position) - c
            stored_part += gap * gap
            covered += c * c
        gap = stored_part + (self.norms[j] - covered)
        if gap >= CANCELLATION * self.norms[j] and isfinite(gap):
            return gap
        for position in range(X.indptr[i], X.indptr[i + 1]):
            stored_part += squared_length(center + column, X.indices[position] - column)
            column = X.indices[position] + 1
        return stored_part + squared_length(center + column, self.d - column)


cdef class _EachCenter(Job):
    cdef CenterTask visit
    cdef void* context
    cdef intp k, n_parts
    cdef double[MAX_CENTER_PARTS] totals

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        self.totals[part] = _sum_between(
            self.visit, self.context, self.k * part // self.n_parts,
            self.k * (part + 1) // self.n_parts,
        )


cdef inline double _sum_between(CenterTask task, void* context, intp j, intp stop) noexcept nogil:
    cdef double total = 0
    while j < stop:
        total += task(context, j)
        j += 1
    return total


cdef double sum_over_centers(CenterTask task, void* context, intp k, intp d) except? -1:
    cdef intp part, n_parts = min(k, k * d // PART_VALUES, <intp>MAX_CENTER_PARTS)
    if n_parts < 2:
        return _sum_between(task, context, 0, k)
    cdef _EachCenter job = _EachCenter.__new__(_EachCenter)
    job.visit, job.context, job.k, job.n_parts = task, context, k, n_parts
    job.run(n_parts, <double>k * d)
    cdef double total = 0
    for part in range(n_parts):
        total += job.totals[part]
    return total


cdef double _measure_norm(void* job, intp j) noexcept nogil:
    cdef intp d = (<CenterJob>job).d
    (<CenterJob>job).norms[j] = squared_length((<CenterJob>job).centers + j * d, d)
    return 0


cdef class _OwnDistances(CenterJob):
    cdef const int* labels
    cdef const double* weight
    cdef double* out  # one distance for each row, or NULL
    cdef double* totals  # one weighted sum for each part
    cdef intp n_parts

    cdef void task(self, intp part, char* scratch) noexcept nogil:
        cdef intp start = part_start(self.X.n_rows, self.n_parts, part)
        cdef intp stop = part_start(self.X.n_rows, self.n_parts, part + 1)
        cdef intp i, count
        cdef int n
        cdef double* distances = <double*>carve(&scratch, batch_rows(self) * sizeof(double))
        cdef Vec[double] weight, total = splat(0.0)
        while start < stop:
            count = min(batch_rows(self), stop - start)
            if self.X.sparse or self.d >= NARROW:
                self.measure_rows(start, count, distances, <double*>scratch)
            else:
                self.measure_columns(start, count, distances, <double*>scratch)
            if self.out:
                memcpy(self.out + start, distances, count * sizeof(double))
            for i from 0 <= i < count by DOUBLE_LANES:
                n = min(<intp>DOUBLE_LANES, count - i)
                weight = load_first(self.weight + start + i, n) if self.weight else splat(1.0)
                total = muladd(load_first(distances + i, n), weight, total)
            start += count
            if start & 1023 < count and self.interrupted():
                return
        self.totals[part] = lane_sum(total)

    cdef void measure_rows(self, intp start, intp count, double* out, double* rows) noexcept nogil:
        cdef intp i, offset
        cdef const double* center
        if not self.X.sparse and self.X.col_stride == 1:  # read in place, in either type
            for i in range(count):
                center = self.centers + self.labels[start + i] * self.d
                offset = (start + i) * self.X.row_stride
                if self.X.single:
                    out[i] = squared_distance(<const float*>self.X.data + offset, center, self.d)
                else:
                    out[i] = squared_distance(<const double*>self.X.data + offset, center, self.d)
            return
        read_rows(self, NULL, start, count, rows)
        for i in range(count):
            out[i] = exact_distance(self, start + i, rows + i * self.stride, self.labels[start + i])

    cdef void measure_columns(
        self, intp start, intp count, double* out, double* panel
    ) noexcept nogil:
        cdef const int* labels = self.labels + start
        cdef const double* centers = self.centers
        cdef intp i, j, d = self.d, height = round_up(count, DOUBLE_LANES)
        cdef double gap
        load_panel(&self.X, NULL, start, count, NULL, NULL, panel, height)
        memset(out, 0, count * sizeof(double))
        for j in range(d):
            for i in range(count):
                gap = panel[j * height + i] - centers[labels[i] * d + j]
                out[i] += gap * gap

    cdef double measure(self, X, centers, labels, weight) except? -1:
        self.bind(X, len(centers))
        self.set_centers(centers)
        cdef intp part, n = self.X.n_rows
        cdef double total = 0, work = values_per_row(&self.X) + 8
        self.labels, self.weight = as_labels(labels, n, self.k), as_values(weight, n)
        self.n_parts = count_parts(n, work, 0)
        self.totals = <double*>self.reserve(self.n_parts * sizeof(double))
        cdef intp values_per_batch = batch_rows(self) * (1 + (0 if self.X.sparse else self.stride))
        self.run(self.n_parts, n * work, values_per_batch * sizeof(double) + 64)
        for part in range(self.n_parts):
            total += self.totals[part]
        self.overflowed = not isfinite(total)
        self.require_finite_distances()
        return total


def inertia(X, centers, labels, weight=None):
    """The weighted sum of the squared distances from rows to the centres that label them."""
    return _OwnDistances().measure(X, centers, labels, weight)


def own_distances(X, centers, labels):
    """The squared distance from each row to the centre that labels it."""
    cdef _OwnDistances job = _OwnDistances()
    out = empty(X.shape[0])
    job.out = <double*>data_of(out)
    job.measure(X, centers, labels, None)
    return out


cdef class _AllDistances(CenterJob):
    """Products of shifted rows and centres, with each lane holding one centre."""

    cdef Matrix out
    cdef const double* shift
    cdef double* columns  # the shifted centres, (d, width)
    cdef double* lengths  # their squared lengths
    cdef intp width, rows_per_task

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp start = index * self.rows_per_task
        cdef intp i, count, stop = min(start + self.rows_per_task, self.X.n_rows)
        cdef double* products = <double*>carve(&scratch, TRANSFORM_ROWS * self.width * 8)
        cdef double* rows = <double*>scratch
        cdef double[TRANSFORM_ROWS] lengths
        while start < stop:
            count = min(<intp>TRANSFORM_ROWS, stop - start)
            if not self.columns:
                memset(lengths, 0, sizeof(lengths))
                memset(products, 0, count * self.width * sizeof(double))
            elif self.X.sparse:
                for i in range(count):
                    lengths[i] = self.sparse_products(start + i, products + i * self.width)
            else:
                load_rows(&self.X, NULL, start, count, self.shift, NULL, rows, self.stride)
                for i in range(count):
                    lengths[i] = squared_length(rows + i * self.stride, self.d)
                multiply(
                    products, self.width, <const double*>rows, self.stride, 1,
                    <const double*>self.columns, self.width, count, self.k, self.d, False,
                )
            for i in range(count):
                _write_distances(self, start + i, lengths[i], products + i * self.width, rows)
            start += count

    cdef double sparse_products(self, intp i, double* products) noexcept nogil:
        """Also returns the row's squared length."""
        cdef Matrix X = self.X
        cdef intp j, position, width = self.width
        cdef const double* column
        cdef double value, length = 0
        memset(products, 0, width * sizeof(double))
        for position in range(X.indptr[i], X.indptr[i + 1]):
            value, column = stored_value(&X, position), self.columns + X.indices[position] * width
            length += value * value
            for j from 0 <= j < width by DOUBLE_LANES:
                store(products + j, muladd(splat(value), load(column + j), load(products + j)))
        return length

    cdef int pack(self) except -1:
        cdef Matrix centers = as_matrix(self.centers_object)
        cdef intp j
        if not self.X.sparse:
            self.shift = self.centers
        self.columns = <double*>self.reserve(self.d * self.width * sizeof(double))
        load_panel(&centers, NULL, 0, self.k, self.shift, NULL, self.columns, self.width)
        for j in range(self.k):
            self.lengths[j] = self.norms[j] if self.X.sparse else squared_distance(
                self.centers + j * self.d, self.shift, self.d
            )
        return 0


cdef inline void _write_distances(
    _AllDistances job, intp i, double length, double* products, double* row
) noexcept nogil:
    cdef Vec[double] squares, distances
    cdef float[FLOAT_LANES] narrow
    cdef unsigned doubtful
    cdef intp j, c, k = job.k
    cdef int count
    cdef bint is_read = False
    for j from 0 <= j < k by DOUBLE_LANES:
        count = min(<intp>DOUBLE_LANES, k - j)
        squares = load(job.lengths + j) + splat(length)
        distances = muladd(load(products + j), splat(-2.0), squares)
        doubtful = ~lanes_less(squares * splat(CANCELLATION), distances) & ((1 << count) - 1)
        if doubtful:
            if not is_read:
                read_rows(job, NULL, i, 1, row)
                is_read = True
            store(products + j, distances)
            while doubtful:
                c = j + lowest_bit(doubtful)
                products[c] = exact_distance(job, i, row, c)
                if not isfinite(products[c]):
                    job.overflowed = True
                doubtful &= doubtful - 1
            distances = load(products + j)
        if job.out.single:
            store_narrow(narrow, vsqrt(distances))
            store_first(<float*>job.out.data + i * k + j, load_first(narrow, count), count)
        else:
            store_first(<double*>job.out.data + i * k + j, vsqrt(distances), count)


def all_distances(X, centers):
    """Euclidean distances of shape (n, k), in X's type."""
    cdef _AllDistances job = _AllDistances()
    job.bind(X, len(centers))
    job.set_centers(centers)
    cdef intp n = job.X.n_rows
    cdef double work = values_per_row(&job.X) * (1 + job.k / 8.0) + 2 * job.k
    out = empty((n, job.k), X.dtype)
    job.out, job.width = as_matrix(out), round_up(job.k, DOUBLE_LANES)
    job.lengths = <double*>job.reserve_zeros(job.width * sizeof(double))
    if n >= FEW_ROWS:  # otherwise every distance comes out as zero, and so is recomputed
        job.pack()
    job.rows_per_task = round_up(<intp>min(1e6 / work, n / 8.0) + 1, TRANSFORM_ROWS)
    job.run(
        ceil_div(n, job.rows_per_task), n * work,
        TRANSFORM_ROWS * job.width * 8 + batch_bytes(job, TRANSFORM_ROWS) + 64,
    )
    job.require_finite_distances()
    return out
