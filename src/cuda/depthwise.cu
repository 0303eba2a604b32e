/* Depthwise convolutions of any geometry. The usual ones go to depthwise_slide.cuh; for the rest, batch norm's halves
 * make passes of their own. A thread works on one pixel of several images, which share their bounds and weights. */
#include "depthwise.cuh"
#include "depthwise_blocks.cuh"
#include "taps.cuh"

namespace fgi::depthwise {
namespace {

constexpr int images = 4;      /* of a thread */
constexpr int tap_group = 9;   /* the taps whose gradients a thread sums */
constexpr int pack_length = 4; /* where channels and addresses allow packs */

/* Backward, result channel c sums the source channels c * fan_in + j. Forward, it reads channel c / fan_out. */
struct Gather {
    Taps taps;
    Divisor<int64_t> packs, fan_out;
    int64_t fan_in, batch, source_channels, weight_channels;
};

/* weight is [taps, O] */
template <class T, int V>
__global__ void __launch_bounds__(threads)
    gather(const Gather plan, const T *source, const Wide<T> *weight, const Wide<T> *bias, T *result) {
    await_previous_kernel();
    int64_t index = (int64_t)blockIdx.x * threads + threadIdx.x;
    const int64_t channel = plan.packs.split(index) * V, column = plan.taps.w.results.split(index);
    const int64_t row = plan.taps.h.results.split(index), first_image = index * images;
    if (first_image >= plan.batch)
        return;
    const T *from[images];
    Pack<Wide<T>, V> sums[images];
#pragma unroll
    for (int n = 0; n < images; n++) {
        const int64_t image = lesser(first_image + n, plan.batch - 1);
        from[n] = source + image * plan.taps.source_pixels() * plan.source_channels +
                  plan.fan_out.quotient(channel) * plan.fan_in;
#pragma unroll
        for (int v = 0; v < V; v++)
            sums[n][v] = bias ? bias[channel + v] : 0;
    }
    for (int64_t j = 0; j < plan.fan_in; j++)
        plan.taps.for_each(row, column, [&](int64_t tap, int64_t pixel) {
            const auto w = load_pack<V>(weight + tap * plan.weight_channels + channel * plan.fan_in + j);
#pragma unroll
            for (int n = 0; n < images; n++) {
                const auto value = load_wide<V>(from[n] + (pixel * plan.source_channels + j));
#pragma unroll
                for (int v = 0; v < V; v++)
                    sums[n][v] += w[v] * value[v];
            }
        });
#pragma unroll
    for (int n = 0; n < images; n++) {
        const int64_t pixel = (first_image + n) * plan.taps.result_pixels() + row * plan.taps.w.results.value + column;
        if (first_image + n < plan.batch)
            store_wide(result + pixel * plan.packs.value * V + channel, sums[n]);
    }
}

struct Correlation {
    fgi_window window;
    Divisor<int64_t> height, width; /* of z */
    int64_t out_channels, multiplier, tiles;
};

/* d_weight[part, o, tap] = the sum over the part's pixels p of dz[p, o] * x[tap of p, o / multiplier] */
template <class T, int V>
__global__ void __launch_bounds__(threads)
    correlate(const Correlation plan, const T *x, const T *dz, Wide<T> *d_weight) {
    using W = Wide<T>;
    __shared__ W shared[threads * V * tap_group];
    await_previous_kernel();
    const fgi_axis &h = plan.window.h, &w = plan.window.w;
    const int64_t batch = plan.window.batch, channels = plan.window.channels, taps = (int64_t)h.kernel * w.kernel;
    const int64_t first_tap = blockIdx.x / plan.tiles * tap_group,
                  first_channel = blockIdx.x % plan.tiles * blockDim.x * V;
    const int64_t channel = first_channel + threadIdx.x * V;
    const int first_ky = int(first_tap / w.kernel), first_kx = int(first_tap % w.kernel);
    x += channel / plan.multiplier;

    W sums[V][tap_group] = {};
    for (int64_t item = blockIdx.y * blockDim.y + threadIdx.y; channel < plan.out_channels;
         item += gridDim.y * blockDim.y) {
        int64_t index = item;
        const int64_t column = plan.width.split(index), row = plan.height.split(index), first_image = index * images;
        if (first_image >= batch)
            break;
        const int count = (int)lesser(batch - first_image, images);
        Pack<W, V> g[images] = {};
#pragma unroll
        for (int n = 0; n < images; n++)
            if (n < count)
                g[n] = load_wide<V>(dz + (((first_image + n) * h.out + row) * w.out + column) * plan.out_channels +
                                    channel);
        int ky = first_ky, kx = first_kx;
#pragma unroll
        for (int t = 0; t < tap_group; t++) {
            const int64_t y = row * h.stride - h.padding + (int64_t)ky * h.dilation;
            const int64_t at = column * w.stride - w.padding + (int64_t)kx * w.dilation;
            const bool inside = ky < h.kernel && (uint64_t)y < (uint64_t)h.in && (uint64_t)at < (uint64_t)w.in;
            const T *from = x + ((first_image * h.in + y) * w.in + at) * channels;
#pragma unroll
            for (int n = 0; n < images; n++, from += h.in * w.in * channels) {
                const auto value = widen(inside && n < count ? load_pack<V>(from) : Pack<T, V>{});
#pragma unroll
                for (int v = 0; v < V; v++)
                    sums[v][t] += g[n][v] * value[v];
            }
            kx = kx + 1 == w.kernel ? 0 : kx + 1;
            ky += kx == 0;
        }
    }
    add_workers<V * tap_group>(&sums[0][0], shared, [&](int i, W sum) {
        const int64_t o = first_channel + i / tap_group, tap = first_tap + i % tap_group;
        if (o < plan.out_channels && tap < taps)
            d_weight[(blockIdx.y * plan.out_channels + o) * taps + tap] = sum;
    });
}

template <class Function>
void with_channel_packs(const fgi_conv_args &args, bool is_aligned, Function function) {
    const bool packed = is_aligned && args.out_channels == args.window.channels && args.out_channels % pack_length == 0;
    with_type(args.dtype, [&](auto zero) {
        using T = decltype(zero);
        if constexpr (sizeof(T) < 8)
            if (packed)
                return function(Pack<T, pack_length>());
        function(Pack<T, 1>());
    });
}

/* z from x, or backward dx from dz */
void convolve(fgi_device *device, const fgi_conv_args &args, bool backward, const void *source, void *result) {
    const Taps taps(args.window, backward);
    const int64_t channels = args.window.channels, outputs = args.out_channels, multiplier = outputs / channels;
    with_channel_packs(args, aligned(source, result), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        constexpr int V = decltype(pack)::size;
        auto *weight = scratch<Wide<T>>(device, taps.count() * outputs);
        if (!weight)
            return;
        const fgi_walk by_tap = {2, taps.count() * outputs, {taps.count(), outputs}, {{outputs, 1}, {1, taps.count()}}};
        const fgi_copy_args transpose = {by_tap, fgi_wide_type(args.dtype), fgi_wide_type(args.dtype), weight,
                                         args.weight};
        device->backend->copy(device, &transpose);

        const Gather plan = {taps,
                             Divisor<int64_t>((backward ? channels : outputs) / V),
                             Divisor<int64_t>(backward ? 1 : multiplier),
                             backward ? multiplier : 1,
                             args.window.batch,
                             backward ? outputs : channels,
                             outputs};
        const int64_t items = ceil_div(plan.batch, images) * taps.result_pixels() * plan.packs.value;
        launch(device, gather<T, V>, {(unsigned)ceil_div(items, threads), threads}, plan, (const T *)source, weight,
               backward ? nullptr : (const Wide<T> *)args.bias, (T *)result);
    });
}

void weight_gradient(fgi_device *device, const fgi_conv_args &args, const void *x, const void *dz) {
    const fgi_window &window = args.window;
    with_channel_packs(args, aligned(x, dz), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        constexpr int V = decltype(pack)::size;
        const Layout layout(args.out_channels / V, 4);
        const int64_t taps = (int64_t)window.h.kernel * window.w.kernel;
        const auto blocks = unsigned(layout.tiles * ceil_div(taps, tap_group));
        const int64_t items = ceil_div(window.batch, images) * window.h.out * window.w.out;
        const auto parts = (unsigned)lesser(ceil_div(items, layout.workers),
                                            greater(resident_blocks(device, correlate<T, V>, threads) / blocks, 1u));
        const Correlation plan = {window,
                                  Divisor<int64_t>(window.h.out),
                                  Divisor<int64_t>(window.w.out),
                                  args.out_channels,
                                  args.out_channels / window.channels,
                                  layout.tiles};
        Partials<Wide<T>> partials(device);
        launch(device, correlate<T, V>, {{blocks, parts}, layout.block()}, plan, (const T *)x, (const T *)dz,
               partials.sums(parts, args.out_channels * taps, args.d_weight));
        partials.finish();
    });
}

void *scratch_image(fgi_device *device, fg_dtype dtype, int64_t count) {
    void *image = nullptr;
    with_type(dtype, [&](auto zero) { image = scratch<decltype(zero)>(device, count); });
    return image;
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
    convolve(device, *args, false, normed_input(device, *args), args->z);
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
        convolve(device, *args, true, dz, dy);
        reader.dy = dy;
        reader.dx = args->dx;
        fgi_cuda_affine_act_backward(device, &reader);
    } else if (args->dx) {
        convolve(device, *args, true, dz, args->dx);
    }
}
