/* Runs sections, and shares matrix products out among the threads. */
#include "machine.h"

enum {
    /* With few tokens, tasks are few and long, since each starts new streams from memory. */
    FEW_TOKENS = 16,
    TASK_BYTES = 1 << 20,
    /* But where there is enough, each thread gets several, so that a slow core can be helped. */
    LEAST_TASK_BYTES = 128 << 10,
    TASKS_PER_THREAD = 4,
    /* With many, its activations stay in the second-level cache while its groups pass by. */
    TASK_TOKENS = 144,
    TASK_GROUPS = 8,
};

/* The groups of all a stage's matrices are cut into equal tasks, for each share of the tokens. */
typedef struct {
    const Step *step;
    int groups, share_tasks, share_tokens;
    Reading reading;
} Products;

static int group_count(const Step *step, const Matrix *matrix) {
    return DIVIDE_UP(matrix->rows, step->machine->kernels->group_rows);
}

static void multiply_task(void *context, int index, int thread) {
    const Products *products = context;
    const Step *step = products->step;
    int skipped = index / products->share_tasks * products->share_tokens;
    int64_t task = index % products->share_tasks;
    int first = (int)(task * products->groups / products->share_tasks);
    int end = (int)((task + 1) * products->groups / products->share_tasks);
    for (const Instruction *op = step->stage->instructions; end > 0; op++) {
        Product product = {.matrix = op->matrix,
                           .bias = op->bias.values,
                           .input = row_of(step, &op->x, step->first_row + skipped, thread),
                           .output = row_of(step, &op->out, step->first_row + skipped, thread),
                           .input_bytes = op->x.stride,
                           .output_floats = op->out.stride / sizeof(float),
                           .tokens = MIN(products->share_tokens, step->row_count - skipped),
                           .reading = products->reading};
        int count = group_count(step, op->matrix);
        if (first < count)
            step->machine->kernels->multiply(&product, MAX(first, 0), MIN(end, count),
                                             scratch_of(step->machine, thread));
        first -= count;
        end -= count;
    }
}

static void share_products(Step *step, Reading reading) {
    enum { WHOLE_TILES = 24 }; /* tokens that tiles of most sizes divide */
    const int threads = step->machine->threads;
    Products products = {.step = step, .reading = reading};
    size_t bytes = 0;
    for (int i = 0; i < step->stage->count; i++) {
        const Matrix *matrix = step->stage->instructions[i].matrix;
        products.groups += group_count(step, matrix);
        bytes += group_count(step, matrix) * matrix->group_bytes;
    }
    int tasks = step->row_count <= FEW_TOKENS
                    ? (int)MAX(DIVIDE_UP(bytes, TASK_BYTES),
                               MIN(bytes / LEAST_TASK_BYTES, TASKS_PER_THREAD * (size_t)threads))
                    : MAX(DIVIDE_UP(products.groups, TASK_GROUPS), 8 * threads);
    products.share_tasks = MIN(ROUND_UP(tasks, threads), products.groups);
    int shares =
        MAX(DIVIDE_UP(step->row_count, TASK_TOKENS), DIVIDE_UP(4 * threads, products.share_tasks));
    products.share_tokens = ROUND_UP(DIVIDE_UP(step->row_count, shares), WHOLE_TILES);
    shares = DIVIDE_UP(step->row_count, products.share_tokens);
    pool_run(step->machine->pool, multiply_task, &products, shares * products.share_tasks);
}

/* A stage reads its weights in its fastest way so far, and ever more rarely tries the other. */
static void run_products(Step *step, Stage *stage) {
    double *speeds = stage->best_speeds;
    bool several = speeds[SEVERAL_STREAMS] > speeds[ONE_STREAM];
    if (step->row_count > 1) {
        share_products(step, several ? SEVERAL_STREAMS : ONE_STREAM);
        return;
    }
    uint64_t earlier = stage->single_rows++;
    bool is_trial = !(earlier & (earlier + 1)); /* the 1st, 2nd, 4th, 8th... */
    Reading reading = several != is_trial ? SEVERAL_STREAMS : ONE_STREAM;
    double began = clock_seconds();
    share_products(step, reading);
    double speed = 1 / (clock_seconds() - began + 1e-9);
    speeds[reading] = MAX(speeds[reading], speed);
}

static Outcome run_stage(Step *step, Stage *stage) {
    double began = step->machine->is_profiling ? clock_seconds() : 0;
    Opcode opcode = stage->instructions[0].opcode;
    step->stage = stage;
    if (opcode == LINEAR)
        run_products(step, stage);
    else if (opcode != ATTEND)
        run_row_ops(step);
    else if (!run_attention(step))
        return NO_MEMORY;
    if (step->machine->is_profiling) {
        stage->seconds += clock_seconds() - began;
        stage->passes++;
        stage->rows += step->row_count;
    }
    return *step->abort ? ABORTED : DONE;
}

static Outcome run_section(Step *step, const Section *section) {
    int rows = section->on_outputs ? (int)step->output_rows.count : step->rows;
    step->block_rows = MIN(section->block_rows, rows);
    if (!region_reserve(&step->machine->block, section->row_bytes[BLOCK] * step->block_rows))
        return NO_MEMORY;
    Outcome outcome = DONE;
    for (step->first_row = 0; step->first_row < rows; step->first_row += step->row_count) {
        step->row_count = MIN(step->block_rows, rows - step->first_row);
        for (int i = 0; i < section->count; i++)
            if ((outcome = run_stage(step, &section->stages[i])) != DONE)
                return outcome;
    }
    return outcome;
}

Outcome step_run(Step *step, int first_section, int end_section, char message[MESSAGE_SIZE]) {
    const Section *sections = step->machine->sections + first_section;
    Outcome outcome = step_prepare(step, sections, end_section - first_section, message);
    for (int i = 0; i < end_section - first_section && outcome == DONE; i++)
        outcome = run_section(step, &sections[i]);
    return outcome;
}
