/* What a step returns for one output row. */
#include <math.h>
#include <string.h>

#include "machine.h"

/* The best of a row so far, with the worst of them at the root. */
typedef struct {
    float *values;
    int32_t *columns;
    int count;
} Heap;

static bool is_worse(float value, int column, float other_value, int other_column) {
    return value < other_value || (value == other_value && column > other_column);
}

static void sift_down(Heap heap, int place, float value, int column) {
    float *values = heap.values;
    int32_t *columns = heap.columns;
    for (int child; (child = 2 * place + 1) < heap.count; place = child) {
        child += child + 1 < heap.count &&
                 is_worse(values[child + 1], columns[child + 1], values[child], columns[child]);
        if (!is_worse(values[child], columns[child], value, column))
            break;
        values[place] = values[child];
        columns[place] = columns[child];
    }
    values[place] = value;
    columns[place] = column;
}

static void select_best(Heap heap, const float *x, int width) {
    enum { CHUNK = 32 }; /* few hold a new candidate, and the compiler vectorizes that test */
    for (int i = heap.count - 1; i >= 0; i--)
        sift_down(heap, i, x[i], i);
    for (int first = heap.count; first < width; first += CHUNK) {
        const float least = heap.values[0];
        int found = width - first < CHUNK;
        if (!found) {
            ROLLED
            for (int i = 0; i < CHUNK; i++)
                found += x[first + i] > least;
        }
        for (int i = first; found && i < MIN(first + CHUNK, width); i++)
            if (x[i] > heap.values[0])
                sift_down(heap, 0, x[i], i);
    }
}

void read_out(const ForwardPass *pass, int row, const float *x, int width) {
    const Kernels *kernels = pass->machine->kernels;
    float *floats = (float *)pass->floats.data;
    int32_t *argmax = (int32_t *)pass->argmax.data;
    if (pass->readout == VALUES && !pass->top_k) {
        memcpy(floats + (size_t)row * width, x, width * sizeof(float));
        return;
    }
    const int best = argmax[row] = kernels->argmax(x, width);
    if (pass->top_k) {
        const size_t first = (size_t)row * pass->top_k;
        select_best((Heap){floats + first, argmax + pass->output_rows.count + first, pass->top_k},
                    x, width);
    } else if (pass->readout == LOGPROBS) {
        floats[row] = best < 0 ? NAN
                               : x[pass->targets.values[row]] - x[best] -
                                     kernels->log_sum_exp(x, width, x[best]);
    }
}
