/* The backward kernel of strips.cuh. A thread makes a cell of e again, and takes the gradient of the four pixels of z
 * that it reaches back through the taps and the activation. That gives h, in the registers where mma wants an operand
 * for h^T a. h W is a sum over all channels, and so over the warps: for that h goes through shared memory to the
 * helpers. */
#include "cuda/common/tma.cuh"
#include "strips.cuh"

namespace fgi::expansion {
namespace {

/* What a warp leaves for the product h (scale W), in fragments */
template <int K>
struct WarpTiles {
    uint4 weight[K][32];         /* scale * W, for two products of 8 columns each */
    uint4 h[2][strip_width][32]; /* transposed; of this step and of the last */
};

/* dz and z, for two lines of the four strips: [2, 2, 4, reach, out] */
struct Lines {
    static constexpr int reach = strip_width + 1; /* the columns of z that a strip of x reaches */
    const T *values;
    int pitch;

    /* Each strip starts 8 banks after the last. */
    static FGI_HOST_DEVICE int pitch_for(int out) { return reach * out + 16; }
    FGI_DEVICE const T *at(int line, int tensor, int strip) const {
        return values + ((line & 1) * 8 + tensor * 4 + strip) * pitch;
    }
};

/* ---- The helpers ---- */

/* Eight lanes of a helper copy a line, each for one tensor and one strip. */
struct LineLoader {
    const Problem &p;
    const Lines lines;
    const Barrier arrivals;
    const bool takes_part = threadIdx.x % 32 < 8;
    int phases = 0; /* a bit for each of the two barriers */

    FGI_DEVICE void fetch(const Run &run, int line) const {
        if (!takes_part || line > run.end)
            return;
        const int tensor = threadIdx.x / 4 % 2;
        const Strip strip(p, run, threadIdx.x % 4);
        const int bytes = line < p.height ? min(strip.columns, Lines::reach) * p.out * sizeof(T) : 0;
        arrivals[line & 1].expect_bytes(bytes);
        if (bytes > 0)
            fetch_bytes((uint32_t)__cvta_generic_to_shared(lines.at(line, tensor, threadIdx.x % 4)),
                        (tensor ? p.z : p.dz) + strip.in_z(p, line), bytes, arrivals[line & 1]);
    }
    FGI_DEVICE void await(int line) {
        if (takes_part)
            arrivals[line & 1].await(phases >> (line & 1));
        phases ^= 1 << (line & 1);
        __syncwarp();
    }
};

/* dx = h (scale W), for one line and the 16 channels from 16 k on. The strip is that of the thread's values. */
template <int K>
FGI_DEVICE void store_dx(const Problem &p, const WarpTiles<K> *tiles, const Strip &strip, int line, int k) {
    const int lane = threadIdx.x % 32;
    float sums[strip_width][2][4] = {};
#pragma unroll 1
    for (int warp = 0; warp < p.warps; warp++) {
        const uint4 weight = tiles[warp].weight[k][lane];
        const auto first =
            (uint32_t)__cvta_generic_to_shared(&tiles[warp].h[line & 1][0][8 * transposed_matrix() + lane % 8]);
        uint4 h[strip_width];
#pragma unroll
        for (int cell = 0; cell < strip_width; cell++)
            h[cell] = load_matrices<K_MAJOR>(first + cell * 32 * sizeof(uint4));
#pragma unroll
        for (int cell = 0; cell < strip_width; cell++) {
            Group::mma(sums[cell][0], h[cell], weight.x, weight.y);
            Group::mma(sums[cell][1], h[cell], weight.z, weight.w);
        }
    }
    const int channel = 16 * k + lane % 4 * 4, cells = channel < p.in ? strip.columns : 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        T *const to = p.dx + (strip.in_x(p, line) + (2 * i * p.width + lane / 4 % 2) * p.in + channel);
#pragma unroll
        for (int cell = 0; cell < strip_width; cell++) {
            const auto pair = [&](int n) { return pair_of(sums[cell][n][2 * i], sums[cell][n][2 * i + 1]); };
            asm volatile("{ .reg .pred p; setp.lt.s32 p, %3, %4; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(
                             to + (int64_t)2 * cell * p.in),
                         "r"(pair(0)), "r"(pair(1)), "r"(cell), "r"(cells));
        }
    }
}

/* ---- The other warps ---- */

/* The rows follow Channels::weight, and the columns give a helper's thread four adjacent values of dx. */
template <int K>
FGI_DEVICE void leave_weight(const Problem &p, WarpTiles<K> &tiles) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16 + lane % 4 * 4;
    float scale[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        scale[i] = Affine<float>::of(p.norm, min(first + i, p.out - 1)).scale;
#pragma unroll
    for (int k = 0; k < K; k++) {
        const auto pair = [&](int out, int in) {
            in += 16 * k + lane / 8 * 4 + lane / 4 % 2;
            const auto at = [&](int i) { return rounded(p.weight[(first + i) * p.in + in]) * scale[i]; };
            return first < p.out && in < p.in ? pair_of(at(out), at(out + 2)) : 0;
        };
        tiles.weight[k][lane] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
    }
}

/* z's total gradient, for a thread's channels. It is 0 outside the image. */
struct Gradient {
    const Problem &p;
    const Lines lines;
    const int channel;
    float slope[2], shift[2];

    FGI_DEVICE Gradient(const Problem &p, Lines lines, int channel) : p(p), lines(lines), channel(channel) {
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const auto total = TotalGradient<float>::of(p.moments, min(channel + c, p.out - 1), p.inverse_rows);
            slope[c] = total.slope, shift[c] = total.shift();
        }
    }
    FGI_DEVICE Pack<float, 2> at(int line, int column, int columns) const {
        const auto read = [&](int tensor) {
            return values_of(*(const uint32_t *)(lines.at(line, tensor, threadIdx.x % 4) + channel + column * p.out));
        };
        Pack<float, 2> g = read(0);
        const Pack<float, 2> z = read(1);
#pragma unroll
        for (int c = 0; c < 2; c++)
            g[c] = column < columns ? g[c] + fmaf(z[c], slope[c], shift[c]) : 0;
        return g;
    }
};

/* A thread's sums over all its pixels */
template <int K>
struct Sums {
    float taps[2][9], h_times_a[2 * K][4], h[4];

    /* To tap_parts [gridDim.x, out, 3, 3] and to parts [gridDim.x, out, 16 K + 1] */
    FGI_DEVICE void store(const Problem &p, const Channels<K> &own, float *tap_parts, float *parts) const {
        const int strip = threadIdx.x % 4;
        const bool exists = own.first < p.out;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const int channel = blockIdx.x * p.out + own.first + c;
#pragma unroll
            for (int tap = 0; tap < 9; tap++) {
                float sum = taps[c][tap];
                sum += __shfl_xor_sync(~0u, sum, 1);
                sum += __shfl_xor_sync(~0u, sum, 2);
                if (exists && strip == tap % 4)
                    tap_parts[channel * 9 + tap] = sum;
            }
            if (!exists)
                continue;
            float *const row = parts + channel * (16 * K + 1);
#pragma unroll
            for (int n = 0; n < 4 * K; n++)
                row[n / 2 * 8 + strip * 2 + n % 2] = h_times_a[n / 2][2 * c + n % 2];
            if (strip == 0)
                row[16 * K] = h[2 * c];
        }
    }
};

template <int K, bool smooth>
FGI_DEVICE void go_back_to_h(const Problem &p, Ring<K, 0> &ring, Lines lines, WarpTiles<K> &tiles, float *tap_parts,
                             float *parts) {
    leave_weight(p, tiles);
    const Channels<K> own(p);
    const Gradient gradient(p, lines, own.first);
    Sums<K> sums = {};
    for (Run run(p); run.next(p); sync_block()) {
        const int columns = own.first < p.out ? Strip(p, run, threadIdx.x % 4).columns : 0;
        Pack<float, 2> g[2][Lines::reach]; /* the step's line, and the one below */
        sync_block();
#pragma unroll
        for (int j = 0; j < Lines::reach; j++)
            g[0][j] = gradient.at(run.begin, j, columns);
#pragma unroll 1
        for (int line = run.begin; line < run.end; line++) {
            sync_block();
            auto &a = ring.of_line(line);
            const auto h_tiles = (uint32_t)__cvta_generic_to_shared(&tiles.h[line & 1][0][threadIdx.x % 32]);
            const int columns_below = line + 1 < p.height ? columns : 0;
            g[1][0] = gradient.at(line + 1, 0, columns_below);
#pragma unroll
            for (int cell = 0; cell < strip_width; cell++) {
                g[1][cell + 1] = gradient.at(line + 1, cell + 1, columns_below);
                Cell u, value, h = {};
                own.expand(a[cell], u);
                for_each_tap([&](int n, int c, int down, int right, int tap) {
                    h[n] += g[down][cell + right][c] * own.taps[c][tap];
                });
                p.activation.with_function<T, smooth>([&](auto f) {
#pragma unroll
                    for (int n = 0; n < 8; n++)
                        value[n] = f(u[n]), h[n] = f.gradient(u[n], h[n]);
                });
                for_each_tap([&](int n, int c, int down, int right, int tap) {
                    sums.taps[c][tap] += g[down][cell + right][c] * value[n];
                });

                const uint4 fragment = {pair_of(h[0], h[1]), pair_of(h[2], h[3]), pair_of(h[4], h[5]),
                                        pair_of(h[6], h[7])};
                store_transposed(h_tiles + cell * 32 * sizeof(uint4), fragment);
#pragma unroll
                for (int k = 0; k < K; k++) {
                    const uint4 pixels = a[cell][k].by_channels();
                    Group::mma(sums.h_times_a[2 * k], fragment, pixels.x, pixels.y);
                    Group::mma(sums.h_times_a[2 * k + 1], fragment, pixels.z, pixels.w);
                }
                /* If the loop above came last, nvcc would not unroll this one for K = 1. */
                Group::mma(sums.h, fragment, two_ones, two_ones);
            }
#pragma unroll
            for (int j = 0; j < Lines::reach; j++)
                g[0][j] = g[1][j];
        }
    }
    sums.store(p, own, tap_parts, parts);
}

/* After this come a WarpTiles for each warp that is no helper, and the Lines. */
template <int K>
struct Shared {
    Ring<K, 0> ring;
    uint64_t barriers[2];
};

/* The first helper loads, and K more each have 16 channels of dx. One that is alone does everything. */
template <int K>
FGI_DEVICE void help(const Problem &p, Shared<K> &shared, Lines lines, const WarpTiles<K> *tiles, int helper) {
    const bool loads = helper == 0, is_alone = blockDim.x == 32 * (p.warps + 1);
    const int first_k = max(helper - 1, 0), end_k = !p.dx ? 0 : is_alone ? K : helper;
    Loader<K, 0> x(p, shared.ring);
    LineLoader z = {p, lines, {(uint32_t)__cvta_generic_to_shared(shared.barriers)}};
    for (Run run(p); run.next(p);) {
        const Strip strip(p, run, threadIdx.x % 32 / 8);
        if (loads) {
            z.fetch(run, run.begin);
            z.fetch(run, run.begin + 1);
            x.start(run, run.begin);
            z.await(run.begin);
        }
        sync_block();
#pragma unroll 1
        for (int line = run.begin; line <= run.end; line++) {
            if (loads && line < run.end) {
                x.finish(line);
                z.await(line + 1);
            }
            sync_block();
            if (loads) {
                z.fetch(run, line + 2);
                x.fetch(run);
            }
#pragma unroll 1
            for (int k = first_k; k < end_k && line > run.begin; k++)
                store_dx(p, tiles, strip, line - 1, k);
        }
    }
}

/* The bounds allow 128 and 168 registers. */
template <int K, bool smooth>
__global__ void __launch_bounds__(K == 1 ? 512 : 384, 1)
    backward(const __grid_constant__ Problem p, float *tap_parts, float *parts) {
#if FGI_WGMMA
    extern __shared__ uint4 memory[];
    auto &shared = *reinterpret_cast<Shared<K> *>(memory);
    auto *const tiles = reinterpret_cast<WarpTiles<K> *>(&shared + 1);
    const Lines lines = {reinterpret_cast<T *>(tiles + p.warps), Lines::pitch_for(p.out)};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x < 2)
        Barrier{(uint32_t)__cvta_generic_to_shared(shared.barriers + threadIdx.x)}.init(8);
    __syncthreads();
    await_previous_kernel();
    if (warp < p.warps)
        go_back_to_h<K, smooth>(p, shared.ring, lines, tiles[warp], tap_parts, parts);
    else
        help(p, shared, lines, tiles, warp - p.warps);
#endif
}

} // namespace
} // namespace fgi::expansion

using namespace fgi;
using namespace fgi::expansion;

void fgi_cuda_expansion_backward(fgi_device *device, const fgi_expansion_args *given) {
    fgi_expansion_args args = *given;
    fgi_conv_args &expand = args.expand, &depthwise = args.depthwise;
    const int64_t in = expand.window.channels, out = expand.out_channels;
    expand.x = in_aligned_memory(device, expand.x, fgi_pixels_in(&expand.window) * in);
    depthwise.dz = in_aligned_memory(device, depthwise.dz, fgi_pixels_out(&depthwise.window) * out);
    if (!depthwise.z) /* its slope is 0 */
        depthwise.z = (void *)depthwise.dz;
    with_depth(in, [&](auto k) {
        const auto kernel = activation_of(depthwise.norm).is_clamp ? backward<k, false> : backward<k, true>;
        const size_t shared_bytes =
            sizeof(Shared<k>) + ceil_div(out, 16) * sizeof(WarpTiles<k>) + 16 * Lines::pitch_for((int)out) * sizeof(T);
        Problem p;
        const Grid grid = schedule(device, args, kernel, shared_bytes, 1 + k, p);
        const int64_t count = out * (16 * k + 1);
        float *const sums = scratch<float>(device, count);
        Partials<float> partials(device);
        float *const tap_parts = partials.sums(grid.blocks.x, out * 9, depthwise.d_weight);
        launch(device, kernel, grid, p, tap_parts, partials.sums(grid.blocks.x, count, sums));
        partials.finish();
        finish_gradients(device, expand, depthwise.norm, sums);
    });
}
