/* A program's access to the values of a tensor: from and to the host, by assignment, and through a pointer. */
#include "tensor/tensor.h"
#include <math.h>

/* ---- To and from the host ---- */

static bool check_array(fg_context *fg, const char *call, fg_dtype dtype, const fg_shape *shape, const void *values,
                        size_t bytes) {
    if (!fgi_host_may_transfer(fg, call) || !fgi_check_enums(fg, call, dtype, FG_ROW_MAJOR) ||
        !fgi_check_shape(fg, call, shape))
        return false;
    const size_t needed = (size_t)fgi_count(shape) * fg_dtype_size(dtype);
    if (bytes != needed)
        fg_fail(fg, FG_INVALID, "%s: %s in %s takes %zu bytes, and the array has %zu", call, FGI_SHAPE_TEXT(*shape),
                fg_dtype_name(dtype), needed, bytes);
    if (bytes > 0 && !values)
        fg_fail(fg, FG_INVALID, "%s: values is NULL", call);
    return fg_error(fg) == FG_OK;
}

fg_tensor fg_from_data(fg_context *fg, fg_dtype dtype, fg_shape shape, const void *values, size_t bytes) {
    if (!check_array(fg, "fg_from_data", dtype, &shape, values, bytes))
        return fgi_failed(fg);
    fgi_tensor *x = fgi_new(fg, dtype, &shape, fgi_layout_order(shape.rank, FG_ROW_MAJOR));
    fgi_device *device = fgi_device_for(x);
    if (device)
        device->backend->upload(device, fgi_write(x), values, bytes);
    return fgi_handle_unless_failed(fg, x);
}

static fg_status read_values(const char *call, fg_tensor handle, fg_dtype as, void *values, size_t bytes) {
    fg_context *fg = handle.context;
    fgi_tensor *x = fgi_argument(fg, call, "x", handle);
    if (!x || !check_array(fg, call, as, &x->shape, values, bytes))
        return fg ? fg->status : FG_INVALID;
    const fgi_order row_major = fgi_layout_order(x->shape.rank, FG_ROW_MAJOR);
    fgi_tensor *dense = x->dtype == as ? fgi_dense(x, row_major) : fgi_clone(x, as, row_major);
    if (fg_synchronize(fg) == FG_OK && bytes > 0)
        fg->device.backend->download(&fg->device, values, fgi_read(dense), bytes);
    fgi_release(dense);
    return fg->status;
}

fg_status fg_read(fg_tensor x, fg_dtype as, void *values, size_t bytes) {
    return read_values("fg_read", x, as, values, bytes);
}

double fg_item(fg_tensor x) {
    double value = NAN;
    if (fg_is_tensor(x) && fg_numel(x) != 1)
        fg_fail(x.context, FG_INVALID, "fg_item: x %s is not one element; use fg_read", FGI_SHAPE_TEXT(fg_shape_of(x)));
    return read_values("fg_item", x, FG_F64, &value, sizeof value) == FG_OK ? value : NAN;
}

/* ---- In place ---- */

bool fgi_check_writable(const char *call, const fgi_tensor *x) {
    if (x->storage->read_only)
        fg_fail(x->context, FG_INVALID, "%s: cannot write to an import that is read-only, or overlaps itself", call);
    if (x->reshaped || fgi_is_broadcast(x))
        fg_fail(x->context, FG_INVALID, "%s: cannot write to %s", call,
                x->reshaped ? "a reshape, which may or may not share its source's storage" : "a broadcast view");
    fgi_before_write(x);
    fgi_unshare(x->context, x->storage);
    return x->context->status == FG_OK;
}

fg_status fg_assign(fg_tensor target, fg_tensor source) {
    fg_context *fg = target.context ? target.context : source.context;
    fgi_tensor *to = fgi_argument(fg, "fg_assign", "target", target);
    fgi_tensor *from = fgi_argument(fg, "fg_assign", "source", source);
    if (!to || !from || !fgi_check_writable("fg_assign", to))
        return fg ? fg->status : FG_INVALID;
    if (to->dtype != from->dtype || !fgi_same_shape(&to->shape, &from->shape)) {
        fg_fail(fg, FG_INVALID, "fg_assign: target is %s %s, and source %s %s%s", fg_dtype_name(to->dtype),
                FGI_SHAPE_TEXT(to->shape), fg_dtype_name(from->dtype), FGI_SHAPE_TEXT(from->shape),
                to->dtype != from->dtype ? "; use fg_cast" : "");
        return fg->status;
    }
    const fgi_block *a = to->storage->block, *b = from->storage->block; /* imports can share memory, but not storage */
    const bool may_overlap = (uintptr_t)a->memory < (uintptr_t)b->memory + b->bytes &&
                             (uintptr_t)b->memory < (uintptr_t)a->memory + a->bytes;
    from = may_overlap ? fgi_clone(from, from->dtype, fgi_memory_order(from)) : fgi_retain(from);
    fgi_device *device = from ? fgi_device_for(to) : NULL;
    if (device) {
        fgi_copy_args args = {
            fgi_walk_of(to, from, NULL), to->dtype, from->dtype, fgi_write(to), fgi_read(from), false};
        args.guarded =
            fg->runtime.replay.in_step; /* on a GPU, a step runs on after a fault that the host has not seen */
        device->backend->copy(device, &args);
        fgi_kernel_end(fg);
    }
    fgi_release(from);
    return fg->status;
}

static fgi_tensor *tensor_for_kernel(const char *call, fg_tensor handle, fg_dtype dtype, fg_layout layout) {
    fgi_tensor *x = fgi_argument(handle.context, call, "x", handle);
    if (x && x->dtype != dtype)
        fg_fail(x->context, FG_INVALID, "%s: x is %s, not %s; use fg_cast", call, fg_dtype_name(x->dtype),
                fg_dtype_name(dtype));
    if (x) /* so that it does not move later */
        fgi_unshare(x->context, x->storage);
    return fgi_check_enums(handle.context, call, dtype, layout) ? x : NULL;
}

const void *fg_data(fg_tensor handle, fg_dtype dtype, fg_layout layout) {
    fgi_tensor *x = tensor_for_kernel("fg_data", handle, dtype, layout);
    if (!x)
        return NULL;
    const fgi_order order = fgi_layout_order(x->shape.rank, layout);
    if (fgi_is_dense(x, order))
        return fgi_read(x);
    if (!x->copies[layout])
        x->copies[layout] = fgi_new(x->context, dtype, &x->shape, order);
    fgi_copy(x->copies[layout], x);
    return x->context->status == FG_OK ? fgi_read(x->copies[layout]) : NULL;
}

void *fg_mutable_data(fg_tensor handle, fg_dtype dtype, fg_layout layout) {
    fgi_tensor *x = tensor_for_kernel("fg_mutable_data", handle, dtype, layout);
    if (x && !fgi_is_dense(x, fgi_layout_order(x->shape.rank, layout)))
        fg_fail(x->context, FG_INVALID, "fg_mutable_data: x %s does not lie %s", FGI_SHAPE_TEXT(x->shape),
                layout == FG_ROW_MAJOR ? "row-major" : "channels-last");
    if (!x || !fgi_check_writable("fg_mutable_data", x))
        return NULL;
    x->storage->exposed |= x->context->caller != FGI_RULE; /* a rule has done with the pointer when it returns */
    return fgi_write(x);
}
