/* The products' arithmetic alone, for measuring the processor's peak rate. */
#pragma once

enum { PEAK_DEPTH = 64 };

INLINE void repeat_dots(float *memory) {
    enum { SUMS = QUANTIZED_TOKENS * GROUP_VECTORS };
    Ints sums[SUMS];
    clear_sums(sums, SUMS);
    for (const float *at = memory; at < memory + PEAK_DEPTH * LANES; at += QUADS * LANES) {
        /* Unrolled, since gcc copies the sums between registers in each iteration of a loop. */
        UNROLL
        for (const float *operands = at; operands < at + QUADS * LANES; operands += LANES) {
            UNROLL
            for (int i = 0; i < SUMS; i++)
                sums[i] = dot(sums[i], load_ints(operands + i % GROUP_VECTORS * LANES),
                              (const int8_t *)operands, i / GROUP_VECTORS, NARROW);
        }
    }
    UNROLL
    for (int i = 0; i < SUMS; i++)
        store(memory + i * LANES, to_floats(sums[i]));
}

INLINE void repeat_multiply_adds(float *memory) {
    Floats sums[FLOAT_SUMS];
    load_tile(sums, FLOAT_TOKENS, GROUP_VECTORS, NULL, 0);
    accumulate(sums, FLOAT_TOKENS, GROUP_VECTORS, memory, PEAK_DEPTH, F32, (uint8_t *)memory, 0,
               sizeof(Floats), PEAK_DEPTH, (uintptr_t)memory);
    store_tile(sums, FLOAT_TOKENS, GROUP_VECTORS, memory, GROUP_ROWS);
}

static int peak_loop(bool is_int8, void *zeros) {
    if (is_int8)
        repeat_dots(zeros);
    else
        repeat_multiply_adds(zeros);
    return 2 * PEAK_DEPTH * GROUP_ROWS * (is_int8 ? 4 * QUANTIZED_TOKENS : FLOAT_TOKENS);
}
