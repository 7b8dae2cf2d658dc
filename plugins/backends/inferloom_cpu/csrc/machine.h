/* A machine owns one model's weights, cache and threads, and runs sections of instructions.

   A section is a list of phases over either all rows of a batch or its output rows, which it
   takes a block at a time. A phase is one parallel loop: matrix products, products with experts,
   one attention, one scan, or a chain of row ops that a thread applies to one row after another. */
#pragma once

#include "kernels.h"
#include "thread_pool.h"

/* How much of a value is in memory at once: all rows of the batch, the current block of rows, or
   the one row that a thread is working on. */
typedef enum { BATCH, BLOCK, THREAD, SPACE_COUNT } Space;

typedef struct {
    Space space;
    int width;     /* 0 if the instruction has no such operand */
    size_t offset; /* bytes for each row; times the space's rows, that is where the value starts */
    size_t stride;
} Operand;

/* clang-format off */
#define EACH_OPCODE(X)                                                                             \
    X(LINEAR) X(ATTEND) X(LOOKUP) X(NORM) X(ACTIVATE) X(ADD) X(MULTIPLY) X(AFFINE) X(COPY)         \
    X(SELECT) X(COS_SIN) X(ROTATE) X(QUANTIZE) X(STORE) X(READ_OUT) X(CLAMP) X(REPEAT) X(ROUTE)    \
    X(EXPERTS) X(MIX) X(CONVOLVE) X(SCAN)
/* clang-format on */
typedef enum { EACH_OPCODE(AS_ENUMERATOR) OPCODE_COUNT } Opcode;

typedef enum { TOKENS, POSITIONS, SEGMENTS, ID_COLUMN_COUNT } IdColumn;
typedef enum { VALUES, ARGMAX, LOGPROBS, READOUT_COUNT } Readout;

/* As PageKind in inferloom.backend. */
typedef enum { FULL, WINDOW, STATE, PAGE_KIND_COUNT } PageKind;

/* Which of a batch's tables leads to a sequence's pages: those of its own KV cache, its encoder's,
   its windowed layers', or the two that its state is read from and written to. An op without a
   cache takes whole sequences, in scratch memory. */
typedef enum {
    OWN_PAGES,
    SOURCE_PAGES,
    WINDOW_PAGES,
    STATE_PAGES,
    SCRATCH_PAGES,
    PAGING_COUNT
} Paging;

INLINE PageKind kind_of(Paging paging) {
    return paging == WINDOW_PAGES ? WINDOW : paging == STATE_PAGES ? STATE : FULL;
}

typedef struct {
    float *values; /* padded with zeros; NULL if there are none */
    size_t count;
} Constants;

/* Where one attention's keys and values are. */
typedef struct {
    Paging paging;
    Slot slot;
} KvLocation;

/* Where a convolution or a scan keeps its state. */
typedef struct {
    Paging paging;
    size_t offset, floats; /* in a state page; the offset is in bytes */
} StateLocation;

/* Its state is the last `taps - 1` rows, as a ring: a position's row is at its remainder. */
typedef struct {
    StateLocation state;
    int taps;
    Constants weight, bias; /* the weight is [taps][width] */
} Convolution;

/* As ops.Scan; `x` is the queries and `y` the keys. Its state is [head][strip][key][column]. */
typedef struct {
    StateLocation state;
    Operand values, log_decays, rates;
    int heads, key_heads, key_size, value_size;
    bool is_delta, is_tiled;
} Scan;

/* As ops.Route, which explains the fields. */
typedef struct {
    int used, groups, groups_used, group_top;
    bool is_sigmoid, normalizes;
    float scale;
    Constants bias;
} Route;

/* The ids, the weights, and room to work in. */
INLINE int64_t route_floats(int used, int experts) {
    return 2 * (int64_t)used + 5 * (int64_t)experts;
}

/* `count` matrices of `rows` rows. In `stack`, each is padded to start a group of rows. */
typedef struct {
    const Matrix *stack;
    int count, rows;
    Constants scale, bias;
} Experts;

/* An opcode's settings, if it has any, are the member of its name. REPEAT's count follows from its
   widths, and MIX sums the parts of `x` with the weights in `y`. */
typedef struct {
    Opcode opcode;
    Operand out, x, y;
    union {
        struct {
            const Matrix *matrix;
            Constants bias;
        } linear;
        Convolution convolve;
        Scan scan;
        Route route;
        Experts experts; /* `y` is the ids; the products lie side by side */
        struct {
            KvLocation kv;
            Scoring scoring;
        } attend;
        struct {
            const Matrix *table;
            IdColumn ids;
        } lookup;
        struct {
            Constants weight, bias; /* as long as the part of a row that is normalized together */
            float epsilon;
            bool is_centered; /* layer norm, not RMS norm */
        } norm;
        struct {
            Activation kind;
        } activate;
        struct {
            Constants scale, shift;
        } affine;
        struct {
            float low, high;
        } clamp;
        struct {
            int x_column, out_column, count;
        } copy;
        struct {
            Constants frequencies;
            float magnitude;
        } cos_sin;
        struct {
            int head_size;
            bool is_adjacent;
        } rotate; /* `y` is the table that COS_SIN made */
        struct {
            Type weight_type; /* of the matrices that will multiply the result */
        } quantize;
        struct {
            KvLocation kv;
        } store; /* `x` is the keys and `y` the values */
    };
} Instruction;

typedef struct {
    Instruction *instructions;
    int count;
    int row_floats; /* the floats that its row ops touch in one row, as a measure of work */
    bool stores_kv, stores_convolutions;
    bool is_elementwise; /* its ops have one width, and none looks across more than a run */
    /* For products: how often it has run on a single row, and its best time by read pattern. */
    uint64_t single_row_runs;
    double least_seconds[READ_PATTERN_COUNT]; /* 0 until a pattern has been timed */
    /* While profiling: its time, the part that threads could share, and how many blocks, rows and
       experts that was for. */
    double seconds, shared_seconds;
    long long blocks, rows, experts_read;
} Phase;

typedef struct {
    Phase *phases;
    int count;
    int on_outputs, block_rows;
    float **constants; /* of all its instructions, for freeing */
    int constant_count;
    /* What it needs of memory, and of a batch. */
    size_t row_bytes[SPACE_COUNT], scratch_bytes, scratch_page_bytes;
    int id_limits[ID_COLUMN_COUNT], result_width;
    bool uses[PAGING_COUNT];
} Section;

/* The pages of one kind. */
typedef struct {
    int page_count, chunk_count;
    size_t page_bytes;
    Region *chunks;
} Pool;

typedef struct {
    KvLocation *slots; /* with the paging of a sequence's own keys */
    StateLocation *states;
    int slot_count, state_count;
    Pool pools[PAGE_KIND_COUNT];
} Cache;

typedef struct {
    const Kernels *kernels;
    ThreadPool *thread_pool;
    int threads;
    Matrix *matrices;
    int matrix_count;
    void *borrowed_weights; /* the Py_buffer behind `weights`, if they are a mapped file */
    Section *sections;
    int section_count;
    Cache cache;
    bool is_profiling;
    bool has_cold_experts; /* they are mapped, and not all fit in memory */
    Region weights, block, scratch, scratch_pages, tables, partials;
    Region tasks;         /* of the running phase of attention or experts */
    size_t scratch_bytes; /* for each thread */
} Machine;

typedef struct {
    const int32_t *values;
    size_t count;
} Int32Array;

typedef struct {
    uint8_t **pages;
    size_t *firsts; /* where each sequence's pages begin */
} PageTable;

/* One batch, and how far the machine has got with it. */
typedef struct {
    Machine *machine;
    Int32Array ids[ID_COLUMN_COUNT], starts, page_numbers[SCRATCH_PAGES], source_lengths;
    Int32Array output_rows, targets;
    const volatile int32_t *abort;
    Readout readout;
    int top_k; /* as in Batch; the values' columns follow the rows' argmax */
    Region batch_values, floats, argmax; /* the caller's memory: BATCH values, and the results */

    int rows, sequences;
    PageTable tables[PAGING_COUNT];
    const Phase *phase;
    int first_row, row_count, block_rows;
    int experts_read; /* by the last phase of EXPERTS */
} ForwardPass;

typedef enum { DONE, ABORTED, INVALID, NO_MEMORY } Outcome;

INLINE uint8_t *scratch_of(const Machine *machine, int thread) {
    return machine->scratch.data + thread * machine->scratch_bytes;
}

INLINE void *row_of(const ForwardPass *pass, const Operand *value, int row, int thread) {
    switch (value->space) {
    case BATCH:
        return pass->batch_values.data + value->offset * pass->rows + value->stride * row;
    case BLOCK:
        return pass->machine->block.data + value->offset * pass->block_rows +
               value->stride * (row - pass->first_row);
    default:
        return scratch_of(pass->machine, thread) + value->offset;
    }
}

INLINE int sequence_of(const ForwardPass *pass, int row) {
    int low = 0, high = pass->sequences;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (pass->starts.values[middle] <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

INLINE int last_position(const ForwardPass *pass, int sequence) {
    return pass->ids[POSITIONS].values[pass->starts.values[sequence + 1] - 1];
}

/* How many positions a sequence has keys for in these pages, once the batch's are stored. */
INLINE int key_count(const ForwardPass *pass, Paging paging, int sequence) {
    return paging == SOURCE_PAGES ? pass->source_lengths.values[sequence]
                                  : last_position(pass, sequence) + 1;
}

/* cache.c */
/* A `value_size` of 0 makes it latent. */
Slot slot_layout(CacheType key_type, CacheType value_type, int kv_heads, int head_size,
                 int value_size);
size_t slot_bytes(const Slot *slot);
/* If there is no memory for `count` pages, it leaves the pool as it was. */
bool pool_reserve(Pool *pool, int count);
uint8_t *pool_page(const Pool *pool, int number);
void cache_free(Cache *cache);

/* section.c */
/* Checks a section and works out its needs. Returns what is wrong, or NULL. */
const char *section_check(Section *section);
/* Zeroed floats that are freed with the section, or NULL. */
float *section_allocate(Section *section, size_t count);
void section_free(Section *section);

/* batch.c: checks a batch against what sections need, and finds their memory and pages. */
enum { MESSAGE_SIZE = 160 };
Outcome pass_prepare(ForwardPass *pass, const Section *sections, int count,
                     char message[MESSAGE_SIZE]);

/* roofline.c: bytes a second, or 0 if there is no memory to read; and operations a second. */
double read_bandwidth(const Machine *machine);
double arithmetic_rate(const Machine *machine, bool is_int8);

/* read_out.c */
void read_out(const ForwardPass *pass, int row, const float *x, int width);

/* route.c */
void choose_experts(const Route *route, const float *logits, int experts, float *out);

/* linear.c and experts.c. The products return whether there was memory for them. */
enum {
    FEW_TOKENS = 16,     /* up to this many, a product's tasks are sized for reading weights */
    TOKEN_MULTIPLE = 24, /* a multiple of most register tiles' tokens */
};
bool multiply_by_matrices(ForwardPass *pass, ReadPattern read_pattern);
bool multiply_by_experts(ForwardPass *pass, ReadPattern read_pattern);
size_t experts_scratch_bytes(const Instruction *op);

/* recurrence.c */
void convolve_row(const ForwardPass *pass, const Instruction *op, int row, float *out);
/* Writes the states of the phase's convolutions, once all its rows have read the old ones. */
void store_convolutions(ForwardPass *pass);
void run_scan(ForwardPass *pass);

/* row_ops.c */
void run_row_ops(ForwardPass *pass);

/* attend.c. Returns whether there was memory for it. */
bool run_attention(ForwardPass *pass);

/* run.c */
Outcome pass_run(ForwardPass *pass, int first_section, int end_section, char message[MESSAGE_SIZE]);
