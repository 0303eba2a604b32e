/* The reader's half of batch norm, and the gate after it, for the ops that apply them. */
#include "norm.h"
#include "ops/op.h"
#include "ops/unary.h"
#include <math.h>

bool fgi_check_epsilon(fg_context *fg, const char *op, double epsilon) {
    if (!(epsilon >= 0 && isfinite(epsilon)))
        fg_fail(fg, FG_INVALID, "%s: epsilon is %g, and must be a finite number that is not negative", op, epsilon);
    return fg->status == FG_OK;
}

static bool read_norm(const char *op, const fg_norm_options *given, int first, fg_tensor in[], fgi_norm_attrs *attrs) {
    static const char *const names[] = {"x", "the norm's mean", "the norm's variance", "the norm's weight",
                                        "the norm's bias"};
    const fg_tensor x = in[FGI_X];
    fg_context *fg = x.context;
    fg_norm_options norm = FG_INIT(fg_norm_options, );
    if (!fgi_read_options(fg, op, given, &norm))
        return false;
    *attrs = (fgi_norm_attrs){fgi_or_default(norm.epsilon, 1e-5),
                              {norm.activation, fgi_or_default(norm.negative_slope, FGI_DEFAULT_NEGATIVE_SLOPE)},
                              false};
    fgi_check_epsilon(fg, op, attrs->epsilon);
    if (!fgi_class_of(norm.activation).name && norm.activation != FG_NCRELU)
        fg_fail(fg, FG_INVALID, "%s: activation %d is not an fg_activation", op, (int)norm.activation);
    const fg_dtype wide = fgi_wide_type(fg_dtype_of(x));
    const int64_t channels = fg_shape_of(x).dims[1];
    const fg_tensor vectors[] = {x, norm.mean, norm.variance, norm.weight, norm.bias};
    for (int i = first; i < FGI_NORM_INPUTS; i++) {
        if (i >= FGI_NORM_WEIGHT && !fgi_given(vectors[i]))
            in[i] = fg_full(fg, wide, FG_SHAPE(channels), i == FGI_NORM_WEIGHT);
        else if (fgi_check_vector(fg, op, names[i], vectors[i], channels) &&
                 (fg_dtype_of(vectors[i]) == wide || fgi_check_types(op, "x", x, names[i], vectors[i])))
            in[i] = fgi_as_wide(vectors[i]);
    }
    return fg->status == FG_OK;
}

bool fgi_read_norm(const char *op, const fg_norm_options *given, fg_tensor in[], fgi_norm_attrs *attrs) {
    return read_norm(op, given, FGI_NORM_MEAN, in, attrs);
}

bool fgi_read_unmeasured_norm(const char *op, const fg_norm_options *given, fg_tensor in[], fgi_norm_attrs *attrs) {
    return read_norm(op, given, FGI_NORM_WEIGHT, in, attrs);
}

fgi_norm fgi_norm_of(const fg_tensor in[], const fgi_norm_attrs *attrs) {
    return (fgi_norm){.mean = fgi_in(in[FGI_NORM_MEAN], FG_ROW_MAJOR),
                      .variance = fgi_in(in[FGI_NORM_VARIANCE], FG_ROW_MAJOR),
                      .weight = fgi_in(in[FGI_NORM_WEIGHT], FG_ROW_MAJOR),
                      .bias = fgi_in(in[FGI_NORM_BIAS], FG_ROW_MAJOR),
                      .epsilon = attrs->epsilon,
                      .activation = attrs->activation.kind == FG_NCRELU ? (fgi_activation){.kind = FG_IDENTITY}
                                                                        : attrs->activation};
}

int fgi_describe_norm(const void *attrs, fg_attribute out[]) {
    const fgi_norm_attrs *norm = attrs;
    const fg_activation kind = norm->activation.kind;
    out[0] = FGI_NUMBER("epsilon", norm->epsilon);
    out[1] = FGI_WORD("activation", kind == FG_NCRELU ? "ncrelu" : fgi_class_of(kind).name);
    const fgi_function function = fgi_function_of(norm->activation);
    return 2 + (kind == FG_IDENTITY || kind == FG_NCRELU ? 0 : fgi_describe_function(&function, out + 2));
}

bool fgi_norm_needs_grad(const fg_node *node, int first) {
    bool any = false;
    for (int i = 0; i < FGI_NORM_INPUTS; i++)
        any = any || fg_needs_grad(node, first + i);
    return any;
}

void fgi_save_norm(fg_node *node, int first, const fg_tensor in[]) {
    for (int i = 0; i < FGI_NORM_INPUTS; i++)
        fg_save(node, first + i, in[i]);
}

void fgi_saved_norm(const fg_node *node, int first, fg_tensor in[]) {
    for (int i = 0; i < FGI_NORM_INPUTS; i++)
        in[i] = fg_saved(node, first + i);
}

bool fgi_may_overwrite(const fgi_tensor *x) {
    return x && x->references == 1 && !x->node && x->storage->references == 1 && !x->storage->exposed &&
           !x->storage->read_only && fgi_is_dense(x, fgi_layout_order(x->shape.rank, FG_CHANNELS_LAST));
}

bool fgi_may_share_gradients(const fg_context *fg) {
    return fg->fusion && !fgi_watch_shows_gradients(fg);
}

/* Takes over the gradient that an input's later readers have left, if a kernel can add to it in place and nobody else
 * would see that. The rule then hands back the whole sum. */
static void *take_partial_sum(const fg_node *node, int index, fg_tensor *sum) {
    const fgi_input *input = &node->inputs[index];
    fgi_tensor **place = input->needed ? &input->node->outputs[input->output].sum : NULL, *x = place ? *place : NULL;
    if (!fgi_may_overwrite(x))
        return NULL;
    *place = NULL;
    *sum = fgi_handle(node->context, x);
    return fgi_write(fgi_peek(*sum));
}

void *fgi_norm_gradients(const fg_node *node, int first, fg_tensor grad_in[], fgi_norm *norm, bool may_add) {
    fg_context *fg = node->context;
    may_add = may_add && fgi_may_share_gradients(fg);
    void *dx = may_add ? take_partial_sum(node, first, &grad_in[first]) : NULL;
    void **const places[] = {&dx, &norm->d_mean, &norm->d_variance, &norm->d_weight, &norm->d_bias};
    norm->adds = dx != NULL;
    bool vectors = false;
    for (int i = FGI_NORM_MEAN; i < FGI_NORM_INPUTS; i++)
        vectors = vectors || fg_needs_grad(node, first + i);
    for (int i = norm->factor ? FGI_NORM_MEAN : FGI_X; i < (norm->mean ? FGI_NORM_INPUTS : FGI_X + 1); i++) {
        const fgi_input *input = &node->inputs[first + i];
        fg_tensor *gradient = &grad_in[first + i];
        if (*places[i] || !(vectors || input->needed))
            continue;
        if (norm->adds && (*places[i] = take_partial_sum(node, first + i, gradient)))
            continue;
        *places[i] = fgi_out(fg, gradient, input->dtype, input->shape, FG_CHANNELS_LAST);
        if (norm->adds)
            fgi_fill(fgi_peek(*gradient), 0);
    }
    return dx;
}

fg_tensor fgi_times_slope(fg_tensor g, fg_tensor u, fgi_activation activation) {
    return activation.kind == FG_IDENTITY ? g
           : activation.kind == FG_NCRELU ? fgi_ncrelu_grad(g, u)
                                          : fgi_unary_grad(g, u, fgi_function_of(activation));
}

void fgi_compose_norm_gradients(const fg_tensor in[], const fgi_norm_attrs *attrs, fg_tensor h, fg_tensor grad_in[]) {
    const fg_shape shape = fg_shape_of(in[FGI_X]), vector = fg_shape_of(in[FGI_NORM_MEAN]);
    const fg_tensor mean = fgi_per_channel(in[FGI_NORM_MEAN], shape.rank);
    const fg_tensor r = fg_pow(fg_add_scalar(in[FGI_NORM_VARIANCE], attrs->epsilon), -0.5);
    const fg_tensor scale = fg_mul(in[FGI_NORM_WEIGHT], r);
    h = fgi_as_wide(h);
    const fg_tensor s1 = fg_reshape(fgi_sum_to(h, fg_shape_of(mean)), vector);
    const fg_tensor s2 =
        fg_reshape(fgi_sum_to(fg_mul(h, fg_sub(fgi_as_wide(in[FGI_X]), mean)), fg_shape_of(mean)), vector);
    grad_in[FGI_X] = fgi_as(fg_mul(h, fgi_per_channel(scale, shape.rank)), fg_dtype_of(in[FGI_X]));
    grad_in[FGI_NORM_MEAN] = fg_neg(fg_mul(s1, scale));
    grad_in[FGI_NORM_VARIANCE] = fg_scale(fg_mul(fg_mul(s2, scale), fg_mul(r, r)), -0.5);
    grad_in[FGI_NORM_WEIGHT] = fg_mul(s2, r);
    grad_in[FGI_NORM_BIAS] = s1;
}

void fgi_compose_reader_gradients(const fg_tensor in[], const fgi_norm_attrs *attrs, fg_tensor g, fg_tensor grad_in[]) {
    if (attrs->activation.kind != FG_IDENTITY)
        g = fgi_times_slope(g, fgi_apply_norm(in, &(fgi_norm_attrs){.epsilon = attrs->epsilon}), attrs->activation);
    fgi_compose_norm_gradients(in, attrs, g, grad_in);
}

/* ---- The gate ---- */

/* As a kernel sees it: [images,C,1,...], where one image stands for all unless `by_image` or the gate says otherwise */
static fg_shape spread_shape(fg_tensor gate, fg_shape x, bool by_image) {
    const fg_shape given = fg_shape_of(gate);
    by_image = by_image || (given.rank == x.rank && given.dims[0] > 1);
    for (int axis = 0; axis < x.rank; axis++)
        x.dims[axis] = axis == 1 || (axis == 0 && by_image) ? x.dims[axis] : 1;
    return x;
}

fgi_gate fgi_gate_of(fg_tensor gate, fg_shape x, bool by_image, fg_tensor *gradient) {
    if (!fgi_given(gate))
        return (fgi_gate){0};
    const fg_shape shape = spread_shape(gate, x, by_image);
    return (fgi_gate){.values = fgi_in(fg_broadcast_to(gate, shape), FG_CHANNELS_LAST),
                      .pixels = fgi_count(&x) / fgi_count(&shape),
                      .d_values = gradient ? fgi_out(gate.context, gradient, fg_dtype_of(gate), shape, FG_CHANNELS_LAST)
                                           : NULL};
}

fg_tensor fgi_gate_gradient(fg_tensor spread, fg_tensor gate) {
    const fg_shape shape = fg_shape_of(gate);
    return fg_numel(spread) == fg_numel(gate) ? fg_reshape(spread, shape) : fgi_sum_to(spread, shape);
}
