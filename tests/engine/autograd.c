/* The tape and the backward pass. */
#include "support.h"

DeviceSuite(autograd);

static fg_tensor leaf(fg_context *fg, double value) {
    return fg_require_grad(fg_full(fg, FG_F64, FG_SCALAR, value));
}

DeviceTest(autograd, gradients_of_several_uses_and_passes_add_up) {
    const fg_tensor x = leaf(fg, 3);
    cr_expect(!fg_is_tensor(fg_grad(x)));
    fg_backward(fg_add(fg_mul(x, x), fg_add(x, x)));
    expect_values(fg_grad(x), 8);
    fg_backward(x);
    expect_values(fg_grad(x), 9);
    fg_zero_grad(x);
    cr_expect(!fg_is_tensor(fg_grad(x)));
}

DeviceTest(autograd, a_second_pass_needs_keep_graph) {
    const fg_tensor x = leaf(fg, 3), y = fg_mul(x, x);
    fg_backward_with(y, FG_GRADIENT(.keep_graph = true));
    cr_expect_gt(fg_memory(fg, FG_BYTES_SAVED), 0);
    fg_backward(y);
    cr_expect_eq(fg_memory(fg, FG_BYTES_SAVED), 0);
    fg_backward(y);
    expect_error(fg, FG_INVALID, "keep_graph", "mul");
    expect_values(fg_grad(x), 12);
}

Test(autograd, a_chain_of_a_million_ops) {
    fg_context *fg = open_device("cpu");
    const fg_tensor x = leaf(fg, 1);
    fg_tensor y = fg_keep(x);
    for (int i = 0; i < 1000000; i++) {
        const fg_tensor next = fg_add_scalar(y, 1);
        fg_release(y);
        y = next;
    }
    fg_backward(y);
    cr_expect_eq(fg_item(y), 1000001);
    cr_expect_eq(fg_item(fg_grad(x)), 1);
    fg_release(y);
    close_context(fg);
}

static void same_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)node, (void)attrs;
    out[0] = in[0];
}

enum { RIGHT, MISSING, MISSHAPEN, UNSAVED };

static void faulty_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const int fault = *(const int *)attrs;
    if (fault != MISSING)
        grad_in[0] = fault == MISSHAPEN ? fg_reshape(grad[0], FG_SHAPE(1, 1))
                     : fault == UNSAVED ? fg_saved(node, 2)
                                        : grad[0];
}

static fg_tensor faulty(fg_tensor x, int fault) {
    const fg_op op =
        FG_OP(.name = "faulty", .attrs_size = sizeof fault, .forward = same_forward, .backward = faulty_backward);
    return fg_apply(&op, 1, &x, &fault);
}

DeviceTest(autograd, a_missing_or_wrong_rule_is_an_error_and_no_leaf_gets_a_gradient) {
    const fg_tensor x = leaf(fg, 2), other = leaf(fg, 5);
    const fg_op no_rule = FG_OP(.name = "round", .forward = same_forward);
    fg_backward(fg_mul(fg_apply(&no_rule, 1, &x, NULL), other));
    expect_error(fg, FG_INVALID, "round", "no backward");
    fg_backward(fg_mul(faulty(x, MISSING), other));
    expect_error(fg, FG_INVALID, "faulty", "no gradient for input 0");
    fg_backward(fg_mul(faulty(x, MISSHAPEN), other));
    expect_error(fg, FG_INVALID, "faulty", "[1,1]", "[]");
    fg_backward(fg_mul(faulty(x, UNSAVED), other));
    expect_error(fg, FG_INVALID, "faulty", "slot 2");
    fg_backward_with(faulty(x, RIGHT), FG_GRADIENT(.differentiable = true));
    expect_error(fg, FG_UNSUPPORTED, "faulty", "differentiable");
    cr_expect(!fg_is_tensor(fg_grad(x)) && !fg_is_tensor(fg_grad(other)));
}

DeviceTest(autograd, a_loss_that_is_not_finite_is_an_error_only_in_fg_backward) {
    const fg_tensor x = leaf(fg, -1);
    cr_expect_eq(fg_backward(fg_log(x)), FG_INVALID);
    expect_error(fg, FG_INVALID, "not finite");
    cr_expect(!fg_is_tensor(fg_grad(x)));
    fg_backward_with(fg_log(x), NULL);
    expect_values(fg_grad(x), -1);
}

DeviceTest(autograd, an_output_needs_a_graph_and_one_element_or_a_seed) {
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(2), 1, 2));
    fg_backward(fg_mul(x, x));
    expect_error(fg, FG_INVALID, "[2]", "seed");
    fg_backward_with(fg_mul(x, x), FG_GRADIENT(.seed = f32(fg, FG_SHAPE(3), 1, 1, 1)));
    expect_error(fg, FG_INVALID, "seed", "[3]", "[2]");
    cr_expect(fg_set_recording(fg, false));
    const fg_tensor unrecorded = fg_sum(x);
    cr_expect(!fg_set_recording(fg, true));
    fg_backward(unrecorded);
    expect_error(fg, FG_INVALID, "not recorded");
    fg_backward_with(fg_mul(x, fg_detach(x)), FG_GRADIENT(.seed = f32(fg, FG_SHAPE(2), 10, 100)));
    expect_values(fg_grad(x), 10, 200);
    fg_require_grad(fg_exp(x));
    expect_error(fg, FG_INVALID, "exp", "not a leaf");
}

DeviceTest(autograd, overwriting_a_saved_tensor_is_an_error) {
    const fg_tensor x = leaf(fg, 3), y = fg_mul(x, x);
    fg_assign(fg_detach(x), f64(fg, FG_SCALAR, 4));
    fg_backward(y);
    expect_error(fg, FG_INVALID, "mul", "overwritten");
}

DeviceTest(autograd, each_leaf_s_gradient_has_storage_of_its_own) {
    const fg_tensor a = leaf(fg, 1), b = leaf(fg, 2), seed = f64(fg, FG_SCALAR, 7);
    fg_backward_with(fg_add(a, b), FG_GRADIENT(.seed = seed));
    fg_assign(fg_grad(a), f64(fg, FG_SCALAR, 0));
    expect_values(fg_grad(b), 7);
    expect_values(seed, 7);
    fg_tensor grads[2];
    fg_gradients(fg_add(a, b), 2, (fg_tensor[]){a, b}, grads, FG_GRADIENT(.seed = seed));
    fg_assign(grads[0], f64(fg, FG_SCALAR, 0));
    expect_values(grads[1], 7);
    expect_values(seed, 7);
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(2), 1, 2));
    fg_gradients(fg_sum(x), 1, &x, grads, NULL); /* whose rule gives a broadcast of a reshape */
    fg_assign(grads[0], x);
    expect_values(grads[0], 1, 2);
}

static fg_tensor replace_gradient(fg_tensor gradient, void *by) {
    (void)gradient;
    return *(const fg_tensor *)by;
}

DeviceTest(autograd, a_recorded_seed_or_hook_result_leaves_no_gradient_on_the_tape) {
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor x = leaf(fg, 2);
    fg_tensor y = fg_add_scalar(x, 1), slope;
    fg_gradients(y, 1, &x, &slope, FG_GRADIENT(.seed = y, .keep_graph = true));
    fg_backward_with(y, FG_GRADIENT(.seed = y));
    cr_expect(!fg_requires_grad(slope) && !fg_requires_grad(fg_grad(x)));
    fg_zero_grad(x);
    fg_backward(fg_set_hook(x, replace_gradient, &y));
    cr_expect(!fg_requires_grad(fg_grad(x)));
    fg_assign(fg_grad(x), x);
    expect_values(y, 3);
    fg_scope_end(scope);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0);
}

DeviceTest(autograd, fg_gradients_runs_only_what_it_must_and_keeps_nothing) {
    const fg_tensor x = leaf(fg, 2), unused = leaf(fg, 1), behind_a_fault = leaf(fg, 3), middle = fg_scale(x, 3);
    fg_tensor grads[3];
    fg_gradients(fg_mul(middle, faulty(behind_a_fault, MISSING)), 3, (fg_tensor[]){x, unused, middle}, grads, NULL);
    expect_values(grads[0], 9);
    expect_values(grads[1], 0);
    expect_values(grads[2], 3);
    cr_expect(!fg_is_tensor(fg_grad(x)));
}

DeviceTest(autograd, the_third_derivative_of_x_to_the_fourth_at_2_is_48) {
    const fg_tensor x = leaf(fg, 2), square = fg_mul(x, x);
    fg_tensor ways[] = {fg_pow(x, 4), fg_mul(square, square), fg_exp(fg_scale(fg_log(x), 4))};
    for (size_t i = 0; i < COUNT(ways); i++) {
        for (int order = 1; order <= 3; order++)
            fg_gradients(ways[i], 1, &x, &ways[i], FG_GRADIENT(.differentiable = true));
        expect_values(ways[i], 48);
    }
    fg_backward_with(square, FG_GRADIENT(.differentiable = true)); /* a cycle, which fg_close must free */
    cr_expect(fg_requires_grad(fg_grad(x)));
}

static void powers_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)attrs;
    out[0] = fg_exp(in[0]);
    out[1] = fg_scale(in[0], 2);
    fg_save(node, 0, out[0]);
}

static void powers_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    cr_expect_null(grad[1].context, "an unused output has no gradient");
    grad_in[0] = fg_mul(grad[0], fg_saved(node, 0));
}

DeviceTest(autograd, a_node_with_two_outputs_saves_its_own_without_a_cycle) {
    const fg_op op = FG_OP(.name = "powers", .outputs = 2, .forward = powers_forward, .backward = powers_backward,
                           .differentiable = true);
    const fg_tensor x = leaf(fg, 1);
    const size_t before = fg_memory(fg, FG_BYTES_LIVE);
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor out[2], slope;
    fg_apply_many(&op, 1, &x, out, NULL);
    fg_gradients(out[0], 1, &x, &slope, FG_GRADIENT(.differentiable = true));
    fg_gradients(slope, 1, &x, &slope, FG_GRADIENT(.keep_graph = true));
    expect_values(slope, exp(1));
    fg_gradients(out[0], 1, &out[1], &slope, NULL);
    expect_values(slope, 0);
    fg_scope_end(scope);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), before);
    fg_apply(&op, 1, &x, NULL);
    expect_error(fg, FG_INVALID, "fg_apply_many");
}

static fg_tensor note_gradient(fg_tensor gradient, void *seen) {
    *(double *)seen = fg_item(gradient);
    return FG_NONE;
}

static fg_tensor reverse_gradient(fg_tensor gradient, void *user) {
    (void)user;
    return fg_neg(gradient);
}

DeviceTest(autograd, hooks_see_and_replace_whole_gradients) {
    double seen = 0;
    const fg_tensor x = fg_set_hook(leaf(fg, 3), note_gradient, &seen);
    const fg_tensor middle = fg_retain_grad(fg_set_hook(fg_scale(x, 2), reverse_gradient, NULL));
    fg_backward(fg_add(fg_mul(middle, middle), x));
    expect_values(fg_grad(middle), -12);
    cr_expect_eq(seen, -23);
    expect_values(fg_grad(x), -23);
    fg_set_hook(fg_detach(x), note_gradient, &seen);
    expect_error(fg, FG_INVALID, "fg_set_hook", "requires no gradient");
}
