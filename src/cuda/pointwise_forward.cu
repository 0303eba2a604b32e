/* z = norm(x) * weight^T + bias and its moments, in one pass. A block takes a slice of the output channels. */
#include "pointwise.cuh"
#include "pointwise.h"

namespace fgi::pointwise {
namespace {

struct Problem {
    int rows, tiles, stages;
    Matrix x, z;
    const float *weight, *bias;
    fgi_norm norm;
    Activation activation;
    Gather gather;
    MomentSums<float> *moments;
};

/* For up to `width` input channels */
template <class T, bool hopper, int width, int slice>
struct Forward {
    using Group = Warpgroup<T, hopper>;
    using XShare = Share<T, width>;
    using ZShare = Share<T, slice>;
    /* Offsets in shared memory, which starts with the tile of norm(x) */
    static constexpr int z_at = Tile<tile_rows, width>::bytes, weight_at = z_at + Tile<tile_rows, slice>::bytes;
    static constexpr int table_at = weight_at + Tile<slice, width>::bytes, bias_at = table_at + width * 8;
    static constexpr int stages_at = bias_at + slice * 4;
    static constexpr int blocks = width <= 128 && slice <= 64 ? 3 : width * slice <= 128 * 128 && width < 512 ? 2 : 1;

    static Plan<Problem> plan(const fgi_conv_args &args) {
        return {kernel_of<Forward, Problem>, stages_at, fgi_is_pointwise(&args.window) ? XShare::stage_bytes : 0, 0};
    }

    static FGI_DEVICE void run(const Problem &p, char *shared) {
        const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
        const Tile<tile_rows, width> x_tile = {base};
        const Tile<tile_rows, slice> z_tile = {base + z_at};
        const Tile<slice, width> weight = {base + weight_at};
        float *const table = (float *)(shared + table_at), *const bias = (float *)(shared + bias_at);
        const int in = p.x.width, first_out = blockIdx.x * slice, outs = min(p.z.width - first_out, slice);
        constexpr int panel = lesser(width, 64);
        const XShare x_share(in, 0);
        const Half<slice> half;
        const ZShare z_share(p.z.width, first_out);

        const auto stage_at = [&](int stage) { return base + stages_at + stage * XShare::stage_bytes; };
        const auto fetch = [&](int tile, int stage) {
            if (tile < p.tiles && !p.gather.is_needed)
                x_share.fetch(stage_at(stage), p.x, Span(tile, p.rows));
            end_copy_group();
        };
        if (p.gather.is_needed)
            p.gather.tabulate((Gather::Tap *)table, width, 0);
        await_previous_kernel();
#pragma unroll 1
        for (int stage = 0; stage < p.stages; stage++)
            fetch(blockIdx.y + stage * gridDim.y, stage);
        load_weights<T>(weight, p.weight + (int64_t)first_out * in, in, outs, in, [&] {
            if (!p.gather.is_needed)
                Lines::tabulate_norm(table, width, p.norm, 0, in);
            if (p.bias && threadIdx.x < outs)
                bias[threadIdx.x] = p.bias[first_out + threadIdx.x];
        });
        __syncthreads();

        const Lines norm = Lines::of(table, width, x_share.column);
        MomentTally tally = {};
        int count = 0;
        for (int tile = blockIdx.y, stage = 0; tile < p.tiles; tile += gridDim.y) {
            const Span span(tile, p.rows);
            if (p.gather.is_needed) {
                p.gather(x_tile, ceil_div(in, panel) * panel, (const Gather::Tap *)table, p.x.data, span);
            } else {
                await_copies<max_stages - 1>(p.stages - 1);
                in_batches<XShare::count>([&](int i) { return x_share.fetched(stage_at(stage), i); },
                                          [&](int i, const auto &x) {
                                              store_shared(x_share.place(x_tile, i), norm.activate(x, p.activation));
                                          });
            }
            Group::publish();

            Sums<slice / 2> z = {};
            z.pin();
#pragma unroll
            for (int k = 0; k < width; k += panel)
                if (k <= width / 2 || k < in)
                    Group::template multiply<ALONG_ROW, ALONG_ROW, panel>(z, x_tile.corner(0, k),
                                                                          weight.corner(half.column, k));
            fetch(tile + p.stages * gridDim.y, stage);
            stage = stage + 1 == p.stages ? 0 : stage + 1;
            Group::await();
            z.pin();
            if (p.bias)
#pragma unroll
                for (int i = 0; i < 2 * z.pairs; i++)
                    z.values[i] += bias[half.column + z.column(i / 2) + i % 2];
            half.template store<T>(z_tile, z);
            __syncthreads();

            typename ZShare::Packs packs;
#pragma unroll
            for (int i = 0; i < ZShare::count; i++)
                packs[i] = load_shared<Pack<T, 8>>(z_share.place(z_tile, i));
            if (count == 0)
                tally.shift = widen(load_shared<Pack<T, 8>>(z_tile.at(z_tile.offset(0, z_share.column))));
            count += span.count;
            z_share.store(p.z, span, packs, z_tile);
#pragma unroll
            for (int i = 0; i < ZShare::count; i++)
                if (z_share.is_inside(span, i))
                    tally.add(packs[i]);
        }
        if (!p.moments)
            return;
        float *const shifts = bias;
        if (z_share.row == 0)
            store_pack(shifts + z_share.column, tally.shift);
        const Pack<float, 2> total = add_up<slice>(shared, tally.sum, tally.squares);
        if (threadIdx.x < outs)
            p.moments[(int64_t)blockIdx.y * p.z.width + first_out + threadIdx.x] = {(float)count, shifts[threadIdx.x],
                                                                                    total[0], total[1]};
    }
};

Plan<Problem> forward_plan(const fgi_device *device, const fgi_conv_args &args) {
    return choose_plan<Forward, Problem>(device, args, args.out_channels, fgi_conv_depth(&args));
}

} // namespace
} // namespace fgi::pointwise

using namespace fgi;
using namespace fgi::pointwise;

bool fgi_pointwise_takes_forward(fgi_device *device, const fgi_conv_args *args) {
    return forward_plan(device, *args).kernel;
}

void fgi_pointwise_forward(fgi_device *device, const fgi_conv_args *args) {
    const Plan<Problem> plan = forward_plan(device, *args);
    Problem p;
    p.rows = (int)fgi_pixels_out(&args->window);
    p.tiles = ceil_div(p.rows, tile_rows);
    p.x = Matrix(args->x, fgi_conv_depth(args));
    p.z = Matrix(args->z, args->out_channels);
    p.weight = (const float *)args->weight;
    p.bias = (const float *)args->bias;
    p.norm = args->norm;
    p.activation = activation_of(args->norm);
    p.gather = Gather(args->window);
    const Grid grid = plan.schedule(device, p.tiles, p.stages);
    Partials<float> partials(device);
    p.moments = partials.moments(grid.blocks.y, args->out_channels, p.rows, args->moments);
    launch(device, plan.kernel, grid, p);
    partials.finish();
}
