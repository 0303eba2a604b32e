/* What a warpgroup of halo.cu does with its finished sums [64 channels, 256 pixels]. A thread has two channels, so
 * their coefficients and sums take few registers. Value k of a fragment (16 columns) is of channel k / 2 % 2. */
#ifndef FGI_CUDA_HOPPER_HALO_CHANNELS_CUH
#define FGI_CUDA_HOPPER_HALO_CHANNELS_CUH

#include "cuda/common/across.cuh"
#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/fused/norm.cuh"

namespace fgi::halo {

using fused::Floats;

constexpr int max_columns = 256, fragments = max_columns / 16;
using Sums = Accumulator<max_columns>;

/* Two activations have code of their own, since the work on each value competes with the products. */
struct Split {}; /* NCReLU */
struct Relu {
    FGI_DEVICE float gradient(float u, float g) const { return u <= 0 ? 0 : g; }
};

/* Which of a thread's columns are pixels of the result: bit g of even or odd is for its column of group g. */
struct Columns {
    uint32_t even, odd;

    FGI_DEVICE bool has(int fragment, int k) const { return (k % 2 ? odd : even) >> (2 * fragment + k / 4) & 1; }
    FGI_DEVICE Columns after(int count) const { return {even >> 2 * count, odd >> 2 * count}; }
};

/* As swizzle, for rows of 64 or 128 bytes */
FGI_DEVICE uint32_t swizzled(uint32_t address, int row_bytes) {
    return address ^ (address >> 3 & (row_bytes - 16));
}

FGI_DEVICE void sync_warpgroup() {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

template <class T>
FGI_DEVICE Pack<T, 8> rounded(const Sums &sums, int fragment) {
    Floats values;
#pragma unroll
    for (int k = 0; k < 8; k++)
        values[k] = sums.values[8 * fragment + k];
    return narrow<T>(values);
}

template <class T>
using Rounded = Pack<Pack<T, 8>, fragments>;

template <class T>
FGI_DEVICE Rounded<T> rounded(const Sums &sums) {
    Rounded<T> all;
#pragma unroll
    for (int i = 0; i < fragments; i++)
        all[i] = rounded<T>(sums, i);
    return all;
}

/* To a tile [pixels, 64]. Here and below, only the first `wanted` fragments have a place in it. */
template <class T>
FGI_DEVICE void store_fragments(const Rounded<T> &all, uint32_t own_fragment, int wanted) {
#pragma unroll
    for (int i = 0; i < fragments; i++)
        if (i < wanted)
            store_transposed(own_fragment + i * 16 * 128, bit_cast<uint4>(all[i]));
}

/* A thread's terms of MomentSums */
template <class T>
struct Moments {
    float shift[2], sum[2], squares[2];
    int count;

    /* The warpgroup's first pixel is the shift. A thread's 64 squares of bf16 values add up exactly wherever a mean
     * could cancel them, so there the shift is taken off afterwards. */
    FGI_DEVICE void add(const Rounded<T> &z, int wanted, Columns columns, bool is_first) {
        constexpr bool shifts_later = std::is_same_v<T, bf16>;
        const int pixels = __popc(columns.even) + __popc(columns.odd);
        float sums[2][2] = {}, products[2][2] = {}; /* of each channel's even and odd columns */
        if (is_first)
#pragma unroll
            for (int i = 0; i < 2; i++)
                shift[i] = __shfl_sync(~0u, widen(z[0])[2 * i], 0, 4);
#pragma unroll
        for (int i = 0; i < fragments; i++) {
            if (i == fragments / 2 && wanted <= i)
                break;
            const Floats values = widen(z[i]);
#pragma unroll
            for (int k = 0; k < 8; k++) {
                const int which = k / 2 % 2;
                const float gap = shifts_later ? values[k] : values[k] - shift[which];
                if (columns.has(i, k)) {
                    sums[which][k % 2] += gap;
                    products[which][k % 2] = fmaf(gap, gap, products[which][k % 2]);
                }
            }
        }
        count += pixels;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float later = shifts_later ? shift[i] : 0, both = sums[i][0] + sums[i][1];
            const float gaps = fmaf(-later, (float)pixels, both);
            sum[i] += gaps;
            squares[i] += fmaf(-later, both + gaps, products[i][0] + products[i][1]);
        }
    }

    /* Over the four threads that have this channel */
    FGI_DEVICE MomentSums<float> total(int which) const {
        return {(float)sum_across(count, 4), shift[which], sum_across(sum[which], 4), sum_across(squares[which], 4)};
    }
};

/* Takes the sums back through the activation and the norm. The result tile holds x, and gets dx in its place. */
template <class T>
struct NormGradients {
    float scale[2], shift[2], h[2], hx[2];

    /* To keep the code short, all activations but ReLU go round a loop, which moves the sums down. */
    template <class Function>
    FGI_DEVICE void to_dx(Sums &sums, uint32_t own_fragment, int wanted, Columns columns, const Function &f) {
        constexpr int count = std::is_same_v<Function, Relu> ? fragments : fragments / 4;
#pragma unroll 1
        for (int first = 0; first == 0 || (count < fragments && first < wanted); first += count) {
            replace_x<count, 128>(own_fragment + first * 16 * 128, wanted - first, columns.after(first),
                                  [&](int i, float u) { return f.gradient(u, sums.values[i]); });
#pragma unroll
            for (int i = 0; i < 8 * (fragments - count); i++)
                sums.values[i] = sums.values[i + 8 * count];
        }
    }

    /* For NCReLU, whose tile is [pixels, 32]. Warps 0 and 1 have the gradient of the positive half, and 2 and 3 that of
     * the negative. They swap half their columns, through the memory after the tile. Then each has both for 128. */
    FGI_DEVICE void merge_to_dx(Sums &sums, uint32_t tile, Columns columns) {
        constexpr int half = fragments / 2;
        const int thread = threadIdx.x % 128, lane = thread % 32, later = thread / 64;
        const uint32_t swapped = tile + max_columns * 64;
        const auto give = [&](int first) {
#pragma unroll
            for (int i = 0; i < half; i++)
                store_shared(swapped + (i * 128 + thread) * 16, rounded<T>(sums, first + i));
        };
        const auto take = [&](int first) {
#pragma unroll
            for (int i = 0; i < half; i++) {
                const Floats values = widen(load_shared<Pack<T, 8>>(swapped + (i * 128 + (thread ^ 64)) * 16));
#pragma unroll
                for (int k = 0; k < 8; k++)
                    sums.values[8 * (first + i) + k] = values[k];
            }
        };
        later ? give(0) : give(half);
        sync_warpgroup();
        later ? take(0) : take(half);
        const int row = later * 16 * half + lane / 16 * 8 + lane % 8, channel = thread / 32 % 2 * 16 + (lane & 8);
        replace_x<half, 64>(swizzled(tile + row * 64 + channel * 2, 64), half, columns.after(later * half),
                            [&](int i, float u) {
                                const float positive = u < 0 ? 0 : sums.values[i];
                                return u >= 0 ? positive : positive + sums.values[8 * half + i];
                            });
    }

    /* sum(h) and sum(h * x), over the four threads that have this channel */
    FGI_DEVICE Pack<float, 2> total(int which) const {
        return {sum_across(h[which], 4), sum_across(hx[which], 4)};
    }

    /* In `count` fragments from `at` on. gradient(i, u) is that of u, for value i of them. */
    template <int count, int row_bytes, class Gradient>
    FGI_DEVICE void replace_x(uint32_t at, int wanted, Columns columns, Gradient gradient) {
        uint4 next = load_matrices<MN_MAJOR>(at);
#pragma unroll
        for (int i = 0; i < count; i++, at += 16 * row_bytes) {
            if (i == fragments / 2 && wanted <= i)
                return;
            const Floats x = widen(bit_cast<Pack<T, 8>>(next));
            if (i + 1 < count && i + 1 < wanted)
                next = load_matrices<MN_MAJOR>(at + 16 * row_bytes);
            Floats dx;
#pragma unroll
            for (int k = 0; k < 8; k++) {
                const int which = k / 2 % 2;
                const float g = gradient(8 * i + k, fmaf(x[k], scale[which], shift[which]));
                if (columns.has(i, k)) {
                    h[which] += g;
                    hx[which] = fmaf(g, x[k], hx[which]);
                }
                dx[k] = g * scale[which];
            }
            const uint4 fragment = bit_cast<uint4>(narrow<T>(dx));
            if (i < wanted)
                store_transposed(at, fragment);
        }
    }
};

} // namespace fgi::halo
#endif
