/* Weight types: how a file stores them, and how they lie in memory once packed.

   Packing sets a group of rows side by side, so that each vector lane works on a row of its own
   and a product needs no sum across lanes. A group is one sequential stream:

   - of a float type: each column's values;
   - of a quantized type, for each block: its float16 fields, its 32-bit words of packed scales,
     then for each run of 32 weights one word per bit of a weight. A word has quads, four
     consecutive weights at the same bits of its four bytes. In a plane of w bits, quad k lies in
     word k % w at bit w * (k / w). */
#pragma once

#include "platform.h"

enum { RUN = 32, QUADS = RUN / 4, LARGEST_BLOCK = 256 };

#define EACH_FLOAT_TYPE(X) X(F32) X(F16) X(BF16)
#define EACH_QUANTIZED_TYPE(X)                                                                     \
    X(Q4_0)                                                                                        \
    X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS)
#define EACH_TYPE(X) EACH_FLOAT_TYPE(X) EACH_QUANTIZED_TYPE(X)

#define AS_ENUMERATOR(name) name,
typedef enum { EACH_TYPE(AS_ENUMERATOR) TYPE_COUNT } Type;

/* A bit plane: some bits of every weight of a stored block. `stretch` consecutive weights lie in
   consecutive bytes. The next stretch takes the next bits of those bytes, until they are full. */
typedef struct {
    int at, bits, stretch;
} Plane;

typedef struct {
    int at, count;
} Fields;

typedef struct {
    int block_size, block_bytes;
    Plane low, high;
    Fields halves;      /* the block's scale, then its minimum if it has one */
    Fields words;       /* integer scales within the block */
    int sub_block_size; /* weights that share a scale */
    int center;         /* what kernels subtract from the stored integers */
    bool is_indexed;    /* the integers index CODEBOOK */
} Format;

/* clang-format off */
static const Format FORMATS[TYPE_COUNT] = {
    [F32]    = {1, 4},
    [F16]    = {1, 2},
    [BF16]   = {1, 2},
    /*          size bytes low          high          halves    words     sub  center */
    [Q4_0]   = {32,  18,  {2, 4, 16},  {0},          {0, 1},   {0},      32,  8},
    [Q4_1]   = {32,  20,  {4, 4, 16},  {0},          {0, 2},   {0},      32,  0},
    [Q5_0]   = {32,  22,  {6, 4, 16},  {2, 1, 1},    {0, 1},   {0},      32,  16},
    [Q5_1]   = {32,  24,  {8, 4, 16},  {4, 1, 1},    {0, 2},   {0},      32,  16},
    [Q8_0]   = {32,  34,  {2, 8, 32},  {0},          {0, 1},   {0},      32,  0},
    [Q2_K]   = {256, 84,  {16, 2, 32}, {0},          {80, 2},  {0, 4},   16,  0},
    [Q3_K]   = {256, 110, {32, 2, 32}, {0, 1, 32},   {108, 1}, {96, 3},  16,  4},
    [Q4_K]   = {256, 144, {16, 4, 32}, {0},          {0, 2},   {4, 3},   32,  0},
    [Q5_K]   = {256, 176, {48, 4, 32}, {16, 1, 32},  {0, 2},   {4, 3},   32,  16},
    [Q6_K]   = {256, 210, {0, 4, 64},  {128, 2, 32}, {208, 1}, {192, 4}, 16,  32},
    [IQ4_NL] = {32,  18,  {2, 4, 16},  {0},          {0, 1},   {0},      32,  0, true},
    [IQ4_XS] = {256, 136, {8, 4, 16},  {0},          {0, 1},   {0, 2},   32,  0, true},
};
/* clang-format on */

static const int8_t CODEBOOK[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};

INLINE bool is_quantized(Type type) {
    return FORMATS[type].block_size > 1;
}

INLINE bool has_minimum(Type type) {
    return FORMATS[type].halves.count == 2;
}

/* Whether the weights that reach the dot product take a whole signed byte. */
INLINE bool is_wide(Type type) {
    return FORMATS[type].low.bits == 8 || FORMATS[type].is_indexed;
}

/* The sizes below are for one row; a group takes that many times its rows. */
INLINE int header_bytes(Type type) {
    return 2 * FORMATS[type].halves.count + 4 * FORMATS[type].words.count;
}

INLINE int run_bytes(Type type) {
    return 4 * (FORMATS[type].low.bits + FORMATS[type].high.bits);
}

INLINE int packed_block_bytes(Type type) {
    if (!is_quantized(type))
        return FORMATS[type].block_bytes;
    return header_bytes(type) + FORMATS[type].block_size / RUN * run_bytes(type);
}

typedef struct {
    Type type;
    int rows, columns;
    size_t group_bytes;
    uint8_t *data;
} Matrix;

/* A run of 32 activations, quantized for the weights of one type. */
typedef struct {
    int8_t values[RUN];
    float scale;
    /* For each sub-block: where its dot product starts, to undo `center`; and what the weights'
       minimum is multiplied by. */
    int32_t initial_sums[2];
    float sums[2];
} QuantizedRun;

/* Packs `count` stored rows, the first of which starts a group. `byte_bias` is added to Q8_0. */
void pack_rows(const Matrix *matrix, int group_rows, int byte_bias, int first, int count,
               const uint8_t *stored);
