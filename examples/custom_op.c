/* An op of one's own in plain C: softsign, y = x / (1 + |x|), whose derivative is 1 / (1 + |x|)^2. */
#include <fusegrad.h>
#include <math.h>
#include <stdio.h>

static void softsign_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)attrs;
    out[0] = fg_empty(in[0].context, FG_F64, fg_shape_of(in[0]), FG_ROW_MAJOR);
    const double *x = fg_data(in[0], FG_F64, FG_ROW_MAJOR);
    double *y = fg_mutable_data(out[0], FG_F64, FG_ROW_MAJOR);
    if (!x || !y)
        return;
    for (int64_t i = 0, count = fg_numel(in[0]); i < count; i++)
        y[i] = x[i] / (1 + fabs(x[i]));
    fg_save(node, 0, in[0]);
}

/* A backward may be a loop too. One written with ops also gives higher derivatives. */
static void softsign_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    const fg_tensor divisor = fg_add_scalar(fg_abs(fg_saved(node, 0)), 1);
    grad_in[0] = fg_div(grad[0], fg_mul(divisor, divisor));
}

static fg_tensor softsign(const fg_tensor in[], void *user) {
    (void)user;
    static const fg_op op =
        FG_OP(.name = "softsign", .forward = softsign_forward, .backward = softsign_backward, .differentiable = true);
    return fg_apply(&op, 1, in, NULL);
}

int main(void) {
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu"));
    const fg_tensor three = fg_require_grad(fg_full(fg, FG_F64, FG_SCALAR, 3));
    const fg_tensor y = softsign(&three, NULL);
    fg_backward(y);
    printf("softsign(3) = %g, and its derivative is %g\n", fg_item(y), fg_item(fg_grad(three)));

    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F64, FG_SHAPE(4, 5)));
    if (fg_gradcheck(softsign, 1, &x, FG_GRADCHECK(.order = 2)) == FG_OK)
        puts("the first and second derivatives match finite differences");
    return fg_close(fg) == FG_OK ? 0 : 1;
}
