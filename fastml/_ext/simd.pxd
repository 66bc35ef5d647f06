# Vector primitives. Take the lane count from lanes(), never from a literal.

ctypedef Py_ssize_t intp

ctypedef fused real:
    float
    double

# A second, independent float type, for what X holds when it differs from the working type.
ctypedef fused stored:
    float
    double


cdef extern from "simd.h" nogil:
    enum:
        VECTOR_BYTES
        VECTOR_REGISTERS
        DOUBLE_LANES "(VECTOR_BYTES / 8)"
        FLOAT_LANES "(VECTOR_BYTES / 4)"

    # Return type of a void function that must be inlined, so that constant arguments unroll
    # its loops and arrays of vectors stay in registers.
    ctypedef void inlined "__attribute__((always_inline)) void"

    void prefetch "__builtin_prefetch"(const void* address)
    int lowest_bit "__builtin_ctzll"(unsigned long long mask)
    int count_bits "__builtin_popcountll"(unsigned long long mask)


cdef extern from "simd.h" namespace "simd" nogil:
    cdef cppclass Vec[T]:
        Vec[T] operator+(Vec[T])
        Vec[T] operator-(Vec[T])
        Vec[T] operator*(Vec[T])
        Vec[T] operator/(Vec[T])
        Vec[T] operator|(Vec[T])
        Vec[T] operator-()

    # The argument gives the type, so cast a literal: splat(<real>0).
    Vec[T] splat[T](T value)
    Vec[T] count_from[T](T first)  # first, first + 1, ...
    T lane[T](Vec[T] a, int index)

    # Loads and stores need no alignment. The _first forms touch 0 <= n <= lanes values;
    # the other lanes load as zero.
    int lanes(const float* p)
    int lanes(const double* p)
    Vec[float] load(const float* p)
    Vec[double] load(const double* p)
    Vec[float] load_first(const float* p, int n)
    Vec[double] load_first(const double* p, int n)
    void store(float* p, Vec[float] a)
    void store(double* p, Vec[double] a)
    void store_first(float* p, Vec[float] a, int n)
    void store_first(double* p, Vec[double] a, int n)
    Vec[T] keep_first[T](Vec[T] a, int n)
    # Without this, gcc may load a vector again for each use, which is slow across cache lines.
    Vec[T] in_register[T](Vec[T] a)

    # DOUBLE_LANES values, converted to or from double.
    Vec[double] load_wide(const float* p)
    Vec[double] load_wide(const double* p)
    Vec[double] load_wide(const int* p)
    Vec[double] load_wide_first(const float* p, int n)
    Vec[double] load_wide_first(const double* p, int n)
    void store_narrow(float* p, Vec[double] a)
    void store_narrow(double* p, Vec[double] a)
    void store_narrow(int* p, Vec[double] a)

    # The compiler never fuses a * b + c by itself; muladd does where the CPU can.
    Vec[T] muladd[T](Vec[T] a, Vec[T] b, Vec[T] c)
    Vec[T] product_error[T](Vec[T] a, Vec[T] b)  # exact a * b minus rounded a * b
    Vec[T] vmin[T](Vec[T] a, Vec[T] b)  # b where either is NaN
    Vec[T] vmax[T](Vec[T] a, Vec[T] b)  # b where either is NaN
    Vec[T] vabs[T](Vec[T] a)
    Vec[T] vsqrt[T](Vec[T] a)
    Vec[T] vexp[T](Vec[T] a)  # 0 in place of subnormal results; NaN stays NaN
    Vec[T] vlog[T](Vec[T] a)  # for positive normal numbers; NaN for NaN and infinity
    Vec[T] vlog1p[T](Vec[T] a)

    Vec[T] where_less[T](Vec[T] a, Vec[T] b, Vec[T] then, Vec[T] otherwise)
    Vec[T] where_equal[T](Vec[T] a, Vec[T] b, Vec[T] then, Vec[T] otherwise)
    # Bit i of the result is the comparison in lane i.
    unsigned lanes_less[T](Vec[T] a, Vec[T] b)
    unsigned lanes_at_most[T](Vec[T] a, Vec[T] b)
    unsigned lanes_equal[T](Vec[T] a, Vec[T] b)
    bint any_nan[T](Vec[T] a)

    T lane_sum[T](Vec[T] a)
    T lane_min[T](Vec[T] a)
    T lane_max[T](Vec[T] a)
    # On as many vectors as there are lanes, which both overwrite.
    void transpose(Vec[float]* square)
    void transpose(Vec[double]* square)
    Vec[float] sum_each(Vec[float]* square)  # lane i is the sum of vector i
    Vec[double] sum_each(Vec[double]* square)
    Vec[float] min_each(Vec[float]* square)

    # FLOAT_LANES integers, which also take splat, + and |.
    Vec[int] load_ints "simd::load"(const int* p)
    void store_ints "simd::store"(int* p, Vec[int] a)
    Vec[float] as_floats(Vec[int] a)
    unsigned lanes_negative(Vec[int] a)
    # Each lane holds two signed 16-bit halves: a.low * b.low + a.high * b.high.
    Vec[int] pair_products(Vec[int] a, Vec[int] b)


cdef inline intp ceil_div(intp n, intp step) noexcept nogil:
    return (n + step - 1) // step


cdef inline intp round_up(intp n, intp step) noexcept nogil:
    return ceil_div(n, step) * step
