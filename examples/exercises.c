/* Marks the exercises of docs/tutorial. Each is the backward rule of an op whose forward is given here; write yours
 * in exercises/answers.h. */
#include <fusegrad.h>

#ifndef ANSWERS
#define ANSWERS "exercises/answers.h"
#endif
#include ANSWERS

static fg_tensor formula(int exercise, fg_tensor a, fg_tensor b) {
    switch (exercise) {
    case 1: return fg_add(fg_mul(a, b), fg_tanh(a));
    case 2: return fg_div(fg_sub(a, b), b);
    case 3: return fg_sigmoid(fg_add(a, b));
    case 4: return fg_matmul(a, b);
    case 5: return fg_silu(fg_mul(a, b));
    default: return fg_mul(a, fg_sigmoid(fg_mul(a, b)));
    }
}

static void forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const int exercise = *(const int *)attrs;
    out[0] = formula(exercise, in[0], in[1]);
    fg_save(node, 0, exercise == 3 ? out[0] : in[0]);
    fg_save(node, 1, exercise == 3 ? FG_NONE : in[1]);
}

static void backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const fg_tensor g = grad[0], a = fg_saved(node, 0), b = fg_saved(node, 1);
    switch (*(const int *)attrs) {
    case 1: exercise_1(g, a, b, &grad_in[0], &grad_in[1]); break;
    case 2: exercise_2(g, a, b, &grad_in[0], &grad_in[1]); break;
    case 3: exercise_3(g, a, &grad_in[0], &grad_in[1]); break;
    case 4: exercise_4(g, a, b, &grad_in[0], &grad_in[1]); break;
    case 5: exercise_5(g, a, b, &grad_in[0], &grad_in[1]); break;
    default: exercise_6(g, a, b, &grad_in[0], &grad_in[1]);
    }
}

static fg_tensor apply(const fg_tensor in[], void *exercise) {
    static const fg_op op =
        FG_OP(.name = "your op", .attrs_size = sizeof(int), .forward = forward, .backward = backward);
    return fg_apply(&op, 2, in, exercise);
}

static fg_tensor swish_layer(fg_module *self, fg_tensor x, void *exercise) {
    return apply((const fg_tensor[]){x, fg_module_tensor(self, "beta")}, exercise);
}

static fg_status check_in_a_network(fg_context *fg, int *exercise) {
    fg_module *net = fg_nn_sequential(fg);
    fg_nn_append(net, "conv", fg_nn_conv2d(fg, 1, 4, FG_WITH_BIAS, FG_WINDOW(.kernel = 3)));
    fg_module *swish =
        fg_nn_append(net, "swish", fg_nn_module(fg, FG_MODULE(.forward = swish_layer, .user = exercise)));
    fg_nn_register(swish, "beta", fg_full(fg, FG_F32, FG_SCALAR, 1.5), FG_PARAMETER);
    fg_nn_append(net, "pool", fg_nn_global_avg_pool(fg));
    return fg_gradcheck_module(net, fg_randn(fg, FG_F32, FG_SHAPE(2, 1, 5, 5)), NULL);
}

static fg_status check(fg_context *fg, int exercise) {
    if (exercise == 6)
        return check_in_a_network(fg, &exercise);
    const fg_shape a = exercise == 1 ? FG_SCALAR : FG_SHAPE(3, 3), b = exercise == 2 || exercise == 5 ? FG_SHAPE(3) : a;
    const fg_tensor in[] = {fg_require_grad(fg_set_name(fg_randn(fg, FG_F64, a), "a")),
                            fg_require_grad(fg_set_name(fg_uniform(fg, FG_F64, b, 1, 2), "b"))};
    return fg_gradcheck(apply, 2, in, FG_GRADCHECK(.user = &exercise));
}

static void print_error(fg_status status, const char *message, void *user) {
    (void)status, (void)user;
    puts(message);
}

int main(void) {
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .on_error = print_error));
    for (int exercise = 1; exercise <= 6; exercise++) {
        printf("exercise %d: ", exercise);
        if (check(fg, exercise) == FG_OK)
            puts("right");
        fg_clear_error(fg);
    }
    return fg_close(fg) != FG_OK;
}
