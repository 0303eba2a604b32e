/* The methods of plan.h. Each takes the arguments of kernels/conv.h, with no stash, and only a case that the plan has
 * given it: none of them declines. */
#ifndef FGI_CUDA_CONV_METHODS_H
#define FGI_CUDA_CONV_METHODS_H

#include "plan.h"
#include "tiling.h"

FGI_BEGIN_DECLS

/* Depthwise, with one output for each channel */
void fgi_sliding_forward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);
void fgi_sliding_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);
void fgi_any_window_conv(fgi_device *device, const fgi_conv_args *args);

/* bf16 and f16, with a slice of the weights in shared memory: 1x1, or a window that is gathered into rows */
void fgi_fused_forward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);
void fgi_fused_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);

/* bf16 and f16: z, or else d_weight, of a small window over a few channels */
void fgi_stem_conv(fgi_device *device, const fgi_conv_args *args);

/* Hopper's, for 1x1 with few input channels in forward, or few output channels in backward */
void fgi_transposed_forward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);
void fgi_transposed_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);

/* ---- All that follow take a weight that is already of dtype. ---- */

/* Hopper's, for 1x1 with too many weights for those */
void fgi_wide_forward(fgi_device *device, const fgi_conv_args *args);
/* dx and the norm's gradients, from z's total gradient. For the sake of d_weight, it writes norm(x) to `normed` if that
 * is set. */
void fgi_wide_input_gradient(fgi_device *device, const fgi_conv_args *args, void *normed);
/* d_weight. For the sake of dx, it writes z's total gradient to `total` if that is set. */
void fgi_wide_weight_gradient(fgi_device *device, const fgi_conv_args *args, void *total);
/* The same for a 3x3 window. Only with the moments' gradients may `total` be set. */
void fgi_dense_weight_gradient(fgi_device *device, const fgi_conv_args *args, void *total);

/* Hopper's, for a larger window with no stride. The second gives dx and the norm's gradients, from z's total
 * gradient. */
void fgi_halo_forward(fgi_device *device, const fgi_conv_args *args);
void fgi_halo_input_gradient(fgi_device *device, const fgi_conv_args *args);

/* The libraries know no norm, bias or moments. They compute those of z, d_weight and dx that are set, in that order, so
 * dx may be the memory of x. They are given norm.adds only if the plan says that they add. */
void fgi_winograd_conv(fgi_device *device, const fgi_conv_args *args);
void fgi_im2col_conv(fgi_device *device, const fgi_conv_args *args);
/* If the plan gives d_weight to the fused kernel, this runs that beside cuDNN's dx. */
void fgi_cudnn_conv(fgi_device *device, const fgi_conv_args *args, const fgi_conv_plan *plan);

/* The one thing that a plan cannot know: can cuDNN be loaded, and has it a fit engine for each result that the plan
 * gives it? This launches nothing. */
bool fgi_cudnn_serves(fgi_device *device, const fgi_conv_args *args, const fgi_conv_plan *plan);

static inline void fgi_convert(fgi_device *device, fg_dtype to_type, void *to, fg_dtype from_type, const void *from,
                               int64_t count) {
    const fgi_copy_args copy = fgi_conversion(to_type, to, from_type, from, count);
    device->backend->copy(device, &copy);
}

FGI_END_DECLS
#endif
