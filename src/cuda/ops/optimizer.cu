/* The optimizer step, in three phases that each cover a whole table of tensors with one launch:
 * 1. inspect_kernel reads the gradients, for values that are not finite and, if they are clipped, for their norm;
 * 2. plan_kernel, one block, decides whether the step happens, and with what rate;
 * 3. update_kernel moves the parameters.
 * The table travels as a kernel argument, so a graph keeps its own copy. */
#include "cuda/common/across.cuh"
#include "cuda/common/pack.cuh"
#include "kernels/optimizer.h"

namespace fgi {
namespace {

constexpr int threads = 256, table_size = 160;
/* Elements for each thread. The inspection reads one array, and needs more of it in flight to fill the bus. */
constexpr int per_thread = 4, inspected_per_thread = 16;

/* Each block takes one chunk of one tensor. Tensor i has the blocks from first_block[i] up to first_block[i + 1]. */
struct Table {
    int count, chunk;
    unsigned first_block[table_size + 1];
    fgi_update updates[table_size];

    Table(const fgi_optimizer_args *args, int64_t first, int chunk)
        : count((int)lesser(args->count - first, table_size)), chunk(chunk), first_block(), updates() {
        for (int i = 0; i < count; i++) {
            updates[i] = args->host_updates[first + i];
            first_block[i + 1] = first_block[i] + (unsigned)ceil_div(updates[i].count, chunk);
        }
    }
    unsigned blocks() const { return first_block[count]; }

    /* By binary search */
    FGI_DEVICE int tensor_of(unsigned block) const {
        int low = 0, high = count;
        while (high - low > 1) {
            const int middle = (low + high) / 2;
            (first_block[middle] <= block ? low : high) = middle;
        }
        return low;
    }
    /* The calling thread's first; its others follow at steps of `threads`. */
    FGI_DEVICE int64_t own_element(unsigned block, int tensor) const {
        return (int64_t)(block - first_block[tensor]) * chunk + threadIdx.x;
    }
};

struct Plan {
    bool skip;
    double clip, rate;
};

/* AdamW's 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t) */
struct Corrections {
    double first, second;
};

template <class Function>
FGI_DEVICE void with_own_type(fg_dtype dtype, Function function) {
    switch (dtype) {
    case FG_F64: return function(double());
    case FG_BF16: return function(bf16());
    case FG_F16: return function(f16());
    default: return function(float());
    }
}

/* squares [blocks] gets each chunk's sum of squares, unless it is null. The chunks go from last to first, so that the
 * update, which goes the other way, starts on gradients that are still in the cache. */
__global__ void __launch_bounds__(threads)
    inspect_kernel(const __grid_constant__ Table table, unsigned *not_finite_tag, double *squares) {
    const unsigned block = gridDim.x - 1 - blockIdx.x;
    const int tensor = table.tensor_of(block);
    const fgi_update update = table.updates[tensor];
    const int64_t first_element = table.own_element(block, tensor);
    await_previous_kernel();
    bool finite = true;
    double sum = 0;
    with_own_type(update.dtype, [&](auto zero) {
        using T = decltype(zero);
        Wide<T> gs[inspected_per_thread];
#pragma unroll
        for (int k = 0; k < inspected_per_thread; k++) {
            const int64_t i = first_element + k * threads;
            gs[k] = Wide<T>(i < update.count ? ((const T *)update.gradient)[i] : zero);
        }
#pragma unroll
        for (int k = 0; k < inspected_per_thread; k++) {
            finite = finite && isfinite(gs[k]);
            if (squares)
                sum += (double)gs[k] * gs[k];
        }
    });
    if (!finite)
        atomicMax(not_finite_tag, update.tag);
    if (!squares)
        return;
    sum = sum_block(sum);
    if (threadIdx.x == 0)
        squares[block] = sum;
}

__global__ void plan_kernel(fgi_optimizer_args args, const double *squares, int64_t count, fgi_words *words,
                            Plan *plan) {
    await_previous_kernel();
    const int64_t step = *args.step;
    const double base_rate = *args.learning_rate;
    const bool had_fault = words->fault.kind != FGI_NO_FAULT;
    const unsigned not_finite_tag = words->not_finite_tag;
    double norm = 0;
    if (count > 0) {
#pragma unroll 4
        for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
            norm += squares[i];
        norm = sqrt(sum_block(norm));
    }
    if (threadIdx.x > 0)
        return;
    words->not_finite_tag = 0;
    if (!had_fault && args.loss_scale)
        fgi_update_loss_scale(&args, &words->scale_history, not_finite_tag != 0);
    else if (!had_fault && not_finite_tag)
        words->fault = {FGI_GRADIENT_NOT_FINITE, not_finite_tag, 0};
    const bool skip = had_fault || not_finite_tag != 0;
    const double clip = args.max_norm > 0 ? args.max_norm / (norm + 1e-6) : 1;
    *plan = {skip, clip > 1 ? 1 : clip, fgi_scheduled_rate(base_rate, &args.schedule, step)};
    if (!skip)
        *args.step = step + 1;
}

/* A thread for each tensor counts its step, and works out its bias corrections. */
__global__ void count_adamw_kernel(const __grid_constant__ Table table, double beta1, double beta2, const Plan *plan,
                                   Corrections *corrections) {
    await_previous_kernel();
    if (plan->skip)
        return;
    const double t = (double)++*table.updates[threadIdx.x].steps;
    corrections[threadIdx.x] = {1 / (1 - pow(beta1, t)), rsqrt(1 - pow(beta2, t))};
}

template <class T>
FGI_DEVICE void update_chunk(const fgi_optimizer_args &args, const fgi_update &update, int64_t first_element,
                             const Plan *own_plan, const Corrections *own_corrections) {
    using W = Wide<T>;
    T *const parameter = (T *)update.parameter;
    W *const first = (W *)update.first, *const second = (W *)update.second;
    /* All loads come first, so that they wait for memory together. */
    T ps[per_thread], gs[per_thread];
    W ms[per_thread], vs[per_thread];
#pragma unroll
    for (int k = 0; k < per_thread; k++) {
        const int64_t i = lesser(first_element + k * threads, update.count - 1);
        ps[k] = parameter[i];
        gs[k] = ((const T *)update.gradient)[i];
        ms[k] = first ? first[i] : 0;
        vs[k] = args.adamw ? second[i] : 0;
    }
    const Plan plan = *own_plan;
    if (plan.skip)
        return;
    const Corrections corrections = args.adamw ? *own_corrections : Corrections{1, 1};
    const double rate = plan.rate * update.rate_scale;
    const W step_size = W(rate * corrections.first), decay_factor = W(1 - rate * update.weight_decay);
#pragma unroll
    for (int k = 0; k < per_thread; k++) {
        W p = W(ps[k]), g = W(gs[k]) * W(plan.clip), m = ms[k], v = vs[k];
        if (args.adamw) {
            m += W(1 - args.beta1) * (g - m);
            v = W(args.beta2) * v + W(1 - args.beta2) * g * g;
            p = p * decay_factor - step_size * m / (sqrt(v) * W(corrections.second) + W(args.epsilon));
        } else {
            g += update.weight_decay == 0 ? 0 : W(update.weight_decay) * p;
            m = W(args.momentum) * m + g;
            p -= step_size * (first && args.nesterov ? g + W(args.momentum) * m : m);
        }
        const int64_t i = first_element + k * threads;
        if (i >= update.count)
            return;
        parameter[i] = T(p);
        if (first)
            first[i] = m;
        if (args.adamw)
            second[i] = v;
    }
}

__global__ void __launch_bounds__(threads) update_kernel(const __grid_constant__ Table table, fgi_optimizer_args args,
                                                         const Plan *plan, const Corrections *corrections) {
    const int tensor = table.tensor_of(blockIdx.x);
    const fgi_update update = table.updates[tensor];
    await_previous_kernel();
    with_own_type(update.dtype, [&](auto zero) {
        update_chunk<decltype(zero)>(args, update, table.own_element(blockIdx.x, tensor), plan, corrections + tensor);
    });
}

} // namespace
} // namespace fgi

using namespace fgi;

void fgi_cuda_optimizer_step(fgi_device *device, const fgi_optimizer_args *args) {
    int64_t chunks = 0;
    for (int64_t i = 0; i < args->count && args->max_norm > 0; i++)
        chunks += ceil_div(args->host_updates[i].count, threads * inspected_per_thread);
    double *const squares = chunks > 0 ? scratch<double>(device, chunks) : nullptr;
    Plan *const plan = scratch<Plan>(device, 1);
    Corrections *const corrections = scratch<Corrections>(device, table_size);

    for (int64_t first = 0, done = 0; first < args->count; first += table_size) {
        const Table table(args, first, threads * inspected_per_thread);
        launch(device, inspect_kernel, {table.blocks(), threads}, table, &device->words->not_finite_tag,
               squares ? squares + done : nullptr);
        done += table.blocks();
    }
    launch(device, plan_kernel, {1, squares ? 1024u : 1u}, *args, squares, chunks, device->words, plan);
    for (int64_t first = 0; first < args->count; first += table_size) {
        const Table table(args, first, threads * per_thread);
        if (args->adamw)
            launch(device, count_adamw_kernel, {1, (unsigned)table.count}, table, args->beta1, args->beta2, plan,
                   corrections);
        launch(device, update_kernel, {table.blocks(), threads}, table, *args, plan, corrections);
    }
}
