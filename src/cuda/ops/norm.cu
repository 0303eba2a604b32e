/* The reader's half of batch norm as passes of its own, with a residual, a gate or a mean.
 *
 * A block keeps to one image, so to its threads the gate is one more constant of each channel. In backward they sum k,
 * which is h without the gate, and the gate multiplies the block's totals.
 *
 * The stash is a mask, which backward reads in the place of y: a byte for each pack, with a bit set for each value at
 * which a clamp has slope 1. */
#include "cuda/common/columns.cuh"
#include "cuda/common/dither.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/partials.cuh"
#include "cuda/common/prefetch.cuh"

namespace fgi {
namespace {

/* The versions of a kernel. All from TWO_NORMS on take any activation f. */
enum Form {
    CLAMP,     /* f(u * gate + residual), either of which may be missing; in forward, also NCReLU's halves */
    SMOOTH,    /* the same with a smooth f */
    MASKED,    /* in backward, a clamp whose slopes are in the mask, or the identity */
    SPLIT,     /* in backward, NCReLU's halves */
    TWO_NORMS, /* f(u * gate + residual_norm(residual)) */
    GATED,     /* f(u) * gate */
    MEAN,      /* the mean of f(u). Its backward is that of GATED, with dy / pixels as the gate and a gradient of 1. */
};

constexpr int backward_unroll = 2, mean_unroll = 8;

template <Form form, class T, class Body>
FGI_DEVICE void with_function(const Activation &activation, Body body) {
    if constexpr (form >= TWO_NORMS)
        activation.with_any_function<T, true>(body);
    else
        activation.with_function<T, form == SMOOTH>(body);
}

template <class T, int N>
struct Inputs {
    Pack<T, N> x, gradient;
    Pack<T, N> other; /* the residual, y, the old dx, or the second half of a split gradient */
    uint8_t mask;
};

template <class T, int N>
FGI_DEVICE uint8_t mask_of(const Pack<T, N> &y, const Clamp &clamp) {
    const auto values = widen(y);
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        bits |= clamp.gradient(values[i], Wide<T>(1)) != 0 ? 1 << i : 0;
    return (uint8_t)bits;
}

template <Form form, class T, int N>
FGI_DEVICE Wide<T> gate_of(const Columns<N> &columns, const fgi_affine_act_args &args, int64_t channel) {
    using W = Wide<T>;
    const T *const values = (const T *)args.gate.values;
    const W gate = values ? W(values[columns.image() * columns.channels + channel]) : 1;
    return form == MEAN ? gate / W(columns.rows) : gate;
}

/* One channel's constants */
template <Form form, class T>
struct Channel {
    using W = Wide<T>;
    Affine<W> affine; /* with the gate if that comes before f, and with the bias of the residual's norm */
    W gate, dx_scale, residual_mean, residual_scale;

    /* What f is applied to */
    FGI_DEVICE W argument(W x, W residual) const {
        if (form == TWO_NORMS)
            return fma(residual - residual_mean, residual_scale, affine(x));
        return form >= GATED ? affine(x) : affine(x) + residual;
    }
};

template <Form form, class T, int N>
FGI_DEVICE void share_channels(const Columns<N> &columns, const fgi_affine_act_args &args, Channel<form, T> (&own)[N]) {
    using W = Wide<T>;
    columns.share(own, [&](int64_t channel) {
        const W gate = gate_of<form, T>(columns, args, channel);
        const auto residual = form == TWO_NORMS ? Affine<W>::of(args.residual_norm, channel) : Affine<W>{};
        Affine<W> affine = Affine<W>::of(args.norm, channel);
        const W dx_scale = affine.scale * gate;
        if (form < GATED)
            affine = {affine.mean, dx_scale, affine.bias * gate + residual.bias};
        return Channel<form, T>{affine, gate, dx_scale, residual.mean, residual.scale};
    });
}

template <class W, int N>
FGI_DEVICE void prefetch_norm(const Columns<N> &columns, const fgi_norm &norm) {
    if (columns.part() > 0 || threadIdx.y > 0)
        return;
    prefetch<W>(norm.mean, columns.channel());
    prefetch<W>(norm.variance, columns.channel());
    prefetch<W>(norm.weight, columns.channel());
    prefetch<W>(norm.bias, columns.channel());
}

/* Where the sums over each image go: to [images, channels], through a second launch if an image has several parts */
template <class T>
struct ImageSums {
    using W = Wide<T>;
    T *to;
    W *parts, divisor;

    template <int N>
    ImageSums(Partials<W> &partials, const Columns<N> &columns, fg_dtype dtype, void *to, double divisor)
        : to((T *)to), parts(nullptr), divisor(W(divisor)) {
        if (columns.parts > 1)
            parts = partials.sums(columns.parts, columns.images * columns.channels, to, dtype, divisor);
    }
    template <int N>
    FGI_DEVICE void put(const Columns<N> &columns, int64_t channel, W total) const {
        const int64_t at = columns.image() * columns.channels + channel;
        if (parts)
            parts[columns.part_of_image() * columns.images * columns.channels + at] = total;
        else
            to[at] = T(total / divisor);
    }
};

/* y [rows, channels], or NCReLU's halves [rows, 2, channels] */
template <class T, int N, Form form>
__global__ void __launch_bounds__(column_threads, form == CLAMP ? 3 : 2)
    affine_act_kernel(Columns<N> columns, fgi_affine_act_args args, Activation activation) {
    using W = Wide<T>;
    Channel<form, T> own[N];
    prefetch_norm<W>(columns, args.norm);
    columns.each_row(
        false, [&] { share_channels(columns, args, own); },
        [&](int64_t at) {
            Inputs<T, N> in = {load_pack<N>((const T *)args.x + at), {}, {}, 0xff};
            if (form != GATED && args.residual)
                in.other = load_pack<N>((const T *)args.residual + at);
            return in;
        },
        [&](int64_t at, const Inputs<T, N> &in) {
            const auto residual = widen(in.other);
            auto y = widen(in.x);
#pragma unroll
            for (int i = 0; i < N; i++)
                y[i] = own[i].argument(y[i], residual[i]);
            with_function<form, T>(activation, [&](auto f) {
#pragma unroll
                for (int i = 0; i < N; i++)
                    y[i] = form == GATED ? f(y[i]) * own[i].gate : f(y[i]);
            });
            if (form == CLAMP && N > 1 && args.stash)
                ((uint8_t *)args.stash)[(uint64_t)at / N] = mask_of(narrow<T>(y), activation.clamp);
            if (!args.split)
                return store_wide((T *)args.y + at, y);
            Pack<W, N> negative;
#pragma unroll
            for (int i = 0; i < N; i++) {
                negative[i] = y[i] >= 0 ? 0 : y[i];
                y[i] = y[i] < 0 ? 0 : y[i];
            }
            T *const halves = (T *)args.y + 2 * at - columns.channel();
            store_wide(halves, y);
            store_wide(halves + columns.channels, negative);
        });
}

template <class T, int N>
__global__ void __launch_bounds__(column_threads, 2)
    mean_kernel(Columns<N> columns, const T *x, fgi_norm norm, Activation activation, ImageSums<T> means) {
    using W = Wide<T>;
    Affine<W> affine[N];
    Pack<W, N> sums[1] = {};
    prefetch_norm<W>(columns, norm);
    columns.template each_row<mean_unroll>(
        true, [&] { columns.share(affine, [&](int64_t channel) { return Affine<W>::of(norm, channel); }); },
        [&](int64_t at) { return load_pack<N>(x + at); },
        [&](int64_t, const Pack<T, N> &pack) {
            auto u = widen(pack);
#pragma unroll
            for (int i = 0; i < N; i++)
                u[i] = affine[i](u[i]);
            with_function<MEAN, T>(activation, [&](auto f) {
#pragma unroll
                for (int i = 0; i < N; i++)
                    sums[0][i] += f(u[i]);
            });
        },
        x);
    columns.sum_over_block(sums, [&](int64_t channel, const W(&totals)[1]) { means.put(columns, channel, totals[0]); });
}

/* Each may be NULL. */
template <class T>
struct Sums {
    NormSums<Wide<T>> *norm, *residual_norm; /* [all parts, channels] */
    ImageSums<T> d_gate;
};

/* dx and d_residual [rows, channels], and the sums for the other gradients. Without a residual, it takes norm.adds. */
template <class T, int N, Form form>
__global__ void __launch_bounds__(column_threads, 2)
    affine_act_backward_kernel(Columns<N> columns, fgi_affine_act_args args, Activation activation, Sums<T> results) {
    using W = Wide<T>;
    enum { K, K_X, THIRD }; /* sum(k) and sum(k * (x - mean)); then the same of the residual, or the gate's gradient */
    constexpr int sum_count = form == TWO_NORMS || form == GATED ? 3 : 2;
    Channel<form, T> own[N];
    prefetch_norm<W>(columns, args.norm);
    Pack<W, N> sums[sum_count] = {};
    /* After a residual, a clamp's slope is told from y, unless the residual must be read anyway. */
    const bool adds = form != MASKED && form != SPLIT && form != TWO_NORMS && args.norm.adds;
    const T *const others = (const T *)(adds ? args.dx : form == CLAMP ? args.y : args.residual);
    columns.template each_row<form == MEAN || form == MASKED ? column_unroll : backward_unroll>(
        true, [&] { share_channels(columns, args, own); },
        [&](int64_t at) {
            const T *const dy = (const T *)args.dy + (form == SPLIT ? 2 * at - columns.channel() : at);
            Inputs<T, N> in = {load_pack<N>((const T *)args.x + at), {}, {}, 0xff};
            if (form != MEAN)
                in.gradient = load_pack<N>(dy);
            if (form == MASKED && args.stash)
                in.mask = ((const uint8_t *)args.stash)[(uint64_t)at / N];
            if (form == SPLIT || (form != MASKED && others))
                in.other = load_pack<N>(form == SPLIT ? dy + columns.channels : others + at);
            return in;
        },
        [&](int64_t at, const Inputs<T, N> &in) {
            const auto x = widen(in.x), other = widen(in.other);
            Pack<W, N> k = widen(in.gradient), u, dx;
#pragma unroll
            for (int i = 0; i < N; i++)
                u[i] = (form == SMOOTH && !adds) || form == TWO_NORMS ? own[i].argument(x[i], other[i])
                       : form == CLAMP && args.y                      ? other[i]
                                                                      : own[i].affine(x[i]);
            with_function<form, T>(activation, [&](auto f) {
#pragma unroll
                for (int i = 0; i < N; i++) {
                    if constexpr (form == GATED)
                        sums[THIRD][i] += k[i] * f(u[i]);
                    if (form == MASKED)
                        k[i] = in.mask >> i & 1 ? k[i] : 0;
                    else if (form == SPLIT)
                        k[i] = (u[i] < 0 ? 0 : k[i]) + (u[i] >= 0 ? 0 : other[i]);
                    else
                        k[i] = f.gradient(u[i], form == MEAN ? W(1) : k[i]);
                }
            });
#pragma unroll
            for (int i = 0; i < N; i++) {
                dx[i] = k[i] * (form >= GATED ? own[i].dx_scale : own[i].affine.scale);
                sums[K][i] += k[i];
                sums[K_X][i] += k[i] * (x[i] - own[i].affine.mean);
                if constexpr (form == TWO_NORMS) {
                    sums[THIRD][i] += k[i] * (other[i] - own[i].residual_mean);
                    k[i] *= args.norm.factor ? 1 : own[i].residual_scale;
                }
            }
            if (adds)
#pragma unroll
                for (int i = 0; i < N; i++)
                    dx[i] += other[i];
            /* A pixel's share of a mean's gradient is often under half an ulp of what it is added to. */
            if (args.dx)
                store_pack((T *)args.dx + at,
                           form == MEAN && adds ? narrow_dithered<T>(dx, scramble(at)) : narrow<T>(dx));
            if (form < GATED && args.d_residual)
                store_wide((T *)args.d_residual + at, k);
        },
        form == MEAN ? (const T *)args.x : nullptr, form == MEAN ? others : nullptr);
    if (!results.norm && !results.residual_norm && !results.d_gate.to)
        return;
    columns.sum_over_block(sums, [&](int64_t channel, const W(&totals)[sum_count]) {
        const int64_t at = columns.part() * columns.channels + channel;
        const W gate = gate_of<form, T>(columns, args, channel), third = totals[sum_count - 1];
        if (results.norm)
            results.norm[at] = {gate * totals[K], gate * totals[K_X]};
        if (form == TWO_NORMS && results.residual_norm)
            results.residual_norm[at] = {totals[K], third};
        if (form == MEAN || !results.d_gate.to)
            return;
        const auto affine = Affine<W>::of(args.norm, channel);
        results.d_gate.put(columns, channel,
                           form == GATED ? third : affine.scale * totals[K_X] + affine.bias * totals[K]);
    });
}

Form form_of(const fgi_affine_act_args &args) {
    if (args.residual_norm.mean)
        return TWO_NORMS;
    if (args.gate.values && !args.has_residual)
        return GATED;
    return fgi_class_of(args.norm.activation.kind).is_clamp ? CLAMP : SMOOTH;
}

/* One image has one wave of blocks. Several seldom share out a wave evenly, so large ones get two. */
template <int N, class Kernel>
Columns<N> columns_of(fgi_device *device, Kernel kernel, int64_t images, int64_t pixels, int64_t channels) {
    enum { LEAST_BLOCK_PACKS = 16 * column_threads };
    const int64_t wave = resident_blocks(device, kernel, column_threads);
    const int64_t blocks =
        images == 1 ? wave : lesser(2 * wave, greater(images * pixels * channels / N / LEAST_BLOCK_PACKS, wave / 2));
    return Columns<N>(pixels, channels, blocks, column_unroll, images);
}

template <int N, class Kernel>
Columns<N> columns_of(fgi_device *device, Kernel kernel, const fgi_affine_act_args &args) {
    const int64_t pixels = args.gate.values ? args.gate.pixels : args.rows;
    return columns_of<N>(device, kernel, args.rows / pixels, pixels, args.channels);
}

void backward(fgi_device *device, const fgi_affine_act_args &args, Form form) {
    with_packs(args.dtype, args.channels, aligned(args.x, args.residual, args.y, args.dy, args.dx, args.d_residual),
               [&](auto pack) {
                   using T = typename decltype(pack)::Element;
                   constexpr int N = pack.size;
                   constexpr Form masked = N > 1 ? MASKED : CLAMP;
                   const auto kernel = form == CLAMP       ? affine_act_backward_kernel<T, N, CLAMP>
                                       : form == MASKED    ? affine_act_backward_kernel<T, N, masked>
                                       : form == SMOOTH    ? affine_act_backward_kernel<T, N, SMOOTH>
                                       : form == SPLIT     ? affine_act_backward_kernel<T, N, SPLIT>
                                       : form == TWO_NORMS ? affine_act_backward_kernel<T, N, TWO_NORMS>
                                       : form == GATED     ? affine_act_backward_kernel<T, N, GATED>
                                                           : affine_act_backward_kernel<T, N, MEAN>;
                   const auto columns = columns_of<N>(device, kernel, args);
                   Partials<Wide<T>> partials(device), of_residual(device);
                   const Sums<T> sums = {
                       partials.norm_gradients(columns.all_parts(), args.channels, args.norm),
                       of_residual.norm_gradients(columns.all_parts(), args.channels, args.residual_norm),
                       ImageSums<T>(partials, columns, args.dtype, args.gate.d_values, 1)};
                   launch(device, kernel, columns.grid(), columns, args, Activation(args.norm.activation), sums);
                   partials.finish();
                   of_residual.finish();
               });
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_affine_act_forward(fgi_device *device, const fgi_affine_act_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->x, args->residual, args->y), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        constexpr int N = pack.size;
        const Form form = form_of(*args);
        const auto kernel = form == CLAMP       ? affine_act_kernel<T, N, CLAMP>
                            : form == SMOOTH    ? affine_act_kernel<T, N, SMOOTH>
                            : form == TWO_NORMS ? affine_act_kernel<T, N, TWO_NORMS>
                                                : affine_act_kernel<T, N, GATED>;
        const auto columns = columns_of<N>(device, kernel, *args);
        launch(device, kernel, columns.grid(), columns, *args, Activation(args->norm.activation));
    });
}

void fgi_cuda_affine_act_backward(fgi_device *device, const fgi_affine_act_args *args) {
    const Form form = args->split ? SPLIT : form_of(*args);
    const bool knows_slopes = args->stash || args->norm.activation.kind == FG_IDENTITY;
    backward(device, *args, form == CLAMP && knows_slopes && !args->norm.adds ? MASKED : form);
}

size_t fgi_cuda_affine_act_stash_bytes(fgi_device *, const fgi_affine_act_args *args) {
    size_t bytes = 0;
    if (args->has_residual && form_of(*args) == CLAMP && args->norm.activation.kind != FG_IDENTITY)
        with_packs(args->dtype, args->channels, aligned(args->x, args->residual, args->y),
                   [&](auto pack) { bytes = pack.size > 1 ? args->rows * args->channels / pack.size : 0; });
    return bytes;
}

void fgi_cuda_norm_mean_forward(fgi_device *device, const fgi_norm_mean_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->x), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        const auto kernel = mean_kernel<T, pack.size>;
        const auto columns = columns_of<pack.size>(device, kernel, args->images, args->pixels, args->channels);
        Partials<Wide<T>> partials(device);
        launch(device, kernel, columns.grid(), columns, (const T *)args->x, args->norm,
               Activation(args->norm.activation),
               ImageSums<T>(partials, columns, args->dtype, args->y, (double)args->pixels));
        partials.finish();
    });
}

void fgi_cuda_norm_mean_backward(fgi_device *device, const fgi_norm_mean_args *args) {
    fgi_affine_act_args pass = {};
    pass.dtype = args->dtype;
    pass.rows = args->images * args->pixels;
    pass.channels = args->channels;
    pass.x = args->x;
    pass.norm = args->norm;
    pass.gate = {args->dy, args->pixels, nullptr};
    pass.dx = args->dx;
    backward(device, pass, MEAN);
}
