/* Divides a phase of matrix products among the threads. */
#include "machine.h"

enum {
    /* With few tokens, tasks are large, since prefetching has to start afresh in each. */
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

bool multiply_by_matrices(ForwardPass *pass, ReadPattern read_pattern) {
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
