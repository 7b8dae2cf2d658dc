// Attention with a running softmax. _attention.py defines HEAD_SIZE, WARPS and QUERIES_PER_WARP.
//
// A block takes a few queries that read the same keys: the heads of one group, for consecutive
// tokens. It walks its share of the pages, and `merge` then joins the shares.

#include "cache.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int QUERIES = WARPS * QUERIES_PER_WARP;
constexpr int VALUES_PER_LANE = (HEAD_SIZE + WARP - 1) / WARP;

// An odd number of quads to a row, so that lanes which each read a row hit different banks.
typedef float4 Tile[PAGE_SIZE][QUADS | 1];

enum Kind { CAUSAL, BIDIRECTIONAL, CROSS };

// What one share of the pages gives one query. The sums are relative to `exp(peak)`.
struct Share {
    float peak;
    float total;
    float mixed[HEAD_SIZE];
};

struct Scoring {
    int kind;
    int window;
    float soft_cap;
    const float *slopes;
    const float *relative_bias;
    int reach;

    // `distance` is the key's position less the query's.
    DEVICE float finish(float score, int head, int distance) const {
        if (soft_cap != 0) {
            score = soft_cap * tanhf(score / soft_cap);
        }
        if (slopes) {
            score -= slopes[head] * abs(distance);
        }
        if (relative_bias) {
            const int column = reach + max(-reach, min(distance, reach));
            score += row_of(relative_bias, 2 * reach + 1, head)[column];
        }
        const bool is_hidden = (kind == CAUSAL && distance > 0) || abs(distance) >= window;
        return is_hidden ? minus_infinity() : score;
    }
};

// Which queries a block has. Query `i` belongs to warp `i % WARPS`, so that few keep all busy.
struct Queries {
    int heads_per_token;
    int first_head;
    int head_count;
    int token_count;

    DEVICE int token(int i) const {
        return i / heads_per_token;
    }

    DEVICE int head(int i) const {
        return first_head + i % heads_per_token;
    }

    DEVICE bool has(int i) const {
        return token(i) < token_count && i % heads_per_token < head_count;
    }
};

// Past `count` a page holds what its last owner left, which may be NaN, so the tile gets zeros.
template <int TYPE> DEVICE void fill_tile(Tile &tile, const uint8 *heads, int stride, int count) {
#pragma unroll
    for (int first = 0; first < PAGE_SIZE * QUADS; first += THREADS) {
        const int key = (first + threadIdx.x) / QUADS;
        const int quad = (first + threadIdx.x) % QUADS;
        if (key < PAGE_SIZE) {
            tile[key][quad] =
                key < count ? read_quad<TYPE>(heads + key * stride, quad) : make_float4(0, 0, 0, 0);
        }
    }
}

DEVICE void replace_tile(Tile &tile, int type, const uint8 *heads, int stride, int count) {
    __syncthreads(); // every warp is done with the last tile
    if (type == CACHE_F32) {
        fill_tile<CACHE_F32>(tile, heads, stride, count);
    } else if (type == CACHE_F16) {
        fill_tile<CACHE_F16>(tile, heads, stride, count);
    } else {
        fill_tile<CACHE_Q8_0>(tile, heads, stride, count);
    }
    __syncthreads();
}

// One lane's part of a query's running softmax.
struct Softmax {
    float peak;
    float total;
    float mixed[VALUES_PER_LANE];

    // Each lane brings the score of one key, and gets its weight.
    DEVICE float weigh(float score) {
        const float new_peak = max(peak, warp_reduce<Maximum>(score));
        const float origin = new_peak == minus_infinity() ? 0 : new_peak; // all hidden so far
        const float decay = expf(peak - origin);
        const float weight = expf(score - origin);
        peak = new_peak;
        total = total * decay + weight;
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            mixed[i] *= decay;
        }
        return weight;
    }

    DEVICE void write(Share &share, int lane) const {
        const float all_lanes = warp_reduce<Sum>(total);
        if (lane == 0) {
            share.peak = peak;
            share.total = all_lanes;
        }
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            if (lane + i * WARP < HEAD_SIZE) {
                share.mixed[lane + i * WARP] = mixed[i];
            }
        }
    }
};

// Adds one key's product with each of the warp's queries to `scores`.
DEVICE void score_key(float *scores, const float4 *key, const float4 (*queries)[QUADS],
                      const bool *is_active) {
#pragma unroll 4
    for (int quad = 0; quad < QUADS; quad++) {
        const float4 k = key[quad];
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const float4 q = queries[j * WARPS][quad];
                scores[j] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
            }
        }
    }
}

DEVICE void mix_values(Softmax *softmaxes, const Tile &tile, int count, int lane,
                       const float (*weights)[PAGE_SIZE], const bool *is_active) {
#pragma unroll 4
    for (int key = 0; key < count; key++) {
        const float *head = reinterpret_cast<const float *>(tile[key]);
        float values[VALUES_PER_LANE];
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            values[i] = lane + i * WARP < HEAD_SIZE ? head[lane + i * WARP] : 0;
        }
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const float weight = weights[j * WARPS][key];
#pragma unroll
                for (int i = 0; i < VALUES_PER_LANE; i++) {
                    softmaxes[j].mixed[i] += weight * values[i];
                }
            }
        }
    }
}

// The grid is rows by groups of heads by shares. It does not depend on how the rows are divided
// among sequences, so a captured launch fits any step of as many rows.
KERNEL(THREADS)
attend(const Row *rows, Share *shares, const float *q, int q_stride, int heads, float scale,
       int kind, int window, float soft_cap, const float *slopes, const float *relative_bias,
       int reach, uint8 *scratch, int offset, int kv_heads, int key_bytes, int value_bytes,
       int key_type, int value_type, const float *frequencies, int pairs, int is_adjacent,
       float magnitude) {
    __shared__ Tile tile;
    __shared__ float4 scaled_queries[QUERIES][QUADS];
    __shared__ float weights[QUERIES][PAGE_SIZE];

    const Row row = rows[blockIdx.x];
    const int group = heads / kv_heads;
    const int heads_per_token = min(group, QUERIES);
    const int tokens_per_block = QUERIES / heads_per_token;
    if (row.rows_before % tokens_per_block != 0) {
        return; // the block of an earlier row has this one
    }
    const int blocks_per_group = divide_up(group, heads_per_token);
    const int kv_head = blockIdx.y / blocks_per_group;
    const int heads_before = blockIdx.y % blocks_per_group * heads_per_token;
    const Queries queries = {heads_per_token, kv_head * group + heads_before, group - heads_before,
                             min(tokens_per_block, row.rows_after + 1)};
    const Scoring scoring = {kind, window, soft_cap, slopes, relative_bias, reach};
    const Slot slot = {scratch, offset, kv_heads, key_bytes, value_bytes};
    const Rope rope = {frequencies, pairs, is_adjacent, magnitude};

    const int last_position = row.position + queries.token_count - 1;
    const int length = kind == CROSS    ? row.source_length
                       : kind == CAUSAL ? last_position + 1
                                        : row.position + row.rows_after + 1;
    const int end = min(length, last_position + window);
    const int lowest_page = max(0, row.position - window + 1) / PAGE_SIZE;
    const int pages_per_share = divide_up(divide_up(end, PAGE_SIZE) - lowest_page, gridDim.z);
    const int first_key = (lowest_page + blockIdx.z * pages_per_share) * PAGE_SIZE;
    const int key_limit = min(end, first_key + pages_per_share * PAGE_SIZE);

    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    bool is_active[QUERIES_PER_WARP];
    Softmax softmaxes[QUERIES_PER_WARP] = {};
#pragma unroll
    for (int j = 0; j < QUERIES_PER_WARP; j++) {
        is_active[j] = queries.has(warp + j * WARPS);
        softmaxes[j].peak = minus_infinity();
    }
    for (int i = warp; i < QUERIES && first_key < key_limit; i += WARPS) {
        const int token = queries.token(i);
        const float *head = row_of(q, q_stride, blockIdx.x + token) + queries.head(i) * HEAD_SIZE;
        for (int index = lane; index < 4 * QUADS && queries.has(i); index += WARP) {
            reinterpret_cast<float *>(scaled_queries[i])[index] =
                index < HEAD_SIZE ? rope.turned(head, index, row.position + token) * scale : 0;
        }
    }

    for (int key = first_key; key < key_limit; key += PAGE_SIZE) {
        const int count = min(PAGE_SIZE, key_limit - key);
        const uint8 *entries = slot.entry(kind == CROSS ? row.source_pages : row.pages,
                                          int(blockIdx.x) - row.position, key);
        replace_tile(tile, key_type, entries + slot.key_offset(kv_head), slot.entry_bytes(), count);
        float scores[QUERIES_PER_WARP] = {};
        score_key(scores, tile[lane], scaled_queries + warp, is_active);
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const int i = warp + j * WARPS;
                const int distance = key + lane - (row.position + queries.token(i));
                const float score = scoring.finish(scores[j], queries.head(i), distance);
                weights[i][lane] = softmaxes[j].weigh(lane < count ? score : minus_infinity());
            }
        }
        replace_tile(tile, value_type, entries + slot.value_offset(kv_head), slot.entry_bytes(),
                     count);
        mix_values(softmaxes, tile, count, lane, weights + warp, is_active);
    }

#pragma unroll
    for (int j = 0; j < QUERIES_PER_WARP; j++) {
        if (is_active[j]) {
            const int i = warp + j * WARPS;
            Share *of_row = row_of(shares, heads * gridDim.z, blockIdx.x + queries.token(i));
            softmaxes[j].write(of_row[queries.head(i) * gridDim.z + blockIdx.z], lane);
        }
    }
}

KERNEL(256)
merge(int width, float *out, int out_stride, uint8 *int8_rows, const Share *shares,
      int share_count) {
    const Cell cell = cell_of_thread(width);
    if (cell.column >= width) {
        return;
    }
    const Share *own = row_of(shares, width / HEAD_SIZE * share_count, cell.row) +
                       cell.column / HEAD_SIZE * share_count;
    float peak = minus_infinity();
#pragma unroll 8
    for (int i = 0; i < share_count; i++) {
        peak = max(peak, own[i].peak);
    }
    float total = 0;
    float mixed = 0;
#pragma unroll 8
    for (int i = 0; i < share_count; i++) {
        const float weight = expf(own[i].peak - peak);
        total += weight * own[i].total;
        mixed += weight * own[i].mixed[cell.column % HEAD_SIZE];
    }
    row_of(out, out_stride, cell.row)[cell.column] = mixed / total;
    write_int8(int8_rows, width, cell, mixed / total);
}
