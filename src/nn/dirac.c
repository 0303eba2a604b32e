/* The Dirac convolution layer, and folding a trained one into a plain convolution. */
#include "module.h"
#include "ops/window/weights.h"
#include "ops/window/window.h"
#include <math.h>

enum { WEIGHT, ALPHA, BETA };

typedef struct {
    fg_window_options window;
    bool ncrelu;
} dirac_settings;

static int parts_of(const fg_module *self) {
    return ((const dirac_settings *)self->settings)->ncrelu ? 2 : 1;
}

static fg_tensor whole_weight(const fg_module *self) {
    return fg_dirac_weight(fgi_member_at(self, WEIGHT), fgi_member_at(self, ALPHA), fgi_member_at(self, BETA),
                           parts_of(self));
}

void fgi_expect_dirac(const fg_module *layer, fgi_prepared **list) {
    const fg_tensor in[] = {fgi_member_at(layer, WEIGHT), fgi_member_at(layer, ALPHA), fgi_member_at(layer, BETA)};
    fgi_expect_weight(list, in, parts_of(layer));
}

static fg_tensor dirac_forward(fg_module *self, fg_tensor x) {
    const dirac_settings *settings = self->settings;
    if (settings->ncrelu)
        x = fg_ncrelu(x);
    const fg_tensor z = fg_conv2d(x, whole_weight(self), FG_NONE, &settings->window);
    return self->child_count > 0 ? fgi_run(self->children[0], z) : z;
}

fg_module *fg_nn_dirac(fg_context *fg, int in, int out, const fg_window_options *window,
                       const fg_dirac_options *given) {
    fg_dirac_options options = FG_INIT(fg_dirac_options, );
    dirac_settings settings;
    if (!fgi_check_sizes(fg, "dirac", in, out) || !fgi_read_options(fg, "dirac", given, &options) ||
        !fgi_read_window(fg, "dirac", window, FGI_HAS_DILATION | FGI_NEEDS_KERNEL, &settings.window))
        return NULL;
    settings.ncrelu = options.ncrelu;
    const fg_dtype dtype = fg_default_dtype(fg);
    const fg_shape shape =
        FG_SHAPE(out, (int64_t)in * (options.ncrelu ? 2 : 1), settings.window.kernel_h, settings.window.kernel_w);
    const fg_scope scope = fg_scope_begin(fg);
    fg_module *module = fgi_module_new(fg, "dirac", dirac_forward, &settings, sizeof settings);
    if (module)
        module->type = FGI_DIRAC_LAYER;
    fgi_register_weight(module, fg_kaiming_normal(fg, dtype, shape, sqrt(2)));
    fg_nn_register(module, "alpha", fg_full(fg, dtype, FG_SHAPE(out), 1), FG_PARAMETER);
    fg_nn_register(module, "beta", fg_full(fg, dtype, FG_SHAPE(out), 0.1), FG_PARAMETER);
    if (options.batch_norm)
        fgi_adopt(module, "bn", fg_nn_batch_norm(fg, out, NULL));
    return fgi_module_finish(scope, module);
}

fg_module *fg_fold_dirac(fg_module *dirac) {
    if (!dirac)
        return NULL;
    fg_context *fg = dirac->context;
    if (dirac->type != FGI_DIRAC_LAYER) {
        fg_fail(fg, FG_INVALID, "fg_fold_dirac: this is a %s, not a Dirac layer", dirac->kind);
        return NULL;
    }
    const dirac_settings *settings = dirac->settings;
    const fg_module *norm = fg_module_child(dirac, 0);
    const fg_shape shape = fg_shape_of(fgi_member_at(dirac, WEIGHT));
    const fg_scope scope = fg_scope_begin(fg);
    fg_module *folded = fg_nn_sequential(fg);
    if (settings->ncrelu)
        fg_nn_append(folded, "ncrelu", fg_nn_function(fg, "ncrelu", fg_ncrelu));
    fg_module *conv =
        fg_nn_conv2d(fg, (int)shape.dims[1], (int)shape.dims[0], norm ? FG_WITH_BIAS : FG_NO_BIAS, &settings->window);
    fg_nn_append(folded, "conv", conv);
    fg_tensor weight = whole_weight(dirac), scale, shift;
    if (norm) {
        fgi_batch_norm_as_affine(norm, &scale, &shift);
        weight = fg_mul(weight, fg_reshape(scale, FG_SHAPE(-1, 1, 1, 1)));
        fg_assign(fg_module_tensor(conv, "bias"), shift);
    }
    fg_assign(fg_module_tensor(conv, "weight"), weight);
    return fgi_module_finish(scope, folded);
}
