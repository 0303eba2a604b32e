/* The fused ops' backward kernels, for a caller that keeps a tape of its own. No forward is run.
 *
 * grad is the gradient of the op's result, in its shape and type, and the arguments after it are the op's. Each
 * gradient has its input's shape and type; pass NULL for one that is not wanted. Like any op these are recorded if an
 * argument requires a gradient. fg_im2col and fg_col2im are each the other's backward. */
#ifndef FUSEGRAD_BACKWARD_H
#define FUSEGRAD_BACKWARD_H

#include "ops.h"
#include "window.h"

FG_BEGIN_DECLS

/* d_bias has the type of the weight, or of the kernels. */
fg_status fg_conv2d_depthwise_backward(fg_tensor grad, fg_tensor x, fg_tensor weight, const fg_window_options *window,
                                       fg_tensor *dx, fg_tensor *d_weight, fg_tensor *d_bias);
fg_status fg_involution2d_backward(fg_tensor grad, fg_tensor x, fg_tensor kernels, const fg_window_options *window,
                                   fg_tensor *dx, fg_tensor *d_kernels, fg_tensor *d_bias);

fg_status fg_ncrelu_backward(fg_tensor grad, fg_tensor x, fg_tensor *dx);
fg_status fg_dgmm_backward(fg_tensor grad, fg_tensor a, fg_tensor d, fg_side side, fg_tensor *da, fg_tensor *dd);
fg_status fg_cdgmm_backward(fg_tensor grad, fg_tensor a, fg_tensor d, fg_side side, fg_tensor *da, fg_tensor *dd);
fg_status fg_mul_backward(fg_tensor grad, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db);

FG_END_DECLS
#endif
