/* 3x3 convolutions with stride 2 and padding 1 over a few channels, with batch norm's halves and a clamp fused in.
 *
 * Two adjacent pixels of x are taken as one, a pair, of up to 64 channels. Along a line the stride is then 1: pixel u
 * of z reads all of pair u, which is kx = 1 and 2, and the second half of pair u - 1, which is kx = 0. So each ky is a
 * matrix product with the pairs of every second line, and one more with the same pairs shifted by one.
 *
 * A tile is 8 x 8 pixels of z. TMA fills what lies outside an array with zeros, and does not store it. */
#include "strided.h"
#include "transposed.cuh"

namespace fgi::transposed {
namespace {

constexpr int edge = FGI_STRIDED_SIDE, slice = FGI_STRIDED_SLICE, max_outs = FGI_STRIDED_MAX_OUTS;
constexpr int backward_threads = 3 * 128, forward_threads = max_outs / slice * 128;

/* A tile's first pixel of z */
struct Corner {
    int image, y, u;
};

/* [images, height, width, channels], in boxes of one image */
struct TmaPixels {
    CUtensorMap map;

    void describe(fgi_device *device, const void *data, const fgi_window &window, uint64_t height, uint64_t channels,
                  const cuuint32_t (&box)[4], bool swizzled) {
        const uint64_t width = window.w.out, line_bytes = 2 * channels * width;
        describe_array(device, map, data, {channels, width, height, (uint64_t)window.batch},
                       {2 * channels, line_bytes, line_bytes * height}, box, swizzled);
    }
    FGI_DEVICE void fetch(uint32_t to, Corner at, Barrier arrival) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                     "[%1, {0, %2, %3, %4}], [%5];" ::"r"(to),
                     "l"(&map), "r"(at.u), "r"(at.y), "r"(at.image), "r"(arrival.address)
                     : "memory");
    }
    FGI_DEVICE void store(uint32_t from, Corner at) const {
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {0, %1, %2, %3}], [%4];" ::"l"(&map),
                     "r"(at.u), "r"(at.y), "r"(at.image), "r"(from)
                     : "memory");
    }
};

struct Problem {
    TmaPixels x, z, dz, dx;
    int in, out, height, width; /* the last two are those of z */
    int tiles, stages;
    Divisor<int> tiles_across, tiles_down;
    fgi_strided_layout layout;
    const float *weight, *bias;
    fgi_norm norm;
    Clamp clamp;
    fgi_moments moments;
    float inverse_rows;
    void *z_data;
    MomentSums<float> *moment_sums;
    NormSums<float> *norm_sums; /* [blocks, 4, in]: a part for each of the four pixels of x that one of z stands for */
    float *d_weight;

    FGI_DEVICE Corner corner(int tile) const {
        const int u = tiles_across.split(tile) * edge, y = tiles_down.split(tile) * edge;
        return {tile, y, u};
    }
    /* Where the weight of a pair's channel lies in [out, 3, 3, in], or -1 if it has none */
    FGI_DEVICE int weight_at(int output, int ky, bool shifted, int channel) const {
        const int in_line = shifted ? channel - in : channel + in;
        return output < out && channel < 2 * in && in_line >= 0 ? (output * 3 + ky) * 3 * in + in_line : -1;
    }
};

/* A block takes every gridDim.x-th tile, so that the halos which tiles share are still in the cache. */
struct Ring {
    const Problem &p;
    char *const shared;
    const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
    int tile = blockIdx.x, stage = 0, lap = 0;

    FGI_DEVICE bool moves_tiles() const { return threadIdx.x == blockDim.x - 32; }
    FGI_DEVICE uint32_t address(int i) const { return base + p.layout.stages_at + i * p.layout.stage_bytes; }
    FGI_DEVICE float *table() const { return (float *)(shared + (address(p.stages) - base)); }
    FGI_DEVICE Barrier arrival(int i) const { return Barrier{address(p.stages) + 2 * max_outs * 4}[i]; }
    FGI_DEVICE uint32_t await() const { return arrival(stage).await(lap), address(stage); }
    FGI_DEVICE void advance() {
        tile += gridDim.x;
        lap += stage + 1 == p.stages;
        stage = stage + 1 == p.stages ? 0 : stage + 1;
    }
    /* One thread calls fetch(address, corner, barrier). */
    template <class Fetch>
    FGI_DEVICE void fill(int to_stage, int turns_ahead, Fetch fetch) const {
        const int its_tile = tile + turns_ahead * gridDim.x;
        if (moves_tiles() && its_tile < p.tiles)
            fetch(address(to_stage), p.corner(its_tile), arrival(to_stage));
        __syncwarp();
    }
    template <class Fetch>
    FGI_DEVICE void start(Fetch fetch) const {
        if (moves_tiles())
            for (int i = 0; i < p.stages; i++)
                arrival(i).init(1);
        await_previous_kernel();
#pragma unroll 1
        for (int i = 0; i < p.stages; i++)
            fill(i, i, fetch);
    }
};

/* Rounds `count` packs of weights into shared memory. locate(i) gives a pack's weight_at, and its address. */
template <class T, int count, class Locate>
FGI_DEVICE void load_packs(const float *weight, Locate locate) {
    Floats loaded[count] = {};
#pragma unroll
    for (int i = 0; i < count; i++)
        if (const int from = locate(i).x; from >= 0)
            loaded[i] = load_pack<8>(weight + from);
#pragma unroll
    for (int i = 0; i < count; i++)
        store_shared(locate(i).y, narrow<T>(loaded[i]));
}

/* ---- Forward ----
 *
 * A stage holds 17 lines of 9 pairs, which become norm(x) in place. A warpgroup has one slice of the outputs. */

constexpr int line_pairs = edge + 1, stage_pairs = (2 * edge + 1) * line_pairs;
using SliceWeights = Tile<slice, 9 * FGI_STRIDED_MAX_INS>;

/* The columns of SliceWeights are 64 for each ky, and then 32 for each ky shifted: a pair's channels from this one on.
 */
FGI_DEVICE int first_shifted(const Problem &p) {
    return p.in / 16 * 16;
}

/* The padding is left at zero. */
template <class T>
FGI_DEVICE void apply_norm(const Problem &p, uint32_t x, Corner at, const ScaleShift &norm) {
    constexpr int batch = 5;
    const int column = threadIdx.x % 8 * 8, step = blockDim.x / 8;
#pragma unroll 1
    for (int first = column < 2 * p.in ? threadIdx.x / 8 : stage_pairs; first < stage_pairs; first += batch * step) {
        const auto place = [&](int pair) { return x + swizzle(pair * 128 + column * 2); };
        Pack<T, 8> packs[batch];
#pragma unroll
        for (int i = 0; i < batch; i++)
            packs[i] = load_shared<Pack<T, 8>>(place(first + i * step < stage_pairs ? first + i * step : first));
#pragma unroll
        for (int i = 0; i < batch; i++) {
            const unsigned pair = first + i * step, y = 2 * at.y - 1 + pair / line_pairs;
            if (pair < stage_pairs && y < 2 * p.height && at.u - 1 + pair % line_pairs < p.width)
                store_shared(place(pair), norm.activate(packs[i], p.clamp));
        }
    }
}

template <class T>
FGI_DEVICE void forward(const Problem &p, char *shared) {
    using Group = Warpgroup<T, true>;
    using Part = Accumulator<slice>;
    Ring ring = {p, shared};
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    const auto fetch = [&](uint32_t stage, Corner at, Barrier arrival) {
        arrival.expect_bytes(p.layout.x_bytes);
        p.x.fetch(stage, {at.image, 2 * at.y - 1, at.u - 1}, arrival);
    };

    /* Set up. The weights' rows are so ordered that a thread's columns of z are 8 adjacent channels. */
    ring.start(fetch);
    const SliceWeights weight = {ring.base + group * SliceWeights::bytes};
    load_packs<T, 9>(p.weight, [&](int i) {
        const int row = threadIdx.x % 128 / 4, output = group * slice + row / 2 % 4 * 8 + row / 8 * 2 + row % 2;
        const int column = lane % 4 * 8;
        return int2{i < 6 ? p.weight_at(output, i / 2, false, i % 2 * 32 + column)
                          : p.weight_at(output, i - 6, true, first_shifted(p) + column),
                    (int)weight.at(weight.offset(row, i * 32 + column))};
    });
    const ScaleShift norm = ScaleShift::of(p.norm, threadIdx.x % 8 * 8 % p.in);
    const int channel = group * slice + lane % 4 * 8;
    if (threadIdx.x < max_outs)
        ring.table()[threadIdx.x] = p.bias && threadIdx.x < p.out ? p.bias[threadIdx.x] : 0;
    Group::sync_tiles();

    fused::ThreadMoments moments = {};
    int count = 0; /* of the warp's pixels */
    for (; ring.tile < p.tiles; ring.advance()) {
        /* 1. Await x, and apply the norm. */
        const Corner at = p.corner(ring.tile);
        const uint32_t x = ring.await();
        if (p.norm.mean) {
            apply_norm<T>(p, x, at, norm);
            Group::sync_tiles();
        }

        /* 2. Multiply. Each 8 rows of an operand are 8 pairs of a line, two lines below the 8 before. */
        constexpr int line_bytes = line_pairs * 128;
        const Floats bias = load_pack<8>(ring.table() + channel);
        Part z[1];
#pragma unroll
        for (int i = 0; i < slice / 2; i++)
            z[0].values[i] = bias[i / 4 * 2 + i % 2];
        fence_registers(z);
#pragma unroll
        for (int ky = 0; ky < 3; ky++) {
            const auto pairs = [&](int offset) {
                return Operand{x + ky * line_bytes + offset, 128, 2 * line_bytes, 16};
            };
            Group::template multiply<64>(z[0], pairs(128), weight.corner(0, ky * 64));
            Group::template multiply<32>(z[0], pairs(first_shifted(p) * 2), weight.corner(0, 3 * 64 + ky * 32));
        }
        Group::await();
        fence_registers(z);
        __syncthreads();
        ring.fill(ring.stage, p.stages, fetch);

        /* 3. Store the warp's two lines, and measure them as they are stored. Its first pixel is the shift of its sums.
         */
#pragma unroll
        for (int down = 0; down < 2; down++) {
            const int y = at.y + 2 * warp + down, u = at.u + lane / 4;
            if (y >= p.height)
                break;
            Floats values;
#pragma unroll
            for (int k = 0; k < 8; k++)
                values[k] = z[0].pair(k / 2 * 2 + down)[k % 2];
            const Pack<T, 8> rounded = narrow<T>(values);
            if (count == 0)
#pragma unroll
                for (int k = 0; k < 8; k++)
                    moments.shift[k] = __shfl_sync(~0u, float(rounded[k]), lane % 4);
            count += min(p.width - at.u, edge);
            const int64_t pixel = ((int64_t)at.image * p.height + y) * p.width + u;
            fused::store_if(u < p.width && channel < p.out, (T *)p.z_data + pixel * p.out + channel, rounded);
            moments.add(rounded, u < p.width);
        }
    }

    /* The block's part of the moments. The weights are no longer needed, so their memory serves. */
    if (!p.moment_sums)
        return;
    auto *const of_warps = (MomentSums<float>(*)[max_outs])shared;
#pragma unroll
    for (int k = 0; k < 8; k++) {
        MomentSums<float> own = {(float)count, moments.shift[k], moments.sum[k], moments.squares[k]};
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) {
            own.sum += __shfl_xor_sync(~0u, own.sum, distance);
            own.squares += __shfl_xor_sync(~0u, own.squares, distance);
        }
        if (lane < 4)
            of_warps[warp][channel + k] = own;
    }
    __syncthreads();
    if (threadIdx.x >= p.out)
        return;
    MomentSums<float> total = of_warps[0][threadIdx.x];
    for (int i = 1; i < 4; i++)
        total.merge(of_warps[i][threadIdx.x]);
    p.moment_sums[(int64_t)blockIdx.x * p.out + threadIdx.x] = total;
}

/* ---- Backward ----
 *
 * As in transposed_backward.cu, a pair's channels lie along M. A stage holds the tile's 16 lines of 8 pairs of x, and
 * the 9 x 9 pixels of dz and z that they reach. A row of the tile of the total gradient g has a pixel and its
 * right-hand neighbour side by side, so it is one panel wide for each slice. Each warpgroup has one ky:
 *
 *     warpgroup   ky   lines of x   line of g   dx
 *         0        1     2 y           y        of the even lines
 *         1        2     2 y + 1       y        of the odd lines, for which it also multiplies with the next one's
 * weights 2        0     2 y + 1       y + 1    none */

template <class T, int panels, class G>
FGI_DEVICE void fill_total_gradient(const Ring &ring, G g, uint32_t dz, Corner at) {
    constexpr int outs = panels * slice, across = outs / 8, pixels = (edge + 1) * (edge + 1);
    const Problem &p = ring.p;
    const int column = threadIdx.x % across * 8;
    const ScaleShift term = ScaleShift::of(ring.table(), max_outs, column);
#pragma unroll 1
    for (int pixel = threadIdx.x / across; pixel < pixels; pixel += backward_threads / across) {
        const int down = pixel / (edge + 1), right = pixel % (edge + 1), y = at.y + down, u = at.u + right;
        const uint32_t from = dz + (pixel * outs + column) * 2;
        auto pack = load_shared<Pack<T, 8>>(from);
        if (p.moments.d_mean && y < p.height && u < p.width)
            pack = term.total_gradient(pack, load_shared<Pack<T, 8>>(from + p.layout.z_after_dz),
                                       (at.image * p.height + y) * p.width + u);
        if (right < edge)
            store_shared(g.at(g.offset(down * edge + right, column)), pack);
        if (right > 0)
            store_shared(g.at(g.offset(down * edge + right - 1, outs + column)), pack);
    }
}

template <class T, int panels>
FGI_DEVICE void backward(const Problem &p, char *shared) {
    using Group = Warpgroup<T, true>;
    constexpr int outs = panels * slice, line_bytes = edge * 128, g_panel_bytes = (edge + 1) * line_bytes;
    Ring ring = {p, shared};
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), ky = (group + 1) % 3;
    const auto fetch = [&](uint32_t stage, Corner at, Barrier arrival) {
        arrival.expect_bytes(p.layout.x_bytes + (p.moments.d_mean ? 2 : 1) * p.layout.dz_bytes);
        p.dz.fetch(stage + p.layout.x_bytes, at, arrival);
        if (p.moments.d_mean)
            p.z.fetch(stage + p.layout.x_bytes + p.layout.z_after_dz, at, arrival);
        p.x.fetch(stage, {at.image, 2 * at.y, at.u}, arrival);
    };

    /* Set up. A warpgroup's weights have a row for each column of g. */
    ring.start(fetch);
    const uint32_t weight = ring.base + group * panels * Box::bytes;
    load_packs<T, 2 * outs / 16>(p.weight, [&](int i) {
        const int row = i * 16 + threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
        return int2{p.weight_at(row % outs, ky, row >= outs, column), int(weight + swizzle(row * 128 + column * 2))};
    });
    if (threadIdx.x < outs) {
        const auto total = threadIdx.x < p.out ? TotalGradient<float>::of(p.moments, threadIdx.x, p.inverse_rows)
                                               : TotalGradient<float>{};
        ring.table()[threadIdx.x] = total.slope;
        ring.table()[max_outs + threadIdx.x] = total.shift();
    }
    float scale[2], shift[2], h[2] = {}, hx[2] = {};
#pragma unroll
    for (int c = 0; c < 2; c++) {
        const auto affine = Affine<float>::of(p.norm, Sums::row(c) % p.in);
        scale[c] = affine.scale, shift[c] = affine.shift();
    }
    __syncthreads();

    const Tile<(edge + 1) * edge, 2 *outs> g = {ring.base + p.layout.g_at};
    const uint32_t dx = ring.base + p.layout.dx_at;
    /* A fragment is two lines of the warpgroup's, between which lies one of the others. */
    const uint32_t own_fragment =
        in_register(Block::own_fragment() + (threadIdx.x % 32 / 16 + (group > 0)) * line_bytes);
    Sums d_weight[panels] = {};
    fence_registers(d_weight);
    for (; ring.tile < p.tiles; ring.advance()) {
        /* 1. Empty the stage into g and the registers, and refill it. The last dx must leave its tile meanwhile. */
        const uint32_t stage = ring.await();
        fill_total_gradient<T, panels>(ring, g, stage + p.layout.x_bytes, p.corner(ring.tile));
        uint4 fragments[side / 16]; /* of x, and then of norm(x) */
#pragma unroll
        for (int j = 0; j < side / 16; j++)
            fragments[j] = load_matrices<MN_MAJOR>(stage + own_fragment + j * 4 * line_bytes);
        if (ring.moves_tiles())
            commit_stores();
        Group::sync_tiles();
        ring.fill(ring.stage, p.stages, fetch);

        /* 2. Multiply for the gradient of norm(x). Outside x this is zero, as is all of g that d_weight meets there. */
        Sums da[1] = {};
        fence_registers(da);
#pragma unroll 1
        for (int down = 0; down < (group + 1) % 3; down++)
#pragma unroll
            for (int i = 0; i < panels; i++)
                Group::template multiply<MN_MAJOR, K_MAJOR, side>(da[0], weight + (down * panels + i) * Box::bytes,
                                                                  g.corner(down * edge, i * side));
        Group::await();
        fence_registers(da);

        /* 3. One visit to each value of x gives both its dx and its norm(x). */
#pragma unroll
        for (int j = 0; j < side / 16; j++) {
            const Floats x = widen(bit_cast<Pack<T, 8>>(fragments[j]));
            Floats u, result;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                u[i] = fmaf(x[i], scale[i / 2 % 2], shift[i / 2 % 2]);
                result[i] = p.clamp(u[i]);
            }
            fragments[j] = bit_cast<uint4>(narrow<T>(result));
            if (group == 2)
                continue;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int c = i / 2 % 2;
                const float gradient = p.clamp.gradient(u[i], da[0].values[8 * j + i]);
                h[c] += gradient;
                hx[c] = fmaf(gradient, x[i], hx[c]);
                result[i] = gradient * scale[c];
            }
            store_transposed(dx + own_fragment + j * 4 * line_bytes, bit_cast<uint4>(narrow<T>(result)));
        }

        /* 4. Multiply for d_weight, and store dx. */
#pragma unroll
        for (int j = 0; j < side / 16; j++)
            Group::template multiply<MN_MAJOR>(d_weight, fragments[j], g.corner(group / 2 * edge + j * 16, 0),
                                               g_panel_bytes);
        Group::await();
        fence_registers(d_weight);
        Group::sync_tiles();
        if (ring.moves_tiles()) {
            const Corner at = p.corner(ring.tile);
            p.dx.store(dx, {at.image, 2 * at.y, at.u});
            commit_stores();
        }
        __syncwarp();
    }

    /* The block's parts of d_weight and of the norm's sums */
    float *const part = p.d_weight + (int64_t)blockIdx.x * p.out * 9 * p.in;
#pragma unroll
    for (int c = 0; c < 2; c++) {
        const int channel = Sums::row(c);
#pragma unroll
        for (int k = 0; k < 2 * outs; k++)
            if (const int to = p.weight_at(k % outs + Sums::column(0), ky, k >= outs, channel); k % 8 < 2 && to >= 0)
                part[to] = d_weight[k / side].pair(k % side / 8 * 2 + c)[k % 2];
        const float h_sum = sum_across(h[c], 4), hx_sum = sum_across(hx[c], 4);
        if (p.norm_sums && group < 2 && threadIdx.x % 4 == 0 && channel < 2 * p.in)
            p.norm_sums[((int64_t)blockIdx.x * 2 + group) * 2 * p.in + channel] =
                fused::ThreadNormSums::centred(h_sum, hx_sum, ((const float *)p.norm.mean)[channel % p.in]);
    }
    if (ring.moves_tiles())
        await_stores();
}

template <class T>
__global__ void __launch_bounds__(forward_threads, 1) strided_forward_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    forward<T>(p, shared);
#endif
}

template <class T, int panels>
__global__ void __launch_bounds__(backward_threads, 1) strided_backward_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    backward<T, panels>(p, shared);
#endif
}

template <class T>
auto backward_kernel_for(int slices) {
    static_assert(max_outs == 3 * slice);
    return slices == 1   ? strided_backward_kernel<T, 1>
           : slices == 2 ? strided_backward_kernel<T, 2>
                         : strided_backward_kernel<T, 3>;
}

/* What both directions need, and one wave of blocks with equal numbers of tiles */
template <class Kernel>
Grid prepare(fgi_device *device, const fgi_conv_args &args, const fgi_conv_kernel &planned, Kernel kernel, int threads,
             Problem &p) {
    p.in = (int)args.window.channels;
    p.out = (int)args.out_channels;
    p.height = (int)args.window.h.out;
    p.width = (int)args.window.w.out;
    p.tiles_across = Divisor<int>(ceil_div(p.width, edge));
    p.tiles_down = Divisor<int>(ceil_div(p.height, edge));
    p.tiles = (int)args.window.batch * p.tiles_down.value * p.tiles_across.value;
    p.layout = fgi_strided_layout_of(args.dz != nullptr, planned.width / slice);
    p.weight = (const float *)args.weight;
    p.norm = args.norm;
    p.clamp = activation_of(args.norm).clamp;
    const Wave wave = wave_of(device, kernel, threads, planned, FGI_STRIDED_MIN_STAGES, FGI_STRIDED_MAX_STAGES);
    p.stages = wave.stages;
    return {dim3(ceil_div(p.tiles, ceil_div(p.tiles, wave.blocks))), dim3(threads), wave.shared_bytes};
}

} // namespace
} // namespace fgi::transposed

using namespace fgi;
using namespace fgi::transposed;

void fgi_strided_forward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *planned) {
    const auto kernel = args->dtype == FG_F16 ? strided_forward_kernel<f16> : strided_forward_kernel<bf16>;
    Problem p = {};
    const Grid grid = prepare(device, *args, *planned, kernel, planned->width / slice * 128, p);
    p.x.describe(device, args->x, args->window, 2 * p.height, 2 * p.in, {64, line_pairs, 2 * edge + 1, 1}, true);
    p.z_data = args->z;
    p.bias = (const float *)args->bias;
    Partials<float> partials(device);
    p.moment_sums = partials.moments(grid.blocks.x, p.out, fgi_pixels_out(&args->window), args->moments);
    launch(device, kernel, grid, p);
    partials.finish();
}

void fgi_strided_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *planned) {
    const auto kernel =
        (args->dtype == FG_F16 ? backward_kernel_for<f16> : backward_kernel_for<bf16>)(planned->width / slice);
    Problem p = {};
    const Grid grid = prepare(device, *args, *planned, kernel, backward_threads, p);
    const cuuint32_t x_box[] = {64, edge, 2 * edge, 1}, z_box[] = {(cuuint32_t)planned->width, edge + 1, edge + 1, 1};
    p.x.describe(device, args->x, args->window, 2 * p.height, 2 * p.in, x_box, true);
    p.dx.describe(device, args->dx, args->window, 2 * p.height, 2 * p.in, x_box, true);
    p.dz.describe(device, args->dz, args->window, p.height, p.out, z_box, false);
    if (args->moments.d_mean)
        p.z.describe(device, args->z, args->window, p.height, p.out, z_box, false);
    p.moments = args->moments;
    p.inverse_rows = 1 / (float)fgi_pixels_out(&args->window);
    Partials<float> partials(device);
    p.norm_sums = partials.norm_gradients(4 * grid.blocks.x, p.in, args->norm);
    p.d_weight = partials.sums(grid.blocks.x, (int64_t)p.out * 9 * p.in, args->d_weight);
    launch(device, kernel, grid, p);
    partials.finish();
}
