/* Rounding that is right on average. Over many rows the moments' gradients add far less than one step of a 16-bit
 * type to each dz. Rounding to the nearest would drop them every time, although their sum is as large as that of dz. */
#ifndef FGI_CUDA_DITHER_CUH
#define FGI_CUDA_DITHER_CUH

#include "pack.cuh"

namespace fgi {

/* A seed from an offset. Those down a column are multiples of the channel count, which would spoil the even spread. */
FGI_DEVICE uint32_t scramble(int64_t at) {
    uint32_t bits = (uint32_t)at * 0x9E3779B9u;
    bits = (bits ^ bits >> 15) * 0x85EBCA6Bu;
    return bits ^ bits >> 13;
}

/* Adds a fraction of a step, which the golden ratio spreads evenly over the rows, and rounds towards zero.
 * The values must be results of arithmetic, whose NaN is 0x7fffffff. */
template <class T, int N>
FGI_DEVICE Pack<T, N> narrow_dithered(Pack<Wide<T>, N> wide, uint32_t row) {
    if constexpr (sizeof(T) == 2) {
        constexpr int dropped = std::is_same_v<T, f16> ? 13 : 16;
        /* A shift by 16 would be merged into each sum below, which could then not merge with its max. */
        const uint32_t fraction = __byte_perm(row * 0x9e3779b9u, 0, 0x4432) >> (16 - dropped);
        Pack<int, N> bits = bit_cast<Pack<int, N>>(wide);
#pragma unroll
        for (int i = 0; i < N; i++) {
            bits[i] = max((int)(bits[i] + fraction), bits[i]); /* only NaN would wrap around */
            wide[i] = __int_as_float(bits[i] & ~((1 << dropped) - 1));
        }
        if constexpr (dropped == 16 && N % 2 == 0) {
            Pack<uint32_t, N / 2> pairs;
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                pairs[i] = __byte_perm(bits[2 * i], bits[2 * i + 1], 0x7632);
            return bit_cast<Pack<T, N>>(pairs);
        }
    }
    return narrow<T>(wide);
}

} // namespace fgi
#endif
