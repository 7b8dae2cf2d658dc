/* AVX2 with FMA and F16C. Tiles were tuned on AMD Zen 3.

   Its byte product, maddubs, adds pairs of products into 16 bits, and widening them to 32 takes a
   second multiplication, of which there are only two a cycle. So a whole sub-block is summed in
   16 bits and widened once. The sums may wrap on the way, but centered they end within 32,520.

   MEDIUM weights would overflow that, so their products are widened one by one.

   For WIDE weights 16 bits take two more measures. The quantizer keeps each pair of activations
   small enough not to saturate. And each pair's sum drops its low three bits, an error of about a
   ninth of what rounding the activations costs. Odd quads are stored negated and subtracted, so
   that half of those errors go up and half go down. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#ifdef ARCH_X86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"
#define GROUP_VECTORS 2
#define QUANTIZED_TOKENS 4
#define FLOAT_TOKENS 6
#define BYTE_BIAS 128
#define WIDE_SHIFT 3

#include "avx256.h"

INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair) {
    return in_order(add_ints(sums, _mm256_madd_epi16(pairs, splat_word(pair))));
}

INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width) {
    Ints pairs = _mm256_maddubs_epi16(weights, splat_word(run + 4 * quad));
    if (width == WIDE)
        pairs = _mm256_srai_epi16(pairs, WIDE_SHIFT);
    if (width == MEDIUM)
        sums = add_ints(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    else if (width == WIDE && quad % 2)
        sums = _mm256_sub_epi16(sums, pairs);
    else
        sums = _mm256_add_epi16(sums, pairs);
    return in_order(sums);
}

INLINE int32_t dot_prepare(int8_t *x, int count, int center, Width width) {
    if (width == MEDIUM)
        return -center * byte_sum(x, count);
    const bool wide = width == WIDE;
    __m128i pairs = _mm_setzero_si128(), signs = _mm_setr_epi32(0x01010101, -1, 0x01010101, -1);
    for (int i = 0; i < count; i += 16) {
        __m128i bytes = _mm_loadu_si128((const void *)(x + i));
        pairs = _mm_add_epi16(pairs, _mm_maddubs_epi16(_mm_set1_epi8(1), bytes));
        if (wide)
            _mm_storeu_si128((void *)(x + i), _mm_sign_epi8(bytes, signs));
    }
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0x4e));
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xb1));
    __m128i factor = _mm_set1_epi16((short)-(center >> (wide ? WIDE_SHIFT : 0)));
    return _mm_cvtsi128_si32(_mm_mullo_epi16(pairs, factor));
}

INLINE Ints dot_total(Ints sums, Width width) {
    return width == MEDIUM ? sums : _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}

#include "../kernels/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
