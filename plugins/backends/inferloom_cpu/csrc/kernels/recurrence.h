/* The scan and the causal convolution. Both go token by token, with the same operations wherever a
   step begins, so their results do not depend on the chunks of a prompt. */
#pragma once

enum { STRIP_VECTORS = STRIP / LANES };

INLINE float *row_at(Rows rows, int token) {
    return rows.first + token * rows.pitch;
}

/* A token's inputs lie a row apart from the last one's, a stride that hardware prefetchers miss. */
INLINE void prefetch_token(const Strip *strip, int token) {
    prefetch_floats(row_at(strip->queries, token), 0, strip->key_size);
    prefetch_floats(row_at(strip->keys, token), 0, strip->key_size);
    prefetch_floats(row_at(strip->values, token), 0, STRIP);
    prefetch_floats(row_at(strip->output, token), 0, STRIP);
    PREFETCH(row_at(strip->log_decays, token));
    PREFETCH(row_at(strip->rates, token));
}

/* key @ state */
INLINE void recall(Floats *recalled, const float *key, const float *state, int key_size) {
    for (int i = 0; i < key_size; i++, state += STRIP) {
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++)
            recalled[v] = multiply_add(splat(key[i]), load(state + v * LANES), recalled[v]);
    }
}

/* One pass over the state decays it, adds to it and reads it out. For the delta rule, it also
   recalls the next token's key. The last pass prefetches the next strip. */
INLINE void scan_token(const Strip *strip, int token, bool is_delta, bool is_last,
                       Floats *recalled) {
    const float *query = row_at(strip->queries, token), *key = row_at(strip->keys, token);
    const float *next_key = is_last ? key : row_at(strip->keys, token + 1);
    const float *values = row_at(strip->values, token), *from = token ? strip->to : strip->from;
    float *to = strip->to, *output = row_at(strip->output, token), narrow[STRIP];
    const int key_size = strip->key_size, columns = strip->columns;
    if (columns < STRIP)
        values = memcpy(memset(narrow, 0, sizeof narrow), values, columns * sizeof(float));
    const Floats decay = splat(expf(*row_at(strip->log_decays, token)));
    Floats written[STRIP_VECTORS], read[STRIP_VECTORS];
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) {
        written[v] = load(values + v * LANES);
        if (is_delta)
            written[v] = subtract(written[v], multiply(decay, recalled[v]));
        written[v] = multiply(written[v], splat(*row_at(strip->rates, token)));
        recalled[v] = read[v] = splat(0);
    }
    for (int i = 0; i < key_size; i++, from += STRIP, to += STRIP) {
        const Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
        if (is_last)
            prefetch_floats(strip->from, (size_t)(key_size + i) * STRIP, STRIP);
        UNROLL
        for (int v = 0; v < STRIP_VECTORS; v++) {
            Floats state = multiply_add(load(from + v * LANES), decay, multiply(k, written[v]));
            store(to + v * LANES, state);
            read[v] = multiply_add(q, state, read[v]);
            if (is_delta && !is_last)
                recalled[v] = multiply_add(next, state, recalled[v]);
        }
    }
    store_tile(read, 1, STRIP_VECTORS, columns < STRIP ? narrow : output, 0);
    if (columns < STRIP)
        memcpy(output, narrow, columns * sizeof(float));
}

INLINE void scan_tokens(const Strip *strip, bool is_delta) {
    Floats recalled[STRIP_VECTORS];
    load_tile(recalled, 1, STRIP_VECTORS, NULL, 0);
    if (is_delta)
        recall(recalled, strip->keys.first, strip->from, strip->key_size);
    for (int token = 0; token + 1 < strip->tokens; token++) {
        if (token + 2 < strip->tokens)
            prefetch_token(strip, token + 2);
        scan_token(strip, token, is_delta, false, recalled);
    }
    scan_token(strip, strip->tokens - 1, is_delta, true, recalled);
}

static void scan_strip(const Strip *strip) {
    if (strip->is_delta)
        scan_tokens(strip, true);
    else
        scan_tokens(strip, false);
}

INLINE void convolve_taps(float *out, const float *initial, const float *const *from,
                          const float *weights, int count, size_t width) {
    const float *rows[TAPS_AT_ONCE];
    memcpy(rows, from, count * sizeof *rows);
    for (size_t i = 0; i < width; i += LANES) {
        Floats sum = initial ? load(initial + i) : splat(0);
        UNROLL
        for (int tap = 0; tap < count; tap++)
            sum = multiply_add(load(rows[tap] + i), load(weights + tap * width + i), sum);
        store(out + i, sum);
    }
}

static void convolve(float *out, const float *initial, const float *const *rows,
                     const float *weights, int count, int width) {
#define CONVOLVE(n) convolve_taps(out, initial, rows, weights, n, width)
    WITH_CONSTANT(count, TAPS_AT_ONCE, CONVOLVE)
}
