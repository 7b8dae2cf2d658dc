/* Matrix products. Every output adds up its terms in the order of the columns, by the same
   operations in a tile of any size, from packed weights or from a panel. */
#pragma once

enum {
    /* From this many tokens on, weights are unpacked once, into a panel of this many columns. */
    PANEL_TOKENS = 4 * QUANTIZED_TOKENS,
    PANEL_COLUMNS = 2048,
    /* With fewer tokens, a type that is always unpacked gets panels that stay in the L1 cache. */
    SHORT_PANEL_COLUMNS = LARGEST_BLOCK,
    /* Beyond this many tokens, weights are always read as ONE_STREAM. */
    STREAMED_TOKENS = MIN(2, QUANTIZED_TOKENS),
    MOST_STREAMS = 4,
};

typedef struct {
    Ints runs[PANEL_COLUMNS / RUN * (sizeof(PanelRun) + 2 * sizeof(Factors)) / sizeof(Ints)];
    Ints row_terms[PANEL_COLUMNS / RUN][GROUP_VECTORS]; /* see pairs.h */
} Panel;
_Static_assert(sizeof(Panel) <= PANEL_BYTES, "a panel fits its thread's scratch");

typedef enum { FROM_PACKED, FROM_PANEL, FROM_PAIRED_PANEL } Source;

/* Groups of rows that lie `gap` groups apart, over some of their columns. */
typedef struct {
    int first, streams, gap;
    int column, columns;
} Groups;

/* Those groups times a few tokens. */
typedef struct {
    const uint8_t *weights, *input;
    const float *initial; /* NULL for zeros */
    float *output;
    size_t input_bytes, initial_floats, output_floats; /* from token to token */
    size_t stream_bytes, stream_floats;
    int streams, columns;
    ReadPattern read_pattern;
    uintptr_t ahead; /* with a panel, each run prefetches here, and moves on by `ahead_step` */
    size_t ahead_step;
} Tile;

INLINE void sub_block_sums(Type type, int tokens, Source source,
                           Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS], const uint8_t *weights,
                           int sub_block, const uint8_t *input, size_t input_bytes) {
    const int quads = FORMATS[type].sub_block_size / 4;
    UNROLL
    for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
        int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
        sums[t][v] =
            splat_int(center_of(type) ? run_of(input, input_bytes, t)->initial_sums[sub_block] : 0);
    }
    UNROLL
    for (int quad = sub_block * quads; quad < (sub_block + 1) * quads; quad++) {
        Ints bytes[GROUP_VECTORS];
        UNROLL
        for (int v = 0; v < GROUP_VECTORS; v++)
            bytes[v] = source == FROM_PANEL ? ((const PanelRun *)weights)->quads[quad][v]
                                            : unpack_quad(type, weights, quad, v);
        UNROLL
        for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
            int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            sums[t][v] = dot(sums[t][v], bytes[v], run_of(input, input_bytes, t)->values, quad,
                             FORMATS[type].width);
        }
    }
}

INLINE void multiply_run(Type type, int tokens, Source source, Floats *totals,
                         const uint8_t *weights, const Factors *factors, const Ints *row_terms,
                         const uint8_t *input, size_t input_bytes) {
    UNROLL
    for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++) {
        Ints sums[QUANTIZED_TOKENS][GROUP_VECTORS];
        if (source == FROM_PAIRED_PANEL)
            paired_sums(type, sums, (const PanelRun *)weights, row_terms, sub_block, input,
                        input_bytes);
        else
            sub_block_sums(type, tokens, source, sums, weights, sub_block, input, input_bytes);
        UNROLL
        for (int i = 0; i < tokens * GROUP_VECTORS; i++) {
            int t = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            const QuantizedRun *x = run_of(input, input_bytes, t);
            Floats scale = multiply(factors[sub_block].scale[v], splat(x->scale));
            Floats sum = to_floats(dot_total(sums[t][v], FORMATS[type].width));
            totals[i] = multiply_add(sum, scale, totals[i]);
            if (has_minimum(type))
                totals[i] = multiply_add(factors[sub_block].minimum[v], splat(x->sums[sub_block]),
                                         totals[i]);
        }
    }
}

INLINE const float *initial_of(const Tile *tile, int stream) {
    return tile->initial ? tile->initial + stream * tile->stream_floats : NULL;
}

INLINE void multiply_packed(Type type, int tokens, int streams, bool prefetches, const Tile *tile) {
    Floats totals[MOST_STREAMS][QUANTIZED_TOKENS * GROUP_VECTORS];
    const uint8_t *weights = tile->weights, *input = tile->input;
    const int distance = prefetch_distance(streams);
    ROLLED
    for (int s = 0; s < streams; s++)
        load_tile(totals[s], tokens, GROUP_VECTORS, initial_of(tile, s), tile->initial_floats);
    for (int column = 0; column < tile->columns; column += FORMATS[type].block_size) {
        const uint8_t *header = weights;
        Factors factors[MOST_STREAMS][LARGEST_BLOCK / 16];
        weights += GROUP_ROWS * header_bytes(type);
        ROLLED
        for (int run = 0; run < FORMATS[type].block_size / RUN; run++) {
            ROLLED
            for (int s = 0; s < streams; s++) {
                const size_t offset = s * tile->stream_bytes;
                if (run == 0 && prefetches)
                    prefetch_weights(header + offset, GROUP_ROWS * header_bytes(type), distance);
                if (run == 0)
                    unpack_factors(type, header + offset, factors[s]);
                if (prefetches)
                    prefetch_weights(weights + offset, GROUP_ROWS * run_bytes(type), distance);
                multiply_run(type, tokens, FROM_PACKED, totals[s], weights + offset,
                             factors[s] + run * sub_blocks_per_run(type), NULL, input,
                             tile->input_bytes);
            }
            weights += GROUP_ROWS * run_bytes(type);
            input += sizeof(QuantizedRun);
        }
    }
    ROLLED
    for (int s = 0; s < streams; s++)
        store_tile(totals[s], tokens, GROUP_VECTORS, tile->output + s * tile->stream_floats,
                   tile->output_floats);
}

INLINE void multiply_panel(Type type, int tokens, Source source, const Tile *tile) {
    Floats totals[QUANTIZED_TOKENS * GROUP_VECTORS];
    const uint8_t *weights = tile->weights, *input = tile->input;
    const Ints *row_terms = ((const Panel *)weights)->row_terms[0];
    uintptr_t ahead = tile->ahead;
    load_tile(totals, tokens, GROUP_VECTORS, tile->initial, tile->initial_floats);
    for (int column = 0; column < tile->columns; column += RUN) {
        PREFETCH(ahead);
        multiply_run(type, tokens, source, totals, weights, ((const PanelRun *)weights)->factors,
                     row_terms, input, tile->input_bytes);
        weights += panel_run_bytes(type);
        row_terms += GROUP_VECTORS;
        input += sizeof(QuantizedRun);
        ahead += tile->ahead_step;
    }
    store_tile(totals, tokens, GROUP_VECTORS, tile->output, tile->output_floats);
}

/* Streams alternate every few columns. In between, each one's sums are kept in the output. */
INLINE void multiply_floats(Type type, int tokens, const Tile *tile) {
    const size_t bytes = FORMATS[type].block_bytes;
    const int interleave = tile->streams == 1 ? tile->columns : 8;
    const int distance =
        tile->read_pattern == UNPREFETCHED_STREAM ? 0 : prefetch_distance(tile->streams);
    for (int column = 0; column < tile->columns; column += interleave) {
        ROLLED
        for (int s = 0; s < tile->streams; s++) {
            Floats totals[FLOAT_SUMS];
            const uint8_t *weights =
                tile->weights + s * tile->stream_bytes + column * GROUP_ROWS * bytes;
            float *output = tile->output + s * tile->stream_floats;
            if (column)
                load_tile(totals, tokens, GROUP_VECTORS, output, tile->output_floats);
            else
                load_tile(totals, tokens, GROUP_VECTORS, initial_of(tile, s), tile->initial_floats);
            accumulate(totals, tokens, GROUP_VECTORS, (const float *)tile->input + column,
                       tile->input_bytes / 4, type, weights, GROUP_ROWS * bytes, LANES * bytes,
                       MIN(interleave, tile->columns - column), (uintptr_t)weights + distance);
            store_tile(totals, tokens, GROUP_VECTORS, output, tile->output_floats);
        }
    }
}

INLINE void multiply_tile(Type type, int tokens, Source source, const Tile *tile) {
#define FLOATS(n) multiply_floats(type, n, tile)
#define PACKED(n) multiply_packed(type, n, 1, true, tile)
#define UNPACKED(n) multiply_panel(type, n, FROM_PANEL, tile)
#define STREAMED(n) multiply_packed(type, n, tile->streams, true, tile)
#define UNPREFETCHED(n) multiply_packed(type, n, 1, false, tile)
    if (!is_quantized(type))
        WITH_CONSTANT(tokens, FLOAT_TOKENS, FLOATS)
    else if (is_always_unpacked(type))
        WITH_CONSTANT(tokens, QUANTIZED_TOKENS, UNPACKED)
    else if (source == FROM_PAIRED_PANEL && can_pair(type))
        multiply_panel(type, QUANTIZED_TOKENS, FROM_PAIRED_PANEL, tile);
    else if (source == FROM_PANEL)
        UNPACKED(QUANTIZED_TOKENS);
    else if (tile->streams > 1)
        WITH_CONSTANT(tokens, STREAMED_TOKENS, STREAMED)
    else if (tile->read_pattern == UNPREFETCHED_STREAM)
        WITH_CONSTANT(tokens, STREAMED_TOKENS, UNPREFETCHED)
    else
        WITH_CONSTANT(tokens, QUANTIZED_TOKENS, PACKED)
}

/* A function for each type, which keeps each small enough for the register allocator. */
#define DEFINE_TILE(type)                                                                          \
    static void multiply_tile_##type(int tokens, Source source, const Tile *tile) {                \
        multiply_tile(type, tokens, source, tile);                                                 \
    }
/* Panels differ only in their sub-blocks and width, so four types stand for all that need one. */
#define EACH_TILE_TYPE(X)                                                                          \
    EACH_FLOAT_TYPE(X) EACH_DIRECT_TYPE(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS)
EACH_TILE_TYPE(DEFINE_TILE)

#define NAME_TILE(type) [type] = multiply_tile_##type,
static void (*const TILE_KERNELS[])(int, Source, const Tile *) = {EACH_TILE_TYPE(NAME_TILE)};

INLINE Type tile_type(Type type) {
    if (!is_always_unpacked(type))
        return type;
    if (FORMATS[type].width == NARROW)
        return FORMATS[type].sub_block_size == RUN ? IQ1_S : IQ1_M;
    return FORMATS[type].sub_block_size == RUN ? IQ2_XXS : IQ2_XS;
}

INLINE size_t group_bytes(Type type, int columns) {
    return (size_t)columns / FORMATS[type].block_size * packed_block_bytes(type) * GROUP_ROWS;
}

static void fill_panel(Type type, Panel *panel, const uint8_t *packed, int columns,
                       bool is_paired) {
    uint8_t *runs = (uint8_t *)panel->runs;
    UNPACK_PANEL[type](runs, packed, columns);
    for (int run = 0; is_paired && run < columns / RUN; run++)
        pair_up(type, (PanelRun *)(runs + run * panel_run_bytes(type)), panel->row_terms[run]);
}

INLINE ReadPattern read_pattern_of(const Product *product) {
    return product->tokens > STREAMED_TOKENS ? ONE_STREAM : product->read_pattern;
}

static void multiply_all_tokens(const Product *product, Groups groups, Panel *panel,
                                bool is_paired) {
    const Matrix *matrix = product->matrix;
    const Type type = matrix->type;
    const int tile_tokens = is_quantized(type) ? QUANTIZED_TOKENS : FLOAT_TOKENS;
    const int row = groups.first * GROUP_ROWS;
    const size_t pitch = product->output_floats;
    const uint8_t *packed =
        matrix->data + groups.first * matrix->group_bytes + group_bytes(type, groups.column);
    const uint8_t *input =
        product->input + (is_quantized(type) ? groups.column / RUN * sizeof(QuantizedRun)
                                             : groups.column * sizeof(float));
    const float *bias = product->bias ? product->bias + row : NULL;
    Tile tile = {.input_bytes = product->input_bytes,
                 .initial_floats = groups.column ? pitch : 0,
                 .output_floats = pitch,
                 .stream_bytes = groups.gap * matrix->group_bytes,
                 .stream_floats = groups.gap * GROUP_ROWS,
                 .streams = groups.streams,
                 .columns = groups.columns,
                 .read_pattern = read_pattern_of(product)};
    /* Each tile of a panel prefetches its share of what the next panel is unpacked from. It spreads
       that over its runs as far as it can, since a burst of prefetches stalls. */
    const size_t runs = groups.columns / RUN;
    size_t share = 0;
    tile.ahead = (uintptr_t)packed + matrix->group_bytes;
    if (panel)
        fill_panel(type, panel, packed, groups.columns, is_paired);
    if (panel && product->tokens >= PANEL_TOKENS) {
        share = group_bytes(type, groups.columns) / (product->tokens / tile_tokens);
        tile.ahead_step = MIN(share / runs, CACHE_LINE);
    }
    for (int token = 0; token < product->tokens; token += tile_tokens) {
        const int tokens = MIN(tile_tokens, product->tokens - token);
        const bool from_panel = panel && (tokens == tile_tokens || is_always_unpacked(type));
        tile.weights = from_panel ? (const uint8_t *)panel : packed;
        tile.input = input + token * product->input_bytes;
        tile.output = product->output + token * pitch + row;
        tile.initial = groups.column ? tile.output : bias;
        for (int next = token + tile_tokens; next < MIN(token + 2 * tile_tokens, product->tokens);
             next++)
            PREFETCH(product->output + next * pitch + row);
        for (int t = token; product->destinations && t < token + tokens; t++)
            prefetch_floats(product->destinations[t], row, GROUP_ROWS);
        for (size_t byte = runs * tile.ahead_step; from_panel && byte < share; byte += CACHE_LINE)
            PREFETCH(tile.ahead + byte);
        const Source source = !from_panel ? FROM_PACKED
                              : is_paired ? FROM_PAIRED_PANEL
                                          : FROM_PANEL;
        TILE_KERNELS[tile_type(type)](tokens, source, &tile);
        tile.ahead += share;
    }
}

static void multiply_groups(const Product *product, int first, int end, Panel *panel,
                            bool is_paired) {
    const Type type = product->matrix->type;
    const int columns = product->matrix->columns;
    if (product->tokens >= PANEL_TOKENS) {
        for (int column = 0; column < columns; column += PANEL_COLUMNS)
            for (int group = first; group < end; group++)
                multiply_all_tokens(
                    product, (Groups){group, 1, 0, column, MIN(PANEL_COLUMNS, columns - column)},
                    is_quantized(type) ? panel : NULL, is_paired && can_pair(type));
        return;
    }
    if (is_always_unpacked(type)) {
        for (int group = first; group < end; group++)
            for (int column = 0; column < columns; column += SHORT_PANEL_COLUMNS)
                multiply_all_tokens(
                    product,
                    (Groups){group, 1, 0, column, MIN(SHORT_PANEL_COLUMNS, columns - column)},
                    panel, false);
        return;
    }
    /* Large blocks have too many factors to keep for more than two streams. */
    int streams = FORMATS[type].block_size == LARGEST_BLOCK ? 2 : MOST_STREAMS;
    if (read_pattern_of(product) != SEVERAL_STREAMS)
        streams = 1;
    while (first < end) {
        streams = MIN(streams, end - first);
        int gap = (end - first) / streams;
        for (int group = first; group < first + gap; group++)
            multiply_all_tokens(product, (Groups){group, streams, gap, 0, columns}, NULL, false);
        first += gap * streams;
    }
}
