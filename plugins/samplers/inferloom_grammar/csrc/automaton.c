/* The Python type `Automaton`. _native.pyi describes its methods. */
#include "module.h"
#include "walk.h"

enum { SMALL_BYTECODE = 4096 }; /* loads sooner than the GIL would be taken back */

typedef struct {
    PyObject_HEAD int64_t max_work;
    Parser parser;
} AutomatonObject;

static Parser *parser_of(PyObject *self) {
    return &((AutomatonObject *)self)->parser;
}

/* Gives the call a fresh budget of work, and makes it raise once a limit is reached. */
#define BEGIN_CALL(self)                                                                           \
    reset_scratch(parser_of(self));                                                                \
    parser_of(self)->budget.work_left = ((AutomatonObject *)(self))->max_work;                     \
    if (setjmp(parser_of(self)->budget.escape))                                                    \
    return raise_failure(&parser_of(self)->budget)

static bool is_state(PyObject *self, long state) {
    if (0 <= state && state < parser_of(self)->states.count)
        return true;
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "no such state");
    return false;
}

static bool try_loading(Parser *parser, const Bytecode *bytecode) {
    if (setjmp(parser->budget.escape))
        return false;
    init_parser(parser, bytecode);
    return true;
}

/* A large grammar takes long to load, and no other thread knows this automaton yet. */
static PyObject *load(PyObject *self, const Bytecode *bytecode) {
    Parser *parser = parser_of(self);
    reset_scratch(parser);
    parser->budget.work_left = ((AutomatonObject *)self)->max_work;
    bool is_large = bytecode->code_count + bytecode->data_size / 2 > SMALL_BYTECODE;
    PyThreadState *thread = is_large ? PyEval_SaveThread() : NULL;
    bool is_loaded = try_loading(parser, bytecode);
    if (thread)
        PyEval_RestoreThread(thread);
    return is_loaded ? self : raise_failure(&parser->budget);
}

static PyObject *automaton_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *code, *data, *classes;
    int rule_count, longest_token, max_work, max_bytes;
    if (!PyArg_ParseTuple(args, "SSSiiii", &code, &data, &classes, &rule_count, &longest_token,
                          &max_work, &max_bytes))
        return NULL;
    Bytecode bytecode = {.code = (const Instruction *)PyBytes_AsString(code),
                         .code_count = capped(PyBytes_Size(code) / (Py_ssize_t)sizeof(Instruction)),
                         .data = (const uint8_t *)PyBytes_AsString(data),
                         .data_size = capped(PyBytes_Size(data)),
                         .byte_class = (const uint8_t *)PyBytes_AsString(classes),
                         .rule_count = rule_count};
    if (PyBytes_Size(classes) != 256 || longest_token < 0 || longest_token > MAX_TOKEN_BYTES ||
        !is_valid_bytecode(&bytecode))
        return PyErr_Format(PyExc_ValueError, "not valid bytecode");

    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    ((AutomatonObject *)self)->max_work = max_work;
    parser_of(self)->budget.max_bytes = max_bytes;
    parser_of(self)->lexer.longest_token = longest_token;
    if (!load(self, &bytecode))
        Py_CLEAR(self);
    return self;
}

static void automaton_dealloc(PyObject *self) {
    free_parser(parser_of(self));
    free_object(self);
}

static PyObject *automaton_start(PyObject *self, PyObject *skips_space) {
    BEGIN_CALL(self);
    Parser *parser = parser_of(self);
    return PyLong_FromLong(skips_space == Py_True ? start_after_space(parser) : parser->start);
}

static StateId step_over(Parser *parser, StateId state, PyObject *text) {
    const uint8_t *bytes = (const uint8_t *)PyBytes_AsString(text);
    for (Py_ssize_t i = 0, length = PyBytes_Size(text); i < length && state != DEAD; i++)
        state = next_state(parser, state, bytes[i]);
    return state;
}

static PyObject *automaton_step(PyObject *self, PyObject *args) {
    int state;
    PyObject *text;
    if (!PyArg_ParseTuple(args, "iS", &state, &text) || !is_state(self, state))
        return NULL;
    BEGIN_CALL(self);
    return PyLong_FromLong(step_over(parser_of(self), state, text));
}

static PyObject *automaton_resume(PyObject *self, PyObject *args) {
    int state, other;
    PyObject *rules;
    if (!PyArg_ParseTuple(args, "iSi", &state, &rules, &other) || !is_state(self, state) ||
        !is_state(self, other))
        return NULL;
    BEGIN_CALL(self);
    const int32_t *numbers = (const int32_t *)PyBytes_AsString(rules);
    int32_t count = capped(PyBytes_Size(rules) / 4);
    return PyLong_FromLong(resume(parser_of(self), state, numbers, count, other));
}

typedef PyObject *StateQuery(Parser *parser, StateId state);

static PyObject *run_query(PyObject *self, PyObject *state, StateQuery *query) {
    long id = PyLong_AsLong(state);
    if (!is_state(self, id))
        return NULL;
    BEGIN_CALL(self);
    return query(parser_of(self), (StateId)id);
}

/* Defines a method that takes one state. The body follows. */
#define STATE_METHOD(name)                                                                         \
    static StateQuery answer_##name;                                                               \
    static PyObject *automaton_##name(PyObject *self, PyObject *state) {                           \
        return run_query(self, state, answer_##name);                                              \
    }                                                                                              \
    static PyObject *answer_##name(Parser *parser, StateId state)

STATE_METHOD(is_complete) {
    return PyBool_FromLong(expanded(parser, state)->is_complete);
}

STATE_METHOD(relaxed) {
    return PyLong_FromLong(relaxed(parser, state));
}

STATE_METHOD(distance) {
    return PyLong_FromLong(distance(parser, state));
}

STATE_METHOD(next_bytes) {
    char found[256];
    int count = 0;
    ByteSet first = expanded(parser, state)->first;
    for (int byte = 0; byte < 256; byte++)
        if (has_byte(&first, byte) && next_state(parser, state, (uint8_t)byte) != DEAD)
            found[count++] = (char)byte;
    return PyBytes_FromStringAndSize(found, count);
}

/* Fills a bytearray with 32-bit words: a mask, or a state for each token. */
static PyObject *walk_into(PyObject *self, TokenTrie *trie, StateId state, PyObject *out,
                           bool successors) {
    BEGIN_CALL(self);
    if (setjmp(trie->budget.escape))
        return raise_failure(&trie->budget);
    void *words = PyByteArray_AsString(out);
    size_t size = (size_t)PyByteArray_Size(out);
    if (successors) {
        find_successors(parser_of(self), trie, state, memset(words, DEAD, size));
    } else {
        find_mask(parser_of(self), trie, state);
        memcpy(words, trie->mask.at, size);
    }
    return out;
}

static PyObject *walk_trie(PyObject *self, PyObject *args, bool successors) {
    int state;
    TrieObject *object;
    if (!PyArg_ParseTuple(args, "iO!", &state, trie_type, &object) || !is_state(self, state))
        return NULL;
    TokenTrie *trie = &object->trie;
    Py_ssize_t words = successors ? trie->size : trie->words;
    PyObject *out = PyByteArray_FromStringAndSize(NULL, 4 * words);
    if (out && !walk_into(self, trie, state, out, successors))
        Py_CLEAR(out);
    return out;
}

static PyObject *automaton_mask(PyObject *self, PyObject *args) {
    return walk_trie(self, args, false);
}

static PyObject *automaton_successors(PyObject *self, PyObject *args) {
    return walk_trie(self, args, true);
}

static PyObject *automaton_size(PyObject *self, PyObject *unused) {
    return PyLong_FromLongLong(parser_of(self)->budget.bytes);
}

static PyMethodDef methods[] = {
    {"start", automaton_start, METH_O},
    {"step", automaton_step, METH_VARARGS},
    {"resume", automaton_resume, METH_VARARGS},
    {"is_complete", automaton_is_complete, METH_O},
    {"relaxed", automaton_relaxed, METH_O},
    {"distance", automaton_distance, METH_O},
    {"next_bytes", automaton_next_bytes, METH_O},
    {"mask", automaton_mask, METH_VARARGS},
    {"successors", automaton_successors, METH_VARARGS},
    {"size", automaton_size, METH_NOARGS},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, automaton_new}, {Py_tp_dealloc, automaton_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec automaton_spec = {.name = "inferloom_grammar._native.Automaton",
                              .basicsize = sizeof(AutomatonObject),
                              .flags = Py_TPFLAGS_DEFAULT,
                              .slots = slots};
