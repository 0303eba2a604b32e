/* A group of up to 32 threads takes each row. */
#include "across.cuh"
#include "backend.h"
#include "kernels/cross_entropy.h"
#include "pack.cuh"

namespace fgi {
namespace {

constexpr int most_threads = 1024;

/* With gap = logit - the row's greatest: */
template <class W>
struct Softmax {
    W greatest, exp_sum, gap_sum;
};

template <class T>
struct Row {
    using W = Wide<T>;
    int64_t index, label;
    const T *logits;
    int lanes, lane;
    bool exists, counts;

    /* A group past the end shadows the last row, since whole warps must shuffle. */
    FGI_DEVICE Row(const fgi_cross_entropy_args &args, int lanes) : lanes(lanes), lane(threadIdx.x & (lanes - 1)) {
        const int64_t own = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) >> (__ffs(lanes) - 1);
        exists = own < args.rows;
        index = lesser(own, args.rows - 1);
        label = args.labels[index];
        logits = (const T *)args.logits + index * args.classes;
        counts = exists && label >= 0 && label < args.classes;
    }
    FGI_DEVICE Softmax<W> softmax(int64_t classes) const {
        W greatest = -INFINITY, exp_sum = 0, gap_sum = 0;
#pragma unroll 4
        for (int64_t i = lane; i < classes; i += lanes)
            greatest = fmax(greatest, W(logits[i]));
        greatest = join_across(greatest, lanes, [](W a, W b) { return fmax(a, b); });
#pragma unroll 4
        for (int64_t i = lane; i < classes; i += lanes) {
            exp_sum += exp(W(logits[i]) - greatest);
            gap_sum += W(logits[i]) - greatest;
        }
        return {greatest, sum_across(exp_sum, lanes), sum_across(gap_sum, lanes)};
    }
};

struct Tally {
    double loss;
    int64_t counted, first_bad_row;
};

FGI_DEVICE Tally tally_block(const Tally &own) {
    return {sum_block(own.loss), sum_block(own.counted),
            join_block(own.first_bad_row, INT64_MAX, [](int64_t a, int64_t b) { return lesser(a, b); })};
}

FGI_DEVICE void conclude(const fgi_cross_entropy_args &args, const Tally &tally, fgi_fault *fault) {
    const double loss = tally.loss / (double)tally.counted;
    if (args.dtype == FG_F64) {
        *(double *)args.loss = loss;
        *(double *)args.counted = (double)tally.counted;
    } else {
        *(float *)args.loss = (float)loss;
        *(float *)args.counted = (float)tally.counted;
    }
    if (tally.first_bad_row < args.rows && fault->kind == FGI_NO_FAULT)
        *fault = {FGI_BAD_LABEL, args.labels[tally.first_bad_row], args.classes};
}

/* A lone block concludes by itself, and is given no tallies. */
template <class T>
__global__ void __launch_bounds__(most_threads)
    forward_kernel(fgi_cross_entropy_args args, int lanes, Tally *tallies, fgi_fault *fault) {
    using W = Wide<T>;
    await_previous_kernel();
    const Row<T> row(args, lanes);
    const Softmax<W> softmax = row.softmax(args.classes);
    Tally tally = {0, 0, row.exists && !row.counts && row.label != FGI_IGNORED_LABEL ? row.index : INT64_MAX};
    if (row.counts && row.lane == 0) {
        const W smoothing = W(args.smoothing), label_gap = W(row.logits[row.label]) - softmax.greatest;
        const W spread = smoothing == 0 ? 0 : smoothing * softmax.gap_sum / W(args.classes);
        tally.loss = log(softmax.exp_sum) - (1 - smoothing) * label_gap - spread;
        tally.counted = 1;
    }
    tally = tally_block(tally);
    if (threadIdx.x == 0 && tallies)
        tallies[blockIdx.x] = tally;
    else if (threadIdx.x == 0)
        conclude(args, tally, fault);
}

__global__ void conclude_kernel(fgi_cross_entropy_args args, const Tally *tallies, int64_t count, fgi_fault *fault) {
    await_previous_kernel();
    Tally tally = {0, 0, INT64_MAX};
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
        tally = {tally.loss + tallies[i].loss, tally.counted + tallies[i].counted,
                 lesser(tally.first_bad_row, tallies[i].first_bad_row)};
    tally = tally_block(tally);
    if (threadIdx.x == 0)
        conclude(args, tally, fault);
}

template <class T>
__global__ void __launch_bounds__(most_threads) backward_kernel(fgi_cross_entropy_args args, int lanes) {
    using W = Wide<T>;
    await_previous_kernel();
    const Row<T> row(args, lanes);
    const W scale = *(const W *)args.d_loss / *(const W *)args.counted, smoothing = W(args.smoothing);
    const Softmax<W> softmax = args.target_only ? Softmax<W>{0, 1, 0} : row.softmax(args.classes);
    const W inverse_sum = 1 / softmax.exp_sum, spread = smoothing / W(args.classes);
    T *const d_logits = (T *)args.d_logits + row.index * args.classes;
    for (int64_t i = row.lane; row.exists && i < args.classes; i += lanes) {
        const W probability = args.target_only ? 0 : exp(W(row.logits[i]) - softmax.greatest) * inverse_sum;
        const W target = i == row.label ? 1 - smoothing + spread : spread;
        d_logits[i] = T(row.counts ? scale * (probability - target) : 0);
    }
}

template <class T>
__global__ void check_loss_kernel(const T *loss, fgi_fault *fault) {
    await_previous_kernel();
    if (!isfinite(Wide<T>(*loss)) && fault->kind == FGI_NO_FAULT)
        *fault = {FGI_LOSS_NOT_FINITE, 0, 0};
}

int lanes_for(const fgi_cross_entropy_args *args) {
    return power_of_two_for(ceil_div(args->classes, 4), 32);
}

Grid grid_for(const fgi_cross_entropy_args *args) {
    const int64_t all = ceil_div(args->rows * lanes_for(args), 32) * 32, threads = all <= most_threads ? all : 128;
    return {(unsigned)ceil_div(all, threads), (unsigned)threads};
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_cross_entropy_forward(fgi_device *device, const fgi_cross_entropy_args *args) {
    const Grid grid = grid_for(args);
    Tally *const tallies = grid.blocks.x > 1 ? scratch<Tally>(device, grid.blocks.x) : nullptr;
    fgi_fault *const fault = &device->words->fault;
    with_type(args->dtype, [&](auto zero) {
        launch(device, forward_kernel<decltype(zero)>, grid, *args, lanes_for(args), tallies, fault);
    });
    if (tallies)
        launch(device, conclude_kernel, {1, 256}, *args, tallies, grid.blocks.x, fault);
}

void fgi_cuda_cross_entropy_backward(fgi_device *device, const fgi_cross_entropy_args *args) {
    with_type(args->dtype, [&](auto zero) {
        launch(device, backward_kernel<decltype(zero)>, grid_for(args), *args, lanes_for(args));
    });
}

void fgi_cuda_check_loss(fgi_device *device, fg_dtype dtype, const void *loss) {
    with_type(dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, check_loss_kernel<T>, {1, 1}, (const T *)loss, &device->words->fault);
    });
}
