from libc.math cimport INFINITY
from libcpp.atomic cimport atomic

from .centers cimport CenterJob
from .screening cimport Rounding
from .simd cimport Vec, inlined, intp, splat, vmax, vmin, where_less

cdef enum:
    RUN = 128  # a row is summed in runs this long, which limits rounding errors and stays in L1


cdef class Assignment(CenterJob):
    cdef readonly object labels
    cdef int* label
    cdef float* bounds  # NULL where only one call will be made
    cdef bint is_fresh  # no label or bound is known
    cdef intp bounds_per_row, height, rows_per_task
    cdef atomic[intp] n_moved

    cdef Rounding rounding
    cdef double scale
    cdef double* scales  # the scale, once for each column
    cdef double* shift  # NULL if X is sparse
    cdef float* packed  # -2 times the centres in that frame: (width, stride); (d, width) for CSR
    cdef float* center_terms  # what their squared lengths add to the lower bounds
    cdef const double* previous  # the centres of the last call
    cdef float* drift  # how far each has moved since the last call, at most
    cdef intp width  # k, rounded up to whole vectors and tiles

    cdef int set_up(self, X, intp k) except -1
    cdef int cut_tasks(self, intp height, intp bounds_per_row) except -1
    # How many rows, in whole multiples of `height`, can be kept beside the labels and bounds.
    cdef intp rows_within(self, intp max_bytes, intp row_bytes) noexcept
    # Override. Gets ready for a pass, and returns the bytes of scratch that a task needs.
    cdef intp prepare(self) except -1
    # Tasks call this first. Where nothing is known, it sets zeros, which prove nothing.
    cdef void clear(self, intp start, intp stop) noexcept nogil
    # Bounds, from an exact squared distance.
    cdef float above(self, double squared) noexcept nogil
    cdef float below(self, double squared) noexcept nogil

    cdef double row_work(self) noexcept
    cdef int pack(self) except -1
    cdef int choose_frame(self) except -1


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
