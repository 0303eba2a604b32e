/* Convolution of every kind, as one node that can carry a half of batch norm on each side:
 *     z = conv(norm(x) * gate, weight) + bias,  and the moments of z */
#include "conv.h"
#include "ops/direct.h"
#include "weights.h"
#include "window.h"

enum { WEIGHT = FGI_NORM_INPUTS, BIAS, GATE, INPUTS };
enum { SAVED_WEIGHT = FGI_FREE_SLOTS, SAVED_STASH, SAVED_ROUNDED, SAVED_GATE };

fgi_conv_args fgi_conv_geometry(const fgi_bilinear *form) {
    return (fgi_conv_args){.dtype = form->dtypes[FGI_IMAGE],
                           .window = form->window,
                           .out_channels = form->shapes[FGI_WEIGHTS].dims[0],
                           .groups = form->groups};
}

static void launch_partial(fg_context *fg, const fgi_bilinear *form, void *const factors[FGI_FACTORS], int which) {
    fgi_conv_args args = fgi_conv_geometry(form);
    args.x = which == FGI_IMAGE ? NULL : factors[FGI_IMAGE];
    args.weight = which == FGI_WEIGHTS ? NULL : factors[FGI_WEIGHTS];
    *(which == FGI_IMAGE ? &args.dx : which == FGI_WEIGHTS ? &args.d_weight : &args.z) = factors[which];
    if (which == FGI_RESULT) {
        FGI_LAUNCH(fg, conv_forward, &args);
        return;
    }
    args.dz = factors[FGI_RESULT];
    FGI_LAUNCH(fg, conv_backward, &args);
}

/* A pass takes NCReLU as its `split`, and a convolution as the activation. */
static fgi_norm norm_of(const fg_tensor in[], const fgi_conv_attrs *conv) {
    fgi_norm norm = fgi_norm_of(in, &conv->norm);
    norm.activation = conv->norm.activation;
    return norm;
}

static void conv_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fgi_conv_attrs *conv = attrs;
    fg_context *fg = node->context;
    fgi_conv_args args = fgi_conv_geometry(&conv->form);
    args.x = fgi_in(in[FGI_X], FG_CHANNELS_LAST);
    args.norm = norm_of(in, conv);
    const fg_tensor gate = node->input_count > GATE ? in[GATE] : FG_NONE;
    args.gate = fgi_gate_of(gate, conv->form.shapes[FGI_IMAGE], true, NULL);
    args.weight = fgi_in(in[WEIGHT], FG_CHANNELS_LAST);
    args.bias = fgi_in(in[BIAS], FG_ROW_MAJOR);
    args.z = fgi_out(fg, &out[FGI_Z], args.dtype, conv->form.shapes[FGI_RESULT], FG_CHANNELS_LAST);
    if (conv->measures)
        args.moments = fgi_moments_out(node, out, &conv->running);
    if (conv->measures && !args.bias)
        fgi_accept_factor(node, out[FGI_Z]);
    if (args.window.batch == 0 || fg->status != FG_OK)
        return;

    fg_tensor stash = FG_NONE, rounded = FG_NONE;
    if (FGI_PICK(&fg->device, conv_rounds_weight)(&fg->device, &args))
        rounded = fgi_prepared_rounding(in[WEIGHT], args.dtype);
    args.rounded_weight = fgi_in(rounded, FG_ROW_MAJOR);
    const size_t stash_bytes = node->recorded ? FGI_PICK(&fg->device, conv_stash_bytes)(&fg->device, &args) : 0;
    if (stash_bytes > 0)
        args.stash = fgi_out(fg, &stash, FG_U8, FG_SHAPE((int64_t)stash_bytes), FG_ROW_MAJOR);
    FGI_LAUNCH(fg, conv_forward, &args);

    const bool goes_back = fgi_norm_needs_grad(node, FGI_X) || fg_needs_grad(node, GATE);
    const bool reads_x = fg_needs_grad(node, WEIGHT) || (args.norm.mean && goes_back);
    fg_save(node, SAVED_GATE, gate);
    fgi_save_norm(node, FGI_X, reads_x ? in : (const fg_tensor[FGI_NORM_INPUTS]){FG_NONE});
    fg_save(node, SAVED_WEIGHT, goes_back ? in[WEIGHT] : FG_NONE);
    fg_save(node, SAVED_STASH, stash);
    fg_save(node, SAVED_ROUNDED, rounded);
}

/* What the backward kernel does, through ops. */
static void compose_backward(fg_node *node, const fgi_conv_attrs *conv, const fg_tensor in[], fg_tensor dz,
                             fg_tensor grad_in[]) {
    const bool has_norm = fgi_given(in[FGI_NORM_MEAN]);
    const fg_tensor x = has_norm ? fgi_apply_norm(in, &conv->norm) : in[FGI_X], gate = fg_saved(node, SAVED_GATE);
    if (fg_needs_grad(node, BIAS))
        grad_in[BIAS] = fgi_bias_gradient(dz);
    if (fg_needs_grad(node, WEIGHT))
        grad_in[WEIGHT] = fgi_partial(&conv->form, FGI_WEIGHTS, fgi_given(gate) ? fg_mul(x, gate) : x, FG_NONE, dz);
    if (!fgi_norm_needs_grad(node, FGI_X) && !fg_needs_grad(node, GATE))
        return;
    const fg_tensor g = fgi_partial(&conv->form, FGI_IMAGE, FG_NONE, fg_saved(node, SAVED_WEIGHT), dz);
    if (fg_needs_grad(node, GATE))
        grad_in[GATE] = fgi_sum_to(fg_mul(g, x), fg_shape_of(gate));
    if (!has_norm)
        grad_in[FGI_X] = g;
    else if (fgi_norm_needs_grad(node, FGI_X))
        fgi_compose_reader_gradients(in, &conv->norm, fgi_given(gate) ? fg_mul(g, gate) : g, grad_in);
}

static void conv_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const fgi_conv_attrs *conv = attrs;
    if (conv->form.window.batch == 0) {
        fgi_zero_gradients(node, grad_in);
        return;
    }
    fg_tensor in[FGI_NORM_INPUTS];
    fgi_saved_norm(node, FGI_X, in);
    const bool through_moments = conv->measures && fgi_moments_have_grad(grad);
    const bool gate_needs_grad = fg_needs_grad(node, GATE);
    if (fgi_recording(node) || !fgi_given(grad[FGI_Z]) || (gate_needs_grad && !fgi_norm_needs_grad(node, FGI_X))) {
        compose_backward(node, conv, in, through_moments ? fgi_compose_total_gradient(node, grad) : grad[FGI_Z],
                         grad_in);
        return;
    }

    fgi_conv_args args = fgi_conv_geometry(&conv->form);
    const fg_tensor dz = fgi_as_channels_last(grad[FGI_Z], args.dtype);
    args.x = fgi_in(in[FGI_X], FG_CHANNELS_LAST);
    args.norm = norm_of(in, conv);
    args.weight = fgi_in(fg_saved(node, SAVED_WEIGHT), FG_CHANNELS_LAST);
    args.stash = (void *)fgi_in(fg_saved(node, SAVED_STASH), FG_ROW_MAJOR);
    args.rounded_weight = fgi_in(fg_saved(node, SAVED_ROUNDED), FG_ROW_MAJOR);
    args.dz = fgi_in(dz, FG_CHANNELS_LAST);
    args.has_bias = fg_input_shape(node, BIAS).rank >= 0;
    if (through_moments) {
        args.z = (void *)fgi_in(fg_saved(node, FGI_SAVED_Z), FG_CHANNELS_LAST);
        args.moments = fgi_moments_gradients(node, grad);
    }
    const fg_tensor gate = fg_saved(node, SAVED_GATE);
    args.gate = fgi_gate_of(gate, conv->form.shapes[FGI_IMAGE], true, gate_needs_grad ? &grad_in[GATE] : NULL);
    args.dx = fgi_norm_gradients(node, FGI_X, grad_in, &args.norm, !fgi_conv_splits(&args));
    args.d_weight = fgi_grad_out(node, grad_in, WEIGHT, FG_CHANNELS_LAST);
    if (args.dx || args.d_weight)
        FGI_LAUNCH(node->context, conv_backward, &args);
    if (gate_needs_grad)
        grad_in[GATE] = fgi_gate_gradient(grad_in[GATE], gate);
    if (fg_needs_grad(node, BIAS)) /* a bias moves the mean with it, and leaves the variance alone */
        grad_in[BIAS] = through_moments && fgi_given(grad[FGI_MEAN]) ? fg_add(fgi_bias_gradient(dz), grad[FGI_MEAN])
                                                                     : fgi_bias_gradient(dz);
}

/* ---- Checks and shapes ---- */

typedef struct {
    const char *name;
    bool depthwise;
    fg_tensor x, weight, bias;
    const fg_window_options *window;
} arguments;

static bool check_channels(fg_context *fg, const arguments *call, int64_t groups) {
    const fg_shape x = fg_shape_of(call->x), weight = fg_shape_of(call->weight);
    if (weight.dims[0] == 0)
        fg_fail(fg, FG_INVALID, "%s: weight %s has no output channels", call->name, FGI_SHAPE_TEXT(weight));
    else if (x.dims[1] % groups != 0)
        fg_fail(fg, FG_INVALID, "%s: %" PRId64 " groups do not divide the %" PRId64 " channels of x %s", call->name,
                groups, x.dims[1], FGI_SHAPE_TEXT(x));
    else if (call->depthwise && (weight.dims[1] != 1 || weight.dims[0] % groups != 0))
        fg_fail(fg, FG_INVALID,
                "%s: weight is %s, and for the %" PRId64 " channels of x %s must be [%" PRId64 "*multiplier,1,kh,kw]",
                call->name, FGI_SHAPE_TEXT(weight), groups, FGI_SHAPE_TEXT(x), groups);
    else if (weight.dims[0] % groups != 0)
        fg_fail(fg, FG_INVALID, "%s: %" PRId64 " groups do not divide the %" PRId64 " output channels of weight %s",
                call->name, groups, weight.dims[0], FGI_SHAPE_TEXT(weight));
    else if (weight.dims[1] != x.dims[1] / groups)
        fg_fail(fg, FG_INVALID, "%s: weight %s expects %" PRId64 " input channels%s, x %s has %" PRId64, call->name,
                FGI_SHAPE_TEXT(weight), weight.dims[1], groups > 1 ? " a group" : "", FGI_SHAPE_TEXT(x),
                x.dims[1] / groups);
    return fg->status == FG_OK;
}

static bool check_bias_and_types(fg_context *fg, const arguments *call) {
    const int64_t outputs = fg_shape_of(call->weight).dims[0];
    return (!fgi_given(call->bias) || fgi_check_vector(fg, call->name, "bias", call->bias, outputs)) &&
           fgi_check_types(call->name, "x", call->x, "weight", call->weight) &&
           fgi_check_types(call->name, "x", call->x, "bias", call->bias);
}

fgi_bilinear fgi_conv_form(fg_tensor x, fg_shape weight, fgi_window window, int64_t groups) {
    const fg_dtype dtype = fgi_product_type(x);
    return (fgi_bilinear){.names = {"conv2d_dx", "conv2d_dweight", "conv2d"},
                          .launch = launch_partial,
                          .window = window,
                          .groups = groups,
                          .dtypes = {dtype, fgi_wide_type(dtype), dtype},
                          .shapes = {fgi_window_input(&window), weight, fgi_window_output(&window, weight.dims[0])}};
}

static bool plan(fg_context *fg, const arguments *call, fgi_bilinear *form) {
    const char *name = call->name;
    const fg_shape x = fg_shape_of(call->x), weight = fg_shape_of(call->weight);
    fg_window_options window;
    fgi_window placed;
    if (!fgi_lazy_ranked_argument(fg, name, "x", call->x, "[N,C,H,W]") ||
        !fgi_ranked_argument(fg, name, "weight", call->weight, "[O,C/groups,kh,kw]") ||
        !check_bias_and_types(fg, call) ||
        !fgi_read_window(fg, name, call->window, FGI_HAS_GROUPS | FGI_HAS_DILATION, &window) ||
        !fgi_take_kernel(fg, name, "weight", weight, &window) || !fgi_place_window(fg, name, &window, x, &placed))
        return false;
    if (call->depthwise && window.groups && window.groups != x.dims[1])
        fg_fail(fg, FG_INVALID, "%s: the window has %d groups, and x %s has %" PRId64 " channels", name, window.groups,
                FGI_SHAPE_TEXT(x), x.dims[1]);
    *form = fgi_conv_form(call->x, weight, placed, call->depthwise ? x.dims[1] : window.groups ? window.groups : 1);
    return check_channels(fg, call, form->groups);
}

/* ---- Running it ---- */

/* Tapes and profiles tell the kinds of convolution apart. */
static const char *node_name(const fgi_conv_attrs *conv) {
    const fgi_bilinear *form = &conv->form;
    if (conv->is_linear)
        return "linear";
    if (form->groups > 1 && form->groups == form->window.channels)
        return "conv2d_depthwise";
    return form->window.h.kernel == 1 && form->window.w.kernel == 1 ? "conv2d_1x1" : "conv2d";
}

static int describe_conv(const void *attrs, fg_attribute out[]) {
    const fgi_conv_attrs *conv = attrs;
    const int count = conv->is_linear ? 0 : fgi_describe_bilinear(&conv->form, out);
    return count + (conv->has_norm ? fgi_describe_norm(&conv->norm, out + count) : 0);
}

fg_measured fgi_convolve(const fgi_conv_attrs *conv, const fg_tensor input[FGI_NORM_INPUTS], fg_tensor gate,
                         fg_tensor weight, fg_tensor bias) {
    const fg_scope scope = fg_scope_begin(weight.context);
    const fg_dtype dtype = conv->form.dtypes[FGI_IMAGE];
    fg_tensor in[INPUTS], out[FGI_MEASURED_OUTPUTS] = {FG_NONE};
    memcpy(in, input, FGI_NORM_INPUTS * sizeof *in);
    if (conv->is_linear) {
        in[FGI_X] = fg_reshape(in[FGI_X], conv->form.shapes[FGI_IMAGE]);
        weight = fg_reshape(weight, conv->form.shapes[FGI_WEIGHTS]);
    }
    in[FGI_X] = fgi_as_channels_last(in[FGI_X], dtype);
    in[WEIGHT] = fgi_as_channels_last(weight, fgi_wide_type(dtype));
    in[BIAS] = fgi_as_wide(bias);
    in[GATE] = gate;

    fg_op op = FGI_OP(node_name(conv), fgi_conv_attrs, conv_forward, conv_backward, describe_conv);
    op.outputs = conv->measures ? FGI_MEASURED_OUTPUTS : 1;
    op.fused = conv->measures || conv->has_norm;
    fg_apply_many(&op, fgi_given(gate) ? INPUTS : GATE, in, out, conv);
    if (conv->is_linear)
        out[FGI_Z] = fgi_as_result(fg_reshape(out[FGI_Z], conv->shape));
    return fgi_return_measured(scope, out);
}

static fg_tensor run_alone(const fg_tensor in[], const void *conv) {
    return fgi_convolve(conv, (const fg_tensor[FGI_NORM_INPUTS]){in[0]}, FG_NONE, in[1], in[2]).z;
}

fgi_request fgi_conv_request(const fgi_conv_attrs *conv, fg_tensor x, fg_tensor weight, fg_tensor bias) {
    return (fgi_request){.kind = conv->is_linear ? FGI_LINEAR_OP : FGI_CONV_OP,
                         .name = conv->is_linear ? "linear" : "conv2d",
                         .run = run_alone,
                         .in = {x, weight, bias},
                         .attrs = conv,
                         .attrs_size = sizeof *conv,
                         .dtype = conv->form.dtypes[FGI_RESULT],
                         .shape = conv->shape,
                         .layout = conv->is_linear ? FG_ROW_MAJOR : FG_CHANNELS_LAST};
}

static fg_tensor convolve(const arguments *call) {
    fg_context *fg = FGI_CONTEXT_OF(call->x, call->weight, call->bias);
    fgi_conv_attrs conv = {0};
    if (!plan(fg, call, &conv.form))
        return fgi_failed(fg);
    conv.shape = conv.form.shapes[FGI_RESULT];
    const fgi_request request = fgi_conv_request(&conv, call->x, call->weight, call->bias);
    return fgi_defer(&request);
}

fg_tensor fg_conv2d(fg_tensor x, fg_tensor weight, fg_tensor bias, const fg_window_options *window) {
    return convolve(&(arguments){"conv2d", false, x, weight, bias, window});
}

fg_tensor fg_conv2d_depthwise(fg_tensor x, fg_tensor weight, fg_tensor bias, const fg_window_options *window) {
    return convolve(&(arguments){"conv2d_depthwise", true, x, weight, bias, window});
}

fg_measured fg_conv2d_fused(fg_tensor x, fg_tensor weight, fg_tensor bias, const fg_window_options *window,
                            const fg_fusion_options *given) {
    const char *name = "conv2d";
    fg_context *fg = FGI_CONTEXT_OF(x, weight, bias);
    const fg_scope scope = fg_scope_begin(fg);
    fg_fusion_options fusion = FG_INIT(fg_fusion_options, );
    fgi_conv_attrs conv = {0};
    if (!plan(fg, &(arguments){name, false, x, weight, bias, window}, &conv.form) ||
        !fgi_read_options(fg, name, given, &fusion))
        return fgi_return_measured(scope, (const fg_tensor[]){fgi_failed(fg), fgi_failed(fg), fgi_failed(fg)});
    const fg_dtype dtype = conv.form.dtypes[FGI_IMAGE];
    conv.measures = fusion.measure;
    if (fusion.running && !fusion.measure)
        fg_fail(fg, FG_INVALID, "%s: running statistics need .measure = true", name);
    fg_norm_options norm = FG_INIT(fg_norm_options, );
    if (fgi_read_options(fg, name, fusion.input_norm, &norm) && norm.activation == FG_NCRELU)
        fg_fail(fg, FG_INVALID, "%s: cannot apply FG_NCRELU on load; use fg_affine_act first", name);
    fgi_read_running(fg, name, fusion.running, dtype, conv.form.shapes[FGI_RESULT], &conv.running);
    fg_tensor input[FGI_NORM_INPUTS] = {x};
    if (fusion.input_norm && dtype != fg_dtype_of(x)) /* x is normalised before it is rounded to 16 bits */
        input[FGI_X] = fg_affine_act(x, fusion.input_norm, FG_NONE);
    else if (fusion.input_norm)
        conv.has_norm = fgi_read_norm(name, fusion.input_norm, input, &conv.norm);
    const fg_measured z = fgi_convolve(&conv, input, FG_NONE, weight, bias);
    return fgi_return_measured(scope, (const fg_tensor[]){z.z, z.mean, z.variance});
}

/* With no features in or out there is no image to convolve, and the product is empty or zero. */
static fg_tensor featureless_linear(fg_tensor x, fg_tensor weight, fg_tensor bias) {
    const fg_scope scope = fg_scope_begin(x.context);
    const fg_tensor y = fg_matmul(x, fg_transpose(weight, 0, 1));
    return fg_scope_return(scope, fgi_given(bias) ? fg_add(y, fgi_as(bias, fg_dtype_of(y))) : y);
}

/* A 1x1 convolution of 1x1 images, whose kernels take f32 weights under mixed precision, and add the bias. */
fg_tensor fg_linear(fg_tensor x, fg_tensor weight, fg_tensor bias) {
    const char *name = "linear";
    fg_context *fg = FGI_CONTEXT_OF(x, weight, bias);
    if (!fgi_lazy_ranked_argument(fg, name, "x", x, "[...,I]") ||
        !fgi_ranked_argument(fg, name, "weight", weight, "[O,I]"))
        return fgi_failed(fg);
    fgi_conv_attrs conv = {.shape = fg_shape_of(x), .is_linear = true};
    int64_t *features = &conv.shape.dims[conv.shape.rank - 1];
    const int64_t out = fg_shape_of(weight).dims[0], in = fg_shape_of(weight).dims[1];
    if (*features != in)
        return fg_fail(fg, FG_INVALID, "linear: weight %s expects %" PRId64 " features, x %s has %" PRId64,
                       FGI_TEXT_OF(weight), in, FGI_TEXT_OF(x), *features);
    if (!check_bias_and_types(fg, &(arguments){name, false, x, weight, bias, NULL}))
        return fgi_failed(fg);
    if (in == 0 || out == 0)
        return featureless_linear(x, weight, bias);
    *features = out;
    const fgi_axis point = {.in = 1, .out = 1, .kernel = 1, .stride = 1, .dilation = 1};
    conv.form = fgi_conv_form(x, FG_SHAPE(out, in, 1, 1), (fgi_window){fg_numel(x) / in, in, point, point}, 1);
    const fgi_request request = fgi_conv_request(&conv, x, weight, bias);
    return fgi_defer(&request);
}

/* ---- The backward kernel alone ---- */

/* The rule of a convolution with no norm, whose node has saved its two inputs. */
static void plain_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const fgi_bilinear *form = attrs;
    const fg_tensor x = fg_saved(node, FGI_IMAGE), weight = fg_saved(node, FGI_WEIGHTS);
    const bool needs_dx = fg_needs_grad(node, FGI_IMAGE), needs_d_weight = fg_needs_grad(node, FGI_WEIGHTS);
    if (form->window.batch == 0) {
        fgi_zero_gradients(node, grad_in);
    } else if (fgi_recording(node)) {
        grad_in[FGI_IMAGE] = needs_dx ? fgi_partial(form, FGI_IMAGE, FG_NONE, weight, grad[0]) : FG_NONE;
        grad_in[FGI_WEIGHTS] = needs_d_weight ? fgi_partial(form, FGI_WEIGHTS, x, FG_NONE, grad[0]) : FG_NONE;
    } else {
        fgi_conv_args args = fgi_conv_geometry(form);
        args.x = fgi_in(x, FG_CHANNELS_LAST);
        args.weight = fgi_in(weight, FG_CHANNELS_LAST);
        args.dz = fgi_in(grad[0], FG_CHANNELS_LAST);
        args.dx = fgi_grad_out(node, grad_in, FGI_IMAGE, FG_CHANNELS_LAST);
        args.d_weight = fgi_grad_out(node, grad_in, FGI_WEIGHTS, FG_CHANNELS_LAST);
        FGI_LAUNCH(node->context, conv_backward, &args);
    }
}

fg_status fg_conv2d_depthwise_backward(fg_tensor grad, fg_tensor x, fg_tensor weight, const fg_window_options *window,
                                       fg_tensor *dx, fg_tensor *d_weight, fg_tensor *d_bias) {
    static const fg_op op =
        FGI_OP("conv2d_depthwise_backward", fgi_bilinear, conv_forward, plain_backward, fgi_describe_bilinear);
    fgi_direct call = {.name = op.name, .grad = grad, .in = {x, weight}, .wanted = {dx, d_weight, d_bias}};
    fgi_bilinear form;
    if (plan(fgi_direct_context(&call), &(arguments){op.name, true, x, weight, FG_NONE, window}, &form) &&
        fgi_direct_begin(&call, form.shapes[FGI_RESULT])) {
        const fg_tensor in[] = {fgi_as(x, form.dtypes[FGI_IMAGE]),
                                fgi_as_channels_last(weight, form.dtypes[FGI_WEIGHTS])};
        call.grad = fgi_as_channels_last(grad, form.dtypes[FGI_RESULT]);
        fgi_direct_rule(&call, &op, in, &form);
        if (d_bias)
            call.gradients[FGI_DIRECT_INPUTS] = fgi_bias_gradient(call.grad);
    }
    return fgi_direct_end(&call);
}
