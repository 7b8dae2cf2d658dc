/* The Python module. _native.pyi describes it. */
#include "binding.h"

#define CAPSULE "inferloom_cpu.Machine"

bool get_array(PyObject *object, const char *codes, int flags, Py_buffer *view) {
    if (PyObject_GetBuffer(object, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return false;
    if (view->itemsize == 4 && strlen(view->format) == 1 && strchr(codes, view->format[0]))
        return true;
    PyBuffer_Release(view);
    return refuse("An array is not of the 32-bit type that it should be.");
}

static int convert_machine(PyObject *object, void *address) {
    return (*(Machine **)address = PyCapsule_GetPointer(object, CAPSULE)) != NULL;
}

static void destroy(PyObject *capsule) {
    machine_free(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const Kernels *found[MOST_KERNEL_SETS];
    int count = supported_kernels(found);
    PyObject *sets = PyList_New(count);
    for (int i = 0; sets && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i]->name);
        if (!name || PyList_SetItem(sets, i, name) < 0)
            Py_CLEAR(sets);
    }
    return sets;
}

static PyObject *create(PyObject *module, PyObject *arguments) {
    Machine *machine = machine_new(arguments);
    PyObject *capsule = machine ? PyCapsule_New(machine, CAPSULE, destroy) : NULL;
    if (machine && !capsule)
        machine_free(machine);
    return capsule;
}

static PyObject *offsets(PyObject *module, PyObject *arguments) {
    const Kernels *kernels;
    PyObject *shapes;
    if (!PyArg_ParseTuple(arguments, "O&O!", convert_kernels, &kernels, &PyList_Type, &shapes))
        return NULL;
    const Py_ssize_t count = PyList_Size(shapes);
    PyObject *list = PyList_New(count + 1);
    Matrix matrix;
    size_t end = 0;
    for (Py_ssize_t i = 0; list && i <= count; i++) {
        PyObject *offset = PyLong_FromSize_t(end);
        if (!offset || PyList_SetItem(list, i, offset) < 0 ||
            (i < count && !append_matrix(kernels, PyList_GetItem(shapes, i), &matrix, &end)))
            Py_CLEAR(list);
    }
    return list;
}

static bool fill_rows(const Kernels *kernels, const Matrix *matrix, int first, int count,
                      Py_buffer *rows) {
    const Format *format = &FORMATS[matrix->type];
    Py_ssize_t row_bytes = matrix->columns / format->block_size * format->block_bytes;
    if (first < 0 || first % PADDING || count < 0 || count > matrix->rows - first ||
        rows->len != count * row_bytes)
        return refuse("Those rows do not fit the matrix.");
    PyThreadState *state = PyEval_SaveThread();
    pack_rows(matrix, kernels->group_rows, kernels->byte_bias, first, count, rows->buf);
    PyEval_RestoreThread(state);
    return true;
}

static PyObject *fill(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int index, first, count;
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, "O&iiiy*", convert_machine, &machine, &index, &first, &count,
                          &rows))
        return NULL;
    bool filled = index >= 0 && index < machine->matrix_count && !machine->borrowed_weights
                      ? fill_rows(machine->kernels, &machine->matrices[index], first, count, &rows)
                      : refuse("There is no such matrix to fill.");
    PyBuffer_Release(&rows);
    return filled ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pack_matrix(const Kernels *kernels, PyObject *shape, Py_buffer *rows) {
    Matrix matrix;
    if (!append_matrix(kernels, shape, &matrix, &(size_t){0}))
        return NULL;
    size_t size = ROUND_UP(matrix.rows, PADDING) / kernels->group_rows * matrix.group_bytes;
    PyObject *packed = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!packed)
        return NULL;
    matrix.data = memset(PyBytes_AsString(packed), 0, size);
    if (!fill_rows(kernels, &matrix, 0, matrix.rows, rows))
        Py_CLEAR(packed);
    return packed;
}

static PyObject *pack(PyObject *module, PyObject *arguments) {
    const Kernels *kernels;
    PyObject *shape;
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, "O&Oy*", convert_kernels, &kernels, &shape, &rows))
        return NULL;
    PyObject *packed = pack_matrix(kernels, shape, &rows);
    PyBuffer_Release(&rows);
    return packed;
}

static PyObject *add_section(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int on_outputs, block_rows;
    PyObject *phases;
    if (!PyArg_ParseTuple(arguments, "O&piO!", convert_machine, &machine, &on_outputs, &block_rows,
                          &PyList_Type, &phases) ||
        !machine_add_section(machine, on_outputs, block_rows, phases))
        return NULL;
    return PyLong_FromLong(machine->section_count - 1);
}

/* `run` takes the batch's int32 arrays, then three to write: one of int32 and two of floats. */
enum { BATCH_ARRAYS = 12, INT_ARRAYS = BATCH_ARRAYS + 1, RUN_ARRAYS = INT_ARRAYS + 2 };

static PyObject *run_pass(ForwardPass *pass, int first, int end, Py_buffer views[RUN_ARRAYS]) {
    Int32Array abort;
    Int32Array *inputs[BATCH_ARRAYS] = {&pass->ids[TOKENS],
                                        &pass->ids[POSITIONS],
                                        &pass->ids[SEGMENTS],
                                        &pass->starts,
                                        &pass->page_numbers[OWN_PAGES],
                                        &pass->page_numbers[SOURCE_PAGES],
                                        &pass->page_numbers[WINDOW_PAGES],
                                        &pass->page_numbers[STATE_PAGES],
                                        &pass->source_lengths,
                                        &pass->output_rows,
                                        &pass->targets,
                                        &abort};
    Region *regions[] = {&pass->argmax, &pass->floats, &pass->batch_values};
    for (int i = 0; i < BATCH_ARRAYS; i++)
        *inputs[i] = (Int32Array){views[i].buf, (size_t)views[i].len / 4};
    for (int i = BATCH_ARRAYS; i < RUN_ARRAYS; i++)
        *regions[i - BATCH_ARRAYS] = (Region){views[i].buf, (size_t)views[i].len};
    char message[MESSAGE_SIZE] = "A batch needs one abort flag.";
    pass->abort = abort.values;
    PyThreadState *state = PyEval_SaveThread();
    Outcome outcome = abort.count == 1 ? pass_run(pass, first, end, message) : INVALID;
    PyEval_RestoreThread(state);
    if (!allocated(outcome != NO_MEMORY) || (outcome == INVALID && !refuse(message)))
        return NULL;
    return PyBool_FromLong(outcome == DONE);
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    ForwardPass pass = {0};
    int first, end, readout, acquired = 0;
    PyObject *arrays;
    if (!PyArg_ParseTuple(arguments, "O&iiiO!|i", convert_machine, &pass.machine, &first, &end,
                          &readout, &PyTuple_Type, &arrays, &pass.top_k))
        return NULL;
    if (first < 0 || first >= end || end > pass.machine->section_count || readout < 0 ||
        readout >= READOUT_COUNT || PyTuple_Size(arrays) != RUN_ARRAYS) {
        refuse("There are no such sections, or no such readout.");
        return NULL;
    }
    pass.readout = readout;
    Py_buffer views[RUN_ARRAYS];
    while (acquired < RUN_ARRAYS &&
           get_array(PyTuple_GetItem(arrays, acquired), acquired < INT_ARRAYS ? "il" : "f",
                     acquired < BATCH_ARRAYS ? 0 : PyBUF_WRITABLE, &views[acquired]))
        acquired++;
    PyObject *finished = acquired == RUN_ARRAYS ? run_pass(&pass, first, end, views) : NULL;
    while (acquired)
        PyBuffer_Release(&views[--acquired]);
    return finished;
}

/* These two return NULL with an exception set. */
static Pool *find_pool(Machine *machine, int kind) {
    const bool exists = (kind >= 0 && kind < PAGE_KIND_COUNT) || refuse("No such kind of page.");
    return exists ? &machine->cache.pools[kind] : NULL;
}

static uint8_t *find_page(const Pool *pool, int number) {
    if (pool && number >= 0 && number < pool->page_count)
        return pool_page(pool, number);
    if (pool)
        PyErr_Format(PyExc_ValueError, "The page %d was never reserved.", number);
    return NULL;
}

static PyObject *page_bytes(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int kind;
    if (!PyArg_ParseTuple(arguments, "O&i", convert_machine, &machine, &kind))
        return NULL;
    const Pool *pool = find_pool(machine, kind);
    return pool ? PyLong_FromSize_t(pool->page_bytes) : NULL;
}

static PyObject *reserve_pages(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int kind, count;
    if (!PyArg_ParseTuple(arguments, "O&ii", convert_machine, &machine, &kind, &count))
        return NULL;
    Pool *pool = find_pool(machine, kind);
    return pool && allocated(pool_reserve(pool, count)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *copy_page(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int kind, source, destination;
    if (!PyArg_ParseTuple(arguments, "O&iii", convert_machine, &machine, &kind, &source,
                          &destination))
        return NULL;
    const Pool *pool = find_pool(machine, kind);
    uint8_t *from = find_page(pool, source), *to = from ? find_page(pool, destination) : NULL;
    if (!to)
        return NULL;
    memmove(to, from, pool->page_bytes);
    Py_RETURN_NONE;
}

static PyObject *transfer_page(PyObject *arguments, bool is_write) {
    Machine *machine;
    int kind, number;
    Py_buffer content;
    if (!PyArg_ParseTuple(arguments, is_write ? "O&iiy*" : "O&iiw*", convert_machine, &machine,
                          &kind, &number, &content))
        return NULL;
    const Pool *pool = find_pool(machine, kind);
    uint8_t *page = find_page(pool, number);
    const bool fits = page && (size_t)content.len == pool->page_bytes;
    if (fits && content.len)
        memcpy(is_write ? page : content.buf, is_write ? content.buf : page, pool->page_bytes);
    if (page && !fits)
        PyErr_Format(PyExc_ValueError, "A page has %zu bytes, not %zd.", pool->page_bytes,
                     content.len);
    PyBuffer_Release(&content);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyObject *read_page(PyObject *module, PyObject *arguments) {
    return transfer_page(arguments, false);
}

static PyObject *write_page(PyObject *module, PyObject *arguments) {
    return transfer_page(arguments, true);
}

static PyObject *take_times(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int keep_timing;
    if (!PyArg_ParseTuple(arguments, "O&p", convert_machine, &machine, &keep_timing))
        return NULL;
    machine->is_profiling = keep_timing;
    PyObject *times = PyList_New(0);
    for (int s = 0; times && s < machine->section_count; s++) {
        for (int i = 0; times && i < machine->sections[s].count; i++) {
            Phase *phase = &machine->sections[s].phases[i];
            PyObject *entry = Py_BuildValue("ddLLL", phase->seconds, phase->shared_seconds,
                                            phase->blocks, phase->rows, phase->experts_read);
            if (!entry || PyList_Append(times, entry) < 0)
                Py_CLEAR(times);
            Py_XDECREF(entry);
            phase->seconds = phase->shared_seconds = 0;
            phase->blocks = phase->rows = phase->experts_read = 0;
        }
    }
    return times;
}

static PyObject *pause_threads(PyObject *module, PyObject *capsule) {
    Machine *machine;
    if (!convert_machine(capsule, &machine))
        return NULL;
    thread_pool_pause(machine->thread_pool);
    Py_RETURN_NONE;
}

static PyObject *measure_bandwidth(PyObject *module, PyObject *capsule) {
    Machine *machine;
    if (!convert_machine(capsule, &machine))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    double speed = read_bandwidth(machine);
    PyEval_RestoreThread(state);
    return allocated(speed > 0) ? PyFloat_FromDouble(speed) : NULL;
}

static PyObject *measure_arithmetic(PyObject *module, PyObject *arguments) {
    Machine *machine;
    int is_int8;
    if (!PyArg_ParseTuple(arguments, "O&p", convert_machine, &machine, &is_int8))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    double rate = arithmetic_rate(machine, is_int8);
    PyEval_RestoreThread(state);
    return PyFloat_FromDouble(rate);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"create", create, METH_VARARGS, NULL},
    {"offsets", offsets, METH_VARARGS, NULL},
    {"fill", fill, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"add_section", add_section, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"reserve_pages", reserve_pages, METH_VARARGS, NULL},
    {"page_bytes", page_bytes, METH_VARARGS, NULL},
    {"copy_page", copy_page, METH_VARARGS, NULL},
    {"read_page", read_page, METH_VARARGS, NULL},
    {"write_page", write_page, METH_VARARGS, NULL},
    {"take_times", take_times, METH_VARARGS, NULL},
    {"pause_threads", pause_threads, METH_O, NULL},
    {"read_bandwidth", measure_bandwidth, METH_O, NULL},
    {"arithmetic_rate", measure_arithmetic, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

typedef struct {
    const char *name;
    long value;
} Constant;

#define AS_CONSTANT(name) {#name, name},

static bool add_constants(PyObject *module) {
    /* clang-format off */
    static const Constant constants[] = {
        EACH_OPCODE(AS_CONSTANT)
        AS_CONSTANT(BATCH) AS_CONSTANT(BLOCK) AS_CONSTANT(THREAD)
        AS_CONSTANT(TOKENS) AS_CONSTANT(POSITIONS) AS_CONSTANT(SEGMENTS)
        AS_CONSTANT(VALUES) AS_CONSTANT(ARGMAX) AS_CONSTANT(LOGPROBS)
        AS_CONSTANT(FULL) AS_CONSTANT(WINDOW) AS_CONSTANT(STATE)
        EACH_ACTIVATION(AS_CONSTANT)
        EACH_CACHE_TYPE(AS_CONSTANT)
        AS_CONSTANT(PADDING) AS_CONSTANT(PAGE_TOKENS) AS_CONSTANT(RUN)
        {"RUN_BYTES", sizeof(QuantizedRun)},
    };
    /* clang-format on */
    static const Constant types[] = {EACH_TYPE(AS_CONSTANT)};
    PyObject *by_name = PyDict_New();
    bool added = by_name && PyModule_AddObjectRef(module, "TYPES", by_name) == 0;
    for (int i = 0; added && i < TYPE_COUNT; i++) {
        PyObject *number = PyLong_FromLong(types[i].value);
        added = number && PyDict_SetItemString(by_name, types[i].name, number) == 0;
        Py_XDECREF(number);
    }
    Py_XDECREF(by_name);
    for (size_t i = 0; added && i < sizeof constants / sizeof *constants; i++)
        added = PyModule_AddIntConstant(module, constants[i].name, constants[i].value) == 0;
    return added;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_constants(module))
        Py_CLEAR(module);
    return module;
}
