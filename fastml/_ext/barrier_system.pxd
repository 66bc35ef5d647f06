from .simd cimport intp


# The linear algebra of an interior-point step, on rows Z. Vectors with a value for each column
# are padded with zeros to whole cache lines.
cdef class System:
    cdef intp n_rows, n_cols
    cdef object design, solver

    # out = Z @ v
    cdef int scores(self, const double* v, double* out) except -1 nogil
    # out = multipliers @ Z
    cdef int pull(self, const double* multipliers, double* out) except -1 nogil
    # Prepare to solve with diag(ridge) + Σ stiffness (z - mean)(z - mean)ᵀ, and set that mean,
    # which is zero without an intercept. Returns whether the matrix is positive definite.
    cdef int factor(
        self, const double* stiffness, const double* ridge, double* mean
    ) except -1 nogil
    cdef int solve(self, double* b) except -1 nogil
