/* The node of kernels/expansion.h. It saves the narrow x, and not the expanded tensor e. */
#include "kernels/expansion.h"
#include "expansion.h"
#include "ops/op.h"

enum { SAVED_MEAN = FGI_FREE_SLOTS, SAVED_VARIANCE, SAVED_STASH, SAVED_WEIGHTS };

static int slot_of(int input) {
    return input < FGI_EXPAND_WEIGHT ? input : SAVED_WEIGHTS + input - FGI_EXPAND_WEIGHT;
}

static fgi_conv_args geometry(const fgi_conv_attrs *conv) {
    fgi_conv_args args = fgi_conv_geometry(&conv->form);
    args.norm.activation = conv->norm.activation;
    return args;
}

bool fgi_fuses_expansion(fg_context *fg, const fgi_conv_attrs *expand, const fgi_conv_attrs *depthwise) {
    const fgi_expansion_args args = {geometry(expand), depthwise ? geometry(depthwise) : (fgi_conv_args){0}};
    const int64_t channels = args.expand.out_channels;
    if (depthwise && (args.depthwise.groups != channels || args.depthwise.out_channels != channels))
        return false;
    return args.expand.window.batch > 0 && FGI_PICK(&fg->device, fuses_expansion)(&fg->device, &args);
}

/* All that both directions read */
static fgi_expansion_args arguments(const fgi_expansion_attrs *attrs, const fg_tensor in[], fg_tensor mean,
                                    fg_tensor variance) {
    fgi_expansion_args args = {geometry(&attrs->expand), geometry(&attrs->depthwise)};
    args.expand.x = fgi_in(in[FGI_X], FG_CHANNELS_LAST);
    args.expand.norm = fgi_norm_of(in, &attrs->expand.norm);
    args.expand.weight = fgi_in(in[FGI_EXPAND_WEIGHT], FG_CHANNELS_LAST);
    args.depthwise.norm =
        fgi_norm_of((const fg_tensor[]){FG_NONE, mean, variance, in[FGI_GAMMA], in[FGI_BETA]}, &attrs->depthwise.norm);
    args.depthwise.weight = fgi_in(in[FGI_DEPTHWISE_WEIGHT], FG_CHANNELS_LAST);
    args.expand.moments.mean = (void *)args.depthwise.norm.mean;
    args.expand.moments.variance = (void *)args.depthwise.norm.variance;
    return args;
}

static void expansion_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *given) {
    const fgi_expansion_attrs *attrs = given;
    const fgi_bilinear *form = &attrs->depthwise.form;
    fg_context *fg = node->context;
    fg_tensor e[FGI_MEASURED_OUTPUTS], stash;
    const fgi_moments moments =
        fgi_new_moments(fg, form->dtypes[FGI_IMAGE], form->shapes[FGI_IMAGE], e, &attrs->expand.running);
    fgi_expansion_args args = arguments(attrs, in, e[FGI_MEAN], e[FGI_VARIANCE]);
    args.expand.moments = moments;
    args.expand.stash = fgi_out(fg, &stash, FG_U8, FG_SHAPE((int64_t)fgi_expansion_stash_bytes(&args)), FG_ROW_MAJOR);
    args.depthwise.z = fgi_out(fg, &out[FGI_Z], form->dtypes[FGI_RESULT], form->shapes[FGI_RESULT], FG_CHANNELS_LAST);
    if (attrs->depthwise.measures)
        args.depthwise.moments = fgi_moments_out(node, out, &attrs->depthwise.running);
    FGI_LAUNCH(fg, expansion_forward, &args);

    for (int i = 0; i < FGI_EXPANSION_INPUTS; i++)
        fg_save(node, slot_of(i), in[i]);
    fg_save(node, SAVED_MEAN, e[FGI_MEAN]);
    fg_save(node, SAVED_VARIANCE, e[FGI_VARIANCE]);
    fg_save(node, SAVED_STASH, stash);
}

/* What the backward kernel does, through ops. These store e. */
static void compose_backward(const fgi_expansion_attrs *attrs, const fg_tensor in[], fg_tensor dz,
                             fg_tensor grad_in[]) {
    const fgi_conv_attrs *expand = &attrs->expand, *depthwise = &attrs->depthwise;
    const fg_tensor x = expand->has_norm ? fgi_apply_norm(in, &expand->norm) : in[FGI_X];
    const fg_measured e = fg_moments(fgi_partial(&expand->form, FGI_RESULT, x, in[FGI_EXPAND_WEIGHT], FG_NONE), NULL);
    const fg_tensor middle[FGI_NORM_INPUTS] = {e.z, e.mean, e.variance, in[FGI_GAMMA], in[FGI_BETA]};

    grad_in[FGI_DEPTHWISE_WEIGHT] =
        fgi_partial(&depthwise->form, FGI_WEIGHTS, fgi_apply_norm(middle, &depthwise->norm), FG_NONE, dz);
    fg_tensor g = fgi_partial(&depthwise->form, FGI_IMAGE, FG_NONE, in[FGI_DEPTHWISE_WEIGHT], dz);
    fg_tensor d_middle[FGI_NORM_INPUTS];
    fgi_compose_reader_gradients(middle, &depthwise->norm, g, d_middle);
    grad_in[FGI_GAMMA] = d_middle[FGI_NORM_WEIGHT];
    grad_in[FGI_BETA] = d_middle[FGI_NORM_BIAS];

    const fg_tensor de = fgi_as(fgi_add_moments_gradients(e.z, e.mean, d_middle), fg_dtype_of(e.z));
    grad_in[FGI_EXPAND_WEIGHT] = fgi_partial(&expand->form, FGI_WEIGHTS, x, FG_NONE, de);
    g = grad_in[FGI_X] = fgi_partial(&expand->form, FGI_IMAGE, FG_NONE, in[FGI_EXPAND_WEIGHT], de);
    if (expand->has_norm)
        fgi_compose_reader_gradients(in, &expand->norm, g, grad_in);
}

static void expansion_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *given) {
    const fgi_expansion_attrs *attrs = given;
    fg_context *fg = node->context;
    fg_tensor in[FGI_EXPANSION_INPUTS];
    for (int i = 0; i < FGI_EXPANSION_INPUTS; i++)
        in[i] = fg_saved(node, slot_of(i));
    const bool through_moments = attrs->depthwise.measures && fgi_moments_have_grad(grad);
    if (fgi_recording(node) || !fgi_given(grad[FGI_Z])) {
        compose_backward(attrs, in, through_moments ? fgi_compose_total_gradient(node, grad) : grad[FGI_Z], grad_in);
        return;
    }

    fgi_expansion_args args = arguments(attrs, in, fg_saved(node, SAVED_MEAN), fg_saved(node, SAVED_VARIANCE));
    args.expand.stash = (void *)fgi_in(fg_saved(node, SAVED_STASH), FG_ROW_MAJOR);
    args.depthwise.dz = fgi_in(fgi_as_channels_last(grad[FGI_Z], args.depthwise.dtype), FG_CHANNELS_LAST);
    if (through_moments) {
        args.depthwise.z = (void *)fgi_in(fg_saved(node, FGI_SAVED_Z), FG_CHANNELS_LAST);
        args.depthwise.moments = fgi_moments_gradients(node, grad);
    }
    args.expand.dx = fgi_norm_gradients(node, FGI_X, grad_in, &args.expand.norm, false);
    void **const places[] = {&args.expand.d_weight, &args.depthwise.norm.d_weight, &args.depthwise.norm.d_bias,
                             &args.depthwise.d_weight};
    for (int i = FGI_EXPAND_WEIGHT; i < FGI_EXPANSION_INPUTS; i++)
        *places[i - FGI_EXPAND_WEIGHT] =
            fgi_out(fg, &grad_in[i], node->inputs[i].dtype, node->inputs[i].shape, FG_CHANNELS_LAST);
    FGI_LAUNCH(fg, expansion_backward, &args);
}

/* The depthwise convolution with its norm, and then the activation of x */
static int describe_expansion(const void *given, fg_attribute out[]) {
    const fgi_expansion_attrs *attrs = given;
    int count = fgi_describe_bilinear(&attrs->depthwise.form, out);
    count += fgi_describe_norm(&attrs->depthwise.norm, out + count);
    if (attrs->expand.has_norm)
        out[count++] = FGI_WORD("input_activation", fgi_class_of(attrs->expand.norm.activation.kind).name);
    return count;
}

fg_measured fgi_expand_depthwise(const fgi_expansion_attrs *attrs, const fg_tensor given[FGI_EXPANSION_INPUTS]) {
    const fg_scope scope = fg_scope_begin(given[FGI_X].context);
    const fg_dtype dtype = attrs->expand.form.dtypes[FGI_IMAGE];
    fg_tensor in[FGI_EXPANSION_INPUTS], out[FGI_MEASURED_OUTPUTS] = {FG_NONE};
    memcpy(in, given, sizeof in);
    in[FGI_X] = fgi_as_channels_last(in[FGI_X], dtype);
    in[FGI_EXPAND_WEIGHT] = fgi_as_channels_last(in[FGI_EXPAND_WEIGHT], fgi_wide_type(dtype));
    in[FGI_DEPTHWISE_WEIGHT] = fgi_as_channels_last(in[FGI_DEPTHWISE_WEIGHT], fgi_wide_type(dtype));

    fg_op op = FGI_FUSED_OP("conv2d_1x1_depthwise", fgi_expansion_attrs, expansion_forward, expansion_backward,
                            describe_expansion);
    op.outputs = attrs->depthwise.measures ? FGI_MEASURED_OUTPUTS : 1;
    fg_apply_many(&op, FGI_EXPANSION_INPUTS, in, out, attrs);
    return fgi_return_measured(scope, out);
}
