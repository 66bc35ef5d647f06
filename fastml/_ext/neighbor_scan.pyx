"""Neighbour searches that look at every row."""

from .matrix cimport Matrix, load_panel, load_rows, stored_value, values_per_row
from .neighbor_metric cimport STRIP, Panel, measure
from .neighbor_route cimport Batch, Plan, Route
from .shortlist cimport Shortlist, offer, offer_run
from .simd cimport DOUBLE_LANES, intp, round_up
from .threads cimport Job, carve, part_start
from .user cimport UserFunction, as_user_function, call_pair, has_failed

cdef enum:
    PANEL_VALUES = 3072  # a panel of X stays in L1
    BATCH_VALUES = 1 << 16  # and a batch of queries in L2


cdef inline intp _batch_size(intp n_cols) noexcept nogil:
    """Enough queries to make loading a panel cheap beside measuring it."""
    return min(256, max(64, BATCH_VALUES // n_cols))


cdef class Scan(Route):
    """Measures panels of X as it loads them, so there is nothing to build."""

    cdef inline intp height(self) noexcept nogil:
        cdef intp height = max(1, min(16, PANEL_VALUES // STRIP // self.X.n_cols)) * STRIP
        return min(height, round_up(self.X.n_rows, DOUBLE_LANES))

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        cdef intp d = self.X.n_cols
        return Plan(
            batch_size=_batch_size(d), divisible=True, dense_queries=True,
            work=self.X.n_rows * (d / 4.0 + 1),
            scratch_bytes=8 * (self.height() * (d + 1) + STRIP) + 64, scratch_per_query=0,
        )

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef intp i, height = self.height()
        cdef intp start = part_start(self.X.n_rows, batch.n_parts, batch.part)
        cdef intp stop = part_start(self.X.n_rows, batch.n_parts, batch.part + 1)
        cdef int* rows = <int*>carve(&scratch, height * sizeof(int))
        cdef Panel panel = Panel(scratch, False, height, self.X.n_cols, rows, 0)
        while start < stop and not job.interrupted():
            panel.count = min(height, stop - start)
            for i in range(panel.count):
                rows[i] = start + i
            load_panel(&self.X, NULL, start, panel.count, NULL, NULL, <double*>scratch, height)
            measure(&self.metric, &panel, batch.queries, batch.count)
            start += height


cdef class CompiledScan(Route):
    """Calls a user's compiled metric on every pair."""

    cdef UserFunction function

    def __init__(self, X, compiled):
        Route.__init__(self, X)
        self.function = as_user_function(compiled, self.X.n_cols)
        self.arrays.append(compiled)

    cdef inline intp height(self) noexcept nogil:
        return max(1, min(128, PANEL_VALUES // self.X.n_cols))

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        cdef intp d = self.X.n_cols
        return Plan(
            batch_size=_batch_size(d), divisible=True, dense_queries=True,
            work=self.X.n_rows * (d + 10.0),
            scratch_bytes=8 * self.height() * (round_up(d, DOUBLE_LANES) + 1) + 64,
            scratch_per_query=0,
        )

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef intp i, q, count, height = self.height()
        cdef intp stride = round_up(self.X.n_cols, DOUBLE_LANES)
        cdef intp start = part_start(self.X.n_rows, batch.n_parts, batch.part)
        cdef intp stop = part_start(self.X.n_rows, batch.n_parts, batch.part + 1)
        cdef double* distances = <double*>carve(&scratch, 8 * height)
        cdef double* x = <double*>scratch
        cdef UserFunction function = self.function
        while start < stop:
            count = min(height, stop - start)
            load_rows(&self.X, NULL, start, count, NULL, NULL, x, stride)
            for q in range(batch.count):
                if has_failed(&function) or job.interrupted():
                    return
                for i in range(count):
                    distances[i] = call_pair(&function, batch.queries[q].values, x + i * stride)
                offer_run(&batch.queries[q].found, distances, start, count)
            start += height


cdef class Precomputed(Route):
    """Each query is a row of distances. A sparse row knows only the entries that it stores."""

    def __init__(self, intp n_rows):
        self.X.n_rows = self.X.n_cols = n_rows

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        return Plan(
            batch_size=16, divisible=False, dense_queries=not Q.sparse and Q.col_stride != 1,
            work=values_per_row(Q), scratch_bytes=0, scratch_per_query=0,
        )

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef const Matrix* Q = batch.Q
        cdef Shortlist* found
        cdef intp q, row, position
        for q in range(batch.count):
            found, row = &batch.queries[q].found, batch.start + q
            if Q.sparse:
                for position in range(Q.indptr[row], Q.indptr[row + 1]):
                    offer(found, stored_value(Q, position), Q.indices[position])
            elif Q.col_stride != 1:
                offer_run(found, batch.queries[q].values, 0, Q.n_cols)
            elif Q.single:
                offer_run(found, <const float*>Q.data + row * Q.row_stride, 0, Q.n_cols)
            else:
                offer_run(found, <const double*>Q.data + row * Q.row_stride, 0, Q.n_cols)
