/* Running modules, and fusing each batch norm with its neighbours on the way. */
#include "module.h"
#include <string.h>

static size_t write_path(const fg_module *module, char path[FGI_LAYER_PATH]) {
    if (!module->parent)
        return path[0] = '\0', 0;
    const size_t length = write_path(module->parent, path);
    snprintf(path + length, FGI_LAYER_PATH - length, "%s%s", length && module->name[0] ? "." : "", module->name);
    return length + strlen(path + length);
}

/* Messages and nodes name the layer that they come from, also when its work is done late. */
typedef struct {
    char path[FGI_LAYER_PATH];
} outer_layer;

static outer_layer enter(const fg_module *module) {
    outer_layer outer;
    memcpy(outer.path, module->context->layer, sizeof outer.path);
    write_path(module, module->context->layer);
    return outer;
}

static void leave(const fg_module *module, const outer_layer *outer) {
    memcpy(module->context->layer, outer->path, sizeof outer->path);
}

fgi_flow fgi_run(fg_module *module, fgi_flow in) {
    fg_context *fg = module->context;
    if (fg->status != FG_OK)
        return fgi_flow_of(fgi_failed(fg));
    const fg_scope scope = fg_scope_begin(fg);
    const outer_layer outer = enter(module);
    fgi_flow out = module->forward(module, in);
    if (!fg->fusion)
        out = fgi_flow_of(fgi_settle(out));
    if (!fgi_argument(fg, module->kind, "the result", out.tensors[FGI_FLOW_X]))
        out = fgi_flow_of(fgi_failed(fg));
    leave(module, &outer);
    module->last_output = fg_shape_of(out.tensors[FGI_FLOW_X]);

    fgi_tensor *kept[FGI_FLOW_TENSORS];
    for (int i = 0; i < FGI_FLOW_TENSORS; i++)
        kept[i] = fgi_retain(fgi_peek(out.tensors[i]));
    fg_scope_end(scope);
    for (int i = 0; i < FGI_FLOW_TENSORS; i++)
        out.tensors[i] = fgi_handle(out.tensors[i].context, kept[i]);
    return out;
}

void fgi_flow_release(const fgi_flow *flow) {
    for (int i = 0; i < FGI_FLOW_TENSORS; i++)
        fg_release(flow->tensors[i]);
}

fg_tensor fg_forward(fg_module *module, fg_tensor x) {
    if (!module)
        return fg_fail(x.context, FG_INVALID, "fg_forward: the module is NULL");
    if (!fgi_argument(module->context, "fg_forward", "x", x))
        return fgi_failed(module->context);
    const fg_scope scope = fg_scope_begin(module->context);
    const fg_tensor y = fg_scope_return(scope, fgi_settle(fgi_run(module, fgi_flow_of(x))));
    if (!module->parent)
        fgi_note_forward(module->context);
    return y;
}

/* ---- Doing the work that is pending ---- */

static fg_norm_options norm_of(const fgi_flow *flow) {
    const fg_tensor *t = flow->tensors;
    return (fg_norm_options)FG_INIT(fg_norm_options, .mean = t[FGI_FLOW_MEAN], .variance = t[FGI_FLOW_VARIANCE],
                                    .weight = t[FGI_FLOW_GAIN], .bias = t[FGI_FLOW_SHIFT], .epsilon = flow->epsilon,
                                    .activation = flow->activation);
}

static fg_measured convolve(const fgi_flow *flow, bool measure, const fg_running_options *running) {
    const fg_tensor *t = flow->tensors;
    const fg_norm_options norm = norm_of(flow);
    const outer_layer outer = enter(flow->convolution);
    fg_measured z = {FG_NONE, FG_NONE, FG_NONE};
    if (flow->norm || measure)
        z = fg_conv2d_fused(t[FGI_FLOW_X], t[FGI_FLOW_WEIGHT], t[FGI_FLOW_BIAS], flow->window,
                            FG_FUSION(.input_norm = flow->norm ? &norm : NULL, .measure = measure, .running = running));
    else
        z.z = fg_conv2d(t[FGI_FLOW_X], t[FGI_FLOW_WEIGHT], t[FGI_FLOW_BIAS], flow->window);
    leave(flow->convolution, &outer);
    return z;
}

static fg_tensor normalise(const fgi_flow *flow, fg_tensor residual) {
    const fg_norm_options norm = norm_of(flow);
    const outer_layer outer = enter(flow->norm);
    const fg_tensor y = fg_affine_act(flow->tensors[FGI_FLOW_X], &norm, residual);
    leave(flow->norm, &outer);
    return y;
}

fg_tensor fgi_settle(fgi_flow flow) {
    return flow.convolution ? convolve(&flow, false, NULL).z
           : flow.norm      ? normalise(&flow, FG_NONE)
                            : flow.tensors[FGI_FLOW_X];
}

fg_measured fgi_settle_measured(fgi_flow flow, const fg_running_options *running) {
    return flow.convolution ? convolve(&flow, true, running) : fg_moments(fgi_settle(flow), running);
}

static bool ends_in_bare_norm(const fgi_flow *flow) {
    return flow->norm && !flow->convolution && flow->activation == FG_IDENTITY;
}

fg_tensor fgi_settle_with(fgi_flow flow, fg_tensor residual, fg_activation activation) {
    const fg_shape own = fg_shape_of(flow.tensors[FGI_FLOW_X]), added = fg_shape_of(residual);
    if (!ends_in_bare_norm(&flow) || !fgi_same_shape(&own, &added))
        return fgi_settle(fgi_then_activate(fgi_flow_of(fg_add(fgi_settle(flow), residual)), activation));
    flow.activation = activation;
    return normalise(&flow, residual);
}

/* ---- Adding to it ---- */

fgi_flow fgi_then_convolve(fgi_flow flow, const fg_module *layer, fg_tensor weight, fg_tensor bias,
                           const fg_window_options *window) {
    if (flow.convolution)
        flow = fgi_flow_of(fgi_settle(flow));
    flow.convolution = layer;
    flow.window = window;
    flow.tensors[FGI_FLOW_WEIGHT] = weight;
    flow.tensors[FGI_FLOW_BIAS] = bias;
    return flow;
}

fgi_flow fgi_then_activate(fgi_flow flow, fg_activation activation) {
    static fg_tensor (*const ops[])(fg_tensor) = {[FG_RELU] = fg_relu, [FG_RELU6] = fg_relu6, [FG_NCRELU] = fg_ncrelu};
    if (activation == FG_IDENTITY)
        return flow;
    if (!ends_in_bare_norm(&flow))
        return fgi_flow_of(ops[activation](fgi_settle(flow)));
    flow.activation = activation;
    return activation == FG_NCRELU ? fgi_flow_of(fgi_settle(flow)) : flow;
}
