/* The calls that run a backward pass: what they want from it, and where they put the results. */
#include "backward.h"

/* Returns the seed: the gradient of the output. */
static fg_tensor begin(fgi_pass *p, fg_tensor output, const fg_gradient_options *given) {
    fg_gradient_options options = FG_INIT(fg_gradient_options, );
    fgi_tensor *y = fgi_argument(p->fg, p->call, "the output", output);
    if (!y || !fgi_read_options(p->fg, p->call, given, &options))
        return fgi_failed(p->fg);
    if (!fgi_requires_grad(y))
        return fg_fail(p->fg, FG_INVALID, "%s: the output was not recorded from any tensor that requires a gradient",
                       p->call);
    p->output = fgi_retain(y);
    p->differentiable = options.differentiable;
    p->keep_graph = options.keep_graph || options.differentiable;
    fg_set_recording(p->fg, p->differentiable);
    if (fgi_given(options.seed))
        return fgi_check_gradient(p->fg, p->call, "seed", options.seed, y->dtype, &y->shape) ? options.seed
                                                                                             : fgi_failed(p->fg);
    if (fgi_count(&y->shape) != 1)
        return fg_fail(p->fg, FG_INVALID, "%s: the output %s is not one element; reduce it, or give a seed", p->call,
                       FGI_SHAPE_TEXT(y->shape));
    return fg_full(p->fg, y->dtype, y->shape, 1);
}

#define FOR_EACH_OUTPUT(p, node, output)                                                                               \
    for (fg_node *node = (p)->nodes; node; node = node->next)                                                          \
        for (fgi_output *output = node->outputs; output < node->outputs + node->op.outputs; output++)

static void end(fgi_pass *p) {
    FOR_EACH_OUTPUT (p, node, output) {
        fgi_release(output->gathered);
        output->gathered = NULL;
        output->wanted = false;
        node->pass = NULL;
    }
    fgi_release(p->output);
}

/* Rules hand gradients on as they are, or as views, but the caller must be able to write to each. */
static fg_tensor unshared(fgi_tensor *x) {
    if (x->node)
        return fgi_handle(x->context, fgi_retain(x));
    const bool shared = x->references > 1 || x->storage->references > 1 || x->storage->borrowed || fgi_is_broadcast(x);
    return fgi_as_result(fgi_handle(x->context, shared ? fgi_clone(x, x->dtype, fgi_memory_order(x)) : fgi_retain(x)));
}

/* ---- Into the leaves ---- */

static fgi_tensor *in_type(const fgi_tensor *x, fg_dtype dtype) {
    return !x || x->dtype == dtype ? fgi_view(x) : fgi_clone(x, dtype, fgi_memory_order(x));
}

/* x * scale (FGI_MUL) or x / scale (FGI_DIV), by the loss scale that keeps f16 gradients from underflowing. */
static fg_tensor rescale(fg_context *fg, fgi_binary_op op, const fgi_tensor *x) {
    fgi_tensor scale = *fg->loss_scale;
    scale.shape = FG_SCALAR;
    const fg_dtype wide = x->dtype == FG_F64 ? FG_F64 : FG_F32;
    fgi_tensor *a = in_type(x, wide), *b = in_type(&scale, wide), *scaled = fgi_combine(op, a, b, &x->shape);
    const fg_tensor result = fgi_handle(fg, in_type(scaled, x->dtype));
    fgi_release(a);
    fgi_release(b);
    fgi_release(scaled);
    return result;
}

/* Turns what an output has gathered into its next fg_grad: unscaled, and added to the last. */
static void accumulate(fg_context *fg, fgi_output *output, bool scaled) {
    const fg_scope scope = fg_scope_begin(fg);
    fgi_tensor *x = output->gathered;
    output->gathered = fgi_retain(output->grad);
    fgi_gather(fg, output,
               scaled         ? rescale(fg, FGI_DIV, x)
               : output->grad ? fgi_handle(fg, fgi_retain(x))
                              : unshared(x));
    fgi_release(x);
    fg_scope_end(scope);
}

static void backward_into_leaves(fgi_pass *p, fg_tensor seed, bool is_loss) {
    fg_context *fg = p->fg;
    const bool scaled = is_loss && fg->loss_scale;
    if (is_loss && fgi_kernel_begin(fg)) {
        fg->device.backend->check_loss(&fg->device, p->output->dtype, fgi_read(p->output));
        fgi_kernel_end(fg);
    }
    if (scaled)
        seed = rescale(fg, FGI_MUL, fgi_peek(seed));
    p->nodes = fgi_collect(p->output->node, p, p->call);
    FOR_EACH_OUTPUT (p, node, output)
        output->wanted = output->keeps_grad && !node->frozen;
    fgi_propagate(p, seed);
    FOR_EACH_OUTPUT (p, node, output)
        if (output->gathered)
            accumulate(fg, output, scaled);
    /* A step's gradients end with it, and its optimizer tests for faults on the device, so it need not wait. */
    if (is_loss && !fg->in_step)
        fg_synchronize(fg);
    FOR_EACH_OUTPUT (p, node, output)
        if (output->gathered && fg->status == FG_OK)
            fgi_set_grad(output, fgi_retain(output->gathered));
}

static fg_status backward(const char *call, fg_tensor output, const fg_gradient_options *options, bool is_loss) {
    fgi_pass p = {.fg = output.context, .call = call};
    const fg_scope scope = fg_scope_begin(p.fg);
    const bool recording = fg_set_recording(p.fg, false);
    const fg_tensor seed = begin(&p, output, options);
    if (fg_error(p.fg) == FG_OK)
        backward_into_leaves(&p, seed, is_loss);
    end(&p);
    fg_set_recording(p.fg, recording);
    fg_scope_end(scope);
    fgi_note_backward(p.fg);
    return p.fg ? p.fg->status : FG_INVALID;
}

fg_status fg_backward(fg_tensor loss) {
    return backward("fg_backward", loss, NULL, true);
}

fg_status fg_backward_with(fg_tensor output, const fg_gradient_options *options) {
    return backward("fg_backward_with", output, options, false);
}

/* ---- To the caller ---- */

/* Where an input of fg_gradients gathers its gradient; NULL if the output does not depend on it. */
static fgi_output *place_in(const fgi_pass *p, fg_tensor input) {
    const fgi_tensor *x = fgi_peek(input);
    return x && x->node->pass == p ? &x->node->outputs[x->output] : NULL;
}

fg_status fg_gradients(fg_tensor output, size_t count, const fg_tensor inputs[], fg_tensor grads[],
                       const fg_gradient_options *options) {
    fgi_pass p = {.fg = output.context, .call = "fg_gradients"};
    const fg_scope scope = fg_scope_begin(p.fg);
    const bool recording = fg_set_recording(p.fg, false);
    const fg_tensor seed = begin(&p, output, options);
    for (size_t i = 0; i < count; i++)
        if (fgi_argument(p.fg, p.call, "an input", inputs[i]) && !fg_requires_grad(inputs[i]))
            fg_fail(p.fg, FG_INVALID, "%s: input %zu does not require a gradient; use fg_require_grad", p.call, i);
    if (fg_error(p.fg) == FG_OK) {
        p.nodes = fgi_collect(p.output->node, &p, p.call);
        for (size_t i = 0; i < count; i++)
            if (place_in(&p, inputs[i]))
                place_in(&p, inputs[i])->wanted = true;
        fgi_propagate(&p, seed);
    }
    fg_scope_end(scope);
    for (size_t i = 0; i < count; i++) {
        const fgi_output *place = fg_error(p.fg) == FG_OK ? place_in(&p, inputs[i]) : NULL;
        grads[i] = place && place->gathered ? unshared(place->gathered)
                                            : fg_full(p.fg, fg_dtype_of(inputs[i]), fg_shape_of(inputs[i]), 0);
    }
    end(&p);
    fg_set_recording(p.fg, recording);
    fgi_note_backward(p.fg);
    return p.fg ? p.fg->status : FG_INVALID;
}
