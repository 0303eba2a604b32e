/* Involution: y[n,p,c] = bias[c] + sum over taps t of kernels[n,p,group(c),t] * x[n,tap t of p,c],
 * where group(c) = c / (C / groups). Neither direction makes an unfolded copy of x. */
#ifndef FGI_KERNELS_INVOLUTION_H
#define FGI_KERNELS_INVOLUTION_H

#include "kernel.h"

FGI_BEGIN_DECLS

typedef struct {
    fg_dtype dtype;
    fgi_window window;
    int64_t groups;
    const void *x;       /* [N, H, W, C]; backward has it only if d_kernels is wanted */
    const void *kernels; /* [N, H', W', groups, kh, kw]; backward has it only if dx is wanted */
    const void *bias;    /* wide [C], or NULL */
    void *y;             /* [N, H', W', C] */
    const void *dy;
    void *dx, *d_kernels;
} fgi_involution_args;

FGI_KERNEL(involution_forward, fgi_involution_args);
FGI_KERNEL(involution_backward, fgi_involution_args);

FGI_END_DECLS
#endif
