/* Batch norm whole: measure, then apply. In a module the convolution before it does the one, and the op after it the
 * other. */
#include "norm.h"
#include "ops/op.h"

/* Only what modules do is the same on every rank. */
static bool is_over_ranks(const fg_context *fg) {
    return fg->ranks && fg->sync_batch_norm && fg->caller == FGI_MODULE;
}

/* A convolution that measures has one output for both x and z, so their gradients cannot be told apart. That is why
 * fg_moments, whose caller gets z, does not fuse. */
static fg_measured measure(fg_tensor x, const fg_running_options *given) {
    fg_running_options running;
    fg_measured z;
    const bool fused = fgi_read_running(x.context, "batch_norm", given, fg_dtype_of(x), fg_shape_of(x), &running) &&
                       fgi_measure_deferred(x, &running, &z);
    return fused ? z : fg_moments(x, given);
}

static fg_measured measure_over_ranks(fg_tensor x, const fg_running_options *given) {
    fg_running_options running;
    const fg_shape whole_batch = FG_SHAPE(2, fg_shape_of(x).dims[1]); /* one value is enough on this rank */
    fgi_read_running(x.context, "batch_norm", given, fg_dtype_of(x), whole_batch, &running);
    return x.context->moments_over_ranks(measure(x, NULL), &running);
}

/* FG_NONE unless the moments can wait for the norm's reader */
static fg_tensor measure_later(fg_tensor x, const fg_norm_options *norm, const fg_running_options *given) {
    if (!fgi_norm_may_wait(x) || norm->activation == FG_NCRELU)
        return FG_NONE;
    fg_tensor in[FGI_NORM_INPUTS] = {x};
    fgi_norm_attrs attrs;
    fg_running_options running;
    if (!fgi_read_running(x.context, "batch_norm", given, fg_dtype_of(x), fg_shape_of(x), &running) ||
        !fgi_read_unmeasured_norm("batch_norm", norm, in, &attrs))
        return fgi_failed(x.context);
    const fgi_request request = fgi_norm_request("batch_norm", in, &attrs);
    return fgi_defer_unmeasured(&request, &running);
}

fg_tensor fgi_batch_norm(fg_tensor x, fg_norm_options norm, const fg_running_options *running, bool training) {
    fg_context *fg = x.context;
    const fg_scope scope = fg_scope_begin(fg);
    if (training) {
        if (!is_over_ranks(fg) && fg_numel(x) > 0 && fg_numel(x) == fg_shape_of(x).dims[1])
            fg_fail(fg, FG_INVALID, "batch_norm: training needs more than one value a channel, and x %s has one",
                    FGI_TEXT_OF(x));
        if (running) /* a wrong argument must be found before the statistics move */
            fgi_read_norm("batch_norm", &norm, (fg_tensor[FGI_NORM_INPUTS]){x}, &(fgi_norm_attrs){0});
        const fg_tensor waiting = is_over_ranks(fg) ? FG_NONE : measure_later(x, &norm, running);
        if (fgi_given(waiting))
            return fg_scope_return(scope, waiting);
        const fg_measured z = is_over_ranks(fg) ? measure_over_ranks(x, running) : measure(x, running);
        x = z.z;
        norm.mean = z.mean;
        norm.variance = z.variance;
    }
    return fg_scope_return(scope, fgi_affine_act("batch_norm", x, &norm, FG_NONE));
}

fg_tensor fg_batch_norm(fg_tensor x, fg_tensor running_mean, fg_tensor running_variance, fg_tensor weight,
                        fg_tensor bias, bool training, const fg_batch_norm_options *given) {
    fg_context *fg = FGI_CONTEXT_OF(x, running_mean, weight);
    fg_batch_norm_options options = FG_INIT(fg_batch_norm_options, );
    if (!fgi_lazy_ranked_argument(fg, "batch_norm", "x", x, "[N,C,...]") ||
        !fgi_read_options(fg, "batch_norm", given, &options))
        return fgi_failed(fg);
    const fg_norm_options norm = FG_INIT(fg_norm_options, .mean = running_mean, .variance = running_variance,
                                         .weight = weight, .bias = bias, .epsilon = options.epsilon);
    const fg_running_options *running =
        FG_RUNNING(.mean = running_mean, .variance = running_variance, .momentum = options.momentum);
    const bool tracks = fgi_given(running_mean) || fgi_given(running_variance);
    return fgi_batch_norm(x, norm, tracks ? running : NULL, training);
}
