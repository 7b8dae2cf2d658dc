// Plain attention, with an online softmax in float32. _attention.py defines the capitalised sizes,
// and IS_LATENT.
//
// The keys are split among blocks as in flash decoding, and `merge` joins the splits. Query `i` of
// a block belongs to warp `i % WARPS`, to spread even a few evenly.

#include "attention.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int QUERIES = WARPS * QUERIES_PER_WARP;
constexpr int VALUES_PER_LANE = (VALUE_SIZE + WARP - 1) / WARP;
constexpr int KEY_QUADS = (HEAD_SIZE + 3) / 4;
constexpr int TILE_QUADS = TILE_WIDTH / 4;
static_assert(TILE_WIDTH % WARP == 0, "a lane has the same columns in each tile");
static_assert(PAGE_SIZE * TILE_QUADS % THREADS == 0, "the threads fill a tile in whole rounds");

// Some columns of a page's keys or values: all of them, unless that would not fit shared memory.
// An odd number of quads to a row, so that lanes which each read a row hit different banks.
typedef float4 Tile[PAGE_SIZE][TILE_QUADS | 1];

// One query's result over one split of the keys. Its weights are `exp(score - max_score)`.
struct Split {
    float max_score;
    float weight_sum;
    float output[VALUE_SIZE];
};

// One head's keys or values in a page, of which each is stored as `size` values.
struct Heads {
    const uint8 *first;
    int type;
    int size;
    int stride;
    int count;
};

// Past `count` a page has stale data, which may be NaN, so the tile gets zeros there.
template <int TYPE> DEVICE void fill_tile(Tile &tile, Heads heads, int first_quad) {
#pragma unroll 4 // unrolled whole, it spills registers on sm_120
    for (int first = 0; first < PAGE_SIZE * TILE_QUADS; first += THREADS) {
        const int key = (first + threadIdx.x) / TILE_QUADS;
        const int quad = (first + threadIdx.x) % TILE_QUADS;
        const uint8 *head = heads.first + key * heads.stride;
        if (4 * (first_quad + quad) < heads.size) {
            tile[key][quad] = key < heads.count
                                  ? read_quad<TYPE>(head, heads.size, first_quad + quad)
                                  : make_float4(0, 0, 0, 0);
        }
    }
}

DEVICE void load_tile(Tile &tile, Heads heads, int first_quad) {
    __syncthreads(); // every warp is done with the last tile
    if (heads.type == CACHE_F32) {
        fill_tile<CACHE_F32>(tile, heads, first_quad);
    } else if (heads.type == CACHE_F16) {
        fill_tile<CACHE_F16>(tile, heads, first_quad);
    } else if (heads.type == CACHE_Q8_0) {
        fill_tile<CACHE_Q8_0>(tile, heads, first_quad);
    } else {
        fill_tile<CACHE_Q4_0>(tile, heads, first_quad);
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
            if (lane + i * WARP < VALUE_SIZE) {
                split.output[lane + i * WARP] = output[i];
            }
        }
    }
};

// Adds one key's product with each of the warp's queries to `scores`, over the columns of a tile.
DEVICE void score_key(float *scores, const float4 *key, int first_quad,
                      const float4 (*queries)[KEY_QUADS], const bool *is_active) {
    const int quads = min(TILE_QUADS, KEY_QUADS - first_quad);
#pragma unroll 4
    for (int quad = 0; quad < quads; quad++) {
        const float4 k = key[quad];
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const float4 q = queries[j * WARPS][first_quad + quad];
                scores[j] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
            }
        }
    }
}

// `first` is the tile's first column.
DEVICE void accumulate_values(Softmax *softmaxes, const Tile &tile, int first, int count, int lane,
                              const float (*weights)[PAGE_SIZE], const bool *is_active) {
    constexpr int PER_LANE = TILE_WIDTH / WARP;
    float sums[QUERIES_PER_WARP][PER_LANE] = {};
#pragma unroll 4
    for (int key = 0; key < count; key++) {
        const float *head = reinterpret_cast<const float *>(tile[key]);
        float values[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            values[i] = first + lane + i * WARP < VALUE_SIZE ? head[lane + i * WARP] : 0;
        }
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const float weight = weights[j * WARPS][key];
#pragma unroll
                for (int i = 0; i < PER_LANE; i++) {
                    sums[j][i] += weight * values[i];
                }
            }
        }
    }
    // Every index is a constant, or the outputs would not stay in registers.
#pragma unroll
    for (int j = 0; j < QUERIES_PER_WARP; j++) {
#pragma unroll
        for (int i = 0; i < VALUES_PER_LANE; i++) {
            const bool is_in_tile = i / PER_LANE * TILE_WIDTH == first;
            softmaxes[j].output[i] += is_in_tile ? sums[j][i % PER_LANE] : 0;
        }
    }
}

// The grid is rows by groups of heads by splits. It does not depend on how the rows are divided
// among sequences, so a captured launch fits any step of as many rows. The bound of three blocks to
// a multiprocessor keeps the compiler from spilling registers.
KERNEL(THREADS, 3)
attend(Attention attention, Split *splits) {
    __shared__ Tile tile;
    __shared__ float4 scaled_queries[QUERIES][KEY_QUADS];
    __shared__ float weights[QUERIES][PAGE_SIZE];

    const auto &[rows, q, rope, heads, scale, scoring, slot] = attention;
    const Row row = rows[blockIdx.x];
    const Queries queries = attention.queries_of_block(QUERIES, row.rows_after + 1);
    if (row.rows_before % (QUERIES / queries.heads_per_token) != 0) {
        return; // an earlier row's block takes this row too
    }
    const int kind = scoring.kind, window = scoring.window;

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
        const float *head = q.row(blockIdx.x + token) + queries.head(i) * HEAD_SIZE;
        for (int index = lane; index < 4 * KEY_QUADS && queries.has(i); index += WARP) {
            reinterpret_cast<float *>(scaled_queries[i])[index] =
                index < HEAD_SIZE ? rope.rotated(head, index, row.position + token) * scale : 0;
        }
    }

    for (int key = first_key; key < key_limit; key += PAGE_SIZE) {
        const int count = min(PAGE_SIZE, key_limit - key);
        const uint8 *entries = slot.entry(rows, blockIdx.x, key);
        const Heads keys = {entries + slot.key_offset(queries.kv_head), slot.key_type, HEAD_SIZE,
                            slot.entry_bytes(), count};
        const Heads values = {entries + slot.value_offset(queries.kv_head), slot.value_type,
                              VALUE_SIZE, slot.entry_bytes(), count};
        float scores[QUERIES_PER_WARP] = {};
#pragma unroll 1
        for (int first_quad = 0; first_quad < KEY_QUADS; first_quad += TILE_QUADS) {
            load_tile(tile, keys, first_quad);
            score_key(scores, tile[lane], first_quad, scaled_queries + warp, is_active);
        }
#pragma unroll
        for (int j = 0; j < QUERIES_PER_WARP; j++) {
            if (is_active[j]) {
                const int i = warp + j * WARPS;
                const int distance = key + lane - (row.position + queries.token(i));
                const float score = scoring.finish(scores[j], queries.head(i), distance);
                weights[i][lane] = softmaxes[j].weigh(lane < count ? score : minus_infinity());
            }
        }
#pragma unroll 1
        for (int first = 0; first < VALUE_SIZE; first += TILE_WIDTH) {
            load_tile(tile, IS_LATENT ? keys : values, first / 4);
            accumulate_values(softmaxes, tile, first, count, lane, weights + warp, is_active);
        }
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
merge(int width, float *out, int out_stride, const Split *splits, int split_count,
      const float *sinks) {
    const Element element = element_of_thread(width);
    if (element.column >= width) {
        return;
    }
    const Split *of_head = row_of(splits, width / VALUE_SIZE * split_count, element.row) +
                           element.column / VALUE_SIZE * split_count;
    const float sink = sinks ? sinks[element.column / VALUE_SIZE] : minus_infinity();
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
        output += weight * of_head[i].output[element.column % VALUE_SIZE];
    }
    row_of(out, out_stride, element.row)[element.column] = output / weight_sum;
}
