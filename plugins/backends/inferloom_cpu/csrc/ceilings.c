/* Measures how fast the threads can read memory and compute: the ceilings of decode and prompt. */
#include <string.h>

#include "machine.h"

enum { BEYOND_CACHES = 512 << 20, PIECE_BYTES = 4 << 20, PASSES = 4 };

typedef struct {
    uint8_t *memory;
    int streams, ahead; /* how many bytes ahead it prefetches, if at all */
} Sweep;

static void fill_task(void *context, int index, int thread) {
    const Sweep *sweep = context;
    memset(sweep->memory + (size_t)index * PIECE_BYTES, 1, PIECE_BYTES);
}

/* One byte fetches its whole line. */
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

static double best_sweep(Pool *pool, Region memory) {
    /* Processors differ in which of these suits them. */
    static const Sweep ways[] = {{NULL, 1}, {NULL, 1, 8192}, {NULL, 2}, {NULL, 4}, {NULL, 8}};
    const int pieces = (int)(memory.size / PIECE_BYTES), count = sizeof ways / sizeof *ways;
    double best = 0;
    for (int pass = 0; pass < PASSES * count; pass++) {
        Sweep sweep = ways[pass % count];
        sweep.memory = memory.data;
        double began = clock_seconds();
        pool_run(pool, read_task, &sweep, pieces);
        double speed = (double)pieces * PIECE_BYTES / (clock_seconds() - began);
        best = MAX(best, speed);
    }
    return best;
}

double read_bandwidth(const Machine *machine) {
    Region memory = machine->weights;
    if (memory.size >= BEYOND_CACHES)
        return best_sweep(machine->pool,
                          (Region){memory.data, MIN(memory.size, 2 * BEYOND_CACHES)});
    memory = (Region){0};
    if (!region_reserve(&memory, 2 * BEYOND_CACHES))
        return 0;
    pool_run(machine->pool, fill_task, &(Sweep){memory.data}, (int)(memory.size / PIECE_BYTES));
    double speed = best_sweep(machine->pool, memory);
    region_free(&memory);
    return speed;
}

enum { SPINS_PER_TASK = 2048, TASKS_PER_THREAD = 16 };

typedef struct {
    const Kernels *kernels;
    bool on_bytes;
    int operations; /* in one spin */
} Spinning;

static void spin_task(void *context, int index, int thread) {
    Spinning *spinning = context;
    _Alignas(CACHE_LINE) float zeros[SPIN_BYTES / sizeof(float)] = {0};
    int operations = 0;
    for (int i = 0; i < SPINS_PER_TASK; i++)
        operations = spinning->kernels->spin(spinning->on_bytes, zeros);
    if (index == 0)
        spinning->operations = operations;
}

double arithmetic_rate(const Machine *machine, bool on_bytes) {
    const int tasks = TASKS_PER_THREAD * machine->threads;
    Spinning spinning = {machine->kernels, on_bytes};
    double best = 0;
    for (int pass = 0; pass < 4 * PASSES; pass++) {
        double began = clock_seconds();
        pool_run(machine->pool, spin_task, &spinning, tasks);
        double seconds = clock_seconds() - began;
        best = MAX(best, (double)spinning.operations * SPINS_PER_TASK * tasks / seconds);
    }
    return best;
}
