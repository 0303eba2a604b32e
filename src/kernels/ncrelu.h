/* NCReLU and its gradient, on x [outer, inner] and halves [outer, 2, inner]:
 *     split:  to[o,0,i] = x < 0 ? 0 : from[o,i]     to[o,1,i] = x >= 0 ? 0 : from[o,i]
 *     merge:  to[o,i] = (x < 0 ? 0 : from[o,0,i]) + (x >= 0 ? 0 : from[o,1,i])
 * NCReLU is split with from == x. Each is the other's adjoint, and a NaN in x takes both halves. */
#ifndef FGI_KERNELS_NCRELU_H
#define FGI_KERNELS_NCRELU_H

#include "kernel.h"

FGI_BEGIN_DECLS

typedef struct {
    fg_dtype dtype;
    int64_t outer, inner;
    const void *x, *from;
    void *to;
} fgi_ncrelu_args;

FGI_KERNEL(ncrelu_split, fgi_ncrelu_args);
FGI_KERNEL(ncrelu_merge, fgi_ncrelu_args);

FGI_END_DECLS
#endif
