// What the kernels of attention share.

#include "cache.cuh"

enum Kind { CAUSAL, BIDIRECTIONAL, CROSS };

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

// The queries of a block, which read the same keys: some heads of a group, for consecutive tokens.
struct Queries {
    int kv_head;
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

struct Attention {
    const Row *rows;
    View q;
    Rope rope;
    int heads;
    float scale;
    Scoring scoring;
    Slot slot;

    // The grid's y counts the groups, or their parts if a block has no room for a whole one.
    DEVICE Queries queries_of_block(int room, int tokens_left) const {
        const int group = heads / slot.kv_heads;
        const int heads_per_token = min(group, room);
        const int blocks_per_group = divide_up(group, heads_per_token);
        const int kv_head = blockIdx.y / blocks_per_group;
        const int heads_before = blockIdx.y % blocks_per_group * heads_per_token;
        return {kv_head, heads_per_token, kv_head * group + heads_before, group - heads_before,
                min(room / heads_per_token, tokens_left)};
    }
};
