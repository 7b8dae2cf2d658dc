#include "../kernels.h"

#if defined(ARCH_X86)

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

typedef struct {
    unsigned a, b, c, d;
} Leaf;

static Leaf cpuid_part(unsigned number, unsigned part) {
#ifdef _MSC_VER
    int words[4];
    __cpuidex(words, (int)number, (int)part);
    return (Leaf){words[0], words[1], words[2], words[3]};
#else
    Leaf leaf;
    __cpuid_count(number, part, leaf.a, leaf.b, leaf.c, leaf.d);
    return leaf;
#endif
}

static Leaf cpuid(unsigned number) {
    return cpuid_part(number, 0);
}

/* Which registers the operating system saves on a context switch. */
static unsigned saved_registers(void) {
#if defined(_MSC_VER) && !defined(__clang__)
    return (unsigned)_xgetbv(0);
#else
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

static bool has_all(unsigned flags, unsigned wanted) {
    return (flags & wanted) == wanted;
}

static bool has_avx2(void) {
    const unsigned fma = 1u << 12, xsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29;
    const unsigned avx2 = 1u << 5, ymm_state = 0x6;
    return cpuid(0).a >= 7 && has_all(cpuid(1).c, fma | xsave | avx | f16c) &&
           has_all(cpuid(7).b, avx2) && has_all(saved_registers(), ymm_state);
}

#ifdef ARCH_AVXVNNI
static bool has_avxvnni(void) {
    const unsigned avx_vnni = 1u << 4;
    return has_avx2() && cpuid(7).a >= 1 && has_all(cpuid_part(7, 1).a, avx_vnni);
}
#endif

static bool has_avx512(void) {
#ifdef EMULATE_AVX512
    return has_avx2();
#else
    const unsigned foundation = 1u << 16, bytes_and_words = 1u << 30, vnni = 1u << 11;
    const unsigned zmm_state = 0xe0;
    return has_avx2() && has_all(cpuid(7).b, foundation | bytes_and_words) &&
           has_all(cpuid(7).c, vnni) && has_all(saved_registers(), zmm_state);
#endif
}

static bool is_amd(void) {
    return cpuid(0).b == 0x68747541; /* "Auth" of AuthenticAMD */
}

#elif defined(ARCH_NEON)

#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#ifdef ARCH_I8MM
static bool has_i8mm(void) {
#if defined(__linux__)
    return getauxval(AT_HWCAP2) & 1 << 13; /* HWCAP2_I8MM, which older headers lack */
#elif defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, NULL, 0) == 0 && has;
#else
    return false;
#endif
}
#endif

static bool has_dot_product(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

#endif

int supported_kernels(const Kernels *found[MOST_KERNEL_SETS]) {
    int count = 0;
#if defined(ARCH_X86)
    if (has_avx512()) {
        found[count++] = is_amd() ? &avx512zen_kernels : &avx512_kernels;
        found[count++] = is_amd() ? &avx512_kernels : &avx512zen_kernels;
    }
#ifdef ARCH_AVXVNNI
    if (has_avxvnni())
        found[count++] = &avxvnni_kernels;
#endif
    if (has_avx2())
        found[count++] = &avx2_kernels;
#elif defined(ARCH_NEON)
#ifdef ARCH_I8MM
    if (has_dot_product() && has_i8mm())
        found[count++] = &i8mm_kernels;
#endif
    if (has_dot_product())
        found[count++] = &neon_kernels;
#endif
    found[count++] = &generic_kernels;
    return count;
}
