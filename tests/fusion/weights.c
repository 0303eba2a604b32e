/* The weights of many layers share a launch, in forward and in backward, and no program can tell. */
#include "support.h"
#include <string.h>

DeviceSuite(shared_launches);

enum { CHANNELS = 8, FEW = 4, MORE_THAN_A_LAUNCH = 70 };

typedef enum {
    PLAIN,
    OVERWRITES, /* the last layers' tensors, after they were prepared */
    WRITES_RAW, /* through a pointer */
    REPEATS,    /* a layer, so that its gradients are added in the middle of the pass */
    SKIPS,      /* a layer, which must get no gradient */
    FREEZES,
    HOOKS,   /* on a weight, which reads its gradient and overwrites a layer that backward has passed */
    NESTS,   /* a pass inside a hook, which fails and is forgiven */
    PENALTY, /* on a weight, whose gradient is there first */
    QUIRKS
} quirk;

static fg_tensor member(fg_module *net, size_t layer, const char *name) {
    return fg_module_tensor(fg_module_child(net, layer), name);
}

static void overwrite(fg_tensor x) {
    fg_assign(x, fg_scale(fg_detach(x), -0.5));
}

static fg_tensor read_and_overwrite(fg_tensor gradient, void *net) {
    overwrite(member(net, FEW - 1, "weight"));
    return fg_scale(gradient, 3);
}

static fg_tensor refuse(fg_tensor gradient, void *user) {
    (void)user;
    return fg_fail(gradient.context, FG_INVALID, "refused");
}

static fg_tensor fail_and_go_on(fg_tensor gradient, void *user) {
    (void)user;
    const fg_tensor x = fg_require_grad(f32(gradient.context, FG_SCALAR, 1));
    fg_set_hook(x, refuse, NULL);
    fg_backward_with(x, NULL);
    expect_error(gradient.context, FG_INVALID, "refused");
    return FG_NONE;
}

/* The last child is a plain convolution. */
static fg_tensor forward(fg_module *self, fg_tensor x, void *user) {
    const quirk how = *(const quirk *)user;
    for (size_t i = 0; fg_module_child(self, i); i++) {
        if (how == OVERWRITES && i >= FEW - 1)
            overwrite(member(self, i, i == FEW ? "weight" : "beta"));
        if (how == WRITES_RAW && i == FEW - 1 && !fg_is_cuda(x.context))
            *(float *)fg_mutable_data(member(self, i, "alpha"), FG_F32, FG_ROW_MAJOR) += 1;
        if (how != SKIPS || i != 1)
            x = fg_forward(fg_module_child(self, i), x);
        if (how == REPEATS && i == 2)
            x = fg_forward(fg_module_child(self, 1), x);
    }
    return x;
}

static void append_gradient(const char *path, fg_tensor x, fg_tensor_role role, void *user) {
    (void)path, (void)role;
    fg_tensor *all = user;
    if (fg_is_tensor(fg_grad(x)))
        *all = fg_concat(2, (fg_tensor[]){*all, fg_reshape(fg_grad(x), FG_SHAPE(-1))}, 0);
}

/* The loss and every gradient of the second step, when it is known which weights are rounded. The layers have nothing
 * else to fuse, so the bits must be the same. */
static fg_tensor results_of(fg_context *fg, quirk how, int layers, bool fusion) {
    const fg_scope scope = fg_scope_begin(fg);
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .padding = 1);
    fg_set_fusion(fg, fusion);
    fg_set_random_state(fg, (fg_random_state){5, 0});
    fg_module *net = fg_nn_module(fg, FG_MODULE(.forward = forward, .user = &how));
    for (int i = 0; i < layers; i++)
        fg_nn_append(net, NULL, fg_nn_dirac(fg, i ? CHANNELS : 3, CHANNELS, window, NULL));
    fg_nn_append(net, NULL, fg_nn_conv2d(fg, CHANNELS, 5, FG_NO_BIAS, window));
    fg_set_frozen(fg_module_child(net, 2), how == FREEZES);
    if (how == HOOKS || how == NESTS)
        fg_set_hook(member(net, 1, "weight"), how == HOOKS ? read_and_overwrite : fail_and_go_on, net);
    const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(2, 3, 4, 5));
    fg_tensor loss = FG_NONE;
    for (int step = 0; step < 2; step++) {
        loss = fg_mean(fg_sin(fg_cast(fg_forward(net, x), FG_F32)));
        if (how == PENALTY)
            loss = fg_add(loss, fg_sum(fg_sin(member(net, 2, "weight"))));
        fg_backward_with(loss, NULL);
    }
    cr_expect_eq(fg_is_tensor(fg_grad(member(net, 1, "beta"))), how != SKIPS);
    fg_tensor all = fg_reshape(fg_detach(loss), FG_SHAPE(1));
    fg_module_visit(net, append_gradient, &all);
    fg_module_free(net);
    return fg_scope_return(scope, all);
}

DeviceTest(shared_launches, give_the_bits_of_separate_ones_whatever_the_program_does) {
    const fg_precision precisions[] = {FG_SINGLE, FG_MIXED_BF16, FG_MIXED_F16};
    for (size_t i = 0; i < COUNT(precisions); i++) {
        fg_context *own = open_beside(fg, FG_CONTEXT(.precision = precisions[i]));
        const size_t before = fg_memory(own, FG_BYTES_LIVE);
        for (quirk how = PLAIN; how < QUIRKS; how++) {
            const fg_scope scope = fg_scope_begin(own);
            const int layers = how == PLAIN ? MORE_THAN_A_LAUNCH : FEW;
            const fg_tensor shared = results_of(own, how, layers, true);
            const char *difference = tensors_differ(shared, results_of(own, how, layers, false), 0);
            cr_expect_null(difference, "precision %zu, quirk %d: %s", i, (int)how, difference ? difference : "");
            fg_scope_end(scope);
        }
        cr_expect_eq(fg_memory(own, FG_BYTES_LIVE), before);
        close_context(own);
    }
}

static fg_tensor note_live_bytes(fg_module *self, fg_tensor x, void *bytes) {
    *(size_t *)bytes = fg_memory(x.context, FG_BYTES_LIVE);
    return fg_forward(fg_module_child(self, 0), x);
}

DeviceTest(shared_launches, a_dirac_weight_is_built_before_its_layer_runs_and_only_once) {
    const size_t weight_bytes = sizeof(float) * 64 * 64 * 9;
    size_t at_start;
    fg_module *net = fg_nn_module(fg, FG_MODULE(.forward = note_live_bytes, .user = &at_start));
    fg_nn_append(net, NULL, fg_nn_dirac(fg, 64, 64, FG_WINDOW(.kernel = 3, .padding = 1), NULL));
    const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(1, 64, 1, 1));
    const size_t before = fg_memory(fg, FG_BYTES_LIVE);
    fg_forward(net, fg_require_grad(x));
    cr_expect_geq(at_start, before + weight_bytes);
    cr_expect_lt(fg_memory(fg, FG_BYTES_LIVE), before + 2 * weight_bytes);
}
