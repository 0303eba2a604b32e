#include "direct.h"

fg_context *fgi_direct_context(const fgi_direct *call) {
    return FGI_CONTEXT_OF(call->in[0], call->in[1], call->grad);
}

bool fgi_direct_begin(fgi_direct *call, fg_shape shape) {
    fg_context *fg = fgi_direct_context(call);
    const fgi_tensor *grad = fgi_float_argument(fg, call->name, "grad", call->grad);
    if (grad && !fgi_same_shape(&grad->shape, &shape))
        fg_fail(fg, FG_INVALID, "%s: grad is %s, and must be %s like the op's result", call->name,
                FGI_SHAPE_TEXT(grad->shape), FGI_SHAPE_TEXT(shape));
    if (!grad || !fgi_check_types(call->name, "grad", call->grad, "the op's result", call->in[0]))
        return false;
    call->scope = fg_scope_begin(fg);
    call->was_recording = fg->tape.recording;
    if (!fg_requires_grad(call->grad) && !fg_requires_grad(call->in[0]) && !fg_requires_grad(call->in[1]))
        fg_set_recording(fg, false);
    return fg->status == FG_OK;
}

void fgi_direct_rule(fgi_direct *call, const fg_op *op, const fg_tensor in[FGI_DIRECT_INPUTS], const void *attrs) {
    fg_context *fg = call->scope.context;
    const fg_tensor grad = fgi_as(call->grad, fg_dtype_of(in[0]));
    fg_op single = *op;
    single.outputs = 1;
    fg_node *node = fg->status == FG_OK ? fgi_node_new(fg, &single, FGI_DIRECT_INPUTS, attrs) : NULL;
    if (!node)
        return;
    fgi_node_link(node);
    for (int i = 0; i < FGI_DIRECT_INPUTS; i++) {
        node->inputs[i] =
            (fgi_input){.needed = call->wanted[i] != NULL, .dtype = fg_dtype_of(in[i]), .shape = fg_shape_of(in[i])};
        fg_save(node, i, call->wanted[1 - i] ? in[i] : FG_NONE);
    }
    if (fg->status == FG_OK && (call->wanted[0] || call->wanted[1]))
        op->backward(node, &grad, call->gradients, attrs);
    fgi_node_release(node);
}

fg_status fgi_direct_end(fgi_direct *call) {
    fg_context *fg = fgi_direct_context(call);
    fgi_tensor *results[FGI_DIRECT_INPUTS + 1] = {NULL};
    if (call->scope.context) {
        for (int i = 0; i <= FGI_DIRECT_INPUTS; i++)
            if (call->wanted[i])
                results[i] = fgi_retain(fgi_peek(fgi_as(call->gradients[i], fg_dtype_of(call->in[i > 0]))));
        fg_set_recording(fg, call->was_recording);
        fg_scope_end(call->scope);
    }
    for (int i = 0; i <= FGI_DIRECT_INPUTS; i++)
        if (call->wanted[i] && fg_error(fg) == FG_OK) {
            *call->wanted[i] = fgi_as_result(fgi_handle(fg, results[i]));
        } else if (call->wanted[i]) {
            fgi_release(results[i]);
            *call->wanted[i] = fgi_failed(fg);
        }
    return fg ? fg->status : FG_INVALID;
}
