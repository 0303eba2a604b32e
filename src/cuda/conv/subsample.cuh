/* A 1x1 convolution with a stride, such as a ResNet's shortcut, is a plain 1x1 convolution of some of the pixels. With
 * those copied out it gets the methods that fuse the moments, and it adds to dx in those pixels alone. */
#ifndef FGI_CUDA_CONV_SUBSAMPLE_CUH
#define FGI_CUDA_CONV_SUBSAMPLE_CUH

#include "cuda/common/launch.cuh"
#include "kernels/im2col.h"
#include "methods.h"

namespace fgi {

inline bool only_subsamples(const fgi_conv_args &args) {
    const fgi_axis h = args.window.h, w = args.window.w;
    return h.kernel == 1 && w.kernel == 1 && h.padding == 0 && w.padding == 0 && (h.stride > 1 || w.stride > 1) &&
           args.groups == 1 && !args.norm.mean;
}

/* The convolution for which a plan is made. If x is subsampled, the caller has yet to set x and dx. */
inline fgi_conv_args without_subsampling(fgi_conv_args args) {
    if (!only_subsamples(args))
        return args;
    args.window.h = {args.window.h.out, args.window.h.out, 1, 1, 0, 1};
    args.window.w = {args.window.w.out, args.window.w.out, 1, 1, 0, 1};
    args.x = args.dx = nullptr;
    args.norm.adds = false;
    return args;
}

template <class Function>
void with_subsampled_input(fgi_device *device, const fgi_conv_args &args, Function run) {
    const fgi_window &window = args.window;
    const int64_t channels = window.channels, count = fgi_pixels_out(&window) * channels;
    const size_t bytes = count * fg_dtype_size(args.dtype);
    fgi_conv_args inner = without_subsampling(args);
    if (!args.dz || args.d_weight) {
        const fgi_im2col_args picking = {args.dtype, window, args.x, fgi_scratch(device, bytes)};
        fgi_cuda_im2col(device, &picking);
        inner.x = picking.to;
    }
    inner.dx = args.dx ? fgi_scratch(device, bytes) : nullptr;
    run(inner);
    if (args.dx && args.norm.adds) {
        const int64_t line = window.w.in * channels, short_line = window.w.out * channels;
        const int64_t image = window.h.in * line, down = window.h.stride * line, across = window.w.stride * channels;
        const fgi_walk walk = {
            4,
            count,
            {window.batch, window.h.out, window.w.out, channels},
            {{image, down, across, 1}, {image, down, across, 1}, {window.h.out * short_line, short_line, channels, 1}}};
        const fgi_binary_args sum = {walk, FGI_ADD, args.dtype, args.dx, args.dx, inner.dx};
        device->backend->binary(device, &sum);
    } else if (args.dx) {
        const fgi_im2col_args spreading = {args.dtype, window, inner.dx, args.dx};
        fgi_cuda_col2im(device, &spreading);
    }
}

} // namespace fgi
#endif
