from .matrix cimport Matrix
from .simd cimport intp
from .svm_kernel cimport Kernel, Panel
from .threads cimport Job


# sums[j] += Σᵢ coef[i] K[i, j]. Unless `sizes` is NULL, also sizes[j] += Σᵢ weights[i] K[i, j].
cdef struct Product:
    const double* coef
    double* sums
    const double* weights
    double* sizes


cdef class Gram(Job):
    cdef Job host  # whose task is calling
    cdef bint threaded
    cdef bint single  # the type that kernel values are computed and stored in
    cdef object error  # what went wrong, for the host to raise
    cdef intp n_rows
    cdef double cost  # this and `rounding` are as in Kernel
    cdef double rounding
    cdef bint prefers_single
    cdef bint is_linear
    cdef bint is_rbf

    # out[i][j] = K[rows[i], columns[j]]; each line is then filled with zeros up to PADDING.
    cdef void fill(
        self, const intp* rows, intp m, const intp* columns, intp n, char** out
    ) noexcept nogil
    # The same, where the columns are the rows.
    cdef void fill_square(self, const intp* rows, intp n, char** out) noexcept nogil
    # Only an RBF kernel gives `product.sizes`.
    cdef void accumulate(
        self, const intp* rows, intp m, const intp* columns, intp n, Product product
    ) noexcept nogil
    # Run a job's tasks on the threads that this matrix may use, or else here with `scratch`.
    cdef void share(
        self, Job job, intp n_tasks, double work, char* scratch, intp scratch_bytes
    ) noexcept nogil
    # After this turns true, results are unfinished.
    cdef bint stopped(self) noexcept nogil
