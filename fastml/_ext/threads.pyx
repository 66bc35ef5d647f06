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
    static void give_way() { std::this_thread::yield(); }
    static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }
    """
    unsigned long PyThread_get_thread_ident()
    bint WITH_OPENMP
    int omp_get_max_threads()
    void omp_set_num_threads(int n)
    void release_thread_pool()
    double seconds()
    void give_way()
    void nap()

cdef double POLL_SECONDS = 0.03
cdef double SPIN_SECONDS = 0.002  # a nap may overshoot by 0.1 ms, too much for a short job
cdef double WORK_PER_THREAD = 60_000  # about what waking a thread costs
cdef intp MAX_PARTS = 128
cdef double SUMMARY_BUDGET = 1 << 19  # values in all parts' summaries, where two fit

# Where other threads hold the cores, as BLAS's do for 0.1 s after each of its calls, entering and
# leaving a parallel region takes whole time slices. Short jobs then stay on one thread a while.
cdef double STALL_SECONDS = 0.001
cdef double PAUSE_PER_STALL = 12  # so stalls take under a tenth of the time
cdef double LONGEST_PAUSE = 0.2
cdef double SHORT_JOB_WORK = 5e7  # a few milliseconds
cdef double crowded_until = 0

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


cdef int _count_threads(intp n_tasks, double work, double now) noexcept:
    if n_tasks < 2 or work < 2 * WORK_PER_THREAD or (now < crowded_until and work < SHORT_JOB_WORK):
        return 1
    return <int>min(<double>max_threads(), <double>n_tasks, work / WORK_PER_THREAD)


cdef void _note_overhead(double overhead) noexcept:
    global crowded_until
    if overhead > STALL_SECONDS:
        crowded_until = seconds() + min(PAUSE_PER_STALL * overhead, LONGEST_PAUSE)


cdef class Job:
    """Independent tasks, run without the GIL on as many threads as pay."""

    def __dealloc__(self):
        PyMem_RawFree(self._memory)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        pass

    cdef int run(self, intp n_tasks, double work, intp scratch_bytes=0) except -1:
        cdef double began = seconds(), working = 0, overhead = 0
        cdef int n_threads = _count_threads(n_tasks, work, began)
        cdef intp stride = round_up(scratch_bytes, 128)  # no cache line is shared
        cdef char* scratch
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
        self._next_poll = began + POLL_SECONDS
        with nogil:
            if n_threads == 1:
                self._take_tasks(n_tasks, scratch)
            else:
                with parallel(num_threads=n_threads):
                    if threadid() == 0:
                        _lead(self, n_tasks, scratch, &working)
                    else:
                        self._take_tasks(n_tasks, scratch + threadid() * stride)
                overhead = seconds() - began - working
        _note_overhead(overhead)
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
            else:
                give_way()  # the thread that is awaited may need this very core

    cdef void _check_signals(self) noexcept:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            self._interruption = error
            self._stopped.store(1)


cdef void _lead(Job job, intp n_tasks, char* scratch, double* duration) noexcept nogil:
    """The calling thread's part in a parallel region."""
    cdef double began = seconds()
    job._take_tasks(n_tasks, scratch)
    job._wait_for_others()
    duration[0] = seconds() - began
