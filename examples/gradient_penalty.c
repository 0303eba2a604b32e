/* Trains a small critic with the gradient penalty of WGAN-GP, which needs the gradient of a gradient through a
 * depthwise convolution. The penalty pulls the norm of the critic's slope at each image towards 1. */
#include <fusegrad.h>

/* mean((|d critic / d x| - 1)^2) */
static fg_tensor penalty(fg_module *critic, fg_tensor images) {
    const fg_tensor x = fg_require_grad(fg_detach(images));
    fg_tensor slope;
    fg_gradients(fg_sum(fg_forward(critic, x)), 1, &x, &slope, FG_GRADIENT(.differentiable = true));
    const fg_tensor norm = fg_sqrt(fg_sum_over(fg_pow(slope, 2), FG_AXES(1, 2, 3), false));
    return fg_mean(fg_pow(fg_add_scalar(norm, -1), 2));
}

int main(void) {
    fg_context *fg = fg_open(NULL);
    fg_module *critic = fg_nn_sequential(fg);
    fg_nn_append(critic, "depthwise", fg_nn_depthwise(fg, 3, FG_WITH_BIAS, FG_WINDOW(.kernel = 3, .padding = 1)));
    fg_nn_append(critic, "act", fg_nn_function(fg, "silu", fg_silu));
    fg_nn_append(critic, "flatten", fg_nn_flatten(fg));
    fg_nn_append(critic, "score", fg_nn_linear(fg, 3 * 8 * 8, 1, FG_NO_BIAS));
    fg_optimizer *adamw = fg_adamw(fg, 0.005, NULL);
    fg_optimizer_add_module(adamw, critic, NULL);

    const fg_shape shape = FG_SHAPE(32, 3, 8, 8);
    double last_penalty = 1;
    for (int step = 0; step <= 200; step++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_tensor real = fg_add_scalar(fg_randn(fg, FG_F32, shape), 0.25), fake = fg_randn(fg, FG_F32, shape);
        const fg_tensor share = fg_uniform(fg, FG_F32, FG_SHAPE(32, 1, 1, 1), 0, 1);
        const fg_tensor between = fg_add(fake, fg_mul(share, fg_sub(real, fake)));
        const fg_tensor distance = fg_mean(fg_sub(fg_forward(critic, real), fg_forward(critic, fake)));
        const fg_tensor steepness = penalty(critic, between);
        fg_backward(fg_sub(fg_scale(steepness, 10), distance));
        fg_optimizer_step(adamw);
        last_penalty = fg_item(steepness);
        if (step % 40 == 0)
            printf("step %3d: distance %6.3f, penalty %.4f\n", step, fg_item(distance), last_penalty);
        fg_scope_end(scope);
    }
    return fg_close(fg) != FG_OK || !(last_penalty < 0.1);
}
