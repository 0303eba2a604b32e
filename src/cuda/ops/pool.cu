/* Average pooling from [N, H, W, C] to [N, H', W', C], and its adjoint, unpooling.
 * A thread keeps to one pack of channels. Unpooling gathers, so it needs no atomics. */
#include "cuda/common/window.cuh"
#include "max_pool.cuh"

namespace fgi {
namespace {

/* A run of pixels along one axis, from first, and up to but without end */
template <class Index>
struct Span {
    Index first, end, divisor;
};

/* floor(i * to / from) up to ceil((i + 1) * to / from): adaptive pooling maps either way by this one rule. */
template <class Index>
__device__ __noinline__ Span<Index> scaled_span(int64_t i, int64_t from, int64_t to) {
    const Index first = (Index)(i * to / from), end = (Index)ceil_div((i + 1) * to, from);
    return {first, end, end - first};
}

template <class Index>
FGI_DEVICE Span<Index> inputs_of(const WindowAxis<Index> &axis, Index output, bool adaptive) {
    if (adaptive)
        return scaled_span<Index>(output, axis.out.value, axis.in.value);
    const Index start = axis.input(output, 0), end = lesser(start + axis.kernel.value, axis.in.value + axis.padding);
    return {greater(start, 0), lesser(end, axis.in.value), end - start};
}

template <class Index>
FGI_DEVICE Span<Index> outputs_of(const WindowAxis<Index> &axis, Index input, bool adaptive) {
    if (adaptive)
        return scaled_span<Index>(input, axis.in.value, axis.out.value);
    return {axis.first_output(input), axis.last_output(input) + 1, 1};
}

/* The mean of each window. In the adjoint, an input pixel adds up its share of each window that holds it. */
template <class T, int N, bool adjoint>
__global__ void __launch_bounds__(each_threads) mean_kernel(Window<IndexFor<N>> window, fgi_pool_args args) {
    using Index = IndexFor<N>;
    using W = Wide<T>;
    await_previous_kernel();
    const Index i = thread_index<Index>();
    if (i >= (adjoint ? window.inputs : window.outputs))
        return;
    const bool adaptive = args.op == FGI_POOL_ADAPTIVE;
    const auto &h = window.h, &w = window.w;
    const auto own = adjoint ? window.input_pixel(i) : window.output_pixel(i);
    const auto rows = adjoint ? outputs_of(h, own.row, adaptive) : inputs_of(h, own.row, adaptive);
    const auto columns = adjoint ? outputs_of(w, own.column, adaptive) : inputs_of(w, own.column, adaptive);
    const Index height = (adjoint ? h.out : h.in).value, width = (adjoint ? w.out : w.in).value;

    Pack<W, N> sum = {};
#pragma unroll 1
    for (Index y = rows.first; y < rows.end; y++) {
        Pack<W, N> row_sum = {};
#pragma unroll 1
        for (Index x = columns.first; x < columns.end; x++) {
            const int64_t pack = ((own.image * height + y) * width + x) * window.packs.value + own.pack;
            const auto terms = load_wide<N>((const T *)args.from + pack * N);
            const W share = adjoint ? 1 / W(inputs_of(w, x, adaptive).divisor) : 1;
#pragma unroll
            for (int j = 0; j < N; j++)
                row_sum[j] += terms[j] * share;
        }
        const W share = 1 / (adjoint ? W(inputs_of(h, y, adaptive).divisor) : W(rows.divisor) * W(columns.divisor));
#pragma unroll
        for (int j = 0; j < N; j++)
            sum[j] += row_sum[j] * share;
    }
    store_wide((T *)args.to + (int64_t)i * N, sum);
}

void pool(fgi_device *device, const fgi_pool_args *args, bool adjoint) {
    if (args->op == FGI_POOL_MAX || args->op == FGI_POOL_CHOSEN)
        return (adjoint ? max_unpool : max_pool)(device, *args);
    const bool packs = aligned(args->from, args->to) && fits_int(args->window, 1);
    with_packs(args->dtype, args->window.channels, packs, [&](auto pack) {
        using T = typename decltype(pack)::Element;
        constexpr int N = pack.size;
        const Window<IndexFor<N>> window(args->window, N);
        launch(device, adjoint ? mean_kernel<T, N, true> : mean_kernel<T, N, false>,
               thread_for_each(adjoint ? window.inputs : window.outputs), window, *args);
    });
}

} // namespace
} // namespace fgi

void fgi_cuda_pool(fgi_device *device, const fgi_pool_args *args) {
    fgi::pool(device, args, false);
}

void fgi_cuda_unpool(fgi_device *device, const fgi_pool_args *args) {
    fgi::pool(device, args, true);
}
