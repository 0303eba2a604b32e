/* Tensors of more than 2^31 elements, which need about 20 GiB and run under `scripts/test --large`.
 *
 * Every image of the batch is the same but the last, which lies past element 2^31. So an op must give on the last
 * two images what it gives on those two alone. A GPU checks the gradient too. */
#include "support.h"

#include <stdlib.h>

enum { CHANNELS = 32, SIDE = 64, IMAGES = (1 << 14) + 2 };

static fg_tensor last_two(fg_tensor x) {
    return fg_slice(x, 0, -2, INT64_MAX, 1);
}

static fg_tensor constant(fg_tensor x, fg_shape shape) {
    fg_set_random_state(x.context, (fg_random_state){.seed = 1});
    return fg_randn(x.context, fg_dtype_of(x), shape);
}

static fg_tensor depthwise(fg_tensor x) {
    return fg_conv2d_depthwise(x, constant(x, FG_SHAPE(CHANNELS, 1, 3, 3)), FG_NONE, FG_WINDOW(.padding = 1));
}

static fg_tensor pointwise(fg_tensor x) {
    return fg_conv2d(x, constant(x, FG_SHAPE(CHANNELS, CHANNELS, 1, 1)), FG_NONE, NULL);
}

static fg_tensor dense(fg_tensor x) {
    return fg_conv2d(x, constant(x, FG_SHAPE(16, CHANNELS, 3, 3)), FG_NONE, FG_WINDOW(.stride = 2, .padding = 1));
}

static fg_tensor involution(fg_tensor x) {
    const fg_shape kernels = FG_SHAPE(fg_shape_of(x).dims[0], 9, SIDE / 2, SIDE / 2);
    return fg_involution2d(x, fg_broadcast_to(constant(x, FG_SHAPE(9, 1, 1)), kernels), FG_NONE,
                           FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1));
}

static fg_tensor affine_act(fg_tensor x) {
    const fg_tensor half = fg_full(x.context, FG_F32, FG_SHAPE(CHANNELS), 0.5);
    return fg_affine_act(x, FG_NORM(.mean = half, .variance = half, .activation = FG_RELU), FG_NONE);
}

static fg_tensor square(fg_tensor x) {
    return fg_mul(x, x);
}
static fg_tensor max_pool(fg_tensor x) {
    return fg_max_pool2d(x, FG_WINDOW(.kernel = 2));
}
static fg_tensor columns(fg_tensor x) {
    return fg_im2col(x, FG_WINDOW(.kernel = 2, .stride = 2));
}
static fg_tensor pixel_mean(fg_tensor x) {
    return fg_mean_over(x, FG_AXES(2, 3), false);
}

static void check_op(const char *name, fg_tensor (*op)(fg_tensor), fg_tensor all) {
    const fg_scope scope = fg_scope_begin(all.context);
    const fg_tensor x[] = {all, fg_require_grad(fg_scale(fg_detach(last_two(all)), 1))};
    fg_tensor y[2], dx[2];
    for (int i = 0; i < 2; i++) {
        y[i] = op(x[i]);
        if (fg_requires_grad(all))
            fg_gradients(y[i], 1, &x[i], &dx[i], FG_GRADIENT(.seed = fg_detach(y[i])));
    }
    EXPECT_(tensors_differ(last_two(y[0]), y[1], -1), name);
    if (fg_requires_grad(all))
        EXPECT_(tensors_differ(last_two(dx[0]), dx[1], -1), name);
    fg_scope_end(scope);
}

static void check_large_tensors(const char *device, fg_dtype dtype) {
    if (!getenv("FG_TEST_LARGE"))
        cr_skip_test("needs scripts/test --large");
    fg_context *fg = open_device(device);
    const fg_tensor stored = fg_full(fg, dtype, FG_SHAPE(IMAGES, SIDE, SIDE, CHANNELS), 0.25);
    const fg_tensor x = fg_permute(stored, FG_AXES(0, 3, 1, 2));
    cr_assert_gt(fg_numel(x), INT64_C(1) << 31);
    const fg_tensor last = fg_uniform(fg, dtype, FG_SHAPE(1, CHANNELS, SIDE, SIDE), -4096, 12288);
    fg_assign(fg_slice(x, 0, -1, IMAGES, 1), last);
    const fg_tensor mean = fg_add_scalar(fg_scale(fg_mean_over(last, FG_AXES(0, 2, 3), false), 1.0 / IMAGES), 0.25);
    expect_close_within(fg_moments(x, NULL).mean, mean, fmax(1e-3, tolerance_of(dtype)));
    expect_close_within(fg_mean(x), fg_mean(mean), fmax(1e-3, tolerance_of(dtype)));
    if (fg_is_cuda(fg))
        fg_require_grad(x);
#define CHECK(op) check_op(#op, op, x)
    CHECK(fg_relu), CHECK(square), CHECK(affine_act), CHECK(depthwise), CHECK(pointwise), CHECK(dense);
    CHECK(involution), CHECK(max_pool), CHECK(columns), CHECK(pixel_mean);
    if (fg_is_cuda(fg)) /* its output is twice as large again */
        CHECK(fg_ncrelu);
    close_context(fg);
}

Test(large, on_the_cpu) {
    check_large_tensors("cpu", FG_F32);
}
Test(cuda, large) {
    check_large_tensors("cuda", FG_BF16);
}
