/* DiracNet's weight: alpha * identity + beta * weight / |weight|, for each output channel. */
#include "ops/op.h"
#include "weights.h"
#include <fusegrad/window.h>
#include <math.h>

enum { WEIGHT = FGI_DIRAC_WEIGHT, ALPHA = FGI_DIRAC_ALPHA, BETA = FGI_DIRAC_BETA, INPUTS = FGI_DIRAC_INPUTS };

static void dirac_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const int parts = *(const int *)attrs;
    out[0] = fgi_prepared_dirac(in, parts);
    if (!fgi_given(out[0])) {
        fgi_dirac_job job = fgi_dirac_job_of(in, parts);
        job.y = fgi_out(node->context, &out[0], job.dtype, fg_shape_of(in[WEIGHT]), FG_CHANNELS_LAST);
        FGI_LAUNCH(node->context, dirac_forward, &((fgi_dirac_args){1, &job}));
    }
    for (int i = 0; i < INPUTS; i++)
        fg_save(node, i, in[i]);
}

static fg_tensor dot(fg_tensor a, fg_tensor b) {
    return fg_sum_over(fg_mul(a, b), FG_AXES(1, 2, 3), true);
}

/* With unit = weight / norm:  d_alpha = g . identity,  d_beta = g . unit,  d_weight = beta / norm * (g - d_beta * unit)
 */
static void compose_backward(const fg_tensor in[], int parts, fg_tensor g, fg_tensor grad_in[]) {
    const fg_dtype dtype = fg_dtype_of(g);
    const fg_shape vector = fg_shape_of(in[BETA]);
    const fg_tensor ones = fg_full(g.context, dtype, vector, 1), zeros = fg_full(g.context, dtype, vector, 0);
    const fg_tensor identity = fg_dirac_weight(fg_detach(in[WEIGHT]), ones, zeros, parts);
    const fg_tensor norm =
        fg_sqrt(fg_clamp(dot(in[WEIGHT], in[WEIGHT]), FGI_DIRAC_MIN_NORM * FGI_DIRAC_MIN_NORM, INFINITY));
    const fg_tensor unit = fg_div(in[WEIGHT], norm), along = dot(g, unit);
    grad_in[WEIGHT] = fg_mul(fg_sub(g, fg_mul(unit, along)), fg_div(fg_reshape(in[BETA], FG_SHAPE(-1, 1, 1, 1)), norm));
    grad_in[ALPHA] = fg_reshape(dot(g, identity), vector);
    grad_in[BETA] = fg_reshape(along, vector);
}

/* Only gradients that go straight to leaves without hooks gain by waiting, and nobody can keep one of those if the
 * pass fails first. A write through a raw pointer, or to a twin, could not be seen coming. */
static bool can_wait(const fg_node *node, const fg_tensor tensors[FGI_DIRAC_TENSORS]) {
    bool can = node->context->fusion;
    for (const fgi_input *input = node->inputs; input < node->inputs + INPUTS; input++)
        can = can && (!input->needed || (fgi_is_leaf(input->node) && !input->node->outputs[0].hook));
    for (int i = 0; i <= INPUTS; i++)
        can = can && !fgi_peek(tensors[i])->storage->exposed && !fgi_peek(tensors[i])->storage->twin;
    return can;
}

static void dirac_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    fg_context *fg = node->context;
    const int parts = *(const int *)attrs;
    fg_tensor tensors[FGI_DIRAC_TENSORS] = {fg_saved(node, WEIGHT), fg_saved(node, ALPHA), fg_saved(node, BETA),
                                            grad[0]};
    if (fgi_recording(node)) {
        compose_backward(tensors, parts, grad[0], grad_in);
        return;
    }
    for (int i = 0; i <= INPUTS; i++) /* a copy must live as long as the job */
        tensors[i] = fgi_as_channels_last(tensors[i], fg_dtype_of(tensors[i]));
    fgi_dirac_job job = fgi_dirac_job_of(tensors, parts);
    void **const gradients[] = {&job.d_weight, &job.d_alpha, &job.d_beta};
    job.dy = fgi_in(tensors[INPUTS], FG_CHANNELS_LAST);
    for (int i = 0; i < INPUTS; i++) {
        *gradients[i] = fgi_out(fg, &grad_in[i], job.dtype, fg_input_shape(node, i), FG_CHANNELS_LAST);
        tensors[INPUTS + 1 + i] = grad_in[i];
    }
    if (fg->status == FG_OK && can_wait(node, tensors))
        fgi_postpone_dirac(&job, tensors);
    else
        FGI_LAUNCH(fg, dirac_backward, &((fgi_dirac_args){1, &job}));
}

static int describe_dirac(const void *attrs, fg_attribute out[]) {
    out[0] = FGI_NUMBER("parts", *(const int *)attrs);
    return 1;
}

fg_tensor fg_dirac_weight(fg_tensor weight, fg_tensor alpha, fg_tensor beta, int parts) {
    static const fg_op op = FGI_FUSED_OP("dirac_weight", int, dirac_forward, dirac_backward, describe_dirac);
    fg_context *fg = FGI_CONTEXT_OF(weight, alpha, beta);
    const fg_shape shape = fg_shape_of(weight);
    if (!fgi_ranked_argument(fg, op.name, "weight", weight, "[O,I,kh,kw]") ||
        !fgi_check_vector(fg, op.name, "alpha", alpha, shape.dims[0]) ||
        !fgi_check_vector(fg, op.name, "beta", beta, shape.dims[0]) ||
        !fgi_check_types(op.name, "weight", weight, "alpha", alpha) ||
        !fgi_check_types(op.name, "weight", weight, "beta", beta))
        return fgi_failed(fg);
    if (fg_numel(weight) == 0)
        return fg_fail(fg, FG_INVALID, "dirac_weight: weight %s is empty", FGI_TEXT_OF(weight));
    if (parts < 1 || shape.dims[1] % parts != 0)
        return fg_fail(fg, FG_INVALID,
                       "dirac_weight: %d parts do not divide the %" PRId64 " input channels of weight %s", parts,
                       shape.dims[1], FGI_TEXT_OF(weight));
    const fg_scope scope = fg_scope_begin(fg);
    const fg_tensor y = fg_apply(&op, FGI_TENSORS(fgi_as_wide(weight), fgi_as_wide(alpha), fgi_as_wide(beta)), &parts);
    return fg_scope_return(scope, fgi_as(y, fg_dtype_of(weight)));
}
