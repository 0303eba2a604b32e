/* Windows and shapes: mistakes that other libraries have made, with the right values. */
#include "support.h"

DeviceSuite(windows);

static fg_tensor ones(fg_context *fg, fg_shape shape) {
    return fg_full(fg, FG_F32, shape, 1);
}

DeviceTest(windows, the_two_axes_are_never_swapped) {
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(1, 1, 3, 4), 1), row = f32(fg, FG_SHAPE(1, 1, 1, 2), 1, 10);
    fg_tensor (*const convolutions[])(fg_tensor, fg_tensor, fg_tensor,
                                      const fg_window_options *) = {fg_conv2d, fg_conv2d_depthwise};
    for (size_t i = 0; i < COUNT(convolutions); i++) {
        fg_tensor y = convolutions[i](x, row, FG_NONE, FG_WINDOW(.stride_h = 2, .stride_w = 1));
        expect_shape(y, FG_SHAPE(1, 1, 2, 3));
        expect_values(y, 21, 32, 43, 109, 120, 131);
        y = convolutions[i](x, row, FG_NONE, FG_WINDOW(.dilation_h = 1, .dilation_w = 3));
        expect_shape(y, FG_SHAPE(1, 1, 3, 1));
        expect_values(y, 41, 85, 129);
        y = convolutions[i](x, row, FG_NONE, FG_WINDOW(.stride_h = 2, .stride_w = 2, .padding_h = 0, .padding_w = 1));
        expect_shape(y, FG_SHAPE(1, 1, 2, 3));
        expect_values(y, 10, 32, 4, 90, 120, 12);
    }
    const fg_window_options *window = FG_WINDOW(.kernel_h = 1, .kernel_w = 2, .stride_h = 2, .stride_w = 1);
    expect_values(fg_max_pool2d(x, window), 2, 3, 4, 10, 11, 12);
    expect_values(fg_avg_pool2d(x, window), 1.5, 2.5, 3.5, 9.5, 10.5, 11.5);
    expect_values(fg_im2col(x, window), 1, 2, 3, 9, 10, 11, 2, 3, 4, 10, 11, 12);
    const fg_tensor kernels = fg_broadcast_to(fg_reshape(row, FG_SHAPE(1, 2, 1, 1)), FG_SHAPE(1, 2, 2, 3));
    expect_values(fg_involution2d(x, kernels, FG_NONE, window), 21, 32, 43, 109, 120, 131);
}

DeviceTest(windows, depthwise_has_a_channel_multiplier) {
    const fg_tensor x = f32(fg, FG_SHAPE(1, 2, 1, 1), 1, 2), weight = f32(fg, FG_SHAPE(4, 1, 1, 1), 1, 10, 100, 1000);
    expect_values(fg_conv2d_depthwise(x, weight, FG_NONE, NULL), 1, 10, 200, 2000);
    expect_values(fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.groups = 2)), 1, 10, 200, 2000);
}

DeviceTest(windows, strided_involution) {
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(1, 1, 3, 3), 1);
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1);
    expect_values(fg_involution2d(x, ones(fg, FG_SHAPE(1, 9, 2, 2)), FG_NONE, window), 12, 16, 24, 28);
}

DeviceTest(windows, involution_input_gradient_with_stride_and_dilation) {
    /* The outputs read columns (0, 2) and (2, 4) of a row; the rows that they read are 0 and 2. */
    const fg_tensor x = fg_require_grad(ones(fg, FG_SHAPE(1, 1, 3, 5)));
    const fg_window_options *window = FG_WINDOW(.kernel_h = 1, .kernel_w = 2, .stride = 2, .dilation = 2);
    fg_backward(fg_sum(fg_involution2d(x, counting(fg, FG_F32, FG_SHAPE(1, 2, 2, 2), 1), FG_NONE, window)));
    expect_values(fg_grad(x), 1, 0, 5 + 2, 0, 6, 0, 0, 0, 0, 0, 3, 0, 7 + 4, 0, 8);
}

DeviceTest(windows, strided_involution_layers_take_odd_images) {
    fg_module *net = fg_nn_sequential(fg);
    for (int i = 0; i < 2; i++)
        fg_nn_append(net, NULL, fg_nn_involution(fg, 4, 4, FG_WINDOW(.kernel = 3, .stride = 2, .groups = 2), NULL));
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(2, 4, 9, 13))), y = fg_forward(net, x);
    expect_shape(y, FG_SHAPE(2, 4, 3, 4));
    fg_backward(fg_sum(y));
    expect_shape(fg_grad(x), FG_SHAPE(2, 4, 9, 13));
}

DeviceTest(windows, a_1x1_convolution_with_stride_or_padding_is_not_a_plain_product) {
    const fg_tensor x = fg_require_grad(counting(fg, FG_F32, FG_SHAPE(1, 2, 1, 3), 1));
    const fg_tensor weight = fg_require_grad(f32(fg, FG_SHAPE(1, 2, 1, 1), 1, 10));
    const fg_tensor strided = fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.stride = 2));
    expect_values(strided, 41, 63);
    fg_backward(fg_sum(strided));
    expect_values(fg_grad(x), 1, 0, 1, 10, 0, 10);
    expect_values(fg_grad(weight), 4, 10);
    expect_values(fg_conv2d(x, weight, f32(fg, FG_SHAPE(1), 0.5), FG_WINDOW(.padding_h = 0, .padding_w = 1)), 0.5, 41.5,
                  52.5, 63.5, 0.5);
}

DeviceTest(windows, col2im_without_a_batch_is_the_adjoint_of_im2col) {
    const fg_window_options *window =
        FG_WINDOW(.kernel_h = 3, .kernel_w = 2, .stride = 2, .padding = 1, .dilation_h = 1, .dilation_w = 2);
    const fg_tensor x = fg_randn(fg, FG_F64, FG_SHAPE(3, 6, 7)), columns = fg_im2col(x, window);
    expect_shape(columns, FG_SHAPE(3, 3, 2, 3, 4));
    const fg_tensor y = fg_randn(fg, FG_F64, fg_shape_of(columns)), image = fg_col2im(y, 6, 7, window);
    expect_shape(image, FG_SHAPE(3, 6, 7));
    expect_close(fg_sum(fg_mul(columns, y)), fg_sum(fg_mul(x, image)));
}

DeviceTest(windows, dgmm_of_a_square_matrix_takes_the_side_asked_for) {
    const fg_tensor a = f32(fg, FG_SHAPE(2, 2), 1, 2, 3, 4), d = f32(fg, FG_SHAPE(2), 1, 10);
    expect_values(fg_dgmm(a, d, FG_RIGHT), 1, 20, 3, 40);
    expect_values(fg_dgmm(a, d, FG_LEFT), 1, 2, 30, 40);
}

DeviceTest(windows, cdgmm_conjugates_in_its_gradient) {
    for (fg_side side = FG_RIGHT; side <= FG_LEFT; side++) {
        const fg_tensor a = fg_require_grad(f32(fg, FG_SHAPE(1, 1, 2), 1, 2));
        const fg_tensor d = fg_require_grad(f32(fg, FG_SHAPE(1, 2), 3, 4)), y = fg_cdgmm(a, d, side);
        expect_values(y, -5, 10);
        fg_backward(fg_sum(fg_slice(y, -1, 0, 1, 1)));
        expect_values(fg_grad(a), 3, -4);
        expect_values(fg_grad(d), 1, -2);
    }
}

/* ---- Impossible geometries ---- */

DeviceTest(windows, channels_that_do_not_fit_give_both_numbers) {
    const fg_tensor x = ones(fg, FG_SHAPE(2, 17, 6, 6));
    fg_conv2d(x, ones(fg, FG_SHAPE(10, 3, 1, 1)), FG_NONE, FG_WINDOW(.groups = 5));
    expect_error(fg, FG_INVALID, "conv2d", "17", "5");
    fg_conv2d(ones(fg, FG_SHAPE(2, 10, 6, 6)), ones(fg, FG_SHAPE(19, 2, 1, 1)), FG_NONE, FG_WINDOW(.groups = 5));
    expect_error(fg, FG_INVALID, "conv2d", "19", "5");
    fg_conv2d(x, ones(fg, FG_SHAPE(8, 13, 3, 3)), FG_NONE, NULL);
    expect_error(fg, FG_INVALID, "conv2d", "13", "17");
    fg_conv2d(x, ones(fg, FG_SHAPE(8, 17, 3, 3)), ones(fg, FG_SHAPE(9)), NULL);
    expect_error(fg, FG_INVALID, "bias", "8", "9");
    fg_conv2d_depthwise(x, ones(fg, FG_SHAPE(19, 1, 3, 3)), FG_NONE, NULL);
    expect_error(fg, FG_INVALID, "19", "17");
    fg_involution2d(x, ones(fg, FG_SHAPE(2, 45, 6, 6)), FG_NONE, FG_WINDOW(.kernel = 3, .padding = 1, .groups = 5));
    expect_error(fg, FG_INVALID, "involution", "17", "5");
    cr_expect_null(fg_nn_conv2d(fg, 17, 10, FG_NO_BIAS, FG_WINDOW(.kernel = 1, .groups = 5)));
    expect_error(fg, FG_INVALID, "17", "5");
    cr_expect_null(fg_nn_involution(fg, 17, 17, FG_WINDOW(.groups = 5), NULL));
    expect_error(fg, FG_INVALID, "17", "5");
    fg_affine_act(x, FG_NORM(.mean = ones(fg, FG_SHAPE(13)), .variance = ones(fg, FG_SHAPE(13))), FG_NONE);
    expect_error(fg, FG_INVALID, "13", "17");
}

DeviceTest(windows, operands_of_the_wrong_size_give_both_numbers) {
    const fg_tensor x = ones(fg, FG_SHAPE(2, 4, 11, 13));
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1);
    fg_involution2d(x, ones(fg, FG_SHAPE(2, 9, 5, 7)), FG_NONE, window);
    expect_error(fg, FG_INVALID, "involution", "5", "6");
    fg_involution2d(x, ones(fg, FG_SHAPE(2, 10, 6, 7)), FG_NONE, window);
    expect_error(fg, FG_INVALID, "involution", "10");
    fg_col2im(ones(fg, FG_SHAPE(2, 4, 3, 3, 5, 7)), 11, 13, window);
    expect_error(fg, FG_INVALID, "col2im", "5", "6");
    fg_conv2d(x, ones(fg, FG_SHAPE(4, 4, 5, 5)), FG_NONE, window);
    expect_error(fg, FG_INVALID, "conv2d", "3", "5");
    fg_dgmm(ones(fg, FG_SHAPE(11, 13)), ones(fg, FG_SHAPE(11)), FG_RIGHT);
    expect_error(fg, FG_INVALID, "dgmm", "11", "13");
    fg_matmul(ones(fg, FG_SHAPE(2, 11)), ones(fg, FG_SHAPE(13, 2)));
    expect_error(fg, FG_INVALID, "matmul", "11", "13");
    fg_add(ones(fg, FG_SHAPE(11)), ones(fg, FG_SHAPE(13)));
    expect_error(fg, FG_INVALID, "add", "11", "13");
    fg_reshape(ones(fg, FG_SHAPE(11)), FG_SHAPE(13));
    expect_error(fg, FG_INVALID, "reshape", "11", "13");
    fg_concat(2, (fg_tensor[]){ones(fg, FG_SHAPE(2, 11)), ones(fg, FG_SHAPE(2, 13))}, 0);
    expect_error(fg, FG_INVALID, "concat", "11", "13");
    fg_cross_entropy(ones(fg, FG_SHAPE(11, 2)), fg_full(fg, FG_I64, FG_SHAPE(13), 0), NULL);
    expect_error(fg, FG_INVALID, "cross_entropy", "11", "13");
    fg_sum_over(x, FG_AXES(7), false);
    expect_error(fg, FG_INVALID, "7");
}

/* C's division rounds (2 - 3) / 2 to 0, which would make one output. */
DeviceTest(windows, a_kernel_larger_than_the_image_is_an_error) {
    const fg_tensor x = ones(fg, FG_SHAPE(1, 1, 2, 2)), weight = ones(fg, FG_SHAPE(1, 1, 3, 3));
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .stride = 2);
    fg_conv2d(x, weight, FG_NONE, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_conv2d_depthwise(x, weight, FG_NONE, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_involution2d(x, ones(fg, FG_SHAPE(1, 9, 1, 1)), FG_NONE, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_im2col(x, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_col2im(ones(fg, FG_SHAPE(1, 1, 3, 3, 1, 1)), 2, 2, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_max_pool2d(x, window);
    expect_error(fg, FG_INVALID, "2", "3");
    fg_avg_pool2d(x, window);
    expect_error(fg, FG_INVALID, "2", "3");
}

DeviceTest(windows, a_field_that_cannot_be_honoured_is_named) {
    const fg_tensor x = ones(fg, FG_SHAPE(1, 2, 8, 8)), weight = ones(fg, FG_SHAPE(2, 2, 3, 3));
    fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.stride = -1));
    expect_error(fg, FG_INVALID, "stride");
    fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.padding = -1));
    expect_error(fg, FG_INVALID, "padding");
    fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.stride = 2, .stride_h = 1));
    expect_error(fg, FG_INVALID, "stride");
    fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.ceil_mode = true));
    expect_error(fg, FG_INVALID, "ceil_mode");
    fg_avg_pool2d(x, FG_WINDOW(.kernel = 2, .dilation = 2));
    expect_error(fg, FG_INVALID, "dilation");
    fg_max_pool2d(x, FG_WINDOW(.kernel = 2, .padding = 2));
    expect_error(fg, FG_INVALID, "padding");
    fg_max_pool2d(x, NULL);
    expect_error(fg, FG_INVALID, "kernel");
    fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.dilation = INT32_MAX));
    expect_error(fg, FG_INVALID, "conv2d");
    fg_conv2d(x, fg_cast(weight, FG_F64), FG_NONE, NULL);
    expect_error(fg, FG_INVALID, "fg_cast");
}

/* ---- Extreme sizes ---- */

static void expect_all(fg_tensor x, double value, const char *what) {
    const fg_tensor expected = fg_full(x.context, FG_F32, fg_shape_of(x), value);
    EXPECT_(tensors_differ(x, expected, 1e-4), what);
}

/* Convolves ones, and checks the output and both gradients of its sum. */
static void convolve_ones(fg_context *fg, fg_shape images, fg_shape filters, int groups) {
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor x = fg_require_grad(ones(fg, images)), weight = fg_require_grad(ones(fg, filters));
    const fg_tensor y = fg_conv2d(x, weight, FG_NONE, FG_WINDOW(.groups = groups));
    expect_all(y, (double)(filters.dims[1] * filters.dims[2] * filters.dims[3]), "y");
    fg_backward(fg_sum(y));
    expect_all(fg_grad(x), (double)filters.dims[0] / groups, "dx");
    expect_all(fg_grad(weight), (double)images.dims[0], "dw");
    fg_scope_end(scope);
}

DeviceTest(windows, a_batch_or_channel_count_above_65535) {
    enum { MANY = 65544 };
    convolve_ones(fg, FG_SHAPE(MANY, 8, 3, 3), FG_SHAPE(8, 1, 3, 3), 8);
    convolve_ones(fg, FG_SHAPE(MANY, 2, 3, 3), FG_SHAPE(3, 2, 3, 3), 1);
    convolve_ones(fg, FG_SHAPE(MANY, 8, 1, 1), FG_SHAPE(8, 8, 1, 1), 1);
    convolve_ones(fg, FG_SHAPE(2, MANY, 3, 3), FG_SHAPE(MANY, 1, 3, 3), MANY);
    convolve_ones(fg, FG_SHAPE(2, MANY, 1, 1), FG_SHAPE(3, MANY, 1, 1), 1);
    convolve_ones(fg, FG_SHAPE(2, 3, 1, 1), FG_SHAPE(MANY, 3, 1, 1), 1);
    const fg_shape shapes[] = {FG_SHAPE(MANY, 2, 2, 2), FG_SHAPE(2, MANY, 2, 2)};
    const fg_window_options *window = FG_WINDOW(.kernel = 2);
    for (size_t i = 0; i < COUNT(shapes); i++) {
        const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, shapes[i], 3));
        const fg_tensor kernels = ones(fg, FG_SHAPE(shapes[i].dims[0], 4 * shapes[i].dims[1], 1, 1));
        const fg_tensor involved = fg_involution2d(x, kernels, FG_NONE, window), pooled = fg_avg_pool2d(x, window);
        expect_all(involved, 12, "involution2d");
        expect_all(pooled, 3, "avg_pool2d");
        expect_all(fg_max_pool2d(x, window), 3, "max_pool2d");
        expect_all(fg_col2im(fg_im2col(x, window), 2, 2, window), 3, "col2im of im2col");
        expect_all(fg_moments(x, NULL).mean, 3, "moments");
        expect_all(fg_mean_over(fg_ncrelu(x), FG_AXES(1), false), 1.5, "ncrelu");
        fg_backward(fg_sum(fg_add(involved, pooled)));
        expect_all(fg_grad(x), 1.25, "dx");
    }
    expect_all(fg_matmul(ones(fg, FG_SHAPE(MANY, 2, 3)), ones(fg, FG_SHAPE(MANY, 3, 2))), 3, "matmul");
    expect_values(fg_cross_entropy(ones(fg, FG_SHAPE(MANY, 2)), fg_full(fg, FG_I64, FG_SHAPE(MANY), 1), NULL), log(2));
    expect_values(fg_cross_entropy(ones(fg, FG_SHAPE(1, MANY)), i64(fg, FG_SHAPE(1), MANY - 1), NULL), log(MANY));
}

DeviceTest(windows, a_batch_of_0) {
    const fg_tensor x = fg_require_grad(ones(fg, FG_SHAPE(0, 2, 4, 4)));
    const fg_tensor weight = fg_require_grad(ones(fg, FG_SHAPE(2, 1, 1, 1))),
                    bias = fg_require_grad(ones(fg, FG_SHAPE(2)));
    const fg_window_options *window = FG_WINDOW(.kernel = 2, .stride = 2);
    const fg_tensor y = fg_conv2d_depthwise(x, weight, bias, NULL);
    const fg_tensor halved[] = {
        fg_conv2d(y, ones(fg, FG_SHAPE(2, 2, 2, 2)), FG_NONE, window),
        fg_involution2d(y, ones(fg, FG_SHAPE(0, 4, 2, 2)), bias, window),
        fg_max_pool2d(fg_relu(y), window),
        fg_avg_pool2d(fg_col2im(fg_im2col(y, window), 4, 4, window), window),
        fg_adaptive_avg_pool2d(fg_affine_act(y, FG_NORM(.mean = bias, .variance = bias), y), 2, 2),
    };
    for (size_t i = 0; i < COUNT(halved); i++)
        expect_shape(halved[i], FG_SHAPE(0, 2, 2, 2));
    const fg_tensor features = fg_mean_over(fg_ncrelu(fg_concat(COUNT(halved), halved, 1)), FG_AXES(2, 3), false);
    const fg_tensor total = fg_sum(fg_linear(features, ones(fg, FG_SHAPE(2, 20)), bias));
    expect_values(total, 0);
    fg_backward(total);
    expect_shape(fg_grad(x), FG_SHAPE(0, 2, 4, 4));
    expect_values(fg_grad(weight), 0, 0);
    expect_values(fg_grad(bias), 0, 0);
    expect_values(fg_matmul(ones(fg, FG_SHAPE(1, 0)), ones(fg, FG_SHAPE(0, 2))), 0, 0);
}
