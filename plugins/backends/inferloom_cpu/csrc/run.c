/* Runs sections, a block of rows and a phase at a time. */
#include "machine.h"

static ReadPattern fastest_pattern(const Phase *phase) {
    ReadPattern fastest = ONE_STREAM;
    for (ReadPattern other = 0; other < READ_PATTERN_COUNT; other++)
        if (phase->least_seconds[other] < phase->least_seconds[fastest])
            fastest = other;
    return fastest;
}

static bool is_power_of_four(uint64_t n) {
    return !(n & (n - 1)) && n & 0x5555555555555555;
}

/* A phase uses the read pattern that was fastest so far. Ever more rarely it times each in turn, so
   that all have had as many chances, at about the same moments. */
static bool run_products(ForwardPass *pass, Phase *phase,
                         bool (*multiply)(ForwardPass *, ReadPattern)) {
    if (pass->row_count > 1)
        return multiply(pass, fastest_pattern(phase));
    const uint64_t earlier = phase->single_row_runs++;
    if (!is_power_of_four(earlier / READ_PATTERN_COUNT + 1))
        return multiply(pass, fastest_pattern(phase));
    const ReadPattern read_pattern = earlier % READ_PATTERN_COUNT;
    const double began = clock_seconds();
    if (!multiply(pass, read_pattern))
        return false;
    const double seconds = clock_seconds() - began + 1e-9;
    double *least = &phase->least_seconds[read_pattern];
    *least = *least ? MIN(*least, seconds) : seconds;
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
