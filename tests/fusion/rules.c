/* When deferred work runs, and what happens if it fails. */
#include "tape.h"
#include <string.h>

DeviceSuite(deferring);

/* Images of ones [1,2,side,side], and a weight that doubles their channels' sum into `outputs` channels */
static fg_tensor ones(fg_context *fg, int side) {
    return fg_permute(fg_full(fg, FG_F32, FG_SHAPE(1, side, side, 2), 1), FG_AXES(0, 3, 1, 2));
}

static fg_tensor twos(fg_context *fg, int outputs) {
    return fg_full(fg, FG_F32, FG_SHAPE(outputs, 2, 1, 1), 2);
}

static fg_tensor norm(fg_tensor x) {
    return fg_batch_norm(x, FG_NONE, FG_NONE, FG_NONE, FG_NONE, true, NULL);
}

static fg_tensor conv_norm_relu_conv(fg_module *self, fg_tensor x, void *weight) {
    (void)self;
    const fg_tensor w = *(const fg_tensor *)weight;
    return fg_conv2d(fg_relu(norm(fg_conv2d(x, w, FG_NONE, NULL))), w, FG_NONE, NULL);
}

static void rule_of_plain_ops(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)node, (void)attrs;
    const size_t before = fg_memory(in[0].context, FG_BYTES_LIVE);
    out[0] = fg_conv2d(in[0], in[1], FG_NONE, NULL);
    cr_expect_gt(fg_memory(in[0].context, FG_BYTES_LIVE), before);
}

static fg_tensor own_op(fg_module *self, fg_tensor x, void *weight) {
    (void)self;
    static const fg_op op = FG_OP(.name = "own", .forward = rule_of_plain_ops);
    return fg_apply(&op, 2, (fg_tensor[]){x, *(const fg_tensor *)weight}, NULL);
}

DeviceTest(deferring, only_a_module_s_own_calls_wait) {
    fg_tensor weight = fg_require_grad(twos(fg, 2));
    const fg_tensor x = ones(fg, 2);
    fg_scope scope = fg_scope_begin(fg);
    conv_norm_relu_conv(NULL, x, &weight);
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1 moments affine_act relu conv2d_1x1 ");
    fg_scope_end(scope);
    scope = fg_scope_begin(fg);
    run_as_layer(conv_norm_relu_conv, x, &weight);
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1* conv2d_1x1* ");
    fg_scope_end(scope);
    expect_values(run_as_layer(own_op, x, &weight), 4, 4, 4, 4, 4, 4, 4, 4);
}

static fg_tensor asks_and_synchronizes(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    fg_context *fg = x.context;
    const fg_tensor y = fg_conv2d(x, fg_require_grad(twos(fg, 3)), FG_NONE, NULL);
    expect_shape(y, FG_SHAPE(1, 3, 2, 2));
    cr_expect(fg_requires_grad(y) && fg_dtype_of(y) == FG_F32 && fg_numel(y) == 12);
    cr_expect_str_eq(ops_on_tape(fg), "");
    fg_synchronize(fg);
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1 ");
    fg_conv2d(y, twos(fg, 3), FG_NONE, NULL);
    expect_error(fg, FG_INVALID, "conv2d: weight [3,2,1,1] expects 2 input channels", "in layer block");
    return y;
}

DeviceTest(deferring, shapes_and_checks_need_no_work_and_fg_synchronize_does_it) {
    run_as_layer(asks_and_synchronizes, ones(fg, 2), NULL);
}

static fg_tensor drops_a_norm(fg_module *self, fg_tensor x, void *statistics) {
    (void)self;
    const fg_tensor *running = statistics, z = fg_conv2d(x, twos(x.context, 1), FG_NONE, NULL);
    fg_batch_norm(z, running[0], running[1], FG_NONE, FG_NONE, true, NULL);
    return x;
}

DeviceTest(deferring, running_statistics_move_though_nobody_reads_the_norm) {
    fg_tensor running[] = {f32(fg, FG_SHAPE(1), 0), f32(fg, FG_SHAPE(1), 1)};
    run_as_layer(drops_a_norm, ones(fg, 2), running);
    expect_values(running[0], 0.4);
    expect_values(running[1], 0.9);
}

static fg_tensor runs_out_and_retries(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    fg_context *fg = x.context;
    const fg_tensor ballast = fg_empty(fg, FG_U8, FG_SHAPE(120 << 20), FG_ROW_MAJOR);
    const fg_tensor y = fg_forward(fg_module_find(self, "wide"), x);
    cr_expect_eq(fg_error(fg), FG_OK);
    fg_mean(y);
    expect_error(fg, FG_NO_MEMORY, "out of memory", "conv2d", "in layer wide");
    fg_release(ballast);
    return fg_mean(y);
}

DeviceTest(deferring, an_error_names_the_op_and_its_layer_and_the_work_can_be_tried_again) {
    fg_context *tight = open_beside(fg, FG_CONTEXT(.memory_limit = 128 << 20)); /* room for cuBLAS, too */
    fg_module *net = fg_nn_module(tight, FG_MODULE(.forward = runs_out_and_retries));
    fg_nn_append(net, "wide", fg_nn_conv2d(tight, 2, 256, FG_NO_BIAS, FG_WINDOW(.kernel = 1))); /* of 16 MiB */
    fg_assign(fg_module_tensor(net, "wide.weight"), twos(tight, 256));
    expect_values(fg_forward(net, ones(tight, 128)), 4);
    close_context(tight);
}

DeviceTest(deferring, a_step_that_fails_in_deferred_work_changes_nothing) {
    fg_context *tight = open_beside(fg, FG_CONTEXT(.memory_limit = 8 << 20));
    fg_module *net = fg_nn_sequential(tight);
    fg_nn_append(net, "wide", fg_nn_conv2d(tight, 2, 256, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(net, "bn", fg_nn_batch_norm(tight, 256, NULL));
    fg_optimizer *sgd = fg_sgd(tight, 1, NULL);
    fg_optimizer_add_module(sgd, net, FG_GROUP(.weight_decay = 0.5));
    const fg_tensor weight = fg_module_tensor(net, "wide.weight"), before = fg_cast(fg_detach(weight), FG_F32);
    fg_backward(fg_mean(fg_forward(net, ones(tight, 128))));
    fg_optimizer_step(sgd);
    expect_error(tight, FG_NO_MEMORY, "conv2d", "in layer wide");
    expect_same(weight, before);
    expect_values(fg_max_over(fg_abs(fg_module_tensor(net, "bn.running_mean")), FG_AXES(0), false), 0);
    expect_values(fg_module_tensor(net, "bn.num_batches_tracked"), 0);
    close_context(tight);
}

static fg_tensor keeps_after_an_error(fg_module *self, fg_tensor x, void *kept) {
    (void)self;
    const fg_tensor y = fg_conv2d(x, twos(x.context, 1), FG_NONE, NULL);
    fg_fail(x.context, FG_INVALID, "the user's own");
    *(fg_tensor *)kept = fg_keep(y);
    return y;
}

DeviceTest(deferring, a_tensor_that_an_error_left_deferred_still_has_the_values_of_its_call) {
    const fg_tensor x = ones(fg, 1);
    fg_tensor kept[2];
    for (int i = 0; i < 2; i++) { /* the second is still deferred when the context closes */
        run_as_layer(keeps_after_an_error, x, &kept[i]);
        expect_error(fg, FG_INVALID, "the user's own");
        if (i == 0)
            fg_assign(x, fg_scale(x, 0));
    }
    expect_values(kept[0], 4);
}

static fg_tensor writes_through_dlpack(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    const fg_tensor weight = twos(x.context, 1), before = fg_conv2d(x, weight, FG_NONE, NULL);
    const fg_tensor alias = fg_from_dlpack(x.context, fg_to_dlpack(weight));
    const fg_tensor lent = fg_conv2d(x, weight, FG_NONE, NULL), borrowed = fg_conv2d(x, alias, FG_NONE, NULL);
    fg_assign(alias, fg_scale(alias, 10));
    fg_assign(weight, fg_scale(weight, 10));
    return fg_concat(4, (fg_tensor[]){before, lent, borrowed, fg_conv2d(x, alias, FG_NONE, NULL)}, 0);
}

DeviceTest(deferring, memory_that_another_framework_shares_is_read_at_once) {
    expect_values(run_as_layer(writes_through_dlpack, ones(fg, 1), NULL), 4, 4, 4, 400);
}

static void expect_named_once(const fg_node_info *node, void *seen) {
    cr_expect(!(*(uint64_t *)seen >> node->number & 1));
    *(uint64_t *)seen |= UINT64_C(1) << node->number;
    cr_expect_str_eq(node->layer, "block");
}

static fg_tensor retains_after_the_fusion(fg_module *self, fg_tensor x, void *kept) {
    (void)self;
    const fg_tensor weight = fg_require_grad(twos(x.context, 2));
    const fg_tensor a = fg_relu(norm(fg_conv2d(x, weight, FG_NONE, NULL)));
    const fg_tensor y = fg_sum(fg_conv2d(a, weight, FG_NONE, NULL));
    cr_expect_str_eq(ops_on_tape(x.context), "conv2d_1x1* conv2d_1x1* sum ");
    *(fg_tensor *)kept = fg_keep(a);
    return y;
}

DeviceTest(deferring, a_tensor_that_is_kept_gets_its_place_on_the_tape_back) {
    fg_tensor a, gradient;
    const fg_tensor y = run_as_layer(retains_after_the_fusion, ones(fg, 2), &a);
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1* affine_act* conv2d_1x1 identity sum ");
    uint64_t seen = 0;
    fg_walk_tape(fg, expect_named_once, &seen);
    fg_gradients(y, 1, &a, &gradient, NULL);
    expect_values(gradient, 4, 4, 4, 4, 4, 4, 4, 4);
}

static fg_tensor step_inside(const fg_tensor in[], void *outer_result) {
    return fg_add(in[0], *(const fg_tensor *)outer_result);
}

static fg_tensor runs_a_step(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    fg_tensor y = fg_conv2d(x, twos(x.context, 2), FG_NONE, NULL);
    fg_step *step = fg_step_new(x.context, step_inside, &y);
    for (int i = 0; i < 3; i++)
        x = fg_step_run(step, 1, &x);
    fg_step_free(step);
    return x;
}

DeviceTest(deferring, a_module_may_run_a_step) {
    expect_values(run_as_layer(runs_a_step, ones(fg, 1), NULL), 13, 13);
}

static fg_tensor long_chain(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    const fg_tensor weight = fg_require_grad(fg_full(x.context, FG_F32, FG_SHAPE(1, 1), 1));
    const fg_tensor bias = fg_full(x.context, FG_F32, FG_SHAPE(1), 1);
    for (int i = 0; i < 5000; i++)
        x = fg_relu(fg_linear(x, weight, bias));
    return x;
}

Test(deferring, a_long_chain_does_not_wait_as_a_whole) {
    fg_context *fg = open_device("cpu");
    expect_values(run_as_layer(long_chain, f32(fg, FG_SHAPE(1), 0), NULL), 5000);
    close_context(fg);
}

/* ---- A backward pass inside a forward function ---- */

typedef struct {
    fg_tensor weight, z, gradient;
    int deed;
} meddling;

static fg_tensor meddle(fg_tensor gradient, void *user) {
    const meddling *m = user;
    fg_context *fg = gradient.context;
    if (m->deed == 0)
        fg_assign(m->weight, twos(fg, 2));
    if (m->deed == 1)
        fg_require_grad(fg_detach(m->z));
    if (m->deed == 2) {
        const bool recording = fg_set_recording(fg, true);
        fg_tensor t = fg_require_grad(fg_full(fg, FG_F32, FG_SCALAR, 3)), slope;
        fg_gradients(fg_mul(t, t), 1, &t, &slope, FG_GRADIENT(.differentiable = true));
        fg_set_recording(fg, recording);
    }
    return FG_NONE;
}

static fg_tensor runs_backward(fg_module *self, fg_tensor x, void *user) {
    (void)self;
    meddling *m = user;
    const fg_tensor one = fg_full(x.context, FG_F32, FG_SHAPE(2), 1), zero = fg_scale(one, 0);
    m->z = fg_require_grad(fg_detach(x));
    m->weight = fg_set_hook(fg_require_grad(twos(x.context, 2)), meddle, m);
    const fg_tensor a = fg_relu(fg_batch_norm(m->z, zero, one, one, one, false, FG_BATCH_NORM(.epsilon = FG_ZERO)));
    fg_backward(fg_sum(fg_conv2d(a, m->weight, FG_NONE, NULL)));
    return fg_grad(m->weight);
}

DeviceTest(deferring, a_hook_may_write_and_differentiate_while_a_module_runs_backward) {
    for (int deed = 0; deed < 3; deed++)
        expect_values(run_as_layer(runs_backward, ones(fg, 1), &(meddling){.deed = deed}), 2, 2, 2, 2);
}

static fg_tensor freezes_after_an_error(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    const fg_tensor y = fg_forward(fg_module_child(self, 0), x);
    fg_fail(x.context, FG_INVALID, "the user's own");
    fg_set_frozen(self, true);
    fg_clear_error(x.context);
    return y;
}

DeviceTest(deferring, freezing_during_an_error_holds_and_fails_the_calls_that_it_overtakes) {
    fg_module *net = fg_nn_module(fg, FG_MODULE(.forward = freezes_after_an_error));
    fg_nn_append(net, "conv", fg_nn_conv2d(fg, 2, 1, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
    fg_forward(net, ones(fg, 1));
    expect_error(fg, FG_INVALID, "conv2d", "fg_set_frozen", "in layer conv");
    cr_expect(!fg_requires_grad(fg_module_tensor(net, "conv.weight")));
}

static void count_convolutions(const fg_profile_row *row, void *calls) {
    *(int64_t *)calls += strcmp(row->op, "conv2d_1x1") == 0 ? row->calls : 0;
}

static fg_tensor watches_one_op(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    fg_context *fg = x.context;
    int64_t calls = 0;
    fg_conv2d(x, twos(fg, 1), FG_NONE, NULL);
    fg_profile_begin(fg);
    fg_conv2d(x, twos(fg, 1), FG_NONE, NULL);
    fg_profile_end(fg, count_convolutions, &calls);
    cr_expect_eq(calls, 1);
    const fg_tensor not_numbers = fg_scale(twos(fg, 1), NAN);
    fg_set_anomaly_check(fg, true);
    fg_conv2d(x, not_numbers, FG_NONE, NULL);
    fg_set_anomaly_check(fg, false);
    expect_error(fg, FG_INVALID, "anomaly", "conv2d");
    return x;
}

DeviceTest(deferring, a_profile_or_an_anomaly_check_around_one_op_sees_it) {
    run_as_layer(watches_one_op, ones(fg, 1), NULL);
}
