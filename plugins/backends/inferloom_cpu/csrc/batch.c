/* Everything in a batch is checked here, before any of it is used as an index. */
#include <limits.h>
#include <stdio.h>

#include "machine.h"

#define REFUSE(...) (snprintf(message, MESSAGE_SIZE, __VA_ARGS__), INVALID)

enum { MOST_ROWS = 1 << 24, MOST_POSITIONS = 1 << 30 };

/* The needs of several sections, as one. */
static Section combine(const Section *sections, int count) {
    Section all = {.id_limits = {INT_MAX, INT_MAX, INT_MAX}};
    for (const Section *section = sections; section < sections + count; section++) {
        all.row_bytes[BATCH] = MAX(all.row_bytes[BATCH], section->row_bytes[BATCH]);
        all.scratch_bytes = MAX(all.scratch_bytes, section->scratch_bytes);
        all.scratch_page_bytes = MAX(all.scratch_page_bytes, section->scratch_page_bytes);
        all.result_width = MAX(all.result_width, section->result_width);
        for (int i = 0; i < ID_COLUMN_COUNT; i++)
            all.id_limits[i] = MIN(all.id_limits[i], section->id_limits[i]);
        for (int i = 0; i < PAGING_COUNT; i++)
            all.uses[i] |= section->uses[i];
    }
    return all;
}

static Outcome check_range(Int32Array array, int limit, const char *name, char *message) {
    for (size_t i = 0; i < array.count; i++)
        if (array.values[i] < 0 || array.values[i] >= limit)
            return REFUSE("The %s %d is out of range: it must be from 0 to %d.", name,
                          array.values[i], limit - 1);
    return DONE;
}

static Outcome check_rows(ForwardPass *pass, const Section *needs, char *message) {
    static const char *const names[] = {"token id", "position", "segment"};
    const int32_t *starts = pass->starts.values, *positions = pass->ids[POSITIONS].values;
    size_t rows = pass->ids[TOKENS].count, last = pass->starts.count - 1;
    if (rows < 1 || rows > MOST_ROWS)
        return REFUSE("A batch takes 1 to %d rows, not %zu.", MOST_ROWS, rows);
    for (int i = 0; i < ID_COLUMN_COUNT; i++) {
        if (pass->ids[i].count != rows)
            return REFUSE("A batch needs a %s for each of its %zu rows.", names[i], rows);
        if (check_range(pass->ids[i], MIN(needs->id_limits[i], MOST_POSITIONS), names[i], message))
            return INVALID;
    }
    if (pass->starts.count < 2 || starts[0] != 0 || starts[last] != (int)rows)
        return REFUSE("A batch's starts must run from 0 to its %zu rows.", rows);
    for (size_t s = 0; s < last; s++) {
        if (starts[s + 1] <= starts[s] || starts[s + 1] > (int)rows)
            return REFUSE("A batch's starts must ascend.");
        if (needs->uses[SCRATCH_PAGES] && positions[starts[s]] != 0)
            return REFUSE("An op without a cache needs sequences from position 0.");
        for (int row = starts[s] + 1; row < starts[s + 1]; row++)
            if (positions[row] != positions[row - 1] + 1)
                return REFUSE("The positions of a sequence must be consecutive.");
    }
    pass->rows = (int)rows;
    pass->sequences = (int)last;
    if (pass->batch_values.size / rows < needs->row_bytes[BATCH] ||
        (uintptr_t)pass->batch_values.data % 4)
        return REFUSE("The memory for a step's values is too small.");
    return DONE;
}

static Outcome check_outputs(const ForwardPass *pass, int width, char *message) {
    size_t count = pass->output_rows.count;
    if (count > (size_t)pass->rows)
        return REFUSE("A batch has more output rows than rows.");
    if (check_range(pass->output_rows, pass->rows, "output row", message))
        return INVALID;
    if (!width)
        return DONE;
    const size_t top_k = pass->top_k;
    if (pass->top_k < 0 || pass->top_k > width || (top_k && pass->readout != VALUES))
        return REFUSE("A batch cannot read out the best %d of these rows.", pass->top_k);
    const bool is_whole = pass->readout == VALUES && !top_k;
    const size_t row_floats = is_whole ? (size_t)width : top_k + (pass->readout == LOGPROBS);
    if (pass->floats.size < 4 * count * row_floats ||
        (!is_whole && pass->argmax.size < 4 * count * (1 + top_k)))
        return REFUSE("The memory for a step's results is too small.");
    if (pass->readout != LOGPROBS)
        return DONE;
    if (pass->targets.count != count)
        return REFUSE("A batch needs a target for each of its %zu output rows.", count);
    return check_range(pass->targets, width, "target token id", message);
}

static size_t pages_of(const ForwardPass *pass, Paging paging, int sequence) {
    if (paging == STATE_PAGES)
        return 2;
    return DIVIDE_UP((size_t)key_count(pass, paging, sequence), PAGE_TOKENS);
}

static Outcome count_pages(const ForwardPass *pass, Paging paging, size_t *total, char *message) {
    if (paging == SOURCE_PAGES && pass->source_lengths.count != (size_t)pass->sequences)
        return REFUSE("A batch needs a source length for each sequence.");
    if (paging == STATE_PAGES && pass->page_numbers[paging].count != 2u * pass->sequences)
        return REFUSE("A batch needs two state pages for each sequence.");
    for (int s = 0; s < pass->sequences; s++) {
        if (paging == SOURCE_PAGES && pass->source_lengths.values[s] < 1)
            return REFUSE("Cross attention needs a source of at least one token.");
        size_t count = pages_of(pass, paging, s);
        if (paging != SCRATCH_PAGES && count > pass->page_numbers[paging].count / pass->sequences)
            return REFUSE("A page table is too short for a sequence of %zu pages.", count);
        *total += count;
    }
    return DONE;
}

static Outcome fill_table(ForwardPass *pass, Paging paging, size_t scratch_page_bytes,
                          char *message) {
    Machine *machine = pass->machine;
    PageTable *table = &pass->tables[paging];
    const Pool *pool = &machine->cache.pools[kind_of(paging)];
    size_t next = 0;
    for (int s = 0; s < pass->sequences; s++) {
        size_t count = pages_of(pass, paging, s);
        table->firsts[s] = next;
        if (paging == SCRATCH_PAGES) {
            for (size_t i = 0; i < count; i++, next++)
                table->pages[next] = machine->scratch_pages.data + next * scratch_page_bytes;
            continue;
        }
        Int32Array numbers = pass->page_numbers[paging];
        numbers = (Int32Array){numbers.values + s * (numbers.count / pass->sequences), count};
        if (check_range(numbers, pool->page_count, "page", message))
            return INVALID;
        for (size_t i = 0; i < count; i++)
            table->pages[next++] = pool_page(pool, numbers.values[i]);
    }
    return DONE;
}

static Outcome find_pages(ForwardPass *pass, const Section *needs, char *message) {
    Machine *machine = pass->machine;
    size_t counts[PAGING_COUNT] = {0}, bytes = 0;
    for (int paging = 0; paging < PAGING_COUNT; paging++) {
        if (needs->uses[paging] && count_pages(pass, paging, &counts[paging], message))
            return INVALID;
        bytes += counts[paging] * sizeof(uint8_t *) + pass->sequences * sizeof(size_t);
    }
    if (!region_reserve(&machine->tables, bytes) ||
        !region_reserve(&machine->scratch_pages, counts[SCRATCH_PAGES] * needs->scratch_page_bytes))
        return NO_MEMORY;
    void *next_table = machine->tables.data;
    Outcome outcome = DONE;
    for (int paging = 0; paging < PAGING_COUNT && outcome == DONE; paging++) {
        PageTable *table = &pass->tables[paging];
        table->pages = next_table;
        table->firsts = (size_t *)(table->pages + counts[paging]);
        next_table = table->firsts + pass->sequences;
        if (needs->uses[paging])
            outcome = fill_table(pass, paging, needs->scratch_page_bytes, message);
    }
    return outcome;
}

Outcome pass_prepare(ForwardPass *pass, const Section *sections, int count,
                     char message[MESSAGE_SIZE]) {
    Machine *machine = pass->machine;
    Section needs = combine(sections, count);
    if (check_rows(pass, &needs, message) || check_outputs(pass, needs.result_width, message))
        return INVALID;
    size_t scratch_bytes = ROUND_UP(needs.scratch_bytes, 4096);
    machine->scratch_bytes = MAX(machine->scratch_bytes, scratch_bytes);
    if (!region_reserve(&machine->scratch, machine->threads * machine->scratch_bytes))
        return NO_MEMORY;
    return find_pages(pass, &needs, message);
}
