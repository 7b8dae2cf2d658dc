/* Scores and weighted sums over keys and values that are integers. Queries and weights are rounded
   to 16 bits, whose products take half the instructions of floats. No sum can overflow: the norms
   of a query and a key bound their product, and a span's weights sum to WEIGHTS_SUM. */
#pragma once

enum { WEIGHTS_SUM = 32767 };

/* A register tile's queries become integers, as [run][query][value], and then scales, as
   [block][query]. They take the place of FLOAT_TOKENS queries of `size` floats. */
INLINE size_t query_run(size_t first) {
    return 2 * first * FLOAT_TOKENS;
}

INLINE size_t query_scale(size_t size, size_t block, int query) {
    return (size / 2 + block) * FLOAT_TOKENS + query;
}

INLINE void round_query(CacheType type, float *tile, int query, const float *x, size_t size) {
    /* A block of Q8_0 or Q4_0 can have a norm of 32,768 times the root of 32. */
    const float norm = type == CACHE_I16 ? HEAD_NORM : 11500;
    const size_t block = scaled_block(type, size);
    for (size_t b = 0, first = 0; first < size; b++) {
        const float scale = l2_norm(x + first, block) / norm;
        for (size_t end = first + block; first < end; first += RUN)
            round_scaled((uint8_t *)tile + query_run(first) + 2 * RUN * query, x + first, scale);
        tile[query_scale(size, b, query)] = scale * pair_unit(type);
    }
}

/* Adds the products of a run of each query's integers, `x`, with a run of some keys or with a page
   of some columns of values. `across` is the bytes between vectors of keys, or the first column.
   Meanwhile it prefetches as many bytes as it reads, from the address `ahead` on. */
INLINE void accumulate_pairs(CacheType type, bool is_key, Ints *sums, int queries, int vectors,
                             const uint8_t *x, size_t x_bytes, const uint8_t *run, size_t across,
                             uintptr_t ahead) {
    const int pair_bytes = vectors * LANES * cache_bits(type) / 4;
    const uint8_t *runs[PADDING / LANES];
    UNROLL
    for (int v = 0; v < vectors; v++) {
        runs[v] = is_key ? run + v * across : run;
        OPAQUE(runs[v]);
    }
    OPAQUE(x);
    OPAQUE(ahead);
    UNROLL
    for (int pair = 0; pair < RUN / 2; pair++) {
        UNROLL
        for (int byte = ROUND_UP(pair * pair_bytes, CACHE_LINE); byte < (pair + 1) * pair_bytes;
             byte += CACHE_LINE)
            PREFETCH_TO_L2(ahead + byte);
        Ints cached[PADDING / LANES];
        UNROLL
        for (int v = 0; v < vectors; v++)
            cached[v] =
                is_key ? load_pairs(type, runs[v], key_place(type, 0, 2 * pair))
                       : load_pairs(type, runs[0], value_place(type, 2 * pair, across + v * LANES));
        UNROLL
        for (int i = 0; i < queries * vectors; i++)
            sums[i] =
                dot_shorts(sums[i], cached[i % vectors], x + i / vectors * x_bytes + 4 * pair);
    }
}

INLINE void score_integers(CacheType type, int queries, float *scores, const float *q,
                           const Slot *slot, const SpanHead *keys, Range range) {
    const int vectors = tile_vectors(queries), width = vectors * LANES;
    const size_t size = padded(slot->head_size), block = scaled_block(type, size);
    for (int key = range.first / width * width; key < range.end; key += width) {
        const size_t page = (size_t)key / PAGE_TOKENS, position = (size_t)key % PAGE_TOKENS;
        const uint8_t *head = keys->pages[page];
        uintptr_t ahead = (uintptr_t)keys->ahead[page] + key_run(type, size, position, 0);
        for (size_t b = 0, first = 0; first < size; b++) {
            Ints sums[FLOAT_SUMS];
            clear_sums(sums, queries * vectors);
            PREFETCH_TO_L2((uintptr_t)keys->ahead[page] + scales_at(type, size, b));
            for (size_t end = first + block; first < end; first += RUN) {
                accumulate_pairs(type, true, sums, queries, vectors,
                                 (const uint8_t *)q + query_run(first), 2 * RUN,
                                 head + key_run(type, size, position, first),
                                 key_run(type, size, LANES, 0), ahead);
                ahead += key_run(type, RUN, width, 0);
            }
            UNROLL
            for (int i = 0; i < queries * vectors; i++) {
                const int query = i / vectors, lane = i % vectors * LANES;
                Floats scale =
                    multiply(load_scales(type, head + scales_at(type, size, b), position + lane),
                             splat(q[query_scale(size, b, query)]));
                float *to = scores + query * SCORE_PITCH + key + lane;
                store(to, multiply_add(to_floats(sums[i]), scale, b ? load(to) : splat(0)));
            }
        }
    }
}

/* A span's weights for one block of columns, with the values' scales multiplied in. */
typedef struct {
    _Alignas(CACHE_LINE) uint8_t integers[FLOAT_TOKENS][2 * SPAN];
    float scales[FLOAT_TOKENS];
} RoundedWeights;

INLINE Range whole_pages(Range range) {
    return (Range){range.first / PAGE_TOKENS * PAGE_TOKENS, ROUND_UP(range.end, PAGE_TOKENS)};
}

INLINE void round_weights(CacheType type, int queries, RoundedWeights *rounded,
                          const float *weights, const SpanHead *values, size_t at, Range range) {
    const Range pages = whole_pages(range);
    _Alignas(CACHE_LINE) float scales[SPAN];
    for (int i = pages.first; i < pages.end; i += LANES)
        store(scales + i, load_scales(type, values->pages[i / PAGE_TOKENS] + at, i % PAGE_TOKENS));
    /* A scale outside the range may be a stale NaN, which a weight of 0 would not cancel. */
    for (int i = pages.first; i < range.first; i++)
        scales[i] = 0;
    for (int i = range.end; i < pages.end; i++)
        scales[i] = 0;
    Floats factors[FLOAT_TOKENS];
    load_tile(factors, queries, 1, NULL, 0);
    for (int i = pages.first; i < pages.end; i += LANES) {
        UNROLL
        for (int q = 0; q < queries; q++)
            factors[q] = multiply_add(load(weights + q * SCORE_PITCH + i),
                                      magnitude(load(scales + i)), factors[q]);
    }
    UNROLL
    for (int q = 0; q < queries; q++) {
        const float sum = lane_sum(factors[q]);
        factors[q] = splat(sum > 1e-30f ? WEIGHTS_SUM / sum : 0);
        rounded->scales[q] = sum * (pair_unit(type) / WEIGHTS_SUM);
    }
    for (int i = pages.first; i < pages.end; i += 2 * LANES) {
        UNROLL
        for (int q = 0; q < queries; q++) {
            const float *row = weights + q * SCORE_PITCH + i;
            Floats low = multiply(load(row), load(scales + i));
            Floats high = multiply(load(row + LANES), load(scales + i + LANES));
            round_to_shorts(rounded->integers[q] + 2 * i, multiply(low, factors[q]),
                            multiply(high, factors[q]));
        }
    }
}

/* The weights have to be set for whole pages. */
INLINE void weigh_integers(CacheType type, int queries, float *states, const float *weights,
                           const Slot *slot, const SpanHead *values, Range range) {
    const int vectors = tile_vectors(queries);
    const size_t size = padded(slot->value_size), block = scaled_block(type, size);
    const Range pages = whole_pages(range);
    RoundedWeights rounded;
    for (size_t b = 0, column = 0; column < size; b++) {
        round_weights(type, queries, &rounded, weights, values, scales_at(type, size, b), range);
        for (size_t end = column + block; column < end; column += vectors * LANES) {
            const size_t in_run = vectors * LANES == RUN ? 0 : column % RUN;
            Ints sums[FLOAT_SUMS];
            clear_sums(sums, queries * vectors);
            for (size_t key = pages.first; key < (size_t)pages.end; key += PAGE_TOKENS) {
                const uintptr_t ahead = (uintptr_t)values->ahead[key / PAGE_TOKENS];
                PREFETCH_TO_L2(ahead + scales_at(type, size, b));
                accumulate_pairs(
                    type, false, sums, queries, vectors, rounded.integers[0] + 2 * key, 2 * SPAN,
                    values->pages[key / PAGE_TOKENS] + value_run(type, column - in_run), in_run,
                    ahead + value_run(type, column));
            }
            UNROLL
            for (int i = 0; i < queries * vectors; i++)
                store(states + i / vectors * state_floats(slot) + column + i % vectors * LANES,
                      multiply(to_floats(sums[i]), splat(rounded.scales[i / vectors])));
        }
    }
}
