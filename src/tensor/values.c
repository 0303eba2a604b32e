/* Values: into and out of tensors, and between them. Nothing here is recorded. */
#include "tensor.h"
#include <math.h>

/* The device, if there is work to do on y and no error to stop it. */
static fgi_device *device_for(const fgi_tensor *y) {
    return y && fgi_count(&y->shape) > 0 ? fgi_kernel_begin(y->context) : NULL;
}

static void copy_values(fgi_tensor *to, const fgi_tensor *from, bool guarded) {
    fgi_device *device = from ? device_for(to) : NULL;
    if (!device)
        return;
    const fgi_copy_args args = {
        fgi_walk_of(to, from, NULL), to->dtype, from->dtype, fgi_write(to), fgi_read(from), guarded};
    device->backend->copy(device, &args);
    fgi_kernel_end(to->context);
}

void fgi_copy(fgi_tensor *to, const fgi_tensor *from) {
    copy_values(to, from, false);
}

fgi_tensor *fgi_clone(const fgi_tensor *x, fg_dtype dtype, fgi_order order) {
    fgi_tensor *copy = x ? fgi_new(x->context, dtype, &x->shape, order) : NULL;
    fgi_copy(copy, x);
    return copy;
}

fgi_tensor *fgi_dense(fgi_tensor *x, fgi_order order) {
    return !x || fgi_is_dense(x, order) ? fgi_retain(x) : fgi_clone(x, x->dtype, order);
}

void fgi_fill(fgi_tensor *dense, double value) {
    fgi_device *device = device_for(dense);
    if (device)
        device->backend->fill(device, dense->dtype, fgi_write(dense), fgi_count(&dense->shape), value);
}

fgi_tensor *fgi_combine(fgi_binary_op op, const fgi_tensor *a, const fgi_tensor *b, const fg_shape *shape) {
    if (!a || !b)
        return NULL;
    /* The result lies as a whole operand does, so that the loop runs along both. */
    const bool a_whole = fgi_same_shape(&a->shape, shape), b_whole = fgi_same_shape(&b->shape, shape);
    const fgi_order order = a_whole && !(b_whole && fgi_is_broadcast(a)) ? fgi_memory_order(a)
                            : b_whole                                    ? fgi_memory_order(b)
                                                                         : fgi_layout_order(shape->rank, FG_ROW_MAJOR);
    fgi_tensor *y = fgi_new(a->context, a->dtype, shape, order);
    fgi_device *device = device_for(y);
    if (device) {
        const fgi_binary_args args = {fgi_walk_of(y, a, b), op, y->dtype, fgi_write(y), fgi_read(a), fgi_read(b)};
        device->backend->binary(device, &args);
        fgi_kernel_end(y->context);
    }
    return y;
}

/* ---- New tensors ---- */

static bool check_enums(fg_context *fg, const char *call, fg_dtype dtype, fg_layout layout) {
    if (fg_dtype_size(dtype) == 0)
        fg_fail(fg, FG_INVALID, "%s: type %d is not an fg_dtype", call, (int)dtype);
    if ((unsigned)layout > FG_CHANNELS_LAST)
        fg_fail(fg, FG_INVALID, "%s: layout %d is not an fg_layout", call, (int)layout);
    return fg_error(fg) == FG_OK;
}

static fgi_tensor *checked_new(fg_context *fg, const char *call, fg_dtype dtype, const fg_shape *shape,
                               fg_layout layout) {
    if (!check_enums(fg, call, dtype, layout) || !fgi_check_shape(fg, call, shape))
        return NULL;
    return fgi_new(fg, dtype, shape, fgi_layout_order(shape->rank, layout));
}

/* A handle to a tensor that has just been computed, unless that failed. */
static fg_tensor finished(fg_context *fg, fgi_tensor *x) {
    if (fg_error(fg) == FG_OK)
        return fgi_handle(fg, x);
    fgi_release(x);
    return fgi_failed(fg);
}

fg_tensor fg_empty(fg_context *fg, fg_dtype dtype, fg_shape shape, fg_layout layout) {
    return fgi_handle(fg, checked_new(fg, "fg_empty", dtype, &shape, layout));
}

fg_tensor fg_full(fg_context *fg, fg_dtype dtype, fg_shape shape, double value) {
    const bool fits = dtype == FG_U8 ? value > -1 && value < 256 : value >= -0x1p63 && value < 0x1p63;
    if ((dtype == FG_U8 || dtype == FG_I64) && !fits)
        return fg_fail(fg, FG_INVALID, "fg_full: %g does not fit in %s", value, fg_dtype_name(dtype));
    fgi_tensor *x = checked_new(fg, "fg_full", dtype, &shape, FG_ROW_MAJOR);
    fgi_fill(x, value);
    return finished(fg, x);
}

static fg_tensor random_tensor(fg_context *fg, const char *call, const fg_shape *shape, fgi_random_args args) {
    if (!fgi_is_float(args.dtype))
        return fg_fail(fg, FG_INVALID, "%s: needs a floating-point type, not %s", call, fg_dtype_name(args.dtype));
    fgi_tensor *x = checked_new(fg, call, args.dtype, shape, FG_ROW_MAJOR);
    fgi_device *device = device_for(x);
    if (device) {
        args.count = fgi_count(shape);
        args.y = fgi_write(x);
        device->backend->random(device, &args);
        fgi_kernel_end(fg);
    }
    return finished(fg, x);
}

fg_tensor fg_randn(fg_context *fg, fg_dtype dtype, fg_shape shape) {
    return random_tensor(fg, "fg_randn", &shape, (fgi_random_args){.dtype = dtype, .normal = true, .scale = 1});
}

fg_tensor fg_uniform(fg_context *fg, fg_dtype dtype, fg_shape shape, double low, double high) {
    if (!(low <= high && isfinite(high - low)))
        return fg_fail(fg, FG_INVALID, "fg_uniform: low %g and high %g must be finite and in order", low, high);
    return random_tensor(fg, "fg_uniform", &shape,
                         (fgi_random_args){.dtype = dtype, .offset = low, .scale = high - low});
}

fg_random_state fg_get_random_state(fg_context *fg) {
    fg_random_state state = {0, 0};
    if (fgi_host_may_transfer(fg, "fg_get_random_state"))
        fg->device.backend->download(&fg->device, &state, &fg->device.words->random, sizeof state);
    return state;
}

fg_status fg_set_random_state(fg_context *fg, fg_random_state state) {
    if (fgi_host_may_transfer(fg, "fg_set_random_state"))
        fg->device.backend->upload(&fg->device, &fg->device.words->random, &state, sizeof state);
    return fg_error(fg);
}

/* ---- To and from the host ---- */

static bool check_array(fg_context *fg, const char *call, fg_dtype dtype, const fg_shape *shape, const void *values,
                        size_t bytes) {
    if (!fgi_host_may_transfer(fg, call) || !check_enums(fg, call, dtype, FG_ROW_MAJOR) ||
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
    fgi_device *device = device_for(x);
    if (device)
        device->backend->upload(device, fgi_write(x), values, bytes);
    return finished(fg, x);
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

static bool check_writable(const char *call, const fgi_tensor *x) {
    if (x->storage->read_only)
        fg_fail(x->context, FG_INVALID, "%s: cannot write to an import that is read-only, or overlaps itself", call);
    if (x->reshaped || fgi_is_broadcast(x))
        fg_fail(x->context, FG_INVALID, "%s: cannot write to %s", call,
                x->reshaped ? "a reshape, which may or may not share its source's storage" : "a broadcast view");
    return x->context->status == FG_OK;
}

fg_status fg_assign(fg_tensor target, fg_tensor source) {
    fg_context *fg = target.context ? target.context : source.context;
    fgi_tensor *to = fgi_argument(fg, "fg_assign", "target", target);
    fgi_tensor *from = fgi_argument(fg, "fg_assign", "source", source);
    if (!to || !from || !check_writable("fg_assign", to))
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
    copy_values(to, from, fg->in_step); /* on a GPU, a step runs on after a fault that the host has not seen */
    fgi_release(from);
    return fg->status;
}

static fgi_tensor *tensor_for_kernel(const char *call, fg_tensor handle, fg_dtype dtype, fg_layout layout) {
    fgi_tensor *x = fgi_argument(handle.context, call, "x", handle);
    if (x && x->dtype != dtype)
        fg_fail(x->context, FG_INVALID, "%s: x is %s, not %s; use fg_cast", call, fg_dtype_name(x->dtype),
                fg_dtype_name(dtype));
    return check_enums(handle.context, call, dtype, layout) ? x : NULL;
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
    return x && check_writable("fg_mutable_data", x) ? fgi_write(x) : NULL;
}
