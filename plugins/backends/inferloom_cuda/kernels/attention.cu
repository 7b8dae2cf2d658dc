// Attention with an online softmax. _attention.py defines HEAD_SIZE, WARPS and QUERIES_PER_WARP.
//
// A block takes a few queries that read the same keys: the heads of one group, for consecutive
// tokens. The keys are split among blocks as in flash decoding, and `merge` joins the splits.

#include "cache.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int QUERIES = WARPS * QUERIES_PER_WARP;
constexpr int VALUES_PER_LANE = (HEAD_SIZE + WARP - 1) / WARP;

// An odd number of quads to a row, so that lanes which each read a row hit different banks.
typedef float4 Tile[PAGE_SIZE][QUADS | 1];

enum Kind { CAUSAL, BIDIRECTIONAL, CROSS };

// One query's result over one split of the keys. Its weights are `exp(score - max_score)`.
struct Split {
    float max_score;
    float weight_sum;
    float output[HEAD_SIZE];
};

struct Scoring {
    int kind;
    int window;
    float soft_cap;
    const float *slopes;
    const float *relative_bias;
    int bias_radius;

    // `distance` is the key's position less the query's.
    DEVICE float finish(float score, int head, int distance) const {
        if (soft_cap != 0) {
            score = soft_cap * tanhf(score / soft_cap);
        }
        if (slopes) {
            score -= slopes[head] * abs(distance);
        }
        if (relative_bias) {
            const int column = bias_radius + max(-bias_radius, min(distance, bias_radius));
            score += row_of(relative_bias, 2 * bias_radius + 1, head)[column];
        }
        const bool is_hidden = (kind == CAUSAL && distance > 0) || abs(distance) >= window;
        return is_hidden ? minus_infinity() : score;
    }
};

// Which queries a block has. Query `i` belongs to warp `i % WARPS`, to spread even a few evenly.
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

// Past `count` a page has stale data, which may be NaN, so the tile gets zeros there.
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

DEVICE void load_tile(Tile &tile, int type, const uint8 *heads, int stride, int count) {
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

// One lane's part of a query's online softmax.
struct Softmax {
    float max_score;
    float weight_sum;
    float output[VALUES_PER_LANE];

    // Each lane passes the score of one key, and gets that key's weight.
    DEVICE float weigh(float score) {
        const float new_max = max(max_score, warp_reduce<Maximum>(score));
        const float origin = new_max == minus_infinity() ? 0 : new_max; // all hidden so far
        const float rescale = expf(max_score - origin);
        const float weight = expf(score - origin);
        max_score = new_max;
        weight_sum = weight_sum * rescale + weight;
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            output[i] *= rescale;
        }
        return weight;
    }

    DEVICE void write(Split &split, int lane) const {
        const float all_lanes = warp_reduce<Sum>(weight_sum);
        if (lane == 0) {
            split.max_score = max_score;
            split.weight_sum = all_lanes;
        }
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            if (lane + i * WARP < HEAD_SIZE) {
                split.output[lane + i * WARP] = output[i];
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

DEVICE void accumulate_values(Softmax *softmaxes, const Tile &tile, int count, int lane,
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
                    softmaxes[j].output[i] += weight * values[i];
                }
            }
        }
    }
}

// The grid is rows by groups of heads by splits. It does not depend on how the rows are divided
// among sequences, so a captured launch fits any step of as many rows.
KERNEL(THREADS)
attend(const Row *rows, Split *splits, const float *q, int q_stride, int heads, float scale,
       int kind, int window, float soft_cap, const float *slopes, const float *relative_bias,
       int bias_radius, uint8 *scratch, int offset, int kv_heads, int key_bytes, int value_bytes,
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
        return; // an earlier row's block takes this row too
    }
    const int blocks_per_group = divide_up(group, heads_per_token);
    const int kv_head = blockIdx.y / blocks_per_group;
    const int heads_before = blockIdx.y % blocks_per_group * heads_per_token;
    const Queries queries = {heads_per_token, kv_head * group + heads_before, group - heads_before,
                             min(tokens_per_block, row.rows_after + 1)};
    const Scoring scoring = {kind, window, soft_cap, slopes, relative_bias, bias_radius};
    const Slot slot = {scratch, offset, kv_heads, key_bytes, value_bytes};
    const Rope rope = {frequencies, pairs, is_adjacent, magnitude};

    const int last_position = row.position + queries.token_count - 1;
    const int length = kind == CROSS    ? row.source_length
                       : kind == CAUSAL ? last_position + 1
                                        : row.position + row.rows_after + 1;
    const int end = min(length, last_position + window);
    const int lowest_page = max(0, row.position - window + 1) / PAGE_SIZE;
    const int pages_per_split = divide_up(divide_up(end, PAGE_SIZE) - lowest_page, gridDim.z);
    const int first_key = (lowest_page + blockIdx.z * pages_per_split) * PAGE_SIZE;
    const int key_limit = min(end, first_key + pages_per_split * PAGE_SIZE);

    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    bool is_active[QUERIES_PER_WARP];
    Softmax softmaxes[QUERIES_PER_WARP] = {};
#pragma unroll
    for (int j = 0; j < QUERIES_PER_WARP; j++) {
        is_active[j] = queries.has(warp + j * WARPS);
        softmaxes[j].max_score = minus_infinity();
    }
    for (int i = warp; i < QUERIES && first_key < key_limit; i += WARPS) {
        const int token = queries.token(i);
        const float *head = row_of(q, q_stride, blockIdx.x + token) + queries.head(i) * HEAD_SIZE;
        for (int index = lane; index < 4 * QUADS && queries.has(i); index += WARP) {
            reinterpret_cast<float *>(scaled_queries[i])[index] =
                index < HEAD_SIZE ? rope.rotated(head, index, row.position + token) * scale : 0;
        }
    }

    for (int key = first_key; key < key_limit; key += PAGE_SIZE) {
        const int count = min(PAGE_SIZE, key_limit - key);
        const uint8 *entries = slot.entry(kind == CROSS ? row.source_pages : row.pages,
                                          int(blockIdx.x) - row.position, key);
        load_tile(tile, key_type, entries + slot.key_offset(kv_head), slot.entry_bytes(), count);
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
        load_tile(tile, value_type, entries + slot.value_offset(kv_head), slot.entry_bytes(),
                  count);
        accumulate_values(softmaxes, tile, count, lane, weights + warp, is_active);
    }

#pragma unroll
    for (int j = 0; j < QUERIES_PER_WARP; j++) {
        if (is_active[j]) {
            const int i = warp + j * WARPS;
            Split *of_row = row_of(splits, heads * gridDim.z, blockIdx.x + queries.token(i));
            softmaxes[j].write(of_row[queries.head(i) * gridDim.z + blockIdx.z], lane);
        }
    }
}

// A head's sink, if there are `sinks`, is one more score in its softmax, with no value.
KERNEL(256)
merge(int width, float *out, int out_stride, uint8 *int8_rows, const Split *splits, int split_count,
      const float *sinks) {
    const Element element = element_of_thread(width);
    if (element.column >= width) {
        return;
    }
    const Split *of_head = row_of(splits, width / HEAD_SIZE * split_count, element.row) +
                           element.column / HEAD_SIZE * split_count;
    const float sink = sinks ? sinks[element.column / HEAD_SIZE] : minus_infinity();
    float max_score = sink;
#pragma unroll 8
    for (int i = 0; i < split_count; i++) {
        max_score = max(max_score, of_head[i].max_score);
    }
    float weight_sum = expf(sink - max_score);
    float output = 0;
#pragma unroll 8
    for (int i = 0; i < split_count; i++) {
        const float weight = expf(of_head[i].max_score - max_score);
        weight_sum += weight * of_head[i].weight_sum;
        output += weight * of_head[i].output[element.column % HEAD_SIZE];
    }
    row_of(out, out_stride, element.row)[element.column] = output / weight_sum;
    write_int8(int8_rows, width, element, output / weight_sum);
}
