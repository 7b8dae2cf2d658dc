/* Unpacks the IQ1, IQ2 and IQ3 types, whose layout grids.h describes. */
#pragma once

/* One vector of a block's rows, at one of its runs. */
typedef struct {
    const uint8_t *block_words, *run_words;
    int run;
} GridRun;

INLINE GridRun grid_run(Type type, const uint8_t *block, int run, int v) {
    const uint8_t *words = block + v * sizeof(Ints);
    return (GridRun){words + 2 * GROUP_ROWS,
                     words + GROUP_ROWS * (header_bytes(type) + run * run_bytes(type)), run};
}

INLINE Ints word_at(const uint8_t *words, int index) {
    return load_ints(words + index * WORD_PITCH);
}

/* A word of the plane of `bit`, shifted so that the run's look-ups come first. */
INLINE Ints run_plane(Type type, GridRun at, int bit) {
    const int first = at.run * GRIDS[type].code_bits;
    return shift_right(word_at(at.block_words, plane_word(type, bit, first)), first & 15);
}

INLINE Ints grid_indices(Type type, GridRun at, int look_up) {
    Ints indices = move_bits(word_at(at.run_words, look_up / 2), look_up % 2 * 8, 8, 0, EACH_HALF);
    UNROLL
    for (int bit = 8; bit < GRIDS[type].index_bits; bit++)
        indices = bit_or(indices, move_bits(run_plane(type, at, bit), look_up, 1, bit, EACH_HALF));
    return indices;
}

enum { MOST_LOOK_UPS = 4 * BLOCK_RUNS };

/* Look-ups that pass through memory stall on what has only just been stored. So all of a block's
   indices are stored first, then all are looked up, and only then are the entries used. */
INLINE void look_up_block(Type type, const uint8_t *block, Ints entries[][GROUP_VECTORS]) {
    const Grid grid = GRIDS[type];
    UNROLL
    for (int i = 0; i < BLOCK_RUNS * grid.code_bits; i++) {
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++)
            entries[i][v] = grid_indices(type, grid_run(type, block, i / grid.code_bits, v),
                                         i % grid.code_bits);
    }
    ROLLED
    for (int i = 0; i < BLOCK_RUNS * grid.code_bits; i++)
        look_up_halves(entries[i], grid.entries, grid.index_bits);
}

/* Every weight's sign, where SIGN_PER_WEIGHT has it. */
INLINE Ints grid_signs(Type type, GridRun at) {
    const Grid grid = GRIDS[type];
    if (grid.signs == SIGN_PER_RUN)
        return shift_right_signed(shift_left(word_at(at.block_words, 0), 28 - 4 * at.run), 31);
    if (grid.signs == SIGN_PER_ENTRY) {
        Ints signs = move_bits(run_plane(type, at, grid.index_bits), 0, 2, 0, EACH_HALF);
        UNROLL
        for (int filled = 2; filled < 16; filled *= 2)
            signs = bit_or(signs, shift_left(signs, filled));
        return signs;
    }
    Ints word = word_at(at.run_words, FORMATS[type].low.bits);
    if (grid.signs == SIGN_PER_WEIGHT)
        return word;
    Ints parities = bit_and(word, splat_int((int32_t)~spare_bits(type)));
    return bit_xor(parities, shift_left(parities, grid.code_bits));
}

/* The odd number that multiplies the block's scale in a sub-block of the run. */
INLINE Floats grid_multiplier(Type type, GridRun at, int sub_block) {
    Ints doubled;
    if (scale_word(type, sub_block) >= 0) {
        Ints word = shift_right(word_at(at.block_words, scale_word(type, sub_block)), 4 * at.run);
        doubled = move_bits(word, 0, GRIDS[type].signs == SIGN_PER_RUN ? 3 : 4, 1, 1);
    } else {
        Ints word = word_at(at.run_words, FORMATS[type].low.bits);
        doubled = GRIDS[type].code_bits == 4
                      ? move_bits(word, 28, 4, 1, 1)
                      : bit_or(move_bits(word, 14, 2, 1, 1), move_bits(word, 30, 2, 3, 1));
    }
    return to_floats(bit_or(doubled, splat_int(1)));
}

/* Turns one look-up's entries into quads. Each code joins its sign in a nibble, so that one
   operation serves two quads. */
INLINE void unpack_entries(Type type, PanelRun *to, int v, int look_up, Ints entries, Ints signs) {
    const int bits = GRIDS[type].code_bits, pairs = 4 / bits;
    UNROLL
    for (int pair = 0; pair < pairs; pair++) {
        Ints codes = bits == 4 ? entries : move_bits(entries, pair * bits, bits, 0, EACH_NIBBLE);
        Ints nibbles = bit_or(codes, move_bits(signs, pair * bits + look_up, 1, 3, EACH_NIBBLE));
        UNROLL
        for (int high = 0; high < 2; high++)
            to->quads[(2 * look_up + high) * pairs + pair][v] =
                codebook_values(type, move_bits(nibbles, 4 * high, 4, 0, EACH_BYTE));
    }
}

INLINE void unpack_grid_block(Type type, uint8_t *panel, const uint8_t *block) {
    const Grid grid = GRIDS[type];
    Ints entries[MOST_LOOK_UPS][GROUP_VECTORS];
    look_up_block(type, block, entries);
    Floats units[GROUP_VECTORS];
    for (int v = 0; v < GROUP_VECTORS; v++)
        units[v] = multiply(load_as(F16, block, v), splat(grid.unit));
    ROLLED
    for (int run = 0; run < BLOCK_RUNS; run++) {
        PanelRun *to = (PanelRun *)(panel + run * panel_run_bytes(type));
        GridRun at[GROUP_VECTORS];
        Ints signs[GROUP_VECTORS];
        prefetch_share(type, block, run);
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++) {
            at[v] = grid_run(type, block, run, v);
            signs[v] = grid_signs(type, at[v]);
            UNROLL
            for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++)
                to->factors[sub_block].scale[v] =
                    multiply(units[v], grid_multiplier(type, at[v], sub_block));
        }
        UNROLL
        for (int look_up = 0; look_up < grid.code_bits; look_up++) {
            const Ints *found = entries[run * grid.code_bits + look_up];
            UNROLL
            for (int v = 0; v < GROUP_VECTORS; v++)
                unpack_entries(type, to, v, look_up, found[v], signs[v]);
        }
    }
}
