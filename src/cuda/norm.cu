/* Batch norm's two halves as passes of their own. */
#include "columns.cuh"
#include "norm.cuh"
#include "partials.cuh"

namespace fgi {
namespace {

template <class T, int N>
struct Inputs {
    Pack<T, N> x, gradient, other;
};

/* One thread works out each of the block's channels, and then every lane takes its N. */
template <class Coefficients, int N, class Make>
FGI_DEVICE void share(const Columns<N> &columns, Coefficients (&own)[N], Make make) {
    __shared__ Coefficients shared[N][column_threads / N + 1];
    for (int i = threadIdx.y * columns.width + threadIdx.x; i < columns.width * N; i += columns.width * columns.lanes)
        shared[i % N][i / N] = make(lesser(columns.first_channel(0) + i, columns.channels - 1));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++)
        own[i] = shared[i][threadIdx.x];
}

template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    moments_kernel(Columns<N> columns, const T *z, MomentSums<Wide<T>> *partials) {
    using W = Wide<T>;
    enum { COUNT, SUM, SQUARES };
    __shared__ W block_shift[column_threads];
    await_previous_kernel();
    Pack<W, N> shift = {}, sums[3] = {};
    int count = 0;
    columns.each_row(
        true, [&](int64_t at) { return load_pack<N>(z + at); },
        [&](int64_t, const Pack<T, N> &pack) {
            const auto values = widen(pack);
            if (count++ == 0)
                shift = values;
#pragma unroll
            for (int i = 0; i < N; i++) {
                const W gap = values[i] - shift[i];
                sums[SUM][i] += gap;
                sums[SQUARES][i] += gap * gap;
            }
        });

    /* Lanes can be added only with one shift: the first lane's mean, which a lone outlier moves but little. */
    if (threadIdx.y == 0)
#pragma unroll
        for (int i = 0; i < N; i++)
            block_shift[threadIdx.x * N + i] = shift[i] + sums[SUM][i] * (1 / W(max(count, 1)));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) {
        const W gap = count == 0 ? 0 : shift[i] - block_shift[threadIdx.x * N + i], moved = sums[SUM][i] + count * gap;
        sums[SQUARES][i] += gap * (sums[SUM][i] + moved);
        sums[SUM][i] = moved;
        sums[COUNT][i] = W(count);
    }
    columns.sum_lanes(sums, [&](int64_t channel, const W(&totals)[3]) {
        partials[columns.part() * columns.channels + channel] = {
            totals[COUNT], block_shift[channel - columns.first_channel(0)], totals[SUM], totals[SQUARES]};
    });
}

template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    moments_backward_kernel(Columns<N> columns, fgi_moments_args args, Wide<T> inverse_rows) {
    using W = Wide<T>;
    await_previous_kernel();
    Fold<W> folds[N];
    share(columns, folds, [&](int64_t channel) { return Fold<W>::of(args.moments, channel, inverse_rows); });
    columns.each_row(
        false,
        [&](int64_t at) {
            Inputs<T, N> in = {};
            if (args.moments.d_mean)
                in.x = load_pack<N>((const T *)args.z + at);
            if (args.dz)
                in.gradient = load_pack<N>((const T *)args.dz + at);
            return in;
        },
        [&](int64_t at, const Inputs<T, N> &in) {
            const auto z = widen(in.x);
            auto dz = widen(in.gradient);
#pragma unroll
            for (int i = 0; i < N; i++)
                dz[i] = folds[i](dz[i], z[i]);
            store_wide((T *)args.dx + at, dz);
        });
}

template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    affine_act_kernel(Columns<N> columns, fgi_affine_act_args args, Activation activation) {
    using W = Wide<T>;
    await_previous_kernel();
    Affine<W> affine[N];
    share(columns, affine, [&](int64_t channel) { return Affine<W>::of(args.norm, channel); });
    columns.each_row(
        false,
        [&](int64_t at) {
            Inputs<T, N> in = {load_pack<N>((const T *)args.x + at), {}, {}};
            if (args.residual)
                in.other = load_pack<N>((const T *)args.residual + at);
            return in;
        },
        [&](int64_t at, const Inputs<T, N> &in) {
            const auto residual = widen(in.other);
            auto y = widen(in.x);
#pragma unroll
            for (int i = 0; i < N; i++)
                y[i] = activation(affine[i](y[i]) + residual[i]);
            store_wide((T *)args.y + at, y);
        });
}

template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    affine_act_backward_kernel(Columns<N> columns, fgi_affine_act_args args, Activation activation,
                               NormSums<Wide<T>> *partials) {
    using W = Wide<T>;
    await_previous_kernel();
    Affine<W> affine[N];
    share(columns, affine, [&](int64_t channel) { return Affine<W>::of(args.norm, channel); });
    Pack<W, N> sums[2] = {};
    columns.template each_row<2>(
        true,
        [&](int64_t at) {
            Inputs<T, N> in = {load_pack<N>((const T *)args.x + at), load_pack<N>((const T *)args.dy + at), {}};
            if (args.y)
                in.other = load_pack<N>((const T *)args.y + at);
            return in;
        },
        [&](int64_t at, const Inputs<T, N> &in) {
            const auto x = widen(in.x), y = widen(in.other);
            Pack<W, N> h = widen(in.gradient), dx;
#pragma unroll
            for (int i = 0; i < N; i++) {
                h[i] = activation.gradient(args.y ? y[i] : affine[i](x[i]), h[i]);
                dx[i] = h[i] * affine[i].scale;
                sums[0][i] += h[i];
                sums[1][i] += h[i] * (x[i] - affine[i].mean);
            }
            store_wide((T *)args.dx + at, dx);
            if (args.d_residual)
                store_wide((T *)args.d_residual + at, h);
        });
    if (partials)
        columns.sum_lanes(sums, [&](int64_t channel, const W(&totals)[2]) {
            partials[columns.part() * columns.channels + channel] = {totals[0], totals[1]};
        });
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_moments_forward(fgi_device *device, const fgi_moments_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->z), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        const auto kernel = moments_kernel<T, pack.size>;
        const auto columns = resident_columns<pack.size>(device, kernel, args->rows, args->channels);
        Partials<Wide<T>> partials(device);
        if (auto *sums = partials.moments(columns.parts, args->channels, args->rows, args->moments))
            launch(device, kernel, columns.grid(), columns, (const T *)args->z, sums);
        partials.finish();
    });
}

void fgi_cuda_moments_backward(fgi_device *device, const fgi_moments_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->z, args->dz, args->dx), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        const auto kernel = moments_backward_kernel<T, pack.size>;
        const auto columns = resident_columns<pack.size>(device, kernel, args->rows, args->channels);
        launch(device, kernel, columns.grid(), columns, *args, Wide<T>(1 / (double)args->rows));
    });
}

void fgi_cuda_affine_act_forward(fgi_device *device, const fgi_affine_act_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->x, args->residual, args->y), [&](auto pack) {
        const auto kernel = affine_act_kernel<typename decltype(pack)::Element, pack.size>;
        const auto columns = resident_columns<pack.size>(device, kernel, args->rows, args->channels);
        launch(device, kernel, columns.grid(), columns, *args, Activation(args->norm.activation));
    });
}

void fgi_cuda_affine_act_backward(fgi_device *device, const fgi_affine_act_args *args) {
    const bool is_aligned = aligned(args->x, args->y, args->dy, args->dx, args->d_residual);
    with_packs(args->dtype, args->channels, is_aligned, [&](auto pack) {
        using T = typename decltype(pack)::Element;
        const auto kernel = affine_act_backward_kernel<T, pack.size>;
        const auto columns = resident_columns<pack.size>(device, kernel, args->rows, args->channels);
        Partials<Wide<T>> partials(device);
        launch(device, kernel, columns.grid(), columns, *args, Activation(args->norm.activation),
               partials.norm_gradients(columns.parts, args->channels, args->norm));
        partials.finish();
    });
}
