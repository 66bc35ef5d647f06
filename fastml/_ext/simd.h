// The vector type and its primitives. Algorithms live in Cython; see simd.pxd for the contract.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#endif
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#define ON_AVX512 1
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
#define X86(name) _mm256_##name
#elif VECTOR_BYTES == 16 && defined(__SSE2__)
#define X86(name) _mm_##name
#elif VECTOR_BYTES == 16 && defined(__aarch64__)
#define ON_NEON 1
#include <arm_neon.h>
#endif
#ifdef X86
#include <immintrin.h>
#define BY_TYPE(name, ...) \
    if constexpr (sizeof(T) == 4) return {X86(name##_ps)(__VA_ARGS__)}; \
    else return {X86(name##_pd)(__VA_ARGS__)}
#endif
#if defined(ON_AVX512) || defined(ON_NEON)
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#define GENERIC template <class T> PRIMITIVE

namespace simd {

template <class T, int N> struct Raw { typedef T type __attribute__((vector_size(sizeof(T) * N))); };

template <class T> struct Vec {
    static constexpr int N = VECTOR_BYTES / sizeof(T);
    using Int = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
    using Bits = typename Raw<std::make_unsigned_t<Int>, N>::type;
    using Values = typename Raw<T, N>::type;
    Values v;
};

GENERIC int lanes(const T*) { return Vec<T>::N; }
GENERIC auto bits(Vec<T> a) { return (typename Vec<T>::Bits)a.v; }
GENERIC Vec<T> from_bits(typename Vec<T>::Bits b) { return {(typename Vec<T>::Values)b}; }
GENERIC Vec<T> splat(T x) { return {x - typename Vec<T>::Values{}}; }
GENERIC T lane(Vec<T> a, int i) { return a.v[i]; }
GENERIC Vec<T> count_from(T first) {
    Vec<T> r{};
    for (int i = 0; i < r.N; i++) r.v[i] = i;
    return {r.v + first};
}

GENERIC Vec<T> operator+(Vec<T> a, Vec<T> b) { return {a.v + b.v}; }
GENERIC Vec<T> operator-(Vec<T> a, Vec<T> b) { return {a.v - b.v}; }
GENERIC Vec<T> operator*(Vec<T> a, Vec<T> b) { return {a.v * b.v}; }
GENERIC Vec<T> operator/(Vec<T> a, Vec<T> b) { return {a.v / b.v}; }
GENERIC Vec<T> operator-(Vec<T> a) { return {-a.v}; }
GENERIC Vec<T> operator|(Vec<T> a, Vec<T> b) { return from_bits<T>(bits(a) | bits(b)); }
GENERIC Vec<T> vabs(Vec<T> a) { return from_bits<T>(bits(a) & ~bits(splat<T>(-0.0))); }
GENERIC Vec<T> where_less(Vec<T> a, Vec<T> b, Vec<T> x, Vec<T> y) { return {a.v < b.v ? x.v : y.v}; }
GENERIC Vec<T> where_equal(Vec<T> a, Vec<T> b, Vec<T> x, Vec<T> y) { return {a.v == b.v ? x.v : y.v}; }
GENERIC Vec<T> keep_first(Vec<T> a, int n) { return where_less(count_from<T>(0), splat<T>(n), a, Vec<T>{}); }

#ifdef X86
GENERIC Vec<T> vmin(Vec<T> a, Vec<T> b) { BY_TYPE(min, a.v, b.v); }
GENERIC Vec<T> vmax(Vec<T> a, Vec<T> b) { BY_TYPE(max, a.v, b.v); }
GENERIC Vec<T> vsqrt(Vec<T> a) { BY_TYPE(sqrt, a.v); }
#else
GENERIC Vec<T> vmin(Vec<T> a, Vec<T> b) { return where_less(a, b, a, b); }
GENERIC Vec<T> vmax(Vec<T> a, Vec<T> b) { return where_less(b, a, a, b); }
GENERIC Vec<T> vsqrt(Vec<T> a) {
    for (int i = 0; i < a.N; i++) a.v[i] = std::sqrt(T(a.v[i]));
    return a;
}
#endif

GENERIC Vec<T> muladd(Vec<T> a, Vec<T> b, Vec<T> c) {
#if defined(X86) && defined(__FMA__)
    BY_TYPE(fmadd, a.v, b.v, c.v);
#elif defined(ON_NEON)
    if constexpr (sizeof(T) == 4) return {vfmaq_f32(c.v, a.v, b.v)};
    else return {vfmaq_f64(c.v, a.v, b.v)};
#else
    return a * b + c;
#endif
}

// a * b - round(a * b), exactly.
GENERIC Vec<T> product_error(Vec<T> a, Vec<T> b) {
    Vec<T> rounded = a * b;
#if (defined(X86) && defined(__FMA__)) || defined(ON_NEON)
    return muladd(a, b, -rounded);
#else
    for (int i = 0; i < a.N; i++) a.v[i] = std::fma(T(a.v[i]), T(b.v[i]), T(-rounded.v[i]));
    return a;
#endif
}

#ifdef ON_AVX512
template <int Test, class T> PRIMITIVE unsigned compare(Vec<T> a, Vec<T> b) {
    if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(a.v, b.v, Test);
    else return _mm512_cmp_pd_mask(a.v, b.v, Test);
}
GENERIC unsigned lanes_less(Vec<T> a, Vec<T> b) { return compare<_CMP_LT_OQ>(a, b); }
GENERIC unsigned lanes_at_most(Vec<T> a, Vec<T> b) { return compare<_CMP_LE_OQ>(a, b); }
GENERIC unsigned lanes_equal(Vec<T> a, Vec<T> b) { return compare<_CMP_EQ_OQ>(a, b); }
#else
GENERIC int signs(typename Vec<T>::Values m) {
#ifdef X86
    BY_TYPE(movemask, m);
#else
    int r = 0;
    for (int i = 0; i < Vec<T>::N; i++) r |= int(bits(Vec<T>{m})[i] & 1) << i;
    return r;
#endif
}
GENERIC unsigned lanes_less(Vec<T> a, Vec<T> b) { return signs<T>((decltype(a.v))(a.v < b.v)); }
GENERIC unsigned lanes_at_most(Vec<T> a, Vec<T> b) { return signs<T>((decltype(a.v))(a.v <= b.v)); }
GENERIC unsigned lanes_equal(Vec<T> a, Vec<T> b) { return signs<T>((decltype(a.v))(a.v == b.v)); }
#endif
GENERIC bool any_nan(Vec<T> a) { return lanes_equal(a, a) != (1u << a.N) - 1; }

GENERIC Vec<T> load(const T* p) { Vec<T> r; std::memcpy(&r.v, p, sizeof r.v); return r; }
GENERIC Vec<T> in_register(Vec<T> a) {
#ifdef X86
    asm("" : "+v"(a.v));
#endif
    return a;
}
GENERIC void store(T* p, Vec<T> a) {
    typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    *(Unaligned*)p = a.v;
}
GENERIC Vec<T> load_first(const T* p, int n) {
#if defined(ON_AVX512)
    BY_TYPE(maskz_loadu, (1u << n) - 1, p);
#elif defined(X86) && defined(__AVX2__)
    BY_TYPE(maskload, p, (__m256i)(count_from<T>(0).v < T(n)));
#else
    Vec<T> r{};
    for (int i = 0; i < r.N; i++) if (i < n) r.v[i] = p[i];
    return r;
#endif
}
GENERIC void store_first(T* p, Vec<T> a, int n) {
#ifdef ON_AVX512
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, (1u << n) - 1, a.v);
    else _mm512_mask_storeu_pd(p, (1u << n) - 1, a.v);
#else
    for (int i = 0; i < a.N; i++) if (i < n) p[i] = a.v[i];
#endif
}

GENERIC Vec<double> load_wide(const T* p) {
    typename Raw<T, Vec<double>::N>::type narrow;
    std::memcpy(&narrow, p, sizeof narrow);
#if defined(ON_AVX512)  // gcc would convert in two halves
    if constexpr (std::is_same_v<T, float>) return {_mm512_cvtps_pd(narrow)};
#elif defined(X86) && defined(__AVX2__)
    if constexpr (std::is_same_v<T, float>) return {_mm256_cvtps_pd(narrow)};
#endif
    return {__builtin_convertvector(narrow, Vec<double>::Values)};
}
GENERIC Vec<double> load_wide_first(const T* p, int n) {
    T padded[Vec<T>::N];
    store(padded, load_first(p, n));
    return load_wide(padded);
}
GENERIC void store_narrow(T* p, Vec<double> a) {
    auto narrow = __builtin_convertvector(a.v, typename Raw<T, Vec<double>::N>::type);
    std::memcpy(p, &narrow, sizeof narrow);
}

// Lane j of the result comes from a where bit H of j is clear and from b where it is set,
// taking the lower (Upper = 0) or upper (Upper = 1) of each pair of H-lane groups.
template <int H, int Upper, class T, int... J>
PRIMITIVE Vec<T> weave(Vec<T> a, Vec<T> b, std::integer_sequence<int, J...>) {
#define SOURCE (J & H ? Vec<T>::N + J - H : J) + Upper * H
#ifdef __clang__
    return {__builtin_shufflevector(a.v, b.v, (SOURCE)...)};
#else
    return {__builtin_shuffle(a.v, b.v, typename Vec<T>::Bits{(SOURCE)...})};
#endif
#undef SOURCE
}
template <int H, int Upper, class T> PRIMITIVE Vec<T> weave(Vec<T> a, Vec<T> b) {
    return weave<H, Upper>(a, b, std::make_integer_sequence<int, Vec<T>::N>{});
}
template <class T, int H = Vec<T>::N / 2> PRIMITIVE void transpose(Vec<T>* square) {
#pragma GCC unroll 16
    for (int i = 0; i < Vec<T>::N; i++) {
        if (i & H) continue;
        Vec<T> a = square[i], b = square[i + H];
        square[i] = weave<H, 0>(a, b);
        square[i + H] = weave<H, 1>(a, b);
    }
    if constexpr (H > 1) transpose<T, H / 2>(square);
}
#define ACROSS_EACH(name, combine) \
    template <class T, int H = Vec<T>::N / 2> PRIMITIVE Vec<T> name(Vec<T>* v) { \
        _Pragma("GCC unroll 16") for (int i = 0; i < H; i++) \
            v[i] = combine(weave<H, 0>(v[i], v[i + H]), weave<H, 1>(v[i], v[i + H])); \
        if constexpr (H > 1) return name<T, H / 2>(v); \
        else return v[0]; \
    }
ACROSS_EACH(sum_each, operator+)
ACROSS_EACH(min_each, vmin)
#define ACROSS_LANES(name, combine) \
    template <class T, int H = Vec<T>::N / 2> PRIMITIVE T name(Vec<T> a) { \
        a = combine(a, weave<H, 1>(a, a)); \
        if constexpr (H > 1) return name<T, H / 2>(a); \
        else return a.v[0]; \
    }
ACROSS_LANES(lane_sum, operator+)
ACROSS_LANES(lane_min, vmin)
ACROSS_LANES(lane_max, vmax)

template <class T> struct Format {
    static constexpr bool single = sizeof(T) == 4;
    static constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023;
    static constexpr T rounder = T(3ull << (mantissa - 1));  // adding it rounds to an integer
    static constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
};
constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }
template <int First, int Last, class T> PRIMITIVE Vec<T> exp_series(Vec<T> r) {
    constexpr T term = 1 / factorial(First);
    if constexpr (First == Last) return splat(term);
    else return muladd(exp_series<First + 1, Last>(r), r, splat(term));
}
template <int First, int Last, class T> PRIMITIVE Vec<T> atanh_series(Vec<T> square) {
    if constexpr (First == Last) return splat<T>(2.0 / First);
    else return muladd(atanh_series<First + 2, Last>(square), square, splat<T>(2.0 / First));
}

GENERIC Vec<T> vexp(Vec<T> x) {
    using F = Format<T>;
    Vec<T> lowest = splat<T>(F::single ? -87 : -708), highest = splat<T>(F::single ? 88.5 : 709.5);
    Vec<T> clamped = vmin(highest, vmax(lowest, x));
    Vec<T> biased = muladd(clamped, splat<T>(1.4426950408889634074), splat<T>(F::rounder + F::bias));
    Vec<T> n = biased - splat<T>(F::rounder + F::bias);
    Vec<T> r = muladd(n, splat(-F::ln2_low), muladd(n, splat(-F::ln2_high), clamped));
    Vec<T> result = exp_series<0, F::single ? 7 : 12>(r) * from_bits<T>(bits(biased) << F::mantissa);
    return where_less(x, lowest, Vec<T>{}, result);
}
GENERIC Vec<T> vlog(Vec<T> x) {
    using F = Format<T>;
    Vec<T> one = splat<T>(1), rounder = splat(F::rounder);
    // x = m * 2^e with m in [sqrt(1/2), sqrt(2))
    auto exponent = (bits(x) + (bits(one) - bits(splat<T>(0.70710678118654752440)))) >> F::mantissa;
    Vec<T> m = from_bits<T>(bits(x) + bits(one) - (exponent << F::mantissa));
    Vec<T> e = from_bits<T>(bits(rounder) + exponent) - splat<T>(F::rounder + F::bias);
    Vec<T> s = (m - one) / (m + one);
    Vec<T> rest = muladd(s, atanh_series<1, F::single ? 9 : 19>(s * s), e * splat(F::ln2_low));
    return muladd(e, splat(F::ln2_high), rest) + (x - x);
}
GENERIC Vec<T> vlog1p(Vec<T> x) {
    Vec<T> one = splat<T>(1), u = x + one;
    return vlog(u) + (x - (u - one)) / u;
}

using Ints = Vec<int>;
PRIMITIVE Ints pair_products(Ints a, Ints b) {
#ifdef X86
    using Register = Raw<long long, VECTOR_BYTES / 8>::type;
    return {(Ints::Values)X86(madd_epi16)((Register)a.v, (Register)b.v)};
#elif defined(ON_NEON)
    int16x8_t x = (int16x8_t)a.v, y = (int16x8_t)b.v;
    return {vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y))};
#else
    auto low = [](Ints x) { return (Ints::Values)(bits(x) << 16) >> 16; };
    return {low(a) * low(b) + (a.v >> 16) * (b.v >> 16)};
#endif
}
PRIMITIVE Vec<float> as_floats(Ints a) { return {__builtin_convertvector(a.v, Vec<float>::Values)}; }
PRIMITIVE unsigned lanes_negative(Ints a) {
#ifdef ON_AVX512
    return _mm512_movepi32_mask((__m512i)a.v);
#else
    return signs<float>((Vec<float>::Values)(a.v >> 31));
#endif
}

}  // namespace simd
