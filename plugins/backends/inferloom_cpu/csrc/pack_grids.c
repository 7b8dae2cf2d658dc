/* Turns rows of the IQ1, IQ2 and IQ3 types into the layout that grids.h describes. */
#include <string.h>

#include "grids.h"

enum { MOST_WORDS = 6 };

/* A run as a file stores it. */
typedef struct {
    uint32_t indices[8]; /* IQ1_M's have their sign on top */
    uint32_t signs[4];   /* of eight weights each; with EVEN_SIGNS, of the first seven */
    uint32_t scales[2];
} StoredRun;

INLINE uint32_t read_bytes(const uint8_t *from, int count) {
    uint32_t value = 0;
    memcpy(&value, from, count);
    return value;
}

/* Reads the fields of a run that belong to its entry `i`. Most have one for each eight weights. */
INLINE void read_entry(Type type, StoredRun *to, const uint8_t *block, int run, int i) {
    const int octet = i * entry_size(type) / 8,
              sub_block = octet * 8 / FORMATS[type].sub_block_size;
    uint32_t word, index, signs = 0, scale;
    switch (type) {
    case IQ1_S:
        word = read_bytes(block + 34 + 2 * run, 2);
        index = block[2 + 4 * run + i] | (word >> 3 * i & 7) << 8;
        scale = word >> 12;
        break;
    case IQ1_M:
        index = block[4 * run + i] | (read_bytes(block + 32 + 2 * run, 2) >> 4 * i & 15) << 8;
        scale = read_bytes(block + 48 + run / 2 * 2, 2) >> (run % 2 * 6 + 3 * sub_block) & 7;
        break;
    case IQ2_XXS:
    case IQ3_XXS:
        word = read_bytes(type == IQ2_XXS ? block + 6 + 8 * run : block + 66 + 4 * run, 4);
        index = block[2 + 8 * run + i];
        signs = word >> 7 * octet & 127;
        scale = word >> 28;
        break;
    case IQ2_XS:
        word = read_bytes(block + 2 + 8 * run + 2 * i, 2);
        index = word & 511;
        signs = word >> 9;
        scale = block[66 + run] >> 4 * sub_block & 15;
        break;
    case IQ2_S:
        index = block[2 + 4 * run + i] | (block[66 + run] >> 2 * i & 3) << 8;
        signs = block[34 + 4 * run + octet];
        scale = block[74 + run] >> 4 * sub_block & 15;
        break;
    default: /* IQ3_S */
        index = block[2 + 8 * run + i] | (block[66 + run] >> i & 1) << 8;
        signs = block[74 + 4 * run + octet];
        scale = block[106 + run / 2] >> run % 2 * 4 & 15;
    }
    to->indices[i] = index;
    to->signs[octet] = signs;
    to->scales[sub_block] = scale;
}

INLINE uint16_t block_scale(Type type, const uint8_t *block) {
    if (type != IQ1_M)
        return (uint16_t)read_bytes(block, 2);
    return block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 | block[55] >> 4 << 12;
}

INLINE int sign_bit(Type type, int column) {
    const int place = place_in_run(type, column), code_bits = GRIDS[type].code_bits;
    const int bit_of_code = place / 4 * code_bits;
    return place % 4 * 8 + bit_of_code % 8 + bit_of_code / 8;
}

/* For each value of a run's first stored signs, their bits in the packed word. */
INLINE void tabulate_signs(Type type, uint32_t table[256]) {
    const int step = GRIDS[type].code_bits;
    table[0] = 0;
    for (int column = 0; column < 8; column++) {
        uint32_t bits = 1u << sign_bit(type, column);
        if (GRIDS[type].signs == EVEN_SIGNS) {
            /* The running parity is odd from this sign to the eighth, which pairs with it. */
            for (int bit = sign_bit(type, column); bit < sign_bit(type, 7); bit += step)
                bits |= 1u << bit;
        }
        for (int others = 0; others < 1 << column; others++)
            table[others | 1 << column] = table[others] ^ bits;
    }
}

/* Writes the run's own words to `to`, and adds its share to the block's `words`. */
INLINE void pack_run(Type type, uint8_t *to, size_t pitch, uint32_t *words, int run,
                     const StoredRun *stored, const uint32_t *sign_table) {
    const Grid grid = GRIDS[type];
    uint32_t low_bytes[2] = {0}, signs = 0;
    UNROLL
    for (int k = 0; k < grid.code_bits; k++) {
        const uint32_t pair = stored->indices[2 * k] | stored->indices[2 * k + 1] << 16;
        const int look_up = run * grid.code_bits + k;
        low_bytes[k / 2] |= (pair & 0x00ff00ff) << k % 2 * 8;
        for (int bit = 8; bit < grid.index_bits + (grid.signs == SIGN_PER_ENTRY); bit++)
            words[plane_word(type, bit, look_up)] |= (pair >> bit & EACH_HALF) << look_up % 16;
    }
    for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++) {
        const uint32_t scale = stored->scales[sub_block];
        if (scale_word(type, sub_block) >= 0)
            words[scale_word(type, sub_block)] |= scale << 4 * run;
        else
            signs = (scale << 28 | scale << 14) & spare_bits(type);
    }
    for (int i = 0; i < FORMATS[type].low.bits; i++, to += pitch)
        memcpy(to, &low_bytes[i], 4);
    if (!FORMATS[type].high.bits)
        return;
    UNROLL
    for (int octet = 0; octet < 4; octet++)
        signs |= sign_table[stored->signs[octet]] << sign_bit(type, 8 * octet);
    memcpy(to, &signs, 4);
}

INLINE void pack_block(Type type, uint8_t *to, size_t group_rows, size_t row, const uint8_t *block,
                       const uint32_t *sign_table) {
    const size_t pitch = 4 * group_rows;
    const uint16_t scale = block_scale(type, block);
    memcpy(to + 2 * row, &scale, 2);
    uint8_t *runs = to + group_rows * header_bytes(type) + 4 * row;
    uint32_t words[MOST_WORDS] = {0};
    UNROLL
    for (int run = 0; run < BLOCK_RUNS; run++, runs += group_rows * run_bytes(type)) {
        StoredRun stored;
        UNROLL
        for (int i = 0; i < RUN / entry_size(type); i++)
            read_entry(type, &stored, block, run, i);
        pack_run(type, runs, pitch, words, run, &stored, sign_table);
    }
    for (int i = 0; i < FORMATS[type].words.count; i++)
        memcpy(to + 2 * group_rows + i * pitch + 4 * row, &words[i], 4);
}

INLINE void pack_group(Type type, uint8_t *to, size_t group_rows, size_t rows, size_t blocks,
                       const uint8_t *stored) {
    uint32_t sign_table[256];
    tabulate_signs(type, sign_table);
    for (size_t row = 0; row < rows; row++)
        for (size_t block = 0; block < blocks; block++, stored += FORMATS[type].block_bytes)
            pack_block(type, to + block * group_rows * packed_block_bytes(type), group_rows, row,
                       stored, sign_table);
}

void pack_grid_group(Type type, uint8_t *to, size_t group_rows, size_t rows, size_t blocks,
                     const uint8_t *stored) {
    switch (type) {
#define PACK(type)                                                                                 \
    case type:                                                                                     \
        pack_group(type, to, group_rows, rows, blocks, stored);                                    \
        break;
        EACH_GRID_TYPE(PACK)
    default:
        break;
    }
}
