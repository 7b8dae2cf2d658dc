/* Shares attention out among the threads: by tiles of queries, and where a tile is too large a part
   of the work, by spans of keys as well. */
#include "machine.h"

enum {
    TASKS_PER_THREAD = 8,
    MOST_PARTIAL_FLOATS = 16 << 20,
    /* Fewer partial results are merged sooner than another thread hears of them. */
    STATES_PER_MERGE = 64,
};

/* Some queries of one sequence, which make a tile with each key/value head. */
typedef struct {
    int sequence, first, count;
    int first_span, spans; /* of the keys that they may see */
    /* If they are split: where their tasks and results begin, by head and then by span. */
    int first_task;
    size_t first_float;
} Queries;

typedef struct {
    const Step *step;
    const Instruction *op;
    Queries *whole, *split;
    int whole_count, split_count, span_tasks;
    size_t partial_floats;
    int tiles_per_merge;
    /* Tiles in a row share the keys of a long sequence's head, or the rows of a short one. */
    bool by_head;
} Job;

static int key_count(const Step *step, const Instruction *op, int sequence) {
    if (op->kind == SOURCE_PAGES)
        return step->source_lengths.values[sequence];
    return step->ids[POSITIONS].values[step->starts.values[sequence + 1] - 1] + 1;
}

static QueryTile tile_of(const Job *job, const Queries *queries, int kv_head) {
    const Step *step = job->step;
    const Instruction *op = job->op;
    const PageTable *table = &step->tables[op->kind];
    int row = step->starts.values[queries->sequence];
    return (QueryTile){.scoring = &op->scoring,
                       .slot = &op->slot,
                       .pages = table->pages + table->firsts[queries->sequence],
                       .input = row_of(step, &op->x, row, 0),
                       .output = row_of(step, &op->out, row, 0),
                       .input_floats = op->x.stride / sizeof(float),
                       .output_floats = op->out.stride / sizeof(float),
                       .position = step->ids[POSITIONS].values[row],
                       .key_count = key_count(step, op, queries->sequence),
                       .kv_head = kv_head,
                       .first = queries->first,
                       .count = queries->count};
}

static size_t part_floats(const Job *job, const Queries *queries) {
    return queries->count * state_floats(&job->op->slot);
}

static float *part_of(const Job *job, const Queries *queries, int part) {
    return (float *)job->step->machine->partials.data + queries->first_float +
           part * part_floats(job, queries);
}

static void attend_whole(const Job *job, int index, float *scratch) {
    const Kernels *kernels = job->step->machine->kernels;
    const int heads = job->op->slot.kv_heads, count = job->whole_count;
    const Queries *queries = &job->whole[job->by_head ? index % count : index / heads];
    QueryTile tile = tile_of(job, queries, job->by_head ? index / count : index % heads);
    kernels->attend(&tile, queries->first_span, queries->first_span + queries->spans, scratch,
                    scratch + TILE_QUERIES * state_floats(tile.slot));
    kernels->conclude(&tile, scratch, 1, 0);
}

static void attend_span(const Job *job, int index, float *scratch) {
    const Queries *queries = job->split + job->split_count - 1;
    while (queries->first_task > index)
        queries--;
    int part = index - queries->first_task, span = queries->first_span + part % queries->spans;
    QueryTile tile = tile_of(job, queries, part / queries->spans);
    job->step->machine->kernels->attend(&tile, span, span + 1, part_of(job, queries, part),
                                        scratch);
}

static void attend_task(void *context, int index, int thread) {
    const Job *job = context;
    float *scratch = (float *)scratch_of(job->step->machine, thread);
    if (*job->step->abort) /* one attention over a long text takes seconds */
        return;
    if (index < job->span_tasks)
        attend_span(job, index, scratch);
    else
        attend_whole(job, index - job->span_tasks, scratch);
}

static void merge_task(void *context, int index, int thread) {
    const Job *job = context;
    const int heads = job->op->slot.kv_heads;
    int end = MIN((index + 1) * job->tiles_per_merge, job->split_count * heads);
    for (int i = index * job->tiles_per_merge; i < end; i++) {
        const Queries *queries = &job->split[i / heads];
        QueryTile tile = tile_of(job, queries, i % heads);
        job->step->machine->kernels->conclude(&tile,
                                              part_of(job, queries, i % heads * queries->spans),
                                              queries->spans, part_floats(job, queries));
    }
}

/* Lists all queries as whole, and returns their work in queries times spans. */
static int64_t list_tiles(Job *job) {
    const Step *step = job->step;
    const Instruction *op = job->op;
    const int sharing = op->scoring.heads / op->slot.kv_heads, window = op->scoring.window;
    int64_t work = 0;
    for (int s = 0; s < step->sequences; s++) {
        const int row = step->starts.values[s],
                  total = (step->starts.values[s + 1] - row) * sharing;
        const int last_span = (key_count(step, op, s) - 1) / SPAN;
        for (int first = 0; first < total; first += TILE_QUERIES) {
            int position = step->ids[POSITIONS].values[row + first / sharing];
            int span = window ? MIN(MAX(position - window + 1, 0) / SPAN, last_span) : 0;
            Queries queries = {s, first, MIN(TILE_QUERIES, total - first), span,
                               last_span + 1 - span};
            job->whole[job->whole_count++] = queries;
            work += (int64_t)queries.count * queries.spans;
        }
        job->by_head |= total > TILE_QUERIES;
    }
    return work * op->slot.kv_heads;
}

static void split_tiles_above(Job *job, int64_t most_work) {
    const int heads = job->op->slot.kv_heads, count = job->whole_count;
    job->whole_count = 0;
    job->tiles_per_merge = STATES_PER_MERGE;
    for (int i = 0; i < count; i++) {
        Queries queries = job->whole[i];
        size_t floats = part_floats(job, &queries) * queries.spans * heads;
        if (queries.spans == 1 || (int64_t)queries.count * queries.spans <= most_work ||
            job->partial_floats + floats > MOST_PARTIAL_FLOATS) {
            job->whole[job->whole_count++] = queries;
            continue;
        }
        queries.first_task = job->span_tasks;
        queries.first_float = job->partial_floats;
        job->split[job->split_count++] = queries;
        job->span_tasks += queries.spans * heads;
        job->partial_floats += floats;
        job->tiles_per_merge =
            MIN(job->tiles_per_merge, DIVIDE_UP(STATES_PER_MERGE, queries.count * queries.spans));
    }
}

bool run_attention(Step *step) {
    Machine *machine = step->machine;
    const Instruction *op = step->stage->instructions;
    const int heads = op->slot.kv_heads;
    size_t most = (size_t)step->rows * (op->scoring.heads / heads) / TILE_QUERIES + step->sequences;
    if (!region_reserve(&machine->tiles, 2 * most * sizeof(Queries)))
        return false;
    Queries *room = (Queries *)machine->tiles.data;
    Job job = {.step = step, .op = op, .whole = room, .split = room + most};
    int64_t work = list_tiles(&job);
    split_tiles_above(&job,
                      machine->threads == 1 ? work : work / (TASKS_PER_THREAD * machine->threads));
    /* Rounded up, or a growing sequence would have it mapped anew for every span. */
    if (!region_reserve(&machine->partials, ROUND_UP(job.partial_floats * sizeof(float), 1 << 20)))
        return false;
    pool_run(machine->pool, attend_task, &job, job.span_tasks + job.whole_count * heads);
    if (!*step->abort)
        pool_run(machine->pool, merge_task, &job,
                 DIVIDE_UP(job.split_count * heads, job.tiles_per_merge));
    return true;
}
