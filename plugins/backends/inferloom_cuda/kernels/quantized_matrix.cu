// The matrix kernels for the block format FORMAT, whose products take int8 activations.

#include "codebook_formats.cuh"
#include "int8_rows.cuh"

constexpr int CHUNK = GROUP;
typedef Group Weights;

struct Inputs {
    int4 halves[2];
    float scale;
    float sums[2];
};

template <typename Format = FORMAT>
DEVICE Weights load_weights(const uint8 *row, const uint8 *codebook, int columns, int chunk) {
    const int block = chunk / Format::GROUPS;
    const uint8 *body = row + block * Format::BODY_BYTES;
    const uint8 *remainders = row + columns / GROUP / Format::GROUPS * Format::BODY_BYTES;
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

DEVICE Inputs load_inputs(InputRow row, int, int chunk) {
    const int group = row.first / GROUP + chunk;
    const uint8 *codes = row.bytes + group * GROUP;
    const float4 scaling = load<float4>(row.bytes + row.width + group * sizeof(float4));
    return {{load<int4>(codes), load<int4>(codes + 16)}, scaling.x, {scaling.y, scaling.z}};
}

DEVICE float dot(const Weights &weights, const Inputs &inputs) {
    float products = 0;
    float offsets = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int4 x = inputs.halves[half];
        int sum = __dp4a(int(weights.codes[4 * half]), x.x, 0);
        sum = __dp4a(int(weights.codes[4 * half + 1]), x.y, sum);
        sum = __dp4a(int(weights.codes[4 * half + 2]), x.z, sum);
        sum = __dp4a(int(weights.codes[4 * half + 3]), x.w, sum);
        products += weights.scales[half] * sum;
        offsets += weights.offsets[half] * inputs.sums[half];
    }
    return products * inputs.scale + offsets;
}

#include "experts.cuh"
