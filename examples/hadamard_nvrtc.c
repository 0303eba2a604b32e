/* An op of one's own whose CUDA source is a string: the Hadamard product, compiled as the program runs with its type
 * and size as constants. The program checks its gradient, and compares it with fg_mul. */
#include <fusegrad.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const char source[] = "extern \"C\" __global__ void hadamard(T *y, const T *a, const T *b) {\n"
                             "    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;\n"
                             "    if (i < COUNT)\n"
                             "        y[i] = a[i] * b[i];\n"
                             "}\n";

static fg_tensor multiply(fg_tensor left, fg_tensor right) {
    fg_context *fg = left.context;
    const fg_shape shape = fg_shape_of(left), other = fg_shape_of(right);
    if (shape.rank != other.rank || memcmp(shape.dims, other.dims, (size_t)shape.rank * sizeof(int64_t)) != 0)
        return fg_fail(fg, FG_INVALID, "hadamard: a and b must have one shape");
    const fg_dtype dtype = fg_dtype_of(left) == FG_F64 ? FG_F64 : FG_F32;
    const int64_t count = fg_numel(left);
    const fg_kernel *kernel = fg_compile_kernel(fg, source, "hadamard", "#define T %s\n#define COUNT %" PRId64,
                                                dtype == FG_F64 ? "double" : "float", count);
    const fg_tensor product = fg_empty(fg, dtype, shape, FG_ROW_MAJOR);
    const void *a = fg_data(left, dtype, FG_ROW_MAJOR), *b = fg_data(right, dtype, FG_ROW_MAJOR);
    void *y = fg_mutable_data(product, dtype, FG_ROW_MAJOR);
    fg_launch_kernel(fg, kernel, FG_GRID(.blocks = (count + 255) / 256, .threads = 256), (const void *[]){&y, &a, &b});
    return product;
}

static void hadamard_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)attrs;
    out[0] = multiply(in[0], in[1]);
    fg_save(node, 0, in[0]);
    fg_save(node, 1, in[1]);
}

/* da = g * b, db = g * a */
static void hadamard_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    for (int i = 0; i < 2; i++)
        if (fg_needs_grad(node, i))
            grad_in[i] = multiply(grad[0], fg_saved(node, 1 - i));
}

static fg_tensor hadamard(const fg_tensor in[], void *user) {
    (void)user;
    static const fg_op op = FG_OP(.name = "hadamard", .forward = hadamard_forward, .backward = hadamard_backward);
    return fg_apply(&op, 2, in, NULL);
}

static fg_tensor random_leaf(fg_context *fg, fg_shape shape) {
    return fg_require_grad(fg_randn(fg, FG_F32, shape));
}

static double difference(fg_tensor a, fg_tensor b) {
    return fg_item(fg_sum(fg_abs(fg_sub(a, b))));
}

int main(void) {
    fg_context *fg = fg_open(NULL);
    if (!fg_is_cuda(fg)) {
        puts("skipped: this example needs a GPU");
        return fg_close(fg) == FG_OK ? 77 : 1;
    }
    const fg_tensor small[] = {random_leaf(fg, FG_SHAPE(3, 4)), random_leaf(fg, FG_SHAPE(3, 4))};
    if (fg_gradcheck(hadamard, 2, small, NULL) == FG_OK)
        puts("the gradient matches finite differences");

    const fg_shape shape = FG_SHAPE(64, 3, 128, 128);
    const fg_tensor in[] = {random_leaf(fg, shape), random_leaf(fg, shape)}, seed = fg_randn(fg, FG_F32, shape);
    const fg_tensor ours = hadamard(in, NULL), built_in = fg_mul(in[0], in[1]);
    fg_tensor our_grads[2], built_in_grads[2];
    fg_gradients(ours, 2, in, our_grads, FG_GRADIENT(.seed = seed));
    fg_gradients(built_in, 2, in, built_in_grads, FG_GRADIENT(.seed = seed));
    const double y = difference(ours, built_in), da = difference(our_grads[0], built_in_grads[0]),
                 db = difference(our_grads[1], built_in_grads[1]);
    printf("differences from fg_mul: result %g, gradients %g and %g\n", y, da, db);
    return fg_close(fg) == FG_OK && y + da + db == 0 ? 0 : 1;
}
