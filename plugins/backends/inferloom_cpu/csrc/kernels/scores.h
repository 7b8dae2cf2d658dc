/* Attention for a few queries over one span, in three parts: scores, softmax and weighted sum. */
#pragma once

/* Rows of scores have room to spare, so that masking can write whole vectors. */
enum { SPAN_PAGES = SPAN / PAGE_TOKENS, SCORE_PITCH = SPAN + 16 };

typedef struct {
    int first, end;
} Range;

/* One head's keys or values in the pages of a span, and what to prefetch while reading each. */
typedef struct {
    CacheType type;
    const uint8_t *pages[SPAN_PAGES], *ahead[SPAN_PAGES];
} SpanHead;

/* With few queries there are registers enough for a whole page of keys, or 32 values. */
INLINE int tile_vectors(int queries) {
    return queries * (PADDING / LANES) <= FLOAT_SUMS ? PADDING / LANES : GROUP_VECTORS;
}

INLINE void score_keys(Type type, int queries, float *scores, const float *q, const Slot *slot,
                       const SpanHead *keys, Range range) {
    const int vectors = tile_vectors(queries), width = vectors * LANES;
    const size_t bytes = FORMATS[type].block_bytes, size = padded(slot->head_size);
    for (int key = range.first / width * width; key < range.end; key += width) {
        Floats sums[FLOAT_SUMS];
        size_t page = (size_t)key / PAGE_TOKENS, skip = (size_t)key % PAGE_TOKENS * size * bytes;
        load_tile(sums, queries, vectors, NULL, 0);
        accumulate(sums, queries, vectors, q, size, type, keys->pages[page] + skip, LANES * bytes,
                   LANES * size * bytes, slot->head_size, (uintptr_t)keys->ahead[page] + skip);
        store_tile(sums, queries, vectors, scores + key, SCORE_PITCH);
    }
}

INLINE void weigh_values(Type type, int queries, float *states, const float *weights,
                         const Slot *slot, const SpanHead *values, Range range) {
    const int vectors = tile_vectors(queries);
    const size_t bytes = FORMATS[type].block_bytes, size = padded(slot->value_size);
    for (size_t column = 0; column < size; column += vectors * LANES) {
        Floats sums[FLOAT_SUMS];
        load_tile(sums, queries, vectors, NULL, 0);
        for (size_t key = range.first, end; key < (size_t)range.end; key = end) {
            size_t page = key / PAGE_TOKENS, skip = value_index(key % PAGE_TOKENS, column) * bytes;
            end = MIN((size_t)range.end, (page + 1) * PAGE_TOKENS);
            accumulate(sums, queries, vectors, weights + key, SCORE_PITCH, type,
                       values->pages[page] + skip, RUN * bytes, LANES * bytes, (int)(end - key),
                       (uintptr_t)values->ahead[page] + column * PAGE_TOKENS * bytes);
        }
        store_tile(sums, queries, vectors, states + column, state_floats(slot));
    }
}

/* `distance` is the position of the span's first key less the query's. */
INLINE void adjust_scores(float *restrict scores, const Scoring *scoring, int head, int distance,
                          Range range) {
    if (scoring->soft_cap) {
        Floats cap = splat(scoring->soft_cap);
        for (int i = range.first / LANES * LANES; i < range.end; i += LANES)
            store(scores + i, multiply(cap, hyperbolic_tangent(divide(load(scores + i), cap))));
    }
    if (scoring->alibi_slopes) {
        float slope = scoring->alibi_slopes[head];
        for (int i = range.first; i < range.end; i++)
            scores[i] -= slope * fabsf((float)(distance + i));
    }
    if (scoring->relative_bias) {
        int radius = scoring->bias_radius, i = range.first;
        const float *bias = scoring->relative_bias + (size_t)head * (2 * radius + 1) + radius;
        for (int end = MIN(range.end, -radius - distance); i < end; i++)
            scores[i] += bias[-radius];
        for (int end = MIN(range.end, radius - distance); i < end; i++)
            scores[i] += bias[distance + i];
        for (; i < range.end; i++)
            scores[i] += bias[radius];
    }
}

/* Hides the scores outside `seen` in all the vectors that `all` touches. */
INLINE void mask_scores(float *scores, Range seen, Range all) {
    for (int i = all.first / LANES * LANES; i < seen.first; i++)
        scores[i] = -INFINITY;
    for (int i = seen.end; i < ROUND_UP(all.end, LANES); i += LANES)
        store(scores + i, splat(-INFINITY));
}

/* The queries are interleaved, which hides the latency of each one's chain of operations. */
INLINE void softmax(int queries, float *scores, Range range, float *statistics, size_t pitch) {
    const int first = range.first / LANES * LANES;
    Floats highest[FLOAT_TOKENS], sums[FLOAT_TOKENS];
    UNROLL
    for (int q = 0; q < queries; q++) {
        highest[q] = splat(-FLT_MAX);
        sums[q] = splat(0);
    }
    for (int i = first; i < range.end; i += LANES) {
        UNROLL
        for (int q = 0; q < queries; q++)
            highest[q] = larger(highest[q], load(scores + q * SCORE_PITCH + i));
    }
    UNROLL
    for (int q = 0; q < queries; q++)
        highest[q] = splat(statistics[q * pitch] = lane_max(highest[q]));
    for (int i = first; i < range.end; i += LANES) {
        UNROLL
        for (int q = 0; q < queries; q++) {
            Floats weights = exponential(subtract(load(scores + q * SCORE_PITCH + i), highest[q]));
            store(scores + q * SCORE_PITCH + i, weights);
            sums[q] = add(sums[q], weights);
        }
    }
    UNROLL
    for (int q = 0; q < queries; q++)
        statistics[q * pitch + 1] = lane_sum(sums[q]);
}

/* Replaces scores by unnormalized weights, and puts the highest score and the weights' sum in each
   state. */
NOINLINE void softmax_span(int queries, float *states, float *scores, const Slot *slot,
                           Range range) {
#define SOFTMAX(n) softmax(n, scores, range, states + padded(slot->value_size), state_floats(slot))
    WITH_CONSTANT(queries, FLOAT_TOKENS, SOFTMAX)
}
