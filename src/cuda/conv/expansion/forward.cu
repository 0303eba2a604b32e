/* The forward kernel of strips.cuh. A cell's second line and column also reach the next pixels of z, so a run starts a
 * line early, and a step a cell to the left. */
#include "strips.cuh"

namespace fgi::expansion {
namespace {

FGI_DEVICE int first_line(const Run &run) {
    return max(run.begin - 1, 0);
}

/* z [N, H / 2, W / 2, out], and its moments' sums in parts [gridDim.x, out]. The bounds allow 128 and 96 registers,
 * with which two blocks of the usual widths fit a multiprocessor. */
template <int K, bool smooth>
__global__ void __launch_bounds__(K == 1 ? 512 : 640, 1)
    forward(const __grid_constant__ Problem p, MomentSums<float> *parts) {
#if FGI_WGMMA
    __shared__ Ring<K, 1> ring;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    await_previous_kernel();
    if (warp >= p.warps) {
        Loader<K, 1> loader(p, ring);
        for (Run run(p); run.next(p); sync_block()) {
            loader.start(run, first_line(run));
#pragma unroll 1
            for (int line = first_line(run); line < run.end; line++) {
                loader.finish(line);
                sync_block();
                loader.fetch(run);
            }
        }
        return;
    }

    const Channels<K> own(p);
    MomentSums<float> moments[2] = {};
    int count = 0;
    for (Run run(p); run.next(p); sync_block()) {
        const Strip strip(p, run, threadIdx.x % 4);
        const int columns = own.first < p.out ? min(strip.columns, strip_width) : 0;
        float next[strip_width][2] = {}; /* what this step adds to the line below */
#pragma unroll 1
        for (int line = first_line(run); line < run.end; line++) {
            sync_block();
            auto &tiles = ring.of_line(line);
            Pack<float, 2> sums[strip_width];
#pragma unroll
            for (int n = 0; n < 2 * strip_width; n++)
                sums[n / 2][n % 2] = next[n / 2][n % 2], next[n / 2][n % 2] = 0;
            p.activation.with_function<T, smooth>([&](auto f) {
#pragma unroll
                for (int cell = -1; cell < strip_width; cell++) {
                    Cell u;
                    own.expand(tiles[cell + 1], u);
#pragma unroll
                    for (float &value : u)
                        value = cell < 0 && strip.left == 0 ? 0 : f(value);
                    for_each_tap([&](int n, int c, int down, int right, int tap) {
                        if (const int to = cell + right; to >= 0 && to < strip_width)
                            (down ? next[to][c] : sums[to][c]) += u[n] * own.taps[c][tap];
                    });
                }
            });

            if (line < run.begin)
                continue;

            /* Store the line, and measure it as it is stored. */
            T *const z = p.z + (strip.in_z(p, line) + own.first);
#pragma unroll
            for (int j = 0; j < strip_width; j++) {
                const uint32_t pair = pair_of(sums[j][0], sums[j][1]);
                asm volatile(
                    "{ .reg .pred p; setp.lt.s32 p, %2, %3; @p st.global.b32 [%0], %1; }" ::"l"(z + (int64_t)j * p.out),
                    "r"(pair), "r"(j), "r"(columns));
#pragma unroll
                for (int c = 0; c < 2; c++) {
                    if (j == 0 && count == 0)
                        moments[c].shift = values_of(pair)[c];
                    const float gap = values_of(pair)[c] - moments[c].shift;
                    if (j < columns) {
                        moments[c].sum += gap;
                        moments[c].squares += gap * gap;
                    }
                }
            }
            count += columns;
        }
    }

#pragma unroll
    for (int c = 0; c < 2 && parts; c++) {
        moments[c].count = count;
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2) {
            auto other = bit_cast<Pack<float, 4>>(moments[c]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                other[i] = __shfl_xor_sync(~0u, other[i], distance);
            moments[c].merge(bit_cast<MomentSums<float>>(other));
        }
        if (threadIdx.x % 4 == 0 && own.first < p.out)
            parts[blockIdx.x * p.out + own.first + c] = moments[c];
    }
#endif
}

bool halves(const fgi_axis &axis) {
    return axis.kernel == 3 && axis.stride == 2 && axis.padding == 1 && axis.dilation == 1;
}

} // namespace
} // namespace fgi::expansion

using namespace fgi;
using namespace fgi::expansion;

bool fgi_cuda_fuses_expansion(fgi_device *device, const fgi_expansion_args *args) {
    constexpr int64_t least_values = 1 << 23; /* of e. Below that, the extra launches cost more than its traffic. */
    const fgi_conv_args &expand = args->expand, &depthwise = args->depthwise;
    const int64_t in = expand.window.channels, out = expand.out_channels, values = fgi_pixels_in(&expand.window) * out;
    if (!fgi_cuda_of(device)->hopper || expand.dtype != FG_BF16 || !fgi_class_of(expand.norm.activation.kind).is_clamp)
        return false;
    if (in % 8 != 0 || out % 8 != 0 || in > most_ins || out > most_outs || out < 3 * in)
        return false;
    if (expand.window.h.in % 2 != 0 || expand.window.w.in % 2 != 0 || values < least_values || values > INT32_MAX)
        return false;
    if (const int64_t width = expand.window.w.in / 2; 4 * width < 3 * strip_width * ceil_div(width, strip_width))
        return false; /* the strips would be less than three quarters full */
    return depthwise.groups == 0 || (halves(depthwise.window.h) && halves(depthwise.window.w));
}

void fgi_cuda_expansion_forward(fgi_device *device, const fgi_expansion_args *given) {
    fgi_expansion_args args = *given;
    const fgi_window &window = args.expand.window;
    args.expand.x = in_aligned_memory(device, args.expand.x, fgi_pixels_in(&window) * window.channels);
    with_depth(window.channels, [&](auto k) {
        const auto kernel = activation_of(args.depthwise.norm).is_clamp ? forward<k, false> : forward<k, true>;
        Problem p;
        const Grid grid = schedule(device, args, kernel, 0, 1, p);
        Partials<float> partials(device);
        auto *const parts = partials.moments(grid.blocks.x, p.out, fgi_pixels_out(&args.depthwise.window), p.moments);
        measure(device, args.expand); /* it moves running statistics, so no allocation may fail after it */
        launch(device, kernel, grid, p, parts);
        partials.finish();
    });
}
