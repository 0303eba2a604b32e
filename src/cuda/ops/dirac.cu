/* y = alpha * identity + beta * weight / |weight|, all [O, kh, kw, C], and its gradients, for a table of layers. A
 * block takes one output channel of one layer: it first sums over that filter, and then writes it. */
#include "cuda/common/across.cuh"
#include "cuda/common/pack.cuh"
#include "kernels/dirac.h"

namespace fgi {
namespace {

/* In packs of four, a turn covers a 3x3 filter of 512 channels. */
constexpr int threads = 128, loads_ahead = 9, pack = 4, turn = threads * loads_ahead * pack;

struct Layer : fgi_dirac_job {
    int64_t count, length; /* of the weight, and of a block's part: a filter, or a turn if it is only rounded */
    Divisor<int64_t> run;
    bool in_packs;

    Layer() = default;
    explicit Layer(const fgi_dirac_job &job)
        : fgi_dirac_job(job), count(out_channels * kernel_h * kernel_w * in_channels),
          length(alpha ? count / out_channels : turn), run(in_channels / parts),
          in_packs(dtype == FG_F32 && count % pack == 0 && length % pack == 0 &&
                   aligned(weight, y, rounded, dy, d_weight)) {}
};

/* Layer i has the blocks from first_block[i] on. It travels as a kernel argument, so a graph keeps its own copy. */
struct Table {
    int count;
    unsigned first_block[FGI_DIRAC_MOST_JOBS + 1];
    Layer layers[FGI_DIRAC_MOST_JOBS];
};

template <class W, int N, bool backward>
FGI_DEVICE void one_filter(const Layer &layer, int64_t o) {
    using Values = Pack<W, N>;
    const int64_t start = o * layer.length, length = lesser(layer.length, layer.count - start);
    const int64_t centre = (layer.kernel_h / 2 * layer.kernel_w + layer.kernel_w / 2) * layer.in_channels;
    const W *const weight = (const W *)layer.weight + start, *const dy = (const W *)layer.dy + start;
    const bool is_dirac = backward || layer.alpha, one_turn = length <= loads_ahead * threads * N;
    const W alpha = is_dirac ? ((const W *)layer.alpha)[o] : 0, beta = is_dirac ? ((const W *)layer.beta)[o] : 0;

    /* use(i, weight + i, dy + i) for this thread's packs. Most filters take one turn, and are loaded only once. */
    Values weights[loads_ahead], gradients[loads_ahead] = {};
    const auto each_own = [&](bool loaded, auto use) {
#pragma unroll 1
        for (int64_t first = threadIdx.x * N; first < length; first += loads_ahead * threads * N) {
            const int present = (int)lesser(length - first, loads_ahead * threads * N);
#pragma unroll
            for (int k = 0; k < loads_ahead; k++)
                if (!loaded && k * threads * N < present) {
                    weights[k] = load_pack<N>(weight + first + k * threads * N);
                    if (backward)
                        gradients[k] = load_pack<N>(dy + first + k * threads * N);
                }
#pragma unroll
            for (int k = 0; k < loads_ahead; k++)
                if (k * threads * N < present)
                    use(first + k * threads * N, weights[k], gradients[k]);
        }
    };
    /* use(j) for those elements of the pack at i where the identity is 1 */
    const auto on_identity = [&](int64_t i, auto use) {
        i -= centre;
        if (i <= -N || i >= layer.in_channels)
            return;
#pragma unroll
        for (int j = 0; j < N; j++)
            if (int64_t channel = i + j; channel >= 0 && channel < layer.in_channels && layer.run.split(channel) == o)
                use(j);
    };

    W squares = 0, along_weight = 0, along_identity = 0;
    each_own(false, [&](int64_t i, const Values &w, const Values &g) {
#pragma unroll
        for (int j = 0; j < N; j++)
            squares += w[j] * w[j], along_weight += w[j] * g[j];
        if (backward)
            on_identity(i, [&](int j) { along_identity += g[j]; });
    });
    const W exact_norm = is_dirac ? sqrt(sum_block(squares)) : 1;
    const bool clamped = exact_norm < W(FGI_DIRAC_MIN_NORM);
    const W inverse_norm = 1 / (clamped ? W(FGI_DIRAC_MIN_NORM) : exact_norm);
    const W scale = is_dirac ? beta * inverse_norm : 1;
    if constexpr (backward) {
        const W d_beta = sum_block(along_weight) * inverse_norm, projection = clamped ? 0 : d_beta * inverse_norm;
        each_own(one_turn, [&](int64_t i, const Values &w, Values g) {
#pragma unroll
            for (int j = 0; j < N; j++)
                g[j] = scale * (g[j] - projection * w[j]);
            store_pack((W *)layer.d_weight + start + i, g);
        });
        const W d_alpha = sum_block(along_identity);
        if (threadIdx.x == 0) {
            ((W *)layer.d_alpha)[o] = d_alpha;
            ((W *)layer.d_beta)[o] = d_beta;
        }
    } else {
        each_own(one_turn, [&](int64_t i, Values y, const Values &) {
#pragma unroll
            for (int j = 0; j < N; j++)
                y[j] *= scale;
            if (is_dirac) {
                on_identity(i, [&](int j) { y[j] += alpha; });
                store_pack((W *)layer.y + start + i, y);
            }
            if constexpr (sizeof(W) == 4) {
                if (layer.rounded && layer.rounded_type == FG_BF16)
                    store_wide((bf16 *)layer.rounded + start + i, y);
                else if (layer.rounded)
                    store_wide((f16 *)layer.rounded + start + i, y);
            }
        });
    }
}

template <bool backward>
__global__ void __launch_bounds__(threads, backward ? 4 : 8) dirac_kernel(const __grid_constant__ Table table) {
    int low = 0;
    for (int high = table.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (table.first_block[middle] <= blockIdx.x ? low : high) = middle;
    }
    const Layer &layer = table.layers[low];
    const int64_t o = blockIdx.x - table.first_block[low];
    await_previous_kernel();
    if (layer.in_packs)
        one_filter<float, pack, backward>(layer, o);
    else if (layer.dtype == FG_F32)
        one_filter<float, 1, backward>(layer, o);
    else
        one_filter<double, 1, backward>(layer, o);
}

template <bool backward>
void dirac(fgi_device *device, const fgi_dirac_args *args) {
    Table table = {};
    table.count = args->count;
    for (int i = 0; i < args->count; i++) {
        const Layer &layer = table.layers[i] = Layer(args->host_jobs[i]);
        table.first_block[i + 1] = table.first_block[i] + (unsigned)ceil_div(layer.count, layer.length);
    }
    launch(device, dirac_kernel<backward>, {table.first_block[table.count], threads}, table);
}

} // namespace
} // namespace fgi

void fgi_cuda_dirac_forward(fgi_device *device, const fgi_dirac_args *args) {
    fgi::dirac<false>(device, args);
}

void fgi_cuda_dirac_backward(fgi_device *device, const fgi_dirac_args *args) {
    fgi::dirac<true>(device, args);
}
