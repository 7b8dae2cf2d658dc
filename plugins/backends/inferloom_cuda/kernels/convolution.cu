// A causal convolution of each column. Its state is the sequence's last `tap_count - 1` rows.

#include "state.cuh"

// One column of a sequence's inputs. Row 0 is its first in this step, and the state comes before.
struct Column {
    const float *x;
    int x_stride;
    const float *state;
    int state_stride;
    int state_rows;

    DEVICE float at(int row) const {
        if (row >= 0) {
            return *row_of(x, x_stride, row);
        }
        return state ? *row_of(state, state_stride, state_rows + row) : 0;
    }
};

// `taps` is [tap_count, width]. A thread takes one value, except that the thread of a sequence's
// first row takes all those that read the state, and then writes it.
KERNEL(256)
convolve(int width, const Row *rows, int state_offset, float *out, int out_stride, const float *x,
         int x_stride, int tap_count, const float *taps, const float *bias) {
    const Element element = element_of_thread(width);
    const Row &row = rows[element.row];
    const int reach = tap_count - 1;
    const bool is_first = row.rows_before == 0;
    if (element.column >= width || (!is_first && row.rows_before < reach)) {
        return;
    }
    const State state = state_of(row, is_first ? state_offset : -1);
    const int first_row = element.row - row.rows_before;
    const int row_count = row.rows_before + 1 + row.rows_after;
    const Column inputs = {row_of(x, x_stride, first_row) + element.column, x_stride,
                           state.before ? state.before + element.column : nullptr, width, reach};

    const int end = min(row_count, max(reach, row.rows_before + 1));
    for (int i = row.rows_before; i < end; i++) {
        float sum = bias ? bias[element.column] : 0;
        for (int tap = 0; tap < tap_count; tap++) {
            sum += inputs.at(i - reach + tap) * row_of(taps, width, tap)[element.column];
        }
        row_of(out, out_stride, first_row + i)[element.column] = sum;
    }
    // Rows only move to the front, so none is overwritten before it is read.
    for (int i = 0; i < reach && state.after; i++) {
        row_of(state.after, width, i)[element.column] = inputs.at(row_count - reach + i);
    }
}
