cimport cython

from .simd cimport Vec, intp

# The rows of the table. Those that take two hold a and surplus first, then 1 - a and loss.
cdef enum:
    SIGN = 0
    COST = 1
    SHORTFALL = 2
    STIFFNESS = 3
    EXCHANGE = 4
    RESPONSE = 5  # 1 / (surplus * (1 - a) + loss * a)
    DUAL = 6
    SLACK = 8
    DUAL_CHANGE = 10
    SLACK_CHANGE = 12
    AIM = 14  # the factor by which the step should multiply dual * slack
    PLAIN = 16  # 1, or 0 for a squared hinge
    N_ROWS = 17


@cython.final
cdef class Hinges:
    cdef readonly double[:, ::1] table
    cdef intp count, n_squared

    cpdef void centre(self, double size, double cost) noexcept nogil
    cpdef void balance(self, intp count) noexcept nogil
    cpdef (double, double) linearise(self) noexcept nogil
    cpdef void aim(self, double mu, double correction) noexcept nogil
    cpdef (double, double) respond(self) noexcept nogil
    cpdef void move(self, double length) noexcept nogil

    cdef inline double* line(self, int row) noexcept nogil:
        return &self.table[row, 0]

    cdef inline Vec[double] get(self, int row, intp j) noexcept nogil
    cdef inline void put(self, int row, intp j, Vec[double] values) noexcept nogil
    cdef inline Vec[double] if_plain(
        self, intp j, Vec[double] plain, Vec[double] squared
    ) noexcept nogil
    cdef inline Vec[double] real_ones(self, Vec[double] values, intp j) noexcept nogil
    cdef inline Vec[double] excess(self, intp j) noexcept nogil
