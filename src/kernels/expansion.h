/* The first half of an inverted residual in training, whose expanded tensor e is never stored:
 *     e = conv1x1(norm(x)),    z = depthwise(activation(batch_norm(e))),    and the moments of z
 * e has several times the channels of x, so it takes less time to compute it again in backward than to move it. */
#ifndef FGI_KERNELS_EXPANSION_H
#define FGI_KERNELS_EXPANSION_H

#include "conv.h"

FGI_BEGIN_DECLS

/* Two convolutions with no bias, gate or NCReLU. What would be e or its gradient is NULL in both, and so are the
 * gradients of e's moments. Those moments, which forward writes, are expand.moments, and depthwise.norm reads them.
 *
 * Backward writes both d_weight, and the d_weight and d_bias of depthwise.norm. Only expand.dx may be left out, along
 * with the gradients of its norm. Nothing is added in place, and there is no factor. Both directions get expand.stash.
 */
typedef struct {
    fgi_conv_args expand, depthwise;
} fgi_expansion_args;

FGI_KERNEL(expansion_forward, fgi_expansion_args);
FGI_KERNEL(expansion_backward, fgi_expansion_args);

/* Unlike other families, this one leaves most cases to others. These say which it takes, from the types, windows and
 * activations alone. With no groups in `depthwise`, they say whether any depthwise convolution could follow. */
bool fgi_cpu_fuses_expansion(fgi_device *device, const fgi_expansion_args *args);
bool fgi_cuda_fuses_expansion(fgi_device *device, const fgi_expansion_args *args);

/* Room for a square matrix and two vectors of f32, over the channels of x rounded up to 16 */
static inline size_t fgi_expansion_stash_bytes(const fgi_expansion_args *args) {
    const size_t side = ((size_t)args->expand.window.channels + 15) / 16 * 16;
    return side * (side + 2) * sizeof(float);
}

FGI_END_DECLS
#endif
