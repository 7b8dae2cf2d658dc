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

struct Candidate {
    float value;
    int column;
};

DEVICE bool ranks_before(Candidate a, Candidate b) {
    return a.value > b.value || (a.value == b.value && a.column < b.column);
}

// The best, after `taken`, of the columns `first`, `first + step` and so on.
DEVICE Candidate best_after(Candidate taken, const float *row, int width, int first, int step) {
    Candidate best = {minus_infinity(), width};
#pragma unroll 8
    for (int i = first; i < width; i += step) {
        const Candidate each = {row[i], i};
        if (ranks_before(taken, each) && ranks_before(each, best)) {
            best = each;
        }
    }
    return best;
}

DEVICE Candidate best_of_block(Candidate own, int width, float *partial_floats,
                               int *partial_columns) {
    const float value = block_reduce<Maximum>(own.value, minus_infinity(), partial_floats);
    const int column = own.value == value ? own.column : width;
    return {value, block_reduce<Minimum>(column, width, partial_columns)};
}

// A block takes one row, and each thread keeps the best of its own columns. Once that is taken, all
// threads search those columns for the next, so the row is read only about once.
KERNEL(1024)
top_k(int width, const float *logits, int stride, int count, Candidate *candidates) {
    __shared__ float partial_floats[WARP];
    __shared__ int partial_columns[WARP];
    const float *row = row_of(logits, stride, blockIdx.x);
    const int threads = blockDim.x, thread = threadIdx.x;
    Candidate own = best_after({-minus_infinity(), -1}, row, width, thread, threads);
    for (int place = 0; place < count; place++) {
        const Candidate taken = best_of_block(own, width, partial_floats, partial_columns);
        const int owner = taken.column % threads;
        Candidate next = best_after(taken, row, width, owner + thread * threads, threads * threads);
        next = best_of_block(next, width, partial_floats, partial_columns);
        if (thread == owner) {
            own = next;
            row_of(candidates, count, blockIdx.x)[place] = taken;
        }
    }
}
