/* Products with experts. A block's choices are sorted by expert, so that each expert's weights
   are read once for all its tokens. A task gathers those tokens, runs the ordinary product, and
   puts the results back in their rows. */
#include <string.h>

#include "machine.h"

enum {
    /* A task's inputs, and the results that it has yet to put back, stay in the L2 cache. */
    TASK_TOKENS = 192,
    RESULT_FLOATS = TASK_TOKENS * (4 * PADDING + 16),
    /* Reading and unpacking a weight takes about as long as multiplying this many tokens by it. */
    READ_COST = 8,
    /* With many tokens, tasks differ in size, so it takes more of them to keep the threads even. */
    TASKS_PER_THREAD = 4,
    UNEVEN_TASKS_PER_THREAD = 32,
};

typedef struct {
    int row, slot;
} Choice;

/* Some of one expert's tokens, times some row groups. Those are numbered across all the phase's
   matrices. */
typedef struct {
    int expert, first_choice, tokens, first_group, end_group;
} ExpertTask;

typedef struct {
    const ForwardPass *pass;
    ReadPattern read_pattern;
    int *starts; /* where each expert's choices begin, and then where the last one's end */
    Choice *choices;
    ExpertTask *tasks;
} ExpertProducts;

static size_t input_bytes(const Matrix *stack) {
    return is_quantized(stack->type) ? stack->columns / RUN * sizeof(QuantizedRun)
                                     : stack->columns * sizeof(float);
}

/* An odd number of cache lines, so that the tokens do not map to the same cache sets. */
static size_t input_pitch(const Matrix *stack) {
    return (DIVIDE_UP(input_bytes(stack), CACHE_LINE) | 1) * CACHE_LINE;
}

size_t experts_scratch_bytes(const Instruction *op) {
    return PANEL_BYTES + RESULT_FLOATS * sizeof(float) +
           TASK_TOKENS * input_pitch(op->experts.stack);
}

static int group_count(const ForwardPass *pass, const Instruction *op) {
    return DIVIDE_UP(op->experts.rows, pass->machine->kernels->group_rows);
}

static Matrix matrix_of(const ForwardPass *pass, const Experts *experts, int expert) {
    const int groups = ROUND_UP(experts->rows, PADDING) / pass->machine->kernels->group_rows;
    Matrix matrix = *experts->stack;
    matrix.rows = experts->rows;
    matrix.data += (size_t)expert * groups * matrix.group_bytes;
    return matrix;
}

static const uint8_t *source_of(const ForwardPass *pass, const Instruction *op, Choice choice) {
    const Matrix *stack = op->experts.stack;
    const size_t slot_bytes = op->x.width == stack->columns ? 0 : input_bytes(stack);
    return (const uint8_t *)row_of(pass, &op->x, choice.row, 0) + choice.slot * slot_bytes;
}

static void gather(const ForwardPass *pass, const Instruction *op, const Choice *choices,
                   int tokens, uint8_t *to) {
    const size_t bytes = input_bytes(op->experts.stack), pitch = input_pitch(op->experts.stack);
    for (int t = 0; t < tokens; t++) {
        /* The rows are scattered, so the hardware prefetcher cannot know the next one. */
        const uint8_t *ahead = source_of(pass, op, choices[MIN(t + 2, tokens - 1)]);
        for (size_t byte = 0; byte < bytes; byte += CACHE_LINE)
            PREFETCH(ahead + byte);
        memcpy(to + t * pitch, source_of(pass, op, choices[t]), bytes);
    }
}

static float *destination_of(const ForwardPass *pass, const Instruction *op, Choice choice) {
    return (float *)row_of(pass, &op->out, choice.row, 0) + choice.slot * op->experts.rows;
}

/* Applies the scale and the bias to `count` of a token's results, and puts them in its row. */
static void put_back(const ForwardPass *pass, const Instruction *op, int expert, float *destination,
                     int first, int count, float *results) {
    const Experts *experts = &op->experts;
    for (int i = 0; experts->scale.values && i < count; i++)
        results[i] *= experts->scale.values[expert];
    if (experts->bias.values)
        pass->machine->kernels->add_rows(
            results, results, experts->bias.values + (size_t)expert * experts->rows + first, count);
    memcpy(destination, results, count * sizeof(float));
}

static void multiply_groups(const ExpertProducts *products, const ExpertTask *task,
                            const Instruction *op, int first, int end, uint8_t *scratch) {
    const ForwardPass *pass = products->pass;
    const int group_rows = pass->machine->kernels->group_rows;
    const int groups_at_once = (RESULT_FLOATS / task->tokens - 16) / PADDING * PADDING / group_rows;
    const Matrix whole = matrix_of(pass, &op->experts, task->expert);
    Matrix part = whole;
    float *destinations[TASK_TOKENS];
    Product product = {.matrix = &part,
                       .input = scratch + PANEL_BYTES + RESULT_FLOATS * sizeof(float),
                       .output = (float *)(scratch + PANEL_BYTES),
                       .input_bytes = input_pitch(&whole),
                       .output_floats = (size_t)groups_at_once * group_rows + 16,
                       .tokens = task->tokens,
                       .read_pattern = products->read_pattern,
                       .destinations = destinations};
    for (; first < end; first += groups_at_once) {
        const int groups = MIN(groups_at_once, end - first);
        part.data = whole.data + first * whole.group_bytes;
        part.rows = MIN(groups * group_rows, whole.rows - first * group_rows);
        for (int t = 0; t < task->tokens; t++)
            destinations[t] = destination_of(pass, op, products->choices[task->first_choice + t]) +
                              first * group_rows;
        pass->machine->kernels->multiply(&product, 0, groups, scratch);
        for (int t = 0; t < task->tokens; t++)
            put_back(pass, op, task->expert, destinations[t], first * group_rows, part.rows,
                     product.output + t * product.output_floats);
    }
}

static void run_task(void *context, int index, int thread) {
    const ExpertProducts *products = context;
    const ForwardPass *pass = products->pass;
    const ExpertTask *task = &products->tasks[index];
    uint8_t *scratch = scratch_of(pass->machine, thread);
    int first = task->first_group, end = task->end_group;
    bool is_gathered = false; /* a phase's instructions all have one input */
    for (const Instruction *op = pass->phase->instructions; end > 0; op++) {
        const int count = group_count(pass, op);
        if (first < count) {
            if (!is_gathered)
                gather(pass, op, products->choices + task->first_choice, task->tokens,
                       scratch + PANEL_BYTES + RESULT_FLOATS * sizeof(float));
            is_gathered = true;
            multiply_groups(products, task, op, MAX(first, 0), MIN(end, count), scratch);
        }
        first -= count;
        end -= count;
    }
}

/* The ids need not come from ROUTE, so one that is out of range is taken for 0. */
static int expert_at(const ForwardPass *pass, const Instruction *op, Choice choice) {
    float id = ((const float *)row_of(pass, &op->y, choice.row, 0))[choice.slot];
    return id >= 0 && id < (float)op->experts.count ? (int)id : 0;
}

/* A counting sort, which keeps each expert's tokens in order. */
static void sort_choices(ExpertProducts *products) {
    const ForwardPass *pass = products->pass;
    const Instruction *op = pass->phase->instructions;
    const int end_row = pass->first_row + pass->row_count;
    int *starts = products->starts;
    memset(starts, 0, (op->experts.count + 1u) * sizeof(int));
    for (int row = pass->first_row; row < end_row; row++)
        for (int slot = 0; slot < op->y.width; slot++)
            starts[expert_at(pass, op, (Choice){row, slot})]++;
    for (int expert = 0; expert < op->experts.count; expert++)
        starts[expert + 1] += starts[expert];
    for (int row = end_row - 1; row >= pass->first_row; row--) {
        for (int slot = op->y.width - 1; slot >= 0; slot--) {
            Choice choice = {row, slot};
            products->choices[--starts[expert_at(pass, op, choice)]] = choice;
        }
    }
}

/* Cuts each expert's tokens into slices, and a slice's rows into parts of about equal cost. */
static int plan_tasks(ForwardPass *pass, const ExpertProducts *products, int wanted) {
    const int experts = pass->phase->instructions->experts.count, *starts = products->starts;
    int groups = 0, count = 0;
    for (int i = 0; i < pass->phase->count; i++)
        groups += group_count(pass, &pass->phase->instructions[i]);
    pass->experts_read = 0;
    for (int expert = 0; expert < experts; expert++)
        pass->experts_read += starts[expert + 1] > starts[expert];
    const int64_t total_cost = starts[experts] + (int64_t)pass->experts_read * READ_COST;
    for (int expert = 0; expert < experts; expert++) {
        for (int first = starts[expert], tokens; first < starts[expert + 1]; first += tokens) {
            const int left = starts[expert + 1] - first, slices = DIVIDE_UP(left, TASK_TOKENS);
            tokens = MIN(ROUND_UP(DIVIDE_UP(left, slices), TOKEN_MULTIPLE), left);
            const int64_t cost = tokens + (first == starts[expert] ? READ_COST : 0);
            const int64_t parts = MIN(DIVIDE_UP(cost * wanted, total_cost), groups);
            for (int64_t part = 0; part < parts; part++)
                products->tasks[count++] =
                    (ExpertTask){expert, first, tokens, (int)(part * groups / parts),
                                 (int)((part + 1) * groups / parts)};
        }
    }
    return count;
}

/* Asks the disk for all the chosen experts at once. Page faults would wait for piece after piece,
   and read each expert's neighbours too. */
static void read_experts_ahead(const ExpertProducts *products) {
    const ForwardPass *pass = products->pass;
    const Instruction *ops = pass->phase->instructions;
    for (int expert = 0; expert < ops->experts.count; expert++) {
        if (products->starts[expert] == products->starts[expert + 1])
            continue;
        for (const Instruction *op = ops; op < ops + pass->phase->count; op++) {
            const Matrix matrix = matrix_of(pass, &op->experts, expert);
            read_ahead(matrix.data, group_count(pass, op) * matrix.group_bytes);
        }
    }
}

bool multiply_by_experts(ForwardPass *pass, ReadPattern read_pattern) {
    Machine *machine = pass->machine;
    const Instruction *op = pass->phase->instructions;
    const int wanted = machine->threads *
                       (pass->row_count <= FEW_TOKENS ? TASKS_PER_THREAD : UNEVEN_TASKS_PER_THREAD);
    const size_t choices = (size_t)pass->row_count * op->y.width, experts = op->experts.count;
    /* Rounding up adds at most a part to each slice, and a slice to each expert. */
    const size_t most_tasks = wanted + experts + choices / TOKEN_MULTIPLE;
    const size_t bytes =
        (experts + 1) * sizeof(int) + choices * sizeof(Choice) + most_tasks * sizeof(ExpertTask);
    if (choices > INT32_MAX || !region_reserve(&machine->tasks, bytes))
        return false;
    ExpertProducts products = {pass, read_pattern, (int *)machine->tasks.data};
    products.choices = (Choice *)(products.starts + experts + 1);
    products.tasks = (ExpertTask *)(products.choices + choices);
    sort_choices(&products);
    if (machine->has_cold_experts)
        read_experts_ahead(&products);
    thread_pool_run(machine->thread_pool, run_task, &products, plan_tasks(pass, &products, wanted));
    return true;
}
