/* A residual block: the order of its two sides, and one gradient for both terms of its sum. */
#include "tape.h"

enum { CHANNELS = 8 };

static fg_module *normed(fg_context *fg, int kernel, fg_module *last) {
    fg_module *layers = fg_nn_sequential(fg);
    const fg_window_options *window = FG_WINDOW(.kernel = kernel, .padding = kernel / 2);
    fg_nn_append(layers, NULL, fg_nn_conv2d(fg, CHANNELS, CHANNELS, FG_NO_BIAS, window));
    fg_nn_append(layers, NULL, fg_nn_batch_norm(fg, CHANNELS, NULL));
    if (last)
        fg_nn_append(layers, NULL, last);
    return layers;
}

/* ---- The branch runs first, as far as a program can tell ---- */

static fg_tensor add_noise(fg_tensor x) {
    return fg_add(x, fg_randn(x.context, fg_dtype_of(x), fg_shape_of(x)));
}

static fg_tensor overwrite_the_input(fg_module *self, fg_tensor x, void *input) {
    (void)self;
    fg_assign(*(fg_tensor *)input, fg_exp(*(fg_tensor *)input));
    return x;
}

static fg_module *last_layer(fg_context *fg, char letter, fg_tensor *input) {
    switch (letter) {
    case 'd': return fg_nn_dropout(fg, 0.5);
    case 'p': return fg_nn_drop_path(fg, 0.5);
    case 'n': return fg_nn_function(fg, "noise", add_noise);
    case 'w': return fg_nn_module(fg, FG_MODULE(.forward = overwrite_the_input, .user = input));
    default: return fg_nn_relu(fg);
    }
}

DeviceTest(patterns, a_residual_s_branch_draws_and_writes_before_its_shortcut_runs) {
    static const char *const rows[] = {"dd", "dp", "pn", "nd", "wr", "rw", "pr"};
    fg_set_recording(fg, false);
    for (size_t i = 0; i < COUNT(rows); i++) {
        const fg_tensor first = fg_randn(fg, FG_F32, FG_SHAPE(8, CHANNELS, 3, 3));
        fg_tensor x = fg_cast(first, FG_F32);
        fg_module *branch = normed(fg, 3, last_layer(fg, rows[i][0], &x));
        fg_module *shortcut = normed(fg, 1, last_layer(fg, rows[i][1], &x));
        const fg_random_state stream = fg_get_random_state(fg);
        const fg_tensor y = fg_forward(branch, x), expected = fg_add(y, fg_forward(shortcut, x));
        fg_assign(x, first);
        fg_set_random_state(fg, stream);
        expect_close(fg_forward(fg_module_copy(fg_nn_residual(fg, branch, shortcut, FG_IDENTITY)), x), expected);
    }
}

/* Exported files list their nodes in the order that they run with fusion off. */
DeviceTest(patterns, a_plain_shortcut_runs_first_only_with_fusion_on) {
    static const char *const tapes[] = {"conv2d moments affine_act relu conv2d_1x1 moments affine_act add ",
                                        "conv2d_1x1* conv2d* affine_act* affine_act* "};
    fg_module *block = fg_nn_residual(fg, normed(fg, 3, fg_nn_relu(fg)), normed(fg, 1, NULL), FG_IDENTITY);
    for (int fusion = 0; fusion <= 1; fusion++) {
        const fg_scope scope = fg_scope_begin(fg);
        fg_set_fusion(fg, fusion);
        fg_forward(block, fg_randn(fg, FG_F32, FG_SHAPE(2, CHANNELS, 3, 3)));
        cr_expect_str_eq(ops_on_tape(fg), tapes[fusion]);
        fg_scope_end(scope);
    }
}

/* ---- The sum's backward ---- */

static fg_tensor replace_gradient(fg_tensor gradient, void *own) {
    (void)gradient;
    return *(fg_tensor *)own;
}

DeviceTest(patterns, a_residual_sum_does_not_overwrite_the_tensor_that_a_hook_hands_in) {
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(2, CHANNELS, 3, 3)));
    const fg_tensor y = fg_forward(fg_nn_residual(fg, normed(fg, 3, NULL), NULL, FG_RELU), x);
    fg_tensor own = fg_add_scalar(fg_detach(y), 1);
    const fg_tensor expected = fg_cast(own, FG_F32);
    fg_set_hook(y, replace_gradient, &own);
    fg_backward(fg_sum(y));
    expect_same(own, expected);
}

/* The gradient of the input of conv and norm, whose weight is `scale`. The result has 16 MiB, as a GPU asks. */
static fg_tensor gradient_under(fg_context *fg, double scale) {
    const fg_scope scope = fg_scope_begin(fg);
    const int side = fg_is_cuda(fg) ? 512 : 8;
    fg_set_random_state(fg, (fg_random_state){3, 0});
    fg_module *layers = normed(fg, 1, NULL);
    fg_assign(fg_module_tensor(layers, "1.weight"), fg_full(fg, FG_F32, FG_SHAPE(CHANNELS), scale));
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(4, CHANNELS, side, side)));
    const fg_tensor seed = fg_scale(fg_randn(fg, FG_F32, fg_shape_of(x)), 1024), y = fg_forward(layers, x);
    fg_backward_with(y, FG_GRADIENT(.seed = fg_cast(seed, fg_dtype_of(y))));
    fg_module_free(layers);
    return fg_scope_return(scope, fg_scale(fg_grad(x), 1 / scale));
}

/* A loss scale keeps gradients within f16's range, but could not do that for a product of weights. */
DeviceTest(patterns, a_tiny_norm_weight_costs_a_scaled_f16_gradient_no_precision) {
    fg_context *mixed = open_beside(fg, FG_CONTEXT(.precision = FG_MIXED_F16));
    expect_close_within(gradient_under(mixed, 0x1p-22), gradient_under(mixed, 1), 4e-3);
    close_context(mixed);
}
