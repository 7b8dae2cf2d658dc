/* What the two Python types share. Every method keeps the GIL, so threads can share them. */
#pragma once

#include <Python.h>

#include "token_trie.h"

typedef struct {
    PyObject_HEAD PyObject *sources; /* the bytes objects that the token list points into */
    TokenTrie trie;
} TrieObject;

extern PyTypeObject *trie_type;
extern PyType_Spec automaton_spec;

/* Raises OverflowError with the name of the limit. Returns NULL. */
PyObject *raise_failure(const Budget *budget);

void free_object(PyObject *self);
