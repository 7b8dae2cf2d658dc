/* Writes keys and values into pages, and expands those that are quantized or latent. */
#pragma once

/* Stores a run of a head with `stride` elements between its values. `index` counts elements. */
INLINE void store_run(Type type, uint8_t *head, size_t index, int stride, const float *run,
                      uint16_t *scale) {
    if (type == F32) {
        for (int i = 0; i < RUN; i++)
            ((float *)head)[index + i * stride] = run[i];
    } else if (type == F16) {
        uint16_t halves[RUN];
        for (int i = 0; i < RUN; i += LANES)
            store_f16(halves + i, load(run + i));
        for (int i = 0; i < RUN; i++)
            ((uint16_t *)head)[index + i * stride] = halves[i];
    } else {
        int8_t bytes[RUN];
        *scale = float_to_half(quantize_run(bytes, run, false));
        for (int i = 0; i < RUN; i++)
            ((int8_t *)head)[index + i * stride] = bytes[i];
    }
}

/* Where a run of a position's values starts among those of its head, in elements. */
INLINE size_t value_index(size_t in_page, size_t column) {
    return (column / RUN * PAGE_TOKENS + in_page) * RUN + column % RUN;
}

INLINE void store_head(const Slot *slot, bool is_key, uint8_t *head, int in_page, const float *x) {
    const int count = is_key ? slot->head_size : slot->value_size;
    const size_t size = padded(count);
    uint16_t *scales = (uint16_t *)(head + size * PAGE_TOKENS);
    for (int first = 0; first < count; first += RUN) {
        const float *run = x + first;
        float whole_run[RUN];
        if (count - first < RUN) {
            memset(whole_run, 0, sizeof whole_run);
            run = memcpy(whole_run, run, (count - first) * sizeof(float));
        }
        uint16_t *scale = scales + first / RUN * PAGE_TOKENS + in_page;
        if (is_key)
            store_run(slot->key_type, head,
                      (in_page / LANES * size + first) * LANES + in_page % LANES, LANES, run,
                      scale);
        else
            store_run(slot->value_type, head, value_index(in_page, first), 1, run, scale);
    }
}

static void store_token(const Slot *slot, uint8_t *page, int in_page, const float *keys,
                        const float *values) {
    for (int h = 0; h < slot->kv_heads; h++) {
        uint8_t *head = page + slot->offset + h * slot->head_bytes;
        store_head(slot, true, head, in_page, keys + h * slot->head_size);
        if (!slot->is_latent)
            store_head(slot, false, head + slot->key_bytes, in_page, values + h * slot->value_size);
    }
}

/* These two turn one head's Q8_0 integers and scales in a page into the layout of F32. */
static const uint8_t *expand_keys(float *restrict to, const uint8_t *head, int size) {
    const uint8_t *scales = head + size * PAGE_TOKENS;
    for (int i = 0; i < size * PAGE_TOKENS; i++)
        to[i] = ((const int8_t *)head)[i];
    float *line = to;
    for (int v = 0; v < PAGE_TOKENS / LANES; v++) {
        for (int first = 0; first < size; first += RUN) {
            Floats scale = load_as(F16, scales + 2 * (first / RUN * PAGE_TOKENS), v);
            for (int i = 0; i < RUN; i++, line += LANES)
                store(line, multiply(load(line), scale));
        }
    }
    return (const uint8_t *)to;
}

static const uint8_t *expand_values(float *restrict to, const uint8_t *head, int size) {
    for (int first = 0; first < size * PAGE_TOKENS; first += LANES * RUN) {
        float scales[LANES];
        store(scales, load_f16(head + size * PAGE_TOKENS + 2 * (first / RUN)));
        for (int run = 0; run < LANES; run++)
            for (int i = first + run * RUN; i < first + (run + 1) * RUN; i++)
                to[i] = ((const int8_t *)head)[i] * scales[run];
    }
    return (const uint8_t *)to;
}

INLINE void transpose(Floats square[LANES]) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2) {
        Floats zipped[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            zipped[i] = zip(square[i / 2], square[(LANES + i) / 2], i % 2);
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = zipped[i];
    }
}

INLINE void transpose_keys(Type type, uint8_t *to, const uint8_t *keys, const Slot *slot) {
    const size_t bytes = FORMATS[type].block_bytes, size = padded(slot->head_size);
    for (size_t position = 0; position < PAGE_TOKENS; position += LANES) {
        for (size_t column = 0; column < padded(slot->value_size); column += LANES) {
            Floats square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = load_as(type, keys + (position * size + column * LANES) * bytes, i);
            transpose(square);
            uint8_t *values = to + value_index(position, column) * bytes;
            UNROLL
            for (int i = 0; i < LANES; i++, values += RUN * bytes) {
                if (type == F16)
                    store_f16(values, square[i]);
                else
                    store((float *)values, square[i]);
            }
        }
    }
}

/* Copies the start of one head's F16 or F32 keys in a page into the layout of values. */
static const uint8_t *latent_values(Type type, void *to, const uint8_t *keys, const Slot *slot) {
    if (type == F16)
        transpose_keys(F16, to, keys, slot);
    else
        transpose_keys(F32, to, keys, slot);
    return to;
}
