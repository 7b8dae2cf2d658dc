/* Rounds activations to bytes, each run of 32 on its own scale. */
#pragma once

/* Returns the run's scale. With `limit_pairs`, neighbours also sum to at most 128 in size. */
INLINE float quantize_run(int8_t *to, const float *run, int limit, bool limit_pairs) {
    Floats x[RUN / LANES];
    Ints most = splat_int(0);
    UNROLL
    for (int i = 0; i < RUN / LANES; i++) {
        x[i] = load(run + i * LANES);
        most = larger_magnitude(most, x[i]);
        if (limit_pairs)
            most = larger_magnitude(most, add(x[i], swap_neighbors(x[i])));
    }
    float largest = float_from_bits((uint32_t)lane_max_int(most));
    Floats factor = splat(largest > 1e-35f ? (float)limit / largest : 0);
    UNROLL
    for (int i = 0; i < RUN / LANES; i++)
        x[i] = multiply(x[i], factor);
    round_run(to, x);
    return largest * (1.0f / (float)limit);
}

INLINE void reorder_for_grid(Type type, int8_t *values) {
    int8_t original[RUN];
    memcpy(original, values, RUN);
    UNROLL
    for (int i = 0; i < RUN; i += 2)
        memcpy(values + place_in_run(type, i), original + i, 2);
}

INLINE void quantize_row_for(Type type, QuantizedRun *runs, const float *x, int count,
                             bool is_paired) {
    const int limit = is_paired ? paired_limit(type) : 127;
    const int size = FORMATS[type].sub_block_size,
              shift = FORMATS[type].width == WIDE ? WIDE_SHIFT : 0;
    /* In two loops, since short dependency chains overlap better. */
    for (int i = 0; i < count; i++)
        runs[i].scale = quantize_run(runs[i].values, x + i * RUN, limit, shift > 0) * (1 << shift);
    for (QuantizedRun *run = runs; run < runs + count; run++) {
        if (has_grid(type))
            reorder_for_grid(type, run->values);
        for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++) {
            int8_t *values = run->values + sub_block * size;
            if (has_minimum(type))
                run->sums[sub_block] = run->scale * (float)byte_sum(values, size);
            if (center_of(type))
                run->initial_sums[sub_block] =
                    dot_prepare(values, size, center_of(type), FORMATS[type].width);
        }
        if (is_paired)
            prepare_for_pairs(type, run);
    }
}

static void quantize_row(Type type, QuantizedRun *runs, const float *x, int width, bool is_paired) {
    switch (type) {
#define QUANTIZE(type)                                                                             \
    case type:                                                                                     \
        quantize_row_for(type, runs, x, width / RUN, is_paired && can_pair(type));                 \
        break;
        EACH_QUANTIZED_TYPE(QUANTIZE)
    default:
        break;
    }
}
