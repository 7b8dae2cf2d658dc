/* Builds a machine from Python's description of the model. */
#include "binding.h"

enum { MOST_THREADS = 1024, CHUNK_BYTES = 64 << 20 };

static bool choose_kernels(Machine *machine, const char *name) {
    const Kernels *found[4];
    for (int i = supported_kernels(found) - 1; i >= 0; i--)
        if (strcmp(found[i]->name, name) == 0)
            machine->kernels = found[i];
    return machine->kernels || refuse("This processor lacks that instruction set.");
}

/* All matrices lie end to end, so that they share huge pages and prefetching runs on into the
   next one. */
static bool place_matrices(Machine *machine, PyObject *shapes) {
    const int group_rows = machine->kernels->group_rows;
    machine->matrix_count = (int)PyList_Size(shapes);
    if (!allocated((machine->matrices = calloc(machine->matrix_count + 1u, sizeof(Matrix))) !=
                   NULL))
        return false;
    size_t total = 0;
    for (int i = 0; i < machine->matrix_count; i++) {
        int type, rows, columns;
        if (!PyArg_Parse(PyList_GetItem(shapes, i), "(iii)", &type, &rows, &columns))
            return false;
        if (type < 0 || type >= TYPE_COUNT || rows < 1 || rows > LARGEST_SIZE || columns < 1 ||
            columns > LARGEST_SIZE || columns % FORMATS[type].block_size)
            return refuse("A matrix has an impossible type or shape.");
        size_t blocks = columns / FORMATS[type].block_size;
        size_t group_bytes = blocks * packed_block_bytes(type) * group_rows;
        machine->matrices[i] = (Matrix){type, rows, columns, group_bytes, NULL};
        total += ROUND_UP(DIVIDE_UP(rows, group_rows) * group_bytes, CACHE_LINE);
        if (!allocated(total < SIZE_MAX / 2))
            return false;
    }
    if (!allocated(region_reserve(&machine->weights, total)))
        return false;
    uint8_t *next = machine->weights.data;
    for (int i = 0; i < machine->matrix_count; i++) {
        Matrix *matrix = &machine->matrices[i];
        matrix->data = next;
        next += ROUND_UP(DIVIDE_UP(matrix->rows, group_rows) * matrix->group_bytes, CACHE_LINE);
    }
    return true;
}

static bool is_cache_type(int type) {
    return type == F32 || type == F16 || type == Q8_0;
}

static bool lay_out_pages(Cache *cache, PyObject *slots, int key_type, int value_type) {
    if (!is_cache_type(key_type) || !is_cache_type(value_type))
        return refuse("The cache cannot have that type.");
    cache->slot_count = (int)PyList_Size(slots);
    if (!allocated((cache->slots = calloc(cache->slot_count + 1u, sizeof(Slot))) != NULL))
        return false;
    for (int i = 0; i < cache->slot_count; i++) {
        int kv_heads, head_size;
        if (!PyArg_Parse(PyList_GetItem(slots, i), "(ii)", &kv_heads, &head_size))
            return false;
        if (kv_heads < 1 || head_size < 1 || kv_heads > LARGEST_SIZE / head_size)
            return refuse("A cache slot has an impossible shape.");
        cache->slots[i] = slot_layout(key_type, value_type, kv_heads, head_size, cache->page_bytes);
        cache->page_bytes += slot_bytes(&cache->slots[i]);
    }
    cache->chunk_pages = (int)DIVIDE_UP(CHUNK_BYTES, MAX(cache->page_bytes, 1 << 16));
    return true;
}

static bool start_threads(Machine *machine, int threads) {
    if (threads < 1 || threads > MOST_THREADS)
        return refuse("The number of threads must be from 1 to 1024.");
    machine->threads = threads;
    return allocated((machine->thread_pool = thread_pool_new(threads)) != NULL);
}

Machine *machine_new(PyObject *arguments) {
    const char *instruction_set;
    int threads, key_type, value_type;
    PyObject *matrices, *slots;
    if (!PyArg_ParseTuple(arguments, "siO!O!ii", &instruction_set, &threads, &PyList_Type,
                          &matrices, &PyList_Type, &slots, &key_type, &value_type))
        return NULL;
    Machine *machine = calloc(1, sizeof(Machine));
    if (!allocated(machine))
        return NULL;
    if (choose_kernels(machine, instruction_set) && place_matrices(machine, matrices) &&
        lay_out_pages(&machine->cache, slots, key_type, value_type) &&
        start_threads(machine, threads))
        return machine;
    machine_free(machine);
    return NULL;
}

void machine_free(Machine *machine) {
    if (machine->thread_pool)
        thread_pool_free(machine->thread_pool);
    Region *regions[] = {&machine->weights,       &machine->block,  &machine->scratch,
                         &machine->scratch_pages, &machine->tables, &machine->tiles,
                         &machine->partials};
    for (size_t i = 0; i < sizeof regions / sizeof *regions; i++)
        region_free(regions[i]);
    for (int i = 0; i < machine->section_count; i++)
        section_free(&machine->sections[i]);
    cache_free(&machine->cache);
    free(machine->sections);
    free(machine->matrices);
    free(machine);
}
