/* Carries out a convolution's plan (plan.h). From the outside in:
 *
 *     subsample for a strided 1x1, or merge narrow groups
 *         the passes of their own: norm and gate, rounding the weight | bias, moments, adding to dx
 *             repeat x for a depthwise multiplier, or pad the channels for a library
 *                 the kernels
 *
 * Each layer hands the next the same kind of arguments, less what it has seen to. */
#include "cuda/conv/depthwise/multiplier.cuh"
#include "factor.cuh"
#include "hopper/dense_weight.h"
#include "hopper/gram.h"
#include "hopper/strided.h"
#include "padding.cuh"
#include "subsample.cuh"

namespace fgi {
namespace {

using Planner = fgi_conv_plan(const fgi_conv_args *args, const fgi_card *card);

/* cuDNN is taken to be there, so that it is loaded only when a plan has a use for it. */
fgi_card card_of(const fgi_device *device) {
    const fgi_cuda_state &cuda = *fgi_cuda_of(device);
    const bool allows_tf32 = device->precision != FG_SINGLE && device->precision != FG_DOUBLE;
    return {cuda.arch, cuda.multiprocessors, cuda.max_shared_bytes, cuda.hopper, allows_tf32, true};
}

/* The only choice that is made at run time: where cuDNN is missing or has no fit engine, the plan is that of a card
 * without it. The stash is the same in both. */
fgi_conv_plan make_plan(fgi_device *device, const fgi_conv_args &args, Planner *planner) {
    fgi_card card = card_of(device);
    const fgi_conv_plan plan = planner(&args, &card);
    if (!fgi_plan_uses(&plan, FGI_CONV_CUDNN) || fgi_cudnn_serves(device, &args, &plan))
        return plan;
    card.has_cudnn = false;
    return planner(&args, &card);
}

/* ---- The kernels ---- */

void run_kernels(fgi_device *device, const fgi_conv_plan &plan, fgi_conv_args args) {
    if (fg_error(device->context) != FG_OK)
        return;
    if (fgi_plan_uses(&plan, FGI_CONV_CUDNN))
        return fgi_cudnn_conv(device, &args, &plan);
    if (plan.d_weight.method == FGI_CONV_FUSED && plan.dx.method == FGI_CONV_IM2COL) {
        fgi_conv_args weight_part = args;
        weight_part.dx = args.d_weight = nullptr;
        fgi_fused_backward(device, &weight_part, &plan.d_weight);
    }
    const bool forward = plan.z.method != FGI_CONV_NONE;
    const fgi_conv_kernel &kernel = forward ? plan.z : args.dx ? plan.dx : plan.d_weight;
    switch (kernel.method) {
    case FGI_CONV_SLIDING: return (forward ? fgi_sliding_forward : fgi_sliding_backward)(device, &args, &kernel);
    case FGI_CONV_FUSED: return (forward ? fgi_fused_forward : fgi_fused_backward)(device, &args, &kernel);
    case FGI_CONV_GRAM: return fgi_gram_backward(device, &args, &kernel);
    case FGI_CONV_STRIDED: return (forward ? fgi_strided_forward : fgi_strided_backward)(device, &args, &kernel);
    case FGI_CONV_STEM: return fgi_stem_conv(device, &args);
    case FGI_CONV_TRANSPOSED:
        return (forward ? fgi_transposed_forward : fgi_transposed_backward)(device, &args, &kernel);
    case FGI_CONV_WIDE: return fgi_wide_forward(device, &args); /* backward has run its wide kernels already */
    case FGI_CONV_HALO: return fgi_halo_forward(device, &args); /* likewise */
    case FGI_CONV_ANY_WINDOW: return fgi_any_window_conv(device, &args);
    case FGI_CONV_WINOGRAD: return fgi_winograd_conv(device, &args);
    case FGI_CONV_IM2COL: return fgi_im2col_conv(device, &args);
    default: fg_fail(device->context, FG_UNSUPPORTED, "cuda: a convolution's plan names no kernel");
    }
}

void run_with_planned_channels(fgi_device *device, const fgi_conv_plan &plan, const fgi_conv_args &args) {
    const auto run = [&](const fgi_conv_args &reshaped) { run_kernels(device, plan, reshaped); };
    if (plan.in_channels == args.window.channels && plan.out_channels == args.out_channels)
        run(args);
    else if (fgi_is_depthwise(&args))
        with_repeated_input(device, args, run);
    else
        with_padded_channels(device, args, plan.in_channels, plan.out_channels, run);
}

/* ---- Passes of their own ---- */

/* Where the parts of the stash lie. NULL: there is no such part. */
struct Stash {
    void *weight, *x;

    Stash(const fgi_conv_args &args, const fgi_conv_stash &sizes)
        : weight(args.stash && sizes.weight_bytes ? args.stash : nullptr),
          x(args.stash && sizes.input_bytes ? (char *)args.stash + sizes.weight_bytes : nullptr) {}
};

void *scratch_like_x(fgi_device *device, const fgi_conv_args &args) {
    return fgi_scratch(device, fgi_pixels_in(&args.window) * args.window.channels * fg_dtype_size(args.dtype));
}

void *scratch_like_z(fgi_device *device, const fgi_conv_args &args) {
    return fgi_scratch(device, fgi_pixels_out(&args.window) * args.out_channels * fg_dtype_size(args.dtype));
}

/* This and apply_norm write to `to`, or to scratch memory if that is NULL. */
const void *round_weight(fgi_device *device, const fgi_conv_args &args, void *to) {
    if (args.rounded_weight)
        return args.rounded_weight;
    const int64_t count = args.out_channels * fgi_conv_depth(&args);
    to = to ? to : scratch<uint16_t>(device, count);
    fgi_convert(device, args.dtype, to, FG_F32, args.weight, count);
    return to;
}

const void *apply_norm(fgi_device *device, const fgi_conv_args &args, void *to) {
    fgi_affine_act_args pass = fgi_conv_norm_pass(&args);
    pass.y = to ? to : scratch_like_x(device, args);
    fgi_cuda_affine_act_forward(device, &pass);
    return pass.y;
}

fgi_moments_args moments_pass(const fgi_conv_args &args, void *total_gradient) {
    return {args.dtype, fgi_pixels_out(&args.window), args.out_channels, args.z, args.moments, args.dz, total_gradient};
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

void add_to_dx(fgi_device *device, const fgi_conv_args &args, const void *addend) {
    const int64_t count = fgi_pixels_in(&args.window) * args.window.channels;
    const fgi_binary_args sum = {{1, count, {count}, {{1}, {1}, {1}}}, FGI_ADD, args.dtype, args.dx, args.dx, addend};
    device->backend->binary(device, &sum);
}

void forward(fgi_device *device, const fgi_conv_plan &plan, const fgi_conv_args &args) {
    const Stash stash(args, plan.stash);
    fgi_conv_args inner = args;
    if (plan.rounds_weight)
        inner.weight = round_weight(device, args, stash.weight);
    if (plan.norm_pass) {
        inner.x = apply_norm(device, args, stash.x);
        inner.norm = {};
        inner.gate = {};
    }
    run_with_planned_channels(device, plan, inner);
    if (plan.bias_pass)
        add_bias(device, args);
    if (plan.moments_pass) {
        const fgi_moments_args pass = moments_pass(args, nullptr);
        fgi_cuda_moments_forward(device, &pass);
    }
}

/* This runs before dx is written, so a pass for norm(x) may borrow that memory. */
void dense_weight_gradient(fgi_device *device, fgi_conv_args args, const Stash &stash, void *total) {
    if (fgi_dense_weight_wants_normed_x(&args)) {
        args.x = stash.x ? stash.x : apply_norm(device, args, args.norm.adds ? nullptr : args.dx);
        args.norm = {};
    }
    fgi_dense_weight_gradient(device, &args, total);
}

void backward(fgi_device *device, const fgi_conv_plan &plan, const fgi_conv_args &args) {
    if (args.moments.factor && !applies_factor(plan))
        return with_factor_in_weights(device, args, plan.rounds_weight,
                                      [&](const fgi_conv_args &scaled) { backward(device, plan, scaled); });
    const Stash stash(args, plan.stash);
    fgi_conv_args inner = args;
    if (args.dx && ((args.norm.adds && !plan.dx.adds) || (plan.norm_pass && fgi_conv_splits(&args))))
        inner.dx = scratch_like_x(device, args);
    if (!args.norm.mean) /* otherwise it also speaks of the norm's gradients */
        inner.norm.adds = plan.dx.adds;
    void *const kernels_dx = inner.dx;

    /* 1. z's total gradient, from a pass or from the wide or dense kernel of d_weight */
    const auto go_on_with = [&](const void *total) { inner.dz = total, inner.z = nullptr, inner.moments = {}; };
    if (plan.moments_pass) {
        const fgi_moments_args pass = moments_pass(args, scratch_like_z(device, args));
        fgi_cuda_moments_backward(device, &pass);
        go_on_with(pass.dx);
    }
    if (plan.d_weight.method == FGI_CONV_WIDE_WEIGHT || plan.d_weight.method == FGI_CONV_DENSE_WEIGHT) {
        void *const total = args.dx && inner.moments.d_mean ? scratch_like_z(device, args) : nullptr;
        if (plan.d_weight.method == FGI_CONV_WIDE_WEIGHT)
            fgi_wide_weight_gradient(device, &args, total);
        else
            dense_weight_gradient(device, inner, stash, total);
        inner.d_weight = nullptr;
        go_on_with(total ? total : inner.dz);
    }
    if (plan.rounds_weight)
        inner.weight = stash.weight && !args.rounded_weight ? stash.weight : round_weight(device, args, nullptr);

    /* 2. norm(x) for d_weight: from the stash, from the wide kernel of dx, or from a pass. A library reads x before it
     * writes dx, so there the pass borrows the memory of dx. */
    if (plan.dx.method == FGI_CONV_HALO) {
        fgi_halo_input_gradient(device, &inner);
        if (args.norm.mean && inner.d_weight)
            inner.x = stash.x ? stash.x : apply_norm(device, args, nullptr);
        inner.dx = nullptr;
        inner.norm = {};
    } else if (plan.dx.method == FGI_CONV_WIDE) {
        void *const normed = inner.d_weight && !stash.x ? scratch_like_x(device, args) : nullptr;
        fgi_wide_input_gradient(device, &inner, normed);
        inner.x = stash.x ? stash.x : normed;
        inner.dx = nullptr;
        inner.norm = {};
    } else if (plan.norm_pass) {
        const fgi_conv_method method = plan.dx.method;
        const bool is_library = method == FGI_CONV_WINOGRAD || method == FGI_CONV_CUDNN || method == FGI_CONV_IM2COL;
        void *const borrowed = is_library ? inner.dx : nullptr;
        inner.x = !inner.d_weight ? nullptr : stash.x ? stash.x : apply_norm(device, args, borrowed);
        inner.norm = {};
        inner.gate = {};
    }

    /* 3. Whatever is left, and then dx goes back through the norm. On a GPU that pass takes `adds` too. */
    if (inner.dx || inner.d_weight)
        run_with_planned_channels(device, plan, inner);
    if (plan.norm_pass && args.dx) {
        fgi_affine_act_args pass = fgi_conv_norm_pass(&args);
        pass.dy = kernels_dx;
        pass.dx = args.dx;
        fgi_cuda_affine_act_backward(device, &pass);
    } else if (kernels_dx != args.dx) {
        add_to_dx(device, args, kernels_dx);
    }
}

template <class Direction>
void convolve(fgi_device *device, const fgi_conv_args &args, Planner *planner, Direction direction) {
    if (only_subsamples(args))
        return with_subsampled_input(device, args, [&](const fgi_conv_args &inner) {
            direction(device, make_plan(device, inner, planner), inner);
        });
    const fgi_conv_plan plan = make_plan(device, args, planner);
    if (plan.groups < args.groups)
        with_merged_groups(device, args, plan.groups,
                           [&](const fgi_conv_args &merged) { direction(device, plan, merged); });
    else
        direction(device, plan, args);
}

} // namespace
} // namespace fgi

using namespace fgi;

size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args) {
    const fgi_card card = card_of(device);
    const fgi_conv_args planned = without_subsampling(*args);
    const fgi_conv_stash stash = fgi_plan_conv_forward(&planned, &card).stash;
    return stash.weight_bytes + stash.input_bytes;
}

bool fgi_cuda_conv_rounds_weight(fgi_device *device, const fgi_conv_args *args) {
    const fgi_card card = card_of(device);
    const fgi_conv_args planned = without_subsampling(*args);
    const fgi_conv_plan plan = fgi_plan_conv_forward(&planned, &card);
    return plan.rounds_weight && plan.groups == args->groups;
}

void fgi_cuda_conv_forward(fgi_device *device, const fgi_conv_args *args) {
    convolve(device, *args, fgi_plan_conv_forward, forward);
}

void fgi_cuda_conv_backward(fgi_device *device, const fgi_conv_args *args) {
    convolve(device, *args, fgi_plan_conv_backward, backward);
}
