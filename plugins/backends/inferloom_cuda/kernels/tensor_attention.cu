// Attention on tensor cores, as in FlashAttention-2. _attention.py defines the capitalised names.
//
// A block takes one share: 16 queries to a warp, and a range of their keys, a tile at a time. The
// values of a tile arrive while its scores are taken, and the next keys while the values are
// summed.

#include "arrival.cuh"
#include "attention.cuh"
#include "instructions.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int QUERIES = 16 * WARPS / VALUE_PARTS;
constexpr int KEY_STEPS = (HEAD_SIZE + 15) / 16;
// A wide head's result would not fit one warp's registers, so several take a part of it each.
constexpr int STEPS_PER_PART = (VALUE_SIZE + 16 * VALUE_PARTS - 1) / (16 * VALUE_PARTS);
constexpr int VALUE_STEPS = VALUE_PARTS * STEPS_PER_PART;

DEVICE int first_step_of_warp() {
    return threadIdx.x / WARP % VALUE_PARTS * STEPS_PER_PART;
}

// Laid out as in _shares.py. Idle blocks get one whose `count` is zero.
struct Share {
    int row;
    int first_key; // the first of a page
    int key_limit;
    int index; // among those with the same queries
    int count;
    int first_partial;
};

// One query's result over a share of its keys. Its weights are `exp(score - max_score)`.
struct Partial {
    float4 output[4 * VALUE_STEPS];
    float2 max_score_and_weight_sum;
};

// Heads as float16. With an odd number of octets to a row, eight rows lie in different banks.
template <int ROWS, int STEPS> using Heads = uint4[ROWS][2 * STEPS + 1];

union Tiles {
    Heads<QUERIES, KEY_STEPS> queries;
    struct {
        Heads<TILE_KEYS, KEY_STEPS> keys;
        Heads<TILE_KEYS, VALUE_STEPS> values;
    } cached;
};

template <int TYPE, int SIZE> DEVICE uint2 four_halves(const uint8 *head, int quad) {
    const float4 x = 4 * quad < SIZE ? read_quad<TYPE>(head, SIZE, quad) : make_float4(0, 0, 0, 0);
    return {two_halves(x.x, x.y), two_halves(x.z, x.w)};
}

// Past the share's last key a page has stale data, which may be NaN, so the tile gets zeros there.
template <int TYPE, int SIZE, int STEPS>
DEVICE void start_filling(Heads<TILE_KEYS, STEPS> &tile, const Attention &attention,
                          const Share &share, int first_key, int offset) {
    const Slot &slot = attention.slot;
#pragma unroll 1
    for (int first = 0; first < TILE_KEYS; first += PAGE_SIZE) {
        const int count = share.key_limit - first_key - first;
        const uint8 *page =
            count > 0 ? slot.entry(attention.rows, share.row, first_key + first) : nullptr;
#pragma unroll 4
        for (int i = threadIdx.x; i < PAGE_SIZE * 2 * STEPS; i += THREADS) {
            const int key = i / (2 * STEPS), octet = i % (2 * STEPS);
            uint4 &halves = tile[first + key][octet];
            if (key >= count || 8 * octet >= SIZE) {
                halves = make_uint4(0, 0, 0, 0);
                continue;
            }
            const uint8 *head = page + offset + key * slot.entry_bytes();
            if (TYPE == CACHE_F16 && SIZE % 8 == 0) {
                start_copy(&halves, head + sizeof(uint4) * octet);
            } else {
                const uint2 low = four_halves<TYPE, SIZE>(head, 2 * octet);
                const uint2 high = four_halves<TYPE, SIZE>(head, 2 * octet + 1);
                halves = make_uint4(low.x, low.y, high.x, high.y);
            }
        }
    }
}

DEVICE void stage_queries(Heads<QUERIES, KEY_STEPS> &tile, const Attention &attention,
                          const Queries &queries, int first_row) {
    const int position = attention.rows[first_row].position;
    const int count = 16 * divide_up(queries.token_count * queries.heads_per_token, 16);
#pragma unroll 1
    for (int i = threadIdx.x; i < count * 8 * KEY_STEPS; i += THREADS) {
        const int query = i / (8 * KEY_STEPS), word = i % (8 * KEY_STEPS);
        const int token = queries.token(query);
        const auto rotated = [&](int index) {
            const float *head =
                attention.q.row(first_row + token) + queries.head(query) * HEAD_SIZE;
            return index < HEAD_SIZE ? attention.rope.rotated(head, index, position + token) : 0;
        };
        reinterpret_cast<uint32 *>(tile[query])[word] =
            queries.has(query) ? two_halves(rotated(2 * word), rotated(2 * word + 1)) : 0;
    }
}

// A fragment's sums for the lane's query g, or else for g + 8.
DEVICE float &element(float4 &sums, int side, int column) {
    return side ? (column ? sums.w : sums.z) : (column ? sums.y : sums.x);
}

// Until a key is seen the greatest score is minus infinity, which must not be subtracted.
DEVICE float origin_of(float max_score) {
    return max_score == minus_infinity() ? 0 : max_score;
}

// A lane's part of the online softmax of two queries, which it shares with three other lanes.
struct Softmax {
    float max_scores[2];
    float weight_sums[2];
    float4 outputs[2 * STEPS_PER_PART];

    // Turns the scores into weights.
    DEVICE void weigh(float4 (&scores)[TILE_KEYS / 8], int side) {
        float new_max = max_scores[side];
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            new_max = max(new_max, element(scores[i / 2], side, i % 2));
        }
        new_max = warp_reduce<Maximum, 4>(new_max);
        const float rescale = __expf(max_scores[side] - origin_of(new_max));
        max_scores[side] = new_max;
        weight_sums[side] *= rescale;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float &score = element(scores[i / 2], side, i % 2);
            score = __expf(score - origin_of(new_max));
            weight_sums[side] += score;
        }
#pragma unroll
        for (int i = 0; i < 4 * STEPS_PER_PART; i++) {
            element(outputs[i / 2], side, i % 2) *= rescale;
        }
    }

    DEVICE void add_values(const float4 (&weights)[TILE_KEYS / 8],
                           const Heads<TILE_KEYS, VALUE_STEPS> &values) {
        const int lane = threadIdx.x % WARP;
        const int first_octet = 2 * first_step_of_warp() + lane / 16;
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; k++) {
            const float4 low = weights[2 * k], high = weights[2 * k + 1];
            const uint4 a = make_uint4(two_halves(low.x, low.y), two_halves(low.z, low.w),
                                       two_halves(high.x, high.y), two_halves(high.z, high.w));
#pragma unroll
            for (int step = 0; step < STEPS_PER_PART; step++) {
                const uint4 b =
                    load_transposed_fragments(&values[16 * k + lane % 16][first_octet + 2 * step]);
                multiply_fragments(outputs[2 * step], a, {b.x, b.y});
                multiply_fragments(outputs[2 * step + 1], a, {b.z, b.w});
            }
        }
    }
};

DEVICE void score_keys(float4 (&scores)[TILE_KEYS / 8], const uint4 (&queries)[KEY_STEPS],
                       const Heads<TILE_KEYS, KEY_STEPS> &keys) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++) {
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 8; n += 2) {
            const uint4 b =
                load_fragments(&keys[8 * (n + lane / 16) + lane % 8][2 * step + lane / 8 % 2]);
            multiply_fragments(scores[n], queries[step], {b.x, b.y});
            multiply_fragments(scores[n + 1], queries[step], {b.z, b.w});
        }
    }
}

// `distance` is the position of the tile's first key less the query's, and `count` its keys.
DEVICE void finish_scores(float4 (&scores)[TILE_KEYS / 8], int side, const Attention &attention,
                          int head, int distance, int count) {
    const Scoring &scoring = attention.scoring;
    const bool is_plain = scoring.soft_cap == 0 && !scoring.slopes && !scoring.relative_bias;
    const int first_seen = -distance - scoring.window + 1;
    const int end = min(count, scoring.kind == CAUSAL ? 1 - distance : scoring.window - distance);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++) {
        const int key = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        float &score = element(scores[i / 2], side, i % 2);
        score = key >= first_seen && key < end ? score * attention.scale : minus_infinity();
    }
    if (!is_plain) {
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            const int key = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            float &score = element(scores[i / 2], side, i % 2);
            score = key < count ? scoring.finish(score, head, distance + key) : score;
        }
    }
}

// Where a block's results go. A head's sink is one more score in its softmax, with no value.
struct Results {
    View out;
    const float *sinks;
    Partial *partials;
    uint32 *counters;

    DEVICE float factor(int head, float max_score, float weight_sum) const {
        return 1 / (weight_sum + (sinks ? __expf(sinks[head] - max_score) : 0));
    }

    DEVICE Partial &partial(const Share &share, int index, int query) const {
        return partials[((share.first_partial + index) * gridDim.y + blockIdx.y) * QUERIES + query];
    }

    DEVICE void write(Softmax &softmax, int side, const Share &share, const Queries &queries,
                      int query) const {
        const int first_column = 16 * first_step_of_warp() + threadIdx.x % 4 * 2;
        const float max_score = softmax.max_scores[side];
        const float weight_sum = warp_reduce<Sum, 4>(softmax.weight_sums[side]);
        if (!queries.has(query)) {
            return;
        }
        float *head = out.row(share.row + queries.token(query)) + queries.head(query) * VALUE_SIZE;
        float scale = factor(queries.head(query), max_score, weight_sum);
        if (share.count > 1) {
            Partial &own = partial(share, share.index, query);
            own.max_score_and_weight_sum = {max_score, weight_sum};
            head = &own.output[0].x;
            scale = 1;
        }
#pragma unroll
        for (int i = 0; i < 4 * STEPS_PER_PART; i++) {
            const int column = first_column + i / 2 * 8 + i % 2;
            if (column < VALUE_SIZE) {
                head[column] = element(softmax.outputs[i / 2], side, i % 2) * scale;
            }
        }
    }

    // A thread takes four values of a query.
    DEVICE void merge(const Share &share, const Queries &queries) const {
        constexpr int QUADS = (VALUE_SIZE + 3) / 4;
#pragma unroll 1
        for (int i = threadIdx.x; i < QUERIES * QUADS; i += THREADS) {
            const int query = i / QUADS, quad = i % QUADS;
            if (!queries.has(query)) {
                continue;
            }
            float max_score = minus_infinity(), weight_sum = 0, sums[4] = {};
#pragma unroll 8
            for (int index = 0; index < share.count; index++) {
                const Partial &each = partial(share, index, query);
                const float2 softmax = __ldcg(&each.max_score_and_weight_sum);
                const float4 output = __ldcg(&each.output[quad]);
                const float values[4] = {output.x, output.y, output.z, output.w};
                const float new_max = max(max_score, softmax.x);
                const float rescale = __expf(max_score - origin_of(new_max));
                const float weight = __expf(softmax.x - origin_of(new_max));
                max_score = new_max;
                weight_sum = weight_sum * rescale + softmax.y * weight;
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    sums[j] = sums[j] * rescale + values[j] * weight;
                }
            }
            float *head =
                out.row(share.row + queries.token(query)) + queries.head(query) * VALUE_SIZE;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                if (4 * quad + j < VALUE_SIZE) {
                    head[4 * quad + j] =
                        sums[j] * factor(queries.head(query), max_score, weight_sum);
                }
            }
        }
    }
};

// The grid is shares by groups of heads. `entries` may be given only if each sequence has one row,
// since then no other block reads the entry that the last share stores.
KERNEL(THREADS, BLOCKS_PER_MULTIPROCESSOR)
attend_shares(Attention attention, const Share *shares, NewEntries entries, Results results) {
    __shared__ Tiles tiles;
    const Share share = shares[blockIdx.x];
    if (share.count == 0) {
        return;
    }
    const int position = attention.rows[share.row].position;
    const Queries queries =
        attention.queries_of_block(QUERIES, attention.rows[share.row].rows_after + 1);
    if (entries.keys.first && share.index == share.count - 1) {
        entries.store(attention.slot, attention.rows, share.row, queries.kv_head);
        __threadfence();
    }

    const int lane = threadIdx.x % WARP;
    const int first_query = threadIdx.x / WARP / VALUE_PARTS * 16;
    const bool has_queries = queries.token(first_query) < queries.token_count;
    stage_queries(tiles.queries, attention, queries, share.row);
    __syncthreads();
    uint4 query_fragments[KEY_STEPS] = {};
    if (has_queries) {
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++) {
            query_fragments[step] =
                load_fragments(&tiles.queries[first_query + lane % 16][2 * step + lane / 16]);
        }
    }
    __syncthreads();

    auto &[keys, values] = tiles.cached;
    const int key_offset = attention.slot.key_offset(queries.kv_head);
    const int value_offset = attention.slot.value_offset(queries.kv_head);
    Softmax softmax = {{minus_infinity(), minus_infinity()}};
    start_filling<KEY_TYPE, HEAD_SIZE, KEY_STEPS>(keys, attention, share, share.first_key,
                                                  key_offset);
#pragma unroll 1
    for (int key = share.first_key; key < share.key_limit; key += TILE_KEYS) {
        wait_for_copies();
        __syncthreads(); // the keys are here, and every warp is done with the last values
        start_filling<VALUE_TYPE, VALUE_SIZE, VALUE_STEPS>(values, attention, share, key,
                                                           value_offset);
        float4 scores[TILE_KEYS / 8] = {};
        if (has_queries) {
            score_keys(scores, query_fragments, keys);
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const int query = first_query + lane / 4 + 8 * side;
                const int head = min(queries.head(query), attention.heads - 1);
                const int distance = key - position - queries.token(query);
                finish_scores(scores, side, attention, head, distance, share.key_limit - key);
                softmax.weigh(scores, side);
            }
        }
        wait_for_copies();
        __syncthreads(); // the values are here, and every warp is done with the keys
        if (key + TILE_KEYS < share.key_limit) {
            start_filling<KEY_TYPE, HEAD_SIZE, KEY_STEPS>(keys, attention, share, key + TILE_KEYS,
                                                          key_offset);
        }
        if (has_queries) {
            softmax.add_values(scores, values);
        }
    }

#pragma unroll
    for (int side = 0; side < 2; side++) {
        results.write(softmax, side, share, queries, first_query + lane / 4 + 8 * side);
    }
    if (share.count > 1 &&
        is_last_to_arrive(results.counters + share.first_partial * gridDim.y + blockIdx.y,
                          share.count)) {
        results.merge(share, queries);
    }
}
