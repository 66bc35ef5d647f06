"""Sums of a batch's deviations and of their products, weighted by a component's shares."""

from .gram cimport add_gram
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, in_register, inlined, load, muladd, splat, store, sum_each,
)
from .tiles cimport clear_tile

cdef enum:
    MAX_SIDE = 4
    STRIP_VECTORS = 4
    PAIR_VECTORS = VECTOR_REGISTERS // 8  # two components' sums and centres fit in registers


# Which products of some columns with some others a tile holds.
cdef enum Tile:
    SQUARES
    TRIANGLE
    RECTANGLE


cdef inline inlined _add_vector(double* sums, intp index, Vec[double] v) noexcept nogil:
    store(sums + index * DOUBLE_LANES, load(sums + index * DOUBLE_LANES) + v)


cdef inline inlined _add_tile(
    Tile tile, int n, intp top, intp left, Component owner, Panel panel, intp width
) noexcept nogil:
    """Products of the n columns from `top` with those from `left`; on the diagonal, sums too."""
    cdef Vec[double] products[MAX_SIDE * MAX_SIDE]
    cdef Vec[double] first[MAX_SIDE]
    cdef Vec[double] deviations[MAX_SIDE]
    cdef Vec[double] weighted
    cdef const double* own = panel.columns + top * panel.stride
    cdef const double* others = panel.columns + left * panel.stride
    cdef const double* centre = owner.centre
    cdef intp row, line
    cdef int i, j
    for i in range(n):
        first[i] = splat(0.0)
        clear_tile(&products[i * SIDE], SIDE)
    for row from 0 <= row < panel.count by DOUBLE_LANES:
        for j in range(SIDE if tile == RECTANGLE else n):
            deviations[j] = load(others + j * panel.stride + row) - splat(centre[left + j])
        for i in range(n):
            if tile == RECTANGLE:
                weighted = load(own + i * panel.stride + row) - splat(centre[top + i])
            else:
                weighted = deviations[i]
            weighted = weighted * load(owner.shares + row)
            first[i] = first[i] + weighted
            for j in range(SIDE):
                if tile == RECTANGLE or j == i or (tile == TRIANGLE and j < i):
                    products[i * SIDE + j] = muladd(weighted, deviations[j], products[i * SIDE + j])
    for i in range(n):
        line = width if tile == SQUARES else (1 + top + i) * width
        if tile != RECTANGLE:
            _add_vector(owner.sums, top + i, first[i])
        for j in range(SIDE):
            if tile == RECTANGLE or j == i or (tile == TRIANGLE and j < i):
                _add_vector(owner.sums, line + left + j, products[i * SIDE + j])


cdef inline inlined _add_band(
    int n, intp top, bint full, Component owner, Panel panel, intp width
) noexcept nogil:
    cdef intp left
    if full:
        for left from 0 <= left < top by SIDE:
            _add_tile(RECTANGLE, n, top, left, owner, panel, width)
        _add_tile(TRIANGLE, n, top, top, owner, panel, width)
    else:
        _add_tile(SQUARES, n, top, top, owner, panel, width)


cdef void add_in_lanes(bint full, Component owner, Panel panel, intp d, intp width) noexcept nogil:
    cdef intp top
    for top from 0 <= top < d by SIDE:
        if d - top >= SIDE:
            _add_band(SIDE, top, full, owner, panel, width)
        elif d - top == 3:
            _add_band(3, top, full, owner, panel, width)
        elif d - top == 2:
            _add_band(2, top, full, owner, panel, width)
        else:
            _add_band(1, top, full, owner, panel, width)


cdef void fold_lanes(const double* lanes, double* sums, intp count) noexcept nogil:
    cdef Vec[double] square[DOUBLE_LANES]
    cdef intp i
    cdef int j
    for i from 0 <= i < count by DOUBLE_LANES:
        for j in range(DOUBLE_LANES):
            square[j] = load(lanes + (i + j) * DOUBLE_LANES)
        _add_vector(sums + i, 0, sum_each(&square[0]))


cdef inline inlined _add_strip(
    int vectors, intp column, const Component* owners, int n_owners, Members members, bint full,
    double* chunks,
) noexcept nogil:
    """Sum some columns' deviations, and their squares; or if `full`, write them out instead."""
    cdef Vec[double] first[2 * STRIP_VECTORS]
    cdef Vec[double] squares[2 * STRIP_VECTORS]
    cdef Vec[double] centres[2 * STRIP_VECTORS]
    cdef Vec[double] shares[2]
    cdef Vec[double] x, deviation, scaled
    cdef const double* row
    cdef Component own[2]  # a copy, which the stores cannot alias
    cdef intp i, j, width = members.width
    cdef int c, v, at
    for c in range(n_owners):
        own[c] = owners[c]
        for v in range(vectors):
            at = c * vectors + v
            first[at] = squares[at] = splat(0.0)
            centres[at] = load(own[c].centre + column + v * DOUBLE_LANES)
    for i in range(members.count):
        row = members.rows[i]
        for c in range(n_owners):
            shares[c] = splat(own[c].shares[i])
        for v in range(vectors):
            j = column + v * DOUBLE_LANES
            x = in_register(load(row + j))
            for c in range(n_owners):
                at = c * vectors + v
                deviation = x - centres[at]
                scaled = shares[c] * deviation
                first[at] = first[at] + scaled
                if full:
                    store(chunks + i * width + j, deviation)
                    store(chunks + (GRAM_ROWS + i) * width + j, scaled)
                else:
                    squares[at] = muladd(scaled, deviation, squares[at])
    for c in range(n_owners):
        for v in range(vectors):
            _add_vector(own[c].sums + column, v, first[c * vectors + v])
            if not full:
                _add_vector(own[c].sums + width + column, v, squares[c * vectors + v])


cdef inline inlined _add_strips(
    int vectors, const Component* owners, int n_owners, Members members, bint full, double* chunks
) noexcept nogil:
    cdef intp column = 0, left = members.width // DOUBLE_LANES
    while left >= vectors:
        _add_strip(vectors, column, owners, n_owners, members, full, chunks)
        column, left = column + vectors * DOUBLE_LANES, left - vectors
    if left == 3:
        _add_strip(3, column, owners, n_owners, members, full, chunks)
    elif left == 2:
        _add_strip(2, column, owners, n_owners, members, full, chunks)
    elif left == 1:
        _add_strip(1, column, owners, n_owners, members, full, chunks)


cdef void add_squares(const Component* owners, int n_owners, Members members) noexcept nogil:
    if n_owners == 2:
        _add_strips(PAIR_VECTORS, owners, 2, members, False, NULL)
    else:
        _add_strips(STRIP_VECTORS, owners, 1, members, False, NULL)


cdef void add_products(Component owner, Members members, intp d, double* chunks) noexcept nogil:
    cdef intp remaining = members.count, width = members.width
    cdef double* weighted = chunks + GRAM_ROWS * width
    while remaining:
        members.count = ceil_div(remaining, ceil_div(remaining, GRAM_ROWS))
        _add_strips(STRIP_VECTORS, &owner, 1, members, True, chunks)
        add_gram(owner.sums + width, width, weighted, chunks, width, d, members.count)
        members.rows += members.count
        owner.shares += members.count
        remaining -= members.count
