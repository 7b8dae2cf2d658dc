/* The register tile of floats, which float weights and attention share. */
#pragma once

/* Calls `CALL(n)` with `count` as a constant, so that each size of tile gets its own code. */
#define TILE_CASE(n, limit, CALL)                                                                  \
    case n:                                                                                        \
        if (n <= (limit))                                                                          \
            CALL(MIN(n, limit));                                                                   \
        break;
/* clang-format off */
#define WITH_CONSTANT(count, limit, CALL)                                                          \
    switch (count) {                                                                               \
        TILE_CASE(1, limit, CALL) TILE_CASE(2, limit, CALL) TILE_CASE(3, limit, CALL)              \
        TILE_CASE(4, limit, CALL) TILE_CASE(5, limit, CALL) TILE_CASE(6, limit, CALL)              \
        TILE_CASE(7, limit, CALL) TILE_CASE(8, limit, CALL)                                        \
    }
/* clang-format on */

enum { FLOAT_SUMS = FLOAT_TOKENS * GROUP_VECTORS };

INLINE Floats load_as(Type type, const uint8_t *from, int vector) {
    from += vector * LANES * FORMATS[type].block_bytes;
    if (type == F8_E4M3)
        return load_f8(from);
    return type == F32 ? load((const float *)from) : type == F16 ? load_f16(from) : load_bf16(from);
}

INLINE void prefetch_floats(const float *from, size_t skip, int count) {
    for (int i = 0; i < count; i += CACHE_LINE / sizeof(float))
        PREFETCH((uintptr_t)from + (skip + i) * sizeof(float));
}

INLINE void clear_sums(Ints *sums, int count) {
    UNROLL
    for (int i = 0; i < count; i++)
        sums[i] = splat_int(0);
}

INLINE void load_tile(Floats *sums, int tokens, int vectors, const float *from, size_t pitch) {
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[t * vectors + v] = from ? load(from + t * pitch + v * LANES) : splat(0);
    }
}

INLINE void store_tile(const Floats *sums, int tokens, int vectors, float *to, size_t pitch) {
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            store(to + t * pitch + v * LANES, sums[t * vectors + v]);
    }
}

/* sums[t][v] += x[t][k] * columns[k][v], for k in order, whatever the shape of the tile.
   Meanwhile it prefetches as many bytes as it reads, from the address `ahead` on. */
INLINE void accumulate(Floats *sums, int tokens, int vectors, const float *x, size_t x_pitch,
                       Type type, const uint8_t *columns, size_t k_bytes, size_t v_bytes, int depth,
                       uintptr_t ahead) {
    const int step_bytes = vectors * LANES * FORMATS[type].block_bytes;
    for (int k = 0; k < depth; k++, columns += k_bytes, ahead += step_bytes) {
        UNROLL
        for (int byte = 0; byte < step_bytes; byte += CACHE_LINE)
            PREFETCH_TO_L2(ahead + byte);
        /* The shorter side of the tile stays in registers while the longer one is streamed. */
        UNROLL
        for (int i = 0; i < tokens * vectors; i++) {
            int t = tokens < vectors ? i % tokens : i / vectors;
            int v = tokens < vectors ? i / tokens : i % vectors;
            Floats *sum = &sums[t * vectors + v];
            Floats column = load_as(type, columns + v * v_bytes, 0);
            *sum = multiply_add(splat(x[t * x_pitch + k]), column, *sum);
        }
    }
}
