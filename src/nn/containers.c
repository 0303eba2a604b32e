/* Modules that are made of others: sequential, residual, and the user's own. */
#include "module.h"
#include <string.h>

static fgi_flow sequential_forward(fg_module *self, fgi_flow flow) {
    for (uint32_t i = 0; i < self->child_count; i++) {
        const fgi_flow before = flow;
        flow = fgi_run(self->children[i], before);
        if (i > 0)
            fgi_flow_release(&before); /* so that only what backward needs piles up */
    }
    return flow;
}

fg_module *fg_nn_sequential(fg_context *fg) {
    fg_module *module = fgi_module_new(fg, "sequential", sequential_forward, NULL, 0);
    if (module)
        module->takes_children = true;
    return module;
}

static fgi_flow residual_forward(fg_module *self, fgi_flow in) {
    fg_module *branch = fg_module_child(self, 0), *shortcut = fg_module_child(self, 1);
    const fgi_flow x = fgi_flow_of(fgi_settle(in));
    const fgi_flow y = branch ? fgi_run(branch, x) : x;
    return fgi_flow_of(
        fgi_settle_with(y, fgi_settle(shortcut ? fgi_run(shortcut, x) : x), *(const fg_activation *)self->settings));
}

fg_module *fg_nn_residual(fg_context *fg, fg_module *branch, fg_module *shortcut, fg_activation activation) {
    const fg_scope scope = fg_scope_begin(fg);
    if ((unsigned)activation > FG_RELU6)
        fg_fail(fg, FG_INVALID, "residual: activation %d is not FG_IDENTITY, FG_RELU or FG_RELU6", (int)activation);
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

static fgi_flow user_forward(fg_module *self, fgi_flow in) {
    const fg_module_options *options = &((const user_settings *)self->settings)->options;
    return fgi_flow_of(options->forward(self, fgi_settle(in), options->user));
}

fg_module *fg_nn_module(fg_context *fg, const fg_module_options *given) {
    fg_module_options options = FG_INIT(fg_module_options, );
    if (!fgi_read_options(fg, "fg_nn_module", given, &options))
        return NULL;
    if (!options.forward || (options.user_size > 0 && !options.user)) {
        fg_fail(fg, FG_INVALID, "fg_nn_module: %s",
                options.forward ? "user is NULL, but has a size" : "a module needs a forward");
        return NULL;
    }
    fg_module *module = fgi_module_new(fg, options.kind ? options.kind : "module", user_forward, NULL,
                                       sizeof(user_settings) + options.user_size);
    if (!module)
        return NULL;
    user_settings *settings = module->settings;
    if (options.user_size > 0)
        options.user = memcpy(settings->user_copy, options.user, options.user_size);
    settings->options = options;
    module->takes_children = true;
    return module;
}
