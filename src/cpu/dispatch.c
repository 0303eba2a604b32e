/* The entry points, each of which picks a kernel from one of the sets. */
#include "fgi_config.h"
#include "kernels.h"

#if FGI_WITH_F64
#define F64_SET (&fgi_f64_set)
#else
#define F64_SET NULL
#endif

static const fgi_kernel_set *set_for(const fgi_device *device, fg_dtype dtype) {
    const fgi_cpu_state *state = device->state;
    if (!state->kernels || dtype == FG_F32)
        return state->kernels;
    return dtype == FG_F64 ? F64_SET : dtype == FG_BF16 && state->bf16_kernels ? state->bf16_kernels : &fgi_narrow_set;
}

#define RUN(name, args)                                                                                                \
    do {                                                                                                               \
        const fgi_kernel_set *set = set_for(device, (args)->dtype);                                                    \
        (set && set->name ? set->name : fgi_reference_##name)(device, args);                                           \
    } while (0)

#define ENTRY_POINT(name, family)                                                                                      \
    void fgi_cpu_##name(fgi_device *device, const fgi_##family##_args *args) {                                         \
        RUN(name, args);                                                                                               \
    }
FGI_CPU_DIRECT_KERNELS(ENTRY_POINT)

/* ---- No set applies NCReLU on load. A pass writes its halves, and the stash keeps them for backward. ---- */

size_t fgi_cpu_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args) {
    (void)device;
    const size_t count = (size_t)(fgi_pixels_in(&args->window) * args->window.channels);
    return fgi_conv_splits(args) ? count * fg_dtype_size(args->dtype) : 0;
}

bool fgi_cpu_conv_rounds_weight(fgi_device *device, const fgi_conv_args *args) {
    (void)device, (void)args;
    return false;
}

static void *new_halves(fgi_device *device, const fgi_conv_args *args) {
    return fgi_scratch(device, fgi_cpu_conv_stash_bytes(device, args));
}

static const void *split_input(fgi_device *device, const fgi_conv_args *args) {
    fgi_affine_act_args pass = fgi_conv_norm_pass(args);
    pass.y = args->stash ? args->stash : new_halves(device, args);
    if (pass.y)
        fgi_cpu_affine_act_forward(device, &pass);
    return pass.y;
}

void fgi_cpu_conv_forward(fgi_device *device, const fgi_conv_args *args) {
    fgi_conv_args inner = *args;
    if (fgi_conv_splits(args)) {
        inner.x = split_input(device, args);
        inner.norm = (fgi_norm){0};
        inner.stash = NULL;
    }
    if (fg_error(device->context) == FG_OK)
        RUN(conv_forward, &inner);
}

void fgi_cpu_conv_backward(fgi_device *device, const fgi_conv_args *args) {
    fgi_conv_args inner = *args;
    if (fgi_conv_splits(args)) {
        inner.x = !args->d_weight ? NULL : args->stash ? args->stash : split_input(device, args);
        inner.dx = args->dx ? new_halves(device, args) : NULL;
        inner.norm = (fgi_norm){0};
        inner.stash = NULL;
    }
    if (fg_error(device->context) == FG_OK)
        RUN(conv_backward, &inner);
    if (inner.dx == args->dx || fg_error(device->context) != FG_OK)
        return;
    fgi_affine_act_args pass = fgi_conv_norm_pass(args);
    pass.dy = inner.dx;
    pass.dx = args->dx;
    fgi_cpu_affine_act_backward(device, &pass);
}
