/* The KV cache's pages. They are mapped a chunk at a time, when a batch first uses one. */
#include <stdlib.h>

#include "machine.h"

static size_t head_bytes(Type type, int padded_size) {
    const Format *format = &FORMATS[type];
    return (size_t)PAGE_TOKENS * padded_size / format->block_size * format->block_bytes;
}

Slot slot_layout(Type key_type, Type value_type, int kv_heads, int head_size, size_t offset) {
    int padded_size = ROUND_UP(head_size, PADDING);
    size_t key_bytes = head_bytes(key_type, padded_size);
    return (Slot){.key_type = key_type,
                  .value_type = value_type,
                  .kv_heads = kv_heads,
                  .head_size = head_size,
                  .padded_size = padded_size,
                  .offset = offset,
                  .key_bytes = key_bytes,
                  .head_bytes = key_bytes + head_bytes(value_type, padded_size)};
}

size_t slot_bytes(const Slot *slot) {
    return slot->kv_heads * slot->head_bytes;
}

uint8_t *cache_page(Cache *cache, int number) {
    int index = number / cache->chunk_pages;
    if (index >= cache->chunk_count) {
        Region *chunks = realloc(cache->chunks, (index + 1u) * sizeof(Region));
        if (!chunks)
            return NULL;
        cache->chunks = chunks;
        while (cache->chunk_count <= index)
            chunks[cache->chunk_count++] = (Region){0};
    }
    Region *chunk = &cache->chunks[index];
    if (!chunk->data && !region_reserve(chunk, cache->chunk_pages * cache->page_bytes))
        return NULL;
    return chunk->data + number % cache->chunk_pages * cache->page_bytes;
}

void cache_free(Cache *cache) {
    for (int i = 0; i < cache->chunk_count; i++)
        region_free(&cache->chunks[i]);
    free(cache->chunks);
    free(cache->slots);
}
