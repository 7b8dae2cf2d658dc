/* Runs sections, and divides matrix products among the threads. */
#include "machine.h"

enum {
    /* With few tokens, tasks are large, since prefetching has to start afresh in each. */
    FEW_TOKENS = 16,
    TASK_BYTES = 1 << 20,
    /* But if the matrices allow, each thread gets several, so that others can steal from it. */
    LEAST_TASK_BYTES = 128 << 10,
    TASKS_PER_THREAD = 4,
    /* With many tokens, a task's activations stay in the L2 cache while it reads its weights. */
    TASK_TOKENS = 264,
    TASK_GROUPS = 8,
};

/* The tokens are cut into slices. For each slice, the row groups of all the phase's matrices are
   cut into equal tasks. */
typedef struct {
    const ForwardPass *pass;
    int groups, tasks_per_slice, tokens_per_slice;
    ReadPattern read_pattern;
} Products;

static int group_count(const ForwardPass *pass, const Matrix *matrix) {
    return DIVIDE_UP(matrix->rows, pass->machine->kernels->group_rows);
}

static void multiply_task(void *context, int index, int thread) {
    const Products *products = context;
    const ForwardPass *pass = products->pass;
    int first_token = index / products->tasks_per_slice * products->tokens_per_slice;
    int64_t task = index % products->tasks_per_slice;
    int first = (int)(task * products->groups / products->tasks_per_slice);
    int end = (int)((task + 1) * products->groups / products->tasks_per_slice);
    for (const Instruction *op = pass->phase->instructions; end > 0; op++) {
        Product product = {.matrix = op->linear.matrix,
                           .bias = op->linear.bias.values,
                           .input = row_of(pass, &op->x, pass->first_row + first_token, thread),
                           .output = row_of(pass, &op->out, pass->first_row + first_token, thread),
                           .input_bytes = op->x.stride,
                           .output_floats = op->out.stride / sizeof(float),
                           .tokens = MIN(products->tokens_per_slice, pass->row_count - first_token),
                           .read_pattern = products->read_pattern};
        int count = group_count(pass, op->linear.matrix);
        if (first < count)
            pass->machine->kernels->multiply(&product, MAX(first, 0), MIN(end, count),
                                             scratch_of(pass->machine, thread));
        first -= count;
        end -= count;
    }
}

static bool multiply_in_parallel(ForwardPass *pass, ReadPattern read_pattern) {
    enum { TOKEN_MULTIPLE = 24 }; /* a multiple of most register tiles' tokens */
    const int threads = pass->machine->threads;
    Products products = {.pass = pass, .read_pattern = read_pattern};
    size_t bytes = 0;
    for (int i = 0; i < pass->phase->count; i++) {
        const Matrix *matrix = pass->phase->instructions[i].linear.matrix;
        products.groups += group_count(pass, matrix);
        bytes += group_count(pass, matrix) * matrix->group_bytes;
    }
    int tasks = pass->row_count <= FEW_TOKENS
                    ? (int)MAX(DIVIDE_UP(bytes, TASK_BYTES),
                               MIN(bytes / LEAST_TASK_BYTES, TASKS_PER_THREAD * (size_t)threads))
                    : MAX(DIVIDE_UP(products.groups, TASK_GROUPS), 8 * threads);
    products.tasks_per_slice = MIN(ROUND_UP(tasks, threads), products.groups);
    int slices = MAX(DIVIDE_UP(pass->row_count, TASK_TOKENS),
                     DIVIDE_UP(4 * threads, products.tasks_per_slice));
    products.tokens_per_slice = ROUND_UP(DIVIDE_UP(pass->row_count, slices), TOKEN_MULTIPLE);
    slices = DIVIDE_UP(pass->row_count, products.tokens_per_slice);
    thread_pool_run(pass->machine->thread_pool, multiply_task, &products,
                    slices * products.tasks_per_slice);
    return true;
}

/* A phase uses the read pattern that was faster so far, and ever more rarely tries the other. */
static bool run_products(ForwardPass *pass, Phase *phase,
                         bool (*multiply)(ForwardPass *, ReadPattern)) {
    double *speeds = phase->best_speeds;
    bool is_several_faster = speeds[SEVERAL_STREAMS] > speeds[ONE_STREAM];
    if (pass->row_count > 1)
        return multiply(pass, is_several_faster ? SEVERAL_STREAMS : ONE_STREAM);
    uint64_t earlier = phase->single_row_runs++;
    bool is_trial = !(earlier & (earlier + 1)); /* the 1st, 2nd, 4th, 8th... */
    ReadPattern read_pattern = is_several_faster != is_trial ? SEVERAL_STREAMS : ONE_STREAM;
    double began = clock_seconds();
    if (!multiply(pass, read_pattern))
        return false;
    double speed = 1 / (clock_seconds() - began + 1e-9);
    speeds[read_pattern] = MAX(speeds[read_pattern], speed);
    return true;
}

/* Returns whether there was memory for it. */
static bool compute_phase(ForwardPass *pass, Phase *phase) {
    switch (phase->instructions[0].opcode) {
    case LINEAR:
        return run_products(pass, phase, multiply_in_parallel);
    case EXPERTS:
        return run_products(pass, phase, multiply_by_experts);
    case ATTEND:
        return run_attention(pass);
    case SCAN:
        run_scan(pass);
        return true;
    default:
        run_row_ops(pass);
        return true;
    }
}

static Outcome run_phase(ForwardPass *pass, Phase *phase) {
    double began = pass->machine->is_profiling ? clock_seconds() : 0;
    pass->phase = phase;
    pass->experts_read = 0;
    ThreadPool *pool = pass->machine->thread_pool;
    thread_pool_time(pool, pass->machine->is_profiling ? &phase->shared_seconds : NULL);
    const bool had_memory = compute_phase(pass, phase);
    thread_pool_time(pool, NULL);
    if (!had_memory)
        return NO_MEMORY;
    if (pass->machine->is_profiling) {
        phase->seconds += clock_seconds() - began;
        phase->blocks++;
        phase->rows += pass->row_count;
        phase->experts_read += pass->experts_read;
    }
    return *pass->abort ? ABORTED : DONE;
}

static Outcome run_section(ForwardPass *pass, const Section *section) {
    int rows = section->on_outputs ? (int)pass->output_rows.count : pass->rows;
    pass->block_rows = MIN(section->block_rows, rows);
    if (!region_reserve(&pass->machine->block, section->row_bytes[BLOCK] * pass->block_rows))
        return NO_MEMORY;
    Outcome outcome = DONE;
    for (pass->first_row = 0; pass->first_row < rows; pass->first_row += pass->row_count) {
        pass->row_count = MIN(pass->block_rows, rows - pass->first_row);
        for (int i = 0; i < section->count; i++)
            if ((outcome = run_phase(pass, &section->phases[i])) != DONE)
                return outcome;
    }
    return outcome;
}

Outcome pass_run(ForwardPass *pass, int first_section, int end_section,
                 char message[MESSAGE_SIZE]) {
    const Section *sections = pass->machine->sections + first_section;
    Outcome outcome = pass_prepare(pass, sections, end_section - first_section, message);
    for (int i = 0; i < end_section - first_section && outcome == DONE; i++)
        outcome = run_section(pass, &sections[i]);
    return outcome;
}
