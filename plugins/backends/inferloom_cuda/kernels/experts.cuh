// Products with the chosen matrices of a stack. A pair is a token and one of its `used` experts,
// and is numbered `token * used + slot`. The choice is only ever read here, on the device.

#include "matrix.cuh"

// The matrix is the stack's first. `x_width` is its count of columns, or `used` times that.
#define EXPERT_PARAMETERS                                                                          \
    MATRIX_PARAMETERS, const float *scales, const float *biases, const uint8 *__restrict__ x,      \
        int x_row_bytes, int x_width, const float *ids, int id_stride, int used, float *out,       \
        int out_stride

DEVICE Matrix matrix_of_expert(Matrix first, int id) {
    first.bytes = row_of(first.bytes, first.row_bytes, id * first.rows);
    return first;
}

DEVICE float finished(float sum, const float *scales, const float *biases, int rows, int id,
                      int row) {
    return sum * (scales ? scales[id] : 1) + (biases ? row_of(biases, rows, id)[row] : 0);
}

// For few tokens, where an expert seldom has more than one. A block takes some rows for one pair.
KERNEL((WARPS_PER_BLOCK * WARP), 4) multiply_pairs(EXPERT_PARAMETERS, int pairs) {
    // Pairs change fastest, so that those of one expert find its rows in the L2 cache.
    const int token = blockIdx.x % pairs / used;
    const int slot = blockIdx.x % pairs % used;
    const int warp = blockIdx.x / pairs * WARPS_PER_BLOCK + threadIdx.x / WARP;
    const int first_row = warp * ROWS_PER_WARP;
    if (first_row >= rows) {
        return;
    }
    const int id = int(row_of(ids, id_stride, token)[slot]);
    const InputRow inputs = {row_of(x, x_row_bytes, token), x_width, slot * columns % x_width};
    const float sum = sum_across_warp<1>(matrix_of_expert(MATRIX, id), first_row, inputs, 0, 1);
    const int row = first_row + threadIdx.x % WARP;
    if (row < min(first_row + ROWS_PER_WARP, rows)) {
        row_of(out, out_stride, token)[slot * rows + row] =
            finished(sum, scales, biases, rows, id, row);
    }
}

// For many tokens. A block takes some rows for one of the tiles that `sort_pairs` made, and unpacks
// each weight once for all its pairs. A thread has rows of its own, so a warp reads each input at
// one address and has nothing to reduce.
KERNEL((WARPS_PER_BLOCK * WARP), 2)
multiply_tiles(EXPERT_PARAMETERS, const int *tiles, int tile_count) {
    __shared__ int tokens[PAIRS_PER_TILE];
    __shared__ int slots[PAIRS_PER_TILE];
    const int *tile = row_of(tiles, PAIRS_PER_TILE, blockIdx.x % tile_count);
    int count = 0;
    while (count < PAIRS_PER_TILE && tile[count] >= 0) {
        count++;
    }
    if (threadIdx.x < count) {
        tokens[threadIdx.x] = tile[threadIdx.x] / used;
        slots[threadIdx.x] = tile[threadIdx.x] % used;
    }
    __syncthreads();
    const int warp = blockIdx.x / tile_count * WARPS_PER_BLOCK + threadIdx.x / WARP;
    const int first_row = warp * WARP * ROWS_PER_THREAD + threadIdx.x % WARP;
    if (count == 0 || first_row >= rows) {
        return;
    }

    const int id = int(row_of(ids, id_stride, tokens[0])[slots[0]]);
    const Matrix matrix = matrix_of_expert(MATRIX, id);
    const int part_stride = x_width == columns ? 0 : columns;
    float sums[PAIRS_PER_TILE][ROWS_PER_THREAD] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < divide_up(columns, CHUNK); chunk++) {
        Weights weights[ROWS_PER_THREAD];
#pragma unroll
        for (int r = 0; r < ROWS_PER_THREAD; r++) {
            weights[r] = matrix.weights(min(first_row + r * WARP, rows - 1), chunk);
        }
#pragma unroll
        for (int p = 0; p < PAIRS_PER_TILE; p++) {
            if (p < count) {
                const InputRow row = {row_of(x, x_row_bytes, tokens[p]), x_width,
                                      slots[p] * part_stride};
                const Inputs inputs = load_inputs(row, columns, chunk);
#pragma unroll
                for (int r = 0; r < ROWS_PER_THREAD; r++) {
                    sums[p][r] += dot(weights[r], inputs);
                }
            }
        }
    }
#pragma unroll
    for (int p = 0; p < PAIRS_PER_TILE; p++) {
#pragma unroll
        for (int r = 0; r < ROWS_PER_THREAD; r++) {
            const int row = first_row + r * WARP;
            if (p < count && row < rows) {
                row_of(out, out_stride, tokens[p])[slots[p] * rows + row] =
                    finished(sums[p][r], scales, biases, rows, id, row);
            }
        }
    }
}
