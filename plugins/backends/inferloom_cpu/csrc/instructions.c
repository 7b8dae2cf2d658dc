/* Reads a section from Python: a list of phases, each a list of instructions, each a dict. */
#include "binding.h"

/* The `read_` functions each take one field of an instruction's dict. Once one has set an
   exception the others do nothing and give zeros, so it is enough to look for it at the end. Index
   0 is always safe, since the arrays of matrices, slots and states have a spare element. */
typedef struct {
    const Machine *machine;
    Section *section;
    PyObject *fields;
    Py_ssize_t fields_read;
} Reader;

static PyObject *read_field(Reader *reader, const char *name) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *value = PyDict_GetItemString(reader->fields, name);
    if (value)
        reader->fields_read++;
    else
        PyErr_Format(PyExc_ValueError, "An instruction lacks its field '%s'.", name);
    return value;
}

static int read_int(Reader *reader, const char *name, int least, int most) {
    PyObject *value = read_field(reader, name);
    long long number = value ? PyLong_AsLongLong(value) : 0;
    if (!PyErr_Occurred() && (number < least || number > most))
        PyErr_Format(PyExc_ValueError, "An instruction's field '%s' is out of range.", name);
    return PyErr_Occurred() ? 0 : (int)number;
}

static int read_index(Reader *reader, const char *name, int count) {
    return read_int(reader, name, 0, count - 1);
}

static bool read_bool(Reader *reader, const char *name) {
    return read_int(reader, name, 0, 1);
}

static float read_float(Reader *reader, const char *name) {
    PyObject *value = read_field(reader, name);
    return value ? (float)PyFloat_AsDouble(value) : 0;
}

static const Matrix *read_matrix(Reader *reader, const char *name) {
    return &reader->machine->matrices[read_index(reader, name, reader->machine->matrix_count)];
}

/* An operand that the dict lacks has width 0. */
static Operand read_operand(Reader *reader, const char *name) {
    int space, width;
    Py_ssize_t offset, stride;
    if (PyErr_Occurred() || !PyDict_GetItemString(reader->fields, name) ||
        !PyArg_Parse(read_field(reader, name), "(inni)", &space, &offset, &stride, &width))
        return (Operand){0};
    if (space < 0 || space >= SPACE_COUNT || width < 1 || width > LARGEST_SIZE || offset < 0 ||
        stride < 0 || offset > INT32_MAX || stride > INT32_MAX || (offset | stride) % CACHE_LINE)
        refuse("An operand has an impossible place or width.");
    return (Operand){space, width, (size_t)offset, (size_t)stride};
}

/* Copies an array, or None, into memory that the section owns. */
static Constants read_constants(Reader *reader, const char *name) {
    PyObject *value = read_field(reader, name);
    Py_buffer view;
    if (!value || value == Py_None || !get_array(value, "f", 0, &view))
        return (Constants){0};
    size_t count = (size_t)view.len / sizeof(float);
    float *values = section_allocate(reader->section, count + PADDING);
    if (allocated(values))
        memcpy(values, view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return (Constants){values, count};
}

/* Constants of exactly `count` values, or NULL for None. */
static const float *read_table(Reader *reader, const char *name, size_t count) {
    Constants table = read_constants(reader, name);
    if (table.values && table.count != count)
        PyErr_Format(PyExc_ValueError, "An instruction's field '%s' has the wrong size.", name);
    return table.values;
}

/* Without a slot in the cache, one is laid out for scratch pages, in float32. */
static KvLocation read_kv_location(Reader *reader) {
    const Cache *cache = &reader->machine->cache;
    if (PyDict_GetItemString(reader->fields, "slot")) {
        KvLocation kv = cache->slots[read_index(reader, "slot", cache->slot_count)];
        /* An encoder's keys are never in windowed pages. */
        if (read_int(reader, "is_source", 0, kv.paging == OWN_PAGES))
            kv.paging = SOURCE_PAGES;
        return kv;
    }
    int head_size = read_int(reader, "head_size", 1, LARGEST_SIZE);
    int value_size = read_int(reader, "value_size", 0, LARGEST_SIZE);
    int kv_heads =
        read_int(reader, "kv_heads", 1, LARGEST_SIZE / MAX(MAX(head_size, value_size), 1));
    return (KvLocation){SCRATCH_PAGES,
                        slot_layout(CACHE_F32, CACHE_F32, kv_heads, head_size, value_size)};
}

/* An op without a state takes whole sequences. */
static StateLocation read_state_location(Reader *reader) {
    const Cache *cache = &reader->machine->cache;
    if (!PyDict_GetItemString(reader->fields, "state"))
        return (StateLocation){SCRATCH_PAGES};
    return cache->states[read_index(reader, "state", cache->state_count)];
}

static Convolution read_convolution(Reader *reader) {
    return (Convolution){
        .state = read_state_location(reader),
        .taps = read_int(reader, "taps", 2, LARGEST_SIZE),
        .weight = read_constants(reader, "weight"),
        .bias = read_constants(reader, "bias"),
    };
}

static Scan read_scan(Reader *reader) {
    return (Scan){
        .state = read_state_location(reader),
        .values = read_operand(reader, "values"),
        .log_decays = read_operand(reader, "log_decays"),
        .rates = read_operand(reader, "rates"),
        .heads = read_int(reader, "heads", 1, LARGEST_SIZE),
        .key_heads = read_int(reader, "key_heads", 1, LARGEST_SIZE),
        .key_size = read_int(reader, "key_size", 1, LARGEST_SIZE),
        .value_size = read_int(reader, "value_size", 1, LARGEST_SIZE),
        .is_delta = read_bool(reader, "is_delta"),
        .is_tiled = read_bool(reader, "is_tiled"),
    };
}

static Scoring read_scoring(Reader *reader) {
    const int heads = read_int(reader, "heads", 1, LARGEST_SIZE);
    const int radius = read_index(reader, "bias_radius", LARGEST_SIZE);
    return (Scoring){
        .heads = heads,
        .is_causal = read_bool(reader, "is_causal"),
        .window = read_int(reader, "window", 0, INT32_MAX),
        .scale = read_float(reader, "scale"),
        .soft_cap = read_float(reader, "soft_cap"),
        .alibi_slopes = read_table(reader, "alibi_slopes", heads),
        .relative_bias = read_table(reader, "relative_bias", heads * (2 * (size_t)radius + 1)),
        .bias_radius = radius,
        .sinks = read_table(reader, "sinks", heads),
    };
}

static Route read_route(Reader *reader) {
    return (Route){
        .used = read_int(reader, "used", 1, LARGEST_SIZE),
        .groups = read_int(reader, "groups", 1, LARGEST_SIZE),
        .groups_used = read_int(reader, "groups_used", 1, LARGEST_SIZE),
        .group_top = read_int(reader, "group_top", 1, LARGEST_SIZE),
        .is_sigmoid = read_bool(reader, "is_sigmoid"),
        .normalizes = read_bool(reader, "normalizes"),
        .scale = read_float(reader, "scale"),
        .bias = read_constants(reader, "bias"),
    };
}

static Experts read_experts(Reader *reader) {
    return (Experts){
        .stack = read_matrix(reader, "stack"),
        .count = read_int(reader, "count", 1, LARGEST_SIZE),
        .rows = read_int(reader, "rows", 1, LARGEST_SIZE),
        .scale = read_constants(reader, "scale"),
        .bias = read_constants(reader, "bias"),
    };
}

static void read_settings(Reader *reader, Instruction *op) {
    switch (op->opcode) {
    case LINEAR:
        op->linear.matrix = read_matrix(reader, "matrix");
        op->linear.bias = read_constants(reader, "bias");
        break;
    case ROUTE:
        op->route = read_route(reader);
        break;
    case EXPERTS:
        op->experts = read_experts(reader);
        break;
    case ATTEND:
        op->attend.kv = read_kv_location(reader);
        op->attend.scoring = read_scoring(reader);
        if (op->attend.kv.slot.is_latent) /* its result says how much of a key is the value */
            op->attend.kv.slot.value_size = op->out.width / MAX(op->attend.scoring.heads, 1);
        break;
    case CONVOLVE:
        op->convolve = read_convolution(reader);
        break;
    case SCAN:
        op->scan = read_scan(reader);
        break;
    case LOOKUP:
        op->lookup.table = read_matrix(reader, "table");
        op->lookup.ids = read_index(reader, "ids", ID_COLUMN_COUNT);
        break;
    case NORM:
        op->norm.weight = read_constants(reader, "weight");
        op->norm.bias = read_constants(reader, "bias");
        op->norm.epsilon = read_float(reader, "epsilon");
        op->norm.is_centered = read_bool(reader, "is_centered");
        break;
    case ACTIVATE:
        op->activate.kind = read_index(reader, "kind", ACTIVATION_COUNT);
        break;
    case AFFINE:
        op->affine.scale = read_constants(reader, "scale");
        op->affine.shift = read_constants(reader, "shift");
        break;
    case CLAMP:
        op->clamp.low = read_float(reader, "low");
        op->clamp.high = read_float(reader, "high");
        break;
    case COPY:
        op->copy.x_column = read_index(reader, "x_column", LARGEST_SIZE);
        op->copy.out_column = read_index(reader, "out_column", LARGEST_SIZE);
        op->copy.count = read_int(reader, "count", 0, LARGEST_SIZE);
        break;
    case COS_SIN:
        op->cos_sin.frequencies = read_constants(reader, "frequencies");
        op->cos_sin.magnitude = read_float(reader, "magnitude");
        break;
    case ROTATE:
        op->rotate.head_size = read_int(reader, "head_size", 1, LARGEST_SIZE);
        op->rotate.is_adjacent = read_bool(reader, "is_adjacent");
        break;
    case QUANTIZE:
        op->quantize.weight_type = read_index(reader, "weight_type", TYPE_COUNT);
        break;
    case STORE:
        op->store.kv = read_kv_location(reader);
        break;
    default:
        break;
    }
}

static bool parse_instruction(const Machine *machine, Section *section, Instruction *op,
                              PyObject *fields) {
    if (!PyDict_Check(fields))
        return refuse("An instruction must be a dict.");
    Reader reader = {machine, section, fields, 0};
    op->opcode = read_index(&reader, "opcode", OPCODE_COUNT);
    op->out = read_operand(&reader, "out");
    op->x = read_operand(&reader, "x");
    op->y = read_operand(&reader, "y");
    read_settings(&reader, op);
    if (PyErr_Occurred())
        return false;
    return reader.fields_read == PyDict_Size(fields) ||
           refuse("An instruction has a field that its opcode does not take.");
}

static bool parse_phase(const Machine *machine, Section *section, Phase *phase, PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    if (count < 0 ||
        !allocated((phase->instructions = calloc(count + 1, sizeof(Instruction))) != NULL))
        return false;
    phase->count = (int)count;
    for (int i = 0; i < count; i++)
        if (!parse_instruction(machine, section, &phase->instructions[i], PyList_GetItem(list, i)))
            return false;
    return true;
}

static bool parse_section(const Machine *machine, Section *section, PyObject *phases) {
    Py_ssize_t count = PyList_Size(phases);
    if (count < 0 || !allocated((section->phases = calloc(count + 1, sizeof(Phase))) != NULL))
        return false;
    section->count = (int)count;
    for (int i = 0; i < count; i++)
        if (!parse_phase(machine, section, &section->phases[i], PyList_GetItem(phases, i)))
            return false;
    const char *fault = section_check(section);
    return !fault || refuse(fault);
}

bool machine_add_section(Machine *machine, int on_outputs, int block_rows, PyObject *phases) {
    Section *sections = realloc(machine->sections, (machine->section_count + 1u) * sizeof(Section));
    if (!allocated(sections))
        return false;
    machine->sections = sections;
    Section section = {.on_outputs = on_outputs, .block_rows = block_rows};
    if (!parse_section(machine, &section, phases)) {
        section_free(&section);
        return false;
    }
    sections[machine->section_count++] = section;
    return true;
}
