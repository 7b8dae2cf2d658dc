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
        all.row_bytes[WHOLE] = MAX(all.row_bytes[WHOLE], section->row_bytes[WHOLE]);
        all.scratch_bytes = MAX(all.scratch_bytes, section->scratch_bytes);
        all.passing_page_bytes = MAX(all.passing_page_bytes, section->passing_page_bytes);
        all.result_width = MAX(all.result_width, section->result_width);
        for (int i = 0; i < COLUMN_COUNT; i++)
            all.id_limits[i] = MIN(all.id_limits[i], section->id_limits[i]);
        for (int i = 0; i < PAGING_COUNT; i++)
            all.uses[i] |= section->uses[i];
    }
    return all;
}

static Outcome check_range(Column32 column, int limit, const char *name, char *message) {
    for (size_t i = 0; i < column.count; i++)
        if (column.values[i] < 0 || column.values[i] >= limit)
            return REFUSE("The %s %d is out of range: it must be from 0 to %d.", name,
                          column.values[i], limit - 1);
    return DONE;
}

static Outcome check_rows(Step *step, const Section *needs, char *message) {
    static const char *const names[] = {"token id", "position", "segment"};
    const int32_t *starts = step->starts.values, *positions = step->ids[POSITIONS].values;
    size_t rows = step->ids[TOKENS].count, last = step->starts.count - 1;
    if (rows < 1 || rows > MOST_ROWS)
        return REFUSE("A batch takes 1 to %d rows, not %zu.", MOST_ROWS, rows);
    for (int i = 0; i < COLUMN_COUNT; i++) {
        if (step->ids[i].count != rows)
            return REFUSE("A batch needs a %s for each of its %zu rows.", names[i], rows);
        if (check_range(step->ids[i], MIN(needs->id_limits[i], MOST_POSITIONS), names[i], message))
            return INVALID;
    }
    if (step->starts.count < 2 || starts[0] != 0 || starts[last] != (int)rows)
        return REFUSE("A batch's starts must run from 0 to its %zu rows.", rows);
    for (size_t s = 0; s < last; s++) {
        if (starts[s + 1] <= starts[s] || starts[s + 1] > (int)rows)
            return REFUSE("A batch's starts must ascend.");
        if (needs->uses[PASSING_PAGES] && positions[starts[s]] != 0)
            return REFUSE("Attention without a cache needs sequences from position 0.");
        for (int row = starts[s] + 1; row < starts[s + 1]; row++)
            if (positions[row] != positions[row - 1] + 1)
                return REFUSE("The positions of a sequence must be consecutive.");
    }
    step->rows = (int)rows;
    step->sequences = (int)last;
    if (step->whole.size / rows < needs->row_bytes[WHOLE] || (uintptr_t)step->whole.data % 4)
        return REFUSE("The memory for a step's values is too small.");
    return DONE;
}

static Outcome check_outputs(const Step *step, int width, char *message) {
    size_t count = step->output_rows.count;
    if (count > (size_t)step->rows)
        return REFUSE("A batch has more output rows than rows.");
    if (check_range(step->output_rows, step->rows, "output row", message))
        return INVALID;
    if (!width)
        return DONE;
    size_t floats = step->readout == VALUES ? count * width : step->readout == LOGPROBS ? count : 0;
    if (step->floats.size < 4 * floats ||
        (step->readout != VALUES && step->argmax.size < 4 * count))
        return REFUSE("The memory for a step's results is too small.");
    if (step->readout != LOGPROBS)
        return DONE;
    if (step->targets.count != count)
        return REFUSE("A batch needs a target for each of its %zu output rows.", count);
    return check_range(step->targets, width, "target token id", message);
}

static size_t pages_of(const Step *step, Paging paging, int sequence) {
    int last_row = step->starts.values[sequence + 1] - 1;
    int length = paging == SOURCE_PAGES ? step->source_lengths.values[sequence]
                                        : step->ids[POSITIONS].values[last_row] + 1;
    return DIVIDE_UP((size_t)length, PAGE_TOKENS);
}

static Outcome count_pages(const Step *step, Paging paging, size_t *total, char *message) {
    if (paging == SOURCE_PAGES && step->source_lengths.count != (size_t)step->sequences)
        return REFUSE("A batch needs a source length for each sequence.");
    for (int s = 0; s < step->sequences; s++) {
        if (paging == SOURCE_PAGES && step->source_lengths.values[s] < 1)
            return REFUSE("Cross attention needs a source of at least one token.");
        size_t count = pages_of(step, paging, s);
        if (paging != PASSING_PAGES && count > step->page_numbers[paging].count / step->sequences)
            return REFUSE("A page table is too short for a sequence of %zu pages.", count);
        *total += count;
    }
    return DONE;
}

static Outcome fill_table(Step *step, Paging paging, size_t passing_bytes, char *message) {
    Machine *machine = step->machine;
    PageTable *table = &step->tables[paging];
    size_t next = 0;
    for (int s = 0; s < step->sequences; s++) {
        size_t count = pages_of(step, paging, s);
        table->firsts[s] = next;
        if (paging == PASSING_PAGES) {
            for (size_t i = 0; i < count; i++, next++)
                table->pages[next] = machine->passing.data + next * passing_bytes;
            continue;
        }
        Column32 numbers = step->page_numbers[paging];
        numbers = (Column32){numbers.values + s * (numbers.count / step->sequences), count};
        if (check_range(numbers, machine->cache.page_count, "page", message))
            return INVALID;
        for (size_t i = 0; i < count; i++)
            if (!(table->pages[next++] = cache_page(&machine->cache, numbers.values[i])))
                return NO_MEMORY;
    }
    return DONE;
}

static Outcome find_pages(Step *step, const Section *needs, char *message) {
    Machine *machine = step->machine;
    size_t counts[PAGING_COUNT] = {0}, bytes = 0;
    for (int paging = 0; paging < PAGING_COUNT; paging++) {
        if (needs->uses[paging] && count_pages(step, paging, &counts[paging], message))
            return INVALID;
        bytes += counts[paging] * sizeof(uint8_t *) + step->sequences * sizeof(size_t);
    }
    if (!region_reserve(&machine->tables, bytes) ||
        !region_reserve(&machine->passing, counts[PASSING_PAGES] * needs->passing_page_bytes))
        return NO_MEMORY;
    void *room = machine->tables.data;
    Outcome outcome = DONE;
    for (int paging = 0; paging < PAGING_COUNT && outcome == DONE; paging++) {
        PageTable *table = &step->tables[paging];
        table->pages = room;
        table->firsts = (size_t *)(table->pages + counts[paging]);
        room = table->firsts + step->sequences;
        if (needs->uses[paging])
            outcome = fill_table(step, paging, needs->passing_page_bytes, message);
    }
    return outcome;
}

Outcome step_prepare(Step *step, const Section *sections, int count, char message[MESSAGE_SIZE]) {
    Machine *machine = step->machine;
    Section needs = combine(sections, count);
    if (check_rows(step, &needs, message) || check_outputs(step, needs.result_width, message))
        return INVALID;
    size_t scratch_bytes = ROUND_UP(needs.scratch_bytes, 4096);
    machine->scratch_bytes = MAX(machine->scratch_bytes, scratch_bytes);
    if (!region_reserve(&machine->scratch, machine->threads * machine->scratch_bytes))
        return NO_MEMORY;
    return find_pages(step, &needs, message);
}
