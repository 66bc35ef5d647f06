"""The one place that starts threads and listens for Ctrl-C."""

import os

from joblib import cpu_count

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cython.parallel cimport parallel, threadid


cdef extern from * nogil:
    """
    #include <chrono>
    #include <thread>
    #ifdef _OPENMP
    #include <omp.h>
    #define WITH_OPENMP 1
    #define release_thread_pool() omp_pause_resource_all(omp_pause_soft)
    #else
    #define WITH_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_set_num_threads(n)
    #define release_thread_pool()
    #endif
    static double seconds() {
        auto now = std::chrono::steady_clock::now().time_since_epoch();
        return std::chrono::duration<double>(now).count();
    }
    static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }
    """
    unsigned long PyThread_get_thread_ident()
    bint WITH_OPENMP
    int omp_get_max_threads()
    void omp_set_num_threads(int n)
    void release_thread_pool()
    double seconds()
    void nap()

cdef double POLL_SECONDS = 0.03
cdef double SPIN_SECONDS = 0.002  # a nap may overshoot by 0.1 ms, too much for a short job
cdef double WORK_PER_THREAD = 60_000  # about what waking a thread costs
cdef intp MAX_PARTS = 128
cdef double SUMMARY_BUDGET = 1 << 19  # values in all parts' summaries, where two fit

has_openmp = WITH_OPENMP

# OpenMP sees the machine's cores but not a container's quota. An explicit request wins.
cdef int cpu_quota = 1 << 20 if os.environ.get("OMP_NUM_THREADS") else cpu_count()


cpdef int max_threads() noexcept:
    """Threads that a large job would use now."""
    return min(omp_get_max_threads(), cpu_quota)


cdef class one_thread:
    """Within this context, jobs started by the calling thread stay on it."""

    cdef int before

    def __enter__(self):
        self.before = omp_get_max_threads()
        omp_set_num_threads(1)

    def __exit__(self, *exception):
        omp_set_num_threads(self.before)


def _before_fork():
    # A child inherits the pool's bookkeeping without its threads, and would wait for ever.
    release_thread_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


cdef intp count_parts(intp n_rows, double work_per_row, double summary_size) noexcept nogil:
    cdef double work = n_rows * work_per_row
    # Clearing and adding a summary must stay cheap beside filling it.
    cdef double limit = min(work / WORK_PER_THREAD, work / (16 * summary_size + 1), n_rows / 16.0)
    cdef intp parts = 1
    limit = min(limit, max(2.0, SUMMARY_BUDGET / (summary_size + 1), n_rows / 65536.0))
    while 2 * parts <= limit and parts < MAX_PARTS:
        parts *= 2
    return parts


cdef class Job:
    """Independent tasks, run without the GIL on as many threads as pay."""

    def __dealloc__(self):
        PyMem_RawFree(self._memory)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        pass

    cdef int run(self, intp n_tasks, double work, intp scratch_bytes=0) except -1:
        cdef int n_threads = 1
        cdef intp stride = round_up(scratch_bytes, 128)  # no cache line is shared
        cdef char* scratch
        if n_tasks > 1 and work >= 2 * WORK_PER_THREAD:
            n_threads = <int>min(<double>max_threads(), <double>n_tasks, work / WORK_PER_THREAD)
        if n_threads * stride > self._memory_bytes:
            PyMem_RawFree(self._memory)
            self._memory_bytes = 0
            self._memory = <char*>PyMem_RawMalloc(n_threads * stride + 64)
            if self._memory == NULL:
                raise MemoryError(f"Could not allocate {n_threads * stride} bytes of scratch.")
            self._memory_bytes = n_threads * stride
        scratch = <char*>round_up(<intp>self._memory, 64)

        self._next_task.store(0)
        self._busy_threads.store(0)
        self._stopped.store(0)
        self._caller = PyThread_get_thread_ident()
        self._next_poll = seconds() + POLL_SECONDS
        with nogil:
            if n_threads == 1:
                self._take_tasks(n_tasks, scratch)
            else:
                with parallel(num_threads=n_threads):
                    self._take_tasks(n_tasks, scratch + threadid() * stride)
                    if threadid() == 0:
                        self._wait_for_others()
        if self._interruption is not None:
            interruption, self._interruption = self._interruption, None
            raise interruption
        return PyErr_CheckSignals()

    cdef bint interrupted(self) noexcept nogil:
        if self._caller == PyThread_get_thread_ident():
            if seconds() > self._next_poll and not self._stopped.load():
                with gil:
                    self._check_signals()
                self._next_poll = seconds() + POLL_SECONDS
        return self._stopped.load()

    cdef void _take_tasks(self, intp n_tasks, char* scratch) noexcept nogil:
        cdef intp index
        self._busy_threads.fetch_add(1)
        while True:
            index = self._next_task.fetch_add(1)
            if index >= n_tasks or self.interrupted():
                break
            self.task(index, scratch)
        self._busy_threads.fetch_sub(1)

    cdef void _wait_for_others(self) noexcept nogil:
        """Only the caller can receive signals, so it must not idle in OpenMP's barrier."""
        cdef double spin_until = seconds() + SPIN_SECONDS
        while self._busy_threads.load():
            if seconds() > spin_until:
                self.interrupted()
                nap()

    cdef void _check_signals(self) noexcept:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            self._interruption = error
            self._stopped.store(1)
