/* Divides attention among the threads by tiles of queries. A tile that is too large a part of the
   work is split by spans of keys as well, as in flash decoding, and its results are then merged. */
#include "machine.h"

enum {
    TASKS_PER_THREAD = 8,
    MOST_PARTIAL_FLOATS = 16 << 20,
    /* For a smaller merge, handing it to another thread costs more than doing it. */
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
    const ForwardPass *pass;
    const Instruction *op;
    const Slot *slot;
    Queries *unsplit, *split;
    int unsplit_count, split_count, span_tasks;
    size_t partial_floats;
    int tiles_per_merge;
    /* The order of tasks. For long sequences it is head by head, so that consecutive tasks reuse
       keys in the processor's cache. For short ones it is by queries, so that they reuse rows. */
    bool by_head;
} Tiling;

static QueryTile tile_of(const Tiling *tiling, const Queries *queries, int kv_head) {
    const ForwardPass *pass = tiling->pass;
    const Instruction *op = tiling->op;
    const PageTable *table = &pass->tables[op->attend.kv.paging];
    int row = pass->starts.values[queries->sequence];
    return (QueryTile){.scoring = &op->attend.scoring,
                       .slot = tiling->slot,
                       .pages = table->pages + table->firsts[queries->sequence],
                       .input = row_of(pass, &op->x, row, 0),
                       .output = row_of(pass, &op->out, row, 0),
                       .input_floats = op->x.stride / sizeof(float),
                       .output_floats = op->out.stride / sizeof(float),
                       .position = pass->ids[POSITIONS].values[row],
                       .key_count = key_count(pass, op->attend.kv.paging, queries->sequence),
                       .kv_head = kv_head,
                       .first = queries->first,
                       .count = queries->count};
}

static size_t part_floats(const Tiling *tiling, const Queries *queries) {
    return queries->count * state_floats(tiling->slot);
}

static float *part_of(const Tiling *tiling, const Queries *queries, int part) {
    return (float *)tiling->pass->machine->partials.data + queries->first_float +
           part * part_floats(tiling, queries);
}

static void attend_unsplit(const Tiling *tiling, int index, float *scratch) {
    const Kernels *kernels = tiling->pass->machine->kernels;
    const int heads = tiling->slot->kv_heads, count = tiling->unsplit_count;
    const Queries *queries = &tiling->unsplit[tiling->by_head ? index % count : index / heads];
    QueryTile tile = tile_of(tiling, queries, tiling->by_head ? index / count : index % heads);
    kernels->attend(&tile, queries->first_span, queries->first_span + queries->spans, scratch,
                    scratch + TILE_QUERIES * state_floats(tile.slot));
    kernels->finish_attention(&tile, scratch, 1, 0);
}

static void attend_span(const Tiling *tiling, int index, float *scratch) {
    const Queries *queries = tiling->split + tiling->split_count - 1;
    while (queries->first_task > index)
        queries--;
    int part = index - queries->first_task, span = queries->first_span + part % queries->spans;
    QueryTile tile = tile_of(tiling, queries, part / queries->spans);
    tiling->pass->machine->kernels->attend(&tile, span, span + 1, part_of(tiling, queries, part),
                                           scratch);
}

static void attend_task(void *context, int index, int thread) {
    const Tiling *tiling = context;
    float *scratch = (float *)scratch_of(tiling->pass->machine, thread);
    if (*tiling->pass->abort) /* one attention over a long text takes seconds */
        return;
    if (index < tiling->span_tasks)
        attend_span(tiling, index, scratch);
    else
        attend_unsplit(tiling, index - tiling->span_tasks, scratch);
}

static void merge_task(void *context, int index, int thread) {
    const Tiling *tiling = context;
    const int heads = tiling->slot->kv_heads;
    int end = MIN((index + 1) * tiling->tiles_per_merge, tiling->split_count * heads);
    for (int i = index * tiling->tiles_per_merge; i < end; i++) {
        const Queries *queries = &tiling->split[i / heads];
        QueryTile tile = tile_of(tiling, queries, i % heads);
        tiling->pass->machine->kernels->finish_attention(
            &tile, part_of(tiling, queries, i % heads * queries->spans), queries->spans,
            part_floats(tiling, queries));
    }
}

/* Lists all queries as unsplit, and returns their work in queries times spans. */
static int64_t list_tiles(Tiling *tiling) {
    const ForwardPass *pass = tiling->pass;
    const Instruction *op = tiling->op;
    const int heads_per_kv = op->attend.scoring.heads / tiling->slot->kv_heads,
              window = op->attend.scoring.window;
    int64_t work = 0;
    for (int s = 0; s < pass->sequences; s++) {
        const int row = pass->starts.values[s],
                  total = (pass->starts.values[s + 1] - row) * heads_per_kv;
        const int last_span = (key_count(pass, op->attend.kv.paging, s) - 1) / SPAN;
        for (int first = 0; first < total; first += TILE_QUERIES) {
            int position = pass->ids[POSITIONS].values[row + first / heads_per_kv];
            int span = window ? MIN(MAX(position - window + 1, 0) / SPAN, last_span) : 0;
            Queries queries = {s, first, MIN(TILE_QUERIES, total - first), span,
                               last_span + 1 - span};
            tiling->unsplit[tiling->unsplit_count++] = queries;
            work += (int64_t)queries.count * queries.spans;
        }
        tiling->by_head |= total > TILE_QUERIES;
    }
    return work * tiling->slot->kv_heads;
}

static void split_tiles_above(Tiling *tiling, int64_t most_work) {
    const int heads = tiling->slot->kv_heads, count = tiling->unsplit_count;
    tiling->unsplit_count = 0;
    tiling->tiles_per_merge = STATES_PER_MERGE;
    for (int i = 0; i < count; i++) {
        Queries queries = tiling->unsplit[i];
        size_t floats = part_floats(tiling, &queries) * queries.spans * heads;
        if (queries.spans == 1 || (int64_t)queries.count * queries.spans <= most_work ||
            tiling->partial_floats + floats > MOST_PARTIAL_FLOATS) {
            tiling->unsplit[tiling->unsplit_count++] = queries;
            continue;
        }
        queries.first_task = tiling->span_tasks;
        queries.first_float = tiling->partial_floats;
        tiling->split[tiling->split_count++] = queries;
        tiling->span_tasks += queries.spans * heads;
        tiling->partial_floats += floats;
        tiling->tiles_per_merge = MIN(tiling->tiles_per_merge,
                                      DIVIDE_UP(STATES_PER_MERGE, queries.count * queries.spans));
    }
}

bool run_attention(ForwardPass *pass) {
    Machine *machine = pass->machine;
    const Instruction *op = pass->phase->instructions;
    const Slot *slot = &op->attend.kv.slot;
    const int heads = slot->kv_heads;
    size_t most_tiles =
        (size_t)pass->rows * (op->attend.scoring.heads / heads) / TILE_QUERIES + pass->sequences;
    if (!region_reserve(&machine->tasks, 2 * most_tiles * sizeof(Queries)))
        return false;
    Queries *lists = (Queries *)machine->tasks.data;
    Tiling tiling = {
        .pass = pass, .op = op, .slot = slot, .unsplit = lists, .split = lists + most_tiles};
    int64_t work = list_tiles(&tiling);
    split_tiles_above(&tiling,
                      machine->threads == 1 ? work : work / (TASKS_PER_THREAD * machine->threads));
    /* Rounded up, so that a growing sequence does not remap the region at every new span. */
    if (!region_reserve(&machine->partials,
                        ROUND_UP(tiling.partial_floats * sizeof(float), 1 << 20)))
        return false;
    thread_pool_run(machine->thread_pool, attend_task, &tiling,
                    tiling.span_tasks + tiling.unsplit_count * heads);
    if (!*pass->abort)
        thread_pool_run(machine->thread_pool, merge_task, &tiling,
                        DIVIDE_UP(tiling.split_count * heads, tiling.tiles_per_merge));
    return true;
}
