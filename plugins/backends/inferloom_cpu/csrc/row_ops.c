/* Chains of row ops. A row goes through the whole chain while it is in the L1 cache. */
#include <math.h>
#include <string.h>

#include "machine.h"

/* For a smaller task, handing it to another thread costs more than doing it. */
enum { FLOATS_PER_TASK = 8192 };

static void store_in_page(const ForwardPass *pass, const KvLocation *kv, int row, const float *keys,
                          const float *values) {
    const PageTable *table = &pass->tables[kv->paging];
    int position = pass->ids[POSITIONS].values[row];
    uint8_t *page = table->pages[table->firsts[sequence_of(pass, row)] + position / PAGE_TOKENS];
    pass->machine->kernels->store(&kv->slot, page, position % PAGE_TOKENS, keys, values);
}

/* One position's row of rope's table: the cosines, then the sines. */
static void compute_cos_sin(Constants frequencies, float magnitude, int position, float *out) {
    for (size_t i = 0; i < frequencies.count; i++) {
        float angle = (float)position * frequencies.values[i];
        out[i] = cosf(angle) * magnitude;
        out[frequencies.count + i] = sinf(angle) * magnitude;
    }
}

static void clamp(float *restrict out, const float *x, int width, float low, float high) {
    for (int i = 0; i < width; i++) {
        float raised = low > x[i] ? low : x[i]; /* in this order, a NaN stays */
        out[i] = high < raised ? high : raised;
    }
}

static void repeat(float *out, const float *x, int width, int times) {
    for (int i = 0; i < width; i++)
        for (int copy = 0; copy < times; copy++)
            *out++ = x[i];
}

/* Takes `count` columns from `first` on, which is a multiple of PADDING. */
static void apply_to_columns(const ForwardPass *pass, const Instruction *op, int row, int thread,
                             int first, int count) {
    const Kernels *kernels = pass->machine->kernels;
    const float *x = (const float *)row_of(pass, &op->x, row, thread) + first;
    const float *y = row_of(pass, &op->y, row, thread);
    void *whole_out = row_of(pass, &op->out, row, thread);
    float *out = op->opcode == QUANTIZE ? NULL : (float *)whole_out + first;
    switch (op->opcode) {
    case ACTIVATE:
        kernels->activate(op->activate.kind, out, x, count);
        break;
    case ADD:
        kernels->add_rows(out, x, y + first, count);
        break;
    case MULTIPLY:
        kernels->multiply_rows(out, x, y + first, count);
        break;
    case AFFINE:
        kernels->multiply_rows(out, x, op->affine.scale.values + first, count);
        kernels->add_rows(out, out, op->affine.shift.values + first, count);
        break;
    case CLAMP:
        clamp(out, x, count, op->clamp.low, op->clamp.high);
        break;
    default:
        kernels->quantize(op->quantize.weight_type, (QuantizedRun *)whole_out + first / RUN, x,
                          count);
    }
}

static void apply(const ForwardPass *pass, const Instruction *op, int row, int thread) {
    const Kernels *kernels = pass->machine->kernels;
    const int width = op->x.width;
    const int x_row = op->opcode == SELECT ? pass->output_rows.values[row] : row;
    const float *x = row_of(pass, &op->x, x_row, thread), *y = row_of(pass, &op->y, row, thread);
    float *out = row_of(pass, &op->out, row, thread);
    switch (op->opcode) {
    case LOOKUP:
        kernels->read_row(op->lookup.table, pass->ids[op->lookup.ids].values[row], out);
        break;
    case NORM:
        for (int i = 0, size = (int)op->norm.weight.count; i < width; i += size)
            kernels->normalize(out + i, x + i, size, op->norm.is_centered, op->norm.epsilon,
                               op->norm.weight.values, op->norm.bias.values);
        break;
    case REPEAT:
        repeat(out, x, width, op->out.width / width);
        break;
    case CONVOLVE:
        convolve_row(pass, op, row, out);
        break;
    case ROUTE:
        choose_experts(&op->route, x, width, out);
        break;
    case MIX:
        kernels->mix(out, x, op->out.width, y, op->y.width);
        break;
    case COPY:
        memcpy(out + op->copy.out_column, x + op->copy.x_column, op->copy.count * sizeof(float));
        break;
    case SELECT:
        memcpy(out, x, width * sizeof(float));
        break;
    case COS_SIN:
        compute_cos_sin(op->cos_sin.frequencies, op->cos_sin.magnitude,
                        pass->ids[POSITIONS].values[row], out);
        break;
    case ROTATE:
        if (op->y.width < op->rotate.head_size)
            memcpy(out, x, width * sizeof(float));
        for (int i = 0; i < width; i += op->rotate.head_size)
            kernels->rotate(out + i, x + i, y, op->y.width / 2, op->rotate.is_adjacent);
        break;
    case STORE:
        store_in_page(pass, &op->store.kv, row, x, y);
        break;
    case READ_OUT:
        read_out(pass, row, x, width);
        break;
    default:
        apply_to_columns(pass, op, row, thread, 0, width);
    }
}

static int rows_per_task(const ForwardPass *pass) {
    int even_share = pass->row_count / (8 * pass->machine->threads);
    /* Neighbouring positions' keys share cache lines, so tasks take 16 to avoid false sharing. */
    const bool is_prefill =
        pass->phase->stores_kv && pass->row_count >= PAGE_TOKENS * pass->sequences;
    int rows =
        MAX(DIVIDE_UP(FLOATS_PER_TASK, pass->phase->row_floats), MIN(even_share, PAGE_TOKENS));
    return is_prefill ? ROUND_UP(rows, PAGE_TOKENS / 2) : rows;
}

static void row_task(void *context, int index, int thread) {
    const ForwardPass *pass = context;
    int rows = rows_per_task(pass), end = MIN((index + 1) * rows, pass->row_count);
    for (int row = index * rows; row < end; row++)
        for (int i = 0; i < pass->phase->count; i++)
            apply(pass, &pass->phase->instructions[i], pass->first_row + row, thread);
}

/* With fewer rows than threads, an element-wise chain is cut into this many parts for each row. */
static int parts_per_row(const ForwardPass *pass) {
    const Phase *phase = pass->phase;
    if (!phase->is_elementwise)
        return 1;
    return MAX(1,
               MIN(pass->machine->threads / pass->row_count, phase->row_floats / FLOATS_PER_TASK));
}

static void column_task(void *context, int index, int thread) {
    const ForwardPass *pass = context;
    const int parts = parts_per_row(pass), width = pass->phase->instructions[0].x.width;
    const int share = ROUND_UP(DIVIDE_UP(width, parts), PADDING), first = index % parts * share;
    for (int i = 0; first < width && i < pass->phase->count; i++)
        apply_to_columns(pass, &pass->phase->instructions[i], pass->first_row + index / parts,
                         thread, first, MIN(share, width - first));
}

void run_row_ops(ForwardPass *pass) {
    ThreadPool *pool = pass->machine->thread_pool;
    if (parts_per_row(pass) > 1)
        thread_pool_run(pool, column_task, pass, pass->row_count * parts_per_row(pass));
    else
        thread_pool_run(pool, row_task, pass, DIVIDE_UP(pass->row_count, rows_per_task(pass)));
    if (pass->phase->stores_convolutions)
        store_convolutions(pass);
}
