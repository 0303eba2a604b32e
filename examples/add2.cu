/* An op of one's own with a CUDA kernel that nvcc compiles ahead, and a CPU twin: add2(a, b) = a + b.
 * The program checks its gradient, times it beside fg_add, and trains with it.
 * As a shared library it serves add2.py; without nvcc it also compiles as C++, for the CPU alone. */
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fusegrad.h>

#ifdef __CUDACC__
template <class T>
__global__ void add2_kernel(T *y, const T *a, const T *b, int64_t count) {
    const int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count)
        y[i] = a[i] + b[i];
}
#endif

template <class T>
static void add2_values(fg_tensor sum, const fg_tensor in[], fg_dtype dtype) {
    fg_context *fg = sum.context;
    const T *a = (const T *)fg_data(in[0], dtype, FG_ROW_MAJOR), *b = (const T *)fg_data(in[1], dtype, FG_ROW_MAJOR);
    T *y = (T *)fg_mutable_data(sum, dtype, FG_ROW_MAJOR);
    const int64_t count = fg_numel(sum);
    if (!a || !b || !y || count == 0)
        return;
    if (!fg_is_cuda(fg)) {
        for (int64_t i = 0; i < count; i++)
            y[i] = a[i] + b[i];
        return;
    }
#ifdef __CUDACC__
    add2_kernel<<<(unsigned)((count + 255) / 256), 256, 0, (cudaStream_t)fg_cuda_stream(fg)>>>(y, a, b, count);
    if (const cudaError_t error = cudaGetLastError())
        fg_fail(fg, FG_DEVICE_FAULT, "add2: %s", cudaGetErrorString(error));
#else
    fg_fail(fg, FG_UNSUPPORTED, "add2: it has no GPU kernel, since it was not compiled by nvcc");
#endif
}

static void add2_forward(fg_node *, const fg_tensor in[], fg_tensor out[], const void *) {
    const fg_shape shape = fg_shape_of(in[0]), other = fg_shape_of(in[1]);
    if (shape.rank != other.rank || memcmp(shape.dims, other.dims, shape.rank * sizeof(int64_t)) != 0) {
        fg_fail(in[0].context, FG_INVALID, "add2: a and b must have one shape");
        return;
    }
    out[0] = fg_empty(in[0].context, fg_dtype_of(in[0]), shape, FG_ROW_MAJOR);
    if (fg_dtype_of(in[0]) == FG_F64) /* as the gradient check needs */
        add2_values<double>(out[0], in, FG_F64);
    else
        add2_values<float>(out[0], in, FG_F32);
}

static void add2_backward(fg_node *, const fg_tensor grad[], fg_tensor grad_in[], const void *) {
    grad_in[0] = grad_in[1] = grad[0];
}

static fg_tensor add2(fg_tensor a, fg_tensor b) {
    static const fg_op op = FG_OP(.name = "add2", .forward = add2_forward, .backward = add2_backward);
    const fg_tensor in[] = {a, b};
    return fg_apply(&op, 2, in, nullptr);
}

/* An fg_function, as the gradient check and Python's fusegrad.Op take it. */
extern "C" fg_tensor add2_function(const fg_tensor in[], void *) {
    return add2(in[0], in[1]);
}

static double microseconds(fg_tensor (*add)(fg_tensor, fg_tensor), fg_tensor a, fg_tensor b, int calls) {
    fg_synchronize(a.context);
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; call++)
        fg_release(add(a, b));
    fg_synchronize(a.context);
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls;
}

static void time_both(fg_context *fg) {
    const fg_tensor a = fg_randn(fg, FG_F32, FG_SHAPE(1024, 1024)), b = fg_randn(fg, FG_F32, FG_SHAPE(1024, 1024));
    microseconds(add2, a, b, 10); /* to warm up */
    microseconds(fg_add, a, b, 10);
    printf("%s, 1024 x 1024: add2 %.1f us, ", fg_device_name(fg), microseconds(add2, a, b, 100));
    printf("fg_add %.1f us\n", microseconds(fg_add, a, b, 100));
}

struct Problem {
    fg_tensor a, b;
    fg_optimizer *sgd;
};

static fg_tensor train_step(const fg_tensor[], void *user) {
    const Problem &p = *(const Problem *)user;
    const fg_tensor loss = fg_sum(add2(fg_mul(p.a, p.a), fg_mul(p.b, p.b)));
    fg_backward(loss);
    fg_optimizer_step(p.sgd);
    return loss;
}

static double train(fg_context *fg) {
    Problem problem = {fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(1024))),
                       fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(1024))), fg_sgd(fg, 0.01, nullptr)};
    fg_optimizer_add(problem.sgd, problem.a, nullptr);
    fg_optimizer_add(problem.sgd, problem.b, nullptr);
    fg_step *step = fg_step_new(fg, train_step, &problem);
    double loss = 0;
    for (int i = 1; i <= 500; i++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_tensor result = fg_step_run(step, 0, nullptr);
        if (i % 100 == 0) {
            loss = fg_item(result);
            printf("step %d: loss %.3g\n", i, loss);
        }
        fg_scope_end(scope);
    }
    return loss;
}

int main() {
    fg_context *fg = fg_open(nullptr);
    const fg_tensor in[] = {fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(3, 4))),
                            fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(3, 4)))};
    if (fg_gradcheck(add2_function, 2, in, nullptr) == FG_OK)
        puts("the gradient matches finite differences");
    time_both(fg);
    const double loss = train(fg);
    return fg_close(fg) == FG_OK && loss < 1e-4 ? 0 : 1;
}
