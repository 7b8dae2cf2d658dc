/* Matrix products. Every output adds up its terms in the order of the columns, by the same steps
   in a tile of any size, from packed weights or from a panel. */
#pragma once

#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 2048
#endif
#ifndef PANEL_COLUMNS
#define PANEL_COLUMNS 1024
#endif
#ifndef PANEL_TOKENS
#define PANEL_TOKENS (4 * QUANTIZED_TOKENS)
#endif

/* One group of rows, over some of its columns, times a few tokens. */
typedef struct {
    const uint8_t *weights, *input;
    const float *initial; /* NULL for zeros */
    float *output;
    size_t input_bytes, initial_floats, output_floats;
    int columns;
} Tile;

INLINE void multiply_run(Type type, int tokens, bool from_panel, Floats *totals,
                         const uint8_t *weights, const Factors *factors, const uint8_t *input,
                         size_t input_bytes) {
    const int quads = FORMATS[type].scale_span / 4;
    const bool wide = is_wide(type);
#define X(t) ((const QuantizedRun *)(input + (t) * input_bytes))
    UNROLL
    for (int span = 0; span < spans_per_run(type); span++) {
        Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS];
        UNROLL
        for (int quad = span * quads; quad < (span + 1) * quads; quad++) {
            Ints bytes[GROUP_VECTORS];
            UNROLL
            for (int v = 0; v < GROUP_VECTORS; v++)
                bytes[v] = from_panel ? ((const PanelRun *)weights)->quads[quad][v]
                                      : unpack_quad(type, weights, quad, v);
            UNROLL
            for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
                int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
                if (quad == span * quads)
                    sums[t][v] = splat_int(center_of(type) ? X(t)->starts[span] : 0);
                sums[t][v] = dot(sums[t][v], bytes[v], X(t)->values, quad, wide);
            }
        }
        UNROLL
        for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
            int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            Floats scale = multiply(factors[span].scale[v], splat(X(t)->scale));
            Floats total = multiply_add(to_floats(dot_total(sums[t][v], wide)), scale, totals[i]);
            if (has_minimum(type))
                total = multiply_add(factors[span].minimum[v], splat(X(t)->sums[span]), total);
            totals[i] = total;
        }
    }
#undef X
}

INLINE void multiply_packed(Type type, int tokens, const Tile *tile) {
    Floats totals[QUANTIZED_TOKENS * GROUP_VECTORS];
    const uint8_t *weights = tile->weights, *input = tile->input;
    load_tile(totals, tokens, GROUP_VECTORS, tile->initial, tile->initial_floats);
    for (int column = 0; column < tile->columns; column += FORMATS[type].block_size) {
        Factors factors[LARGEST_BLOCK / 16];
        UNROLL
        for (int byte = 0; byte < GROUP_ROWS * header_bytes(type); byte += CACHE_LINE)
            PREFETCH((uintptr_t)weights + PREFETCH_BYTES + byte);
        unpack_factors(type, weights, factors);
        weights += GROUP_ROWS * header_bytes(type);
        ROLLED
        for (int run = 0; run < FORMATS[type].block_size / RUN; run++) {
            UNROLL
            for (int byte = 0; byte < GROUP_ROWS * run_bytes(type); byte += CACHE_LINE)
                PREFETCH((uintptr_t)weights + PREFETCH_BYTES + byte);
            multiply_run(type, tokens, false, totals, weights, factors + run * spans_per_run(type),
                         input, tile->input_bytes);
            weights += GROUP_ROWS * run_bytes(type);
            input += sizeof(QuantizedRun);
        }
    }
    store_tile(totals, tokens, GROUP_VECTORS, tile->output, tile->output_floats);
}

INLINE void multiply_panel(Type type, const Tile *tile) {
    Floats totals[QUANTIZED_TOKENS * GROUP_VECTORS];
    const uint8_t *weights = tile->weights, *input = tile->input;
    load_tile(totals, QUANTIZED_TOKENS, GROUP_VECTORS, tile->initial, tile->initial_floats);
    for (int column = 0; column < tile->columns; column += RUN) {
        multiply_run(type, QUANTIZED_TOKENS, true, totals, weights,
                     ((const PanelRun *)weights)->factors, input, tile->input_bytes);
        weights += panel_run_bytes(type);
        input += sizeof(QuantizedRun);
    }
    store_tile(totals, QUANTIZED_TOKENS, GROUP_VECTORS, tile->output, tile->output_floats);
}

INLINE void multiply_floats(Type type, int tokens, const Tile *tile) {
    Floats totals[FLOAT_SUMS];
    load_tile(totals, tokens, GROUP_VECTORS, tile->initial, tile->initial_floats);
    accumulate(totals, tokens, GROUP_VECTORS, (const float *)tile->input, tile->input_bytes / 4,
               type, tile->weights, GROUP_ROWS * FORMATS[type].block_bytes, tile->columns,
               (uintptr_t)tile->weights + PREFETCH_BYTES);
    store_tile(totals, tokens, GROUP_VECTORS, tile->output, tile->output_floats);
}

INLINE void multiply_tile(Type type, int tokens, bool from_panel, const Tile *tile) {
#define FLOATS(n) multiply_floats(type, n, tile)
#define PACKED(n) multiply_packed(type, n, tile)
    if (!is_quantized(type))
        WITH_CONSTANT(tokens, FLOAT_TOKENS, FLOATS)
    else if (from_panel)
        multiply_panel(type, tile);
    else
        WITH_CONSTANT(tokens, QUANTIZED_TOKENS, PACKED)
}

#define DEFINE_TILE(type)                                                                          \
    static void multiply_tile_##type(int tokens, bool from_panel, const Tile *tile) {              \
        multiply_tile(type, tokens, from_panel, tile);                                             \
    }
EACH_TYPE(DEFINE_TILE)

#define NAME_TILE(type) [type] = multiply_tile_##type,
static void (*const TILE_KERNELS[])(int, bool, const Tile *) = {EACH_TYPE(NAME_TILE)};

/* One group of rows, over some of its columns, times all tokens. */
static void multiply_group(const Product *product, int group, int column, int columns,
                           uint8_t *panel) {
    const Matrix *matrix = product->matrix;
    const Type type = matrix->type;
    const int most = is_quantized(type) ? QUANTIZED_TOKENS : FLOAT_TOKENS;
    const uint8_t *packed = matrix->data + group * matrix->group_bytes;
    Tile tile = {.input = product->input,
                 .output = product->output + group * GROUP_ROWS,
                 .input_bytes = product->input_bytes,
                 .output_floats = product->output_floats,
                 .initial = product->bias ? product->bias + group * GROUP_ROWS : NULL,
                 .columns = columns};
    if (column) {
        packed +=
            (size_t)(column / FORMATS[type].block_size) * packed_block_bytes(type) * GROUP_ROWS;
        tile.input += is_quantized(type) ? column / RUN * sizeof(QuantizedRun) : column * 4u;
        tile.initial_floats = tile.output_floats;
    }
    if (panel)
        unpack_panel(type, panel, packed, columns);
    for (int left = product->tokens; left > 0; left -= most) {
        bool from_panel = panel && left >= most;
        tile.weights = from_panel ? panel : packed;
        if (column)
            tile.initial = tile.output;
        TILE_KERNELS[type](MIN(left, most), from_panel, &tile);
        if (left > most) {
            tile.input += most * tile.input_bytes;
            tile.output += most * tile.output_floats;
        }
    }
}

static void multiply_groups(const Product *product, int first, int end, void *panel) {
    const Matrix *matrix = product->matrix;
    const bool many = product->tokens >= PANEL_TOKENS;
    const int stretch = many ? PANEL_COLUMNS : matrix->columns;
    if (!many || !is_quantized(matrix->type))
        panel = NULL;
    for (int column = 0; column < matrix->columns; column += stretch)
        for (int group = first; group < end; group++)
            multiply_group(product, group, column, MIN(stretch, matrix->columns - column), panel);
}
