/* Keys and values that are kept as integers: where each lies in a page, and how it is rounded.

   Attention sums over a key's elements, and over the positions of a column of values. Neighbours
   along that axis share a 32-bit word, so that one lane of a product takes a pair of them: the
   even one is in the low half of the word and the odd one in the high half. A word of bytes has
   two such pairs. In Q4_0, elements 16 apart in a run share a byte. */
#pragma once

/* The L2 norm of a rounded head. Rounding can add to it, and it has to fit 16 bits even so. */
enum { HEAD_NORM = 32000 };

typedef struct {
    size_t word; /* in bytes */
    int bit;
} Place;

INLINE size_t per_word(CacheType type) {
    return type == CACHE_I16 ? 2 : 4;
}

INLINE size_t stored_per_run(CacheType type) {
    return type == CACHE_Q4_0 ? RUN / 2 : RUN;
}

INLINE int bit_in_word(CacheType type, size_t along, size_t in_run) {
    return (int)(along % 2 * 16 + along % per_word(type) / 2 * 8 +
                 in_run / stored_per_run(type) * 4);
}

/* Keys are [vector of positions][run][word][lane]. A place counts from its vector's run. */
INLINE size_t key_run(CacheType type, size_t size, size_t position, size_t first) {
    return (position / LANES * size + first) * LANES * cache_bits(type) / 8;
}

INLINE Place key_place(CacheType type, size_t lane, size_t in_run) {
    return (Place){(in_run % stored_per_run(type) / per_word(type) * LANES + lane) * 4,
                   bit_in_word(type, in_run, in_run)};
}

/* Values are [run][word of positions][column]. */
INLINE size_t value_run(CacheType type, size_t first) {
    return first * PAGE_TOKENS * cache_bits(type) / 8;
}

INLINE Place value_place(CacheType type, size_t position, size_t in_run) {
    const size_t stored = stored_per_run(type);
    return (Place){(position / per_word(type) * stored + in_run % stored) * 4,
                   bit_in_word(type, position, in_run)};
}

/* After the integers come the scales, as [block][position]. */
INLINE size_t scales_at(CacheType type, size_t size, size_t block) {
    return (size * cache_bits(type) / 8 + 2 * block) * PAGE_TOKENS;
}

/* The pair that starts at `place` in each lane, with its bits at the top of 16. */
INLINE Ints load_pairs(CacheType type, const uint8_t *run, Place place) {
    const int bits = cache_bits(type);
    Ints words = load_ints(run + place.word);
    return bits == 16 ? words : move_bits(words, place.bit, bits, 16 - bits, EACH_HALF);
}

/* A stored scale times this is what one of `load_pairs`'s units is worth. */
INLINE float pair_unit(CacheType type) {
    return 1.0f / (float)(1 << (16 - cache_bits(type)));
}

INLINE Floats load_scales(CacheType type, const uint8_t *scales, size_t position) {
    return type == CACHE_I16 ? load_bf16(scales + 2 * position) : load_f16(scales + 2 * position);
}

INLINE float l2_norm(const float *x, size_t count) {
    Floats squares = splat(0);
    for (size_t i = 0; i < count; i += LANES)
        squares = multiply_add(load(x + i), load(x + i), squares);
    return sqrtf(lane_sum(squares));
}

/* Rounds a run of `x / scale`. A scale too small to be trusted gives zeros. */
INLINE void round_scaled(uint8_t *to, const float *x, float scale) {
    const Floats factor = splat(scale > 1e-20f ? 1 / scale : 0);
    for (size_t i = 0; i < RUN; i += 2 * LANES)
        round_to_shorts(to + 2 * i, multiply(load(x + i), factor),
                        multiply(load(x + i + LANES), factor));
}

/* As llama.cpp's Q4_0: the value of the largest size becomes -8. Returns the scale. */
INLINE float quantize_nibbles(int8_t *to, const float *run) {
    Floats x[RUN / LANES], highest = load(run);
    Ints most = splat_int(0);
    for (int i = 0; i < RUN / LANES; i++) {
        x[i] = load(run + i * LANES);
        highest = larger(highest, x[i]);
        most = larger_magnitude(most, x[i]);
    }
    const float largest = float_from_bits((uint32_t)lane_max_int(most));
    const float scale = largest / (lane_max(highest) == largest ? -8 : 8);
    for (int i = 0; i < RUN / LANES; i++)
        x[i] = smaller(splat(7), multiply(x[i], splat(largest > 1e-35f ? 1 / scale : 0)));
    round_run(to, x);
    for (int i = 0; i < RUN / 2; i++)
        to[i] = (int8_t)((to[i] & 15) | (uint8_t)to[i + RUN / 2] << 4);
    return scale;
}

/* A run of `x`, or a copy of what is left of it with zeros after that. */
INLINE const float *whole_run(float copy[RUN], const float *x, int first, int count) {
    if (count - first >= RUN)
        return x + first;
    memset(copy, 0, RUN * sizeof(float));
    return memcpy(copy, x + first, (count - first) * sizeof(float));
}

/* The bfloat16 scale that gives a head a norm of about HEAD_NORM. */
INLINE uint16_t head_scale(const float *x, int count) {
    float copy[RUN];
    const int whole = count / RUN * RUN;
    float norm = l2_norm(x, whole);
    if (whole < count)
        norm = hypotf(norm, l2_norm(whole_run(copy, x, whole, count), RUN));
    return (uint16_t)(float_to_bits(norm * (1.0f / HEAD_NORM)) >> 16);
}

INLINE void store_integers(CacheType type, bool is_key, uint8_t *head, size_t position,
                           const float *x, int count) {
    const size_t size = padded(count), bytes = type == CACHE_I16 ? 2 : 1;
    uint16_t scale = type == CACHE_I16 ? head_scale(x, count) : 0;
    for (int first = 0; first < count; first += RUN) {
        float copy[RUN];
        const float *run = whole_run(copy, x, first, count);
        int8_t rounded[2 * RUN];
        if (type == CACHE_I16)
            round_scaled((uint8_t *)rounded, run, float_from_bits((uint32_t)scale << 16));
        else
            scale = float_to_half(type == CACHE_Q8_0 ? quantize_run(rounded, run, 127, false)
                                                     : quantize_nibbles(rounded, run));
        memcpy(head + scales_at(type, size, first / scaled_block(type, size)) + 2 * position,
               &scale, 2);
        uint8_t *to =
            head + (is_key ? key_run(type, size, position, first) : value_run(type, first));
        UNROLL
        for (size_t i = 0; i < stored_per_run(type); i++) {
            Place place =
                is_key ? key_place(type, position % LANES, i) : value_place(type, position, i);
            memcpy(to + place.word + place.bit / 8, rounded + i * bytes, bytes);
        }
    }
}

/* One element of a vector of positions' keys. */
INLINE Floats load_integer_keys(CacheType type, const uint8_t *head, size_t size, size_t position,
                                size_t index) {
    const uint8_t *run = head + key_run(type, size, position, index / RUN * RUN);
    const uint8_t *scales = head + scales_at(type, size, index / scaled_block(type, size));
    const Place place = key_place(type, 0, index % RUN);
    const int spare = 32 - cache_bits(type);
    Ints at_top = shift_left(load_ints(run + place.word), spare - place.bit);
    return multiply(to_floats(shift_right_signed(at_top, spare)),
                    load_scales(type, scales, position));
}
