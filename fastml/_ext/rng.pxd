# SplitMix64: one word of state, the same stream on every platform, and free to seed.

from libc.stdint cimport uint64_t

from .simd cimport intp


cdef inline uint64_t next_bits(uint64_t* state) noexcept nogil:
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = state[0]
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline double next_uniform(uint64_t* state) noexcept nogil:
    """In [0, 1)."""
    return (next_bits(state) >> 11) * (1.0 / 9007199254740992.0)


cdef inline intp next_below(uint64_t* state, intp n) noexcept nogil:
    return <intp>(next_uniform(state) * n)
