/* A block takes one output channel. */
#include "across.cuh"
#include "kernels/dirac.h"

namespace fgi {
namespace {

constexpr int threads = 512;

template <class W>
__global__ void __launch_bounds__(threads) dirac_kernel(fgi_dirac_args args, bool backward) {
    const int64_t o = blockIdx.x, length = args.kernel_h * args.kernel_w * args.in_channels;
    const int64_t centre = (args.kernel_h / 2 * args.kernel_w + args.kernel_w / 2) * args.in_channels;
    const int64_t run = args.in_channels / args.parts, ones = o < run ? args.parts : 0;
    await_previous_kernel();
    const W *const weight = (const W *)args.weight + o * length, *const dy = (const W *)args.dy + o * length;
    const W beta = ((const W *)args.beta)[o], alpha = backward ? 0 : ((const W *)args.alpha)[o];

    W squares = 0, along_weight = 0, along_identity = 0;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < length; i += threads) {
        squares += weight[i] * weight[i];
        along_weight += backward ? weight[i] * dy[i] : 0;
    }
    const W exact_norm = sqrt(sum_block(squares));
    const bool clamped = exact_norm < W(FGI_DIRAC_MIN_NORM);
    const W inverse_norm = 1 / (clamped ? W(FGI_DIRAC_MIN_NORM) : exact_norm), scale = beta * inverse_norm;

    if (!backward) {
        W *const y = (W *)args.y + o * length;
#pragma unroll 4
        for (int64_t i = threadIdx.x; i < length; i += threads)
            y[i] = scale * weight[i];
        __syncthreads();
        for (int64_t part = threadIdx.x; part < ones; part += threads)
            y[centre + part * run + o] = alpha + scale * weight[centre + part * run + o];
        return;
    }
    const W d_beta = sum_block(along_weight) * inverse_norm, pull = clamped ? 0 : d_beta * inverse_norm;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < length; i += threads)
        ((W *)args.d_weight)[o * length + i] = scale * (dy[i] - pull * weight[i]);
    if (threadIdx.x == 0) {
        for (int64_t part = 0; part < ones; part++)
            along_identity += dy[centre + part * run + o];
        ((W *)args.d_alpha)[o] = along_identity;
        ((W *)args.d_beta)[o] = d_beta;
    }
}

void dirac(fgi_device *device, const fgi_dirac_args *args, bool backward) {
    launch(device, args->dtype == FG_F64 ? dirac_kernel<double> : dirac_kernel<float>,
           {(unsigned)args->out_channels, threads}, *args, backward);
}

} // namespace
} // namespace fgi

void fgi_cuda_dirac_forward(fgi_device *device, const fgi_dirac_args *args) {
    fgi::dirac(device, args, false);
}

void fgi_cuda_dirac_backward(fgi_device *device, const fgi_dirac_args *args) {
    fgi::dirac(device, args, true);
}
