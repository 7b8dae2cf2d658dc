// How weights of the block format FORMAT are read.

#include "codebook_formats.cuh"
#include "instructions.cuh"

#define ROWS_HAVE_WHOLE_OCTETS

constexpr int CHUNK = 32;
typedef Group Weights;

template <typename Format = FORMAT>
DEVICE Weights load_weights(const uint8 *row, const uint8 *codebook, int columns, int chunk) {
    const int block = chunk / Format::GROUPS;
    const uint8 *body = row + block * Format::BODY_BYTES;
    const uint8 *remainders = row + columns / CHUNK / Format::GROUPS * Format::BODY_BYTES;
    const uint8 *remainder = remainders + block * Format::REMAINDER_BYTES;
    Group group = {};
    if constexpr (Format::HAS_CODEBOOK) {
        Format::unpack({group, codebook}, body, remainder, chunk % Format::GROUPS);
    } else {
        Format::unpack(group, body, remainder, chunk % Format::GROUPS);
    }
    return group;
}

DEVICE float weight_at(const Weights &weights, int i) {
    const int code = int8(weights.codes[i / 4] >> i % 4 * 8);
    return weights.scales[i / 16] * code + weights.offsets[i / 16];
}

// Weights `i` and `i + 1` as float16. Below the byte 0x64, a byte `n` reads as 1024 + n, which
// takes fewer instructions than a conversion.
DEVICE uint32 halves_at(const Weights &weights, int i) {
    constexpr uint32 ONES = 0x3c003c00;
    constexpr uint32 MINUS_1152 = 0xe480e480;
    const uint32 plus_128 = weights.codes[i / 4] ^ 0x80 * EACH_BYTE;
    const uint32 plus_1152 = __byte_perm(plus_128, 0x64, i % 4 ? 0x4342 : 0x4140);
    const uint32 codes = multiply_add_halves(plus_1152, ONES, MINUS_1152);
    const float scale = weights.scales[i / 16], offset = weights.offsets[i / 16];
    return multiply_add_halves(codes, two_halves(scale, scale), two_halves(offset, offset));
}

DEVICE const uint8 *start_of_chunk(const uint8 *row, int chunk) {
    return row + chunk / FORMAT::GROUPS * FORMAT::BODY_BYTES;
}
