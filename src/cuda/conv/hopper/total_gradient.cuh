/* z's total gradient (kernels/norm.h), as the kernels of d_weight form it from 8 channels of dz and z. */
#ifndef FGI_CUDA_HOPPER_TOTAL_GRADIENT_CUH
#define FGI_CUDA_HOPPER_TOTAL_GRADIENT_CUH

#include "cuda/conv/fused/norm.cuh"

namespace fgi::fused {

/* dz * factor + z * term.scale + term.shift */
struct TotalGradients {
    Floats factor;
    ScaleShift term;

    FGI_DEVICE TotalGradients(const fgi_moments &moments, int first_channel, float inverse_rows) {
#pragma unroll
        for (int k = 0; k < 8; k++) {
            const auto total = TotalGradient<float>::of(moments, first_channel + k, inverse_rows);
            factor[k] = moments.factor ? ((const float *)moments.factor)[first_channel + k] : 1;
            term.scale[k] = total.slope * factor[k];
            term.shift[k] = total.shift() * factor[k];
        }
    }

    /* The row seeds the dither. */
    template <class T>
    FGI_DEVICE Pack<T, 8> operator()(const Pack<T, 8> &dz, const Pack<T, 8> &z, int row) const {
        Floats g = widen(dz);
        const Floats values = widen(z);
#pragma unroll
        for (int k = 0; k < 8; k++)
            g[k] = fmaf(g[k], factor[k], term(k, values[k]));
        return narrow_dithered<T>(g, row);
    }
};

} // namespace fgi::fused
#endif
