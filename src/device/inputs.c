#include "inputs.h"
#include <string.h>

/* A dense tensor like x, whose storage borrows the block of x's */
static fgi_tensor *borrow(const fgi_tensor *x, fgi_order order) {
    fg_context *fg = x->context;
    fgi_tensor *copy = fgi_new_without_storage(fg, x->dtype, &x->shape, order);
    fgi_storage *storage = copy ? fgi_object_take(fg, sizeof *storage) : NULL;
    if (!storage) {
        fgi_object_free(fg, copy, sizeof *copy);
        return NULL;
    }
    *storage = (fgi_storage){
        .references = 1, .bytes = fgi_bytes(copy), .block = x->storage->block, .twin = x->storage, .borrows = true};
    x->storage->references++;
    copy->storage = storage;
    return copy;
}

void fgi_unshare(fg_context *fg, fgi_storage *either) {
    fgi_storage *storage = either->borrows ? either : either->twin;
    if (!storage || fg->status != FG_OK)
        return;
    if (fg->runtime.replay.capture && storage->twin->twin == storage) { /* it has values, which a capture cannot copy */
        fg_fail(fg, FG_UNSUPPORTED, "a step kept its input, but had no memory to copy it; free that tensor");
        return;
    }
    fg->runtime.pool.avoids_graph = true;
    fgi_block *block = fgi_memory_take(fg, storage->bytes);
    fg->runtime.pool.avoids_graph = false;
    if (!block)
        return;
    if (!fg->runtime.replay.capture && storage->bytes > 0) {
        const fgi_walk walk = {1, (int64_t)storage->bytes, {(int64_t)storage->bytes}, {{1}, {1}}};
        fg->device.backend->copy(&fg->device,
                                 &(fgi_copy_args){walk, FG_U8, FG_U8, block->memory, storage->block->memory, false});
    }
    fgi_end_borrowing(fg, storage);
    storage->block = block;
}

fgi_step_input fgi_input_begin(const fgi_tensor *x, fgi_order order) {
    if (!x || x->context->runtime.replay.capture)
        return (fgi_step_input){.copy = x ? borrow(x, order) : NULL};
    fgi_storage *storage = x->storage;
    if (storage->exposed || storage->twin || storage->bytes != fgi_bytes(x) || !fgi_is_dense(x, order))
        return (fgi_step_input){.copy = fgi_clone(x, x->dtype, order)};
    fgi_tensor *copy = borrow(x, order);
    storage->twin = copy ? copy->storage : NULL;
    return (fgi_step_input){.copy = copy};
}

void fgi_input_end(fgi_step_input *input) {
    fgi_tensor *copy = input->copy;
    if (!copy || !copy->storage->borrows)
        return;
    if (copy->storage->references == 1) {
        fgi_release(copy);
        input->copy = NULL;
        return;
    }
    fg_context *fg = copy->context;
    const fg_status status = fg->status; /* what a failed function has kept outlives the step too */
    fg_clear_error(fg);
    fgi_unshare(fg, copy->storage);
    if (fg->status == FG_OK)
        fg->status = status;
}

void fgi_input_free(fgi_step_input *input) {
    fgi_release(input->copy);
    fgi_release(input->converted);
    *input = (fgi_step_input){0};
}

static bool is_same_view(const fgi_tensor *a, const fgi_tensor *b) {
    return a->storage == b->storage && a->offset == b->offset && fgi_same_shape(&a->shape, &b->shape) &&
           memcmp(a->strides, b->strides, (size_t)a->shape.rank * sizeof *a->strides) == 0;
}

/* An input that still borrows has not been written. A wider type is left to the graph, which can free it early. */
fgi_tensor *fgi_convert_input(const fgi_tensor *x, fg_dtype dtype, fgi_order order) {
    const fgi_replay *replay = &x->context->runtime.replay;
    const bool may = replay->capture && x->storage->borrows && fg_dtype_size(dtype) <= fg_dtype_size(x->dtype);
    for (size_t i = 0; may && i < replay->input_count; i++) {
        fgi_step_input *input = &replay->inputs[i];
        if (input->converted || !input->copy || !is_same_view(x, input->copy))
            continue;
        x->context->runtime.pool.avoids_graph = true;
        input->converted = fgi_new(x->context, dtype, &x->shape, order);
        x->context->runtime.pool.avoids_graph = false;
        return fgi_view(input->converted);
    }
    return fgi_clone(x, dtype, order);
}
