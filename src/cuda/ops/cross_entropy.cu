/* Cross-entropy (kernels/cross_entropy.h). Each row of logits is shared by `lanes` threads: a part of a warp, or a
 * whole block if rows are long. Each block sums the losses of its rows, and if there are several, a second kernel adds
 * those. A pixel is a row too, so there can be millions: in forward a block then takes many tiles of rows. If there are
 * many and they are short, a thread keeps a whole row in registers. */
#include "cuda/common/across.cuh"
#include "cuda/common/pack.cuh"
#include "cuda/runtime/backend.h"
#include "kernels/cross_entropy.h"

namespace fgi {
namespace {

constexpr int most_threads = 1024, loads_in_flight = 4;
constexpr unsigned most_forward_blocks = 2048;
constexpr int short_row = 32, short_threads = 128, least_short_rows = 16384;

/* Sums over a row's classes, with gap = logit - greatest */
template <class W>
struct Softmax {
    W greatest;
    W exp_sum;    /* of exp(gap) */
    W gap_sum;    /* of weight * gap */
    W weight_sum; /* of weight */
};

/* The calling thread's row in a tile, which is as many rows as a block takes at once. `counts` is false for an ignored
 * or a bad label. */
template <class T, bool is_short>
struct Row {
    using W = Wide<T>;
    int64_t index, label;
    const T *logits;
    const W *weights;
    int lanes, lane;
    bool exists, counts;
    T kept[is_short ? short_row : 1];

    /* Every thread of a warp must take part in its shuffles. So threads past the last row read that row again, and
     * write nothing. */
    FGI_DEVICE Row(const fgi_cross_entropy_args &args, int lanes, int64_t tile)
        : lanes(is_short ? 1 : lanes), lane(threadIdx.x & (this->lanes - 1)) {
        const int64_t own = (tile * blockDim.x + threadIdx.x) >> (__ffs(this->lanes) - 1);
        exists = own < args.rows;
        index = lesser(own, args.rows - 1);
        label = args.labels[index];
        logits = (const T *)args.logits + index * args.classes;
        weights = (const W *)args.weight;
        if constexpr (is_short)
            for_short_row(args.classes, [&](int i) { kept[i] = logits[i]; });
        counts = exists && fgi_label_counts(&args, label);
    }
    template <class Use>
    static FGI_DEVICE void for_short_row(int classes, Use use) {
#pragma unroll
        for (int i = 0; i < short_row; i++) {
            if (i == classes)
                break;
            use(i);
        }
    }
    FGI_DEVICE W weight(int64_t i) const {
        return weights ? weights[i] : 1;
    }
    /* use(i, logit) for this thread's classes */
    template <class Use>
    FGI_DEVICE void for_own_classes(int64_t classes, Use use) const {
        if constexpr (is_short)
            for_short_row(classes, [&](int i) { use(i, W(kept[i])); });
#pragma unroll 1
        for (int64_t first = lane; !is_short && first < classes; first += loads_in_flight * lanes) {
            T loaded[loads_in_flight];
#pragma unroll
            for (int k = 0; k < loads_in_flight; k++)
                loaded[k] = logits[lesser(first + k * lanes, classes - 1)];
#pragma unroll
            for (int k = 0; k < loads_in_flight; k++)
                if (first + k * lanes < classes)
                    use(first + k * lanes, W(loaded[k]));
        }
    }
    template <class Join>
    FGI_DEVICE W join(W value, W neutral, Join join) const {
        return lanes > 32 ? join_block(value, neutral, join) : join_across(value, lanes, join);
    }
    FGI_DEVICE Softmax<W> softmax(int64_t classes) const {
        W greatest = -INFINITY, exp_sum = 0, gap_sum = 0, weight_sum = 0;
        for_own_classes(classes, [&](int64_t, W logit) { greatest = fmax(greatest, logit); });
        greatest = join(greatest, -INFINITY, [](W a, W b) { return fmax(a, b); });
        for_own_classes(classes, [&](int64_t i, W logit) {
            exp_sum += exp(logit - greatest);
            gap_sum += weight(i) * (logit - greatest);
            weight_sum += weight(i);
        });
        const auto add = [](W a, W b) { return a + b; };
        return {greatest, join(exp_sum, 0, add), join(gap_sum, 0, add),
                weights ? join(weight_sum, 0, add) : W(classes)};
    }
    FGI_DEVICE W target_sum(const fgi_cross_entropy_args &args, const Softmax<W> &sums) const {
        const W smoothing = W(args.smoothing);
        return weights && counts ? (1 - smoothing) * weights[label] + smoothing * sums.weight_sum / W(args.classes) : 1;
    }
};

/* Sums over rows */
struct Totals {
    double loss, weight;
    int64_t first_bad_row;
};

FGI_DEVICE Totals sum_over_block(const Totals &own) {
    return {sum_block(own.loss), sum_block(own.weight),
            join_block(own.first_bad_row, INT64_MAX, [](int64_t a, int64_t b) { return lesser(a, b); })};
}

FGI_DEVICE void write_loss(const fgi_cross_entropy_args &args, const Totals &totals, fgi_fault *fault) {
    const fg_dtype wide = fgi_wide_type(args.dtype);
    if (args.reduction != FG_UNREDUCED)
        fgi_put_wide(wide, args.loss, 0, fgi_reduced_loss(&args, totals.loss, totals.weight));
    fgi_put_wide(wide, args.total_weight, 0, totals.weight);
    if (totals.first_bad_row < args.rows && fault->kind == FGI_NO_FAULT)
        *fault = {FGI_BAD_LABEL, args.labels[totals.first_bad_row], args.classes};
}

/* partials [blocks] gets the totals of each block. With only one block it is null, and that block writes the loss. */
template <class T, bool is_short>
__global__ void __launch_bounds__(is_short ? short_threads : most_threads)
    forward_kernel(fgi_cross_entropy_args args, int lanes, int64_t tiles, Totals *partials, fgi_fault *fault) {
    using W = Wide<T>;
    await_previous_kernel();
    Totals totals = {0, 0, INT64_MAX};
#pragma unroll 1
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Row<T, is_short> row(args, lanes, tile);
        const Softmax<W> softmax = row.softmax(args.classes);
        if (row.exists && fgi_label_is_bad(&args, row.label))
            totals.first_bad_row = lesser(totals.first_bad_row, row.index);
        W loss = 0;
        if (row.counts && row.lane == 0) {
            const W smoothing = W(args.smoothing), label_gap = W(row.logits[row.label]) - softmax.greatest;
            const W weight = row.weight(row.label);
            const W spread = smoothing == 0 ? 0 : smoothing * softmax.gap_sum / W(args.classes);
            loss = row.target_sum(args, softmax) * log(softmax.exp_sum) - (1 - smoothing) * weight * label_gap - spread;
            totals.loss += loss;
            totals.weight += weight;
        }
        if (args.reduction == FG_UNREDUCED && row.exists && row.lane == 0)
            ((W *)args.loss)[row.index] = loss;
    }
    if (lanes <= 32)
        totals = sum_over_block(totals);
    if (threadIdx.x == 0 && partials)
        partials[blockIdx.x] = totals;
    else if (threadIdx.x == 0)
        write_loss(args, totals, fault);
}

__global__ void finish_kernel(fgi_cross_entropy_args args, const Totals *partials, int64_t count, fgi_fault *fault) {
    await_previous_kernel();
    Totals totals = {0, 0, INT64_MAX};
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
        totals = {totals.loss + partials[i].loss, totals.weight + partials[i].weight,
                  lesser(totals.first_bad_row, partials[i].first_bad_row)};
    totals = sum_over_block(totals);
    if (threadIdx.x == 0)
        write_loss(args, totals, fault);
}

/* Short rows leave by way of shared memory, so that a block stores whole packs. */
template <class T, bool is_short>
__global__ void __launch_bounds__(is_short ? short_threads : most_threads)
    backward_kernel(fgi_cross_entropy_args args, int lanes) {
    using W = Wide<T>;
    await_previous_kernel();
    const Row<T, is_short> row(args, lanes, blockIdx.x);
    const W d_loss = ((const W *)args.d_loss)[args.reduction == FG_UNREDUCED ? row.index : 0];
    const W scale = args.reduction == FG_MEAN ? d_loss / *(const W *)args.total_weight : d_loss,
            smoothing = W(args.smoothing);
    const Softmax<W> softmax = args.target_only ? Softmax<W>{0, 1, 0, 0} : row.softmax(args.classes);
    const W softmax_scale = row.target_sum(args, softmax) / softmax.exp_sum, spread = smoothing / W(args.classes);
    __shared__ Pack<T, full_pack<T>> packs[is_short ? short_threads * short_row / full_pack<T> : 1];
    T *const d_logits =
        is_short ? (T *)packs + threadIdx.x * (int)args.classes : (T *)args.d_logits + row.index * args.classes;
    row.for_own_classes(is_short || row.exists ? args.classes : 0, [&](int64_t i, W logit) {
        const W predicted = args.target_only ? 0 : exp(logit - softmax.greatest) * softmax_scale;
        const W target = row.weight(i) * (i == row.label ? 1 - smoothing + spread : spread);
        d_logits[i] = T(row.counts ? scale * (predicted - target) : 0);
    });
    if constexpr (is_short) {
        const int64_t first_row = (int64_t)blockIdx.x * short_threads;
        const int count = int(lesser(args.rows - first_row, short_threads) * args.classes),
                  whole = count / full_pack<T>;
        T *const to = (T *)args.d_logits + first_row * args.classes;
        __syncthreads();
        for (int i = threadIdx.x; i < whole; i += short_threads)
            store_pack(to + i * full_pack<T>, load_pack<full_pack<T>>(&packs[i][0]));
        if (const int i = whole * full_pack<T> + threadIdx.x; i < count)
            to[i] = ((T *)packs)[i];
    }
}

template <class T>
__global__ void check_loss_kernel(const T *loss, fgi_fault *fault) {
    await_previous_kernel();
    if (!isfinite(Wide<T>(*loss)) && fault->kind == FGI_NO_FAULT)
        *fault = {FGI_LOSS_NOT_FINITE, 0, 0};
}

/* f64 need not be fast, and is spared the second version. */
template <class T>
constexpr bool may_be_short = sizeof(T) < 8;

bool has_short_rows(const fgi_cross_entropy_args *args) {
    return args->dtype != FG_F64 && args->classes <= short_row && args->rows >= least_short_rows &&
           aligned(args->d_logits);
}

int lanes_for(const fgi_cross_entropy_args *args) {
    return has_short_rows(args) ? 1 : power_of_two_for(ceil_div(args->classes, loads_in_flight), 256);
}

Grid grid_for(const fgi_cross_entropy_args *args) {
    if (lanes_for(args) > 32)
        return {(unsigned)args->rows, (unsigned)lanes_for(args)};
    const int64_t all = ceil_div(args->rows * lanes_for(args), 32) * 32,
                  threads = all <= most_threads ? all : short_threads;
    return {(unsigned)ceil_div(all, threads), (unsigned)threads};
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_cross_entropy_forward(fgi_device *device, const fgi_cross_entropy_args *args) {
    Grid grid = grid_for(args);
    const int64_t tiles = grid.blocks.x;
    grid.blocks.x = lesser(grid.blocks.x, most_forward_blocks);
    Totals *const partials = grid.blocks.x > 1 ? scratch<Totals>(device, grid.blocks.x) : nullptr;
    fgi_fault *const fault = &device->words->fault;
    with_type(args->dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, has_short_rows(args) ? forward_kernel<T, may_be_short<T>> : forward_kernel<T, false>, grid,
               *args, lanes_for(args), tiles, partials, fault);
    });
    if (partials)
        launch(device, finish_kernel, {1, 256}, *args, partials, grid.blocks.x, fault);
}

void fgi_cuda_cross_entropy_backward(fgi_device *device, const fgi_cross_entropy_args *args) {
    with_type(args->dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, has_short_rows(args) ? backward_kernel<T, may_be_short<T>> : backward_kernel<T, false>,
               grid_for(args), *args, lanes_for(args));
    });
}

void fgi_cuda_check_loss(fgi_device *device, fg_dtype dtype, const void *loss) {
    with_type(dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, check_loss_kernel<T>, {1, 1}, (const T *)loss, &device->words->fault);
    });
}
