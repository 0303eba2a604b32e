/* Numbers: mistakes that other libraries have made, with the right values. */
#include "cases.h"
#include "support.h"

DeviceSuite(numbers);

static const fg_dtype real_types[] = {FG_F64, FG_F32, FG_BF16, FG_F16};

static fg_tensor normalised(fg_tensor x) {
    return fg_batch_norm(x, FG_NONE, FG_NONE, FG_NONE, FG_NONE, true, NULL);
}

/* A 1x1 weight, or the centre of a 3x3 one, that hands each channel on as it is. */
static fg_tensor identity(fg_context *fg, int64_t channels, int64_t depth, int64_t kernel) {
    const fg_tensor one = fg_full(fg, FG_F32, FG_SHAPE(channels), 1), zero = fg_full(fg, FG_F32, FG_SHAPE(channels), 0);
    if (depth > 1)
        return fg_dirac_weight(fg_full(fg, FG_F32, FG_SHAPE(channels, depth, kernel, kernel), 1), one, zero, 1);
    const fg_tensor centre = fg_reshape(one, FG_SHAPE(channels, 1, 1, 1));
    return fg_pad(fg_pad(centre, 2, kernel / 2, kernel / 2, 0), 3, kernel / 2, kernel / 2, 0);
}

DeviceTest(numbers, a_large_mean_does_not_cancel_the_variance) {
    const fg_tensor x = f32(fg, FG_SHAPE(4, 1, 1, 1), 10000, 10001, 10002, 10003);
    const fg_tensor expected = f32(fg, FG_SHAPE(4, 1, 1, 1), -1.3416, -0.4472, 0.4472, 1.3416);
    expect_close_within(normalised(x), expected, 0.001 / 1.3416);

    /* The same through each kind of fused kernel, as the writer and as the reader. */
    static const struct {
        int channels, groups, kernel, side;
    } kinds[] = {{1, 1, 1, 1}, {32, 1, 1, 9}, {32, 32, 3, 9}, {32, 32, 5, 9}, {32, 1, 3, 9}, {3, 1, 3, 9}};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        const fg_shape shape = FG_SHAPE(4, kinds[i].channels, kinds[i].side, kinds[i].side);
        const fg_tensor weight = identity(fg, kinds[i].channels, kinds[i].channels / kinds[i].groups, kinds[i].kernel);
        const fg_window_options *window = FG_WINDOW(.padding = kinds[i].kernel / 2, .groups = kinds[i].groups);
        /* Winograd's sums round 10000 by more than 0.001, so there the large mean comes from the bias. */
        const bool by_bias = kinds[i].groups == 1 && kinds[i].kernel == 3;
        const fg_tensor bias = by_bias ? fg_full(fg, FG_F32, FG_SHAPE(kinds[i].channels), 10000) : FG_NONE;
        const fg_tensor images = fg_broadcast_to(by_bias ? fg_add_scalar(x, -10000) : x, shape);
        const fg_measured m = fg_conv2d_fused(images, weight, bias, window, FG_FUSION(.measure = true));
        const fg_norm_options *norm = FG_NORM(.mean = m.mean, .variance = m.variance);
        const fg_tensor read = fg_conv2d_fused(m.z, weight, FG_NONE, window, FG_FUSION(.input_norm = norm)).z;
        const char *difference = tensors_differ(read, fg_broadcast_to(expected, shape), 0.001 / 1.3416);
        cr_expect(!difference, "kind %zu: %s", i, difference);
        expect_close_within(normalised(m.z), fg_broadcast_to(expected, shape), 0.001 / 1.3416);
    }
}

/* These values are exact in both types, but the sum of their squares is not in f32. */
DeviceTest(numbers, a_large_mean_does_not_cancel_a_dense_windows_variance_in_16_bits) {
    const fg_tensor x =
        fg_broadcast_to(f32(fg, FG_SHAPE(4, 1, 1, 1), 1000, 1004, 1008, 1012), FG_SHAPE(4, 8, 129, 129));
    for (fg_dtype dtype = FG_BF16; dtype <= FG_F16; dtype++) {
        const fg_measured m = fg_conv2d_fused(fg_cast(x, dtype), fg_cast(identity(fg, 8, 8, 3), dtype), FG_NONE,
                                              FG_WINDOW(.padding = 1), FG_FUSION(.measure = true));
        expect_close_within(m.mean, fg_full(fg, FG_F32, FG_SHAPE(8), 1006), 1e-6);
        expect_close_within(m.variance, fg_full(fg, FG_F32, FG_SHAPE(8), 20), 1e-4);
    }
}

/* The case table keeps away from these values. The norm changes nothing. */
DeviceTest(numbers, a_fused_activation_is_the_plain_one_at_kinks_far_out_and_at_nan) {
    static const double values[] = {-200, -3, 0, 3, 6, 200, NAN};
    for (size_t i = 0; i < case_activation_count() * COUNT(values); i++) {
        const case_op *op = case_activation_at(i / COUNT(values));
        const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 1), values[i % COUNT(values)]));
        const fg_norm_options *norm = FG_NORM(.mean = f32(fg, FG_SHAPE(1), 0), .variance = f32(fg, FG_SHAPE(1), 0.75),
                                              .epsilon = 0.25, .activation = op->activation, .negative_slope = 0.5);
        const fg_tensor one = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 1), 1));
        const fg_tensor y[] = {op->unary ? op->unary(x) : op->with_number(x, 0.5), fg_affine_act(x, norm, FG_NONE),
                               fg_conv2d_fused(x, one, FG_NONE, NULL, FG_FUSION(.input_norm = norm)).z};
        fg_tensor gradients[COUNT(y)][2];
        for (size_t k = 0; k < COUNT(y); k++) {
            fg_gradients(fg_mul(y[k], one), 2, (fg_tensor[]){x, one}, gradients[k], NULL);
            if (k > 0) {
                expect_close(y[k], y[0]);
                expect_close(gradients[k][0], gradients[0][0]);
            }
        }
    }
}

DeviceTest(numbers, a_dense_windows_activation_is_the_plain_one_there_in_16_bits) {
    static const double values[] = {-200, -3, 0, 3, 6, 200, NAN};
    const fg_tensor zeros = fg_full(fg, FG_F32, FG_SHAPE(8), 0), weight = identity(fg, 8, 8, 3);
    for (size_t i = 0; i < 2 * case_activation_count() * COUNT(values); i++) {
        const case_op *op = case_activation_at(i / 2 / COUNT(values));
        const fg_dtype dtype = i % 2 ? FG_F16 : FG_BF16;
        const fg_tensor x = fg_require_grad(fg_full(fg, dtype, FG_SHAPE(1, 8, 1, 1), values[i / 2 % COUNT(values)]));
        const fg_norm_options *norm = FG_NORM(.mean = zeros, .variance = fg_add_scalar(zeros, 0.75), .epsilon = 0.25,
                                              .activation = op->activation, .negative_slope = 0.5);
        const fg_tensor y[] = {
            fg_affine_act(x, norm, FG_NONE),
            fg_conv2d_fused(x, fg_cast(weight, dtype), FG_NONE, FG_WINDOW(.padding = 1), FG_FUSION(.input_norm = norm))
                .z};
        fg_tensor gradients[COUNT(y)];
        for (size_t k = 0; k < COUNT(y); k++)
            fg_gradients(fg_sum(y[k]), 1, &x, &gradients[k], NULL);
        expect_close(y[1], y[0]);
        expect_close(gradients[1], gradients[0]);
    }
}

DeviceTest(numbers, epsilon_is_under_the_root) {
    expect_values(normalised(f32(fg, FG_SHAPE(2, 1), 0, 0.002)), -0.301511, 0.301511);
}

DeviceTest(numbers, the_running_variance_is_unbiased) {
    for (int fused = 0; fused < 2; fused++) {
        fg_set_fusion(fg, fused);
        fg_module *net = fg_nn_sequential(fg);
        fg_nn_append(net, "conv", fg_nn_conv2d(fg, 1, 1, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
        fg_nn_append(net, "bn", fg_nn_batch_norm(fg, 1, NULL));
        fg_assign(fg_module_tensor(net, "conv.weight"), identity(fg, 1, 1, 1));
        fg_forward(net, f32(fg, FG_SHAPE(4, 1, 1, 1), 1, 2, 3, 4));
        expect_values(fg_module_tensor(net, "bn.running_mean"), 0.25);
        expect_values(fg_module_tensor(net, "bn.running_var"), 1.066667);
        expect_values(fg_module_tensor(net, "bn.num_batches_tracked"), 1);
    }
}

DeviceTest(numbers, running_statistics_skip_moments_that_are_not_finite) {
    const fg_tensor mean = f32(fg, FG_SHAPE(3), 0, 0, 0), variance = f32(fg, FG_SHAPE(3), 1, 1, 1);
    fg_moments(f32(fg, FG_SHAPE(2, 3), NAN, 1, INFINITY, 1, 3, 1), FG_RUNNING(.mean = mean, .variance = variance));
    expect_values(mean, 0, 0.2, 0);
    expect_values(variance, 1, 1.1, 1);
}

DeviceTest(numbers, batch_norm_cannot_train_on_one_value_a_channel) {
    const fg_tensor x = f32(fg, FG_SHAPE(1, 2, 1, 1), 1, 2);
    normalised(x);
    expect_error(fg, FG_INVALID, "channel");
    for (int fused = 0; fused < 2; fused++) {
        fg_set_fusion(fg, fused);
        fg_module *net = fg_nn_sequential(fg);
        fg_nn_append(net, "conv", fg_nn_conv2d(fg, 2, 2, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
        fg_nn_append(net, "bn", fg_nn_batch_norm(fg, 2, NULL));
        fg_forward(net, x);
        expect_error(fg, FG_INVALID, "channel");
        expect_values(fg_module_tensor(net, "bn.running_var"), 1, 1);
        fg_set_training(net, false);
        expect_shape(fg_forward(net, x), FG_SHAPE(1, 2, 1, 1));
    }
}

DeviceTest(numbers, losses_of_large_logits) {
    for (size_t i = 0; i < COUNT(real_types); i++) {
        const fg_tensor logits = fg_require_grad(tensor_of(fg, real_types[i], FG_SHAPE(1, 2), VALUES(1000, 0)));
        const fg_tensor loss = fg_cross_entropy(logits, i64(fg, FG_SHAPE(1), 1), NULL);
        expect_values(loss, 1000);
        fg_backward(loss);
        expect_values(fg_grad(logits), 1, -1);
        expect_values(fg_log_softmax(logits, 1), 0, -1000);
        expect_values(fg_softmax(logits, 1), 1, 0);
    }
    const fg_tensor targets = f32(fg, FG_SHAPE(2), 0, 1);
    expect_values(fg_binary_cross_entropy_with_logits(f32(fg, FG_SHAPE(2), 1000, -1000), targets), 1000);
    expect_values(fg_binary_cross_entropy(f32(fg, FG_SHAPE(2), 1, 0), targets), 100);
}

DeviceTest(numbers, a_masked_logit_leaves_the_loss_finite) {
    const fg_tensor logits = fg_require_grad(f32(fg, FG_SHAPE(1, 3), 0, -INFINITY, 0));
    const fg_tensor loss = fg_cross_entropy(logits, i64(fg, FG_SHAPE(1), 0), NULL);
    expect_values(loss, log(2));
    fg_backward(loss);
    expect_values(fg_grad(logits), -0.5, 0, 0.5);
}

DeviceTest(numbers, a_label_out_of_range_is_named) {
    const fg_tensor logits = fg_full(fg, FG_F32, FG_SHAPE(2, 17), 0);
    fg_cross_entropy(logits, i64(fg, FG_SHAPE(2), 0, 17), NULL);
    expect_error(fg, FG_INVALID, "label", "17");
    fg_cross_entropy(logits, i64(fg, FG_SHAPE(2), -99, 0), NULL);
    expect_error(fg, FG_INVALID, "label", "-99");
    fg_cross_entropy(logits, i64(fg, FG_SHAPE(2), 0, 4294967297), NULL);
    expect_error(fg, FG_INVALID, "label", "4294967297");
    expect_values(fg_cross_entropy(logits, i64(fg, FG_SHAPE(2), -100, 16), NULL), log(17));
    expect_values(fg_cross_entropy(logits, i64(fg, FG_SHAPE(2), -100, -100), NULL), NAN);
}

/* One channel takes a kernel's scalar tail, and 64 take its vectors. */
DeviceTest(numbers, nan_goes_through_rectifiers_and_max_pool) {
    for (size_t i = 0; i < 2 * COUNT(real_types); i++) {
        const fg_dtype dtype = real_types[i / 2], wide = dtype == FG_F64 ? FG_F64 : FG_F32;
        const int64_t channels = i % 2 ? 64 : 1;
        const fg_shape shape = FG_SHAPE(1, channels, 1, 3);
        const fg_tensor x = fg_broadcast_to(tensor_of(fg, dtype, FG_SHAPE(3), VALUES(-1, NAN, 7)), shape);
        const fg_tensor rectified = fg_broadcast_to(f32(fg, FG_SHAPE(3), 0, NAN, 7), shape);
        const fg_tensor clipped = fg_broadcast_to(f32(fg, FG_SHAPE(3), 0, NAN, 6), shape);
        const fg_tensor negative = fg_broadcast_to(f32(fg, FG_SHAPE(3), -1, NAN, 0), shape);
        expect_same(fg_relu(x), rectified);
        expect_same(fg_relu6(x), clipped);
        expect_same(fg_ncrelu(x), fg_concat(2, (fg_tensor[]){rectified, negative}, 1));
        expect_same(fg_max_pool2d(x, FG_WINDOW(.kernel_h = 1, .kernel_w = 2, .stride = 1)),
                    fg_full(fg, FG_F32, FG_SHAPE(1, channels, 1, 2), NAN));
        expect_values(fg_max_over(x, FG_AXES(0, 1, 2, 3), false), NAN);

        for (fg_activation activation = FG_RELU; activation <= FG_RELU6; activation++) {
            const fg_norm_options *norm = FG_NORM(.mean = fg_full(fg, wide, FG_SHAPE(channels), 0),
                                                  .variance = fg_full(fg, wide, FG_SHAPE(channels), 0.5),
                                                  .epsilon = 0.5, .activation = activation);
            const fg_tensor expected = activation == FG_RELU ? rectified : clipped;
            const fg_tensor mean_of_channels = fg_full(fg, dtype, FG_SHAPE(channels, channels, 1, 1), 1.0 / channels);
            expect_close(fg_affine_act(x, norm, FG_NONE), expected);
            expect_close(fg_conv2d_fused(x, mean_of_channels, FG_NONE, NULL, FG_FUSION(.input_norm = norm)).z,
                         expected);
            const fg_tensor box = fg_full(fg, dtype, FG_SHAPE(channels, 1, 3, 3), 1);
            const fg_window_options *window = FG_WINDOW(.padding = 1, .groups = channels);
            expect_same(fg_conv2d_fused(x, box, FG_NONE, window, FG_FUSION(.input_norm = norm)).z,
                        fg_full(fg, FG_F32, shape, NAN));
        }
    }
}

DeviceTest(numbers, the_first_of_equal_maxima_takes_the_gradient) {
    const double values[] = {-INFINITY, 5};
    for (size_t i = 0; i < 2 * COUNT(values); i++) {
        const fg_shape shape = FG_SHAPE(1, i % 2 ? 64 : 1, 2, 2), pooled = FG_SHAPE(1, shape.dims[1], 1, 1);
        const fg_window_options *windows[] = {FG_WINDOW(.kernel = 2),
                                              FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1)};
        for (size_t w = 0; w < COUNT(windows); w++) {
            const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, shape, values[i / 2])),
                            y = fg_max_pool2d(x, windows[w]);
            expect_same(y, fg_full(fg, FG_F32, pooled, values[i / 2]));
            fg_backward_with(y, FG_GRADIENT(.seed = fg_full(fg, FG_F32, pooled, 1)));
            expect_same(fg_grad(x), fg_broadcast_to(f32(fg, FG_SHAPE(2, 2), 1, 0, 0, 0), shape));
        }
    }
}

DeviceTest(numbers, gradients_at_kinks_are_pytorchs) {
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(1, 2), 0, 6));
    fg_tensor dx;
    fg_gradients(fg_sum(fg_relu(x)), 1, &x, &dx, NULL);
    expect_values(dx, 0, 1);
    fg_gradients(fg_sum(fg_relu6(x)), 1, &x, &dx, NULL);
    expect_values(dx, 0, 0);
    fg_gradients(fg_sum(fg_abs(x)), 1, &x, &dx, NULL);
    expect_values(dx, 0, 1);
    fg_gradients(fg_sum(fg_clamp(x, 0, 6)), 1, &x, &dx, NULL);
    expect_values(dx, 1, 1);
    fg_gradients(fg_ncrelu(x), 1, &x, &dx, FG_GRADIENT(.seed = f32(fg, FG_SHAPE(1, 4), 1, 2, 10, 20)));
    expect_values(dx, 1, 2);
}

static void expect_finite_gradient(const char *path, fg_tensor x, fg_tensor_role role, void *count) {
    if (role != FG_PARAMETER)
        return;
    cr_expect(isfinite(fg_item(fg_sum(fg_abs(fg_grad(x))))), "the gradient of %s is not finite", path);
    ++*(int *)count;
}

DeviceTest(numbers, a_dirac_convolution_whose_weight_is_zero_stays_finite) {
    fg_module *dirac = fg_nn_dirac(fg, 2, 2, FG_WINDOW(.kernel = 3, .padding = 1), FG_DIRAC(.ncrelu = true));
    const fg_tensor weight = fg_module_tensor(dirac, "weight");
    fg_assign(weight, fg_full(fg, FG_F32, fg_shape_of(weight), 0));
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(2, 2, 3, 3))), y = fg_forward(dirac, x);
    expect_close(y, x);
    fg_backward(fg_sum(y));
    expect_close(fg_grad(x), fg_full(fg, FG_F32, fg_shape_of(x), 1));
    int parameters = 0;
    fg_module_visit(dirac, expect_finite_gradient, &parameters);
    cr_expect_eq(parameters, 3);
}

/* In its own type a running sum of ones would stop at 256 (bf16) or 2048 (f16). */
DeviceTest(numbers, sums_of_16_bit_numbers_run_in_f32) {
    for (fg_dtype dtype = FG_BF16; dtype <= FG_F16; dtype++) {
        const fg_tensor x = fg_full(fg, dtype, FG_SHAPE(1, 8192, 1, 1), 1), row = fg_reshape(x, FG_SHAPE(8192));
        expect_values(fg_sum(x), 8192);
        expect_values(fg_matmul(row, row), 8192);
        expect_values(fg_conv2d(x, x, FG_NONE, NULL), 8192);
        expect_values(fg_mean(fg_scale(x, 1024)), 1024);
    }
}

DeviceTest(numbers, crossed_bounds_and_missing_features_are_as_in_pytorch) {
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(5), -3, 1, 1.5, 2, NAN)), clamped = fg_clamp(x, 2, 1);
    fg_tensor gradients[2];
    fg_gradients(fg_sum(clamped), 1, &x, gradients, NULL);
    expect_values(clamped, 1, 1, 1, 1, NAN);
    expect_values(gradients[0], 0, 0, 0, 0, 0);
    fg_clamp(x, NAN, 1);
    expect_error(fg, FG_INVALID, "clamp", "NaN");

    const fg_tensor in[] = {fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(2, 0), 0)),
                            fg_require_grad(f32(fg, FG_SHAPE(2), 5, 7))};
    const fg_tensor featureless = fg_full(fg, FG_F32, FG_SHAPE(3, 0), 0), y = fg_linear(featureless, in[0], in[1]);
    fg_gradients(fg_sum(y), 2, in, gradients, NULL);
    expect_values(y, 5, 7, 5, 7, 5, 7);
    expect_shape(gradients[0], FG_SHAPE(2, 0));
    expect_values(gradients[1], 3, 3);
    expect_values(fg_linear(featureless, in[0], FG_NONE), 0, 0, 0, 0, 0, 0);
    expect_shape(fg_linear(y, fg_full(fg, FG_F32, FG_SHAPE(0, 2), 0), FG_NONE), FG_SHAPE(3, 0));
}
