/* DLPack's description of a tensor, to and from ours. exchange.c keeps the memory alive. */
#include "dlpack.h"
#include "exchange.h"
#include <fusegrad/dlpack.h>
#include <fusegrad/stream.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static fgi_dl_type dl_type_of(fg_dtype dtype) {
    static const uint8_t codes[] = {[FG_F32] = FGI_DL_FLOAT, [FG_F64] = FGI_DL_FLOAT, [FG_BF16] = FGI_DL_BFLOAT,
                                    [FG_F16] = FGI_DL_FLOAT, [FG_I64] = FGI_DL_INT,   [FG_U8] = FGI_DL_UINT};
    return (fgi_dl_type){codes[dtype], (uint8_t)(8 * fg_dtype_size(dtype)), 1};
}

/* ---- Import ---- */

static bool read_type(fg_context *fg, fgi_dl_type type, fg_dtype *dtype) {
    for (*dtype = FG_F32; *dtype <= FG_U8; ++*dtype)
        if (dl_type_of(*dtype).code == type.code && dl_type_of(*dtype).bits == type.bits && type.lanes == 1)
            return true;
    static const char *const names[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    fg_fail(fg, FG_UNSUPPORTED, "from_dlpack: the type is %s%d%s (code %d), and must be f32, f64, bf16, f16, i64 or u8",
            type.code <= FGI_DL_BOOL ? names[type.code] : "one of width ", type.bits,
            type.lanes == 1 ? "" : " in vectors", type.code);
    return false;
}

static bool check_device(fg_context *fg, const fgi_dl_tensor *from) {
    const bool on_cpu = from->device_type == FGI_DL_CPU || from->device_type == FGI_DL_CUDA_HOST;
    const bool on_gpu = from->device_type == FGI_DL_CUDA || from->device_type == FGI_DL_CUDA_MANAGED;
    const int ours = fg_cuda_device(fg);
    if (!on_cpu && !on_gpu)
        fg_fail(fg, FG_UNSUPPORTED, "from_dlpack: the tensor is on a device of type %d, which is neither CPU nor CUDA",
                from->device_type);
    else if (on_cpu && ours >= 0)
        fg_fail(fg, FG_INVALID, "from_dlpack: the tensor is on the CPU, and the context on cuda:%d", ours);
    else if (on_gpu && ours < 0)
        fg_fail(fg, FG_INVALID, "from_dlpack: the tensor is on cuda:%d, and the context on the CPU", from->device_id);
    else if (on_gpu && ours != from->device_id)
        fg_fail(fg, FG_INVALID, "from_dlpack: the tensor is on cuda:%d, and the context on cuda:%d", from->device_id,
                ours);
    return fg->status == FG_OK;
}

static bool read_shape(fg_context *fg, const fgi_dl_tensor *from, fg_shape *shape) {
    *shape = (fg_shape){.rank = from->rank};
    if (from->rank > 0 && !from->shape)
        fg_fail(fg, FG_INVALID, "from_dlpack: the tensor has %d dimensions, and its shape is NULL", from->rank);
    else if (from->rank > 0 && from->rank <= FG_MAX_RANK)
        memcpy(shape->dims, from->shape, (size_t)from->rank * sizeof *from->shape);
    return fg->status == FG_OK && fgi_check_shape(fg, "from_dlpack", shape);
}

/* Sets the strides of x, which is not empty, and returns the bytes that it spans; 0 on failure. */
static int64_t read_strides(const fgi_dl_tensor *from, fgi_tensor *x) {
    const int64_t size = (int64_t)fg_dtype_size(x->dtype);
    int64_t bytes = size, row_major = 1;
    for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
        const int64_t steps = x->shape.dims[axis] - 1;
        const int64_t stride = from->strides && steps > 0 ? from->strides[axis] : row_major;
        int64_t reach;
        if (stride < 0 || __builtin_mul_overflow(stride, 2 * steps * size, &reach) ||
            __builtin_add_overflow(bytes, reach / 2, &bytes)) {
            fg_fail(x->context, stride < 0 ? FG_UNSUPPORTED : FG_INVALID,
                    "from_dlpack: axis %d of %s has stride %" PRId64 ", which is %s", axis, FGI_SHAPE_TEXT(x->shape),
                    stride, stride < 0 ? "negative; make a contiguous copy first" : "too large");
            return 0;
        }
        x->strides[axis] = stride;
        row_major *= steps + 1;
    }
    return bytes;
}

/* False if each axis steps over all that the faster ones span. Strides of 0 are the engine's own broadcasts. */
static bool may_overlap(const fgi_tensor *x) {
    for (int axis = 0; axis < x->shape.rank; axis++) {
        int64_t span = 0;
        for (int other = 0; other < x->shape.rank; other++)
            if (other != axis && x->strides[other] <= x->strides[axis])
                span += x->strides[other] * (x->shape.dims[other] - 1);
        if (x->shape.dims[axis] > 1 && x->strides[axis] > 0 && x->strides[axis] <= span)
            return true;
    }
    return false;
}

static fgi_tensor *over_memory(const fgi_dl_tensor *from, fgi_tensor *model, void (*give_back)(void *), void *owner) {
    fg_context *fg = model->context;
    if (!from->data || ((uintptr_t)from->data + from->byte_offset) % fg_dtype_size(model->dtype) != 0) {
        fg_fail(fg, FG_INVALID, "from_dlpack: the data of %s %s is %s", fg_dtype_name(model->dtype),
                FGI_SHAPE_TEXT(model->shape), from->data ? "not aligned to its elements" : "NULL");
        return NULL;
    }
    const int64_t bytes = read_strides(from, model);
    fgi_tensor *x = bytes ? fgi_object_new(fg, sizeof *x) : NULL;
    model->storage = x ? fgi_borrow(fg, (char *)from->data + from->byte_offset, (size_t)bytes, give_back, owner) : NULL;
    if (!model->storage) {
        fgi_object_free(fg, x, sizeof *x);
        return NULL;
    }
    *x = *model;
    return x;
}

static fg_tensor import(fg_context *fg, const fgi_dl_tensor *from, bool read_only, void (*give_back)(void *),
                        void *owner) {
    fgi_tensor model = {.context = fg, .references = 1}, *x = NULL;
    if (fgi_host_may_transfer(fg, "from_dlpack") && check_device(fg, from) && read_type(fg, from->type, &model.dtype) &&
        read_shape(fg, from, &model.shape))
        x = fgi_count(&model.shape) == 0
                ? fgi_new(fg, model.dtype, &model.shape, fgi_layout_order(model.shape.rank, FG_ROW_MAJOR))
                : over_memory(from, &model, give_back, owner);
    if (x && x->storage->block->borrowed)
        x->storage->read_only = read_only || may_overlap(x);
    else if (give_back)
        give_back(owner);
    return fgi_handle(fg, x);
}

static void delete_versioned(void *owner) {
    ((fgi_dl_versioned *)owner)->deleter(owner);
}

static void delete_legacy(void *owner) {
    ((fgi_dl_legacy *)owner)->deleter(owner);
}

fg_tensor fg_from_dlpack(fg_context *fg, struct DLManagedTensorVersioned *managed) {
    fgi_dl_versioned *from = (fgi_dl_versioned *)managed;
    if (!from)
        return fg_fail(fg, FG_INVALID, "from_dlpack: the tensor is NULL");
    if (from->major == FGI_DL_MAJOR)
        return import(fg, &from->tensor, from->flags & FGI_DL_READ_ONLY, from->deleter ? delete_versioned : NULL, from);
    fg_fail(fg, FG_UNSUPPORTED, "from_dlpack: the tensor is of DLPack %" PRIu32 ".%" PRIu32 ", and only 1.x is known",
            from->major, from->minor);
    if (from->deleter)
        from->deleter(from);
    return fgi_failed(fg);
}

fg_tensor fg_from_dlpack_legacy(fg_context *fg, struct DLManagedTensor *managed) {
    fgi_dl_legacy *from = (fgi_dl_legacy *)managed;
    if (!from)
        return fg_fail(fg, FG_INVALID, "from_dlpack: the tensor is NULL");
    return import(fg, &from->tensor, false, from->deleter ? delete_legacy : NULL, from);
}

/* ---- Export ---- */

typedef struct {
    fgi_loan loan;
    fgi_dl_versioned versioned; /* one of these two is handed out */
    fgi_dl_legacy legacy;
    int64_t shape[FG_MAX_RANK], strides[FG_MAX_RANK];
} exported;

static void end_versioned(fgi_dl_versioned *self) {
    fgi_end_loan(self->manager);
}

static void end_legacy(fgi_dl_legacy *self) {
    fgi_end_loan(self->manager);
}

static exported *export_tensor(fg_tensor handle, bool legacy) {
    fg_context *fg = handle.context;
    const fgi_tensor *x = fgi_argument(fg, "to_dlpack", "x", handle);
    if (x && legacy && x->storage->read_only)
        fg_fail(fg, FG_INVALID, "to_dlpack: x is read-only, which the legacy struct cannot say; fg_cast makes a copy");
    if (x) { /* the borrower may write */
        fgi_before_write(x);
        fgi_unshare(fg, x->storage);
    }
    exported *out = x && fgi_host_may_transfer(fg, "to_dlpack") ? fgi_calloc(fg, 1, sizeof *out) : NULL;
    if (!out || !fgi_lend(fg, x->storage, &out->loan)) {
        free(out);
        return NULL;
    }
    /* Some consumers ignore byte_offset, so it stays 0. */
    const fgi_dl_tensor tensor = {.data = (void *)fgi_read(x),
                                  .device_type = fg_is_cuda(fg) ? FGI_DL_CUDA : FGI_DL_CPU,
                                  .device_id = fg_is_cuda(fg) ? fg_cuda_device(fg) : 0,
                                  .rank = x->shape.rank,
                                  .type = dl_type_of(x->dtype),
                                  .shape = memcpy(out->shape, x->shape.dims, sizeof out->shape),
                                  .strides = memcpy(out->strides, x->strides, sizeof out->strides)};
    const uint64_t flags = x->storage->read_only || fgi_is_broadcast(x) ? FGI_DL_READ_ONLY : 0;
    out->versioned = (fgi_dl_versioned){FGI_DL_MAJOR, 0, out, end_versioned, flags, tensor};
    out->legacy = (fgi_dl_legacy){tensor, out, end_legacy};
    return out;
}

struct DLManagedTensorVersioned *fg_to_dlpack(fg_tensor x) {
    exported *out = export_tensor(x, false);
    return out ? (struct DLManagedTensorVersioned *)&out->versioned : NULL;
}

struct DLManagedTensor *fg_to_dlpack_legacy(fg_tensor x) {
    exported *out = export_tensor(x, true);
    return out ? (struct DLManagedTensor *)&out->legacy : NULL;
}
