#include "pack.cuh"
#include "partials.cuh"

namespace fgi {
namespace {

constexpr int threads = 512;

/* Few loads a thread, so that all are in flight at once: this kernel's time is latency. */
template <class Table>
Table table_of(const void *values, int64_t parts, int64_t columns) {
    const int width = threads / power_of_two_for(ceil_div(parts, 4), threads / 4);
    return {values, parts, columns, width, (unsigned)ceil_div(columns, width)};
}

/* Adds up term(part, column) over the parts. True in the one thread of each column that gets its total. */
template <class Table, class Sum, int N, class Term>
FGI_DEVICE bool add_up(const Table &table, unsigned block, void *shared, int64_t &column, Pack<Sum, N> &total,
                       Term term) {
    const int width = table.width, width_bits = __ffs(width) - 1, thread = threadIdx.x, lanes = threads >> width_bits;
    column = (int64_t)block * width + (thread & (width - 1));
    total = {};
    if (column < table.columns)
        for (int64_t first = thread >> width_bits; first < table.parts; first += 4 * lanes) {
            Pack<Sum, N> terms[4];
#pragma unroll
            for (int k = 0; k < 4; k++)
                terms[k] = term(lesser(first + k * lanes, table.parts - 1), column);
#pragma unroll
            for (int k = 0; k < 4; k++)
#pragma unroll
                for (int i = 0; i < N; i++)
                    total[i] += first + k * lanes < table.parts ? terms[k][i] : 0;
        }
    for (int distance = 16; distance >= width; distance /= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            total[i] += __shfl_xor_sync(~0u, total[i], distance);
    auto *totals = static_cast<Pack<Sum, N> *>(shared);
    totals[thread] = total;
    __syncthreads();
    if (thread >= width || column >= table.columns)
        return false;
    const int step = max(width, 32);
#pragma unroll 5
    for (int other = thread + step; other < threads; other += step)
#pragma unroll
        for (int i = 0; i < N; i++)
            total[i] += totals[other][i];
    return true;
}

/* Every part is moved to the shift of the first, in f64. */
template <class W>
FGI_DEVICE void finish_moments(const typename Partials<W>::Work &work, unsigned block, void *shared) {
    const auto &table = work.moment_table;
    const auto *parts = static_cast<const MomentSums<W> *>(table.values);
    const fgi_moments &moments = work.moments;
    W *const running_mean = (W *)moments.running_mean, *const running_variance = (W *)moments.running_variance;

    const int64_t own = lesser((int64_t)block * table.width + (threadIdx.x & (table.width - 1)), table.columns - 1);
    const bool has_running = running_mean && threadIdx.x < table.width;
    const W old_mean = has_running ? running_mean[own] : 0, old_variance = has_running ? running_variance[own] : 0;
    const bool update = has_running && work.fault->kind == FGI_NO_FAULT;
    const double shift = parts[own].count == 0 ? 0 : parts[own].shift;

    int64_t channel;
    Pack<double, 2> total;
    const auto term = [&](int64_t part, int64_t column) {
        const MomentSums<W> sums = parts[part * table.columns + column];
        const double gap = sums.count == 0 ? 0 : sums.shift - shift, moved = sums.sum + sums.count * gap;
        return Pack<double, 2>{moved, sums.squares + gap * (sums.sum + moved)};
    };
    if (!add_up(table, block, shared, channel, total, term))
        return;
    const double offset = total[0] * work.inverse_rows, spread = total[1] * work.inverse_rows - offset * offset;
    const W mean = W(shift + offset), variance = W(spread < 0 ? 0 : spread);
    ((W *)moments.mean)[channel] = mean;
    ((W *)moments.variance)[channel] = variance;
    if (update && isfinite(mean) && isfinite(variance)) {
        running_mean[channel] = W(old_mean + moments.momentum * ((double)mean - old_mean));
        running_variance[channel] = W(old_variance + moments.momentum * (variance * work.unbias - old_variance));
    }
    if (update && channel == 0 && moments.batches)
        atomicAdd((unsigned long long *)moments.batches, 1); /* unlike +=, this does not wait for a load */
}

template <class W>
FGI_DEVICE void finish_norm(const typename Partials<W>::Work &work, unsigned block, void *shared) {
    const auto &table = work.norm_table;
    const fgi_norm &norm = work.norm;
    const int64_t own = lesser((int64_t)block * table.width + (threadIdx.x & (table.width - 1)), table.columns - 1);
    const W variance = ((const W *)norm.variance)[own], weight = ((const W *)norm.weight)[own];
    int64_t channel;
    Pack<W, 2> s;
    const auto term = [&](int64_t part, int64_t column) {
        return load_pack<2>((const W *)table.values + 2 * (part * table.columns + column));
    };
    if (!add_up(table, block, shared, channel, s, term))
        return;
    const W r = rsqrt(variance + W(norm.epsilon));
    ((W *)norm.d_bias)[channel] = s[0];
    ((W *)norm.d_weight)[channel] = s[1] * r;
    ((W *)norm.d_mean)[channel] = -s[0] * weight * r;
    ((W *)norm.d_variance)[channel] = -s[1] * r * weight * r * r / 2;
}

template <int N, class W>
FGI_DEVICE void finish_sums(const typename Partials<W>::Sums &sums, unsigned block, void *shared) {
    int64_t first;
    Pack<W, N> total;
    const auto term = [&](int64_t part, int64_t column) {
        return load_pack<N>((const W *)sums.table.values + part * sums.count + column * N);
    };
    if (!add_up(sums.table, block, shared, first, total, term))
        return;
#pragma unroll
    for (int i = 0; i < N; i++)
        store_as(sums.to_type, sums.to, first * N + i, sums.divisor == 1 ? total[i] : total[i] / sums.divisor);
}

template <class W>
__global__ void __launch_bounds__(threads) finish_partials(const __grid_constant__ typename Partials<W>::Work work) {
    __shared__ uint4 shared[threads];
    await_previous_kernel();
    unsigned block = blockIdx.x;
    if (block < work.moment_table.blocks)
        return finish_moments<W>(work, block, shared);
    block -= work.moment_table.blocks;
    if (block < work.norm_table.blocks)
        return finish_norm<W>(work, block, shared);
    block -= work.norm_table.blocks;
    const bool second = block >= work.sums[0].table.blocks;
    block -= second ? work.sums[0].table.blocks : 0;
    const auto &sums = work.sums[second];
    if (sums.count == sums.table.columns)
        finish_sums<1, W>(sums, block, shared);
    else
        finish_sums<full_pack<W>, W>(sums, block, shared);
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
