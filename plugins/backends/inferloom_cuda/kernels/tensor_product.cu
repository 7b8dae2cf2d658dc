// Products on tensor cores, straight from the stored weights. _formats.py defines the capitalised
// sizes, and chooses the header before this file that says how a CHUNK of a row is read.
//
// A block takes some twins for a tile of pairs, and goes along the columns a STAGE at a time. The
// inputs pass through shared memory as float16, and the weights become float16 in registers.
//
// The order of the terms in a sum is free. So lane `4g + t` feeds the tensor cores a whole chunk,
// number `t` of every four, and the inputs are laid out to match.

#include "arrival.cuh"
#include "instructions.cuh"
#include "product.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int FRAGMENTS = TWINS_PER_WARP / 8; // of weights, with a twin as its rows g and g + 8
constexpr int OCTETS = STAGE / 8;
constexpr int OCTETS_PER_CHUNK = CHUNK / 8;
constexpr int LANES_PER_PAIR = 8;
constexpr int PAIRS_PER_ROUND = THREADS / LANES_PER_PAIR;
constexpr int OCTETS_PER_LANE = OCTETS / LANES_PER_PAIR;

template <int PAIRS> struct Tile {
    uint4 halves[PAIRS][OCTETS + 4]; // padded so that two groups of lanes hit different banks
    float factors[PAIRS];            // by which each pair's sums are to be multiplied next
    float squares[PAIRS];
    int pairs[PAIRS];
    const float *inputs[PAIRS];
};

template <int PAIRS> struct Sums {
    float4 of[FRAGMENTS][PAIRS / 8];

    DEVICE void multiply_by(const float *factors, int count) {
#pragma unroll
        for (int n = 0; n < PAIRS / 8; n++) {
            if (8 * n < count) {
                const float2 factor = load<float2>(factors + 8 * n + threadIdx.x % 4 * 2);
#pragma unroll
                for (int f = 0; f < FRAGMENTS; f++) {
                    const float4 sums = of[f][n];
                    of[f][n] = make_float4(sums.x * factor.x, sums.y * factor.y, sums.z * factor.x,
                                           sums.w * factor.y);
                }
            }
        }
    }
};

// What a block has summed over its split of the columns.
template <int PAIRS> struct Partial {
    float4 sums[FRAGMENTS][PAIRS / 8][THREADS];
    float squares[PAIRS];
};

// The octet that lies at `place` of a stage: the first of each of four chunks, then the second.
DEVICE int octet_at(int place) {
    const int chunk = place / (4 * OCTETS_PER_CHUNK) * 4 + place % 4;
    return chunk * OCTETS_PER_CHUNK + place / 4 % OCTETS_PER_CHUNK;
}

// One lane's part in turning a pair's inputs into float16. They are scaled by the largest so far,
// since no block sees the whole row; as in an online softmax, the sums follow when that grows.
struct Stager {
    float largest = LEAST_SIZE;
    float squares = 0;

    DEVICE void stage(const Product &product, const float *input, int first_column, uint4 *halves,
                      float &factor) {
        const int lane = threadIdx.x % LANES_PER_PAIR;
        Octet octets[OCTETS_PER_LANE] = {};
        int size = __float_as_int(largest);
#pragma unroll
        for (int i = 0; i < OCTETS_PER_LANE; i++) {
            if (input) {
                const int column = first_column + 8 * octet_at(lane + i * LANES_PER_PAIR);
                octets[i] = product.inputs(input, column, squares);
            }
            size = largest_size(octets[i], size);
        }
        const float previous = largest;
        largest = __int_as_float(warp_reduce<Maximum, LANES_PER_PAIR>(size));
#pragma unroll
        for (int i = 0; i < OCTETS_PER_LANE; i++) {
            halves[lane + i * LANES_PER_PAIR] = scaled_halves(octets[i], LARGEST_HALF / largest);
        }
        if (lane == 0) {
            factor = previous / largest;
        }
    }
};

// Four chunks of each of a warp's rows, of which a lane has one.
struct Span {
    Weights weights[FRAGMENTS][2];

    // Past the end of a row the inputs are zeros, so any chunk will do.
    DEVICE void load(const Product &product, const uint8 *const (&rows)[FRAGMENTS][2],
                     int first_chunk) {
        const int chunk =
            min(first_chunk + int(threadIdx.x % 4), divide_up(product.columns, CHUNK) - 1);
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            weights[i / 2][i % 2] =
                load_weights(rows[i / 2][i % 2], product.codebook, product.columns, chunk);
        }
    }

    // Four weights of the chunk, from number `i`.
    DEVICE uint4 fragment(int f, int i) const {
        return make_uint4(halves_at(weights[f][0], i), halves_at(weights[f][1], i),
                          halves_at(weights[f][0], i + 2), halves_at(weights[f][1], i + 2));
    }

    template <int PAIRS>
    DEVICE void multiply(const Tile<PAIRS> &tile, int first_place, int count,
                         Sums<PAIRS> &sums) const {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int octet = 0; octet < OCTETS_PER_CHUNK; octet++) {
            uint4 a[FRAGMENTS][2];
#pragma unroll
            for (int i = 0; i < 2 * FRAGMENTS; i++) {
                a[i / 2][i % 2] = fragment(i / 2, 8 * octet + i % 2 * 4);
            }
#pragma unroll
            for (int n = 0; n < PAIRS / 8; n++) {
                if (8 * n < count) {
                    const uint4 b =
                        tile.halves[8 * n + lane / 4][first_place + 4 * octet + lane % 4];
#pragma unroll
                    for (int f = 0; f < FRAGMENTS; f++) {
                        multiply_fragments(sums.of[f][n], a[f][0], {b.x, b.y});
                        multiply_fragments(sums.of[f][n], a[f][1], {b.z, b.w});
                    }
                }
            }
        }
    }
};

// Leaves the pairs' sums of squares in the tile. `count` is a bound on its pairs.
template <int PAIRS>
DEVICE Sums<PAIRS> sum_split(const Product &product, Tile<PAIRS> &tile, int count, int expert,
                             int first_twin) {
    constexpr int ROUNDS = PAIRS / PAIRS_PER_ROUND;
    constexpr int SPANS = STAGE / (4 * CHUNK);
    const int lane = threadIdx.x % WARP;
    const int own_place = threadIdx.x / LANES_PER_PAIR;
    const bool has_twins = first_twin < product.twin_count();
    Stager stagers[ROUNDS];
    const uint8 *rows[FRAGMENTS][2];
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; i++) {
        rows[i / 2][i % 2] = product.weight_row(expert, first_twin + i / 2 * 8 + lane / 4, i % 2);
    }
    const uint8 *row_to_prefetch = product.weight_row(expert, first_twin + lane / 2, lane % 2);

    // An even count of stages keeps each block of 256 weights within one split.
    const int width = 2 * STAGE * divide_up(product.columns, 2 * STAGE * gridDim.y);
    const int end = min(product.columns, int(blockIdx.y + 1) * width);
    Sums<PAIRS> sums = {};
#pragma unroll 1
    for (int column = blockIdx.y * width; column < end; column += STAGE) {
        Span span;
        if (has_twins) {
            span.load(product, rows, column / CHUNK);
            if (column + 2 * STAGE < end) {
                prefetch(start_of_chunk(row_to_prefetch, (column + 2 * STAGE) / CHUNK));
            }
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int place = round * PAIRS_PER_ROUND + own_place;
            if (round * PAIRS_PER_ROUND < count) {
                stagers[round].stage(product, tile.inputs[place], column, tile.halves[place],
                                     tile.factors[place]);
            }
        }
        __syncthreads();
        if (has_twins) {
            sums.multiply_by(tile.factors, count);
#pragma unroll 2 // unrolled whole, it spills registers
            for (int i = 0; i < SPANS; i++) {
                if (i > 0) {
                    span.load(product, rows, column / CHUNK + 4 * i);
                }
                span.multiply(tile, 4 * OCTETS_PER_CHUNK * i, count, sums);
            }
        }
        __syncthreads(); // every warp is done with this stage
    }

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const float squares = warp_reduce<Sum, LANES_PER_PAIR>(stagers[round].squares);
        if (threadIdx.x % LANES_PER_PAIR == 0) {
            tile.squares[round * PAIRS_PER_ROUND + own_place] = squares;
            tile.factors[round * PAIRS_PER_ROUND + own_place] =
                stagers[round].largest / LARGEST_HALF;
        }
    }
    __syncthreads();
    sums.multiply_by(tile.factors, count);
    return sums;
}

// Only the last block to arrive gets the whole sums. It adds in a fixed order, so a run repeats.
template <int PAIRS>
DEVICE bool join_splits(Tile<PAIRS> &tile, int count, Sums<PAIRS> &sums, Partial<PAIRS> *partials,
                        uint32 *counter) {
    constexpr int COUNT = FRAGMENTS * PAIRS / 8;
    Partial<PAIRS> &own = partials[blockIdx.y];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if (i / FRAGMENTS * 8 < count) {
            own.sums[i % FRAGMENTS][i / FRAGMENTS][threadIdx.x] =
                sums.of[i % FRAGMENTS][i / FRAGMENTS];
        }
    }
    if (threadIdx.x < count) {
        own.squares[threadIdx.x] = tile.squares[threadIdx.x];
    }
    if (!is_last_to_arrive(counter, gridDim.y)) {
        return false;
    }
    sums = {};
    float squares = 0;
#pragma unroll(PAIRS <= 16 ? 4 : 1)
    for (int split = 0; split < gridDim.y; split++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (i / FRAGMENTS * 8 < count) {
                const float4 part =
                    __ldcg(&partials[split].sums[i % FRAGMENTS][i / FRAGMENTS][threadIdx.x]);
                float4 &sum = sums.of[i % FRAGMENTS][i / FRAGMENTS];
                sum = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
            }
        }
        squares += threadIdx.x < count ? __ldcg(&partials[split].squares[threadIdx.x]) : 0;
    }
    if (threadIdx.x < count) {
        tile.squares[threadIdx.x] = squares;
    }
    return true;
}

// The sums pass through shared memory, so that the long code that finishes one stands only once,
// and a warp writes consecutive results.
template <int PAIRS>
DEVICE void finish_tile(const Product &product, Tile<PAIRS> &tile, int count, int expert,
                        int first_twin, const Sums<PAIRS> &sums) {
    constexpr int TWINS = WARPS * TWINS_PER_WARP;
    constexpr int AT_ONCE = PAIRS / 2;
    static_assert(AT_ONCE * TWINS * sizeof(float2) <= sizeof(tile.halves),
                  "room for half the sums");
    float2(*both)[TWINS] = reinterpret_cast<float2(*)[TWINS]>(tile.halves);
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int first = 0; first < PAIRS; first += AT_ONCE) {
        if (first >= count) {
            return;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < FRAGMENTS * AT_ONCE / 8; i++) {
            const float4 sum = sums.of[i % FRAGMENTS][first / 8 + i / FRAGMENTS];
            const int place = i / FRAGMENTS * 8 + lane % 4 * 2;
            const int twin = threadIdx.x / WARP * TWINS_PER_WARP + i % FRAGMENTS * 8 + lane / 4;
            both[place][twin] = {sum.x, sum.z};
            both[place + 1][twin] = {sum.y, sum.w};
        }
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < min(AT_ONCE, count - first) * TWINS; i += THREADS) {
            const int place = first + i / TWINS, twin = first_twin + i % TWINS;
            if (tile.pairs[place] >= 0 && twin < product.twin_count()) {
                const float2 sum = both[i / TWINS][i % TWINS];
                const float factor = product.norm_factor(tile.squares[place]);
                product.finish(tile.pairs[place], expert, twin, sum.x * factor, sum.y * factor);
            }
        }
    }
}

// The grid's x is tiles by runs of twins, so that blocks which read the same weights are
// consecutive. Its y splits the columns, where the rows alone would leave the GPU half idle.
template <int PAIRS>
DEVICE void multiply(const Product &product, int tile_count, Tile<PAIRS> &tile,
                     Partial<PAIRS> *partials, uint32 *counters) {
    const int first_place = blockIdx.x % tile_count * PAIRS;
    if (product.pair_at(first_place) < 0) {
        return;
    }
    if (threadIdx.x < PAIRS) {
        const int pair = product.pair_at(first_place + threadIdx.x);
        tile.pairs[threadIdx.x] = pair;
        tile.inputs[threadIdx.x] = pair < 0 ? nullptr : product.input_of(pair);
    }
    __syncthreads();
    int count = 8;
    while (count < PAIRS && tile.pairs[count] >= 0) {
        count += 8;
    }
    const int expert = product.expert_of(tile.pairs[0]);
    const int first_twin = blockIdx.x / tile_count * WARPS * TWINS_PER_WARP;
    Sums<PAIRS> sums =
        sum_split(product, tile, count, expert, first_twin + threadIdx.x / WARP * TWINS_PER_WARP);
    if (gridDim.y == 1 ||
        join_splits(tile, count, sums, partials + blockIdx.x * gridDim.y, counters + blockIdx.x)) {
        finish_tile(product, tile, count, expert, first_twin, sums);
    }
}

KERNEL(THREADS, NARROW_TILES_PER_MULTIPROCESSOR)
multiply_narrow_tiles(Product product, int tile_count, Partial<NARROW_TILE> *partials,
                      uint32 *counters) {
    __shared__ Tile<NARROW_TILE> tile;
    multiply(product, tile_count, tile, partials, counters);
}

KERNEL(THREADS, WIDE_TILES_PER_MULTIPROCESSOR)
multiply_wide_tiles(Product product, int tile_count, Partial<WIDE_TILE> *partials,
                    uint32 *counters) {
    __shared__ Tile<WIDE_TILE> tile;
    multiply(product, tile_count, tile, partials, counters);
}
