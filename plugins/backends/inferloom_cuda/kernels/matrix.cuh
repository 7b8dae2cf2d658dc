// The kernels that read a matrix. The file that includes this one says how a CHUNK of a row is
// loaded, and how it is multiplied. _formats.py defines the capitalised sizes.

struct Matrix {
    const uint8 *bytes;
    const uint8 *codebook;
    int row_bytes;
    int rows;
    int columns;

    DEVICE Weights weights(int row, int chunk) const {
        return load_weights(row_of(bytes, row_bytes, row), codebook, columns, chunk);
    }
};

// A kernel is given a matrix as these parameters.
#define MATRIX_PARAMETERS                                                                          \
    const uint8 *__restrict__ bytes, const uint8 *__restrict__ codebook, int row_bytes, int rows,  \
        int columns
#define MATRIX (Matrix{bytes, codebook, row_bytes, rows, columns})

// A warp sums ROWS_PER_WARP rows for up to TOKENS tokens, its lanes taking chunks in turn. Each sum
// goes to a lane of its own, token after token, so that all are finished and written at once.
template <int TOKENS>
DEVICE float sum_across_warp(const Matrix &matrix, int first_row, InputRow x, int x_row_bytes,
                             int token_count) {
    const int lane = threadIdx.x % WARP;
    const int rows = matrix.rows;
    float sums[TOKENS][ROWS_PER_WARP] = {};
#pragma unroll(TOKENS == 1 ? 2 : 1)
    for (int chunk = lane; chunk < divide_up(matrix.columns, CHUNK); chunk += WARP) {
        Weights weights[ROWS_PER_WARP];
#pragma unroll
        for (int r = 0; r < ROWS_PER_WARP; r++) {
            weights[r] = matrix.weights(min(first_row + r, rows - 1), chunk);
        }
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            if (t < token_count) {
                const InputRow token = {row_of(x.bytes, x_row_bytes, t), x.width, x.first};
                const Inputs inputs = load_inputs(token, matrix.columns, chunk);
#pragma unroll
                for (int r = 0; r < ROWS_PER_WARP; r++) {
                    sums[t][r] += dot(weights[r], inputs);
                }
            }
        }
    }

    static_assert(TOKENS * ROWS_PER_WARP <= WARP, "a lane for each sum");
    float own_sum = 0;
#pragma unroll
    for (int i = 0; i < TOKENS * ROWS_PER_WARP; i++) {
        if (i / ROWS_PER_WARP < token_count) {
            const float sum = warp_reduce<Sum>(sums[i / ROWS_PER_WARP][i % ROWS_PER_WARP]);
            own_sum = lane == i ? sum : own_sum;
        }
    }
    return own_sum;
}

template <int TOKENS>
DEVICE void multiply(const Matrix &matrix, const uint8 *x, int x_row_bytes, int tokens,
                     const float *bias, const float *residual, int residual_stride, float *out,
                     int out_stride) {
    // Blocks that read the same weights are consecutive, so that they share them in the L2 cache.
    const int token_tiles = divide_up(tokens, TOKENS);
    const int first_token = blockIdx.x % token_tiles * TOKENS;
    const int token_count = TOKENS == 1 ? 1 : min(TOKENS, tokens - first_token);
    const int warp = blockIdx.x / token_tiles * WARPS_PER_BLOCK + threadIdx.x / WARP;
    const int first_row = warp * ROWS_PER_WARP;
    const int lane = threadIdx.x % WARP;
    const int rows = matrix.rows;
    if (first_row >= rows) {
        return;
    }
    const InputRow inputs = {row_of(x, x_row_bytes, first_token), matrix.columns, 0};
    const float sum = sum_across_warp<TOKENS>(matrix, first_row, inputs, x_row_bytes, token_count);
    const int token = first_token + lane / ROWS_PER_WARP;
    const int row = first_row + lane % ROWS_PER_WARP;
    if (token < first_token + token_count && row < rows) {
        row_of(out, out_stride, token)[row] =
            sum + (bias ? bias[row] : 0) +
            (residual ? row_of(residual, residual_stride, token)[row] : 0);
    }
}

// The bound of four blocks to a multiprocessor keeps the compiler from spilling registers.
#define MULTIPLY_KERNEL(name, tokens_at_once)                                                      \
    KERNEL((WARPS_PER_BLOCK * WARP), 4)                                                            \
    name(MATRIX_PARAMETERS, const uint8 *__restrict__ x, int x_row_bytes, int tokens,              \
         const float *bias, const float *residual, int residual_stride, float *out,                \
         int out_stride) {                                                                         \
        multiply<tokens_at_once>(MATRIX, x, x_row_bytes, tokens, bias, residual, residual_stride,  \
                                 out, out_stride);                                                 \
    }

MULTIPLY_KERNEL(multiply_one, 1)
MULTIPLY_KERNEL(multiply_several, TOKENS_PER_WARP)

enum Ids { TOKEN_IDS, POSITION_IDS, SEGMENT_IDS };

// A thread takes one chunk.
KERNEL(256)
look_up(int chunks, MATRIX_PARAMETERS, const Row *step_rows, int ids, float *out, int out_stride) {
    const Element element = element_of_thread(chunks);
    if (element.column >= chunks) {
        return;
    }
    const Row &row = step_rows[element.row];
    const int id = ids == TOKEN_IDS ? row.token : ids == POSITION_IDS ? row.position : row.segment;
    const Weights weights = MATRIX.weights(id, element.column);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        if (element.column * CHUNK + i < columns) {
            row_of(out, out_stride, element.row)[element.column * CHUNK + i] =
                weight_at(weights, i);
        }
    }
}

DEVICE uint32 two_halves(const Weights &weights, int i) {
    const uint32 second = float_to_half(weight_at(weights, i + 1));
    return float_to_half(weight_at(weights, i)) | second << 16;
}

// Writes rows for cuBLAS, eight halves to a word. A thread takes one chunk.
KERNEL(256)
to_halves(int chunks, MATRIX_PARAMETERS, uint4 *out) {
    const Element element = element_of_thread(chunks);
    if (element.column >= chunks) {
        return;
    }
    const Weights weights = MATRIX.weights(element.row, element.column);
    uint4 *words = row_of(out, chunks * CHUNK / 8, element.row) + element.column * CHUNK / 8;
#pragma unroll
    for (int i = 0; i < CHUNK; i += 8) {
        words[i / 8] = make_uint4(two_halves(weights, i), two_halves(weights, i + 2),
                                  two_halves(weights, i + 4), two_halves(weights, i + 6));
    }
}
