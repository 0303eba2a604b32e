/* Keeping a call for later, and running it then. */
#include "call.h"
#include "ops/norm/norm.h"
#include <fusegrad/ops.h>

static uint32_t *readers_of(const fgi_tensor *x) {
    return x->deferred ? &x->deferred->readers : &x->storage->late_readers;
}

void fgi_set_operand(fgi_call *call, int index, fgi_tensor *x) {
    fgi_tensor *old = call->operands[index];
    call->operands[index] = fgi_retain(x);
    if (x)
        ++*readers_of(x);
    if (old)
        --*readers_of(old);
    fgi_release(old);
}

void fgi_call_new(const fgi_request *request, fgi_tensor *result) {
    fg_context *fg = result->context;
    const size_t bytes = sizeof(fgi_call) + request->attrs_size;
    fgi_call *call = fg->status == FG_OK ? fgi_object_take(fg, bytes) : NULL;
    if (!call)
        return;
    *call = (fgi_call){.context = fg,
                       .older = fg->calls.newest,
                       .number = fg->calls.made++,
                       .bytes = bytes,
                       .kind = request->kind,
                       .name = request->name,
                       .run = request->run,
                       .recording = fg->tape.recording,
                       .result = result};
    if (call->older)
        call->older->newer = call;
    fg->calls.newest = call;
    fg->calls.count++;
    memcpy(call->layer, fg->layer, sizeof call->layer);
    if (request->attrs)
        call->attrs = memcpy(call + 1, request->attrs, request->attrs_size);
    bool requires_grad = false;
    for (int i = 0; i < FGI_MOST_OPERANDS; i++) {
        fgi_set_operand(call, i, fgi_peek(request->in[i]));
        requires_grad = requires_grad || fg_requires_grad(request->in[i]);
    }
    call->readers = result->deferred ? result->deferred->readers : 0;
    result->deferred = call;
    result->will_require_grad = call->recording && requires_grad;
}

fgi_tensor *fgi_new_deferred(const fgi_request *request) {
    fg_context *fg = request->in[0].context;
    fgi_tensor *y = fgi_new_without_storage(fg, request->dtype, &request->shape,
                                            fgi_layout_order(request->shape.rank, request->layout));
    if (y)
        fgi_call_new(request, y);
    if (y && y->deferred)
        return y;
    fgi_object_free(fg, y, sizeof *y);
    return NULL;
}

void fgi_call_free(fgi_call *call) {
    fg_context *fg = call->context;
    if (call->older)
        call->older->newer = call->newer;
    *(call->newer ? &call->newer->older : &fg->calls.newest) = call->older;
    fg->calls.count--;
    for (int i = 0; i < FGI_MOST_OPERANDS; i++)
        fgi_set_operand(call, i, NULL);
    for (int i = 0; i < FGI_CHAIN_PLACES; i++)
        fgi_release(call->bypassed[i]);
    if (call->node)
        fgi_node_release(call->node);
    fgi_object_free(fg, call, call->bytes);
}

void fgi_operands_of(const fgi_call *call, fg_tensor in[FGI_MOST_OPERANDS]) {
    if (call->result && !call->outdated)
        fgi_measure_norm(call->result->deferred);
    fgi_operands_so_far(call, in);
}

void fgi_operands_so_far(const fgi_call *call, fg_tensor in[FGI_MOST_OPERANDS]) {
    if (call->outdated)
        fg_fail(call->context, FG_INVALID, "%s: fg_set_frozen changed its operand during an error; call it again",
                call->name);
    for (int i = 0; i < FGI_MOST_OPERANDS; i++)
        in[i] = call->operands[i] ? fgi_handle(call->context, fgi_retain(call->operands[i])) : FG_NONE;
}

void fgi_enter_call(const fgi_call *call, fgi_present *present) {
    fg_context *fg = call->context;
    *present =
        (fgi_present){fg_scope_begin(fg), fg_set_recording(fg, call->recording), fg->caller, fg->deferred_op, ""};
    memcpy(present->layer, fg->layer, sizeof fg->layer);
    memcpy(fg->layer, call->layer, sizeof fg->layer);
    fg->caller = FGI_RULE;
    fg->deferred_op = call->name;
}

void fgi_leave_call(const fgi_present *present) {
    fg_context *fg = present->scope.context;
    fg_scope_end(present->scope);
    fg_set_recording(fg, present->recording);
    memcpy(fg->layer, present->layer, sizeof fg->layer);
    fg->caller = present->caller;
    fg->deferred_op = present->deferred_op;
}

/* The bias of a linear op is added to rows [rows, features], whatever shape the program sees. */
fg_tensor fgi_in_shape(fg_tensor x, const fg_shape *shape) {
    const fgi_tensor *tensor = fgi_peek(x);
    return !tensor || fgi_same_shape(&tensor->shape, shape) ? x : fg_reshape(x, *shape);
}

fg_tensor fgi_run_alone(const fgi_call *call, const fg_shape *shape) {
    const uint64_t first_node = call->context->tape.nodes_made;
    fg_tensor in[FGI_MOST_OPERANDS];
    fgi_operands_of(call, in);
    const fg_tensor y = fgi_in_shape(call->run(in, call->attrs), shape);
    if (call->kind == FGI_NORM_OP && ((const fgi_norm_attrs *)call->attrs)->only_bias)
        fgi_copy_on_write(call->operands[FGI_NORM_BIAS], first_node);
    return y;
}
