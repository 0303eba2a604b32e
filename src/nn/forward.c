/* Running modules. While one runs, ops may defer their work so that it fuses (fusion/defer.h). */
#include "inspect/watch.h"
#include "module.h"
#include "ops/window/weights.h"
#include <string.h>

static size_t write_path(const fg_module *module, char path[FGI_LAYER_PATH]) {
    if (!module->parent)
        return path[0] = '\0', 0;
    const size_t length = write_path(module->parent, path);
    snprintf(path + length, FGI_LAYER_PATH - length, "%s%s", length && module->name[0] ? "." : "", module->name);
    return length + strlen(path + length);
}

/* fg_scope_return of several results, which are all empty after an error */
static void return_all(fg_scope scope, size_t count, fg_tensor out[]) {
    fgi_tensor *results[FGI_MOST_MODULE_TENSORS];
    for (size_t i = 0; i < count; i++)
        results[i] = scope.context->status == FG_OK ? fgi_retain(fgi_peek(out[i])) : NULL;
    fg_scope_end(scope);
    for (size_t i = 0; i < count; i++)
        out[i] = fgi_handle(scope.context, results[i]);
}

static void run(fg_module *module, const fg_tensor in[], fg_tensor out[]) {
    fg_context *fg = module->context;
    const size_t outputs = module->outputs;
    const fg_scope scope = fg_scope_begin(fg);
    char outer_layer[FGI_LAYER_PATH]; /* messages and nodes name the layer that they come from */
    memcpy(outer_layer, fg->layer, sizeof outer_layer);
    write_path(module, fg->layer);
    if (module->forward_many)
        module->forward_many(module, in, out);
    else
        out[0] = module->forward(module, in[0]);
    for (size_t i = 0; i < outputs; i++) {
        char name[32];
        if (outputs > 1)
            snprintf(name, sizeof name, "output %zu", i);
        fgi_lazy_argument(fg, module->kind, outputs > 1 ? name : "the result", out[i]);
    }
    memcpy(fg->layer, outer_layer, sizeof outer_layer);
    return_all(scope, outputs, out);
    module->last_output = fg_shape_of(out[0]);
    fgi_sweep_calls(fg);
}

static void expect_weights(const fg_module *module, fgi_prepared **list) {
    if (module->type == FGI_DIRAC_LAYER)
        fgi_expect_dirac(module, list);
    else
        for (uint32_t i = 0; i < module->member_count; i++)
            fgi_expect_weight(list, (const fg_tensor[FGI_DIRAC_INPUTS]){module->members[i].tensor}, 1);
    for (uint32_t i = 0; i < module->child_count; i++)
        expect_weights(module->children[i], list);
}

/* Nothing stays deferred once the program, or an op's rule, has its results. */
static void run_outermost(fg_module *module, const fg_tensor in[], fg_tensor out[]) {
    fg_context *fg = module->context;
    const fgi_caller caller = fg->caller;
    const uint64_t first_call = fg->calls.made;
    const fg_scope scope = fg_scope_begin(fg);
    fgi_prepared *const outer = fg->prepared, *weights = NULL;
    if (fg->fusion && !fgi_is_watched(fg)) /* a tool sees each op do its own work */
        expect_weights(module, &weights);
    fgi_prepare_weights(fg, weights);
    fg->prepared = fg->status == FG_OK ? weights : NULL;
    fg->caller = FGI_MODULE;
    run(module, in, out);
    fg->caller = caller;
    fgi_finish_calls(fg, first_call);
    fg->prepared = outer;
    fgi_drop_prepared(fg, weights);
    return_all(scope, module->outputs, out);
    fgi_drop_recipes(fg, false);
}

static bool check_counts(const fg_module *module, const char *call, size_t inputs, size_t outputs) {
    if (inputs != module->inputs || outputs != module->outputs)
        fg_fail(module->context, FG_INVALID,
                "%s: this %s has %zu input(s) and %zu output(s), not %zu and %zu; call fg_forward_many with those",
                call, module->kind, module->inputs, module->outputs, inputs, outputs);
    return module->context->status == FG_OK;
}

fg_tensor fgi_run(fg_module *module, fg_tensor x) {
    if (!check_counts(module, "fg_forward", 1, 1))
        return fgi_failed(module->context);
    fg_tensor y = FG_NONE;
    run(module, &x, &y);
    return y;
}

static void run_for_program(fg_module *module, const fg_tensor in[], fg_tensor out[]) {
    fg_context *fg = module->context;
    (fg->caller == FGI_MODULE ? run : run_outermost)(module, in, out);
    if (!module->parent)
        fgi_note_forward(fg);
}

fg_tensor fg_forward(fg_module *module, fg_tensor x) {
    if (!module)
        return fg_fail(x.context, FG_INVALID, "fg_forward: the module is NULL");
    if (!fgi_lazy_argument(module->context, "fg_forward", "x", x) || !check_counts(module, "fg_forward", 1, 1))
        return fgi_failed(module->context);
    fg_tensor y = FG_NONE;
    run_for_program(module, &x, &y);
    return y;
}

fg_status fg_forward_many(fg_module *module, size_t inputs, const fg_tensor in[], size_t outputs, fg_tensor out[]) {
    const char *call = "fg_forward_many";
    fg_context *fg = module ? module->context : in ? fgi_context_of(inputs, in) : NULL;
    fg_tensor made[FGI_MOST_MODULE_TENSORS] = {0}; /* since out may be in */
    if (!module || !in || !out) {
        fg_fail(fg, FG_INVALID, "%s: %s is NULL", call, !module ? "the module" : in ? "out" : "in");
    } else if (check_counts(module, call, inputs, outputs)) {
        for (size_t i = 0; i < inputs; i++)
            if (inputs == 1 || fgi_given(in[i]))
                fgi_lazy_argument(fg, call, "an input", in[i]);
        if (fg->status == FG_OK)
            run_for_program(module, in, made);
    }
    const fg_status status = fg ? fg->status : FG_INVALID;
    for (size_t i = 0; out && i < outputs; i++)
        out[i] = status == FG_OK ? made[i] : fgi_failed(fg);
    return status;
}
