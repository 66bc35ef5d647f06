from .simd cimport VECTOR_REGISTERS, intp

cdef enum:
    SIDE = 2 + VECTOR_REGISTERS // 16  # of a tile of products: 3 x 3 in 16 registers, 4 x 4 in 32
    GRAM_ROWS = 64  # two chunks of this many rows share L1 with the batch


# A component's share in each row, and where it sums deviations from its centre: a line of `width`
# first moments, then one of squares or d of products. Sums in lanes have the same layout, with a
# vector in place of each value.
cdef struct Component:
    const double* shares
    const double* centre
    double* sums


# Rows with one in each lane.
cdef struct Panel:
    const double* columns
    intp stride
    intp count


# Rows as they lie, of which `width` values may be read.
cdef struct Members:
    const double** rows
    intp count
    intp width


cdef void add_in_lanes(bint full, Component owner, Panel panel, intp d, intp width) noexcept nogil
# Add each of `count` vectors' lanes to one of the sums.
cdef void fold_lanes(const double* lanes, double* sums, intp count) noexcept nogil
# For one component, or for two, which is faster than twice one.
cdef void add_squares(const Component* owners, int n_owners, Members members) noexcept nogil
# `chunks` has room for 2 * GRAM_ROWS rows.
cdef void add_products(Component owner, Members members, intp d, double* chunks) noexcept nogil
