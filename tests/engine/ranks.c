/* The calls of ranks.h without MPI: alone, and over a transport of the test's own. tests/dist has real ranks. */
#include "support.h"
#include <string.h>

/* Its other rank is a twin, so a sum doubles. */
typedef struct {
    struct {
        void *values;
        int64_t count;
        fg_dtype dtype;
    } sums[16];
    int pending;
    char events[64];
} twin;

static void note(twin *self, char event) {
    self->events[strlen(self->events)] = event;
}

static void begin_sum(void *values, int64_t count, fg_dtype dtype, bool on_gpu, void *user) {
    twin *self = user;
    cr_assert(!on_gpu && self->pending < 16);
    self->sums[self->pending].values = values;
    self->sums[self->pending].count = count;
    self->sums[self->pending++].dtype = dtype;
    note(self, 'b');
}

static void finish_sums(void *user) {
    twin *self = user;
    for (int k = 0; k < self->pending; k++)
        for (int64_t i = 0; i < self->sums[k].count; i++)
            if (self->sums[k].dtype == FG_F64)
                ((double *)self->sums[k].values)[i] *= 2;
            else
                ((float *)self->sums[k].values)[i] *= 2;
    self->pending = 0;
    note(self, 'f');
}

#define TWIN(self) FG_TRANSPORT(.rank_count = 2, .begin_sum = begin_sum, .finish_sums = finish_sums, .user = self)

static fg_context *open_twin(twin *self) {
    fg_context *fg = open_device("cpu");
    fg_set_transport(fg, TWIN(self));
    return fg;
}

static fg_tensor note_layer(fg_tensor gradient, void *self) {
    (void)gradient;
    note(self, '.');
    return FG_NONE;
}

Test(ranks, buckets_begin_between_the_layers_of_backward) {
    twin other = {0};
    fg_context *fg = open_twin(&other);
    fg_module *net = fg_nn_sequential(fg);
    fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(2, 256));
    for (int i = 0; i < 4; i++) {
        fg_module *layer = fg_nn_append(net, NULL, fg_nn_linear(fg, 256, 256, FG_NO_BIAS));
        x = fg_set_hook(fg_forward(layer, x), note_layer, &other);
    }
    fg_backward_over_ranks(net, fg_mean(x), 2);
    cr_expect_str_eq(other.events, "bf..b.b.bf"); /* the loss; then half of the layers, a quarter, and the rest */
    close_context(fg);
}

static fg_tensor triple(fg_tensor gradient, void *user) {
    (void)user;
    return fg_scale(gradient, 3);
}

Test(ranks, backward_keeps_the_rules_of_fg_backward) {
    twin other = {0};
    fg_context *fg = open_twin(&other);
    fg_module *net = fg_nn_sequential(fg);
    const fg_tensor tied = fg_nn_register(net, "a", f32(fg, FG_SHAPE(2), 1, 2), FG_PARAMETER);
    fg_nn_register(fg_nn_append(net, "child", fg_nn_sequential(fg)), "a", tied, FG_PARAMETER);
    const fg_tensor hooked = fg_nn_register(net, "b", f32(fg, FG_SHAPE(2), 3, 4), FG_PARAMETER);
    const fg_tensor unused = fg_nn_register(net, "c", f32(fg, FG_SHAPE(1), 5), FG_PARAMETER);
    cr_expect_eq(fg_parameter_count(net), 5);
    fg_set_hook(hooked, triple, NULL);
    for (int pass = 1; pass <= 2; pass++) {
        expect_values(fg_backward_over_ranks(net, fg_sum(fg_mul(fg_mul(tied, tied), hooked)), 7), 19);
        expect_values(fg_grad(tied), 6 * pass, 16 * pass);
        expect_values(fg_grad(hooked), 3 * pass, 12 * pass);
        expect_values(fg_grad(unused), 0);
    }
    fg_backward_over_ranks(net, fg_log(fg_scale(fg_sum(tied), 0)), 7);
    expect_error(fg, FG_INVALID, "not finite");
    expect_values(fg_grad(tied), 12, 32);
    fg_backward_over_ranks(net, tied, 1);
    expect_error(fg, FG_INVALID, "[2]", "not one element");
    fg_backward_over_ranks(net, fg_sum(tied), -1);
    expect_error(fg, FG_INVALID, "count is negative");
    close_context(fg);
}

static fg_tensor run_inner_pass(fg_tensor gradient, void *parameter) {
    (void)gradient;
    const fg_tensor w = *(const fg_tensor *)parameter;
    const bool recording = fg_set_recording(w.context, true);
    fg_backward_with(fg_sum(w), NULL);
    fg_set_recording(w.context, recording);
    return FG_NONE;
}

/* As an op does that computes its forward again in backward. */
Test(ranks, a_parameter_may_get_one_gradient_from_an_inner_pass) {
    twin other = {0};
    fg_context *fg = open_twin(&other);
    fg_module *net = fg_nn_sequential(fg);
    fg_tensor w = fg_nn_register(net, "w", f32(fg, FG_SHAPE(2), 1, 2), FG_PARAMETER);
    const fg_tensor x = fg_require_grad(f32(fg, FG_SHAPE(1), 3));
    fg_backward_over_ranks(net, fg_set_hook(fg_sum(x), run_inner_pass, &w), 1);
    expect_values(fg_grad(w), 2, 2);
    const fg_tensor first = fg_set_hook(fg_scale(x, 2), run_inner_pass, &w);
    fg_backward_over_ranks(net, fg_set_hook(fg_sum(first), run_inner_pass, &w), 1);
    expect_error(fg, FG_UNSUPPORTED, "[2]", "second gradient");
    close_context(fg);
}

Test(ranks, a_context_without_a_transport_is_rank_0_of_1) {
    fg_context *fg = open_device("cpu");
    fg_module *net = fg_nn_sequential(fg);
    const fg_tensor w = fg_nn_register(net, "w", f32(fg, FG_SHAPE(2), 1, 2), FG_PARAMETER);
    cr_expect(fg_rank(fg) == 0 && fg_rank_count(fg) == 1 && fg_replicate(net) == FG_OK);
    expect_values(fg_sum_over_ranks(w), 1, 2);
    expect_values(fg_backward_over_ranks(net, fg_sum(fg_mul(w, w)), 3), 5);
    expect_values(fg_grad(w), 2, 4);
    fg_sum_over_ranks(fg_cast(fg_detach(w), FG_U8));
    expect_error(fg, FG_INVALID, "u8");
    close_context(fg);
}

Test(ranks, a_transport_is_checked) {
    fg_context *fg = open_device("cpu");
    fg_set_transport(fg, FG_TRANSPORT(.rank = 2, .rank_count = 2));
    expect_error(fg, FG_INVALID, "no rank 2 of 2");
    fg_set_transport(fg, FG_TRANSPORT(.rank_count = 1));
    expect_error(fg, FG_INVALID, "begin_sum");
    fg_nn_sequential(fg);
    fg_set_transport(fg, TWIN(NULL));
    expect_error(fg, FG_INVALID, "must be new");
    close_context(fg);
}
