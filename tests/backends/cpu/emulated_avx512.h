/* AVX-512's intrinsics on an AVX2 processor. SIMDe has most of them. The rest treat each lane on
   its own or sum across lanes, so they are their AVX2 namesakes on either half. */
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

typedef union {
    simde__m512 floats;
    simde__m512i ints;
    __m256 float_halves[2];
    __m256i int_halves[2];
    __m128i quarters[4];
    float float_lanes[16];
    int32_t int_lanes[16];
} Wide;

#define BY_HALVES(to, to_half, from, from_half, value, operation)                                  \
    ({                                                                                             \
        Wide in = {.from = value}, out;                                                            \
        for (int half = 0; half < 2; half++) {                                                     \
            __auto_type part = in.from_half[half];                                                 \
            out.to_half[half] = operation;                                                         \
        }                                                                                          \
        out.to;                                                                                    \
    })

#define _mm512_cvtepi32_ps(x)                                                                      \
    BY_HALVES(floats, float_halves, ints, int_halves, x, _mm256_cvtepi32_ps(part))
#define _mm512_cvtps_epi32(x)                                                                      \
    BY_HALVES(ints, int_halves, floats, float_halves, x, _mm256_cvtps_epi32(part))
#define _mm512_cvtepu16_epi32(x)                                                                   \
    BY_HALVES(ints, int_halves, int_halves[0], quarters, x, _mm256_cvtepu16_epi32(part))
#define _mm512_cvtepu8_epi32(x) _mm512_cvtepu16_epi32(_mm256_cvtepu8_epi16(x))
#define _mm512_cvtph_ps(x)                                                                         \
    BY_HALVES(floats, float_halves, int_halves[0], quarters, x, _mm256_cvtph_ps(part))
#define _mm512_cvtps_ph(x, rounding)                                                               \
    BY_HALVES(int_halves[0], quarters, floats, float_halves, x, _mm256_cvtps_ph(part, rounding))
#define _mm512_permute_ps(x, order)                                                                \
    BY_HALVES(floats, float_halves, floats, float_halves, x, _mm256_permute_ps(part, order))
#define _mm512_srai_epi32(x, count)                                                                \
    BY_HALVES(ints, int_halves, ints, int_halves, x, _mm256_srai_epi32(part, count))

#define REDUCE(whole, lanes, value, combine)                                                       \
    ({                                                                                             \
        Wide in = {.whole = value};                                                                \
        for (int count = 8; count; count /= 2)                                                     \
            for (int i = 0; i < count; i++)                                                        \
                in.lanes[i] = combine(in.lanes[i], in.lanes[i + count]);                           \
        in.lanes[0];                                                                               \
    })

#define SUM(a, b) ((a) + (b))
#define _mm512_reduce_add_ps(x) REDUCE(floats, float_lanes, x, SUM)
#define _mm512_reduce_max_ps(x) REDUCE(floats, float_lanes, x, MAX)
#define _mm512_reduce_max_epi32(x) REDUCE(ints, int_lanes, x, MAX)
