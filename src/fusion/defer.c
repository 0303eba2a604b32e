/* Deferring an op, and computing its result when that is needed. */
#include "call.h"
#include "ops/norm/norm.h"

static bool may_defer(const fg_context *fg) {
    return fg->caller == FGI_MODULE && fg->fusion && fg->status == FG_OK;
}

/* A write through a raw pointer, or by another framework, cannot be seen coming, so such an operand is read at once. If
 * it is small beside the result, a copy costs less than a lost fusion. */
void fgi_read_exposed_operands(fgi_tensor *y) {
    fgi_call *call = y->deferred;
    bool exposed[FGI_MOST_OPERANDS];
    size_t bytes = 0;
    for (int i = 0; i < FGI_MOST_OPERANDS; i++) {
        const fgi_tensor *x = call->operands[i];
        exposed[i] = x && !x->deferred && x->storage->exposed;
        bytes += exposed[i] ? fgi_bytes(x) : 0;
    }
    if (2 * bytes > fgi_bytes(y))
        fgi_compute(y);
    for (int i = 0; y->deferred && i < FGI_MOST_OPERANDS; i++)
        if (exposed[i])
            fgi_copy_operand(call, i);
}

/* A sum's second term may stay a deferred norm, which the sum's kernel then applies. */
static bool is_shortcut(const fgi_request *request, int index) {
    const fgi_tensor *term = fgi_peek(request->in[index]);
    return request->kind == FGI_ADD_OP && fgi_length_of_term(request->in[index]) == 1 &&
           term->deferred->recording == term->context->tape.recording;
}

static bool reads_awaited(const fgi_request *request) {
    for (int i = 0; i < FGI_MOST_OPERANDS; i++) {
        const fgi_tensor *x = fgi_peek(request->in[i]);
        if (x && !x->deferred && x->storage->awaited)
            return true;
    }
    return false;
}

fg_tensor fgi_defer(const fgi_request *request) {
    fg_context *fg = request->in[0].context;
    if (!may_defer(fg))
        return request->run(request->in, request->attrs);
    for (int i = 1; i < FGI_MOST_OPERANDS; i++)
        if (fgi_is_deferred(request->in[i]) && !is_shortcut(request, i))
            fgi_compute(fgi_peek(request->in[i]));
    if (reads_awaited(request)) /* or the late write would make this call go first */
        fgi_end_waiting(fg);
    fgi_tensor *x = fgi_peek(request->in[0]);
    const bool follows_norm = request->kind == FGI_ACTIVATION_OP || request->kind == FGI_GATE_OP;
    if (follows_norm && x->deferred && x->deferred->recording == fg->tape.recording)
        fgi_split_bias(x, request->kind == FGI_GATE_OP);

    fgi_tensor *y = fgi_new_deferred(request);
    if (!y)
        return fgi_failed(fg);
    /* What cannot join a chain runs now, so that work is done in the program's order, and chains stay short. */
    const fgi_chain chain = fgi_match(y->deferred);
    if (!chain.pattern) {
        fgi_release(y);
        return request->run(request->in, request->attrs);
    }
    if (chain.length == 1 && x->deferred)
        fgi_compute(x);
    fgi_read_exposed_operands(y);
    return fgi_handle_unless_failed(fg, y);
}

bool fgi_norm_may_wait(fg_tensor x) {
    fgi_call *call = fgi_is_deferred(x) ? fgi_peek(x)->deferred : NULL;
    return call && may_defer(x.context) && call->recording == x.context->tape.recording &&
           fgi_may_start_expansion(call);
}

/* Gives a deferred tensor the storage and the node of its value, and takes its call away. */
static void become(fgi_tensor *x, const fgi_tensor *value) {
    x->storage = value->storage;
    x->storage->references++;
    x->storage->late_readers += x->deferred->readers;
    x->deferred->result = NULL;
    x->deferred = NULL;
    x->offset = value->offset;
    memcpy(x->strides, value->strides, sizeof x->strides);
    if (value->node)
        fgi_attach(x, value->node, value->output);
}

void fgi_compute_alone(fgi_tensor *x) {
    fgi_call *call = x->deferred;
    fgi_present present;
    fgi_retain(x);
    fgi_enter_call(call, &present);
    const fgi_tensor *value = fgi_peek(fgi_run_alone(call, &x->shape));
    if (x->context->status == FG_OK) {
        become(x, value);
        fgi_call_free(call);
    }
    fgi_leave_call(&present);
    fgi_release(x);
}

/* Returns z and its moments in the caller's scope if it measures. */
static fg_measured compute_chain(const fgi_chain *chain, const fg_running_options *measure) {
    fgi_tensor *x = chain->calls[0]->result;
    fg_context *fg = x->context;
    fgi_present present;
    fgi_enter_call(chain->calls[0], &present);
    fg_measured out = fgi_run_chain(chain, measure);
    const fgi_tensor *value = fgi_peek(fgi_in_shape(out.z, &x->shape));
    if (fg->status == FG_OK) {
        become(x, value);
        for (int i = 1; i < FGI_CHAIN_PLACES; i++)
            if (chain->calls[i]) {
                chain->calls[i]->absorbed = true;
                chain->calls[i]->loaded |= chain->calls[0]->kind != FGI_MEAN_OP;
            }
        fgi_keep_recipe(chain, x, measure != NULL);
    }
    if (measure) {
        out = fgi_return_measured(present.scope, (const fg_tensor[]){out.z, out.mean, out.variance});
        present.scope.id = 0;
    }
    fgi_leave_call(&present);
    return out;
}

void fgi_compute(fgi_tensor *x) {
    if (x->context->status != FG_OK)
        return;
    const fgi_chain chain = fgi_match(x->deferred);
    if (chain.pattern && chain.length > 1)
        compute_chain(&chain, NULL);
    else
        fgi_compute_alone(x);
}

bool fgi_run_measuring(fg_tensor x, const fg_running_options *running, fg_measured *measured) {
    fgi_call *call = fgi_is_deferred(x) ? fgi_peek(x)->deferred : NULL;
    const bool can_measure = call && (call->kind == FGI_CONV_OP || call->kind == FGI_MAX_POOL_OP);
    if (!can_measure || call->recording != x.context->tape.recording)
        return false;
    const fgi_chain chain = fgi_match(call);
    *measured = compute_chain(&chain, running);
    return true;
}

bool fgi_measure_deferred(fg_tensor handle, const fg_running_options *running, fg_measured *measured) {
    fg_context *fg = handle.context;
    if (!fgi_is_deferred(handle))
        return false;
    const fgi_tensor *const written[] = {fgi_peek(running->mean), fgi_peek(running->variance),
                                         fgi_peek(running->batches)};
    for (int i = 0; i < 3 && written[i]; i++) { /* the chain may read them, or a waiting norm of it write them */
        fgi_before_write(written[i]);
        if (written[i]->storage->awaited)
            fgi_end_waiting(fg);
    }
    return may_defer(fg) && fgi_run_measuring(handle, running, measured);
}

/* Newest first, so that a chain's inner calls are absorbed, not run. */
void fgi_compute_unread(fg_context *fg) {
    if (fg_error(fg) != FG_OK || fg->caller == FGI_RULE)
        return;
    for (const fgi_call *call = fg->calls.newest; call && call->number >= fg->calls.made_when_computed;) {
        if (!call->result || call->result->handles == 0 || call->absorbed) {
            call = call->older;
            continue;
        }
        fgi_compute(call->result);
        if (fg->status != FG_OK)
            return;
        call = fg->calls.newest;
    }
    fgi_end_waiting(fg);
    fg->calls.made_when_computed = fg->calls.made;
}
