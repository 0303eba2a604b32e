/* The trace, and the calls to the other tools that watch ops run. */
#include "watch.h"
#include "text.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void destroy(void *object) {
    fgi_watch *watch = object;
    fgi_page_close(watch);
    fgi_disown(watch->context, &watch->owned);
    watch->context->watch = NULL;
    fgi_profile_free(watch->profile);
    free(watch);
}

fgi_watch *fgi_watch_of(fg_context *fg) {
    if (fg && !fg->watch && (fg->watch = fgi_calloc(fg, 1, sizeof *fg->watch))) {
        fg->watch->context = fg;
        fgi_own(fg, &fg->watch->owned, destroy, fg->watch);
    }
    return fg ? fg->watch : NULL;
}

void fg_set_trace(fg_context *fg, FILE *out) {
    if (fgi_watch_of(fg))
        fg->watch->trace = out;
}

bool fg_set_anomaly_check(fg_context *fg, bool on) {
    fgi_compute_unread(fg); /* under the setting of their calls */
    const bool was = fgi_watch_of(fg) && fg->watch->anomaly;
    if (fgi_watch_of(fg))
        fg->watch->anomaly = on;
    return was;
}

const fgi_observer *fgi_observe(fg_context *fg, const fgi_observer *observer) {
    const fgi_observer *previous = fg->watch ? fg->watch->observer : NULL;
    if (observer ? fgi_watch_of(fg) : fg->watch)
        fg->watch->observer = observer;
    return previous;
}

static bool is_switched_on(const char *variable) {
    const char *value = getenv(variable);
    return value && value[0] && strcmp(value, "0") != 0;
}

void fgi_start_watching(fg_context *fg) {
    if (is_switched_on("FG_TRACE"))
        fg_set_trace(fg, stderr);
    if (is_switched_on("FG_ANOMALY"))
        fg_set_anomaly_check(fg, true);
    if (is_switched_on("FG_PAGE"))
        fg_record_page(fg, getenv("FG_PAGE"));
}

static void trace_gradient(FILE *out, const char *direction, const fg_node *node, int output, fg_tensor gradient) {
    const fgi_tensor *x = fgi_peek(gradient);
    if (!x)
        return;
    fprintf(out, "  %-4s d ", direction);
    fgi_put_text(out, fgi_output_name(node, output).text);
    fprintf(out, "%s%s = %s\n", x->shape.rank ? " " : "", x->shape.rank ? FGI_SHAPE_TEXT(x->shape) : "",
            fgi_brief_values(x).text);
}

static void trace(FILE *out, const fg_node *node, const fg_tensor grad[], const fg_tensor grad_in[]) {
    fprintf(out, "backward %" PRIu64 " ", node->number);
    fgi_put_text(out, node->op.name);
    fputs(node->layer[0] ? " in " : "", out);
    fgi_put_text(out, node->layer);
    fputc('\n', out);
    for (int i = 0; i < node->op.outputs; i++)
        trace_gradient(out, "in", node, i, grad[i]);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i].needed)
            trace_gradient(out, "out", node->inputs[i].node, node->inputs[i].output, grad_in[i]);
}

static size_t bytes_of(int count, const fg_tensor tensors[]) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += fgi_bytes(fgi_peek(tensors[i]));
    return bytes;
}

/* What a call reads and writes. An op whose result is a view of its input moves nothing. */
static size_t traffic(const fg_node *node, bool backward, const fg_tensor from[], const fg_tensor to[]) {
    const fgi_tensor *first_in = fgi_peek(from[0]), *first_out = fgi_peek(to[0]);
    if (node->op.outputs == 1 && first_in && first_out && first_in->storage == first_out->storage)
        return 0;
    size_t bytes = bytes_of(node->input_count, backward ? to : from) + bytes_of(node->op.outputs, backward ? from : to);
    for (int slot = 0; backward && slot < node->saved_count; slot++)
        bytes += fgi_bytes(node->saved[slot].tensor);
    return bytes;
}

bool fgi_watch_shows_gradients(const fg_context *fg) {
    return fg->watch && (fg->watch->trace || fg->watch->page || fg->watch->anomaly);
}

void fgi_watch_before(fg_context *fg) {
    fg->watch->depth++;
    fgi_profile_enter(fg);
}

void fgi_watch_after(fg_node *node, bool backward, const fg_tensor from[], const fg_tensor to[]) {
    fg_context *fg = node->context;
    fgi_watch *watch = fg->watch;
    if (watch->depth == 0) /* the watch began inside this op */
        return;
    if (watch->profile) {
        if (fg->status == FG_OK)
            fgi_launch_postponed(fg); /* its time is this op's */
        fgi_profile_leave(fg, node->op.name, backward, traffic(node, backward, from, to));
    }
    if (--watch->depth > 0)
        return;
    const fgi_observer *observer = fgi_observe(fg, NULL); /* what these read is none of the program's doing */
    if (backward && watch->trace && fg->status == FG_OK)
        trace(watch->trace, node, from, to);
    if (watch->page)
        fgi_page_note(watch->page, node, backward, from, to);
    const bool may_overflow = backward && fg->runtime.loss_scale; /* as scaled gradients do now and then */
    if (watch->anomaly && !may_overflow && fg->status == FG_OK)
        fgi_check_anomaly(node, backward, from, to);
    fgi_observe(fg, observer);
    if (observer && observer->after_op && fg->status == FG_OK)
        observer->after_op(observer->user, node, backward, from, to);
}

void fgi_watch_access(const fgi_tensor *x, bool written) {
    const fgi_watch *watch = x->context->watch;
    if (watch->observer && watch->observer->before_access)
        watch->observer->before_access(watch->observer->user, x, written, watch->depth > 0);
}
