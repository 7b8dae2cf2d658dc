/* Chains of row ops. A row goes through the whole chain while it is in the nearest cache. */
#include <math.h>
#include <string.h>

#include "machine.h"

/* Work on fewer floats is done sooner than another thread hears of it. */
enum { FLOATS_PER_TASK = 8192 };

static int sequence_of(const Step *step, int row) {
    int low = 0, high = step->sequences;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (step->starts.values[middle] <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static void store_in_page(const Step *step, const Instruction *op, int row, const float *keys,
                          const float *values) {
    const PageTable *table = &step->tables[op->kind];
    int position = step->ids[POSITIONS].values[row];
    uint8_t *page = table->pages[table->firsts[sequence_of(step, row)] + position / PAGE_TOKENS];
    step->machine->kernels->store(&op->slot, page, position % PAGE_TOKENS, keys, values);
}

static void compute_turns(const Instruction *op, int position, float *out) {
    for (size_t i = 0; i < op->weight.count; i++) {
        float angle = (float)position * op->weight.values[i];
        out[i] = cosf(angle) * op->factor;
        out[op->weight.count + i] = sinf(angle) * op->factor;
    }
}

static void read_out(const Step *step, int row, const float *x, int width) {
    const Kernels *kernels = step->machine->kernels;
    float *floats = (float *)step->floats.data;
    if (step->readout == VALUES) {
        memcpy(floats + (size_t)row * width, x, width * sizeof(float));
        return;
    }
    int best = ((int32_t *)step->argmax.data)[row] = kernels->argmax(x, width);
    if (step->readout == LOGPROBS)
        floats[row] = best < 0 ? NAN
                               : x[step->targets.values[row]] - x[best] -
                                     kernels->log_sum_exp(x, width, x[best]);
}

static void apply(const Step *step, const Instruction *op, int row, int thread) {
    const Kernels *kernels = step->machine->kernels;
    const int width = op->x.width;
    const int x_row = op->opcode == SELECT ? step->output_rows.values[row] : row;
    const float *x = row_of(step, &op->x, x_row, thread), *y = row_of(step, &op->y, row, thread);
    float *out = row_of(step, &op->out, row, thread);
    switch (op->opcode) {
    case LOOKUP:
        kernels->read_row(op->matrix, step->ids[op->kind].values[row], out);
        break;
    case NORM:
        for (int i = 0; i < width; i += op->size)
            kernels->normalize(out + i, x + i, op->size, op->flag, op->factor, op->weight.values,
                               op->bias.values);
        break;
    case ACTIVATE:
        kernels->activate(op->kind, out, x, width);
        break;
    case ADD:
        kernels->add_rows(out, x, y, width);
        break;
    case MULTIPLY:
        kernels->multiply_rows(out, x, y, width);
        break;
    case AFFINE:
        kernels->multiply_rows(out, x, op->weight.values, width);
        kernels->add_rows(out, out, op->bias.values, width);
        break;
    case COPY:
        memcpy(out + op->to, x + op->from, op->size * sizeof(float));
        break;
    case SELECT:
        memcpy(out, x, width * sizeof(float));
        break;
    case TURNS:
        compute_turns(op, step->ids[POSITIONS].values[row], out);
        break;
    case ROTATE:
        if (op->y.width < op->size)
            memcpy(out, x, width * sizeof(float));
        for (int i = 0; i < width; i += op->size)
            kernels->rotate(out + i, x + i, y, op->y.width / 2, op->flag);
        break;
    case QUANTIZE:
        kernels->quantize(op->matrix->type, (QuantizedRun *)out, x, width);
        break;
    case STORE:
        store_in_page(step, op, row, x, y);
        break;
    default:
        read_out(step, row, x, width);
    }
}

static int rows_per_task(const Step *step) {
    int fair = step->row_count / (8 * step->machine->threads);
    /* Neighbouring positions' keys share cache lines, over which two threads would fight. */
    const bool stores_prompts =
        step->stage->stores && step->row_count >= PAGE_TOKENS * step->sequences;
    int rows = MAX(DIVIDE_UP(FLOATS_PER_TASK, step->stage->row_floats), MIN(fair, PAGE_TOKENS));
    return stores_prompts ? ROUND_UP(rows, PAGE_TOKENS / 2) : rows;
}

static void row_task(void *context, int index, int thread) {
    const Step *step = context;
    int rows = rows_per_task(step), end = MIN((index + 1) * rows, step->row_count);
    for (int row = index * rows; row < end; row++)
        for (int i = 0; i < step->stage->count; i++)
            apply(step, &step->stage->instructions[i], step->first_row + row, thread);
}

void run_row_ops(Step *step) {
    pool_run(step->machine->pool, row_task, step, DIVIDE_UP(step->row_count, rows_per_task(step)));
}
