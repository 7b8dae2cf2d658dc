/* AVX2 with AVX-VNNI: the dot products of AVX-512 at half its width, in 16 registers. Intel's
   laptops and desktops have it from Alder Lake on. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#ifdef ARCH_AVXVNNI
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avxvnni,avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avxvnni,avx2,fma,f16c")
#endif

#define KERNELS avxvnni_kernels
#define KERNELS_NAME "avxvnni"
#define GROUP_VECTORS 2
#define QUANTIZED_TOKENS 6
#define FLOAT_TOKENS 6
#define BYTE_BIAS 128
#define WIDE_SHIFT 0

#include "avx256.h"

INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair) {
    return in_order(_mm256_dpwssd_avx_epi32(sums, pairs, splat_word(pair)));
}

INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width) {
    return _mm256_dpbusd_avx_epi32(sums, weights, splat_word(run + 4 * quad));
}

#include "../kernels/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
