// The row-wise ops, other than products and lookups.

#include "activation.cuh"
#include "rope.cuh"

// Multiplies the result by `factors`, if they are given.
KERNEL(256)
activate(int width, float *out, int out_stride, const float *x, int x_stride, const float *factors,
         int factor_stride, int kind) {
    const Element element = element_of_thread(width);
    if (element.column >= width) {
        return;
    }
    float value = activated(row_of(x, x_stride, element.row)[element.column], kind);
    if (factors) {
        value *= row_of(factors, factor_stride, element.row)[element.column];
    }
    row_of(out, out_stride, element.row)[element.column] = value;
}

KERNEL(256)
combine(int width, float *out, int out_stride, const float *x, int x_stride, const float *y,
        int y_stride, int is_product) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        const float a = row_of(x, x_stride, element.row)[element.column];
        const float b = row_of(y, y_stride, element.row)[element.column];
        row_of(out, out_stride, element.row)[element.column] = is_product ? a * b : a + b;
    }
}

KERNEL(256)
affine(int width, float *out, int out_stride, const float *x, int x_stride, const float *scales,
       const float *shifts) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        row_of(out, out_stride, element.row)[element.column] =
            row_of(x, x_stride, element.row)[element.column] * scales[element.column] +
            shifts[element.column];
    }
}

// `min` and `max` would lose a NaN.
KERNEL(256)
clamp_values(int width, float *out, int out_stride, const float *x, int x_stride, float low,
             float high) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        const float value = row_of(x, x_stride, element.row)[element.column];
        row_of(out, out_stride, element.row)[element.column] = value < low    ? low
                                                               : value > high ? high
                                                                              : value;
    }
}

KERNEL(256)
repeat_values(int width, float *out, int out_stride, const float *x, int x_stride, int times) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        row_of(out, out_stride, element.row)[element.column] =
            row_of(x, x_stride, element.row)[element.column / times];
    }
}

// Takes only the `selected` rows, if they are given. Its pointers need not be aligned.
KERNEL(256)
copy_rows(int width, float *out, int out_stride, const float *x, int x_stride,
          const int *selected) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        const int source = selected ? selected[element.row] : element.row;
        row_of(out, out_stride, element.row)[element.column] =
            row_of(x, x_stride, source)[element.column];
    }
}

// Copies each head of `size` values to column `start` of a head of `pitch` values.
KERNEL(256)
place_heads(int width, const float *x, int x_stride, float *out, int out_stride, int size,
            int start, int pitch) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        const int column = element.column / size * pitch + start + element.column % size;
        row_of(out, out_stride, element.row)[column] =
            row_of(x, x_stride, element.row)[element.column];
    }
}

KERNEL(256)
rotate_heads(int width, float *out, int out_stride, const float *x, int x_stride, const Row *rows,
             int head_size, Rope rope) {
    const Element element = element_of_thread(width);
    if (element.column < width) {
        const int index = element.column % head_size;
        const float *head = row_of(x, x_stride, element.row) + element.column - index;
        row_of(out, out_stride, element.row)[element.column] =
            rope.rotated(head, index, rows[element.row].position);
    }
}

// A block normalizes `size` values.
KERNEL(1024)
normalize(int width, float *out, int out_stride, const float *x, int x_stride, int size,
          const float *weight, const float *bias, float epsilon, int subtracts_mean) {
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
        row_of(out, out_stride, row)[first_column + i] =
            (run[i] - mean) * factor * weight[i] + (bias ? bias[i] : 0);
    }
}
