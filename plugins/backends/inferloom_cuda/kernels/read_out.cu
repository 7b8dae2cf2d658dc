// What a step returns in place of whole rows of logits.

#include "common.cuh"

struct Readout {
    int argmax;
    float logprob;
};

// A block takes one row. Without `targets` it leaves the log-probability out.
KERNEL(1024)
read_out(int width, const float *logits, int stride, const int *targets, Readout *readouts) {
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
    const float maximum = block_reduce<Maximum>(best, minus_infinity(), partial_floats);
    const int candidate = saw_nan ? -1 : best == maximum ? best_column : width;
    Readout readout = {block_reduce<Minimum>(candidate, width, partial_columns), 0};

    if (targets) {
        float total = 0;
        for (int i = threadIdx.x; i < width; i += blockDim.x) {
            total += expf(row[i] - maximum);
        }
        total = block_reduce<Sum>(total, 0.0f, partial_floats);
        readout.logprob = row[targets[blockIdx.x]] - maximum - logf(total);
    }
    if (threadIdx.x == 0) {
        readouts[blockIdx.x] = readout;
    }
}
