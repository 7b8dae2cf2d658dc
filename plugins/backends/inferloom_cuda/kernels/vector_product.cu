// A product of quantized weights with one vector, as int8. _formats.py defines the capitalised
// sizes.
//
// Each block quantizes the vector for itself, which saves a launch. So that this happens seldom,
// there are only as many blocks as the GPU runs at once, and each takes many rows.

#include "product.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int MOST_CHUNKS = MOST_COLUMNS / CHUNK;
constexpr int CACHE_LINE = 128;

// Two formats take so many registers to unpack that four of their chunks would spill some.
template <typename Format> constexpr int CHUNKS_IN_FLIGHT = 4;
template <> [[maybe_unused]] constexpr int CHUNKS_IN_FLIGHT<Q3_K> = 2;
template <> [[maybe_unused]] constexpr int CHUNKS_IN_FLIGHT<Q6_K> = 2;

// A chunk's two halves lie apart, so that lanes which read consecutive chunks hit different banks.
struct QuantizedVector {
    int4 codes[2][MOST_CHUNKS];
    float sums[2][MOST_CHUNKS];
    float scales[MOST_CHUNKS];
};

// Four lanes take a chunk. Returns this thread's part of the sum of squares.
DEVICE float quantize(const Product &product, const float *input, QuantizedVector &vector) {
    float squares = 0;
    const int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int octet = threadIdx.x; 8 * (octet - lane) < product.columns; octet += THREADS) {
        const Octet x = product.inputs(input, 8 * octet, squares);
        const float scale = __int_as_float(warp_reduce<Maximum, 4>(largest_size(x, 0))) / 127;
        const float factor = scale > LEAST_SIZE ? 1 / scale : 0;
        uint32 words[2] = {};
        int sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int code = __float2int_rn(x.values[i] * factor);
            words[i / 4] |= uint32(code & 255) << i % 4 * 8;
            sum += code;
        }
        sum = warp_reduce<Sum, 2>(sum);
        const int chunk = octet / 4, half = octet / 2 % 2;
        reinterpret_cast<uint2 *>(&vector.codes[half][chunk])[octet % 2] = {words[0], words[1]};
        if (octet % 2 == 0) {
            vector.sums[half][chunk] = scale * sum;
        }
        if (octet % 4 == 0) {
            vector.scales[chunk] = scale;
        }
    }
    return squares;
}

DEVICE float dot(const Weights &weights, const QuantizedVector &vector, int chunk) {
    float products = 0;
    float offsets = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int4 x = vector.codes[half][chunk];
        int sum = __dp4a(int(weights.codes[4 * half]), x.x, 0);
        sum = __dp4a(int(weights.codes[4 * half + 1]), x.y, sum);
        sum = __dp4a(int(weights.codes[4 * half + 2]), x.z, sum);
        sum = __dp4a(int(weights.codes[4 * half + 3]), x.w, sum);
        products += weights.scales[half] * sum;
        offsets += weights.offsets[half] * vector.sums[half][chunk];
    }
    return products * vector.scales[chunk] + offsets;
}

// The grid's x is pairs by parts. The parts take the twins in turn, a warp to each.
KERNEL(THREADS, BLOCKS_PER_MULTIPROCESSOR) multiply_vector(Product product) {
    __shared__ QuantizedVector vector;
    __shared__ float partial_sums[WARP];
    const int lane = threadIdx.x % WARP;
    const int pair = blockIdx.x % product.pair_count;
    const int expert = product.expert_of(pair);
    const int parts = gridDim.x / product.pair_count;
    const int first_twin = threadIdx.x / WARP * parts + blockIdx.x / product.pair_count;

    // Memory would otherwise stand idle while the vector is quantized.
    if (first_twin < product.twin_count() && lane / 2 * CACHE_LINE < product.row_bytes) {
        prefetch(product.weight_row(expert, first_twin, lane % 2) + lane / 2 * CACHE_LINE);
    }
    const float squares = quantize(product, product.input_of(pair), vector);
    const float factor = product.norm_factor(block_reduce<Sum>(squares, 0.0f, partial_sums));

#pragma unroll 1
    for (int twin = first_twin; twin < product.twin_count(); twin += WARPS * parts) {
        const uint8 *rows[2] = {product.weight_row(expert, twin, 0),
                                product.weight_row(expert, twin, 1)};
        float sums[2] = {};
#pragma unroll(CHUNKS_IN_FLIGHT<FORMAT>)
        for (int chunk = lane; chunk < product.columns / CHUNK; chunk += WARP) {
#pragma unroll
            for (int side = 0; side < 2; side++) {
                sums[side] +=
                    dot(load_weights(rows[side], product.codebook, product.columns, chunk), vector,
                        chunk);
            }
        }
        const float first = warp_reduce<Sum>(sums[0]), second = warp_reduce<Sum>(sums[1]);
        if (lane == 0) {
            product.finish(pair, expert, twin, first * factor, second * factor);
        }
    }
}
