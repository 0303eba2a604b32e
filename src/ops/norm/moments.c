/* The writer's half of batch norm: each channel's mean and variance. */
#include "norm.h"
#include "ops/op.h"

static int64_t values_per_channel(fg_shape shape) {
    shape.dims[1] = 1;
    return fgi_count(&shape);
}

static bool check_statistic(fg_context *fg, const char *op, const char *name, fg_tensor x, fg_dtype dtype,
                            int64_t channels) {
    if (fgi_check_vector(fg, op, name, x, channels) && fg_dtype_of(x) != dtype)
        fg_fail(fg, FG_INVALID, "%s: %s is %s, and must be %s; use fg_cast", op, name, fg_dtype_name(fg_dtype_of(x)),
                fg_dtype_name(dtype));
    return fg->status == FG_OK;
}

bool fgi_read_running(fg_context *fg, const char *op, const fg_running_options *given, fg_dtype dtype, fg_shape z,
                      fg_running_options *running) {
    *running = (fg_running_options)FG_INIT(fg_running_options, );
    if (!given)
        return true;
    if (!fgi_read_options(fg, op, given, running) ||
        !check_statistic(fg, op, "the running mean", running->mean, fgi_wide_type(dtype), z.dims[1]) ||
        !check_statistic(fg, op, "the running variance", running->variance, fgi_wide_type(dtype), z.dims[1]))
        return false;
    running->momentum = fgi_or_default(running->momentum, 0.1);
    if (!(running->momentum >= 0 && running->momentum <= 1))
        fg_fail(fg, FG_INVALID, "%s: momentum is %g, and must be from 0 to 1", op, running->momentum);
    if (fg->momentum_override != 0)
        running->momentum = fg->momentum_override;
    if (fgi_given(running->batches) && fgi_argument(fg, op, "batches", running->batches) &&
        (fg_dtype_of(running->batches) != FG_I64 || fg_numel(running->batches) != 1))
        fg_fail(fg, FG_INVALID, "%s: batches must be one i64", op);
    if (values_per_channel(z) == 1)
        fg_fail(fg, FG_INVALID, "%s: batch norm in training needs more than one value a channel, and %s has one", op,
                FGI_SHAPE_TEXT(z));
    return fg->status == FG_OK;
}

fgi_moments fgi_new_moments(fg_context *fg, fg_dtype dtype, fg_shape z, fg_tensor out[],
                            const fg_running_options *running) {
    const fg_dtype wide = fgi_wide_type(dtype);
    const fg_shape vector = FG_SHAPE(z.dims[1]);
    fgi_moments moments = {.momentum = running->momentum};
    moments.mean = fgi_out(fg, &out[FGI_MEAN], wide, vector, FG_ROW_MAJOR);
    moments.variance = fgi_out(fg, &out[FGI_VARIANCE], wide, vector, FG_ROW_MAJOR);
    if (fgi_count(&z) == 0) {
        fgi_fill(fgi_peek(out[FGI_MEAN]), 0);
        fgi_fill(fgi_peek(out[FGI_VARIANCE]), 0);
    } else if (fgi_given(running->mean)) {
        moments.running_mean = fg_mutable_data(running->mean, wide, FG_ROW_MAJOR);
        moments.running_variance = fg_mutable_data(running->variance, wide, FG_ROW_MAJOR);
        moments.batches = fgi_write(fgi_peek(running->batches));
    }
    return moments;
}

fgi_moments fgi_moments_out(fg_node *node, fg_tensor out[], const fg_running_options *running) {
    const fgi_moments moments =
        fgi_new_moments(node->context, fg_dtype_of(out[FGI_Z]), fg_shape_of(out[FGI_Z]), out, running);
    fg_save(node, FGI_SAVED_Z, out[FGI_Z]);
    fg_save(node, FGI_SAVED_MEAN, out[FGI_MEAN]);
    return moments;
}

bool fgi_moments_have_grad(const fg_tensor grad[]) {
    return fgi_given(grad[FGI_MEAN]) || fgi_given(grad[FGI_VARIANCE]);
}

static fg_tensor gradient_or_zeros(const fg_node *node, const fg_tensor grad[], int output) {
    return fgi_given(grad[output])
               ? grad[output]
               : fg_full(node->context, node->outputs[output].dtype, node->outputs[output].shape, 0);
}

fgi_moments fgi_moments_gradients(fg_node *node, const fg_tensor grad[]) {
    return (fgi_moments){.mean = (void *)fgi_in(fg_saved(node, FGI_SAVED_MEAN), FG_ROW_MAJOR),
                         .d_mean = fgi_in(gradient_or_zeros(node, grad, FGI_MEAN), FG_ROW_MAJOR),
                         .d_variance = fgi_in(gradient_or_zeros(node, grad, FGI_VARIANCE), FG_ROW_MAJOR),
                         .factor = fgi_in(fgi_take_factor(node, grad), FG_ROW_MAJOR)};
}

fg_tensor fgi_per_channel(fg_tensor vector, int rank) {
    return fg_reshape(vector, (fg_shape){rank - 1, {-1, 1, 1, 1, 1, 1, 1, 1}});
}

/* dz + (d_mean + 2 * d_variance * (z - mean)) / rows */
fg_tensor fgi_add_moments_gradients(fg_tensor z, fg_tensor mean, const fg_tensor grad[]) {
    const int rank = fg_shape_of(z).rank;
    const int64_t rows = values_per_channel(fg_shape_of(z));
    const double share = rows > 0 ? 1 / (double)rows : 0; /* an infinity would make second derivatives NaN */
    const fg_tensor centred = fg_sub(fgi_as_wide(z), fgi_per_channel(mean, rank));
    const fg_tensor from_mean = fgi_per_channel(fg_scale(grad[FGI_MEAN], share), rank);
    const fg_tensor slope = fgi_per_channel(fg_scale(grad[FGI_VARIANCE], 2 * share), rank);
    const fg_tensor from_moments = fg_add(fg_mul(centred, slope), from_mean);
    return fgi_given(grad[FGI_Z]) ? fg_add(fgi_as_wide(grad[FGI_Z]), from_moments) : from_moments;
}

fg_tensor fgi_compose_total_gradient(fg_node *node, const fg_tensor grad[]) {
    const fgi_output *z = &node->outputs[FGI_Z];
    const fg_tensor given[] = {grad[FGI_Z], gradient_or_zeros(node, grad, FGI_MEAN),
                               gradient_or_zeros(node, grad, FGI_VARIANCE)};
    const fg_tensor sum = fgi_add_moments_gradients(fg_saved(node, FGI_SAVED_Z), fg_saved(node, FGI_SAVED_MEAN), given);
    const fg_tensor factor = fgi_take_factor(node, grad);
    return fgi_as(fgi_given(factor) ? fg_mul(sum, fgi_per_channel(factor, z->shape.rank)) : sum, z->dtype);
}

fg_measured fgi_return_measured(fg_scope scope, const fg_tensor out[]) {
    fgi_tensor *mean = fgi_retain(fgi_peek(out[FGI_MEAN])), *variance = fgi_retain(fgi_peek(out[FGI_VARIANCE]));
    const fg_tensor z = fg_scope_return(scope, out[FGI_Z]);
    return (fg_measured){z, fgi_handle(out[FGI_MEAN].context, mean), fgi_handle(out[FGI_VARIANCE].context, variance)};
}

/* ---- The op ---- */

static fgi_moments_args moments_args(fg_tensor z) {
    return (fgi_moments_args){.dtype = fg_dtype_of(z),
                              .rows = values_per_channel(fg_shape_of(z)),
                              .channels = fg_shape_of(z).dims[1],
                              .z = fgi_in(z, FG_CHANNELS_LAST)};
}

static void moments_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    out[FGI_Z] = fg_detach(in[0]);
    fgi_moments_args args = moments_args(out[FGI_Z]);
    args.moments = fgi_moments_out(node, out, attrs);
    fgi_accept_factor(node, out[FGI_Z]);
    if (fg_numel(in[0]) > 0)
        FGI_LAUNCH(node->context, moments_forward, &args);
}

static void moments_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    if (!fgi_moments_have_grad(grad)) {
        grad_in[0] = grad[FGI_Z];
    } else if (fgi_recording(node) || fgi_count(&node->inputs[0].shape) == 0) {
        grad_in[0] = fgi_compose_total_gradient(node, grad);
    } else {
        fgi_moments_args args = moments_args(fg_saved(node, FGI_SAVED_Z));
        args.moments = fgi_moments_gradients(node, grad);
        args.dz = fgi_in(grad[FGI_Z], FG_CHANNELS_LAST);
        args.dx = fgi_grad_out(node, grad_in, 0, FG_CHANNELS_LAST);
        FGI_LAUNCH(node->context, moments_backward, &args);
    }
}

fg_measured fg_moments(fg_tensor x, const fg_running_options *given) {
    static const fg_op op =
        FGI_BUILTIN_OP(.name = "moments", .attrs_size = sizeof(fg_running_options), .outputs = FGI_MEASURED_OUTPUTS,
                       .forward = moments_forward, .backward = moments_backward);
    fg_context *fg = x.context;
    fg_running_options running;
    if (!fgi_ranked_argument(fg, op.name, "x", x, "[N,C,...]") ||
        !fgi_read_running(fg, op.name, given, fg_dtype_of(x), fg_shape_of(x), &running))
        return (fg_measured){fgi_failed(fg), fgi_failed(fg), fgi_failed(fg)};
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor out[FGI_MEASURED_OUTPUTS];
    fg_apply_many(&op, FGI_TENSORS(fgi_as_channels_last(x, fg_dtype_of(x))), out, &running);
    return fgi_return_measured(scope, out);
}
