/* The inner loops, which every instruction set compiles from the same text in kernels/. */
#pragma once

#include "grids.h"

enum {
    /* Rows of floats and heads in the cache are padded to this, so that loops need no tail. */
    PADDING = 32,
    PAGE_TOKENS = 32,
    /* Attention takes keys in spans at fixed positions, and merges the spans in order. That is
       why its result depends neither on the chunks of a prompt nor on the threads. */
    SPAN = 256,
    TILE_QUERIES = 96,
    /* The columns of a scan's state that go through a step together, in the L1 cache. */
    STRIP = 32,
    TAPS_AT_ONCE = 4,
    /* Each thread's scratch memory for unpacked weights. */
    PANEL_BYTES = 104 << 10,
    PEAK_LOOP_BYTES = 8 << 10,
};

/* clang-format off */
#define EACH_ACTIVATION(X)                                                                         \
    X(SILU) X(RELU) X(TANH) X(GELU_ERF) X(GELU_TANH) X(SIGMOID) X(SOFTPLUS) X(EXP)
/* clang-format on */
typedef enum { EACH_ACTIVATION(AS_ENUMERATOR) ACTIVATION_COUNT } Activation;

/* With few tokens a product is bound by memory, and the fastest way to read differs: Zen 5 is 50%
   faster with one prefetched stream than with several, Zen 3 up to 33% faster with several, and
   Zen 4 up to 15% faster with one that is left to the hardware prefetcher. */
typedef enum { ONE_STREAM, SEVERAL_STREAMS, UNPREFETCHED_STREAM, READ_PATTERN_COUNT } ReadPattern;

/* `output = input @ matrix.T + bias`. The input is floats, or runs if the matrix is quantized. */
typedef struct {
    const Matrix *matrix;
    const float *bias;
    const uint8_t *input;
    float *output;
    size_t input_bytes, output_floats; /* from one token to the next */
    int tokens;
    ReadPattern read_pattern; /* changes the speed only */
    /* If not NULL, where the caller will copy each token's results. That memory is prefetched. */
    float *const *destinations;
} Product;

/* I16 is integers with one scale for a head. It is about as exact as F16, and faster. */
#define EACH_CACHE_TYPE(X) X(CACHE_F32) X(CACHE_F16) X(CACHE_I16) X(CACHE_Q8_0) X(CACHE_Q4_0)
typedef enum { EACH_CACHE_TYPE(AS_ENUMERATOR) CACHE_TYPE_COUNT } CacheType;

INLINE bool is_integer(CacheType type) {
    return type >= CACHE_I16;
}

INLINE int cache_bits(CacheType type) {
    return type == CACHE_F32 ? 32 : type == CACHE_Q8_0 ? 8 : type == CACHE_Q4_0 ? 4 : 16;
}

/* How many integers share a scale of two bytes, in a padded head of `size`. */
INLINE size_t scaled_block(CacheType type, size_t size) {
    return type == CACHE_I16 ? size : RUN;
}

/* Where one layer's keys and values lie in a page. Each head has its keys, then its values. Floats
   lie as [vector of positions][value][lane] and as [run][position][value]. For integers, see
   kernels/integer_cache.h. */
typedef struct {
    CacheType key_type, value_type;
    int kv_heads, head_size, value_size;
    bool is_latent; /* it keeps no values: they are the first `value_size` of each key */
    size_t offset, key_bytes, head_bytes;
} Slot;

INLINE size_t padded(size_t size) {
    return ROUND_UP(size, PADDING);
}

typedef struct {
    int heads;
    bool is_causal;
    int window; /* 0 for none, as with soft_cap */
    float scale, soft_cap;
    const float *alibi_slopes, *relative_bias;
    int bias_radius;
    const float *sinks; /* for each head, one more score in the softmax; or NULL */
} Scoring;

/* Queries of one sequence that share a key/value head, numbered by token and then by head. */
typedef struct {
    const Scoring *scoring;
    const Slot *slot;
    uint8_t *const *pages;
    const float *input; /* these two and `position` are those of the sequence's first row */
    float *output;
    size_t input_floats, output_floats;
    int position, key_count, kv_head, first, count;
} QueryTile;

/* The state of a query's online softmax: the weighted sum of values, then the highest score, then
   the sum of the weights, which are relative to that score. */
INLINE size_t state_floats(const Slot *slot) {
    return padded(slot->value_size) + 16;
}

/* Room for a tile's queries, a span's latent values, and a few scores and states. */
INLINE size_t attention_scratch_floats(const Slot *slot) {
    return (TILE_QUERIES + 9) * padded(slot->head_size) + (SPAN + 8) * state_floats(slot) +
           9 * SPAN;
}

typedef struct {
    float *first;
    size_t pitch;
} Rows;

/* One sequence's tokens in one head of a scan, for up to STRIP of its value columns. Those depend
   on no other column. Their state is [key_size][STRIP], and `from` may be `to`. */
typedef struct {
    Rows queries, keys, values, log_decays, rates, output;
    int tokens, key_size, columns;
    bool is_delta;
    const float *from;
    float *to;
} Strip;

typedef struct {
    const char *name;
    int group_rows, byte_bias;

    void (*multiply)(const Product *product, int first_group, int end_group, void *panel);
    void (*quantize)(Type type, QuantizedRun *runs, const float *x, int width);
    void (*read_row)(const Matrix *matrix, int row, float *out);

    void (*store)(const Slot *slot, uint8_t *page, int in_page, const float *keys,
                  const float *values);
    void (*attend)(const QueryTile *tile, int first_span, int end_span, float *states,
                   float *scratch);
    /* Merges `parts` arrays of states, `pitch` floats apart, and writes the tile's output. */
    void (*finish_attention)(const QueryTile *tile, float *states, int parts, size_t pitch);

    void (*scan)(const Strip *strip);
    /* `out = initial + sum(rows[i] * weights[i])`, for up to TAPS_AT_ONCE rows. `initial` may be
       NULL, for zeros. */
    void (*convolve)(float *out, const float *initial, const float *const *rows,
                     const float *weights, int count, int width);

    void (*normalize)(float *out, const float *x, int size, bool centered, float eps,
                      const float *weight, const float *bias);
    void (*activate)(Activation kind, float *out, const float *x, int width);
    void (*add_rows)(float *out, const float *a, const float *b, int width);
    void (*multiply_rows)(float *out, const float *a, const float *b, int width);
    /* The sum of the `parts` rows that lie end to end in `x`, each times its weight. */
    void (*mix)(float *out, const float *x, int width, const float *weights, int parts);
    void (*rotate)(float *out, const float *x, const float *cos_sin, int pairs, bool adjacent);
    int (*argmax)(const float *x, int width); /* -1 if any value is a NaN */
    float (*log_sum_exp)(const float *x, int width, float highest);

    /* Runs the products' arithmetic on PEAK_LOOP_BYTES of zeros. Returns how many operations. */
    int (*peak_loop)(bool is_int8, void *zeros);
} Kernels;

extern const Kernels avx512_kernels, avx512zen_kernels, avxvnni_kernels, avx2_kernels, neon_kernels,
    i8mm_kernels, generic_kernels;

enum { MOST_KERNEL_SETS = 5 };

/* Lists what this processor can run, best first, and returns how many. */
int supported_kernels(const Kernels *found[MOST_KERNEL_SETS]);
