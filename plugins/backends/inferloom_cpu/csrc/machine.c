/* Builds a machine from Python's description of the model. */
#include "binding.h"

enum { MOST_THREADS = 1024 };

int convert_kernels(PyObject *name, void *address) {
    const Kernels *found[MOST_KERNEL_SETS];
    for (int i = 0, count = supported_kernels(found); i < count; i++) {
        if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, found[i]->name) == 0) {
            *(const Kernels **)address = found[i];
            return true;
        }
    }
    return refuse("This processor lacks that instruction set.");
}

/* All matrices lie end to end, so that they share huge pages and prefetching runs on into the
   next one. */
bool append_matrix(const Kernels *kernels, PyObject *shape, Matrix *matrix, size_t *end) {
    const int group_rows = kernels->group_rows;
    int type, rows, columns;
    if (!PyArg_Parse(shape, "(iii)", &type, &rows, &columns))
        return false;
    if (type < 0 || type >= TYPE_COUNT || rows < 1 || rows > LARGEST_SIZE || columns < 1 ||
        columns > LARGEST_SIZE || columns % FORMATS[type].block_size)
        return refuse("A matrix has an impossible type or shape.");
    size_t blocks = columns / FORMATS[type].block_size;
    size_t group_bytes = blocks * packed_block_bytes(type) * group_rows;
    *matrix = (Matrix){type, rows, columns, group_bytes, NULL};
    *end += ROUND_UP(DIVIDE_UP(rows, group_rows) * group_bytes, CACHE_LINE);
    return allocated(*end < SIZE_MAX / 2);
}

static bool borrow_weights(Machine *machine, PyObject *packed, size_t size) {
    Py_buffer *view = malloc(sizeof(Py_buffer));
    if (!allocated(view) || PyObject_GetBuffer(packed, view, PyBUF_SIMPLE) < 0) {
        free(view);
        return false;
    }
    machine->borrowed_weights = view;
    machine->weights = (Region){view->buf, size};
    return ((size_t)view->len == size && (uintptr_t)view->buf % CACHE_LINE == 0) ||
           refuse("The packed weights do not fit the matrices.");
}

static bool place_matrices(Machine *machine, PyObject *shapes, PyObject *packed) {
    const int count = machine->matrix_count = (int)PyList_Size(shapes);
    size_t *offsets = calloc(count + 1u, sizeof(size_t));
    machine->matrices = calloc(count + 1u, sizeof(Matrix));
    bool placed = allocated(offsets && machine->matrices);
    for (int i = 0; placed && i < count; i++) {
        offsets[i + 1] = offsets[i];
        placed = append_matrix(machine->kernels, PyList_GetItem(shapes, i), &machine->matrices[i],
                               &offsets[i + 1]);
    }
    if (placed)
        placed = packed == Py_None ? allocated(region_reserve(&machine->weights, offsets[count]))
                                   : borrow_weights(machine, packed, offsets[count]);
    for (int i = 0; placed && i < count; i++)
        machine->matrices[i].data = machine->weights.data + offsets[i];
    free(offsets);
    return placed;
}

static bool is_cache_type(int type) {
    return type >= 0 && type < CACHE_TYPE_COUNT;
}

static bool lay_out_slots(Cache *cache, PyObject *slots, int key_type, int value_type) {
    if (!is_cache_type(key_type) || !is_cache_type(value_type))
        return refuse("The cache cannot have that type.");
    cache->slot_count = (int)PyList_Size(slots);
    if (!allocated((cache->slots = calloc(cache->slot_count + 1u, sizeof(KvLocation))) != NULL))
        return false;
    for (int i = 0; i < cache->slot_count; i++) {
        int kv_heads, head_size, value_size, is_windowed;
        if (!PyArg_Parse(PyList_GetItem(slots, i), "(iiip)", &kv_heads, &head_size, &value_size,
                         &is_windowed))
            return false;
        if (kv_heads < 1 || head_size < 1 || value_size < 0 ||
            kv_heads > LARGEST_SIZE / MAX(head_size, value_size))
            return refuse("A cache slot has an impossible shape.");
        KvLocation *kv = &cache->slots[i];
        kv->paging = is_windowed ? WINDOW_PAGES : OWN_PAGES;
        kv->slot = slot_layout(key_type, value_type, kv_heads, head_size, value_size);
        size_t *page_bytes = &cache->pools[kind_of(kv->paging)].page_bytes;
        kv->slot.offset = *page_bytes;
        *page_bytes += slot_bytes(&kv->slot);
    }
    return true;
}

static bool lay_out_states(Cache *cache, PyObject *sizes) {
    size_t *page_bytes = &cache->pools[STATE].page_bytes;
    cache->state_count = (int)PyList_Size(sizes);
    cache->states = calloc(cache->state_count + 1u, sizeof(StateLocation));
    if (!allocated(cache->states))
        return false;
    for (int i = 0; i < cache->state_count; i++) {
        int floats;
        if (!PyArg_Parse(PyList_GetItem(sizes, i), "i", &floats))
            return false;
        if (floats < 1 || floats > LARGEST_SIZE)
            return refuse("A recurrent state has an impossible size.");
        cache->states[i] = (StateLocation){STATE_PAGES, *page_bytes, floats};
        /* A convolution reads its last row in whole vectors. */
        *page_bytes += ROUND_UP(floats * sizeof(float), CACHE_LINE) + CACHE_LINE;
    }
    return true;
}

static bool start_threads(Machine *machine, int threads) {
    if (threads < 1 || threads > MOST_THREADS)
        return refuse("The number of threads must be from 1 to 1024.");
    machine->threads = threads;
    return allocated((machine->thread_pool = thread_pool_new(threads)) != NULL);
}

Machine *machine_new(PyObject *arguments) {
    const Kernels *kernels;
    int threads, key_type, value_type, is_cold = false;
    PyObject *matrices, *slots, *states, *packed = Py_None;
    if (!PyArg_ParseTuple(arguments, "O&iO!O!O!ii|Op", convert_kernels, &kernels, &threads,
                          &PyList_Type, &matrices, &PyList_Type, &slots, &PyList_Type, &states,
                          &key_type, &value_type, &packed, &is_cold))
        return NULL;
    Machine *machine = calloc(1, sizeof(Machine));
    if (!allocated(machine))
        return NULL;
    machine->kernels = kernels;
    machine->has_cold_experts = is_cold;
    if (place_matrices(machine, matrices, packed) &&
        lay_out_slots(&machine->cache, slots, key_type, value_type) &&
        lay_out_states(&machine->cache, states) && start_threads(machine, threads))
        return machine;
    machine_free(machine);
    return NULL;
}

void machine_free(Machine *machine) {
    if (machine->thread_pool)
        thread_pool_free(machine->thread_pool);
    if (machine->borrowed_weights) {
        PyBuffer_Release(machine->borrowed_weights);
        free(machine->borrowed_weights);
        machine->weights = (Region){0};
    }
    Region *regions[] = {&machine->weights,       &machine->block,  &machine->scratch,
                         &machine->scratch_pages, &machine->tables, &machine->tasks,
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
