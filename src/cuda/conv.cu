/* Picks a convolution's kernel. Where no fused one fits, the norm, the bias and the moments get passes of their own
 * around a plain convolution. */
#include "conv_plain.h"
#include "depthwise.cuh"
#include "launch.cuh"
#include "pointwise.h"

namespace fgi {
namespace {

/* A larger norm(x) is computed again in backward, to save memory. */
constexpr size_t max_stashed_input = 128 << 20;

bool is_depthwise(const fgi_conv_args &args) {
    return args.groups > 1 && args.groups == args.window.channels;
}

size_t input_bytes(const fgi_conv_args &args) {
    return fgi_pixels_in(&args.window) * args.window.channels * fg_dtype_size(args.dtype);
}

/* The stash holds the rounded weight and then norm(x). Either may be absent; the wide kernel never writes norm(x). */
struct Stash {
    void *weight = nullptr, *x = nullptr;
    size_t bytes = 0;

    Stash(fgi_device *device, const fgi_conv_args &args) {
        if (fg_dtype_size(args.dtype) == 2)
            weight = append(args.stash, args.out_channels * fgi_conv_depth(&args) * 2);
        if (args.norm.mean && input_bytes(args) <= max_stashed_input && !fgi_wide_pointwise_suits(device, &args, false))
            x = append(args.stash, input_bytes(args));
    }

  private:
    void *append(void *base, size_t size) {
        const size_t offset = bytes;
        bytes += ceil_div(size, 256) * 256;
        return base ? (char *)base + offset : nullptr;
    }
};

/* These two write to `to`, or to scratch memory if that is NULL, unless there is nothing to do. */
const void *rounded_weight(fgi_device *device, const fgi_conv_args &args, void *to) {
    if (fg_dtype_size(args.dtype) != 2)
        return args.weight;
    const int64_t count = args.out_channels * fgi_conv_depth(&args);
    to = to ? to : scratch<uint16_t>(device, count);
    fgi_convert(device, args.dtype, to, FG_F32, args.weight, count);
    return to;
}

fgi_affine_act_args norm_pass(const fgi_conv_args &args) {
    fgi_affine_act_args pass = {};
    pass.dtype = args.dtype;
    pass.rows = fgi_pixels_in(&args.window);
    pass.channels = args.window.channels;
    pass.x = args.x;
    pass.norm = args.norm;
    return pass;
}

const void *normed_input(fgi_device *device, const fgi_conv_args &args, void *to) {
    if (!args.norm.mean)
        return args.x;
    fgi_affine_act_args pass = norm_pass(args);
    pass.y = to ? to : fgi_scratch(device, input_bytes(args));
    fgi_cuda_affine_act_forward(device, &pass);
    return pass.y;
}

fgi_moments_args moments_pass(const fgi_conv_args &args) {
    return {args.dtype, fgi_pixels_out(&args.window), args.out_channels, args.z, args.moments, args.dz, nullptr};
}

void add_bias(fgi_device *device, const fgi_conv_args &args) {
    const int64_t rows = fgi_pixels_out(&args.window), channels = args.out_channels;
    const void *bias = args.bias;
    if (fg_dtype_size(args.dtype) == 2) {
        void *const rounded = scratch<uint16_t>(device, channels);
        fgi_convert(device, args.dtype, rounded, FG_F32, bias, channels);
        bias = rounded;
    }
    const fgi_walk walk = {2, rows * channels, {rows, channels}, {{channels, 1}, {channels, 1}, {0, 1}}};
    const fgi_binary_args sum = {walk, FGI_ADD, args.dtype, args.z, args.z, bias};
    device->backend->binary(device, &sum);
}

/* An array [outer, middle, inner], and its twin in scratch memory with the first and last axes made longer */
struct Padding {
    fgi_device *device;
    fg_dtype dtype;
    int64_t outer, middle, inner, padded_outer, padded_inner;

    bool is_none() const { return outer == padded_outer && inner == padded_inner; }
    int64_t padded_count() const { return padded_outer * middle * padded_inner; }
    void *make_room(void *array) const {
        return !array || is_none() ? array : fgi_scratch(device, padded_count() * fg_dtype_size(dtype));
    }
    const void *pad(const void *array) const {
        void *const padded = make_room((void *)array);
        if (padded != array) {
            device->backend->fill(device, dtype, padded, padded_count(), 0);
            copy(padded, padded_inner, array, inner);
        }
        return padded;
    }
    void cut(void *array, const void *padded) const {
        if (padded != array)
            copy(array, inner, padded, padded_inner);
    }
    void copy(void *to, int64_t to_pitch, const void *from, int64_t from_pitch) const {
        const fgi_walk walk = {2, outer * middle * inner, {outer * middle, inner}, {{to_pitch, 1}, {from_pitch, 1}}};
        const fgi_copy_args copying = {walk, dtype, dtype, to, from, false};
        device->backend->copy(device, &copying);
    }
};

/* im2col and the libraries' tensor-core kernels are fast on rows of a multiple of 16 bytes, so channels of zeros are
 * added.
 */
template <class Function>
void with_padded_channels(fgi_device *device, const fgi_conv_args &args, Function run) {
    const int64_t pack = 16 / fg_dtype_size(args.dtype), in = args.window.channels, out = args.out_channels;
    const int64_t pixels_in = fgi_pixels_in(&args.window), pixels_out = fgi_pixels_out(&args.window);
    fgi_conv_args padded = args;
    padded.window.channels = ceil_div(in, pack) * pack;
    padded.out_channels = ceil_div(out, pack) * pack;
    const Padding x = {device, args.dtype, pixels_in, 1, in, pixels_in, padded.window.channels};
    const Padding z = {device, args.dtype, pixels_out, 1, out, pixels_out, padded.out_channels};
    const Padding weight = {device, args.dtype, out, fgi_conv_depth(&args) / in, in, z.padded_inner, x.padded_inner};
    Padding d_weight = weight;
    d_weight.dtype = FG_F32;

    padded.x = x.pad(args.z || args.d_weight ? args.x : nullptr);
    padded.weight = weight.pad(args.z || args.dx ? args.weight : nullptr);
    padded.dz = z.pad(args.z ? nullptr : args.dz);
    padded.z = z.make_room(args.z);
    padded.d_weight = d_weight.make_room(args.d_weight);
    padded.dx = x.make_room(args.dx);
    run(padded);
    z.cut(args.z, padded.z);
    d_weight.cut(args.d_weight, padded.d_weight);
    x.cut(args.dx, padded.dx);
}

void convolve(fgi_device *device, const fgi_conv_args &plain) {
    if (fg_error(device->context) != FG_OK || fgi_winograd_conv(device, &plain))
        return;
    /* cuDNN is slow to load, and no better than im2col for one tap or a few channels. */
    const bool suits_cudnn = (plain.window.h.kernel > 1 || plain.window.w.kernel > 1) && plain.window.channels >= 8;
    const auto run = [&](const fgi_conv_args &args) {
        if (fg_error(device->context) == FG_OK && !(suits_cudnn && fgi_cudnn_conv(device, &args)))
            fgi_gemm_conv(device, &args);
    };
    /* Padding takes launches, which a small product cannot repay. */
    const double products = (double)fgi_pixels_out(&plain.window) * plain.out_channels * fgi_conv_depth(&plain);
    const bool gains =
        fgi_allows_tensor_cores(device, plain.dtype) || (plain.dtype == FG_F32 && !fgi_is_pointwise(&plain.window));
    if (plain.groups == 1 && gains && products >= 1 << 24)
        with_padded_channels(device, plain, run);
    else
        run(plain);
}

void composed_forward(fgi_device *device, const fgi_conv_args &args) {
    const Stash stash(device, args);
    fgi_conv_args plain = args;
    plain.dx = plain.d_weight = nullptr;
    plain.weight = rounded_weight(device, args, stash.weight);
    if (fgi_wide_pointwise_forward(device, &plain))
        return;
    plain.x = normed_input(device, args, stash.x);
    convolve(device, plain);
    if (args.bias)
        add_bias(device, args);
    if (args.moments.mean) {
        const fgi_moments_args pass = moments_pass(args);
        fgi_cuda_moments_forward(device, &pass);
    }
}

/* Leaves args with no gradients of the moments. */
void fold_moments(fgi_device *device, fgi_conv_args &args) {
    if (!args.moments.d_mean)
        return;
    fgi_moments_args pass = moments_pass(args);
    args.dz = pass.dx = fgi_scratch(device, pass.rows * pass.channels * fg_dtype_size(args.dtype));
    fgi_cuda_moments_backward(device, &pass);
    args.moments = {};
    args.z = nullptr;
}

void composed_backward(fgi_device *device, const fgi_conv_args &args) {
    const Stash stash(device, args);
    fgi_conv_args plain = args;
    plain.z = nullptr;
    if (args.dx)
        plain.weight = stash.weight ? stash.weight : rounded_weight(device, args, nullptr);
    if (args.dx && fgi_wide_pointwise_suits(device, &args, true)) {
        void *const normed = args.d_weight && !stash.x ? fgi_scratch(device, input_bytes(args)) : nullptr;
        if (fgi_wide_pointwise_backward(device, &plain, normed)) {
            plain.x = normed ? normed : stash.x;
            plain.dx = nullptr;
            return args.d_weight ? convolve(device, plain) : void();
        }
    }
    if (args.d_weight)
        plain.x = stash.x ? stash.x : normed_input(device, args, args.dx);
    convolve(device, plain);
    if (args.dx && args.norm.mean) {
        fgi_affine_act_args pass = norm_pass(args);
        pass.dy = pass.dx = args.dx;
        fgi_cuda_affine_act_backward(device, &pass);
    }
}

} // namespace
} // namespace fgi

using namespace fgi;

size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args) {
    return is_depthwise(*args) || fgi_pointwise_takes_forward(device, args) ? 0 : Stash(device, *args).bytes;
}

void fgi_cuda_conv_forward(fgi_device *device, const fgi_conv_args *args) {
    if (is_depthwise(*args))
        fgi_cuda_depthwise_forward(device, args);
    else if (fgi_pointwise_takes_forward(device, args))
        fgi_pointwise_forward(device, args);
    else
        composed_forward(device, *args);
}

void fgi_cuda_conv_backward(fgi_device *device, const fgi_conv_args *args) {
    if (is_depthwise(*args))
        return fgi_cuda_depthwise_backward(device, args);
    if (fgi_pointwise_takes_backward(device, args))
        return fgi_pointwise_backward(device, args);
    /* The fused kernel needs less shared memory once the moments' gradients are folded in. */
    fgi_conv_args folded = *args;
    fold_moments(device, folded);
    if (fgi_pointwise_takes_backward(device, &folded))
        fgi_pointwise_backward(device, &folded);
    else
        composed_backward(device, folded);
}
