/* Growable arrays and interning, all charged to a budget of work and memory. */
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum { TOO_MUCH_WORK = 1, TOO_MUCH_MEMORY, TOO_DEEP } Failure;

/* Running out jumps to `escape`. Every structure is valid wherever that can happen: room is
   reserved before anything is changed, and no allocation is held in a local variable alone. */
typedef struct {
    jmp_buf escape;
    Failure failure;
    int64_t work_left;
    int64_t bytes;
    int64_t max_bytes;
} Budget;

_Noreturn void fail(Budget *budget, Failure failure);

static inline void spend(Budget *budget, int64_t work) {
    budget->work_left -= work;
    if (budget->work_left < 0)
        fail(budget, TOO_MUCH_WORK);
}

void *grow(Budget *budget, void *items, int32_t *capacity, int64_t needed, size_t item_size);

#define VECTOR(Type)                                                                               \
    struct {                                                                                       \
        Type *at;                                                                                  \
        int32_t count, capacity;                                                                   \
    }

#define RESERVE(budget, vector, extra)                                                             \
    do {                                                                                           \
        int64_t needed = (int64_t)(vector).count + (extra);                                        \
        if (needed > (vector).capacity)                                                            \
            (vector).at =                                                                          \
                grow(budget, (vector).at, &(vector).capacity, needed, sizeof *(vector).at);        \
    } while (0)

#define PUSH(budget, vector, ...)                                                                  \
    do {                                                                                           \
        RESERVE(budget, vector, 1);                                                                \
        (vector).at[(vector).count] = (__VA_ARGS__);                                               \
        (vector).count++;                                                                          \
    } while (0)

typedef struct {
    uint32_t hash;
    int32_t number; /* one more than the key's id; 0 in a free bucket */
} Bucket;

/* Numbers the distinct sequences of integers that it is given, from 0 up. */
typedef struct {
    VECTOR(Bucket) buckets; /* open addressing; the count is a power of two */
    VECTOR(int32_t) words;
    VECTOR(int32_t) ends;
} Interner;

#define WORDS(Type) ((int32_t)(sizeof(Type) / sizeof(int32_t)))

static inline int32_t key_count(const Interner *interner) {
    return interner->ends.count;
}

static inline int32_t key_start(const Interner *interner, int32_t id) {
    return id ? interner->ends.at[id - 1] : 0;
}

static inline int32_t key_length(const Interner *interner, int32_t id) {
    return interner->ends.at[id] - key_start(interner, id);
}

/* Valid until the next key is added. */
static inline const void *key_of(const Interner *interner, int32_t id) {
    return interner->words.at + key_start(interner, id);
}

/* The key's id, or -1. */
int32_t find_key(const Interner *interner, const void *key, int32_t length);
int32_t intern(Budget *budget, Interner *interner, const void *key, int32_t length);
void clear_interner(Interner *interner);
void free_interner(Interner *interner);

typedef struct {
    uint64_t bits[4];
} ByteSet;

static inline bool has_byte(const ByteSet *set, int byte) {
    return set->bits[byte >> 6] >> (byte & 63) & 1;
}

static inline void add_byte(ByteSet *set, int byte) {
    set->bits[byte >> 6] |= (uint64_t)1 << (byte & 63);
}

static inline void add_bytes(ByteSet *set, const ByteSet *more) {
    for (int i = 0; i < 4; i++)
        set->bits[i] |= more->bits[i];
}

static inline ByteSet common_bytes(ByteSet set, const ByteSet *other) {
    for (int i = 0; i < 4; i++)
        set.bits[i] &= other->bits[i];
    return set;
}

static inline bool no_bytes(const ByteSet *set) {
    return !(set->bits[0] | set->bits[1] | set->bits[2] | set->bits[3]);
}

int count_bytes(const ByteSet *set);

static inline int32_t min_int(int32_t a, int32_t b) {
    return a < b ? a : b;
}

static inline int32_t max_int(int32_t a, int32_t b) {
    return a > b ? a : b;
}
