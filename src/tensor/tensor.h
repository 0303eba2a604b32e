/* Behind a handle: a tensor is a shape and strides over counted storage. */
#ifndef FGI_TENSOR_H
#define FGI_TENSOR_H

#include "context.h"

struct fgi_storage {
    int64_t references;
    uint64_t version; /* counts writes, so that backward can tell that a saved value has changed */
    size_t bytes;
    fgi_block *block;
    bool read_only;        /* the block is another framework's, which forbids writes */
    bool exposed;          /* someone has its address, and can write to it unseen */
    bool copy_on_write;    /* some saved tensor wants to move to a copy before the next write */
    bool borrows;          /* the block is its twin's, to which it holds a reference */
    bool gets_rounded;     /* a convolution has wanted it, or a weight made from it, in 16 bits */
    bool awaited;          /* postponed work will use it, and must run before anyone else gets its address */
    uint32_t late_readers; /* the deferred calls that have yet to read it */
    fgi_storage *twin;     /* shares the block until either is written: see device/inputs.h */
};

struct fgi_tensor {
    fg_context *context;
    int64_t references;
    uint32_t handles; /* how many of those are handles */
    fgi_storage *storage;
    fg_dtype dtype;
    fg_shape shape;
    int64_t offset, strides[FG_MAX_RANK]; /* in elements */
    bool reshaped;                        /* it may or may not share storage, so it cannot be assigned to */
    fgi_tensor *copies[2];                /* what fg_data handed out for each fg_layout that this is not in */

    fg_node *node; /* NULL, or the node that gets this tensor's gradient, */
    int output;    /* as the gradient of this output */
    char *name;

    fgi_call *deferred;     /* if set, it has no storage and no node until this call has run, */
    bool will_require_grad; /* and this says whether it will get a node */
    uint32_t bypasses;      /* the fused nodes whose gradients go past it, and not through it */
};

/* ---- src/fusion, which defers ops and fuses them. The engine only says when their results are needed. A first reading
 * can skip these, and the fields above that serve them. ---- */

void fgi_compute(fgi_tensor *deferred); /* in place; after an error it is still deferred */
void fgi_call_free(fgi_call *call);
void fgi_compute_unread(fg_context *fg); /* the deferred tensors that no op has read, unless a rule is running */
/* These two let the calls that read x go first. The second is false if an error has kept one from running. */
void fgi_before_write(const fgi_tensor *x);
bool fgi_before_need_of_grad_changes(const fgi_tensor *x);
/* Makes every gradient that should flow through x do so, or with NULL through any tensor. */
void fgi_unfuse(fg_context *fg, const fgi_tensor *x);
/* Forgets how to undo fusions: all, or those that the program can no longer ask to have undone. */
void fgi_drop_recipes(fg_context *fg, bool all);
void fgi_end_waiting(fg_context *fg); /* lets a batch norm that has put off its moments take them */
/* ops/window/weights.c: runs the backward kernels that have waited for each other, to share one launch. After an
 * error it drops them. */
void fgi_launch_postponed(fg_context *fg);

/* ---- handle.c ---- */

/* A handle in the innermost scope. It takes over one reference; NULL gives an empty handle. */
fg_tensor fgi_handle(fg_context *fg, fgi_tensor *tensor);
fgi_tensor *fgi_take(fg_tensor x); /* ends the handle, and keeps its reference */
void fgi_refuse_handle(fg_context *fg, const char *call, const char *name, fg_tensor x);
void fgi_close_handles(fg_context *fg);

static inline fgi_tensor *fgi_peek(fg_tensor x) { /* NULL if x is not a live handle; may be deferred */
    const uint32_t index = (uint32_t)x.id;
    if (!x.context || index >= x.context->handles.capacity)
        return NULL;
    const fgi_slot *slot = &x.context->handles.slots[index];
    return slot->generation == x.id >> 32 ? slot->tensor : NULL;
}

/* The tensor of the argument `name` of `call`, which may be deferred. NULL if the context has an error, or gets one
 * because x is not one of its live handles. */
static inline fgi_tensor *fgi_lazy_argument(fg_context *fg, const char *call, const char *name, fg_tensor x) {
    fgi_tensor *tensor = x.context == fg ? fgi_peek(x) : NULL;
    if (!tensor)
        fgi_refuse_handle(fg, call, name, x);
    return tensor && fg->status == FG_OK ? tensor : NULL;
}

/* The same, with its values computed. */
static inline fgi_tensor *fgi_argument(fg_context *fg, const char *call, const char *name, fg_tensor x) {
    fgi_tensor *tensor = fgi_lazy_argument(fg, call, name, x);
    if (!tensor || !tensor->deferred)
        return tensor;
    fgi_compute(tensor);
    return fg->status == FG_OK ? tensor : NULL;
}

static inline bool fgi_given(fg_tensor x) { /* not FG_NONE */
    return x.context || x.id;
}

/* Lets the caller write to a reshape of a tensor that no one else has. */
static inline fg_tensor fgi_as_result(fg_tensor x) {
    if (fgi_peek(x))
        fgi_peek(x)->reshaped = false;
    return x;
}

static inline fg_tensor fgi_failed(fg_context *fg) {
    return (fg_tensor){fg, 0};
}

/* ---- shape.c ---- */

/* Axes from the slowest in memory to the fastest. */
typedef struct {
    int axes[FG_MAX_RANK];
} fgi_order;

int64_t fgi_count(const fg_shape *shape);
size_t fgi_bytes(const fgi_tensor *x); /* of its elements; 0 for NULL */
bool fgi_same_shape(const fg_shape *a, const fg_shape *b);
bool fgi_check_shape(fg_context *fg, const char *call, const fg_shape *shape); /* rank, signs and overflow */
bool fgi_is_float(fg_dtype dtype);
fgi_order fgi_layout_order(int rank, fg_layout layout);
fgi_order fgi_memory_order(const fgi_tensor *x);
bool fgi_is_dense(const fgi_tensor *x, fgi_order order); /* no gaps or repeats, with the axes in this order */
bool fgi_is_broadcast(const fgi_tensor *x);              /* some element appears twice */
int64_t fgi_broadcast_stride(const fgi_tensor *x, int rank, int axis); /* x's stride as part of a larger shape */
/* The loop that writes y from a and b (or NULL), which broadcast to its shape. */
fgi_walk fgi_walk_of(const fgi_tensor *y, const fgi_tensor *a, const fgi_tensor *b);

/* ---- tensor.c: each call returns a new reference, or NULL once the context has an error ---- */

fgi_tensor *fgi_new(fg_context *fg, fg_dtype dtype, const fg_shape *shape, fgi_order order);
fgi_tensor *fgi_new_without_storage(fg_context *fg, fg_dtype dtype, const fg_shape *shape, fgi_order order);
fgi_tensor *fgi_view(const fgi_tensor *x); /* the same elements, off the tape; the caller may restride it */
fgi_tensor *fgi_retain(fgi_tensor *x);     /* these two accept NULL, and ignore errors */
void fgi_release(fgi_tensor *x);
void fgi_storage_release(fg_context *fg, fgi_storage *storage);
void fgi_end_borrowing(fg_context *fg, fgi_storage *storage); /* its block is then no longer valid */
/* The first element, for a kernel; NULL for NULL. fgi_write counts as an assignment. */
const void *fgi_read(const fgi_tensor *x);
void *fgi_write(fgi_tensor *x);
void fgi_watch_access(const fgi_tensor *x, bool written); /* inspect/watch.c: sees those two, when fg->watch is set */

/* ---- values.c ---- */

/* fgi_new, for a public call whose arguments are yet to be checked */
fgi_tensor *fgi_checked_new(fg_context *fg, const char *call, fg_dtype dtype, const fg_shape *shape, fg_layout layout);
fg_tensor fgi_handle_unless_failed(fg_context *fg, fgi_tensor *x); /* after an error it releases x */
bool fgi_check_enums(fg_context *fg, const char *call, fg_dtype dtype, fg_layout layout);
fgi_device *fgi_device_for(const fgi_tensor *y); /* NULL if y is empty, or an error stops the work */

void fgi_copy(fgi_tensor *to, const fgi_tensor *from); /* with broadcasting and a cast */
fgi_tensor *fgi_clone(const fgi_tensor *x, fg_dtype dtype, fgi_order order);
/* The same, from device/inputs.c. If x is an input of the step that is being captured, the graph may leave the work to
 * the step, which then converts the program's tensor in one pass. */
fgi_tensor *fgi_convert_input(const fgi_tensor *x, fg_dtype dtype, fgi_order order);
fgi_tensor *fgi_dense(fgi_tensor *x, fgi_order order); /* x itself if it can be, else a copy */
void fgi_fill(fgi_tensor *dense, double value);
/* a op b, unrecorded, for operands of one type that broadcast to shape */
fgi_tensor *fgi_combine(fgi_binary_op op, const fgi_tensor *a, const fgi_tensor *b, const fg_shape *shape);

#endif
