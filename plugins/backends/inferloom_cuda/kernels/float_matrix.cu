// The matrix kernels for the float type FORMAT, whose products take float32 activations.
// Rows of weights are padded with zeros to whole chunks.

#include "common.cuh"

constexpr int CHUNK = 8;

struct Floats {
    float values[CHUNK];
};
typedef Floats Weights;
typedef Floats Inputs;

struct F32 {
    static DEVICE Floats read(const uint8 *row, int chunk) {
        const float4 a = load<float4>(row + 32 * chunk);
        const float4 b = load<float4>(row + 32 * chunk + 16);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

template <bool IS_BFLOAT> struct SixteenBits {
    static DEVICE Floats read(const uint8 *row, int chunk) {
        const uint4 loaded = load<uint4>(row + 16 * chunk);
        const uint32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        Floats floats;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            const uint16 bits = uint16(words[i / 2] >> i % 2 * 16);
            floats.values[i] =
                IS_BFLOAT ? __uint_as_float(uint32(bits) << 16) : half_to_float(bits);
        }
        return floats;
    }
};
typedef SixteenBits<false> F16;
typedef SixteenBits<true> BF16;

struct F8_E4M3 {
    static DEVICE Floats read(const uint8 *row, int chunk) {
        const uint2 words = load<uint2>(row + 8 * chunk);
        Floats floats;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            const uint32 code = (i < 4 ? words.x : words.y) >> i % 4 * 8;
            const float size =
                (code & 127) == 127 ? __uint_as_float(0x7fc00000) : e4m3_magnitude(code);
            floats.values[i] = code & 128 ? -size : size;
        }
        return floats;
    }
};

DEVICE Weights load_weights(const uint8 *row, const uint8 *, int, int chunk) {
    return FORMAT::read(row, chunk);
}

DEVICE float weight_at(const Weights &weights, int i) {
    return weights.values[i];
}

DEVICE Inputs load_inputs(InputRow row, int columns, int chunk) {
    const uint8 *values = row.bytes + 4 * row.first;
    const int first = chunk * CHUNK;
    const bool is_aligned = row.first % 4 == 0;
    if (is_aligned && first + CHUNK <= columns) {
        return F32::read(values, chunk);
    }
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        inputs.values[i] = first + i < columns ? load<float>(values + 4 * (first + i)) : 0;
    }
    return inputs;
}

DEVICE float dot(const Weights &weights, const Inputs &inputs) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        sum += weights.values[i] * inputs.values[i];
    }
    return sum;
}

#include "experts.cuh"
