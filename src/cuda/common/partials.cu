/* The launch that adds up tables of partial sums, [parts, columns]. A block takes a few columns of one table, and its
 * threads share out the parts. */
#include "pack.cuh"
#include "partials.cuh"
#include "prefetch.cuh"

namespace fgi {
namespace {

constexpr int threads = 256, loads_ahead = 8;

/* Few loads a thread, so that all are in flight at once: unless the table is large, this kernel's time is latency. */
template <class Table>
Table table_of(const void *values, int64_t parts, int64_t columns) {
    const int height = power_of_two_for(ceil_div(parts, loads_ahead), threads / 4);
    const int width = greater(threads / height, power_of_two_for(columns / 512, threads));
    return {values, parts, columns, width, (unsigned)ceil_div(columns, width)};
}

/* A thread's share of a table of packs */
template <class W, int N>
struct TableShare {
    int width, height;
    int64_t column, columns, parts_left;
    const W *values;
    bool has_total; /* this thread gets its column's total */
    Pack<W, N> loaded[loads_ahead];

    template <class Table>
    FGI_DEVICE TableShare(const Table &table, unsigned block) : width(table.width), columns(table.columns) {
        const int width_bits = __ffs(width) - 1, row = threadIdx.x >> width_bits;
        const int64_t own = (int64_t)block * width + (threadIdx.x & (width - 1));
        height = threads >> width_bits;
        column = lesser(own, columns - 1);
        parts_left = own < columns ? table.parts - row : 0;
        values = (const W *)table.values + (row * columns + column) * N;
        has_total = row == 0 && own < columns;
    }
    FGI_DEVICE void load() {
#pragma unroll
        for (int k = 0; k < loads_ahead; k++)
            loaded[k] = k * height < parts_left ? load_pack<N>(values + k * height * columns * N) : Pack<W, N>{};
    }

    /* The column's sum of term(pack). The caller starts the first load, so that its own loads can fly with it. */
    template <int M, class Term>
    FGI_DEVICE Pack<W, M> add_up(Term term) {
        __shared__ Pack<W, M> totals[threads];
        Pack<W, M> total = {};
        const auto add = [&](const Pack<W, M> &other) {
#pragma unroll
            for (int i = 0; i < M; i++)
                total[i] += other[i];
        };
#pragma unroll 1
        for (;; load()) {
#pragma unroll
            for (int k = 0; k < loads_ahead; k++)
                add(term(loaded[k]));
            parts_left -= loads_ahead * height;
            values += loads_ahead * height * columns * N;
            if (parts_left <= 0)
                break;
        }
#pragma unroll 1
        for (int distance = 16; distance >= width; distance /= 2)
#pragma unroll
            for (int i = 0; i < M; i++)
                total[i] += __shfl_xor_sync(~0u, total[i], distance);
        totals[threadIdx.x] = total;
        __syncthreads();
        const int step = max(width, 32);
#pragma unroll
        for (int k = 1; k < threads / 32; k++)
            add(has_total && k * step < threads ? totals[threadIdx.x + k * step] : Pack<W, M>{});
        return total;
    }
    FGI_DEVICE Pack<W, N> add_up() {
        return add_up<N>([](const Pack<W, N> &pack) { return pack; });
    }
};

/* Every part is moved to one shift: the first part's mean. */
template <class W>
FGI_DEVICE void finish_moments(const typename Partials<W>::Work &work, unsigned block) {
    const fgi_moments &moments = work.moments;
    TableShare<W, 4> share(work.moment_table, block);
    const int64_t channel = share.column;
    constexpr fg_dtype wide = sizeof(W) == 8 ? FG_F64 : FG_F32;
    const bool has_running = moments.running_mean && share.has_total;
    if (has_running) {
        prefetch<W>(moments.running_mean, channel);
        prefetch<W>(moments.running_variance, channel);
        prefetch<fgi_fault>(work.fault, 0);
    }
    await_previous_kernel();
    const auto first = bit_cast<MomentSums<W>>(load_pack<4>((const W *)work.moment_table.values + 4 * channel));
    share.load();
    const int64_t fault = has_running ? work.fault->kind : FGI_NO_FAULT;
    const fgi_running old = has_running ? fgi_load_running(&moments, wide, channel) : fgi_running{};

    const W shift = first.count == 0 ? 0 : first.shift + first.sum / first.count;
    const auto total = share.template add_up<2>([&](const Pack<W, 4> &pack) {
        const auto part = bit_cast<MomentSums<W>>(pack);
        const W gap = part.count == 0 ? 0 : part.shift - shift, moved = part.sum + part.count * gap;
        return Pack<W, 2>{moved, part.squares + gap * (part.sum + moved)};
    });
    if (!share.has_total)
        return;
    const W offset = total[0] * W(work.inverse_rows), spread = total[1] * W(work.inverse_rows) - offset * offset;
    const W mean = shift + offset, variance = spread < 0 ? 0 : spread;
    ((W *)moments.mean)[channel] = mean;
    ((W *)moments.variance)[channel] = variance;
    if (has_running && fault == FGI_NO_FAULT)
        fgi_update_running(&moments, wide, channel, old, mean, variance, work.unbias);
}

template <class W>
FGI_DEVICE void finish_norm(const typename Partials<W>::Work &work, unsigned block) {
    const fgi_norm &norm = work.norm;
    TableShare<W, 2> share(work.norm_table, block);
    const int64_t channel = share.column;
    await_previous_kernel();
    share.load();
    const W variance = ((const W *)norm.variance)[channel], weight = ((const W *)norm.weight)[channel];
    W *const to[] = {(W *)norm.d_bias, (W *)norm.d_weight, (W *)norm.d_mean, (W *)norm.d_variance};
    W old[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (norm.adds && share.has_total)
            old[i] = to[i][channel];
    const auto s = share.add_up();
    if (!share.has_total)
        return;
    const W r = rsqrt(variance + W(norm.epsilon));
    const W applied = norm.factor ? 1 : weight * r;
    if (norm.factor)
        ((W *)norm.factor)[channel] = weight * r;
    const W gradients[] = {s[0], s[1] * r, -s[0] * applied, -s[1] * r * applied * r / 2};
#pragma unroll
    for (int i = 0; i < 4; i++)
        to[i][channel] = old[i] + gradients[i];
}

template <int N, class W>
FGI_DEVICE void finish_sums(const typename Partials<W>::Sums &sums, unsigned block) {
    TableShare<W, N> share(sums.table, block);
    const bool as_they_are =
        sums.divisor == 1 && sums.to_type == fgi_wide_type(sums.to_type) && (uintptr_t)sums.to % 16 == 0;
    await_previous_kernel();
    share.load();
    const auto total = share.add_up();
    if (!share.has_total)
        return;
    if (as_they_are)
        return store_pack((W *)sums.to + share.column * N, total);
#pragma unroll
    for (int i = 0; i < N; i++)
        store_as(sums.to_type, sums.to, share.column * N + i, total[i] / sums.divisor);
}

/* Each job works out its addresses before it waits for the kernel whose sums it adds. */
template <class W>
__global__ void __launch_bounds__(threads) finish_partials(const __grid_constant__ typename Partials<W>::Work work) {
    unsigned block = blockIdx.x;
    if (block < work.moment_table.blocks)
        return finish_moments<W>(work, block);
    block -= work.moment_table.blocks;
    if (block < work.norm_table.blocks)
        return finish_norm<W>(work, block);
    block -= work.norm_table.blocks;
    const bool second = block >= work.sums[0].table.blocks;
    block -= second ? work.sums[0].table.blocks : 0;
    const auto sums = work.sums[second];
    if (sums.count == sums.table.columns)
        finish_sums<1, W>(sums, block);
    else
        finish_sums<full_pack<W>, W>(sums, block);
}

} // namespace

template <class W>
MomentSums<W> *Partials<W>::moments(int64_t parts, int64_t channels, int64_t rows, const fgi_moments &moments) {
    if (!moments.mean)
        return nullptr;
    auto *values = scratch<MomentSums<W>>(device, parts * channels);
    work.moment_table = table_of<Table>(values, parts, channels);
    work.moments = moments;
    work.inverse_rows = 1 / (double)rows;
    work.unbias = (double)rows / (double)(rows - 1);
    work.fault = &device->words->fault;
    return values;
}

template <class W>
NormSums<W> *Partials<W>::norm_gradients(int64_t parts, int64_t channels, const fgi_norm &norm) {
    if (!norm.d_mean)
        return nullptr;
    auto *values = scratch<NormSums<W>>(device, parts * channels);
    work.norm_table = table_of<Table>(values, parts, channels);
    work.norm = norm;
    return values;
}

template <class W>
W *Partials<W>::sums(int64_t parts, int64_t count, void *to) {
    return sums(parts, count, to, sizeof(W) == 8 ? FG_F64 : FG_F32, 1);
}

template <class W>
W *Partials<W>::sums(int64_t parts, int64_t count, void *to, fg_dtype to_type, double divisor) {
    if (!to || (parts == 1 && divisor == 1 && to_type == fgi_wide_type(to_type)))
        return static_cast<W *>(to);
    W *values = scratch<W>(device, parts * count);
    const int64_t columns = count % full_pack<W> == 0 ? count / full_pack<W> : count;
    work.sums[work.sums[0].to ? 1 : 0] = {table_of<Table>(values, parts, columns), count, to, to_type, W(divisor)};
    return values;
}

template <class W>
void Partials<W>::finish() {
    const unsigned blocks =
        work.moment_table.blocks + work.norm_table.blocks + work.sums[0].table.blocks + work.sums[1].table.blocks;
    if (blocks > 0)
        launch(device, finish_partials<W>, {blocks, threads}, work);
    work = {};
}

template class Partials<float>;
template class Partials<double>;

} // namespace fgi
