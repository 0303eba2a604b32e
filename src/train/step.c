/* The replayed step. */
#include "accumulate.h"
#include "device/inputs.h"
#include "fusion/defer.h"
#include "inspect/watch.h"
#include "parallel/ranks.h"
#include <fusegrad/step.h>
#include <stdlib.h>

enum { VARIANTS = 8 };

/* What a variant knows of an input. One that is FG_NONE has rank -1. */
typedef struct {
    fg_dtype dtype;
    fg_shape shape;
    fgi_order order;
} input_form;

/* The step for one set of input shapes and one mode. */
typedef struct {
    uint64_t mode, last_run; /* last_run is 0 while this is unused */
    bool recording, warm;
    size_t count;
    input_form *forms;
    fgi_step_input *inputs; /* the graph's fixed buffers */
    bool collective;        /* its function makes sums over the ranks */
    fgi_capture *capture;
    int64_t graph_number;        /* which the ranks that captured together share; 0 if there is none */
    fgi_tensor *result;          /* where the graph leaves it, */
    fgi_gradient_list gradients; /* and those of a step that accumulates */
} variant;

struct fg_step {
    fg_context *context;
    fgi_owned owned;
    fg_function function;
    void *user;
    bool accumulates;
    fgi_gradient_list made; /* by the function's last call, if the step accumulates */
    uint64_t runs, revision;
    variant variants[VARIANTS];
};

static void free_inputs(size_t count, fgi_step_input *inputs) {
    for (size_t i = 0; inputs && i < count; i++)
        fgi_input_free(&inputs[i]);
    free(inputs);
}

static void clear_graph(fg_context *fg, variant *v) {
    fgi_release(v->result);
    fgi_free_gradients(&v->gradients);
    fgi_capture_free(fg, v->capture);
    free_inputs(v->count, v->inputs);
}

static void clear_variant(fg_context *fg, variant *v) {
    clear_graph(fg, v);
    free(v->forms);
    *v = (variant){0};
}

static void clear_variants(fg_step *step) {
    for (int i = 0; i < VARIANTS; i++)
        clear_variant(step->context, &step->variants[i]);
}

void fg_step_free(fg_step *step) {
    if (!step)
        return;
    fgi_disown(step->context, &step->owned);
    clear_variants(step);
    free(step);
}

static void destroy(void *step) {
    fg_step_free(step);
}

fg_step *fg_step_new_with(fg_context *fg, fg_function function, void *user, const fg_step_options *given) {
    fg_step_options options = FG_INIT(fg_step_options, );
    if (!function)
        fg_fail(fg, FG_INVALID, "fg_step_new: the function is NULL");
    fg_step *step = fg_error(fg) == FG_OK && fgi_read_options(fg, "fg_step_new_with", given, &options)
                        ? fgi_calloc(fg, 1, sizeof *step)
                        : NULL;
    if (step) {
        *step = (fg_step){.context = fg, .function = function, .user = user, .accumulates = options.accumulate};
        fgi_own(fg, &step->owned, destroy, step);
    }
    return step;
}

fg_step *fg_step_new(fg_context *fg, fg_function function, void *user) {
    return fg_step_new_with(fg, function, user, NULL);
}

static bool fits(const fg_context *fg, const variant *v, size_t count, const fg_tensor in[]) {
    bool same =
        v->last_run && v->mode == fg->runtime.replay.mode && v->recording == fg->tape.recording && v->count == count;
    for (size_t i = 0; same && i < count; i++) {
        const fgi_tensor *x = fgi_peek(in[i]);
        const input_form *form = &v->forms[i];
        same = x ? x->dtype == form->dtype && fgi_same_shape(&x->shape, &form->shape) : form->shape.rank < 0;
    }
    return same;
}

/* The variant for these inputs, made in the place of the least recently used if there is none. */
static variant *variant_for(fg_step *step, size_t count, const fg_tensor in[]) {
    fg_context *fg = step->context;
    if (step->revision != fg->revision)
        clear_variants(step);
    step->revision = fg->revision;
    variant *oldest = step->variants;
    for (variant *v = step->variants; v < step->variants + VARIANTS; v++) {
        if (fits(fg, v, count, in))
            return v;
        oldest = v->last_run < oldest->last_run ? v : oldest;
    }
    clear_variant(fg, oldest);
    input_form *forms = fgi_calloc(fg, count, sizeof *forms);
    if (!forms)
        return NULL;
    *oldest =
        (variant){.mode = fg->runtime.replay.mode, .recording = fg->tape.recording, .count = count, .forms = forms};
    for (size_t i = 0; i < count; i++) {
        const fgi_tensor *x = fgi_peek(in[i]);
        forms[i] = x ? (input_form){x->dtype, x->shape, fgi_memory_order(x)} : (input_form){.shape.rank = -1};
    }
    return oldest;
}

/* The function's copies of the inputs; NULL if there is no memory for the list. */
static fgi_step_input *begin_inputs(fg_context *fg, const variant *v, fgi_tensor *const given[]) {
    fgi_step_input *inputs = fgi_calloc(fg, v->count, sizeof *inputs);
    for (size_t i = 0; inputs && i < v->count; i++)
        inputs[i] = fgi_input_begin(given[i], v->forms[i].order);
    return inputs;
}

static size_t bytes_copied(const variant *v, const fgi_step_input inputs[]) {
    size_t bytes = 0;
    for (size_t i = 0; inputs && i < v->count; i++)
        bytes += inputs[i].copy && !inputs[i].copy->storage->borrows ? 2 * fgi_bytes(inputs[i].copy) : 0;
    return bytes;
}

static bool is_in_buffer(const variant *v, const fgi_tensor *x) {
    for (const fgi_step_input *input = v->inputs; x && input < v->inputs + v->count; input++)
        if ((input->copy && input->copy->storage == x->storage) ||
            (input->converted && input->converted->storage == x->storage))
            return true;
    return false;
}

static size_t fill(fgi_tensor *buffer, const fgi_tensor *x) {
    fgi_copy(buffer, x);
    return buffer ? fgi_bytes(buffer) + fgi_bytes(x) : 0;
}

/* The program may hand in a buffer that the function kept. Its values are then set aside before any is filled. */
static void fill_inputs(fg_context *fg, const variant *v, fgi_tensor *given[]) {
    size_t bytes = 0;
    fgi_profile_enter(fg);
    for (size_t i = 0; i < v->count; i++)
        if (is_in_buffer(v, given[i])) {
            fgi_tensor *buffer = given[i];
            given[i] = fgi_clone(buffer, buffer->dtype, v->forms[i].order);
            fgi_release(buffer);
        }
    for (size_t i = 0; i < v->count; i++)
        bytes += fill(v->inputs[i].copy, given[i]) + fill(v->inputs[i].converted, given[i]);
    fgi_profile_leave(fg, "step inputs", false, bytes);
}

/* Calls the function, and returns its result; NULL for FG_NONE or after an error. */
static fgi_tensor *call(fg_step *step, const variant *v, fgi_step_input inputs[]) {
    fg_context *fg = step->context;
    const size_t bytes = (v->count + 1) * sizeof(fg_tensor);
    fg_tensor *in = fg->status == FG_OK ? fgi_object_new(fg, bytes) : NULL;
    if (!in)
        return NULL;
    const fg_scope scope = fg_scope_begin(fg);
    for (size_t i = 0; i < v->count; i++)
        in[i] = inputs[i].copy ? fgi_handle(fg, fgi_view(inputs[i].copy)) : FG_NONE;
    const uint64_t optimizer_steps = fg->runtime.optimizers.steps_taken;
    const fgi_caller caller = fg->caller;
    fg->caller = FGI_PROGRAM;
    fg->runtime.replay.in_step = true;
    fg->runtime.replay.accumulates = step->accumulates;
    fg->runtime.replay.inputs = inputs;
    fg->runtime.replay.input_count = v->count;
    const fg_tensor made = step->function(in, step->user);
    fg->runtime.replay.in_step = fg->runtime.replay.accumulates = false;
    fg->runtime.replay.input_count = 0;
    fg->caller = caller;
    fgi_tensor *result =
        fgi_given(made) ? fgi_view(fgi_argument(fg, "fg_step_run", "the function's result", made)) : NULL;
    fg_scope_end(scope);
    if (step->accumulates)
        step->made = fgi_take_gradients(fg);
    fgi_note_dropped_gradients(fg, fg->runtime.optimizers.steps_taken == optimizer_steps);
    fgi_drop_gradients(fg);
    fgi_object_free(fg, in, bytes);
    for (size_t i = 0; i < v->count; i++)
        fgi_input_end(&inputs[i]);
    return result;
}

static bool is_replayable(const fg_context *fg) {
    return fg->device.backend->replay && (!fg->ranks || fg->ranks->transport.replayable);
}

/* call, which also finds out whether the variant is collective (parallel/replay.c) */
static fgi_tensor *call_among_ranks(fg_step *step, variant *v, fgi_step_input inputs[]) {
    struct fgi_ranks *ranks = step->context->ranks;
    if (!ranks || !is_replayable(step->context) || v->collective)
        return call(step, v, inputs);
    const uint64_t sums_before = ranks->sums_begun;
    ranks->owes_vote = true;
    fgi_tensor *result = call(step, v, inputs);
    ranks->owes_vote = false;
    v->collective = ranks->sums_begun != sums_before;
    return result;
}

/* The first run of a variant is not captured: it loads libraries, makes plans and fills the pool.
 * *gradients are those that the run has made, and stay the step's. */
static fgi_tensor *run(fg_step *step, variant *v, fgi_tensor *given[], fgi_gradient_list *gradients) {
    fg_context *fg = step->context;
    const bool profiled = !v->collective && fg->watch && fg->watch->profile && !fg->watch->trace &&
                          !fg->watch->anomaly && !fg->watch->page;
    const bool can_capture = is_replayable(fg) && v->warm && (profiled || !fgi_is_watched(fg));
    const fgi_run_kind kind = v->collective             ? fgi_agree_on_run(fg, can_capture, &v->graph_number)
                              : !can_capture            ? FGI_CALL
                              : v->capture && !profiled ? FGI_REPLAY
                                                        : FGI_CAPTURE;
    if (kind == FGI_CALL) {
        fgi_profile_enter(fg);
        fgi_step_input *inputs = begin_inputs(fg, v, given);
        fgi_profile_leave(fg, "step inputs", false, bytes_copied(v, inputs));
        fgi_tensor *result = fg->status == FG_OK ? call_among_ranks(step, v, inputs) : NULL;
        free_inputs(v->count, inputs);
        v->warm = fg->status == FG_OK;
        *gradients = step->made;
        return result;
    }
    if (kind == FGI_CAPTURE) {
        clear_graph(fg, v);
        fgi_capture_begin(fg);
        v->inputs = begin_inputs(fg, v, given);
        v->result = call_among_ranks(step, v, v->inputs);
        v->gradients = step->made;
        step->made = (fgi_gradient_list){0};
        v->capture = fgi_capture_end(fg);
        v->graph_number = v->capture ? v->graph_number : 0;
    }
    fgi_poll_ranks(fg);
    if (v->capture && fg->status == FG_OK) {
        fill_inputs(fg, v, given);
        fgi_capture_replay(fg, v->capture);
    }
    if (profiled) { /* This graph holds the profile's stamps, so it serves once. */
        fgi_capture_free(fg, v->capture);
        v->capture = NULL;
    }
    if (v->collective)
        fgi_finish_sums(fg);
    *gradients = v->gradients;
    return fgi_retain(v->result);
}

fg_tensor fg_step_run(fg_step *step, size_t count, const fg_tensor in[]) {
    if (!step)
        return fg_fail(fgi_context_of(count, in), FG_INVALID, "fg_step_run: the step is NULL");
    fg_context *fg = step->context;
    if (fg->runtime.replay.in_step)
        return fg_fail(fg, FG_INVALID, "fg_step_run: a step cannot run inside another");
    if (count > 0 && !in)
        return fg_fail(fg, FG_INVALID, "fg_step_run: the inputs are NULL");
    for (size_t i = 0; i < count; i++)
        if (fgi_given(in[i]))
            fgi_argument(fg, "fg_step_run", "an input", in[i]);
    fgi_finish_calls(fg, 0); /* inside a module: its deferred work is no part of this step */
    if (fg->status == FG_OK)
        fgi_launch_postponed(fg); /* nor, inside a hook, is that of the backward pass */
    variant *v = fg->status == FG_OK ? variant_for(step, count, in) : NULL;
    /* The function may release the program's handles. */
    fgi_tensor **given = v ? fgi_calloc(fg, count, sizeof(fgi_tensor *)) : NULL;
    if (!given)
        return fgi_failed(fg);
    for (size_t i = 0; i < count; i++)
        given[i] = fgi_retain(fgi_peek(in[i]));
    v->last_run = ++step->runs;
    fgi_note_step(fg);
    fgi_gradient_list earlier = step->accumulates ? fgi_take_gradients(fg) : (fgi_gradient_list){0};
    fgi_note_dropped_gradients(fg, false);
    fgi_drop_gradients(fg);
    fgi_gradient_list added = {0};
    fgi_tensor *result = run(step, v, given, &added);
    for (size_t i = 0; i < count; i++)
        fgi_release(given[i]);
    free(given);
    fgi_put_gradients_back(earlier);
    fgi_free_gradients(&earlier);
    fgi_add_gradients(fg, added);
    fgi_free_gradients(&step->made);
    if (!result)
        return fg->status == FG_OK ? FG_NONE : fgi_failed(fg);
    fgi_tensor *copy = fgi_clone(result, result->dtype, fgi_memory_order(result));
    fgi_release(result);
    return fgi_handle(fg, copy);
}
