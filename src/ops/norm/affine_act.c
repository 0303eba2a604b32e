/* The reader's half of batch norm as a pass of its own, with whatever that pass can do besides:
 *     y = activation(norm(x) * gate + norm(residual)),  or with no residual  y = activation(norm(x)) * gate */
#include "norm.h"
#include "ops/op.h"

enum { RESIDUAL_MEAN = FGI_RESIDUAL + FGI_NORM_MEAN, SAVED_Y = FGI_PASS_INPUTS, SAVED_STASH };

static bool has_input(const fg_node *node, int index) {
    return fg_input_shape(node, index).rank >= 0;
}

static fgi_affine_act_args affine_act_args(const fg_node *node, const fg_tensor in[], const fgi_pass_attrs *pass) {
    const int64_t channels = fg_shape_of(in[FGI_X]).dims[1];
    return (fgi_affine_act_args){.dtype = fg_dtype_of(in[FGI_X]),
                                 .rows = channels > 0 ? fg_numel(in[FGI_X]) / channels : 0,
                                 .channels = channels,
                                 .x = fgi_in(in[FGI_X], FG_CHANNELS_LAST),
                                 .split = pass->norm.activation.kind == FG_NCRELU,
                                 .norm = fgi_norm_of(in, &pass->norm),
                                 .has_residual = has_input(node, FGI_RESIDUAL),
                                 .residual = fgi_in(in[FGI_RESIDUAL], FG_CHANNELS_LAST),
                                 .residual_norm = fgi_norm_of(in + FGI_RESIDUAL, &pass->residual_norm)};
}

static void affine_act_forward(fg_node *node, const fg_tensor given[], fg_tensor out[], const void *attrs) {
    const fgi_pass_attrs *pass = attrs;
    fg_tensor in[FGI_PASS_INPUTS] = {FG_NONE};
    memcpy(in, given, (size_t)node->input_count * sizeof *in);
    fg_shape shape = fg_shape_of(in[FGI_X]);
    fgi_affine_act_args args = affine_act_args(node, in, pass);
    args.gate = fgi_gate_of(in[FGI_GATE], shape, false, NULL);
    shape.dims[1] *= args.split ? 2 : 1;
    args.y = fgi_out(node->context, &out[0], args.dtype, shape, FG_CHANNELS_LAST);
    fgi_device *device = &node->context->device;
    const size_t stash_bytes = node->recorded ? FGI_PICK(device, affine_act_stash_bytes)(device, &args) : 0;
    fg_tensor stash = FG_NONE;
    if (stash_bytes > 0)
        args.stash = fgi_out(node->context, &stash, FG_U8, FG_SHAPE((int64_t)stash_bytes), FG_ROW_MAJOR);
    if (args.rows > 0)
        FGI_LAUNCH(node->context, affine_act_forward, &args);

    const bool is_clamp = fgi_class_of(args.norm.activation.kind).is_clamp;
    const bool y_tells_slope = is_clamp && args.norm.activation.kind != FG_IDENTITY;
    /* After a bias, backward needs nothing but that slope. So y, which the next op often saves anyway, stands in for x,
     * with the mean's zeros for a bias. */
    if (y_tells_slope && pass->norm.only_bias && !args.gate.values)
        in[FGI_X] = out[0], in[FGI_NORM_BIAS] = in[FGI_NORM_MEAN];
    if (is_clamp && !args.residual_norm.mean)
        in[FGI_RESIDUAL] = FG_NONE;
    fg_save(node, SAVED_STASH, stash);
    fg_save(node, SAVED_Y, args.has_residual && y_tells_slope ? out[0] : FG_NONE);
    for (int i = 0; i < FGI_PASS_INPUTS; i++)
        fg_save(node, i, in[i]);
}

/* What the backward kernel does, through ops. */
static void compose_backward(const fg_node *node, const fg_tensor in[], const fgi_pass_attrs *pass, fg_tensor g,
                             fg_tensor grad_in[]) {
    const fgi_activation activation = pass->norm.activation;
    const bool has_residual = has_input(node, FGI_RESIDUAL);
    fgi_pass_attrs linear = *pass;
    linear.norm.activation = (fgi_activation){.kind = FG_IDENTITY};
    if (has_residual && activation.kind != FG_IDENTITY) {
        const fg_tensor y = fg_saved(node, SAVED_Y);
        g = fgi_times_slope(g, fgi_given(y) ? y : fgi_norm_pass(in, &linear), activation);
    }
    grad_in[FGI_RESIDUAL] = g;
    if (has_input(node, RESIDUAL_MEAN) && fgi_norm_needs_grad(node, FGI_RESIDUAL))
        fgi_compose_norm_gradients(in + FGI_RESIDUAL, &pass->residual_norm, g, grad_in + FGI_RESIDUAL);
    const fgi_norm_attrs *before_gate = has_residual ? &linear.norm : &pass->norm;
    if (fg_needs_grad(node, FGI_GATE))
        grad_in[FGI_GATE] = fgi_sum_to(fg_mul(g, fgi_apply_norm(in, before_gate)), fg_shape_of(in[FGI_GATE]));
    if (fgi_norm_needs_grad(node, FGI_X))
        fgi_compose_reader_gradients(in, before_gate, fgi_given(in[FGI_GATE]) ? fg_mul(g, in[FGI_GATE]) : g, grad_in);
}

/* For the gradient of the sum, which takes the place of g if nobody else holds that */
static void *sum_gradient_out(const fg_node *node, fg_tensor g, fg_tensor *k) {
    if (!fgi_may_share_gradients(node->context) || !fgi_may_overwrite(fgi_peek(g)))
        return fgi_out(node->context, k, fg_dtype_of(g), fg_shape_of(g), FG_CHANNELS_LAST);
    *k = g;
    return fgi_write(fgi_peek(g));
}

/* Can one tensor, less the norms' factors, be the gradient of both x and the residual? */
static bool leaves_factors(const fg_node *node, const fgi_affine_act_args *args) {
    const fg_activation activation = args->norm.activation.kind;
    const bool h_is_stored = activation == FG_IDENTITY || fg_needs_grad(node, FGI_RESIDUAL);
    if (!h_is_stored || !fgi_class_of(activation).is_clamp || args->split || args->gate.values ||
        !fgi_may_leave_factor(node, FGI_X))
        return false;
    if (args->residual_norm.mean)
        return fgi_may_leave_factor(node, FGI_RESIDUAL);
    /* The writer of x could not add to the residual's gradient in place while it reads that. */
    const fg_node *residual = node->inputs[FGI_RESIDUAL].node;
    return !residual || residual != node->inputs[FGI_X].node->inputs[FGI_X].node;
}

static void backward_without_factors(const fg_node *node, fgi_affine_act_args *args, fg_tensor g, fg_tensor grad_in[]) {
    fgi_norm *const norms[] = {&args->norm, &args->residual_norm};
    fg_tensor factors[2], k = g;
    for (int i = 0; i < 2 && norms[i]->mean; i++) {
        norms[i]->factor =
            fgi_out(node->context, &factors[i], fgi_wide_type(args->dtype), FG_SHAPE(args->channels), FG_ROW_MAJOR);
        fgi_norm_gradients(node, i * FGI_RESIDUAL, grad_in, norms[i], false);
    }
    if (args->norm.activation.kind != FG_IDENTITY)
        args->d_residual = sum_gradient_out(node, g, &k);
    FGI_LAUNCH(node->context, affine_act_backward, args);
    grad_in[FGI_X] = grad_in[FGI_RESIDUAL] = k;
    for (int i = 0; i < 2 && norms[i]->mean; i++)
        fgi_leave_factor(node, i * FGI_RESIDUAL, factors[i], grad_in);
}

static void affine_act_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const fgi_pass_attrs *pass = attrs;
    fg_tensor in[FGI_PASS_INPUTS];
    for (int i = 0; i < FGI_PASS_INPUTS; i++)
        in[i] = fg_saved(node, i);
    if (fgi_recording(node) || fg_numel(grad[0]) == 0 || !fgi_norm_needs_grad(node, FGI_X)) {
        compose_backward(node, in, pass, grad[0], grad_in);
        return;
    }
    const bool gate_needs_grad = fg_needs_grad(node, FGI_GATE);
    fgi_affine_act_args args = affine_act_args(node, in, pass);
    args.gate = fgi_gate_of(in[FGI_GATE], fg_shape_of(in[FGI_X]), false, gate_needs_grad ? &grad_in[FGI_GATE] : NULL);
    args.y = (void *)fgi_in(fg_saved(node, SAVED_Y), FG_CHANNELS_LAST);
    args.dy = fgi_in(grad[0], FG_CHANNELS_LAST);
    args.stash = (void *)fgi_in(fg_saved(node, SAVED_STASH), FG_ROW_MAJOR);
    if (leaves_factors(node, &args)) {
        backward_without_factors(node, &args, grad[0], grad_in);
        return;
    }
    args.dx = fgi_norm_gradients(node, FGI_X, grad_in, &args.norm, false);
    if (args.residual_norm.mean)
        args.d_residual = fgi_norm_gradients(node, FGI_RESIDUAL, grad_in, &args.residual_norm, false);
    else if (pass->norm.activation.kind == FG_IDENTITY)
        grad_in[FGI_RESIDUAL] = grad[0];
    else if (fg_needs_grad(node, FGI_RESIDUAL))
        args.d_residual = sum_gradient_out(node, grad[0], &grad_in[FGI_RESIDUAL]);
    FGI_LAUNCH(node->context, affine_act_backward, &args);
    if (gate_needs_grad)
        grad_in[FGI_GATE] = fgi_gate_gradient(grad_in[FGI_GATE], in[FGI_GATE]);
}

fg_tensor fgi_norm_pass(const fg_tensor in[FGI_PASS_INPUTS], const fgi_pass_attrs *attrs) {
    const bool is_long = fgi_given(in[RESIDUAL_MEAN]) || fgi_given(in[FGI_GATE]);
    fg_op op = FGI_OP("affine_act", fgi_pass_attrs, affine_act_forward, affine_act_backward, fgi_describe_norm);
    op.fused = attrs->norm.activation.kind != FG_IDENTITY || fgi_given(in[FGI_RESIDUAL]) || is_long;
    return fg_apply(&op, is_long ? FGI_PASS_INPUTS : FGI_RESIDUAL + 1, in, attrs);
}

fg_tensor fgi_apply_norm(const fg_tensor in[], const fgi_norm_attrs *attrs) {
    return fgi_norm_pass((const fg_tensor[FGI_PASS_INPUTS]){in[0], in[1], in[2], in[3], in[4]},
                         &(fgi_pass_attrs){.norm = *attrs});
}

static fg_tensor run_alone(const fg_tensor in[], const void *attrs) {
    return fgi_apply_norm(in, attrs);
}

fgi_request fgi_norm_request(const char *name, const fg_tensor in[], const fgi_norm_attrs *attrs) {
    fgi_request request = {.kind = FGI_NORM_OP,
                           .name = name,
                           .run = run_alone,
                           .attrs = attrs,
                           .attrs_size = sizeof *attrs,
                           .dtype = fg_dtype_of(in[FGI_X]),
                           .shape = fg_shape_of(in[FGI_X]),
                           .layout = FG_CHANNELS_LAST};
    memcpy(request.in, in, FGI_NORM_INPUTS * sizeof *in);
    return request;
}

fg_tensor fgi_affine_act(const char *name, fg_tensor z, const fg_norm_options *norm, fg_tensor residual) {
    fg_context *fg = FGI_CONTEXT_OF(z, residual);
    const fgi_tensor *x = fgi_ranked_argument(fg, name, "z", z, "[N,C,...]");
    const fgi_tensor *added = fgi_given(residual) ? fgi_float_argument(fg, name, "residual", residual) : x;
    if (!x || !added || !fgi_check_types(name, "z", z, "residual", residual))
        return fgi_failed(fg);
    if (!fgi_same_shape(&x->shape, &added->shape))
        return fg_fail(fg, FG_INVALID, "%s: z is %s and residual %s; they must have one shape", name, FGI_TEXT_OF(z),
                       FGI_TEXT_OF(residual));
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor in[FGI_PASS_INPUTS] = {fgi_as_channels_last(z, x->dtype)};
    fgi_norm_attrs attrs;
    if (fg->status != FG_OK || !fgi_read_norm(name, norm, in, &attrs))
        return fg_scope_return(scope, fgi_failed(fg));
    if (attrs.activation.kind == FG_NCRELU && fgi_given(residual))
        fg_fail(fg, FG_INVALID, "%s: FG_NCRELU takes no residual", name);
    in[FGI_RESIDUAL] = fgi_as(residual, x->dtype);
    if (fgi_given(residual) || attrs.activation.kind == FG_NCRELU) /* no kernel can do more with these */
        return fg_scope_return(scope, fgi_norm_pass(in, &(fgi_pass_attrs){.norm = attrs}));
    const fgi_request request = fgi_norm_request(name, in, &attrs);
    return fg_scope_return(scope, fgi_defer(&request));
}

fg_tensor fg_affine_act(fg_tensor z, const fg_norm_options *norm, fg_tensor residual) {
    return fgi_affine_act("affine_act", z, norm, residual);
}
