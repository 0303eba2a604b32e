#include "core.h"

static void *new_block(framework_memory *memory, size_t bytes) {
    int free_place = -1;
    for (int i = MAX_BLOCKS - 1; i >= 0; i--)
        if (!memory->blocks[i].address) {
            Py_CLEAR(memory->blocks[i].owner);
            free_place = i;
        }
    if (free_place < 0)
        return NULL;
    PyObject *owner = PyObject_CallFunction(memory->allocate, "n", (Py_ssize_t)bytes);
    PyObject *address = owner ? PyObject_CallMethod(owner, "data_ptr", NULL) : NULL;
    memory->blocks[free_place].owner = owner;
    memory->blocks[free_place].address = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return memory->blocks[free_place].address;
}

/* The framework's exception stays set, and is the one that the call raises. */
static void *allocate(size_t bytes, void *memory) {
    const PyGILState_STATE lock = PyGILState_Ensure();
    void *address = PyErr_Occurred() ? NULL : new_block(memory, bytes);
    PyGILState_Release(lock);
    return address;
}

/* Dropping the owner needs Python's lock, so that is left to the next allocation, or to the end of the call. */
static void release(void *address, void *user) {
    framework_memory *memory = user;
    for (int i = 0; i < MAX_BLOCKS; i++)
        if (memory->blocks[i].address == address)
            memory->blocks[i].address = NULL;
}

void adopt_memory(fg_context *fg, framework_memory *memory) {
    fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = allocate, .release = release, .user = memory));
}

PyObject *owner_of(const framework_memory *memory, const void *address) {
    for (int i = 0; i < MAX_BLOCKS; i++)
        if (memory->blocks[i].address == address)
            return memory->blocks[i].owner;
    return NULL;
}

/* The context releases a result's block only as its next call begins, which is before it allocates again. */
void forget_blocks(framework_memory *memory) {
    for (int i = 0; i < MAX_BLOCKS; i++) {
        memory->blocks[i].address = NULL;
        Py_CLEAR(memory->blocks[i].owner);
    }
}
