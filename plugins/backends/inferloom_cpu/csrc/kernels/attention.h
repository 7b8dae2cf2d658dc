/* Attention with an online softmax, one span of keys at a time, so that no full matrix of scores
   ever exists. */
#pragma once

typedef struct {
    int token, head;
} Query;

INLINE void list_queries(const QueryTile *tile, Query *queries) {
    const int heads_per_kv = tile->scoring->heads / tile->slot->kv_heads;
    int token = tile->first / heads_per_kv, in_group = tile->first % heads_per_kv;
    for (int i = 0; i < tile->count; i++) {
        queries[i] = (Query){token, tile->kv_head * heads_per_kv + in_group};
        in_group = in_group + 1 == heads_per_kv ? 0 : in_group + 1;
        token += in_group == 0;
    }
}

/* The keys that any of `count` queries sees, counted from the span's first and cut to the span. */
INLINE Range visible_keys(const QueryTile *tile, const Query *queries, int count, int span) {
    const Scoring *scoring = tile->scoring;
    int64_t last = tile->position + queries[count - 1].token, first = 0;
    int64_t end = scoring->is_causal ? last + 1 : tile->key_count;
    if (scoring->window) {
        first = (int64_t)tile->position + queries[0].token - scoring->window + 1;
        end = MIN(end, last + scoring->window);
    }
    first = MIN(MAX(first - span * SPAN, 0), SPAN);
    return (Range){(int)first, (int)MIN(MAX(end - span * SPAN, first), SPAN)};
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
    Floats factor = exponential(splat(lower[size] - higher[size]));
    for (int i = 0; i < size; i += LANES)
        store(state + i, multiply_add(load(lower + i), factor, load(higher + i)));
    state[size + 1] = lower[size + 1] * lane_max(factor) + higher[size + 1];
    state[size] = higher[size];
}

static void find_span(const QueryTile *tile, int span, Range range, SpanHead *keys,
                      SpanHead *values, float *latent) {
    const Slot *slot = tile->slot;
    const size_t offset = slot->offset + tile->kv_head * slot->head_bytes;
    const size_t next_head = tile->kv_head + 1 < slot->kv_heads ? slot->head_bytes : 0;
    keys->type = slot->key_type;
    values->type = slot->is_latent && is_integer(keys->type) ? CACHE_F32 : slot->value_type;
    for (int page = range.first / PAGE_TOKENS; page * PAGE_TOKENS < range.end; page++) {
        const uint8_t *key = keys->pages[page] = tile->pages[span * SPAN_PAGES + page] + offset;
        values->pages[page] =
            slot->is_latent
                ? latent_values(latent + page * PAGE_TOKENS * padded(slot->value_size), key, slot)
                : key + slot->key_bytes;
        /* The values come after the keys, then the next span or, at the end, the next head. */
        const int next = (span + 1) * SPAN_PAGES + page;
        keys->ahead[page] = values->pages[page];
        values->ahead[page] = next * PAGE_TOKENS < tile->key_count
                                  ? tile->pages[next] + offset
                                  : tile->pages[page] + offset + next_head;
    }
}

INLINE void scale_head(float *restrict to, const float *from, int size, float factor) {
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        store(to + i, multiply(load(from + i), splat(factor)));
    for (; i < size; i++)
        to[i] = from[i] * factor;
}

static void attend(const QueryTile *tile, int first_span, int end_span, float *states,
                   float *scratch) {
    const Slot *slot = tile->slot;
    const size_t size = padded(slot->head_size), value_size = padded(slot->value_size);
    const size_t pitch = state_floats(slot);
    float *scores = scratch, *partial = scores + FLOAT_TOKENS * SCORE_PITCH;
    float *scaled = partial + FLOAT_TOKENS * pitch;
    float *spare = scaled + ROUND_UP(tile->count, FLOAT_TOKENS) * size;
    Query queries[TILE_QUERIES];
    list_queries(tile, queries);
    /* The queries and results are a row apart, a stride that hardware prefetchers miss. */
    for (int i = 0; i < tile->count; i++) {
        prefetch_floats(tile->input + queries[i].token * tile->input_floats,
                        queries[i].head * slot->head_size, slot->head_size);
        prefetch_floats(tile->output + queries[i].token * tile->output_floats,
                        queries[i].head * slot->value_size, slot->value_size);
    }
    for (int i = 0; i < tile->count; i++) {
        const float *row = tile->input + queries[i].token * tile->input_floats;
        float *query = is_integer(slot->key_type) ? spare : scaled + i * size;
        scale_head(query, row + queries[i].head * slot->head_size, slot->head_size,
                   tile->scoring->scale);
        if (is_integer(slot->key_type)) {
            memset(query + slot->head_size, 0, (size - slot->head_size) * sizeof(float));
            round_query(slot->key_type, scaled + (i - i % FLOAT_TOKENS) * size, i % FLOAT_TOKENS,
                        query, size);
        }
        states[i * pitch + value_size + 1] = 0;
    }
    for (int span = first_span; span < end_span; span++) {
        SpanHead keys, values;
        Range needed = visible_keys(tile, queries, tile->count, span);
        if (needed.first == needed.end)
            continue;
        find_span(tile, span, needed, &keys, &values, spare);
        for (int first = 0; first < tile->count; first += FLOAT_TOKENS) {
            int count = MIN(FLOAT_TOKENS, tile->count - first);
            Range all = visible_keys(tile, queries + first, count, span);
            if (all.first == all.end)
                continue;
            const Range masked = is_integer(values.type) ? whole_pages(all) : all;
            SPAN_PRODUCTS[keys.type].score(
                count, &(SpanProduct){scores, scaled + first * size, slot, &keys, all});
            for (int i = 0; i < count; i++) {
                const Query *query = &queries[first + i];
                Range seen = visible_keys(tile, query, 1, span);
                int distance = span * SPAN - (tile->position + query->token);
                adjust_scores(scores + i * SCORE_PITCH, tile->scoring, query->head, distance, seen);
                mask_scores(scores + i * SCORE_PITCH, seen, masked);
            }
            float *results = span == first_span ? states + first * pitch : partial;
            softmax_span(count, results, scores, slot, masked);
            SPAN_PRODUCTS[values.type].weigh(count,
                                             &(SpanProduct){results, scores, slot, &values, all});
            for (int i = 0; results == partial && i < count; i++)
                merge_state(states + (first + i) * pitch, partial + i * pitch, (int)value_size);
        }
    }
}

static void finish_attention(const QueryTile *tile, float *states, int parts, size_t pitch) {
    const Slot *slot = tile->slot;
    const int size = (int)padded(slot->value_size);
    Query queries[TILE_QUERIES];
    list_queries(tile, queries);
    for (int i = 0; i < tile->count; i++) {
        float *state = states + i * state_floats(slot);
        for (int part = 1; part < parts; part++)
            merge_state(state, state + part * pitch, size);
        float *row = tile->output + queries[i].token * tile->output_floats;
        const float highest = state[size];
        float sum = state[size + 1];
        /* The sink joins after all spans are merged, so how they were divided cannot affect it. If
           it overflows, the output is rightly 0. */
        if (tile->scoring->sinks && sum != 0)
            sum += expf(tile->scoring->sinks[queries[i].head] - highest);
        scale_head(row + queries[i].head * slot->value_size, state, slot->value_size,
                   sum == 0 ? NAN : 1 / sum);
    }
}
