"""What all ways of finding neighbours share: batches of queries in, sorted results out."""

import numpy as np

from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from libc.math cimport INFINITY
from libcpp.atomic cimport atomic

from .matrix cimport as_matrix, as_values, load_rows
from .neighbor_metric cimport as_metric, bound_for
from .shortlist cimport (
    MAX_SORTED, NO_ROW, Neighbor, Shortlist, capacity_for, new_shortlist, offer,
    sorted_neighbors, sorting_bytes, trim,
)
from .simd cimport DOUBLE_LANES, ceil_div, round_up
from .threads cimport carve

from .checks import require_finite
from .threads import max_threads

cdef object empty = np.empty
cdef object INTP = np.dtype(np.intp)

cdef enum:
    BATCH_BYTES = 1 << 22  # of scratch for each thread, unless one query needs more
    FEW_QUERIES = 24  # for each thread; fewer do not pay for each thread reading every row
    LISTS_PER_TASK = 8

cdef double SERIAL_WORK = 120_000  # less is over before a second thread has woken


cdef class Route:
    """An immutable index over the rows of X, which any number of threads may search at once."""

    def __init__(self, X, norm=None):
        self.X = as_matrix(X)
        if max(self.X.n_rows, self.X.n_cols) >= NO_ROW:
            raise ValueError(f"A neighbour search takes fewer than {NO_ROW} rows and columns.")
        if norm is not None:
            self.metric = as_metric(norm, self.X.n_rows, self.X.n_cols)
        self.arrays = [X, norm]

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        raise NotImplementedError

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        pass

    cdef object reorder(self, object Q):
        return None

    def nearest(self, Q, squares, intp k):
        """Distances and rows, each of shape (n_queries, k), the nearest first."""
        return _Search.__new__(_Search).nearest(self, Q, squares, k)

    def within(self, Q, squares, radii, bint by_distance):
        """Distances, rows and each query's start in them, as in CSR; else ordered by row."""
        cdef _Search search = _Search.__new__(_Search)
        search.within(self, Q, squares, radii)
        return _Gather.__new__(_Gather).gather(search, by_distance)

    def share_measured(self, Q, squares, intp k, radii=None):
        """The share of pairs that `nearest`, or with `radii` `within`, has to measure."""
        cdef _Search search = _Search.__new__(_Search)
        if radii is None:
            search.nearest(self, Q, squares, k)
        else:
            search.within(self, Q, squares, radii)
        return search.n_measured.load() / (<double>search.Q.n_rows * self.X.n_rows)


cdef class _Search(Job):
    cdef Route route
    cdef Matrix Q
    cdef const double* squares
    cdef const intp* order
    cdef intp k, batch_size, n_parts, stride
    cdef const double* radii
    cdef double* distances
    cdef intp* rows
    cdef Shortlist* lists  # by radius only: one for each query
    cdef bint non_finite
    cdef atomic[int] merging
    cdef atomic[intp] n_measured

    def __dealloc__(self):
        cdef intp i
        if self.lists:
            for i in range(self.Q.n_rows):
                PyMem_RawFree(self.lists[i].items)
            PyMem_RawFree(self.lists)

    def nearest(self, Route route, Q, squares, intp k):
        cdef intp[:, ::1] row_view
        cdef intp i
        if k < 1:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        self.Q, self.k = as_matrix(Q), k
        distances = empty((self.Q.n_rows, k))
        row_view = rows = empty((self.Q.n_rows, k), INTP)
        self.distances, self.rows = <double*>as_matrix(distances).data, &row_view[0, 0]
        for i in range(self.Q.n_rows):
            self.rows[i * k] = self.rows[i * k + k - 1] = NO_ROW
        self.search(route, Q, squares)
        for i in range(self.Q.n_rows):
            if self.rows[i * k + k - 1] == NO_ROW:
                raise ValueError(
                    f"{k} neighbors per sample are required, but some samples have a known "
                    "distance to fewer rows."
                )
        return distances, rows

    def within(self, Route route, Q, squares, radii):
        self.Q = as_matrix(Q)
        self.radii = as_values(radii, self.Q.n_rows)
        self.lists = <Shortlist*>PyMem_RawCalloc(self.Q.n_rows, sizeof(Shortlist))
        if self.lists == NULL:
            raise MemoryError
        self.search(route, Q, squares)

    cdef int search(self, Route route, Q, squares) except -1:
        cdef intp n = self.Q.n_rows
        cdef const intp[::1] order_view
        if self.Q.n_cols != route.X.n_cols:
            raise ValueError(f"Expected queries of {route.X.n_cols} values, got {self.Q.n_cols}.")
        if (squares is None) != (route.metric.squares == NULL):
            raise ValueError("The cosine metric, and no other, needs sums of squares.")
        self.squares = as_values(squares, n)
        order = route.reorder(Q)
        if order is not None:
            order_view = order
            self.order = &order_view[0]

        cdef Plan plan = route.plan(&self.Q, self.k)
        self.route = route
        self.stride = round_up(self.Q.n_cols, DOUBLE_LANES) if plan.dense_queries else 0
        cdef intp per_query = (
            sizeof(Query) + 8 * self.stride + capacity_for(self.k) * sizeof(Neighbor)
            + plan.scratch_per_query
        )
        cdef intp n_batches = ceil_div(n, max(1, min(plan.batch_size, BATCH_BYTES // per_query)))
        cdef intp n_threads = 1 if n * plan.work < SERIAL_WORK else max_threads()
        self.n_parts = 1
        if plan.divisible and self.k and n < FEW_QUERIES * n_threads:
            self.n_parts = n_threads
        else:
            n_batches = round_up(n_batches, n_threads)
        self.batch_size = ceil_div(n, n_batches)
        self.run(
            ceil_div(n, self.batch_size) * self.n_parts, n * plan.work,
            self.batch_size * per_query + plan.scratch_bytes + sorting_bytes(self.k) + 3 * 64,
        )
        if self.non_finite:
            require_finite(Q)
        return 0

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, n_measured = 0, start = index // self.n_parts * self.batch_size
        cdef intp count = min(self.batch_size, self.Q.n_rows - start), room = capacity_for(self.k)
        cdef Query* queries = <Query*>carve(&scratch, count * sizeof(Query))
        cdef double* values = <double*>carve(&scratch, 8 * count * self.stride)
        cdef Neighbor* items = <Neighbor*>carve(&scratch, count * room * sizeof(Neighbor))
        cdef Batch batch = Batch(queries, count, &self.Q, start, index % self.n_parts, self.n_parts)
        cdef double radius
        if self.stride:
            if not load_rows(&self.Q, self.order, start, count, NULL, NULL, values, self.stride):
                self.non_finite = True
                return
        for i in range(count):
            radius = self.radii[self.position(start + i)] if self.radii else INFINITY
            queries[i] = Query(
                new_shortlist(items + i * room if room else NULL, self.k, radius),
                values + i * self.stride,
                self.squares[self.position(start + i)] if self.squares else 0,
                bound_for(&self.route.metric, radius),
                0,
            )
        self.route.find(&batch, self, scratch)
        for i in range(count):
            n_measured += queries[i].n_measured
            if self.k:
                self.deliver(&queries[i].found, self.position(start + i) * self.k, scratch)
            else:
                self.lists[self.position(start + i)] = queries[i].found
        self.n_measured.fetch_add(n_measured)

    cdef inline intp position(self, intp turn) noexcept nogil:
        return self.order[turn] if self.order else turn

    cdef void deliver(self, Shortlist* found, intp offset, char* scratch) noexcept nogil:
        """Write the result out, merged with what other shares of the rows have left there."""
        cdef double* distances = self.distances + offset
        cdef intp* rows = self.rows + offset
        cdef const Neighbor* items = found.items
        cdef intp i
        if self.n_parts > 1:
            while self.merging.exchange(1):
                pass
            for i in range(self.k):
                if rows[i] == NO_ROW:
                    break
                offer(found, distances[i], rows[i])
        if self.k > MAX_SORTED:
            trim(found)
            items = sorted_neighbors(found.items, found.size, False, scratch)
        for i in range(found.size):
            distances[i], rows[i] = items[i].distance, items[i].row
        if found.size < self.k:
            rows[found.size] = NO_ROW
        if self.n_parts > 1:
            self.merging.store(0)


cdef class _Gather(Job):
    """Sorts the lists of a search by radius, and joins them end to end."""

    cdef Shortlist* lists
    cdef bint by_row
    cdef double[::1] distances
    cdef intp[::1] rows, starts

    def gather(self, _Search search, bint by_distance):
        cdef intp i, longest = 0, n = search.Q.n_rows
        self.lists, self.by_row = search.lists, not by_distance
        self.starts = starts = np.zeros(n + 1, INTP)
        for i in range(n):
            if self.lists[i].capacity < 0:
                raise MemoryError("The neighbours within this radius do not fit in memory.")
            self.starts[i + 1] = self.starts[i] + self.lists[i].size
            longest = max(longest, self.lists[i].size)
        self.distances = distances = empty(self.starts[n])
        self.rows = rows = empty(self.starts[n], INTP)
        self.run(ceil_div(n, LISTS_PER_TASK), 20.0 * self.starts[n], sorting_bytes(longest))
        return distances, rows, starts

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef intp i, j, start = index * LISTS_PER_TASK
        cdef Shortlist* found
        cdef const Neighbor* items
        cdef double* distances
        cdef intp* rows
        for i in range(start, min(start + LISTS_PER_TASK, self.starts.shape[0] - 1)):
            found = self.lists + i
            if not found.size:
                continue
            distances, rows = &self.distances[self.starts[i]], &self.rows[self.starts[i]]
            items = sorted_neighbors(found.items, found.size, self.by_row, scratch)
            for j in range(found.size):
                distances[j], rows[j] = items[j].distance, items[j].row
            PyMem_RawFree(found.items)
            found.items = NULL
