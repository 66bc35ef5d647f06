"""The linear systems of the interior-point method: small ones here, and others through Python."""

import numpy as np

cimport cython
from libc.math cimport sqrt
from libc.string cimport memset

from .cholesky cimport factorise
from .gram cimport SLICE_DEPTH, add_gram
from .simd cimport (
    DOUBLE_LANES, Vec, load, muladd, round_up, splat, store, store_first, sum_each,
)
from .tiles cimport multiply
from .vectors cimport add_multiple, dot, rescale

from .gram import aligned_zeros

cdef enum:
    N_JITTERS = 4
    LINE = 8  # values in a cache line

# Added to the diagonal, relatively, where columns repeat others.
cdef double[N_JITTERS] JITTERS = [0.0, 1e-14, 1e-11, 1e-8]


cdef _view(const double* values, intp count):
    return np.asarray(<double[:count]><double*>values)


cdef class System:
    """Leaves all to the methods `scores`, `pull` and `newton_system` of a design."""

    def __init__(self, design):
        self.design = design
        self.n_rows, self.n_cols = design.Z.shape

    cdef int scores(self, const double* v, double* out) except -1 nogil:
        with gil:
            _view(out, self.n_rows)[:] = self.design.scores(_view(v, self.n_cols))
        return 0

    cdef int pull(self, const double* multipliers, double* out) except -1 nogil:
        with gil:
            _view(out, self.n_cols)[:] = self.design.pull(_view(multipliers, self.n_rows))
        return 0

    cdef int factor(
        self, const double* stiffness, const double* ridge, double* mean
    ) except -1 nogil:
        with gil:
            self.solver = None  # so that two factors are never held at once
            self.solver, _view(mean, self.n_cols)[:] = self.design.newton_system(
                _view(stiffness, self.n_rows).copy(), _view(ridge, self.n_cols).copy()
            )
        return True

    cdef int solve(self, double* b) except -1 nogil:
        with gil:
            _view(b, self.n_cols)[:] = self.solver(_view(b, self.n_cols))
        return 0


def padded_rows(Z):
    """A copy of dense Z, as `SmallSystem` takes it."""
    n, d = Z.shape
    padded = aligned_zeros((round_up(n, LINE), round_up(d, LINE)))
    padded[:n, :d] = Z
    return padded


@cython.final
cdef class SmallSystem(System):
    """On one thread and without the GIL, for rows that stay in cache."""

    cdef const double[:, ::1] Z
    cdef double[:, ::1] memory
    cdef double* gram
    cdef double* upper  # Cholesky's factor, above its diagonal
    cdef double* chunk
    cdef double* inverse  # of that diagonal
    cdef intp width
    cdef bint centred

    def __init__(self, const double[:, ::1] Z, intp n_rows, intp n_cols, bint centred):
        self.Z, self.n_rows, self.n_cols, self.centred = Z, n_rows, n_cols, centred
        self.width = round_up(n_cols, LINE)
        cdef bint fits = Z.shape[0] == round_up(n_rows, LINE) and Z.shape[1] == self.width
        if not (fits and n_rows > 0 and n_cols > 0):
            raise ValueError(f"Expected {n_rows} padded rows of {n_cols} values.")
        self.memory = aligned_zeros((2 * self.width + 1 + min(n_rows, SLICE_DEPTH), self.width))
        self.gram, self.upper = &self.memory[0, 0], &self.memory[self.width, 0]
        self.inverse = &self.memory[2 * self.width, 0]
        self.chunk = self.inverse + self.width

    cdef int scores(self, const double* v, double* out) except -1 nogil:
        cdef Vec[double] sums[DOUBLE_LANES]
        cdef const double* rows
        cdef intp i, j, width = self.width
        cdef int r
        for i from 0 <= i < self.n_rows by DOUBLE_LANES:
            rows = &self.Z[i, 0]
            for r in range(DOUBLE_LANES):
                sums[r] = splat(0.0)
            for j from 0 <= j < width by DOUBLE_LANES:
                for r in range(DOUBLE_LANES):
                    sums[r] = muladd(load(rows + r * width + j), load(v + j), sums[r])
            store_first(out + i, sum_each(&sums[0]), min(self.n_rows - i, <intp>DOUBLE_LANES))
        return 0

    cdef int pull(self, const double* multipliers, double* out) except -1 nogil:
        multiply(
            out, 0, multipliers, 0, 1, &self.Z[0, 0], self.width, 1, self.width, self.n_rows, False
        )
        return 0

    cdef int factor(
        self, const double* stiffness, const double* ridge, double* mean
    ) except -1 nogil:
        cdef intp start, count, i, j, width = self.width
        cdef double total = 0
        cdef Vec[double] root
        if self.centred:
            self.pull(stiffness, mean)
            for i in range(self.n_rows):
                total += stiffness[i]
            rescale(mean, 1 / total, width)
        memset(self.gram, 0, width * width * sizeof(double))
        for start from 0 <= start < self.n_rows by SLICE_DEPTH:
            count = min(self.n_rows - start, <intp>SLICE_DEPTH)
            for i in range(count):
                root = splat(sqrt(stiffness[start + i]))
                for j from 0 <= j < width by DOUBLE_LANES:
                    store(
                        self.chunk + i * width + j,
                        root * (load(&self.Z[start + i, j]) - load(mean + j)),
                    )
            add_gram(self.gram, width, self.chunk, self.chunk, width, self.n_cols, count)
        for i in range(N_JITTERS):
            if self.decompose(ridge, JITTERS[i]):
                return True
        return False

    cdef bint decompose(self, const double* ridge, double jitter) noexcept nogil:
        cdef intp i, j, d = self.n_cols, width = self.width
        cdef double* upper = self.upper
        for i in range(d):
            for j in range(i, d):
                upper[i * width + j] = self.gram[j * width + i]
            upper[i * width + i] = (upper[i * width + i] + ridge[i]) * (1 + jitter)
        if not factorise(upper, width, d, NULL, 0):
            return False
        for i in range(d):
            self.inverse[i], upper[i * width + i] = 1 / upper[i * width + i], 0
        return True

    cdef int solve(self, double* b) except -1 nogil:
        cdef intp i, left, width = self.width
        cdef const double* row
        for i in range(self.n_cols):
            row, left = self.upper + i * width, i - i % LINE
            b[i] *= self.inverse[i]
            add_multiple(b + left, -b[i], row + left, width - left)
        for i in reversed(range(self.n_cols)):
            row, left = self.upper + i * width, i - i % LINE
            b[i] = (b[i] - dot(row + left, b + left, width - left)) * self.inverse[i]
        return 0
