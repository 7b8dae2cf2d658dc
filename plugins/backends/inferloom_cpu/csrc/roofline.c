/* Measures how fast the threads can read memory and compute: the limits of decode and prefill. */
#include <string.h>

#include "machine.h"

enum { BEYOND_CACHES = 512 << 20, PIECE_BYTES = 4 << 20, ROUNDS = 4 };

typedef struct {
    uint8_t *memory;
    int streams, ahead; /* how many bytes ahead it prefetches, if at all */
} Sweep;

static void fill_task(void *context, int index, int thread) {
    const Sweep *sweep = context;
    memset(sweep->memory + (size_t)index * PIECE_BYTES, 1, PIECE_BYTES);
}

/* Reading one byte fetches its whole cache line. */
static void read_task(void *context, int index, int thread) {
    const Sweep *sweep = context;
    const volatile uint8_t *piece = sweep->memory + (size_t)index * PIECE_BYTES;
    const size_t length = PIECE_BYTES / sweep->streams;
    const size_t ahead = sweep->ahead;
    for (size_t i = 0; i < length; i += CACHE_LINE) {
        for (size_t at = i; at < PIECE_BYTES; at += length) {
            if (ahead)
                PREFETCH((uintptr_t)piece + at + ahead);
            (void)piece[at];
        }
    }
}

static double best_sweep(ThreadPool *pool, Region memory) {
    /* Processors differ in which of these suits them. */
    static const Sweep patterns[] = {{NULL, 1}, {NULL, 1, 8192}, {NULL, 2}, {NULL, 4}, {NULL, 8}};
    const int pieces = (int)(memory.size / PIECE_BYTES), count = sizeof patterns / sizeof *patterns;
    double best = 0;
    for (int trial = 0; trial < ROUNDS * count; trial++) {
        Sweep sweep = patterns[trial % count];
        sweep.memory = memory.data;
        double began = clock_seconds();
        thread_pool_run(pool, read_task, &sweep, pieces);
        double speed = (double)pieces * PIECE_BYTES / (clock_seconds() - began);
        best = MAX(best, speed);
    }
    return best;
}

double read_bandwidth(const Machine *machine) {
    Region memory = machine->weights;
    if (memory.size >= BEYOND_CACHES)
        return best_sweep(machine->thread_pool,
                          (Region){memory.data, MIN(memory.size, 2 * BEYOND_CACHES)});
    memory = (Region){0};
    if (!region_reserve(&memory, 2 * BEYOND_CACHES))
        return 0;
    thread_pool_run(machine->thread_pool, fill_task, &(Sweep){memory.data},
                    (int)(memory.size / PIECE_BYTES));
    double speed = best_sweep(machine->thread_pool, memory);
    region_free(&memory);
    return speed;
}

enum { LOOPS_PER_TASK = 2048, TASKS_PER_THREAD = 16 };

typedef struct {
    const Kernels *kernels;
    bool is_int8;
    int operations; /* in one call of the kernel */
} PeakLoop;

static void peak_task(void *context, int index, int thread) {
    PeakLoop *loop = context;
    _Alignas(CACHE_LINE) float zeros[PEAK_LOOP_BYTES / sizeof(float)] = {0};
    int operations = 0;
    for (int i = 0; i < LOOPS_PER_TASK; i++)
        operations = loop->kernels->peak_loop(loop->is_int8, zeros);
    if (index == 0)
        loop->operations = operations;
}

double arithmetic_rate(const Machine *machine, bool is_int8) {
    const int tasks = TASKS_PER_THREAD * machine->threads;
    PeakLoop loop = {machine->kernels, is_int8};
    double best = 0;
    for (int trial = 0; trial < 4 * ROUNDS; trial++) {
        double began = clock_seconds();
        thread_pool_run(machine->thread_pool, peak_task, &loop, tasks);
        double seconds = clock_seconds() - began;
        best = MAX(best, (double)loop.operations * LOOPS_PER_TASK * tasks / seconds);
    }
    return best;
}
