/* The vector operations of NEON with the dot product extension. A quantized tile keeps 16 sums, 4
   vectors of weights and 16 activations of each of 4 tokens in the 32 registers. */
#pragma once

#define LANES 4
#define GROUP_VECTORS 4
#define QUANTIZED_TOKENS 4
#define FLOAT_TOKENS 5
#define BYTE_BIAS 0
#define WIDE_SHIFT 0

typedef float32x4_t Floats;
typedef int32x4_t Ints;

#include "../kernels/vectors.h"

INLINE Floats splat(float value) {
    return vdupq_n_f32(value);
}

INLINE Floats load(const float *from) {
    return vld1q_f32(from);
}

INLINE Floats load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE Floats load_bf16(const void *from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}

INLINE Floats load_f8(const void *from) {
    uint32_t four;
    memcpy(&four, from, 4);
    int16x4_t wide = vget_low_s16(vshll_n_s8(vcreate_s8(four), 7));
    uint16x4_t halves = vand_u16(vreinterpret_u16_s16(wide), vdup_n_u16(0xbf80));
    halves = vorr_u16(halves, vand_u16(vadd_u16(halves, vdup_n_u16(0x80)), vdup_n_u16(0x4000)));
    return multiply(vcvt_f32_f16(vreinterpret_f16_u16(halves)), splat(256));
}

INLINE void store(float *to, Floats x) {
    vst1q_f32(to, x);
}

INLINE void store_f16(void *to, Floats x) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE Floats add(Floats a, Floats b) {
    return vaddq_f32(a, b);
}

INLINE Floats subtract(Floats a, Floats b) {
    return vsubq_f32(a, b);
}

INLINE Floats multiply(Floats a, Floats b) {
    return vmulq_f32(a, b);
}

INLINE Floats divide(Floats a, Floats b) {
    return vdivq_f32(a, b);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
    return vfmaq_f32(addend, a, b);
}

INLINE Floats larger(Floats a, Floats b) {
    return vmaxq_f32(a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return vminq_f32(a, b);
}

INLINE Floats swap_neighbors(Floats x) {
    return vrev64q_f32(x);
}

INLINE Floats zip(Floats a, Floats b, bool second_half) {
    return second_half ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
}

INLINE float lane_sum(Floats x) {
    return vaddvq_f32(x);
}

INLINE float lane_max(Floats x) {
    return vmaxvq_f32(x);
}

INLINE Ints splat_int(int32_t value) {
    return vdupq_n_s32(value);
}

INLINE Ints load_ints(const void *from) {
    return vld1q_s32(from);
}

INLINE Ints load_bytes(const void *from) {
    uint32_t four;
    memcpy(&four, from, 4);
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}

INLINE Ints bits_of(Floats x) {
    return vreinterpretq_s32_f32(x);
}

INLINE Floats from_bits(Ints x) {
    return vreinterpretq_f32_s32(x);
}

INLINE Floats to_floats(Ints x) {
    return vcvtq_f32_s32(x);
}

INLINE Ints add_ints(Ints a, Ints b) {
    return vaddq_s32(a, b);
}

INLINE Ints bit_and(Ints a, Ints b) {
    return vandq_s32(a, b);
}

INLINE Ints bit_or(Ints a, Ints b) {
    return vorrq_s32(a, b);
}

INLINE Ints bit_xor(Ints a, Ints b) {
    return veorq_s32(a, b);
}

INLINE Ints shift_left(Ints x, int count) {
    return (Ints)((uint32x4_t)x << count);
}

INLINE Ints shift_right(Ints x, int count) {
    return (Ints)((uint32x4_t)x >> count);
}

INLINE Ints shift_right_signed(Ints x, int count) {
    return x >> count;
}

INLINE Ints larger_int(Ints a, Ints b) {
    return vmaxq_s32(a, b);
}

INLINE int32_t lane_max_int(Ints x) {
    return vmaxvq_s32(x);
}

INLINE void round_run(int8_t *to, const Floats x[RUN / LANES]) {
    for (int i = 0; i < RUN / LANES; i += 2) {
        int16x4_t low = vqmovn_s32(vcvtnq_s32_f32(x[i]));
        vst1_s8(to + i * LANES, vqmovn_s16(vqmovn_high_s32(low, vcvtnq_s32_f32(x[i + 1]))));
    }
}

INLINE void round_to_shorts(void *to, Floats first, Floats second) {
    int16x8_t both = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(first)), vcvtnq_s32_f32(second));
    vst1q_s8(to, vreinterpretq_s8_s16(both));
}

INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair) {
    uint32_t both;
    memcpy(&both, pair, 4);
    sums = vmlal_lane_s16(sums, vmovn_s32(pairs), vcreate_s16(both), 0);
    return vmlal_lane_s16(sums, vshrn_n_s32(pairs, 16), vcreate_s16(both), 1);
}

INLINE Ints look_up_bytes(Ints indices, const int8_t table[16], int bias) {
    int8x16_t biased = vaddq_s8(vld1q_s8(table), vdupq_n_s8((int8_t)bias));
    return vreinterpretq_s32_s8(vqtbl1q_s8(biased, vreinterpretq_u8_s32(indices)));
}

INLINE void look_up_halves(Ints indices[GROUP_VECTORS], const uint16_t *table, int bits) {
    look_up_one_by_one(indices, table);
}

INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width) {
    int8x16_t bytes = vreinterpretq_s8_s32(weights), four_quads = vld1q_s8(run + quad / 4 * 16);
    switch (quad % 4) {
    case 0:
        return vdotq_laneq_s32(sums, bytes, four_quads, 0);
    case 1:
        return vdotq_laneq_s32(sums, bytes, four_quads, 1);
    case 2:
        return vdotq_laneq_s32(sums, bytes, four_quads, 2);
    default:
        return vdotq_laneq_s32(sums, bytes, four_quads, 3);
    }
}
