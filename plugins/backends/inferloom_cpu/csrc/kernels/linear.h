/* Matrix products. Every output adds up its terms in the order of the columns, by the same steps
   in a tile of any size, from packed weights or from a panel. */
#pragma once

enum {
    PREFETCH_BYTES = 2048,
    /* From this many tokens on, weights are unpacked once, into a panel of this many columns. */
    PANEL_TOKENS = 4 * QUANTIZED_TOKENS,
    PANEL_COLUMNS = 2048,
};
_Static_assert(PANEL_COLUMNS / RUN * (sizeof(PanelRun) + 2 * sizeof(Factors)) <= PANEL_BYTES,
               "a panel fits its thread's scratch");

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
        for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
            int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            sums[t][v] = splat_int(center_of(type) ? X(t)->starts[span] : 0);
        }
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
                sums[t][v] = dot(sums[t][v], bytes[v], X(t)->values, quad, wide);
            }
        }
        UNROLL
        for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
            int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            Floats scale = multiply(factors[span].scale[v], splat(X(t)->scale));
            Floats total = multiply_add(to_floats(dot_total(sums[t][v])), scale, totals[i]);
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
               type, tile->weights, GROUP_ROWS * FORMATS[type].block_bytes,
               LANES * FORMATS[type].block_bytes, tile->columns,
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

/* One group of rows, over some of its columns, times all tokens. */
INLINE void multiply_group(Type type, const Product *product, int group, int column, int columns,
                           uint8_t *panel) {
    const Matrix *matrix = product->matrix;
    const int most = is_quantized(type) ? QUANTIZED_TOKENS : FLOAT_TOKENS;
    const size_t blocks = column / FORMATS[type].block_size;
    const uint8_t *packed =
        matrix->data + group * matrix->group_bytes + blocks * packed_block_bytes(type) * GROUP_ROWS;
    const uint8_t *input =
        product->input +
        (is_quantized(type) ? column / RUN * sizeof(QuantizedRun) : column * sizeof(float));
    const float *bias = product->bias ? product->bias + group * GROUP_ROWS : NULL;
    const size_t pitch = product->output_floats;
    if (panel)
        unpack_panel(type, panel, packed, columns);
    for (int token = 0; token < product->tokens; token += most) {
        const int tokens = MIN(most, product->tokens - token);
        const bool from_panel = panel && tokens == most;
        float *output = product->output + token * pitch + group * GROUP_ROWS;
        Tile tile = {.weights = from_panel ? panel : packed,
                     .input = input + token * product->input_bytes,
                     .initial = column ? output : bias,
                     .output = output,
                     .input_bytes = product->input_bytes,
                     .initial_floats = column ? pitch : 0,
                     .output_floats = pitch,
                     .columns = columns};
        for (int t = most; t < 2 * most; t++)
            PREFETCH((uintptr_t)output + t * pitch * sizeof(float));
        multiply_tile(type, tokens, from_panel, &tile);
    }
}

INLINE void multiply_groups_of(Type type, const Product *product, int first, int end,
                               uint8_t *panel) {
    const int columns = product->matrix->columns;
    const bool many = product->tokens >= PANEL_TOKENS;
    const int stretch = many ? PANEL_COLUMNS : columns;
    for (int column = 0; column < columns; column += stretch)
        for (int group = first; group < end; group++)
            multiply_group(type, product, group, column, MIN(stretch, columns - column),
                           many && is_quantized(type) ? panel : NULL);
}

/* A function for each type, which keeps each small enough for the register allocator. */
#define DEFINE_PRODUCT(type)                                                                       \
    static void multiply_##type(const Product *product, int first, int end, void *panel) {         \
        multiply_groups_of(type, product, first, end, panel);                                      \
    }
EACH_TYPE(DEFINE_PRODUCT)

static void multiply_groups(const Product *product, int first, int end, void *panel) {
#define NAME_PRODUCT(type) [type] = multiply_##type,
    static void (*const by_type[])(const Product *, int, int, void *) = {EACH_TYPE(NAME_PRODUCT)};
    by_type[product->matrix->type](product, first, end, panel);
}
