/* The writer's half of batch norm as passes of its own. */
#include "cuda/common/dither.cuh"
#include "cuda/common/norm.cuh"
#include "moments.cuh"

namespace fgi {
namespace {

/* Few blocks with many loads each, since each block's sums must be added up afterwards. */
constexpr int moments_unroll = 8, moments_blocks_each = 2;

/* Each part's sums [parts, channels] over z [rows, channels] */
template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    moments_kernel(Columns<N> columns, const T *z, MomentSums<Wide<T>> *partials) {
    ColumnMoments<Wide<T>, N> moments;
    columns.template each_row<moments_unroll>(
        true, [] {}, [&](int64_t at) { return load_pack<N>(z + at); },
        [&](int64_t, const Pack<T, N> &pack) { moments.add(widen(pack)); });
    moments.write(columns, partials);
}

/* dx [rows, channels] = the total gradient of z */
template <class T, int N>
__global__ void __launch_bounds__(column_threads)
    moments_backward_kernel(Columns<N> columns, fgi_moments_args args, Wide<T> inverse_rows) {
    using W = Wide<T>;
    struct Inputs {
        Pack<T, N> z, dz;
    };
    struct Channel {
        TotalGradient<W> total;
        W factor;
    } own[N];
    const auto channel_of = [&](int64_t channel) {
        return Channel{TotalGradient<W>::of(args.moments, channel, inverse_rows),
                       args.moments.factor ? ((const W *)args.moments.factor)[channel] : 1};
    };
    columns.each_row(
        false, [&] { columns.share(own, channel_of); },
        [&](int64_t at) {
            Inputs in = {};
            if (args.moments.d_mean)
                in.z = load_pack<N>((const T *)args.z + at);
            if (args.dz)
                in.dz = load_pack<N>((const T *)args.dz + at);
            return in;
        },
        [&](int64_t at, const Inputs &in) {
            const auto z = widen(in.z);
            auto dz = widen(in.dz);
#pragma unroll
            for (int i = 0; i < N; i++)
                dz[i] = own[i].total(dz[i], z[i]) * own[i].factor;
            store_pack((T *)args.dx + at, narrow_dithered<T>(dz, scramble(at)));
        });
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_moments_forward(fgi_device *device, const fgi_moments_args *args) {
    with_packs(args->dtype, args->channels, aligned(args->z), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        const int blocks = (pack.size == 1 ? 2 : 1) * moments_blocks_each * fgi_cuda_of(device)->multiprocessors;
        const Columns<pack.size> columns(args->rows, args->channels, blocks, moments_unroll);
        Partials<Wide<T>> partials(device);
        if (auto *sums = partials.moments(columns.parts, args->channels, args->rows, args->moments))
            launch(device, moments_kernel<T, pack.size>, columns.grid(), columns, (const T *)args->z, sums);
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
