/* Runs sections, a block of rows and a phase at a time. */
#include "machine.h"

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
        return run_products(pass, phase, multiply_by_matrices);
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
