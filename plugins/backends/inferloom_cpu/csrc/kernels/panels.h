/* Unpacks quantized weights into panels, for products and for lookups. */
#pragma once

/* A byte of TQ1_0 is a fraction with five ternary digits, and tripling it carries out the first.
   The digits of a word's bytes are quads that lie 8, 4 or 1 apart. */
INLINE void unpack_ternary_digits(uint8_t *panel, const uint8_t *words, int v) {
    for (int word = 0; word < FORMATS[TQ1_0].words.count; word++) {
        const int first = word < 8 ? word : word < 12 ? 32 + word : 60;
        const int step = word < 8 ? 8 : word < 12 ? 4 : 1;
        Ints even = word_at(words + v * sizeof(Ints), word), odd = shift_right(even, 8);
        for (int quad = first; quad < MIN(first + 5 * step, LARGEST_BLOCK / 4); quad += step) {
            even = move_bits(even, 0, 8, 0, EACH_HALF);
            odd = move_bits(odd, 0, 8, 0, EACH_HALF);
            even = add_ints(even, add_ints(even, even));
            odd = add_ints(odd, add_ints(odd, odd));
            PanelRun *to = (PanelRun *)(panel + quad / QUADS * panel_run_bytes(TQ1_0));
            to->quads[quad % QUADS][v] =
                bit_or(move_bits(even, 8, 2, 0, EACH_HALF), move_bits(odd, 8, 2, 8, EACH_HALF));
        }
    }
}

INLINE void unpack_block(Type type, uint8_t *panel, const uint8_t *block) {
    Factors factors[LARGEST_BLOCK / 16];
    unpack_factors(type, block, factors);
    for (int v = 0; type == TQ1_0 && v < GROUP_VECTORS; v++)
        unpack_ternary_digits(panel, block + 2 * GROUP_ROWS, v);
    const uint8_t *packed = block + GROUP_ROWS * header_bytes(type);
    for (int run = 0; run < FORMATS[type].block_size / RUN; run++) {
        PanelRun *to = (PanelRun *)panel;
        if (is_always_unpacked(type))
            prefetch_share(type, block, run);
        UNROLL
        for (int i = 0; i < QUADS * GROUP_VECTORS; i++) {
            int quad = i / GROUP_VECTORS, v = i % GROUP_VECTORS;
            if (type != TQ1_0)
                to->quads[quad][v] = unpack_quad(type, packed, quad, v);
        }
        for (int sub_block = 0; sub_block < sub_blocks_per_run(type); sub_block++) {
            const Factors *from = &factors[run * sub_blocks_per_run(type) + sub_block];
            for (int v = 0; v < GROUP_VECTORS; v++) {
                to->factors[sub_block].scale[v] = from->scale[v];
                if (has_minimum(type))
                    to->factors[sub_block].minimum[v] = from->minimum[v];
            }
        }
        packed += GROUP_ROWS * run_bytes(type);
        panel += panel_run_bytes(type);
    }
}

INLINE void unpack_panel_as(Type type, uint8_t *panel, const uint8_t *packed, int columns) {
    for (int column = 0; column < columns; column += FORMATS[type].block_size) {
        if (has_grid(type))
            unpack_grid_block(type, panel, packed);
        else
            unpack_block(type, panel, packed);
        packed += GROUP_ROWS * packed_block_bytes(type);
        panel += FORMATS[type].block_size / RUN * panel_run_bytes(type);
    }
}

#define DEFINE_UNPACK(type)                                                                        \
    static void unpack_panel_##type(uint8_t *panel, const uint8_t *packed, int columns) {          \
        unpack_panel_as(type, panel, packed, columns);                                             \
    }
EACH_QUANTIZED_TYPE(DEFINE_UNPACK)

#define NAME_UNPACK(type) [type] = unpack_panel_##type,
static void (*const UNPACK_PANEL[])(uint8_t *, const uint8_t *,
                                    int) = {EACH_QUANTIZED_TYPE(NAME_UNPACK)};

static void read_quantized_block(Type type, const uint8_t *block, int lane, float *out) {
    Ints panel[BLOCK_RUNS * (sizeof(PanelRun) + 2 * sizeof(Factors)) / sizeof(Ints)];
    const int size = FORMATS[type].block_size, sub_size = FORMATS[type].sub_block_size;
    UNPACK_PANEL[type]((uint8_t *)panel, block, size);
    for (int first = 0; first < size; first += sub_size) {
        const PanelRun *run =
            (const void *)((uint8_t *)panel + first / RUN * panel_run_bytes(type));
        const Factors *factors = &run->factors[first % RUN / sub_size];
        float scale, minimum = 0;
        memcpy(&scale, (const uint8_t *)factors->scale + 4 * lane, 4);
        if (has_minimum(type))
            memcpy(&minimum, (const uint8_t *)factors->minimum + 4 * lane, 4);
        uint8_t bytes[RUN];
        for (int quad = 0; quad < QUADS; quad++)
            memcpy(bytes + 4 * quad, (const uint8_t *)run->quads[quad] + 4 * lane, 4);
        for (int i = first; i < first + sub_size; i++) {
            int8_t value = (int8_t)(bytes[place_in_run(type, i % RUN)] - center_of(type));
            out[i] = scale * (float)value + minimum;
        }
    }
}

/* Dequantizes one row, so that a matrix that is also an embedding table is stored only once. */
static void read_row(const Matrix *matrix, int row, float *out) {
    const Type type = matrix->type;
    const int lane = row % GROUP_ROWS;
    const uint8_t *block = matrix->data + row / GROUP_ROWS * matrix->group_bytes;
    const int columns = matrix->columns;
    if (type == F32) {
        for (int i = 0; i < columns; i++)
            out[i] = ((const float *)block)[(size_t)i * GROUP_ROWS + lane];
    } else if (type == F8_E4M3) {
        for (int i = 0; i < columns; i++)
            out[i] = f8_to_float(block[(size_t)i * GROUP_ROWS + lane]);
    } else if (!is_quantized(type)) {
        for (int i = 0; i < columns; i++) {
            uint16_t bits = ((const uint16_t *)block)[(size_t)i * GROUP_ROWS + lane];
            out[i] = type == F16 ? half_to_float(bits) : float_from_bits((uint32_t)bits << 16);
        }
    } else {
        for (size_t byte = 0; byte < matrix->group_bytes; byte += CACHE_LINE)
            PREFETCH(block + byte);
        for (int i = 0; i < columns; i += FORMATS[type].block_size) {
            read_quantized_block(type, block, lane, out + i);
            block += GROUP_ROWS * packed_block_bytes(type);
        }
    }
}
