/* kernels/expansion.h on Hopper, in bf16, for a 3x3 window with stride 2. With a = norm(x) and e = a W^T:
 *
 *     forward    moments.cu    the moments of e, from the mean and the covariance of a
 *                forward.cu    z and its moments
 *     backward   backward.cu   the depthwise weight's gradient; and with h the gradient of e's norm, h^T a and h W
 *                moments.cu    all other gradients from those two, with the share that comes through the moments of e
 *
 * Kernels are compiled for K = 1 and 2, where x has up to 16 K channels. */
#ifndef FGI_CUDA_EXPANSION_CUH
#define FGI_CUDA_EXPANSION_CUH

#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/fused/norm.cuh"
#include "cuda/conv/methods.h"
#include "kernels/expansion.h"

namespace fgi::expansion {

using T = bf16;
using Group = Warpgroup<T, true>;
constexpr int most_ins = 32, most_outs = 144;
constexpr uint32_t two_ones = 0x3f803f80; /* as an operand of mma, they add up the other one's rows */

FGI_DEVICE uint32_t pair_of(float first, float second) {
    return bit_cast<uint32_t>(narrow<T, 2>({first, second}));
}

FGI_DEVICE Pack<float, 2> values_of(uint32_t pair) {
    return widen(bit_cast<Pack<T, 2>>(pair));
}

FGI_DEVICE float rounded(float value) {
    return float(T(value));
}

/* with_depth(in, [&](auto k) { constexpr int K = k; ... }) */
template <class Function>
void with_depth(int64_t in, Function function) {
    if (in <= 16)
        function(std::integral_constant<int, 1>());
    else
        function(std::integral_constant<int, 2>());
}

/* The array itself, or a copy if it is a view that does not start at a multiple of 16 bytes */
inline const void *in_aligned_memory(fgi_device *device, const void *array, int64_t count) {
    void *const copy = aligned(array) ? nullptr : scratch<T>(device, count);
    if (copy)
        fgi_convert(device, FG_BF16, copy, FG_BF16, array, count);
    return copy ? copy : array;
}

/* ---- moments.cu ---- */

/* Writes the moments of e, and the stash. */
void measure(fgi_device *device, const fgi_conv_args &expand);
/* sums is [out, 16 K + 1]: h^T a, and sum(h) beside it. expand.dx, if it is set, has h times the rounded product of W
 * and the norm's scale. */
void finish_gradients(fgi_device *device, const fgi_conv_args &expand, const fgi_norm &norm, const float *sums);

} // namespace fgi::expansion
#endif
