/* Functions of vectors. Their error is a few times float32's epsilon. */
#pragma once

#include "../half.h"

INLINE Floats magnitude(Floats x) {
    return from_bits(bit_and(bits_of(x), splat_int(MAGNITUDE_BITS)));
}

/* Compares the bits as integers, so that a NaN is larger than every number and is not lost. */
INLINE Ints larger_magnitude(Ints most, Floats x) {
    return larger_int(most, bits_of(magnitude(x)));
}

INLINE Floats polynomial(Floats x, const float *highest_first, int count) {
    Floats sum = splat(highest_first[0]);
    UNROLL
    for (int i = 1; i < count; i++)
        sum = multiply_add(sum, x, splat(highest_first[i]));
    return sum;
}

/* e to the x, for x up to 89, where it is infinite. From -88 down it is 0, as masks need. */
INLINE Floats exponential(Floats x) {
    /* A fit of 2^f for f within +-0.5. */
    static const float series[] = {0.00132647273f, 0.00967151305f, 0.0555073375f,
                                   0.240222421f,   0.693146978f,   1};
    Floats power = larger(splat(-127), multiply(x, splat(1.44269504f)));
    Floats biased = add(power, splat(ROUNDER + 127));
    Floats fraction = subtract(power, subtract(biased, splat(ROUNDER + 127)));
    return multiply(polynomial(fraction, series, 6), from_bits(shift_left(bits_of(biased), 23)));
}

INLINE Floats exponential_of_any(Floats x) {
    return exponential(smaller(splat(88.8f), x));
}

/* numerator / (1 + e^x) */
INLINE Floats over_one_plus_exp(Floats numerator, Floats x) {
    return divide(numerator, add(splat(1), exponential_of_any(x)));
}

/* max(x, 0) + log(1 + t) for t = e^-|x|, with that logarithm as 2 atanh(t / (2 + t)). */
INLINE Floats softplus(Floats x) {
    static const float series[] = {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
    Floats t = exponential(subtract(splat(0), magnitude(x)));
    Floats z = divide(t, add(splat(2), t));
    return multiply_add(z, polynomial(multiply(z, z), series, 7), larger(splat(0), x));
}

INLINE Floats hyperbolic_tangent(Floats x) {
    return subtract(splat(1), over_one_plus_exp(splat(2), add(x, x)));
}

INLINE Floats sigmoid(Floats x) {
    return over_one_plus_exp(splat(1), subtract(splat(0), x));
}

INLINE Floats silu(Floats x) {
    return over_one_plus_exp(x, subtract(splat(0), x));
}

INLINE Floats gelu_tanh(Floats x) {
    const float factor = -2 * 0.797884561f;
    Floats inner = multiply_add(multiply(x, x), splat(factor * 0.044715f), splat(factor));
    return over_one_plus_exp(x, multiply(x, inner));
}

/* max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, by formula 7.1.26 of Abramowitz and Stegun. */
INLINE Floats gelu_erf(Floats x) {
    static const float series[] = {1.061405429f,  -1.453152027f, 1.421413741f,
                                   -0.284496736f, 0.254829592f,  0};
    Floats size = magnitude(x), minus_half = multiply(size, splat(-0.5f));
    Floats t = divide(splat(1), multiply_add(size, splat(0.3275911f * 0.707106781f), splat(1)));
    Floats tail = multiply(polynomial(t, series, 6), exponential(multiply(minus_half, size)));
    return multiply_add(minus_half, tail, larger(splat(0), x));
}
