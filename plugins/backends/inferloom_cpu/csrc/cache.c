/* The cache's pages. They are mapped a chunk at a time, and take memory once they are written. */
#include <stdlib.h>

#include "machine.h"

enum { CHUNK_BYTES = 64 << 20, MOST_CHUNK_PAGES = 1024 };

static size_t head_bytes(CacheType type, int size) {
    const size_t values = padded(size);
    const size_t scales = size && is_integer(type) ? values / scaled_block(type, values) : 0;
    return PAGE_TOKENS * (values * cache_bits(type) / 8 + 2 * scales);
}

Slot slot_layout(CacheType key_type, CacheType value_type, int kv_heads, int head_size,
                 int value_size) {
    size_t key_bytes = head_bytes(key_type, head_size);
    return (Slot){.key_type = key_type,
                  .value_type = value_size ? value_type : key_type,
                  .kv_heads = kv_heads,
                  .head_size = head_size,
                  .value_size = value_size,
                  .is_latent = !value_size,
                  .key_bytes = key_bytes,
                  .head_bytes = key_bytes + head_bytes(value_type, value_size)};
}

size_t slot_bytes(const Slot *slot) {
    return slot->kv_heads * slot->head_bytes;
}

static size_t chunk_pages(const Pool *pool) {
    return DIVIDE_UP(CHUNK_BYTES, MAX(pool->page_bytes, CHUNK_BYTES / MOST_CHUNK_PAGES));
}

static void keep_chunks(Pool *pool, int count) {
    while (pool->chunk_count > count)
        region_free(&pool->chunks[--pool->chunk_count]);
}

bool pool_reserve(Pool *pool, int count) {
    if (count <= pool->page_count)
        return true;
    const int had = pool->chunk_count, needed = (int)DIVIDE_UP(count, chunk_pages(pool));
    Region *chunks = needed > had ? realloc(pool->chunks, needed * sizeof(Region)) : pool->chunks;
    if (!chunks)
        return false;
    pool->chunks = chunks;
    for (; pool->chunk_count < needed; pool->chunk_count++) {
        chunks[pool->chunk_count] = (Region){0};
        if (!region_reserve(&chunks[pool->chunk_count], chunk_pages(pool) * pool->page_bytes)) {
            keep_chunks(pool, had);
            return false;
        }
    }
    pool->page_count = count;
    return true;
}

uint8_t *pool_page(const Pool *pool, int number) {
    const size_t pages = chunk_pages(pool);
    return pool->chunks[number / pages].data + number % pages * pool->page_bytes;
}

void cache_free(Cache *cache) {
    for (Pool *pool = cache->pools; pool < cache->pools + PAGE_KIND_COUNT; pool++) {
        keep_chunks(pool, 0);
        free(pool->chunks);
    }
    free(cache->slots);
    free(cache->states);
}
