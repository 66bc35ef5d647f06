"""Each row's nearest centre, exactly as direct float64 differences choose it.

Narrow tiles bound every distance (screening.pxd), and float64 decides where the bounds overlap.
Between calls, the triangle inequality keeps the bounds true as the centres move, so most
distances are never computed again. Bounds are in units of 1 / scale.
"""

import numpy as np

from libc.math cimport frexp, isfinite, ldexp, sqrt
from libc.string cimport memcpy, memset

from .centers cimport batch_bytes, data_of, exact_distance, read_rows, sum_over_centers
from .distance cimport squared_distance
from .matrix cimport Matrix, as_matrix, column_range, load_panel, load_rows, values_per_row
from .screening cimport grown, rounding_of, shrunk
from .simd cimport FLOAT_LANES, ceil_div, round_up, store
from .threads cimport Job, carve

cdef object empty = np.empty, INT32 = np.dtype(np.int32)

cdef double MAX_TASK_ROWS = 4096  # their labels and bounds stay in L1
cdef double TASK_WORK = 1 << 25  # keeps a task to milliseconds, for Ctrl-C
cdef intp TASK_COLUMNS = 1 << 10
# All that is known is dropped once the centres' spread has changed by this factor, or the origin's
# squared distance from them is this many times that spread's square.
cdef double SCALE_RANGE = 1 << 16, SHIFT_RANGE = 9


cdef class Assignment(CenterJob):
    """The labels of X's rows, kept up to date as the centres move."""

    def update(self, centers):
        """Relabel the rows, and return how many may have moved. Keeps a reference to centers."""
        previous = self.centers_object
        self.set_centers(centers)
        if self.centers_object is previous:
            return 0
        self.n_moved.store(0)
        self.pack()
        if previous is not None:
            self.previous = <const double*>data_of(previous)
            sum_over_centers(_measure_drift, <void*>self, self.k, self.d)
        cdef intp n = self.X.n_rows
        self.run(ceil_div(n, self.rows_per_task), n * self.row_work(), self.prepare())
        self.require_finite_distances()
        n_moved, self.is_fresh = n if self.is_fresh else self.n_moved.load(), False
        return n_moved

    cdef int set_up(self, X, intp k) except -1:
        self.bind(X, k)
        cdef intp i, n_terms = 0 if self.X.sparse else self.d
        if self.X.sparse:
            for i in range(self.X.n_rows):
                n_terms = max(n_terms, <intp>self.X.indptr[i + 1] - self.X.indptr[i])
        self.rounding = rounding_of(min(n_terms, RUN + n_terms // RUN + 1))
        self.width = round_up(k, FLOAT_LANES if self.X.sparse else 16)
        self.labels = empty(self.X.n_rows, INT32)
        self.label = <int*>data_of(self.labels)
        cdef intp n_packed = self.width * (self.d if self.X.sparse else self.stride)
        cdef char* memory = <char*>self.reserve(4 * (n_packed + 2 * self.width) + 16 * self.d + 256)
        self.packed = <float*>carve(&memory, 4 * n_packed)
        self.center_terms = <float*>carve(&memory, 4 * self.width)
        self.drift = <float*>carve(&memory, 4 * self.width)
        self.scales = <double*>memory
        if not self.X.sparse:
            self.shift = self.scales + self.d
            memset(self.packed + k * self.stride, 0, (self.width - k) * self.stride * sizeof(float))
        memset(self.drift, 0, k * sizeof(float))
        for i in range(k, self.width):
            self.center_terms[i] = INFINITY
        return 0

    cdef int cut_tasks(self, intp height, intp bounds_per_row) except -1:
        cdef intp n = self.X.n_rows
        cdef double work = self.row_work()
        cdef double rows = min(<double>MAX_TASK_ROWS, TASK_WORK / work, max(n / 8.0, 3e4 / work))
        self.height, self.rows_per_task = height, round_up(max(<intp>rows, 1), height)
        self.bounds_per_row = bounds_per_row
        if bounds_per_row:
            self.bounds = <float*>self.reserve(4 * bounds_per_row * round_up(n, height))
        return 0

    cdef intp rows_within(self, intp max_bytes, intp row_bytes) noexcept:
        cdef intp n = self.X.n_rows, spare = max_bytes - 4 * n * (1 + self.bounds_per_row)
        if spare >= n * row_bytes:
            return round_up(n, self.height)
        return max(<intp>0, spare) // row_bytes // self.height * self.height

    cdef void clear(self, intp start, intp stop) noexcept nogil:
        cdef intp per_row = self.bounds_per_row
        if self.is_fresh:
            memset(self.label + start, 0, (stop - start) * sizeof(int))
            if self.bounds:
                memset(
                    self.bounds + start * per_row, 0,
                    round_up(stop - start, self.height) * per_row * sizeof(float),
                )

    cdef double row_work(self) noexcept:
        return values_per_row(&self.X) * (1 + self.k / 8.0) + self.k

    cdef intp prepare(self) except -1:
        raise NotImplementedError

    cdef int pack(self) except -1:
        cdef Matrix centers = as_matrix(self.centers_object)
        cdef double length
        cdef intp j
        self.choose_frame()
        for j in range(self.d):
            self.scales[j] = -2 * self.scale
        if self.X.sparse:
            _Columns().pack(self)
        else:
            load_rows(&centers, NULL, 0, self.k, self.shift, self.scales, self.packed, self.stride)
        for j in range(self.d):
            self.scales[j] = self.scale
        for j in range(self.k):
            length = self.norms[j] if self.X.sparse else squared_distance(
                self.centers + j * self.d, self.shift, self.d
            )
            self.center_terms[j] = length * self.scale * self.scale * (1 - self.rounding.error)
        return 0

    cdef int choose_frame(self) except -1:
        """Put the origin among the centres and their spread near 1, unless that is roughly so.

        The origin is the centre nearest to their mean, which an outlier cannot drag away.
        """
        cdef intp j, c, d = self.d, middle = 0
        cdef double* mean = self.scales  # which pack fills afterwards
        cdef double distance, nearest = INFINITY, spread = 0
        cdef int exponent
        if self.shift:
            memset(mean, 0, d * sizeof(double))
            for j in range(self.k):
                for c in range(d):
                    mean[c] += self.centers[j * d + c]
            for c in range(d):
                mean[c] /= self.k
        for j in range(self.k):
            distance = self.norms[j] if self.X.sparse else squared_distance(
                self.centers + j * d, mean, d
            )
            self.overflowed |= not isfinite(4 * distance)
            if distance < nearest:
                nearest, middle = distance, j
            spread = max(spread, distance)
        self.require_finite_distances()
        frexp(spread, &exponent)
        cdef double scale = ldexp(1, -max(exponent, -960) // 2)
        cdef bint suits = scale / SCALE_RANGE < self.scale < scale * SCALE_RANGE
        if suits and self.shift != NULL:
            suits = squared_distance(self.shift, mean, d) <= SHIFT_RANGE * spread
        if not suits:
            self.scale, self.is_fresh = scale, True
            if self.shift:
                memcpy(self.shift, self.centers + middle * d, d * sizeof(double))
        return 0

    cdef float above(self, double squared) noexcept nogil:
        return grown(sqrt(squared) * self.scale + 1e-15)

    cdef float below(self, double squared) noexcept nogil:
        return shrunk(min(sqrt(squared) * self.scale, 1e15))


cdef double _measure_drift(void* job, intp j) noexcept nogil:
    cdef intp d = (<Assignment>job).d
    (<Assignment>job).drift[j] = (<Assignment>job).above(
        squared_distance((<Assignment>job).centers + j * d, (<Assignment>job).previous + j * d, d)
    )
    return 0


cdef class _Columns(Job):
    """Packs the centres for sparse rows. A small batch of them leaves most columns unread."""

    cdef Assignment owner
    cdef Matrix centers
    cdef unsigned char* is_used  # NULL for all

    cdef int pack(self, Assignment owner) except -1:
        cdef intp position, n_stored = owner.X.indptr[owner.X.n_rows]
        self.owner, self.centers = owner, as_matrix(owner.centers_object)
        if n_stored < 2 * owner.d:
            used = np.zeros(owner.d, np.uint8)
            self.is_used = <unsigned char*>data_of(used)
            for position in range(n_stored):
                self.is_used[owner.X.indices[position]] = True
        return self.run(ceil_div(owner.d, TASK_COLUMNS), <double>owner.d * owner.k)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef const double* centers = self.owner.centers
        cdef double scale = -2 * self.owner.scale
        cdef intp j, c, k = self.owner.k, d = self.owner.d, width = self.owner.width
        cdef float* line
        cdef intp first = index * TASK_COLUMNS, count = min(TASK_COLUMNS, d - first)
        cdef Matrix part = column_range(self.centers, first, count)
        if not self.is_used:
            line = self.owner.packed + first * width
            load_panel(&part, NULL, 0, k, NULL, self.owner.scales, line, width)
            return
        for c in range(first, first + count):
            if self.is_used[c]:
                line = self.owner.packed + c * width
                store(line + width - FLOAT_LANES, splat(<float>0))
                for j in range(k):
                    line[j] = centers[j * d + c] * scale


cdef class _Direct(CenterJob):
    cdef int* label

    cdef void task(self, intp i, char* scratch) noexcept nogil:
        cdef Verdict verdict = Verdict(INFINITY, INFINITY, 0)
        cdef double distance
        cdef intp j
        read_rows(self, NULL, i, 1, <double*>scratch)
        for j in range(self.k):
            distance = exact_distance(self, i, <double*>scratch, j)
            if not isfinite(distance):
                self.overflowed = True
            judge(&verdict, distance, j)
        self.label[i] = verdict.label


def nearest_directly(X, centers):
    """The labels without any screening, for rows too few to pay for packing the centres."""
    cdef _Direct job = _Direct()
    job.bind(X, len(centers))
    job.set_centers(centers)
    labels = empty(job.X.n_rows, INT32)
    job.label = <int*>data_of(labels)
    job.run(job.X.n_rows, 0, batch_bytes(job, 1))
    job.require_finite_distances()
    return labels
