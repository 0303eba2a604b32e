/* The builders behind fg_model_new, and the pieces that they share. This folder uses the public API only. */
#ifndef FGI_MODELS_H
#define FGI_MODELS_H

#include <fusegrad.h>
#include <stdio.h>

fg_module *fgi_mobilenet(fg_context *fg, int channels, int classes, int stem_width, int stem_stride);
fg_module *fgi_diracnet(fg_context *fg, int channels, int classes, int depth, int width);
fg_module *fgi_rednet26(fg_context *fg, int channels, int classes);
fg_module *fgi_resnet18(fg_context *fg, int channels, int classes);

/* Without bias, and padded so that only the stride changes the size */
static inline fg_module *fgi_conv(fg_context *fg, int in, int out, int kernel, int stride) {
    return fg_nn_conv2d(fg, in, out, FG_NO_BIAS, FG_WINDOW(.kernel = kernel, .stride = stride, .padding = kernel / 2));
}

/* Appends a layer, then "bn" and (unless it is NULL) "act", each with the suffix. */
static inline void fgi_append_normed(fg_module *parent, const char *name, fg_module *layer, int channels,
                                     const char *suffix, fg_module *(*activation)(fg_context *fg)) {
    fg_context *fg = fg_module_context(parent);
    char suffixed[16];
    fg_nn_append(parent, name, layer);
    snprintf(suffixed, sizeof suffixed, "bn%s", suffix);
    fg_nn_append(parent, suffixed, fg_nn_batch_norm(fg, channels, NULL));
    snprintf(suffixed, sizeof suffixed, "act%s", suffix);
    if (activation)
        fg_nn_append(parent, suffixed, activation(fg));
}

static inline fg_module *fgi_append_head(fg_module *net, const char *name, int channels, int classes) {
    fg_context *fg = fg_module_context(net);
    fg_nn_append(net, "pool", fg_nn_global_avg_pool(fg));
    fg_nn_append(net, name, fg_nn_linear(fg, channels, classes, FG_WITH_BIAS));
    return net;
}

#endif
