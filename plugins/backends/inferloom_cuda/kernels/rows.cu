// The ops that treat each row on its own, matrices aside. Where a kernel takes `int8_rows`, it
// writes its result there too, if they are given.

#include "int8_rows.cuh"
#include "rope.cuh"

enum Activation { SILU, RELU, TANH, GELU_ERF, GELU_TANH };

DEVICE float activated(float x, int kind) {
    switch (kind) {
    case SILU:
        return x / (1 + expf(-x));
    case RELU:
        return x < 0 ? 0 : x;
    case TANH:
        return tanhf(x);
    case GELU_ERF:
        return x / 2 * (1 + erff(x * 0.70710678f));
    default:
        return x / 2 * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    }
}

// Multiplies the result by `factors`, if they are given.
KERNEL(256)
activate(int width, float *out, int out_stride, uint8 *int8_rows, const float *x, int x_stride,
         const float *factors, int factor_stride, int kind) {
    const Cell cell = cell_of_thread(width);
    if (cell.column >= width) {
        return;
    }
    float value = activated(row_of(x, x_stride, cell.row)[cell.column], kind);
    if (factors) {
        value *= row_of(factors, factor_stride, cell.row)[cell.column];
    }
    row_of(out, out_stride, cell.row)[cell.column] = value;
    write_int8(int8_rows, width, cell, value);
}

KERNEL(256)
combine(int width, float *out, int out_stride, const float *x, int x_stride, const float *y,
        int y_stride, int is_product) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        const float a = row_of(x, x_stride, cell.row)[cell.column];
        const float b = row_of(y, y_stride, cell.row)[cell.column];
        row_of(out, out_stride, cell.row)[cell.column] = is_product ? a * b : a + b;
    }
}

KERNEL(256)
affine(int width, float *out, int out_stride, const float *x, int x_stride, const float *scales,
       const float *shifts) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        row_of(out, out_stride, cell.row)[cell.column] =
            row_of(x, x_stride, cell.row)[cell.column] * scales[cell.column] + shifts[cell.column];
    }
}

// Takes only the `selected` rows, if they are given. Its pointers need not be aligned.
KERNEL(256)
copy_rows(int width, float *out, int out_stride, const float *x, int x_stride,
          const int *selected) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        const int source = selected ? selected[cell.row] : cell.row;
        row_of(out, out_stride, cell.row)[cell.column] = row_of(x, x_stride, source)[cell.column];
    }
}

KERNEL(256) quantize(int width, const float *x, int x_stride, uint8 *int8_rows) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        write_int8(int8_rows, width, cell, row_of(x, x_stride, cell.row)[cell.column]);
    }
}

KERNEL(256)
turn_heads(int width, float *out, int out_stride, const float *x, int x_stride, const Row *rows,
           int head_size, const float *frequencies, int pairs, int is_adjacent, float magnitude) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        const Rope rope = {frequencies, pairs, is_adjacent, magnitude};
        const int index = cell.column % head_size;
        const float *head = row_of(x, x_stride, cell.row) + cell.column - index;
        row_of(out, out_stride, cell.row)[cell.column] =
            rope.turned(head, index, rows[cell.row].position);
    }
}

// A block takes one run of `size` values. `int8_rows` need runs as wide as the row.
KERNEL(1024)
normalize(int width, float *out, int out_stride, uint8 *int8_rows, const float *x, int x_stride,
          int size, const float *gains, const float *bias, float epsilon, int subtracts_mean) {
    __shared__ float partial_sums[WARP];
    const int row = blockIdx.x / (width / size);
    const int first_column = blockIdx.x % (width / size) * size;
    const float *run = row_of(x, x_stride, row) + first_column;

    float mean = 0;
    if (subtracts_mean) {
        for (int i = threadIdx.x; i < size; i += blockDim.x) {
            mean += run[i];
        }
        mean = block_reduce<Sum>(mean, 0.0f, partial_sums) / size;
    }
    float squares = 0;
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
        squares += (run[i] - mean) * (run[i] - mean);
    }
    squares = block_reduce<Sum>(squares, 0.0f, partial_sums);
    const float factor = 1 / sqrtf(squares / size + epsilon);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
        const float value = (run[i] - mean) * factor * gains[i] + (bias ? bias[i] : 0);
        row_of(out, out_stride, row)[first_column + i] = value;
        write_int8(int8_rows, width, {row, i}, value);
    }
}

// Prepares a product in float16, whose range T5's activations exceed. A block takes one row.
KERNEL(1024)
to_scaled_halves(int width, uint16 *halves, int half_stride, float *row_scales, const float *x,
                 int x_stride) {
    __shared__ float partial_peaks[WARP];
    const float *row = row_of(x, x_stride, blockIdx.x);
    float peak = 1e-30f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        peak = max(peak, fabsf(row[i]));
    }
    const float scale = block_reduce<Maximum>(peak, 0.0f, partial_peaks) / 16384;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        row_of(halves, half_stride, blockIdx.x)[i] = float_to_half(row[i] / scale);
    }
    if (threadIdx.x == 0) {
        row_scales[blockIdx.x] = scale;
    }
}

// Applies whichever of the three is given to what cuBLAS wrote.
KERNEL(256)
finish_product(int width, float *out, int out_stride, const float *row_scales, const float *bias,
               const float *residual, int residual_stride) {
    const Cell cell = cell_of_thread(width);
    if (cell.column < width) {
        float &value = row_of(out, out_stride, cell.row)[cell.column];
        value = value * (row_scales ? row_scales[cell.row] : 1) + (bias ? bias[cell.column] : 0) +
                (residual ? row_of(residual, residual_stride, cell.row)[cell.column] : 0);
    }
}

struct Choice {
    int argmax;
    float logprob;
};

// A block takes one row. Without `targets` it leaves the log-probability out.
KERNEL(1024)
read_out(int width, const float *logits, int stride, const int *targets, Choice *choices) {
    __shared__ float partial_floats[WARP];
    __shared__ int partial_columns[WARP];
    const float *row = row_of(logits, stride, blockIdx.x);

    float best = minus_infinity();
    int best_column = threadIdx.x;
    bool saw_nan = false;
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const float value = row[i];
        saw_nan |= value != value;
        if (value > best) {
            best = value;
            best_column = i;
        }
    }
    const float peak = block_reduce<Maximum>(best, minus_infinity(), partial_floats);
    const int candidate = saw_nan ? -1 : best == peak ? best_column : width;
    Choice choice = {block_reduce<Minimum>(candidate, width, partial_columns), 0};

    if (targets) {
        float total = 0;
        for (int i = threadIdx.x; i < width; i += blockDim.x) {
            total += expf(row[i] - peak);
        }
        total = block_reduce<Sum>(total, 0.0f, partial_floats);
        choice.logprob = row[targets[blockIdx.x]] - peak - logf(total);
    }
    if (threadIdx.x == 0) {
        choices[blockIdx.x] = choice;
    }
}
