/* The moments of what a kernel of columns.cuh reads or writes. */
#ifndef FGI_CUDA_MOMENTS_CUH
#define FGI_CUDA_MOMENTS_CUH

#include "cuda/common/columns.cuh"
#include "cuda/common/partials.cuh"

namespace fgi {

/* A thread's sums, about its first values */
template <class W, int N>
struct ColumnMoments {
    enum { COUNT, SUM, SQUARES };
    Pack<W, N> shift = {}, sums[3] = {};
    int count = 0;

    FGI_DEVICE void add(const Pack<W, N> &values) {
        if (count++ == 0)
            shift = values;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const W gap = values[i] - shift[i];
            sums[SUM][i] += gap;
            sums[SQUARES][i] += gap * gap;
        }
    }

    /* The whole block writes its part of partials [parts, channels]. The threads of a column can be added only with one
     * shift: the first one's mean, which a lone outlier moves but little. */
    FGI_DEVICE void write(const Columns<N> &columns, MomentSums<W> *partials) {
        __shared__ W block_shift[column_threads];
        if (threadIdx.y == 0)
#pragma unroll
            for (int i = 0; i < N; i++)
                block_shift[threadIdx.x * N + i] = shift[i] + sums[SUM][i] * (1 / W(max(count, 1)));
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N; i++) {
            const W gap = count == 0 ? 0 : shift[i] - block_shift[threadIdx.x * N + i];
            const W moved = sums[SUM][i] + count * gap;
            sums[SQUARES][i] += gap * (sums[SUM][i] + moved);
            sums[SUM][i] = moved;
            sums[COUNT][i] = W(count);
        }
        columns.sum_over_block(sums, [&](int64_t channel, const W(&totals)[3]) {
            partials[columns.part() * columns.channels + channel] = {
                totals[COUNT], block_shift[channel - columns.first_channel(0)], totals[SUM], totals[SQUARES]};
        });
    }
};

} // namespace fgi
#endif
