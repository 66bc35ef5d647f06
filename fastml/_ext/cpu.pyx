"""Which kernel variants this CPU and operating system can run."""


cdef extern from *:
    """
    #if defined(__x86_64__)
    #include <cpuid.h>
    static unsigned feature_bits(int leaf, int in_ecx) {
        unsigned a = 0, b = 0, c = 0, d = 0;
        __get_cpuid_count(leaf, 0, &a, &b, &c, &d);
        return in_ecx ? c : b;
    }
    static unsigned saved_registers() {
        unsigned low, high;
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
        return low;
    }
    #else
    static unsigned feature_bits(int, int) { return 0; }
    static unsigned saved_registers() { return 0; }
    #endif
    """
    unsigned feature_bits(int leaf, bint in_ecx)
    unsigned saved_registers()


def _has(bits, *positions):
    return all([bits >> position & 1 for position in positions])


def runnable_variants():
    """Their names, the fastest first."""
    variants = ["baseline", "wide"]
    basic, extended = feature_bits(1, True), feature_bits(7, False)
    if _has(basic, 12, 23, 27, 28):  # FMA, POPCNT, OSXSAVE (which allows XGETBV), AVX
        if _has(extended, 3, 5, 8) and _has(saved_registers(), 1, 2):  # BMI1, AVX2, BMI2
            variants.insert(0, "avx2")
            # AVX-512 F, DQ, BW, VL
            if _has(extended, 16, 17, 30, 31) and _has(saved_registers(), 5, 6, 7):
                variants.insert(0, "avx512")
    return variants
