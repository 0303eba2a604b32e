/* The backward pass. Every use of a tensor ran after the op that made it, so walking the tape in reverse reaches
 * each node with its gradients complete: no sorting, and no recursion. A pass has four stages:
 *     collect   the nodes that the output depends on
 *     prune     those that lead to no wanted gradient
 *     propagate gradients through the rest, latest first
 *     deliver   the results, all or none */
#include "tape.h"

typedef struct {
    fg_context *fg;
    const char *call;
    fgi_tensor *output;
    fg_node *nodes; /* linked by next */
    bool keep_graph, differentiable;
} pass;

/* ---- The one op that the engine knows: gradients from several uses add up ---- */

static void gather_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)attrs;
    const fgi_tensor *a = fgi_peek(in[0]);
    out[0] = fgi_handle(node->context, fgi_combine(FGI_ADD, a, fgi_peek(in[1]), &a->shape));
}

static void gather_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)node, (void)attrs;
    grad_in[0] = grad_in[1] = grad[0];
}

static void gather(fg_context *fg, fgi_output *output, fg_tensor gradient) {
    static const fg_op add =
        FG_OP(.name = "gather", .forward = gather_forward, .backward = gather_backward, .differentiable = true);
    if (output->gathered)
        gradient = fg_apply(&add, 2, (fg_tensor[]){fgi_handle(fg, output->gathered), gradient}, NULL);
    output->gathered = fgi_retain(fgi_peek(gradient));
}

/* ---- Collect and prune ---- */

static void push(fg_node **list, fg_node *node) {
    node->next = *list;
    *list = node;
}

/* True the first time. */
static bool claim(fg_node *node, const void *owner, const char *call) {
    if (node->pass && node->pass != owner)
        fg_fail(node->context, FG_INVALID, "%s: a backward pass is already running through %s", call, node->op.name);
    if (node->pass)
        return false;
    node->pass = owner;
    return true;
}

fg_node *fgi_collect(fg_node *last, const void *owner, const char *call) {
    fg_node *nodes = NULL, *leaves = NULL;
    int64_t unvisited = claim(last, owner, call);
    for (fg_node *node = last; unvisited > 0; node = node->earlier) {
        if (node->pass != owner)
            continue;
        unvisited--;
        push(&nodes, node);
        for (int i = 0; i < node->input_count; i++) {
            fg_node *source = node->inputs[i].node;
            if (!source || !claim(source, owner, call))
                continue;
            if (fgi_is_leaf(source))
                push(&leaves, source);
            else
                unvisited++;
        }
    }
    for (fg_node *next; leaves; leaves = next) {
        next = leaves->next;
        push(&nodes, leaves);
    }
    return nodes;
}

static bool must_run(const fg_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i].needed)
            return true;
    return false;
}

/* Marks the inputs that lead to a wanted gradient, and turns the list round. Finds what cannot run before anything
 * does. */
static void prune(pass *p) {
    fg_node *reversed = NULL;
    for (fg_node *node = p->nodes, *next; node; node = next) {
        next = node->next;
        push(&reversed, node);
        for (fgi_input *input = node->inputs; input < node->inputs + node->input_count; input++)
            input->needed = input->node && (input->node->outputs[input->output].wanted || must_run(input->node));
        if (!must_run(node))
            continue;
        if (node->spent)
            fg_fail(p->fg, FG_INVALID, "%s: an earlier pass freed what %s saved; give that pass keep_graph", p->call,
                    node->op.name);
        else if (!node->op.backward)
            fg_fail(p->fg, FG_INVALID, "%s: %s has no backward rule", p->call, node->op.name);
        else if (p->differentiable && !node->op.differentiable)
            fg_fail(p->fg, FG_UNSUPPORTED, "%s: %s is not marked differentiable, so it has no higher derivative",
                    p->call, node->op.name);
    }
    p->nodes = reversed;
}

/* ---- Propagate ---- */

static bool check_gradient(fg_context *fg, const char *source, const char *name, fg_tensor gradient, fg_dtype dtype,
                           const fg_shape *shape) {
    const fgi_tensor *x = fgi_argument(fg, source, name, gradient);
    if (x && (x->dtype != dtype || !fgi_same_shape(&x->shape, shape)))
        fg_fail(fg, FG_INVALID, "%s: %s is %s %s, and must be %s %s", source, name, fg_dtype_name(x->dtype),
                FGI_SHAPE_TEXT(x->shape), fg_dtype_name(dtype), FGI_SHAPE_TEXT(*shape));
    return fg->status == FG_OK;
}

/* An output's complete gradient, as its hook leaves it; FG_NONE if it got none. */
static fg_tensor take_gradient(fg_context *fg, fgi_output *output) {
    if (!output->gathered)
        return FG_NONE;
    fg_tensor gradient = fgi_handle(fg, output->gathered);
    output->gathered = NULL;
    const fg_tensor replaced = output->hook ? output->hook(gradient, output->hook_user) : FG_NONE;
    if (fgi_given(replaced) && check_gradient(fg, "hook", "the gradient", replaced, output->dtype, &output->shape))
        gradient = replaced;
    if (output->wanted)
        output->gathered = fgi_retain(fgi_peek(gradient));
    return gradient;
}

static void run_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[]) {
    fg_context *fg = node->context;
    if (fg->watch)
        fgi_watch_before(fg);
    node->op.backward(node, grad, grad_in, node->attrs);
    if (fg->watch)
        fgi_watch_after(node, true, grad, grad_in);
    for (int i = 0; i < node->input_count && fg->status == FG_OK; i++) {
        const fgi_input *input = &node->inputs[i];
        if (!input->needed)
            continue;
        if (!fgi_given(grad_in[i]))
            fg_fail(fg, FG_INVALID, "%s: backward gave no gradient for input %d", node->op.name, i);
        if (check_gradient(fg, node->op.name, "a gradient from backward", grad_in[i], input->dtype, &input->shape))
            gather(fg, &input->node->outputs[input->output], grad_in[i]);
    }
}

static void visit(const pass *p, fg_node *node) {
    const size_t bytes = (size_t)(node->op.outputs + node->input_count) * sizeof(fg_tensor);
    fg_tensor *grad = fgi_object_new(p->fg, bytes); /* and grad_in after it */
    if (!grad)
        return;
    const fg_scope scope = fg_scope_begin(p->fg);
    for (int i = 0; i < node->op.outputs; i++)
        grad[i] = take_gradient(p->fg, &node->outputs[i]);
    if (must_run(node) && p->fg->status == FG_OK) {
        run_backward(node, grad, grad + node->op.outputs);
        if (!p->keep_graph) {
            fgi_drop_saved(node);
            node->spent = true;
        }
    }
    fg_scope_end(scope);
    fgi_object_free(p->fg, grad, bytes);
}

static void propagate(pass *p, fg_tensor seed) {
    prune(p);
    gather(p->fg, &p->output->node->outputs[p->output->output], seed);
    for (fg_node *node = p->nodes; node && p->fg->status == FG_OK; node = node->next)
        visit(p, node);
}

/* ---- Beginning and ending a pass ---- */

/* Returns the seed: the gradient of the output. */
static fg_tensor begin(pass *p, fg_tensor output, const fg_gradient_options *given) {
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
        return check_gradient(p->fg, p->call, "seed", options.seed, y->dtype, &y->shape) ? options.seed
                                                                                         : fgi_failed(p->fg);
    if (fgi_count(&y->shape) != 1)
        return fg_fail(p->fg, FG_INVALID, "%s: the output %s is not one element; reduce it, or give a seed", p->call,
                       FGI_SHAPE_TEXT(y->shape));
    return fg_full(p->fg, y->dtype, y->shape, 1);
}

static void end(pass *p) {
    for (fg_node *node = p->nodes; node; node = node->next) {
        node->pass = NULL;
        for (fgi_output *output = node->outputs; output < node->outputs + node->op.outputs; output++) {
            fgi_release(output->gathered);
            output->gathered = NULL;
            output->wanted = false;
        }
    }
    fgi_release(p->output);
}

/* x * scale (FGI_MUL) or x / scale (FGI_DIV), by the loss scale that keeps f16 gradients from underflowing. */
static fgi_tensor *rescale(fg_context *fg, fgi_binary_op op, const fgi_tensor *x) {
    fgi_tensor scale = *fg->loss_scale;
    scale.shape = FG_SCALAR;
    const fgi_order order = fgi_memory_order(x);
    fgi_tensor *single = x->dtype == FG_F32 ? fgi_view(x) : fgi_clone(x, FG_F32, order);
    fgi_tensor *scaled = fgi_combine(op, single, &scale, &x->shape);
    fgi_tensor *result = x->dtype == FG_F32 ? fgi_view(scaled) : fgi_clone(scaled, x->dtype, order);
    fgi_release(single);
    fgi_release(scaled);
    return result;
}

/* Turns what an output has gathered into its next fg_grad: unscaled, added to the last, and in storage of its own. */
static void accumulate(fg_context *fg, fgi_output *output, bool scaled) {
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor gradient = fgi_handle(fg, output->gathered);
    const fgi_tensor *x = fgi_peek(gradient);
    output->gathered = fgi_retain(output->grad);
    if (x && scaled)
        gradient = fgi_handle(fg, rescale(fg, FGI_DIV, x));
    else if (x && !output->grad && !x->node && (x->references > 1 || x->storage->references > 1 || fgi_is_broadcast(x)))
        gradient = fgi_handle(fg, fgi_clone(x, x->dtype, fgi_memory_order(x)));
    gather(fg, output, gradient);
    if (output->gathered && !output->gathered->node)
        output->gathered->reshaped = false;
    fg_scope_end(scope);
}

#define FOR_EACH_OUTPUT(p, node, output)                                                                               \
    for (fg_node *node = (p)->nodes; node; node = node->next)                                                          \
        for (fgi_output *output = node->outputs; output < node->outputs + node->op.outputs; output++)

static void backward_into_leaves(pass *p, fg_tensor seed, bool is_loss) {
    fg_context *fg = p->fg;
    const bool scaled = is_loss && fg->loss_scale;
    if (is_loss && fgi_kernel_begin(fg)) {
        fg->device.backend->check_loss(&fg->device, p->output->dtype, fgi_read(p->output));
        fgi_kernel_end(fg);
    }
    if (scaled)
        seed = fgi_handle(fg, rescale(fg, FGI_MUL, fgi_peek(seed)));
    p->nodes = fgi_collect(p->output->node, p, p->call);
    FOR_EACH_OUTPUT (p, node, output)
        output->wanted = output->keeps_grad && !node->frozen;
    propagate(p, seed);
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
    pass p = {.fg = output.context, .call = call};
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

/* Where an input of fg_gradients gathers its gradient; NULL if the output does not depend on it. */
static fgi_output *place_in(const pass *p, fg_tensor input) {
    const fgi_tensor *x = fgi_peek(input);
    return x->node->pass == p ? &x->node->outputs[x->output] : NULL;
}

fg_status fg_gradients(fg_tensor output, size_t count, const fg_tensor inputs[], fg_tensor grads[],
                       const fg_gradient_options *options) {
    pass p = {.fg = output.context, .call = "fg_gradients"};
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
        propagate(&p, seed);
    }
    fg_scope_end(scope);
    for (size_t i = 0; i < count; i++) {
        const fgi_output *place = fg_error(p.fg) == FG_OK ? place_in(&p, inputs[i]) : NULL;
        grads[i] = place ? fgi_handle(p.fg, fgi_retain(place->gathered))
                         : fg_full(p.fg, fg_dtype_of(inputs[i]), fg_shape_of(inputs[i]), 0);
    }
    end(&p);
    fg_set_recording(p.fg, recording);
    fgi_note_backward(p.fg);
    return p.fg ? p.fg->status : FG_INVALID;
}
