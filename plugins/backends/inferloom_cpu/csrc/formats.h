/* Weight types: how a file stores them, and how they lie in memory once packed.

   Packing sets a group of rows side by side, so that each vector lane works on a row of its own
   and a product needs no sum across lanes. A group is one sequential stream:

   - of a float type: each column's values;
   - of a quantized type, for each block: its float16 fields, its 32-bit words of packed scales,
     then for each run of 32 weights one word per bit of a weight. A word has quads, four
     consecutive weights at the same bits of its four bytes. In a plane of w bits, quad k lies in
     word k % w at bit w * (k / w).

   MXFP4 has a byte, its exponent, in place of a float16. TQ1_0's digits are all in its words. For
   the IQ1, IQ2 and IQ3 types, see grids.h. */
#pragma once

#include "platform.h"

enum { RUN = 32, QUADS = RUN / 4, LARGEST_BLOCK = 256, BLOCK_RUNS = LARGEST_BLOCK / RUN };

/* The lowest bit of each field of a 32-bit word. */
enum { EACH_NIBBLE = 0x11111111, EACH_BYTE = 0x01010101, EACH_HALF = 0x00010001 };

/* clang-format off */
#define EACH_FLOAT_TYPE(X) X(F32) X(F16) X(BF16) X(F8_E4M3)
/* Kernels multiply by these as they are packed. The rest are always unpacked first. */
#define EACH_DIRECT_TYPE(X)                                                                        \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)                \
    X(IQ4_NL) X(IQ4_XS) X(MXFP4)
#define EACH_RARE_TYPE(X) X(NVFP4) X(Q1_0) X(Q2_0) X(TQ1_0) X(TQ2_0)
#define EACH_GRID_TYPE(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S)
#define EACH_QUANTIZED_TYPE(X) EACH_DIRECT_TYPE(X) EACH_RARE_TYPE(X) EACH_GRID_TYPE(X)
#define EACH_TYPE(X) EACH_FLOAT_TYPE(X) EACH_QUANTIZED_TYPE(X)
/* clang-format on */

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

/* How large the weights are that reach the dot product. NARROW ones times a sub-block of
   activations fit two 16-bit sums, MEDIUM ones fit 7 bits, and WIDE ones take a signed byte. */
typedef enum { NARROW, MEDIUM, WIDE } Width;

typedef struct {
    int block_size, block_bytes;
    Plane low, high;
    Fields halves;      /* the block's scale, then its minimum if it has one */
    Fields words;       /* integer scales within the block */
    int sub_block_size; /* weights that share a scale */
    int center;         /* what kernels subtract from the integers */
    Width width;
    const int8_t *codebook; /* the values that the integers index, or NULL */
} Format;

/* clang-format off */
static const int8_t
    IQ4_VALUES[16]     = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    FP4_VALUES[16]     = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, /* doubled */
    Q1_VALUES[16]      = {-1, 1},
    IQ1_VALUES[16]     = {-7, 1, 9, [8] = -9, -1, 7}, /* in eighths; the sign is the offset's */
    IQ2_VALUES[16]     = {8, 25, 43, [8] = -8, -25, -43},
    IQ3_XXS_VALUES[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
    IQ3_S_VALUES[16]   = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

static const Format FORMATS[TYPE_COUNT] = {
    [F32]     = {1, 4},
    [F16]     = {1, 2},
    [BF16]    = {1, 2},
    [F8_E4M3] = {1, 1},
    /*           size bytes low         high          halves    words     sub center */
    [Q4_0]    = {32,  18,  {2, 4, 16},  {0},          {0, 1},   {0},      32, 8},
    [Q4_1]    = {32,  20,  {4, 4, 16},  {0},          {0, 2},   {0},      32, 0},
    [Q5_0]    = {32,  22,  {6, 4, 16},  {2, 1, 1},    {0, 1},   {0},      32, 16},
    [Q5_1]    = {32,  24,  {8, 4, 16},  {4, 1, 1},    {0, 2},   {0},      32, 16},
    [Q8_0]    = {32,  34,  {2, 8, 32},  {0},          {0, 1},   {0},      32, 0,  WIDE},
    [Q2_K]    = {256, 84,  {16, 2, 32}, {0},          {80, 2},  {0, 4},   16, 0},
    [Q3_K]    = {256, 110, {32, 2, 32}, {0, 1, 32},   {108, 1}, {96, 3},  16, 4},
    [Q4_K]    = {256, 144, {16, 4, 32}, {0},          {0, 2},   {4, 3},   32, 0},
    [Q5_K]    = {256, 176, {48, 4, 32}, {16, 1, 32},  {0, 2},   {4, 3},   32, 16},
    [Q6_K]    = {256, 210, {0, 4, 64},  {128, 2, 32}, {208, 1}, {192, 4}, 16, 32},
    [IQ4_NL]  = {32,  18,  {2, 4, 16},  {0},          {0, 1},   {0},      32, 0,  WIDE, IQ4_VALUES},
    [IQ4_XS]  = {256, 136, {8, 4, 16},  {0},          {0, 1},   {0, 2},   32, 0,  WIDE, IQ4_VALUES},
    [MXFP4]   = {32,  17,  {1, 4, 16},  {0},          {0},      {0},      32, 12, NARROW, FP4_VALUES},
    [NVFP4]   = {64,  36,  {4, 4, 8},   {0},          {0},      {0, 1},   16, 12, NARROW, FP4_VALUES},
    [Q1_0]    = {128, 18,  {2, 1, 1},   {0},          {0, 1},   {0},      32, 1,  NARROW, Q1_VALUES},
    [Q2_0]    = {64,  18,  {2, 2, 1},   {0},          {0, 1},   {0},      32, 1},
    [TQ1_0]   = {256, 54,  {0},         {0},          {52, 1},  {0, 13},  32, 1},
    [TQ2_0]   = {256, 66,  {0, 2, 32},  {0},          {64, 1},  {0},      32, 1},
    /* These have only the packed sizes of their fields. pack_grids.c reads the stored ones. */
    [IQ1_S]   = {256, 50,  {0, 1}, {0},    {0, 1}, {0, 4}, 32, 9,  NARROW, IQ1_VALUES},
    [IQ1_M]   = {256, 56,  {0, 1}, {0},    {0, 1}, {0, 6}, 16, 9,  NARROW, IQ1_VALUES},
    [IQ2_XXS] = {256, 66,  {0, 1}, {0, 1}, {0, 1}, {0, 0}, 32, 43, MEDIUM, IQ2_VALUES},
    [IQ2_XS]  = {256, 74,  {0, 1}, {0, 1}, {0, 1}, {0, 2}, 16, 43, MEDIUM, IQ2_VALUES},
    [IQ2_S]   = {256, 82,  {0, 1}, {0, 1}, {0, 1}, {0, 4}, 16, 43, MEDIUM, IQ2_VALUES},
    [IQ3_XXS] = {256, 98,  {0, 2}, {0, 1}, {0, 1}, {0, 0}, 32, 62, MEDIUM, IQ3_XXS_VALUES},
    [IQ3_S]   = {256, 110, {0, 2}, {0, 1}, {0, 1}, {0, 3}, 32, 15, NARROW, IQ3_S_VALUES},
};
/* clang-format on */

INLINE bool is_quantized(Type type) {
    return FORMATS[type].block_size > 1;
}

INLINE bool has_minimum(Type type) {
    return FORMATS[type].halves.count == 2;
}

INLINE bool is_always_unpacked(Type type) {
    return type > MXFP4;
}

INLINE int sub_blocks_per_run(Type type) {
    return RUN / FORMATS[type].sub_block_size;
}

/* The sizes below are for one row; a group takes that many times its rows. */
INLINE int header_bytes(Type type) {
    return (type == MXFP4) + 2 * FORMATS[type].halves.count + 4 * FORMATS[type].words.count;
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
