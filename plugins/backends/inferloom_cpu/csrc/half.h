/* Single floats as bits and as float16, without help from the processor. */
#pragma once

#include <string.h>

#include "platform.h"

/* Adding this rounds a small float to an integer, and leaves that in the low bits of the sum. */
#define ROUNDER 0x1.8p23f

#define MAGNITUDE_BITS 0x7fffffff
#define INFINITY_BITS 0x7f800000

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float half_to_float(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t bits = float_to_bits(float_from_bits(magnitude << 13) * 0x1p112f);
    uint32_t not_finite = magnitude >= 0x7c00 ? INFINITY_BITS : 0;
    return float_from_bits(bits | not_finite | (uint32_t)(half & 0x8000u) << 16);
}

/* Moved into a float16, an E4M3's bits mean 256 times less. Only its last magnitude is a NaN, and
   that is the one whose successor carries into the exponent's top bit. */
INLINE float f8_to_float(uint8_t byte) {
    uint16_t half = (uint16_t)((int8_t)byte * 128) & 0xbf80;
    return 256 * half_to_float(half | ((half + 0x80) & 0x4000));
}

INLINE uint16_t float_to_half(float value) {
    uint32_t bits = float_to_bits(value) & MAGNITUDE_BITS, half;
    float magnitude = float_from_bits(bits);
    if (bits > INFINITY_BITS)
        half = 0x7e00;
    else if (magnitude >= 65520.0f)
        half = 0x7c00;
    else if (magnitude < 0x1p-14f)
        half = float_to_bits(magnitude * 0x1p24f + ROUNDER) & 0x7ff;
    else /* to the nearest, and from a tie to the even one */
        half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(half | (float_to_bits(value) >> 16 & 0x8000));
}
