from libcpp.atomic cimport atomic

from .simd cimport intp, round_up


cdef class Job:
    cdef atomic[intp] _next_task
    cdef atomic[int] _busy_threads
    cdef atomic[int] _stopped
    cdef unsigned long _caller
    cdef double _next_poll
    cdef object _interruption
    cdef char* _memory
    cdef intp _memory_bytes

    # Override. `scratch` is 64-byte aligned, this thread's own, and holds leftovers.
    cdef void task(self, intp index, char* scratch) noexcept nogil
    # Run tasks 0 to n_tasks - 1. `work`, roughly the multiply-adds or values read in all,
    # decides whether threads pay.
    cdef int run(self, intp n_tasks, double work, intp scratch_bytes=*) except -1
    # A task that may last over 20 ms asks this as it goes, and returns if it is true.
    cdef bint interrupted(self) noexcept nogil

    cdef void _take_tasks(self, intp n_tasks, char* scratch) noexcept nogil
    cdef void _wait_for_others(self) noexcept nogil
    cdef void _check_signals(self) noexcept


# Into how many parts to cut a sum over rows, where each part fills a summary of its own and
# the summaries are then added in order. It depends on these sizes alone, so the thread count
# never changes the rounding.
cdef intp count_parts(intp n_rows, double work_per_row, double summary_size) noexcept nogil


cdef inline intp part_start(intp n_rows, intp n_parts, intp part) noexcept nogil:
    """First row of a part, a multiple of 16; n_rows for part == n_parts."""
    return min(n_rows, round_up(n_rows * part // n_parts, 16))


cdef inline char* carve(char** scratch, intp n_bytes) noexcept nogil:
    """Take an aligned piece off the front of scratch. Budget 64 spare bytes for each."""
    cdef char* piece = scratch[0]
    scratch[0] += round_up(n_bytes, 64)
    return piece
