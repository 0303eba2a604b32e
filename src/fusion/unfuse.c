/* Undoing a fusion. In y = conv(relu(norm(z))) as one node, the gradient goes from y straight to z. That is right until
 * the program asks for the gradient of the ReLU's result, or puts a hook on it. */
#include "call.h"
#include "ops/norm/norm.h"

/* With NULL: any tensor that the program has a handle to */
static bool bypasses(const fgi_call *call, const fgi_tensor *x) {
    for (int i = 0; i < FGI_CHAIN_PLACES; i++)
        if (call->bypassed[i] && (x ? call->bypassed[i] == x : call->bypassed[i]->handles > 0))
            return true;
    return false;
}

static bool can_be_named(const fgi_call *recipe) {
    return bypasses(recipe, NULL);
}

static void bypass(fgi_call *recipe, int place, fgi_tensor *x) {
    recipe->bypassed[place] = fgi_retain(x);
    x->bypasses++;
}

static void end_bypasses(fgi_call *recipe) {
    for (int i = 0; i < FGI_CHAIN_PLACES; i++)
        if (recipe->bypassed[i])
            recipe->bypassed[i]->bypasses--;
    fgi_call_free(recipe);
}

void fgi_keep_recipe(const fgi_chain *chain, fgi_tensor *result, bool measured) {
    fgi_call *recipe = chain->calls[0];
    if (result->node && measured)
        bypass(recipe, FGI_MEASURED_RESULT, result);
    for (int i = 1; i < FGI_CHAIN_PLACES; i++)
        if (chain->calls[i] && chain->calls[i]->result->will_require_grad)
            bypass(recipe, i, chain->calls[i]->result);
    if (!result->node || !can_be_named(recipe)) {
        fgi_call_free(recipe);
        return;
    }
    recipe->node = result->node;
    recipe->node->references++;
}

void fgi_run_recipe(fgi_call *recipe) {
    fg_context *fg = recipe->context;
    fgi_tensor *measured = recipe->bypassed[FGI_MEASURED_RESULT];
    if (recipe->node->references == 1) { /* nothing else leads to the node */
        end_bypasses(recipe);
        return;
    }
    for (int i = FGI_CHAIN_PLACES - 1; i > 0; i--) /* a chain from its start, so that nothing fuses again */
        if (recipe->bypassed[i] && recipe->bypassed[i]->deferred)
            fgi_compute_alone(recipe->bypassed[i]);
    fgi_present present;
    fgi_enter_call(recipe, &present);
    const fg_tensor y = fgi_run_alone(recipe, &recipe->node->outputs[0].shape);
    const fg_measured z = measured ? fg_moments(y, NULL) : (fg_measured){.z = y};
    fgi_splice(recipe->node, (const fg_tensor[]){z.z, z.mean, z.variance});
    if (fg->status == FG_OK && measured) { /* its gradient is whole only where that of the moments has joined it */
        fgi_node_release(measured->node);
        fgi_attach(measured, fgi_peek(y)->node, fgi_peek(y)->output);
    }
    fgi_leave_call(&present);
    if (fg->status == FG_OK)
        end_bypasses(recipe);
}

/* Running a call may free or add any other, so each of these searches starts again from the newest. */
static fgi_call *recipe_that_bypasses(const fg_context *fg, const fgi_tensor *x) {
    fgi_call *call = fg->status == FG_OK && (!x || x->bypasses > 0) ? fg->calls.newest : NULL;
    while (call && !(bypasses(call, x) && (x || !call->node->pass))) /* no new pass can enter a running one's nodes */
        call = call->older;
    return call;
}

void fgi_unfuse(fg_context *fg, const fgi_tensor *x) {
    for (fgi_call *recipe; (recipe = recipe_that_bypasses(fg, x));)
        fgi_run_recipe(recipe);
    if (x && x->bypasses > 0) /* it had lost all its handles, and came back through fg_saved */
        fg_fail(fg, FG_UNSUPPORTED,
                "the gradient of this tensor %s was fused away in fg_forward; call fg_keep on it there",
                FGI_SHAPE_TEXT(x->shape));
}

static fgi_call *first_named_call(const fg_context *fg, uint64_t first) {
    for (fgi_call *call = fg->status == FG_OK ? fg->calls.newest : NULL; call && call->number >= first;
         call = call->older)
        if (call->result ? call->result->handles > 0 : can_be_named(call))
            return call;
    return NULL;
}

/* Freeing a recipe frees pending calls, but no other recipe. */
static fgi_call *recipe_from(fgi_call *call) {
    while (call && call->result)
        call = call->older;
    return call;
}

void fgi_drop_recipes(fg_context *fg, bool all) {
    for (fgi_call *recipe = recipe_from(fg->calls.newest), *next; recipe; recipe = next) {
        next = recipe_from(recipe->older);
        if (all || !can_be_named(recipe))
            fgi_call_free(recipe);
    }
    fg->calls.count_when_swept = fg->calls.count;
}

/* A forward function that holds many handles keeps the list long, which is then swept ever less often. */
void fgi_sweep_calls(fg_context *fg) {
    enum { SHORT_LIST = 64 };
    if (fg->calls.count <= SHORT_LIST || fg->calls.count > 2 * fg->calls.count_when_swept)
        fgi_drop_recipes(fg, false);
}

void fgi_finish_calls(fg_context *fg, uint64_t first) {
    fgi_drop_recipes(fg, false);
    for (fgi_call *call; (call = first_named_call(fg, first));)
        if (call->result)
            fgi_compute(call->result);
        else
            fgi_run_recipe(call);
    fgi_end_waiting(fg);
    fgi_forget_waiting(fg, first); /* after an error, which may have left z's operands unwritten */
    fgi_drop_recipes(fg, false);
}
