/* Modules that are made of others: sequential, residual, and the user's own. */
#include "module.h"
#include "ops/unary.h"
#include <string.h>

static fg_tensor sequential_forward(fg_module *self, fg_tensor x) {
    for (uint32_t i = 0; i < self->child_count; i++) {
        const fg_tensor before = x;
        x = fgi_run(self->children[i], before);
        if (i > 0)
            fg_release(before); /* so that only what backward needs piles up */
    }
    return x;
}

fg_module *fg_nn_sequential(fg_context *fg) {
    fg_module *module = fgi_module_new(fg, "sequential", sequential_forward, NULL, 0);
    if (module)
        module->takes_children = true;
    return module;
}

static bool contains(const fg_module *module, fgi_layer_type type) {
    bool found = module->type == type;
    for (uint32_t i = 0; i < module->child_count && !found; i++)
        found = contains(module->children[i], type);
    return found;
}

/* A shortcut that runs first comes last in backward. With a stride, it then adds to only some pixels of dx. But no
 * program must be able to tell, by the random numbers that it gets or by what its own functions do. */
static bool may_run_shortcut_first(const fg_module *block, const fg_module *shortcut) {
    return block->context->fusion && !contains(block, FGI_CALLBACK_LAYER) && !contains(shortcut, FGI_DROPOUT_LAYER) &&
           !contains(shortcut, FGI_DROP_PATH_LAYER);
}

static fg_tensor residual_forward(fg_module *self, fg_tensor x) {
    fg_module *branch = fg_module_child(self, 0), *shortcut = fg_module_child(self, 1);
    const fg_activation activation = *(const fg_activation *)self->settings;
    fgi_argument(self->context, "residual", "x", x); /* both sides read x, so it is computed once for them */
    const bool shortcut_first = shortcut && may_run_shortcut_first(self, shortcut);
    const fg_tensor early = shortcut_first ? fgi_run(shortcut, x) : x;
    const fg_tensor y = branch ? fgi_run(branch, x) : x;
    const fg_tensor sum = fg_add(y, shortcut && !shortcut_first ? fgi_run(shortcut, x) : early);
    return activation == FG_IDENTITY ? sum
                                     : fgi_activate(sum, (fgi_activation){activation, FGI_DEFAULT_NEGATIVE_SLOPE});
}

fg_module *fg_nn_residual(fg_context *fg, fg_module *branch, fg_module *shortcut, fg_activation activation) {
    const fg_scope scope = fg_scope_begin(fg);
    if (!fgi_class_of(activation).name)
        fg_fail(fg, FG_INVALID, "residual: activation %d must be an fg_activation other than FG_NCRELU",
                (int)activation);
    fg_module *module = fgi_module_new(fg, "residual", residual_forward, &activation, sizeof activation);
    fgi_adopt(module, "", branch);
    if (shortcut)
        fgi_adopt(module, "downsample", shortcut);
    return fgi_module_finish(scope, module);
}

typedef struct {
    fg_module_options options;
    max_align_t user_copy[];
} user_settings;

static void *user_of(user_settings *settings) {
    return settings->options.user_size > 0 ? settings->user_copy : settings->options.user;
}

static void user_forward(fg_module *self, const fg_tensor in[], fg_tensor out[]) {
    user_settings *settings = self->settings;
    if (settings->options.forward)
        out[0] = settings->options.forward(self, in[0], user_of(settings));
    else
        settings->options.forward_many(self, in, out, user_of(settings));
}

static bool check_user_module(fg_context *fg, const fg_module_options *options) {
    const int most = options->forward ? 1 : FGI_MOST_MODULE_TENSORS;
    if (!options->forward == !options->forward_many)
        fg_fail(fg, FG_INVALID, "fg_nn_module: a module needs a forward or a forward_many, and not both");
    if (options->user_size > 0 && !options->user)
        fg_fail(fg, FG_INVALID, "fg_nn_module: user is NULL, but has a size");
    if (options->inputs < 1 || options->inputs > most || options->outputs < 1 || options->outputs > most)
        fg_fail(fg, FG_INVALID,
                "fg_nn_module: %d inputs and %d outputs; a forward has 1 of each, and a forward_many from 1 to %d",
                options->inputs, options->outputs, FGI_MOST_MODULE_TENSORS);
    return fg_error(fg) == FG_OK;
}

fg_module *fg_nn_module(fg_context *fg, const fg_module_options *given) {
    fg_module_options options = FG_INIT(fg_module_options, );
    if (!fgi_read_options(fg, "fg_nn_module", given, &options))
        return NULL;
    options.inputs += options.inputs == 0;
    options.outputs += options.outputs == 0;
    if (!check_user_module(fg, &options))
        return NULL;
    fg_module *module = fgi_module_new(fg, options.kind ? options.kind : "module", NULL, NULL,
                                       sizeof(user_settings) + options.user_size);
    if (!module)
        return NULL;
    user_settings *settings = module->settings;
    settings->options = options;
    if (options.user_size > 0)
        memcpy(settings->user_copy, options.user, options.user_size);
    module->type = FGI_CALLBACK_LAYER;
    module->forward_many = user_forward;
    module->inputs = (size_t)options.inputs;
    module->outputs = (size_t)options.outputs;
    module->takes_children = true;
    return module;
}
