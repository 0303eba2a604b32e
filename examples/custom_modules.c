/* Modules of your own: a squeeze-and-excite block inside a residual block, summarised and checked. */
#include <fusegrad.h>

/* x * gate(the mean of each channel) */
static fg_tensor excite_forward(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    const fg_tensor gate = fg_forward(fg_module_find(self, "gate"), fg_mean_over(x, FG_AXES(2, 3), true));
    return fg_mul(x, fg_hard_sigmoid(gate));
}

static fg_module *squeeze_and_excite(fg_context *fg, int channels) {
    fg_module *block = fg_nn_module(fg, FG_MODULE(.kind = "squeeze_excite", .forward = excite_forward));
    fg_module *gate = fg_nn_append(block, "gate", fg_nn_sequential(fg));
    fg_nn_append(gate, "squeeze", fg_nn_conv2d(fg, channels, channels / 4, FG_WITH_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(gate, "act", fg_nn_function(fg, "silu", fg_silu));
    fg_nn_append(gate, "excite", fg_nn_conv2d(fg, channels / 4, channels, FG_WITH_BIAS, FG_WINDOW(.kernel = 1)));
    return block;
}

/* relu(x + gain * branch(x)), with a gain that is learnt */
static fg_tensor residual_forward(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    const fg_tensor branch = fg_forward(fg_module_find(self, "branch"), x);
    return fg_relu(fg_add(x, fg_mul(branch, fg_module_tensor(self, "gain"))));
}

static fg_module *residual(fg_context *fg, int channels) {
    fg_module *block = fg_nn_module(fg, FG_MODULE(.kind = "gained_residual", .forward = residual_forward));
    fg_nn_register(block, "gain", fg_full(fg, fg_default_dtype(fg), FG_SCALAR, 0.5), FG_PARAMETER);
    fg_module *branch = fg_nn_append(block, "branch", fg_nn_sequential(fg));
    fg_nn_append(branch, "conv",
                 fg_nn_conv2d(fg, channels, channels, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .padding = 1)));
    fg_nn_append(branch, "bn", fg_nn_batch_norm(fg, channels, NULL));
    fg_nn_append(branch, "se", squeeze_and_excite(fg, channels));
    return block;
}

int main(void) {
    fg_context *fg = fg_open(NULL);
    fg_module *block = residual(fg, 8);
    const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(2, 8, 5, 5));
    fg_module_summary(block, fg_shape_of(x), stdout);
    if (fg_gradcheck_module(block, x, FG_GRADCHECK(.fast = true)) == FG_OK)
        puts("its gradients are right");
    return fg_close(fg) != FG_OK;
}
