/* What kernels/expansion.h computes, with e in scratch memory. Only the reference set runs it: on a CPU these layers
 * take as long for an image that stays in the cache as for one of a large batch. */
#include "kernels/expansion.h"
#include "cpu/kernels.h"

bool fgi_cpu_fuses_expansion(fgi_device *device, const fgi_expansion_args *args) {
    (void)args;
    const fgi_cpu_state *state = device->state;
    return !state->kernels;
}

static void *scratch_like_e(fgi_device *device, const fgi_conv_args *expand) {
    return fgi_scratch(device,
                       (size_t)(fgi_pixels_out(&expand->window) * expand->out_channels) * fg_dtype_size(expand->dtype));
}

static void measure(fgi_device *device, const fgi_conv_args *conv, const void *z) {
    fgi_reference_moments_forward(device, &(fgi_moments_args){.dtype = conv->dtype,
                                                              .rows = fgi_pixels_out(&conv->window),
                                                              .channels = conv->out_channels,
                                                              .z = z,
                                                              .moments = conv->moments});
}

void fgi_cpu_expansion_forward(fgi_device *device, const fgi_expansion_args *args) {
    fgi_conv_args expand = args->expand, depthwise = args->depthwise;
    depthwise.x = expand.z = scratch_like_e(device, &expand);
    if (!expand.z)
        return;
    expand.moments.running_mean = NULL; /* those move last, so that they stay as they are if memory runs out */
    depthwise.moments = (fgi_moments){0};
    fgi_reference_conv_forward(device, &expand);
    fgi_reference_conv_forward(device, &depthwise);
    if (fg_error(device->context) != FG_OK)
        return;
    measure(device, &args->expand, expand.z);
    if (args->depthwise.moments.mean)
        measure(device, &args->depthwise, depthwise.z);
}

void fgi_cpu_expansion_backward(fgi_device *device, const fgi_expansion_args *args) {
    fgi_conv_args expand = args->expand, depthwise = args->depthwise;
    const size_t vector_bytes = (size_t)expand.out_channels * fg_dtype_size(fgi_wide_type(expand.dtype));
    depthwise.x = expand.z = scratch_like_e(device, &expand);
    expand.dz = depthwise.dx = scratch_like_e(device, &expand);
    expand.moments.d_mean = depthwise.norm.d_mean = fgi_scratch(device, vector_bytes);
    expand.moments.d_variance = depthwise.norm.d_variance = fgi_scratch(device, vector_bytes);
    if (fg_error(device->context) != FG_OK)
        return;
    fgi_conv_args unmeasured = expand;
    unmeasured.moments = (fgi_moments){0};
    fgi_reference_conv_forward(device, &unmeasured);
    fgi_reference_conv_backward(device, &depthwise);
    fgi_reference_conv_backward(device, &expand);
}
