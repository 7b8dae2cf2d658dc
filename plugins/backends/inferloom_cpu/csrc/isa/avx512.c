/* AVX-512 with VNNI. A quantized tile keeps 12 integer and 12 float sums in the 32 registers. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#ifdef ARCH_X86
#ifdef EMULATE_AVX512
#include EMULATE_AVX512 /* a header that defines the intrinsics for a processor without them */
#else
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,f16c"))),      \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,f16c")
#endif
#endif

#define KERNELS avx512_kernels
#define KERNELS_NAME "avx512"
#define PAIRED_KERNELS avx512zen_kernels
#define PAIRED_KERNELS_NAME "avx512zen"
#define LANES 16
#define GROUP_VECTORS 2
#define QUANTIZED_TOKENS 6
#define FLOAT_TOKENS 8
#define BYTE_BIAS 128
#define WIDE_SHIFT 0

typedef __m512 Floats;
typedef __m512i Ints;

#include "../kernels/vectors.h"

INLINE Floats splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE Floats load(const float *from) {
    return _mm512_loadu_ps(from);
}

INLINE Floats load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE Floats load_bf16(const void *from) {
    return from_bits(shift_left(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16));
}

INLINE Floats load_f8(const void *from) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    halves = _mm256_and_si256(halves, _mm256_set1_epi16((short)0xbf80));
    __m256i next = _mm256_add_epi16(halves, _mm256_set1_epi16(0x80));
    halves = _mm256_or_si256(halves, _mm256_and_si256(next, _mm256_set1_epi16(0x4000)));
    return multiply(_mm512_cvtph_ps(halves), splat(256));
}

INLINE void store(float *to, Floats x) {
    _mm512_storeu_ps(to, x);
}

INLINE void store_f16(void *to, Floats x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats add(Floats a, Floats b) {
    return _mm512_add_ps(a, b);
}

INLINE Floats subtract(Floats a, Floats b) {
    return _mm512_sub_ps(a, b);
}

INLINE Floats multiply(Floats a, Floats b) {
    return _mm512_mul_ps(a, b);
}

INLINE Floats divide(Floats a, Floats b) {
    return _mm512_div_ps(a, b);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
    return _mm512_fmadd_ps(a, b, addend);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return _mm512_min_ps(a, b);
}

INLINE Floats swap_neighbors(Floats x) {
    return _mm512_permute_ps(x, 0xb1);
}

INLINE Floats zip(Floats a, Floats b, bool second_half) {
    static const int32_t order[LANES] = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(a, add_ints(load_ints(order), splat_int(8 * second_half)), b);
}

INLINE float lane_sum(Floats x) {
    return _mm512_reduce_add_ps(x);
}

INLINE float lane_max(Floats x) {
    return _mm512_reduce_max_ps(x);
}

INLINE Ints splat_int(int32_t value) {
    return _mm512_set1_epi32(value);
}

INLINE Ints load_ints(const void *from) {
    return _mm512_loadu_si512(from);
}

INLINE Ints load_bytes(const void *from) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE Ints bits_of(Floats x) {
    return _mm512_castps_si512(x);
}

INLINE Floats from_bits(Ints x) {
    return _mm512_castsi512_ps(x);
}

INLINE Floats to_floats(Ints x) {
    return _mm512_cvtepi32_ps(x);
}

INLINE Ints add_ints(Ints a, Ints b) {
    return _mm512_add_epi32(a, b);
}

INLINE Ints bit_and(Ints a, Ints b) {
    return _mm512_and_si512(a, b);
}

INLINE Ints bit_or(Ints a, Ints b) {
    return _mm512_or_si512(a, b);
}

INLINE Ints bit_xor(Ints a, Ints b) {
    return _mm512_xor_si512(a, b);
}

INLINE Ints shift_left(Ints x, int count) {
    return _mm512_slli_epi32(x, count);
}

INLINE Ints shift_right(Ints x, int count) {
    return _mm512_srli_epi32(x, count);
}

INLINE Ints shift_right_signed(Ints x, int count) {
    return _mm512_srai_epi32(x, count);
}

INLINE Ints larger_int(Ints a, Ints b) {
    return _mm512_max_epi32(a, b);
}

INLINE int32_t lane_max_int(Ints x) {
    return _mm512_reduce_max_epi32(x);
}

INLINE void round_run(int8_t *to, const Floats x[RUN / LANES]) {
    for (int i = 0; i < RUN / LANES; i++)
        _mm_storeu_si128((void *)(to + i * LANES), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x[i])));
}

INLINE void round_to_shorts(void *to, Floats first, Floats second) {
    static const int64_t order[8] = {0, 2, 4, 6, 1, 3, 5, 7};
    Ints packed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
    _mm512_storeu_si512(to, _mm512_permutexvar_epi64(load_ints(order), packed));
}

INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair) {
    return in_order(_mm512_dpwssd_epi32(sums, pairs, splat_word(pair)));
}

INLINE Ints look_up_bytes(Ints indices, const int8_t table[16], int bias) {
    __m128i biased = _mm_add_epi8(_mm_loadu_si128((const void *)table), _mm_set1_epi8((char)bias));
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(biased), indices);
}

INLINE __mmask32 has_bit(Ints halves, int bit) {
    return _mm512_test_epi16_mask(halves, _mm512_set1_epi16((short)(1 << bit)));
}

/* Gathers are slow, so this searches the whole table. Two permutes cover a part of 128 entries, and
   the indices' higher bits choose among the parts, pair by pair. */
INLINE void look_up_halves(Ints indices[GROUP_VECTORS], const uint16_t *table, int bits) {
    Ints found[5][GROUP_VECTORS];
    UNROLL
    for (int part = 0; part < 1 << (bits - 7); part++, table += 128) {
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++) {
            __mmask32 upper = has_bit(indices[v], 6);
            Ints x = _mm512_mask2_permutex2var_epi16(load_ints(table), indices[v], ~upper,
                                                     load_ints(table + 32));
            x = _mm512_mask2_permutex2var_epi16(load_ints(table + 64), x, upper,
                                                load_ints(table + 96));
            int level = 0;
            UNROLL
            for (; part >> level & 1; level++)
                x = _mm512_mask_blend_epi16(has_bit(indices[v], 7 + level), found[level][v], x);
            found[level][v] = x;
        }
    }
    for (int v = 0; v < GROUP_VECTORS; v++)
        indices[v] = found[bits - 7][v];
}

INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width) {
    return _mm512_dpbusd_epi32(sums, weights, splat_word(run + 4 * quad));
}

#include "../kernels/all.h"
#include "winograd.h"

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
