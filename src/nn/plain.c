/* The layers that have no tensors: activations, flatten, pooling and upsampling. */
#include "module.h"
#include "ops/window/window.h"

typedef struct {
    fg_tensor (*function)(fg_tensor x);
} function_settings;

static fg_tensor function_forward(fg_module *self, fg_tensor x) {
    return ((const function_settings *)self->settings)->function(x);
}

static fg_module *new_function(fg_context *fg, const char *kind, fg_tensor (*function)(fg_tensor x)) {
    return fgi_module_new(fg, kind, function_forward, &(function_settings){function}, sizeof(function_settings));
}

fg_module *fg_nn_function(fg_context *fg, const char *kind, fg_tensor (*function)(fg_tensor x)) {
    if (!function)
        fg_fail(fg, FG_INVALID, "fg_nn_function: the function is NULL");
    fg_module *module = new_function(fg, kind ? kind : "function", function);
    if (module)
        module->type = FGI_CALLBACK_LAYER;
    return module;
}

fg_module *fg_nn_relu(fg_context *fg) {
    return new_function(fg, "relu", fg_relu);
}

fg_module *fg_nn_relu6(fg_context *fg) {
    return new_function(fg, "relu6", fg_relu6);
}

static fg_tensor flatten(fg_tensor x) {
    if (!fgi_ranked_argument(x.context, "flatten", "x", x, "[N,...]"))
        return fgi_failed(x.context);
    fg_shape one = fg_shape_of(x);
    one.dims[0] = 1;
    return fg_reshape(x, FG_SHAPE(fg_shape_of(x).dims[0], fgi_count(&one)));
}

fg_module *fg_nn_flatten(fg_context *fg) {
    return new_function(fg, "flatten", flatten);
}

static fg_tensor global_avg_pool(fg_tensor x) {
    return fgi_lazy_ranked_argument(x.context, "global_avg_pool", "x", x, "[N,C,H,W]")
               ? fg_mean_over(x, FG_AXES(2, 3), false)
               : fgi_failed(x.context);
}

fg_module *fg_nn_global_avg_pool(fg_context *fg) {
    return new_function(fg, "global_avg_pool", global_avg_pool);
}

static fg_tensor max_pool_forward(fg_module *self, fg_tensor x) {
    return fg_max_pool2d(x, self->settings);
}

static fg_tensor avg_pool_forward(fg_module *self, fg_tensor x) {
    return fg_avg_pool2d(x, self->settings);
}

static fg_module *new_pool(fg_context *fg, const char *kind, fgi_layer_forward forward, const fg_window_options *given,
                           unsigned traits) {
    fg_window_options window;
    fgi_read_window(fg, kind, given, FGI_POOLS | FGI_NEEDS_KERNEL | traits, &window);
    return fgi_module_new(fg, kind, forward, &window, sizeof window);
}

fg_module *fg_nn_max_pool(fg_context *fg, const fg_window_options *window) {
    return new_pool(fg, "max_pool", max_pool_forward, window, FGI_HAS_DILATION);
}

fg_module *fg_nn_avg_pool(fg_context *fg, const fg_window_options *window) {
    return new_pool(fg, "avg_pool", avg_pool_forward, window, 0);
}

static fg_tensor adaptive_forward(fg_module *self, fg_tensor x) {
    const int *size = self->settings;
    return fg_adaptive_avg_pool2d(x, size[0], size[1]);
}

fg_module *fg_nn_adaptive_avg_pool(fg_context *fg, int height, int width) {
    if (height < 1 || width < 1)
        fg_fail(fg, FG_INVALID, "adaptive_avg_pool: cannot pool to %dx%d", height, width);
    return fgi_module_new(fg, "adaptive_avg_pool", adaptive_forward, (const int[]){height, width}, 2 * sizeof(int));
}

typedef struct {
    int factor;
    fg_filter filter;
    bool align_corners;
} upsample_settings;

static fg_tensor upsample_forward(fg_module *self, fg_tensor x) {
    const upsample_settings *settings = self->settings;
    if (!fgi_ranked_argument(x.context, "upsample", "x", x, "[N,C,H,W]"))
        return fgi_failed(x.context);
    int64_t height, width;
    if (__builtin_mul_overflow(fg_shape_of(x).dims[2], settings->factor, &height) ||
        __builtin_mul_overflow(fg_shape_of(x).dims[3], settings->factor, &width))
        return fg_fail(x.context, FG_INVALID, "upsample: %d times x %s is too large", settings->factor, FGI_TEXT_OF(x));
    return fg_interpolate(x, height, width, settings->filter, settings->align_corners);
}

fg_module *fg_nn_upsample(fg_context *fg, int factor, fg_filter filter, bool align_corners) {
    if (factor < 1)
        fg_fail(fg, FG_INVALID, "upsample: the factor is %d, and must be at least 1", factor);
    fgi_check_filter(fg, "upsample", filter, align_corners);
    return fgi_module_new(fg, "upsample", upsample_forward, &(upsample_settings){factor, filter, align_corners},
                          sizeof(upsample_settings));
}
