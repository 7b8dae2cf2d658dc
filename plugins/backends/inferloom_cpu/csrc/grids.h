/* The IQ1, IQ2 and IQ3 types, which store indices into a grid. An entry of a grid has the codes of
   4 or 8 weights. A weight is the value of its code and its sign in the type's codebook.

   An entry takes 16 bits, with its even weights in the low byte and its odd ones in the high byte.
   So a 32-bit lane looks up two entries at once, and a quad has two weights of each. Activations
   are quantized in that order too. A run takes as many look-ups as a code has bits.

   Packed, a block has the fields of formats.h, with this in them:

   - its words: the 4-bit scales, a word for the first sub-block of every run and one for the
     second; then a plane for each index bit above the eighth, in which bit k of either half of a
     word belongs to look-up k; and for IQ1_M one more such plane, of signs;
   - a run's first words: the indices' low bytes, with look-up k in bytes k % 2 and k % 2 + 2;
   - a run's last word, except in IQ1: the signs. One of look-up k lies k bits above its code.

   Where every eight weights have an even number of minus signs, the word has their running parity
   instead. That ends in a zero, and those four spare bits hold the run's first scale. */
#pragma once

#include "formats.h"

typedef enum { SIGN_PER_WEIGHT, EVEN_SIGNS, SIGN_PER_ENTRY, SIGN_PER_RUN } Signs;

typedef struct {
    const uint16_t *entries;
    int index_bits, code_bits;
    Signs signs; /* SIGN_PER_RUN is the top bit of the scale */
    float unit;  /* a sub-block's scale is (2 * its 4 bits + 1) * unit * the block's scale */
} Grid;

extern const uint16_t IQ1_S_GRID[2048], IQ2_XXS_GRID[256], IQ2_XS_GRID[512], IQ2_S_GRID[1024],
    IQ3_XXS_GRID[256], IQ3_S_GRID[512];

/* clang-format off */
static const Grid GRIDS[TYPE_COUNT] = {
    [IQ1_S]   = {IQ1_S_GRID,   11, 2, SIGN_PER_RUN,    0.125f},
    [IQ1_M]   = {IQ1_S_GRID,   11, 2, SIGN_PER_ENTRY,  0.125f},
    [IQ2_XXS] = {IQ2_XXS_GRID, 8,  2, EVEN_SIGNS,      0.125f},
    [IQ2_XS]  = {IQ2_XS_GRID,  9,  2, EVEN_SIGNS,      0.125f},
    [IQ2_S]   = {IQ2_S_GRID,   10, 2, SIGN_PER_WEIGHT, 0.125f},
    [IQ3_XXS] = {IQ3_XXS_GRID, 8,  4, EVEN_SIGNS,      0.25f},
    [IQ3_S]   = {IQ3_S_GRID,   9,  4, SIGN_PER_WEIGHT, 1},
};
/* clang-format on */

INLINE bool has_grid(Type type) {
    return GRIDS[type].index_bits > 0;
}

INLINE int entry_size(Type type) {
    return 16 / GRIDS[type].code_bits;
}

/* Where a run's weight lies in its quads. */
INLINE int place_in_run(Type type, int column) {
    if (!has_grid(type))
        return column;
    const int size = entry_size(type), entry = column / size;
    return entry / 2 * 2 * size + column % size / 2 * 4 + entry % 2 * 2 + column % 2;
}

/* Which of a block's words has the scales of a run's sub-block; -1 for the spare bits. */
INLINE int scale_word(Type type, int sub_block) {
    return sub_block - (GRIDS[type].signs == EVEN_SIGNS);
}

/* Which of a block's words has bit `bit` of the indices of its look-up `look_up`. */
INLINE int plane_word(Type type, int bit, int look_up) {
    const int words_per_plane = GRIDS[type].code_bits / 2;
    return scale_word(type, sub_blocks_per_run(type)) + (bit - 8) * words_per_plane + look_up / 16;
}

INLINE uint32_t spare_bits(Type type) {
    return GRIDS[type].code_bits == 4 ? 0xf0000000 : 0xc000c000;
}

/* Packs one group of `rows` stored rows. */
void pack_grid_group(Type type, uint8_t *to, size_t group_rows, size_t rows, size_t blocks,
                     const uint8_t *stored);
