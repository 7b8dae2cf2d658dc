/* What an instruction set has to define. `Floats` and `Ints` hold LANES values of 32 bits.

   GROUP_VECTORS     vectors of rows in a group of packed weights
   QUANTIZED_TOKENS  tokens in a register tile of quantized weights, at most 8
   FLOAT_TOKENS      the same for float weights and attention
   BYTE_BIAS         128 if `dot` wants unsigned weights, 0 if it takes signed ones
   WIDE_SHIFT        0 unless `dot` sums in 16 bits, as isa/avx2.c explains
   VECTOR_REGISTER   optional: the assembler constraint for a vector that is read and written */
#pragma once

enum { GROUP_ROWS = GROUP_VECTORS * LANES };

INLINE Floats splat(float value);
INLINE Floats load(const float *from);
INLINE Floats load_f16(const void *from);
INLINE Floats load_bf16(const void *from);
INLINE Floats load_f8(const void *from); /* as f8_to_float does it */
INLINE void store(float *to, Floats x);
INLINE void store_f16(void *to, Floats x);

INLINE Floats add(Floats a, Floats b);
INLINE Floats subtract(Floats a, Floats b);
INLINE Floats multiply(Floats a, Floats b);
INLINE Floats divide(Floats a, Floats b);
INLINE Floats multiply_add(Floats a, Floats b, Floats addend);
INLINE Floats larger(Floats a, Floats b); /* a NaN in `b` comes through, as in `smaller` */
INLINE Floats smaller(Floats a, Floats b);
INLINE Floats swap_neighbors(Floats x);
/* a0, b0, a1, b1 and so on, from the first half of the lanes or from the second. */
INLINE Floats zip(Floats a, Floats b, bool second_half);
INLINE float lane_sum(Floats x);
INLINE float lane_max(Floats x);

INLINE Ints splat_int(int32_t value);
INLINE Ints load_ints(const void *from);
INLINE Ints load_bytes(const void *from); /* unsigned, one for each lane */
INLINE Ints bits_of(Floats x);
INLINE Floats from_bits(Ints x);
INLINE Floats to_floats(Ints x);
INLINE Ints add_ints(Ints a, Ints b);
INLINE Ints bit_and(Ints a, Ints b);
INLINE Ints bit_or(Ints a, Ints b);
INLINE Ints bit_xor(Ints a, Ints b);
INLINE Ints shift_left(Ints x, int count);
INLINE Ints shift_right(Ints x, int count);
INLINE Ints shift_right_signed(Ints x, int count);
INLINE Ints larger_int(Ints a, Ints b);
INLINE int32_t lane_max_int(Ints x);

/* Rounds a run of values within +-127 to the nearest integers. */
INLINE void round_run(int8_t *to, const Floats x[RUN / LANES]);

/* Rounds values that fit 16 bits to the nearest integers. */
INLINE void round_to_shorts(void *to, Floats first, Floats second);

/* Adds to each lane the products of its two signed halves with the two at `pair`. */
INLINE Ints dot_shorts(Ints sums, Ints pairs, const void *pair);

/* Each byte, which is under 16, becomes its entry of `table` plus `bias`. */
INLINE Ints look_up_bytes(Ints indices, const int8_t table[16], int bias);

/* Each half of a lane, which has `bits` bits (8 to 11), becomes its entry of `table`. */
INLINE void look_up_halves(Ints indices[GROUP_VECTORS], const uint16_t *table, int bits);

/* Adds to each lane the product of its four weights with one quad of a run's activations. Sums
   start at a splat of `dot_prepare`, which corrects for `center`, and `dot_total` finishes them. */
INLINE Ints dot(Ints sums, Ints weights, const int8_t *run, int quad, Width width);

INLINE Ints splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, 4);
    return splat_int(word);
}

/* Keeps the compiler from moving or regrouping a loop's steps, which would spill registers or bunch
   up prefetches. */
INLINE Ints in_order(Ints x) {
#if defined(__GNUC__) && defined(VECTOR_REGISTER)
    __asm__ volatile("" : VECTOR_REGISTER(x));
#endif
    return x;
}

INLINE void look_up_one_by_one(Ints indices[GROUP_VECTORS], const uint16_t *table) {
    uint16_t halves[2 * GROUP_ROWS];
    memcpy(halves, indices, sizeof halves);
    for (int i = 0; i < 2 * GROUP_ROWS; i++)
        halves[i] = table[halves[i]];
    memcpy(indices, halves, sizeof halves);
}

INLINE int32_t byte_sum(const int8_t *x, int count) {
    int16_t sum = 0;
    ROLLED
    for (int i = 0; i < count; i++)
        sum += x[i];
    return sum;
}

#if !WIDE_SHIFT
INLINE int32_t dot_prepare(int8_t *x, int count, int center, Width width) {
    return -center * byte_sum(x, count);
}

INLINE Ints dot_total(Ints sums, Width width) {
    return sums;
}
#endif
