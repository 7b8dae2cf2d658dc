/* The vector operations of AVX2, FMA and F16C, but for the integer products. */
#pragma once

#define LANES 8
#define VECTOR_REGISTER "+x"

typedef __m256 Floats;
typedef __m256i Ints;

#include "../kernels/vectors.h"

INLINE Floats splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE Floats load(const float *from) {
    return _mm256_loadu_ps(from);
}

INLINE Floats load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE Floats load_bf16(const void *from) {
    return from_bits(shift_left(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
}

INLINE Floats load_f8(const void *from) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    halves = _mm_and_si128(halves, _mm_set1_epi16((short)0xbf80));
    __m128i next = _mm_add_epi16(halves, _mm_set1_epi16(0x80));
    halves = _mm_or_si128(halves, _mm_and_si128(next, _mm_set1_epi16(0x4000)));
    return multiply(_mm256_cvtph_ps(halves), splat(256));
}

INLINE void store(float *to, Floats x) {
    _mm256_storeu_ps(to, x);
}

INLINE void store_f16(void *to, Floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats add(Floats a, Floats b) {
    return _mm256_add_ps(a, b);
}

INLINE Floats subtract(Floats a, Floats b) {
    return _mm256_sub_ps(a, b);
}

INLINE Floats multiply(Floats a, Floats b) {
    return _mm256_mul_ps(a, b);
}

INLINE Floats divide(Floats a, Floats b) {
    return _mm256_div_ps(a, b);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
    return _mm256_fmadd_ps(a, b, addend);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return _mm256_min_ps(a, b);
}

INLINE Floats swap_neighbors(Floats x) {
    return _mm256_permute_ps(x, 0xb1);
}

INLINE Floats zip(Floats a, Floats b, bool second_half) {
    Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return second_half ? _mm256_permute2f128_ps(low, high, 0x31)
                       : _mm256_permute2f128_ps(low, high, 0x20);
}

INLINE float lane_sum(Floats x) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE float lane_max(Floats x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE Ints splat_int(int32_t value) {
    return _mm256_set1_epi32(value);
}

INLINE Ints load_ints(const void *from) {
    return _mm256_loadu_si256(from);
}

INLINE Ints load_bytes(const void *from) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE Ints bits_of(Floats x) {
    return _mm256_castps_si256(x);
}

INLINE Floats from_bits(Ints x) {
    return _mm256_castsi256_ps(x);
}

INLINE Floats to_floats(Ints x) {
    return _mm256_cvtepi32_ps(x);
}

INLINE Ints add_ints(Ints a, Ints b) {
    return _mm256_add_epi32(a, b);
}

INLINE Ints bit_and(Ints a, Ints b) {
    return _mm256_and_si256(a, b);
}

INLINE Ints bit_or(Ints a, Ints b) {
    return _mm256_or_si256(a, b);
}

INLINE Ints bit_xor(Ints a, Ints b) {
    return _mm256_xor_si256(a, b);
}

INLINE Ints shift_left(Ints x, int count) {
    return _mm256_slli_epi32(x, count);
}

INLINE Ints shift_right(Ints x, int count) {
    return _mm256_srli_epi32(x, count);
}

INLINE Ints shift_right_signed(Ints x, int count) {
    return _mm256_srai_epi32(x, count);
}

INLINE Ints larger_int(Ints a, Ints b) {
    return _mm256_max_epi32(a, b);
}

INLINE int32_t lane_max_int(Ints x) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

INLINE void round_run(int8_t *to, const Floats x[RUN / LANES]) {
    Ints low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    Ints high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    Ints order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((void *)to,
                        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE void round_to_shorts(void *to, Floats first, Floats second) {
    Ints packed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(packed, 0xd8));
}

INLINE Ints look_up_bytes(Ints indices, const int8_t table[16], int bias) {
    __m128i biased = _mm_add_epi8(_mm_loadu_si128((const void *)table), _mm_set1_epi8((char)bias));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(biased), indices);
}

/* Every lane gets the entries of one lane's two halves. */
INLINE Ints splat_entries(const Ints *indices, int lane, const uint16_t *table) {
    uint32_t halves;
    memcpy(&halves, (const uint8_t *)indices + 4 * lane, 4);
    return _mm256_blend_epi16(_mm256_set1_epi16((short)table[halves & 0xffff]),
                              _mm256_set1_epi16((short)table[halves >> 16]), 0xaa);
}

/* Broadcasts and blends are faster than gathers, and than inserting the entries one by one. */
INLINE void look_up_halves(Ints indices[GROUP_VECTORS], const uint16_t *table, int bits) {
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        Ints pairs[LANES / 2];
        UNROLL
        for (int i = 0; i < LANES / 2; i++)
            pairs[i] = _mm256_blend_epi32(splat_entries(indices + v, 2 * i, table),
                                          splat_entries(indices + v, 2 * i + 1, table), 0xaa);
        indices[v] = _mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xcc),
                                        _mm256_blend_epi32(pairs[2], pairs[3], 0xcc), 0xf0);
    }
}
