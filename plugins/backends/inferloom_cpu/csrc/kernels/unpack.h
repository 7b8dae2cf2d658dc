/* Reads packed quantized weights. A weight is scale * (integer - center) + minimum. */
#pragma once

enum { WORD_PITCH = 4 * GROUP_ROWS };

typedef struct {
    Floats scale[GROUP_VECTORS], minimum[GROUP_VECTORS];
} Factors;

INLINE int center_of(Type type) {
    return is_wide(type) ? BYTE_BIAS : FORMATS[type].center;
}

INLINE int sub_blocks_per_run(Type type) {
    return RUN / FORMATS[type].sub_block_size;
}

/* Moves `count` bits from bit `from` to bit `to`, in each of the bytes that `bytes` marks. */
INLINE Ints move_bits(Ints word, int from, int count, int to, uint32_t bytes) {
    Ints moved = from > to ? shift_right(word, from - to) : shift_left(word, to - from);
    return bit_and(moved, splat_int((int32_t)((((1u << count) - 1) << to) * bytes)));
}

INLINE Ints plane_quad(const uint8_t *plane, int bits, int quad, int to) {
    Ints word = load_ints(plane + quad % bits * WORD_PITCH);
    return bits == 8 ? word : move_bits(word, quad / bits * bits, bits, to, 0x01010101);
}

/* Four consecutive integers of each row of vector `v`, as bytes. */
INLINE Ints unpack_quad(Type type, const uint8_t *run, int quad, int v) {
    const int low = FORMATS[type].low.bits, high = FORMATS[type].high.bits;
    run += v * sizeof(Ints);
    Ints bytes = plane_quad(run, low, quad, 0);
    if (high)
        bytes = bit_or(bytes, plane_quad(run + low * WORD_PITCH, high, quad, low));
    return FORMATS[type].is_indexed ? look_up(bytes) : bytes;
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

/* The integer that multiplies the block's scale, or its minimum, in one sub-block. */
INLINE Floats span_multiplier(Type type, const uint8_t *words, int sub_block, bool of_minimum) {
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
    default: /* Q4_K and Q5_K */
        if (sub_block < 4)
            return to_floats(scale_bits(words, sub_block + 4 * of_minimum, 0, 6, 0));
        return six_bits(words, sub_block + 4, 4 * of_minimum, sub_block - 4 + 4 * of_minimum, 6);
    }
}

/* Fills in the factors of every sub-block of a block. */
INLINE void unpack_factors(Type type, const uint8_t *block, Factors *factors) {
    const Format format = FORMATS[type];
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        const uint8_t *words = block + 2 * GROUP_ROWS * format.halves.count + v * sizeof(Ints);
        Floats block_scale = load_as(F16, block, v);
        Floats block_minimum =
            has_minimum(type) ? load_as(F16, block, GROUP_VECTORS + v) : splat(0);
        if (format.words.count)
            block_minimum = subtract(splat(0), block_minimum);
        UNROLL
        for (int sub_block = 0; sub_block < format.block_size / format.sub_block_size;
             sub_block++) {
            Floats scale = block_scale, minimum = block_minimum;
            if (format.words.count)
                scale = multiply(scale, span_multiplier(type, words, sub_block, false));
            factors[sub_block].scale[v] = scale;
            if (!has_minimum(type))
                continue;
            if (format.words.count)
                minimum = multiply(minimum, span_multiplier(type, words, sub_block, true));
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

INLINE void unpack_panel_as(Type type, uint8_t *panel, const uint8_t *packed, int columns) {
    for (int column = 0; column < columns; column += FORMATS[type].block_size) {
        Factors factors[LARGEST_BLOCK / 16];
        unpack_factors(type, packed, factors);
        packed += GROUP_ROWS * header_bytes(type);
        for (int run = 0; run < FORMATS[type].block_size / RUN; run++) {
            PanelRun *to = (PanelRun *)panel;
            UNROLL
            for (int i = 0; i < QUADS * GROUP_VECTORS; i++) {
                int quad = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
                to->quads[quad][v] = unpack_quad(type, packed, quad, v);
            }
            for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++) {
                const Factors *from = &factors[run * sub_blocks_per_run(type) + sub_block];
                for (int v = 0; v < GROUP_VECTORS; v++) {
                    to->factors[sub_block].scale[v] = from->scale[v];
                    if (has_minimum(type))
                        to->factors[sub_block].minimum[v] = from->minimum[v];
                }
            }
            packed += GROUP_ROWS * run_bytes(type);
            panel += panel_run_bytes(type);
        }
    }
}

NOINLINE void unpack_panel(Type type, uint8_t *panel, const uint8_t *packed, int columns) {
    switch (type) {
#define UNPACK(type)                                                                               \
    case type:                                                                                     \
        unpack_panel_as(type, panel, packed, columns);                                             \
        break;
        EACH_QUANTIZED_TYPE(UNPACK)
    default:
        break;
    }
}

static void read_quantized_block(Type type, const uint8_t *block, int lane, float *out) {
    Ints panel[LARGEST_BLOCK / RUN * (sizeof(PanelRun) + 2 * sizeof(Factors)) / sizeof(Ints)];
    const int size = FORMATS[type].block_size, sub_size = FORMATS[type].sub_block_size;
    unpack_panel(type, (uint8_t *)panel, block, size);
    for (int first = 0; first < size; first += sub_size) {
        const PanelRun *run =
            (const void *)((uint8_t *)panel + first / RUN * panel_run_bytes(type));
        const Factors *factors = &run->factors[first % RUN / sub_size];
        float scale, minimum = 0;
        memcpy(&scale, (const uint8_t *)factors->scale + 4 * lane, 4);
        if (has_minimum(type))
            memcpy(&minimum, (const uint8_t *)factors->minimum + 4 * lane, 4);
        uint8_t bytes[RUN];
        for (int quad = 0; quad < QUADS; quad++)
            memcpy(bytes + 4 * quad, (const uint8_t *)run->quads[quad] + 4 * lane, 4);
        for (int i = 0; i < sub_size; i++)
            out[first + i] =
                scale * (float)(int8_t)(bytes[first % RUN + i] - center_of(type)) + minimum;
    }
}

/* Dequantizes one row, so that a matrix that is also an embedding table is stored only once. */
static void read_row(const Matrix *matrix, int row, float *out) {
    const Type type = matrix->type;
    const int lane = row % GROUP_ROWS;
    const uint8_t *block = matrix->data + row / GROUP_ROWS * matrix->group_bytes;
    const int columns = matrix->columns;
    if (type == F32) {
        for (int i = 0; i < columns; i++)
            out[i] = ((const float *)block)[(size_t)i * GROUP_ROWS + lane];
    } else if (!is_quantized(type)) {
        for (int i = 0; i < columns; i++) {
            uint16_t bits = ((const uint16_t *)block)[(size_t)i * GROUP_ROWS + lane];
            out[i] = type == F16 ? half_to_float(bits) : float_from_bits((uint32_t)bits << 16);
        }
    } else {
        for (size_t byte = 0; byte < matrix->group_bytes; byte += CACHE_LINE)
            PREFETCH(block + byte);
        for (int i = 0; i < columns; i += FORMATS[type].block_size) {
            read_quantized_block(type, block, lane, out + i);
            block += GROUP_ROWS * packed_block_bytes(type);
        }
    }
}
