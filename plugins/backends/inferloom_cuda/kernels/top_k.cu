// The largest logits of each row.

#include "common.cuh"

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
