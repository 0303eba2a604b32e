/* im2col copies each window of an image [N, H, W, C] into columns [N, H', W', kh, kw, C], with zeros for the
 * padding. col2im is its adjoint: each pixel gets the sum of its copies. */
#ifndef FGI_KERNELS_IM2COL_H
#define FGI_KERNELS_IM2COL_H

#include "kernel.h"

FGI_BEGIN_DECLS

typedef struct {
    fg_dtype dtype;
    fgi_window window;
    const void *from;
    void *to;
} fgi_im2col_args;

FGI_KERNEL(im2col, fgi_im2col_args);
FGI_KERNEL(col2im, fgi_im2col_args);

FGI_END_DECLS
#endif
