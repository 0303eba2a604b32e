/* Convolutions of every kind (dense, 1x1, grouped, depthwise), with batch norm's halves on either side:
 *     z = conv(norm(x) * gate, weight) + bias,  and the moments of z
 * The padding is zero after the norm and its activation. Each back end picks its kernel by the geometry.
 * A linear layer is a 1x1 convolution of 1x1 images.
 *
 * The norm's activation may be FG_NCRELU, if there is one group and the window is not pointwise. Then x, dx and the
 * norm's vectors have C / 2 channels, the convolution sees the two halves of u side by side (kernels/ncrelu.h), and
 * norm.adds is never set. */
#ifndef FGI_KERNELS_CONV_H
#define FGI_KERNELS_CONV_H

#include "norm.h"
#include <string.h>

FGI_BEGIN_DECLS

/* Is the image its own matrix of columns? */
static inline bool fgi_is_pointwise(const fgi_window *window) {
    const fgi_axis h = window->h, w = window->w;
    return h.kernel == 1 && w.kernel == 1 && h.stride == 1 && w.stride == 1 && h.padding == 0 && w.padding == 0;
}

typedef struct {
    fg_dtype dtype;
    fgi_window window;
    int64_t out_channels, groups;
    const void *x;      /* [N, H, W, C] */
    fgi_norm norm;      /* of x */
    const void *weight; /* wide [O, kh, kw, C / groups]; a kernel may round it to dtype */
    const void *bias;   /* wide [O], or NULL; backward has neither it nor its gradient */
    void *z;            /* [N, H', W', O]; backward has it only along with the moments' gradients */
    fgi_moments moments;
    /* Whatever forward wants to leave for backward, such as a rounded weight: conv_stash_bytes of it. It is
     * NULL in a forward that no backward follows, and may be NULL in any backward, which never writes it. */
    void *stash;
    /* Backward wants dx, d_weight or both. x may be NULL if neither d_weight nor a norm needs it, and weight
     * if dx is not wanted. */
    const void *dz;
    void *dx;
    void *d_weight; /* wide, and laid out as weight */
    /* Only for a pointwise window and one group; its pixels are those of an image of x. */
    fgi_gate gate;
    const void *rounded_weight; /* weight as dtype, or NULL. See conv_rounds_weight. */
    bool has_bias;              /* in backward: z includes one */
} fgi_conv_args;

static inline bool fgi_conv_splits(const fgi_conv_args *args) {
    return args->norm.activation.kind == FG_NCRELU;
}

/* The norm and the gate as a pass of their own, which still needs its y, or its dy and dx */
static inline fgi_affine_act_args fgi_conv_norm_pass(const fgi_conv_args *args) {
    fgi_affine_act_args pass;
    memset(&pass, 0, sizeof pass);
    pass.dtype = args->dtype;
    pass.split = fgi_conv_splits(args);
    pass.rows = fgi_pixels_in(&args->window);
    pass.channels = args->window.channels / (pass.split ? 2 : 1);
    pass.x = args->x;
    pass.norm = args->norm;
    pass.gate = args->gate;
    if (pass.split)
        pass.norm.activation.kind = FG_IDENTITY;
    return pass;
}

FGI_KERNEL(conv_forward, fgi_conv_args);
FGI_KERNEL(conv_backward, fgi_conv_args);
/* Asked with the arguments of forward, but for the stash. */
size_t fgi_cpu_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args);
size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args);
/* Would rounded_weight save this forward a pass? Only then may it be set, and backward must get the same. */
bool fgi_cpu_conv_rounds_weight(fgi_device *device, const fgi_conv_args *args);
bool fgi_cuda_conv_rounds_weight(fgi_device *device, const fgi_conv_args *args);

FGI_END_DECLS
#endif
