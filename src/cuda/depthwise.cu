/* Depthwise convolutions of any geometry. The usual ones go to depthwise_slide.cuh; for the rest, batch norm's halves
 * make passes of their own. A thread works on one pixel of several images, which share their bounds and weights. */
#include "depthwise.cuh"
#include "depthwise_blocks.cuh"
#include "taps.cuh"

namespace fgi::depthwise {
namespace {

constexpr int tap_group = 9; /* the taps whose gradients a thread sums */

/* Signed offsets would each be widened before they are added. */
template <class Index>
using Offset = std::make_unsigned_t<Index>;

/* Of a window with O channels, in packs of V */
template <class Index>
struct Plan {
    Window<Index> window;
    Divisor<Index> multiplier;
    Index batch, x_packs;

    Plan(const fgi_conv_args &args, int V)
        : window({args.window.batch, args.out_channels, args.window.h, args.window.w}, V),
          multiplier(args.out_channels / args.window.channels), batch((Index)args.window.batch),
          x_packs(Index(args.window.channels / V)) {}
};

template <int V>
constexpr int images_of_gather = V == 1 ? 8 : 4;

/* z from x, or backward dx from dz. weight is [taps, O]. `packs` are those of the result. */
template <class T, int V, class Index, bool backward>
__global__ void __launch_bounds__(threads, 4)
    gather(const __grid_constant__ Plan<Index> plan, Divisor<Index> packs, const Bits<sizeof(T) * V> *source,
           const Pack<Wide<T>, V> *weight, const Wide<T> *bias, T *result) {
    constexpr int images = images_of_gather<V>;
    const Window<Index> &window = plan.window;
    const Divisor<Index> &height = backward ? window.h.in : window.h.out,
                         &width = backward ? window.w.in : window.w.out;
    await_previous_kernel();
    Index index = (Index)blockIdx.x * threads + (Index)threadIdx.x;
    const Index pack = packs.split(index), column = width.split(index), row = height.split(index);
    const Index first_image = index * images, count = plan.batch - first_image;
    if (count <= 0)
        return;
    const Index pitch = backward ? window.packs.value : plan.x_packs, fan_in = backward ? plan.multiplier.value : 1;
    const Index source_size =
        pitch * (backward ? window.h.out.value * window.w.out.value : window.h.in.value * window.w.in.value);
    Offset<Index> corners[images];
#pragma unroll
    for (int n = 0; n < images; n++)
        corners[n] = lesser(first_image + n, plan.batch - 1) * source_size +
                     (backward ? pack * fan_in : plan.multiplier.quotient(pack));

    Pack<Wide<T>, V> sums[images] = {};
    for (Index j = 0; j < fan_in; j++)
        for_each_tap<backward>(window, {0, row, column, pack}, [&](Index tap, Index pixel) {
            const auto w = weight[tap * window.packs.value + pack * fan_in + j];
            Bits<sizeof(T) * V> loaded[images];
#pragma unroll
            for (int n = 0; n < images; n++)
                loaded[n] = source[corners[n] + Offset<Index>(pixel * pitch + j)];
#pragma unroll
            for (int n = 0; n < images; n++) {
                const auto value = widen(bit_cast<Pack<T, V>>(loaded[n]));
#pragma unroll
                for (int v = 0; v < V; v++)
                    sums[n][v] += w[v] * value[v];
            }
        });
    const Index size = height.value * width.value * packs.value * V;
    result += first_image * size + ((row * width.value + column) * packs.value + pack) * V;
#pragma unroll
    for (int v = 0; v < V && !backward && bias; v++)
#pragma unroll
        for (int n = 0; n < images; n++)
            sums[n][v] += bias[pack * V + v];
#pragma unroll
    for (int n = 0; n < images; n++)
        if (n < count)
            store_wide(result + n * size, sums[n]);
}

template <int V>
constexpr int images_of_correlate = V == 1 ? 4 : 8 / V;

/* d_weight[part, o, tap] = the sum over the part's pixels p of dz[p, o] * x[tap of p, o / multiplier] */
template <class T, int V, class Index>
__global__ void __launch_bounds__(threads, 3)
    correlate(const __grid_constant__ Plan<Index> plan, unsigned tiles, const Bits<sizeof(T) * V> *x,
              const Bits<sizeof(T) * V> *dz, Wide<T> *d_weight) {
    using W = Wide<T>;
    using Word = Bits<sizeof(T) * V>;
    constexpr int images = images_of_correlate<V>;
    __shared__ W shared[threads * V * tap_group];
    const WindowAxis<Index> &h = plan.window.h, &w = plan.window.w;
    const Index packs = plan.window.packs.value, taps = h.kernel.value * w.kernel.value;
    const Index first_tap = blockIdx.x / tiles * tap_group, first_pack = blockIdx.x % tiles * blockDim.x;
    const Index pack = first_pack + threadIdx.x;
    const Index x_size = h.in.value * w.in.value * plan.x_packs, z_size = h.out.value * w.out.value * packs;
    Index down[tap_group], across[tap_group];
    Offset<Index> offsets[tap_group];
#pragma unroll
    for (int t = 0; t < tap_group; t++) {
        Index ky = lesser(first_tap + t, taps - 1);
        across[t] = w.kernel.split(ky) * w.dilation.value;
        down[t] = ky * h.dilation.value;
        offsets[t] = ((Offset<Index>)down[t] * w.in.value + across[t]) * plan.x_packs;
    }

    await_previous_kernel();
    W sums[V][tap_group] = {};
    for (Index item = blockIdx.y * blockDim.y + threadIdx.y; pack < packs; item += gridDim.y * blockDim.y) {
        Index index = item;
        const Index column = w.out.split(index), row = h.out.split(index), first_image = index * images;
        const Index count = plan.batch - first_image, top = h.input(row, 0), left = w.input(column, 0);
        if (count <= 0)
            break;
        const auto corner = ((Offset<Index>)top * w.in.value + left) * plan.x_packs + plan.multiplier.quotient(pack);
        Word g[images], loaded[tap_group][images];
#pragma unroll
        for (int n = 0; n < images; n++) {
            const Index image = lesser(first_image + n, plan.batch - 1);
            g[n] = n < count ? dz[image * z_size + (row * w.out.value + column) * packs + pack] : Word{};
#pragma unroll
            for (int t = 0; t < tap_group; t++) {
                const bool inside = h.inside(top + down[t]) && w.inside(left + across[t]);
                loaded[t][n] = inside ? x[corner + image * x_size + offsets[t]] : Word{};
            }
        }
#pragma unroll
        for (int n = 0; n < images; n++)
#pragma unroll
            for (int t = 0; t < tap_group; t++) {
                const auto gradient = widen(bit_cast<Pack<T, V>>(g[n])),
                           value = widen(bit_cast<Pack<T, V>>(loaded[t][n]));
#pragma unroll
                for (int v = 0; v < V; v++)
                    sums[v][t] += gradient[v] * value[v];
            }
    }
    add_workers<V * tap_group>(&sums[0][0], shared, [&](int i, W sum) {
        const int64_t o = first_pack * V + i / tap_group, tap = first_tap + i % tap_group;
        if (o < packs * V && tap < taps)
            d_weight[((int64_t)blockIdx.y * packs * V + o) * taps + tap] = sum;
    });
}

template <class Function>
void with_plan(const fgi_conv_args &args, bool is_aligned, Function function) {
    const int64_t outputs = args.out_channels, weights = outputs * args.window.h.kernel * args.window.w.kernel;
    const bool packed = is_aligned && outputs == args.window.channels && outputs * fg_dtype_size(args.dtype) % 16 == 0;
    const bool small = is_small(args.window, outputs) && fits_int(4 * weights);
    with_packs_and_index(args.dtype, packed, small,
                         [&](auto pack, auto index) { function(pack, Plan<decltype(index)>(args, pack.size)); });
}

template <bool backward>
void convolve(fgi_device *device, const fgi_conv_args &args, const void *source, void *result) {
    const fgi_axis &h = args.window.h, &w = args.window.w;
    const int64_t outputs = args.out_channels, taps = (int64_t)h.kernel * w.kernel;
    const fg_dtype wide = fgi_wide_type(args.dtype);
    void *const weight = fgi_scratch(device, taps * outputs * fg_dtype_size(wide));
    const fgi_walk by_tap = {2, taps * outputs, {taps, outputs}, {{outputs, 1}, {1, taps}}};
    const fgi_copy_args transpose = {by_tap, wide, wide, weight, args.weight};
    device->backend->copy(device, &transpose);

    with_plan(args, aligned(source, result), [&](auto pack, auto plan) {
        using T = typename decltype(pack)::Element;
        using Index = decltype(plan.batch);
        constexpr int V = decltype(pack)::size;
        const int64_t packs = (backward ? args.window.channels : outputs) / V;
        const int64_t items =
            ceil_div(plan.batch, images_of_gather<V>) * (backward ? h.in * w.in : h.out * w.out) * packs;
        launch(device, gather<T, V, Index, backward>, {(unsigned)ceil_div(items, threads), threads}, plan,
               Divisor<Index>(packs), (const Bits<sizeof pack> *)source, (const Pack<Wide<T>, V> *)weight,
               (const Wide<T> *)args.bias, (T *)result);
    });
}

void weight_gradient(fgi_device *device, const fgi_conv_args &args, const void *x, const void *dz) {
    const fgi_axis &h = args.window.h, &w = args.window.w;
    with_plan(args, aligned(x, dz), [&](auto pack, auto plan) {
        using T = typename decltype(pack)::Element;
        constexpr int V = decltype(pack)::size;
        const auto kernel = correlate<T, V, decltype(plan.batch)>;
        const Layout layout(args.out_channels / V, 32 / sizeof pack);
        const int64_t taps = (int64_t)h.kernel * w.kernel;
        const int64_t items = ceil_div(plan.batch, images_of_correlate<V>) * h.out * w.out;
        const auto blocks = unsigned(layout.tiles * ceil_div(taps, tap_group));
        const auto parts = (unsigned)lesser(ceil_div(items, layout.workers),
                                            greater(resident_blocks(device, kernel, threads) / blocks, 1u));
        Partials<Wide<T>> partials(device);
        launch(device, kernel, {{blocks, parts}, layout.block()}, plan, layout.tiles, (const Bits<sizeof pack> *)x,
               (const Bits<sizeof pack> *)dz, partials.sums(parts, args.out_channels * taps, args.d_weight));
        partials.finish();
    });
}

void *scratch_image(fgi_device *device, fg_dtype dtype, int64_t count) {
    return fgi_scratch(device, count * fg_dtype_size(dtype));
}

fgi_affine_act_args reader_of(const fgi_conv_args &args) {
    const fgi_window &window = args.window;
    return {
        args.dtype, window.batch * window.h.in * window.w.in, window.channels, args.x, nullptr, args.norm, {}, {}, {},
        {}};
}

fgi_moments_args writer_of(const fgi_conv_args &args) {
    const fgi_window &window = args.window;
    return {args.dtype, window.batch * window.h.out * window.w.out, args.out_channels, args.z, args.moments, args.dz,
            {}};
}

const void *normed_input(fgi_device *device, const fgi_conv_args &args) {
    if (!args.norm.mean)
        return args.x;
    fgi_affine_act_args reader = reader_of(args);
    reader.y = scratch_image(device, args.dtype, reader.rows * reader.channels);
    fgi_cuda_affine_act_forward(device, &reader);
    return reader.y;
}

} // namespace
} // namespace fgi::depthwise

using namespace fgi::depthwise;

void fgi_cuda_depthwise_forward(fgi_device *device, const fgi_conv_args *args) {
    if (slide_forward(device, *args))
        return;
    convolve<false>(device, *args, normed_input(device, *args), args->z);
    const fgi_moments_args writer = writer_of(*args);
    if (args->moments.mean)
        fgi_cuda_moments_forward(device, &writer);
}

void fgi_cuda_depthwise_backward(fgi_device *device, const fgi_conv_args *args) {
    if (slide_backward(device, *args))
        return;
    const void *dz = args->dz;
    if (args->moments.d_mean) {
        fgi_moments_args writer = writer_of(*args);
        dz = writer.dx = scratch_image(device, args->dtype, writer.rows * writer.channels);
        fgi_cuda_moments_backward(device, &writer);
    }
    if (args->d_weight)
        weight_gradient(device, *args, normed_input(device, *args), dz);
    if (args->dx && args->norm.mean) {
        fgi_affine_act_args reader = reader_of(*args);
        void *const dy = scratch_image(device, args->dtype, reader.rows * reader.channels);
        convolve<true>(device, *args, dz, dy);
        reader.dy = dy;
        reader.dx = args->dx;
        fgi_cuda_affine_act_backward(device, &reader);
    } else if (args->dx) {
        convolve<true>(device, *args, dz, args->dx);
    }
}
