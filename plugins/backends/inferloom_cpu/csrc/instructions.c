/* Reads a section from Python: a list of stages, each a list of instructions, each a dict. */
#include "binding.h"

static int convert_operand(PyObject *object, void *address) {
    int space, width;
    Py_ssize_t offset, stride;
    if (!PyArg_Parse(object, "(inni)", &space, &offset, &stride, &width))
        return false;
    if (space < 0 || space >= SPACE_COUNT || width < 1 || width > LARGEST_SIZE || offset < 0 ||
        stride < 0 || offset > INT32_MAX || stride > INT32_MAX || (offset | stride) % CACHE_LINE)
        return refuse("An operand has an impossible place or width.");
    *(Operand *)address = (Operand){space, width, (size_t)offset, (size_t)stride};
    return true;
}

static int convert_constants(PyObject *object, void *address) {
    Constants *constants = address;
    Py_buffer view;
    if (object == Py_None)
        return true;
    if (!get_array(object, "f", 0, &view))
        return false;
    constants->count = (size_t)view.len / sizeof(float);
    constants->values = calloc(constants->count + PADDING, sizeof(float));
    if (constants->values)
        memcpy(constants->values, view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return allocated(constants->values);
}

/* An instruction for passing pages has a slot of its own making, in float32. */
static bool find_slot(const Machine *machine, Instruction *op, int slot, int kv_heads) {
    if (op->kind == PASSING_PAGES) {
        if (kv_heads < 1 || op->size < 1 || kv_heads > LARGEST_SIZE / op->size)
            return refuse("Attention has an impossible shape.");
        op->slot = slot_layout(F32, F32, kv_heads, op->size, 0);
        return true;
    }
    if (slot < 0 || slot >= machine->cache.slot_count)
        return refuse("An instruction names a cache slot that does not exist.");
    op->slot = machine->cache.slots[slot];
    return true;
}

static bool read_instruction(const Machine *machine, Instruction *op, PyObject *fields) {
    static char *names[] = {"opcode",   "out",    "x",        "y",    "weight",
                            "bias",     "matrix", "kind",     "flag", "size",
                            "start",    "to",     "factor",   "slot", "heads",
                            "kv_heads", "window", "soft_cap", NULL};
    int opcode, matrix = -1, slot = -1, kv_heads = 0;
    Scoring *scoring = &op->scoring;
    if (!PyDict_Check(fields))
        return refuse("An instruction must be a dict.");
    PyObject *nothing = PyTuple_New(0);
    bool parsed =
        nothing && PyArg_ParseTupleAndKeywords(
                       nothing, fields, "i|O&O&O&O&O&iipiiifiiiif", names, &opcode, convert_operand,
                       &op->out, convert_operand, &op->x, convert_operand, &op->y,
                       convert_constants, &op->weight, convert_constants, &op->bias, &matrix,
                       &op->kind, &op->flag, &op->size, &op->from, &op->to, &op->factor, &slot,
                       &scoring->heads, &kv_heads, &scoring->window, &scoring->soft_cap);
    Py_XDECREF(nothing);
    if (!parsed)
        return false;
    if (opcode < 0 || opcode >= OPCODE_COUNT || matrix >= machine->matrix_count || op->kind < 0 ||
        op->size < 0 || op->from < 0 || op->to < 0)
        return refuse("An instruction has a field out of range.");
    op->opcode = opcode;
    op->matrix = matrix < 0 ? NULL : &machine->matrices[matrix];
    if (opcode == ATTEND) {
        scoring->is_causal = op->flag;
        scoring->scale = op->factor;
        scoring->alibi_slopes = op->weight.values;
        scoring->relative_bias = op->bias.values;
        scoring->bias_radius = (int)(op->bias.count / MAX(scoring->heads, 1) / 2);
    }
    return (opcode != ATTEND && opcode != STORE) || find_slot(machine, op, slot, kv_heads);
}

static bool read_stage(const Machine *machine, Stage *stage, PyObject *instructions) {
    Py_ssize_t count = PyList_Size(instructions);
    if (count < 0 ||
        !allocated((stage->instructions = calloc(count + 1, sizeof(Instruction))) != NULL))
        return false;
    stage->count = (int)count;
    for (int i = 0; i < count; i++)
        if (!read_instruction(machine, &stage->instructions[i], PyList_GetItem(instructions, i)))
            return false;
    return true;
}

static bool read_section(const Machine *machine, Section *section, PyObject *stages) {
    Py_ssize_t count = PyList_Size(stages);
    if (count < 0 || !allocated((section->stages = calloc(count + 1, sizeof(Stage))) != NULL))
        return false;
    section->count = (int)count;
    for (int i = 0; i < count; i++)
        if (!read_stage(machine, &section->stages[i], PyList_GetItem(stages, i)))
            return false;
    const char *fault = section_check(section);
    return !fault || refuse(fault);
}

bool machine_add_section(Machine *machine, int on_outputs, int block_rows, PyObject *stages) {
    Section *sections = realloc(machine->sections, (machine->section_count + 1u) * sizeof(Section));
    if (!allocated(sections))
        return false;
    machine->sections = sections;
    Section section = {.on_outputs = on_outputs, .block_rows = block_rows};
    if (!read_section(machine, &section, stages)) {
        section_free(&section);
        return false;
    }
    sections[machine->section_count++] = section;
    return true;
}
