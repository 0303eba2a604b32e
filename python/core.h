/* fusegrad._core, the package's door to the library. It uses Python's limited API, and no framework's. */
#ifndef FG_PYTHON_CORE_H
#define FG_PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fusegrad.h>

enum { MAX_TENSORS = 32, MAX_SETTINGS = 8, MAX_BLOCKS = 64 };

/* ---- ops.c: the built-in ops, in one shape ---- */

typedef struct {
    const char *name;
    int inputs, settings;
    fg_tensor (*forward)(const fg_tensor in[], const int64_t settings[]);
    /* in starts with the gradient; NULL where another op is the backward. */
    fg_status (*backward)(const fg_tensor in[], const int64_t settings[], fg_tensor *const wanted[]);
} builtin;

const builtin *find_builtin(const char *name); /* NULL if there is none */

/* ---- memory.c: tensors and workspaces from a framework's allocator, for the length of one call ---- */

typedef struct {
    PyObject *allocate; /* takes a number of bytes, and returns an object with data_ptr() that owns them */
    struct {
        void *address; /* NULL once it is released */
        PyObject *owner;
    } blocks[MAX_BLOCKS];
} framework_memory;

void adopt_memory(fg_context *fg, framework_memory *memory);
PyObject *owner_of(const framework_memory *memory, const void *address); /* a borrowed reference, or NULL */
void forget_blocks(framework_memory *memory);

#endif
