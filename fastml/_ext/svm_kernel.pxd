from .matrix cimport Matrix
from .simd cimport intp
from .user cimport UserFunction

cdef enum:
    PANEL = 64  # rows; two panels and their block of kernel values stay in L1 for narrow data
    PADDING = 16  # a whole number of vectors of either type, on any CPU
    BLOCK_BYTES = PANEL * PANEL * 8

# An error up to this in an exponent changes its exponential by at most 1.1 times as much.
cdef double LINEAR_ERROR
# This share of the bound from `Kernel.magnitude` covers all that float32 flushes to zero.
cdef double UNDERFLOW

cdef enum Kind:
    LINEAR
    POLYNOMIAL
    RBF
    SIGMOID
    COMPILED
    PRECOMPUTED


# Up to PANEL rows of X, made ready for `Kernel.evaluate`, in float32 or float64.
cdef struct Panel:
    const Matrix* X
    bint single
    intp count
    intp stride
    intp rows[PANEL]
    double squares[PANEL]  # of the shifted and scaled rows' lengths; floats where `single`
    double largest_square
    char* values


cdef class Kernel:
    cdef Kind kind
    cdef intp degree
    cdef double coef0
    cdef double scale
    cdef const double[::1] shift
    cdef double[::1] scales
    cdef UserFunction function
    cdef intp n_features
    cdef bint sparse
    cdef intp depth  # most terms in a dot product
    cdef double rounding  # see `magnitude`
    cdef double cost  # of one value, in multiply-adds
    cdef bint has_formula  # otherwise it has no float32 form

    cdef intp panel_bytes(self, intp count) noexcept nogil
    cdef intp table_bytes(self, const Matrix* X) noexcept nogil
    cdef bint pack(
        self, Panel* panel, const Matrix* X, const intp* picks, intp start, intp count, bint single
    ) noexcept nogil
    cdef void tabulate(self, Panel* panel, char* table) noexcept nogil
    cdef void evaluate(self, const Panel* a, const Panel* b, char* block) noexcept nogil
    cdef double magnitude(self, const Panel* panel, intp i) noexcept nogil


cdef inline intp item_bytes(bint single) noexcept nogil:
    return 4 if single else 8


cdef inline double unit_roundoff(bint single) noexcept nogil:
    return 5.9604644775390625e-8 if single else 1.1102230246251565e-16


cdef inline double get_item(const void* values, intp i, bint single) noexcept nogil:
    return (<const float*>values)[i] if single else (<const double*>values)[i]


cdef inline void set_item(void* values, intp i, double value, bint single) noexcept nogil:
    if single:
        (<float*>values)[i] = <float>value
    else:
        (<double*>values)[i] = value
