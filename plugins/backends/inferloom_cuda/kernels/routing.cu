// Chooses experts, sorts the choices for the products, and sums the experts' products.
// _experts.py defines the capitalised sizes.

#include "common.cuh"

DEVICE float nan_as_highest(float rank) {
    return rank != rank ? -minus_infinity() : rank;
}

// Counts the ranks that come before number `i`. Of equals the first wins, so no two places are
// alike, whatever the logits were.
DEVICE int place_of(const float *ranks, int count, int i) {
    const float own = ranks[i];
    int place = 0;
    for (int j = 0; j < count; j++) {
        const float other = ranks[j];
        place += other > own || (other == own && j < i);
    }
    return place;
}

// Sinks the ranks of all experts outside the best groups. The last two arrays are scratch space.
DEVICE void keep_best_groups(float *ranks, int experts, int groups, int groups_used, int top,
                             float *sorted, float *group_ranks) {
    const int size = experts / groups;
    for (int i = threadIdx.x; i < experts; i += blockDim.x) {
        const int first = i - i % size;
        sorted[first + place_of(ranks + first, size, i - first)] = ranks[i];
    }
    __syncthreads();
    for (int group = threadIdx.x; group < groups; group += blockDim.x) {
        float sum = 0;
        for (int place = top - 1; place >= 0; place--) {
            sum += sorted[group * size + place];
        }
        group_ranks[group] = nan_as_highest(sum);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < experts; i += blockDim.x) {
        if (place_of(group_ranks, groups, i / size) >= groups_used) {
            ranks[i] = minus_infinity();
        }
    }
    __syncthreads();
}

// A block takes one token, as `ops.Route` describes.
KERNEL(THREADS)
route(float *ids, int id_stride, float *weights, int weight_stride, const float *logits,
      int logit_stride, int experts, int used, int is_softmax, const float *bias, int groups,
      int groups_used, int group_top, int normalizes, float scale) {
    __shared__ float partial_results[WARP];
    __shared__ float scores[MOST_EXPERTS];
    __shared__ float ranks[MOST_EXPERTS];
    __shared__ int chosen[MOST_EXPERTS];
    const float *row = row_of(logits, logit_stride, blockIdx.x);

    float maximum = minus_infinity();
    float total = 0;
    if (is_softmax) {
        for (int i = threadIdx.x; i < experts; i += blockDim.x) {
            maximum = max(maximum, row[i]);
        }
        maximum = block_reduce<Maximum>(maximum, minus_infinity(), partial_results);
        for (int i = threadIdx.x; i < experts; i += blockDim.x) {
            total += expf(row[i] - maximum);
        }
        total = block_reduce<Sum>(total, 0.0f, partial_results);
    }
    for (int i = threadIdx.x; i < experts; i += blockDim.x) {
        scores[i] = is_softmax ? expf(row[i] - maximum) / total : 1 / (1 + expf(-row[i]));
        ranks[i] = nan_as_highest(scores[i] + (bias ? bias[i] : 0));
    }
    __syncthreads();
    if (groups > 1) {
        __shared__ float scratch[2][MOST_EXPERTS];
        keep_best_groups(ranks, experts, groups, groups_used, group_top, scratch[0], scratch[1]);
    }
    for (int i = threadIdx.x; i < experts; i += blockDim.x) {
        const int place = place_of(ranks, experts, i);
        if (place < used) {
            chosen[place] = i;
        }
    }
    __syncthreads();

    for (int i = threadIdx.x; i < used; i += blockDim.x) {
        const int id = chosen[i];
        int slot = 0;
        float sum = 0;
        for (int j = 0; j < used; j++) {
            slot += chosen[j] < id;
            sum += scores[chosen[j]];
        }
        row_of(ids, id_stride, blockIdx.x)[slot] = id;
        row_of(weights, weight_stride, blockIdx.x)[slot] =
            scores[id] / (normalizes ? sum + 1e-20f : 1) * scale;
    }
}

// Lists the pairs in tiles of one expert each, with -1 in the places left over. A block takes one
// expert. With `n` pairs of lower experts, expert `e` starts at tile `n / tile_size + e`. That
// leaves room for each, and no block needs another's result.
KERNEL(THREADS)
sort_pairs(int *tiles, int tile_size, const float *ids, int id_stride, int used, int tokens) {
    __shared__ int partial_sums[WARP];
    __shared__ int counts[THREADS];
    const int expert = blockIdx.x;
    int lower = 0;
    int count = 0;
    for (int pair = threadIdx.x; pair < tokens * used; pair += blockDim.x) {
        const int id = int(row_of(ids, id_stride, pair / used)[pair % used]);
        lower += id < expert;
        count += id == expert;
    }
    counts[threadIdx.x] = count;
    lower = block_reduce<Sum>(lower, 0, partial_sums);
    const int total = block_reduce<Sum>(count, 0, partial_sums);

    const int first_tile = lower / tile_size;
    const int tile_count = (lower + total) / tile_size + 1 - first_tile;
    int *places = row_of(tiles, tile_size, first_tile + expert);
    for (int i = total + threadIdx.x; i < tile_count * tile_size; i += blockDim.x) {
        places[i] = -1;
    }
    if (count == 0) {
        return;
    }
    for (int thread = 0; thread < threadIdx.x; thread++) {
        places += counts[thread];
    }
    for (int pair = threadIdx.x; pair < tokens * used; pair += blockDim.x) {
        if (row_of(ids, id_stride, pair / used)[pair % used] == expert) {
            *places++ = pair;
        }
    }
}

KERNEL(256)
sum_products(int width, float *out, int out_stride, const float *products, int product_stride,
             const float *weights, int weight_stride, int used) {
    const Element element = element_of_thread(width);
    if (element.column >= width) {
        return;
    }
    float sum = 0;
    for (int slot = 0; slot < used; slot++) {
        sum += row_of(products, product_stride, element.row)[slot * width + element.column] *
               row_of(weights, weight_stride, element.row)[slot];
    }
    row_of(out, out_stride, element.row)[element.column] = sum;
}
