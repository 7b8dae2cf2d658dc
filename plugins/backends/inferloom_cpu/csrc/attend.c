/* Shares attention out among the threads: by tiles of queries, and where those are too few to go
   round, by spans of keys as well. */
#include "machine.h"

/* Tiles of more queries are never split, which bounds the memory for partial results. */
enum { MOST_SPLIT_QUERIES = 32 };

typedef struct {
    int sequence, first, count;
} Queries;

typedef struct {
    const Step *step;
    const Instruction *op;
    const Queries *queries;
    int count;         /* of `queries`, each of which is a tile for every key/value head */
    int parts;         /* spans that a tile is split into */
    size_t pitch;      /* floats between two partial results */
    int tiles_at_once; /* in a task that merges them */
    /* Tiles in a row share the keys of a long sequence's head, or the rows of a short one. */
    bool by_head;
} Job;

static int key_count(const Step *step, const Instruction *op, int sequence) {
    if (op->kind == SOURCE_PAGES)
        return step->source_lengths.values[sequence];
    return step->ids[POSITIONS].values[step->starts.values[sequence + 1] - 1] + 1;
}

static QueryTile tile_at(const Job *job, int index) {
    const Step *step = job->step;
    const Instruction *op = job->op;
    const PageTable *table = &step->tables[op->kind];
    Queries queries = job->queries[job->by_head ? index % job->count : index / op->slot.kv_heads];
    int row = step->starts.values[queries.sequence];
    return (QueryTile){.scoring = &op->scoring,
                       .slot = &op->slot,
                       .pages = table->pages + table->firsts[queries.sequence],
                       .input = row_of(step, &op->x, row, 0),
                       .output = row_of(step, &op->out, row, 0),
                       .input_floats = op->x.stride / sizeof(float),
                       .output_floats = op->out.stride / sizeof(float),
                       .position = step->ids[POSITIONS].values[row],
                       .key_count = key_count(step, op, queries.sequence),
                       .kv_head = job->by_head ? index / job->count : index % op->slot.kv_heads,
                       .first = queries.first,
                       .count = queries.count};
}

static void whole_task(void *context, int index, int thread) {
    const Job *job = context;
    const Machine *machine = job->step->machine;
    if (*job->step->abort) /* one attention over a long text takes seconds */
        return;
    QueryTile tile = tile_at(job, index);
    float *states = (float *)scratch_of(machine, thread);
    machine->kernels->attend(&tile, 0, DIVIDE_UP(tile.key_count, SPAN), states,
                             states + TILE_QUERIES * state_floats(tile.slot));
    machine->kernels->conclude(&tile, states, 1, 0);
}

static void span_task(void *context, int index, int thread) {
    const Job *job = context;
    const Machine *machine = job->step->machine;
    QueryTile tile = tile_at(job, index / job->parts);
    int span = index % job->parts;
    if (span * SPAN < tile.key_count)
        machine->kernels->attend(&tile, span, span + 1,
                                 (float *)machine->partials.data + index * job->pitch,
                                 (float *)scratch_of(machine, thread));
}

static void merge_task(void *context, int index, int thread) {
    const Job *job = context;
    const Machine *machine = job->step->machine;
    int end = MIN((index + 1) * job->tiles_at_once, job->count * job->op->slot.kv_heads);
    for (int i = index * job->tiles_at_once; i < end; i++) {
        QueryTile tile = tile_at(job, i);
        float *states = (float *)machine->partials.data + i * job->parts * job->pitch;
        machine->kernels->conclude(&tile, states, DIVIDE_UP(tile.key_count, SPAN), job->pitch);
    }
}

bool run_attention(Step *step) {
    Machine *machine = step->machine;
    const Instruction *op = step->stage->instructions;
    const int sharing = op->scoring.heads / op->slot.kv_heads;
    size_t most = (size_t)step->rows * sharing / TILE_QUERIES + step->sequences;
    if (!region_reserve(&machine->tiles, most * sizeof(Queries)))
        return false;
    Queries *queries = (Queries *)machine->tiles.data;
    Job job = {.step = step, .op = op, .queries = queries};
    int widest = 0;
    for (int s = 0; s < step->sequences; s++) {
        int total = (step->starts.values[s + 1] - step->starts.values[s]) * sharing;
        for (int first = 0; first < total; first += TILE_QUERIES)
            queries[job.count++] = (Queries){s, first, MIN(TILE_QUERIES, total - first)};
        widest = MAX(widest, total);
        job.parts = MAX(job.parts, DIVIDE_UP(key_count(step, op, s), SPAN));
    }
    job.by_head = widest > TILE_QUERIES;
    int tiles = job.count * op->slot.kv_heads;
    if (job.parts == 1 || machine->threads == 1 || tiles >= 8 * machine->threads ||
        widest > MOST_SPLIT_QUERIES) {
        pool_run(machine->pool, whole_task, &job, tiles);
        return true;
    }
    job.pitch = widest * state_floats(&op->slot);
    job.tiles_at_once = DIVIDE_UP(64, job.parts * widest);
    /* Rounded up, or a growing sequence would have it mapped anew for every span. */
    size_t bytes = ROUND_UP(job.pitch * job.parts * tiles * sizeof(float), 1 << 20);
    if (!region_reserve(&machine->partials, bytes))
        return false;
    pool_run(machine->pool, span_task, &job, tiles * job.parts);
    pool_run(machine->pool, merge_task, &job, DIVIDE_UP(tiles, job.tiles_at_once));
    return true;
}
