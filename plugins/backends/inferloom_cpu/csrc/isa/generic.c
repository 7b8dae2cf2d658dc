/* Plain C for any little-endian processor. Its loops over lanes are left to the compiler. */
#ifndef NO_UNROLL
#define NO_UNROLL
#endif

#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"
#include "../half.h"

#define KERNELS generic_kernels
#define KERNELS_NAME "generic"
#define LANES 8
#define GROUP_VECTORS 1
#define QUANTIZED_TOKENS 1
#define FLOAT_TOKENS 2
#define BYTE_BIAS 0
#define WIDE_SHIFT 0

typedef struct {
    float lane[LANES];
} Floats;

typedef struct {
    int32_t lane[LANES];
} Ints;

#include "../kernels/vectors.h"

#define LANEWISE(Vector, expression)                                                               \
    Vector result;                                                                                 \
    for (int i = 0; i < LANES; i++)                                                                \
        result.lane[i] = (expression);                                                             \
    return result

INLINE Floats splat(float value) {
    LANEWISE(Floats, value);
}

INLINE Floats load(const float *from) {
    LANEWISE(Floats, from[i]);
}

INLINE Floats load_f16(const void *from) {
    LANEWISE(Floats, half_to_float(((const uint16_t *)from)[i]));
}

INLINE Floats load_bf16(const void *from) {
    LANEWISE(Floats, float_from_bits((uint32_t)((const uint16_t *)from)[i] << 16));
}

INLINE Floats load_f8(const void *from) {
    LANEWISE(Floats, f8_to_float(((const uint8_t *)from)[i]));
}

INLINE void store(float *to, Floats x) {
    memcpy(to, &x, sizeof x);
}

INLINE void store_f16(void *to, Floats x) {
    for (int i = 0; i < LANES; i++)
        ((uint16_t *)to)[i] = float_to_half(x.lane[i]);
}

INLINE Floats add(Floats a, Floats b) {
    LANEWISE(Floats, a.lane[i] + b.lane[i]);
}

INLINE Floats subtract(Floats a, Floats b) {
    LANEWISE(Floats, a.lane[i] - b.lane[i]);
}

INLINE Floats multiply(Floats a, Floats b) {
    LANEWISE(Floats, a.lane[i] * b.lane[i]);
}

INLINE Floats divide(Floats a, Floats b) {
    LANEWISE(Floats, a.lane[i] / b.lane[i]);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
    return add(multiply(a, b), addend);
}

INLINE Floats larger(Floats a, Floats b) {
    LANEWISE(Floats, MAX(a.lane[i], b.lane[i]));
}

INLINE Floats smaller(Floats a, Floats b) {
    LANEWISE(Floats, MIN(a.lane[i], b.lane[i]));
}

INLINE Floats swap_neighbors(Floats x) {
    LANEWISE(Floats, x.lane[i ^ 1]);
}

INLINE Floats zip(Floats a, Floats b, bool second_half) {
    LANEWISE(Floats, (i % 2 ? b.lane : a.lane)[(second_half * LANES + i) / 2]);
}

INLINE float lane_sum(Floats x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++)
        sum += x.lane[i];
    return sum;
}

INLINE float lane_max(Floats x) {
    float most = x.lane[0];
    for (int i = 1; i < LANES; i++)
        most = MAX(most, x.lane[i]);
    return most;
}

INLINE Ints splat_int(int32_t value) {
    LANEWISE(Ints, value);
}

INLINE Ints load_ints(const void *from) {
    Ints result;
    memcpy(&result, from, sizeof result);
    return result;
}

INLINE Ints load_bytes(const void *from) {
    LANEWISE(Ints, ((const uint8_t *)from)[i]);
}

INLINE Ints bits_of(Floats x) {
    return load_ints(&x);
}

INLINE Floats from_bits(Ints x) {
    LANEWISE(Floats, float_from_bits((uint32_t)x.lane[i]));
}

INLINE Floats to_floats(Ints x) {
    LANEWISE(Floats, (float)x.lane[i]);
}

INLINE Ints add_ints(Ints a, Ints b) {
    LANEWISE(Ints, (int32_t)((uint32_t)a.lane[i] + (uint32_t)b.lane[i]));
}

INLINE Ints bit_and(Ints a, Ints b) {
    LANEWISE(Ints, a.lane[i] & b.lane[i]);
}

INLINE Ints bit_or(Ints a, Ints b) {
    LANEWISE(Ints, a.lane[i] | b.lane[i]);
}

INLINE Ints bit_xor(Ints a, Ints b) {
    LANEWISE(Ints, a.lane[i] ^ b.lane[i]);
}

INLINE Ints shift_left(Ints x, int count) {
    LANEWISE(Ints, (int32_t)((uint32_t)x.lane[i] << count));
}

INLINE Ints shift_right(Ints x, int count) {
    LANEWISE(Ints, (int32_t)((uint32_t)x.lane[i] >> count));
}

INLINE Ints shift_right_signed(Ints x, int count) {
    LANEWISE(Ints, x.lane[i] >> count);
}

INLINE Ints larger_int(Ints a, Ints b) {
    LANEWISE(Ints, MAX(a.lane[i], b.lane[i]));
}

INLINE int32_t lane_max_int(Ints x) {
    int32_t most = x.lane[0];
    for (int i = 1; i < LANES; i++)
        most = MAX(most, x.lane[i]);
    return most;
}

INLINE void round_run(int8_t *to, const Floats x[RUN / LANES]) {
    for (int i = 0; i < RUN; i++)
        to[i] = (int8_t)float_to_bits(x[i / LANES].lane[i % LANES] + ROUNDER);
}

INLINE void round_to_shorts(void *to, Floats first, Floats second) {
    int16_t shorts[2 * LANES];
    for (int i = 0; i < LANES; i++) {
        shorts[i] = (int16_t)float_to_bits(first.lane[i] + ROUNDER);
        shorts[LANES + i] = (int16_t)float_to_bits(second.lane[i] + ROUNDER);
    }
    memcpy(to, shorts, sizeof shorts);
}

/* Unsigned, since the stale contents of a page's unused positions can overflow the sum. */
INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair) {
    int16_t x[2];
    memcpy(x, pair, 4);
    LANEWISE(Ints, (int32_t)((uint32_t)sums.lane[i] + (uint32_t)((int16_t)pairs.lane[i] * x[0]) +
                             (uint32_t)((pairs.lane[i] >> 16) * x[1])));
}

INLINE Ints look_up_bytes(Ints indices, const int8_t table[16], int bias) {
    uint8_t *bytes = (uint8_t *)&indices;
    for (size_t i = 0; i < sizeof indices; i++)
        bytes[i] = (uint8_t)(table[bytes[i]] + bias);
    return indices;
}

INLINE void look_up_halves(Ints indices[GROUP_VECTORS], const uint16_t *table, int bits) {
    look_up_one_by_one(indices, table);
}

INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width) {
    const int8_t *x = run + 4 * quad;
    for (int byte = 0; byte < 4; byte++)
        for (int i = 0; i < LANES; i++)
            sums.lane[i] += (int16_t)((int8_t)(weights.lane[i] >> 8 * byte) * x[byte]);
    return sums;
}

#include "../kernels/all.h"
