/* DLPack and adopted allocators, seen through DLPack's own header. */
#include "support.h"

#if !__has_include(<dlpack/dlpack.h>)
Test(dlpack, all) {
    cr_skip_test("dlpack/dlpack.h is not installed");
}
#else

#include <dlpack/dlpack.h>
#include <pthread.h>
#include <stdlib.h>

#ifndef DLPACK_MAJOR_VERSION /* a header from before 1.0 */
typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#define DLPACK_FLAG_BITMASK_READ_ONLY 1
#endif

DeviceSuite(dlpack);

/* The other framework: a second context's memory, which holds 0, 1, 2, ..., described as [2,3]. */
typedef struct {
    fg_context *owner;
    fg_tensor memory;
    int64_t shape[FG_MAX_RANK], strides[FG_MAX_RANK];
    DLManagedTensorVersioned managed;
    int deleted;
} foreign;

static void count_deletion(DLManagedTensorVersioned *self) {
    ((foreign *)self->manager_ctx)->deleted++;
}

static DLTensor *describe(foreign *f) {
    const bool gpu = fg_is_cuda(f->owner);
    f->shape[0] = 2, f->shape[1] = 3;
    f->deleted = 0;
    f->managed = (DLManagedTensorVersioned){.version = {1, 7}, .manager_ctx = f, .deleter = count_deletion};
    f->managed.dl_tensor = (DLTensor){.data = fg_mutable_data(f->memory, FG_F32, FG_ROW_MAJOR),
                                      .device = {gpu ? kDLCUDA : kDLCPU, gpu ? fg_cuda_device(f->owner) : 0},
                                      .ndim = 2,
                                      .dtype = {kDLFloat, 32, 1},
                                      .shape = f->shape};
    return &f->managed.dl_tensor;
}

static DLTensor *open_foreign(const fg_context *beside, foreign *f) {
    f->owner = open_beside(beside, NULL);
    f->memory = counting(f->owner, FG_F32, FG_SHAPE(8), 0);
    expect_ok(f->owner);
    return describe(f);
}

static fg_tensor import_strided(fg_context *fg, foreign *f, int64_t first, int64_t second) {
    describe(f)->strides = f->strides;
    f->strides[0] = first, f->strides[1] = second;
    return fg_from_dlpack(fg, &f->managed);
}

static int deletions(fg_context *fg, const foreign *f) {
    fg_synchronize(fg);
    return f->deleted;
}

DeviceTest(dlpack, an_import_shares_memory_until_nothing_needs_it) {
    foreign f;
    const DLTensor *t = open_foreign(fg, &f);
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor x = fg_require_grad(fg_from_dlpack(fg, &f.managed));
    cr_expect_eq(fg_data(x, FG_F32, FG_ROW_MAJOR), t->data);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0);
    expect_values(x, 0, 1, 2, 3, 4, 5);
    fg_assign(x, fg_scale(x, 2));
    expect_ok(fg);
    expect_values(f.memory, 0, 2, 4, 6, 8, 10, 6, 7);
    const fg_tensor loss = fg_scope_return(scope, fg_sum(fg_mul(x, x)));
    cr_expect_eq(deletions(fg, &f), 0, "the tape has saved it");
    fg_release(loss);
    cr_expect_eq(deletions(fg, &f), 1);

    fg_context *brief = open_beside(fg, NULL);
    fg_from_dlpack(brief, &f.managed);
    close_context(brief);
    cr_expect_eq(f.deleted, 2);
    close_context(f.owner);
}

DeviceTest(dlpack, strides_offsets_and_odd_shapes) {
    foreign f;
    DLTensor *t = open_foreign(fg, &f);
    const fg_scope scope = fg_scope_begin(fg);
    expect_values(import_strided(fg, &f, 1, 2), 0, 2, 4, 1, 3, 5);
    expect_values(import_strided(fg, &f, 0, 3), 0, 3, 6, 0, 3, 6);
    expect_values(fg_sum_over(import_strided(fg, &f, 1, 1), FG_AXES(1), false), 3, 6);
    describe(&f)->byte_offset = 4;
    expect_values(fg_relu(fg_from_dlpack(fg, &f.managed)), 1, 2, 3, 4, 5, 6);
    t->ndim = 0, t->shape = NULL;
    const fg_tensor scalar = fg_from_dlpack(fg, &f.managed);
    expect_shape(scalar, FG_SCALAR);
    expect_values(scalar, 1);
    describe(&f)->strides = f.strides;
    f.shape[0] = 1, f.strides[0] = -99, f.strides[1] = 2; /* an axis of one element may have any stride */
    expect_values(fg_from_dlpack(fg, &f.managed), 0, 2, 4);
    fg_scope_end(scope);
    cr_expect_eq(deletions(fg, &f), 6);

    describe(&f)->data = NULL;
    f.shape[1] = 0;
    const fg_tensor empty = fg_from_dlpack(fg, &f.managed);
    expect_shape(empty, FG_SHAPE(2, 0));
    cr_expect(fg_data(empty, FG_F32, FG_ROW_MAJOR));
    cr_expect_eq(f.deleted, 1);

    DLManagedTensor borrowed = {.dl_tensor = *describe(&f)}; /* no deleter */
    const fg_tensor target = fg_from_dlpack_legacy(fg, &borrowed);
    borrowed.dl_tensor.byte_offset = 4;
    fg_assign(fg_from_dlpack_legacy(fg, &borrowed), target); /* two imports that overlap */
    expect_ok(fg);
    expect_values(f.memory, 0, 0, 1, 2, 3, 4, 5, 7);
    close_context(f.owner);
}

DeviceTest(dlpack, read_only_memory_is_never_written) {
    foreign f;
    open_foreign(fg, &f);
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor zeros = fg_full(fg, FG_F32, FG_SHAPE(2, 3), 0);
    fg_assign(import_strided(fg, &f, 1, 1), zeros);
    expect_error(fg, FG_INVALID, "fg_assign", "overlaps");
    describe(&f);
    f.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    const fg_tensor x = fg_from_dlpack(fg, &f.managed);
    fg_assign(fg_slice(x, 0, 0, 2, 1), zeros);
    expect_error(fg, FG_INVALID, "read-only");
    cr_expect_null(fg_mutable_data(x, FG_F32, FG_ROW_MAJOR));
    expect_error(fg, FG_INVALID, "read-only");
    cr_expect_null(fg_to_dlpack_legacy(x));
    expect_error(fg, FG_INVALID, "read-only");
    DLManagedTensorVersioned *again = fg_to_dlpack(x);
    cr_expect_eq(again->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
    again->deleter(again);

    fg_optimizer *sgd = fg_sgd(fg, 1, NULL);
    fg_optimizer_add(sgd, fg_require_grad(x), NULL);
    fg_backward(fg_sum(x));
    fg_optimizer_step(sgd);
    expect_error(fg, FG_INVALID, "read-only");
    fg_optimizer_free(sgd);
    fg_scope_end(scope);
    cr_expect_eq(deletions(fg, &f), 2);
    expect_values(f.memory, 0, 1, 2, 3, 4, 5, 6, 7);
    close_context(f.owner);
}

#define expect_refusal(change, status, ...)                                                                            \
    do {                                                                                                               \
        describe(&f);                                                                                                  \
        change;                                                                                                        \
        cr_expect_not(fg_is_tensor(fg_from_dlpack(fg, &f.managed)));                                                   \
        cr_expect_eq(f.deleted, 1);                                                                                    \
        expect_error(fg, status, __VA_ARGS__);                                                                         \
    } while (0)

DeviceTest(dlpack, a_refused_import_is_deleted_once) {
    foreign f;
    DLTensor *t = open_foreign(fg, &f);
    expect_refusal(f.managed.version.major = 2, FG_UNSUPPORTED, "DLPack 2.7");
    expect_refusal(t->dtype.code = kDLInt, FG_UNSUPPORTED, "int32");
    expect_refusal(t->dtype.code = 200, FG_UNSUPPORTED, "code 200");
    expect_refusal(t->dtype.lanes = 4, FG_UNSUPPORTED, "vectors");
    expect_refusal(t->device.device_type = kDLOpenCL, FG_UNSUPPORTED, "type 4");
    expect_refusal(t->device.device_type = fg_is_cuda(fg) ? kDLCPU : kDLCUDA, FG_INVALID, "CPU", "cuda:");
    expect_refusal((t->device = (DLDevice){kDLCUDA, 77}), FG_INVALID, "cuda:77");
    expect_refusal(t->ndim = 9, FG_INVALID, "not 9");
    expect_refusal(t->ndim = -1, FG_INVALID, "not -1");
    expect_refusal(t->shape = NULL, FG_INVALID, "shape is NULL");
    expect_refusal(f.shape[0] = -2, FG_INVALID, "negative dimension");
    expect_refusal(t->data = NULL, FG_INVALID, "NULL");
    expect_refusal(t->byte_offset = 2, FG_INVALID, "aligned");
    expect_refusal((t->strides = (int64_t[]){3, -1}), FG_UNSUPPORTED, "axis 1", "negative");
    expect_refusal((t->strides = (int64_t[]){INT64_MAX / 2, 1}), FG_INVALID, "too large");
    expect_refusal(fg_fail(fg, FG_IO, "earlier"), FG_IO, "earlier");
    fg_from_dlpack(NULL, &f.managed);
    cr_expect_eq(f.deleted, 2);
    fg_from_dlpack(fg, NULL);
    expect_error(fg, FG_INVALID, "NULL");
    cr_expect_null(fg_to_dlpack(FG_NONE));
    close_context(f.owner);
}

DeviceTest(dlpack, an_export_outlives_its_scope_and_its_context) {
    static const DLDataType types[] = {{kDLFloat, 32, 1}, {kDLFloat, 64, 1}, {kDLBfloat, 16, 1},
                                       {kDLFloat, 16, 1}, {kDLInt, 64, 1},   {kDLUInt, 8, 1}};
    fg_context *source = open_beside(fg, NULL);
    DLManagedTensor *exports[COUNT(types)];
    for (fg_dtype dtype = 0; dtype < COUNT(types); dtype++) {
        const fg_scope scope = fg_scope_begin(source);
        const fg_tensor whole = counting(source, dtype, FG_SHAPE(2, 3), 0);
        exports[dtype] = fg_to_dlpack_legacy(fg_transpose(fg_slice(whole, 1, 1, 3, 1), 0, 1));
        const DLTensor *t = &exports[dtype]->dl_tensor;
        cr_expect_eq(t->data, (const char *)fg_data(whole, dtype, FG_ROW_MAJOR) + fg_dtype_size(dtype));
        cr_expect(t->dtype.code == types[dtype].code && t->dtype.bits == types[dtype].bits && t->dtype.lanes == 1);
        cr_expect(t->ndim == 2 && t->strides[0] == 1 && t->strides[1] == 3 && t->byte_offset == 0);
        cr_expect_eq(t->device.device_type, fg_is_cuda(fg) ? kDLCUDA : kDLCPU);
        fg_scope_end(scope);
        fg_full(source, dtype, FG_SHAPE(2, 3), 9); /* would take its block */
    }
    close_context(source);
    for (fg_dtype dtype = 0; dtype < COUNT(types); dtype++) {
        const fg_tensor x = fg_from_dlpack_legacy(fg, exports[dtype]);
        cr_expect_eq(fg_dtype_of(x), dtype);
        expect_values(x, 1, 4, 2, 5);
        fg_release(x);
    }
}

DeviceTest(dlpack, a_loop_of_exports_reuses_its_memory) {
    size_t held = 0;
    for (int i = 0; i < 20; i++) {
        const fg_scope scope = fg_scope_begin(fg);
        DLManagedTensorVersioned *out = fg_to_dlpack(fg_full(fg, FG_F32, FG_SHAPE(1 << 20), i));
        cr_expect(out->version.major == 1 && out->flags == 0);
        fg_scope_end(scope);
        out->deleter(out);
        held = i ? held : fg_memory(fg, FG_BYTES_HELD);
    }
    cr_expect_eq(fg_memory(fg, FG_BYTES_PEAK), held);
    fg_synchronize(fg);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0);
    /* Its own export, twice over, is left for fg_close. */
    expect_values(fg_from_dlpack(fg, fg_to_dlpack(fg_from_dlpack(fg, fg_to_dlpack(f32(fg, FG_SHAPE(1), 5))))), 5);
}

/* ---- An allocator, which also shows that all memory comes back ---- */

static void *allocate(size_t bytes, void *live) {
    void *memory = NULL;
    if (bytes > 1 << 20 || posix_memalign(&memory, 64, bytes) != 0)
        return NULL;
    ++*(_Atomic int *)live;
    return memory;
}

static void release(void *memory, void *live) {
    --*(_Atomic int *)live;
    free(memory);
}

enum { THREADS = 4, EXPORTS = 500 };

static void *delete_all(void *exports) {
    for (DLManagedTensorVersioned **out = exports; out < (DLManagedTensorVersioned **)exports + EXPORTS; out++)
        (*out)->deleter(*out);
    return NULL;
}

Test(dlpack, deleters_run_on_any_thread_while_the_context_works_and_closes) {
    for (int round = 0; round < 20; round++) {
        _Atomic int live = 0;
        fg_context *fg = open_device("cpu");
        fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = allocate, .release = release, .user = &live));
        DLManagedTensorVersioned *exports[THREADS][EXPORTS];
        pthread_t threads[THREADS];
        for (int i = 0; i < EXPORTS; i++) {
            const fg_tensor x = fg_full(fg, FG_F32, FG_SHAPE(3), i);
            for (int t = 0; t < THREADS; t++)
                exports[t][i] = fg_to_dlpack(x);
            fg_release(x);
        }
        cr_expect_eq(live, EXPORTS);
        for (int t = 0; t < THREADS; t++)
            pthread_create(&threads[t], NULL, delete_all, exports[t]);
        for (int i = 0; i < round * 10; i++)
            fg_release(fg_full(fg, FG_F32, FG_SHAPE(3), i));
        close_context(fg);
        for (int t = 0; t < THREADS; t++)
            pthread_join(threads[t], NULL);
        cr_expect_eq(live, 0);
    }
}

static void *misaligned(size_t bytes, void *memory) {
    (void)bytes;
    return (char *)memory + 4;
}

static void keep(void *memory, void *user) {
    (void)memory, (void)user;
}

Test(dlpack, an_allocator_replaces_the_pool) {
    _Atomic int live = 0;
    const fg_allocator *allocator = FG_ALLOCATOR(.allocate = allocate, .release = release, .user = &live);
    fg_context *fg = open_context(FG_CONTEXT(.precision = FG_MIXED_F16));
    fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = allocate));
    expect_error(fg, FG_INVALID, "release");
    const fg_tensor early = f32(fg, FG_SHAPE(1), 1);
    fg_adopt_allocator(fg, allocator);
    expect_error(fg, FG_INVALID, "in use");
    fg_release(early);
    cr_expect_eq(fg_adopt_allocator(fg, allocator), FG_OK);
    cr_expect_eq(live, 1, "the loss scale");
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(2), 1, 2));
    fg_backward(fg_sum(fg_mul(x, x)));
    expect_values(fg_grad(x), 2, 4);
    fg_empty(fg, FG_F32, FG_SHAPE(1 << 20), FG_ROW_MAJOR);
    expect_error(fg, FG_NO_MEMORY, "4194304");
    cr_expect_eq(fg_cuda_device(fg), -1);
    cr_expect_eq(fg_adopt_stream(fg, NULL), FG_OK);
    fg_adopt_stream(fg, &live);
    expect_error(fg, FG_INVALID, "CPU");
    close_context(fg);
    cr_expect_eq(live, 0);

    int64_t memory[4];
    fg = open_device("cpu");
    fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = misaligned, .release = keep, .user = memory));
    fg_full(fg, FG_F32, FG_SHAPE(1), 0);
    expect_error(fg, FG_INVALID, "aligned to 64");
    close_context(fg);
}

#endif
