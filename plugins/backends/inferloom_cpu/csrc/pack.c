/* Turns rows as a file stores them into the layout that formats.h describes. */
#include <string.h>

#include "grids.h"

INLINE uint32_t stored_quad(const uint8_t *block, Plane plane, int first) {
    int per_byte = 8 / plane.bits;
    int byte = plane.stretch * (first / (plane.stretch * per_byte)) + first % plane.stretch;
    int shift = plane.bits * (first / plane.stretch % per_byte);
    const uint32_t mask = ((1u << plane.bits) - 1) * EACH_BYTE;
    uint32_t word;
    if (plane.stretch == 1) {
        /* Four neighbours in one byte; each moves to the bottom of a byte of its own. */
        word = block[plane.at + byte] >> shift & ((1u << 4 * plane.bits) - 1);
        word |= word << (16 - 2 * plane.bits);
        return (word | word << (8 - plane.bits)) & mask;
    }
    memcpy(&word, block + plane.at + byte, 4);
    return word >> shift & mask;
}

INLINE uint8_t *pack_plane(uint8_t *to, size_t pitch, const uint8_t *block, Plane plane, int first,
                           uint32_t flip) {
    UNROLL
    for (int index = 0; index < plane.bits; index++, to += pitch) {
        uint32_t word = 0;
        UNROLL
        for (int quad = index; quad < QUADS; quad += plane.bits)
            word |= stored_quad(block, plane, first + 4 * quad) << (quad - index);
        word ^= flip;
        memcpy(to, &word, 4);
    }
    return to;
}

INLINE void pack_block(Type type, uint8_t *to, size_t group_rows, size_t row, const uint8_t *block,
                       uint32_t flip) {
    const Format format = FORMATS[type];
    if (!is_quantized(type)) {
        memcpy(to + row * format.block_bytes, block, format.block_bytes);
        return;
    }
    if (type == MXFP4) {
        /* As a float's exponent. The two scales below float32's normal range become zero. */
        to[row] = MAX(block[0], 1) - 1;
        to += group_rows;
    }
    for (int i = 0; i < format.halves.count; i++, to += 2 * group_rows)
        memcpy(to + 2 * row, block + format.halves.at + 2 * i, 2);
    to += 4 * row;
    for (int i = 0; i < format.words.count; i++, to += 4 * group_rows)
        memcpy(to, block + format.words.at + 4 * i, 4);
    /* llama.cpp takes an NVFP4 scale that is a NaN for zero. */
    for (int i = 0; type == NVFP4 && i < 4; i++)
        if (block[i] == 0x7f)
            (to - 4 * group_rows)[i] = 0;
    UNROLL
    for (int first = 0; first < format.block_size; first += RUN) {
        to = pack_plane(to, 4 * group_rows, block, format.low, first, type == Q8_0 ? flip : 0);
        to = pack_plane(to, 4 * group_rows, block, format.high, first, 0);
    }
}

INLINE void pack_group(Type type, uint8_t *to, size_t group_rows, size_t rows, size_t blocks,
                       const uint8_t *stored, uint32_t flip) {
    const size_t block_bytes = FORMATS[type].block_bytes, stride = group_rows * block_bytes;
    /* The hardware prefetcher cannot follow this many rows, so we prefetch the next group. */
    uintptr_t ahead = (uintptr_t)stored + blocks * stride;
    for (size_t block = 0; block < blocks; block++, ahead += stride) {
        for (size_t byte = 0; byte < stride; byte += CACHE_LINE)
            PREFETCH(ahead + byte);
        for (size_t row = 0; row < rows; row++)
            pack_block(type, to, group_rows, row, stored + (row * blocks + block) * block_bytes,
                       flip);
        to += group_rows * packed_block_bytes(type);
    }
}

void pack_rows(const Matrix *matrix, int group_rows, int byte_bias, int first, int count,
               const uint8_t *stored) {
    const Format *format = &FORMATS[matrix->type];
    size_t blocks = matrix->columns / format->block_size;
    for (int done = 0; done < count; done += group_rows) {
        uint8_t *to = matrix->data + (first + done) / group_rows * matrix->group_bytes;
        const uint8_t *from = stored + done * blocks * format->block_bytes;
        int rows = MIN(group_rows, count - done);
        switch (matrix->type) {
#define PACK(type)                                                                                 \
    case type:                                                                                     \
        pack_group(type, to, group_rows, rows, blocks, from, (uint32_t)byte_bias *EACH_BYTE);      \
        break;
            EACH_FLOAT_TYPE(PACK)
            EACH_DIRECT_TYPE(PACK)
            EACH_RARE_TYPE(PACK)
        default:
            pack_grid_group(matrix->type, to, group_rows, rows, blocks, from);
        }
    }
}
