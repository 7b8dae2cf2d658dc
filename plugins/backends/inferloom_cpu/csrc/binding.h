/* What the files that talk to Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

/* No width or count of heads is larger, so their products cannot overflow. */
enum { LARGEST_SIZE = 1 << 26 };

/* The buffer of a contiguous array whose items have 4 bytes and one of the struct `codes`. */
bool get_array(PyObject *object, const char *codes, int flags, Py_buffer *view);

/* These return NULL or false with an exception set. */
int convert_kernels(PyObject *name, void *address); /* for "O&" */
/* Reads a (type, rows, columns), and moves `end` past the bytes that it takes when packed. */
bool append_matrix(const Kernels *kernels, PyObject *shape, Matrix *matrix, size_t *end);
Machine *machine_new(PyObject *arguments);
bool machine_add_section(Machine *machine, int on_outputs, int block_rows, PyObject *phases);
void machine_free(Machine *machine);

static inline bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static inline bool allocated(bool success) {
    if (!success)
        PyErr_NoMemory();
    return success;
}
