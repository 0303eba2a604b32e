/* The backward pass. Every use of a tensor ran after the op that made it, so walking the tape in reverse reaches
 * each node with its gradients complete: no sorting, and no recursion. A pass has four stages:
 *     collect   the nodes that the output depends on
 *     mark      the inputs that lead to a wanted gradient
 *     propagate gradients through those, latest first
 *     deliver   the results, all or none (in gradients.c) */
#include "backward.h"

/* ---- Gradients from several uses add up ---- */

static void accumulate_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)attrs;
    const fgi_tensor *a = fgi_peek(in[0]);
    out[0] = fgi_handle(node->context, fgi_combine(FGI_ADD, a, fgi_peek(in[1]), &a->shape));
}

static void accumulate_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)node, (void)attrs;
    grad_in[0] = grad_in[1] = grad[0];
}

/* Only a recorded pass leaves gradients on the tape, whatever its seed, its hooks and its rules hand in. */
static fgi_tensor *hold(fg_tensor gradient) {
    fgi_tensor *x = fgi_peek(gradient);
    return x && x->node && !x->context->tape.recording ? fgi_view(x) : fgi_retain(x);
}

void fgi_accumulate(fg_context *fg, fgi_output *output, fg_tensor gradient) {
    static const fg_op add = {.size = FGI_BUILTIN_SIZE,
                              .name = "accumulate",
                              .forward = accumulate_forward,
                              .backward = accumulate_backward,
                              .differentiable = true};
    fgi_tensor *sum = output->sum;
    if (!sum) {
        output->sum = hold(gradient);
    } else if (fg->tape.recording || fg->watch) {
        output->sum = hold(fg_apply(&add, 2, (fg_tensor[]){fgi_handle(fg, sum), gradient}, NULL));
    } else { /* nobody would see the node */
        output->sum = fgi_combine(FGI_ADD, sum, fgi_peek(gradient), &sum->shape);
        fgi_release(sum);
    }
}

/* ---- Collect and mark ---- */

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

/* Marks the inputs that lead to a wanted gradient. The list has each node after its inputs' nodes. */
static void mark_needed_inputs(const fgi_pass *p) {
    for (fg_node *node = p->nodes; node; node = node->next)
        for (fgi_input *input = node->inputs; input < node->inputs + node->input_count; input++)
            input->needed = input->node && (input->node->outputs[input->output].wanted || must_run(input->node));
}

/* Finds a node that cannot run before any has run. */
static void check_rules(const fgi_pass *p) {
    for (const fg_node *node = p->nodes; node; node = node->next) {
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
}

/* Turns the list round. A leaf moves to just after its earliest user, so that its hook runs as soon as its gradient is
 * complete. Until a leaf has that place, its `next` points to itself. */
static void order_latest_first(fgi_pass *p) {
    fg_node *reversed = NULL;
    for (fg_node *node = p->nodes, *next; node; node = next) {
        next = node->next;
        if (fgi_is_leaf(node) && next) { /* the last of the list is the output's node, which has no user */
            node->next = node;
            continue;
        }
        for (const fgi_input *input = node->inputs; input < node->inputs + node->input_count; input++)
            if (input->node && input->node->next == input->node)
                push(&reversed, input->node);
        push(&reversed, node);
    }
    p->nodes = reversed;
}

/* ---- Propagate ---- */

bool fgi_check_gradient(fg_context *fg, const char *source, const char *name, fg_tensor gradient, fg_dtype dtype,
                        const fg_shape *shape) {
    const fgi_tensor *x = fgi_argument(fg, source, name, gradient);
    if (x && (x->dtype != dtype || !fgi_same_shape(&x->shape, shape)))
        fg_fail(fg, FG_INVALID, "%s: %s is %s %s, and must be %s %s", source, name, fg_dtype_name(x->dtype),
                FGI_SHAPE_TEXT(x->shape), fg_dtype_name(dtype), FGI_SHAPE_TEXT(*shape));
    return fg->status == FG_OK;
}

/* An output's complete gradient, as its hook leaves it; FG_NONE if it got none. */
static fg_tensor take_gradient(fg_context *fg, fgi_output *output) {
    if (!output->sum)
        return FG_NONE;
    fg_tensor gradient = fgi_handle(fg, output->sum);
    output->sum = NULL;
    const fg_tensor replaced = output->hook ? output->hook(gradient, output->hook_user) : FG_NONE;
    if (fgi_given(replaced) && fgi_check_gradient(fg, "hook", "the gradient", replaced, output->dtype, &output->shape))
        gradient = fgi_handle(fg, fgi_retain(fgi_peek(replaced))); /* a rule may overwrite what only it holds */
    if (output->wanted)
        output->sum = hold(gradient);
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
        if (fgi_check_gradient(fg, node->op.name, "a gradient from backward", grad_in[i], input->dtype, &input->shape))
            fgi_accumulate(fg, &input->node->outputs[input->output], grad_in[i]);
    }
}

static void visit(const fgi_pass *p, fg_node *node) {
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

void fgi_propagate(fgi_pass *p, fg_tensor seed) {
    const fgi_caller caller = p->fg->caller;
    p->fg->caller = FGI_RULE;
    fgi_launch_postponed(p->fg); /* those of an outer pass, which must not be lost if this one fails */
    mark_needed_inputs(p);
    check_rules(p);
    order_latest_first(p);
    fgi_accumulate(p->fg, &p->output->node->outputs[p->output->output], seed);
    for (fg_node *node = p->nodes; node && p->fg->status == FG_OK; node = node->next)
        visit(p, node);
    fgi_launch_postponed(p->fg);
    p->fg->caller = caller;
}
