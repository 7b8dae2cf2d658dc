// The plain kernels that read a matrix: products in float32, lookups, and a copy for cuBLAS.
// A header before this file says how a CHUNK of a row is read; _formats.py chooses it.

#include "product.cuh"

// Sums each value across the warp. Sum `i` goes to run `i` of `WARP / COUNT` lanes: at each step a
// lane hands half of its values over, which takes far fewer shuffles than a reduction of each.
template <int COUNT> DEVICE float sum_each(float (&values)[COUNT]) {
#pragma unroll
    for (int half = COUNT / 2; half > 0; half /= 2) {
        const int distance = half * (WARP / COUNT);
        const bool keeps_upper = threadIdx.x & distance;
#pragma unroll
        for (int i = 0; i < half; i++) {
            const float lower = values[i], upper = values[half + i];
            values[i] = (keeps_upper ? upper : lower) +
                        __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, distance);
        }
    }
    return warp_reduce<Sum, WARP / COUNT>(values[0]);
}

// A warp takes one twin for a tile of PAIRS, its lanes taking chunks in turn. Blocks that read the
// same weights are consecutive, so that they share them in the L2 cache.
template <int PAIRS> DEVICE void multiply(const Product &product, int tile_count) {
    const int lane = threadIdx.x % WARP;
    const int first_place = blockIdx.x % tile_count * PAIRS;
    const int twin = blockIdx.x / tile_count * WARPS + threadIdx.x / WARP;
    if (twin >= product.twin_count() || product.pair_at(first_place) < 0) {
        return;
    }
    const int expert = product.expert_of(product.pair_at(first_place));
    const float *inputs[PAIRS];
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        const int pair = product.pair_at(first_place + p);
        inputs[p] = pair < 0 ? nullptr : product.input_of(pair);
    }

    const uint8 *rows[2] = {product.weight_row(expert, twin, 0),
                            product.weight_row(expert, twin, 1)};
    float sums[2][PAIRS] = {};
    float squares[PAIRS] = {};
#pragma unroll(PAIRS *CHUNK == 8 ? 2 : 1)
    for (int chunk = lane; chunk < divide_up(product.columns, CHUNK); chunk += WARP) {
        const Weights first = load_weights(rows[0], product.codebook, product.columns, chunk);
        const Weights second = load_weights(rows[1], product.codebook, product.columns, chunk);
#pragma unroll
        for (int start = 0; start < CHUNK; start += 8) {
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                if (inputs[p]) {
                    const Octet x = product.inputs(inputs[p], chunk * CHUNK + start, squares[p]);
#pragma unroll
                    for (int i = 0; i < 8; i++) {
                        sums[0][p] += weight_at(first, start + i) * x.values[i];
                        sums[1][p] += weight_at(second, start + i) * x.values[i];
                    }
                }
            }
        }
    }

    const float factor = product.norm_weights ? product.norm_factor(sum_each(squares)) : 1;
    const float first = sum_each(sums[0]), second = sum_each(sums[1]);
    const int pair = product.pair_at(first_place + lane / (WARP / PAIRS));
    if (lane % (WARP / PAIRS) == 0 && pair >= 0) {
        product.finish(pair, expert, twin, first * factor, second * factor);
    }
}

KERNEL((WARPS * WARP), 4) multiply_one(Product product, int tile_count) {
    multiply<1>(product, tile_count);
}

KERNEL((WARPS * WARP), 2) multiply_several(Product product, int tile_count) {
    multiply<SEVERAL_PAIRS>(product, tile_count);
}

struct Matrix {
    const uint8 *bytes;
    const uint8 *codebook;
    int row_bytes;
    int columns;

    DEVICE Weights weights(int row, int chunk) const {
        return load_weights(row_of(bytes, row_bytes, row), codebook, columns, chunk);
    }
};

enum Ids { TOKEN_IDS, POSITION_IDS, SEGMENT_IDS };

// A thread takes one chunk.
KERNEL(256)
look_up(int chunks, Matrix matrix, const Row *rows, int ids, float *out, int out_stride) {
    const Element element = element_of_thread(chunks);
    if (element.column >= chunks) {
        return;
    }
    const Row &row = rows[element.row];
    const int id = ids == TOKEN_IDS ? row.token : ids == POSITION_IDS ? row.position : row.segment;
    const Weights weights = matrix.weights(id, element.column);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        if (element.column * CHUNK + i < matrix.columns) {
            row_of(out, out_stride, element.row)[element.column * CHUNK + i] =
                weight_at(weights, i);
        }
    }
}

// Writes rows for cuBLAS, eight halves to a word. A thread takes one chunk.
KERNEL(256) to_halves(int chunks, Matrix matrix, uint4 *out) {
    const Element element = element_of_thread(chunks);
    if (element.column >= chunks) {
        return;
    }
    const Weights weights = matrix.weights(element.row, element.column);
    uint4 *words = row_of(out, chunks * CHUNK / 8, element.row) + element.column * CHUNK / 8;
#pragma unroll
    for (int start = 0; start < CHUNK; start += 8) {
        Octet octet;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            octet.values[i] = weight_at(weights, start + i);
        }
        words[start / 8] = scaled_halves(octet, 1);
    }
}
