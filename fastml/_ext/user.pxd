# Calling a function that `fastml._jit` compiled. Any thread may, without the GIL.
#
#     with function.running(n_features) as compiled:   # raises on leaving if a call failed
#         kernel(X, compiled)                          # which calls as_user_function(compiled)
#
# A call that raises, or gives NaN or infinity, returns 0 and makes has_failed true.

from .simd cimport intp

ctypedef double (*pair_callback)(const double*, const double*, intp, double*) noexcept nogil
ctypedef double (*loss_callback)(double, double, double*, double*) noexcept nogil

cdef struct UserFunction:
    void* address
    double* failure
    intp n_features


cdef inline UserFunction as_user_function(object compiled, intp n_features) except *:
    """Valid within the `with` block. A loss counts as having one feature."""
    cdef double[::1] failure = compiled.failure
    if failure.shape[0] != 1 + 2 * n_features:
        raise ValueError(f"The compiled function was not prepared for {n_features} features.")
    return UserFunction(<void*><size_t>compiled.address, &failure[0], n_features)


cdef inline double call_pair(
    const UserFunction* f, const double* a, const double* b
) noexcept nogil:
    """A kernel or metric on two contiguous rows."""
    return (<pair_callback>f.address)(a, b, f.n_features, f.failure)


cdef inline double call_loss(
    const UserFunction* f, double y, double score, double* derivative
) noexcept nogil:
    return (<loss_callback>f.address)(y, score, derivative, f.failure)


cdef inline bint has_failed(const UserFunction* f) noexcept nogil:
    return f.failure[0] != 0
