/* The module, and its type `Trie`. _native.pyi describes the interface. */
#include "module.h"

enum { MAX_TOKENS = 1 << 24 };

PyTypeObject *trie_type;

PyObject *raise_failure(const Budget *budget) {
    static const char *const names[] = {
        [TOO_MUCH_WORK] = "work", [TOO_MUCH_MEMORY] = "memory", [TOO_DEEP] = "depth"};
    PyErr_SetString(PyExc_OverflowError, names[budget->failure]);
    return NULL;
}

void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool build(TokenTrie *trie) {
    if (setjmp(trie->budget.escape))
        return raise_failure(&trie->budget);
    init_token_trie(trie);
    return true;
}

static PyObject *trie_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *text, *starts, *ids;
    int size;
    if (!PyArg_ParseTuple(args, "SSSi", &text, &starts, &ids, &size))
        return NULL;
    Py_ssize_t count = PyBytes_Size(ids) / 4;
    TokenList tokens = {(const uint8_t *)PyBytes_AsString(text),
                        (const int32_t *)PyBytes_AsString(starts),
                        (const int32_t *)PyBytes_AsString(ids), (int32_t)count};
    if (size < 1 || size > MAX_TOKENS || count > size || PyBytes_Size(starts) != 4 * (count + 1) ||
        !is_valid_token_list(&tokens, PyBytes_Size(text), size))
        return PyErr_Format(PyExc_ValueError, "not a sorted list of tokens");

    TrieObject *self = (TrieObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->sources = Py_NewRef(args);
    self->trie.tokens = tokens;
    self->trie.size = size;
    self->trie.budget.max_bytes = INT64_MAX / 2;
    if (!build(&self->trie))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void trie_dealloc(PyObject *self) {
    free_token_trie(&((TrieObject *)self)->trie);
    Py_DECREF(((TrieObject *)self)->sources);
    free_object(self);
}

static PyType_Slot trie_slots[] = {{Py_tp_new, trie_new}, {Py_tp_dealloc, trie_dealloc}, {0}};

static PyType_Spec trie_spec = {.name = "inferloom_grammar._native.Trie",
                                .basicsize = sizeof(TrieObject),
                                .flags = Py_TPFLAGS_DEFAULT,
                                .slots = trie_slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "inferloom_grammar._native",
                                 .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module)
        return NULL;
    trie_type = (PyTypeObject *)PyType_FromSpec(&trie_spec);
    PyObject *automaton_type = trie_type ? PyType_FromSpec(&automaton_spec) : NULL;
    if (!automaton_type || PyModule_AddType(module, trie_type) ||
        PyModule_AddType(module, (PyTypeObject *)automaton_type))
        Py_CLEAR(module);
    Py_XDECREF(automaton_type);
    return module;
}
