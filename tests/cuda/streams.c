/* A context on other people's streams. */
#include "support.h"

#if WITH_CUDA && __has_include(<dlpack/dlpack.h>)
#include <cuda_runtime_api.h>
#include <dlpack/dlpack.h>
#include <stdatomic.h>
#include <unistd.h>

static void CUDART_CB wait_for_gate(void *open) {
    while (!atomic_load((atomic_bool *)open))
        usleep(100);
}

static void CUDART_CB dawdle(void *unused) {
    (void)unused;
    usleep(20000);
}

/* Each stream starts late, so work that did not follow it would overtake it. The product is cuBLAS's. */
static void work_stays_in_order(fg_context *fg, cudaStream_t streams[3]) {
    const fg_tensor ones = fg_full(fg, FG_F32, FG_SHAPE(64, 64), 1.0 / 64);
    fg_tensor x = fg_full(fg, FG_F32, FG_SHAPE(64, 64), 0);
    for (int i = 0; i < 9; i++) {
        fg_adopt_stream(fg, streams[i % 3]);
        cr_expect_eq(fg_cuda_stream(fg), streams[i % 3]);
        const fg_scope scope = fg_scope_begin(fg);
        if (i % 2)
            cudaLaunchHostFunc(streams[i % 3], dawdle, NULL);
        const fg_tensor next = fg_scope_return(scope, fg_matmul(fg_add_scalar(x, 1), ones));
        fg_release(x);
        x = next;
    }
    expect_values(fg_mean(x), 9);
}

static fg_tensor double_it(const fg_tensor in[], void *user) {
    return fg_matmul(fg_scale(in[0], 2), *(const fg_tensor *)user);
}

static void a_step_replays_on_the_legacy_stream(fg_context *fg) {
    fg_tensor one = f32(fg, FG_SHAPE(1, 1), 1);
    fg_step *step = fg_step_new(fg, double_it, &one);
    fg_adopt_stream(fg, NULL);
    for (int i = 0; i < 5; i++)
        expect_values(fg_step_run(step, 1, (const fg_tensor[]){f32(fg, FG_SHAPE(1, 1), i)}), 2 * i);
    cr_expect_null(fg_cuda_stream(fg));
    fg_step_free(step);
}

static void count_deletion(DLManagedTensor *self) {
    ++*(int *)self->manager_ctx;
}

static DLManagedTensor describe(fg_context *fg, void *memory, int *deleted) {
    static int64_t shape[] = {1};
    return (DLManagedTensor){{memory, {kDLCUDA, fg_cuda_device(fg)}, 1, {kDLFloat, 32, 1}, shape, NULL, 0},
                             deleted,
                             deleted ? count_deletion : NULL};
}

static void a_deleter_waits_for_queued_work(fg_context *fg, cudaStream_t stream) {
    int deleted = 0;
    atomic_bool open = false;
    const fg_tensor memory = f32(fg, FG_SHAPE(1), 3);
    DLManagedTensor managed = describe(fg, fg_mutable_data(memory, FG_F32, FG_ROW_MAJOR), &deleted);
    fg_release(fg_scale(memory, 2)); /* loading the kernel may wait for the GPU */
    fg_adopt_stream(fg, stream);
    cudaLaunchHostFunc(stream, wait_for_gate, &open);
    const fg_tensor x = fg_from_dlpack_legacy(fg, &managed), y = fg_scale(x, 2);
    fg_release(x);
    cr_expect_eq(deleted, 0);
    atomic_store(&open, true);
    expect_values(y, 6);
    cr_expect_eq(deleted, 1);
}

static void *from_arena(size_t bytes, void *next) {
    void *memory = *(char **)next;
    *(char **)next += (bytes + 255) / 256 * 256;
    return memory;
}

static void leave_in_arena(void *memory, void *next) {
    (void)memory, (void)next;
}

static void its_owner_captures_a_stream(fg_context *pooled, cudaStream_t stream) {
    const fg_tensor arena = fg_full(pooled, FG_F32, FG_SHAPE(1024), 0);
    char *input = fg_mutable_data(arena, FG_F32, FG_ROW_MAJOR), *next = input + 256;
    fg_context *fg = open_beside(pooled, NULL);
    fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = from_arena, .release = leave_in_arena, .user = &next));
    expect_ok(pooled);

    cudaGraph_t graph;
    cudaGraphExec_t executable;
    DLManagedTensor managed = describe(fg, input, NULL);
    cr_assert_eq(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    cr_expect_eq(fg_adopt_stream(pooled, stream), FG_INVALID);
    fg_adopt_stream(fg, stream);
    const fg_tensor y = fg_add_scalar(fg_from_dlpack_legacy(fg, &managed), 1);
    cr_assert_eq(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    expect_error(pooled, FG_INVALID, "fg_adopt_allocator");
    cr_assert_eq(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
    for (int i = 1; i < 3; i++) {
        cudaMemcpyAsync(input, &(float){(float)i}, sizeof(float), cudaMemcpyHostToDevice, stream);
        cudaGraphLaunch(executable, stream);
        expect_values(y, i + 1);
    }
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    close_context(fg);
}

Test(cuda, streams) {
    fg_context *fg = open_device("cuda");
    cr_expect_eq(fg_cuda_device(fg), 0);
    cudaStream_t own = fg_cuda_stream(fg), streams[3] = {NULL};
    for (int i = 1; i < 3; i++)
        cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking);
    work_stays_in_order(fg, streams);
    a_step_replays_on_the_legacy_stream(fg);
    a_deleter_waits_for_queued_work(fg, streams[1]);
    fg_adopt_stream(fg, own);
    its_owner_captures_a_stream(fg, streams[1]);

    fg_adopt_stream(fg, streams[2]);
    DLManagedTensor *survivor = fg_to_dlpack_legacy(fg_full(fg, FG_F32, FG_SHAPE(1), 7));
    close_context(fg);
    for (int i = 1; i < 3; i++)
        cr_expect_eq(cudaStreamDestroy(streams[i]), cudaSuccess, "the context has left it alone");
    float value = 0;
    cudaMemcpy(&value, survivor->dl_tensor.data, sizeof value, cudaMemcpyDeviceToHost);
    cr_expect_eq(value, 7);
    survivor->deleter(survivor);
    cr_expect_eq(cudaGetLastError(), cudaSuccess);
}

#else

Test(cuda, streams) {
    cr_skip_test("it needs CUDA and dlpack/dlpack.h");
}

#endif
