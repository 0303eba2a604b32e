/* Learns that y = 3x + 1. */
#include <fusegrad.h>

int main(void) {
    fg_context *fg = fg_open(NULL); /* on a GPU, if there is one */
    fg_module *line = fg_nn_linear(fg, 1, 1, FG_WITH_BIAS);
    fg_optimizer *sgd = fg_sgd(fg, 0.1, NULL);
    fg_optimizer_add_module(sgd, line, NULL);
    for (int i = 0; i < 100; i++) {
        const fg_scope step = fg_scope_begin(fg); /* owns this step's tensors */
        const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(32, 1));
        fg_backward(fg_mse_loss(fg_forward(line, x), fg_add_scalar(fg_scale(x, 3), 1)));
        fg_optimizer_step(sgd);
        fg_scope_end(step);
    }
    printf("y = %.2fx + %.2f\n", fg_item(fg_module_tensor(line, "weight")), fg_item(fg_module_tensor(line, "bias")));
    return fg_close(fg) != FG_OK; /* errors stick, so one check is enough */
}
