#include "storage.h"

#include <stdlib.h>

enum { MIN_BUCKETS = 64, MIN_CAPACITY = 64 };

_Noreturn void fail(Budget *budget, Failure failure) {
    budget->failure = failure;
    longjmp(budget->escape, 1);
}

void *grow(Budget *budget, void *items, int32_t *capacity, int64_t needed, size_t item_size) {
    int64_t wanted = max_int(*capacity, MIN_CAPACITY);
    while (wanted < needed)
        wanted *= 2;
    int64_t added = (wanted - *capacity) * (int64_t)item_size;
    if (wanted > INT32_MAX || budget->bytes + added > budget->max_bytes)
        fail(budget, TOO_MUCH_MEMORY);
    void *moved = realloc(items, (size_t)wanted * item_size);
    if (!moved)
        fail(budget, TOO_MUCH_MEMORY);
    budget->bytes += added;
    *capacity = (int32_t)wanted;
    return moved;
}

static uint32_t hash_key(const int32_t *key, int32_t length) {
    uint64_t hash = (uint64_t)length;
    for (int32_t i = 0; i < length; i++)
        hash = ((hash << 23 | hash >> 41) ^ (uint32_t)key[i]) * 0x9E3779B97F4A7C15u;
    return (uint32_t)(hash >> 32);
}

static bool is_key(const Interner *interner, int32_t id, const int32_t *key, int32_t length) {
    if (key_length(interner, id) != length)
        return false;
    const int32_t *stored = key_of(interner, id);
    for (int32_t i = 0; i < length; i++)
        if (stored[i] != key[i])
            return false;
    return true;
}

/* The bucket that holds the key, or the free one where it belongs. */
static Bucket *probe(const Interner *interner, const int32_t *key, int32_t length, uint32_t hash) {
    uint32_t last = (uint32_t)interner->buckets.count - 1;
    for (uint32_t i = hash & last;; i = (i + 1) & last) {
        Bucket *bucket = &interner->buckets.at[i];
        if (!bucket->number ||
            (bucket->hash == hash && is_key(interner, bucket->number - 1, key, length)))
            return bucket;
    }
}

static void rehash(Budget *budget, Interner *interner) {
    int32_t count = max_int(4 * interner->buckets.count, MIN_BUCKETS);
    RESERVE(budget, interner->buckets, count - interner->buckets.count);
    interner->buckets.count = count;
    memset(interner->buckets.at, 0, (size_t)count * sizeof(Bucket));
    for (int32_t id = 0; id < key_count(interner); id++) {
        const int32_t *key = key_of(interner, id);
        int32_t length = key_length(interner, id);
        uint32_t hash = hash_key(key, length);
        *probe(interner, key, length, hash) = (Bucket){hash, id + 1};
    }
}

int32_t find_key(const Interner *interner, const void *key, int32_t length) {
    if (!interner->buckets.count)
        return -1;
    return probe(interner, key, length, hash_key(key, length))->number - 1;
}

int32_t intern(Budget *budget, Interner *interner, const void *key, int32_t length) {
    if (2 * key_count(interner) >= interner->buckets.count)
        rehash(budget, interner);
    uint32_t hash = hash_key(key, length);
    Bucket *bucket = probe(interner, key, length, hash);
    if (!bucket->number) {
        RESERVE(budget, interner->words, length + 1);
        PUSH(budget, interner->ends, interner->words.count + length);
        for (int32_t i = 0; i < length; i++)
            interner->words.at[interner->words.count++] = ((const int32_t *)key)[i];
        *bucket = (Bucket){hash, key_count(interner)};
    }
    return bucket->number - 1;
}

void clear_interner(Interner *interner) {
    interner->buckets.count = interner->words.count = interner->ends.count = 0;
}

void free_interner(Interner *interner) {
    free(interner->buckets.at);
    free(interner->words.at);
    free(interner->ends.at);
}

int count_bytes(const ByteSet *set) {
    int count = 0;
    for (int i = 0; i < 4; i++) {
        uint64_t pairs = set->bits[i] - (set->bits[i] >> 1 & 0x5555555555555555u);
        uint64_t nibbles = (pairs & 0x3333333333333333u) + (pairs >> 2 & 0x3333333333333333u);
        uint64_t octets = (nibbles + (nibbles >> 4)) & 0x0F0F0F0F0F0F0F0Fu;
        count += (int)(octets * 0x0101010101010101u >> 56);
    }
    return count;
}
