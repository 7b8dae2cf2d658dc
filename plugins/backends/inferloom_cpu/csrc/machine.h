/* A machine holds one model's weights, cache and threads, and runs sections of instructions.

   A section is a list of stages over either all rows of a batch or its output rows, which it
   takes a block at a time. A stage is one parallel loop: matrix products, one attention, or a
   chain of row ops that a thread applies to one row after another. */
#pragma once

#include "kernels.h"
#include "pool.h"

/* Where a value lives: for all rows, for a block of them, or for the row that a thread is at. */
typedef enum { WHOLE, BLOCK, THREAD, SPACE_COUNT } Space;

typedef struct {
    Space space;
    int width;     /* 0 if the instruction has no such operand */
    size_t offset; /* the bytes that a row of all values before this one takes */
    size_t stride;
} Operand;

/* clang-format off */
#define EACH_OPCODE(X)                                                                             \
    X(LINEAR) X(ATTEND) X(LOOKUP) X(NORM) X(ACTIVATE) X(ADD) X(MULTIPLY) X(AFFINE) X(COPY)         \
    X(SELECT) X(TURNS) X(ROTATE) X(QUANTIZE) X(STORE) X(READ_OUT)
/* clang-format on */
typedef enum { EACH_OPCODE(AS_ENUMERATOR) OPCODE_COUNT } Opcode;

typedef enum { TOKENS, POSITIONS, SEGMENTS, COLUMN_COUNT } Column;
typedef enum { VALUES, ARGMAX, LOGPROBS, READOUT_COUNT } Readout;

/* A sequence's own cache, its encoder's, or pages that last for one uncached attention. */
typedef enum { OWN_PAGES, SOURCE_PAGES, PASSING_PAGES, PAGING_COUNT } Paging;

typedef struct {
    float *values; /* padded with zeros; NULL if there are none */
    size_t count;
} Constants;

typedef struct {
    Opcode opcode;
    Operand out, x, y;
    const Matrix *matrix;   /* LINEAR, LOOKUP; for QUANTIZE, one of the type to quantize for */
    Constants weight, bias; /* for TURNS the frequencies; for ATTEND the slopes and the table */
    int kind;               /* an Activation, a Column or a Paging */
    int flag;               /* NORM is centered; ROTATE's pairs are adjacent; ATTEND is causal */
    int size;               /* of a head, or of what is copied */
    int from, to;           /* COPY's columns */
    float factor;           /* NORM's epsilon; the magnitude of TURNS */
    Slot slot;
    Scoring scoring;
} Instruction;

typedef struct {
    Instruction *instructions;
    int count;
    int row_floats; /* how much its row ops do for a row */
    bool stores;    /* keys and values */
    /* For products: how many times it has run on one row, and its best speed in each way. */
    uint64_t single_rows;
    double best_speeds[READING_COUNT];
    /* While profiling: its time, and how many blocks and rows that was for. */
    double seconds;
    long long passes, rows;
} Stage;

typedef struct {
    Stage *stages;
    int count;
    int on_outputs, block_rows;
    /* What it needs of memory, and of a batch. */
    size_t row_bytes[SPACE_COUNT], scratch_bytes, passing_page_bytes;
    int id_limits[COLUMN_COUNT], result_width;
    bool uses[PAGING_COUNT];
} Section;

typedef struct {
    Slot *slots;
    int slot_count, page_count, chunk_pages, chunk_count;
    size_t page_bytes;
    Region *chunks;
} Cache;

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    int threads;
    Matrix *matrices;
    int matrix_count;
    Section *sections;
    int section_count;
    Cache cache;
    bool is_profiling;
    Region weights, block, scratch, passing, tables, tiles, partials;
    size_t scratch_bytes; /* for each thread */
} Machine;

typedef struct {
    const int32_t *values;
    size_t count;
} Column32;

typedef struct {
    uint8_t **pages;
    size_t *firsts; /* where each sequence's pages begin */
} PageTable;

/* One batch on its way through sections. */
typedef struct {
    Machine *machine;
    Column32 ids[COLUMN_COUNT], starts, page_numbers[PASSING_PAGES], source_lengths;
    Column32 output_rows, targets;
    const volatile int32_t *abort;
    Readout readout;
    Region whole, floats, argmax; /* the caller's memory: WHOLE values, and the results */

    int rows, sequences;
    PageTable tables[PAGING_COUNT];
    const Stage *stage;
    int first_row, row_count, block_rows;
} Step;

typedef enum { DONE, ABORTED, INVALID, NO_MEMORY } Outcome;

INLINE uint8_t *scratch_of(const Machine *machine, int thread) {
    return machine->scratch.data + thread * machine->scratch_bytes;
}

INLINE void *row_of(const Step *step, const Operand *value, int row, int thread) {
    switch (value->space) {
    case WHOLE:
        return step->whole.data + value->offset * step->rows + value->stride * row;
    case BLOCK:
        return step->machine->block.data + value->offset * step->block_rows +
               value->stride * (row - step->first_row);
    default:
        return scratch_of(step->machine, thread) + value->offset;
    }
}

/* cache.c */
Slot slot_layout(Type key_type, Type value_type, int kv_heads, int head_size, size_t offset);
size_t slot_bytes(const Slot *slot);
uint8_t *cache_page(Cache *cache, int number);
void cache_free(Cache *cache);

/* section.c: checks a section and works out its needs. Returns what is wrong, or NULL. */
const char *section_check(Section *section);
void section_free(Section *section);

/* batch.c: checks a batch against what sections need, and finds their memory and pages. */
enum { MESSAGE_SIZE = 160 };
Outcome step_prepare(Step *step, const Section *sections, int count, char message[MESSAGE_SIZE]);

/* ceilings.c: bytes a second, or 0 if there is no memory to read; and operations a second. */
double read_bandwidth(const Machine *machine);
double arithmetic_rate(const Machine *machine, bool on_bytes);

/* run.c, row_ops.c and attend.c */
Outcome step_run(Step *step, int first_section, int end_section, char message[MESSAGE_SIZE]);
void run_row_ops(Step *step);
bool run_attention(Step *step);
