/* Convolutions and scans: finds their states, and divides them among the threads. */
#include <string.h>

#include "machine.h"

typedef enum { READ, WRITTEN } StatePage;

static float *state_of(const ForwardPass *pass, const StateLocation *state, int sequence,
                       StatePage which) {
    const PageTable *table = &pass->tables[STATE_PAGES];
    return (float *)(table->pages[table->firsts[sequence] + which] + state->offset);
}

static float *ring_row(const ForwardPass *pass, const Instruction *op, int sequence,
                       StatePage which, int position) {
    const int rows = op->convolve.taps - 1;
    return state_of(pass, &op->convolve.state, sequence, which) +
           (size_t)((position + rows) % rows) * op->x.width;
}

/* A convolution's input at a position that its taps reach: in this step, or else in its state. */
static const float *input_at(const ForwardPass *pass, const Instruction *op, int sequence,
                             int position) {
    const int start = pass->starts.values[sequence];
    const int offset = position - pass->ids[POSITIONS].values[start];
    return offset < 0 ? ring_row(pass, op, sequence, READ, position)
                      : row_of(pass, &op->x, start + offset, 0);
}

void convolve_row(const ForwardPass *pass, const Instruction *op, int row, float *out) {
    const int taps = op->convolve.taps, width = op->x.width, sequence = sequence_of(pass, row);
    const int oldest = pass->ids[POSITIONS].values[row] - (taps - 1);
    const float *initial = op->convolve.bias.values;
    for (int tap = MAX(0, -oldest); tap < taps; tap += TAPS_AT_ONCE, initial = out) {
        const int count = MIN(TAPS_AT_ONCE, taps - tap);
        const float *rows[TAPS_AT_ONCE];
        for (int i = 0; i < count; i++)
            rows[i] = input_at(pass, op, sequence, oldest + tap + i);
        pass->machine->kernels->convolve(
            out, initial, rows, op->convolve.weight.values + (size_t)tap * width, count, width);
    }
}

static void store_ring(const ForwardPass *pass, const Instruction *op, int sequence) {
    const int last = last_position(pass, sequence);
    const size_t bytes = op->x.width * sizeof(float);
    for (int position = last + 2 - op->convolve.taps; position <= last; position++) {
        float *to = ring_row(pass, op, sequence, WRITTEN, position);
        const float *from = position < 0 ? NULL : input_at(pass, op, sequence, position);
        if (!from)
            memset(to, 0, bytes);
        else if (from != to)
            memcpy(to, from, bytes);
    }
}

static void store_task(void *context, int index, int thread) {
    const ForwardPass *pass = context;
    const Instruction *ops = pass->phase->instructions;
    for (const Instruction *op = ops; op < ops + pass->phase->count; op++)
        if (op->opcode == CONVOLVE && op->convolve.state.paging == STATE_PAGES)
            store_ring(pass, op, sequence_of(pass, pass->first_row) + index);
}

void store_convolutions(ForwardPass *pass) {
    /* Only the sequences that end in this block. */
    const int end_row = pass->first_row + pass->row_count;
    const int end = end_row == pass->rows ? pass->sequences : sequence_of(pass, end_row);
    thread_pool_run(pass->machine->thread_pool, store_task, pass,
                    end - sequence_of(pass, pass->first_row));
}

static Rows rows_from(const ForwardPass *pass, const Operand *value, int row, int column) {
    return (Rows){(float *)row_of(pass, value, row, 0) + column, value->stride / sizeof(float)};
}

static void copy_columns(float *to, size_t to_pitch, const float *from, size_t from_pitch,
                         const Strip *strip) {
    for (int i = 0; i < strip->key_size; i++)
        memcpy(to + i * to_pitch, from + i * from_pitch, strip->columns * sizeof(float));
}

static Strip strip_of(const ForwardPass *pass, int sequence, int head, int column) {
    const Instruction *op = pass->phase->instructions;
    const Scan *scan = &op->scan;
    const int row = pass->starts.values[sequence];
    const int key_head =
        scan->is_tiled ? head % scan->key_heads : head / (scan->heads / scan->key_heads);
    return (Strip){.queries = rows_from(pass, &op->x, row, key_head * scan->key_size),
                   .keys = rows_from(pass, &op->y, row, key_head * scan->key_size),
                   .values = rows_from(pass, &scan->values, row, head * scan->value_size + column),
                   .log_decays = rows_from(pass, &scan->log_decays, row, head),
                   .rates = rows_from(pass, &scan->rates, row, head),
                   .output = rows_from(pass, &op->out, row, head * scan->value_size + column),
                   .tokens = pass->starts.values[sequence + 1] - row,
                   .key_size = scan->key_size,
                   .columns = MIN(STRIP, scan->value_size - column),
                   .is_delta = scan->is_delta};
}

static void scan_columns(const ForwardPass *pass, int sequence, int head, int column,
                         float *scratch) {
    const Scan *scan = &pass->phase->instructions->scan;
    Strip strip = strip_of(pass, sequence, head, column);
    const size_t skip = ((size_t)head * scan->value_size + column) * scan->key_size;
    const bool is_kept = scan->state.paging == STATE_PAGES;
    const bool goes_on = pass->ids[POSITIONS].values[pass->starts.values[sequence]] > 0;
    const float *from = goes_on ? state_of(pass, &scan->state, sequence, READ) + skip : NULL;
    float *to = is_kept ? state_of(pass, &scan->state, sequence, WRITTEN) + skip : NULL;
    /* A head's last strip may be narrower. It is stored as it is, and widened in scratch. */
    const bool is_narrow = strip.columns < STRIP;
    strip.to = to && !is_narrow ? to : scratch;
    strip.from = from && !is_narrow ? from : strip.to;
    if (!from || is_narrow)
        memset(strip.to, 0, (size_t)scan->key_size * STRIP * sizeof(float));
    if (from && is_narrow)
        copy_columns(scratch, STRIP, from, strip.columns, &strip);
    pass->machine->kernels->scan(&strip);
    if (to && is_narrow)
        copy_columns(to, strip.columns, scratch, STRIP, &strip);
}

/* Tasks go by head and then by sequence, so that a long prompt is spread over all the threads. */
static void scan_task(void *context, int index, int thread) {
    const ForwardPass *pass = context;
    const int value_size = pass->phase->instructions->scan.value_size;
    for (int column = 0; column < value_size && !*pass->abort; column += STRIP)
        scan_columns(pass, index % pass->sequences, index / pass->sequences, column,
                     (float *)scratch_of(pass->machine, thread));
}

void run_scan(ForwardPass *pass) {
    thread_pool_run(pass->machine->thread_pool, scan_task, pass,
                    pass->sequences * pass->phase->instructions->scan.heads);
}
