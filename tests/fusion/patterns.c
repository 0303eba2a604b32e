/* Which chains of ops fuse, however they are written. */
#include "by_hand.h"
#include "tape.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

DeviceSuite(patterns);

/* ---- MobileNet, three ways ---- */

typedef struct {
    fg_module *net;
    fg_optimizer *sgd;
    char *tape; /* of the first step */
} training;

static fg_tensor train_step(const fg_tensor in[], void *user) {
    training *run = user;
    const fg_tensor loss = fg_cross_entropy(fg_forward(run->net, in[0]), in[1], NULL);
    if (!run->tape)
        run->tape = strdup(whole_tape(loss.context));
    fg_backward(loss);
    fg_optimizer_step(run->sgd);
    return loss;
}

static void sum_of_one_rank(void *values, int64_t count, fg_dtype dtype, bool on_gpu, void *user) {
    (void)values, (void)count, (void)dtype, (void)on_gpu, (void)user;
}

static void nothing_to_wait_for(void *user) {
    (void)user;
}

static void expect_one_training(const fg_context *beside, fg_precision precision, bool sync_batch_norm) {
    training runs[CASE_STYLES] = {0};
    double losses[CASE_STYLES];
    size_t peaks[CASE_STYLES];
    for (case_style style = CASE_BUILT_IN; style < CASE_STYLES; style++) {
        fg_context *fg = open_beside(beside, FG_CONTEXT(.precision = precision));
        if (sync_batch_norm)
            fg_set_transport(fg, FG_TRANSPORT(.rank_count = 1, .replayable = true, .begin_sum = sum_of_one_rank,
                                              .finish_sums = nothing_to_wait_for));
        fg_set_sync_batch_norm(fg, sync_batch_norm);
        training *run = &runs[style];
        run->net = case_mobilenet(fg, style, true, 1, 3);
        run->sgd = fg_sgd(fg, 1e-4, NULL);
        fg_optimizer_add_module(run->sgd, run->net, NULL);
        fg_step *step = fg_step_new(fg, train_step, run);
        const fg_tensor batch[] = {fg_randn(fg, FG_F32, FG_SHAPE(3, 1, 17, 17)), i64(fg, FG_SHAPE(3), 0, 1, 2)};
        for (int i = 0; i < (fg_is_cuda(fg) ? 4 : 2); i++)
            losses[style] = fg_item(fg_step_run(step, 2, batch));
        peaks[style] = fg_memory(fg, FG_BYTES_PEAK);
        close_context(fg);
    }
    const char *tape = runs[CASE_BUILT_IN].tape;
    cr_expect(strstr(tape, "conv2d_depthwise*") && !strstr(tape, "relu6") && !strstr(tape, "moments <"));
    cr_expect_eq(strstr(tape, "moments_over_ranks") != NULL, sync_batch_norm);
    for (case_style style = CASE_CALLBACKS; style < CASE_STYLES; style++) {
        cr_expect_str_eq(runs[style].tape, tape);
        cr_expect_eq(losses[style], losses[CASE_BUILT_IN]);
        cr_expect_eq(peaks[style], peaks[CASE_BUILT_IN]);
    }
    for (case_style style = CASE_BUILT_IN; style < CASE_STYLES; style++)
        free(runs[style].tape);
}

DeviceTest(patterns, a_mobilenet_written_by_hand_trains_with_the_built_in_one_s_tape_and_bits) {
    expect_one_training(fg, FG_SINGLE, false);
    expect_one_training(fg, FG_MIXED_BF16, false);
    expect_one_training(fg, FG_SINGLE, true);
}

/* The other rank has two values a channel, with mean 4 and variance 1. */
static void add_the_other_rank(void *values, int64_t count, fg_dtype dtype, bool on_gpu, void *user) {
    (void)dtype, (void)on_gpu, (void)user;
    cr_assert_eq(count, 6);
    memcpy((float *)values + 3, (const float[]){4, 1, 2}, 3 * sizeof(float));
}

static fg_tensor plain_norm(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    return fg_batch_norm(x, FG_NONE, FG_NONE, FG_NONE, FG_NONE, true, FG_BATCH_NORM(.epsilon = FG_ZERO));
}

Test(patterns, a_module_s_plain_batch_norm_is_synchronised_too) {
    fg_context *fg = open_device("cpu");
    fg_set_transport(
        fg, FG_TRANSPORT(.rank_count = 2, .begin_sum = add_the_other_rank, .finish_sums = nothing_to_wait_for));
    fg_set_sync_batch_norm(fg, true);
    expect_values(run_as_layer(plain_norm, f32(fg, FG_SHAPE(1, 1), 1), NULL), -2 / sqrt(8.0 / 3)); /* of 1, 3 and 5 */
    expect_values(plain_norm(NULL, f32(fg, FG_SHAPE(2, 1), 1, 2), NULL), -1, 1);
    close_context(fg);
}

/* ---- Each activation, in each place ---- */

static fg_tensor leaky_relu(fg_tensor x) {
    return fg_leaky_relu(x, -0.25); /* with this slope, the result does not tell the input's sign */
}

static fg_tensor (*const activations[])(fg_tensor x) = {fg_relu, fg_relu6, leaky_relu, fg_silu, fg_hard_swish, fg_gelu};

static fg_tensor plus_input(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    return fg_add(x, fg_forward(fg_module_child(self, 0), x));
}

static fg_tensor excite_by_hand(fg_tensor x) {
    return fg_mul(fg_sigmoid(fg_mean_over(x, FG_AXES(2, 3), true)), x);
}

static fg_module *layers_of(fg_context *fg, const char *letters, fg_tensor (*activation)(fg_tensor x));

static fg_module *layer_of(fg_context *fg, char letter, fg_tensor (*activation)(fg_tensor x)) {
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .padding = 1);
    switch (letter) {
    case 'c': return fg_nn_conv2d(fg, 4, 4, FG_NO_BIAS, window);
    case 'b': return fg_nn_conv2d(fg, 4, 4, FG_WITH_BIAS, window);
    case '1': return fg_nn_conv2d(fg, 4, 4, FG_NO_BIAS, FG_WINDOW(.kernel = 1));
    case 'd': return fg_nn_depthwise(fg, 4, FG_NO_BIAS, window);
    case 'l': return fg_nn_linear(fg, 3, 3, FG_WITH_BIAS);
    case 'n': return fg_nn_batch_norm(fg, 4, NULL);
    case 'a': return fg_nn_function(fg, "activation", activation);
    case 'p': return fg_nn_avg_pool(fg, FG_WINDOW(.kernel = 1));
    case 'w': return fg_nn_avg_pool(fg, FG_WINDOW(.kernel_h = 5, .kernel_w = 3));
    case 'm': return fg_nn_max_pool(fg, FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1));
    case 'g': return fg_nn_adaptive_avg_pool(fg, 1, 1);
    case 'e': return fg_nn_function(fg, "excite", excite_by_hand);
    case 's': return fg_nn_layer_scale(fg, 4, 0.5);
    case 'D': return fg_nn_dirac(fg, 4, 4, window, FG_DIRAC(.ncrelu = true, .batch_norm = true));
    case 'I': return fg_nn_dirac(fg, 4, 4, FG_WINDOW(.kernel = 1), FG_DIRAC(.ncrelu = true));
    case 'x': return fg_nn_drop_path(fg, 0.25);
    case 'R': return fg_nn_residual(fg, layers_of(fg, "cnx", NULL), layers_of(fg, "1n", NULL), FG_IDENTITY);
    case 'T': return fg_nn_residual(fg, layers_of(fg, "cn", NULL), layers_of(fg, "1n", NULL), FG_IDENTITY);
    case 'U': return fg_nn_residual(fg, layers_of(fg, "1cn", NULL), NULL, FG_IDENTITY);
    case 'S': return fg_nn_residual(fg, layers_of(fg, "cs", NULL), NULL, FG_IDENTITY);
    case 'N': return fg_nn_residual(fg, layers_of(fg, "bsx", NULL), NULL, FG_IDENTITY);
    default: break;
    }
    fg_module *sum = fg_nn_module(fg, FG_MODULE(.forward = plus_input));
    fg_nn_append(sum, NULL, fg_nn_batch_norm(fg, 4, NULL));
    return sum;
}

static fg_module *layers_of(fg_context *fg, const char *letters, fg_tensor (*activation)(fg_tensor x)) {
    fg_set_random_state(fg, (fg_random_state){7, 0});
    fg_module *net = fg_nn_sequential(fg);
    for (; *letters; letters++)
        fg_nn_append(net, NULL, layer_of(fg, *letters, activation));
    return net;
}

static void append_gradient(const char *path, fg_tensor x, fg_tensor_role role, void *user) {
    (void)path;
    fg_tensor *all = user;
    if (role == FG_PARAMETER)
        *all = fg_concat(2, (fg_tensor[]){*all, fg_reshape(fg_grad(x), FG_SHAPE(-1))}, 0);
}

/* The output, and every gradient */
static fg_tensor results_of(fg_module *net, const char *expected_ops) {
    fg_context *fg = fg_module_context(net);
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor values = fg_scale(fg_randn(fg, FG_F64, FG_SHAPE(2, 5, 3, 4)), 3);
    const fg_tensor x = fg_require_grad(fg_permute(values, FG_AXES(0, 3, 1, 2))), y = fg_forward(net, x);
    if (expected_ops)
        cr_expect_str_eq(ops_on_tape(fg), expected_ops);
    fg_backward_with(y, FG_GRADIENT(.seed = fg_randn(fg, FG_F64, fg_shape_of(y))));
    fg_tensor all = fg_concat(2, (fg_tensor[]){fg_reshape(y, FG_SHAPE(-1)), fg_reshape(fg_grad(x), FG_SHAPE(-1))}, 0);
    fg_module_visit(net, append_gradient, &all);
    return fg_scope_return(scope, fg_detach(all));
}

DeviceTest(patterns, every_activation_fuses_after_a_norm_or_a_bias) {
    static const char *const rows[][2] = {
        {"cnac", "conv2d* conv2d* "},
        {"dnad", "conv2d_depthwise* conv2d_depthwise* "},
        {"cnap", "conv2d* affine_act* avg_pool2d "},
        {"+a", "moments affine_act* "},
        {"bac", "conv2d conv2d* "},
        {"bap", "conv2d affine_act* avg_pool2d "},
        {"babna", "conv2d conv2d* affine_act* "},
        {"lal", "reshape reshape linear reshape reshape reshape linear* reshape "},
        {"la", "reshape reshape linear reshape affine_act* reshape "},
        {"dnae1", "conv2d_depthwise* norm_mean* sigmoid conv2d_1x1* "},
        {"dnaec", "conv2d_depthwise* norm_mean* sigmoid affine_act* conv2d "},
        {"bae1", "conv2d norm_mean* sigmoid conv2d_1x1* "},
        {"cnag", "conv2d* norm_mean* "},
        {"cnaw", "conv2d* norm_mean* "},
        {"cnam", "conv2d* max_pool2d* "},
        {"bam", "conv2d max_pool2d* "},
        {"cmnac", "conv2d max_pool2d* conv2d* "},
        {"cnamna", "conv2d* max_pool2d* affine_act* "},
        {"Tac", "conv2d_1x1* conv2d* affine_act* conv2d "},
        {"Uac", "conv2d_1x1 conv2d* affine_act* conv2d "},
        {"Ra", "conv2d_1x1* conv2d* affine_act* "},
        {"Sa", "reshape conv2d affine_act* "},
        {"Na", "reshape conv2d mul affine_act* "},
        {"cnDDac", "conv2d* dirac_weight* conv2d* dirac_weight* conv2d* conv2d* "},
        {"cnaDpD", "conv2d* affine_act* dirac_weight* conv2d* affine_act avg_pool2d dirac_weight* conv2d* affine_act "},
        {"bDI", "conv2d dirac_weight* conv2d* dirac_weight* affine_act* conv2d_1x1 "},
    };
    fg_context *wide = open_beside(fg, FG_CONTEXT(.precision = FG_DOUBLE));
    for (size_t row = 0; row < COUNT(rows); row++)
        for (size_t i = 0; i < COUNT(activations); i++) {
            fg_set_fusion(wide, false);
            const fg_tensor unfused = results_of(layers_of(wide, rows[row][0], activations[i]), NULL);
            fg_set_fusion(wide, true);
            fg_module *net = layers_of(wide, rows[row][0], activations[i]);
            const char *difference = tensors_differ(results_of(net, rows[row][1]), unfused, -1);
            cr_expect_null(difference, "%s, activation %zu: %s", rows[row][0], i, difference ? difference : "");
        }
    close_context(wide);
}

DeviceTest(patterns, a_residual_layer_takes_any_activation) {
    const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(2, 3, 2, 2));
    const fg_tensor sum = fg_add(fg_batch_norm(x, FG_NONE, FG_NONE, FG_NONE, FG_NONE, true, NULL), x);
    expect_close(fg_forward(fg_nn_residual(fg, fg_nn_batch_norm(fg, 3, NULL), NULL, FG_SILU), x), fg_silu(sum));
    expect_close(fg_forward(fg_nn_residual(fg, fg_nn_batch_norm(fg, 3, NULL), NULL, FG_LEAKY_RELU), x),
                 fg_leaky_relu(sum, 0.01));
    cr_expect_null(fg_nn_residual(fg, fg_nn_relu(fg), NULL, FG_NCRELU));
    expect_error(fg, FG_INVALID, "residual", "FG_NCRELU");
}

DeviceTest(patterns, an_f32_shortcut_makes_a_16_bit_branch_f32_fused_or_not) {
    fg_context *mixed = open_beside(fg, FG_CONTEXT(.precision = FG_MIXED_BF16));
    fg_module *block = fg_nn_residual(mixed, layers_of(mixed, "cn", NULL), NULL, FG_RELU);
    const fg_tensor x = fg_randn(mixed, FG_F32, FG_SHAPE(2, 4, 3, 3));
    for (int fused = 0; fused <= 1; fused++) {
        fg_set_fusion(mixed, fused);
        cr_expect_eq(fg_dtype_of(fg_forward(block, x)), FG_F32);
        cr_expect_eq(fg_dtype_of(fg_forward(block, fg_cast(x, FG_BF16))), FG_BF16);
    }
    close_context(mixed);
}

static fg_tensor two_readers(fg_module *self, fg_tensor x, void *activation) {
    (void)self;
    const fg_tensor weight = fg_require_grad(fg_randn(x.context, FG_F32, FG_SHAPE(2, 2, 1, 1)));
    x = activations[*(const int *)activation](fg_conv2d(x, weight, fg_randn(x.context, FG_F32, FG_SHAPE(2)), NULL));
    const fg_tensor first = fg_sum(fg_conv2d(x, weight, FG_NONE, NULL));
    return fg_add(first, fg_sum(fg_conv2d(x, weight, FG_NONE, NULL)));
}

DeviceTest(patterns, a_second_reader_applies_a_clamp_again_but_not_a_smooth_activation) {
    const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(1, 2, 1, 1)), y = run_as_layer(two_readers, x, &(int){0});
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1 conv2d_1x1* sum conv2d_1x1* sum add ");
    fg_release(y);
    run_as_layer(two_readers, x, &(int){3});
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1 conv2d_1x1* sum affine_act* conv2d_1x1 sum add ");
}

/* ---- A max pool through a norm ---- */

typedef struct {
    fg_tensor weight, bias;
    size_t activation;
    int kernel;
} pooling;

static fg_tensor normed_pool(fg_module *self, fg_tensor x, void *user) {
    (void)self;
    const pooling *p = user;
    const fg_tensor mean = fg_full(x.context, FG_F32, FG_SHAPE(8), 1);
    x = fg_affine_act(
        x, FG_NORM(.mean = mean, .variance = mean, .weight = p->weight, .bias = p->bias, .epsilon = FG_ZERO), FG_NONE);
    return fg_max_pool2d(activations[p->activation](x), FG_WINDOW(.kernel = p->kernel, .stride = 2, .padding = 1));
}

/* Whole numbers, which tie often and leave nothing to round. The first image has NaN in the last two channels. */
DeviceTest(patterns, ties_and_nan_choose_as_in_the_separate_ops_under_weights_of_either_sign_or_zero) {
    static const fg_dtype types[] = {FG_F32, FG_BF16, FG_F16};
    const fg_shape shape = FG_SHAPE(2, 8, 5, 6);
    float values[2][8][30];
    for (int i = 0; i < 480; i++)
        values[i / 240][i / 30 % 8][i % 30] = i >= 180 && i < 240 && i % 7 < 2 ? NAN : (float)(i * i % 11 % 5 - 1);
    pooling p = {fg_require_grad(f32(fg, FG_SHAPE(8), 1, -2, 0, 0, 4, -0.125, 1, 0)),
                 fg_require_grad(f32(fg, FG_SHAPE(8), 0, 1, 1, -1, 2, 1, 0, 1)), 0, 0};
    for (size_t i = 0; i < 6 * COUNT(types); i++) {
        const fg_tensor x =
            fg_require_grad(fg_cast(fg_from_data(fg, FG_F32, shape, values, sizeof values), types[i / 6]));
        p.activation = i % 3, p.kernel = 2 + (int)(i / 3 % 2);
        fg_tensor results[2][4];
        for (int fused = 0; fused <= 1; fused++) {
            results[fused][0] = fused ? run_as_layer(normed_pool, x, &p) : normed_pool(NULL, x, &p);
            fg_gradients(fg_sum(results[fused][0]), 3, (fg_tensor[]){x, p.weight, p.bias}, &results[fused][1], NULL);
        }
        for (int k = 0; k < 4; k++)
            expect_close_within(results[1][k], results[0][k], 1e-6);
    }
}

DeviceTest(patterns, a_normed_pool_s_result_may_be_overwritten_before_backward) {
    pooling p = {fg_full(fg, FG_F32, FG_SHAPE(8), 2), FG_NONE, 0, 2};
    const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(1, 8, 1, 1), 3));
    const fg_tensor y = run_as_layer(normed_pool, x, &p), loss = fg_sum(y);
    fg_assign(fg_detach(y), fg_full(fg, FG_F32, fg_shape_of(y), 0));
    fg_backward(loss);
    expect_values(fg_grad(x), 2, 2, 2, 2, 2, 2, 2, 2);
}

/* ---- One gradient for both terms of a sum ---- */

static fg_tensor noting_memory(fg_tensor gradient, void *bytes) {
    *(size_t *)bytes = fg_memory(gradient.context, FG_BYTES_LIVE);
    return FG_NONE;
}

/* Returns how many more tensors of that size are live after the sum's backward than before.
 * A GPU takes this way only with large tensors. */
static size_t sum_of_normed_terms(fg_context *fg, bool has_shortcut, bool shares, fg_tensor *gradients) {
    const int side = fg_is_cuda(fg) ? 512 : 32;
    fg_set_random_state(fg, (fg_random_state){3, 0});
    fg_module *branch = layers_of(fg, "1cn", NULL), *shortcut = has_shortcut ? layers_of(fg, "1n", NULL) : NULL;
    const fg_tensor weight = fg_module_tensor(fg_module_child(branch, 2), "weight");
    fg_assign(weight, f32(fg, FG_SHAPE(4), 0, -2, 0.5, 1));
    fg_module *block = fg_nn_residual(fg, branch, shortcut, FG_RELU);
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(4, 4, side, side))), y = fg_forward(block, x);
    size_t before = 0, after = 0;
    fg_set_hook(y, noting_memory, &before);
    fg_set_hook(weight, noting_memory, &after);
    const fg_tensor loss = fg_sum(fg_mul(y, y));
    fg_set_fusion(fg, shares);
    fg_backward_with(loss, FG_GRADIENT(.keep_graph = true));
    fg_set_fusion(fg, true);
    gradients[0] = fg_grad(x), gradients[1] = fg_full(fg, FG_F32, FG_SHAPE(0), 0);
    fg_module_visit(block, append_gradient, &gradients[1]);
    return after > before ? (after - before) / ((size_t)fg_numel(x) * sizeof(float)) : 0;
}

DeviceTest(patterns, a_residual_sum_s_backward_makes_no_new_tensor) {
    for (int has_shortcut = 0; has_shortcut <= 1; has_shortcut++) {
        fg_tensor shared[2], separate[2];
        cr_expect_eq(sum_of_normed_terms(fg, has_shortcut, true, shared), 0);
        cr_expect_eq(sum_of_normed_terms(fg, has_shortcut, false, separate), 1);
        expect_close(shared[0], separate[0]);
        expect_close(shared[1], separate[1]);
    }
}

static fg_tensor failing_hook(fg_tensor gradient, void *user) {
    (void)user;
    return fg_fail(gradient.context, FG_INVALID, "stopped");
}

Test(patterns, a_failed_pass_leaves_no_factor_to_the_next) {
    fg_context *fg = open_device("cpu");
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(2, 1), 1, 3));
    const fg_measured z = fg_moments(x, NULL);
    const fg_tensor weight = fg_scale(fg_require_grad(f32(fg, FG_SHAPE(1), 5)), 1);
    fg_set_hook(weight, failing_hook, NULL);
    const fg_tensor y = fg_affine_act(z.z, FG_NORM(.mean = z.mean, .variance = z.variance, .weight = weight), FG_NONE);
    fg_backward_with(fg_sum(y), FG_GRADIENT(.keep_graph = true));
    expect_error(fg, FG_INVALID, "stopped");
    fg_backward(fg_sum(z.mean));
    expect_values(fg_grad(x), 0.5, 0.5);
    close_context(fg);
}

static fg_tensor hooking_hook(fg_tensor gradient, void *tensor) {
    static size_t memory;
    (void)gradient;
    fg_set_hook(*(fg_tensor *)tensor, noting_memory, &memory);
    return FG_NONE;
}

Test(patterns, a_hook_that_comes_too_late_for_the_factor_is_an_error) {
    fg_context *fg = open_device("cpu");
    fg_measured z = fg_moments(fg_require_grad(f32(fg, FG_SHAPE(2, 1), 1, 3)), NULL);
    const fg_tensor weight = fg_scale(fg_require_grad(f32(fg, FG_SHAPE(1), 5)), 1);
    fg_set_hook(weight, hooking_hook, &z.z);
    fg_backward(fg_sum(fg_affine_act(z.z, FG_NORM(.mean = z.mean, .variance = z.variance, .weight = weight), FG_NONE)));
    expect_error(fg, FG_UNSUPPORTED, "set it before the backward pass");
    close_context(fg);
}

/* ---- The gradient of a tensor with two readers ---- */

static void count_sums(const fg_profile_row *row, void *count) {
    *(int64_t *)count += strcmp(row->op, "accumulate") == 0 ? row->calls : 0;
}

static int64_t sums_in_backward(fg_context *fg, const char *letters) {
    fg_module *net = layers_of(fg, letters, fg_silu);
    const fg_tensor loss = fg_sum(fg_tanh(fg_forward(net, fg_randn(fg, FG_F32, FG_SHAPE(2, 4, 3, 3)))));
    int64_t count = 0;
    fg_profile_begin(fg);
    fg_backward(loss);
    fg_profile_end(fg, count_sums, &count);
    return count;
}

DeviceTest(patterns, the_kernel_that_makes_a_second_gradient_adds_it_to_the_first) {
    static const char *const rows[] = {"cN", "cNa", "cRa", "dnae1", "cTa", "cUa"};
    for (size_t i = 0; i < COUNT(rows); i++) {
        fg_set_fusion(fg, true);
        cr_expect_eq(sums_in_backward(fg, rows[i]), 0, "%s", rows[i]);
        fg_set_fusion(fg, false);
        cr_expect_gt(sums_in_backward(fg, rows[i]), 0, "%s", rows[i]);
    }
}

DeviceTest(patterns, a_gradient_that_the_program_holds_is_not_added_to) {
    const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 2), 1));
    const fg_tensor weight = fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 1), 3), seed = f32(fg, FG_SHAPE(1, 1, 1, 2), 1, 2);
    const fg_tensor y = fg_add(x, fg_conv2d(x, weight, FG_NONE, NULL));
    fg_backward_with(y, FG_GRADIENT(.seed = seed));
    expect_values(seed, 1, 2);
    expect_values(fg_grad(x), 4, 8);

    fg_zero_grad(x);
    const fg_tensor kept = fg_retain_grad(fg_add(x, fg_conv2d(x, weight, FG_NONE, NULL)));
    fg_backward(fg_sum(fg_mul(kept, seed)));
    expect_values(fg_grad(kept), 1, 2);
    expect_values(fg_grad(x), 4, 8);
}

DeviceTest(patterns, the_trace_and_the_anomaly_check_see_each_op_s_own_share) {
    const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 1), 1));
    const fg_tensor weight = fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 1), 70);
    char text[2048] = "";
    FILE *out = fmemopen(text, sizeof text, "w");
    fg_set_trace(fg, out);
    fg_tensor branch = fg_conv2d(x, weight, FG_NONE, NULL);
    fg_backward(fg_add(branch, fg_scale(x, 700)));
    fg_set_trace(fg, NULL);
    fclose(out);
    cr_expect(strstr(text, "conv2d_1x1") && !strstr(text, "770"), "%s", text);
    expect_values(fg_grad(x), 770);

    fg_set_anomaly_check(fg, true); /* which lets the product pass on an infinity that it was given */
    const fg_tensor seed = f32(fg, FG_SHAPE(2, 1, 1, 1), 1, INFINITY);
    const fg_tensor y = fg_scale(x, 1);
    branch = fg_conv2d(y, weight, FG_NONE, NULL);
    const fg_tensor both = fg_concat(2, (fg_tensor[]){fg_tanh(branch), fg_scale(y, 2)}, 0);
    fg_backward_with(both, FG_GRADIENT(.seed = seed));
    cr_expect_eq(fg_error(fg), FG_OK, "%s", fg_error_message(fg));
}

DeviceTest(patterns, an_empty_batch_s_norm_has_second_derivatives_of_zero) {
    const fg_tensor x = fg_require_grad(fg_full(fg, FG_F32, FG_SHAPE(0, 1, 2, 2), 0));
    const fg_tensor weight = fg_require_grad(f32(fg, FG_SHAPE(1), 2));
    const fg_tensor y = fg_batch_norm(x, FG_NONE, FG_NONE, weight, FG_NONE, true, NULL);
    fg_tensor dx;
    fg_gradients(fg_sum(y), 1, &x, &dx, FG_GRADIENT(.differentiable = true));
    fg_backward(fg_sum(dx));
    expect_values(fg_grad(weight), 0);
}
