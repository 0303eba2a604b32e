/* The op `chain`: plain ops in a module, which reach the fused kernels that no single call does.
 *
 *     with `residual`   activation(norm(x) * gate + y), and with `shortcut` y has a norm of its own
 *     with `scaled`     batch norm of the convolution of activation(norm(x)) with y; the gate is that norm's weight
 *     with `expanded`   e is the 1x1 convolution of relu(norm(x)) with y; then the depthwise convolution of
 *                       activation(batch norm(e)). A row of the gate has that norm's weight and bias, and the taps.
 *     else              v = activation(norm(x)) * gate; then its mean with `pool`, its max pool with `maximum`, or else
 *                       its convolution with y if there is a `kernel`; plus batch norm of those two with `measure`
 *
 * The gate is in the place of the bias, and the case's y is its shape. With `twice` the result is the chain plus half
 * of a second one, so that x has two readers. */
#include "cases.h"

static fg_tensor activate(const op_case *c, fg_tensor x) {
    if (c->activation == FG_NCRELU)
        return fg_ncrelu(x);
    for (size_t i = 0; i < case_activation_count(); i++) {
        const case_op *op = case_activation_at(i);
        if (op->activation == c->activation)
            return op->unary ? op->unary(x) : op->with_number(x, c->slope != 0 ? c->slope : 0.01);
    }
    return x;
}

static fg_tensor normed(fg_tensor x, fg_tensor mean, fg_tensor variance, fg_tensor weight, fg_tensor bias) {
    return fg_affine_act(x, FG_NORM(.mean = mean, .variance = variance, .weight = weight, .bias = bias), FG_NONE);
}

static fg_tensor gated(fg_tensor x, fg_tensor gate) {
    return fg_is_tensor(gate) ? fg_mul(x, gate) : x;
}

/* z itself is added, or the gradients of all that only shifts z would cancel to rounding errors */
static fg_tensor measured(const op_case *c, fg_tensor z) {
    if (!c->measure)
        return z;
    return fg_add(z, fg_batch_norm(z, FG_NONE, FG_NONE, FG_NONE, FG_NONE, true, FG_BATCH_NORM(.epsilon = 1)));
}

static fg_tensor expanded(const op_case *c, fg_tensor x, fg_tensor weight, fg_tensor rows) {
    const fg_tensor gamma = fg_reshape(fg_slice(rows, 1, 0, 1, 1), FG_SHAPE(-1));
    const fg_tensor beta = fg_reshape(fg_slice(rows, 1, 1, 2, 1), FG_SHAPE(-1));
    const fg_tensor taps = fg_reshape(fg_slice(rows, 1, 2, INT64_MAX, 1),
                                      FG_SHAPE(-1, 1, case_along(c->kernel, 0, 1), case_along(c->kernel, 1, 1)));
    const fg_window_options window = case_window(c);
    const fg_tensor e = fg_conv2d(c->norm ? fg_relu(x) : x, weight, FG_NONE, NULL);
    const fg_tensor u = fg_batch_norm(e, FG_NONE, FG_NONE, gamma, beta, true, FG_BATCH_NORM(.epsilon = 1));
    return measured(c, fg_conv2d_depthwise(activate(c, u), taps, FG_NONE, &window));
}

static fg_tensor chain(const op_case *c, const fg_tensor in[]) {
    const fg_tensor y = in[CASE_Y], gate = in[CASE_BIAS], mean = in[CASE_MEAN], variance = in[CASE_VARIANCE];
    const fg_tensor weight = in[CASE_NORM_WEIGHT], bias = in[CASE_NORM_BIAS];
    const fg_tensor u = c->norm ? normed(in[CASE_X], mean, variance, weight, bias) : in[CASE_X];
    if (c->expanded)
        return expanded(c, u, y, gate);
    if (c->residual) /* the shortcut's norm has the same vectors in other roles, so that a mix-up shows */
        return activate(c, fg_add(gated(u, gate), c->shortcut ? normed(y, bias, fg_sqrt(variance), mean, weight) : y));
    const fg_tensor v = gated(activate(c, u), c->scaled ? FG_NONE : gate);
    if (c->pool)
        return fg_mean_over(v, FG_AXES(2, 3), c->keep);
    if (!c->kernel.rank)
        return v;
    const fg_window_options window = case_window(c);
    const fg_tensor z = c->maximum ? fg_max_pool2d(v, &window) : fg_conv2d(v, y, FG_NONE, &window);
    if (c->scaled)
        return fg_batch_norm(z, FG_NONE, FG_NONE, gate, FG_NONE, true, FG_BATCH_NORM(.epsilon = 1));
    return measured(c, z);
}

typedef struct {
    const op_case *c;
    const fg_tensor *in;
} arguments;

static fg_tensor forward(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)x;
    const arguments *call = user;
    const fg_tensor first = chain(call->c, call->in);
    return call->c->twice ? fg_add(first, fg_scale(chain(call->c, call->in), 0.5)) : first;
}

void case_call_chain(const op_case *c, const fg_tensor in[], fg_tensor out[]) {
    arguments call = {c, in};
    if (c->unfused) {
        out[0] = forward(NULL, in[CASE_X], &call);
        return;
    }
    fg_module *module = fg_nn_module(in[CASE_X].context, FG_MODULE(.forward = forward, .user = &call));
    out[0] = fg_forward(module, in[CASE_X]);
    fg_module_free(module);
}
