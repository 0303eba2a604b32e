/* Making, sharing and freeing tensors, and reaching their memory. */
#include "tensor.h"
#include <stdlib.h>

/* What a tensor does not share with its views. */
static void start_afresh(fgi_tensor *x) {
    x->references = 1;
    x->handles = x->bypasses = 0;
    x->deferred = NULL;
    x->copies[FG_ROW_MAJOR] = x->copies[FG_CHANNELS_LAST] = NULL;
    x->node = NULL;
    x->output = 0;
    x->name = NULL;
}

inline fgi_tensor *fgi_new_without_storage(fg_context *fg, fg_dtype dtype, const fg_shape *shape, fgi_order order) {
    fgi_tensor *x =
        fg_error(fg) == FG_OK && fgi_check_shape(fg, "new tensor", shape) ? fgi_object_take(fg, sizeof *x) : NULL;
    if (!x)
        return NULL;
    x->context = fg;
    x->storage = NULL;
    x->dtype = dtype;
    x->shape = *shape;
    x->offset = 0;
    x->reshaped = false;
    start_afresh(x);
    int64_t stride = 1;
    for (int place = shape->rank - 1; place >= 0; place--) {
        const int axis = order.axes[place];
        x->strides[axis] = stride;
        stride *= shape->dims[axis] ? shape->dims[axis] : 1;
    }
    return x;
}

fgi_tensor *fgi_new(fg_context *fg, fg_dtype dtype, const fg_shape *shape, fgi_order order) {
    fgi_tensor *x = fgi_new_without_storage(fg, dtype, shape, order);
    if (!x)
        return NULL;
    const size_t bytes = fgi_bytes(x);
    fgi_storage *storage = fgi_object_take(fg, sizeof *storage);
    fgi_block *block = storage ? fgi_memory_take(fg, bytes) : NULL;
    if (!block) {
        fgi_object_free(fg, storage, sizeof *storage);
        fgi_object_free(fg, x, sizeof *x);
        return NULL;
    }
    *storage = (fgi_storage){.references = 1, .bytes = bytes, .block = block};
    x->storage = storage;
    return x;
}

fgi_tensor *fgi_view(const fgi_tensor *x) {
    fgi_tensor *view = x && x->context->status == FG_OK ? fgi_object_take(x->context, sizeof *view) : NULL;
    if (!view)
        return NULL;
    *view = *x;
    view->storage->references++;
    start_afresh(view);
    return view;
}

fgi_tensor *fgi_retain(fgi_tensor *x) {
    if (x)
        x->references++;
    return x;
}

void fgi_storage_release(fg_context *fg, fgi_storage *storage) {
    if (--storage->references > 0)
        return;
    if (storage->borrows)
        fgi_end_borrowing(fg, storage);
    else
        fgi_memory_give(fg, storage->block);
    fgi_object_free(fg, storage, sizeof *storage);
}

void fgi_end_borrowing(fg_context *fg, fgi_storage *storage) {
    fgi_storage *lender = storage->twin;
    storage->borrows = false;
    storage->twin = NULL;
    if (lender->twin == storage)
        lender->twin = NULL;
    fgi_storage_release(fg, lender);
}

void fgi_release(fgi_tensor *x) {
    if (!x || --x->references > 0)
        return;
    fg_node *node = x->node;
    fgi_release(x->copies[FG_ROW_MAJOR]);
    fgi_release(x->copies[FG_CHANNELS_LAST]);
    if (x->deferred)
        fgi_call_free(x->deferred);
    else
        fgi_storage_release(x->context, x->storage);
    free(x->name);
    fgi_object_free(x->context, x, sizeof *x);
    if (node)
        fgi_node_release(node);
}

static void *first_element(const fgi_tensor *x, bool written) {
    if (!x)
        return NULL;
    if (x->storage->awaited && x->context->status == FG_OK) {
        fgi_launch_postponed(x->context);
        fgi_end_waiting(x->context);
    }
    if (x->context->watch)
        fgi_watch_access(x, written);
    fgi_memory_use(x->context, &x->context->runtime, x->storage, written);
    x->storage->version += written;
    return x->storage->block->memory + (size_t)x->offset * fg_dtype_size(x->dtype);
}

const void *fgi_read(const fgi_tensor *x) {
    return first_element(x, false);
}

void *fgi_write(fgi_tensor *x) {
    if (x && (x->storage->late_readers > 0 || x->storage->copy_on_write))
        fgi_before_write(x);
    if (x && x->storage->twin)
        fgi_unshare(x->context, x->storage);
    if (x && x->storage->read_only)
        fg_fail(x->context, FG_INVALID, "cannot update %s, a read-only import", FGI_SHAPE_TEXT(x->shape));
    return first_element(x, true);
}

bool fg_is_tensor(fg_tensor x) {
    return fgi_peek(x) != NULL;
}

fg_shape fg_shape_of(fg_tensor x) {
    const fgi_tensor *tensor = fgi_peek(x);
    return tensor ? tensor->shape : (fg_shape){.rank = -1};
}

int64_t fg_numel(fg_tensor x) {
    const fgi_tensor *tensor = fgi_peek(x);
    return tensor ? fgi_count(&tensor->shape) : -1;
}

fg_dtype fg_dtype_of(fg_tensor x) {
    const fgi_tensor *tensor = fgi_peek(x);
    return tensor ? tensor->dtype : FG_F32;
}
