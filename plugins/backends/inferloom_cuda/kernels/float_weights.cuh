// How weights of the float type FORMAT are read.
// Rows of weights are padded with zeros to whole chunks.

#include "common.cuh"

constexpr int CHUNK = 8;

struct Floats {
    float values[CHUNK];
};
typedef Floats Weights;

struct F32 {
    static constexpr int BYTES = 4;

    static DEVICE Floats read(const uint8 *row, int chunk) {
        const float4 a = load<float4>(row + 32 * chunk);
        const float4 b = load<float4>(row + 32 * chunk + 16);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

template <bool IS_BFLOAT> struct SixteenBits {
    static constexpr int BYTES = 2;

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
    static constexpr int BYTES = 1;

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

// Weights `i` and `i + 1` as float16.
DEVICE uint32 halves_at(const Weights &weights, int i) {
    return two_halves(weights.values[i], weights.values[i + 1]);
}

DEVICE const uint8 *start_of_chunk(const uint8 *row, int chunk) {
    return row + chunk * CHUNK * FORMAT::BYTES;
}
