/* Measures how fast the threads can read memory and compute: the ceilings of decode and prompt. */
#include <string.h>

#include "machine.h"

enum { PIECE_BYTES = 4 << 20, PASSES = 4 };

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

double read_bandwidth(Pool *pool, size_t bytes) {
    int pieces = (int)DIVIDE_UP(bytes, PIECE_BYTES);
    Region memory = {0};
    if (!region_reserve(&memory, (size_t)pieces * PIECE_BYTES))
        return 0;
    Sweep sweep = {memory.data};
    pool_run(pool, fill_task, &sweep, pieces);
    double best = 0;
    /* Processors differ in which of these suits them. */
    static const int ways[][2] = {{1, 0}, {1, 8192}, {2, 0}, {4, 0}, {8, 0}};
    for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
        sweep = (Sweep){memory.data, ways[way][0], ways[way][1]};
        for (int pass = 0; pass < PASSES; pass++) {
            double began = clock_seconds();
            pool_run(pool, read_task, &sweep, pieces);
            double speed = (double)memory.size / (clock_seconds() - began);
            best = MAX(best, speed);
        }
    }
    region_free(&memory);
    return best;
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
