/* The instructions that products are made of, with nothing between them, for measuring. */
#pragma once

enum { PEAK_STEPS = 64 };

INLINE void repeat_dots(float *memory) {
    enum { SUMS = QUANTIZED_TOKENS * GROUP_VECTORS };
    Ints sums[SUMS];
    UNROLL
    for (int i = 0; i < SUMS; i++)
        sums[i] = splat_int(0);
    for (const float *at = memory; at < memory + PEAK_STEPS * LANES; at += QUADS * LANES) {
        /* Several steps to a turn, since gcc copies the sums between registers at each. */
        UNROLL
        for (const float *step = at; step < at + QUADS * LANES; step += LANES) {
            UNROLL
            for (int i = 0; i < SUMS; i++)
                sums[i] = dot(sums[i], load_ints(step + i % GROUP_VECTORS * LANES),
                              (const int8_t *)step, i / GROUP_VECTORS, false);
        }
    }
    UNROLL
    for (int i = 0; i < SUMS; i++)
        store(memory + i * LANES, to_floats(sums[i]));
}

INLINE void repeat_multiply_adds(float *memory) {
    Floats sums[FLOAT_SUMS];
    load_tile(sums, FLOAT_TOKENS, GROUP_VECTORS, NULL, 0);
    accumulate(sums, FLOAT_TOKENS, GROUP_VECTORS, memory, PEAK_STEPS, F32, (uint8_t *)memory, 0,
               sizeof(Floats), PEAK_STEPS, (uintptr_t)memory);
    store_tile(sums, FLOAT_TOKENS, GROUP_VECTORS, memory, GROUP_ROWS);
}

static int spin(bool on_bytes, void *zeros) {
    if (on_bytes)
        repeat_dots(zeros);
    else
        repeat_multiply_adds(zeros);
    return 2 * PEAK_STEPS * GROUP_ROWS * (on_bytes ? 4 * QUANTIZED_TOKENS : FLOAT_TOKENS);
}
