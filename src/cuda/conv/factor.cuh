/* The factor of z's total gradient (kernels/norm.h), for kernels that do not apply it. With F = diag(factor) and g the
 * total gradient without it,
 *     dx = (F weight)^T g        d_weight = F (g x^T) */
#ifndef FGI_CUDA_CONV_FACTOR_CUH
#define FGI_CUDA_CONV_FACTOR_CUH

#include "cuda/common/each.cuh"
#include "methods.h"

namespace fgi {
namespace {

/* Does whatever forms the total gradient under this plan apply it? */
bool applies_factor(const fgi_conv_plan &plan) {
    const fgi_conv_method method = plan.d_weight.method;
    return plan.moments_pass || method == FGI_CONV_WIDE_WEIGHT || method == FGI_CONV_DENSE_WEIGHT ||
           method == FGI_CONV_GRAM;
}

/* to [out, depth] = F from, and the same as T if `rounded` is set */
template <class T>
struct ScaleFilters {
    using Index = int64_t;
    using W = Wide<T>;
    static constexpr int unroll = 4;
    Divisor<Index> depth;
    const W *factor, *from;
    W *to;
    T *rounded;

    FGI_DEVICE W load(Index i) const { return from[i] * factor[depth.quotient(i)]; }
    FGI_DEVICE void store(Index i, W value) const {
        to[i] = value;
        if (rounded)
            rounded[i] = T(value);
    }
};

/* Calls backward(arguments with no factor). */
template <class Backward>
void with_factor_in_weights(fgi_device *device, const fgi_conv_args &args, bool rounds_weight, Backward backward) {
    with_type(args.dtype, [&](auto zero) {
        using T = decltype(zero);
        using W = Wide<T>;
        const int64_t depth = fgi_conv_depth(&args), count = args.out_channels * depth;
        const auto scale = [&](const void *from, void *to, T *rounded) {
            const W *const factor = (const W *)args.moments.factor;
            for_each(device, count,
                     ScaleFilters<T>{Divisor<int64_t>(depth), factor, (const W *)from, (W *)to, rounded});
        };
        fgi_conv_args inner = args;
        inner.moments.factor = nullptr;
        if (args.dx) {
            W *const scaled = scratch<W>(device, count);
            T *const rounded = rounds_weight ? scratch<T>(device, count) : nullptr;
            scale(args.weight, scaled, rounded);
            inner.weight = scaled;
            inner.rounded_weight = rounded;
        }
        backward(inner);
        if (args.d_weight)
            scale(args.d_weight, args.d_weight, nullptr);
    });
}

} // namespace
} // namespace fgi
#endif
