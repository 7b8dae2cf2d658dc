/* Writes keys and values into pages, and expands those that were quantized. */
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

INLINE void store_head(const Slot *slot, bool is_key, uint8_t *head, int in_page, const float *x) {
    const size_t size = slot->padded_size;
    uint16_t *scales = (uint16_t *)(head + size * PAGE_TOKENS);
    for (int first = 0; first < slot->head_size; first += RUN) {
        const float *run = x + first;
        float padded[RUN];
        if (slot->head_size - first < RUN) {
            memset(padded, 0, sizeof padded);
            run = memcpy(padded, run, (slot->head_size - first) * sizeof(float));
        }
        if (is_key)
            store_run(slot->key_type, head,
                      (in_page / LANES * size + first) * LANES + in_page % LANES, LANES, run,
                      scales + first / RUN * PAGE_TOKENS + in_page);
        else
            store_run(slot->value_type, head, in_page * size + first, 1, run,
                      scales + (in_page * size + first) / RUN);
    }
}

static void store_token(const Slot *slot, uint8_t *page, int in_page, const float *keys,
                        const float *values) {
    for (int h = 0; h < slot->kv_heads; h++) {
        uint8_t *head = page + slot->offset + h * slot->head_bytes;
        store_head(slot, true, head, in_page, keys + h * slot->head_size);
        store_head(slot, false, head + slot->key_bytes, in_page, values + h * slot->head_size);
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
