/* Involution of any geometry. The usual ones go to involution_tiles.cu. */
#include "involution_tiles.cuh"
#include "pack.cuh"
#include "taps.cuh"

namespace fgi::involution {
namespace {

constexpr int threads = 128;

struct Gather {
    Taps taps;
    Divisor<int64_t> packs, groups; /* of a group; of a pixel */
    int64_t batch;
    bool backward; /* then the kernels belong to the sources */
};

/* y from x, or dx from dy. A thread has one pack of one pixel. */
template <class T, int V>
__global__ void __launch_bounds__(threads)
    gather(const Gather plan, const T *source, const T *kernels, const Wide<T> *bias, T *result) {
    await_previous_kernel();
    const int64_t item = (int64_t)blockIdx.x * threads + threadIdx.x, groups = plan.groups.value;
    int64_t index = item;
    const int64_t pack = plan.packs.split(index), group = plan.groups.split(index), own_pixel = index;
    const int64_t column = plan.taps.w.results.split(index), row = plan.taps.h.results.split(index);
    if (index >= plan.batch)
        return;
    const int64_t channel = (group * plan.packs.value + pack) * V, channels = groups * plan.packs.value * V;
    const int64_t first_pixel = index * plan.taps.source_pixels();
    const int64_t kernel_pitch = plan.backward ? groups * plan.taps.count() : 0;
    source += first_pixel * channels + channel;
    kernels += ((plan.backward ? first_pixel : own_pixel) * groups + group) * plan.taps.count();

    Pack<Wide<T>, V> sum;
#pragma unroll
    for (int v = 0; v < V; v++)
        sum[v] = bias ? bias[channel + v] : 0;
    plan.taps.for_each(row, column, [&](int64_t tap, int64_t pixel) {
        const auto weight = Wide<T>(kernels[pixel * kernel_pitch + tap]);
        const auto value = load_wide<V>(source + pixel * channels);
#pragma unroll
        for (int v = 0; v < V; v++)
            sum[v] += weight * value[v];
    });
    store_wide(result + item * V, sum);
}

struct Correlation {
    fgi_window window;
    Divisor<int64_t> kernel_w, kernel_h, groups, width, height;
    int64_t group_channels;
};

/* d_kernels[p, group, tap] = the sum over the group's channels c of dy[p, c] * x[tap of p, c], a thread for each */
template <class T, int V>
__global__ void __launch_bounds__(threads) correlate(const Correlation plan, const T *x, const T *dy, T *d_kernels) {
    await_previous_kernel();
    const fgi_axis &h = plan.window.h, &w = plan.window.w;
    const int64_t item = (int64_t)blockIdx.x * threads + threadIdx.x;
    int64_t index = item;
    const int64_t kx = plan.kernel_w.split(index), ky = plan.kernel_h.split(index);
    dy += index * plan.group_channels;
    const int64_t group = plan.groups.split(index);
    const int64_t column = plan.width.split(index) * w.stride - w.padding + kx * w.dilation;
    const int64_t row = plan.height.split(index) * h.stride - h.padding + ky * h.dilation;
    if (index >= plan.window.batch)
        return;
    Wide<T> sum = 0;
    if (row >= 0 && row < h.in && column >= 0 && column < w.in) {
        x += ((index * h.in + row) * w.in + column) * plan.window.channels + group * plan.group_channels;
#pragma unroll 2
        for (int64_t c = 0; c < plan.group_channels; c += V) {
            const auto value = load_wide<V>(x + c), gradient = load_wide<V>(dy + c);
#pragma unroll
            for (int v = 0; v < V; v++)
                sum += gradient[v] * value[v];
        }
    }
    d_kernels[item] = T(sum);
}

Grid thread_for_each(int64_t items) {
    return {(unsigned)ceil_div(items, threads), threads};
}

void run(fgi_device *device, const fgi_involution_args &args, Pass pass) {
    if (run_tiles(device, args, pass))
        return;
    using Split = Divisor<int64_t>;
    const fgi_window &window = args.window;
    const int64_t group_channels = window.channels / args.groups;
    with_packs(args.dtype, group_channels, aligned(args.x, args.y, args.dy, args.dx), [&](auto pack) {
        using T = typename decltype(pack)::Element;
        constexpr int V = decltype(pack)::size;
        const bool backward = pass == Pass::dx;
        const Taps taps(window, backward);
        const int64_t items = window.batch * taps.result_pixels() * args.groups;
        if (pass == Pass::d_kernels)
            launch(device, correlate<T, V>, thread_for_each(items * taps.count()),
                   {window, Split(window.w.kernel), Split(window.h.kernel), Split(args.groups), taps.w.results,
                    taps.h.results, group_channels},
                   (const T *)args.x, (const T *)args.dy, (T *)args.d_kernels);
        else
            launch(device, gather<T, V>, thread_for_each(items * (group_channels / V)),
                   {taps, Split(group_channels / V), Split(args.groups), window.batch, backward},
                   (const T *)(backward ? args.dy : args.x), (const T *)args.kernels,
                   backward ? nullptr : (const Wide<T> *)args.bias, (T *)(backward ? args.dx : args.y));
    });
}

} // namespace
} // namespace fgi::involution

using namespace fgi::involution;

void fgi_cuda_involution_forward(fgi_device *device, const fgi_involution_args *args) {
    run(device, *args, Pass::y);
}

void fgi_cuda_involution_backward(fgi_device *device, const fgi_involution_args *args) {
    if (args->dx)
        run(device, *args, Pass::dx);
    if (args->d_kernels)
        run(device, *args, Pass::d_kernels);
}
