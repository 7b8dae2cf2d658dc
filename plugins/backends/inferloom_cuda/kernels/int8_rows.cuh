// Activations as int8, for products with quantized weights. A row of `width` values is that many
// codes, and then a float4 for each group of 32: the group's scale, and the sums of its two halves.

#include "common.cuh"

constexpr int GROUP = 32;

struct Code {
    int code;
    float scale;
};

// Each lane passes one value of a group.
DEVICE Code quantize_across_warp(float value) {
    // Compared as integers a NaN is the greatest, so it reaches the scale and is not lost.
    const int largest = warp_reduce<Maximum>(__float_as_int(value) & 0x7fffffff);
    const float scale = __int_as_float(largest) / 127;
    return {scale > 0 ? __float2int_rn(value / scale) : 0, scale};
}

DEVICE int int8_row_bytes(int width) {
    return width + width / GROUP * int(sizeof(float4));
}

// Does nothing without `rows`. With them, whole warps must call it, on consecutive columns.
DEVICE void write_int8(uint8 *rows, int width, Element element, float value) {
    if (!rows) {
        return;
    }
    const Code quantized = quantize_across_warp(value);
    const int own_half = warp_reduce<Sum, GROUP / 2>(quantized.code);
    const int other_half = __shfl_xor_sync(ALL_LANES, own_half, GROUP / 2);
    uint8 *row = row_of(rows, int8_row_bytes(width), element.row);
    row[element.column] = uint8(quantized.code);
    if (element.column % GROUP == 0) {
        const float scale = quantized.scale;
        reinterpret_cast<float4 *>(row + width)[element.column / GROUP] =
            make_float4(scale, scale * own_half, scale * other_half, 0);
    }
}
