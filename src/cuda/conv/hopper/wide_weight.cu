/* The weight gradient of a wide 1x1 convolution on Hopper, with both halves of batch norm applied on the way:
 *     g [rows, out] = the total gradient of z      d_weight [out, in] = g^T * norm(x) [rows, in]
 * A block keeps 128 x 256 of d_weight in registers, and takes every gridDim.z-th step of 32 rows. Two of its warpgroups
 * fetch stages and turn their dz into g. The other two apply the norm in registers, and multiply.
 *
 *     fetch --filled--> make_total_gradient --ready--> multiply --emptied--> fetch
 *
 * Past the last row g is zero, whatever the activation makes of x there. */
#include "cuda/common/tma.cuh"
#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/methods.h"
#include "total_gradient.cuh"

namespace fgi::fused {
namespace {

constexpr int threads = 512, block_outs = FGI_WIDE_WEIGHT_OUTS, block_ins = FGI_WIDE_WEIGHT_INS, panel = 64;
constexpr int stage_rows = FGI_WIDE_WEIGHT_ROWS, stages = 7;

using GTile = Tile<stage_rows, block_outs>;
using XTile = Tile<stage_rows, block_ins>;
/* A stage holds dz, z and x. */
constexpr int z_in_stage = GTile::bytes, x_in_stage = 2 * GTile::bytes, stage_bytes = x_in_stage + XTile::bytes;
constexpr int barriers_at = stages * stage_bytes, shared_bytes = barriers_at + 3 * stages * 8;
static_assert(shared_bytes == FGI_WIDE_WEIGHT_SHARED_BYTES);

struct Problem {
    TmaMatrix dz, z, x;
    int rows, in, out, steps;
    fgi_norm norm;
    Activation activation;
    fgi_moments moments;
    float inverse_rows;
    void *total; /* where to store g, or NULL */
    float *d_weight;
};

template <class T, bool smooth>
struct Block {
    using Group = Warpgroup<T, true>;
    const Problem &p;
    const uint32_t base;
    const Barrier filled = {base + barriers_at}, ready = filled[stages], emptied = ready[stages];
    const int first_out = blockIdx.x * block_outs, first_in = blockIdx.y * block_ins, thread = threadIdx.x % 128;
    const int steps = ceil_div(p.steps - (int)blockIdx.z, (int)gridDim.z); /* of this block */

    FGI_DEVICE uint32_t address(int step) const { return base + step % stages * stage_bytes; }
    /* The last rows come first, which leaves the first in the cache for the kernel of dx. */
    FGI_DEVICE int first_row(int step) const { return (p.steps - 1 - step * gridDim.z - blockIdx.z) * stage_rows; }

    FGI_DEVICE void run() const {
        if (threadIdx.x == 0) {
            p.dz.prefetch_descriptor();
            p.z.prefetch_descriptor();
            p.x.prefetch_descriptor();
            for (int stage = 0; stage < stages; stage++) {
                filled[stage].init(1);
                ready[stage].init(4);
                emptied[stage].init(8);
            }
        }
        __syncthreads();
        await_previous_kernel();
        const int role = __shfl_sync(~0u, threadIdx.x / 128, 0);
        if (role < 2) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
            p.activation.template with_function<T, smooth>([&](auto f) { multiply(role * block_ins / 2, f); });
        } else {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
            make_total_gradient(role - 2);
        }
    }

    FGI_DEVICE void fetch(int step) const {
        if (thread > 0 || step >= steps)
            return;
        const Barrier arrival = filled[step % stages];
        const uint32_t stage = address(step);
        const int row = first_row(step);
        arrival.expect_bytes(stage_bytes);
#pragma unroll
        for (int k = 0; k < block_outs; k += panel) {
            p.dz.fetch(GTile{stage}.corner(0, k), row, first_out + k, arrival);
            p.z.fetch(GTile{stage + z_in_stage}.corner(0, k), row, first_out + k, arrival);
        }
#pragma unroll
        for (int k = 0; k < block_ins; k += panel)
            p.x.fetch(XTile{stage + x_in_stage}.corner(0, k), row, first_in + k, arrival);
    }

    /* Takes every other step, and then refills the stage of its step before. Rows past the end stay zero. The blocks
     * that compute the same g take turns to store it. */
    FGI_DEVICE void make_total_gradient(int first_step) const {
#pragma unroll 1
        for (int step = first_step; step < stages; step += 2)
            fetch(step);
        constexpr int down = 128 * 8 / block_outs, count = stage_rows / down;
        const int column = thread * 8 % block_outs, own_row = thread * 8 / block_outs, channel = first_out + column;
        const uint32_t offset = GTile::offset(own_row, column);
        const TotalGradients total_gradient(p.moments, min(channel, p.out - 8), p.inverse_rows);
#pragma unroll 1
        for (int step = first_step, until_store = blockIdx.y; step < steps;
             step += 2, until_store = (until_store ? until_store : gridDim.y) - 1) {
            const GTile tile = {address(step)};
            const int row = first_row(step) + own_row;
            filled[step % stages].await(step / stages);
            Pack<T, 8> packs[count], z[count];
#pragma unroll
            for (int i = 0; i < count; i++) {
                packs[i] = load_shared<Pack<T, 8>>(tile.at(offset, i * down));
                z[i] = load_shared<Pack<T, 8>>(tile.at(offset, i * down) + z_in_stage);
            }
#pragma unroll
            for (int i = 0; i < count; i++) {
                packs[i] = total_gradient(packs[i], z[i], row + i * down);
                if (row + i * down < p.rows)
                    store_shared(tile.at(offset, i * down), packs[i]);
            }
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            ready[step % stages].arrive_as_warp();
            if (p.total && channel < p.out && until_store == 0) {
                T *const to = (T *)p.total + (int64_t)row * p.out + channel;
#pragma unroll
                for (int i = 0; i < count; i++)
                    store_if(row + i * down < p.rows, to + i * down * p.out, packs[i]);
            }
            if (step >= 2) {
                emptied[(step - 2) % stages].await((step - 2) / stages);
                fetch(step - 2 + stages);
            }
        }
    }

    /* d_weight^T = norm(x)^T * g, for two panels of x. A thread's fragments of a panel are all of two channels. */
    template <class Function>
    FGI_DEVICE void multiply(int own_in, const Function &f) const {
        using Part = Accumulator<block_outs>;

        /* 1. The coefficients, in the order of a fragment's values */
        ScaleShift norms[2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int channel = first_in + own_in + i / 2 * panel + Part::row(i % 2);
            const auto affine = Affine<float>::of(p.norm, min(channel, p.in - 1));
#pragma unroll
            for (int k = 0; k < 8; k++)
                if (k / 2 % 2 == i % 2)
                    norms[i / 2].scale[k] = affine.scale, norms[i / 2].shift[k] = affine.shift();
        }

        /* 2. Sum over the rows. As the first operand, x may come from registers, which is where the norm is applied. */
        const uint32_t own_x =
            in_register(fragment_address<MN_MAJOR>(XTile{x_in_stage}.corner(0, own_in), thread / 32 * 16));
        Part sums[2] = {};
        fence_registers(sums);
        RingPosition<stages> position;
#pragma unroll 1
        for (int step = 0, previous = 0; step < steps; step++, previous = position.stage, position.advance()) {
            const uint32_t stage = base + position.stage * stage_bytes;
            ready[position.stage].await(position.lap);
            uint4 x[stage_rows / 16][2];
#pragma unroll
            for (int i = 0; i < stage_rows / 8; i++)
                x[i / 2][i % 2] =
                    load_matrices<MN_MAJOR>(stage + own_x + XTile::plain_offset(i / 2 * 16, i % 2 * panel));
#pragma unroll
            for (int k = 0; k < stage_rows / 16; k++) {
                const uint4 normed[] = {norms[0].activate<T>(x[k][0], f), norms[1].activate<T>(x[k][1], f)};
                Group::multiply(sums, normed, GTile{stage}.corner(k * 16, 0), Tile<stage_rows, panel>::bytes);
                Group::template await<1>();
                if (k == 0 && step > 0)
                    emptied[previous].arrive_as_warp();
            }
        }
        Group::await();
        fence_registers(sums);

        /* 3. Store the block's part, transposed back. */
        const int in = first_in + own_in + Part::row(0), out = first_out + Part::column(0);
        float *const to = p.d_weight + ((int64_t)blockIdx.z * p.out + out) * p.in + in;
#pragma unroll
        for (int i = 0; i < block_outs; i++) {
            const int down = i % 64 / 4 * 8 + i % 2, across = i / 64 * panel + i / 2 % 2 * 8;
            if (out + down < p.out && in + across < p.in)
                to[down * p.in + across] = sums[i / 64].values[i % 64];
        }
    }
};

template <class T, bool smooth>
__global__ void __launch_bounds__(threads, 1) weight_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    Block<T, smooth>{p, (uint32_t)__cvta_generic_to_shared(shared)}.run();
#endif
}

} // namespace
} // namespace fgi::fused

using namespace fgi;
using namespace fgi::fused;

void fgi_wide_weight_gradient(fgi_device *device, const fgi_conv_args *args, void *total) {
    const int64_t in = args->window.channels, out = args->out_channels, rows = fgi_pixels_out(&args->window);
    const dim3 blocks(ceil_div(out, block_outs), ceil_div(in, block_ins),
                      fgi_wide_weight_splits(in, out, fgi_cuda_of(device)->multiprocessors));
    Problem p = {};
    p.dz.describe(device, args->dz, rows, out, stage_rows, panel, true);
    p.z.describe(device, args->z, rows, out, stage_rows, panel, true);
    p.x.describe(device, args->x, rows, in, stage_rows, panel, true);
    p.rows = (int)rows;
    p.in = (int)in;
    p.out = (int)out;
    p.steps = ceil_div(p.rows, stage_rows);
    p.norm = args->norm;
    p.activation = activation_of(args->norm);
    p.moments = args->moments;
    p.inverse_rows = 1 / (float)rows;
    p.total = total;
    Partials<float> partials(device);
    p.d_weight = partials.sums(blocks.z, out * in, args->d_weight);
    const auto for_clamp = args->dtype == FG_F16 ? weight_kernel<f16, false> : weight_kernel<bf16, false>;
    const auto for_smooth = args->dtype == FG_F16 ? weight_kernel<f16, true> : weight_kernel<bf16, true>;
    launch(device, fgi_needs_smooth_class(args) ? for_smooth : for_clamp, {blocks, threads, shared_bytes}, p);
    partials.finish();
}
