/* The inside of a context. */
#ifndef FGI_CONTEXT_H
#define FGI_CONTEXT_H

#include "device/runtime.h"
#include "support.h"
#include <fusegrad/norm.h>
#include <stdlib.h>
#include <string.h>

typedef struct fg_node fg_node;
typedef struct fgi_tensor fgi_tensor;
typedef struct fgi_call fgi_call;
typedef struct fgi_watch fgi_watch;
typedef struct fgi_prepared fgi_prepared;
typedef struct fgi_postponed fgi_postponed;

typedef struct {
    fgi_tensor *tensor;
    uint32_t generation;
    uint32_t depth; /* of the scope that owns it; 0 if none does */
    bool kept;
    uint32_t older, newer; /* in the chain; older also links the free slots */
} fgi_slot;

typedef struct {
    fgi_slot *slots; /* a handle's id is its slot's generation and index; slot 0 is never used */
    uint32_t capacity, live;
    uint32_t kept;    /* how many of the live ones fg_keep made */
    uint32_t unused;  /* the first of a chain of free slots */
    uint32_t newest;  /* the last of a chain of the handles that scopes own, oldest first */
    uint64_t *scopes; /* the ids of the open scopes, outermost first */
    uint32_t scope_capacity, depth;
    uint64_t scopes_begun;
} fgi_handles;

typedef struct {
    fg_node *latest; /* the tape: every live node of an op, linked in the order they ran */
    fg_node *leaves;
    fg_node *dying; /* nodes waiting to be freed */
    bool freeing, recording;
    uint64_t nodes_made;
} fgi_tape;

/* Who is calling ops: the program itself, a module under fg_forward, or an op's forward or backward rule */
typedef enum { FGI_PROGRAM, FGI_MODULE, FGI_RULE } fgi_caller;

/* The calls of ops that may still have to run (fusion/call.h) */
typedef struct {
    fgi_call *newest;
    uint64_t made, made_when_computed; /* how many there have been: by now, and by the last fgi_compute_unread */
    size_t count, count_when_swept;    /* how many are listed: now, and after the last fgi_drop_recipes */
    struct fgi_waiting *waiting;       /* a batch norm whose running statistics have yet to move, or NULL */
} fgi_calls;

/* A run of calls that each left more handles in one scope */
typedef struct {
    uint64_t scope;
    uint32_t handles;
    int turns;
    size_t first_bytes;
} fgi_loop;

enum { FGI_OBJECT_GRAIN = 16, FGI_OBJECT_SIZES = 256, FGI_LAYER_PATH = 160 };

struct fg_context {
    fg_status status;
    char *message;
    void (*on_error)(fg_status status, const char *message, void *user);
    void *user;

    fgi_device device;
    fgi_runtime runtime;
    bool recycles;                         /* host objects; sanitizers want each one freed instead */
    void *spare_objects[FGI_OBJECT_SIZES]; /* freed host objects, by size */
    fgi_handles handles;
    fgi_tape tape;
    fgi_owned *owned;
    uint64_t revision; /* counts the changes, such as a new hook, after which a program does other work */
    fgi_caller caller;
    const char *deferred_op;    /* the op whose deferred work is running, or NULL, for messages */
    char layer[FGI_LAYER_PATH]; /* the path of the module that is running, for messages */

    /* The engine only carries these, for the folders above it. */
    fgi_watch *watch; /* what is being traced or checked; NULL if nothing ever was */
    fgi_loop forward_loop, backward_loop, step_loop;
    bool warned_of_loop;
    fgi_calls calls;
    fgi_prepared *prepared; /* these two lists belong to ops/window/weights.c */
    fgi_postponed *postponed;
    bool fusion, sync_batch_norm;
    double momentum_override; /* if not 0, every running statistic moves by this momentum */
    /* From this rank's moments to those of all ranks, towards which it moves the running statistics */
    fg_measured (*moments_over_ranks)(fg_measured own, const fg_running_options *running);
    struct fgi_ranks *ranks; /* NULL unless it is one of several processes (parallel/ranks.h) */
};

/* Host memory for the engine's small objects, which are recycled so that a step seldom calls malloc.
 * Those of one size share a chain of spares, linked through their first word. */
static inline void *fgi_object_take(fg_context *fg, size_t bytes) {
    const size_t size = (bytes + FGI_OBJECT_GRAIN - 1) / FGI_OBJECT_GRAIN;
    void *object = size < FGI_OBJECT_SIZES ? fg->spare_objects[size] : NULL;
    if (!object)
        return fgi_calloc(fg, 1, fg->recycles ? size * FGI_OBJECT_GRAIN : bytes);
    fg->spare_objects[size] = *(void **)object;
    return object;
}

static inline void *fgi_object_new(fg_context *fg, size_t bytes) { /* zeroed */
    void *object = fgi_object_take(fg, bytes);
    return object ? memset(object, 0, bytes) : NULL;
}

static inline void fgi_object_free(fg_context *fg, void *object, size_t bytes) {
    const size_t size = (bytes + FGI_OBJECT_GRAIN - 1) / FGI_OBJECT_GRAIN;
    if (object && size > 0 && size < FGI_OBJECT_SIZES && fg->recycles) {
        *(void **)object = fg->spare_objects[size];
        fg->spare_objects[size] = object;
    } else if (object) {
        free(object);
    }
}

/* Doubles an array's capacity, and zeroes the new part. NULL, with the old array intact, on failure. */
void *fgi_grow(fg_context *fg, void *array, uint32_t *capacity, size_t element_size);

/* All that this folder knows of autograd */
void fgi_node_release(fg_node *node);

#endif
