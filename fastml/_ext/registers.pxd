from .simd cimport Vec


cdef extern from * nogil:
    """
    template <typename V> static inline V in_register(V a) {
    #ifdef X86
        asm("" : "+v"(a.v));
    #endif
        return a;
    }
    """
    # Without this, gcc loads a value again for each use, which is slow across cache lines.
    Vec[double] in_register(Vec[double] a)
