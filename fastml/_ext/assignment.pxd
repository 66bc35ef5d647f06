from libc.math cimport INFINITY
from libcpp.atomic cimport atomic

from .centers cimport CenterJob
from .screening cimport Rounding
from .simd cimport Vec, inlined, intp, splat, vmax, vmin, where_less


cdef class Assignment(CenterJob):
    cdef readonly object labels
    cdef int* label
    cdef float* bounds  # NULL where only one call will be made; zeros prove nothing
    cdef intp n_bounds, height, rows_per_task
    cdef atomic[intp] n_moved

    cdef Rounding rounding
    cdef double scale
    cdef double* scales  # the scale, once for each column
    cdef const double* shift
    cdef float* packed  # the shifted and scaled centres: (k, stride), or (d, width) if X is sparse
    cdef float* center_terms  # what their squared lengths add to the lower bounds
    cdef float* drift  # how far each has moved since the last call, at most
    cdef intp width  # k, rounded up to whole vectors

    cdef int set_up(self, X, intp k) except -1
    cdef int cut_tasks(self, intp height, intp bounds_per_row) except -1
    # Override. Gets ready for a pass, and returns the bytes of scratch that a task needs.
    cdef intp prepare(self) except -1
    # Bounds, from an exact squared distance.
    cdef float above(self, double squared) noexcept nogil
    cdef float below(self, double squared) noexcept nogil

    cdef double row_work(self) noexcept
    cdef int pack(self) except -1
    cdef double choose_shift(self) noexcept
    cdef int choose_scale(self, double spread) except -1
    cdef void measure_drift(self, const double* previous) noexcept


cdef struct Ranking:  # of the centres seen so far, for the row in each lane
    Vec[float] best
    Vec[float] second
    Vec[float] label

cdef struct Verdict:  # the same for one row, by exact squared distances
    double best
    double second
    int label


cdef inline Ranking no_ranking() noexcept nogil:
    cdef Ranking ranking
    ranking.best = ranking.second = splat(<float>INFINITY)
    ranking.label = splat(<float>0)
    return ranking


cdef inline inlined rank(Ranking* ranking, Vec[float] score, Vec[float] label) noexcept nogil:
    ranking.label = where_less(score, ranking.best, label, ranking.label)
    ranking.second = vmin(ranking.second, vmax(score, ranking.best))
    ranking.best = vmin(score, ranking.best)


cdef inline void judge(Verdict* verdict, double distance, intp label) noexcept nogil:
    """Offer centres in order of index, so that a tie goes to the first."""
    verdict.second = min(verdict.second, max(distance, verdict.best))
    if distance < verdict.best:
        verdict.best, verdict.label = distance, label
