/* Writes keys and values into pages, and makes the values of latent attention from its keys. */
#pragma once

/* The type of the elements of a cache of floats. */
INLINE Type float_type(CacheType type) {
    return type == CACHE_F16 ? F16 : F32;
}

/* Stores a run of a head with `stride` elements between its values. `index` counts elements. */
INLINE void store_run(Type type, uint8_t *head, size_t index, int stride, const float *run) {
    if (type == F32) {
        for (int i = 0; i < RUN; i++)
            ((float *)head)[index + i * stride] = run[i];
    } else {
        uint16_t halves[RUN];
        for (int i = 0; i < RUN; i += LANES)
            store_f16(halves + i, load(run + i));
        for (int i = 0; i < RUN; i++)
            ((uint16_t *)head)[index + i * stride] = halves[i];
    }
}

/* Where a run of a position's values starts among those of its head, in elements. */
INLINE size_t value_index(size_t in_page, size_t column) {
    return (column / RUN * PAGE_TOKENS + in_page) * RUN + column % RUN;
}

INLINE void store_floats(Type type, bool is_key, uint8_t *head, size_t in_page, const float *x,
                         int count) {
    for (int first = 0; first < count; first += RUN) {
        float copy[RUN];
        const float *run = whole_run(copy, x, first, count);
        if (is_key)
            store_run(type, head,
                      (in_page / LANES * padded(count) + first) * LANES + in_page % LANES, LANES,
                      run);
        else
            store_run(type, head, value_index(in_page, first), 1, run);
    }
}

INLINE void store_head(CacheType type, bool is_key, uint8_t *head, int in_page, const float *x,
                       int count) {
    if (type == CACHE_I16)
        store_integers(CACHE_I16, is_key, head, in_page, x, count);
    else if (type == CACHE_Q8_0)
        store_integers(CACHE_Q8_0, is_key, head, in_page, x, count);
    else if (type == CACHE_Q4_0)
        store_integers(CACHE_Q4_0, is_key, head, in_page, x, count);
    else
        store_floats(float_type(type), is_key, head, in_page, x, count);
}

static void store_token(const Slot *slot, uint8_t *page, int in_page, const float *keys,
                        const float *values) {
    for (int h = 0; h < slot->kv_heads; h++) {
        uint8_t *head = page + slot->offset + h * slot->head_bytes;
        store_head(slot->key_type, true, head, in_page, keys + h * slot->head_size,
                   slot->head_size);
        if (!slot->is_latent)
            store_head(slot->value_type, false, head + slot->key_bytes, in_page,
                       values + h * slot->value_size, slot->value_size);
    }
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

INLINE void transpose_keys(CacheType type, uint8_t *to, const uint8_t *keys, const Slot *slot) {
    const Type floats = float_type(type);
    const size_t bytes = FORMATS[floats].block_bytes, size = padded(slot->head_size);
    for (size_t position = 0; position < PAGE_TOKENS; position += LANES) {
        for (size_t column = 0; column < padded(slot->value_size); column += LANES) {
            Floats square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] =
                    is_integer(type)
                        ? load_integer_keys(type, keys, size, position, column + i)
                        : load_as(floats, keys + (position * size + column * LANES) * bytes, i);
            transpose(square);
            uint8_t *values = to + value_index(position, column) * bytes;
            UNROLL
            for (int i = 0; i < LANES; i++, values += RUN * bytes) {
                if (floats == F16)
                    store_f16(values, square[i]);
                else
                    store((float *)values, square[i]);
            }
        }
    }
}

/* Copies the start of one head's keys in a page into the layout of values: as F16 if they are
   that, and otherwise as F32. */
static const uint8_t *latent_values(void *to, const uint8_t *keys, const Slot *slot) {
    switch (slot->key_type) {
#define TRANSPOSE(type)                                                                            \
    case type:                                                                                     \
        transpose_keys(type, to, keys, slot);                                                      \
        break;
        EACH_CACHE_TYPE(TRANSPOSE)
    default:
        break;
    }
    return to;
}
