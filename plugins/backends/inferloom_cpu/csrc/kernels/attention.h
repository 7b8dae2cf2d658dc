/* Attention over one span of keys at a time, so that no full matrix of scores ever exists. */
#pragma once

enum { SPAN_PAGES = SPAN / PAGE_TOKENS };

typedef struct {
    int first, end;
} Range;

/* One head's keys or values in the pages of a span, and after them what will be read next. */
typedef struct {
    Type type;
    const uint8_t *pages[SPAN_PAGES + 1];
} SpanHead;

typedef struct {
    int token, head;
} Query;

INLINE Query query_at(const QueryTile *tile, int index) {
    int sharing = tile->scoring->heads / tile->slot->kv_heads, number = tile->first + index;
    return (Query){number / sharing, tile->kv_head * sharing + number % sharing};
}

/* The keys that a token sees, counted from the span's first and cut to the span. */
INLINE Range visible_keys(const QueryTile *tile, int token, int span) {
    const Scoring *scoring = tile->scoring;
    int64_t position = tile->position + token, first = 0;
    int64_t end = scoring->is_causal ? position + 1 : tile->key_count;
    if (scoring->window) {
        first = position - scoring->window + 1;
        end = MIN(end, position + scoring->window);
    }
    first = MIN(MAX(first - span * SPAN, 0), SPAN);
    return (Range){(int)first, (int)MIN(MAX(end - span * SPAN, first), SPAN)};
}

/* Few queries leave registers for a whole line of 32 columns. */
INLINE int tile_vectors(int queries) {
    return queries * (PADDING / LANES) <= FLOAT_SUMS ? PADDING / LANES : GROUP_VECTORS;
}

INLINE void score_keys(Type type, int queries, float *scores, const float *q, const Slot *slot,
                       const SpanHead *keys, Range range) {
    const int vectors = tile_vectors(queries), width = vectors * LANES;
    const int bytes = FORMATS[type].block_bytes;
    for (int key = range.first / width * width; key < range.end; key += width) {
        Floats sums[FLOAT_SUMS];
        int page = key / PAGE_TOKENS, skip = key % PAGE_TOKENS * bytes;
        load_tile(sums, queries, vectors, NULL, 0);
        accumulate(sums, queries, vectors, q, slot->padded_size, type, keys->pages[page] + skip,
                   PAGE_TOKENS * bytes, slot->head_size, (uintptr_t)keys->pages[page + 1] + skip);
        store_tile(sums, queries, vectors, scores + key, SPAN);
    }
}

INLINE void weigh_values(Type type, int queries, float *states, const float *weights,
                         const Slot *slot, const SpanHead *values, Range range) {
    const int vectors = tile_vectors(queries);
    const size_t bytes = FORMATS[type].block_bytes, size = slot->padded_size;
    for (size_t column = 0; column < size; column += vectors * LANES) {
        Floats sums[FLOAT_SUMS];
        load_tile(sums, queries, vectors, NULL, 0);
        for (int key = range.first, end; key < range.end; key = end) {
            int page = key / PAGE_TOKENS;
            size_t skip = (key % PAGE_TOKENS * size + column) * bytes;
            end = MIN(range.end, (page + 1) * PAGE_TOKENS);
            accumulate(sums, queries, vectors, weights + key, SPAN, type,
                       values->pages[page] + skip, size * bytes, end - key,
                       (uintptr_t)values->pages[page + 1] + skip);
        }
        store_tile(sums, queries, vectors, states + column, state_floats(slot));
    }
}

NOINLINE void score_span(int queries, float *scores, const float *q, const Slot *slot,
                         const SpanHead *keys, Range range){
#define SCORE(n)                                                                                   \
    (keys->type == F16 ? score_keys(F16, n, scores, q, slot, keys, range)                          \
                       : score_keys(F32, n, scores, q, slot, keys, range))
    WITH_CONSTANT(queries, FLOAT_TOKENS, SCORE)}

NOINLINE void weigh_span(int queries, float *states, const float *weights, const Slot *slot,
                         const SpanHead *values, Range range){
#define WEIGH(n)                                                                                   \
    (values->type == F16 ? weigh_values(F16, n, states, weights, slot, values, range)              \
                         : weigh_values(F32, n, states, weights, slot, values, range))
    WITH_CONSTANT(queries, FLOAT_TOKENS, WEIGH)}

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

/* Turns the scores in `seen` into weights and the rest of `all` into zeros. `statistics` gets
   the highest score and the weights' sum. */
INLINE void soften(float *scores, Range seen, Range all, float *statistics) {
    enum { STEP = 2 * LANES };
    int first = all.first / STEP * STEP, end = ROUND_UP(all.end, STEP);
    for (int i = first; i < seen.first; i++)
        scores[i] = -INFINITY;
    for (int i = seen.end; i < end; i++)
        scores[i] = -INFINITY;
    Floats even = splat(-FLT_MAX), odd = even, sums = splat(0);
    for (int i = first; i < end; i += STEP) {
        even = larger(even, load(scores + i));
        odd = larger(odd, load(scores + i + LANES));
    }
    float highest = lane_max(larger(even, odd));
    for (int i = first; i < end; i += LANES) {
        Floats weights = exponential(subtract(load(scores + i), splat(highest)));
        store(scores + i, weights);
        sums = add(sums, weights);
    }
    statistics[0] = highest;
    statistics[1] = lane_sum(sums);
}

/* A state whose weights sum to 0 has seen no key, and the rest of it means nothing. */
INLINE void merge_state(float *state, const float *next, int size) {
    if (next[size + 1] == 0)
        return;
    if (state[size + 1] == 0) {
        memcpy(state, next, (size + 2) * sizeof(float));
        return;
    }
    const float *higher = next[size] > state[size] ? next : state;
    const float *lower = higher == next ? state : next;
    float factor = expf(lower[size] - higher[size]);
    for (int i = 0; i < size; i += LANES)
        store(state + i, multiply_add(load(lower + i), splat(factor), load(higher + i)));
    state[size + 1] = lower[size + 1] * factor + higher[size + 1];
    state[size] = higher[size];
}

static void find_span(const QueryTile *tile, int span, Range range, SpanHead *keys,
                      SpanHead *values, float *expanded) {
    const Slot *slot = tile->slot;
    const size_t offset = slot->offset + tile->kv_head * slot->head_bytes;
    const int size = slot->padded_size;
    const int first = range.first / PAGE_TOKENS, end = DIVIDE_UP(range.end, PAGE_TOKENS);
    keys->type = slot->key_type == F16 ? F16 : F32;
    values->type = slot->value_type == F16 ? F16 : F32;
    for (int page = first; page < end; page++) {
        const uint8_t *key = tile->pages[span * SPAN_PAGES + page] + offset;
        const uint8_t *value = key + slot->key_bytes;
        float *room = expanded + 2 * page * PAGE_TOKENS * size;
        keys->pages[page] = slot->key_type == Q8_0 ? expand_head(room, key, size, true) : key;
        values->pages[page] = slot->value_type == Q8_0
                                  ? expand_head(room + PAGE_TOKENS * size, value, size, false)
                                  : value;
    }
    int next = span * SPAN_PAGES + end;
    keys->pages[end] = values->pages[first];
    values->pages[end] =
        next * PAGE_TOKENS < tile->key_count ? tile->pages[next] + offset : values->pages[first];
}

INLINE Range keys_of_queries(const QueryTile *tile, int first, int count, int span) {
    return (Range){visible_keys(tile, query_at(tile, first).token, span).first,
                   visible_keys(tile, query_at(tile, first + count - 1).token, span).end};
}

static void attend(const QueryTile *tile, int first_span, int end_span, float *states,
                   float *scratch) {
    const Slot *slot = tile->slot;
    const int size = slot->padded_size;
    const size_t pitch = state_floats(slot);
    float *scores = scratch, *partial = scores + FLOAT_TOKENS * SPAN;
    float *scaled = partial + FLOAT_TOKENS * pitch, *expanded = scaled + tile->count * size;
    Query queries[TILE_QUERIES];
    for (int i = 0; i < tile->count; i++) {
        Query query = queries[i] = query_at(tile, i);
        const float *q = tile->input + query.token * tile->input_floats;
        for (int k = 0; k < slot->head_size; k++)
            scaled[i * size + k] = q[query.head * slot->head_size + k] * tile->scoring->scale;
        states[i * pitch + size + 1] = 0;
    }
    for (int span = first_span; span < end_span; span++) {
        SpanHead keys, values;
        Range needed = keys_of_queries(tile, 0, tile->count, span);
        if (needed.first >= needed.end)
            continue;
        find_span(tile, span, needed, &keys, &values, expanded);
        for (int first = 0; first < tile->count; first += FLOAT_TOKENS) {
            int count = MIN(FLOAT_TOKENS, tile->count - first);
            Range all = keys_of_queries(tile, first, count, span);
            if (all.first >= all.end)
                continue;
            score_span(count, scores, scaled + first * size, slot, &keys, all);
            for (int i = 0; i < count; i++) {
                Query query = queries[first + i];
                Range seen = visible_keys(tile, query.token, span);
                int distance = span * SPAN - (tile->position + query.token);
                adjust_scores(scores + i * SPAN, tile->scoring, query.head, distance, seen);
                soften(scores + i * SPAN, seen, all, partial + i * pitch + size);
            }
            weigh_span(count, partial, scores, slot, &values, all);
            for (int i = 0; i < count; i++)
                merge_state(states + (first + i) * pitch, partial + i * pitch, size);
        }
    }
}

static void conclude(const QueryTile *tile, float *states, int parts, size_t pitch) {
    const Slot *slot = tile->slot;
    for (int i = 0; i < tile->count; i++) {
        float *state = states + i * state_floats(slot);
        for (int part = 1; part < parts; part++)
            merge_state(state, state + part * pitch, slot->padded_size);
        Query query = query_at(tile, i);
        float *out =
            tile->output + query.token * tile->output_floats + query.head * slot->head_size;
        float sum = state[slot->padded_size + 1], factor = sum == 0 ? NAN : 1 / sum;
        for (int k = 0; k < slot->head_size; k++)
            out[k] = state[k] * factor;
    }
}
