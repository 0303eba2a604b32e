/* Optimizers, schedules, mixed precision and the replayed step. */
#include "support.h"

DeviceSuite(training);

typedef struct {
    fg_module *net;
    fg_optimizer *optimizer;
    int calls;
} learner;

static fg_tensor learn(const fg_tensor in[], void *user) {
    learner *l = user;
    l->calls++;
    const fg_tensor loss = fg_cross_entropy(fg_forward(l->net, in[0]), in[1], NULL);
    fg_backward(loss);
    fg_optimizer_step(l->optimizer);
    return loss;
}

static learner new_learner(fg_context *fg, bool adamw) {
    fg_set_random_state(fg, (fg_random_state){7, 0});
    learner l = {fg_nn_sequential(fg), adamw ? fg_adamw(fg, 0.01, NULL) : fg_sgd(fg, 0.1, FG_SGD(.momentum = 0.9)), 0};
    fg_nn_append(l.net, "stem", fg_nn_conv2d(fg, 1, 8, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .padding = 1)));
    fg_nn_append(l.net, "bn1", fg_nn_batch_norm(fg, 8, NULL));
    fg_nn_append(l.net, NULL, fg_nn_relu6(fg));
    fg_nn_append(l.net, "dw", fg_nn_depthwise(fg, 8, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1)));
    fg_nn_append(l.net, "bn2", fg_nn_batch_norm(fg, 8, NULL));
    fg_nn_append(l.net, NULL, fg_nn_relu(fg));
    fg_nn_append(l.net, NULL, fg_nn_dropout(fg, 0.1));
    fg_nn_append(l.net, NULL, fg_nn_flatten(fg));
    fg_nn_append(l.net, "head", fg_nn_linear(fg, 72, 3, FG_WITH_BIAS));
    fg_optimizer_add_module(l.optimizer, l.net, FG_GROUP(.weight_decay = 0.01));
    return l;
}

static void new_batch(fg_context *fg, int64_t size, fg_tensor batch[2]) {
    batch[0] = fg_randn(fg, fg_default_dtype(fg), FG_SHAPE(size, 1, 6, 6));
    batch[1] = fg_argmax(fg_slice(fg_reshape(batch[0], FG_SHAPE(size, -1)), 1, 0, 36, 14), 1, false);
}

static void expect_same_in(const char *path, fg_tensor x, fg_tensor_role role, void *twin) {
    (void)role;
    const char *difference = tensors_differ(x, fg_module_tensor(twin, path), 0);
    cr_expect_null(difference, "%s: %s", path, difference ? difference : "");
}

/* Trains through short batches, a change of mode and a change of rate, with a schedule and clipping. */
static learner train_variously(fg_context *fg, bool adamw, bool replayed, double *last_loss) {
    learner l = new_learner(fg, adamw);
    fg_set_schedule(l.optimizer, FG_SCHEDULE(.decay = FG_COSINE, .steps = 30, .warmup_steps = 3));
    fg_set_gradient_clip(l.optimizer, 1);
    fg_step *step = fg_step_new(fg, learn, &l);
    for (int i = 0; i < 24; i++) {
        const fg_scope scope = fg_scope_begin(fg);
        fg_tensor batch[2];
        new_batch(fg, i % 4 == 3 ? 5 : 16, batch);
        fg_set_training(l.net, i < 12 || i >= 16);
        if (i == 9)
            fg_set_learning_rate(l.optimizer, 0.03);
        *last_loss = fg_item(replayed ? fg_step_run(step, 2, batch) : learn(batch, &l));
        fg_scope_end(scope);
    }
    fg_step_free(step);
    return l;
}

DeviceTest(training, a_replayed_step_gives_the_bits_of_a_plain_one) {
    const fg_precision precisions[] = {FG_SINGLE, FG_DOUBLE, FG_MIXED_BF16, FG_MIXED_F16};
    for (size_t i = 0; i < COUNT(precisions); i++) {
        fg_context *one = open_beside(fg, FG_CONTEXT(.precision = precisions[i])),
                   *two = open_beside(fg, FG_CONTEXT(.precision = precisions[i]));
        double losses[2];
        const learner plain = train_variously(one, i % 2, false, &losses[0]),
                      replayed = train_variously(two, i % 2, true, &losses[1]);
        fg_module_visit(replayed.net, expect_same_in, plain.net);
        cr_expect_eq(losses[0], losses[1]);
        cr_expect_eq(replayed.calls, fg_is_cuda(fg) ? 2 + 2 + 2 + 1 : 24, "%d calls", replayed.calls);
        close_context(one);
        close_context(two);
    }
}

DeviceTest(training, every_precision_learns_and_memory_is_flat_over_1000_steps) {
    const fg_precision precisions[] = {FG_SINGLE, FG_TF32, FG_MIXED_BF16, FG_MIXED_F16};
    for (size_t p = 0; p < COUNT(precisions); p++) {
        fg_context *other = open_beside(fg, FG_CONTEXT(.precision = precisions[p]));
        learner l = new_learner(other, false);
        fg_set_learning_rate(l.optimizer, 0.02);
        fg_step *step = fg_step_new(other, learn, &l);
        size_t early[FG_HANDLES_LIVE + 1];
        double late_loss = 0;
        const int steps = p == 0 ? 1000 : 200;
        for (int i = 0; i < steps; i++) {
            const fg_scope scope = fg_scope_begin(other);
            fg_tensor batch[2];
            new_batch(other, 16, batch);
            const fg_tensor loss = p == 0 && i % 2 ? learn(batch, &l) : fg_step_run(step, 2, batch);
            late_loss += i >= steps - 20 ? fg_item(loss) / 20 : 0;
            fg_scope_end(scope);
            for (fg_memory_figure figure = 0; figure <= FG_HANDLES_LIVE && i == 10; figure++)
                early[figure] = fg_memory(other, figure);
        }
        for (fg_memory_figure figure = 0; figure <= FG_HANDLES_LIVE; figure++)
            cr_expect_eq(fg_memory(other, figure), early[figure], "figure %d", figure);
        cr_expect_lt(late_loss, 0.7, "precision %zu: %g", p, late_loss);
        close_context(other);
    }
}

static void keep_copy(const char *name, fg_tensor x, fg_tensor_role role, void *copies) {
    (void)name, (void)role;
    fg_module *holder = fg_nn_append(copies, NULL, fg_nn_sequential(x.context));
    fg_nn_register(holder, "copy", fg_cast(fg_detach(x), fg_dtype_of(x)), FG_BUFFER);
}

static void keep_parameter(const char *name, fg_tensor x, fg_tensor_role role, void *copies) {
    if (role == FG_PARAMETER)
        keep_copy(name, x, role, copies);
}

/* The parameters and the optimizer's state */
static fg_module *snapshot(fg_context *fg, const learner *l) {
    fg_module *copies = fg_nn_sequential(fg);
    fg_module_visit(l->net, keep_parameter, copies);
    fg_optimizer_visit(l->optimizer, keep_copy, copies);
    return copies;
}

DeviceTest(training, a_failed_step_changes_no_parameter_and_no_optimizer_state) {
    learner l = new_learner(fg, true);
    fg_step *step = fg_step_new(fg, learn, &l);
    fg_tensor good[2];
    new_batch(fg, 2, good);
    for (int i = 0; i < 3; i++)
        fg_step_run(step, 2, good);
    const fg_tensor bad[][2] = {{good[0], i64(fg, FG_SHAPE(2), 0, 3)},
                                {fg_scale(good[0], NAN), good[1]},
                                {good[0], i64(fg, FG_SHAPE(3), 0, 1, 2)}};
    const char *const causes[] = {"label 3", "not finite", "labels are [3]"};
    for (size_t i = 0; i < 2 * COUNT(bad); i++) {
        fg_module *before = snapshot(fg, &l);
        if (i % 2)
            learn(bad[i / 2], &l);
        else
            fg_step_run(step, 2, bad[i / 2]);
        fg_step_run(step, 2, good); /* on a GPU, before the host has heard of the fault */
        expect_error(fg, FG_INVALID, causes[i / 2]);
        fg_module_visit(snapshot(fg, &l), expect_same_in, before);
        cr_expect(!fg_is_tensor(fg_grad(fg_module_tensor(l.net, "head.bias"))));
        cr_expect(isfinite(fg_item(fg_sum(fg_module_tensor(l.net, "bn1.running_var")))));
        cr_expect(isfinite(fg_item(fg_step_run(step, 2, good))));
    }
}

DeviceTest(training, a_batch_norm_with_a_wrong_weight_moves_no_statistics) {
    const fg_tensor mean = f32(fg, FG_SHAPE(1), 0), variance = f32(fg, FG_SHAPE(1), 1);
    fg_batch_norm(f32(fg, FG_SHAPE(2, 1), 3, 4), mean, variance, f32(fg, FG_SHAPE(2), 1, 1), FG_NONE, true, NULL);
    expect_error(fg, FG_INVALID, "batch_norm", "weight", "[2]");
    expect_values(mean, 0);
}

DeviceTest(training, a_step_that_runs_out_of_memory_changes_nothing) {
    fg_context *tight = open_beside(fg, FG_CONTEXT(.memory_limit = 160 << 20));
    learner l = new_learner(tight, false);
    fg_tensor small[2], large[2];
    new_batch(tight, 4, small);
    new_batch(tight, 120000, large);
    learn(small, &l);
    fg_module *before = snapshot(tight, &l);
    expect_ok(tight);
    const fg_scope scope = fg_scope_begin(tight);
    learn(large, &l);
    fg_scope_end(scope);
    expect_error(tight, FG_NO_MEMORY, "out of memory", "memory_limit");
    fg_module_visit(snapshot(tight, &l), expect_same_in, before);
    cr_expect(isfinite(fg_item(learn(small, &l))));
    cr_expect_leq(fg_memory(tight, FG_BYTES_PEAK), 160 << 20);
    close_context(tight);
}

DeviceTest(training, a_frozen_layer_keeps_its_bits) {
    learner l = new_learner(fg, false), twin = new_learner(fg, false);
    fg_step *step = fg_step_new(fg, learn, &l);
    fg_tensor batch[2];
    new_batch(fg, 8, batch);
    const char *const frozen[] = {"stem", "bn2"};
    for (size_t i = 0; i < COUNT(frozen); i++)
        fg_set_frozen(fg_module_find(l.net, frozen[i]), true);
    fg_set_training(l.net, true);
    for (int i = 0; i < 4; i++)
        fg_step_run(step, 2, batch);
    for (size_t i = 0; i < COUNT(frozen); i++)
        fg_module_visit(fg_module_find(l.net, frozen[i]), expect_same_in, fg_module_find(twin.net, frozen[i]));
    cr_expect(tensors_differ(fg_module_tensor(l.net, "dw.weight"), fg_module_tensor(twin.net, "dw.weight"), 0));
    fg_set_frozen(l.net, false);
    fg_step_run(step, 2, batch);
    cr_expect(tensors_differ(fg_module_tensor(l.net, "stem.weight"), fg_module_tensor(twin.net, "stem.weight"), 0));
}

typedef struct {
    fg_tensor x;
    fg_optimizer *optimizer;
    bool peeks;
} slope;

static fg_tensor descend(const fg_tensor in[], void *user) {
    (void)in;
    const slope *s = user;
    fg_backward(fg_sum(s->x));
    if (s->peeks)
        fg_item(fg_sum(s->x));
    fg_optimizer_step(s->optimizer);
    return FG_NONE;
}

static slope new_slope(fg_context *fg, double rate, const fg_group_options *group) {
    const slope s = {fg_require_grad(fg_full(fg, FG_F64, FG_SHAPE(1), 0)), fg_sgd(fg, rate, NULL), false};
    fg_optimizer_add(s.optimizer, s.x, group);
    return s;
}

DeviceTest(training, the_learning_rate_changes_between_replays) {
    slope s = new_slope(fg, 1, FG_GROUP(.learning_rate_scale = 2));
    fg_step *step = fg_step_new(fg, descend, &s);
    for (int i = 0; i < 3; i++)
        cr_expect_null(fg_step_run(step, 0, NULL).context);
    fg_set_learning_rate(s.optimizer, 10);
    fg_step_run(step, 0, NULL);
    expect_values(s.x, -26);
    fg_set_schedule(s.optimizer, FG_SCHEDULE(.decay = FG_STEP_DECAY, .steps = 2));
    cr_expect_float_eq(fg_learning_rate(s.optimizer), 0.1, 1e-12);
    for (int i = 0; i < 3; i++)
        fg_step_run(step, 0, NULL);
    expect_values(s.x, -26.42);
}

static fg_tensor times_ten(fg_tensor gradient, void *user) {
    (void)user;
    return fg_scale(gradient, 10);
}

DeviceTest(training, a_hook_that_is_set_between_replays_takes_effect) {
    slope s = new_slope(fg, 1, NULL);
    fg_step *step = fg_step_new(fg, descend, &s);
    for (int i = 0; i < 6; i++) {
        fg_set_hook(s.x, i < 3 ? NULL : times_ten, NULL);
        fg_step_run(step, 0, NULL);
    }
    expect_values(s.x, -33);
}

static fg_tensor descend_by_hand(const fg_tensor in[], void *weight) {
    const fg_tensor w = *(const fg_tensor *)weight;
    fg_backward(fg_sum(fg_mul(w, in[0])));
    fg_assign(w, fg_sub(w, fg_grad(w)));
    return FG_NONE;
}

DeviceTest(training, an_update_by_hand_stops_at_a_fault_too) {
    fg_tensor weight = fg_require_grad(f32(fg, FG_SHAPE(2), 0, 0));
    const fg_tensor good = f32(fg, FG_SHAPE(2), 1, 2), bad = f32(fg, FG_SHAPE(2), 1, NAN);
    fg_step *step = fg_step_new(fg, descend_by_hand, &weight);
    for (int i = 0; i < 5; i++)
        fg_step_run(step, 1, i == 3 ? &bad : &good);
    expect_error(fg, FG_INVALID, "not finite");
    expect_values(weight, -3, -6);
}

DeviceTest(training, reading_a_value_inside_a_step_is_an_error_that_it_recovers_from) {
    slope s = new_slope(fg, 1, NULL);
    fg_step *step = fg_step_new(fg, descend, &s);
    for (int run = 0; run < 2; run++) { /* the second is the one that a GPU captures */
        s.peeks = true;
        fg_step_run(step, 0, NULL);
        expect_error(fg, FG_INVALID, "fg_item", "replayed step");
        s.peeks = false;
        fg_step_run(step, 0, NULL);
    }
    fg_step_run(step, 0, NULL);
    expect_values(s.x, -3);
}

static fg_tensor times_constant(const fg_tensor in[], void *constant) {
    return fg_mul(fg_exp(in[0]), *(const fg_tensor *)constant);
}

DeviceTest(training, a_graph_s_memory_is_not_handed_to_others) {
    fg_tensor constant = fg_full(fg, FG_F32, FG_SHAPE(1000), 3), results[6], others[6];
    const fg_tensor zeros = fg_full(fg, FG_F32, FG_SHAPE(1000), 0), threes = fg_full(fg, FG_F32, FG_SHAPE(1000), 3);
    fg_step *step = fg_step_new(fg, times_constant, &constant);
    for (int i = 0; i < 6; i++) {
        if (i == 3 && fg_is_cuda(fg))
            fg_release(constant);
        others[i] = fg_full(fg, FG_F32, FG_SHAPE(1000), i);
        results[i] = fg_step_run(step, 1, &zeros);
    }
    for (int i = 0; i < 6; i++) {
        expect_same(results[i], threes);
        cr_expect_eq(fg_item(fg_mean(others[i])), i);
    }
}

static fg_tensor mean_of_16_mib(const fg_tensor in[], void *user) {
    (void)user;
    const int64_t columns = fg_numel(in[0]);
    return fg_mean(fg_neg(fg_broadcast_to(in[0], FG_SHAPE((2 << 20) / columns, columns))));
}

DeviceTest(training, graphs_give_their_memory_up_before_it_runs_out) {
    fg_context *tight = open_beside(fg, FG_CONTEXT(.memory_limit = 44 << 20));
    fg_step *step = fg_step_new(tight, mean_of_16_mib, NULL);
    for (int i = 0; i < 12; i++) { /* each run needs 32 MiB, with the dense copy of its broadcast */
        const fg_tensor x = fg_full(tight, FG_F64, FG_SHAPE(1 + i / 4 % 2), i);
        cr_expect_eq(fg_item(fg_step_run(step, 1, &x)), -i);
    }
    close_context(tight);
}

DeviceTest(training, loss_scaling_saves_small_gradients_and_skips_overflows) {
    fg_context *half = open_beside(fg, FG_CONTEXT(.precision = FG_MIXED_F16));
    const fg_tensor weight = fg_require_grad(f32(half, FG_SHAPE(1, 1), 1)), x = f32(half, FG_SHAPE(1, 1), 1);
    fg_optimizer *sgd = fg_sgd(half, 0.25, NULL);
    fg_optimizer_add(sgd, weight, NULL);
    fg_backward(fg_scale(fg_sum(fg_matmul(x, weight)), 1e-8)); /* which f16 would round to 0 */
    expect_values_within(fg_grad(weight), 2e-3, 1e-8);
    fg_zero_grad(weight);
    const double after[] = {1, 1, 0.5}; /* 2 * 65536 and 2 * 32768 overflow f16 */
    for (size_t i = 0; i < COUNT(after); i++) {
        fg_backward(fg_scale(fg_sum(fg_matmul(x, weight)), 2));
        fg_optimizer_step(sgd);
        expect_values(weight, after[i]);
    }
    const fg_tensor wide = fg_require_grad(f64(half, FG_SCALAR, 1));
    fg_backward(fg_scale(wide, 0.1));
    expect_values(fg_grad(wide), 0.1);
    close_context(half);
}

DeviceTest(training, wrong_settings_are_errors) {
    cr_expect_null(fg_sgd(fg, -1, NULL));
    expect_error(fg, FG_INVALID, "learning rate", "-1");
    cr_expect_null(fg_sgd(fg, 0.1, FG_SGD(.nesterov = true)));
    expect_error(fg, FG_INVALID, "nesterov");
    cr_expect_null(fg_adamw(fg, 0.1, FG_ADAMW(.beta2 = 1)));
    expect_error(fg, FG_INVALID, "beta2");
    const slope s = new_slope(fg, 1, NULL);
    fg_optimizer_add(s.optimizer, s.x, NULL);
    expect_error(fg, FG_INVALID, "already");
    fg_optimizer_add(s.optimizer, fg_exp(s.x), NULL);
    expect_error(fg, FG_INVALID, "not a leaf");
    fg_set_learning_rate(s.optimizer, NAN);
    expect_error(fg, FG_INVALID, "nan");
    fg_set_schedule(s.optimizer, FG_SCHEDULE(.decay = FG_COSINE));
    expect_error(fg, FG_INVALID, "steps");
    cr_expect_eq(fg_learning_rate(s.optimizer), 1);
}
