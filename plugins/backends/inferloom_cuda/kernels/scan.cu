// The gated delta rule and Mamba-2, as `ops.Scan` describes. _recurrence.py defines KEY_SIZE and
// COLUMN_LANES.
//
// Each column of a head's state makes one value of the result, and needs no other column. So
// COLUMN_LANES lanes keep it in their registers while they walk the sequence. A page has the
// columns end to end.

#include "state.cuh"

constexpr int PER_LANE = (KEY_SIZE + COLUMN_LANES - 1) / COLUMN_LANES;

// A lane's share of KEY_SIZE values: every COLUMN_LANES-th.
struct Share {
    float values[PER_LANE];

    // Null stands for zeros.
    DEVICE Share(const float *all, int lane) {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            values[i] =
                all && lane + i * COLUMN_LANES < KEY_SIZE ? all[lane + i * COLUMN_LANES] : 0;
        }
    }

    DEVICE void write(float *all, int lane) const {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (lane + i * COLUMN_LANES < KEY_SIZE) {
                all[lane + i * COLUMN_LANES] = values[i];
            }
        }
    }

    // Whole warps must call it.
    DEVICE float dot(const Share &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            sum += values[i] * other.values[i];
        }
        return warp_reduce<Sum, COLUMN_LANES>(sum);
    }
};

// `lane_count` is COLUMN_LANES for each column. Only the blocks of a sequence's first row have
// work, so the grid does not depend on how the rows are divided among sequences.
KERNEL(256)
scan(int lane_count, const Row *rows, int state_offset, float *__restrict__ out, int out_stride,
     const float *q, int q_stride, const float *k, int k_stride, const float *v, int v_stride,
     const float *log_decays, int decay_stride, const float *rates, int rate_stride, int heads,
     int key_heads, int value_size, int is_delta, int is_tiled) {
    const Element element = element_of_thread(lane_count);
    const Row &first_row = rows[element.row];
    if (first_row.rows_before != 0 || element.column / WARP * WARP >= lane_count) {
        return;
    }
    // Lanes past the last column stay for the shuffles, but keep away from the state and `out`.
    const bool has_column = element.column < lane_count;
    const int column = has_column ? element.column / COLUMN_LANES : 0;
    const int lane = element.column % COLUMN_LANES;
    const int head = column / value_size;
    const int key_head = is_tiled ? head % key_heads : head / (heads / key_heads);
    const State pages = state_of(first_row, has_column ? state_offset : -1);
    const int last_row = element.row + first_row.rows_after;

    Share state(pages.before ? row_of(pages.before, KEY_SIZE, column) : nullptr, lane);
#pragma unroll 1
    for (int row = element.row; row <= last_row; row++) {
        // All loads come first, so that a token waits for memory only once.
        const Share key(row_of(k, k_stride, row) + key_head * KEY_SIZE, lane);
        const Share query(row_of(q, q_stride, row) + key_head * KEY_SIZE, lane);
        const float value = row_of(v, v_stride, row)[column];
        const float rate = row_of(rates, rate_stride, row)[head];
        const float decay = expf(row_of(log_decays, decay_stride, row)[head]);

        const float change = rate * (is_delta ? value - decay * state.dot(key) : value);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            state.values[i] = state.values[i] * decay + key.values[i] * change;
        }
        const float result = state.dot(query);
        if (has_column && lane == 0) {
            row_of(out, out_stride, row)[column] = result;
        }
    }
    if (pages.after) {
        state.write(row_of(pages.after, KEY_SIZE, column), lane);
    }
}
