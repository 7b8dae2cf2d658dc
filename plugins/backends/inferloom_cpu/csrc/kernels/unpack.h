/* Reads packed quantized weights. A weight is scale * (integer - center) + minimum. */
#pragma once

enum { WORD_PITCH = 4 * GROUP_ROWS };

typedef struct {
    Floats scale[GROUP_VECTORS], minimum[GROUP_VECTORS];
} Factors;

INLINE int center_of(Type type) {
    return FORMATS[type].width == WIDE ? BYTE_BIAS : FORMATS[type].center;
}

INLINE Ints codebook_values(Type type, Ints indices) {
    return look_up_bytes(indices, FORMATS[type].codebook, center_of(type));
}

/* Moves `count` bits from bit `from` to bit `to`, in each field whose lowest bit `fields` has. */
INLINE Ints move_bits(Ints word, int from, int count, int to, uint32_t fields) {
    Ints moved = from > to ? shift_right(word, from - to) : shift_left(word, to - from);
    return bit_and(moved, splat_int((int32_t)((((1u << count) - 1) << to) * fields)));
}

INLINE Ints plane_quad(const uint8_t *plane, int bits, int quad, int to) {
    Ints word = load_ints(plane + quad % bits * WORD_PITCH);
    return bits == 8 ? word : move_bits(word, quad / bits * bits, bits, to, EACH_BYTE);
}

/* Four consecutive integers of each row of vector `v`, as bytes. */
INLINE Ints unpack_quad(Type type, const uint8_t *run, int quad, int v) {
    const int low = FORMATS[type].low.bits, high = FORMATS[type].high.bits;
    run += v * sizeof(Ints);
    Ints bytes = plane_quad(run, low, quad, 0);
    if (high)
        bytes = bit_or(bytes, plane_quad(run + low * WORD_PITCH, high, quad, low));
    return FORMATS[type].codebook ? codebook_values(type, bytes) : bytes;
}

/* Bits of one byte of the block's integer scales. */
INLINE Ints scale_bits(const uint8_t *words, int byte, int from, int count, int to) {
    return move_bits(load_ints(words + byte / 4 * WORD_PITCH), byte % 4 * 8 + from, count, to, 1);
}

INLINE Floats six_bits(const uint8_t *words, int low_byte, int low_bit, int high_byte,
                       int high_bit) {
    return to_floats(bit_or(scale_bits(words, low_byte, low_bit, 4, 0),
                            scale_bits(words, high_byte, high_bit, 2, 4)));
}

/* What multiplies the block's scale, or its minimum, in one sub-block. */
INLINE Floats sub_block_multiplier(Type type, const uint8_t *words, int sub_block,
                                   bool of_minimum) {
    switch (type) {
    case Q2_K:
        return to_floats(scale_bits(words, sub_block, 4 * of_minimum, 4, 0));
    case Q3_K:
        return subtract(
            six_bits(words, sub_block % 8, sub_block / 8 * 4, 8 + sub_block % 4, sub_block / 4 * 2),
            splat(32));
    case Q6_K: {
        Ints word = load_ints(words + sub_block / 4 * WORD_PITCH);
        return to_floats(shift_right_signed(shift_left(word, 24 - sub_block % 4 * 8), 24));
    }
    case IQ4_XS:
        return subtract(six_bits(words, 4 + sub_block / 2, sub_block % 2 * 4, 2 + sub_block / 4,
                                 sub_block % 4 * 2),
                        splat(32));
    case NVFP4: {
        /* `bits` is the E4M3's value if it is normal, and 2 * bits - 2^-6 if it is subnormal. In
           both cases that is the smaller of the two. */
        Ints bits = add_ints(scale_bits(words, sub_block, 0, 7, 20), splat_int(120 << 23));
        return smaller(from_bits(bits), multiply_add(from_bits(bits), splat(2), splat(-0x1p-6f)));
    }
    default: /* Q4_K and Q5_K */
        if (sub_block < 4)
            return to_floats(scale_bits(words, sub_block + 4 * of_minimum, 0, 6, 0));
        return six_bits(words, sub_block + 4, 4 * of_minimum, sub_block - 4 + 4 * of_minimum, 6);
    }
}

INLINE Floats scale_of_block(Type type, const uint8_t *block, int v) {
    if (type == MXFP4)
        return from_bits(shift_left(load_bytes(block + v * LANES), 23));
    return type == NVFP4 ? splat(0.5f) : load_as(F16, block, v);
}

/* Fills in the factors of every sub-block of a block. */
INLINE void unpack_factors(Type type, const uint8_t *block, Factors *factors) {
    const Format format = FORMATS[type];
    const bool has_multipliers = format.words.count && type != TQ1_0;
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        const uint8_t *words = block + 2 * GROUP_ROWS * format.halves.count + v * sizeof(Ints);
        Floats block_scale = scale_of_block(type, block, v);
        Floats block_minimum =
            has_minimum(type) ? load_as(F16, block, GROUP_VECTORS + v) : splat(0);
        if (has_multipliers)
            block_minimum = subtract(splat(0), block_minimum);
        UNROLL
        for (int sub_block = 0; sub_block < format.block_size / format.sub_block_size;
             sub_block++) {
            Floats scale = block_scale, minimum = block_minimum;
            if (has_multipliers)
                scale = multiply(scale, sub_block_multiplier(type, words, sub_block, false));
            factors[sub_block].scale[v] = scale;
            if (!has_minimum(type))
                continue;
            if (has_multipliers)
                minimum = multiply(minimum, sub_block_multiplier(type, words, sub_block, true));
            if (format.center)
                minimum = multiply_add(scale, splat((float)format.center), minimum);
            factors[sub_block].minimum[v] = minimum;
        }
    }
}

/* A panel is a group's runs with every integer in a byte of its own and the factors as floats. */
typedef struct {
    Ints quads[QUADS][GROUP_VECTORS];
    Factors factors[];
} PanelRun;

INLINE size_t panel_run_bytes(Type type) {
    return sizeof(PanelRun) + sub_blocks_per_run(type) * sizeof(Factors);
}

/* With more streams the hardware prefetcher does more, so ours need not look as far ahead. */
INLINE int prefetch_distance(int streams) {
    return streams == 1 ? 8192 : streams == 2 ? 1024 : 256;
}

INLINE void prefetch_weights(const uint8_t *weights, int bytes, int distance) {
    UNROLL
    for (int byte = 0; byte < bytes; byte += CACHE_LINE)
        PREFETCH((uintptr_t)weights + distance + byte);
}

/* Each run of a block prefetches its share of a block further on. */
INLINE void prefetch_share(Type type, const uint8_t *block, int run) {
    const int share = GROUP_ROWS * packed_block_bytes(type) / (FORMATS[type].block_size / RUN);
    prefetch_weights(block + run * share, share, prefetch_distance(1));
}
