/* The inside of a context. */
#ifndef FGI_CONTEXT_H
#define FGI_CONTEXT_H

#include "pool.h"
#include "support.h"
#include <stdlib.h>
#include <string.h>

typedef struct fg_node fg_node;
typedef struct fgi_tensor fgi_tensor;
typedef struct fgi_capture fgi_capture;
typedef struct fgi_watch fgi_watch;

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

/* A run of calls that each left more handles in one scope */
typedef struct {
    uint64_t scope;
    uint32_t handles;
    int turns;
    size_t first_bytes;
} fgi_loop;

/* Memory that is shared with another framework; src/io/exchange.c defines these. */
typedef struct {
    void (*give_back)(fg_context *fg, fgi_block *borrowed);
    void (*collect)(fg_context *fg); /* takes back what the other side has finished with */
    void (*close)(fg_context *fg);   /* calls fgi_context_free when the last loan has ended */
} fgi_exchange;

enum { FGI_OBJECT_GRAIN = 16, FGI_OBJECT_SIZES = 256, FGI_LAYER_PATH = 160 };

struct fg_context {
    fg_status status;
    char *message;
    void (*on_error)(fg_status status, const char *message, void *user);
    void *user;

    fgi_device device;
    fgi_pool pool;
    void *spare_objects[FGI_OBJECT_SIZES]; /* freed host objects, by size */
    fgi_handles handles;
    fgi_tape tape;
    fgi_owned *owned;
    fgi_exchange *exchange; /* NULL if nothing was ever shared */
    fgi_tensor *loss_scale; /* under FG_MIXED_F16, f32 [2]: the scale, and the steps since it changed */
    fgi_watch *watch;       /* what is being traced or checked; NULL if nothing ever was */
    fgi_loop forward_loop, backward_loop;
    bool warned_of_loop;

    bool in_step;         /* a step's function is running */
    fgi_capture *capture; /* and its launches are being captured */
    uint64_t mode;        /* a hash of the switches that change what a step launches */
    uint64_t era;         /* counts the other changes to that */
    bool fusion, sync_batch_norm;
    struct fgi_ranks *ranks;    /* NULL unless it is one of several processes (nn/ranks.h) */
    char layer[FGI_LAYER_PATH]; /* the path of the module that is running, for messages */
};

void fgi_start_loss_scale(fg_context *fg);
void fgi_context_free(fg_context *fg); /* once it has no tensors */

/* Host memory for the engine's small objects, which are recycled so that a step seldom calls malloc.
 * Those of one size share a chain of spares, linked through their first word. */
static inline void *fgi_object_take(fg_context *fg, size_t bytes) {
    const size_t size = (bytes + FGI_OBJECT_GRAIN - 1) / FGI_OBJECT_GRAIN;
    void *object = size < FGI_OBJECT_SIZES ? fg->spare_objects[size] : NULL;
    if (!object)
        return fgi_calloc(fg, 1, fg->pool.off ? bytes : size * FGI_OBJECT_GRAIN);
    fg->spare_objects[size] = *(void **)object;
    return object;
}

static inline void *fgi_object_new(fg_context *fg, size_t bytes) { /* zeroed */
    void *object = fgi_object_take(fg, bytes);
    return object ? memset(object, 0, bytes) : NULL;
}

static inline void fgi_object_free(fg_context *fg, void *object, size_t bytes) {
    const size_t size = (bytes + FGI_OBJECT_GRAIN - 1) / FGI_OBJECT_GRAIN;
    if (object && size > 0 && size < FGI_OBJECT_SIZES && !fg->pool.off) {
        *(void **)object = fg->spare_objects[size];
        fg->spare_objects[size] = object;
    } else if (object) {
        free(object);
    }
}

/* Doubles an array's capacity, and zeroes the new part. NULL, with the old array intact, on failure. */
void *fgi_grow(fg_context *fg, void *array, uint32_t *capacity, size_t element_size);

/* True if values may move between host and device now; otherwise an error that names `call`. */
bool fgi_host_may_transfer(fg_context *fg, const char *call);

/* Folds one of an object's switches into fg->mode; a second call with the same arguments takes it out again. */
static inline void fgi_toggle_mode(fg_context *fg, const void *object, uint64_t which) {
    const uint64_t key = (uint64_t)(uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15) + which;
    fg->mode ^= (key ^ key >> 29) * UINT64_C(0xBF58476D1CE4E5B9);
}

/* For a change that cannot be undone: no graph captured before it is replayed again. */
static inline void fgi_retire_graphs(fg_context *fg) {
    fg->era++;
}

/* All that this folder knows of autograd, which defines these. */
void fgi_autograd_open(fg_context *fg);
void fgi_node_release(fg_node *node);
void fgi_drop_gradients(fg_context *fg);
size_t fgi_saved_bytes(const fg_context *fg);

#endif
